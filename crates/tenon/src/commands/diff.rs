//! `tenon diff`: which nodes a change would replace, before it is applied.

use std::{collections::BTreeMap, path::PathBuf, process::ExitCode};

use anyhow::ensure;
use jiff::Timestamp;
use tenon_api::{NodeClaim, NodeClassRef, NodePool, names::condition};
use tenon_azure::class::foreseen_drift;
use tenon_planner::{
    Snapshot, Stage,
    disruption::{self, Rules},
    drift::{self, Drift},
};

use super::Query;
use crate::{cluster::Class, connection::block_on, output::Report, reports::diff::DiffReport};

#[derive(clap::Args)]
pub struct Args {
    /// The NodePools and classes as they would be applied: files, folders, or - for standard input
    #[arg(short, long = "filename", value_name = "PATH", num_args = 1.., required = true)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    query: Query,
}

type Classes = BTreeMap<NodeClassRef, Class>;

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (mut cluster, now) = (block_on(args.query.source.load())?, Timestamp::now());
    let (before, old_classes) = (cluster.snapshot(&args.query.sizes, now)?, cluster.classes.clone());
    cluster.apply_files(&args.files, "default")?;
    let after = cluster.snapshot(&args.query.sizes, now)?;
    for pool in &after.pools {
        match before.pool(pool.name()) {
            Some(old) => check_update(&old.object, &pool.object)?,
            None => cluster.note(format!("NodePool {} is new, and so has no nodes.", pool.name())),
        }
    }

    let (mut drifted, mut cleared) = (Vec::new(), Vec::new());
    for node in after.nodes.iter().filter(|node| !matches!(node.stage, Stage::Planned | Stage::Leaving)) {
        let Some(claim) = &node.claim else { continue };
        let was = drift_of(claim, &before, &old_classes, &old_classes);
        match drift_of(claim, &after, &old_classes, &cluster.classes) {
            Some(drift) => drifted.push((&**node, drift)),
            None if was.is_some() && claim.conditions().is_true(condition::DRIFTED) => {
                cleared.push(node.name.clone())
            }
            None => {}
        }
    }
    let names: Vec<_> = drifted.iter().map(|(node, _)| node.name.as_str()).collect();
    let preview = disruption::preview(&after, &Rules::default(), now, &names);
    if !preview.replacements.is_empty() {
        cluster.note("A rollout goes node by node; the new nodes are where it and consolidation end up.");
    }
    DiffReport::new(&before, &drifted, cleared, &preview, cluster.notes).print(args.query.output)?;
    Ok(ExitCode::SUCCESS)
}

/// A preview of a change that cannot be made would mislead.
fn check_update(old: &NodePool, new: &NodePool) -> anyhow::Result<()> {
    let (name, was, is) = (new.name(), old.class(), new.class());
    ensure!(
        (&was.group, &was.kind) == (&is.group, &is.kind),
        "NodePool {name}: the group and kind of nodeClassRef cannot change; `tenon migrate` makes a new pool"
    );
    ensure!(old.is_static() == new.is_static(), "NodePool {name}: spec.replicas cannot be added or removed");
    Ok(())
}

fn drift_of(claim: &NodeClaim, snapshot: &Snapshot, old: &Classes, new: &Classes) -> Option<Drift> {
    let pool = claim.pool().and_then(|name| snapshot.pool(name));
    pool.and_then(|pool| drift::from_pool(claim, &pool.object)).or_else(|| {
        let (was, is) = (old.get(claim.class())?, new.get(claim.class())?);
        let (reason, message) = match foreseen_drift(claim, &was.spec, &is.spec) {
            Some((reason, message)) => (reason, message),
            None => ("NodeClassDrift", was.other_change(is)?),
        };
        Some(Drift::Provider { reason: reason.to_owned(), message })
    })
}
