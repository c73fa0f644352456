//! Sorts the nodes, without planning, into those that something protects and those that could go, and for
//! which reasons.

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
    DisruptionOptions, KeepReason,
    caps::DisruptionCaps,
    release,
    settling::{overdue_nodes, settling_until},
};
use crate::{
    Node, Pod, PodBudget, PodShape, Pool, Snapshot, Stage, Storage, drift,
    eviction::{self, BudgetIndex, Verdict},
    spot,
};

/// One of Tenon's nodes that may be disrupted for at least one reason, as far as its pods and annotations go.
#[derive(Clone, Debug)]
pub(super) struct Candidate<'a> {
    /// Into the snapshot's nodes.
    pub index: usize,
    pub node: &'a Arc<Node>,
    pub pool: &'a Pool,
    pub drifted_since: Option<Timestamp>,
    /// Whether it may be consolidated: as `Empty`, or as `Underutilized`.
    pub consolidation: Result<DisruptionReason, KeepReason>,
}

#[derive(Debug)]
pub struct Candidates<'a> {
    pub(super) snapshot: &'a Snapshot,
    pub(super) options: &'a DisruptionOptions,
    pub(super) now: Timestamp,
    pub(super) candidates: Vec<Candidate<'a>>,
    pub(super) guarded: Vec<(&'a Arc<Node>, KeepReason)>,
    pub(super) caps: DisruptionCaps,
}

impl<'a> Candidates<'a> {
    pub fn new(snapshot: &'a Snapshot, options: &'a DisruptionOptions, now: Timestamp) -> Self {
        let (mut candidates, mut guarded) = (Vec::new(), Vec::new());
        let (mut guards, overdue) = (Guards::new(snapshot, now), overdue_nodes(snapshot, now));
        let on_demand_base = spot::on_demand_base(snapshot);
        for (index, node) in snapshot.nodes.iter().enumerate().filter(|(_, node)| node.claim.is_some()) {
            let mut candidate = || {
                let pool = node.pool().and_then(|name| snapshot.pool(name)).ok_or(KeepReason::NoPool)?;
                match node.stage {
                    Stage::Planned | Stage::Booting => return Err(KeepReason::NotInitialized),
                    Stage::Leaving => return Err(KeepReason::Leaving),
                    Stage::Running if node.is_booked() => return Err(KeepReason::Booked),
                    Stage::Running if node.nominated => return Err(KeepReason::Nominated),
                    Stage::Running => {}
                }
                let drifted_since = drifted_since(node);
                let consolidation = match guards.check(node, DisruptionReason::Underutilized) {
                    Ok(()) => consolidation(node, pool, options, overdue.contains(node.name.as_str()), now)
                        .and_then(|reason| {
                            if reason != DisruptionReason::Empty
                                && on_demand_base.contains(node.name.as_str())
                            {
                                return Err(KeepReason::OnDemandShare);
                            }
                            release::check(&snapshot.commitments, node, reason, options, now).map(|()| reason)
                        }),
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
        Self {
            snapshot,
            options,
            now,
            candidates,
            guarded,
            caps: DisruptionCaps::new(snapshot, options, now),
        }
    }

    /// How many nodes could be disrupted for a reason, if budgets and prices allowed.
    pub fn eligible(&self, reason: DisruptionReason) -> usize {
        self.candidates.iter().filter(|candidate| candidate.qualifies(reason).is_ok()).count()
    }

    /// A hash of all that [`Self::decide`] depends on, so that a search can be skipped while nothing has
    /// changed. It is comparable only within one process.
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
                (&pod.uid, shape, pod.deleted_at, pod.successor_shape.as_ref().map(|it| &it.requests))
                    .hash(h);
            }
        };
        // Destructured without `..`, so that a new field does not compile until it is hashed or ruled out. The
        // fields left out act only through the candidates and caps, which are hashed below, or follow from others.
        let Snapshot {
            pools,
            nodes,
            pending,
            spare,
            daemon_sets,
            storage,
            devices,
            disk_types,
            namespaces,
            quota,
            cloud,
            spend_left,
            commitments,
            pod_budgets: _,
            policies,
        } = self.snapshot;
        for node in nodes {
            let Node {
                name,
                claim: _,
                stage,
                ready,
                do_not_disrupt: _,
                nominated,
                idle_since: _,
                labels,
                taints,
                capacity,
                allocatable,
                volume_slots,
                devices: _,
                features,
                size: _,
                price,
                pods,
            } = &**node;
            (name, stage, ready, nominated, labels, taints).hash(h);
            (capacity, allocatable, volume_slots, features, price.map(f64::to_bits)).hash(h);
            hash_pods(pods, h);
        }
        hash_pods(pending, h);
        hash_pods(spare, h);
        for Pool {
            object,
            catalog,
            blocked,
            observed,
            node_features,
            missing_drivers,
            disruption_blocks: _,
            trend,
        } in pools
        {
            let offerings = catalog.instance_types().iter().flat_map(|size| &size.offerings);
            offerings.for_each(|offering| (offering.available, offering.price.map(f64::to_bits)).hash(h));
            (
                &object.metadata.uid,
                object.metadata.generation,
                blocked,
                node_features,
                missing_drivers,
                trend,
            )
                .hash(h);
            format!("{:?}", (observed, &object.metadata.labels)).hash(h);
        }
        daemon_sets.iter().for_each(|set| set.shape.hash(h));
        cloud.spot_evictions.iter().for_each(|evictions| evictions.is_on_probation(self.now).hash(h));
        (quota, spend_left.map(f64::to_bits), namespaces, storage.revision, devices.revision, disk_types)
            .hash(h);
        format!("{:?}", (&commitments.in_force, &commitments.reserved)).hash(h);
        policies.iter().for_each(|policy| (&policy.metadata.uid, policy.metadata.generation).hash(h));
        for candidate in &self.candidates {
            (
                candidate.index,
                candidate.drifted_since,
                candidate.consolidation.as_ref().map_err(KeepReason::code),
            )
                .hash(h);
        }
        format!("{:?}", self.caps).hash(h);
        self.guarded.iter().for_each(|(node, kept)| (drifted_since(node), kept.to_string()).hash(h));
        hasher.finish()
    }
}

