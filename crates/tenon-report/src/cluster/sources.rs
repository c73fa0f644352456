//! Reads objects from files or from an API server. Both pass them to the same [`Reader`].

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use kube::{Client, api::ListParams, core::Request};
use serde::Deserialize;
use serde_json::Value;
use tenon_api::text;

use super::kinds::{Kind, Kinds};
use crate::input::{self, FieldError};

/// Finding the line of a warning means parsing its document again, so only this many are shown.
const MAX_WARNINGS: usize = 10;
/// kubectl's default `--chunk-size`.
const PAGE_SIZE: u32 = 500;

/// Takes an object, and adds the fields that its kind does not have to the list.
pub type Reader<'a> = dyn FnMut(&Kind, Value, &mut Vec<FieldError>) -> Result<(), FieldError> + 'a;

/// Shows a warning as soon as it is found, so that it is not lost if the reading then fails.
pub type Warn = fn(String);

/// Objects without a namespace go in `namespace`. Returns a note on the kinds that were skipped, if any were.
pub fn read_files(
    kinds: &Kinds,
    paths: &[PathBuf],
    namespace: &str,
    reader: &mut Reader,
    warn: Warn,
) -> anyhow::Result<Option<String>> {
    let (mut skipped, mut objects, mut warnings) = (BTreeMap::<String, usize>::new(), 0, 0);
    let mut first_without_kind = None;
    input::read(paths, &mut |mut object, origin| {
        let mut warn_at = |field: &[_], message: &str| {
            warnings += 1;
            if warnings <= MAX_WARNINGS {
                warn(format!("{}: {message}", origin.locate(field)));
            }
        };
        // Helm prints status lines among its manifests, and a chart's folder has Chart.yaml and values.yaml.
        if ["kind", "metadata", "spec"].iter().all(|key| object.get(key).is_none()) {
            if !object.is_object() {
                let found = object.as_str().map_or_else(|| object.to_string(), |text| format!("{text:?}"));
                bail!("{}: not a Kubernetes object: {}", origin.locate(&[]), text::shorten(&found, 60));
            }
            first_without_kind.get_or_insert_with(|| origin.locate(&[]));
            warn_at(&[], "skipped a document that has no kind");
            return Ok(());
        }
        objects += 1;
        let title = title(&object);
        let refuse = |error: &FieldError| anyhow!("{}: {title}: {error}", origin.locate(&error.field));
        let Some(kind) = kinds.identify(&object).map_err(|error| refuse(&error))? else {
            *skipped.entry(object["kind"].as_str().unwrap_or_default().to_owned()).or_default() += 1;
            return Ok(());
        };
        // An object with a UID came from an API server, which may know fields that this release does not.
        let is_written_by_hand = object["metadata"].get("uid").is_none();
        let mut unknown = Vec::new();
        let outcome = complete_metadata(kind, &mut object, namespace, objects)
            .and_then(|()| reader(kind, object, &mut unknown));
        for error in unknown.iter().filter(|_| is_written_by_hand) {
            if kind.rejects_unknown_fields() {
                return Err(refuse(error));
            }
            warn_at(&error.field, &format!("{title}: {error}, ignored"));
        }
        outcome.map_err(|error| refuse(&error))
    })?;
    if warnings > MAX_WARNINGS {
        warn(format!("and {} more", warnings - MAX_WARNINGS));
    }
    let place = first_without_kind
        .unwrap_or_else(|| text::list(paths.iter().map(|path| input::display_name(path)), 3));
    ensure!(objects > 0, "{place}: found no Kubernetes object");
    let skipped: Vec<_> = skipped.iter().map(|(kind, count)| format!("{kind} ({count})")).collect();
    Ok((!skipped.is_empty()).then(|| format!("Skipped other kinds: {}.", text::list(skipped, 8))))
}

/// Kind and name, as in `Deployment web`.
fn title(object: &Value) -> String {
    let words = [object["kind"].as_str().or(Some("object")), object["metadata"]["name"].as_str()];
    text::shorten(&text::printable(&words.into_iter().flatten().collect::<Vec<_>>().join(" ")), 300)
}

/// Gives an object the name and namespace that creating it would.
fn complete_metadata(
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
            Err(kube::Error::Api(status)) if status.code == 403 && kind.name == "CSIDriver" => return Ok(()),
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
