//! What reports say about commitments.

use serde::Serialize;
use tenon_planner::{Snapshot, bill::Settlement};

use crate::{
    html::{Cell, Table},
    output::{PLAIN, Page},
};

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct CommitmentUse {
    name: String,
    used_percent: f64,
}

impl CommitmentUse {
    pub fn new(name: &str, share: f64) -> Self {
        Self { name: name.to_owned(), used_percent: (share * 1000.0).round() / 10.0 }
    }

    pub fn all(settlement: &Settlement) -> Vec<Self> {
        settlement.usage().map(|(cover, share)| Self::new(&cover.name, share)).collect()
    }

    pub fn write_all(heading: &str, all: &[Self], page: &mut Page) {
        page.table(
            [heading, ">USED"],
            all.iter().map(|it| (PLAIN, [it.name.clone(), format!("{:.0}%", it.used_percent)])),
        );
    }

    pub fn table(heading: &str, all: &[Self]) -> Table {
        Table::new(
            heading,
            ["Name", "Used"],
            all.iter().map(|it| [Cell::text(&it.name), Cell::bar(it.used_percent / 100.0)]),
        )
    }
}

/// Where the snapshot's commitments make its bill other than the true one.
pub(crate) fn warnings(snapshot: &Snapshot) -> impl Iterator<Item = String> {
    snapshot
        .commitments
        .in_force
        .iter()
        .filter_map(|cover| Some(format!("Commitment {}: {}.", cover.name, cover.gap.as_ref()?)))
}

/// For a report that gives the whole bill.
pub(crate) fn note(snapshot: &Snapshot) -> Option<String> {
    let unpriced = snapshot.commitments.in_force.iter().filter(|cover| cover.hourly_amount.is_none());
    let names = tenon_api::text::list(unpriced.map(|cover| &cover.name), 5);
    (!names.is_empty()).then(|| {
        format!("Reservations without an hourlyAmount count as paid for, and are not in the bill: {names}.")
    })
}
