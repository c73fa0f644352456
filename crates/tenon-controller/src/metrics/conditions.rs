//! A series for each condition of each pool, claim and node.

use std::fmt;

use jiff::Timestamp;
use tenon_api::{Conditions, Status};
use tenon_planner::Snapshot;

use super::{Page, page::seconds_since};
use crate::{Context, index::NodeInfo};

/// A condition of any kind of object.
pub(super) struct State<'a> {
    pub kind: &'a str,
    pub status: &'a str,
    pub reason: &'a str,
    pub since: Option<Timestamp>,
}

impl<'a> State<'a> {
    pub fn all(conditions: &'a Conditions) -> Vec<Self> {
        let state = |condition: &'a tenon_api::Condition| Self {
            kind: &condition.kind,
            status: match condition.status {
                Status::True => "True",
                Status::False => "False",
                Status::Unknown => "Unknown",
            },
            reason: &condition.reason,
            since: Some(condition.last_transition_time),
        };
        conditions.iter().map(state).collect()
    }

    pub fn of_node(node: &'a NodeInfo) -> Vec<Self> {
        let conditions = node.conditions.iter();
        conditions
            .map(|c| Self { kind: &c.kind, status: &c.status, reason: &c.reason, since: c.since })
            .collect()
    }
}

/// A name, a deletion time and conditions.
type Object<'a> = (&'a str, Option<Timestamp>, Vec<State<'a>>);

pub fn write(page: &mut Page, context: &Context, snapshot: &Snapshot) -> fmt::Result {
    let pools = snapshot.pools.iter().map(|pool| &pool.object).map(|pool| {
        let deleted_at = pool.metadata.deletion_timestamp.as_ref().map(|time| time.0);
        (pool.name(), deleted_at, State::all(pool.conditions()))
    });
    write_kind(page, "nodepool", pools)?;
    let claims = snapshot.nodes.iter().filter_map(|node| node.claim.as_ref());
    write_kind(page, "nodeclaim", claims.map(|c| (c.name(), c.deleted_at(), State::all(c.conditions()))))?;
    let nodes: Vec<_> = context.index().nodes().cloned().collect();
    write_kind(
        page,
        "node",
        nodes.iter().map(|node| (node.name.as_str(), node.deleted_at, State::of_node(node))),
    )
}

fn write_kind<'a>(
    page: &mut Page,
    kind: &str,
    objects: impl Iterator<Item = Object<'a>> + Clone,
) -> fmt::Result {
    let mut gauge = |suffix, help, value: fn(&State) -> f64| {
        page.gauge(&format!("operator_{kind}_status_condition_{suffix}"), help)?;
        objects.clone().try_for_each(|(name, _, states)| {
            states.iter().try_for_each(|state| {
                let State { kind, status, reason, .. } = *state;
                let labels = [
                    ("namespace", ""),
                    ("name", name),
                    ("type", kind),
                    ("status", status),
                    ("reason", reason),
                ];
                page.sample(&labels, value(state))
            })
        })
    };
    gauge("count", "Always 1, for each condition", |_| 1.0)?;
    gauge("current_status_seconds", "How long the condition has had its status", |state| {
        state.since.map_or(0.0, seconds_since)
    })?;
    let name = format!("operator_{kind}_termination_current_time_seconds");
    page.gauge(&name, "How long the object has been in deletion")?;
    let mut deleted = objects.filter_map(|(name, deleted_at, _)| Some((name, deleted_at?)));
    deleted.try_for_each(|(name, at)| page.sample(&[("namespace", ""), ("name", name)], seconds_since(at)))
}
