//! Finds kustomizations, and the files that they use as patches or data and not as objects.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use serde_json::Value;

use super::files;

/// The fields of a kustomization that list objects.
const RESOURCES: [&str; 3] = ["resources", "bases", "components"];

/// kustomize finds its file by name, so that file need not have a kind.
pub(super) fn is_kustomization_file(path: &Path) -> bool {
    path.file_name().is_some_and(|name| {
        ["kustomization.yaml", "kustomization.yml", "Kustomization"].iter().any(|own| name == *own)
    })
}

/// Flux has a kind of the same name, which is an ordinary object.
pub fn is_kustomization(document: &Value) -> bool {
    document["apiVersion"].as_str().map_or(document["kind"] == "Kustomization", |version| {
        version.starts_with("kustomize.config.k8s.io/")
    })
}

/// The files that `paths` stand for: those to read objects from, and the kustomizations.
pub fn resource_files(paths: &[PathBuf]) -> anyhow::Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    let (mut files, mut kustomizations) = (files::expand(paths)?, Vec::new());
    let (mut resources, mut others) = (BTreeSet::new(), BTreeSet::new());
    let named: Vec<_> = files.iter().filter(|path| is_kustomization_file(path)).cloned().collect();
    super::read(&named, &mut |document, origin| {
        let path = PathBuf::from(origin.file);
        let is_own = is_kustomization(&document) || document.get("kind").is_none();
        for (field, value) in document.as_object().filter(|_| is_own).into_iter().flatten() {
            let list = if RESOURCES.contains(&field.as_str()) { &mut resources } else { &mut others };
            add_files(value, path.parent().unwrap_or(&path), list);
        }
        kustomizations.extend(is_own.then_some(path));
        Ok(())
    })?;
    others.extend(kustomizations.iter().filter_map(|path| fs::canonicalize(path).ok()));
    files.retain(|path| {
        others.is_empty()
            || fs::canonicalize(path).ok().is_none_or(|it| resources.contains(&it) || !others.contains(&it))
    });
    Ok((files, kustomizations))
}

/// Adds each text in `value` that is the path of a file. A generator may write it as `key=path`.
fn add_files(value: &Value, folder: &Path, found: &mut BTreeSet<PathBuf>) {
    match value {
        Value::String(text) => {
            found.extend(text.rsplit('=').next().and_then(|path| fs::canonicalize(folder.join(path)).ok()))
        }
        Value::Array(items) => items.iter().for_each(|item| add_files(item, folder, found)),
        Value::Object(fields) => fields.values().for_each(|field| add_files(field, folder, found)),
        _ => {}
    }
}
