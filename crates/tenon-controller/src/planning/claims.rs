//! The parts of a new claim that the planner does not decide: its name, and the pods that it is kept for.

use std::{collections::BTreeSet, sync::Arc};

use tenon_api::{NodePool, PlanRecord, Taint, text};
use tenon_planner::{NewNode, Pod};
use tenon_state::Index;

/// Adds pods to what a claim is kept for. An unbound pod is assigned to the claim. For a bound one, the claim
/// expects a successor, and replaces the claim that the pod is on.
pub fn assign_pods(index: &Index, record: &mut PlanRecord, pods: &[Arc<Pod>]) {
    // Pods that are gone would otherwise pile up in a claim that takes long to boot.
    if !record.pods.is_empty() {
        let named: BTreeSet<String> = record.pods.drain(..).collect();
        record.pods.extend(index.pods().map(|pod| &pod.uid).filter(|uid| named.contains(*uid)).cloned());
    }
    for pod in pods.iter().filter(|pod| !pod.is_spare()) {
        let Some(node) = &pod.node else {
            record.pods.push(pod.uid.clone());
            continue;
        };
        *record.expects.entry(pod.successor_key()).or_default() += 1;
        let claim = index.node(node).and_then(|node| index.claim_of(node));
        record.replaces.extend(claim.map(|claim| claim.name().to_owned()));
    }
    for list in [&mut record.pods, &mut record.replaces] {
        list.sort();
        list.dedup();
    }
}

/// `3 pods of default/web and default/db`.
pub fn describe_pods(pods: &[Arc<Pod>]) -> String {
    let workloads: BTreeSet<String> = pods.iter().map(|pod| pod.workload()).collect();
    format!("{} of {}", text::count(pods.len(), "pod"), text::list(workloads, 3))
}

/// False if a reservation would keep out a pod that the node, or one of its planned pods, waits for.
pub fn can_reserve(index: &Index, pool: &NodePool, node: &NewNode) -> bool {
    let (spec, reservation) = (&pool.spec.template.spec, Taint::reserved("any"));
    // The successor of the pod that a follower needs is bound before Tenon can give it the toleration, and so would
    // be kept off the only node that has room for both.
    let is_moving_follower = |pod: &Arc<Pod>| pod.node.is_some() && pod.shape.needs_neighbour();
    let needs_barred_daemon = |pod: &Arc<Pod>| {
        pod.shape.required_affinities().any(|term| {
            let mut daemons = index.daemon_sets().map(|set| &set.shape);
            daemons
                .any(|it| term.selector.matches(&it.labels) && !reservation.is_tolerated_by(&it.tolerations))
        })
    };
    if node.pods.iter().any(|pod| is_moving_follower(pod) || needs_barred_daemon(pod)) {
        return false;
    }
    if spec.startup_taints().is_empty()
        && node.requests.extended().next().is_none()
        && node.drivers.is_empty()
    {
        return true;
    }
    // Selectors are not consulted: a device plugin often selects a label that only another DaemonSet adds.
    index.daemon_sets().map(|set| &set.shape.tolerations).all(|tolerations| {
        reservation.is_tolerated_by(tolerations)
            || !spec.taints().iter().all(|taint| taint.is_tolerated_by(tolerations))
    })
}

/// The name is chosen here rather than by the API server, so that a repeated request makes no second claim.
pub fn claim_name(pool: &str) -> String {
    // As in Kubernetes: no vowels, so no words.
    const LETTERS: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
    // The name must fit a hostname, with a provider's prefix.
    const LONGEST_STEM: usize = 50;
    let stem: String = pool.chars().take(LONGEST_STEM).map(|c| if c == '.' { '-' } else { c }).collect();
    let suffix: String = (0..5).map(|_| char::from(LETTERS[fastrand::usize(..LETTERS.len())])).collect();
    format!("{stem}-{suffix}")
}