impl Candidate<'_> {
    /// Whether the node can go with nothing planned in its place.
    pub fn needs_no_plan(&self) -> bool {
        self.node.movable_pods().next().is_none() && !self.pool.object.is_static()
    }

    pub fn qualifies(&self, reason: DisruptionReason) -> Result<(), KeepReason> {
        let applies = match reason {
            DisruptionReason::Drifted => self.drifted_since.is_some(),
            _ => self.consolidation.clone()? == reason,
        };
        if applies { Ok(()) } else { Err(KeepReason::NoLonger(reason)) }
    }
}

pub(super) fn drifted_since(node: &Node) -> Option<Timestamp> {
    node.claim.as_ref()?.conditions().true_since(condition::DRIFTED)
}

/// How disruptive it is to empty a node: 1, and about 1 more for each pod. A pod's deletion cost and priority
/// are scaled as in Karpenter.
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
    options: &DisruptionOptions,
    is_overdue: bool,
    now: Timestamp,
) -> Result<DisruptionReason, KeepReason> {
    let (settings, name) = (&pool.object.spec.disruption, || pool.name().to_owned());
    if pool.object.is_static() {
        return Err(KeepReason::Static(name()));
    }
    if settings.consolidate_after.duration().is_none() {
        return Err(KeepReason::NeverConsolidated(name()));
    }
    let reason = match node.movable_pods().next().filter(|_| disruption_cost(node) > 1.0) {
        None => DisruptionReason::Empty,
        Some(pod) if settings.consolidation_policy == ConsolidationPolicy::WhenEmpty => {
            return Err(KeepReason::NotEmpty { pool: name(), pod: pod.id() });
        }
        Some(_) if node.claim.as_ref().is_some_and(|claim| claim.is_image_canary()) => {
            return Err(KeepReason::ImageCanary);
        }
        Some(_) => DisruptionReason::Underutilized,
    };
    match settling_until(node, pool, now).filter(|_| !options.ignore_delays) {
        // Short-lived pods make such a node empty at one moment and not at the next. A command for `Empty`
        // would be aborted by the next of them, and one for `Underutilized` is not.
        Some(_) if is_overdue && settings.consolidation_policy != ConsolidationPolicy::WhenEmpty => {
            Ok(DisruptionReason::Underutilized)
        }
        Some(until) if !is_overdue => Err(KeepReason::Settling(until)),
        _ => Ok(reason),
    }
}

/// The annotation or PodDisruptionBudget that keeps a node from being drained for `reason`.
pub fn obstacle(
    snapshot: &Snapshot,
    node: &Node,
    reason: DisruptionReason,
    now: Timestamp,
) -> Option<KeepReason> {
    Guards::new(snapshot, now).check(node, reason).err()
}

pub(super) struct Guards<'a> {
    storage: &'a Storage,
    budgets: BudgetIndex<'a>,
    /// Equal pods share a shape, so each selector is matched once for all of them.
    by_shape: FxHashMap<*const PodShape, Vec<&'a PodBudget>>,
    local_claims: BTreeMap<&'a str, &'a str>,
    now: Timestamp,
}

