//! Decides what the class controller does next for one class. Nothing here does I/O or reads a clock.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use kube::ResourceExt;
use tenon_api::{Backoff, Condition, ImageVersion, Status};
use tokio::time::Instant;

use super::{
    AzureNodeClass, AzureNodeClassStatus, Checks, FINALIZER, ImageHistory, ResolvedImage, annotation,
};
use crate::{
    bootstrap::secret_name,
    instance::{RetagOutcome, Retagger},
    options::Options,
};

const IMAGE_SET_ASIDE: &str = "ImageSetAside";
const RESERVATION_READY: &str = "CapacityReservationGroupReady";
/// How soon a standby notices that it leads. Looking costs no request.
const LEADERSHIP_POLL: Duration = Duration::from_secs(1);
/// Poll intervals between two passes that write tags. At the default interval that is three passes a minute, and
/// Azure allows a VM four updates a minute.
const POLLS_BETWEEN_RETAGS: u32 = 4;

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    /// Check the class against Azure and the cluster.
    Check {
        with_secret: bool,
    },
    /// Add the finalizer, and set the hash annotation, or remove it if the class has not passed its checks.
    WriteMetadata {
        hash: Option<String>,
    },
    WriteStatus(AzureNodeClassStatus),
    /// Bring the class's tags to its VMs, NICs and disks. `keys` are all that any of them may have been given.
    Retag {
        keys: Vec<String>,
    },
    RemoveFinalizerIfUnused,
    Wait(Duration),
}

pub(super) struct View<'a> {
    pub class: &'a AzureNodeClass,
    pub progress: &'a Progress,
    pub is_leading: bool,
    pub options: &'a Options,
}

/// What the controller remembers of one class between reconciles. Losing it costs one check and one retagging pass.
pub(super) struct Progress {
    uid: Option<String>,
    generation: Option<i64>,
    /// Of this generation.
    pub checks: Option<Checks>,
    has_checked_secret: bool,
    /// Checks in a row that did not pass.
    failed_checks: u32,
    next_check: Instant,
    /// What the last check knew of the images.
    image_history: ImageHistory,
    /// The `imageVersions` that the API server dropped, as it does under the CRD of an earlier release.
    pub pruned_versions: Option<Vec<ImageVersion>>,
    pub retagger: Retagger,
    next_retag: Instant,
    /// The last pass found every resource with the tags of this generation.
    is_retagged: bool,
}

impl Progress {
    /// Keeps as much of `earlier` as still applies to the class.
    pub fn resume(earlier: Option<Self>, class: &AzureNodeClass, now: Instant) -> Self {
        let new = |failed_checks| Self {
            uid: class.uid(),
            generation: class.metadata.generation,
            checks: None,
            has_checked_secret: false,
            failed_checks,
            next_check: now,
            image_history: ImageHistory::default(),
            pruned_versions: None,
            retagger: Retagger::default(),
            next_retag: now,
            is_retagged: false,
        };
        match earlier.filter(|earlier| earlier.uid == class.metadata.uid) {
            Some(earlier) if earlier.generation == class.metadata.generation => earlier,
            Some(earlier) => new(earlier.failed_checks),
            None => new(0),
        }
    }

    /// Makes a check due if more is known of the images than the last one knew or found.
    pub fn learn(&mut self, history: &ImageHistory, now: Instant) {
        let found = self.checks.as_ref().and_then(|checks| checks.resolved.as_ref());
        if *history != self.image_history && found.is_none_or(|found| found.image_history() != *history) {
            self.next_check = now;
        }
        self.image_history.clone_from(history);
    }

    /// Whether the class keeps its last result in place of `checks`: an outage must not make a ready class unready.
    pub fn ignores(&self, checks: &Checks) -> bool {
        let is_inconclusive = checks.resolved.is_none() && checks.definite_failure().is_none();
        is_inconclusive && self.checks.as_ref().is_some_and(|last| last.resolved.is_some())
    }

