//! Keeps each claim's `Drifted` condition true to the facts.

use std::{sync::Arc, time::Duration};

use tenon_api::{
    Condition, HASH_VERSION, NodeClaim, NodePool, Status,
    names::{
        annotation,
        condition::{DRIFTED, LAUNCHED},
        label,
    },
};
use tenon_cloud::{Presence, is_suspicious_loss};
use tenon_planner::drift::{self, Drift, reason};

use crate::{
    Context, Result, api, clock,
    index::Change,
    queue::{Queue, Requeue},
};

const AT_ONCE: usize = 16;
/// Folds a burst of changes that concern every claim into one pass.
const GATHER: Duration = Duration::from_millis(250);

/// What is known about a claim's drift.
#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Current,
    Drifted(Drift),
    /// The cause of the condition that it has can be neither confirmed nor ruled out.
    Unknown,
}

pub async fn run(context: Arc<Context>) {
    let queue = Queue::of_claims(&context);
    let everything = context.waker(|change| matches!(change, Change::PoolSpec(_) | Change::DaemonSets));
    let daemons = context.waker(|change| matches!(change, Change::Unbound | Change::NewPending));
    let feed = async {
        let mut cloud = context.cloud.changes();
        loop {
            let all = tokio::select! {
                () = everything.notified() => true,
                Ok(()) = cloud.changed() => true,
                () = daemons.notified() => false,
            };
            tokio::time::sleep(GATHER).await;
            let index = context.index();
            let stranded = index.stranded_daemons().filter_map(|(_, node)| index.claim_of(index.node(node)?));
            let others =
                index.claims().filter(|claim| all || drift_reason(claim) == Some(reason::DAEMON_SET));
            stranded.chain(others).for_each(|claim| queue.add(claim.name()));
        }
    };
    tokio::join!(feed, queue.run(&context, "drift", AT_ONCE, |name| reconcile(context.clone(), name)));
}

fn drift_reason(claim: &NodeClaim) -> Option<&str> {
    claim.conditions().holding(DRIFTED).map(|condition| condition.reason.as_str())
}

async fn reconcile(context: Arc<Context>, name: String) -> Result<Requeue> {
    let is_live =
        |claim: &Arc<NodeClaim>| claim.deleted_at().is_none() && claim.conditions().is_true(LAUNCHED);
    let Some(claim) = context.claim(&name).filter(is_live) else { return Ok(None) };
    // Only a pool can replace a node, so a claim without one has nothing to drift from.
    let Some(pool) = claim.pool().and_then(|pool| context.pool(pool)) else { return Ok(None) };
    if claim.annotation(annotation::POOL_HASH_VERSION).is_some_and(|version| version != HASH_VERSION) {
        context.edit_claim(&name, |claim| restamp(claim, &pool)).await?;
    }
    match assess(&context, &claim, &pool) {
        Verdict::Unknown => {}
        Verdict::Current if claim.conditions().get(DRIFTED).is_none() => {}
        Verdict::Current => {
            context.edit_claim_status(&name, |status| status.conditions.remove(DRIFTED)).await?;
        }
        Verdict::Drifted(drift) => {
            let condition = Condition::new(DRIFTED, Status::True, drift.reason(), drift.to_string());
            let set = |status: &mut tenon_api::NodeClaimStatus| {
                api::set_condition(&mut status.conditions, &*claim, condition.clone())
            };
            context.edit_claim_status(&name, set).await?;
            if drift_reason(&claim) != Some(drift.reason()) && matches!(drift, Drift::SizeGone(_)) {
                context.events.warning(
                    &claim,
                    reason::SIZE_GONE,
                    format!("The node will be replaced: {drift}"),
                );
            }
        }
    }
    let interval = context.settings.disruption.drift_interval;
    Ok(Some(drift::expiring_from(&claim).and_then(clock::until).map_or(interval, |left| left.min(interval))))
}

/// Gives a claim that was hashed another way today's hash, unless that would hide its drift.
pub(crate) fn restamp(claim: &mut NodeClaim, pool: &NodePool) {
    let is_drifted = drift_reason(claim) == Some(reason::NODE_POOL);
    let annotations = claim.metadata.annotations.get_or_insert_default();
    annotations.insert(annotation::POOL_HASH_VERSION.to_owned(), HASH_VERSION.to_owned());
    if !is_drifted {
        annotations.insert(annotation::POOL_HASH.to_owned(), pool.template_hash());
    }
}

/// Judges a launched claim, and writes nothing. The first cause found is the one reported.
pub fn assess(context: &Context, claim: &NodeClaim, pool: &NodePool) -> Verdict {
    let own = || daemon_drift(context, claim).or_else(|| drift::from_age(claim, tenon_runtime::now()));
    // Only its own provisioner knows what another kind of class asks for.
    let is_foreign = context.only_observes(claim.class());
    let of_provider = || if is_foreign { tenon_cloud::Drift::Unknown } else { context.cloud.drift(claim) };
    combine(claim, pool, size_presence(context, claim), of_provider, own)
}

