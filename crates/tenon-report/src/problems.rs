//! What is wrong now, worst first, each with its cause and the next step.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use serde::Serialize;
use tenon_api::{Held, Pause, Published, Status, WaitReason, names::condition, text, time};
use tenon_state::Index;

use crate::{
    cluster::Leader,
    output::{BAD, PLAIN, Page, WARNING},
    status::pause_notice,
};

/// A removal that has taken longer than this is a problem.
const LONGEST_REMOVAL: Duration = Duration::from_mins(15);
const NEARLY_FULL: f64 = 0.9;
/// The text has this many. JSON has all.
const MOST_SHOWN: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Severity {
    /// Pods get no node.
    Critical,
    Warning,
    Info,
}
use Severity::{Critical, Info, Warning};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Problem {
    severity: Severity,
    what: String,
    cause: String,
    next_step: String,
}

fn problem(
    severity: Severity,
    what: impl ToString,
    cause: impl ToString,
    next_step: impl ToString,
) -> Problem {
    Problem { severity, what: what.to_string(), cause: cause.to_string(), next_step: next_step.to_string() }
}

pub(crate) const NO_LEADER: &str = "No replica of Tenon leads, so no node is bought or removed.";

pub(crate) fn next_step(reason: WaitReason) -> &'static str {
    match reason {
        WaitReason::Paused => "Run `tenon resume`.",
        WaitReason::WriteFailing => {
            "Check the admission webhooks and policies for NodeClaims, and Tenon's roles."
        }
        WaitReason::WatchFailing => "Read the controller's log for `cannot watch`, and run `tenon doctor`.",
        WaitReason::Bug => "Report it, with the controller's log.",
        WaitReason::LaunchesFailing => {
            "Fix the cause, and run `tenon retry`. `tenon doctor --launch` boots one node step by step."
        }
        WaitReason::Quota => "Have the quota raised and run `tenon retry`, or allow the pool more families.",
        WaitReason::NoCapacity => {
            "Allow the pool more sizes, zones or capacity types. `tenon retry` asks the cloud again now."
        }
        WaitReason::SpendCap => "Raise --max-hourly-spend.",
        WaitReason::Limit => "Raise the pool's spec.limits.",
        WaitReason::PoolNotReady => {
            "Correct the pool or its class; `tenon explain nodepool NAME` has its conditions."
        }
        WaitReason::Constraint => "Widen a pool, or change the pod.",
        WaitReason::ProvisioningRequest => {
            "Run `tenon explain provisioningrequest NAME` for the request that the pod names."
        }
        WaitReason::HasRoom => "Read kube-scheduler's own FailedScheduling event on the pod.",
        WaitReason::OutOfScope => {
            "Leave it to another provisioner, or widen --pod-selector and --pod-namespace-selector."
        }
        WaitReason::Starting | WaitReason::Planning => "Wait.",
    }
}

/// With a `namespace`, only its pods count.
pub(crate) fn all(index: &Index, leader: Leader, namespace: Option<&str>, now: Timestamp) -> Vec<Problem> {
    let mut problems = Vec::new();
    if leader == Leader::Missing {
        problems.push(problem(
            Critical,
            NO_LEADER,
            "nobody renews its Lease",
            "Check the controller's pods and their logs.",
        ));
    }
    if let Some(name) = index.pause().annotation() {
        let severity = if index.pause() == Pause::All { Critical } else { Warning };
        let cause = index
            .pause_note()
            .map_or("the Namespace kube-system is annotated".to_owned(), |note| note.to_string());
        problems.push(problem(severity, pause_notice(name), cause, next_step(WaitReason::Paused)));
    }
    let nothing = Published::default();
    let published = index.published().unwrap_or(&nothing);
    if !published.failing_watches.is_empty() {
        let cause = format!("the controller cannot watch {}", text::list(&published.failing_watches, 5));
        problems.push(problem(
            Critical,
            "Tenon's view of the cluster is stale.",
            cause,
            next_step(WaitReason::WatchFailing),
        ));
    }
    problems.extend(waiting_pods(published, namespace));
    problems.extend(pools(index, published, now));
    problems.extend(nodes(index, published, now));
    problems.extend(cloud(published, now));
    problems.sort_by_key(|problem| problem.severity);
    problems
}

fn waiting_pods<'a>(published: &'a Published, namespace: Option<&'a str>) -> impl Iterator<Item = Problem> {
    let mut by_cause = BTreeMap::<_, Vec<&Held<WaitReason>>>::new();
    let is_shown = |held: &&Held<WaitReason>| {
        held.reason < WaitReason::OutOfScope
            && namespace.is_none_or(|name| held.owner.split('/').next() == Some(name))
    };
    for held in published.waiting_pods.iter().filter(is_shown) {
        by_cause.entry((held.reason, &held.message)).or_default().push(held);
    }
    by_cause.into_iter().map(|((reason, message), held)| {
        let pods = text::count(held.iter().fold(0, |sum, it| it.count.saturating_add(sum)), "pod");
        let what = format!("No node for {pods} of {}.", text::list(held.iter().map(|it| &it.owner), 3));
        problem(
            if reason == WaitReason::HasRoom { Warning } else { Critical },
            what,
            message,
            next_step(reason),
        )
    })
}

