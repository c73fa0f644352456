//! What becomes of each node that is booked for a request.

use std::{collections::HashSet, sync::Arc};

use jiff::Timestamp;
use tenon_api::{
    Booking, ClaimPhase, NodeClaim,
    names::{condition, taint},
    time,
};
use tenon_state::Index;

use super::progress::Progress;
use crate::settings::Settings;

#[derive(Debug, PartialEq)]
pub enum Fate {
    Taint,
    /// Until it is initialized, for which it may need a DaemonSet that does not tolerate the taint.
    Untaint,
    Release,
    GiveBack,
}

/// The bookings that need a change. `is_abandoned` says whether a booking's attempt has been given up, though its
/// request may not show that.
pub fn fates(
    index: &Index,
    is_abandoned: impl Fn(&Booking) -> bool,
    settings: &Settings,
    now: Timestamp,
) -> Vec<(Arc<NodeClaim>, Booking, Fate)> {
    let starting = index.bookings().filter(|(claim, _)| !claim.conditions().is_true(condition::INITIALIZED));
    let incomplete: HashSet<_> = starting.map(|(_, booking)| &booking.uid).collect();
    let fate = |claim: &NodeClaim, booking: &Booking| {
        let request = index
            .requests()
            .get(&booking.request)
            .filter(|it| it.metadata.uid.as_ref() == Some(&booking.uid));
        let is_abandoned =
            is_abandoned(booking) || request.is_some_and(|it| booking.attempt < Progress::of(it).attempt);
        let (phase, node) = (index.phase(claim), index.node_of(claim));
        if phase.is_deleted() || phase == ClaimPhase::Failed {
            None
        } else if is_abandoned || request.is_none_or(|it| it.is_over()) {
            let is_unused = booking.is_bought
                && !index.has_pods_to_move(claim)
                && node.is_none_or(|node| !node.do_not_disrupt);
            // Nodes that have all been ready for the request are their pool's to consolidate.
            let gives_back = is_unused && (is_abandoned || incomplete.contains(&booking.uid));
            Some(if gives_back { Fate::GiveBack } else { Fate::Release })
        } else if phase.is_leaving() {
            // Its notice may be called off, and by then another node has taken its place.
            Some(Fate::Release)
        } else if phase == ClaimPhase::Running {
            let is_tainted = booking.is_tainted && node.is_some_and(|it| it.has_taint(taint::RESERVED));
            (settings.reserve_nodes && !is_tainted).then_some(Fate::Taint)
        } else {
            let registered = claim.conditions().true_since(condition::REGISTERED);
            let is_slow =
                registered.is_some_and(|at| time::left(at, settings.reservation_timeout, now).is_none());
            (booking.is_tainted && phase.is_starting() && is_slow).then_some(Fate::Untaint)
        }
    };
    index
        .bookings()
        .filter_map(|(claim, booking)| fate(claim, booking).map(|it| (claim.clone(), booking.clone(), it)))
        .collect()
}
