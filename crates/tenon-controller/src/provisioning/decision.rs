//! Plans for a snapshot's pending pods, and lets through only what the checker accepts.

use std::{collections::BTreeMap, sync::Arc};

use tenon_planner::{Options, Plan, Pod, Snapshot, Unplaced};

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
        let plan = checked_plan(&mut snapshot, &context.planner);
        context.metrics.planned(started);
        (snapshot, plan)
    });
    planning.await.inspect_err(|error| tracing::error!(%error, "the planner failed")).ok()
}

/// A workload that trips a planner bug must not starve the rest: after a rejection, halves are tried.
fn checked_plan(snapshot: &mut Snapshot, options: &Options) -> Plan {
    let mut rejected = Vec::new();
    let mut parts = vec![std::mem::take(&mut snapshot.pending)];
    while let Some(part) = parts.pop() {
        snapshot.pending = part;
        let mut plan = tenon_planner::plan(snapshot, options);
        match tenon_planner::check(snapshot, options, &plan) {
            Ok(()) if parts.is_empty() || !plan.new_nodes.is_empty() => {
                plan.unplaced.append(&mut rejected);
                return plan;
            }
            Ok(()) => rejected.append(&mut plan.unplaced),
            Err(violation) => {
                tracing::error!(%violation, "the checker rejected a plan");
                let mut workloads = by_workload(std::mem::take(&mut snapshot.pending));
                let second_half = workloads.split_off(workloads.len() / 2);
                if workloads.is_empty() {
                    let reason = format!(
                        "Tenon's plan for this pod failed its own check, which is a bug: {violation}"
                    );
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