/// The provider distrusts a listing that is much shorter than the last. After a restart there is no
/// last, and the claim's record stands in for it.
fn size_presence(context: &Context, claim: &NodeClaim) -> Presence {
    let is_cut_short = || {
        let then = claim.plan().catalog_size;
        let now = context.catalog(claim.class()).map_or(then, |catalog| catalog.instance_types().len());
        is_suspicious_loss(then.saturating_sub(now), then)
    };
    let presence = claim.label(label::INSTANCE_TYPE).map(|size| context.cloud.size_presence(size));
    presence.filter(|presence| *presence != Presence::Gone || !is_cut_short()).unwrap_or(Presence::Unknown)
}

fn combine(
    claim: &NodeClaim,
    pool: &NodePool,
    presence: Presence,
    of_provider: impl FnOnce() -> tenon_cloud::Drift,
    of_node: impl FnOnce() -> Option<Drift>,
) -> Verdict {
    if let Some(drift) = drift::from_pool(claim, pool) {
        return Verdict::Drifted(drift);
    }
    let held = drift_reason(claim);
    match presence {
        Presence::Gone => {
            let size = claim.label(label::INSTANCE_TYPE).unwrap_or_default();
            return Verdict::Drifted(Drift::SizeGone(size.to_owned()));
        }
        Presence::Unknown if held == Some(reason::SIZE_GONE) => return Verdict::Unknown,
        Presence::Unknown | Presence::Listed => {}
    }
    match of_provider() {
        tenon_cloud::Drift::Drifted { reason, message } => {
            Verdict::Drifted(Drift::Provider { reason, message })
        }
        tenon_cloud::Drift::Unknown if held.is_some_and(|held| !reason::ALL.contains(&held)) => {
            Verdict::Unknown
        }
        _ => of_node().map_or(Verdict::Current, Verdict::Drifted),
    }
}

fn daemon_drift(context: &Context, claim: &NodeClaim) -> Option<Drift> {
    let index = context.index();
    let info = index.node_of(claim)?;
    let mut stranded = index.stranded_daemons().filter(|(_, node)| *node == info.name).peekable();
    stranded.peek()?;
    let node = tenon_planner::Node {
        claim: index.claim(claim.name()).cloned(),
        labels: info.labels.clone(),
        taints: claim.spec.node.taints().to_vec(),
        allocatable: info.allocatable.clone(),
        pods: index.pods_on(&info.name).cloned().collect(),
        ..tenon_planner::Node::default()
    };
    let daemon_sets: Vec<_> = index.daemon_sets().cloned().collect();
    stranded.find_map(|(pod, _)| drift::from_daemon(&node, pod, &daemon_sets))
}

#[cfg(test)]
mod tests {
    use tenon_api::{NodeClaimSpec, NodeClassRef, NodeSpec};

    use super::*;

    fn fixture(held: Option<&str>) -> (NodeClaim, NodePool) {
        let node = NodeSpec::new(NodeClassRef::new("g", "K", "n"), Vec::new());
        let mut claim = NodeClaim::new("c", NodeClaimSpec { node: node.clone(), resources: None });
        claim.metadata.labels = Some([(label::INSTANCE_TYPE.into(), "D2".into())].into());
        if let Some(held) = held {
            let conditions = &mut claim.status.get_or_insert_default().conditions;
            conditions.set(
                Condition::new(DRIFTED, Status::True, held, ""),
                None,
                jiff::Timestamp::UNIX_EPOCH,
            );
        }
        (claim, NodePool::with_defaults("p", node))
    }

    #[test]
    fn what_cannot_be_told_neither_sets_nor_clears_the_condition() {
        let verdict = |held, presence, provider| {
            let (claim, pool) = fixture(held);
            combine(&claim, &pool, presence, || provider, || None)
        };
        let (unknown, none) = (|| tenon_cloud::Drift::Unknown, || tenon_cloud::Drift::None);
        assert_eq!(verdict(None, Presence::Unknown, unknown()), Verdict::Current);
        assert_eq!(verdict(None, Presence::Gone, unknown()), Verdict::Drifted(Drift::SizeGone("D2".into())));
        assert_eq!(verdict(Some(reason::SIZE_GONE), Presence::Unknown, none()), Verdict::Unknown);
        assert_eq!(verdict(Some(reason::SIZE_GONE), Presence::Listed, unknown()), Verdict::Current);
        assert_eq!(verdict(Some("ImageDrift"), Presence::Listed, unknown()), Verdict::Unknown);
        assert_eq!(verdict(Some("ImageDrift"), Presence::Unknown, none()), Verdict::Current);
        assert_eq!(verdict(Some(reason::NODE_POOL), Presence::Unknown, unknown()), Verdict::Current);
    }

    #[test]
    fn a_new_hash_version_drifts_nothing_and_hides_no_drift() {
        for (held, stays_drifted) in [(None, false), (Some(reason::NODE_POOL), true)] {
            let (mut claim, pool) = fixture(held);
            let old = [(annotation::POOL_HASH, "1"), (annotation::POOL_HASH_VERSION, "v2")];
            claim.metadata.annotations = Some(old.map(|(key, value)| (key.into(), value.into())).into());
            assert_eq!(drift::from_pool(&claim, &pool), None);
            restamp(&mut claim, &pool);
            assert_eq!(drift::from_pool(&claim, &pool).is_some(), stays_drifted);
        }
    }
}
