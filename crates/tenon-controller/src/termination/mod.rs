//! Removes a deleted claim or Node: taint, drain, await volumes, delete the machine, release finalizers.

mod drain;
mod surge;
mod tiers;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use tenon_api::{
    Condition, NodeClaim, Status, Taint,
    names::{
        self, annotation,
        condition::{DRAINED, INSTANCE_TERMINATING, REGISTERED, VOLUMES_DETACHED},
        label,
    },
    text,
};
use tenon_cloud::{Deletion, InstanceState, Write};

use crate::{
    Context, Result, clock,
    index::{Change, NodeInfo},
    queue::{Queue, Requeue},
    watch,
};
use drain::Drainer;

const NODES_AT_ONCE: usize = 100;
const RECHECK: Duration = Duration::from_secs(1);
const PROVISIONING_POLL: Duration = Duration::from_millis(100);
const PROVISIONING_PATIENCE: Duration = Duration::from_secs(5);

pub async fn run(context: Arc<Context>) {
    let (claims, orphans) = (Queue::of_claims(&context), Arc::new(Queue::default()));
    let subscriber = orphans.clone();
    context.subscribe(move |change| {
        if let Change::Node(name) = change {
            subscriber.add(name);
        }
    });
    context.index().nodes().for_each(|node| orphans.add(&node.name));
    let drainer = Arc::new(Drainer::new(context.clone()));
    tokio::join!(
        claims.run(&context, "termination", NODES_AT_ONCE, |name| terminate_claim(drainer.clone(), name)),
        orphans.run(&context, "termination", NODES_AT_ONCE, |name| terminate_orphan(drainer.clone(), name)),
    );
}

async fn terminate_claim(drainer: Arc<Drainer>, name: String) -> Result<Requeue> {
    let context = &*drainer.context;
    let Some(claim) = context.claim(&name) else { return Ok(None) };
    if claim.deleted_at().is_none() {
        let node = context.index().node_of(&claim).cloned();
        if node.is_some_and(|node| node.deleted_at.is_some()) {
            context.delete_claim(&claim).await?;
        }
        return Ok(None);
    }
    if !claim.metadata.finalizers.iter().flatten().any(|finalizer| finalizer == names::FINALIZER) {
        return Ok(None);
    }
    if context.launching.lock().contains(&name) {
        return Ok(Some(RECHECK));
    }
    context.gate.check(Write::Removal)?;

    if let Some(node) = node_to_empty(context, &claim).await? {
        let wait = empty(&drainer, &claim, &node).await?;
        if wait.is_some() {
            return Ok(wait);
        }
    }
    context.set_claim_condition(&claim, Condition::met(INSTANCE_TERMINATING, "Deleting the VM")).await?;
    if context.metered("termination", "Delete", context.cloud.delete(&name)).await? == Deletion::InProgress {
        let since = claim.conditions().true_since(INSTANCE_TERMINATING).unwrap_or_else(tenon_runtime::now);
        let waited = Duration::try_from(tenon_runtime::now().duration_since(since)).unwrap_or_default();
        return Ok(Some((waited / 2).max(RECHECK).min(context.settings.deletion_poll_interval)));
    }
    // Read again: the machine may have joined while it was being deleted.
    let nodes: Vec<_> = context.index().nodes_of(&claim).cloned().collect();
    for node in nodes {
        release(context, &node).await?;
    }
    let remove = |claim: &mut NodeClaim| claim.metadata.finalizers.iter_mut().for_each(remove_finalizer);
    // The index can still hold a claim that an earlier pass has released.
    if context.edit_claim(&name, remove).await? {
        context.metrics.claim_terminated(&claim);
        context.events.normal(&claim, "Finalized", "The VM and the Node are gone");
    }
    Ok(None)
}

