//! What a pool's status should be.

use jiff::Timestamp;
use tenon_api::{
    Condition, NodePool, NodePoolStatus, Quantity, ResourceList, Resources, Status,
    names::{
        condition::{NODE_CLASS_READY, REQUIREMENTS_RECOGNIZED, VALIDATION_SUCCEEDED},
        resource,
    },
    text,
    validation::Problem,
};
use tenon_cloud::ClassState;
use tenon_state::Index;

pub struct View<'a> {
    pub index: &'a Index,
    pub pool: &'a NodePool,
    pub class: &'a ClassState,
    /// Beyond those that the pool shows by itself.
    pub problems: &'a [Problem],
    /// Requirements that are valid, and likely mistakes. `None` until the pool's catalog is known.
    pub warnings: Option<&'a [Problem]>,
    pub registration_health: &'a Condition,
}

/// `status` with this controller's part brought up to date. Other controllers' conditions stay.
pub fn next(view: &View, mut status: NodePoolStatus, now: Timestamp) -> NodePoolStatus {
    let View { index, pool, class, problems, warnings, registration_health } = *view;
    let generation = pool.metadata.generation;
    (status.resources, status.nodes) = usage(index, pool.name());
    status.conditions.set(validation(pool, problems), generation, now);
    status.conditions.set(registration_health.clone(), generation, now);
    if let Some(warnings) = warnings {
        status.conditions.set(recognition(warnings), generation, now);
    }
    // Just after a restart every class is unknown, which does not make the stored condition wrong.
    if *class != ClassState::Unknown || status.conditions.get(NODE_CLASS_READY).is_none() {
        status.conditions.set(class_readiness(pool, class), generation, now);
    }
    if let ClassState::Ready { generation, .. } = class {
        status.node_class_observed_generation = Some(*generation);
    }
    status.conditions.summarize(&[VALIDATION_SUCCEEDED, NODE_CLASS_READY], generation, now);
    status
}

fn validation(pool: &NodePool, more: &[Problem]) -> Condition {
    let problems = [&pool.problems(), more].concat();
    if problems.is_empty() {
        return Condition::met(VALIDATION_SUCCEEDED, "");
    }
    Condition::new(VALIDATION_SUCCEEDED, Status::False, "NodePoolValidationFailed", text::list(problems, 5))
}

/// It has no part in `Ready`: a size that Azure has retired must not stop the pool's other sizes.
fn recognition(warnings: &[Problem]) -> Condition {
    if warnings.is_empty() {
        return Condition::met(REQUIREMENTS_RECOGNIZED, "");
    }
    let shown: Vec<_> = warnings.iter().take(5).map(ToString::to_string).collect();
    Condition::new(REQUIREMENTS_RECOGNIZED, Status::False, "NotOnOffer", shown.join(". "))
}

fn class_readiness(pool: &NodePool, state: &ClassState) -> Condition {
    let class = format!("spec.template.spec.nodeClassRef: {} {}", pool.class().kind, pool.class().name);
    let reason = match state {
        ClassState::Ready { .. } => return Condition::met(NODE_CLASS_READY, ""),
        ClassState::Unknown => "NodeClassReadinessUnknown",
        ClassState::NotFound => "NodeClassNotFound",
        ClassState::Terminating => "NodeClassTerminating",
        ClassState::NotReady { reason, .. } => reason,
    };
    let problem = state.problem().unwrap_or_default();
    Condition::new(NODE_CLASS_READY, Status::False, reason, format!("{class} {problem}"))
}

/// The capacity and number of the pool's nodes that are not being removed.
fn usage(index: &Index, pool: &str) -> (ResourceList, i64) {
    let (mut total, mut nodes) = (Resources::default(), 0);
    for claim in index.claims_of(pool).filter(|claim| !index.phase(claim).is_leaving()) {
        let mut capacity =
            claim.status.as_ref().map(|status| Resources::from(&status.capacity)).unwrap_or_default();
        if let Some(node) = index.node_of(claim) {
            capacity.combine(&node.capacity, |predicted, real| if real == 0 { predicted } else { real });
        }
        total += &capacity;
        nodes += 1;
    }
    let total = total.with(resource::NODES, nodes);
    let always =
        [resource::CPU, resource::MEMORY, resource::PODS, resource::EPHEMERAL_STORAGE, resource::NODES];
    let mut list = ResourceList::from(always.map(|name| (name.to_owned(), Quantity::of(name, 0))));
    list.extend(total.to_list());
    (list, nodes)
}

#[cfg(test)]
mod tests {
    use tenon_api::names::condition::READY;

    use super::*;
    use crate::fixtures::{World, at, deleted, pool, running_claim};

    fn status(class: &ClassState, problems: &[Problem], before: NodePoolStatus) -> NodePoolStatus {
        let world = World::running().with(deleted(running_claim("leaving")));
        let warnings = [Problem::new("spec.template.spec.requirements[0]", "no size has that name")];
        let registration_health = &Condition::met("NodeRegistrationHealthy", "");
        next(
            &View {
                index: &world.index,
                pool: &pool(),
                class,
                problems,
                warnings: Some(&warnings),
                registration_health,
            },
            before,
            at(0),
        )
    }

    #[test]
    fn a_pool_is_ready_if_it_is_valid_and_its_class_was_last_seen_ready() {
        let ready = ClassState::Ready { generation: 1, revision: String::new() };
        let (new, was_ready) = (NodePoolStatus::default(), status(&ready, &[], NodePoolStatus::default()));
        let refused = [Problem::new("spec.replicas", "is not allowed")];
        let cases: [(_, &[_], _, _); 5] = [
            (ready.clone(), &[], &new, true),
            (ready, &refused, &new, false),
            (ClassState::Unknown, &[], &new, false),
            (ClassState::Unknown, &[], &was_ready, true),
            (ClassState::NotFound, &[], &was_ready, false),
        ];
        for (class, problems, before, is_ready) in cases {
            assert_eq!(
                status(&class, problems, before.clone()).conditions.is_true(READY),
                is_ready,
                "{class:?} {problems:?}"
            );
        }
    }

    #[test]
    fn a_likely_mistake_shows_in_a_condition_of_its_own() {
        let status = status(&ClassState::Unknown, &[], NodePoolStatus::default());
        let found = status.conditions.get(REQUIREMENTS_RECOGNIZED).unwrap();
        assert!(found.status == Status::False && found.message.contains("requirements[0]"));
    }

    #[test]
    fn a_leaving_node_is_not_counted() {
        let status = status(&ClassState::Unknown, &[], NodePoolStatus::default());
        assert_eq!((status.nodes, Resources::from(&status.resources).cpu), (1, 2000));
    }
}
