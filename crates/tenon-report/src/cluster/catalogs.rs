//! Sizes and prices for commands that have no cloud credentials.

use std::{cell::RefCell, collections::BTreeMap, path::PathBuf, sync::Arc};

use jiff::Timestamp;
use tenon_api::{
    Choice, CloudStatus, Labels, NodeClassRef, NodePool, Operator, Published, names::label, text,
};
use tenon_planner::{Catalog, Quota, quota_left};
use tenon_state::{Index, SnapshotInputs};

use crate::{
    OfflineCloud, PriceRequest, Provenance,
    input::{catalog_file, display_name},
};

/// Where sizes and prices come from.
#[derive(Clone, Debug)]
pub enum CatalogSource {
    /// The cloud's built-in table, at its own prices or at those of the region. That defaults to the input's.
    Builtin { region: Option<String>, retail: Option<PriceRequest> },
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
    file: Option<Arc<Catalog>>,
    region: Option<&'a str>,
    prices: Option<C::Prices>,
    pub provenance: Provenance,
    /// The labels of each node.
    nodes: Vec<&'a Labels>,
    built: RefCell<Vec<(C::CatalogSettings, Arc<Catalog>)>>,
    /// The classes that were asked for and are not in the input.
    absent_classes: RefCell<Vec<String>>,
    published: Option<&'a Published>,
    /// That of `published`, without what has expired.
    cloud: Arc<CloudStatus>,
}

/// The region that a pool asks for, by itself or as the start of a zone such as `westeurope-1`.
fn region_of_pools(index: &Index) -> Option<&str> {
    let requirements = index.pools().flat_map(|pool| &pool.spec.template.spec.requirements);
    requirements.filter(|it| it.operator == Operator::In).find_map(|it| match label::canonical(&it.key) {
        label::REGION => it.values.first().map(String::as_str),
        label::ZONE => it.values.iter().find_map(|zone| {
            let (region, number) = zone.split_once('-')?;
            number.parse::<u8>().is_ok().then_some(region)
        }),
        _ => None,
    })
}

/// `origin` is what the file itself says of its prices.
fn provenance_of_file(
    name: &str,
    origin: Option<String>,
    catalog: &Catalog,
    region: Option<&str>,
) -> Provenance {
    let note = match origin {
        Some(origin) => {
            format!("Sizes and list prices are from {name}, which says: {}", text::shorten(&origin, 500))
        }
        None => format!("Sizes and list prices are from {name}, which does not say how old they are."),
    };
    let own = catalog.instance_types().iter().find_map(|size| size.labels.get(label::REGION));
    let differing = own.zip(region).filter(|(own, region)| own != region);
    Provenance {
        note,
        warning: differing
            .map(|(own, region)| format!("{name} is for {own}, and the cluster is in {region}.")),
    }
}

impl<'a, C: OfflineCloud> Catalogs<'a, C> {
    pub fn new(
        source: &'a CatalogSource,
        classes: &'a BTreeMap<NodeClassRef, C::Class>,
        index: &'a Index,
    ) -> anyhow::Result<Self> {
        let nodes: Vec<_> = index.nodes().map(|node| &*node.labels).collect();
        let of_input = nodes
            .iter()
            .find_map(|labels| label::value(labels, label::REGION))
            .or_else(|| region_of_pools(index));
        let (file, region, (prices, provenance)) = match source {
            CatalogSource::Builtin { region, retail } => {
                let region = region.as_deref().or(of_input);
                (None, region, C::prices(region, retail.as_ref())?)
            }
            CatalogSource::File(path) => {
                let (mut catalog, origin) = catalog_file::read(path)?;
                C::complete_catalog(&mut catalog);
                let provenance = provenance_of_file(&source.name(), origin, &catalog, of_input);
                (Some(Arc::new(catalog)), None, (None, provenance))
            }
        };
        Ok(Self {
            classes,
            file,
            region,
            prices,
            provenance,
            nodes,
            built: RefCell::default(),
            absent_classes: RefCell::default(),
            published: None,
            cloud: Arc::default(),
        })
    }

    /// Makes snapshots heed the quota, avoidances, back-offs and spend cap that a controller has published.
    pub fn heeding(self, published: Option<&'a Published>, now: Timestamp) -> Self {
        let mut cloud = published.and_then(|it| it.cloud.clone()).unwrap_or_default();
        cloud.avoided.retain(|avoided| avoided.until > now);
        // They would raise the prices that a report shows.
        cloud.spot_evictions.clear();
        Self { published, cloud: Arc::new(cloud), ..self }
    }

    pub fn of_class(&self, reference: &NodeClassRef) -> Arc<Catalog> {
        if let Some(catalog) = &self.file {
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
        let catalog = Arc::new(C::builtin_catalog(&settings, self.region, self.prices.as_ref(), &self.nodes));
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
        notes.push(self.provenance.note);
        notes
    }
}

impl<C: OfflineCloud> SnapshotInputs for Catalogs<'_, C> {
    fn catalog(&self, class: &NodeClassRef) -> Option<Arc<Catalog>> {
        let catalog = self.of_class(class);
        Some(if self.cloud.avoided.is_empty() {
            catalog
        } else {
            Arc::new(catalog.without_avoided(&self.cloud))
        })
    }

    fn why_backing_off(&self, pool: &NodePool, now: Timestamp) -> Option<String> {
        let back_off =
            self.published?.back_offs.iter().find(|it| it.node_pool == pool.name() && it.until > now)?;
        Some(back_off.message.clone())
    }

    fn quota(&self, unlaunched: &[(&str, &Choice)]) -> Quota {
        let (mut left, built) = (quota_left(&self.cloud.quotas), self.built.borrow());
        let catalogs = || self.file.iter().chain(built.iter().map(|(_, catalog)| catalog));
        for (size, offering) in
            unlaunched.iter().filter_map(|(_, choice)| catalogs().find_map(|it| it.find(choice)))
        {
            for name in offering.quotas.iter() {
                left.entry(name.clone()).and_modify(|left| *left = left.saturating_sub(size.quota_units));
            }
        }
        left
    }

    fn cloud_status(&self) -> Arc<CloudStatus> {
        self.cloud.clone()
    }

    fn spend_cap(&self) -> Option<f64> {
        self.published?.spend_cap
    }
}
