//! Whether a claim has drifted. The planner's `drift` module has each rule; this puts them in order.

use jiff::Timestamp;
use tenon_api::{
    HASH_VERSION, NodeClaim, NodePool,
    names::{annotation, condition::DRIFTED, label},
};
use tenon_cloud::{Presence, is_suspicious_loss};
use tenon_planner::{
    Node, Pod, Stage,
    drift::{self, Drift, reason},
};
use tenon_state::Index;

pub struct View<'a> {
    pub index: &'a Index,
    pub claim: &'a NodeClaim,
    pub pool: &'a NodePool,
    /// Whether the cloud still lists the claim's size.
    pub size: Presence,
    /// How many sizes the claim's class can buy now, if that is known.
    pub catalog_size: Option<usize>,
    /// What the provider says of the claim and its class.
    pub class: tenon_cloud::Drift,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Current,
    Drifted(Drift),
    /// The cause of the condition that the claim has can be neither confirmed nor ruled out.
    Unknown,
}

/// Judges a launched claim. The first cause found is the one reported.
pub fn next(view: View, now: Timestamp) -> Verdict {
    let View { index, claim, pool, .. } = view;
    if let Some(drift) = drift::from_pool(claim, pool) {
        return Verdict::Drifted(drift);
    }
    let stored = drift_reason(claim);
    match size_presence(&view) {
        Presence::Gone => {
            let size = claim.label(label::INSTANCE_TYPE).unwrap_or_default();
            return Verdict::Drifted(Drift::SizeGone(size.to_owned()));
        }
        Presence::Unknown if stored == Some(reason::SIZE_GONE) => return Verdict::Unknown,
        Presence::Unknown | Presence::Listed => {}
    }
    let is_from_provider = stored.is_some_and(|stored| !reason::ALL.contains(&stored));
    // The image controller sets that reason, and takes it back.
    let otherwise = if stored == Some(reason::IMAGE_CANARY) { Verdict::Unknown } else { Verdict::Current };
    match view.class {
        tenon_cloud::Drift::Drifted { reason, message } => {
            Verdict::Drifted(Drift::Provider { reason, message })
        }
        tenon_cloud::Drift::Unknown if is_from_provider => Verdict::Unknown,
        _ => daemon_drift(index, claim)
            .or_else(|| drift::from_age(claim, now))
            .map_or(otherwise, Verdict::Drifted),
    }
}

/// The reason of the claim's `Drifted` condition, if that is true.
pub fn drift_reason(claim: &NodeClaim) -> Option<&str> {
    claim.conditions().holding(DRIFTED).map(|condition| condition.reason.as_str())
}

/// Gives a claim whose hash is of another version today's hash, unless that would hide its drift.
pub fn update_hash(claim: &mut NodeClaim, pool: &NodePool) {
    let is_drifted = drift_reason(claim) == Some(reason::NODE_POOL);
    let annotations = claim.metadata.annotations.get_or_insert_default();
    annotations.insert(annotation::POOL_HASH_VERSION.to_owned(), HASH_VERSION.to_owned());
    if !is_drifted {
        annotations.insert(annotation::POOL_HASH.to_owned(), pool.template_hash());
    }
}

/// The provider distrusts a listing of sizes that is much shorter than its last one. After a restart it has no
/// last one, so the catalog is also compared with its length when the claim was made.
fn size_presence(view: &View) -> Presence {
    let is_cut_short = || {
        let then = view.claim.plan().catalog_size;
        is_suspicious_loss(then.saturating_sub(view.catalog_size.unwrap_or(then)), then)
    };
    if view.size == Presence::Gone && is_cut_short() { Presence::Unknown } else { view.size }
}

/// A node is not worth replacing for the one pod slot that `tenon agent` takes.
fn is_agent(pod: &Pod) -> bool {
    pod.shape.labels.get("app.kubernetes.io/name").is_some_and(|name| name == "tenon-agent")
}

fn daemon_drift(index: &Index, claim: &NodeClaim) -> Option<Drift> {
    let info = index.node_of(claim)?;
    let mut unschedulable = index
        .unschedulable_daemon_pods()
        .filter(|(pod, node)| *node == info.name && !is_agent(pod))
        .peekable();
    unschedulable.peek()?;
    let node = Node {
        claim: index.claim(claim.name()).cloned(),
        labels: info.labels.clone(),
        taints: claim.spec.node.taints().to_vec(),
        allocatable: info.allocatable.clone(),
        pods: index.pods_on(&info.name).cloned().collect(),
        ..Node::new(info.name.clone(), Stage::Running)
    };
    let daemon_sets: Vec<_> = index.daemon_sets().cloned().collect();
    unschedulable.find_map(|(pod, _)| drift::from_daemon(&node, pod, &daemon_sets))
}

#[cfg(test)]
mod tests {
    use tenon_api::{Condition, Status};
    use tenon_cloud::Drift::{None as Same, Unknown as Unchecked};

    use super::*;
    use crate::fixtures::{annotated, at, pool, running_claim};

    fn claim(stored: Option<&str>) -> NodeClaim {
        let mut claim = annotated(running_claim("a"), annotation::PLAN, r#"{"catalogSize": 100}"#);
        claim.metadata.labels.get_or_insert_default().insert(label::INSTANCE_TYPE.into(), "D2".into());
        if let Some(reason) = stored {
            let conditions = &mut claim.status.get_or_insert_default().conditions;
            conditions.set(Condition::new(DRIFTED, Status::True, reason, ""), None, at(0));
        }
        claim
    }

    #[test]
    fn what_cannot_be_told_neither_sets_nor_clears_the_condition() {
        let gone = Verdict::Drifted(Drift::SizeGone("D2".into()));
        let cases = [
            (None, Presence::Unknown, 100, Unchecked, Verdict::Current),
            (None, Presence::Gone, 99, Unchecked, gone),
            (None, Presence::Gone, 50, Unchecked, Verdict::Current),
            (Some(reason::SIZE_GONE), Presence::Unknown, 100, Same, Verdict::Unknown),
            (Some(reason::SIZE_GONE), Presence::Listed, 100, Unchecked, Verdict::Current),
            (Some("ImageDrift"), Presence::Listed, 100, Unchecked, Verdict::Unknown),
            (Some("ImageDrift"), Presence::Unknown, 100, Same, Verdict::Current),
            (Some(reason::NODE_POOL), Presence::Unknown, 100, Unchecked, Verdict::Current),
        ];
        for (stored, size, sizes, class, expected) in cases {
            let (index, claim, pool) = (&Index::default(), &claim(stored), &pool());
            let verdict = next(View { index, claim, pool, size, catalog_size: Some(sizes), class }, at(1));
            assert_eq!(verdict, expected, "{stored:?} {size:?} {sizes}");
        }
    }

    #[test]
    fn a_new_hash_version_drifts_nothing_and_hides_no_drift() {
        for (stored, stays_drifted) in [(None, false), (Some(reason::NODE_POOL), true)] {
            let mut claim = annotated(
                annotated(claim(stored), annotation::POOL_HASH, "1"),
                annotation::POOL_HASH_VERSION,
                "v2",
            );
            assert_eq!(drift::from_pool(&claim, &pool()), None);
            update_hash(&mut claim, &pool());
            assert_eq!(drift::from_pool(&claim, &pool()).is_some(), stays_drifted);
        }
    }
}
