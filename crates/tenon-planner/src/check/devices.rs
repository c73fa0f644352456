//! Whether the pods that a plan adds to each host get their devices. The allocator is the planner's own; the
//! differential test holds it to kube-scheduler's.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Outcome, host::Host, violation};
use crate::Snapshot;

pub(super) fn check(snapshot: &Snapshot, hosts: &[Host]) -> Outcome {
    let mut claim_hosts = FxHashMap::default();
    for (at, host) in hosts.iter().enumerate() {
        let mut claimants = Vec::new();
        for pod in host.added.iter() {
            let needs = snapshot.device_needs(pod).map_err(|problem| violation(pod.id(), problem))?;
            if let Some(id) =
                needs.shared_claims().find(|id| *claim_hosts.entry((*id).clone()).or_insert(at) != at)
            {
                return Err(violation(format!("ResourceClaim {id}"), "has pods on two nodes"));
            }
            claimants.extend((!needs.is_empty()).then_some((pod, needs)));
        }
        let mut seen = FxHashSet::default();
        for possible in host.possible_nodes.iter().filter(|_| !claimants.is_empty()) {
            let mut allocated = claimants.iter().flat_map(|(_, needs)| &needs.allocated);
            if let Some((claim, _)) =
                allocated.find(|(_, reach)| !reach.is_empty() && !reach.iter().any(|it| possible.meets(it)))
            {
                return Err(violation(host.name(possible), format!("is out of reach of {claim}")));
            }
            if seen.insert(possible.inventory()) {
                let mut usage = possible.device_usage(snapshot);
                for (pod, needs) in &claimants {
                    usage.take(needs).map_err(|(claim, _)| {
                        violation(host.name(possible), format!("has no devices for {claim} of {}", pod.id()))
                    })?;
                }
            }
        }
    }
    Ok(())
}
