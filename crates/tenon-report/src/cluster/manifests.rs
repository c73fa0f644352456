//! Reads the objects in a repository's files, and passes over all else that lies among them.

use std::path::PathBuf;

use anyhow::{anyhow, bail};
use serde_json::Value;
use tenon_api::text;

use super::{
    kinds::Kinds,
    patches::Patches,
    skipped::Skipped,
    sources::{Reader, Warn, complete_metadata, title},
};
use crate::input::{self, FieldError, Origin, PathStep, kustomize};

/// Finding the line of a warning means parsing its document again, so only this many are shown.
const MAX_WARNINGS: usize = 10;

struct Reading<'a, 'r> {
    kinds: &'a Kinds,
    namespace: &'a str,
    reader: &'a mut Reader<'r>,
    warn: Warn,
    warnings: usize,
    objects: usize,
    /// The error to give if nothing else is found.
    first_foreign: Option<String>,
    patches: Patches,
    skipped: Skipped,
}

/// Objects without a namespace go in `namespace`.
pub fn read_files(
    kinds: &Kinds,
    paths: &[PathBuf],
    namespace: &str,
    reader: &mut Reader,
    warn: Warn,
) -> anyhow::Result<Skipped> {
    let (files, kustomizations) = kustomize::resource_files(paths)?;
    let mut skipped = Skipped::default();
    kustomizations.iter().for_each(|path| skipped.add_kustomization(&input::display_name(path), warn));
    let patches = Patches::default();
    let mut reading = Reading {
        kinds,
        namespace,
        reader,
        warn,
        warnings: 0,
        objects: 0,
        first_foreign: None,
        patches,
        skipped,
    };
    input::read(&files, &mut |document, origin| reading.add(document, origin))?;
    if reading.warnings > MAX_WARNINGS {
        warn(format!("and {} more", reading.warnings - MAX_WARNINGS));
    }
    reading.patches.finish()?;
    match (reading.objects, reading.first_foreign) {
        (1.., _) => Ok(reading.skipped),
        _ if let Some(advice) = reading.skipped.kustomization_note() => {
            bail!("found no Kubernetes object. {advice}")
        }
        (0, Some(error)) => bail!(error),
        (0, None) => bail!(
            "{}: found no Kubernetes object",
            text::list(paths.iter().map(|path| input::display_name(path)), 3)
        ),
    }
}

/// An object that only lacks its kind is a mistake, and must not be skipped. Chart.yaml has an `apiVersion` too.
fn is_object(document: &Value) -> bool {
    let has = |key| document.get(key).is_some();
    let has_group =
        document["apiVersion"].as_str().is_some_and(|version| version == "v1" || version.contains('/'));
    // A chart's values may have a `kind` of their own.
    let has_kind = document["kind"].is_string() && ["apiVersion", "metadata", "spec"].into_iter().any(has);
    has_kind || (has("metadata") && (has_group || has("spec") && !has("apiVersion")))
}

impl Reading<'_, '_> {
    fn warn_at(&mut self, origin: &Origin, field: &[PathStep], message: &str) {
        self.warnings += 1;
        if self.warnings <= MAX_WARNINGS {
            (self.warn)(format!("{}: {message}", origin.locate(field)));
        }
    }

    /// Helm prints status lines among its manifests, and a repository has the settings of many tools.
    fn skip_foreign(&mut self, document: &Value, origin: &Origin) {
        self.first_foreign.get_or_insert_with(|| match document {
            Value::Object(_) => format!("{}: found no Kubernetes object", origin.locate(&[])),
            other => format!(
                "{}: not a Kubernetes object: {}",
                origin.locate(&[]),
                text::shorten(&other.to_string(), 60)
            ),
        });
        self.warn_at(origin, &[], "skipped a document that is not a Kubernetes object");
    }

    fn add(&mut self, mut object: Value, origin: &Origin) -> anyhow::Result<()> {
        if kustomize::is_kustomization(&object) {
            self.skipped.add_kustomization(&origin.locate(&[]), self.warn);
            return Ok(());
        } else if !is_object(&object) {
            self.skip_foreign(&object, origin);
            return Ok(());
        }
        self.objects += 1;
        let title = title(&object);
        let refuse = |error: &FieldError| anyhow!("{}: {title}: {error}", origin.locate(&error.field));
        let Some(kind) = self.kinds.identify(&object).map_err(|error| refuse(&error))? else {
            self.skipped.add_other_kind(&object, self.namespace);
            return Ok(());
        };
        let sighting = self.patches.see(&object, self.namespace);
        if sighting.may_follow_patch {
            let message =
                format!("{title} is also there without a namespace. If that is a patch, run kustomize first");
            self.warn_at(origin, &[], &message);
        }
        if sighting.meets_patch {
            let message = format!(
                "{title} is there twice, and the incomplete one is skipped. If that is a patch, run kustomize first"
            );
            self.warn_at(origin, &[], &message);
            if sighting.is_incomplete {
                return Ok(());
            }
        }
        // An object with a UID came from an API server, which may know fields that this release does not.
        let is_written_by_hand = object["metadata"].get("uid").is_none();
        let mut unknown = Vec::new();
        let outcome = complete_metadata(kind, &mut object, self.namespace, self.objects)
            .and_then(|()| (self.reader)(kind, object, &mut unknown));
        for error in unknown.iter().filter(|_| is_written_by_hand) {
            if kind.rejects_unknown_fields() {
                return Err(refuse(error));
            }
            self.warn_at(origin, &error.field, &format!("{title}: {error}, ignored"));
        }
        match outcome {
            // A patch to one of these without its base leaves the rest of the plan as it is.
            Err(error)
                if sighting.is_incomplete && matches!(&*kind.name, "HorizontalPodAutoscaler" | "CronJob") =>
            {
                self.warn_at(origin, &error.field, &format!("{title}: {error}; skipped"));
                Ok(())
            }
            other => other.or_else(|error| self.patches.defer(sighting, refuse(&error))),
        }
    }
}
