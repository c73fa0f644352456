//! Reads that go to the API server and not to the index. A watch that lags reports no error, so these come before
//! each step that cannot be undone.

use std::{fmt::Debug, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1 as core;
use kube::{Resource, api::ListParams};
use serde::de::DeserializeOwned;
use tenon_planner::Pod;
use tenon_runtime::{Api, Client, Result};
use tenon_state::Indexed;

use crate::{
    events::Recorder,
    raw::{Kind, RawObject},
    store::Store,
};

const READ_BACK_RETRY: Duration = Duration::from_secs(2);

pub struct Reader {
    client: Client,
    pub store: Arc<Store>,
    pub events: Arc<Recorder>,
}

/// A node's unfinished pods.
#[derive(Clone, Debug)]
pub enum LivePods {
    All(Vec<Arc<Pod>>),
    /// The `namespace/name` of a pod that cannot be read.
    Unreadable(String),
}

impl Reader {
    pub fn new(client: Client, store: Arc<Store>, events: Arc<Recorder>) -> Self {
        Self { client, store, events }
    }

    /// Puts an object in the index as it is now, and says whether it exists.
    pub async fn refresh<K: Indexed>(&self, name: &str) -> Result<bool> {
        let kind = Kind::of::<K>();
        let object = kind.api(&self.client).get_opt(name).await?;
        object.iter().for_each(|object| self.store_unless_deleted(&kind, object));
        Ok(object.is_some())
    }

    /// As [`Reader::refresh`], for every object of a kind. Returns how many there are.
    pub async fn refresh_all<K: Indexed>(&self) -> Result<usize> {
        let (kind, mut count) = (Kind::of::<K>(), 0);
        let store = |object| {
            self.store_unless_deleted(&kind, &object);
            count += 1;
        };
        match kind.api(&self.client).for_each(store).await {
            // Its CRD is not installed.
            Err(error) if error.code() == Some(404) => Ok(0),
            outcome => outcome.map(|()| count),
        }
    }

    /// The watch may have seen a deleted object go by now, and it must not come back.
    fn store_unless_deleted(&self, kind: &Kind, object: &RawObject) {
        if object.meta().deletion_timestamp.is_none() {
            kind.store(&self.store, &self.events, object, &|_| true);
        }
    }

    pub async fn exists<K: Indexed>(&self, name: &str) -> Result<bool> {
        Ok(Kind::of::<K>().api(&self.client).get_opt(name).await?.is_some())
    }

    pub async fn pods_on(&self, node: &str) -> Result<LivePods> {
        let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
        let listed = Kind::of::<core::Pod>().api(&self.client).list(&on_node).await?;
        let unfinished = listed
            .items
            .iter()
            .map(RawObject::to_pod)
            .filter(|pod| !pod.as_ref().is_ok_and(Pod::is_finished));
        let pods: Result<_, _> = unfinished.map(|pod| pod.map(Arc::new)).collect();
        Ok(pods.map_or_else(LivePods::Unreadable, LivePods::All))
    }
}

/// Reads an object after a write to it got no answer. The watch may be cut off as well, and the next decision
/// would then spend the same money or budget again. So this waits out an outage, in which nothing can be decided
/// anyway; a long one ends the Lease, and with it the process.
pub async fn read_back<K: Clone + DeserializeOwned + Debug>(api: &Api<K>, name: &str) -> Option<K> {
    loop {
        match api.get_opt(name).await {
            Err(error) if error.is_unanswered() => tokio::time::sleep(READ_BACK_RETRY).await,
            answer => return answer.ok().flatten(),
        }
    }
}
