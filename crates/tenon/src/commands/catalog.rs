//! `tenon catalog`: the sizes that can be bought, filtered, as a table or as a `--catalog` file.

use std::{collections::BTreeSet, path::PathBuf, process::ExitCode, sync::Arc};

use anyhow::{Context, ensure};
use serde::Serialize;
use tenon_api::{
    Quantity, Requirement,
    names::{ON_DEMAND, SPOT, label, resource},
    text,
};
use tenon_azure::labels;
use tenon_planner::{Catalog, InstanceType, Offering};

use crate::{
    cluster::{Cluster, SizeArgs, Sizes},
    input::catalog_file::CatalogFile,
    output::{self, DIM, Format, PLAIN, Page, Report},
};

#[derive(clap::Args)]
pub struct Args {
    /// Only sizes whose name contains one of these, in any case
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Only these families, such as D,E
    #[arg(long, value_delimiter = ',')]
    family: Vec<String>,
    /// Only this architecture
    #[arg(long, value_parser = ["amd64", "arm64"])]
    arch: Option<String>,
    /// Only offerings of this capacity type
    #[arg(long, value_name = "TYPE", value_parser = [ON_DEMAND, SPOT])]
    capacity_type: Option<String>,
    /// Only sizes with this much CPU left for pods
    #[arg(long, value_name = "QUANTITY")]
    min_cpu: Option<Quantity>,
    /// Only sizes with this much memory left for pods, such as 32Gi
    #[arg(long, value_name = "QUANTITY")]
    min_memory: Option<Quantity>,
    /// Only sizes with a GPU
    #[arg(long)]
    gpu: bool,
    /// Only what the NodePool in these files allows, with the settings of its class
    #[arg(short, long = "filename", value_name = "PATH")]
    files: Vec<PathBuf>,
    /// Which NodePool, if the files have several
    #[arg(long, value_name = "NAME", requires = "files")]
    pool: Option<String>,
    /// How to print the result; json is the format of --catalog
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    sizes: SizeArgs,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let cluster =
        if args.files.is_empty() { Cluster::default() } else { Cluster::from_files(&args.files, "default")? };
    let pool = match &args.pool {
        Some(name) => {
            Some(cluster.index.pool(name).with_context(|| format!("the input has no NodePool {name}"))?)
        }
        None => {
            let names: Vec<_> = cluster.index.pools().map(|pool| pool.name()).collect();
            ensure!(names.len() < 2, "choose a NodePool with --pool: {}", text::list(names, 10));
            cluster.index.pools().next()
        }
    };
    let mut sizes = Sizes::new(&args.sizes, None)?;
    let all = sizes.of_class(
        &pool.map_or_else(|| cluster.default_class(), |pool| pool.class().clone()),
        &cluster.classes,
    );

    let mut requirements = Vec::new();
    if let Some(pool) = pool {
        requirements.clone_from(&pool.spec.template.spec.requirements);
        requirements.extend(pool.node_labels().iter().map(|(key, value)| Requirement::equals(key, value)));
    }
    requirements.extend(args.arch.iter().map(|arch| Requirement::equals(label::ARCH, arch)));
    requirements
        .extend(args.capacity_type.iter().map(|kind| Requirement::equals(label::CAPACITY_TYPE, kind)));
    let canonical = requirements.into_iter().map(Requirement::canonical);
    let requirements: Vec<_> =
        canonical.filter(|requirement| all.label_keys.contains(&requirement.key)).collect();

    let wanted = all.instance_types().iter().filter(|size| args.admits(size));
    let mut catalog = Catalog::new(wanted.filter_map(|size| narrowed(size, &requirements)));
    catalog.selectable_labels.clone_from(&all.selectable_labels);
    Listing { file: CatalogFile::new(&catalog), catalog, notes: sizes.notes() }.print(args.output)?;
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn admits(&self, size: &InstanceType) -> bool {
        let family = size.labels.get(labels::SKU_FAMILY).map_or("", String::as_str);
        let has = |least: &Option<Quantity>, name| {
            least.iter().all(|least| least.amount(name) <= size.allocatable.get(name))
        };
        let name = size.name.to_lowercase();
        (self.names.is_empty() || self.names.iter().any(|part| name.contains(&part.to_lowercase())))
            && (self.family.is_empty()
                || self.family.iter().any(|wanted| wanted.eq_ignore_ascii_case(family)))
            && has(&self.min_cpu, resource::CPU)
            && has(&self.min_memory, resource::MEMORY)
            && (!self.gpu || gpus(size) > 0)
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

#[derive(Serialize)]
struct Listing {
    #[serde(flatten)]
    file: CatalogFile,
    #[serde(skip)]
    catalog: Catalog,
    #[serde(skip)]
    notes: Vec<String>,
}

impl Report for Listing {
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
