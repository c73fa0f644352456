//! What a Commitment's status should be.

use jiff::Timestamp;
use tenon_api::{
    Commitment, CommitmentStatus, Condition, Status,
    names::condition::{RATES_KNOWN, READY},
};
use tenon_planner::bill::Gap;

/// `usage` is the share in use and what it fails to cover, for a commitment that is in force.
pub fn next(commitment: &Commitment, usage: Option<(f64, Option<&Gap>)>, now: Timestamp) -> CommitmentStatus {
    let mut status = commitment.status.clone().unwrap_or_default();
    if status.observed_quantity.is_some_and(|before| commitment.quantity() < before) {
        status.reduced_at = Timestamp::from_second(now.as_second()).ok();
    }
    status.observed_quantity = Some(commitment.quantity());
    status.used_percent = Some(usage.map_or(0, |(used, _)| (used * 100.0).round() as i32));
    let ready = match (commitment.problem(), commitment.spec.expires.filter(|end| *end <= now)) {
        (Some(problem), _) => Condition::new(READY, Status::False, "Invalid", problem.to_string()),
        (None, Some(end)) => Condition::new(READY, Status::False, "Expired", format!("it ended at {end}")),
        (None, None) => Condition::met(READY, ""),
    };
    status.conditions.set(ready, commitment.metadata.generation, now);
    if let Some((_, gap)) = usage {
        let rates = gap.map_or(Condition::met(RATES_KNOWN, ""), |gap| {
            let reason = match gap {
                Gap::UnknownSize(_) => "UnknownSize",
                Gap::UnknownRatio(_) => "UnknownRatio",
                Gap::UnknownRates => "UnknownRates",
            };
            Condition::new(RATES_KNOWN, Status::False, reason, gap.to_string())
        });
        status.conditions.set(rates, commitment.metadata.generation, now);
    }
    status
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::at;

    fn commitment(count: i32, expires: Option<Timestamp>, status: Option<CommitmentStatus>) -> Commitment {
        let spec = json!({"reservedInstances": {"size": "small", "count": count}, "expires": expires});
        Commitment { status, ..Commitment::new("c", serde_json::from_value(spec).unwrap()) }
    }

    #[test]
    fn the_status_has_the_use_and_what_is_not_known() {
        let gap = Gap::UnknownRatio("small".into());
        for (count, expires, usage, percent, reasons) in [
            (4, None, Some((0.756, None)), 76, vec![READY, RATES_KNOWN]),
            (4, Some(at(9)), Some((1.0, Some(&gap))), 100, vec![READY, "UnknownRatio"]),
            (4, Some(at(0)), None, 0, vec!["Expired"]),
            (-1, None, None, 0, vec!["Invalid"]),
        ] {
            let status = next(&commitment(count, expires, None), usage, at(0));
            let found: Vec<_> = [READY, RATES_KNOWN]
                .iter()
                .filter_map(|it| Some(&*status.conditions.get(it)?.reason))
                .collect();
            assert_eq!((status.used_percent, found), (Some(percent), reasons));
        }
    }

    #[test]
    fn only_a_smaller_quantity_sets_the_time_of_reduction() {
        let mut status = None;
        for (second, count, reduced_at) in
            [(0, 4, None), (1, 5, None), (2, 3, Some(at(2))), (3, 3, Some(at(2)))]
        {
            let new = next(&commitment(count, None, status), Some((1.0, None)), at(second));
            assert_eq!(new.reduced_at, reduced_at);
            status = Some(new);
        }
    }
}
