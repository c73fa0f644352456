//! Gets a Deployment's only pod a successor before its eviction, without writing to the Deployment.
//!
//! Without its `pod-template-hash` label the pod no longer counts for its ReplicaSet, which makes
//! another. Services and PodDisruptionBudgets still select it.

use kube::api::{Patch, PatchParams};
use serde_json::json;
use tenon_api::names::{self, annotation};
use tenon_cloud::Write;
use tenon_planner::Pod;

use crate::{Context, Result};

/// One write, so that a restart finds either an untouched pod or one that names its Deployment.
pub async fn begin(context: &Context, pod: &Pod) -> Result<()> {
    let patch = json!({"metadata": {
        "uid": pod.uid,
        "labels": {"pod-template-hash": null},
        "annotations": {annotation::SURGING_FOR: pod.workload()},
    }});
    let params = PatchParams { field_manager: Some(names::MANAGER.to_owned()), ..PatchParams::default() };
    context
        .client
        .change(
            Write::Removal,
            ("surge", &pod.uid),
            context.pods_api(pod).patch(&pod.name, &params, &Patch::Merge(patch)),
        )
        .await?;
    context.events.normal(
        pod,
        "Surging",
        "The pod's node is being removed; the pod stays until its successor is Ready",
    );
    Ok(())
}
