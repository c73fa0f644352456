//! Deletions and evictions. Each names a UID, so that a namesake is never hit.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1 as core;
use kube::{
    Api,
    api::{ApiResource, DeleteParams, EvictParams, ListParams, Preconditions},
};
use tenon_cloud::Write;
use tenon_planner::Pod;

use super::raw::{Kind, RawObject};
use crate::{Context, Result};

fn exactly(uid: &str) -> DeleteParams {
    DeleteParams::default().preconditions(Preconditions { uid: Some(uid.to_owned()), resource_version: None })
}

/// `None` if the object is gone already, or its name now belongs to another.
fn unless_gone<T>(reply: Result<T>) -> Result<Option<T>> {
    match reply {
        Err(error) if matches!(error.code(), Some(404 | 409)) => Ok(None),
        other => other.map(Some),
    }
}

impl Context {
    /// Returns the object if finalizers keep it.
    pub(super) async fn delete_object(
        &self,
        kind: &Kind,
        name: &str,
        uid: &str,
    ) -> Result<Option<RawObject>> {
        let api = kind.api(self);
        let reply = unless_gone(
            self.client.change(Write::Removal, ("delete", uid), api.delete(name, &exactly(uid))).await,
        )?;
        Ok(reply.and_then(|reply| reply.left()))
    }

    pub(crate) fn pods_api(&self, pod: &Pod) -> Api<RawObject> {
        Api::namespaced_with(self.client.kube(), &pod.shape.namespace, &ApiResource::erase::<core::Pod>(&()))
    }

    /// A node's unfinished pods as the API server has them now, or the name of one that cannot be read.
    pub(crate) async fn read_pods_on(&self, node: &str) -> Result<Result<Vec<Arc<Pod>>, String>> {
        let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
        let listed = self.client.read(Kind::of::<core::Pod>().api(self).list(&on_node)).await?;
        let pods = listed
            .items
            .iter()
            .map(RawObject::to_pod)
            .filter(|pod| !pod.as_ref().is_ok_and(Pod::is_finished));
        Ok(pods.map(|pod| pod.map(Arc::new)).collect())
    }

    /// Evicts a pod under its PodDisruptionBudget, whose refusal is an error with code 429. Returns false
    /// for a pod that turns out to be gone or protected.
    pub async fn evict(&self, pod: &Pod) -> Result<bool> {
        let api = Api::<core::Pod>::namespaced(self.client.kube(), &pod.shape.namespace);
        let params = EvictParams { delete_options: Some(exactly(&pod.uid)), ..EvictParams::default() };
        let _turn = self.client.evictions.acquire().await;
        self.gate.check(Write::Removal)?;
        // The watch may not have shown a protection that was added to the running pod.
        let latest = self.client.read(self.pods_api(pod).get_opt(&pod.name)).await?;
        if latest.is_none_or(|latest| {
            latest.to_pod().is_ok_and(|latest| latest.is_protected(tenon_runtime::now()))
        }) {
            return Ok(false);
        }
        unless_gone(
            self.client.change(Write::Removal, ("evict", &pod.uid), api.evict(&pod.name, &params)).await,
        )
        .map(|done| done.is_some())
    }

    /// Deletes a pod whatever protects it.
    pub async fn delete_pod(&self, pod: &Pod, grace: Duration) -> Result<()> {
        let params =
            exactly(&pod.uid).grace_period(u32::try_from(grace.as_secs()).unwrap_or(u32::MAX).max(1));
        let _turn = self.client.pod_deletions.acquire().await;
        unless_gone(
            self.client
                .change(Write::Removal, ("delete", &pod.uid), self.pods_api(pod).delete(&pod.name, &params))
                .await,
        )
        .map(drop)
    }
}
