//! Whether a claim can be launched, as which offering, and what to do when that fails.

use tenon_api::{Choice, Condition, NodeClaim, Status, names::condition::LAUNCHED};
use tenon_cloud::{ClassState, CloudError};
use tenon_planner::Catalog;

pub const NO_CAPACITY: &str = "InsufficientCapacityError";

pub struct View<'a> {
    pub claim: &'a NodeClaim,
    pub class: &'a ClassState,
    pub has_catalog: bool,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    /// Set this condition, and look again shortly.
    AwaitClass(Condition),
    Fail {
        reason: &'static str,
        message: String,
    },
    Create,
}

/// The launch's deadline is the lifecycle controller's, so this needs no time.
pub fn next(view: &View) -> Step {
    let class = &view.claim.class().name;
    let is_checked = *view.class != ClassState::Unknown;
    match view.class.problem() {
        Some(problem) if is_checked => {
            Step::Fail { reason: "NodeClassNotReady", message: format!("The class {class} {problem}") }
        }
        None if view.has_catalog => Step::Create,
        _ => {
            let message = format!("the class {class} or its sizes are not known yet");
            Step::AwaitClass(Condition::new(LAUNCHED, Status::Unknown, "NodeClassReadinessUnknown", message))
        }
    }
}

/// The offering in the claim's plan, unless it is known to be unavailable. Limits, quota and spend already count it.
pub fn planned_choice(claim: &NodeClaim, catalog: &Catalog, tried: &[Choice]) -> Option<Choice> {
    let is_available = |choice: &Choice| catalog.find(choice).is_some_and(|(_, offering)| offering.available);
    claim.plan().choice.filter(|planned| is_available(planned) && !tried.contains(planned))
}

#[derive(Debug, PartialEq)]
pub enum Reaction {
    /// With the cause.
    TryAnother(String),
    Fail {
        reason: &'static str,
        message: String,
    },
    /// Try the same offering later, with this condition meanwhile.
    Retry(Option<Condition>),
}

/// `may_launch` is whether the write gate allows launches now.
pub fn after_error(error: &CloudError, choice: &Choice, may_launch: bool) -> Reaction {
    match error {
        CloudError::Unavailable { .. } => Reaction::TryAnother(format!("{choice} is unavailable: {error}")),
        CloudError::Exhausted { .. } => Reaction::Fail { reason: NO_CAPACITY, message: error.to_string() },
        CloudError::Invalid(cause) => Reaction::Fail { reason: "LaunchFailed", message: cause.clone() },
        // Launches are allowed, so what the gate refused was the deletion of a failed VM.
        CloudError::Blocked(blocked) if may_launch => Reaction::Fail {
            reason: NO_CAPACITY,
            message: format!("{choice} failed, and its VM may not be removed for another try: {blocked}"),
        },
        CloudError::Blocked(_) => Reaction::Retry(None),
        _ => Reaction::Retry(Some(Condition::new(
            LAUNCHED,
            Status::Unknown,
            "CreateInstanceFailed",
            error.to_string(),
        ))),
    }
}

#[cfg(test)]
mod tests {
    use tenon_api::{PlanRecord, Record, names::ON_DEMAND};
    use tenon_runtime::Blocked;

    use super::*;
    use crate::fixtures::{catalog, claim};

    #[test]
    fn a_class_that_is_not_known_yet_is_awaited_and_a_bad_one_fails_the_claim() {
        let ready = ClassState::Ready { generation: 1, revision: String::new() };
        let cases = [
            (ready.clone(), true, "create"),
            (ready, false, "await"),
            (ClassState::Unknown, true, "await"),
            (ClassState::NotFound, false, "NodeClassNotReady"),
            (ClassState::Terminating, true, "NodeClassNotReady"),
        ];
        for (class, has_catalog, expected) in cases {
            let step = match next(&View { claim: &claim("a"), class: &class, has_catalog }) {
                Step::Create => "create",
                Step::AwaitClass(_) => "await",
                Step::Fail { reason, .. } => reason,
            };
            assert_eq!(step, expected, "{class:?}");
        }
    }

    #[test]
    fn the_planned_offering_is_tried_once_if_it_is_on_sale() {
        let choice = |zone: &str| Choice {
            instance_type: "small".into(),
            zone: zone.into(),
            capacity_type: ON_DEMAND.into(),
        };
        for (zone, tried, expected) in [("a", "b", true), ("a", "a", false), ("unlisted", "b", false)] {
            let mut claim = claim("a");
            PlanRecord { choice: Some(choice(zone)), ..PlanRecord::default() }.write(&mut claim.metadata);
            assert_eq!(planned_choice(&claim, &catalog(), &[choice(tried)]), expected.then(|| choice(zone)));
        }
    }

    #[test]
    fn each_error_has_its_reaction() {
        let (code, message) = (String::new, String::new);
        let cases = [
            (CloudError::Unavailable { code: code(), message: message() }, true, "another"),
            (CloudError::Exhausted { code: code(), message: message() }, true, NO_CAPACITY),
            (CloudError::Invalid(message()), true, "LaunchFailed"),
            (CloudError::Blocked(Blocked::Paused), true, NO_CAPACITY),
            (CloudError::Blocked(Blocked::Paused), false, "retry quietly"),
            (CloudError::retry("throttled"), true, "retry"),
        ];
        for (error, may_launch, expected) in cases {
            let reaction = match after_error(&error, &Choice::default(), may_launch) {
                Reaction::TryAnother(_) => "another",
                Reaction::Fail { reason, .. } => reason,
                Reaction::Retry(None) => "retry quietly",
                Reaction::Retry(Some(_)) => "retry",
            };
            assert_eq!(reaction, expected, "{error:?}");
        }
    }
}
