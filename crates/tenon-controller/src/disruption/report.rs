//! Events about decisions.

use std::collections::HashMap;

use tenon_api::{DisruptionReason, names::condition};
use tenon_planner::{
    Node, Snapshot,
    disruption::{Command, Decision, Kept, Limit},
};

use crate::{Context, events::Event};

/// Publishes the same event on a node and on its claim.
pub(super) fn tell(context: &Context, node: &Node, is_warning: bool, reason: &str, message: &str) {
    use crate::events::Subject;
    let subjects = [
        context.index().node(&node.name).map(Subject::reference),
        node.claim.as_ref().map(Subject::reference),
    ];
    for subject in subjects.iter().flatten() {
        let event = if is_warning {
            Event::warning(subject, reason, message)
        } else {
            Event::normal(subject, reason, message)
        };
        context.events.publish(event);
    }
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
        for node in &snapshot.nodes {
            let Some(kept) = decision.kept.get(&node.name).filter(|kept| !kept.is_passing()) else {
                continue;
            };
            let is_drifted =
                node.claim.as_ref().is_some_and(|claim| claim.conditions().is_true(condition::DRIFTED));
            // Prices in a message move with every pod, and are no news.
            let cause = if kept.is_guard() || is_drifted {
                format!("{is_drifted} {kept}")
            } else {
                kept.code().to_owned()
            };
            if self.told.insert(node.name.clone(), cause.clone()) == Some(cause) {
                continue;
            }
            match (is_drifted, kept.is_guard()) {
                (true, is_guard) => {
                    tell(
                        context,
                        node,
                        !is_guard,
                        "DisruptionBlocked",
                        &format!("The drifted node is kept: {kept}"),
                    );
                }
                (false, true) => {
                    tell(context, node, false, "DisruptionBlocked", &format!("The node is kept: {kept}"))
                }
                (false, false) => {
                    tell(context, node, false, "Unconsolidatable", &format!("The node is kept: {kept}"))
                }
            }
            if let Kept::Limited { limit: Limit::Budget { pool, .. }, .. } = kept {
                let pool = snapshot.pool(pool).map(|pool| &pool.object);
                pool.into_iter()
                    .for_each(|pool| context.events.normal(pool, "DisruptionBlocked", kept.to_string()));
            }
        }
    }
}
