//! Simulated kubelets. They share one watch on pods, one on nodes, and one pool of connections.

mod gpus;
mod heartbeat;
mod join;
mod payload;
#[cfg(test)]
mod payload_tests;
mod pod_model;
mod pods;
mod quantity;
mod registration;
pub mod rules;
mod storage;

use std::collections::{HashMap, HashSet};
use std::fmt::Debug;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use kube::core::Request;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource, ResourceExt};
use parking_lot::Mutex;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;

use self::join::Cluster;
use self::quantity::Amounts;
use crate::cluster::ControlPlane;
use crate::support::spawn_until;
use crate::{DetachMode, NodeHealth, Switch};

/// A Node with this annotation gets a kubelet though it has no VM.
const ADOPT: (&str, &str) = ("kwok.x-k8s.io/node", "fake");
/// No pod becomes Ready on a Node with this label.
const UNREADY_PODS: (&str, &str) = ("sandbox.tenon.dev/pods", "unready");
const RETRY: Duration = Duration::from_millis(500);

pub(crate) struct Fleet {
    client: Client,
    cluster: Cluster,
    pub faults: Mutex<Faults>,
    hosts: Mutex<HashMap<String, Arc<Host>>>,
    /// The node and the volume of each attachment.
    attached: Mutex<HashSet<(String, String)>>,
    /// Bounds the writes in flight, and so the connections. Leases do not wait here.
    writers: Semaphore,
    joiners: Semaphore,
    stop: CancellationToken,
}

#[derive(Clone, Copy)]
pub(crate) struct Faults {
    pub gpus: Switch,
    pub memory_overhead_percent: u8,
    pub detach: (DetachMode, Duration),
}

/// A node name that a Node, a kubelet or a pod has mentioned.
#[derive(Default)]
struct Host {
    state: watch::Sender<HostState>,
    room: Mutex<Room>,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct HostState {
    /// Absent while no kubelet runs.
    health: Option<NodeHealth>,
    /// Whether a kubelet was ever started.
    simulated: bool,
    /// Whether the Node was deleted.
    gone: bool,
    unready_pods: bool,
    /// Whether the control plane has given up hearing from the kubelet.
    presumed_dead: bool,
}

#[derive(Default)]
struct Room {
    allocatable: Amounts,
    /// The requests of each unfinished pod by UID, once it is admitted.
    pods: HashMap<String, Option<Amounts>>,
}

impl Host {
    fn update(&self, change: impl FnOnce(&mut HostState)) {
        self.state.send_if_modified(|state| {
            let before = *state;
            change(state);
            before != *state
        });
    }

    fn observe(&self, node: &Node) {
        let status = node.status.as_ref();
        let allocatable = status.and_then(|status| status.allocatable.as_ref());
        self.room.lock().allocatable = allocatable.map(quantity::amounts).unwrap_or_default();
        let mut conditions = status.into_iter().flat_map(|status| status.conditions.iter().flatten());
        self.update(|state| {
            state.unready_pods = node.labels().get(UNREADY_PODS.0).is_some_and(|it| it == UNREADY_PODS.1);
            state.presumed_dead = conditions.any(|it| it.reason.as_deref() == Some(heartbeat::SILENT));
        });
    }
}

impl Fleet {
    pub async fn start(plane: &ControlPlane, stop: &CancellationToken) -> Result<Arc<Self>> {
        let fleet = Arc::new(Self {
            client: plane.client.clone(),
            cluster: Cluster {
                access: plane.access.clone(),
                pin: plane.authority.pin(),
                digests: plane.authority.digests(),
                version: plane.version().await?,
            },
            faults: Mutex::new(Faults {
                gpus: Switch::On,
                memory_overhead_percent: 5,
                detach: (DetachMode::Ok, Duration::ZERO),
            }),
            hosts: Mutex::default(),
            attached: Mutex::default(),
            writers: Semaphore::new(16),
            joiners: Semaphore::new(32),
            stop: stop.clone(),
        });
        spawn_until(stop, fleet.clone().watch_nodes());
        spawn_until(stop, fleet.clone().watch_pods());
        spawn_until(stop, fleet.clone().attach_volumes());
        spawn_until(stop, fleet.clone().provision_volumes());
        Ok(fleet)
    }

