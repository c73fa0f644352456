//! Serves ProvisioningRequests: finds or buys room for all of a request's pods or for none, and books it for them.
//!
//! It also runs without its feature gate. It then sees no request, and so releases whatever is still booked.

mod decision;
mod fate;
mod handover;
mod progress;
mod purchase;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use kube::Resource;
use tenon_api::{
    Booking, Condition, NodeClaim, ProvisioningRequest, ProvisioningRequestStatus, Taint,
    names::{condition, taint},
};
use tenon_planner::{Options, Pod};
use tenon_runtime::{ReconcileErrors, Result, now, reconcile_span};
use tenon_state::{NodeInfo, SnapshotInputs};
use tokio::time::Instant;
use tracing::Instrument;

use self::{
    decision::{Booked, Circumstances, NO_ROOM, Step, View},
    fate::Fate,
    progress::Progress,
    purchase::Purchaser,
};
use crate::{
    brake::Brake,
    cluster::Cluster,
    events::{Event, Recorder},
    pacing::Passes,
    planning::Buyer,
    settings::Settings,
    writer::{PodWriter, Writer, set_condition},
};

const NAME: &str = "request";
/// How often a request without room is planned again.
const REPLAN: Duration = Duration::from_secs(10);

pub struct Controller {
    pub cluster: Arc<Cluster>,
    pub writer: Arc<Writer>,
    pub pods: Arc<PodWriter>,
    pub buyer: Arc<Buyer>,
    pub events: Arc<Recorder>,
    pub errors: ReconcileErrors,
    pub settings: Arc<Settings>,
    pub options: Options,
}

/// Of one request. Losing it costs a plan and a wait.
#[derive(Default)]
struct Memory {
    /// Since the last time that all were planned.
    is_planned: bool,
    admitted_at: Option<Timestamp>,
    /// The UIDs of the pods that were let in.
    admitted: HashSet<String>,
    /// The last attempt that was given up, even if the API server did not store that.
    abandoned: u32,
}

impl Controller {
    pub async fn run(self) {
        let (mut passes, mut memories) =
            (Passes::new(self.cluster.store.waker(|_| true)), HashMap::<String, Memory>::new());
        let mut planned_at = Instant::now();
        loop {
            let views = self.views();
            // All are planned in the same pass, so that room that has come free goes to the oldest.
            if planned_at.elapsed() >= REPLAN {
                planned_at = Instant::now();
                for memory in memories.values_mut() {
                    memory.is_planned = false;
                }
            }
            let mut earlier = std::mem::take(&mut memories);
            let is_braked = |view| self.brakes(view).iter().any(|it| it.launches_one_at_a_time(now()));
            let mut buying =
                views.iter().find(|(_, view)| view.is_buying(is_braked(view))).map(|(id, _)| id.as_str());
            for (id, view) in &views {
                let uid = view.request.metadata.uid.clone().unwrap_or_default();
                let mut memory = earlier.remove(&uid).unwrap_or_default();
                let outcome = self
                    .serve(id, view, &views, &mut buying, &mut memory)
                    .instrument(reconcile_span(NAME, id))
                    .await;
                outcome.unwrap_or_else(|error| self.errors.report(NAME, Some(id), &error));
                memories.insert(uid, memory);
            }
            let is_abandoned = |booking: &Booking| {
                memories.get(&booking.uid).is_some_and(|it| booking.attempt <= it.abandoned)
            };
            let fates = fate::fates(&self.cluster.index(), is_abandoned, &self.settings, now());
            for (claim, booking, fate) in
                fates.iter().filter(|(claim, ..)| self.cluster.manages(claim.class()))
            {
                let outcome = self.carry_out(claim, booking, fate).await;
                outcome.unwrap_or_else(|error| self.errors.report(NAME, Some(claim.name()), &error));
            }
            passes.rest().await;
        }
    }

    /// The requests that are not over, oldest first.
    fn views(&self) -> Vec<(String, View)> {
        let (index, no_labels) = (self.cluster.index(), BTreeMap::new());
        let mut views = Vec::new();
        for (id, request) in index.requests().in_order().into_iter().filter(|(_, it)| !it.is_over()) {
            let (gang, progress) = (index.requests().gang(request, index.admission()), Progress::of(request));
            let is_in_scope = |pod: &Pod| {
                self.cluster
                    .is_in_scope(pod, index.namespace_labels(&pod.shape.namespace).unwrap_or(&no_labels))
            };
            if gang.iter().flat_map(|gang| &gang.sets).any(|(pod, _)| !is_in_scope(pod)) {
                continue;
            }
            let is_own = |(_, it): &(_, &Booking)| {
                request.metadata.uid.as_ref() == Some(&it.uid) && it.attempt == progress.attempt
            };
            let booked = index.bookings().filter(is_own).map(|(claim, booking)| Booked {
                state: decision::state_of(&index, claim, self.settings.reserve_nodes),
                claim: claim.clone(),
                booking: booking.clone(),
            });
            let pods = request
                .conditions()
                .is_true(condition::PROVISIONED)
                .then(|| index.pods().filter(|pod| decision::is_member(request, pod)).cloned().collect());
            views.push((
                id.clone(),
                View {
                    request: request.clone(),
                    booked: booked.collect(),
                    pods: pods.unwrap_or_default(),
                    gang,
                    progress,
                },
            ));
        }
        views
    }

