//! Reads YAML and JSON as people have them, one object at a time, and says where a fault is.

pub mod catalog_file;
mod documents;
mod field;
mod files;
mod locate;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use anyhow::anyhow;
use serde_json::Value;

use documents::Document;
pub use field::{Fault, Step, normalize, parse};
pub use files::display_name;

/// Where an object came from.
pub struct Origin<'a> {
    file: &'a str,
    document: &'a Document<'a>,
    /// From the document's root to the object.
    path: &'a [Step],
}

impl Origin<'_> {
    /// `file:line` of a field of the object. It reads the document again, so it is for faults only.
    pub fn locate(&self, field: &[Step]) -> String {
        let line = locate::line_of(self.document.text, &[self.path, field].concat());
        format!("{}:{}", self.file, self.document.first_line + line - 1)
    }
}

/// Takes each object. Its first error ends the reading.
pub type Sink<'a> = dyn FnMut(Value, &Origin) -> anyhow::Result<()> + 'a;

/// Reads files, folders and `-`. The items of a List come one by one, so a dump is never held as a tree.
pub fn read(paths: &[PathBuf], sink: &mut Sink) -> anyhow::Result<()> {
    files::expand(paths)?.iter().try_for_each(|path| read_file(path, sink))
}

fn read_file(path: &Path, sink: &mut Sink) -> anyhow::Result<()> {
    let file = files::display_name(path);
    let text = files::text(path).map_err(|error| anyhow!("{file}{error}"))?;
    documents::read(&file, &text, sink)
}
