//! A drift rollout starts with a few nodes, widens as their pods come back, and halts if they do not.

use std::time::Duration;

use jiff::Timestamp;
use rustc_hash::{FxHashMap, FxHashSet};
use tenon_api::{Halt, HaltReason, Move, NodePool, RolloutRecord, names::annotation, text};

use super::{DisruptionTimeouts, after, live_pods, nodes_of};
use crate::{Node, Pod, Snapshot, Stage, disruption::candidates::drifted_since};

/// How many nodes a rollout replaces at once before any replacement has proved healthy.
const FIRST_IN_FLIGHT: usize = 3;
/// The most workloads in a record. It keeps the annotation far below the API server's limit of 256 KiB.
const MOST_WATCHED: usize = 1000;

/// A hash that changes whenever a pool's new nodes would differ. It is stored, so it must never change.
pub fn revision_of(pool: &NodePool, class_revision: &str) -> String {
    // The template's hash is the same in every release, but leaves out the requirements and the class. They are
    // added to a copy of the template as an annotation.
    let mut all = pool.clone();
    let requirements = serde_json::to_string(&pool.spec.template.spec.requirements).unwrap_or_default();
    let annotations = all.spec.template.metadata.annotations.get_or_insert_default();
    annotations.insert(annotation::ROLLOUT.to_owned(), format!("{requirements} {class_revision}"));
    all.template_hash()
}

/// A hash of the pool's whole spec. It is stored too.
fn spec_hash(pool: &NodePool) -> String {
    let spec = &pool.spec;
    revision_of(
        pool,
        &serde_json::json!([spec.disruption, spec.limits, spec.weight, spec.replicas]).to_string(),
    )
}

fn was_edited_since(pool: &NodePool, halt: &Halt) -> bool {
    halt.spec_hash
        .as_ref()
        .map_or(halt.generation != pool.metadata.generation, |hash| *hash != spec_hash(pool))
}

/// How many drifted nodes may be on their way out at once: one more for each success, and only one after a halt.
pub(in crate::disruption) fn max_in_flight(record: &RolloutRecord) -> usize {
    if record.failures > 0 { 1 } else { FIRST_IN_FLIGHT.saturating_add(record.replaced) }
}

/// The end of the wait that follows the last of the canaries, unless it has passed.
pub(in crate::disruption) fn soaks_until(
    record: &RolloutRecord,
    canaries: usize,
    soak: Duration,
    now: Timestamp,
) -> Option<Timestamp> {
    let until = after(record.last_replaced_at.filter(|_| record.proven() == canaries)?, soak);
    (now < until).then_some(until)
}

/// Halts the rollout, unless it is halted already: replacements that fail together count as one failure.
pub fn fail(
    record: &mut RolloutRecord,
    pool: &NodePool,
    reason: HaltReason,
    message: &str,
    timeouts: &DisruptionTimeouts,
    now: Timestamp,
) {
    if record.halt(now).is_none() {
        record.failures = record.failures.saturating_add(1);
        record.halt = Some(Halt {
            fault: reason,
            message: text::shorten(message, 1000),
            until: timeouts.retry_at(record.failures, now),
            generation: pool.metadata.generation,
            spec_hash: Some(spec_hash(pool)),
        });
    }
}

/// Notes how many Ready pods each of the node's workloads has, which is the number that it must get back to.
pub(super) fn begin_move(record: &mut RolloutRecord, snapshot: &Snapshot, node: &Node, since: Timestamp) {
    if record.moves.contains_key(node.claim_name()) {
        return;
    }
    let health = health_by_workload(snapshot);
    let room = MOST_WATCHED.saturating_sub(record.moves.values().map(|other| other.ready.len()).sum());
    let workloads = node.movable_pods().filter(|pod| pod.ready).map(|pod| pod.workload());
    let ready = workloads.map(|workload| {
        // The workload may still be short of pods from an earlier drain, whose number then applies.
        let earlier = record.moves.values().filter_map(|other| other.ready.get(&workload).copied());
        let ready = earlier.chain(health.get(&workload).map(|health| health.ready)).max().unwrap_or(0);
        (workload, ready)
    });
    let ready = ready.take(room).collect();
    record.moves.insert(node.claim_name().to_owned(), Move { since, ready });
}

