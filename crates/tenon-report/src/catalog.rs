//! `tenon catalog`: the sizes that can be bought, filtered, as a table or as a `--catalog` file.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::{Context, ensure};
use serde::Serialize;
use tenon_api::{
    Quantity, Requirement,
    names::{ON_DEMAND, SPOT, label, resource},
    text,
};
use tenon_planner::{Catalog, InstanceType, Offering};

use crate::{
    OfflineCloud, Provenance,
    cluster::{CatalogSource, Catalogs, Cluster},
    input::catalog_file::CatalogFile,
    output::{self, DIM, PLAIN, Page, Report},
};

/// Which sizes and offerings to list. An empty list or `None` excludes nothing.
pub struct Filter {
    /// A size's name must contain one of these, in any case.
    pub names: Vec<String>,
    pub families: Vec<String>,
    pub arch: Option<String>,
    pub capacity_type: Option<String>,
    /// Compared with what is allocatable, as is `min_memory`.
    pub min_cpu: Option<Quantity>,
    pub min_memory: Option<Quantity>,
    pub needs_gpu: bool,
    /// The pool whose requirements and class apply. It can be left out if the cluster has at most one.
    pub pool: Option<String>,
}

#[derive(Serialize)]
pub struct CatalogReport {
    #[serde(flatten)]
    file: CatalogFile,
    #[serde(skip)]
    catalog: Catalog,
    #[serde(skip)]
    pub warning: Option<String>,
    #[serde(skip)]
    notes: Vec<String>,
}

impl CatalogReport {
    pub fn of<C: OfflineCloud>(
        cluster: &Cluster<C>,
        source: &CatalogSource,
        filter: &Filter,
    ) -> anyhow::Result<Self> {
        let pool = match &filter.pool {
            Some(name) => {
                Some(cluster.index.pool(name).with_context(|| format!("the input has no NodePool {name}"))?)
            }
            None => {
                let names: Vec<_> = cluster.index.pools().map(|pool| pool.name()).collect();
                ensure!(names.len() < 2, "choose a NodePool with --pool: {}", text::list(names, 10));
                cluster.index.pools().next()
            }
        };
        let catalogs = Catalogs::<C>::new(source, &cluster.classes, &cluster.index)?;
        let all =
            catalogs.of_class(&pool.map_or_else(|| cluster.default_class(), |pool| pool.class().clone()));

        let mut requirements = Vec::new();
        if let Some(pool) = pool {
            requirements.clone_from(&pool.spec.template.spec.requirements);
            requirements
                .extend(pool.node_labels().iter().map(|(key, value)| Requirement::equals(key, value)));
        }
        requirements.extend(filter.arch.iter().map(|arch| Requirement::equals(label::ARCH, arch)));
        requirements
            .extend(filter.capacity_type.iter().map(|kind| Requirement::equals(label::CAPACITY_TYPE, kind)));
        let canonical = requirements.into_iter().map(Requirement::canonical);
        let requirements: Vec<_> =
            canonical.filter(|requirement| all.label_keys.contains(&requirement.key)).collect();

        let wanted = all.instance_types().iter().filter(|size| filter.admits(size, C::FAMILY_LABEL));
        let mut catalog = Catalog::new(wanted.filter_map(|size| narrowed(size, &requirements)));
        catalog.selectable_labels.clone_from(&all.selectable_labels);
        let Provenance { note, warning } = catalogs.provenance.clone();
        let price_source = warning.iter().fold(note, |note, warning| format!("{note} {warning}"));
        Ok(Self {
            file: CatalogFile::new(&catalog, Some(price_source)),
            catalog,
            warning,
            notes: catalogs.into_notes(),
        })
    }
}

impl Filter {
    fn admits(&self, size: &InstanceType, family_label: &str) -> bool {
        let family = size.labels.get(family_label).map_or("", String::as_str);
        let has = |least: &Option<Quantity>, name| {
            least.iter().all(|least| least.amount(name) <= size.allocatable.get(name))
        };
        let name = size.name.to_lowercase();
        (self.names.is_empty() || self.names.iter().any(|part| name.contains(&part.to_lowercase())))
            && (self.families.is_empty()
                || self.families.iter().any(|wanted| wanted.eq_ignore_ascii_case(family)))
            && has(&self.min_cpu, resource::CPU)
            && has(&self.min_memory, resource::MEMORY)
            && (!self.needs_gpu || gpus(size) > 0)
    }
}

/// The size with only the offerings that meet the requirements, if any does.
fn narrowed(size: &InstanceType, requirements: &[Requirement]) -> Option<InstanceType> {
    let meets = |offering: &&Offering| {
        let labels = size.labels_with(offering);
        requirements.iter().all(|requirement| requirement.matches(&labels))
    };
    let offerings: Vec<_> = size.offerings.iter().filter(meets).cloned().collect();
    (!offerings.is_empty()).then(|| InstanceType { offerings, ..size.clone() })
}

fn gpus(size: &InstanceType) -> i64 {
    size.capacity.extended().filter(|(name, _)| name.ends_with("/gpu")).map(|(_, count)| count).sum()
}

fn lowest_price(size: &InstanceType, capacity_type: &str) -> Option<f64> {
    let of_type = size.offerings.iter().filter(|offering| offering.capacity_type() == capacity_type);
    of_type.filter_map(|offering| offering.price).min_by(f64::total_cmp)
}

impl Report for CatalogReport {
    fn write(&self, page: &mut Page) {
        let mut sizes: Vec<&Arc<InstanceType>> = self.catalog.instance_types().iter().collect();
        let rank = |size| lowest_price(size, ON_DEMAND).or(lowest_price(size, SPOT)).unwrap_or(f64::INFINITY);
        sizes.sort_by(|a, b| rank(a).total_cmp(&rank(b)).then_with(|| text::natural_order(&a.name, &b.name)));
        let rows = sizes.iter().map(|size| {
            let zones: BTreeSet<_> =
                size.offerings.iter().filter_map(|o| o.zone().rsplit('-').next()).collect();
            let cells = [
                size.name.clone(),
                size.labels.get(label::ARCH).cloned().unwrap_or_default(),
                output::cores(size.allocatable.cpu),
                output::gib(size.allocatable.memory),
                gpus(size).to_string(),
                output::price(lowest_price(size, ON_DEMAND)),
                output::price(lowest_price(size, SPOT)),
                Vec::from_iter(zones).join(","),
            ];
            (PLAIN, cells)
        });
        page.table(["SIZE", "ARCH", ">CPU", ">MEMORY", ">GPUS", ">ON-DEMAND", ">SPOT", "ZONES"], rows);
        let count = text::count(sizes.len(), "size");
        page.gap().line(
            PLAIN,
            format_args!("{count}. CPU and memory are what is left for pods; prices are USD an hour."),
        );
        page.section(DIM, "Notes", &self.notes);
    }
}
