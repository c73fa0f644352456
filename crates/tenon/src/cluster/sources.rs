//! Objects from files and from an API server, handed to the same reader.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use kube::{Client, api::ListParams, core::Request};
use serde::Deserialize;
use serde_json::Value;
use tenon_api::text;

use super::kinds::{self, Api, Kind};
use crate::{
    input::{self, Fault},
    output,
};

/// Finding the line of each means reading its document again.
const MOST_WARNINGS: usize = 10;

/// Takes an object, and lists the fields in it that are unknown.
pub type Reader<'a> = dyn FnMut(&'static Api, Value, &mut Vec<Fault>) -> Result<(), Fault> + 'a;

/// Returns a note on what was skipped, if anything was.
pub fn read_files(paths: &[PathBuf], namespace: &str, reader: &mut Reader) -> anyhow::Result<Option<String>> {
    let (mut skipped, mut objects, mut warnings) = (BTreeMap::<String, usize>::new(), 0, 0);
    let mut first_stray = None;
    input::read(paths, &mut |mut object, origin| {
        let mut warn = |field: &[_], message: &str| {
            warnings += 1;
            if warnings <= MOST_WARNINGS {
                output::warn(format_args!("{}: {message}", origin.locate(field)));
            }
        };
        // Helm leaves its chatter in the output, and Chart.yaml and values.yaml in folders.
        if ["kind", "metadata", "spec"].iter().all(|key| object.get(key).is_none()) {
            if !object.is_object() {
                let found = object.as_str().map_or_else(|| object.to_string(), |text| format!("{text:?}"));
                bail!("{}: not a Kubernetes object: {}", origin.locate(&[]), text::shorten(&found, 60));
            }
            first_stray.get_or_insert_with(|| origin.locate(&[]));
            warn(&[], "skipped a document that has no kind");
            return Ok(());
        }
        objects += 1;
        let title = title(&object);
        let refuse = |fault: &Fault| anyhow!("{}: {title}: {fault}", origin.locate(&fault.field));
        let Some(api) = kinds::identify(&object).map_err(|fault| refuse(&fault))? else {
            *skipped.entry(object["kind"].as_str().unwrap_or_default().to_owned()).or_default() += 1;
            return Ok(());
        };
        // An API server has accepted an object that has a UID, and may be newer than this program.
        let is_written_by_hand = object["metadata"].get("uid").is_none();
        let mut unknown = Vec::new();
        let outcome =
            name(api, &mut object, namespace, objects).and_then(|()| reader(api, object, &mut unknown));
        let is_strict = matches!(api.kind, Kind::NodePool | Kind::AzureNodeClass | Kind::DisruptionPolicy);
        for fault in unknown.iter().filter(|_| is_written_by_hand) {
            if is_strict {
                return Err(refuse(fault));
            }
            warn(&fault.field, &format!("{title}: {fault}, ignored"));
        }
        outcome.map_err(|fault| refuse(&fault))
    })?;
    if warnings > MOST_WARNINGS {
        output::warn(format_args!("and {} more", warnings - MOST_WARNINGS));
    }
    let place =
        first_stray.unwrap_or_else(|| text::list(paths.iter().map(|path| input::display_name(path)), 3));
    ensure!(objects > 0, "{place}: found no Kubernetes object");
    let skipped: Vec<_> = skipped.iter().map(|(kind, count)| format!("{kind} ({count})")).collect();
    Ok((!skipped.is_empty()).then(|| format!("Skipped other kinds: {}.", text::list(skipped, 8))))
}

/// `Deployment web`.
fn title(object: &Value) -> String {
    let words = [object["kind"].as_str().or(Some("object")), object["metadata"]["name"].as_str()];
    text::shorten(&text::printable(&words.into_iter().flatten().collect::<Vec<_>>().join(" ")), 300)
}

/// Gives an object the name and namespace that creating it would.
fn name(api: &Api, object: &mut Value, namespace: &str, serial: usize) -> Result<(), Fault> {
    let missing = || Fault::new("metadata.name", "is missing");
    let metadata = object.get_mut("metadata").and_then(Value::as_object_mut).ok_or_else(missing)?;
    let is_unset = |value: Option<&Value>| value.is_none_or(|value| value.is_null() || value == "");
    if is_unset(metadata.get("name")) {
        let prefix = metadata.get("generateName").and_then(Value::as_str).ok_or_else(missing)?;
        metadata.insert("name".to_owned(), format!("{prefix}{serial}").into());
    }
    if !api.namespaced {
        metadata.remove("namespace");
    } else if is_unset(metadata.get("namespace")) {
        metadata.insert("namespace".to_owned(), namespace.into());
    }
    // A file that is read later wins, whatever its version.
    metadata.remove("resourceVersion");
    metadata.remove("managedFields");
    Ok(())
}

#[derive(Deserialize)]
struct ListPage {
    metadata: kube::core::ListMeta,
    items: Vec<Value>,
}

/// A kind that the server does not have has no objects. An object that cannot be read is left out.
pub async fn read_cluster(client: &Client, api: &'static Api, reader: &mut Reader<'_>) -> anyhow::Result<()> {
    let root = if api.version.contains('/') { "apis" } else { "api" };
    let request = Request::new(format!("/{root}/{}/{}", api.version, api.plural));
    let mut params = ListParams::default().limit(500);
    loop {
        let page: ListPage = match client.request(request.list(&params)?).await {
            Err(kube::Error::Api(status)) if status.code == 404 && api.kind != Kind::Node => return Ok(()),
            Err(kube::Error::Api(status)) => Err(anyhow!("{}", status.message)),
            other => other.map_err(|error| anyhow!("{}", anyhow!(error).root_cause())),
        }
        .with_context(|| format!("cannot list {} in the cluster", api.plural))?;
        for mut object in page.items.into_iter().filter(Value::is_object) {
            (object["kind"], object["apiVersion"]) = (api.name.into(), api.version.into());
            let title = title(&object);
            if let Err(fault) =
                name(api, &mut object, "", 0).and_then(|()| reader(api, object, &mut Vec::new()))
            {
                output::warn(format_args!("left out {title}: {fault}"));
            }
        }
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(());
        }
    }
}
