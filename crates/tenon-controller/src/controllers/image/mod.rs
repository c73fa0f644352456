//! Tries each class's candidate image on a canary, and tells the provider which images work.
//!
//! It marks one node as drifted. The disruption controller replaces that like any other, within windows and budgets,
//! and its replacement boots the candidate. A failure to boot is reported where the claim fails.

mod decision;

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use tenon_api::{
    Backoff, Condition,
    ImageState::{self, Candidate, Failed, Good, Unproven},
    ImageVersion, NodeClaim, NodeClassRef, Status,
    names::{annotation, condition::DRIFTED},
    time,
};
use tenon_cloud::ClassImages;
use tenon_planner::{
    Node,
    disruption::{DisruptionOptions, canary},
    drift::reason::IMAGE_CANARY,
};
use tenon_runtime::{ReconcileErrors, Result, Write, compute, now};
use tokio::time::Instant;

use self::decision::{Health, Step};
use crate::{
    brake_writer::BrakeWriter,
    cluster::Cluster,
    events::{Event, Recorder},
    pacing,
    writer::Writer,
};

const NAME: &str = "image";
/// Between two canaries of one candidate, when the first gave no verdict.
const ATTEMPTS: Backoff = Backoff::new(Duration::from_mins(1), Duration::from_hours(4));
/// Between two looks for a node to choose.
const LOOK_AGAIN: Duration = Duration::from_secs(10);
const WAITING_REPEAT: Duration = Duration::from_hours(1);

pub struct Controller {
    pub cluster: Arc<Cluster>,
    pub writer: Arc<Writer>,
    pub brakes: Arc<BrakeWriter>,
    pub events: Arc<Recorder>,
    pub errors: ReconcileErrors,
    pub options: DisruptionOptions,
}

/// For one class. Losing it repeats a soak.
#[derive(Default)]
struct Memory {
    versions: Vec<ImageVersion>,
    /// By claim.
    working_since: HashMap<String, Timestamp>,
    attempts: u32,
    looks: usize,
    next_look: Timestamp,
}

impl Controller {
    pub async fn run(self) {
        let mut memories = HashMap::<NodeClassRef, Memory>::new();
        loop {
            let started = Instant::now();
            for images in self.cluster.classes.images() {
                let first = || Memory { versions: images.versions.clone(), ..Memory::default() };
                let memory = memories.entry(images.class.clone()).or_insert_with(first);
                if let Err(error) = self.reconcile(&images, memory).await {
                    self.errors.report(NAME, Some(&images.class.name), &error);
                }
            }
            pacing::poll(started).await;
        }
    }

    async fn reconcile(&self, images: &ClassImages, memory: &mut Memory) -> Result<()> {
        self.announce(images, memory);
        let claims: Vec<_> =
            self.cluster.index().claims().filter(|it| *it.class() == images.class).cloned().collect();
        // On a stale view, a node would seem to stay as it last was.
        let gate = self.writer.gate();
        if gate.stable_for().is_zero() || self.judge(images, &claims, memory) {
            return Ok(());
        }
        for claim in &claims {
            let step = decision::next(&self.cluster.index(), images, claim, now());
            if let Some(step) = step {
                self.take(step, claim).await?;
            }
        }
        let needs_canary =
            images.has_candidate() && !decision::has_canary(&self.cluster.index(), &claims, now());
        if needs_canary && memory.next_look <= now() && gate.check(Write::Removal).is_ok() {
            self.choose(images, memory).await?;
        }
        Ok(())
    }

    /// Returns whether there was a verdict.
    fn judge(&self, images: &ClassImages, claims: &[Arc<NodeClaim>], memory: &mut Memory) -> bool {
        let (earlier, now) = (std::mem::take(&mut memory.working_since), now());
        let mut verdict_of = |claim: &Arc<NodeClaim>| {
            let id = claim.image_id()?;
            let state = images.state_of(id).filter(|state| matches!(state, Candidate | Unproven))?;
            match decision::health(&self.cluster.index(), claim, now) {
                Health::Working => {
                    let since = earlier.get(claim.name()).copied().unwrap_or(now);
                    memory.working_since.insert(claim.name().to_owned(), since);
                    (state == Unproven || time::left(since, images.soak, now).is_none())
                        .then(|| ImageVersion::new(id, Good))
                }
                Health::Down(message) | Health::BreaksPods(message) if state == Candidate => {
                    Some(ImageVersion { message, ..ImageVersion::new(id, Failed) })
                }
                _ => None,
            }
        };
        let verdict = claims.iter().filter_map(&mut verdict_of).max_by_key(|verdict| verdict.state == Failed);
        verdict.map(|verdict| self.cluster.classes.judge_image(&images.class, verdict)).is_some()
    }

