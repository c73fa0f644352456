//! Reads objects from an API server. Also has the helpers that reading from files uses too.

use anyhow::{Context, anyhow};
use kube::{Client, api::ListParams, core::Request};
use serde::Deserialize;
use serde_json::Value;
use tenon_api::text;

use super::kinds::Kind;
use crate::input::FieldError;

/// kubectl's default `--chunk-size`.
const PAGE_SIZE: u32 = 500;

/// Takes an object, and adds the fields that its kind does not have to the list.
pub type Reader<'a> = dyn FnMut(&Kind, Value, &mut Vec<FieldError>) -> Result<(), FieldError> + 'a;

/// Shows a warning as soon as it is found, so that it is not lost if the reading then fails.
pub type Warn = fn(String);

/// Kind and name, as in `Deployment web`.
pub(super) fn title(object: &Value) -> String {
    let words = [object["kind"].as_str().or(Some("object")), object["metadata"]["name"].as_str()];
    text::shorten(&text::printable(&words.into_iter().flatten().collect::<Vec<_>>().join(" ")), 300)
}

/// Gives an object the name and namespace that creating it would.
pub(super) fn complete_metadata(
    kind: &Kind,
    object: &mut Value,
    namespace: &str,
    serial: usize,
) -> Result<(), FieldError> {
    let missing = || FieldError::new("metadata.name", "is missing");
    let metadata = object.get_mut("metadata").and_then(Value::as_object_mut).ok_or_else(missing)?;
    let is_unset = |value: Option<&Value>| value.is_none_or(|value| value.is_null() || value == "");
    if is_unset(metadata.get("name")) {
        let prefix = metadata.get("generateName").and_then(Value::as_str).ok_or_else(missing)?;
        metadata.insert("name".to_owned(), format!("{prefix}{serial}").into());
    }
    if !kind.is_namespaced {
        metadata.remove("namespace");
    } else if is_unset(metadata.get("namespace")) {
        metadata.insert("namespace".to_owned(), namespace.into());
    }
    // The index ignores an update with an older resourceVersion, but a later file must replace an earlier one.
    metadata.remove("resourceVersion");
    metadata.remove("managedFields");
    Ok(())
}

#[derive(Deserialize)]
struct ListPage {
    metadata: kube::core::ListMeta,
    items: Vec<Value>,
}

/// A kind that is not installed counts as having no objects, except Node: a server without Nodes is not a
/// cluster. An object that cannot be read is left out, with a warning.
pub async fn read_cluster(
    client: &Client,
    kind: &Kind,
    reader: &mut Reader<'_>,
    warn: Warn,
) -> anyhow::Result<()> {
    let root = if kind.api_version.contains('/') { "apis" } else { "api" };
    let request = Request::new(format!("/{root}/{}/{}", kind.api_version, kind.plural));
    let mut params = ListParams::default().limit(PAGE_SIZE);
    loop {
        let page: ListPage = match client.request(request.list(&params)?).await {
            Err(kube::Error::Api(status)) if status.code == 404 && kind.name != "Node" => return Ok(()),
            // As in the controller, roles that were written for an earlier release still do.
            Err(kube::Error::Api(status)) if status.code == 403 && kind.may_be_forbidden => {
                warn(format!("may not list {} in the cluster, so they are left out", kind.plural));
                return Ok(());
            }
            Err(kube::Error::Api(status)) => Err(anyhow!("{}", status.message)),
            other => other.map_err(|error| anyhow!("{}", anyhow!(error).root_cause())),
        }
        .with_context(|| format!("cannot list {} in the cluster", kind.plural))?;
        for mut object in page.items.into_iter().filter(Value::is_object) {
            (object["kind"], object["apiVersion"]) =
                (kind.name.as_str().into(), kind.api_version.as_str().into());
            let title = title(&object);
            if let Err(error) = complete_metadata(kind, &mut object, "", 0)
                .and_then(|()| reader(kind, object, &mut Vec::new()))
            {
                warn(format!("left out {title}: {error}"));
            }
        }
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(());
        }
    }
}
