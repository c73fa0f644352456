//! From the index to the planner's snapshot.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use tenon_api::{
    Labels, NodeClaim, NodePool,
    names::{condition, label},
    time,
};
use tenon_planner::{
    Catalog, DaemonSet, Node, Pod, PodShape, Pool, Snapshot, Stage,
    bill::Commitments,
    devices,
    disruption::CapReason,
    eviction::{self, BudgetIndex},
    ledger,
    overlay::Overlaid,
    reserved, spot,
};

use crate::{
    abilities, assignment::Assignments, index::Index, inputs::SnapshotInputs, observed::Observation,
    planner_node, rollout_copy, surge,
};

/// The pending pods are those that the scheduler could not place and those that must move off leaving nodes,
/// less any that are assigned to a claim or wait for a ProvisioningRequest.
pub fn snapshot(index: &Index, inputs: &dyn SnapshotInputs, now: Timestamp) -> Snapshot {
    let mut assignments = Assignments::of(index, now);
    let mut pending: Vec<_> = index.unbound_pods().filter(|pod| pod.is_provisionable()).cloned().collect();
    let (mut nodes, mut claimed) = (Vec::new(), BTreeSet::new());
    let mut catalogs = HashMap::new();
    let pools = index.pools().filter(|pool| inputs.manages(pool.class()));
    let mut claims = HashMap::<_, Vec<_>>::new();
    index.claims().for_each(|claim| claims.entry(claim.pool()).or_default().push(&**claim));
    let claims_of = |pool: &NodePool| claims.get(&Some(pool.name())).map_or(&[][..], Vec::as_slice).to_vec();
    let pools: Vec<_> = pools.map(|pool| planner_pool(index, pool, &claims_of(pool), inputs, now)).collect();
    let budgets: Vec<_> = index.pod_budgets().cloned().collect();
    let budgets = std::cell::LazyCell::new(|| BudgetIndex::new(&budgets));
    // Kubernetes takes a minute to delete the pods of a Node that is gone, and only then do their successors come.
    let is_orphan = |pod: &Arc<Pod>| {
        pod.is_reschedulable() && pod.node.as_ref().is_some_and(|node| index.node(node).is_none())
    };
    let has_orphans = std::cell::LazyCell::new(|| index.pods().any(is_orphan));
    for entry in index.claims.values().filter(|entry| inputs.manages(entry.object.class())) {
        let class = entry.object.class();
        let catalog = catalogs.entry(class).or_insert_with(|| inputs.catalog(class).unwrap_or_default());
        let info = index.node_of(&entry.object);
        claimed.extend(info.map(|info| &info.name));
        let mut node = planner_node::from_claim(index, entry, info, catalog, &mut assignments, now);
        node.nominated |= is_new_and_empty(&node, now) && *has_orphans;
        if node.stage.is_starting() {
            let pool = pools.iter().find(|pool| Some(pool.name()) == node.pool());
            node.features = node.features | pool.map_or(catalog.node_features, |pool| pool.node_features);
        }
        if node.stage == Stage::Leaving {
            // No protection outlasts the cloud's own deadline.
            let moves = |pod: &&Arc<Pod>| {
                will_move(&budgets, pod, now) || (entry.object.is_interrupted() && pod.is_reschedulable())
            };
            pending.extend(node.pods.iter().filter(moves).map(Pod::as_successor));
        }
        nodes.push(Arc::new(node));
    }
    let foreign = index.nodes().filter(|info| !claimed.contains(&info.name));
    // A foreign node lacks the labels that say which disks it can attach, so its size is looked up. Any catalog will do.
    let any_catalog =
        pools.iter().map(|pool| &pool.catalog).max_by_key(|catalog| catalog.instance_types().len());
    nodes.extend(foreign.map(|info| {
        let size = info.label(label::INSTANCE_TYPE).and_then(|name| any_catalog?.get(name)).cloned();
        Arc::new(Node { size, ..planner_node::from_node(index, info, now) })
    }));
    let disk_types = any_catalog.map(|catalog| catalog.disk_types.clone()).unwrap_or_default();
    pending.retain(|pod| !assignments.pods.contains(&pod.uid) && index.requests.holding(pod).is_none());
    add_preemptors(index, &mut nodes, &assignments);

    let no_labels = Labels::new();
    let is_in_scope = |pod: &Arc<Pod>| {
        inputs.is_in_scope(pod, index.namespace_labels(&pod.shape.namespace).unwrap_or(&no_labels))
    };
    pending.retain(is_in_scope);
    let mut commitments = Commitments::new(index.commitments().map(Arc::as_ref), &pools, now);
    let unreadable =
        index.unreadable.keys().find(|(kind, _)| kind == "Commitment").map(|(_, name)| name.clone());
    commitments.unreadable = commitments.unreadable.or(unreadable);
    let mut snapshot = Snapshot {
        commitments: Arc::new(commitments),
        pools,
        nodes,
        pending,
        spare: index
            .buffers
            .values()
            .flat_map(|buffer| buffer.pods())
            .filter(|pod| is_in_scope(pod))
            .cloned()
            .collect(),
        daemon_sets: sized_daemon_sets(index),
        storage: index.storage.clone(),
        devices: index.devices.clone(),
        disk_types,
        cloud: inputs.cloud_status(),
        namespaces: index.namespaces.clone(),
        pod_budgets: surge::budgets_after_surges(index),
        policies: index.policies.values().cloned().collect(),
        ..Snapshot::default()
    };
    apply_overlays(&overlaid(index, inputs), &mut snapshot);
    devices::shape_catalogs(&mut snapshot);
    spot::shape_catalogs(&mut snapshot, now);
    set_quota_and_spend(&mut snapshot, inputs);
    snapshot
}