    pub async fn set_health(&self, node: &str, health: NodeHealth) -> Result<()> {
        let host = self.hosts.lock().get(node).filter(|host| host.state.borrow().health.is_some()).cloned();
        let host = host.with_context(|| format!("no simulated kubelet runs on a node named {node:?}"))?;
        host.update(|state| state.health = Some(health));
        Ok(self.report_health(node, health).await?)
    }

    fn host(&self, name: &str) -> Arc<Host> {
        self.hosts.lock().entry(name.to_owned()).or_default().clone()
    }

    async fn watch_nodes(self: Arc<Self>) {
        let mut names = HashMap::new();
        follow(Api::<Node>::all(self.client.clone()), watcher::Config::default(), |uid, node| {
            let Some(node) = node else {
                if let Some(host) = names.remove(uid).and_then(|name| self.hosts.lock().remove(&name)) {
                    host.update(|state| (state.gone, state.health) = (true, None));
                }
                return;
            };
            let host = self.host(&node.name_any());
            names.insert(uid.to_owned(), node.name_any());
            host.observe(&node);
            if node.annotations().get(ADOPT.0).is_some_and(|it| it == ADOPT.1)
                && !host.state.borrow().simulated
            {
                self.adopt(node);
            }
        })
        .await;
    }

    /// Sends a strategic merge patch, and does not parse the answer.
    async fn patch<K>(&self, namespace: Option<&str>, path: &str, patch: &Value) -> kube::Result<()>
    where
        K: Resource<DynamicType = ()>,
    {
        let request = Request::new(K::url_path(&(), namespace));
        let (params, patch) = (PatchParams::default(), Patch::Strategic(patch));
        let request = match path.split_once('/') {
            Some((name, subresource)) => request.patch_subresource(subresource, name, &params, &patch),
            None => request.patch(path, &params, &patch),
        };
        let request = request.map_err(kube::Error::BuildRequest)?;
        let _permit = self.writers.acquire().await;
        self.client.request_text(request).await.map(drop)
    }

    /// Creates an object, unless it exists.
    async fn create<K: Resource<DynamicType = ()>>(
        &self,
        namespace: Option<&str>,
        object: &Value,
    ) -> Result<()> {
        let request = Request::new(K::url_path(&(), namespace))
            .create(&Default::default(), object.to_string().into())?;
        let _permit = self.writers.acquire().await;
        match self.client.request::<IgnoredAny>(request).await {
            Err(error) if status_code(&error) != Some(409) => Err(error.into()),
            _ => Ok(()),
        }
    }
}

fn status_code(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}

/// Reports each object by UID when it changes, and with nothing when it is gone, even if that
/// happened while the watch was down.
async fn follow<K>(api: Api<K>, config: watcher::Config, mut changed: impl FnMut(&str, Option<K>))
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let (mut known, mut unlisted) = (HashSet::new(), HashSet::new());
    let mut events = pin!(watcher::watcher(api, config));
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => unlisted.clone_from(&known),
            Ok(Event::InitApply(object) | Event::Apply(object)) => {
                let uid = object.uid().unwrap_or_default();
                unlisted.remove(&uid);
                changed(&uid, Some(object));
                known.insert(uid);
            }
            Ok(Event::Delete(object)) => {
                let uid = object.uid().unwrap_or_default();
                known.remove(&uid);
                changed(&uid, None);
            }
            Ok(Event::InitDone) => {
                for uid in unlisted.drain() {
                    known.remove(&uid);
                    changed(&uid, None);
                }
            }
            Err(_) => tokio::time::sleep(RETRY).await,
        }
    }
}
