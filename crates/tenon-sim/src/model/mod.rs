//! Models of Kubernetes' own controllers. Each looks at all of its objects, a moment after one changes.

mod admission;
pub(crate) mod agent;
pub(crate) mod budgets;
mod devices;
mod garbage;
pub(crate) mod kubelet;
mod node_lifecycle;
pub(crate) mod placement;
mod queue;
mod scheduler;
pub(crate) mod volumes;
mod workloads;

use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};
use tenon_runtime::now;
use tokio::task::JoinSet;

use crate::{
    kube::{Kind, Object},
    world::{Shared, World, sleep_until},
};

/// When a model must look again even if nothing changes.
#[derive(Default)]
pub(crate) struct Alarm(Option<Timestamp>);

impl Alarm {
    /// Whether `time` has come. If not, the alarm rings then.
    pub fn is_due(&mut self, time: Timestamp) -> bool {
        let is_due = time <= now();
        if !is_due {
            self.0 = Some(self.0.map_or(time, |earlier| earlier.min(time)));
        }
        is_due
    }
}

/// The models run until the result is dropped. One ends only by a panic.
pub(crate) fn start(world: &Shared) -> JoinSet<()> {
    use Kind::*;
    let mut models = JoinSet::new();
    let mut scheduler = scheduler::Scheduler::default();
    models.spawn(run(world, &[Pod, Node, ResourceSlice], move |world, alarm| scheduler.step(world, alarm)));
    models.spawn(run(world, &[Pod, Node, Deployment, StatefulSet, DaemonSet, Job], |world, _| {
        workloads::step(world)
    }));
    models.spawn(run(world, &[Pod, PodDisruptionBudget, Deployment, StatefulSet], |world, _| {
        budgets::step(world)
    }));
    let mut pods = kubelet::Pods::default();
    models.spawn(run(world, &[Pod, Node, VolumeAttachment], move |world, alarm| pods.step(world, alarm)));
    models.spawn(run(world, &[Node], kubelet::report_nodes));
    let mut lifecycle = node_lifecycle::NodeLifecycle::default();
    models.spawn(run(world, &[Pod, Node], move |world, alarm| lifecycle.step(world, alarm)));
    models.spawn(run(world, &[Pod, Node], volumes::attach));
    models.spawn(run(world, &[NodePool, NodeClaim, Node, Job], |world, _| garbage::step(world)));
    models.spawn(run(world, &[Pod, ResourceClaimTemplate], |world, _| devices::make_claims(world)));
    models.spawn(run(world, &[Node, DeviceClass], devices::publish_slices));
    models.spawn(run(world, &[Job, ProvisioningRequest], |world, _| queue::step(world)));
    models
}

fn run<F: FnMut(&mut World, &mut Alarm)>(
    world: &Shared,
    kinds: &[Kind],
    mut step: F,
) -> impl Future<Output = ()> + use<F> {
    let world = world.clone();
    let mut changes: Vec<_> =
        world.with(|it| kinds.iter().map(|kind| it.store.log(*kind).latest.subscribe()).collect());
    async move {
        loop {
            // The models' order is not fixed, and Tenon can act between any two.
            tokio::time::sleep(Duration::from_millis(fastrand::u64(5..250))).await;
            changes.iter_mut().for_each(tokio::sync::watch::Receiver::mark_unchanged);
            let mut alarm = Alarm::default();
            world.with(|world| step(world, &mut alarm));
            let changed = futures::future::select_all(changes.iter_mut().map(|it| Box::pin(it.changed())));
            tokio::select! {
                _ = changed => {}
                () = sleep_until(alarm.0.unwrap_or_default()), if alarm.0.is_some() => {}
            }
        }
    }
}

fn set_condition(object: &mut Value, kind: &str, status: &str, reason: &str) {
    let mut all = object["status"]["conditions"].as_array().cloned().unwrap_or_default();
    if !all.iter().any(|it| it["type"] == kind && it["status"] == status) {
        all.retain(|it| it["type"] != kind);
        all.push(json!({"type": kind, "status": status, "reason": reason, "lastTransitionTime": format!("{:.0}", now())}));
        object["status"]["conditions"] = all.into();
    }
}

/// Removes a node's taints whose keys `is_dropped` accepts, and adds `more`.
fn replace_taints(node: &mut Value, is_dropped: impl Fn(&str) -> bool, more: Vec<Value>) {
    let mut taints = node["spec"]["taints"].as_array().cloned().unwrap_or_default();
    taints.retain(|taint| !is_dropped(taint["key"].as_str().unwrap_or_default()));
    taints.extend(more);
    node["spec"]["taints"] = taints.into();
}

/// The `ownerReferences` of what `owner` controls.
fn owned_by(owner: &Object) -> Value {
    json!([{"apiVersion": owner.kind.api_version(), "kind": owner.kind.name(), "name": owner.name, "uid": owner.uid(), "controller": true}])
}
