//! The conventions that all of Resource Manager shares: requests, replies, errors, ids, tags, paging.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use axum::http::{Method, StatusCode, Uri};
use axum::response::{AppendHeaders, IntoResponse, Response};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{LOCATION, RESOURCE_GROUP, SUBSCRIPTION};

pub(super) type Tags = BTreeMap<String, String>;
pub(super) type Outcome<T = Reply> = Result<T, ArmError>;

pub(super) struct Request {
    pub method: Method,
    pub uri: Uri,
    /// The emulator's own address, for links.
    pub endpoint: String,
    pub query: BTreeMap<String, String>,
    pub body: Value,
    /// Whether a lagging replica answers, which misses new resources.
    pub stale: bool,
}

pub(super) struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Option<Value>,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{code}: {message}")]
pub(super) struct ArmError {
    pub status: u16,
    pub code: &'static str,
    pub message: String,
    pub retry_after: Option<u64>,
    /// Fields beside the code and the message.
    pub more: Vec<(&'static str, Value)>,
}

impl Request {
    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str)
    }

    /// For a resource type whose versions differ from those of its neighbours.
    pub fn check_api_version(&self, known: &[&str]) -> Outcome<()> {
        let version = self.parameter("api-version").unwrap_or_default();
        let message = || format!("The API version '{version}' is not among {}.", known.join(", "));
        known.contains(&version).then_some(()).ok_or_else(|| bad("NoRegisteredProviderFound", message()))
    }

    pub fn text(&self, pointer: &str) -> Option<&str> {
        text(&self.body, pointer)
    }

    /// Whether the answer includes a resource that was created at this time.
    pub fn sees(&self, created: Timestamp) -> bool {
        !self.stale || created + Duration::from_secs(10) < tenon_runtime::now()
    }

    /// The index of the first item of the page that is asked for.
    pub fn skip(&self) -> usize {
        self.parameter("$skiptoken").and_then(|token| token.parse().ok()).unwrap_or(0)
    }

    /// This request's URL with another `$skiptoken`.
    pub fn link(&self, token: &str) -> String {
        let pairs = self.uri.query().unwrap_or_default().split('&');
        let kept: String =
            pairs.filter(|pair| !pair.contains("skiptoken=")).map(|pair| format!("{pair}&")).collect();
        format!("{}{}?{kept}$skiptoken={token}", self.endpoint, self.uri.path())
    }

    /// A page of resources in order of their keys. The token is the last key, so a deletion
    /// between two pages hides nothing.
    pub fn page<T>(&self, all: &BTreeMap<String, T>, render: impl Fn(&T) -> Option<Value>) -> Reply {
        let after = self.parameter("$skiptoken").unwrap_or_default();
        let mut rest = all.iter().filter(|(key, _)| key.as_str() > after);
        let page: Vec<_> = rest.by_ref().take(50).collect();
        let mut body = json!({"value": page.iter().filter_map(|(_, item)| render(item)).collect::<Vec<_>>()});
        if let (Some((last, _)), Some(_)) = (page.last(), rest.next()) {
            body["nextLink"] = self.link(last).into();
        }
        Reply::ok(body)
    }

    pub fn check_location(&self) -> Outcome<()> {
        match self.text("/location") {
            None => Err(bad("LocationRequired", "The location property is required for this definition.")),
            Some(location) => check_location(location),
        }
    }

    /// The body's tags, if it has any, as a policy that forces some leaves them.
    pub fn tags(&self, forced: &Tags) -> Outcome<Option<Tags>> {
        let mut tags: Option<Tags> = serde_json::from_value(self.body["tags"].clone())
            .map_err(|_| bad("InvalidRequestContent", "Tags must be an object of strings."))?;
        if let Some(tags) = &mut tags {
            tags.retain(|key, _| !forced.keys().any(|other| other.eq_ignore_ascii_case(key)));
            tags.extend(forced.clone());
        }
        tags.as_ref().map(check_tags).transpose()?;
        Ok(tags)
    }
}

impl Reply {
    pub fn ok(body: Value) -> Self {
        Self::new(200, Some(body))
    }

    pub fn new(status: u16, body: Option<Value>) -> Self {
        Self { status, headers: Vec::new(), body }
    }

    pub fn list(items: impl IntoIterator<Item = Value>) -> Self {
        Self::ok(json!({"value": items.into_iter().collect::<Vec<_>>()}))
    }

