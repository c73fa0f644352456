//! New nodes, their fill and their cost.

use std::{collections::BTreeMap, sync::Arc};

use serde::Serialize;
use tenon_api::{ResourceList, Resources, text};
use tenon_planner::{NewNode, Plan, Pod, Snapshot};

use crate::output::{self, BAD, BOLD, DIM, PLAIN, Page, Report};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PlanReport {
    node_claims: Vec<PlannedNode>,
    existing_nodes: Vec<ExistingNode>,
    unschedulable: Vec<Unschedulable>,
    hourly_cost: f64,
    monthly_cost: f64,
    notes: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PlannedNode {
    name: String,
    node_pool: String,
    instance_type: String,
    zone: String,
    capacity_type: String,
    price: Option<f64>,
    pods: Vec<PodCount>,
    /// Of its pods and DaemonSets.
    requests: ResourceList,
    allocatable: ResourceList,
}

#[derive(Serialize)]
struct ExistingNode {
    name: String,
    pods: Vec<PodCount>,
}

#[derive(Serialize)]
pub struct PodCount {
    workload: String,
    count: usize,
}

#[derive(Serialize)]
pub struct Unschedulable {
    workload: String,
    count: usize,
    reason: String,
}

pub fn by_workload<'a>(pods: impl IntoIterator<Item = &'a Arc<Pod>>) -> Vec<PodCount> {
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
            let (cpu, memory) = output::fill(&node.requests, &node.allocatable);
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
    pub fn all(plan: &Plan) -> Vec<Self> {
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

    pub fn write_all(entries: &[Self], page: &mut Page) {
        let lines =
            entries.iter().map(|e| format!("{} ({}): {}", e.workload, text::count(e.count, "pod"), e.reason));
        page.section(BAD, "Cannot be placed", lines);
    }
}

impl PlanReport {
    pub fn new(snapshot: &Snapshot, plan: &Plan, mut notes: Vec<String>) -> Self {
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
        Self {
            node_claims: PlannedNode::all(&plan.new_nodes),
            existing_nodes,
            unschedulable: Unschedulable::all(plan),
            hourly_cost: output::rounded(plan.hourly_cost()),
            monthly_cost: output::monthly(plan.hourly_cost()),
            notes,
        }
    }
}

impl Report for PlanReport {
    fn write(&self, page: &mut Page) {
        PlannedNode::write_all(&self.node_claims, page);
        let rows = self.existing_nodes.iter().map(|node| (PLAIN, [node.name.clone(), summary(&node.pods)]));
        page.table(["EXISTING NODE", "NEW PODS"], rows);
        Unschedulable::write_all(&self.unschedulable, page);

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
        page.section(DIM, "Notes", &self.notes);
    }
}
