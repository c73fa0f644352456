//! The cheap look at every node: what guards it, and for which reasons it could go.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, Hash, Hasher},
    sync::Arc,
};

use jiff::Timestamp;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHasher};
use tenon_api::{
    ConsolidationPolicy, DisruptionReason,
    names::{condition, label},
    text,
};

use super::{
    Kept, Rules,
    allowance::Allowances,
    settling::{overdue_nodes, settling_until},
};
use crate::{Node, Pod, PodBudget, PodShape, Pool, Snapshot, Stage, drift};

/// One of Tenon's nodes that nothing guards against every disruption.
#[derive(Clone, Debug)]
pub(super) struct Candidate<'a> {
    /// Into the snapshot's nodes.
    pub index: usize,
    pub node: &'a Arc<Node>,
    pub pool: &'a Pool,
    pub drifted_since: Option<Timestamp>,
    /// Whether it may be consolidated: as `Empty`, or as `Underutilized`.
    pub consolidation: Result<DisruptionReason, Kept>,
}

#[derive(Debug)]
pub struct Survey<'a> {
    pub(super) snapshot: &'a Snapshot,
    pub(super) rules: &'a Rules,
    pub(super) now: Timestamp,
    pub(super) candidates: Vec<Candidate<'a>>,
    pub(super) guarded: Vec<(&'a Arc<Node>, Kept)>,
    pub(super) allowances: Allowances,
}

impl<'a> Survey<'a> {
    pub fn new(snapshot: &'a Snapshot, rules: &'a Rules, now: Timestamp) -> Self {
        let (mut candidates, mut guarded) = (Vec::new(), Vec::new());
        let (mut guards, overdue) = (Guards::new(snapshot, now), overdue_nodes(snapshot, now));
        for (index, node) in snapshot.nodes.iter().enumerate().filter(|(_, node)| node.claim.is_some()) {
            let mut candidate = || {
                let pool = node.pool().and_then(|name| snapshot.pool(name)).ok_or(Kept::NoPool)?;
                match node.stage {
                    Stage::Planned | Stage::Booting => return Err(Kept::NotInitialized),
                    Stage::Leaving => return Err(Kept::Leaving),
                    Stage::Running if node.nominated => return Err(Kept::Nominated),
                    Stage::Running => {}
                }
                let drifted_since = drifted_since(node);
                let consolidation = match guards.check(node, DisruptionReason::Underutilized) {
                    Ok(()) => consolidation(node, pool, rules, overdue.contains(node.name.as_str()), now),
                    Err(kept) if drifted_since.is_none() => return Err(kept),
                    Err(kept) => guards.check(node, DisruptionReason::Drifted).map(|()| Err(kept))?,
                };
                Ok(Candidate { index, node, pool, drifted_since, consolidation })
            };
            match candidate() {
                Ok(candidate) => candidates.push(candidate),
                Err(kept) => guarded.push((node, kept)),
            }
        }
        Self { snapshot, rules, now, candidates, guarded, allowances: Allowances::new(snapshot, rules, now) }
    }

    /// How many nodes could be disrupted for a reason, if budgets and prices allowed.
    pub fn eligible(&self, reason: DisruptionReason) -> usize {
        self.candidates.iter().filter(|candidate| candidate.qualifies(reason).is_ok()).count()
    }

