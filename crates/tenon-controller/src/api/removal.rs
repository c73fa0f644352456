//! Deletions and evictions. Each names a UID, so that a namesake is never hit.

use std::time::Duration;

use k8s_openapi::api::core::v1 as core;
use kube::{
    Api,
    api::{ApiResource, DeleteParams, EvictParams, Preconditions},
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
        let reply = unless_gone(self.client.write(Write::Removal, api.delete(name, &exactly(uid))).await)?;
        Ok(reply.and_then(|reply| reply.left()))
    }

    pub(crate) fn pods_api(&self, pod: &Pod) -> Api<RawObject> {
        Api::namespaced_with(self.client.kube(), &pod.shape.namespace, &ApiResource::erase::<core::Pod>(&()))
    }

    /// Evicts a pod under its PodDisruptionBudget, whose refusal is an error with code 429.
    pub async fn evict(&self, pod: &Pod) -> Result<()> {
        let api = Api::<core::Pod>::namespaced(self.client.kube(), &pod.shape.namespace);
        let params = EvictParams { delete_options: Some(exactly(&pod.uid)), ..EvictParams::default() };
        unless_gone(self.client.write(Write::Removal, api.evict(&pod.name, &params)).await).map(drop)
    }

    /// Deletes a pod whatever protects it.
    pub async fn delete_pod(&self, pod: &Pod, grace: Duration) -> Result<()> {
        let params =
            exactly(&pod.uid).grace_period(u32::try_from(grace.as_secs()).unwrap_or(u32::MAX).max(1));
        unless_gone(self.client.write(Write::Removal, self.pods_api(pod).delete(&pod.name, &params)).await)
            .map(drop)
    }
}