    /// `random` is for jitter, between 0 and 1.
    pub fn record_check(
        &mut self,
        checks: Checks,
        with_secret: bool,
        options: &Options,
        now: Instant,
        random: f64,
    ) {
        self.has_checked_secret = with_secret;
        if checks.resolved.is_some() {
            (self.next_check, self.failed_checks) = (now + options.node_class_refresh, 0);
        } else {
            let backoff = Backoff::new(options.poll_interval, options.node_class_refresh);
            self.next_check = now + backoff.jittered(self.failed_checks, random);
            self.failed_checks = self.failed_checks.saturating_add(1);
        }
        if !self.ignores(&checks) {
            self.checks = Some(checks);
        }
    }

    /// `outcome` is `None` if the pass failed. That is not retried soon, since a refusal may be permanent.
    pub fn record_retag(&mut self, outcome: Option<RetagOutcome>, options: &Options, now: Instant) {
        self.is_retagged = outcome == Some(RetagOutcome::Done);
        self.next_retag = now
            + match outcome {
                Some(RetagOutcome::InProgress) => options.poll_interval * POLLS_BETWEEN_RETAGS,
                _ => options.node_class_refresh,
            };
    }
}

/// At most one write comes of a reconcile. The watch event that it causes brings the next reconcile.
///
/// `now` is compared with the deadlines in [`Progress`], and `wall_time` goes into conditions.
pub(super) fn next(view: &View<'_>, now: Instant, wall_time: Timestamp) -> Step {
    let View { class, progress, is_leading, .. } = *view;
    // An observer has no right to read the Secret. A standby reads it as soon as it leads.
    let with_secret = is_leading && secret_name(&class.spec).is_some();
    let is_check_due = progress.next_check <= now || (with_secret && !progress.has_checked_secret);
    let Some(checks) = progress.checks.as_ref().filter(|_| !is_check_due) else {
        return Step::Check { with_secret };
    };
    if !is_leading {
        return Step::Wait(LEADERSHIP_POLL);
    }

    let has_finalizer = class.finalizers().iter().any(|finalizer| finalizer == FINALIZER);
    if class.metadata.deletion_timestamp.is_some() {
        return if has_finalizer {
            Step::RemoveFinalizerIfUnused
        } else {
            Step::Wait(requeue_after(view, now))
        };
    }
    let hash = checks.resolved.as_ref().map(|resolved| &resolved.hash);
    if !has_finalizer || hash.is_some_and(|hash| class.annotations().get(annotation::HASH) != Some(hash)) {
        return Step::WriteMetadata { hash: hash.cloned() };
    }
    let stored = class.status.clone().unwrap_or_default();
    let wanted = wanted_status(view, stored.clone(), checks, wall_time);
    if wanted != stored {
        Step::WriteStatus(wanted)
    } else if progress.next_retag <= now {
        Step::Retag { keys: stored.tag_keys }
    } else {
        Step::Wait(requeue_after(view, now))
    }
}

/// How long to wait if the class does not change. It is at least one poll interval, since a write that met a conflict
/// can leave a deadline in the past.
pub(super) fn requeue_after(view: &View<'_>, now: Instant) -> Duration {
    let View { class, progress, options, .. } = view;
    if class.metadata.deletion_timestamp.is_some() {
        // Claims are not watched here, so the end of the last one is found by polling.
        return options.poll_interval;
    }
    progress.next_check.min(progress.next_retag).saturating_duration_since(now).max(options.poll_interval)
}