/// Sets the quota and the spend that are left beside the snapshot's nodes.
pub fn set_quota_and_spend(snapshot: &mut Snapshot, inputs: &dyn SnapshotInputs) {
    let (mut units, unlaunched) = reserved::units_left(snapshot);
    let choices: Vec<_> =
        unlaunched.into_iter().filter_map(|node| Some((node.name.as_str(), node.choice()?))).collect();
    snapshot.quota = inputs.quota(&choices.iter().map(|(name, choice)| (*name, choice)).collect::<Vec<_>>());
    snapshot.quota.append(&mut units);
    spot::set_shares(snapshot);
    snapshot.spend_left = ledger::spend_left(&snapshot.nodes, inputs.spend_cap());
}

/// The pools' catalogs with the NodeOverlays applied, and the overlays that were rejected.
pub fn overlaid(index: &Index, inputs: &dyn SnapshotInputs) -> Arc<Overlaid> {
    let pools = index.pools().filter(|pool| inputs.manages(pool.class()));
    index
        .overlays
        .apply_to(pools.filter_map(|pool| Some(Pool::new(pool.clone(), inputs.catalog(pool.class())?))))
}

/// Gives pools their overlaid catalogs, and their nodes the prices and resources in those.
fn apply_overlays(overlaid: &Overlaid, snapshot: &mut Snapshot) {
    for pool in &mut snapshot.pools {
        pool.catalog = overlaid.catalogs.get(pool.name()).unwrap_or(&pool.catalog).clone();
    }
    for node in &mut snapshot.nodes {
        let catalog: Option<&Arc<Catalog>> = node.pool().and_then(|pool| overlaid.catalogs.get(pool));
        let Some((size, offering)) = catalog.and_then(|catalog| catalog.find(&node.choice()?)) else {
            continue;
        };
        let node = Arc::make_mut(node);
        node.price = offering.price.or(node.price);
        if node.claim.as_ref().is_some_and(|claim| !claim.conditions().is_true(condition::INITIALIZED)) {
            if size.allocatable.huge_pages() > 0 {
                node.allocatable.memory = node.allocatable.memory.min(size.allocatable.memory);
            }
            for (name, amount) in size.allocatable.extended() {
                node.capacity.set(name, node.capacity.get(name).max(amount));
                node.allocatable.set(name, node.allocatable.get(name).max(amount));
            }
        }
    }
}

