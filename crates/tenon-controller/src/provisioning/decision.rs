//! Plans for a snapshot's pending pods, and lets through only what the checker accepts.

use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use tenon_planner::{Options, Plan, Pod, Snapshot, Unplaced};
use tenon_runtime::Panic;

use crate::Context;

/// The checked plan, with the snapshot that it refers to. `None` if there is nothing to plan for.
pub async fn decide(context: &Arc<Context>, mut snapshot: Snapshot) -> Option<(Snapshot, Plan)> {
    snapshot.pending.retain(|pod| !pod.shape.shuns_pools());
    if snapshot.pending.is_empty() {
        return None;
    }
    let context = context.clone();
    let planning = tenon_runtime::compute(move || {
        let started = tokio::time::Instant::now();
        let plan = isolating_faults(&mut snapshot, |snapshot| {
            let outcome = checked_plan(snapshot, &context.planner);
            if let Err(fault) = &outcome {
                tracing::error!(fault, "the checker rejected a plan, or the planner panicked");
                context.metrics.reconcile_failed("provisioning");
            }
            outcome
        });
        context.metrics.planned(started);
        (snapshot, plan)
    });
    planning.await.inspect_err(|error| tracing::error!(%error, "the planner failed")).ok()
}

fn checked_plan(snapshot: &Snapshot, options: &Options) -> Result<Plan, String> {
    catching_panics(|| {
        let plan = tenon_planner::plan(snapshot, options);
        tenon_planner::check(snapshot, options, &plan).map_err(|violation| {
            format!("Tenon's plan for this pod failed its own check, which is a bug: {violation}")
        })?;
        Ok(plan)
    })
}

fn catching_panics(plan: impl FnOnce() -> Result<Plan, String>) -> Result<Plan, String> {
    catch_unwind(AssertUnwindSafe(plan)).unwrap_or_else(|panic| Err(Panic::from(panic).to_string()))
}

/// A workload that trips a planner bug must not starve the rest: after a fault, halves are tried.
fn isolating_faults(snapshot: &mut Snapshot, plan: impl Fn(&Snapshot) -> Result<Plan, String>) -> Plan {
    let mut rejected = Vec::new();
    let mut parts = vec![std::mem::take(&mut snapshot.pending)];
    while let Some(part) = parts.pop() {
        snapshot.pending = part;
        match plan(snapshot) {
            Ok(mut plan) if parts.is_empty() || !plan.new_nodes.is_empty() => {
                plan.unplaced.append(&mut rejected);
                return plan;
            }
            Ok(mut plan) => rejected.append(&mut plan.unplaced),
            Err(reason) => {
                let mut workloads = by_workload(std::mem::take(&mut snapshot.pending));
                let second_half = workloads.split_off(workloads.len() / 2);
                if workloads.is_empty() {
                    rejected.push(Unplaced { pods: second_half.concat(), reason });
                } else {
                    parts.extend([second_half.concat(), workloads.concat()]);
                }
            }
        }
    }
    Plan { unplaced: rejected, ..Plan::default() }
}

fn by_workload(pods: Vec<Arc<Pod>>) -> Vec<Vec<Arc<Pod>>> {
    let mut workloads = BTreeMap::<_, Vec<_>>::new();
    pods.into_iter().for_each(|pod| workloads.entry(pod.workload()).or_default().push(pod));
    workloads.into_values().collect()
}

#[cfg(test)]
mod tests {
    use tenon_planner::Placement;

    use super::*;

    #[test]
    fn a_panic_costs_only_the_workload_that_causes_it() {
        let pod = |name: &str| Arc::new(Pod { name: name.into(), ..Pod::default() });
        let mut snapshot =
            Snapshot { pending: ["a", "bad", "c", "d"].map(pod).into(), ..Snapshot::default() };
        let plan = isolating_faults(&mut snapshot, |snapshot| {
            catching_panics(|| {
                assert!(snapshot.pending.iter().all(|pod| pod.name != "bad"), "a bug");
                Ok(Plan {
                    existing: vec![Placement { node: 0, pods: snapshot.pending.clone() }],
                    ..Plan::default()
                })
            })
        });
        assert_eq!((plan.existing[0].pods.len(), plan.unplaced.len()), (2, 1));
        assert_eq!(
            (&*plan.unplaced[0].pods[0].name, &*plan.unplaced[0].reason),
            ("bad", "Tenon panicked, which is a bug: a bug")
        );
    }
}
