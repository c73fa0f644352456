//! Finds the files that paths stand for, and decodes them.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::Context;
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

const MAX_FILE_GIB: u64 = 4;
const STDIN: &str = "-";

/// Each message is printed directly after the file's name.
#[derive(Debug, thiserror::Error)]
pub enum TextError {
    #[error(": {0}")]
    Unreadable(#[from] io::Error),
    #[error(": larger than the limit of {MAX_FILE_GIB} GiB")]
    TooLarge,
    #[error(": not a text file")]
    Binary,
    #[error(":{line}: not valid {encoding}; save the file as UTF-8")]
    Encoding { line: usize, encoding: &'static str },
}

pub fn display_name(path: &Path) -> String {
    if path == STDIN { "stdin".to_owned() } else { path.display().to_string() }
}

/// The files to read, each once. A folder stands for the YAML and JSON files anywhere below it.
pub fn expand(paths: &[PathBuf]) -> anyhow::Result<Vec<PathBuf>> {
    let (mut files, mut seen) = (Vec::new(), BTreeSet::new());
    for path in paths {
        if is_new(path, &mut seen) {
            add(path, &mut files, &mut seen)?;
        }
    }
    Ok(files)
}

/// Compares canonical paths, which also ends loops of symbolic links.
fn is_new(path: &Path, seen: &mut BTreeSet<PathBuf>) -> bool {
    seen.insert(fs::canonicalize(path).unwrap_or_else(|_| path.to_owned()))
}

fn add(path: &Path, files: &mut Vec<PathBuf>, seen: &mut BTreeSet<PathBuf>) -> anyhow::Result<()> {
    if path == STDIN || !path.is_dir() {
        files.push(path.to_owned());
        return Ok(());
    }
    let entries = fs::read_dir(path).and_then(|dir| dir.map(|entry| Ok(entry?.path())).collect());
    let mut entries: Vec<PathBuf> = entries.with_context(|| path.display().to_string())?;
    entries.sort();
    for entry in entries {
        let is_hidden = entry.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        let has_extension = |known| entry.extension().is_some_and(|own| own.eq_ignore_ascii_case(known));
        let is_wanted = entry.is_dir()
            || super::kustomize::is_kustomization_file(&entry)
            || ["yaml", "yml", "json"].into_iter().any(has_extension);
        if is_wanted && !is_hidden && is_new(&entry, seen) {
            add(&entry, files, seen)?;
        }
    }
    Ok(())
}

pub fn text(path: &Path) -> Result<String, TextError> {
    if path == STDIN {
        return decode(io::stdin().lock(), 0);
    }
    let file = File::open(path)?;
    let length = file.metadata()?.len();
    decode(file, length)
}

pub(super) fn decode(source: impl Read, length: u64) -> Result<String, TextError> {
    const LIMIT: u64 = MAX_FILE_GIB << 30;
    if length > LIMIT {
        return Err(TextError::TooLarge);
    }
    let mut source = source.take(LIMIT + 1);
    let mut bytes = Vec::new();
    source.by_ref().take(4096).read_to_end(&mut bytes)?;
    let (encoding, bom_length) = encoding_of(&bytes).ok_or(TextError::Binary)?;
    bytes.drain(..bom_length);
    bytes.try_reserve_exact(usize::try_from(length).unwrap_or(0)).map_err(io::Error::from)?;
    source.read_to_end(&mut bytes)?;
    if source.limit() == 0 {
        return Err(TextError::TooLarge);
    }

    let invalid = |valid: &[u8]| TextError::Encoding {
        line: 1 + valid.iter().filter(|byte| **byte == b'\n').count(),
        encoding: encoding.name(),
    };
    let text = if encoding == UTF_8 {
        String::from_utf8(bytes).map_err(|e| invalid(&e.as_bytes()[..e.utf8_error().valid_up_to()]))?
    } else {
        let (text, has_errors) = encoding.decode_without_bom_handling(&bytes);
        if has_errors {
            return Err(invalid(
                text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default().as_bytes(),
            ));
        }
        text.into_owned()
    };
    // Old Macs end lines with CR alone.
    Ok(if text.contains('\n') { text } else { text.replace('\r', "\n") })
}

/// The encoding, and the length of its byte order mark. Without one, UTF-16 is recognized by the zero bytes
/// of ASCII text. `None` for a binary file.
fn encoding_of(head: &[u8]) -> Option<(&'static Encoding, usize)> {
    let found = Encoding::for_bom(head).unwrap_or(match head {
        [0, 1..=127, 0, ..] => (UTF_16BE, 0),
        [1..=127, 0, _, 0, ..] => (UTF_16LE, 0),
        _ => (UTF_8, 0),
    });
    let width = if found.0 == UTF_8 { 1 } else { 2 };
    let has_nul = head.chunks_exact(width).any(|unit| unit.iter().all(|byte| *byte == 0));
    (!has_nul).then_some(found)
}