/// The claim's Node, unless it has been emptied already or never had a pod to move.
async fn node_to_empty(context: &Context, claim: &NodeClaim) -> Result<Option<Arc<NodeInfo>>> {
    if claim.conditions().is_true(INSTANCE_TERMINATING) {
        return Ok(None);
    }
    let known = || context.index().node_of(claim).cloned();
    // The watch may not have shown the Node join, or turn Ready.
    let name = known()
        .map(|node| node.name.clone())
        .or_else(|| claim.provider_id().and(context.cloud.node_name(claim.name())));
    if let Some(name) = name.filter(|_| known().is_none_or(|node| node.deleted_at.is_none())) {
        watch::read_one::<Node>(context, &name).await?;
    }
    let Some(node) = known() else { return Ok(None) };
    if node.has_finalizer() || claim.conditions().is_true(REGISTERED) {
        return Ok(Some(node));
    }
    // Pods that tolerate every taint do not wait for a node to be registered.
    let pods = context.read_pods_on(&node.name).await?;
    Ok((!pods.is_ok_and(|pods| pods.iter().all(|pod| pod.shape.belongs_to_node()))).then_some(node))
}

/// Moves pods and volumes off the node. Returns when to look again, or `None` once it is empty.
async fn empty(drainer: &Drainer, claim: &NodeClaim, node: &NodeInfo) -> Result<Requeue> {
    let context = &*drainer.context;
    let deadline = claim.termination_deadline();
    if let Some(deadline) = deadline {
        let stamp = |claim: &mut NodeClaim| {
            let annotations = claim.metadata.annotations.get_or_insert_default();
            annotations.insert(annotation::TERMINATION_TIMESTAMP.to_owned(), deadline.to_string());
        };
        context.edit_claim(claim.name(), stamp).await?;
        let message = format!("All pods will be deleted by {deadline}");
        context.events.warning(claim, "TerminationGracePeriodExpiring", &message);
        context.events.warning(node, "TerminationGracePeriodExpiring", &message);
    }
    close(context, node).await?;
    if !node.is_ready() && drainer.is_due(&node.uid) {
        let state = context
            .metered("termination", "Get", context.cloud.get(claim.name()))
            .await?
            .map(|instance| instance.state);
        // No kubelet is left to end the pods or unmount their volumes.
        if state != Some(InstanceState::Alive) {
            return Ok(None);
        }
    }

    if awaits_provisioning(context, claim) {
        return Ok(Some(PROVISIONING_POLL));
    }
    let remaining = drainer.drain(node, deadline).await?;
    let began = claim
        .conditions()
        .get(DRAINED)
        .map_or_else(tenon_runtime::now, |drained| drained.last_transition_time);
    let settling = clock::left(began, context.settings.min_drain_duration)
        .filter(|_| !claim.conditions().is_true(DRAINED));
    if let Some(wait) = remaining.as_ref().map(|remaining| remaining.recheck).or(settling) {
        let message = remaining.map(|remaining| remaining.description).unwrap_or_default();
        context
            .set_claim_condition(claim, Condition::new(DRAINED, Status::Unknown, "Draining", message))
            .await?;
        return Ok(Some(wait));
    }
    context.set_claim_condition(claim, Condition::met(DRAINED, "")).await?;
    match await_volumes(context, claim, node, deadline).await? {
        None => Ok(drainer.evict_latecomers(node, deadline).await?.map(|held| held.recheck)),
        wait => Ok(wait),
    }
}

/// Between an eviction and the scheduler's verdict on the successor, a pod is in no plan. So room for
/// all of the node's pods is planned first, or it would be bought piecemeal.
fn awaits_provisioning(context: &Context, claim: &NodeClaim) -> bool {
    let since = claim.deleted_at().map_or(context.started_at, |deleted| deleted.max(context.started_at));
    clock::left(since, PROVISIONING_PATIENCE).is_some()
        && !context.provided_for.lock().contains(claim.name())
        && context.index().has_pods_to_move(claim)
}