    async fn take(&self, step: Step, claim: &NodeClaim) -> Result<()> {
        match step {
            Step::EndCanary => {
                let end = |claim: &mut NodeClaim| {
                    claim
                        .metadata
                        .annotations
                        .iter_mut()
                        .for_each(|all| drop(all.remove(annotation::IMAGE_CANARY)));
                };
                self.writer.edit_claim(claim.name(), end).await.map(drop)
            }
            Step::RemoveCanary => self.brakes.remove(claim, "ImageFailed").await.map(drop),
            Step::Unchoose => self
                .writer
                .edit_claim_status(claim.name(), |status| status.conditions.remove(DRIFTED))
                .await
                .map(drop),
        }
    }

    async fn choose(&self, images: &ClassImages, memory: &mut Memory) -> Result<()> {
        let (cluster, options, class, round) =
            (self.cluster.clone(), self.options.clone(), images.class.clone(), memory.looks);
        (memory.looks, memory.next_look) = (round + 1, time::after(now(), LOOK_AGAIN));
        let choice = compute(move || {
            let has_candidate =
                |claim: &NodeClaim| *claim.class() == class && cluster.classes.candidate_for(claim).is_some();
            let is_eligible = |node: &Node| node.claim.as_deref().is_some_and(has_candidate);
            canary::choose(cluster.snapshot(), &options, is_eligible, round, now())
        });
        match choice.await? {
            None => {}
            Some(Err(kept)) if kept.is_transient() => {}
            Some(Err(kept)) => {
                let message = format!("No node can make way for the canary of a new image yet: {kept}");
                self.events.publish(
                    Event::normal(&reference(images), "ImageCanaryWaiting", message)
                        .repeat_after(WAITING_REPEAT),
                );
            }
            Some(Ok(name)) => {
                let claim = self.cluster.claim(&name).filter(|claim| !claim.conditions().is_true(DRIFTED));
                let Some((claim, id)) =
                    claim.as_ref().and_then(|it| Some((it, self.cluster.classes.candidate_for(it)?)))
                else {
                    return Ok(());
                };
                memory.next_look = time::after(now(), ATTEMPTS.delay(memory.attempts));
                memory.attempts = memory.attempts.saturating_add(1);
                let drifted = Condition::new(
                    DRIFTED,
                    Status::True,
                    IMAGE_CANARY,
                    format!("its pods are to try the image {id}"),
                );
                self.writer.set_claim_condition(claim, drifted).await?;
            }
        }
        Ok(())
    }

    /// Publishes each change of an image's state that an operator would want to hear of.
    fn announce(&self, images: &ClassImages, memory: &mut Memory) {
        let class = &reference(images);
        for ImageVersion { id, state, message, .. } in &images.versions {
            let was: Option<ImageState> = memory.versions.iter().find(|it| it.is(id)).map(|it| it.state);
            match state {
                _ if was == Some(*state) => {}
                Candidate => {
                    (memory.attempts, memory.next_look) = (0, now());
                    self.events.normal(class, "ImageCandidate", format!("{id} is to be tried on a canary"));
                }
                Good if was != Some(Unproven) => {
                    self.events.normal(class, "ImagePromoted", format!("New nodes boot {id}"))
                }
                Failed => {
                    self.events.warning(class, "ImageSetAside", format!("{id} is set aside: {message}"))
                }
                _ => {}
            }
        }
        memory.versions.clone_from(&images.versions);
    }
}

fn reference(images: &ClassImages) -> ObjectReference {
    let [api_version, kind, name] =
        [&images.api_version, &images.class.kind, &images.class.name].map(|it| Some(it.clone()));
    ObjectReference { api_version, kind, name, uid: images.uid.clone(), ..ObjectReference::default() }
}
