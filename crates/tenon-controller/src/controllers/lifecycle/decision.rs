//! What a claim needs next, by its phase.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tenon_api::{
    ClaimPhase, Condition, NodeClaim, NodePool, Status,
    names::{
        annotation,
        condition::{INITIALIZED, LAUNCHED, REGISTERED},
    },
    text, time,
};
use tenon_cloud::CloudError;
use tenon_runtime::Requeue;
use tenon_state::{Index, NodeInfo};

use super::{
    initialization,
    upkeep::{self, Upkeep},
};
use crate::settings::Settings;

/// After a restart, a pause or a failing watch, a step that is overdue gets this long to show that it is done.
pub const RECOVERY_GRACE: Duration = Duration::from_mins(1);
const GATE_POLL: Duration = Duration::from_secs(1);

pub struct View<'a> {
    pub index: &'a Index,
    pub claim: &'a NodeClaim,
    pub pool: Option<&'a NodePool>,
    pub settings: &'a Settings,
    /// Whether the write gate allows launches.
    pub may_launch: bool,
    /// See `WriteGate::stable_for`.
    pub stable_for: Duration,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    /// Delete a claim that has failed for this reason.
    Delete(String),
    /// Remove the node as soon as the pool's brake allows. The steps after this one are for while it does not.
    Expire {
        was_initialized: bool,
    },
    SetCondition(Condition),
    Fail {
        reason: &'static str,
        message: String,
    },
    Register(Arc<NodeInfo>),
    Initialize(Arc<NodeInfo>),
    Upkeep(Upkeep),
}

#[derive(Debug, Default, PartialEq)]
pub struct Decision {
    pub steps: Vec<Step>,
    pub requeue: Requeue,
}

impl From<Step> for Decision {
    fn from(step: Step) -> Self {
        Self { steps: vec![step], requeue: None }
    }
}

pub fn next(view: &View, now: Timestamp) -> Decision {
    let claim = view.claim;
    let was_initialized = claim.conditions().is_true(INITIALIZED);
    let mut decision = match view.index.phase(claim) {
        ClaimPhase::Draining | ClaimPhase::DeletingVm => return Decision::default(),
        ClaimPhase::Failed => {
            return Step::Delete(claim.annotation(annotation::FAILED).unwrap_or_default().to_owned()).into();
        }
        ClaimPhase::Launching => await_launch(view, now),
        ClaimPhase::Joining => await_node(view, now),
        ClaimPhase::Initializing => await_initialization(view, now),
        ClaimPhase::NodeLost if !was_initialized => await_initialization(view, now),
        ClaimPhase::Running | ClaimPhase::Disrupting => {
            view.index.node_of(claim).map_or_else(Decision::default, |node| {
                let (upkeep, requeue) = upkeep::next(view.index, claim, node, view.pool, now);
                Decision { steps: vec![Step::Upkeep(upkeep)], requeue }
            })
        }
        // The termination controller or the garbage collector is about to delete the claim.
        ClaimPhase::NodeDeleted | ClaimPhase::NodeLost => Decision::default(),
    };
    if let Some(expiry) = claim.expires_at() {
        match time::until(expiry, now) {
            Some(left) => decision.requeue = Some(decision.requeue.map_or(left, |wait| wait.min(left))),
            None => decision.steps.insert(0, Step::Expire { was_initialized }),
        }
    }
    decision
}

/// The launch controller does the work. Its deadline is kept here, so that it fires even if the launch hangs.
fn await_launch(view: &View, now: Timestamp) -> Decision {
    let Some(launched) = view.claim.conditions().get(LAUNCHED) else { return Decision::default() };
    if !view.may_launch {
        return Decision { steps: Vec::new(), requeue: Some(GATE_POLL) };
    }
    let cause = if launched.message.is_empty() { "no VM was created" } else { &launched.message };
    // Not from the claim's creation: in a large burst a claim waits long for its turn.
    let deadline = Deadline {
        since: Some(launched.last_transition_time),
        allowed: view.settings.launch_timeout,
        reason: "LaunchFailed",
    };
    deadline.enforce(view, cause, now)
}

fn await_node(view: &View, now: Timestamp) -> Decision {
    let nodes: Vec<_> = view.index.nodes_of(view.claim).collect();
    let waiting = match nodes[..] {
        [node] => return Step::Register(node.clone()).into(),
        [] => Condition::new(REGISTERED, Status::Unknown, "NodeNotFound", "no Node has the VM's provider ID"),
        _ => {
            let message =
                format!("{} have the VM's provider ID", text::list(nodes.iter().map(|node| &node.name), 5));
            Condition::new(REGISTERED, Status::False, "MultipleNodesFound", message)
        }
    };
    let since = view.claim.conditions().get(LAUNCHED).map(|launched| launched.last_transition_time);
    Deadline { since, allowed: view.settings.registration_timeout, reason: "RegistrationFailed" }
        .wait(view, waiting, now)
}

/// The reason and message with which an error of the bootstrap fails its claim. Any other error is retried.
pub fn bootstrap_failure(error: &CloudError) -> Option<(&'static str, String)> {
    match error {
        CloudError::BootstrapFailed { .. } | CloudError::Invalid(_) => {
            Some(("BootstrapFailed", format!("Deleting the VM: {error}")))
        }
        CloudError::Gone => Some(("InstanceGone", "The VM vanished before its node joined".to_owned())),
        _ => None,
    }
}

