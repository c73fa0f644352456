//! Writes to claims, pools and nodes. Each reply enters the index at once, so that no decision is made twice
//! while the watch catches up.

mod deletion;
mod edit;
mod pods;

use std::sync::Arc;

use jiff::Timestamp;
use kube::api::{ApiResource, Patch};
use serde::Serialize;
use serde_json::json;
use tenon_api::{
    Condition, Conditions, Labels, NodeClaim, NodeClaimStatus, NodePool, NodePoolStatus, PlanRecord,
    ProvisioningRequest, ProvisioningRequestStatus, Record, Taint,
    names::{self, annotation, condition, label},
};
use tenon_runtime::{Client, Result, Write, WriteGate, WriteIntent};
use tenon_state::{Indexed, NodeInfo, key_of};

pub use self::pods::PodWriter;
use self::{
    deletion::{by_uid, unless_gone},
    edit::{Editable, Editor, MAIN, Part, merge_patch},
};
use crate::{
    events::{Recorder, Subject},
    metrics::Metrics,
    raw::{Kind, RawObject},
    reader::Reader,
};

/// The result of each `edit_` method says whether the object still exists.
pub struct Writer {
    client: Client,
    editor: Editor,
    events: Arc<Recorder>,
    metrics: Arc<Metrics>,
}

impl Writer {
    pub fn new(client: Client, reader: Arc<Reader>, metrics: Arc<Metrics>) -> Self {
        Self { events: reader.events.clone(), editor: Editor::new(client.clone(), reader), client, metrics }
    }

    pub fn gate(&self) -> &WriteGate {
        self.client.gate()
    }

    /// Edits a claim's metadata.
    pub async fn edit_claim(&self, name: &str, change: impl Fn(&mut NodeClaim) + Sync) -> Result<bool> {
        Ok(self.editor.edit(name, MAIN, &change).await?.is_some())
    }

    pub async fn edit_plan(&self, claim: &str, change: impl Fn(&mut PlanRecord) + Sync) -> Result<bool> {
        self.edit_claim(claim, |claim| {
            let mut plan = claim.plan();
            change(&mut plan);
            if plan != claim.plan() {
                plan.write(&mut claim.metadata);
            }
        })
        .await
    }

    /// Edits a claim's status, brings `Ready` up to date, and publishes each transition as an event.
    pub async fn edit_claim_status(
        &self,
        name: &str,
        change: impl Fn(&mut NodeClaimStatus) + Sync,
    ) -> Result<bool> {
        let change = |claim: &mut NodeClaim| {
            let status = claim.status.get_or_insert_default();
            change(status);
            let steps = [condition::LAUNCHED, condition::REGISTERED, condition::INITIALIZED];
            status.conditions.summarize(&steps, claim.metadata.generation, tenon_runtime::now());
        };
        let Some((old, new)) = self.editor.edit(name, Part::Status, &change).await? else { return Ok(false) };
        self.events.transitions(new.reference(), old.conditions(), new.conditions());
        self.metrics.claim_changed(old.conditions(), new.conditions());
        Ok(true)
    }

    pub async fn set_claim_condition(&self, claim: &NodeClaim, condition: Condition) -> Result<()> {
        let set =
            |status: &mut NodeClaimStatus| set_condition(&mut status.conditions, claim, condition.clone());
        self.edit_claim_status(claim.name(), set).await.map(drop)
    }

    /// Makes a claim's drain delete its pods by `deadline`, unless it has an earlier one.
    pub async fn end_drain_by(&self, claim: &str, deadline: Timestamp) -> Result<()> {
        let stamp = |claim: &mut NodeClaim| {
            let deadline = claim.termination_deadline().map_or(deadline, |known| known.min(deadline));
            let deadline = Timestamp::from_second(deadline.as_second()).unwrap_or(deadline);
            let annotations = claim.metadata.annotations.get_or_insert_default();
            annotations.insert(annotation::TERMINATION_TIMESTAMP.to_owned(), deadline.to_string());
        };
        self.edit_claim(claim, stamp).await.map(drop)
    }

    /// Edits a pool's metadata.
    pub async fn edit_pool(&self, name: &str, change: impl Fn(&mut NodePool) + Sync) -> Result<bool> {
        Ok(self.editor.edit(name, MAIN, &change).await?.is_some())
    }

    /// Edits a pool's status, and publishes each transition as an event.
    pub async fn edit_pool_status(
        &self,
        name: &str,
        change: impl Fn(&mut NodePoolStatus) + Sync,
    ) -> Result<bool> {
        let change = |pool: &mut NodePool| change(pool.status.get_or_insert_default());
        let Some((old, new)) = self.editor.edit(name, Part::Status, &change).await? else { return Ok(false) };
        self.events.transitions(new.reference(), old.conditions(), new.conditions());
        self.metrics.pool_changed(old.conditions(), new.conditions());
        Ok(true)
    }

    /// Edits a node's labels, taints, finalizers and owners. Call it only on a node that is Tenon's.
    pub async fn edit_node(&self, name: &str, change: impl Fn(&mut NodeInfo) + Sync) -> Result<bool> {
        Ok(self.editor.edit(name, MAIN, &change).await?.is_some())
    }

