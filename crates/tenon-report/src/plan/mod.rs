//! `tenon plan`: the nodes that a set of workloads needs, how full they are, and what they cost.

mod page;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::Context;
use jiff::Timestamp;
use serde::Serialize;
use tenon_api::{ResourceList, Resources, text};
use tenon_planner::{
    CheckedPlan, NewNode, Options, Pod, Snapshot,
    bill::{Bill, Meter},
    mismatch,
};

use crate::{
    OfflineCloud,
    bill::CommitmentUse,
    cluster::{CatalogSource, Cluster, LeftOut, Scale},
    output::{self, BAD, BOLD, DIM, PLAIN, Page, Report, WARNING},
    requests,
};

pub(crate) const FAILED_CHECK: &str = "the plan failed its own check, which is a bug in Tenon";

/// Plans every pod that has no node, and every replica that has no pod yet. Assumes a pool if there is none.
pub fn plan_workloads<C: OfflineCloud>(
    cluster: &mut Cluster<C>,
    source: &CatalogSource,
    options: &Options,
    now: Timestamp,
) -> anyhow::Result<(Snapshot, CheckedPlan)> {
    cluster.assume_pool_to_buy_from()?;
    let static_pools = cluster.index.pools().filter(|pool| pool.is_static());
    let names: Vec<_> = static_pools.map(|pool| pool.name()).collect();
    if !names.is_empty() {
        let names = text::list(names, 5);
        cluster.note(format!("Static pools buy nothing for pods, and are not in the cost: {names}."));
    }
    plan_at(Scale::AsWritten, cluster, source, options, now)
}

fn plan_at<C: OfflineCloud>(
    scale: Scale,
    cluster: &mut Cluster<C>,
    source: &CatalogSource,
    options: &Options,
    now: Timestamp,
) -> anyhow::Result<(Snapshot, CheckedPlan)> {
    let snapshot = cluster.snapshot_with_all_demand(source, scale, now)?;
    if cluster.index.requests().in_order().iter().any(|(_, request)| requests::is_open(request)) {
        cluster.note("ProvisioningRequests count here; the controller needs the ProvisioningRequest feature gate for them.");
    }
    let plan = requests::plan_all(&cluster.index, &snapshot, options).context(FAILED_CHECK)?;
    Ok((snapshot, plan))
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PlanReport {
    node_claims: Vec<PlannedNode>,
    existing_nodes: Vec<ExistingNode>,
    unschedulable: Vec<Unschedulable>,
    hourly_cost: f64,
    monthly_cost: f64,
    /// What the new nodes add to the hourly bill, given the commitments.
    added_bill: f64,
    #[serde(skip)]
    bill_before: f64,
    commitments: Vec<CommitmentUse>,
    #[serde(flatten)]
    autoscaled: Option<CostRange>,
    left_out: Vec<LeftOut>,
    warnings: Vec<String>,
    notes: Vec<String>,
}

/// The plan with every HorizontalPodAutoscaler at one of its bounds.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct CostRange {
    hourly_cost_at_min_replicas: f64,
    hourly_cost_at_max_replicas: Option<f64>,
    unschedulable_at_max_replicas: Vec<Unschedulable>,
}

/// The pools' likely mistakes, and the sizes in the plan that their owners may not want.
fn warnings<C: OfflineCloud>(snapshot: &Snapshot, plan: &CheckedPlan, has_assumed_pool: bool) -> Vec<String> {
    let mut warnings = Vec::new();
    for pool in snapshot.pools.iter().filter(|_| !has_assumed_pool) {
        let problems =
            C::pool_warnings(&pool.object).into_iter().chain(mismatch::all(&pool.object, &pool.catalog));
        warnings.extend(problems.map(|problem| format!("NodePool {}: {problem}.", pool.name())));
    }
    let (mut seen, mut drawbacks) = (BTreeSet::new(), BTreeMap::<_, Vec<_>>::new());
    for node in plan.new_nodes.iter().filter(|node| seen.insert((&node.pool, &node.instance_type.name))) {
        if let Some(drawback) = C::drawback(&node.instance_type) {
            drawbacks.entry((&node.pool, drawback)).or_default().push(&node.instance_type.name);
        }
    }
    let described = drawbacks.into_iter().map(|((pool, drawback), sizes)| {
        format!("NodePool {pool} picks {}. Such sizes {drawback}.", text::list(sizes, 3))
    });
    warnings.extend(described);
    warnings
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PlannedNode {
    name: String,
    node_pool: String,
    instance_type: String,
    zone: String,
    capacity_type: String,
    price: Option<f64>,
    pods: Vec<PodCount>,
    /// What its pods and DaemonSets request.
    requests: ResourceList,
    allocatable: ResourceList,
}

#[derive(Serialize)]
struct ExistingNode {
    name: String,
    pods: Vec<PodCount>,
}

#[derive(Serialize)]
struct PodCount {
    workload: String,
    count: usize,
}

#[derive(Serialize)]
struct Unschedulable {
    workload: String,
    count: usize,
    reason: String,
}

fn by_workload<'a>(pods: impl IntoIterator<Item = &'a Arc<Pod>>) -> Vec<PodCount> {
    let mut counts = BTreeMap::<String, usize>::new();
    pods.into_iter().for_each(|pod| *counts.entry(pod.workload()).or_default() += 1);
    let mut counts: Vec<_> =
        counts.into_iter().map(|(workload, count)| PodCount { workload, count }).collect();
    counts.sort_by(|a, b| text::natural_order(&a.workload, &b.workload));
    counts
}