fn await_initialization(view: &View, now: Timestamp) -> Decision {
    let (reason, message) = match view.index.node_of(view.claim) {
        None => ("NodeNotFound", "the Node no longer exists".to_owned()),
        Some(node) => match initialization::obstacle(view.claim, node, view.index.devices()) {
            Some(obstacle) => obstacle,
            None => return Step::Initialize(node.clone()).into(),
        },
    };
    let since = view.claim.conditions().true_since(REGISTERED);
    let deadline =
        Deadline { since, allowed: view.settings.initialization_timeout, reason: "InitializationFailed" };
    deadline.wait(view, Condition::new(INITIALIZED, Status::Unknown, reason, message), now)
}

/// The time that a claim may spend in one phase.
struct Deadline {
    since: Option<Timestamp>,
    allowed: Duration,
    /// The reason of the event, and of the pool's condition, if the time runs out.
    reason: &'static str,
}

impl Deadline {
    /// Sets the condition that says what the claim waits for, and enforces the deadline.
    fn wait(self, view: &View, condition: Condition, now: Timestamp) -> Decision {
        let mut decision = self.enforce(view, &condition.message, now);
        decision.steps.insert(0, Step::SetCondition(condition));
        decision
    }

    fn enforce(self, view: &View, cause: &str, now: Timestamp) -> Decision {
        let grace =
            RECOVERY_GRACE.min(self.allowed).checked_sub(view.stable_for).filter(|left| !left.is_zero());
        match time::left(self.since.unwrap_or(now), self.allowed, now).or(grace) {
            Some(left) => Decision { steps: Vec::new(), requeue: Some(left) },
            None => {
                let message = format!("Gave up after {}: {cause}", text::duration(self.allowed));
                Step::Fail { reason: self.reason, message }.into()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{World, annotated, at, claim, claim_with, deleted, node, running_claim};

    const EXPIRY: i64 = 720 * 3600;

    /// The steps by name or reason, and the seconds until the next look.
    fn decide(world: &World, may_launch: bool, stable_for: u64, now: i64) -> (String, Option<u64>) {
        let stable_for = Duration::from_secs(stable_for);
        let view = View {
            index: &world.index,
            claim: world.claim(),
            pool: None,
            settings: &world.settings,
            may_launch,
            stable_for,
        };
        let Decision { steps, requeue } = next(&view, at(now));
        let name = |step: &Step| match step {
            Step::Delete(_) => "delete".to_owned(),
            Step::Expire { .. } => "expire".to_owned(),
            Step::SetCondition(condition) => condition.reason.clone(),
            Step::Fail { reason, .. } => (*reason).to_owned(),
            Step::Register(_) => "register".to_owned(),
            Step::Initialize(_) => "initialize".to_owned(),
            Step::Upkeep(_) => "upkeep".to_owned(),
        };
        (steps.iter().map(name).collect::<Vec<_>>().join(" "), requeue.map(|wait| wait.as_secs()))
    }

    fn launching() -> World {
        let mut claim = claim("a");
        claim.status.get_or_insert_default().conditions.summarize(&[LAUNCHED], None, at(0));
        World::new().with(claim)
    }

    #[test]
    fn each_phase_has_its_step_and_its_deadline() {
        let joining = || World::new().with(claim_with("a", &[LAUNCHED]));
        let registered = || World::new().with(claim_with("a", &[LAUNCHED, REGISTERED]));
        let mut twin = node("a", true);
        twin.metadata.name = Some("twin".into());
        let cases = [
            (World::new().with(claim("a")), 9999, ""),
            (launching(), 299, ""),
            (launching(), 300, "LaunchFailed"),
            (joining(), 899, "NodeNotFound"),
            (joining(), 900, "NodeNotFound RegistrationFailed"),
            (joining().with(node("a", false)), 9999, "register"),
            (joining().with(node("a", true)).with(twin), 1, "MultipleNodesFound"),
            (registered().with(node("a", false)), 1799, "NodeNotReady"),
            (registered().with(node("a", false)), 1800, "NodeNotReady InitializationFailed"),
            (registered(), 1, "NodeNotFound"),
            (registered().with(node("a", true)), 9999, "initialize"),
            (World::running(), 1, "upkeep"),
            (World::running(), EXPIRY, "expire upkeep"),
            (World::running().with(deleted(node("a", true))), 1, ""),
            (World::running().with(deleted(running_claim("a"))), EXPIRY, ""),
            (World::new().with(annotated(claim("a"), annotation::FAILED, "LaunchFailed")), EXPIRY, "delete"),
        ];
        for (row, (world, now, expected)) in cases.iter().enumerate() {
            assert_eq!(decide(world, true, 9999, *now).0, *expected, "row {row}");
        }
    }

    #[test]
    fn a_deadline_waits_for_the_gate_and_for_a_minute_after_a_restart() {
        let cases = [(true, 9999, 100, 200), (false, 9999, 400, 1), (true, 15, 400, 45)];
        for (may_launch, stable_for, now, wait) in cases {
            assert_eq!(decide(&launching(), may_launch, stable_for, now), (String::new(), Some(wait)));
        }
        assert_eq!(decide(&World::running(), true, 0, EXPIRY - 7).1, Some(7));
    }

    #[test]
    fn only_a_lasting_error_of_the_bootstrap_fails_the_claim() {
        let cases = [
            (
                CloudError::BootstrapFailed { exit_code: Some(1), message: String::new() },
                Some("BootstrapFailed"),
            ),
            (CloudError::Invalid(String::new()), Some("BootstrapFailed")),
            (CloudError::Gone, Some("InstanceGone")),
            (CloudError::retry("busy"), None),
        ];
        for (error, reason) in cases {
            assert_eq!(bootstrap_failure(&error).map(|(reason, _)| reason), reason, "{error}");
        }
    }
}
