//! Buys the room that CapacityBuffers ask for, and says on each whether it is there.

use std::{collections::HashMap, sync::Arc};

use kube::{Api, Resource, ResourceExt};
use tenon_api::{
    ACTIVE_CAPACITY, CapacityBufferStatus, Condition, Status,
    names::condition::{PROVISIONING, READY_FOR_PROVISIONING},
    text,
};
use tenon_planner::{Plan, Pod, Snapshot, Stage};

use super::Passes;
use crate::{
    Context, Result,
    api::set_condition,
    index::{Buffer, Unresolved},
    provisioning::{self, PodBackoff},
};

/// Why each spare pod that has no room on a running node has none, by UID.
type Shortfall<'a> = HashMap<&'a str, &'a str>;

const ON_ITS_WAY: &str = "nodes are being launched";

pub async fn run(context: Arc<Context>) {
    let (mut passes, mut backoff) = (Passes::new(&context, "buffer", |_| true), PodBackoff::default());
    let mut judged = None;
    loop {
        // Buffers that were full at this revision still are.
        let revision = context.index().revision();
        if judged != Some(revision) && context.index().buffers().next().is_some() {
            judged = fill(&context, &passes, &mut backoff).await.then_some(revision);
        }
        passes.rest().await;
    }
}

/// Returns whether nothing is left to do.
async fn fill(context: &Arc<Context>, passes: &Passes, backoff: &mut PodBackoff) -> bool {
    let planning = context.planning.lock().await;
    let buffers: Vec<_> =
        context.index().buffers().map(|(key, buffer)| (key.clone(), buffer.clone())).collect();
    let mut snapshot = context.snapshot();
    snapshot.pending = snapshot.spare.clone();
    let (snapshot, plan) = match provisioning::decide(context, snapshot.clone()).await {
        Some(decided) => decided,
        None if snapshot.pending.iter().all(|pod| pod.shape.shuns_pools()) => (snapshot, Plan::default()),
        None => return false,
    };
    let shortfall = shortfall(&snapshot, &plan);
    backoff.forget_unless(|uid| shortfall.contains_key(uid));
    for node in provisioning::purchases(context, &snapshot, &plan.new_nodes) {
        let is_held =
            |pod: &Arc<Pod>| backoff.launches_if_held(pod, context.settings.launch_backoff).is_some();
        if let Some(pool) = snapshot.pool(&node.pool).filter(|_| !node.pods.iter().all(is_held)) {
            let why = format!("room for {} (CapacityBuffer)", provisioning::describe(&node.pods));
            let bought = context.create_claim(&pool.object, node, &[], &why).await;
            passes.note(pool.name(), bought.map(|_| backoff.count_launch(&node.pods)));
        }
    }
    drop(planning);

    let mut is_done = shortfall.is_empty();
    for (key, buffer) in &buffers {
        let reported = report(context, buffer, &shortfall).await;
        is_done &= reported.is_ok();
        passes.note(key, reported);
    }
    is_done
}

fn shortfall<'a>(snapshot: &Snapshot, plan: &'a Plan) -> Shortfall<'a> {
    let starting = plan.existing.iter().filter(|to| snapshot.nodes[to.node].stage < Stage::Running);
    let coming = starting.map(|to| &to.pods).chain(plan.new_nodes.iter().map(|node| &node.pods));
    let unplaced = plan.unplaced.iter().map(|group| (&group.pods, group.reason.as_str()));
    let groups = coming.map(|pods| (pods, ON_ITS_WAY)).chain(unplaced);
    groups.flat_map(|(pods, why)| pods.iter().map(move |pod| (pod.uid.as_str(), why))).collect()
}

async fn report(context: &Context, buffer: &Buffer, shortfall: &Shortfall<'_>) -> Result<()> {
    let object = &*buffer.object;
    let is_anothers = buffer.pods().first().is_some_and(|pod| !context.is_in_scope(&context.index(), pod));
    let Some(resolution) = buffer.resolution.as_ref().filter(|_| !is_anothers) else { return Ok(()) };
    let old = object.status.clone().unwrap_or_default();
    let mut new =
        CapacityBufferStatus { conditions: old.conditions.clone(), ..CapacityBufferStatus::default() };
    let conditions = match resolution {
        Err(Unresolved(reason, message)) => [
            Condition::new(READY_FOR_PROVISIONING, Status::False, reason, message),
            Condition::new(PROVISIONING, Status::False, "NotReadyForProvisioning", ""),
        ],
        Ok(spare) => {
            new.replicas = spare.pods.len().try_into().ok();
            new.pod_template_ref.clone_from(&object.spec.pod_template_ref);
            new.pod_template_generation = spare.template_generation;
            new.provisioning_strategy = Some(ACTIVE_CAPACITY.to_owned());
            [
                Condition::new(READY_FOR_PROVISIONING, Status::True, "Resolved", ""),
                room(&spare.pods, shortfall),
            ]
        }
    };
    conditions.into_iter().for_each(|condition| set_condition(&mut new.conditions, object, condition));
    let api = Api::namespaced(context.client.kube(), &object.namespace().unwrap_or_default());
    if context.write_status(&api, object, &old, &new).await? {
        context.events.transitions(object.object_ref(&()), &old.conditions, &new.conditions);
    }
    Ok(())
}

fn room(pods: &[Arc<Pod>], shortfall: &Shortfall) -> Condition {
    let short: Vec<&str> = pods.iter().filter_map(|pod| shortfall.get(pod.uid.as_str()).copied()).collect();
    if pods.is_empty() {
        Condition::new(PROVISIONING, Status::False, "BufferEmpty", "")
    } else if short.is_empty() {
        Condition::new(PROVISIONING, Status::True, "FitsExistingCapacity", "")
    } else {
        let why = short.iter().find(|why| **why != ON_ITS_WAY).unwrap_or(&ON_ITS_WAY);
        let message = format!("no room yet for {} of {}: {why}", text::count(short.len(), "pod"), pods.len());
        Condition::new(PROVISIONING, Status::False, "RequiresNewCapacity", message)
    }
}