impl<'a> Guards<'a> {
    pub fn new(snapshot: &'a Snapshot, now: Timestamp) -> Self {
        Self {
            storage: &snapshot.storage,
            budgets: BudgetIndex::new(&snapshot.pod_budgets),
            by_shape: FxHashMap::default(),
            local_claims: snapshot.storage.local_claims(),
            now,
        }
    }

    pub fn check(&mut self, node: &Node, reason: DisruptionReason) -> Result<(), KeepReason> {
        if node.do_not_disrupt {
            return Err(KeepReason::NodeProtected);
        }
        if let Some(claim) = [Some(node.name.as_str()), node.label(label::HOSTNAME)]
            .into_iter()
            .find_map(|name| self.local_claims.get(name?))
        {
            return Err(KeepReason::LocalVolume((*claim).to_owned()));
        }
        if let Some(claim) = node.movable_pods().find_map(|pod| self.storage.host_path_claim(pod)) {
            return Err(KeepReason::LocalVolume(claim));
        }
        // With a `terminationGracePeriod`, pods can only delay a drain, so they do not keep a drifted node. A
        // node that is only close to expiry is the exception: its protected pods have until it expires.
        let is_forced = node.claim.as_ref().is_some_and(|claim| {
            let drift = claim.conditions().holding(condition::DRIFTED);
            claim.spec.node.termination_grace_period.is_some()
                && drift.is_some_and(|drift| drift.reason != drift::reason::EXPIRING)
        });
        if reason == DisruptionReason::Drifted && is_forced {
            return Ok(());
        }
        if let Some(pod) = node.pods.iter().find(|pod| pod.is_protected(self.now)) {
            return Err(KeepReason::PodProtected { pod: pod.id(), until: pod.protected_until() });
        }
        node.pods.iter().try_for_each(|pod| self.check_budgets(pod))?;
        self.check_tolerant_pods(node)?;
        self.check_shared_claims(node)
    }

    /// A claim's devices stay on the node until all of its pods have left, so no successor can start before that.
    fn check_shared_claims(&self, node: &Node) -> Result<(), KeepReason> {
        let mut sharing = BTreeMap::<_, Vec<_>>::new();
        for pod in node.movable_pods() {
            pod.shape
                .shared_claims()
                .for_each(|name| sharing.entry((&pod.shape.namespace, name)).or_default().push(pod.clone()));
        }
        for ((namespace, name), pods) in sharing {
            let mut budgets =
                pods.iter().filter_map(|pod| self.by_shape.get(&Arc::as_ptr(&pod.shape))?.first());
            if let Some(budget) = budgets.find(|budget| eviction::refuses_together(budget, &pods)) {
                return Err(KeepReason::SharedClaim {
                    claim: format!("{namespace}/{name}"),
                    budget: format!("{namespace}/{}", budget.name),
                });
            }
        }
        Ok(())
    }

    /// Evicted one by one, pods that tolerate the disruption taint could each come back to the node.
    fn check_tolerant_pods(&self, node: &Node) -> Result<(), KeepReason> {
        let tolerant: Vec<_> = node
            .movable_pods()
            .filter(|pod| pod.ready && pod.shape.tolerates_disruption())
            .cloned()
            .collect();
        for budget in tolerant.iter().filter_map(|pod| self.by_shape.get(&Arc::as_ptr(&pod.shape))?.first()) {
            if eviction::refuses_together(budget, &tolerant) {
                let pods = tolerant.iter().filter(|pod| budget.covers(pod)).count();
                return Err(KeepReason::TolerantPods {
                    pods,
                    budget: format!("{}/{}", budget.namespace, budget.name),
                });
            }
        }
        Ok(())
    }

    fn check_budgets(&mut self, pod: &Pod) -> Result<(), KeepReason> {
        if pod.deleted_at.is_some() || pod.is_finished() || pod.shape.outlasts_drain() {
            return Ok(());
        }
        let covering =
            self.by_shape.entry(Arc::as_ptr(&pod.shape)).or_insert_with(|| self.budgets.covering(pod));
        let id = |budget: &&PodBudget| format!("{}/{}", budget.namespace, budget.name);
        match eviction::verdict_under(pod, covering) {
            Verdict::Allowed => Ok(()),
            Verdict::Exempt(only) | Verdict::Refused(only) if covering.len() == 1 => {
                Err(KeepReason::PodBudget { pod: pod.id(), budget: id(&only) })
            }
            _ => Err(KeepReason::SeveralPodBudgets {
                pod: pod.id(),
                budgets: text::list(covering.iter().map(id), 3),
            }),
        }
    }
}
