//! Which node gives its pods to the canary of a new image.

use std::sync::Arc;

use jiff::Timestamp;
use tenon_api::{
    Condition,
    DisruptionReason::{Drifted, Underutilized},
    Status,
    names::condition::DRIFTED,
};

use super::{
    Candidates, DisruptionOptions, KeepReason,
    candidates::{Guards, drifted_since},
};
use crate::{Node, Snapshot, Stage, drift::reason};

/// How many nodes one choice plans for.
const MOST_PLANS: usize = 3;

/// The claim of one of the `eligible` nodes that could be replaced now, else why the best of them could not. `None`
/// if none runs a pod to try the image with. Each `round` plans for other nodes.
pub fn choose(
    mut snapshot: Snapshot,
    options: &DisruptionOptions,
    eligible: impl Fn(&Node) -> bool,
    round: usize,
    now: Timestamp,
) -> Option<Result<String, KeepReason>> {
    let is_working =
        |node: &Node| node.stage == Stage::Running && node.ready && node.movable_pods().any(|pod| pod.ready);
    let mut guards = Guards::new(&snapshot, now);
    let nodes = snapshot.nodes.iter().enumerate();
    let nodes = nodes.filter(|(_, node)| is_working(node) && drifted_since(node).is_none() && eligible(node));
    // Under a terminationGracePeriod drift takes even a protected node, so those come last.
    let mut ranked: Vec<_> = nodes
        .map(|(at, node)| (guards.check(node, Underutilized).is_err(), node.movable_pods().count(), at))
        .collect();
    ranked.sort_unstable();
    for (.., at) in &ranked {
        let claim = Arc::make_mut(Arc::make_mut(&mut snapshot.nodes[*at]).claim.as_mut()?);
        let drifted = Condition::new(DRIFTED, Status::True, reason::IMAGE_CANARY, "");
        claim.status.get_or_insert_default().conditions.set(drifted, None, now);
    }
    let candidates = Candidates::new(&snapshot, options, now);
    let nodes = || ranked.iter().map(|(.., at)| &*snapshot.nodes[*at]);
    let is_free = |node: &&Node| {
        candidates.caps.admits(node, Drifted).is_ok()
            && candidates.candidates.iter().any(|it| it.node.name == node.name)
    };
    let free: Vec<_> = nodes().filter(is_free).collect();
    let rotated = free.iter().cycle().skip(round * (MOST_PLANS - 1) % free.len().max(1));
    let tried = nodes().next().into_iter().chain(rotated.take(free.len().min(MOST_PLANS - 1)).copied());
    let mut first_refusal = None;
    for node in tried {
        match candidates.explain(&node.name) {
            Ok(_) => return Some(Ok(node.claim_name().to_owned())),
            Err(kept) => _ = first_refusal.get_or_insert(kept),
        }
    }
    first_refusal.map(Err)
}