    pub fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }
}

impl From<ArmError> for Reply {
    fn from(error: ArmError) -> Self {
        let mut reply = Self::new(error.status, Some(json!({"error": error.document()})));
        reply.headers.extend(error.retry_after.map(|seconds| ("retry-after", seconds.to_string())));
        reply.header("x-ms-error-code", error.code)
    }
}

impl IntoResponse for Reply {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        match self.body {
            Some(body) => (status, AppendHeaders(self.headers), axum::Json(body)).into_response(),
            None => (status, AppendHeaders(self.headers)).into_response(),
        }
    }
}

impl ArmError {
    pub fn new(status: u16, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into(), retry_after: None, more: Vec::new() }
    }

    pub fn with(mut self, field: &'static str, value: Value) -> Self {
        self.more.push((field, value));
        self
    }

    pub fn document(&self) -> Value {
        let mut document = json!({"code": self.code, "message": self.message});
        self.more.iter().for_each(|(field, value)| document[field] = value.clone());
        document
    }
}

pub(super) fn bad(code: &'static str, message: impl Into<String>) -> ArmError {
    ArmError::new(400, code, message)
}

pub(super) fn conflict(code: &'static str, message: impl Into<String>) -> ArmError {
    ArmError::new(409, code, message)
}

pub(super) fn invalid(parameter: &str, why: impl std::fmt::Display) -> ArmError {
    bad("InvalidParameter", format!("The value of parameter {parameter} is invalid: {why}."))
}

pub(super) fn not_found(kind: &str, name: &str) -> ArmError {
    let message =
        format!("The Resource '{kind}/{name}' under resource group '{RESOURCE_GROUP}' was not found.");
    ArmError::new(404, "ResourceNotFound", message)
}

pub(super) fn server_error() -> ArmError {
    ArmError::new(500, "InternalServerError", "An internal error occurred. Please retry later.")
}

pub(super) fn text<'a>(value: &'a Value, pointer: &str) -> Option<&'a str> {
    value.pointer(pointer)?.as_str()
}

pub(super) fn items<'a>(value: &'a Value, pointer: &str) -> &'a [Value] {
    value.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

/// The id of a resource in the sandbox's group.
pub(super) fn id(kind: &str, name: &str) -> String {
    format!("/subscriptions/{SUBSCRIPTION}/resourceGroups/{RESOURCE_GROUP}/providers/{kind}/{name}")
}

/// The lower-cased rest of an id, if it is of this kind and in the sandbox's group.
pub(super) fn key_of(kind: &str, resource_id: &str) -> Option<String> {
    resource_id.to_lowercase().strip_prefix(&id(kind, "").to_lowercase()).map(str::to_owned)
}

pub(super) fn check_location(location: &str) -> Outcome<()> {
    if location.replace(' ', "").eq_ignore_ascii_case(LOCATION) {
        return Ok(());
    }
    Err(bad("LocationNotAvailableForResourceType", format!("The location '{location}' is not available.")))
}

pub(super) fn check_name(name: &str, longest: usize) -> Outcome<()> {
    let valid = name.len() <= longest
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.ends_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
    let rule = format!("up to {longest} letters, digits, '_', '.' or '-', starting with a letter or digit");
    valid
        .then_some(())
        .ok_or_else(|| bad("InvalidResourceName", format!("The name '{name}' must be {rule}.")))
}

pub(super) fn check_tags(tags: &Tags) -> Outcome<()> {
    if tags.len() > 50 {
        return Err(bad("TooManyTags", format!("Too many tags: {}. At most 50 are allowed.", tags.len())));
    }
    let mut seen = BTreeSet::new();
    for (key, value) in tags {
        let (code, why) = if key.is_empty() || key.contains(['<', '>', '%', '&', '\\', '?', '/']) {
            ("InvalidTagNameCharacters", "is empty or has one of the reserved characters <>%&\\?/")
        } else if key.chars().count() > 512 {
            ("InvalidTagNameLength", "has a name of more than 512 characters")
        } else if value.chars().count() > 256 {
            ("InvalidTagValueLength", "has a value of more than 256 characters")
        } else if !seen.insert(key.to_lowercase()) {
            ("DuplicateTagName", "is given twice; tag names are case-insensitive")
        } else {
            continue;
        };
        return Err(bad(code, format!("The tag '{key}' {why}.")));
    }
    Ok(())
}
