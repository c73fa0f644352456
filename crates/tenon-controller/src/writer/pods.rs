//! Every write to a pod.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1 as core;
use kube::api::{ApiResource, Patch};
use serde_json::json;
use tenon_api::names::{annotation, taint};
use tenon_planner::Pod;
use tenon_runtime::{Api, Client, Error, Result, Write, WriteIntent};
use tokio::sync::Semaphore;

use super::deletion::{by_uid, unless_gone};
use crate::{raw::RawObject, store::Store};

/// Writes wait for the rate limit in the order of their coming. With few evictions in that line, the drain of a
/// whole pool does not delay the claims for its pods.
const EVICTIONS_IN_FLIGHT: usize = 8;
/// An admission webhook that hangs must not keep a node reserved for long.
const TOLERATION_TIMEOUT: Duration = Duration::from_secs(5);

pub struct PodWriter {
    client: Client,
    store: Arc<Store>,
    evictions: Semaphore,
    /// Apart from evictions, so that a webhook which makes those hang does not delay a deadline.
    deletions: Semaphore,
}

impl PodWriter {
    pub fn new(client: Client, store: Arc<Store>) -> Self {
        let [evictions, deletions] = [EVICTIONS_IN_FLIGHT; 2].map(Semaphore::new);
        Self { client, store, evictions, deletions }
    }

    fn api(&self, pod: &Pod) -> Api<RawObject> {
        self.client.dynamic(&ApiResource::erase::<core::Pod>(&()), Some(&pod.shape.namespace))
    }

    /// Evicts a pod under its PodDisruptionBudget, whose refusal is an error with code 429. Returns false
    /// for a pod that turns out to be gone or protected.
    pub async fn evict(&self, pod: &Pod) -> Result<bool> {
        let _permit = self.evictions.acquire().await;
        self.client.gate().check(Write::Removal)?;
        // The watch may not have shown a protection that was added to the running pod.
        let is_protected =
            |latest: RawObject| latest.to_pod().is_ok_and(|it| it.is_protected(tenon_runtime::now()));
        if self.api(pod).get_opt(&pod.name).await?.is_none_or(is_protected) {
            return Ok(false);
        }
        let api = self.client.namespaced::<core::Pod>(&pod.shape.namespace);
        let intent = WriteIntent::repeated(Write::Removal, ("evict", &pod.uid));
        Ok(unless_gone(api.evict(intent, &pod.name, by_uid(&pod.uid)).await)?.is_some())
    }

    /// Deletes a pod whatever protects it.
    pub async fn delete(&self, pod: &Pod, grace: Duration) -> Result<()> {
        // A grace period of zero would remove the pod's record while its containers still run.
        let params = by_uid(&pod.uid).grace_period(u32::try_from(grace.as_secs()).unwrap_or(u32::MAX).max(1));
        let _permit = self.deletions.acquire().await;
        let intent = WriteIntent::repeated(Write::Removal, ("delete", &pod.uid));
        unless_gone(self.api(pod).delete(intent, &pod.name, &params).await).map(drop)
    }

    /// Gets a Deployment's only pod a successor, without writing to the Deployment. Without its `pod-template-hash`
    /// label the pod no longer counts for its ReplicaSet, which makes another. Services and PodDisruptionBudgets
    /// still select it.
    pub async fn begin_surge(&self, pod: &Pod) -> Result<()> {
        // One write, so that a restart finds either an untouched pod or one that names its Deployment.
        let patch = json!({"metadata": {
            "uid": pod.uid,
            "labels": {"pod-template-hash": null},
            "annotations": {annotation::SURGING_FOR: pod.workload()},
        }});
        let intent = WriteIntent::repeated(Write::Removal, ("surge", &pod.uid));
        self.api(pod).patch(intent, &pod.name, &Patch::Merge(patch)).await.map(drop)
    }

    /// Whether trying [`Self::tolerate_reservation`] again will not help after this error.
    pub fn is_refusal(error: &Error) -> bool {
        !matches!(error, Error::Blocked(_) | Error::Unreachable(_))
            && !matches!(error.code(), Some(409 | 429))
    }

    /// Lets a pod onto the node that is reserved for the claim with this UID.
    pub async fn tolerate_reservation(&self, pod: &Pod, claim_uid: &str) -> Result<()> {
        let toleration =
            json!({"key": taint::RESERVED, "operator": "Equal", "value": claim_uid, "effect": "NoSchedule"});
        let add = if pod.shape.tolerations.is_empty() && pod.reservations.is_empty() {
            json!({"op": "add", "path": "/spec/tolerations", "value": [toleration]})
        } else {
            json!({"op": "add", "path": "/spec/tolerations/-", "value": toleration})
        };
        // A UID cannot change, so this is refused with a conflict if another pod now has the name.
        let same_pod = json!({"op": "replace", "path": "/metadata/uid", "value": pod.uid});
        let patch =
            Patch::Json(serde_json::from_value(json!([same_pod, add])).map_err(kube::Error::SerdeError)?);
        match self.api(pod).with_timeout(TOLERATION_TIMEOUT).patch(Write::Upkeep, &pod.name, &patch).await {
            Ok(_) => self.store.update(|index| index.add_reservation(pod, claim_uid)),
            Err(error) if error.code() == Some(404) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}