fn planner_pool(
    index: &Index,
    object: &Arc<NodePool>,
    claims: &[&NodeClaim],
    inputs: &dyn SnapshotInputs,
    now: Timestamp,
) -> Pool {
    let (name, catalog) = (object.name(), inputs.catalog(object.class()));
    let problem = object.launch_problems().first().map(ToString::to_string);
    let backing_off = inputs.why_backing_off(object, now);
    let blocked = if object.metadata.deletion_timestamp.is_some() {
        Some("it is being deleted".to_owned())
    } else if let Some(cause) = index.why_unreadable::<NodePool>(name).or(problem.as_deref()) {
        Some(format!("it is not valid: {cause}"))
    } else {
        let no_sizes =
            || catalog.is_none().then(|| format!("no sizes are known for its class {}", object.class().name));
        inputs.why_not_ready(object).or(backing_off.clone()).or_else(no_sizes)
    };
    let catalog = catalog.unwrap_or_default();
    let live = claims.iter().filter_map(|claim| {
        Observation::of(claim, index.node_of(claim)?, index.daemon_sets(), &index.devices)
    });
    let observed = Arc::new(index.observed.corrections(name, live, &catalog));
    let mut disruption_blocks = unreadable_objects(index, object);
    disruption_blocks.extend(backing_off.map(|cause| CapReason::BackingOff { pool: name.to_owned(), cause }));
    let (node_features, missing_drivers) = abilities::of_next_node(index, name, claims, &catalog, now);
    Pool {
        blocked,
        observed,
        node_features,
        missing_drivers,
        disruption_blocks,
        trend: inputs.trend(name, now),
        ..Pool::new(rollout_copy::restored(index, object), catalog)
    }
}

/// A pool or a policy that cannot be read blocks disruption, since it may forbid it.
fn unreadable_objects(index: &Index, pool: &NodePool) -> Vec<CapReason> {
    let governs = |kind: &str, name: &str| match kind {
        "NodePool" => name == pool.name(),
        "DisruptionPolicy" => {
            index.unreadable_policies.get(name).is_none_or(|selector| selector.selects(pool))
        }
        _ => false,
    };
    let unreadable = index.unreadable.iter().filter(|((kind, name), _)| governs(kind, name));
    unreadable
        .map(|((kind, name), problem)| CapReason::Unreadable {
            object: format!("{kind} {name}"),
            problem: problem.clone(),
        })
        .collect()
}

/// A pod that has preempted others counts on its nominated node, so that their room is not planned twice.
fn add_preemptors(index: &Index, nodes: &mut [Arc<Node>], assignments: &Assignments) {
    for pod in index.unbound_pods().filter(|pod| pod.nominated_node.is_some() && pod.deleted_at.is_none()) {
        if let Some(node) = nodes.iter_mut().find(|node| pod.nominated_node.as_ref() == Some(&node.name)) {
            let node = Arc::make_mut(node);
            node.nominated = true;
            node.pods.extend((!assignments.pods.contains(&pod.uid)).then(|| pod.clone()));
        }
    }
}

fn is_new_and_empty(node: &Node, now: Timestamp) -> bool {
    const NEW: Duration = Duration::from_mins(2);
    let initialized =
        node.claim.as_ref().and_then(|claim| claim.conditions().true_since(condition::INITIALIZED));
    initialized.is_some_and(|at| time::left(at, NEW, now).is_some()) && node.movable_pods().next().is_none()
}

/// Capacity is not bought for a pod that no drain will move.
fn will_move(budgets: &BudgetIndex, pod: &Pod, now: Timestamp) -> bool {
    pod.is_reschedulable()
        && !pod.is_protected(now)
        && !eviction::is_never_allowed(pod, budgets.covering(pod))
}

/// A live pod shows what admission added to the template, so a DaemonSet counts at the larger size.
fn sized_daemon_sets(index: &Index) -> Vec<DaemonSet> {
    let mut newest = HashMap::<(&str, &str), &Pod>::new();
    for pod in index.pods().filter(|pod| pod.deleted_at.is_none()) {
        if let Some(owner) = pod.shape.owner.as_ref().filter(|owner| owner.kind == "DaemonSet") {
            let known = newest.entry((&pod.shape.namespace, &owner.name)).or_insert(pod);
            if (pod.created_at, &pod.name) > (known.created_at, &known.name) {
                *known = pod;
            }
        }
    }
    let sized = |set: &DaemonSet| {
        let Some(pod) = set.id.split_once('/').and_then(|id| newest.get(&id)) else { return set.clone() };
        let mut requests = set.shape.requests.clone();
        requests.combine(&pod.shape.requests, i64::max);
        DaemonSet { shape: Arc::new(PodShape { requests, ..(*set.shape).clone() }), ..set.clone() }
    };
    index.daemon_sets().map(sized).collect()
}
