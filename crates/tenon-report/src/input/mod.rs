//! Reads YAML and JSON files one object at a time, and gives the file and line of each error.

pub mod catalog_file;
mod documents;
mod field;
mod files;
pub(crate) mod kustomize;
mod locate;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use anyhow::anyhow;
use serde_json::Value;

use documents::{AliasAllowance, Document};
pub use field::{FieldError, PathStep, normalize, parse};
pub use files::display_name;
pub(crate) use files::text;

/// Where an object came from.
pub struct Origin<'a> {
    file: &'a str,
    document: &'a Document<'a>,
    /// From the document's root to the object.
    path: &'a [PathStep],
}

impl Origin<'_> {
    /// `file:line` of a field of the object. It parses the document again, so call it only to report a problem.
    pub fn locate(&self, field: &[PathStep]) -> String {
        let line = locate::line_of(self.document.text, &[self.path, field].concat());
        format!("{}:{}", self.file, self.document.first_line + line - 1)
    }
}

/// Takes each object. Its first error ends the reading.
pub type Sink<'a> = dyn FnMut(Value, &Origin) -> anyhow::Result<()> + 'a;

/// Reads files, folders and `-`. The items of a List come one by one, so a large dump is never in memory as one tree.
pub fn read(paths: &[PathBuf], sink: &mut Sink) -> anyhow::Result<()> {
    let mut allowance = AliasAllowance::default();
    files::expand(paths)?.iter().try_for_each(|path| read_file(path, &mut allowance, sink))
}

fn read_file(path: &Path, allowance: &mut AliasAllowance, sink: &mut Sink) -> anyhow::Result<()> {
    let file = files::display_name(path);
    let text = files::text(path).map_err(|error| anyhow!("{file}{error}"))?;
    documents::read(&file, &text, allowance, sink)
}
