//! `tenon status`: pools and nodes at a glance.

use clap::builder::styling::Style;
use jiff::Timestamp;
use serde::Serialize;
use tenon_api::{
    ClaimPhase, PauseNote, ResourceList, Resources,
    names::{condition, label},
    text,
};
use tenon_planner::{Node, Pool, Snapshot, Stage};
use tenon_state::Index;

use crate::{
    OfflineCloud,
    cluster::{CatalogSource, Cluster},
    output::{self, BAD, BOLD, DIM, PLAIN, Page, Report, WARNING},
    problems::{self, Problem},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct StatusReport {
    /// `disruption` or `all`.
    pause: Option<&'static str>,
    pause_note: Option<PauseNote>,
    /// Worst first.
    problems: Vec<Problem>,
    node_pools: Vec<PoolStatus>,
    nodes: Vec<NodeStatus>,
    pending_pods: usize,
    hourly_cost: f64,
    monthly_cost: f64,
    notes: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PoolStatus {
    name: String,
    node_class: String,
    ready: bool,
    nodes: usize,
    drifted: usize,
    /// Drifted nodes that are on their way out.
    replacing: usize,
    requests: ResourceList,
    allocatable: ResourceList,
    hourly_cost: f64,
    /// Why it is not ready, or why its rollout has halted.
    problem: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct NodeStatus {
    name: String,
    node_claim: Option<String>,
    node_pool: Option<String>,
    instance_type: Option<String>,
    zone: Option<String>,
    capacity_type: Option<String>,
    state: State,
    /// The reason, if it has drifted.
    drifted: Option<String>,
    pods: usize,
    requests: ResourceList,
    allocatable: ResourceList,
    price: Option<f64>,
    #[serde(skip)]
    age: String,
}

/// The word that `status` and `explain` show for a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(crate) enum State {
    Launching,
    Booting,
    Ready,
    NotReady,
    /// It is going to be removed, and its claim is not deleted yet.
    Disrupting,
    Terminating,
}

impl State {
    pub fn of(index: &Index, node: &Node) -> Self {
        let running = if node.ready { Self::Ready } else { Self::NotReady };
        let Some(claim) = &node.claim else {
            return if node.stage == Stage::Leaving { Self::Terminating } else { running };
        };
        match index.phase(claim) {
            ClaimPhase::Launching => Self::Launching,
            ClaimPhase::Joining | ClaimPhase::Initializing => Self::Booting,
            ClaimPhase::Running => running,
            ClaimPhase::Disrupting | ClaimPhase::NodeLost | ClaimPhase::NodeDeleted | ClaimPhase::Failed => {
                Self::Disrupting
            }
            ClaimPhase::Draining | ClaimPhase::DeletingVm => Self::Terminating,
        }
    }
}

pub(crate) fn pause_notice(name: &str) -> String {
    let actions = if name == "all" { "launches, evicts and deletes" } else { "evicts and deletes" };
    format!("Paused: Tenon {actions} nothing until `tenon resume`.")
}

/// Prefers the price that the controller recorded at purchase, which is more accurate than an offline catalog's.
pub(crate) fn paid_price(node: &Node) -> Option<f64> {
    let record = node.claim.as_ref()?.plan();
    record.price.filter(|_| record.choice == node.choice()).or(node.price)
}

impl StatusReport {
    /// With a `namespace`, only its pending pods are counted.
    pub fn of<C: OfflineCloud>(
        mut cluster: Cluster<C>,
        source: &CatalogSource,
        namespace: Option<&str>,
        now: Timestamp,
    ) -> anyhow::Result<Self> {
        let snapshot = cluster.snapshot(source, now)?;
        let note = format!(
            "Bars show requests. A price is the one that Tenon bought at, else the list price in {}.",
            source.name()
        );
        let notes = [note].into_iter().chain(cluster.status_note(now)).collect();
        let problems = problems::all(&cluster.index, cluster.leader, namespace, now);
        Ok(Self { problems, ..Self::new(&cluster.index, &snapshot, namespace, now, notes) })
    }

    pub fn new(
        index: &Index,
        snapshot: &Snapshot,
        namespace: Option<&str>,
        now: Timestamp,
        notes: Vec<String>,
    ) -> Self {
        let mut nodes: Vec<_> = snapshot.nodes.iter().map(|node| NodeStatus::new(index, node, now)).collect();
        nodes.sort_by(|a, b| {
            (a.node_claim.is_none().cmp(&b.node_claim.is_none()))
                .then_with(|| text::natural_order(&a.name, &b.name))
        });
        let mut node_pools: Vec<_> =
            snapshot.pools.iter().map(|pool| PoolStatus::new(pool, &nodes)).collect();
        node_pools.sort_by(|a, b| text::natural_order(&a.name, &b.name));
        let pending = index.unbound_pods().filter(|pod| pod.deleted_at.is_none());
        let hourly_cost = output::rounded(nodes.iter().filter_map(|node| node.price).sum());
        Self {
            pause: index.pause().annotation(),
            pause_note: index.pause_note(),
            problems: Vec::new(),
            node_pools,
            nodes,
            pending_pods: pending
                .filter(|pod| namespace.is_none_or(|name| name == pod.shape.namespace))
                .count(),
            hourly_cost,
            monthly_cost: output::monthly(hourly_cost),
            notes,
        }
    }
}

impl NodeStatus {
    fn new(index: &Index, node: &Node, now: Timestamp) -> Self {
        let claim = node.claim.as_ref();
        let label = |key| node.label(key).map(str::to_owned);
        let created_at =
            claim.and_then(|claim| claim.created_at()).or_else(|| index.node(&node.name)?.created_at);
        Self {
            name: node.name.clone(),
            node_claim: claim.map(|claim| claim.name().to_owned()),
            node_pool: node.pool().map(str::to_owned),
            instance_type: label(label::INSTANCE_TYPE),
            zone: label(label::ZONE),
            capacity_type: label(label::CAPACITY_TYPE),
            state: State::of(index, node),
            drifted: claim
                .and_then(|claim| claim.conditions().holding(condition::DRIFTED))
                .map(|c| c.reason.clone()),
            pods: node.pods.len(),
            requests: node.requested().to_list(),
            allocatable: node.allocatable.to_list(),
            price: paid_price(node),
            age: output::age(created_at, now),
        }
    }

    fn row(&self) -> (Style, [String; 11]) {
        let or_dash = |value: &Option<String>| value.clone().unwrap_or_else(|| "-".to_owned());
        let (cpu, memory) = output::usage_bars(&self.requests, &self.allocatable);
        let style = match self.state {
            State::NotReady => BAD,
            State::Disrupting | State::Terminating => WARNING,
            _ if self.drifted.is_some() => WARNING,
            _ if self.node_claim.is_none() => DIM,
            _ => PLAIN,
        };
        let cells = [
            self.name.clone(),
            or_dash(&self.node_pool),
            or_dash(&self.instance_type),
            or_dash(&self.zone),
            or_dash(&self.capacity_type),
            cpu,
            memory,
            self.pods.to_string(),
            output::price(self.price),
            self.age.clone(),
            format!(
                "{:?}{}",
                self.state,
                self.drifted.as_ref().map_or(String::new(), |reason| format!(",{reason}"))
            ),
        ];
        (style, cells)
    }
}

impl PoolStatus {
    fn new(pool: &Pool, nodes: &[NodeStatus]) -> Self {
        let nodes = || nodes.iter().filter(|node| node.node_pool.as_deref() == Some(pool.name()));
        let drifted = || nodes().filter(|node| node.drifted.is_some());
        let sum = |of: fn(&NodeStatus) -> &ResourceList| {
            nodes()
                .map(|node| Resources::from(of(node)))
                .collect::<Vec<_>>()
                .iter()
                .sum::<Resources>()
                .to_list()
        };
        let conditions = pool.object.conditions();
        let ready = conditions.is_true(condition::READY);
        let halted =
            conditions.holding(condition::ROLLOUT_HALTED).map(|c| format!("rollout halted: {}", c.message));
        let unready = (!ready).then(|| match conditions.get(condition::READY) {
            Some(condition) => format!("not ready: {}", condition.message),
            None => "not ready: no controller has looked at it".to_owned(),
        });
        let class = pool.object.class();
        Self {
            name: pool.name().to_owned(),
            node_class: format!("{}/{}", class.kind, class.name),
            ready,
            nodes: nodes().count(),
            drifted: drifted().count(),
            replacing: drifted()
                .filter(|node| matches!(node.state, State::Disrupting | State::Terminating))
                .count(),
            requests: sum(|node| &node.requests),
            allocatable: sum(|node| &node.allocatable),
            hourly_cost: output::rounded(nodes().filter_map(|node| node.price).sum()),
            problem: unready.or(halted),
        }
    }

    fn row(&self) -> (Style, [String; 7]) {
        let (cpu, memory) = output::usage_bars(&self.requests, &self.allocatable);
        let (style, state) = match (&self.problem, self.drifted) {
            (Some(problem), _) => (BAD, problem.clone()),
            (None, 0) => (PLAIN, "up to date".to_owned()),
            (None, drifted) => {
                let (current, replacing) = (self.nodes - drifted, self.replacing);
                (
                    WARNING,
                    format!("rollout: {current} up to date, {drifted} drifted, {replacing} being replaced"),
                )
            }
        };
        let price = output::price(Some(self.hourly_cost));
        (
            style,
            [self.name.clone(), self.node_class.clone(), self.nodes.to_string(), cpu, memory, price, state],
        )
    }
}

impl Report for StatusReport {
    fn write(&self, page: &mut Page) {
        problems::write(page, &self.problems);
        let headings = ["NODEPOOL", "CLASS", ">NODES", "CPU", "MEMORY", ">HOURLY", "STATUS"];
        page.table(headings, self.node_pools.iter().map(PoolStatus::row));
        if self.node_pools.is_empty() {
            page.gap().line(PLAIN, "There is no NodePool.");
        }
        let headings = [
            "NODE", "NODEPOOL", "SIZE", "ZONE", "CAPACITY", "CPU", "MEMORY", ">PODS", ">HOURLY", "AGE",
            "STATUS",
        ];
        page.table(headings, self.nodes.iter().map(NodeStatus::row));

        let managed = self.nodes.iter().filter(|node| node.node_claim.is_some()).count();
        page.gap().line(
            BOLD,
            format_args!("{}: {}.", text::count(managed, "managed node"), output::cost(self.hourly_cost)),
        );
        if self.pending_pods > 0 {
            let pods = text::count(self.pending_pods, "pod");
            page.line(WARNING, format_args!("{pods} pending; `tenon explain pod NAME` says why."));
        }
        page.section(DIM, "Notes", &self.notes);
    }
}
