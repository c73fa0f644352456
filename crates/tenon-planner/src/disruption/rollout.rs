//! A pool's brakes. They are stored on the pool, so they survive a restart.

use std::{collections::BTreeMap, time::Duration};

use jiff::{SignedDuration, Timestamp};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use tenon_api::{DisruptionReason, NodePool, Resources, names::annotation, text};

use super::{Limit, Mark, allowance::policies, command::price_of, price::TINY, survey::drifted_since};
use crate::{Node, Pod, Snapshot, Stage};

/// How many nodes a rollout replaces at once before any replacement has proved healthy.
const FIRST_WIDTH: usize = 3;
/// The back-off doubles this many times.
const MOST_DOUBLINGS: u32 = 6;
/// Keeps the annotation far below the API server's limit.
const MOST_WATCHED: usize = 1000;
const HOUR: SignedDuration = SignedDuration::from_hours(1);

/// The waits of disruption.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    /// For replacements to be initialized, and for a marked node to become drainable.
    pub timeout: Duration,
    /// For a moved pod to be Ready.
    pub ready_timeout: Duration,
    /// After the first failure. It doubles with each further one.
    pub backoff: Duration,
}

/// A stored format: add only fields that have defaults.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Rollout {
    /// What new nodes are made from. Progress and failures count for one revision only.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub revision: String,
    /// The drifted nodes that are gone, and whose pods are Ready again.
    #[serde(skip_serializing_if = "is_zero")]
    pub replaced: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_replaced_at: Option<Timestamp>,
    /// The halts since the last success.
    #[serde(skip_serializing_if = "is_zero")]
    failures: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    halt: Option<Halt>,
    /// The drifted claims that are drained or gone, and whose pods are not known to be Ready again.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) moves: BTreeMap<String, Move>,
    /// When each claim began to drain. Kept for an hour, and only where a policy counts them.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    drained: BTreeMap<String, Timestamp>,
    /// The cluster before the consolidation that is under way.
    #[serde(skip_serializing_if = "Option::is_none")]
    consolidating: Option<Baseline>,
    #[serde(skip_serializing_if = "Option::is_none")]
    setback: Option<Setback>,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fault {
    ReplacementFailed,
    ReplacementDrifted,
    PodsNotReady,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Halt {
    pub fault: Fault,
    pub message: String,
    pub until: Timestamp,
    /// The pool's. Any edit of its spec ends the halt.
    generation: Option<i64>,
    /// Of the pool's spec. A pool that is created anew has another generation, though nothing was edited.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    spec_hash: Option<String>,
}

impl Halt {
    fn is_for(&self, pool: &NodePool) -> bool {
        self.spec_hash
            .as_ref()
            .map_or(self.generation == pool.metadata.generation, |hash| *hash == spec_hash(pool))
    }
}

fn spec_hash(pool: &NodePool) -> String {
    let spec = &pool.spec;
    Rollout::revision_of(
        pool,
        &serde_json::json!([spec.disruption, spec.limits, spec.weight, spec.replicas]).to_string(),
    )
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Move {
    since: Timestamp,
    /// How many Ready pods each workload that had one on the node had in all.
    ready: BTreeMap<String, usize>,
}

/// Millicores and bytes that the cluster's pods request.
type Demand = (i64, i64);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Baseline {
    since: Timestamp,
    demand: Demand,
    /// Millionths of a USD an hour, since a float may not survive JSON unchanged.
    cost: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Setback {
    demand: Demand,
    count: usize,
    until: Timestamp,
}

fn after(time: Timestamp, wait: Duration) -> Timestamp {
    let later = time.checked_add(wait).unwrap_or(Timestamp::MAX);
    Timestamp::from_second(later.as_second()).unwrap_or(later)
}

fn backoff(pace: &Pace, failures: usize) -> Duration {
    let doublings = u32::try_from(failures.saturating_sub(1)).unwrap_or(u32::MAX).min(MOST_DOUBLINGS);
    pace.backoff.saturating_mul(1 << doublings)
}

/// Each live pod once, though one that is to move also stands in on its next node or is pending.
fn live_pods(snapshot: &Snapshot) -> impl Iterator<Item = &Pod> {
    let placed = snapshot.nodes.iter().flat_map(|node| {
        node.movable_pods().filter(|pod| pod.node.as_ref().is_none_or(|name| *name == node.name))
    });
    let pods = placed.chain(snapshot.pending.iter().filter(|pod| pod.node.is_none()));
    pods.map(|pod| &**pod).filter(|pod| pod.deleted_at.is_none())
}

impl Baseline {
    fn of(snapshot: &Snapshot, now: Timestamp) -> Self {
        let requested: Resources = live_pods(snapshot).map(|pod| &pod.shape.requests).sum();
        let cost = price_of(snapshot.nodes.iter().filter(|node| node.stage != Stage::Leaving));
        Self { since: now, demand: (requested.cpu, requested.memory), cost: ((cost + TINY) * 1e6) as i64 }
    }
}

/// The Ready pods of each workload, and its pods that are not Ready.
fn health(snapshot: &Snapshot) -> FxHashMap<String, (usize, Vec<&Pod>)> {
    let mut workloads = FxHashMap::<_, (usize, Vec<_>)>::default();
    for pod in live_pods(snapshot) {
        let (ready, unready) = workloads.entry(pod.workload()).or_default();
        if pod.ready { *ready += 1 } else { unready.push(pod) }
    }
    workloads
}

impl Rollout {
    pub fn read(pool: &NodePool) -> serde_json::Result<Self> {
        pool.annotation(annotation::ROLLOUT).map_or_else(|| Ok(Self::default()), serde_json::from_str)
    }

    /// Empty for a record that cannot be read, which by itself holds all of the pool's nodes.
    pub fn of(pool: &NodePool) -> Self {
        Self::read(pool).unwrap_or_default()
    }

    /// The value of the annotation, or `None` if there is nothing to remember.
    pub fn to_json(&self) -> Option<String> {
        serde_json::to_string(self).ok().filter(|_| *self != Self::default())
    }

    /// Changes whenever a pool's new nodes would differ.
    pub fn revision_of(pool: &NodePool, class_revision: &str) -> String {
        // The template's hash leaves out the requirements, and is the same in every release.
        let mut all = pool.clone();
        let requirements = serde_json::to_string(&pool.spec.template.spec.requirements).unwrap_or_default();
        let annotations = all.spec.template.metadata.annotations.get_or_insert_default();
        annotations.insert(annotation::ROLLOUT.to_owned(), format!("{requirements} {class_revision}"));
        all.template_hash()
    }

    pub fn halt(&self, now: Timestamp) -> Option<&Halt> {
        self.halt.as_ref().filter(|halt| now < halt.until)
    }

    /// Whether [`Rollout::advance`] may find news as pods change or time passes.
    pub fn is_watching(&self) -> bool {
        !self.moves.is_empty() || self.consolidating.is_some()
    }

    pub(super) fn has_recorded(&self, claim: &str) -> bool {
        self.moves.contains_key(claim) || self.drained.contains_key(claim)
    }

    /// How many drifted nodes may be on their way out at once. Each success widens it.
    pub(super) fn width(&self) -> usize {
        if self.failures > 0 { 1 } else { FIRST_WIDTH.saturating_add(self.replaced) }
    }

    pub(super) fn drained_in_last_hour(&self, now: Timestamp) -> usize {
        self.drained.values().filter(|at| now.duration_since(**at) < HOUR).count()
    }

    pub(super) fn soaks_until(&self, canaries: usize, soak: Duration, now: Timestamp) -> Option<Timestamp> {
        let until = after(self.last_replaced_at.filter(|_| self.replaced == canaries)?, soak);
        (now < until).then_some(until)
    }

    pub(super) fn consolidation_brake(&self, now: Timestamp) -> Option<Limit> {
        let setback = self.setback.as_ref().filter(|setback| now < setback.until);
        setback
            .map(|setback| Limit::Setback(setback.until))
            .or(self.consolidating.as_ref().map(|_| Limit::Consolidating))
    }

    /// Whether a consolidation of the pods that the cluster has now has come to nothing before.
    pub(super) fn has_been_set_back(&self, snapshot: &Snapshot, now: Timestamp) -> bool {
        self.setback.as_ref().is_some_and(|setback| setback.demand == Baseline::of(snapshot, now).demand)
    }

    /// Halts the rollout. Failures of replacements that were launched together count once.
    pub fn fail(&mut self, pool: &NodePool, fault: Fault, message: &str, pace: &Pace, now: Timestamp) {
        if self.halt(now).is_none() {
            self.failures = self.failures.saturating_add(1);
            let (message, until) = (text::shorten(message, 1000), after(now, backoff(pace, self.failures)));
            self.halt = Some(Halt {
                fault,
                message,
                until,
                generation: pool.metadata.generation,
                spec_hash: Some(spec_hash(pool)),
            });
        }
    }

    /// To be called before nodes are marked as underutilized.
    pub fn begin_consolidation(&mut self, snapshot: &Snapshot, now: Timestamp) {
        self.consolidating.get_or_insert_with(|| Baseline::of(snapshot, now));
    }

    /// To be called before nodes of the pool are drained. A second call changes nothing.
    pub fn begin_drain(
        &mut self,
        snapshot: &Snapshot,
        pool: &NodePool,
        node: &Node,
        reason: DisruptionReason,
        now: Timestamp,
    ) {
        let (claim, since) = (node.claim_name(), after(now, Duration::ZERO));
        if node.movable_pods().next().is_none() && !pool.is_static() {
            return;
        }
        if policies(snapshot, pool).any(|policy| policy.spec.max_nodes_per_hour.is_some()) {
            self.drained.entry(claim.to_owned()).or_insert(since);
        }
        if reason == DisruptionReason::Drifted && !self.moves.contains_key(claim) {
            let health = health(snapshot);
            let room = MOST_WATCHED.saturating_sub(self.moves.values().map(|other| other.ready.len()).sum());
            let workloads = node.movable_pods().filter(|pod| pod.ready).map(|pod| pod.workload());
            let ready = workloads.map(|workload| {
                // Pods that an earlier move evicted are still owed.
                let owed = self.moves.values().filter_map(|other| other.ready.get(&workload).copied());
                let ready = owed.chain(health.get(&workload).map(|(ready, _)| *ready)).max().unwrap_or(0);
                (workload, ready)
            });
            let ready = ready.take(room).collect();
            self.moves.insert(claim.to_owned(), Move { since, ready });
        }
    }

    /// Brings the record up to date. `revision` is `None` while the pool's class is not ready.
    pub fn advance(
        &mut self,
        snapshot: &Snapshot,
        pool: &NodePool,
        revision: Option<&str>,
        pace: &Pace,
        now: Timestamp,
    ) {
        let members = || snapshot.nodes.iter().filter(|node| node.pool() == Some(pool.name()));
        let is_marked = |node: &Node, reason| Mark::of(node).is_some_and(|mark| mark.reason == reason);
        let is_over = self.moves.is_empty()
            && self.halt(now).is_none()
            && !members().any(|node| drifted_since(node).is_some());
        let revision = if is_over { "" } else { revision.unwrap_or(&self.revision) }.to_owned();
        if revision != self.revision {
            let Self { drained, consolidating, setback, .. } = std::mem::take(self);
            *self = Self { revision, drained, consolidating, setback, ..Self::default() };
        }
        self.halt.take_if(|halt| halt.until <= now || !halt.is_for(pool));
        self.drained.retain(|_, at| now.duration_since(*at) < HOUR);
        self.judge_moves(snapshot, pool, pace, now);

        let is_busy = || members().any(|node| is_marked(node, DisruptionReason::Underutilized));
        if let Some(before) =
            self.consolidating.take_if(|before| after(before.since, pace.timeout) <= now || !is_busy())
        {
            self.judge_consolidation(&before, &Baseline::of(snapshot, now), pace);
        }
    }

    fn judge_moves(&mut self, snapshot: &Snapshot, pool: &NodePool, pace: &Pace, now: Timestamp) {
        if self.moves.is_empty() {
            return;
        }
        let health = health(snapshot);
        let claims = |wanted: fn(&Node) -> bool| -> FxHashSet<&str> {
            snapshot.nodes.iter().filter(|node| wanted(node)).map(|node| node.claim_name()).collect()
        };
        let (present, staying) = (claims(|_| true), claims(|node| node.stage != Stage::Leaving));
        for (claim, moved) in std::mem::take(&mut self.moves) {
            // Fewer Ready pods alone may be a scale-down, and unready ones alone a scale-up.
            let short = moved
                .ready
                .iter()
                .filter_map(|(name, before)| health.get(name).filter(|(ready, _)| ready < before));
            let successors =
                short.flat_map(|(_, unready)| unready).filter_map(|pod| Some((pod.created_at?, pod)));
            match successors
                .filter(|(created, _)| *created >= moved.since)
                .min_by_key(|(created, _)| *created)
            {
                _ if staying.contains(claim.as_str()) => {}
                Some((created, pod)) if after(created, pace.ready_timeout) <= now => {
                    let wait = text::duration(pace.ready_timeout);
                    let message =
                        format!("pod {} is not Ready {wait} after its workload moved off {claim}", pod.id());
                    self.fail(pool, Fault::PodsNotReady, &message, pace, now);
                }
                None if !present.contains(claim.as_str()) => {
                    self.replaced = self.replaced.saturating_add(1);
                    self.last_replaced_at = Some(now);
                    if self.halt.is_none() {
                        self.failures = 0;
                    }
                }
                _ => drop(self.moves.insert(claim, moved)),
            }
        }
    }

    /// A consolidation that left the same pods on a cluster no cheaper is not repeated at once.
    fn judge_consolidation(&mut self, before: &Baseline, now: &Baseline, pace: &Pace) {
        let earlier = self.setback.take().filter(|setback| setback.demand == now.demand);
        self.setback = if before.demand == now.demand && now.cost >= before.cost {
            let count = earlier.map_or(0, |setback| setback.count).saturating_add(1);
            Some(Setback { demand: now.demand, count, until: after(now.since, backoff(pace, count)) })
        } else {
            earlier
        };
    }
}
