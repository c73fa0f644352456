//! Watches a cluster from outside, and remembers the worst that it saw.

use std::{
    collections::BTreeMap,
    fmt::Debug,
    sync::{Arc, Mutex},
};

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    Api, Resource, ResourceExt,
    runtime::{WatchStreamExt, watcher},
};
use serde::de::DeserializeOwned;
use tenon_api::names::taint;
use tokio::task::JoinSet;

use super::{Cluster, is_ready, wait_until};

#[derive(Clone, Debug, Default)]
pub struct Seen {
    /// The most nodes that were tainted or being deleted at once.
    pub most_disrupted: usize,
    /// The fewest Ready pods that the app had.
    pub fewest_ready: Option<usize>,
    has_nodes: bool,
}

pub struct Witness {
    seen: Arc<Mutex<Seen>>,
    _watches: JoinSet<()>,
}

pub fn is_disrupted(node: &Node) -> bool {
    let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
    node.metadata.deletion_timestamp.is_some() || taints.any(|taint| taint.key == taint::DISRUPTED)
}

impl Witness {
    /// Watches every node, and the pods with the label `app=<app>`.
    pub async fn of(cluster: &Cluster, app: &str) -> Self {
        let (seen, mut watches) = (Arc::<Mutex<Seen>>::default(), JoinSet::new());
        watches.spawn(follow(Api::all(cluster.client()), String::new(), seen.clone(), |seen, nodes| {
            seen.has_nodes = true;
            let disrupted = nodes.values().filter(|node| is_disrupted(node)).count();
            seen.most_disrupted = seen.most_disrupted.max(disrupted);
        }));
        watches.spawn(follow::<Pod, _>(
            Api::all(cluster.client()),
            format!("app={app}"),
            seen.clone(),
            |seen, pods| {
                let ready = pods.values().filter(|pod| is_ready(pod)).count();
                seen.fewest_ready = Some(seen.fewest_ready.map_or(ready, |fewest| fewest.min(ready)));
            },
        ));
        let witness = Self { seen, _watches: watches };
        wait_until("the witness to list", async || {
            witness.seen().has_nodes && witness.seen().fewest_ready.is_some()
        })
        .await;
        witness
    }

    pub fn seen(&self) -> Seen {
        self.seen.lock().unwrap().clone()
    }
}

/// Calls `note` with all objects whenever one changes.
pub async fn follow<K, S>(
    api: Api<K>,
    labels: String,
    seen: Arc<Mutex<S>>,
    note: fn(&mut S, &BTreeMap<String, K>),
) where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let mut events = watcher(api, watcher::Config::default().labels(&labels)).default_backoff().boxed();
    let mut objects = BTreeMap::new();
    while let Some(event) = events.next().await {
        let is_whole = !matches!(event, Err(_) | Ok(watcher::Event::Init | watcher::Event::InitApply(_)));
        match event {
            Ok(watcher::Event::Init) => objects.clear(),
            Ok(watcher::Event::Apply(object) | watcher::Event::InitApply(object)) => {
                drop(objects.insert(object.name_any(), object))
            }
            Ok(watcher::Event::Delete(object)) => drop(objects.remove(&object.name_any())),
            Ok(watcher::Event::InitDone) | Err(_) => {}
        }
        if is_whole {
            note(&mut seen.lock().unwrap(), &objects);
        }
    }
}
