//! What a static pool must launch or remove to hold its `replicas`.

use std::sync::Arc;

use jiff::Timestamp;
use rustc_hash::FxHashSet;
use tenon_api::{
    NodeClaim, Resources, Toleration,
    names::{condition, resource},
};

use crate::{
    Node, Options, Pod, PodShape, Pool, Purchase, Snapshot, Stage, checked_plan, disruption::disruption_cost,
    pod::HostPort,
};

/// Bounds one plan. Creating its claims triggers another for the rest.
const MOST_LAUNCHES: usize = 100;

#[derive(Debug, Default)]
pub struct Scaling {
    pub launch: Vec<Purchase>,
    pub remove: Vec<Arc<Node>>,
    /// How many nodes the pool has, not counting those that are being deleted.
    pub nodes: usize,
    /// Why some of the missing nodes cannot be launched.
    pub obstacle: Option<String>,
}

/// Launches go through the planner and its checker, so the same limits, quota and back-off apply as for any
/// node.
pub fn scale(snapshot: &Snapshot, options: &Options, pool: &Pool, now: Timestamp) -> Scaling {
    let Some(replicas) = pool.object.spec.replicas else { return Scaling::default() };
    let replicas = usize::try_from(replicas).unwrap_or(0);
    let members = snapshot.nodes.iter().filter(|node| node.pool() == Some(pool.name()));
    let members: Vec<_> = members.filter_map(|node| Some((node, node.claim.as_deref()?))).collect();
    // A node that awaits its replacement may yet stay, so the two count as one and neither is removed here.
    let awaits = |c: &NodeClaim| c.deleted_at().is_none() && !c.disruption().is_absent();
    let awaiting: FxHashSet<&str> =
        members.iter().filter(|(_, c)| awaits(c)).map(|(_, c)| c.name()).collect();
    let is_replacement =
        |claim: &NodeClaim| claim.plan().replaces.iter().any(|old| awaiting.contains(&**old));
    let mut settled = members.clone();
    settled.retain(|(node, claim)| node.stage != Stage::Leaving && !is_replacement(claim));

    let mut scaling = Scaling { nodes: settled.len() + awaiting.len(), ..Scaling::default() };
    if scaling.nodes >= replicas {
        let local = snapshot.storage.local_claims();
        let mut ranked: Vec<_> = settled
            .iter()
            .map(|(node, claim)| {
                (removal_order(node, claim, local.contains_key(node.name.as_str()), now), *node)
            })
            .collect();
        ranked.sort_by(|(a, _), (b, _)| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        let surplus = ranked.into_iter().take(scaling.nodes - replicas);
        scaling.remove = surplus.map(|(_, node)| node.clone()).collect();
        return scaling;
    }

    let mut missing = replicas - scaling.nodes;
    if let Some(limit) = pool.object.spec.limits.get(resource::NODES) {
        // A node that is draining is still paid for.
        let room = usize::try_from(limit.amount(resource::NODES)).unwrap_or(0).saturating_sub(members.len());
        scaling.obstacle = (room < missing).then(|| format!("limits.nodes is {limit}"));
        missing = missing.min(room);
    }
    match launches(snapshot, options, pool, missing.min(MOST_LAUNCHES)) {
        (launch, None) => scaling.launch = launch,
        (launch, obstacle) => (scaling.launch, scaling.obstacle) = (launch, obstacle),
    }
    scaling
}

/// The lowest goes first: unlaunched, then empty, then by what its pods lose, then protected nodes, and
/// those with a local volume last.
fn removal_order(node: &Node, claim: &NodeClaim, has_local_volume: bool, now: Timestamp) -> (u8, f64) {
    let rank = if node.stage == Stage::Planned {
        0
    } else if has_local_volume {
        4
    } else if node.do_not_disrupt || node.pods.iter().any(|pod| pod.is_protected(now)) {
        3
    } else if node.movable_pods().next().is_none() {
        1
    } else {
        2
    };
    let life = claim.expires_at().zip(claim.spec.node.expire_after.duration());
    let life_left = life.map_or(1.0, |(end, whole)| {
        (end.duration_since(now).as_secs_f64() / whole.as_secs_f64().max(1.0)).clamp(0.0, 1.0)
    });
    // A drifted node is about to go anyway.
    let life_left = if claim.conditions().is_true(condition::DRIFTED) { 0.0 } else { life_left };
    (rank, disruption_cost(node) * life_left)
}

fn launches(
    snapshot: &Snapshot,
    options: &Options,
    pool: &Pool,
    count: usize,
) -> (Vec<Purchase>, Option<String>) {
    // One placeholder pod for each node. They request nothing, and a host port that no real pod has keeps
    // them apart.
    let shape = Arc::new(PodShape {
        requests: Resources::new(0, 0, 1),
        tolerations: vec![Toleration::default()],
        host_ports: vec![HostPort { ip: None, port: -1, protocol: String::new() }],
        ..PodShape::default()
    });
    let placeholder = |number: usize| {
        let name = format!("replica-{number}");
        Arc::new(Pod { uid: name.clone(), name, shape: shape.clone(), ..Pod::default() })
    };
    let mut dynamic = pool.clone();
    Arc::make_mut(&mut dynamic.object).spec.replicas = None;
    let pending = (0..count).map(placeholder).collect();
    let mut what_if = Snapshot { pools: vec![dynamic], pending, ..snapshot.clone() };
    what_if.hide_staying_nodes();
    what_if.nodes.clear();

    let mut plan = match checked_plan(&what_if, options) {
        Ok(plan) => plan,
        Err(violation) => {
            return (Vec::new(), Some(format!("the plan failed its own check, which is a bug: {violation}")));
        }
    };
    plan.new_nodes.iter_mut().for_each(Purchase::drop_pods);
    (plan.new_nodes, plan.unplaced.pop().map(|unplaced| unplaced.reason))
}

#[cfg(test)]
mod tests {
    use tenon_api::{
        NodeClaimSpec, NodeClassRef, NodePool, NodeSpec, PlanRecord, Quantity, Record,
        names::{annotation, label},
    };

    use super::*;
    use crate::bill::tests::{commitments, reserved};
    use crate::{Catalog, InstanceType, Offering, pod::Protection};

    fn spec() -> NodeSpec {
        NodeSpec::new(NodeClassRef::new("g", "K", "n"), Vec::new())
    }

    fn cluster(replicas: i64, nodes: Vec<Node>) -> Snapshot {
        let mut pool = NodePool::with_defaults("fixed", spec());
        pool.spec.replicas = Some(replicas);
        let size = InstanceType {
            name: "D2".into(),
            labels: [(label::INSTANCE_TYPE.into(), "D2".into())].into(),
            capacity: Resources::new(2000, 1 << 33, 110),
            allocatable: Resources::new(2000, 1 << 33, 110),
            quota_units: 2,
            offerings: vec![Offering {
                quotas: ["d".into()].into(),
                ..Offering::new("a", "on-demand", Some(1.0))
            }],
            ..InstanceType::default()
        };
        let pools = vec![Pool::new(Arc::new(pool), Arc::new(Catalog::new([size])))];
        Snapshot { pools, nodes: nodes.into_iter().map(Arc::new).collect(), ..Snapshot::default() }
    }

    fn node(name: &str, stage: Stage, pods: &[Protection], annotations: &[(&str, &str)]) -> Node {
        let mut claim = NodeClaim::new(name, NodeClaimSpec { node: spec(), resources: None });
        claim.metadata.labels = Some([(label::NODE_POOL.into(), "fixed".into())].into());
        claim.metadata.annotations =
            Some(annotations.iter().map(|(k, v)| (k.to_string(), v.to_string())).collect());
        let pod = |protection: &Protection| {
            let shape = Arc::new(PodShape { protection: protection.clone(), ..PodShape::default() });
            Arc::new(Pod { shape, ..Pod::default() })
        };
        let (claim, pods) = (Some(Arc::new(claim)), pods.iter().map(pod).collect());
        Node { claim, pods, ..Node::new(name, stage) }
    }

    fn scaled(snapshot: &Snapshot) -> Scaling {
        scale(snapshot, &Options::default(), &snapshot.pools[0], Timestamp::UNIX_EPOCH)
    }

    #[test]
    fn launches_pass_every_guard() {
        let launched = |change: fn(&mut Snapshot)| {
            let mut snapshot = cluster(4, vec![node("draining", Stage::Leaving, &[], &[])]);
            change(&mut snapshot);
            let scaling = scaled(&snapshot);
            (scaling.launch.len(), scaling.obstacle.is_some())
        };
        assert_eq!(launched(|_| {}), (4, false));
        assert_eq!(launched(|snapshot| snapshot.quota = [("d".into(), 5)].into()), (2, true));
        assert_eq!(launched(|snapshot| snapshot.spend_left = Some(1.5)), (1, true));
        assert_eq!(launched(|snapshot| snapshot.pools[0].blocked = Some("backing off".into())), (0, true));
        let limit: fn(&mut Snapshot) = |snapshot| {
            let limits = [(resource::NODES.into(), Quantity::of(resource::NODES, 4))].into();
            Arc::make_mut(&mut snapshot.pools[0].object).spec.limits = limits;
        };
        assert_eq!(launched(limit), (3, true));
    }

    #[test]
    fn a_reservation_that_is_in_use_does_not_make_a_launch_free() {
        let bought = |running: usize| {
            let labels: tenon_api::Labels = [(label::INSTANCE_TYPE.into(), "dear".into())].into();
            let dear = || Node {
                price: Some(2.0),
                labels: labels.clone().into(),
                ..node("n", Stage::Running, &[], &[])
            };
            let mut snapshot = cluster(3, (0..running).map(|_| dear()).collect());
            let cheap = InstanceType::clone(&snapshot.pools[0].catalog.instance_types()[0]);
            let offerings = vec![Offering::new("a", "on-demand", Some(2.0))];
            let dear = InstanceType { name: "dear".into(), labels, offerings, ..cheap.clone() };
            snapshot.pools[0].catalog = Arc::new(Catalog::new([cheap, dear]));
            snapshot.commitments = commitments(&[reserved("dear", 2, false)], &snapshot.pools);
            scaled(&snapshot).launch.iter().filter(|it| it.instance_type.name == "dear").count()
        };
        assert_eq!([0, 1, 2].map(bought), [2, 1, 0]);
    }

    #[test]
    fn the_nodes_that_matter_least_go_first() {
        let nodes = vec![
            node("protected", Stage::Running, &[Protection::Always], &[]),
            node("busy", Stage::Running, &[Protection::None, Protection::None], &[]),
            node("light", Stage::Running, &[Protection::None], &[]),
            node("empty", Stage::Running, &[], &[]),
            node("unlaunched", Stage::Planned, &[], &[]),
        ];
        let removed: Vec<_> =
            scaled(&cluster(1, nodes)).remove.iter().map(|node| node.name.clone()).collect();
        assert_eq!(removed, ["unlaunched", "empty", "light", "busy"]);
    }

    #[test]
    fn a_replacement_under_way_is_neither_a_gap_nor_a_surplus() {
        let old = node("old", Stage::Leaving, &[], &[(annotation::DISRUPTION, "{}")]);
        let record = PlanRecord { replaces: vec!["old".into()], ..PlanRecord::default() }.to_json();
        let new = node("new", Stage::Booting, &[], &[(annotation::PLAN, &record)]);
        for nodes in [vec![old.clone()], vec![old, new]] {
            let scaling = scaled(&cluster(1, nodes));
            assert_eq!((scaling.nodes, scaling.launch.len(), scaling.remove.len()), (1, 0, 0));
        }
    }
}
