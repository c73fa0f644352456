//! One disruption: nodes to remove, and what to buy first.

use std::{collections::BTreeMap, fmt, ops::Deref, sync::Arc};

use jiff::Timestamp;
use rustc_hash::FxHashMap;
use tenon_api::{DisruptionReason, names::label, text};

use crate::{NewNode, Node, Pod, Purchase, Snapshot, Stage};

#[derive(Clone, Debug)]
pub struct Command {
    pub reason: DisruptionReason,
    /// In the order in which they are drained.
    pub nodes: Vec<Arc<Node>>,
    /// How many of the last nodes the budget has no room for yet. Each is left alone until its turn.
    pub queued: usize,
    pub replacements: Vec<NewNode>,
    /// The pods that have room on nodes that stay, by the name of that node.
    pub moves: Vec<(String, Vec<Arc<Pod>>)>,
}

/// A command whose plan has passed the checker, so that it may be started.
#[derive(Clone, Debug)]
pub struct CheckedCommand {
    command: Command,
    purchases: Vec<Purchase>,
}

impl CheckedCommand {
    /// `purchases` become the command's replacements.
    pub(super) fn new(command: Command, purchases: Vec<Purchase>) -> Self {
        let replacements = purchases.iter().map(|purchase| NewNode::clone(purchase)).collect();
        Self { command: Command { replacements, ..command }, purchases }
    }

    pub(super) fn with_queued(mut self, queued: usize) -> Self {
        self.command.queued = queued;
        self
    }

    pub(super) fn into_command(self) -> Command {
        self.command
    }

    /// The command's replacements, in the form that can be bought.
    pub fn purchases(&self) -> &[Purchase] {
        &self.purchases
    }
}

impl Deref for CheckedCommand {
    type Target = Command;

    fn deref(&self) -> &Command {
        &self.command
    }
}

/// The USD an hour of those nodes that have a price.
pub(super) fn price_of<'a>(nodes: impl IntoIterator<Item = &'a Arc<Node>>) -> f64 {
    nodes.into_iter().filter_map(|node| node.price).fold(0.0, |sum, price| sum + price)
}

/// `2 × Standard_D2s_v5, Standard_D4s_v5`.
fn sizes<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let mut counts = BTreeMap::<&str, usize>::new();
    names.for_each(|name| *counts.entry(name).or_default() += 1);
    let named =
        counts.into_iter().map(|(name, n)| if n == 1 { name.into() } else { format!("{n} × {name}") });
    text::list(named, 5)
}

impl Command {
    /// USD an hour for the nodes that are removed.
    pub fn price(&self) -> f64 {
        price_of(&self.nodes)
    }

    /// USD an hour for the replacements.
    pub fn cost(&self) -> f64 {
        self.replacements.iter().filter_map(|node| node.offering.price).fold(0.0, |sum, price| sum + price)
    }

    pub fn savings(&self) -> f64 {
        self.price() - self.cost()
    }

    pub fn pods_moved(&self) -> usize {
        self.nodes.iter().map(|node| node.movable_pods().count()).sum()
    }

    pub fn replacement_sizes(&self) -> String {
        sizes(self.replacements.iter().map(|node| node.instance_type.name.as_str()))
    }

    /// Changes `snapshot` to the cluster as it is once the command has run as planned. The
    /// replacements are named `<pool>-<tag>-<number>`.
    pub fn apply(&self, snapshot: &mut Snapshot, tag: &str, now: Timestamp) {
        let arrivals: FxHashMap<&str, _> = self.moves.iter().map(|(to, pods)| (to.as_str(), pods)).collect();
        snapshot.nodes.retain(|node| self.nodes.iter().all(|removed| removed.name != node.name));
        for node in &mut snapshot.nodes {
            if let Some(pods) = arrivals.get(node.name.as_str()) {
                let bound: Vec<_> = pods.iter().map(|pod| pod.bound_to(&node.name)).collect();
                Arc::make_mut(node).pods.extend(bound);
            }
        }
        for (number, new) in self.replacements.iter().enumerate() {
            let node = running(snapshot, new, &format!("{}-{tag}-{}", new.pool, number + 1), now);
            snapshot.nodes.extend(node.map(Arc::new));
        }
    }
}

/// A planned node as it is once it runs its pods, from `now` on. `None` if its pool is not in the snapshot.
pub(super) fn running(snapshot: &Snapshot, new: &NewNode, name: &str, now: Timestamp) -> Option<Node> {
    let mut node = Node::planned(name, &snapshot.pool(&new.pool)?.object, new);
    Arc::make_mut(node.claim.as_mut()?).status.get_or_insert_default().last_pod_event_time = Some(now);
    Some(Node { stage: Stage::Running, ready: true, ..node })
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = if self.replacements.is_empty() { "delete" } else { "replace" };
        let names = text::list(self.nodes.iter().map(|node| &node.name), 5);
        let old =
            sizes(self.nodes.iter().map(|node| node.label(label::INSTANCE_TYPE).unwrap_or("unknown size")));
        write!(f, "{verb} {names} ({old}, ${:.4}/h)", self.price())?;
        if !self.replacements.is_empty() {
            write!(f, " with {} (${:.4}/h)", self.replacement_sizes(), self.cost())?;
        }
        write!(f, ", moving {}", text::count(self.pods_moved(), "pod"))
    }
}
