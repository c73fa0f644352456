//! Capacity reservations: units of one size and zone that are billed whether or not a VM uses them.
//!
//! A node within the units needs no quota, since the reservation took that. The units that are free are kept in the
//! snapshot's quota, under the reservation's ID.

use std::sync::Arc;

use tenon_api::names::annotation;

use crate::{Node, Quota, Snapshot, Stage};

#[derive(Clone, Debug, PartialEq)]
pub struct Reservation {
    pub id: Arc<str>,
    pub size: String,
    /// Less those that VMs from outside the cluster hold.
    pub units: u32,
}

/// The ID of the reservation that a node is associated with, or will be once it is launched.
pub(crate) fn of_node(node: &Node) -> Option<&str> {
    let claim = node.claim.as_ref()?;
    if node.stage != Stage::Planned {
        return claim.annotation(annotation::CAPACITY_RESERVATION);
    }
    let reserved = node.size.as_ref()?.offerings.iter().filter(|it| it.reservation.is_some());
    let mut own = reserved.filter(|it| it.labels.iter().all(|(key, value)| node.label(key) == Some(value)));
    own.next()?.reservation.as_deref()
}

/// The units that each reservation has left, and the nodes without a VM that will need quota of their own.
pub fn units_left(snapshot: &Snapshot) -> (Quota, Vec<&Node>) {
    let reservations = snapshot.pools.iter().flat_map(|pool| pool.catalog.reservations.iter());
    let mut left: Quota = reservations.map(|it| (it.id.to_string(), it.units.into())).collect();
    // A leaving node holds its unit until its VM is gone.
    let (planned, launched): (Vec<_>, Vec<_>) =
        snapshot.nodes.iter().map(Arc::as_ref).partition(|node| node.stage == Stage::Planned);
    let mut takes_unit = |node: &Node| {
        let units = (!left.is_empty()).then(|| of_node(node)).flatten().and_then(|id| left.get_mut(id));
        units.is_some_and(|units| std::mem::replace(units, *units - 1) > 0)
    };
    launched.into_iter().for_each(|node| _ = takes_unit(node));
    let beyond = planned.into_iter().filter(|node| !takes_unit(node)).collect();
    (left, beyond)
}
