//! Everything outside Tenon: the cluster, the faults in force, and those who watch.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use tenon_runtime::now;
use tenon_sandbox::LoggedRequest;

use crate::{
    auditor::Auditor,
    kube::{Kind, Objects, Store},
    model::kubelet::Kubelet,
    replica::Replicas,
    scenario::{Fault, Setup},
    trace::Trace,
};

type Observer = Box<dyn FnMut(&Objects) + Send>;

pub(crate) struct World {
    pub store: Store,
    pub kubernetes_version: String,
    pub kubelets: BTreeMap<String, Kubelet>,
    /// Each with its end.
    pub faults: Vec<(Fault, Timestamp)>,
    pub replicas: Replicas,
    /// How far every watch is behind, without any fault.
    pub usual_lag: Duration,
    /// The longest time from a node's registration until it is Ready.
    pub node_startup: Duration,
    pub memory_overhead_percent: u8,
    pub auditor: Auditor,
    pub observers: Vec<Observer>,
    pub trace: Trace,
    pub is_audited: bool,
    /// For a run that is not audited.
    pub counts: Counts,
}

#[derive(Default)]
pub(crate) struct Counts {
    pub evictions: usize,
    pub vms_bought: usize,
}

/// There is one thread. The lock is for `kube::Client`, which wants a service that could be sent to another.
#[derive(Clone)]
pub(crate) struct Shared(Arc<Mutex<World>>);

impl Shared {
    pub fn new(setup: &Setup) -> Self {
        Self(Arc::new(Mutex::new(World {
            store: Store::default(),
            kubernetes_version: setup.kubernetes_version.clone(),
            kubelets: BTreeMap::new(),
            faults: Vec::new(),
            replicas: Replicas::default(),
            usual_lag: setup.watch_lag,
            node_startup: setup.node_startup,
            memory_overhead_percent: setup.memory_overhead_percent,
            auditor: Auditor::new(setup),
            observers: Vec::new(),
            trace: Trace::new(setup.is_audited),
            is_audited: setup.is_audited,
            counts: Counts::default(),
        })))
    }

    /// Acts on the world, and then shows the auditor what changed.
    pub fn with<T>(&self, act: impl FnOnce(&mut World) -> T) -> T {
        let world = &mut *self.0.lock();
        let result = act(world);
        let is_audited = world.is_audited;
        for change in std::mem::take(&mut world.store.unseen).into_iter().filter(|_| is_audited) {
            let (kind, name) = (change.object.kind, &change.object.name);
            let new = (change.verb != "DELETED").then(|| change.object.clone());
            world.trace.change(world.auditor.objects().get(kind, name).map(Arc::as_ref), new.as_deref());
            world.auditor.saw_object(kind, name, new);
            world.observers.iter_mut().for_each(|observer| observer(world.auditor.objects()));
        }
        result
    }
}

impl World {
    pub fn faults(&self) -> impl Iterator<Item = &Fault> {
        self.faults.iter().map(|(fault, _)| fault)
    }

    /// Makes every watch and model look again, after a change that is in no object.
    pub fn wake_all(&mut self) {
        for kind in Kind::ALL {
            self.store.log(kind).latest.send_modify(|_| {});
        }
    }

    /// A write of the controller's, to Kubernetes or to Azure.
    pub fn saw_write(&mut self, write: &LoggedRequest) {
        if self.is_audited {
            self.trace.write(write);
            self.auditor.saw_write(write);
        } else {
            self.counts.evictions += usize::from(write.name() == "eviction" && write.status == 201);
            self.counts.vms_bought += usize::from(write.bought_vm());
        }
    }
}

pub(crate) async fn sleep_until(time: Timestamp) {
    tokio::time::sleep(time.duration_since(now()).try_into().unwrap_or_default()).await;
}
