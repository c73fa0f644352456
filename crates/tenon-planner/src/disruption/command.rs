//! One disruption: nodes to remove, and what to buy first.

use std::{collections::BTreeMap, fmt, ops::Deref, sync::Arc};

use jiff::Timestamp;
use rustc_hash::FxHashMap;
use tenon_api::{DisruptionReason, names::label, text};

use crate::{
    NewNode, Node, Pod, Purchase, Snapshot, Stage,
    bill::{Bill, Meter},
};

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
    /// `None` where list prices say it all.
    pub bill_change: Option<BillChange>,
}

/// What a command does to a bill that has commitments, in USD an hour.
#[derive(Clone, Debug)]
pub struct BillChange {
    /// What removing the nodes takes off.
    removed: f64,
    /// What each replacement then adds.
    added: Vec<f64>,
}

impl BillChange {
    /// `snapshot` still has the `nodes`.
    pub(super) fn of(snapshot: &Snapshot, nodes: &[Arc<Node>], replacements: &[NewNode]) -> Option<Self> {
        let mut bill = Bill::if_committed(snapshot)?;
        let before = bill.total();
        nodes.iter().filter_map(|node| Meter::of_node(node)).for_each(|meter| bill.add(meter, -1));
        Some(Self { removed: before - bill.total(), added: bill.add_each(replacements) })
    }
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

/// The bill for the nodes that stay. Other nodes than Tenon's count only where they share in commitments.
pub(super) fn bill_of(snapshot: &Snapshot) -> f64 {
    let at_list_prices = || price_of(snapshot.nodes.iter().filter(|node| node.stage != Stage::Leaving));
    Bill::if_committed(snapshot).map_or_else(at_list_prices, |bill| bill.total())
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
    /// The list price of the nodes that are removed, in USD an hour like all below.
    pub fn price(&self) -> f64 {
        price_of(&self.nodes)
    }

    /// The list price of the replacements.
    pub fn cost(&self) -> f64 {
        self.replacements.iter().filter_map(|node| node.offering.price).fold(0.0, |sum, price| sum + price)
    }

    /// What removing the nodes takes off the bill.
    pub(super) fn removed(&self) -> f64 {
        self.bill_change.as_ref().map_or_else(|| self.price(), |change| change.removed)
    }

    /// What each replacement adds to the bill.
    pub(super) fn added(&self) -> Vec<f64> {
        let at_list_prices =
            || self.replacements.iter().map(|new| new.offering.price.unwrap_or(0.0)).collect();
        self.bill_change.as_ref().map_or_else(at_list_prices, |change| change.added.clone())
    }

    /// What comes off the bill.
    pub fn savings(&self) -> f64 {
        self.removed() - self.added().into_iter().fold(0.0, |sum, added| sum + added)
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
