//! Checks plans independently. It shares no placement code with the planner, and works from the scheduler's
//! rules and from what a claim's requirements would let the cloud launch.

mod devices;
mod host;
mod limits;
mod lookup;
mod neighbours;
mod purchase;

use std::{collections::BTreeMap, sync::Arc};

use rustc_hash::{FxHashMap, FxHashSet};
use tenon_api::Resources;

use self::host::{Host, PossibleNode};
pub(crate) use self::purchase::approve;
pub use self::purchase::{CheckedPlan, Purchase, checked_plan};
use crate::{Options, Plan, Pod, PodShape, Snapshot};

/// The first rule that a plan breaks.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{subject}: {problem}")]
pub struct Violation {
    /// A node, pod, pool or quota.
    pub subject: String,
    pub problem: String,
}

type Outcome = Result<(), Violation>;

fn violation(subject: impl ToString, problem: impl ToString) -> Violation {
    Violation { subject: subject.to_string(), problem: problem.to_string() }
}

/// Checks that the scheduler could bind every pod as planned, whichever fallback each claim launches,
/// and that the chosen offerings stay within limits, quota and the cap on spending.
pub fn check(snapshot: &Snapshot, options: &Options, plan: &Plan) -> Result<(), Violation> {
    accounts_for_each_pod(snapshot, plan)?;
    let limits = limits::Limits::new(snapshot);
    limits.allow(plan)?;
    let hosts = host::all(snapshot, options, &limits, plan)?;
    let mut suited = FxHashSet::default();
    for host in hosts.iter().filter(|host| !host.added.is_empty()) {
        for pod in host.added.chunk_by(|a, b| Arc::ptr_eq(&a.shape, &b.shape)).map(|run| &run[0]) {
            let PodShape { node_selector, required_terms, tolerations, node_features, unsupported, .. } =
                &*pod.shape;
            if suited.insert((
                host.identity(),
                node_selector,
                required_terms,
                tolerations,
                node_features,
                unsupported,
            )) {
                suits(host, pod)?;
            }
        }
        has_room(snapshot, host)?;
    }
    devices::check(snapshot, &hosts)?;
    neighbours::check(snapshot, options, &hosts)
}

fn accounts_for_each_pod(snapshot: &Snapshot, plan: &Plan) -> Outcome {
    let mut unseen = FxHashMap::<_, i64>::default();
    snapshot.pending.iter().for_each(|pod| *unseen.entry(Arc::as_ptr(pod)).or_default() += 1);
    let placed = plan.new_nodes.iter().map(|node| &node.pods).chain(plan.existing.iter().map(|on| &on.pods));
    for pod in placed.chain(plan.unplaced.iter().map(|unplaced| &unplaced.pods)).flatten() {
        match unseen.get_mut(&Arc::as_ptr(pod)) {
            Some(times) if *times > 0 => *times -= 1,
            Some(_) => return Err(violation(pod.id(), "is in the plan twice")),
            None => return Err(violation(pod.id(), "is not pending")),
        }
    }
    let missing = snapshot.pending.iter().find(|pod| unseen[&Arc::as_ptr(pod)] > 0);
    missing.map_or(Ok(()), |pod| Err(violation(pod.id(), "is missing from the plan")))
}

fn suits(host: &Host, pod: &Pod) -> Outcome {
    let broken = |possible: &PossibleNode, problem: String| {
        Err(violation(host.name(possible), format!("{} {problem}", pod.id())))
    };
    for possible in host.possible_nodes.iter() {
        if let Some(unsupported) = &pod.shape.unsupported {
            return broken(possible, format!("cannot be planned: {unsupported}"));
        } else if let Some(taint) = possible.untolerated_taint(&pod.shape) {
            return broken(possible, format!("does not tolerate {taint}"));
        } else if let Some(features) = pod.shape.node_features.missing_from(possible.features) {
            return broken(possible, format!("needs the feature {features}"));
        } else if !possible.is_selected_by(&pod.shape) {
            return broken(possible, "does not select it".to_owned());
        }
    }
    Ok(())
}

/// Resources, volumes and host ports.
fn has_room(snapshot: &Snapshot, host: &Host) -> Outcome {
    let asked: Resources = host.added.iter().map(|pod| &pod.shape.requests).sum();
    let (mut topologies, mut attached) = (FxHashSet::default(), BTreeMap::<_, FxHashSet<_>>::new());
    let mut disks = FxHashSet::default();
    for pod in host.added.iter().filter(|pod| !pod.volume_claims.is_empty()) {
        let volumes = snapshot.storage.resolve(pod).map_err(|problem| violation(pod.id(), problem))?;
        disks.extend(snapshot.disk_types_of(&volumes));
        topologies.extend(volumes.topologies);
        for (driver, id) in volumes.attachments {
            attached.entry(driver).or_default().insert(id);
        }
    }
    let residents = host.residents.iter().filter(|_| !attached.is_empty());
    let mounted: Vec<_> = residents.filter_map(|pod| snapshot.storage.resolve(pod).ok()).collect();
    for (driver, id) in mounted.into_iter().flat_map(|volumes| volumes.attachments) {
        attached.get_mut(&driver).map(|ids| ids.insert(id));
    }
    let with_ports: Vec<_> = host.added.iter().filter(|pod| !pod.shape.host_ports.is_empty()).collect();
    for possible in host.possible_nodes.iter() {
        let broken = |problem: String| Err(violation(host.name(possible), problem));
        if !asked.fits_in(&possible.room) {
            let mut short = asked.iter().filter(|(name, amount)| *amount > possible.room.get(name));
            return broken(format!("has too little {}", short.next().unwrap_or_default().0));
        }
        if !topologies.iter().all(|terms| terms.iter().any(|term| possible.meets(term))) {
            return broken("is out of reach of a volume".to_owned());
        }
        if let Some(disk) = disks.iter().find(|disk| !possible.attaches(disk)) {
            return broken(format!("cannot attach a {} disk", disk.name));
        }
        for (driver, ids) in &attached {
            if possible.missing_drivers.is_some_and(|missing| missing.contains(driver)) {
                return broken(format!("will not have the driver {driver}"));
            } else if possible.volume_slots.get(driver).is_some_and(|slots| ids.len() > *slots as usize) {
                return broken(format!("cannot attach {} volumes of {driver}", ids.len()));
            }
        }
        for (at, pod) in with_ports.iter().enumerate() {
            let others = host.residents.iter().chain(with_ports[..at].iter().copied()).map(|pod| &*pod.shape);
            let mut taken =
                others.chain(possible.daemons.iter().copied()).flat_map(|shape| &shape.host_ports);
            if let Some(port) =
                taken.find(|port| pod.shape.host_ports.iter().any(|own| own.clashes_with(port)))
            {
                return broken(format!("has host port {} taken twice", port.port));
            }
        }
    }
    Ok(())
}