pub(super) fn advance(
    record: &mut RolloutRecord,
    snapshot: &Snapshot,
    pool: &NodePool,
    revision: Option<&str>,
    timeouts: &DisruptionTimeouts,
    now: Timestamp,
) {
    let is_over = record.moves.is_empty()
        && record.halt(now).is_none()
        && !nodes_of(snapshot, pool).any(|node| drifted_since(node).is_some());
    let revision = if is_over { "" } else { revision.unwrap_or(&record.revision) }.to_owned();
    if revision != record.revision {
        let RolloutRecord { drained, consolidating, setback, .. } = std::mem::take(record);
        *record = RolloutRecord { revision, drained, consolidating, setback, ..RolloutRecord::default() };
    }
    record.halt.take_if(|halt| halt.until <= now || was_edited_since(pool, halt));
    if !record.moves.is_empty() {
        judge_moves(record, snapshot, pool, timeouts, now);
    }
}

#[derive(Default)]
struct Health<'a> {
    ready: usize,
    unready: Vec<&'a Pod>,
}

fn health_by_workload(snapshot: &Snapshot) -> FxHashMap<String, Health<'_>> {
    let mut workloads = FxHashMap::<_, Health>::default();
    for pod in live_pods(snapshot) {
        let health = workloads.entry(pod.workload()).or_default();
        if pod.ready { health.ready += 1 } else { health.unready.push(pod) }
    }
    workloads
}

/// The oldest pod made since the drain that is not Ready, of a workload that has fewer Ready pods than before.
/// Both must hold: fewer Ready pods alone may be a scale-down, and unready ones alone a scale-up.
fn oldest_unready_successor<'a>(
    moved: &Move,
    health: &FxHashMap<String, Health<'a>>,
) -> Option<(Timestamp, &'a Pod)> {
    let short =
        moved.ready.iter().filter_map(|(name, before)| health.get(name).filter(|now| now.ready < *before));
    let unready = short.flat_map(|health| &health.unready).filter_map(|pod| Some((pod.created_at?, *pod)));
    unready.filter(|(created, _)| *created >= moved.since).min_by_key(|(created, _)| *created)
}

/// Whether a node was bought in the place of a claim, and runs pods.
fn has_taken_over(node: &Node, old: &str) -> bool {
    node.movable_pods().any(|pod| pod.ready && pod.node.as_ref() == Some(&node.name))
        && node.claim.iter().flat_map(|claim| claim.plan().replaces).any(|name| name == old)
}

/// Ends each move that was aborted, has failed or has succeeded.
fn judge_moves(
    record: &mut RolloutRecord,
    snapshot: &Snapshot,
    pool: &NodePool,
    timeouts: &DisruptionTimeouts,
    now: Timestamp,
) {
    let health = health_by_workload(snapshot);
    let claims = |wanted: fn(&Node) -> bool| -> FxHashSet<&str> {
        snapshot.nodes.iter().filter(|node| wanted(node)).map(|node| node.claim_name()).collect()
    };
    let (present, staying) = (claims(|_| true), claims(|node| node.stage != Stage::Leaving));
    for (claim, moved) in std::mem::take(&mut record.moves) {
        if staying.contains(claim.as_str()) {
            continue;
        }
        match oldest_unready_successor(&moved, &health) {
            Some((created, pod)) if after(created, timeouts.ready_timeout) <= now => {
                let wait = text::duration(timeouts.ready_timeout);
                let message =
                    format!("pod {} is not Ready {wait} after its workload moved off {claim}", pod.id());
                fail(record, pool, HaltReason::PodsNotReady, &message, timeouts, now);
            }
            None if !present.contains(claim.as_str()) => {
                record.replaced = record.replaced.saturating_add(1);
                if snapshot.nodes.iter().any(|node| has_taken_over(node, &claim)) {
                    record.last_replaced_at = Some(now);
                } else {
                    record.deleted = record.deleted.saturating_add(1);
                }
                if record.halt.is_none() {
                    record.failures = 0;
                }
            }
            _ => drop(record.moves.insert(claim, moved)),
        }
    }
}