    fn brakes(&self, view: &View) -> Vec<Brake> {
        view.booked
            .iter()
            .filter_map(|it| Some(self.cluster.brake(&*self.cluster.pool_of(&it.claim)?, now())))
            .collect()
    }

    /// `buying` is the request whose purchase is not complete, if there is one.
    async fn serve<'a>(
        &self,
        id: &'a str,
        view: &View,
        all: &[(String, View)],
        buying: &mut Option<&'a str>,
        memory: &mut Memory,
    ) -> Result<()> {
        let brakes = self.brakes(view);
        let Settings { launch_timeout, registration_timeout, initialization_timeout, .. } = *self.settings;
        let known = Circumstances {
            timeout: launch_timeout
                .saturating_add(registration_timeout)
                .saturating_add(initialization_timeout),
            admitted_at: memory.admitted_at,
            admitted: memory.admitted.len(),
            failure: brakes.iter().find_map(|brake| brake.recent_failure(now())),
        };
        let Self { cluster, writer, buyer, options, settings, .. } = self;
        let purchaser =
            Purchaser { cluster, writer, buyer, options, taints_nodes: settings.reserve_nodes, id, view };
        let step = match decision::next(view, &known, now()) {
            // What was given back must not be bought again while the status still lacks that.
            Step::Plan | Step::Confirm if view.progress.attempt <= memory.abandoned => {
                view.without_room("Its status could not be written", now())
            }
            Step::Plan if view.progress.rounds == 0 && memory.is_planned => Step::Wait,
            Step::Plan => {
                memory.is_planned = true;
                let taken: Vec<_> =
                    all.iter().flat_map(|(_, other)| other.progress.other_nodes.keys()).collect();
                purchaser
                    .book(&taken, buying, async |condition, progress| {
                        self.report(&view.request, condition, progress).await
                    })
                    .await?
            }
            Step::Confirm => purchaser.confirm().await?,
            Step::Admit(pods) => {
                memory.admitted_at = Some(now());
                memory.admitted.extend(pods.iter().map(|(pod, _)| pod.uid.clone()));
                self.admit(view, &pods).await?
            }
            other => other,
        };
        let Step::Report(condition, progress) = step else { return Ok(()) };
        let outcome = self.report(&view.request, condition, &progress).await;
        // A status that cannot be written is no reason to go on paying for part of a gang.
        if outcome.is_err() && progress.attempt > view.progress.attempt {
            memory.abandoned = view.progress.attempt;
        }
        outcome.map(drop)
    }

    async fn admit(&self, view: &View, pods: &[(Arc<Pod>, String)]) -> Result<Step> {
        for (pod, claim_uid) in pods {
            match self.pods.tolerate_reservation(pod, claim_uid).await {
                Err(error) if PodWriter::is_refusal(&error) => {
                    return Ok(view.end_booking(
                        "PodIsNotPatched",
                        &format!(
                            "Its nodes are opened to all, since pod {} cannot be patched: {error}",
                            pod.name
                        ),
                    ));
                }
                outcome => outcome?,
            }
        }
        Ok(Step::Wait)
    }

    /// Returns whether the status now says so.
    async fn report(
        &self,
        request: &ProvisioningRequest,
        condition: Condition,
        progress: &Progress,
    ) -> Result<bool> {
        let old = request.status.clone().unwrap_or_default();
        let mut new =
            ProvisioningRequestStatus { provisioning_class_details: progress.to_details(), ..old.clone() };
        set_condition(&mut new.conditions, request, Condition::met(condition::ACCEPTED, "Tenon serves it"));
        if condition.kind == condition::FAILED {
            set_condition(
                &mut new.conditions,
                request,
                decision::not_yet(&condition.reason, &condition.message),
            );
        }
        set_condition(&mut new.conditions, request, condition.clone());
        let is_written = self.writer.write_request_status(request, &old, &new).await?;
        if is_written {
            let is_warning = condition.kind == condition::FAILED || condition.reason == NO_ROOM;
            let event = if is_warning { Event::warning } else { Event::normal };
            self.events.publish(event(&request.object_ref(&()), &condition.reason, &condition.message));
        }
        Ok(is_written || old == new)
    }

    async fn carry_out(&self, claim: &NodeClaim, booking: &Booking, fate: &Fate) -> Result<()> {
        match fate {
            Fate::Untaint => self
                .writer
                .edit_plan(claim.name(), |plan| plan.booking.iter_mut().for_each(|it| it.is_tainted = false))
                .await
                .map(drop),
            // The reservation controller then removes the taint.
            Fate::Release => self.writer.edit_plan(claim.name(), |plan| plan.booking = None).await.map(drop),
            Fate::GiveBack => {
                self.writer
                    .delete_claim(claim, &format!("ProvisioningRequest {} gives it back", booking.request))
                    .await
            }
            Fate::Taint => {
                self.writer
                    .edit_plan(claim.name(), |plan| {
                        plan.booking.iter_mut().for_each(|it| it.is_tainted = true)
                    })
                    .await?;
                let taint = |node: &mut NodeInfo| {
                    if !node.has_taint(taint::RESERVED) {
                        node.taints.push(Taint::reserved(claim.uid()));
                    }
                };
                self.writer.edit_node(claim.node_name().unwrap_or_default(), taint).await.map(drop)
            }
        }
    }
}
