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
    Node, Plan, Snapshot, Stage,
    disruption::{Savings, Survey, savings},
    drift::Drift,
    replicas,
};
use tenon_runtime::compute;
use tokio::time::Instant;

use crate::{
    Context,
    disruption::rules,
    drift::{self, Verdict},
    provisioning::{self, Batches},
};

/// The search for savings may be busy for one part in this many.
const REST_FACTOR: u32 = 10;

type Labels = Vec<(&'static str, String)>;
type Amount = Gauge<f64, AtomicU64>;

#[derive(Clone, Default)]
pub struct Observer {
    launches: Family<Labels, Gauge>,
    launch_cost: Amount,
    unplaced: Gauge,
    drifted: Family<Labels, Gauge>,
    removed: Family<Labels, Gauge>,
    added: Family<Labels, Gauge>,
    cost: Amount,
    savings: Amount,
}

impl Observer {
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

    pub async fn run(self, context: Arc<Context>) {
        tracing::info!("observing: this process takes no Lease and writes nothing");
        tokio::join!(self.follow_launches(&context), self.follow_disruption(&context));
    }

    /// Another provisioner may soon buy for a pending pod, so this looks as promptly as provisioning does.
    async fn follow_launches(&self, context: &Arc<Context>) {
        let (mut batches, mut news) = (Batches::new(context), News::default());
        loop {
            let (started, shared) = (Instant::now(), context.clone());
            if let Ok((snapshot, fixed)) = compute(move || demand(&shared)).await {
                let plan = provisioning::decide(context, snapshot).await.map(|(_, plan)| plan);
                let mut plan = plan.unwrap_or_default();
                plan.new_nodes.extend(fixed.new_nodes);
                news.tell(self.publish_launches(&plan));
            }
            batches.next(true, started.elapsed()).await;
        }
    }

    async fn follow_disruption(&self, context: &Arc<Context>) {
        let (mut news, mut searched) = (News::default(), None);
        loop {
            let (started, shared) = (Instant::now(), context.clone());
            let search = compute(move || {
                let (mut snapshot, rules, now) = (shared.snapshot(), rules(&shared), tenon_runtime::now());
                let drifted = mark_drift(&shared, &mut snapshot, now);
                let question = Some(Survey::new(&snapshot, &rules, now).fingerprint());
                (question != searched).then(|| (question, drifted, savings(&snapshot, &rules, now)))
            });
            if let Ok(Some((question, drifted, savings))) = search.await {
                searched = question;
                news.tell(self.publish_disruption(&drifted, &savings));
            }
            let interval = context.settings.disruption.disruption_interval;
            tokio::time::sleep(interval.max(started.elapsed() * REST_FACTOR)).await;
        }
    }

    fn publish_launches(&self, plan: &Plan) -> Vec<Line> {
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
            let why =
                if node.pods.is_empty() { "its replicas".into() } else { provisioning::describe(&node.pods) };
            *launches
                .entry(format!("{}{price} in NodePool {} for {why}", node.choice(), node.pool))
                .or_default() += 1;
        }
        let launches = launches.into_iter().map(|(what, n)| ("launch", format!("would launch {n} × {what}")));
        let unplaced = plan.unplaced.iter().map(|group| {
            let pods = provisioning::describe(&group.pods);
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
fn demand(context: &Context) -> (Snapshot, Plan) {
    let (mut snapshot, now) = (context.snapshot(), tenon_runtime::now());
    snapshot.pending.append(&mut snapshot.spare);
    let scalings = snapshot.pools.iter().map(|pool| replicas::scale(&snapshot, &context.planner, pool, now));
    let new_nodes = scalings.flat_map(|scaling| scaling.launch).collect();
    (snapshot, Plan { new_nodes, ..Plan::default() })
}

/// Gives the snapshot's claims the condition that the drift controller would, and returns those nodes.
fn mark_drift(context: &Context, snapshot: &mut Snapshot, now: Timestamp) -> Vec<(Arc<Node>, Drift)> {
    let mut drifted = Vec::new();
    for node in snapshot.nodes.iter_mut().filter(|node| matches!(node.stage, Stage::Booting | Stage::Running))
    {
        let Some((claim, pool)) = node.claim.as_ref().zip(node.pool().and_then(|name| context.pool(name)))
        else {
            continue;
        };
        let Verdict::Drifted(drift) = drift::assess(context, claim, &pool) else { continue };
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
struct News(BTreeSet<Line>);

impl News {
    fn tell(&mut self, lines: Vec<Line>) {
        for (decision, line) in lines.iter().filter(|line| !self.0.contains(*line)) {
            tracing::info!(decision, "{line}");
        }
        self.0 = lines.into_iter().collect();
    }
}
