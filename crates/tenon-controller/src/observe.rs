//! Observe mode: makes every decision, acts on none, and publishes them as logs and metrics.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, atomic::AtomicU64},
};

use jiff::Timestamp;
use prometheus_client::{
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};
use tenon_api::{Condition, Status, names::condition::DRIFTED};
use tenon_planner::{
    CheckedPlan, Node, Options, Purchase, Snapshot, Stage,
    disruption::{Candidates, Savings, savings},
    drift::Drift,
    replicas,
};
use tenon_runtime::{compute, now};
use tokio::time::Instant;

use crate::{
    cluster::Cluster,
    controllers::drift::{self, Verdict},
    planning::{Batches, Planner, describe_pods},
    settings::Settings,
};

/// The rest after a search for savings is at least this many times its length.
const REST_FACTOR: u32 = 10;

type Labels = Vec<(&'static str, String)>;
type Amount = Gauge<f64, AtomicU64>;

pub struct Observer {
    pub cluster: Arc<Cluster>,
    pub planner: Planner,
    pub settings: Arc<Settings>,
    pub gauges: Gauges,
}

impl Observer {
    pub async fn run(self) {
        tracing::info!("observing: this process takes no Lease and writes nothing");
        tokio::join!(self.follow_launches(), self.follow_disruption());
    }

    /// Another provisioner may soon buy for a pending pod, so this looks as promptly as provisioning does.
    async fn follow_launches(&self) {
        let (mut batches, mut log) = (Batches::new(&self.cluster, &self.settings), DecisionLog::default());
        loop {
            let (started, cluster, options) =
                (Instant::now(), self.cluster.clone(), self.planner.options.clone());
            if let Ok((snapshot, replicas)) = compute(move || demand(&cluster, &options)).await {
                let mut plan = self.planner.plan(snapshot).await.map(|(_, plan)| plan).unwrap_or_default();
                plan.new_nodes.extend(replicas);
                log.update(self.gauges.publish_launches(&plan));
            }
            batches.next(true, started.elapsed()).await;
        }
    }

    async fn follow_disruption(&self) {
        let (mut log, mut searched) = (DecisionLog::default(), None);
        loop {
            let (started, cluster) = (Instant::now(), self.cluster.clone());
            let options = self.settings.disruption_options(self.planner.options.clone());
            let search = compute(move || {
                let (mut snapshot, now) = (cluster.snapshot(), now());
                let drifted = set_drifted(&cluster, &mut snapshot, now);
                let fingerprint = Some(Candidates::new(&snapshot, &options, now).fingerprint());
                (fingerprint != searched).then(|| (fingerprint, drifted, savings(&snapshot, &options, now)))
            });
            if let Ok(Some((fingerprint, drifted, savings))) = search.await {
                searched = fingerprint;
                log.update(self.gauges.publish_disruption(&drifted, &savings));
            }
            tokio::time::sleep(
                self.settings.disruption.disruption_interval.max(started.elapsed() * REST_FACTOR),
            )
            .await;
        }
    }
}

#[derive(Clone, Default)]
pub struct Gauges {
    launches: Family<Labels, Gauge>,
    launch_cost: Amount,
    unplaced: Gauge,
    drifted: Family<Labels, Gauge>,
    removed: Family<Labels, Gauge>,
    added: Family<Labels, Gauge>,
    cost: Amount,
    savings: Amount,
}

impl Gauges {
    pub fn new(registry: &mut Registry) -> Self {
        let (new, registry) = (Self::default(), registry.sub_registry_with_prefix("tenon_observe"));
        let Self { launches, launch_cost, unplaced, drifted, removed, added, cost, savings } = new.clone();
        registry.register("launch_nodes", "Nodes that Tenon would launch now", launches);
        registry.register("launch_hourly_cost", "USD an hour for those nodes", launch_cost);
        registry.register("unschedulable_pods", "Pending pods that Tenon could find no node for", unplaced);
        registry.register("drifted_nodes", "Nodes that Tenon would replace as drifted", drifted);
        registry.register("consolidation_removed_nodes", "Nodes that consolidation would remove", removed);
        registry.register("consolidation_added_nodes", "Nodes that consolidation would add", added);
        registry.register("hourly_cost", "USD an hour for the nodes of the observed pools", cost);
        registry.register("hourly_savings", "USD an hour that consolidation would save", savings);
        new
    }

    fn publish_launches(&self, plan: &CheckedPlan) -> Vec<Line> {
        let labels = plan.new_nodes.iter().map(|node| {
            vec![
                ("nodepool", node.pool.clone()),
                ("instance_type", node.instance_type.name.clone()),
                ("capacity_type", node.offering.capacity_type().to_owned()),
            ]
        });
        count(&self.launches, labels);
        self.launch_cost.set(plan.hourly_cost());
        let unplaced: usize = plan.unplaced.iter().map(|group| group.pods.len()).sum();
        self.unplaced.set(unplaced.try_into().unwrap_or(i64::MAX));

        let mut launches = BTreeMap::<_, usize>::new();
        for node in &plan.new_nodes {
            let price = node.offering.price.map(|price| format!(" at ${price:.4}/h")).unwrap_or_default();
            let why = if node.pods.is_empty() { "its replicas".into() } else { describe_pods(&node.pods) };
            *launches
                .entry(format!("{}{price} in NodePool {} for {why}", node.choice(), node.pool))
                .or_default() += 1;
        }
        let launches = launches.into_iter().map(|(what, n)| ("launch", format!("would launch {n} × {what}")));
        let unplaced = plan.unplaced.iter().map(|group| {
            let pods = describe_pods(&group.pods);
            ("unschedulable", format!("would find no node for {pods}: {}", group.reason))
        });
        launches.chain(unplaced).collect()
    }

    fn publish_disruption(&self, drifted: &[(Arc<Node>, Drift)], savings: &Savings) -> Vec<Line> {
        let pool = |node: &Node| ("nodepool", node.pool().unwrap_or_default().to_owned());
        count(
            &self.drifted,
            drifted.iter().map(|(node, drift)| vec![pool(node), ("reason", drift.reason().into())]),
        );
        count(&self.removed, savings.removed.iter().map(|node| vec![pool(node)]));
        count(&self.added, savings.added.iter().map(|node| vec![pool(node)]));
        let (before, saved) = (savings.price_before, (savings.price_before - savings.price_after).max(0.0));
        self.cost.set(before);
        self.savings.set(saved);

        let drifted =
            drifted.iter().map(|(node, drift)| ("drift", format!("would replace {}: {drift}", node.name)));
        let commands = savings.commands.iter().map(|command| ("consolidate", format!("would {command}")));
        let total = ("savings", format!("consolidation would save ${saved:.4}/h of ${before:.4}/h"));
        drifted.chain(commands).chain([total]).collect()
    }
}

/// The snapshot with spare pods pending, and what static pools lack.
fn demand(cluster: &Cluster, options: &Options) -> (Snapshot, Vec<Purchase>) {
    let (mut snapshot, now) = (cluster.snapshot(), now());
    snapshot.pending.append(&mut snapshot.spare);
    let scalings = snapshot.pools.iter().map(|pool| replicas::scale(&snapshot, options, pool, now));
    let new_nodes = scalings.flat_map(|scaling| scaling.launch).collect();
    (snapshot, new_nodes)
}

/// Gives the snapshot's claims the condition that the drift controller would, and returns those nodes.
fn set_drifted(cluster: &Cluster, snapshot: &mut Snapshot, now: Timestamp) -> Vec<(Arc<Node>, Drift)> {
    let mut drifted = Vec::new();
    for node in snapshot.nodes.iter_mut().filter(|node| matches!(node.stage, Stage::Booting | Stage::Running))
    {
        let Some((claim, pool)) = node.claim.as_ref().zip(node.pool().and_then(|name| cluster.pool(name)))
        else {
            continue;
        };
        let Verdict::Drifted(drift) = drift::assess(cluster, claim, &pool) else { continue };
        if let Some(claim) = Arc::make_mut(node).claim.as_mut().map(Arc::make_mut) {
            let condition = Condition::new(DRIFTED, Status::True, drift.reason(), "");
            // A fixed time keeps an unchanged cluster from looking new.
            let since = claim.created_at().unwrap_or(now);
            claim.status.get_or_insert_default().conditions.set(condition, None, since);
        }
        drifted.push((node.clone(), drift));
    }
    drifted
}

fn count(family: &Family<Labels, Gauge>, items: impl Iterator<Item = Labels>) {
    family.clear();
    items.for_each(|labels| _ = family.get_or_create(&labels).inc());
}

/// A kind of decision, and a sentence about one.
type Line = (&'static str, String);

/// Logs a line when it becomes true, and not again while it stays so.
#[derive(Default)]
struct DecisionLog(BTreeSet<Line>);

impl DecisionLog {
    fn update(&mut self, lines: Vec<Line>) {
        for (decision, line) in lines.iter().filter(|line| !self.0.contains(*line)) {
            tracing::info!(decision, "{line}");
        }
        self.0 = lines.into_iter().collect();
    }
}