    /// Equal for two surveys of one process that lead to the same decision.
    pub fn fingerprint(&self) -> u64 {
        let mut hasher = FxHasher::default();
        let h = &mut hasher;
        // Equal pods share a shape, which is hashed once. Its address would not do: a later shape can reuse it.
        let mut shapes = FxHashMap::default();
        let mut hash_pods = |pods: &[Arc<Pod>], h: &mut FxHasher| {
            for pod in pods {
                let shape = shapes
                    .entry(Arc::as_ptr(&pod.shape))
                    .or_insert_with(|| FxBuildHasher.hash_one(&pod.shape));
                (&pod.uid, shape, pod.deleted_at).hash(h);
            }
        };
        for node in &self.snapshot.nodes {
            (&node.name, node.stage as u8, node.ready, node.nominated, &node.labels, &node.taints).hash(h);
            (&node.allocatable, &node.volume_slots, node.price.map(f64::to_bits)).hash(h);
            hash_pods(&node.pods, h);
        }
        hash_pods(&self.snapshot.pending, h);
        hash_pods(&self.snapshot.spare, h);
        for pool in &self.snapshot.pools {
            let catalog = pool.catalog.instance_types().iter().flat_map(|size| &size.offerings);
            catalog.for_each(|offering| (offering.available, offering.price.map(f64::to_bits)).hash(h));
            (&pool.object.metadata.uid, pool.object.metadata.generation, &pool.blocked).hash(h);
            format!("{:?}", (&pool.observed, &pool.object.metadata.labels)).hash(h);
        }
        self.snapshot.daemon_sets.iter().for_each(|set| set.shape.hash(h));
        (&self.snapshot.quota, self.snapshot.spend_left.map(f64::to_bits), &self.snapshot.namespaces).hash(h);
        self.snapshot.storage.revision.hash(h);
        self.snapshot.policies.iter().for_each(|p| (&p.metadata.uid, p.metadata.generation).hash(h));
        for candidate in &self.candidates {
            (candidate.index, candidate.drifted_since, candidate.consolidation.as_ref().map_err(Kept::code))
                .hash(h);
        }
        format!("{:?}", self.allowances).hash(h);
        self.guarded.iter().for_each(|(node, kept)| (drifted_since(node), kept.to_string()).hash(h));
        hasher.finish()
    }
}

impl Candidate<'_> {
    /// Whether the node can go with nothing planned in its place.
    pub fn is_bare(&self) -> bool {
        self.node.movable_pods().next().is_none() && !self.pool.object.is_static()
    }

    pub fn qualifies(&self, reason: DisruptionReason) -> Result<(), Kept> {
        let holds = match reason {
            DisruptionReason::Drifted => self.drifted_since.is_some(),
            _ => self.consolidation.clone()? == reason,
        };
        if holds { Ok(()) } else { Err(Kept::NoLonger(reason)) }
    }
}

pub(super) fn drifted_since(node: &Node) -> Option<Timestamp> {
    node.claim.as_ref()?.conditions().true_since(condition::DRIFTED)
}

/// How disruptive it is to empty a node: 1, and about 1 more for each pod.
pub(crate) fn disruption_cost(node: &Node) -> f64 {
    let of_pod = |shape: &PodShape| {
        let cost = 1.0
            + f64::from(shape.deletion_cost) / f64::from(1 << 27)
            + f64::from(shape.priority) / f64::from(1 << 25);
        cost.clamp(0.0, 10.0)
    };
    1.0 + node.movable_pods().map(|pod| of_pod(&pod.shape)).sum::<f64>()
}

fn consolidation(
    node: &Node,
    pool: &Pool,
    rules: &Rules,
    is_overdue: bool,
    now: Timestamp,
) -> Result<DisruptionReason, Kept> {
    let (settings, name) = (&pool.object.spec.disruption, || pool.name().to_owned());
    if pool.object.is_static() {
        return Err(Kept::Static(name()));
    }
    if settings.consolidate_after.duration().is_none() {
        return Err(Kept::NeverConsolidated(name()));
    }
    let reason = match node.movable_pods().next().filter(|_| disruption_cost(node) > 1.0) {
        None => DisruptionReason::Empty,
        Some(pod) if settings.consolidation_policy == ConsolidationPolicy::WhenEmpty => {
            return Err(Kept::NotEmpty { pool: name(), pod: pod.id() });
        }
        Some(_) => DisruptionReason::Underutilized,
    };
    match settling_until(node, pool, now).filter(|_| !rules.ignore_delays) {
        // Whether it is empty changes from one moment to the next, so it gets the reason that holds either way.
        Some(_) if is_overdue && settings.consolidation_policy != ConsolidationPolicy::WhenEmpty => {
            Ok(DisruptionReason::Underutilized)
        }
        Some(until) if !is_overdue => Err(Kept::Settling(until)),
        _ => Ok(reason),
    }
}