fn total(pods: &[PodCount]) -> usize {
    pods.iter().map(|pods| pods.count).sum()
}

/// `web ×3, shop/db and 2 more`, the most numerous first.
fn summary(pods: &[PodCount]) -> String {
    let mut pods: Vec<_> = pods.iter().collect();
    pods.sort_by_key(|pods| std::cmp::Reverse(pods.count));
    let named = pods.into_iter().map(|PodCount { workload, count }| {
        let name = workload.strip_prefix("default/").unwrap_or(workload);
        if *count == 1 { name.to_owned() } else { format!("{name} ×{count}") }
    });
    text::list(named, 2)
}

impl PlannedNode {
    /// Names the nodes by pool, in the order of size and zone.
    pub fn all<'a>(nodes: impl IntoIterator<Item = &'a NewNode>) -> Vec<Self> {
        let mut nodes: Vec<_> = nodes.into_iter().collect();
        nodes.sort_by(|a, b| {
            text::natural_order(&a.pool, &b.pool)
                .then_with(|| text::natural_order(&a.instance_type.name, &b.instance_type.name))
                .then_with(|| a.offering.zone().cmp(b.offering.zone()))
        });
        let numbered = nodes.chunk_by(|a, b| a.pool == b.pool).flat_map(|of_pool| of_pool.iter().zip(1..));
        numbered.map(|(node, number)| Self::new(node, number)).collect()
    }

    fn new(node: &NewNode, number: usize) -> Self {
        let pods = node.pods.iter().map(|pod| &pod.shape.requests);
        Self {
            name: format!("{}-{number}", node.pool),
            node_pool: node.pool.clone(),
            instance_type: node.instance_type.name.clone(),
            zone: node.offering.zone().to_owned(),
            capacity_type: node.offering.capacity_type().to_owned(),
            price: node.offering.price,
            pods: by_workload(&node.pods),
            requests: pods.chain([&node.daemon_overhead]).sum::<Resources>().to_list(),
            allocatable: node.instance_type.allocatable.to_list(),
        }
    }

    pub fn write_all(nodes: &[Self], page: &mut Page) {
        let rows = nodes.iter().map(|node| {
            let (cpu, memory) = output::usage_bars(&node.requests, &node.allocatable);
            let cells = [
                node.name.clone(),
                node.instance_type.clone(),
                node.zone.clone(),
                node.capacity_type.clone(),
                cpu,
                memory,
                output::price(node.price),
                summary(&node.pods),
            ];
            (PLAIN, cells)
        });
        page.table(["NEW NODE", "SIZE", "ZONE", "CAPACITY", "CPU", "MEMORY", ">HOURLY", "PODS"], rows);
    }
}

impl Unschedulable {
    fn all(plan: &CheckedPlan) -> Vec<Self> {
        let mut by_reason = BTreeMap::<&str, Vec<&Arc<Pod>>>::new();
        plan.unplaced
            .iter()
            .for_each(|group| by_reason.entry(&group.reason).or_default().extend(&group.pods));
        let entries = by_reason.into_iter().flat_map(|(reason, pods)| {
            let entry =
                move |PodCount { workload, count }| Self { workload, count, reason: reason.to_owned() };
            by_workload(pods).into_iter().map(entry)
        });
        let mut entries: Vec<_> = entries.collect();
        entries.sort_by(|a, b| text::natural_order(&a.workload, &b.workload));
        entries
    }

    fn write_all(heading: &str, entries: &[Self], page: &mut Page) {
        let lines =
            entries.iter().map(|e| format!("{} ({}): {}", e.workload, text::count(e.count, "pod"), e.reason));
        page.section(BAD, heading, lines);
    }
}

