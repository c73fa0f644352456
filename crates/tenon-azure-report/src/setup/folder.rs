//! Writes files into a folder, where the user may have edited earlier ones.

use std::{
    fs,
    io::{self, ErrorKind},
    path::Path,
};

use anyhow::{Context, ensure};

pub struct File {
    pub name: &'static str,
    pub text: String,
    is_program: bool,
}

/// What to do about a file that is there already, with other content.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Existing {
    Refuse,
    Overwrite,
}

impl File {
    pub fn text(name: &'static str, text: String) -> Self {
        Self { name, text, is_program: false }
    }

    pub fn program(name: &'static str, text: String) -> Self {
        Self { name, text, is_program: true }
    }

    fn differs_from(&self, path: &Path) -> io::Result<bool> {
        match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            found => Ok(found? != self.text.as_bytes()),
        }
    }

    fn write(&self, path: &Path) -> io::Result<()> {
        fs::write(path, &self.text)?;
        #[cfg(unix)]
        if self.is_program {
            fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
        }
        Ok(())
    }
}

/// A refusal writes none of the files, since they belong together.
pub fn write(dir: &Path, files: &[File], existing: Existing) -> anyhow::Result<()> {
    fs::create_dir_all(dir).with_context(|| format!("cannot create the folder {}", dir.display()))?;
    let mut differing = Vec::new();
    for file in files {
        let path = dir.join(file.name);
        if file.differs_from(&path).with_context(|| format!("cannot read {}", path.display()))? {
            differing.push(file.name);
        }
    }
    ensure!(
        differing.is_empty() || existing == Existing::Overwrite,
        "{} already has {}, with other content. Nothing was written: choose another --out, or overwrite with --force",
        dir.display(),
        differing.join(", ")
    );
    files.iter().try_for_each(|file| {
        let path = dir.join(file.name);
        file.write(&path).with_context(|| format!("cannot write {}", path.display()))
    })
}
