//! Events about the disruption of nodes.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use tenon_api::{DisruptionReason, names::condition};
use tenon_planner::{
    Node, Snapshot,
    disruption::{Command, Decision, KeepReason},
};

use crate::{
    events::{Event, Recorder, Subject},
    store::Store,
};

/// A cause that comes and goes, such as a PodDisruptionBudget, is not published again within this time.
const KEPT_REPEAT: Duration = Duration::from_mins(15);

#[derive(Clone)]
pub struct Announcer {
    pub store: Arc<Store>,
    pub events: Arc<Recorder>,
}

impl Announcer {
    fn for_node_and_claim(&self, node: &Node, is_warning: bool, reason: &str, message: &str) -> Vec<Event> {
        let subjects = [
            self.store.index().node(&node.name).map(Subject::reference),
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
    pub fn about_node(&self, node: &Node, is_warning: bool, reason: &str, message: &str) {
        self.for_node_and_claim(node, is_warning, reason, message)
            .into_iter()
            .for_each(|event| self.events.publish(event));
    }

    fn about_command(&self, command: &Command, reason: &str, message: &str) {
        command.nodes.iter().for_each(|node| self.about_node(node, false, reason, message));
    }

    pub fn proposed(&self, command: &Command) {
        let message = format!("{}: would {command}, saving ${:.4}/h", command.reason, command.savings());
        self.about_command(command, "ConsolidationCandidate", &message);
    }

    pub fn rejected(&self, command: &Command, kept: &KeepReason) {
        if command.reason != DisruptionReason::Drifted {
            self.about_command(command, "ConsolidationRejected", &format!("Not going to {command}: {kept}"));
        }
    }

    pub fn started(&self, command: &Command) {
        let reason = if command.reason == DisruptionReason::Drifted {
            "DisruptionStarted"
        } else {
            "ConsolidationApproved"
        };
        self.about_command(command, reason, &format!("{}: going to {command}", command.reason));
    }
}

fn is_drifted(node: &Node) -> bool {
    node.claim.as_ref().is_some_and(|claim| claim.conditions().is_true(condition::DRIFTED))
}

/// The code and message of why each stays, by its name.
pub fn kept_drifted_nodes(
    snapshot: &Snapshot,
    decision: &Decision,
) -> HashMap<String, (&'static str, String)> {
    let drifted = snapshot.nodes.iter().filter(|node| is_drifted(node));
    let kept = drifted.filter_map(|node| decision.kept.get_key_value(&node.name));
    kept.map(|(node, kept)| (node.clone(), (kept.finer_code(), kept.to_string()))).collect()
}

/// Says why nodes are kept, once for each change of cause, so that a quiet cluster gets no writes.
#[derive(Default)]
pub struct KeepReasons {
    published: HashMap<String, String>,
}

impl KeepReasons {
    pub fn publish(&mut self, announcer: &Announcer, snapshot: &Snapshot, decision: &Decision) {
        self.published.retain(|node, _| decision.kept.contains_key(node));
        let mut limits = BTreeSet::new();
        for node in &snapshot.nodes {
            let Some(kept) = decision.kept.get(&node.name).filter(|kept| !kept.is_transient()) else {
                continue;
            };
            let is_drifted = is_drifted(node);
            // A cap holds back a whole pool, so its event goes to the pool and to drifted nodes only.
            if matches!(kept, KeepReason::Limited { .. }) {
                limits.extend(node.pool().map(|pool| (pool, kept.to_string())));
                if !is_drifted {
                    continue;
                }
            }
            let message = format!("The {}node is kept: {kept}", if is_drifted { "drifted " } else { "" });
            let is_blocked = is_drifted || kept.is_guard();
            // The prices in a message move with every pod, so only a change of its kind counts.
            let cause = if is_blocked { &message } else { kept.code() };
            if self.published.insert(node.name.clone(), cause.to_owned()).as_deref() != Some(cause) {
                let reason = if is_blocked { "DisruptionBlocked" } else { "Unconsolidatable" };
                let events =
                    announcer.for_node_and_claim(node, is_drifted && !kept.is_guard(), reason, &message);
                events
                    .into_iter()
                    .for_each(|event| announcer.events.publish(event.repeat_after(KEPT_REPEAT)));
            }
        }
        for (pool, limit) in
            limits.into_iter().filter_map(|(pool, limit)| Some((snapshot.pool(pool)?, limit)))
        {
            announcer
                .events
                .publish(Event::normal(&pool.object, "DisruptionBlocked", limit).repeat_after(KEPT_REPEAT));
        }
    }
}
