//! Empties a node before the cloud stops its VM. No budget, breaker or brake applies, and only a pause stops it.

mod decision;

use std::{sync::Arc, time::Duration};

use tenon_api::{
    DisruptionReason, NodeClaim, Notice, NoticeKind, Taint,
    names::{annotation, taint},
};
use tenon_planner::{
    Node, Stage,
    disruption::{DisruptionOptions, KeepReason, obstacle, pod_without_room},
};
use tenon_runtime::{ReconcileErrors, Requeue, Result, Write, compute, now};
use tenon_state::NodeInfo;

use self::decision::Step;
use crate::{
    cluster::Cluster,
    events::{Event, Recorder},
    interruptions::Interruptions,
    writer::Writer,
};

const AT_ONCE: usize = 100;
const ROOM_POLL: Duration = Duration::from_secs(5);
const KEPT_POLL: Duration = Duration::from_secs(30);
const KEPT_REPEAT: Duration = Duration::from_mins(30);

pub struct Controller {
    pub cluster: Arc<Cluster>,
    pub writer: Arc<Writer>,
    pub interruptions: Arc<Interruptions>,
    pub events: Arc<Recorder>,
    pub errors: ReconcileErrors,
    pub options: DisruptionOptions,
}

impl Controller {
    pub async fn run(self) {
        self.cluster
            .store
            .claim_queue()
            .run(&self.errors, "interruption", AT_ONCE, |name| self.reconcile(name))
            .await;
    }

    /// Each write changes the claim or its Node, which brings the next reconcile.
    async fn reconcile(&self, name: String) -> Result<Requeue> {
        let Some(claim) = &self.cluster.claim(&name) else { return Ok(None) };
        let step = decision::next(&self.cluster.index(), claim, now());
        let step = match step {
            Step::AwaitRoom(kind) | Step::Delete(kind) if self.why_kept(claim, kind).is_some() => {
                Step::Unmark
            }
            step => step,
        };
        if !matches!(step, Step::Wait(_) | Step::Unmark) {
            self.writer.gate().check(Write::Removal)?;
        }
        match step {
            Step::Wait(wait) => return Ok(wait),
            Step::Mark(notice) => return self.mark(claim, notice).await,
            Step::Taint => {
                let taint = |node: &mut NodeInfo| {
                    if !node.has_taint(taint::DISRUPTED) {
                        node.taints.push(Taint::disrupted());
                    }
                };
                self.writer.edit_node(claim.node_name().unwrap_or_default(), taint).await?;
            }
            Step::AwaitRoom(_) if !self.has_room(claim).await? => return Ok(Some(ROOM_POLL)),
            Step::AwaitRoom(kind) | Step::Delete(kind) => {
                self.writer.delete_claim(claim, &format!("the cloud has given notice of a {kind}")).await?;
                self.interruptions.count_removal(claim, Some(kind));
            }
            Step::EndDrainBy(deadline) => self.writer.end_drain_by(&name, deadline).await?,
            // The disruption controller takes the taint off a node that nothing has chosen.
            Step::Unmark => {
                let unmark = |claim: &mut NodeClaim| {
                    let annotations = claim.metadata.annotations.get_or_insert_default();
                    annotations.remove(annotation::INTERRUPTED);
                    annotations.remove(annotation::TERMINATION_TIMESTAMP);
                };
                self.writer.edit_claim(&name, unmark).await?;
                self.events.normal(
                    claim,
                    "InterruptionEnded",
                    "The node stays: its notice was called off, or it is protected",
                );
            }
        }
        Ok(None)
    }

    async fn mark(&self, claim: &NodeClaim, notice: Notice) -> Result<Requeue> {
        if let Some(kept) = self.why_kept(claim, notice.kind) {
            let message = format!("{notice} The node is left to come back by itself, since {kept}");
            self.events
                .publish(Event::warning(claim, "InterruptionIgnored", message).repeat_after(KEPT_REPEAT));
            return Ok(Some(KEPT_POLL));
        }
        // Before the mark, so that no replacement is planned on the offering that is being taken back.
        self.interruptions.avoid_offering(claim, Some(notice.kind));
        let mark = |claim: &mut NodeClaim| {
            let annotations = claim.metadata.annotations.get_or_insert_default();
            annotations.insert(annotation::INTERRUPTED.to_owned(), notice.kind.to_string());
        };
        self.writer.edit_claim(claim.name(), mark).await?;
        self.interruptions.announce(claim, Some(notice));
        Ok(None)
    }

    /// A node outlives maintenance, so one that holds data or that a user protects is not deleted for it.
    fn why_kept(&self, claim: &NodeClaim, kind: NoticeKind) -> Option<KeepReason> {
        if kind <= NoticeKind::Terminate {
            return None;
        }
        let snapshot = self.cluster.snapshot();
        let node = snapshot.nodes.iter().find(|node| node.claim_name() == claim.name())?;
        let kept = obstacle(&snapshot, node, DisruptionReason::Drifted, now());
        kept.filter(|kept| matches!(kept, KeepReason::NodeProtected | KeepReason::LocalVolume(_)))
    }

    async fn has_room(&self, claim: &NodeClaim) -> Result<bool> {
        let (cluster, options, name) = (self.cluster.clone(), self.options.clone(), claim.name().to_owned());
        let look = compute(move || {
            let snapshot = cluster.snapshot();
            let Some(node) = snapshot.nodes.iter().find(|node| node.claim_name() == name) else {
                return false;
            };
            let is_sibling =
                |other: &&Arc<Node>| other.pool() == node.pool() && other.stage == Stage::Running;
            let replicas = node.pool().and_then(|pool| snapshot.pool(pool)?.object.spec.replicas);
            replicas
                .is_none_or(|replicas| snapshot.nodes.iter().filter(is_sibling).count() as i64 >= replicas)
                && pod_without_room(
                    &snapshot,
                    &options,
                    std::slice::from_ref(node),
                    DisruptionReason::Drifted,
                )
                .is_none()
        });
        Ok(look.await?)
    }
}
