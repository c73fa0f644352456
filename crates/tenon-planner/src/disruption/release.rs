//! When a commitment shrinks or expires, every node that it covered becomes dearer at the same moment. Each is
//! released to consolidation at a time of its own, so that the fleet is not replaced all at once.

use std::hash::BuildHasher;

use jiff::{SignedDuration, Timestamp};
use rustc_hash::FxBuildHasher;
use tenon_api::DisruptionReason;

use super::{DisruptionOptions, KeepReason};
use crate::{
    Node,
    bill::{Commitments, Meter},
};

/// The releases are spread evenly over this long.
const PERIOD: SignedDuration = SignedDuration::from_hours(4);

/// An empty node goes whatever becomes of the commitments.
pub(super) fn check(
    commitments: &Commitments,
    node: &Node,
    reason: DisruptionReason,
    options: &DisruptionOptions,
    now: Timestamp,
) -> Result<(), KeepReason> {
    if reason == DisruptionReason::Empty {
        return Ok(());
    } else if let Some(name) = &commitments.unreadable {
        return Err(KeepReason::CommitmentUnreadable(name.clone()));
    }
    let created = node.claim.as_ref().and_then(|claim| claim.created_at());
    for (cover, since) in commitments.reduced.iter().filter(|_| !options.ignore_delays) {
        let minutes = fastrand::Rng::with_seed(FxBuildHasher.hash_one(&node.name)).i64(1..=PERIOD.as_mins());
        let until = since.checked_add(SignedDuration::from_mins(minutes)).unwrap_or(Timestamp::MAX);
        let was_covered = || Meter::of_node(node).is_some_and(|meter| cover.taken_by(meter).is_some());
        if now < until && created.is_none_or(|time| time < *since) && was_covered() {
            return Err(KeepReason::CommitmentReduced { name: cover.name.clone(), until });
        }
    }
    Ok(())
}