fn pools(index: &Index, published: &Published, now: Timestamp) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (name, conditions) in index.pools().map(|pool| (pool.name(), pool.conditions())) {
        if let Some(ready) = conditions.get(condition::READY).filter(|it| it.status == Status::False) {
            let next = format!("Correct it or its class; see `tenon explain nodepool {name}`.");
            problems.push(problem(Warning, format!("NodePool {name} is not ready."), &ready.message, next));
        }
        if let Some(back_off) = published.back_offs.iter().find(|it| it.node_pool == name && it.until > now) {
            let what = format!("NodePool {name} launches nothing until {:.0}.", back_off.until);
            problems.push(problem(Warning, what, &back_off.message, next_step(WaitReason::LaunchesFailing)));
        }
        if let Some(halt) = conditions.holding(condition::ROLLOUT_HALTED) {
            let next = format!("Fix the cause, and run `tenon resume --rollout {name}`.");
            problems.push(problem(
                Warning,
                format!("The rollout of NodePool {name} has halted."),
                &halt.message,
                next,
            ));
        }
    }
    problems.extend(published.failed_images.iter().map(|image| {
        let what = format!("The image {} of class {} is set aside.", image.id, image.node_class);
        let next = "Publish a fixed version, or add this one to imagePolicy.reject. `tenon retry --images` tries it again.";
        problem(Warning, what, &image.message, next)
    }));
    problems
}

fn nodes(index: &Index, published: &Published, now: Timestamp) -> Vec<Problem> {
    let is_stuck = |at: Timestamp| time::left(at, LONGEST_REMOVAL, now).is_none();
    let stuck = index.claims().filter(|claim| claim.deleted_at().is_some_and(is_stuck)).map(|claim| {
        let steps = [condition::INSTANCE_TERMINATING, condition::VOLUMES_DETACHED, condition::DRAINED];
        let step = steps.into_iter().find_map(|step| claim.conditions().get(step));
        let what = format!(
            "NodeClaim {} has been in deletion for over {}.",
            claim.name(),
            text::duration(LONGEST_REMOVAL)
        );
        let cause = step.map_or("its drain has not begun", |step| &step.message);
        problem(Warning, what, cause, format!("See `tenon explain nodeclaim {}`.", claim.name()))
    });
    // The others are problems of their own above, or the ordinary pace of a rollout.
    let is_shown = |held: &&Held<String>| {
        !["Paused", "WatchFailing", "RolloutHalted", "Planning", "SlowStart", "Nominated", "NotTried"]
            .contains(&&*held.reason)
    };
    let kept = published.kept_nodes.iter().filter(is_shown).map(|held| {
        let what = format!("NodePool {} keeps {}.", held.owner, text::count(held.count, "drifted node"));
        let next = format!(
            "Wait, or change that; see `tenon explain node {}`.",
            held.names.first().map_or("NAME", |it| it)
        );
        problem(if held.reason == "NoReplacement" { Warning } else { Info }, what, &held.message, next)
    });
    stuck.chain(kept).collect()
}

fn cloud(published: &Published, now: Timestamp) -> Vec<Problem> {
    let Some(cloud) = &published.cloud else { return Vec::new() };
    let unread = cloud.failing_reads.iter().map(|source| {
        let cause = "the last try failed, so Tenon goes by an earlier answer or a built-in one";
        problem(Warning, format!("The cloud's {source} cannot be read."), cause, "Run `tenon doctor`.")
    });
    let full =
        cloud.quotas.iter().filter(|it| it.used > 0 && it.used as f64 > it.limit as f64 * NEARLY_FULL).map(
            |quota| {
                let cause = format!("the subscription uses {} of {} vCPUs", quota.used, quota.limit);
                problem(
                    Warning,
                    format!("The quota {} is nearly or fully used.", quota.name),
                    cause,
                    next_step(WaitReason::Quota),
                )
            },
        );
    let avoided = cloud.avoided.iter().filter(|it| it.until > now).map(|it| {
        let what = format!("Tenon avoids {} until {:.0}.", it.offerings, it.until);
        problem(Info, what, format!("{}: {}", it.reason, it.message), "Wait, or run `tenon retry`.")
    });
    unread.chain(full).chain(avoided).collect()
}

pub(crate) fn write(page: &mut Page, problems: &[Problem]) {
    for Problem { severity, what, cause, next_step } in problems.iter().take(MOST_SHOWN) {
        let style = match severity {
            Critical => BAD,
            Warning => WARNING,
            Info => PLAIN,
        };
        page.line(style.bold(), what);
        page.line(PLAIN, format_args!("  Cause: {cause}")).line(PLAIN, format_args!("  Next: {next_step}"));
    }
    if let Some(more) = problems.len().checked_sub(MOST_SHOWN).filter(|more| *more > 0) {
        page.line(PLAIN, format_args!("`-o json` has {}.", text::count(more, "more problem")));
    }
}
