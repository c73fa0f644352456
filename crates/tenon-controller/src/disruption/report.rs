//! Events about decisions.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use tenon_api::{DisruptionReason, names::condition};
use tenon_planner::{
    Node, Snapshot,
    disruption::{Command, Decision, Kept},
};

use crate::{
    Context,
    events::{Event, Subject},
};

/// A cause that comes and goes, such as a PodDisruptionBudget, is not told again within this time.
const KEPT_REPEAT: Duration = Duration::from_mins(15);

fn events(context: &Context, node: &Node, is_warning: bool, reason: &str, message: &str) -> Vec<Event> {
    let subjects = [
        context.index().node(&node.name).map(Subject::reference),
        node.claim.as_ref().map(Subject::reference),
    ];
    let about = |subject| {
        if is_warning {
            Event::warning(subject, reason, message)
        } else {
            Event::normal(subject, reason, message)
        }
    };
    subjects.iter().flatten().map(about).collect()
}

/// Publishes the same event on a node and on its claim.
pub(super) fn tell(context: &Context, node: &Node, is_warning: bool, reason: &str, message: &str) {
    events(context, node, is_warning, reason, message)
        .into_iter()
        .for_each(|event| context.events.publish(event));
}

fn tell_all(context: &Context, command: &Command, reason: &str, message: &str) {
    command.nodes.iter().for_each(|node| tell(context, node, false, reason, message));
}

pub(super) fn proposed(context: &Context, command: &Command) {
    let message = format!("{}: would {command}, saving ${:.4}/h", command.reason, command.savings());
    tell_all(context, command, "ConsolidationCandidate", &message);
}

pub(super) fn rejected(context: &Context, command: &Command, kept: &Kept) {
    if command.reason != DisruptionReason::Drifted {
        tell_all(context, command, "ConsolidationRejected", &format!("Not going to {command}: {kept}"));
    }
}

pub(super) fn started(context: &Context, command: &Command) {
    let reason = if command.reason == DisruptionReason::Drifted {
        "DisruptionStarted"
    } else {
        "ConsolidationApproved"
    };
    tell_all(context, command, reason, &format!("{}: going to {command}", command.reason));
}

/// Says why nodes are kept, once for each change of cause, so that a quiet cluster gets no writes.
#[derive(Default)]
pub(super) struct Reporter {
    told: HashMap<String, String>,
}

impl Reporter {
    pub fn kept(&mut self, context: &Context, snapshot: &Snapshot, decision: &Decision) {
        self.told.retain(|node, _| decision.kept.contains_key(node));
        let mut limits = BTreeSet::new();
        for node in &snapshot.nodes {
            let Some(kept) = decision.kept.get(&node.name).filter(|kept| !kept.is_passing()) else {
                continue;
            };
            let is_drifted =
                node.claim.as_ref().is_some_and(|claim| claim.conditions().is_true(condition::DRIFTED));
            // A limit holds back a whole pool, whose nodes would all hear of it with each command.
            if matches!(kept, Kept::Limited { .. }) {
                limits.extend(node.pool().map(|pool| (pool, kept.to_string())));
                if !is_drifted {
                    continue;
                }
            }
            let message = format!("The {}node is kept: {kept}", if is_drifted { "drifted " } else { "" });
            let is_blocked = is_drifted || kept.is_guard();
            // Prices in a message move with every pod, and are no news.
            let cause = if is_blocked { &message } else { kept.code() };
            if self.told.insert(node.name.clone(), cause.to_owned()).as_deref() != Some(cause) {
                let reason = if is_blocked { "DisruptionBlocked" } else { "Unconsolidatable" };
                let news = events(context, node, is_drifted && !kept.is_guard(), reason, &message);
                news.into_iter().for_each(|event| context.events.publish(event.every(KEPT_REPEAT)));
            }
        }
        for (pool, limit) in
            limits.into_iter().filter_map(|(pool, limit)| Some((snapshot.pool(pool)?, limit)))
        {
            context
                .events
                .publish(Event::normal(&pool.object, "DisruptionBlocked", limit).every(KEPT_REPEAT));
        }
    }
}
