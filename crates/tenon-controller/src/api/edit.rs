//! Changes to claims, pools and nodes. Each is a function of the latest object, and is applied again
//! after a conflict. One that changes nothing sends nothing.

use std::{fmt::Debug, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Node;
use kube::{
    Api,
    api::{Patch, PatchParams, PostParams},
};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tenon_api::{
    Condition, Conditions, Labels, NodeClaim, NodeClaimStatus, NodePool, NodePoolStatus, PlanRecord,
    names::{self, annotation, condition},
};
use tenon_cloud::Write;

use super::raw::{Kind, RawObject};
use crate::{
    Context, Error, Result,
    events::Subject,
    index::{Index, Indexed, NodeInfo},
};

const ATTEMPTS: usize = 8;
const READ_BACK_RETRY: Duration = Duration::from_secs(2);

/// The index's form of an object that Tenon edits.
trait Editable: Clone + PartialEq {
    type Object: Indexed;
    fn cached<'a>(index: &'a Index, name: &str) -> Option<&'a Arc<Self>>;
    /// The fields that may change, and the resource version, as they are on the wire.
    fn fields(&self) -> Value;
}

impl Editable for NodeClaim {
    type Object = Self;

    fn cached<'a>(index: &'a Index, name: &str) -> Option<&'a Arc<Self>> {
        index.claim(name)
    }

    fn fields(&self) -> Value {
        json!({"metadata": self.metadata, "status": self.status})
    }
}

impl Editable for NodePool {
    type Object = Self;

    fn cached<'a>(index: &'a Index, name: &str) -> Option<&'a Arc<Self>> {
        index.pool(name)
    }

    fn fields(&self) -> Value {
        json!({"metadata": self.metadata, "status": self.status})
    }
}

impl Editable for NodeInfo {
    type Object = Node;

    fn cached<'a>(index: &'a Index, name: &str) -> Option<&'a Arc<Self>> {
        index.node(name)
    }

    fn fields(&self) -> Value {
        let metadata = json!({
            "resourceVersion": self.resource_version,
            "labels": self.labels,
            "finalizers": self.finalizers,
            "ownerReferences": self.owners,
        });
        json!({"metadata": metadata, "spec": {"taints": self.taints}})
    }
}

/// The JSON merge patch that turns `old` into `new`.
fn merge_patch(old: &Value, new: &Value) -> Value {
    let (Value::Object(old), Value::Object(new)) = (old, new) else { return new.clone() };
    let removed = old.keys().filter(|key| !new.contains_key(*key)).map(|key| (key.clone(), Value::Null));
    let changed = new.iter().filter(|(key, value)| old.get(*key) != Some(value));
    let changed =
        changed.map(|(key, value)| (key.clone(), merge_patch(old.get(key).unwrap_or(&Value::Null), value)));
    Value::Object(removed.chain(changed).collect::<Map<_, _>>())
}

/// The paths of a patch. A policy that refuses one change to an object may allow another.
fn changed_fields(patch: &Value) -> String {
    let fields = patch.as_object().into_iter().flatten();
    fields.map(|(key, value)| format!("{key}({})", changed_fields(value))).collect()
}

enum Part<'a> {
    Status,
    /// With annotations to add, which the index does not keep for nodes.
    Main(&'a Labels),
}

const MAIN: Part = Part::Main(&Labels::new());

impl Context {
    /// The object before and after, or `None` if it is gone.
    async fn edit<K: Editable>(
        &self,
        name: &str,
        part: Part<'_>,
        change: &(dyn Fn(&mut K) + Sync),
    ) -> Result<Option<(Arc<K>, K)>> {
        let kind = Kind::of::<K::Object>();
        let mut turn = None;
        for _ in 0..=ATTEMPTS {
            let Some(old) = K::cached(&self.index(), name).cloned() else { return Ok(None) };
            let mut new = K::clone(&old);
            change(&mut new);
            if new == *old {
                return Ok(Some((old, new)));
            }
            if turn.is_none() {
                // The object may change during the wait.
                drop((old, new));
                turn = Some(self.client.edits.acquire().await);
                continue;
            }
            let reply = self.patch(&kind, name, &part, old.fields(), new.fields()).await;
            if reply.as_ref().is_err_and(Error::is_unanswered) {
                self.read_back(&kind.api(self), name)
                    .await
                    .iter()
                    .for_each(|latest| self.show::<K>(name, latest));
            }
            let Some((latest, is_done)) = reply? else { return Ok(None) };
            self.show::<K>(name, &latest);
            if is_done {
                return Ok(Some((old, new)));
            }
        }
        Err(Error::Contended)
    }

