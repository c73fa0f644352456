//! Stores each pool's [`Rollout`], and shows a halt as a condition.

use tenon_api::{Condition, NodePool, Status, names::condition::ROLLOUT_HALTED};
use tenon_cloud::ClassState;
use tenon_planner::{Snapshot, disruption::Rollout};

use crate::{Context, Result, api, index::StoredRollout};

/// What the pool's new nodes are made from, if its class is ready.
pub(super) fn revision(context: &Context, pool: &NodePool) -> Option<String> {
    match context.cloud.class_state(&pool.class().name) {
        ClassState::Ready { revision, .. } => Some(Rollout::revision_of(pool, &revision)),
        _ => None,
    }
}

pub(super) async fn edit(
    context: &Context,
    name: &str,
    change: impl Fn(&mut Rollout, &NodePool) + Sync,
) -> Result<()> {
    let store = |pool: &mut NodePool| {
        let (copy, own) = (context.index().rollout_copy(name), StoredRollout::of(&pool.metadata));
        let mut stored = if copy.version > own.version { copy.clone() } else { own };
        stored.write(&mut pool.metadata);
        // A record that cannot be read stays as it is, for the release that wrote it or for a person.
        if let Ok(before) = Rollout::read(pool) {
            let mut rollout = before.clone();
            change(&mut rollout, pool);
            let is_changed = rollout != before;
            if is_changed {
                stored.json = rollout.to_json();
            }
            // An earlier release writes no version, and a user who removes the record leaves the old one.
            if is_changed || (stored.version == copy.version && stored.json != copy.json) {
                stored.version = Some(tenon_runtime::now().as_millisecond())
                    .max(stored.version.map(|last| last.saturating_add(1)));
            }
        }
        stored.write(&mut pool.metadata);
    };
    context.edit_pool(name, store).await?;
    let Some(pool) = context.pool(name) else { return Ok(()) };
    let holder = context.index().claim_for_rollout_copy(&pool).cloned();
    if let Some(holder) = holder {
        let stored = StoredRollout::of(&pool.metadata);
        // The pool has the record, and the next pass copies it again.
        if let Err(error) = context.edit_claim(holder.name(), |claim| stored.write(&mut claim.metadata)).await
        {
            context.events.warning(
                &holder,
                "FailedUpdate",
                format!("Cannot store a copy of the pool's rollout record: {error}"),
            );
        }
    }
    let halted = Rollout::of(&pool).halt(tenon_runtime::now()).map(|halt| {
        let message = format!(
            "{}. The old nodes stay. The rollout resumes when the NodePool or its class changes, or at {}",
            halt.message, halt.until
        );
        Condition::new(ROLLOUT_HALTED, Status::True, &format!("{:?}", halt.fault), message)
    });
    if halted.is_some() || pool.conditions().get(ROLLOUT_HALTED).is_some() {
        let show = |status: &mut tenon_api::NodePoolStatus| match &halted {
            Some(condition) => api::set_condition(&mut status.conditions, &*pool, condition.clone()),
            None => status.conditions.remove(ROLLOUT_HALTED),
        };
        context.edit_pool_status(name, show).await?;
    }
    Ok(())
}

/// Brings every pool's record up to date. One that cannot be written does not hold up the others.
pub(super) async fn advance(context: &Context, snapshot: &Snapshot) -> Result<()> {
    let (pace, now) = (context.settings.disruption.pace(), tenon_runtime::now());
    let mut outcome = Ok(());
    for pool in &snapshot.pools {
        let advance = |rollout: &mut Rollout, pool: &NodePool| {
            rollout.advance(snapshot, pool, revision(context, pool).as_deref(), &pace, now);
        };
        outcome = outcome.and(edit(context, pool.name(), advance).await);
    }
    outcome
}
