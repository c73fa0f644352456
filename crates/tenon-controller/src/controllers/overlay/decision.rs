//! What a NodeOverlay's status should be.

use jiff::Timestamp;
use tenon_api::{Condition, NodeOverlay, NodeOverlayStatus, Status, names::condition::VALIDATION_SUCCEEDED};
use tenon_planner::overlay::Rejection;

pub fn next(overlay: &NodeOverlay, rejection: Option<&Rejection>, now: Timestamp) -> NodeOverlayStatus {
    let condition = rejection.map_or(Condition::met(VALIDATION_SUCCEEDED, ""), |rejection| {
        let reason = if let Rejection::Invalid(_) = rejection { "RuntimeValidation" } else { "Conflict" };
        Condition::new(VALIDATION_SUCCEEDED, Status::False, reason, rejection.to_string())
    });
    let mut status = overlay.status.clone().unwrap_or_default();
    status.conditions.set(condition, overlay.metadata.generation, now);
    status.conditions.summarize(&[VALIDATION_SUCCEEDED], overlay.metadata.generation, now);
    status
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tenon_api::names::condition::READY;

    use super::*;
    use crate::fixtures::{World, at};

    #[test]
    fn an_overlay_is_ready_unless_it_is_invalid_or_conflicts() {
        let cases = [
            ("a", "1", true, VALIDATION_SUCCEEDED),
            ("b", "2", false, "Conflict"),
            ("c", "dear", false, "RuntimeValidation"),
        ];
        let overlay = |name: &str, price: &str| -> NodeOverlay {
            serde_json::from_value(
                json!({"metadata": {"name": name}, "spec": {"requirements": [], "price": price}}),
            )
            .unwrap()
        };
        let world =
            cases.iter().fold(World::new(), |world, (name, price, ..)| world.with(overlay(name, price)));
        let overlaid = tenon_state::overlaid(&world.index, &world);
        let outcome = |(name, price, ..): (&str, &str, _, _)| {
            let status = next(&overlay(name, price), overlaid.rejected.get(name), at(0));
            (
                status.conditions.is_true(READY),
                status.conditions.get(VALIDATION_SUCCEEDED).unwrap().reason.clone(),
            )
        };
        let (mut found, mut expected) =
            (cases.map(outcome), cases.map(|(_, _, is_ready, reason)| (is_ready, reason.to_owned())));
        // Which of two overlays of equal weight wins is the planner's to test.
        found.sort();
        expected.sort();
        assert_eq!(found, expected);
    }
}
