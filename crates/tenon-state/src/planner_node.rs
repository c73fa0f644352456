//! A Node and its claim as the planner sees them.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use tenon_api::{
    Effect, Labels, NodeClaim, Resources, Taint,
    names::{condition, label},
};
use tenon_planner::{Catalog, Node, Stage, launch};

use crate::{
    abilities,
    assignment::Assignments,
    index::{ClaimEntry, Index},
    node::NodeInfo,
};

/// A node as its Node object describes it.
pub(crate) fn from_node(index: &Index, info: &NodeInfo, now: Timestamp) -> Node {
    let registered = index.csi_drivers.get(&info.name).into_iter().flatten();
    let limits = registered.filter_map(|(driver, limit)| Some((driver.clone(), (*limit)?)));
    let missing = abilities::missing_drivers(index, info, now).map(|driver| (driver.clone(), 0));
    let stage = if info.deleted_at.is_some() { Stage::Leaving } else { Stage::Running };
    let mut node = Node {
        ready: info.is_ready(),
        // If the latest version of the Node cannot be read, it may have gained the annotation.
        do_not_disrupt: info.do_not_disrupt
            || (!index.unreadable.is_empty() && index.why_unreadable::<core::Node>(&info.name).is_some()),
        idle_since: index.pods.idle_since.get(&info.name).copied(),
        labels: info.labels.clone(),
        taints: info.taints.clone(),
        capacity: info.capacity.clone(),
        allocatable: info.allocatable.clone(),
        volume_slots: limits.chain(missing).collect(),
        devices: index.devices.on_node(&info.name),
        features: info.features,
        pods: index.pods_on(&info.name).cloned().collect(),
        ..Node::new(info.name.clone(), stage)
    };
    let cordon = Taint::new("node.kubernetes.io/unschedulable", "", Effect::NoSchedule);
    if info.cordoned && !info.has_taint(&cordon.key) {
        node.taints.push(cordon);
    }
    // Pods' keys are canonical, so a node that has only an alias needs the key it stands for.
    let aliased = label::ALIASES.iter().filter_map(|(alias, key)| Some((*key, info.label(alias)?)));
    let has_other_hostname = info.label(label::HOSTNAME).is_some_and(|hostname| hostname != info.name);
    let name = if has_other_hostname { label::NODE_NAME } else { label::HOSTNAME };
    add_missing(&mut node.labels, aliased.chain([(name, info.name.as_str())]));
    node
}

pub(crate) fn from_claim(
    index: &Index,
    entry: &ClaimEntry,
    info: Option<&Arc<NodeInfo>>,
    catalog: &Catalog,
    assignments: &mut Assignments,
    now: Timestamp,
) -> Node {
    let ClaimEntry { object: claim, plan } = entry;
    let mut node = match info {
        Some(info) => from_node(index, info, now),
        None => Node::new(claim.name().to_owned(), Stage::Planned),
    };
    node.stage = index.phase(claim).into();
    node.taints.retain(|taint| *taint != Taint::reserved(claim.uid()));
    if !claim.conditions().is_true(condition::INITIALIZED) {
        predict(&mut node, claim, plan.choice.as_ref(), catalog);
    } else if let Some(status) = &claim.status {
        // A Node's capacity lacks the GPUs that a DRA driver serves, and they still count against the pool's limits.
        for (name, amount) in tenon_api::Resources::from(&status.capacity).extended() {
            if node.capacity.get(name) == 0 {
                node.capacity.set(name, amount);
            }
        }
    }
    // Also before the Node has the taint, or if it is never to have it.
    node.taints.extend(plan.booking.as_ref().map(|_| Taint::reserved(claim.uid())));
    let choice = node.choice();
    let listed = choice.as_ref().and_then(|choice| catalog.find(choice));
    let (today, bought) =
        (listed.and_then(|(_, offering)| offering.price), plan.price.filter(|_| plan.choice == choice));
    node.price = if catalog.prices_are_guessed { bought.or(today) } else { today.or(bought) };
    node.size = choice.as_ref().and_then(|choice| catalog.get(&choice.instance_type)).cloned();
    // Until its CSI driver has registered, a node's disk slots are the catalog's.
    for (driver, slots) in listed.iter().flat_map(|(size, _)| &size.volume_slots) {
        node.volume_slots.entry(driver.clone()).or_insert(*slots);
    }
    node.pods.extend(assignments.by_claim.remove(claim.name()).unwrap_or_default());
    node.nominated =
        plan.has_assigned_pods() || index.nominations.get(&node.name).is_some_and(|until| now < *until);
    node.claim = Some(claim.clone());
    node
}

/// Fills in what a node that is still starting will have.
fn predict(node: &mut Node, claim: &NodeClaim, planned: Option<&tenon_api::Choice>, catalog: &Catalog) {
    let spec = &claim.spec.node;
    let is_temporary =
        |taint: &Taint| taint.is_ephemeral() || spec.startup_taints().iter().any(|t| t.same_slot(taint));
    node.taints.retain(|taint| !is_temporary(taint) && !spec.taints().iter().any(|own| own.same_slot(taint)));
    node.taints.extend_from_slice(spec.taints());

    let mut labels = launch::own_labels(claim, catalog);
    let (capacity, allocatable) = match claim.status.as_ref().filter(|_| claim.provider_id().is_some()) {
        Some(status) => ((&status.capacity).into(), (&status.allocatable).into()),
        None => match planned.and_then(|choice| catalog.find(choice)) {
            Some((size, offering)) => {
                labels.extend(size.labels_with(offering));
                (size.capacity.clone(), size.allocatable.clone())
            }
            None => Default::default(),
        },
    };
    let name = node.name.clone();
    let later = [(label::REGISTERED, "true"), (label::INITIALIZED, "true"), (label::HOSTNAME, name.as_str())];
    add_missing(
        &mut node.labels,
        labels.iter().map(|(key, value)| (key.as_str(), value.as_str())).chain(later),
    );
    let fill = |real: &mut Resources, predicted: &Resources| {
        real.combine(predicted, |real, predicted| if real == 0 { predicted } else { real });
    };
    fill(&mut node.capacity, &capacity);
    fill(&mut node.allocatable, &allocatable);
}

fn add_missing<'a>(labels: &mut Arc<Labels>, more: impl Iterator<Item = (&'a str, &'a str)>) {
    for (key, value) in more {
        if !labels.contains_key(key) {
            Arc::make_mut(labels).insert(key.to_owned(), value.to_owned());
        }
    }
}
