//! What takes the place of a drifted node.

use std::sync::Arc;

use tenon_api::{
    DisruptionReason::Drifted,
    Requirement, Resources, Toleration,
    names::{label, resource},
};

use super::{
    KeepReason,
    world::{Trial, World},
};
use crate::{Node, Pod, PodShape, Pool, Stage};

pub(super) fn drifted(world: &World, index: usize, pool: &Pool) -> Result<Trial, KeepReason> {
    if pool.object.is_static() {
        like_for_like(world, index, pool)
    } else {
        world.attempt(&[index], Drifted).placing_all()
    }
}

/// A static pool keeps its count, so its node gets one replacement, as like it as the pool allows.
fn like_for_like(world: &World, index: usize, pool: &Pool) -> Result<Trial, KeepReason> {
    let members = world.snapshot.nodes.iter().filter(|node| node.pool() == Some(pool.name()));
    let most = pool.object.spec.limits.get(resource::NODES).map(|limit| limit.amount(resource::NODES));
    if let Some(most) = most.filter(|most| usize::try_from(*most).unwrap_or(0) <= members.count()) {
        let why =
            format!("limits.nodes: {most} of NodePool {} leaves no room for a replacement", pool.name());
        return Err(KeepReason::NoReplacement(why));
    }
    let mut dynamic = pool.clone();
    Arc::make_mut(&mut dynamic.object).spec.replicas = None;

    let node = &world.snapshot.nodes[index];
    let load = node.load();
    let wishes: [(&[&str], _); 4] = [
        (&[label::INSTANCE_TYPE, label::ZONE], load.clone()),
        (&[label::ZONE], load.clone()),
        (&[], load),
        (&[], Resources::default()),
    ];
    let mut refusal = String::new();
    for (same, requests) in wishes {
        let mut question = world.question(&[index], vec![stand_in(node, same, requests)], |_| false);
        question.pools = vec![dynamic.clone()];
        // The stand-in tolerates everything and may ask for nothing, so even a full node would do.
        question.nodes.retain(|other| other.stage == Stage::Leaving);
        let mut trial = world.answer(&[index], Drifted, question);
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
fn stand_in(node: &Node, same: &[&str], requests: Resources) -> Arc<Pod> {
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