/// The annotation or PodDisruptionBudget that keeps a node from being drained for `reason`.
pub fn obstacle(snapshot: &Snapshot, node: &Node, reason: DisruptionReason, now: Timestamp) -> Option<Kept> {
    Guards::new(snapshot, now).check(node, reason).err()
}

struct Guards<'a> {
    by_namespace: FxHashMap<&'a str, Vec<&'a PodBudget>>,
    /// Equal pods share a shape, so each selector is matched once for all of them.
    by_shape: FxHashMap<*const PodShape, Vec<&'a PodBudget>>,
    local_claims: BTreeMap<&'a str, &'a str>,
    now: Timestamp,
}

impl<'a> Guards<'a> {
    fn new(snapshot: &'a Snapshot, now: Timestamp) -> Self {
        let mut by_namespace = FxHashMap::<_, Vec<_>>::default();
        for budget in &snapshot.pod_budgets {
            by_namespace.entry(budget.namespace.as_str()).or_default().push(&**budget);
        }
        Self {
            by_namespace,
            by_shape: FxHashMap::default(),
            local_claims: snapshot.storage.local_claims(),
            now,
        }
    }

    fn check(&mut self, node: &Node, reason: DisruptionReason) -> Result<(), Kept> {
        if node.do_not_disrupt {
            return Err(Kept::NodeProtected);
        }
        if let Some(claim) = [Some(node.name.as_str()), node.label(label::HOSTNAME)]
            .into_iter()
            .find_map(|name| self.local_claims.get(name?))
        {
            return Err(Kept::LocalVolume((*claim).to_owned()));
        }
        // A grace period bounds the drain, so pods can only delay it. A node that is merely getting
        // old must not use that to end protected pods before its time.
        let is_forced = node.claim.as_ref().is_some_and(|claim| {
            let drift = claim.conditions().holding(condition::DRIFTED);
            claim.spec.node.termination_grace_period.is_some()
                && drift.is_some_and(|drift| drift.reason != drift::reason::EXPIRING)
        });
        if reason == DisruptionReason::Drifted && is_forced {
            return Ok(());
        }
        if let Some(pod) = node.pods.iter().find(|pod| pod.is_protected(self.now)) {
            return Err(Kept::PodProtected { pod: pod.id(), until: pod.protected_until() });
        }
        node.pods.iter().try_for_each(|pod| self.check_budgets(pod))?;
        self.check_tolerant_pods(node)
    }

    /// Evicted one by one, pods that tolerate the disruption taint could each come back to the node.
    fn check_tolerant_pods(&self, node: &Node) -> Result<(), Kept> {
        let tolerant: Vec<_> =
            node.movable_pods().filter(|pod| pod.ready && pod.shape.tolerates_disruption()).collect();
        for budget in tolerant.iter().filter_map(|pod| self.by_shape.get(&Arc::as_ptr(&pod.shape))?.first()) {
            let pods = tolerant.iter().filter(|pod| budget.covers(pod)).count();
            if usize::try_from(budget.allowed).unwrap_or(0) < pods {
                return Err(Kept::TolerantPods {
                    pods,
                    budget: format!("{}/{}", budget.namespace, budget.name),
                });
            }
        }
        Ok(())
    }

    fn check_budgets(&mut self, pod: &Pod) -> Result<(), Kept> {
        let Some(nearby) = self.by_namespace.get(pod.shape.namespace.as_str()) else { return Ok(()) };
        if pod.deleted_at.is_some() || pod.is_finished() || pod.shape.outlasts_drain() {
            return Ok(());
        }
        let covering = || nearby.iter().copied().filter(|budget| budget.covers(pod)).collect();
        let id = |budget: &&PodBudget| format!("{}/{}", budget.namespace, budget.name);
        match self.by_shape.entry(Arc::as_ptr(&pod.shape)).or_insert_with(covering).as_slice() {
            [] => Ok(()),
            [only] if only.allowed > 0 || (only.exempts_unready && !pod.ready) => Ok(()),
            [only] => Err(Kept::PodBudget { pod: pod.id(), budget: id(only) }),
            all => Err(Kept::SeveralPodBudgets { pod: pod.id(), budgets: text::list(all.iter().map(id), 3) }),
        }
    }
}
