//! Writes the record of a command on its claims, and the record of a rollout on its pool.

use jiff::Timestamp;
use tenon_api::{
    Condition, DisruptionRecord, NodeClaim, NodePool, NodePoolStatus, Record, RolloutRecord, Status, Stored,
    names::condition::ROLLOUT_HALTED,
};
use tenon_cloud::ClassState;
use tenon_planner::{
    Snapshot,
    disruption::{DisruptionTimeouts, rollout},
};
use tenon_runtime::{Result, now};
use tenon_state::rollout_copy::{self, VersionedRollout};

use crate::{
    cluster::Cluster,
    events::Recorder,
    writer::{Writer, set_condition},
};

pub struct Records<'a> {
    pub cluster: &'a Cluster,
    pub writer: &'a Writer,
    pub events: &'a Recorder,
    pub timeouts: DisruptionTimeouts,
}

impl Records<'_> {
    /// `None` removes the record.
    pub async fn write_disruption(&self, claim: &str, record: Option<&DisruptionRecord>) -> Result<()> {
        let write = |claim: &mut NodeClaim| match record {
            Some(record) => record.write(&mut claim.metadata),
            None => DisruptionRecord::remove(&mut claim.metadata),
        };
        self.writer.edit_claim(claim, write).await.map(drop)
    }

    /// Identifies what the pool's new nodes are made from. `None` while its class is not ready.
    pub fn revision(&self, pool: &NodePool) -> Option<String> {
        match self.cluster.classes.state(pool.class()) {
            ClassState::Ready { revision, .. } => Some(rollout::revision_of(pool, &revision)),
            _ => None,
        }
    }

    /// Changes a pool's rollout record, its copy on a claim, and the condition that shows a halt.
    pub async fn edit_rollout(
        &self,
        name: &str,
        change: impl Fn(&mut RolloutRecord, &NodePool) + Sync,
    ) -> Result<()> {
        let edit = |pool: &mut NodePool| {
            let copy = rollout_copy::newest(&self.cluster.index(), name);
            edit_versioned(pool, &copy, &change, now());
        };
        self.writer.edit_pool(name, edit).await?;
        let Some(pool) = self.cluster.pool(name) else { return Ok(()) };
        self.copy_to_claim(&pool).await;
        self.show_halt(&pool).await
    }

    /// Brings every pool's record up to date. One that cannot be written does not hold up the others.
    pub async fn advance_rollouts(&self, snapshot: &Snapshot) -> Result<()> {
        let (now, mut outcome) = (now(), Ok(()));
        for pool in &snapshot.pools {
            let advance = |record: &mut RolloutRecord, pool: &NodePool| {
                rollout::advance(record, snapshot, pool, self.revision(pool).as_deref(), &self.timeouts, now);
            };
            outcome = outcome.and(self.edit_rollout(pool.name(), advance).await);
        }
        outcome
    }

    /// After a failure the pool still has the record, and the next pass copies it again.
    async fn copy_to_claim(&self, pool: &NodePool) {
        let Some(claim) = rollout_copy::claim_to_copy_to(&self.cluster.index(), pool).cloned() else {
            return;
        };
        let stored = VersionedRollout::of(&pool.metadata);
        if let Err(error) =
            self.writer.edit_claim(claim.name(), |claim| stored.write(&mut claim.metadata)).await
        {
            self.events.warning(
                &claim,
                "FailedUpdate",
                format!("Cannot store a copy of the pool's rollout record: {error}"),
            );
        }
    }

    async fn show_halt(&self, pool: &NodePool) -> Result<()> {
        let halted = pool.rollout().or_default().halt(now()).map(|halt| {
            let message = format!(
                "{}. The old nodes stay. The rollout resumes when the NodePool or its class changes, or at {}",
                halt.message, halt.until
            );
            Condition::new(ROLLOUT_HALTED, Status::True, &format!("{:?}", halt.fault), message)
        });
        if halted.is_some() || pool.conditions().get(ROLLOUT_HALTED).is_some() {
            let show = |status: &mut NodePoolStatus| match &halted {
                Some(condition) => set_condition(&mut status.conditions, pool, condition.clone()),
                None => status.conditions.remove(ROLLOUT_HALTED),
            };
            self.writer.edit_pool_status(pool.name(), show).await?;
        }
        Ok(())
    }
}

/// Applies `change` to the newer of the pool's record and its `copy`, and gives the result a higher version.
fn edit_versioned(
    pool: &mut NodePool,
    copy: &VersionedRollout,
    change: impl Fn(&mut RolloutRecord, &NodePool),
    now: Timestamp,
) {
    if copy.version > VersionedRollout::of(&pool.metadata).version {
        copy.write(&mut pool.metadata);
    }
    let before = match pool.rollout() {
        // It stays as it is, for the release that wrote it or for a person.
        Stored::Unreadable(_) => return,
        readable => readable.or_default(),
    };
    let mut record = before.clone();
    change(&mut record, pool);
    if record != before {
        record.write(&mut pool.metadata);
    }
    let mut stored = VersionedRollout::of(&pool.metadata);
    // An earlier release writes no version, and a user who removes the record leaves its version behind.
    let was_changed_by_others = stored.version == copy.version && stored.json != copy.json;
    if record != before || was_changed_by_others {
        stored.version = Some(now.as_millisecond()).max(stored.version.map(|last| last.saturating_add(1)));
        stored.write(&mut pool.metadata);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{at, pool};

    #[test]
    fn a_dropped_record_is_restored_and_a_removed_or_unreadable_one_is_respected() {
        let versioned =
            |version, json: Option<&str>| VersionedRollout { version, json: json.map(str::to_owned) };
        let (one, now) = (Some(r#"{"replaced":1}"#), Some(at(0).as_millisecond()));
        let cases = [
            (versioned(None, None), 0, versioned(Some(5), one)),
            (versioned(Some(5), None), 0, versioned(now, None)),
            (versioned(Some(5), one), 0, versioned(Some(5), one)),
            (versioned(Some(5), one), 1, versioned(now, Some(r#"{"replaced":2}"#))),
            (versioned(Some(5), Some("damaged")), 1, versioned(Some(5), Some("damaged"))),
        ];
        for (own, added, expected) in cases {
            let mut pool = pool();
            own.write(&mut pool.metadata);
            edit_versioned(&mut pool, &versioned(Some(5), one), |record, _| record.replaced += added, at(0));
            assert_eq!(VersionedRollout::of(&pool.metadata), expected, "{own:?}");
        }
    }
}