    /// As [`Writer::edit_node`]. The annotations go with the change, if there is one.
    pub async fn edit_node_and_annotate(
        &self,
        name: &str,
        annotations: &Labels,
        change: impl Fn(&mut NodeInfo) + Sync,
    ) -> Result<bool> {
        Ok(self.editor.edit(name, Part::Main(annotations), &change).await?.is_some())
    }

    /// Changes the status of an object of another kind than those above. Returns whether that was written.
    pub async fn write_status<K: Indexed, S: Serialize>(&self, object: &K, old: &S, new: &S) -> Result<bool> {
        Ok(self.patch_status(object, old, new).await?.is_some())
    }

    /// As [`Self::write_status`], and the reply enters the index: an earlier status would have nodes bought again.
    pub async fn write_request_status(
        &self,
        request: &ProvisioningRequest,
        old: &ProvisioningRequestStatus,
        new: &ProvisioningRequestStatus,
    ) -> Result<bool> {
        let reply = self.patch_status(request, old, new).await?;
        let id = key_of(&request.metadata);
        reply.iter().for_each(|latest| {
            self.editor.cache::<ProvisioningRequest>(latest, &|index| index.requests().get(&id).is_some())
        });
        Ok(reply.is_some())
    }

    async fn patch_status<K: Indexed, S: Serialize>(
        &self,
        object: &K,
        old: &S,
        new: &S,
    ) -> Result<Option<RawObject>> {
        let (old, new, metadata) = (json!(old), json!(new), object.meta());
        if old == new {
            return Ok(None);
        }
        let version = json!({"resourceVersion": metadata.resource_version});
        let patch = Patch::Merge(json!({"metadata": version, "status": merge_patch(&old, &new)}));
        let api =
            self.client.dynamic::<RawObject>(&ApiResource::erase::<K>(&()), metadata.namespace.as_deref());
        let intent = WriteIntent::repeated(Write::Upkeep, &metadata.uid);
        // After a conflict, the watch is about to bring the newer object.
        unless_gone(api.patch_status(intent, metadata.name.as_deref().unwrap_or_default(), &patch).await)
    }

    /// Deletes a claim. The termination controller then drains its node and deletes its VM.
    /// `why` goes into the event that `tenon explain` later finds.
    pub async fn delete_claim(&self, claim: &NodeClaim, why: &str) -> Result<()> {
        // If someone has removed its finalizer, the claim would vanish and leave its VM to the sweep.
        if claim.deleted_at().is_none() && !has_finalizer(claim) {
            self.gate().check(Write::Removal)?;
            self.edit_claim(claim.name(), |claim| {
                if claim.deleted_at().is_none() {
                    add_finalizer(claim.metadata.finalizers.get_or_insert_default());
                }
            })
            .await?;
        }
        self.delete::<NodeClaim>(claim.name(), claim.uid()).await?;
        if claim.deleted_at().is_none() {
            self.events.normal(claim, names::REMOVING_EVENT, format!("Tenon removes the node: {why}"));
        }
        Ok(())
    }

    pub async fn delete_node(&self, node: &NodeInfo) -> Result<()> {
        self.delete::<NodeInfo>(&node.name, &node.uid).await
    }

    /// Stops new pods and load balancer traffic, and deletes the Node. Its finalizer keeps it until it is drained.
    pub async fn taint_and_delete_node(&self, node: &NodeInfo) -> Result<()> {
        let taint = |node: &mut NodeInfo| {
            if node.deleted_at.is_none() {
                add_finalizer(&mut node.finalizers);
            }
            if !node.taints.iter().any(|taint| taint.same_slot(&Taint::disrupted())) {
                node.taints.push(Taint::disrupted());
            }
            Arc::make_mut(&mut node.labels)
                .insert(label::EXCLUDE_FROM_LOAD_BALANCERS.into(), "karpenter".into());
        };
        self.edit_node(&node.name, taint).await?;
        if node.deleted_at.is_none() {
            self.delete_node(node).await?;
        }
        Ok(())
    }

    async fn delete<K: Editable>(&self, name: &str, uid: &str) -> Result<()> {
        let intent = WriteIntent::repeated(Write::Removal, ("delete", uid));
        let reply = Kind::of::<K::Object>().api(&self.client).delete(intent, name, &by_uid(uid)).await;
        unless_gone(reply)?.flatten().iter().for_each(|latest| self.editor.cache_reply::<K>(name, latest));
        Ok(())
    }
}

/// Sets a condition that describes `object` as it is now.
pub fn set_condition(conditions: &mut Conditions, object: &impl kube::Resource, condition: Condition) {
    conditions.set(condition, object.meta().generation, tenon_runtime::now());
}

pub fn has_finalizer(claim: &NodeClaim) -> bool {
    claim.metadata.finalizers.iter().flatten().any(|finalizer| finalizer == names::FINALIZER)
}

pub fn add_finalizer(finalizers: &mut Vec<String>) {
    if !finalizers.iter().any(|finalizer| finalizer == names::FINALIZER) {
        finalizers.push(names::FINALIZER.to_owned());
    }
}

pub fn remove_finalizer(finalizers: &mut Vec<String>) {
    finalizers.retain(|finalizer| finalizer != names::FINALIZER);
}
