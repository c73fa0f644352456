//! Runs pods: admission, start, readiness, completion and deletion.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{DeleteParams, Preconditions};
use kube::core::Request;
use kube::runtime::watcher;
use kube::{Api, Resource, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::pod_model::BoundPod;
use super::quantity::Amounts;
use super::{Fleet, Host, HostState, RETRY, Room, follow, status_code};
use crate::NodeHealth;
use crate::support::{now, spawn_until};

/// What a pod's task does after a step, unless the pod or its node changes first.
enum Next {
    Wait,
    WakeAt(Timestamp),
    End,
}

/// One pod's life on its node.
struct Runner {
    fleet: Arc<Fleet>,
    host: Arc<Host>,
    started: Option<Timestamp>,
    stopping_since: Option<Timestamp>,
    /// The version of the pod that the last report answered, and the readiness in that report.
    reported: Option<(Option<String>, bool)>,
}

impl Fleet {
    pub(super) async fn watch_pods(self: Arc<Self>) {
        let mut running: HashMap<String, (Arc<Host>, watch::Sender<Arc<BoundPod>>)> = HashMap::new();
        let bound = watcher::Config::default().fields("spec.nodeName!=");
        // Room is freed here, in the order of events, so a successor is never refused for its predecessor.
        follow(Api::<BoundPod>::all(self.client.clone()), bound, |uid, pod| {
            let Some(mut pod) = pod else {
                if let Some((host, _)) = running.remove(uid) {
                    host.room.lock().pods.remove(uid);
                }
                return;
            };
            pod.metadata.managed_fields = None;
            let pod = Arc::new(pod);
            let (host, updates) = running.entry(uid.to_owned()).or_insert_with(|| {
                let host = self.host(&pod.spec.node_name);
                host.room.lock().pods.insert(uid.to_owned(), None);
                let (updates, pods) = watch::channel(pod.clone());
                let runner = Runner {
                    fleet: self.clone(),
                    host: host.clone(),
                    started: None,
                    stopping_since: None,
                    reported: None,
                };
                spawn_until(&self.stop, runner.run(pods));
                (host, updates)
            });
            if pod.is_finished() {
                host.room.lock().pods.remove(uid);
            }
            updates.send_replace(pod);
        })
        .await;
    }
}

impl Room {
    /// Takes room for a pod, or names the resource that is short.
    fn admit(&mut self, uid: &str, requests: &Amounts) -> Result<(), String> {
        for (resource, wanted) in requests.iter().filter(|(_, wanted)| **wanted > 0) {
            let others = self.pods.iter().filter(|(other, _)| *other != uid);
            let used: i128 = others.filter_map(|(_, admitted)| admitted.as_ref()?.get(resource)).sum();
            if used + wanted > self.allocatable.get(resource).copied().unwrap_or(0) {
                return Err(resource.clone());
            }
        }
        self.pods.entry(uid.to_owned()).and_modify(|admitted| *admitted = Some(requests.clone()));
        Ok(())
    }
}

impl Runner {
    async fn run(mut self, mut pods: watch::Receiver<Arc<BoundPod>>) {
        let mut states = self.host.state.subscribe();
        loop {
            let (pod, state) = (pods.borrow_and_update().clone(), *states.borrow_and_update());
            let pause = match Box::pin(self.step(&pod, state)).await {
                Ok(Next::End) => return,
                Ok(Next::Wait) => Duration::MAX,
                Ok(Next::WakeAt(time)) => {
                    time.duration_since(Timestamp::now()).try_into().unwrap_or_default()
                }
                Err(_) => RETRY,
            };
            tokio::select! {
                changed = pods.changed() => if changed.is_err() { return },
                _ = states.changed() => {}
                () = tokio::time::sleep(pause) => {}
            }
        }
    }

    async fn step(&mut self, pod: &BoundPod, state: HostState) -> Result<Next> {
        if state.gone && state.simulated {
            // The control plane would do this too, but a minute later.
            return self.remove(pod).await;
        }
        match (state.health, &pod.metadata.deletion_timestamp) {
            (None | Some(NodeHealth::Unreachable), _) => Ok(Next::Wait),
            (Some(_), Some(deadline)) => {
                let since = *self.stopping_since.get_or_insert_with(Timestamp::now);
                let end = (since + pod.stop_time()).min(deadline.0);
                let runs = self.started.is_some() && !pod.is_finished();
                if runs && Timestamp::now() < end { Ok(Next::WakeAt(end)) } else { self.remove(pod).await }
            }
            (Some(NodeHealth::Ready), None) if !pod.is_finished() => self.keep_running(pod, state).await,
            (Some(_), None) => Ok(Next::Wait),
        }
    }

    async fn keep_running(&mut self, pod: &BoundPod, state: HostState) -> Result<Next> {
        if self.started.is_none() {
            if let Some(resource) = self.shortage(pod).await? {
                let message = format!("Pod was rejected: Node didn't have enough resource: {resource}");
                let reason = format!("OutOf{resource}");
                let status =
                    json!({"phase": "Failed", "reason": reason, "message": message, "startTime": now()});
                return self.report(pod, status).await.map(|()| Next::Wait);
            }
            if !self.fleet.volumes_attached(pod).await? {
                return Ok(Next::WakeAt(Timestamp::now() + RETRY));
            }
        }
        let now = Timestamp::now();
        let started = *self.started.get_or_insert(now);
        let (ready_at, ends_at) = (started + pod.ready_after(), pod.run_for().map(|time| started + time));
        if ends_at.is_some_and(|end| end <= now) {
            return self.report_phase(pod, "Succeeded", false).await.map(|()| Next::Wait);
        }
        let ready = ready_at <= now && pod.can_be_ready() && !state.unready_pods;
        let report = Some((pod.resource_version(), ready));
        if (pod.status.phase != "Running" || pod.has_condition("Ready") != ready) && self.reported != report {
            self.report_phase(pod, "Running", ready).await?;
            self.reported = report;
        }
        let wake = ends_at.into_iter().chain([ready_at]).filter(|time| *time > now).min();
        Ok(wake.map_or(Next::Wait, Next::WakeAt))
    }

    /// Admits the pod, or names the resource that its node lacks.
    async fn shortage(&self, pod: &BoundPod) -> Result<Option<String>> {
        let (uid, requests) = (pod.uid().unwrap_or_default(), pod.requests());
        if self.host.room.lock().admit(&uid, &requests).is_ok() {
            return Ok(None);
        }
        // The scheduler may have seen a newer Node than the watch has.
        self.host.observe(&Api::<Node>::all(self.fleet.client.clone()).get(&pod.spec.node_name).await?);
        Ok(self.host.room.lock().admit(&uid, &requests).err())
    }

    async fn report_phase(&self, pod: &BoundPod, phase: &str, ready: bool) -> Result<()> {
        let mut status = status(pod, phase, ready, self.started.unwrap_or_else(Timestamp::now));
        // A pod that was created with its node's name has had no scheduler to say this.
        if let Some(conditions) =
            status["conditions"].as_array_mut().filter(|_| !pod.has_condition("PodScheduled"))
        {
            conditions.push(json!({"type": "PodScheduled", "status": "True", "lastTransitionTime": now()}));
        }
        self.report(pod, status).await
    }

    async fn report(&self, pod: &BoundPod, status: Value) -> Result<()> {
        let patch = json!({"metadata": {"uid": pod.uid()}, "status": status});
        let path = format!("{}/status", pod.name_any());
        Ok(self.fleet.patch::<Pod>(pod.metadata.namespace.as_deref(), &path, &patch).await?)
    }

    async fn remove(&self, pod: &BoundPod) -> Result<Next> {
        // A kubelet reports that a pod has ended before it removes the pod.
        if !pod.is_finished() {
            self.report_phase(pod, "Failed", false).await?;
        }
        let this_pod = Preconditions { uid: pod.uid(), resource_version: None };
        let params = DeleteParams::default().grace_period(0).preconditions(this_pod);
        let request = Request::new(Pod::url_path(&(), pod.metadata.namespace.as_deref()))
            .delete(&pod.name_any(), &params)?;
        let _permit = self.fleet.writers.acquire().await;
        match self.fleet.client.request_text(request).await {
            Err(error) if !matches!(status_code(&error), Some(404 | 409)) => Err(error.into()),
            _ => Ok(Next::End),
        }
    }
}

/// The status that a kubelet reports for a pod.
pub fn status(pod: &BoundPod, phase: &str, ready: bool, started: Timestamp) -> Value {
    let (started, time) = (format!("{started:.0}"), now());
    let state = match phase {
        "Running" => json!({"running": {"startedAt": started}}),
        "Succeeded" => json!({"terminated": {"exitCode": 0, "reason": "Completed", "finishedAt": time}}),
        _ => json!({"terminated": {"exitCode": 143, "reason": "Error", "finishedAt": time}}),
    };
    let runs = phase == "Running";
    let containers = pod.spec.containers.iter().map(|it| {
        json!({
            "name": it.name, "image": it.image, "imageID": "", "ready": ready, "started": runs, "restartCount": 0,
            "state": state,
        })
    });
    let completed = (phase == "Succeeded").then_some("PodCompleted");
    let ended = completed.or((phase == "Failed").then_some("PodFailed"));
    let condition = |kind: &str, holds: bool, reason: Option<&str>, since: &str| {
        let mut condition = json!({"type": kind, "status": if holds { "True" } else { "False" }, "lastTransitionTime": since});
        if let Some(reason) = reason {
            condition["reason"] = reason.into();
        }
        condition
    };
    json!({
        "phase": phase,
        "startTime": started,
        "containerStatuses": containers.collect::<Vec<_>>(),
        "conditions": [
            condition("PodReadyToStartContainers", runs, None, if runs { &started } else { &time }),
            condition("Initialized", true, completed, &started),
            condition("ContainersReady", ready, ended, &time),
            condition("Ready", ready, ended, &time),
        ],
    })
}
