//! Sizes and prices for commands that have no cloud credentials.

use std::{cell::RefCell, collections::BTreeMap, path::PathBuf, sync::Arc};

use tenon_api::{Labels, NodeClassRef, names::label, text};
use tenon_planner::Catalog;
use tenon_state::SnapshotInputs;

use crate::{
    OfflineCloud,
    input::{catalog_file, display_name},
};

/// Where sizes and prices come from.
#[derive(Clone, Debug)]
pub enum CatalogSource {
    /// The cloud's built-in table. The region names its zones, and defaults to that of the nodes.
    Builtin { region: Option<String> },
    /// A file in the format of `tenon catalog -o json`. It serves every class.
    File(PathBuf),
}

impl CatalogSource {
    pub(crate) fn name(&self) -> String {
        match self {
            Self::Builtin { .. } => "the built-in table".to_owned(),
            Self::File(path) => display_name(path),
        }
    }
}

/// The catalog of each class, built when it is first asked for.
pub(crate) struct Catalogs<'a, C: OfflineCloud> {
    classes: &'a BTreeMap<NodeClassRef, C::Class>,
    /// The catalog of a file, and that file's name.
    file: Option<(Arc<Catalog>, String)>,
    region: Option<&'a str>,
    /// The labels of each node.
    nodes: Vec<&'a Labels>,
    built: RefCell<Vec<(C::CatalogSettings, Arc<Catalog>)>>,
    /// The classes that were asked for and are not in the input.
    absent_classes: RefCell<Vec<String>>,
}

impl<'a, C: OfflineCloud> Catalogs<'a, C> {
    pub fn new(
        source: &'a CatalogSource,
        classes: &'a BTreeMap<NodeClassRef, C::Class>,
        nodes: Vec<&'a Labels>,
    ) -> anyhow::Result<Self> {
        let region_of_nodes = nodes.iter().find_map(|labels| label::value(labels, label::REGION));
        let (file, region) = match source {
            CatalogSource::Builtin { region } => (None, region.as_deref().or(region_of_nodes)),
            CatalogSource::File(path) => {
                let mut catalog = catalog_file::read(path)?;
                C::complete_catalog(&mut catalog);
                (Some((Arc::new(catalog), source.name())), None)
            }
        };
        Ok(Self {
            classes,
            file,
            region,
            nodes,
            built: RefCell::default(),
            absent_classes: RefCell::default(),
        })
    }

    pub fn of_class(&self, reference: &NodeClassRef) -> Arc<Catalog> {
        if let Some((catalog, _)) = &self.file {
            return Arc::clone(catalog);
        }
        let class = self.classes.get(reference);
        if class.is_none() {
            let (name, mut absent) =
                (format!("{} {}", reference.kind, reference.name), self.absent_classes.borrow_mut());
            if !absent.contains(&name) {
                absent.push(name);
            }
        }
        let (settings, mut built) = (C::catalog_settings(&reference.kind, class), self.built.borrow_mut());
        if let Some((_, catalog)) = built.iter().find(|(known, _)| *known == settings) {
            return Arc::clone(catalog);
        }
        let catalog = Arc::new(C::builtin_catalog(&settings, self.region, &self.nodes));
        built.push((settings, Arc::clone(&catalog)));
        catalog
    }

    /// Sentences on where the sizes came from, and on what was assumed.
    pub fn into_notes(self) -> Vec<String> {
        let (mut notes, absent_classes) = (Vec::new(), self.absent_classes.into_inner());
        if !absent_classes.is_empty() {
            let classes = text::list(&absent_classes, 5);
            notes.push(format!("Assumed default class settings, since the input lacks {classes}."));
        }
        notes.push(match self.file {
            Some((_, file)) => format!("Sizes and list prices are from {file}."),
            None => C::BUILTIN_CATALOG_NOTE.to_owned(),
        });
        notes
    }
}

impl<C: OfflineCloud> SnapshotInputs for Catalogs<'_, C> {
    fn catalog(&self, class: &NodeClassRef) -> Option<Arc<Catalog>> {
        Some(self.of_class(class))
    }
}
