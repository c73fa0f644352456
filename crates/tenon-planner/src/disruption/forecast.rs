//! What-if questions, for commands that only read.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use rustc_hash::FxHashSet;
use tenon_api::DisruptionReason::{Drifted, Empty, Underutilized};

use super::{
    Candidates, Command, DisruptionOptions, KeepReason, candidates::Guards, caps::DisruptionCaps,
    command::bill_of, projection::Projection, replace,
};
use crate::{Effort, NewNode, Node, Snapshot, Stage};

/// Bounds the work of [`savings`] on a cluster where something is always left to gain.
const MOST_DECISIONS: usize = 200;

/// What replacing some nodes would come to. Prices are in USD an hour.
#[derive(Clone, Debug, Default)]
pub struct Preview {
    /// The pods on the nodes that can be replaced.
    pub pods_moved: usize,
    /// The price of those nodes.
    pub price_before: f64,
    pub replacements: Vec<NewNode>,
    pub price_after: f64,
    /// Why a node could not be replaced now, by its name. It still counts in the fields above, unless nothing
    /// can replace it.
    pub blocked: BTreeMap<String, KeepReason>,
}

/// Plans for `nodes` as if they were drifted. The snapshot's pools are those to launch from.
///
/// A rollout goes node by node and consolidation then repacks; this is where the two end up.
pub fn preview(snapshot: &Snapshot, options: &DisruptionOptions, now: Timestamp, nodes: &[&str]) -> Preview {
    let wanted: FxHashSet<&str> = nodes.iter().copied().collect();
    let mut projection = Projection::new(snapshot, options, Effort::Full, now);
    let (caps, mut guards) = (DisruptionCaps::new(snapshot, options, now), Guards::new(snapshot, now));
    let (mut preview, mut commands, mut dynamic) = (Preview::default(), Vec::new(), Vec::new());
    let chosen = snapshot.nodes.iter().enumerate().filter(|(_, node)| wanted.contains(node.name.as_str()));
    for (index, node) in chosen.filter(|(_, node)| node.stage != Stage::Leaving) {
        let keep_reason = guards.check(node, Drifted).err().or(caps.admits(node, Drifted).err());
        preview.blocked.extend(keep_reason.map(|kept| (node.name.clone(), kept)));
        match node.pool().and_then(|name| snapshot.pool(name)).filter(|pool| pool.object.is_static()) {
            None => dynamic.push(index),
            Some(pool) => match replace::drifted(&projection, index, pool) {
                Ok(trial) => commands.push(trial.command),
                Err(kept) => drop(preview.blocked.insert(node.name.clone(), kept)),
            },
        }
    }
    // The nodes of pods that have no place stay, which leaves fewer to plan for each time.
    while !dynamic.is_empty() {
        let trial = projection.attempt(&dynamic, Drifted);
        let before = dynamic.len();
        for (pod, group) in
            trial.plan.unplaced.iter().flat_map(|group| group.pods.iter().map(move |pod| (pod, group)))
        {
            if let Some(place) =
                dynamic.iter().position(|index| Some(&snapshot.nodes[*index].name) == pod.node.as_ref())
            {
                let index = dynamic.remove(place);
                let kept = KeepReason::NoPlace { pod: pod.id(), reason: group.reason.clone() };
                preview.blocked.insert(snapshot.nodes[index].name.clone(), kept);
                projection.close(index);
            }
        }
        if dynamic.len() == before {
            commands.push(trial.command);
            break;
        }
    }
    for command in commands {
        preview.pods_moved += command.pods_moved();
        preview.price_before += command.price();
        preview.price_after += command.cost();
        preview.replacements.extend(command.replacements);
    }
    preview
}

/// Where consolidation ends up. Prices are those of the whole bill, in USD an hour.
#[derive(Clone, Debug, Default)]
pub struct Savings {
    pub price_before: f64,
    pub price_after: f64,
    /// In order. A later one may remove a replacement of an earlier one.
    pub commands: Vec<Command>,
    /// Today's nodes that go.
    pub removed: Vec<Arc<Node>>,
    /// The nodes that are new at the end, with their pods.
    pub added: Vec<Arc<Node>>,
    /// The nodes at the end, with their pods.
    pub nodes: Vec<Arc<Node>>,
    /// Why each of today's other nodes stays, by its name.
    pub kept: BTreeMap<String, KeepReason>,
    /// Whether the search ended because nothing was left to gain, and not at its limit.
    pub is_complete: bool,
}

/// Consolidates a copy of the snapshot until nothing more is worth it. What only delays is ignored;
/// policies, do-not-disrupt and PodDisruptionBudgets that allow nothing are not.
pub fn savings(snapshot: &Snapshot, options: &DisruptionOptions, now: Timestamp) -> Savings {
    let options = DisruptionOptions { ignore_delays: true, ..options.clone() };
    let mut savings = Savings { price_before: bill_of(snapshot), ..Savings::default() };
    let (mut future, mut fruitless) = (snapshot.clone(), 0);
    for _ in 0..MOST_DECISIONS {
        let decision = Candidates::new(&future, &options, now).decide(&[Empty, Underutilized], fruitless);
        savings.kept.extend(
            decision.kept.into_iter().filter(|(_, kept)| fruitless == 0 || *kept != KeepReason::NotTried),
        );
        fruitless = if decision.commands.is_empty() { fruitless + 1 } else { 0 };
        for command in decision.commands {
            command.apply(&mut future, &format!("new{}", savings.commands.len() + 1), now);
            savings.commands.push(command);
        }
        savings.is_complete = fruitless >= decision.rounds;
        if savings.is_complete {
            break;
        }
    }
    fn names(snapshot: &Snapshot) -> FxHashSet<&str> {
        snapshot.nodes.iter().map(|node| node.name.as_str()).collect()
    }
    let (old, new) = (names(snapshot), names(&future));
    savings.removed =
        snapshot.nodes.iter().filter(|node| !new.contains(node.name.as_str())).cloned().collect();
    savings.added = future.nodes.iter().filter(|node| !old.contains(node.name.as_str())).cloned().collect();
    savings.kept.retain(|name, _| old.contains(name.as_str()) && new.contains(name.as_str()));
    savings.price_after = bill_of(&future);
    savings.nodes = future.nodes;
    savings
}
