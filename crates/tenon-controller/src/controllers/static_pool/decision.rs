//! Whether a static pool needs a plan, and what its condition says. The planner's `replicas` module makes the plan.

use tenon_api::{Condition, NodePool, Status, names::condition::REPLICAS_LAUNCHED, text};
use tenon_planner::replicas::Scaling;
use tenon_runtime::Blocked;
use tenon_state::Index;

/// Answers from the index, so that a pool that has its replicas costs no snapshot.
pub fn needs_plan(index: &Index, pool: &NodePool) -> bool {
    let staying = index
        .claims_of(pool.name())
        .try_fold(0, |count, claim| (!index.phase(claim).is_leaving()).then_some(count + 1));
    let is_complete = staying == pool.spec.replicas && pool.conditions().is_true(REPLICAS_LAUNCHED);
    // The last `replicas` that could be read may not be what is wanted now.
    !is_complete && index.why_unreadable::<NodePool>(pool.name()).is_none()
}

/// `gate` is what the write gate says of new claims. The result is `None` while claims are being made, which says
/// nothing about whether they will launch.
pub fn condition(
    index: &Index,
    pool: &NodePool,
    scaling: &Scaling,
    gate: Result<(), Blocked>,
) -> Option<Condition> {
    let blocked = gate.err().filter(|_| !scaling.launch.is_empty());
    let Some(obstacle) = blocked.map(|blocked| blocked.to_string()).or(scaling.obstacle.clone()) else {
        let is_launched = scaling.launch.is_empty()
            && index.claims_of(pool.name()).all(|claim| claim.provider_id().is_some());
        return is_launched.then(|| Condition::met(REPLICAS_LAUNCHED, ""));
    };
    let (has, wanted) = (text::count(scaling.nodes, "node"), pool.spec.replicas.unwrap_or_default());
    Some(Condition::new(
        REPLICAS_LAUNCHED,
        Status::False,
        "LaunchBlocked",
        format!("the pool has {has} of {wanted}: {obstacle}"),
    ))
}

#[cfg(test)]
mod tests {
    use tenon_planner::{Options, replicas};

    use super::*;
    use crate::fixtures::{World, at, claim, deleted, pool, running_claim};

    #[test]
    fn the_condition_is_true_once_every_replica_has_a_vm() {
        let cases = [
            (World::running(), 1, Ok(()), false, Some(Status::True)),
            (World::running(), 1, Err(Blocked::Paused), false, Some(Status::True)),
            (World::running(), 2, Ok(()), true, None),
            (World::running(), 2, Err(Blocked::Paused), true, Some(Status::False)),
            (World::running().with(claim("b")), 2, Ok(()), false, None),
            (World::running().with(deleted(running_claim("b"))), 1, Ok(()), true, Some(Status::True)),
        ];
        for (row, (world, replicas, gate, is_planned, expected)) in cases.into_iter().enumerate() {
            let mut pool = pool();
            pool.spec.replicas = Some(replicas);
            pool.status.get_or_insert_default().conditions.set(
                Condition::met(REPLICAS_LAUNCHED, ""),
                None,
                at(0),
            );
            let world = world.with(pool.clone());
            let snapshot = world.snapshot();
            let scaling = replicas::scale(&snapshot, &Options::default(), &snapshot.pools[0], at(1));
            let status = condition(&world.index, &pool, &scaling, gate).map(|condition| condition.status);
            assert_eq!((needs_plan(&world.index, &pool), status), (is_planned, expected), "row {row}");
        }
    }
}
