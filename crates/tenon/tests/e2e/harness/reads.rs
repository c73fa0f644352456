//! Reading the cluster, and the waits that most tests share.

use std::fmt::Debug;

use k8s_openapi::api::core::v1::{Event, Node, Pod};
use kube::{Api, Resource, ResourceExt, api::ListParams};
use serde::de::DeserializeOwned;
use serde_json::json;
use tenon_api::{NodeClaim, NodePool, names::condition};
use tenon_sim::{EventFilter, event};

use super::{Cluster, wait_for};

pub fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    pod.metadata.deletion_timestamp.is_none() && conditions.any(|c| c.type_ == "Ready" && c.status == "True")
}

pub fn node_name(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

impl Cluster {
    /// Waits out an API server that is restarting.
    pub async fn list<K>(&self, params: &ListParams) -> Vec<K>
    where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
    {
        wait_for("a listing", async || Api::<K>::all(self.client()).list(params).await).await.items
    }

    pub async fn claims(&self) -> Vec<NodeClaim> {
        self.list(&ListParams::default()).await
    }

    pub async fn nodes(&self) -> Vec<Node> {
        self.list(&ListParams::default()).await
    }

    pub async fn pool(&self, name: &str) -> NodePool {
        Api::all(self.client()).get(name).await.unwrap()
    }

    /// The pods with the label `app=<app>`, as [`super::objects`] makes them.
    pub async fn pods(&self, app: &str) -> Vec<Pod> {
        self.list(&ListParams::default().labels(&format!("app={app}"))).await
    }

    /// Tenon's events with this reason. kube-scheduler shares one with it.
    async fn read_events(&self, reason: &str) -> Vec<tenon_sim::Event> {
        let own = ListParams::default().fields(&format!("reason={reason},source=karpenter"));
        self.list::<Event>(&own).await.iter().map(|event| (&json!(event)).into()).collect()
    }

    /// `Kind/name: message` of each event with this reason.
    pub async fn events(&self, reason: &str) -> Vec<String> {
        let events = self.read_events(reason).await.into_iter();
        events.map(|event| format!("{}/{}: {}", event.kind, event.name, event.message)).collect()
    }

    /// Returns the first such event.
    pub async fn wait_for_match(&self, filter: EventFilter) -> tenon_sim::Event {
        wait_for(&format!("{filter:?}"), async || {
            let events = self.read_events(filter.reason()).await;
            events.iter().find(|event| filter.matches(event)).cloned().ok_or(events)
        })
        .await
    }

    /// Waits for an event on any object, whose message has the whole of a name or a code.
    pub async fn wait_for_event(&self, reason: &str, name: &str) {
        self.wait_for_match(event(reason).naming(name)).await;
    }

    /// Waits until an app has exactly `count` pods, all Ready.
    pub async fn wait_for_pods(&self, app: &str, count: usize) -> Vec<Pod> {
        wait_for(&format!("{count} ready pods of {app}"), async || {
            let pods = self.pods(app).await;
            let ready = pods.iter().filter(|pod| is_ready(pod)).count();
            if (ready, pods.len()) == (count, count) {
                Ok(pods)
            } else {
                Err(format!("{ready} of {}", pods.len()))
            }
        })
        .await
    }

    /// Waits until there are exactly `count` claims, all Ready and none being deleted.
    pub async fn wait_for_claims(&self, count: usize) -> Vec<NodeClaim> {
        wait_for(&format!("{count} ready claims"), async || {
            let claims = self.claims().await;
            let works = |claim: &NodeClaim| {
                claim.conditions().is_true(condition::READY) && claim.deleted_at().is_none()
            };
            let states: Vec<_> = claims.iter().map(|claim| (claim.name_any(), works(claim))).collect();
            if claims.len() == count && claims.iter().all(works) { Ok(claims) } else { Err(states) }
        })
        .await
    }

    /// Waits until no claim, Node of Tenon's, VM, NIC or disk is left.
    pub async fn wait_until_empty(&self) {
        wait_for("everything to be removed", async || {
            let nodes: Vec<Node> = self.list(&ListParams::default().labels("tenon.dev/azurenodeclass")).await;
            let resources = self.resources().await.unwrap();
            let counts = [
                self.claims().await.len(),
                nodes.len(),
                resources.vms.len(),
                resources.nics.len(),
                resources.disks.len(),
            ];
            if counts == [0; 5] {
                Ok(())
            } else {
                Err(format!("claims, nodes, VMs, NICs, disks: {counts:?}"))
            }
        })
        .await;
    }

    /// How many VMs Azure has accepted so far.
    pub async fn vms_bought(&self) -> usize {
        self.requests().await.unwrap().iter().filter(|request| request.bought_vm()).count()
    }
}
