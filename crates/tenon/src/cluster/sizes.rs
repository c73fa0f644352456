//! Sizes and prices for commands that have no cloud credentials.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use tenon_api::{NodeClassRef, text, validation::is_label_value};
use tenon_azure::{
    AzureNodeClassSpec,
    offline::{self, Settings},
};
use tenon_planner::Catalog;

use super::Class;
use crate::input::{catalog_file, display_name};

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Sizes and prices")]
pub struct SizeArgs {
    /// Take sizes and prices from this file, in the format of `tenon catalog -o json`
    #[arg(long, value_name = "FILE")]
    catalog: Option<PathBuf>,
    /// The region that names the built-in table's zones [default: that of the nodes, else eastus]
    #[arg(long, value_name = "REGION", conflicts_with = "catalog", value_parser = region)]
    location: Option<String>,
}

impl SizeArgs {
    /// Where sizes and prices come from.
    pub fn origin(&self) -> String {
        self.catalog.as_deref().map_or_else(|| "the built-in table".to_owned(), display_name)
    }
}

fn region(text: &str) -> Result<String, &'static str> {
    let name = text.replace(' ', "").to_lowercase();
    if name.is_empty() || !is_label_value(&name) { Err("not a region, such as westeurope") } else { Ok(name) }
}

pub struct Sizes {
    /// The catalog of every class, and the name of its file.
    fixed: Option<(Arc<Catalog>, String)>,
    location: String,
    built: Vec<(Settings, Arc<Catalog>)>,
    absent_classes: Vec<String>,
}

impl Sizes {
    pub fn new(args: &SizeArgs, region_of_nodes: Option<&str>) -> anyhow::Result<Self> {
        let read = |path: &PathBuf| anyhow::Ok((Arc::new(catalog_file::read(path)?), display_name(path)));
        Ok(Self {
            fixed: args.catalog.as_ref().map(read).transpose()?,
            location: args.location.as_deref().or(region_of_nodes).unwrap_or("eastus").to_owned(),
            built: Vec::new(),
            absent_classes: Vec::new(),
        })
    }

    pub fn of_class(&mut self, class: &NodeClassRef, known: &BTreeMap<NodeClassRef, Class>) -> Arc<Catalog> {
        if let Some((catalog, _)) = &self.fixed {
            return Arc::clone(catalog);
        }
        let settings = known.get(class).map(|class| class.settings.clone()).unwrap_or_else(|| {
            let name = format!("{} {}", class.kind, class.name);
            if !self.absent_classes.contains(&name) {
                self.absent_classes.push(name);
            }
            let on_aks = (class.kind == "AKSNodeClass").then(AzureNodeClassSpec::of_aks);
            on_aks.and_then(|spec| Settings::from_class(&spec).ok()).unwrap_or_default()
        });
        if let Some((_, catalog)) = self.built.iter().find(|(built, _)| *built == settings) {
            return Arc::clone(catalog);
        }
        let catalog = Arc::new(offline::catalog(&settings, &self.location));
        self.built.push((settings, Arc::clone(&catalog)));
        catalog
    }

    pub fn notes(self) -> Vec<String> {
        let mut notes = Vec::new();
        if !self.absent_classes.is_empty() {
            let classes = text::list(&self.absent_classes, 5);
            notes.push(format!("Assumed default class settings, since the input lacks {classes}."));
        }
        notes.push(match self.fixed {
            Some((_, file)) => format!("Sizes and list prices are from {file}."),
            None => "Sizes are from the built-in table, at East US list prices with the OS disk; spot prices are estimates."
                .to_owned(),
        });
        notes
    }
}
