//! Makes the plan stick: a new node keeps a taint that only the pods planned for it tolerate.
//! kube-scheduler still makes every binding.

mod squeeze;
mod step;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use kube::{
    api::{Patch, PatchParams},
    core::Status,
};
use serde_json::json;
use tenon_api::{Taint, names, names::taint};
use tenon_cloud::Write;
use tenon_planner::Pod;
use tokio::{
    sync::Notify,
    task::{Id, JoinSet},
    time::{Instant, sleep},
};

use crate::{Context, Error, Result};
use step::Step;

const CLAIMS_AT_ONCE: usize = 16;
const SHORTEST_REST: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_secs(1);
/// An admission webhook that hangs must not hold a node back for long.
const PATCH_TIMEOUT: Duration = Duration::from_secs(5);

/// One loop serves all claims, because a successor pod can belong to any of them.
pub async fn run(context: Arc<Context>) {
    let changed = context.waker(|_| true);
    let mut tasks = JoinSet::<()>::new();
    let mut busy = HashMap::<Id, String>::new();
    let mut rounds = squeeze::Rounds::default();
    loop {
        while let Some(done) = tasks.try_join_next_with_id() {
            busy.remove(&done.map_or_else(|error| error.id(), |(id, ())| id));
        }
        let started = Instant::now();
        let (steps, is_waiting) = step::next_steps(
            &context,
            &busy.values().map(String::as_str).collect::<HashSet<_>>(),
            &mut rounds,
        );
        for (claim, step) in steps.into_iter().take(CLAIMS_AT_ONCE - busy.len()) {
            let task = tasks.spawn(take(context.clone(), claim.clone(), step, changed.clone()));
            busy.insert(task.id(), claim);
        }
        sleep((started.elapsed() * 5).max(SHORTEST_REST)).await;
        tokio::select! {
            () = changed.notified() => {}
            () = sleep(RETRY), if is_waiting || !busy.is_empty() => {}
        }
    }
}

async fn take(context: Arc<Context>, claim: String, step: Step, done: Arc<Notify>) {
    let outcome = match step {
        Step::Tolerate(pods) => tolerate_all(&context, &claim, &pods).await,
        Step::Unreserve => context.edit_plan(&claim, |plan| plan.reserved = false).await.map(drop),
        Step::Release(seen) => {
            let release = |plan: &mut tenon_api::PlanRecord| {
                // Pods that were assigned since the decision are waited for in turn.
                if *plan == *seen {
                    (plan.reserved, plan.pods, plan.expects) = Default::default();
                }
            };
            context.edit_plan(&claim, release).await.map(drop)
        }
        Step::Lift { node, taint } => lift(&context, &node, &taint).await,
        Step::MakeRoom { daemon, intruders } => squeeze::make_room(&context, &daemon, &intruders).await,
    };
    if let Err(error) = outcome {
        context.report("reservation", Some(&claim), &error);
        sleep(RETRY).await;
    }
    done.notify_one();
}

async fn lift(context: &Context, node: &str, taint: &Taint) -> Result<()> {
    context.edit_node(node, |node| node.taints.retain(|known| !known.same_slot(taint))).await.map(drop)
}

async fn tolerate_all(context: &Context, claim: &str, pods: &[Arc<Pod>]) -> Result<()> {
    let Some(claim) = context.claim(claim) else { return Ok(()) };
    for pod in pods {
        match tolerate(context, pod, claim.uid()).await {
            Ok(()) => {}
            Err(error @ (Error::Blocked(_) | Error::Unreachable(_))) => return Err(error),
            Err(error) if matches!(error.code(), Some(409 | 429)) => return Err(error),
            // Only the hint is lost: the pods stay assigned, and the node opens to all.
            Err(error) => {
                let message =
                    format!("The node is not reserved, because pod {} cannot be patched: {error}", pod.id());
                context.events.warning(&claim, "ReservationSkipped", message);
                return context.edit_plan(claim.name(), |plan| plan.reserved = false).await.map(drop);
            }
        }
    }
    Ok(())
}

async fn tolerate(context: &Context, pod: &Pod, claim_uid: &str) -> Result<()> {
    let toleration =
        json!({"key": taint::RESERVED, "operator": "Equal", "value": claim_uid, "effect": "NoSchedule"});
    let add = if pod.shape.tolerations.is_empty() && pod.reservations.is_empty() {
        json!({"op": "add", "path": "/spec/tolerations", "value": [toleration]})
    } else {
        json!({"op": "add", "path": "/spec/tolerations/-", "value": toleration})
    };
    // The UID cannot change, so this is refused with a conflict if a namesake has taken the pod's place.
    let same_pod = json!({"op": "replace", "path": "/metadata/uid", "value": pod.uid});
    let patch = serde_json::from_value(json!([same_pod, add])).map_err(kube::Error::SerdeError)?;
    let params = PatchParams { field_manager: Some(names::MANAGER.to_owned()), ..PatchParams::default() };
    let (api, patch) = (context.pods_api(pod), Patch::<()>::Json(patch));
    // The time starts once the rate limit has let the request go.
    let request = async {
        let answer = tokio::time::timeout(PATCH_TIMEOUT, api.patch(&pod.name, &params, &patch)).await;
        answer.unwrap_or_else(|_| {
            Err(kube::Error::Api(
                Status::failure("it did not answer in time", "Timeout").with_code(504).boxed(),
            ))
        })
    };
    match context.client.write(Write::Upkeep, request).await {
        Ok(_) => context.update(|index| index.add_reservation(pod, claim_uid)),
        Err(error) if error.code() == Some(404) => {}
        Err(error) => return Err(error),
    }
    Ok(())
}
