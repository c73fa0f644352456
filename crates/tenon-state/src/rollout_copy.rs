//! Where a pool's rollout record is. It is an annotation of the pool, which `kubectl replace` and a restore from
//! Git drop. So one of the pool's claims has a copy, and a version beside each says which is newer.
//!
//! A user who removes only the record leaves its version, so that removal stands, and resumes a halted rollout.

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use tenon_api::{
    NodeClaim, NodePool,
    names::annotation::{ROLLOUT, ROLLOUT_VERSION},
};

use crate::index::Index;

/// The two annotations, as a pool or a claim has them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct VersionedRollout {
    /// Milliseconds of Unix time, so that a pool from an old export has a lower one.
    pub version: Option<i64>,
    pub json: Option<String>,
}

impl VersionedRollout {
    pub fn of(metadata: &ObjectMeta) -> Self {
        let get = |key| metadata.annotations.as_ref()?.get(key);
        Self { version: get(ROLLOUT_VERSION).and_then(|text| text.parse().ok()), json: get(ROLLOUT).cloned() }
    }

    pub fn write(&self, metadata: &mut ObjectMeta) {
        for (key, value) in
            [(ROLLOUT, self.json.clone()), (ROLLOUT_VERSION, self.version.map(|it| it.to_string()))]
        {
            match value {
                Some(value) => {
                    drop(metadata.annotations.get_or_insert_default().insert(key.to_owned(), value))
                }
                None => metadata.annotations.iter_mut().for_each(|all| drop(all.remove(key))),
            }
        }
    }
}

/// The newest copy of a pool's record.
pub fn newest(index: &Index, pool: &str) -> VersionedRollout {
    let holders = index.claims_of(pool).filter(|claim| claim.annotation(ROLLOUT_VERSION).is_some());
    holders
        .map(|claim| VersionedRollout::of(&claim.metadata))
        .max_by_key(|copy| copy.version)
        .unwrap_or_default()
}

/// The pool with its record, also if that has been dropped and is not written back yet.
pub fn restored(index: &Index, pool: &Arc<NodePool>) -> Arc<NodePool> {
    let (copy, mut pool) = (newest(index, pool.name()), pool.clone());
    if copy.version > VersionedRollout::of(&pool.metadata).version {
        copy.write(&mut Arc::make_mut(&mut pool).metadata);
    }
    pool
}

/// The claim that the pool's record must be copied to, unless a claim that is staying has it already.
pub fn claim_to_copy_to<'a>(index: &'a Index, pool: &'a NodePool) -> Option<&'a Arc<NodeClaim>> {
    let own = VersionedRollout::of(&pool.metadata);
    own.version?;
    let undeleted = index.claims_of(pool.name()).filter(|claim| claim.deleted_at().is_none());
    let holder = undeleted.max_by_key(|claim| {
        let version = claim.annotation(ROLLOUT_VERSION).and_then(|text| text.parse::<i64>().ok());
        // A claim that is still starting may fail, and take the copy with it.
        (!index.phase(claim).is_leaving(), claim.node_name().is_some(), version)
    })?;
    let is_needed = own.json.is_some() || newest(index, pool.name()).json.is_some();
    (is_needed && VersionedRollout::of(&holder.metadata).version < own.version).then_some(holder)
}