impl PlanReport {
    /// `snapshot` and `plan` are what [`plan_workloads`] made of the other arguments.
    pub fn of<C: OfflineCloud>(
        cluster: &mut Cluster<C>,
        snapshot: &Snapshot,
        plan: &CheckedPlan,
        source: &CatalogSource,
        options: &Options,
        now: Timestamp,
    ) -> anyhow::Result<Self> {
        let (mut notes, mut autoscaled) = (cluster.notes.clone(), None);
        if cluster.has_autoscalers() {
            let (_, least) = plan_at(Scale::Least, cluster, source, options, now)?;
            // People write a huge maxReplicas for "no limit", which must not cost them the plan.
            let most = plan_at(Scale::Most, cluster, source, options, now).map(|(_, most)| most);
            notes.extend(
                most.as_ref().err().map(|error| format!("There is no plan at maxReplicas: {error:#}.")),
            );
            autoscaled = Some(CostRange {
                hourly_cost_at_min_replicas: output::rounded(least.hourly_cost()),
                hourly_cost_at_max_replicas: most
                    .as_ref()
                    .ok()
                    .map(|most| output::rounded(most.hourly_cost())),
                unschedulable_at_max_replicas: most.map(|most| Unschedulable::all(&most)).unwrap_or_default(),
            });
        }
        let mut existing_nodes: Vec<_> = (plan.existing.iter())
            .filter_map(|placed| {
                Some(ExistingNode {
                    name: snapshot.nodes.get(placed.node)?.name.clone(),
                    pods: by_workload(&placed.pods),
                })
            })
            .collect();
        existing_nodes.sort_by(|a, b| text::natural_order(&a.name, &b.name));
        let unpriced = plan.new_nodes.iter().filter(|node| node.offering.price.is_none()).count();
        if unpriced > 0 {
            notes.push(format!(
                "The cost leaves out {} whose price is unknown.",
                text::count(unpriced, "node")
            ));
        }
        let mut bill = Bill::of(snapshot);
        let bill_before = bill.total();
        plan.new_nodes.iter().for_each(|node| bill.add(Meter::of(&node.instance_type, &node.offering), 1));
        notes.extend(crate::bill::note(snapshot));
        Ok(Self {
            added_bill: output::rounded(bill.total() - bill_before),
            bill_before,
            commitments: CommitmentUse::all(&bill.settle()),
            node_claims: PlannedNode::all(plan.new_nodes.iter().map(|purchase| &**purchase)),
            existing_nodes,
            unschedulable: Unschedulable::all(plan),
            hourly_cost: output::rounded(plan.hourly_cost()),
            monthly_cost: output::monthly(plan.hourly_cost()),
            autoscaled,
            left_out: cluster.left_out(),
            warnings: [warnings::<C>(snapshot, plan, cluster.has_assumed_pool), cluster.warnings.clone()]
                .concat(),
            notes,
        })
    }
}

impl Report for PlanReport {
    fn write(&self, page: &mut Page) {
        PlannedNode::write_all(&self.node_claims, page);
        let rows = self.existing_nodes.iter().map(|node| (PLAIN, [node.name.clone(), summary(&node.pods)]));
        page.table(["EXISTING NODE", "NEW PODS"], rows);
        Unschedulable::write_all("Cannot be placed", &self.unschedulable, page);

        let on_new: usize = self.node_claims.iter().map(|node| total(&node.pods)).sum();
        let on_existing: usize = self.existing_nodes.iter().map(|node| total(&node.pods)).sum();
        page.gap();
        if on_new > 0 {
            let (nodes, pods) = (text::count(self.node_claims.len(), "new node"), text::count(on_new, "pod"));
            page.line(BOLD, format_args!("{nodes} for {pods}: {}.", output::cost(self.hourly_cost)));
        } else {
            page.line(BOLD, "No new nodes.");
        }
        if on_existing > 0 {
            page.line(
                PLAIN,
                format_args!("Existing nodes have room for {}.", text::count(on_existing, "pod")),
            );
        }
        if !self.commitments.is_empty() {
            page.line(
                BOLD,
                format_args!("With the commitments, they add {} to the bill.", output::cost(self.added_bill)),
            );
        }
        if let Some(range) = &self.autoscaled {
            page.line(
                PLAIN,
                format_args!(
                    "At the autoscalers' minReplicas: {}.",
                    output::cost(range.hourly_cost_at_min_replicas)
                ),
            );
            if let Some(cost) = range.hourly_cost_at_max_replicas {
                page.line(PLAIN, format_args!("At their maxReplicas: {}.", output::cost(cost)));
            }
            Unschedulable::write_all(
                "Cannot be placed at maxReplicas",
                &range.unschedulable_at_max_replicas,
                page,
            );
        }
        CommitmentUse::write_all("COMMITMENT", &self.commitments, page);
        let left_out = self.left_out.iter().map(|it| format!("{} {}: {}", it.kind, it.name, it.reason));
        page.section(WARNING, "Not in the cost", left_out);
        page.section(WARNING, "Warnings", &self.warnings);
        page.section(DIM, "Notes", &self.notes);
    }
}