    /// The latest object, unless it is gone, and whether the patch went in or met a conflict.
    async fn patch(
        &self,
        kind: &Kind,
        name: &str,
        part: &Part<'_>,
        old: Value,
        new: Value,
    ) -> Result<Option<(RawObject, bool)>> {
        let api = kind.api(self);
        let params = PatchParams { field_manager: Some(names::MANAGER.to_owned()), ..PatchParams::default() };
        let mut patch = merge_patch(&old, &new);
        patch["metadata"]["resourceVersion"] = old["metadata"]["resourceVersion"].clone();
        let what = (&kind.resource.kind, name, changed_fields(&patch));
        let reply = match part {
            Part::Status => {
                self.client
                    .change(Write::Upkeep, what, api.patch_status(name, &params, &Patch::Merge(patch)))
                    .await
            }
            Part::Main(annotations) => {
                for (key, value) in *annotations {
                    patch["metadata"]["annotations"][key] = value.as_str().into();
                }
                self.client.change(Write::Upkeep, what, api.patch(name, &params, &Patch::Merge(patch))).await
            }
        };
        match reply {
            Ok(object) => Ok(Some((object, true))),
            Err(error) if error.code() == Some(409) => {
                Ok(self.client.read(api.get_opt(name)).await?.map(|latest| (latest, false)))
            }
            Err(error) if error.code() == Some(404) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// What became of a write that got no answer. A watch that is cut off as well would not show it,
    /// and the next decision would spend the same money or budget again. So this waits out an outage,
    /// in which nothing can be decided anyway; a long one ends the Lease, and with it the process.
    async fn read_back<K: Clone + DeserializeOwned + Debug>(&self, api: &Api<K>, name: &str) -> Option<K> {
        loop {
            match self.client.read(api.get_opt(name)).await {
                Err(error) if error.is_unanswered() => tokio::time::sleep(READ_BACK_RETRY).await,
                answer => return answer.ok().flatten(),
            }
        }
    }

    /// Puts a reply in the index, unless the watch has seen the object go meanwhile.
    fn show<K: Editable>(&self, name: &str, latest: &RawObject) {
        Kind::of::<K::Object>().store(self, latest, &|index| K::cached(index, name).is_some());
    }

    /// Edits a claim's metadata. Here and below, the result says whether the object still exists.
    pub async fn edit_claim(&self, name: &str, change: impl Fn(&mut NodeClaim) + Sync) -> Result<bool> {
        Ok(self.edit(name, MAIN, &change).await?.is_some())
    }

    pub async fn edit_plan(&self, claim: &str, change: impl Fn(&mut PlanRecord) + Sync) -> Result<bool> {
        self.edit_claim(claim, |claim| {
            let mut plan = claim.plan();
            change(&mut plan);
            if plan != claim.plan() {
                claim
                    .metadata
                    .annotations
                    .get_or_insert_default()
                    .insert(annotation::PLAN.into(), plan.to_json());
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
        let Some((old, new)) = self.edit(name, Part::Status, &change).await? else { return Ok(false) };
        self.events.transitions(new.reference(), old.conditions(), new.conditions());
        self.metrics.claim_changed(old.conditions(), new.conditions());
        Ok(true)
    }

    pub async fn set_claim_condition(&self, claim: &NodeClaim, condition: Condition) -> Result<bool> {
        self.edit_claim_status(claim.name(), |status| set(&mut status.conditions, claim, condition.clone()))
            .await
    }

    /// Edits a pool's metadata.
    pub async fn edit_pool(&self, name: &str, change: impl Fn(&mut NodePool) + Sync) -> Result<bool> {
        Ok(self.edit(name, MAIN, &change).await?.is_some())
    }

    /// Edits a pool's status, and publishes each transition as an event.
    pub async fn edit_pool_status(
        &self,
        name: &str,
        change: impl Fn(&mut NodePoolStatus) + Sync,
    ) -> Result<bool> {
        let change = |pool: &mut NodePool| change(pool.status.get_or_insert_default());
        let Some((old, new)) = self.edit(name, Part::Status, &change).await? else { return Ok(false) };
        self.events.transitions(new.reference(), old.conditions(), new.conditions());
        self.metrics.pool_changed(old.conditions(), new.conditions());
        Ok(true)
    }

    /// Edits a node's labels, taints, finalizers and owners. Call it only on a node that is Tenon's.
    pub async fn edit_node(&self, name: &str, change: impl Fn(&mut NodeInfo) + Sync) -> Result<bool> {
        Ok(self.edit(name, MAIN, &change).await?.is_some())
    }

    /// As [`Context::edit_node`]. The annotations go with the change, if there is one.
    pub async fn edit_node_and_annotate(
        &self,
        name: &str,
        annotations: &Labels,
        change: impl Fn(&mut NodeInfo) + Sync,
    ) -> Result<bool> {
        Ok(self.edit(name, Part::Main(annotations), &change).await?.is_some())
    }

    /// Changes the status of an object that the index does not edit. Returns whether that was written.
    pub(crate) async fn write_status<K: Indexed, S: serde::Serialize>(
        &self,
        api: &Api<K>,
        object: &K,
        old: &S,
        new: &S,
    ) -> Result<bool> {
        let (old, new, metadata) = (json!(old), json!(new), object.meta());
        if old == new {
            return Ok(false);
        }
        let version = json!({"resourceVersion": metadata.resource_version});
        let patch = Patch::Merge(json!({"metadata": version, "status": merge_patch(&old, &new)}));
        let (name, params) = (metadata.name.as_deref().unwrap_or_default(), PatchParams::default());
        match self.client.change(Write::Upkeep, &metadata.uid, api.patch_status(name, &params, &patch)).await
        {
            // The watch is about to bring the newer object, or its deletion.
            Err(error) if matches!(error.code(), Some(404 | 409)) => Ok(false),
            reply => reply.map(|_| true),
        }
    }

    /// Stores a new claim, which then counts as capacity in every snapshot.
    pub async fn post_claim(&self, claim: &NodeClaim) -> Result<NodeClaim> {
        let api = Api::<NodeClaim>::all(self.client.kube());
        let params = PostParams { field_manager: Some(names::MANAGER.to_owned()), dry_run: false };
        let created = match self.client.write(Write::Claim, api.create(&params, claim)).await {
            Err(error) if error.is_unanswered() => self.read_back(&api, claim.name()).await.ok_or(error)?,
            reply => reply?,
        };
        self.metrics.claim_created(self, &created);
        // A claim has no quantity that was not read on the way here.
        let _ = self.update(|index| index.apply(created.clone()));
        Ok(created)
    }

    /// Deletes a claim, which drains its node and removes its machine.
    pub async fn delete_claim(&self, claim: &NodeClaim) -> Result<()> {
        // If someone has stripped its finalizer, the claim would vanish and leave its VM to the sweep.
        if claim.deleted_at().is_none()
            && !claim.metadata.finalizers.iter().flatten().any(|it| it == names::FINALIZER)
        {
            self.gate.check(Write::Removal)?;
            self.edit_claim(claim.name(), |claim| {
                if claim.deleted_at().is_none() {
                    add_finalizer(claim.metadata.finalizers.get_or_insert_default())
                }
            })
            .await?;
        }
        let latest = self.delete_object(&Kind::of::<NodeClaim>(), claim.name(), claim.uid()).await?;
        latest.iter().for_each(|latest| self.show::<NodeClaim>(claim.name(), latest));
        Ok(())
    }

    pub async fn delete_node(&self, node: &NodeInfo) -> Result<()> {
        let latest = self.delete_object(&Kind::of::<Node>(), &node.name, &node.uid).await?;
        latest.iter().for_each(|latest| self.show::<NodeInfo>(&node.name, latest));
        Ok(())
    }
}

/// Sets a condition that describes `object` as it is now.
pub fn set(conditions: &mut Conditions, object: &impl kube::Resource, condition: Condition) {
    conditions.set(condition, object.meta().generation, tenon_runtime::now());
}

pub fn add_finalizer(finalizers: &mut Vec<String>) {
    if !finalizers.iter().any(|finalizer| finalizer == names::FINALIZER) {
        finalizers.push(names::FINALIZER.to_owned());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_holds_only_what_changed() {
        let old = json!({"labels": {"kept": "1", "gone": "2"}, "taints": [1], "same": {"a": 1}});
        let new = json!({"labels": {"kept": "1", "new": "3"}, "taints": [], "same": {"a": 1}});
        assert_eq!(merge_patch(&old, &new), json!({"labels": {"gone": null, "new": "3"}, "taints": []}));
    }
}
