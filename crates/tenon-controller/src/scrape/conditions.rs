//! A series for each condition of each pool, claim and node.

use std::fmt;

use jiff::Timestamp;

use tenon_planner::Snapshot;

use crate::{
    cluster::Cluster,
    metrics::{ConditionState, Page, seconds_since},
};

/// A name, a deletion time and conditions.
type Object<'a> = (&'a str, Option<Timestamp>, Vec<ConditionState<'a>>);

pub fn write(page: &mut Page, cluster: &Cluster, snapshot: &Snapshot) -> fmt::Result {
    let pools = snapshot.pools.iter().map(|pool| &pool.object).map(|pool| {
        let deleted_at = pool.metadata.deletion_timestamp.as_ref().map(|time| time.0);
        (pool.name(), deleted_at, ConditionState::all(pool.conditions()))
    });
    write_kind(page, "nodepool", pools)?;
    let claims = snapshot.nodes.iter().filter_map(|node| node.claim.as_ref());
    write_kind(
        page,
        "nodeclaim",
        claims.map(|c| (c.name(), c.deleted_at(), ConditionState::all(c.conditions()))),
    )?;
    let nodes: Vec<_> = cluster.index().nodes().cloned().collect();
    write_kind(
        page,
        "node",
        nodes.iter().map(|node| (node.name.as_str(), node.deleted_at, ConditionState::of_node(node))),
    )
}

fn write_kind<'a>(
    page: &mut Page,
    kind: &str,
    objects: impl Iterator<Item = Object<'a>> + Clone,
) -> fmt::Result {
    let mut gauge = |suffix, help, value: fn(&ConditionState) -> f64| {
        page.gauge(&format!("operator_{kind}_status_condition_{suffix}"), help)?;
        objects.clone().try_for_each(|(name, _, states)| {
            states.iter().try_for_each(|state| {
                let ConditionState { kind, status, reason, .. } = *state;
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
