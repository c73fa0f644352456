//! Plans for a snapshot's pending pods, and lets through only what the checker accepts.

use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use tenon_api::WaitReason;
use tenon_planner::{CheckedPlan, Options, Pod, Snapshot, Unplaced, growth::with_room_to_grow};
use tenon_runtime::Panic;

/// Plans for the pending pods. `on_fault` hears of each plan that the checker rejects, and of each panic.
/// The snapshot is left with the pods that the plan is for.
pub fn plan(snapshot: &mut Snapshot, options: &Options, on_fault: impl Fn(&str)) -> CheckedPlan {
    isolating_faults(snapshot, |snapshot| {
        let rejected = |violation| {
            format!("Tenon's plan for this pod failed its own check, which is a bug: {violation}")
        };
        catching_panics(|| {
            tenon_planner::checked_plan(snapshot, options)
                .map_err(rejected)
                .map(|plan| with_room_to_grow(snapshot, options, plan))
        })
        .inspect_err(|fault| on_fault(fault))
    })
}

fn catching_panics(plan: impl FnOnce() -> Result<CheckedPlan, String>) -> Result<CheckedPlan, String> {
    catch_unwind(AssertUnwindSafe(plan)).unwrap_or_else(|panic| Err(Panic::from(panic).to_string()))
}

/// A workload that trips a planner bug must not starve the rest, so a batch that fails is bisected by workload.
fn isolating_faults(
    snapshot: &mut Snapshot,
    plan: impl Fn(&Snapshot) -> Result<CheckedPlan, String>,
) -> CheckedPlan {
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
                    rejected.push(Unplaced { pods: second_half.concat(), cause: WaitReason::Bug, reason });
                } else {
                    parts.extend([second_half.concat(), workloads.concat()]);
                }
            }
        }
    }
    CheckedPlan { unplaced: rejected, ..CheckedPlan::default() }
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
                Ok(CheckedPlan {
                    existing: vec![Placement { node: 0, pods: snapshot.pending.clone() }],
                    ..CheckedPlan::default()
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
