//! What takes the place of a drifted node.

use std::sync::Arc;

use tenon_api::{
    DisruptionReason::Drifted,
    Requirement, Resources, Toleration,
    names::{condition, label, resource},
};

use super::{
    KeepReason,
    projection::{Projection, Trial},
};
use crate::{Node, Pod, PodShape, Pool, drift::reason};

pub fn makes_way_for_canary(node: &Node) -> bool {
    let drift = node.claim.as_ref().and_then(|claim| claim.conditions().holding(condition::DRIFTED));
    drift.is_some_and(|drift| drift.reason == reason::IMAGE_CANARY)
}

pub(super) fn drifted(projection: &Projection, index: usize, pool: &Pool) -> Result<Trial, KeepReason> {
    let trial = plan(projection, index, pool)?;
    // Such a command is not started, so it must not take the turn of another node.
    if trial.command.repeats_a_purchase(&projection.snapshot) {
        return Err(KeepReason::NoReplacement(
            "the node that was bought for it earlier is still starting".to_owned(),
        ));
    }
    Ok(trial)
}

fn plan(projection: &Projection, index: usize, pool: &Pool) -> Result<Trial, KeepReason> {
    if pool.object.is_static() {
        like_for_like(projection, index, pool)
    } else if makes_way_for_canary(&projection.snapshot.nodes[index]) {
        // Only a new node of the same class tries the image, so no other room counts.
        let pods = projection.snapshot.nodes[index].movable_pods().map(Pod::as_successor).collect();
        let mut what_if = projection.what_if(&[index], pods, |_| false);
        what_if.pools.retain(|other| other.object.class() == pool.object.class());
        projection.plan_what_if(&[index], Drifted, what_if).placing_all()
    } else {
        projection.attempt(&[index], Drifted).placing_all()
    }
}

/// A static pool keeps its count, so its node gets exactly one replacement, of the same size and zone if the
/// pool allows.
fn like_for_like(projection: &Projection, index: usize, pool: &Pool) -> Result<Trial, KeepReason> {
    let members = projection.snapshot.nodes.iter().filter(|node| node.pool() == Some(pool.name()));
    let most = pool.object.spec.limits.get(resource::NODES).map(|limit| limit.amount(resource::NODES));
    if let Some(most) = most.filter(|most| usize::try_from(*most).unwrap_or(0) <= members.count()) {
        let why =
            format!("limits.nodes: {most} of NodePool {} leaves no room for a replacement", pool.name());
        return Err(KeepReason::NoReplacement(why));
    }
    let mut dynamic = pool.clone();
    Arc::make_mut(&mut dynamic.object).spec.replicas = None;

    let node = &projection.snapshot.nodes[index];
    let load = node.load();
    let attempts: [(&[&str], _); 4] = [
        (&[label::INSTANCE_TYPE, label::ZONE], load.clone()),
        (&[label::ZONE], load.clone()),
        (&[], load),
        (&[], Resources::default()),
    ];
    let mut refusal = String::new();
    for (same, requests) in attempts {
        let mut what_if = projection.what_if(&[index], vec![placeholder(node, same, requests)], |_| false);
        what_if.pools = vec![dynamic.clone()];
        // The placeholder tolerates everything and may request nothing, so it would fit on an existing node
        // if there were one.
        what_if.hide_staying_nodes();
        let mut trial = projection.plan_what_if(&[index], Drifted, what_if);
        match trial.plan.unplaced.pop() {
            Some(unplaced) => refusal = unplaced.reason,
            None => {
                trial.command.replacements.iter_mut().for_each(|new| new.pods.clear());
                return Ok(trial);
            }
        }
    }
    Err(KeepReason::NoReplacement(refusal))
}

/// One pod that asks for what a node's pods do together, and for the same values of some labels.
fn placeholder(node: &Node, same: &[&str], requests: Resources) -> Arc<Pod> {
    let node_selector =
        same.iter().filter_map(|key| Some(Requirement::equals(key, node.label(key)?))).collect();
    let shape =
        PodShape { requests, node_selector, tolerations: vec![Toleration::default()], ..PodShape::default() };
    Arc::new(Pod {
        name: node.name.clone(),
        uid: node.name.clone(),
        shape: Arc::new(shape),
        ..Pod::default()
    })
}