fn wanted_status(
    view: &View<'_>,
    mut status: AzureNodeClassStatus,
    checks: &Checks,
    now: Timestamp,
) -> AzureNodeClassStatus {
    let generation = view.class.metadata.generation;
    checks.conditions().for_each(|condition| status.conditions.set(condition, generation, now));
    status.conditions.summarize(&checks.outcomes.each_ref().map(|(kind, _)| *kind), generation, now);
    if let Some(resolved) = &checks.resolved {
        status.images = resolved.catalog_inputs.images.iter().map(ResolvedImage::as_stored).collect();
        status.kubernetes_version = Some(resolved.version.to_string());
        status.capacity_reservations.clone_from(&resolved.catalog_inputs.reservations);
        match &resolved.reservation_problem {
            _ if resolved.spec.capacity_reservation.is_none() => status.conditions.remove(RESERVATION_READY),
            None => status.conditions.set(Condition::met(RESERVATION_READY, ""), generation, now),
            Some(problem) => status.conditions.set(problem.condition(RESERVATION_READY), generation, now),
        }
        if view.progress.pruned_versions.as_ref() != Some(&resolved.image_versions) {
            status.image_versions.clone_from(&resolved.image_versions);
        }
        match ImageVersion::set_aside(&resolved.image_versions).last() {
            Some(ImageVersion { id, message, .. }) => {
                let set_aside =
                    Condition::new(IMAGE_SET_ASIDE, Status::True, "CanaryFailed", format!("{id}: {message}"));
                status.conditions.set(set_aside, generation, now);
            }
            None => status.conditions.remove(IMAGE_SET_ASIDE),
        }
    }
    // The status must list a key for as long as a resource may have it, or the tag could never be removed.
    let earlier = status.tag_keys.iter().filter(|_| !view.progress.is_retagged);
    let keys: BTreeSet<_> = earlier.chain(view.class.spec.tags.keys()).cloned().collect();
    AzureNodeClassStatus { tag_keys: keys.into_iter().collect(), ..status }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
    use serde_json::json;

    use super::*;
    use crate::class::{AzureNodeClassSpec, CheckFailure};

    const POLL: Duration = Duration::from_secs(5);
    const REFRESH: Duration = Duration::from_mins(5);

    struct Case {
        class: AzureNodeClass,
        progress: Progress,
        is_leading: bool,
        options: Options,
        now: Instant,
    }

    impl Case {
        /// A class that has passed its checks, and has nothing left to write.
        fn settled() -> Self {
            let mut class = AzureNodeClass::new("default", AzureNodeClassSpec::default());
            class.spec.tags.insert("team".into(), "a".into());
            class.finalizers_mut().push(FINALIZER.into());
            class.annotations_mut().insert(annotation::HASH.into(), "hash".into());
            let (options, now) = (Options::from_flags([""; 0]).unwrap(), Instant::now());
            let mut case =
                Self { progress: Progress::resume(None, &class, now), class, is_leading: true, options, now };
            case.check(Checks::passed());
            case.class.status = Some(case.status());
            case.retag(Some(RetagOutcome::Done));
            case
        }

        fn check(&mut self, checks: Checks) {
            self.progress.record_check(checks, false, &self.options, self.now, 0.0);
        }

        fn retag(&mut self, outcome: Option<RetagOutcome>) {
            self.progress.record_retag(outcome, &self.options, self.now);
        }

        fn edit(&mut self, change: impl FnOnce(&mut AzureNodeClass)) {
            change(&mut self.class);
            let earlier =
                std::mem::replace(&mut self.progress, Progress::resume(None, &self.class, self.now));
            self.progress = Progress::resume(Some(earlier), &self.class, self.now);
        }

        fn delete(&mut self) {
            self.class.metadata.deletion_timestamp = Some(Time(Timestamp::UNIX_EPOCH));
        }

        fn name_a_secret(&mut self) {
            let custom = json!({"template": "", "secretName": "join"});
            self.class.spec.bootstrap.custom = Some(serde_json::from_value(custom).unwrap());
        }

        fn view(&self) -> View<'_> {
            View {
                class: &self.class,
                progress: &self.progress,
                is_leading: self.is_leading,
                options: &self.options,
            }
        }

        fn next(&self) -> Step {
            next(&self.view(), self.now, Timestamp::UNIX_EPOCH)
        }

        fn status(&self) -> AzureNodeClassStatus {
            match self.next() {
                Step::WriteStatus(status) => status,
                other => panic!("expected a status, got {other:?}"),
            }
        }
    }

    fn wrong() -> Checks {
        Checks::failed(CheckFailure::wrong("SubnetNotFound", ""))
    }

    fn outage() -> Checks {
        Checks::failed(CheckFailure::unknown(""))
    }

    #[test]
    fn each_state_of_a_class_has_one_next_step() {
        let check = || Step::Check { with_secret: false };
        let hash = || Step::WriteMetadata { hash: Some("hash".into()) };
        type Change = fn(&mut Case);
        let cases: [(&str, Change, Step); 14] = [
            ("settled", |_| {}, Step::Wait(REFRESH)),
            ("due", |case| case.now += REFRESH, check()),
            ("edited", |case| case.edit(|class| class.metadata.generation = Some(2)), check()),
            ("replaced", |case| case.edit(|class| class.metadata.uid = Some("new".into())), check()),
            ("with an unread Secret", Case::name_a_secret, Step::Check { with_secret: true }),
            (
                "on a standby, which reads no Secret and writes nothing",
                |case| {
                    case.name_a_secret();
                    (case.is_leading, case.class.status) = (false, None);
                },
                Step::Wait(LEADERSHIP_POLL),
            ),
            ("without the finalizer", |case| case.class.finalizers_mut().clear(), hash()),
            ("without the hash", |case| case.class.annotations_mut().clear(), hash()),
            (
                "wrong, and without the finalizer",
                |case| {
                    case.check(wrong());
                    case.class.finalizers_mut().clear();
                },
                Step::WriteMetadata { hash: None },
            ),
            ("in an outage", |case| case.check(outage()), Step::Wait(POLL)),
            ("half retagged", |case| case.retag(Some(RetagOutcome::InProgress)), Step::Wait(4 * POLL)),
            (
                "due for retagging",
                |case| case.progress.next_retag = case.now,
                Step::Retag { keys: vec!["team".into()] },
            ),
            ("deleted", Case::delete, Step::RemoveFinalizerIfUnused),
            (
                "deleted, and kept by another finalizer",
                |case| {
                    case.delete();
                    case.class.metadata.finalizers = Some(vec!["example.com/other".into()]);
                },
                Step::Wait(POLL),
            ),
        ];
        for (name, change, expected) in cases {
            let mut case = Case::settled();
            change(&mut case);
            assert_eq!(case.next(), expected, "{name}");
        }
    }

    #[test]
    fn a_definite_failure_makes_the_class_unready() {
        let mut case = Case::settled();
        assert!(case.class.status.as_ref().unwrap().conditions.is_true("Ready"));
        case.check(wrong());
        assert!(!case.status().conditions.is_true("Ready"));
    }

    #[test]
    fn what_the_status_does_not_store_is_not_written_again() {
        let (mut case, mut checks) = (Case::settled(), Checks::passed());
        let resolved = std::sync::Arc::get_mut(checks.resolved.as_mut().unwrap()).unwrap();
        let image = &mut resolved.catalog_inputs.images[0];
        (image.id, image.plan) =
            ("a:b:c:1.0.0".into(), serde_json::from_value(json!({"name": "c"})).unwrap());
        case.check(checks);
        case.class.status = serde_json::from_value(json!(case.status())).unwrap();
        assert_eq!(case.next(), Step::Wait(REFRESH));
    }

    #[test]
    fn a_dropped_tag_key_stays_in_the_status_until_no_resource_has_it() {
        for (outcome, expected) in [
            (None, &["new", "team"][..]),
            (Some(RetagOutcome::InProgress), &["new", "team"]),
            (Some(RetagOutcome::GaveUp), &["new", "team"]),
            (Some(RetagOutcome::Done), &["new"]),
        ] {
            let mut case = Case::settled();
            case.class.spec.tags = [("new".into(), "b".into())].into();
            case.retag(outcome);
            assert_eq!(case.status().tag_keys, expected, "{outcome:?}");
        }
    }

    #[test]
    fn failed_checks_back_off_up_to_the_refresh_interval_until_one_passes() {
        let mut case = Case::settled();
        let mut wait_after = |checks| {
            case.check(checks);
            (case.progress.next_check - case.now).as_secs()
        };
        assert_eq!([(); 8].map(|()| wait_after(wrong())), [5, 10, 20, 40, 80, 160, 300, 300]);
        assert_eq!([Checks::passed(), outage()].map(wait_after), [300, 5]);
    }

    #[test]
    fn an_overdue_deadline_causes_no_hot_loop() {
        let case = Case::settled();
        assert_eq!(requeue_after(&case.view(), case.now + 2 * REFRESH), POLL);
    }
}