/// Stops new pods and load balancer traffic, and marks the Node as deleted.
pub(crate) async fn close(context: &Context, node: &NodeInfo) -> Result<()> {
    let close = |node: &mut NodeInfo| {
        // If someone has removed it, the Node would vanish before its drain.
        if node.deleted_at.is_none() && !node.has_finalizer() {
            node.finalizers.push(names::FINALIZER.to_owned());
        }
        if !node.taints.iter().any(|taint| taint.same_slot(&Taint::disrupted())) {
            node.taints.push(Taint::disrupted());
        }
        Arc::make_mut(&mut node.labels).insert(label::EXCLUDE_FROM_LOAD_BALANCERS.into(), "karpenter".into());
    };
    context.edit_node(&node.name, close).await?;
    if node.deleted_at.is_none() {
        context.delete_node(node).await?;
    }
    Ok(())
}

async fn await_volumes(
    context: &Context,
    claim: &NodeClaim,
    node: &NodeInfo,
    deadline: Option<Timestamp>,
) -> Result<Requeue> {
    let attached: Vec<String> = {
        let index = context.index();
        // The pods that are still here were left alone, and keep their volumes to the end.
        let kept: Vec<_> =
            index.pods_on(&node.name).flat_map(|pod| index.storage().volume_names(pod)).collect();
        index
            .attached_volumes(&node.name)
            .filter(|volume| !kept.contains(volume))
            .map(str::to_owned)
            .collect()
    };
    let drained = claim.conditions().true_since(DRAINED).unwrap_or_else(tenon_runtime::now);
    let patience = clock::after(drained, context.settings.volume_detach_timeout);
    let volumes = format!("volumes are still attached: {}", text::list(&attached, 5));
    let (condition, wait) = match (deadline.map(clock::until), clock::until(patience)) {
        _ if attached.is_empty() => (Condition::met(VOLUMES_DETACHED, ""), None),
        (Some(None), _) => {
            (Condition::new(VOLUMES_DETACHED, Status::False, "TerminationGracePeriodElapsed", volumes), None)
        }
        (_, None) => (Condition::new(VOLUMES_DETACHED, Status::False, "DetachTimeoutElapsed", volumes), None),
        (grace, Some(patience)) => {
            context.events.normal(node, "AwaitingVolumeDetachment", format!("The VM stays while {volumes}"));
            let wait = grace.flatten().map_or(patience, |grace| grace.min(patience));
            (
                Condition::new(VOLUMES_DETACHED, Status::Unknown, "AwaitingVolumeDetachment", volumes),
                Some(wait),
            )
        }
    };
    context.set_claim_condition(claim, condition).await?;
    Ok(wait)
}

async fn release(context: &Context, node: &NodeInfo) -> Result<()> {
    if node.deleted_at.is_none() {
        context.delete_node(node).await?;
    }
    let remove = |node: &mut NodeInfo| remove_finalizer(&mut node.finalizers);
    if node.has_finalizer() && context.edit_node(&node.name, remove).await? {
        context.metrics.node_terminated(node);
        context.events.normal(node, "Finalized", "The Node is released");
    }
    Ok(())
}

fn remove_finalizer(finalizers: &mut Vec<String>) {
    finalizers.retain(|finalizer| finalizer != names::FINALIZER);
}

/// Drains and releases a deleted Node of Tenon's whose claim was removed by force. The sweep takes its machine.
async fn terminate_orphan(drainer: Arc<Drainer>, name: String) -> Result<Requeue> {
    let context = &*drainer.context;
    let marker = context.node_marker();
    let orphan = {
        let index = context.index();
        let is_ours = |node: &&Arc<NodeInfo>| node.has_finalizer() && node.label(&marker).is_some();
        index
            .node(&name)
            .filter(is_ours)
            .filter(|node| node.deleted_at.is_some() && index.claim_of(node).is_none())
            .cloned()
    };
    let Some(node) = orphan else { return Ok(None) };
    context.gate.check(Write::Removal)?;
    close(context, &node).await?;
    let remaining = match drainer.drain(&node, None).await? {
        None => drainer.evict_latecomers(&node, None).await?,
        remaining => remaining,
    };
    match remaining.filter(|_| node.is_ready()) {
        Some(remaining) => Ok(Some(remaining.recheck)),
        None => release(context, &node).await.map(|()| None),
    }
}
