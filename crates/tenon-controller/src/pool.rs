//! Keeps each pool's hash and status current.

use std::{sync::Arc, time::Duration};

use tenon_api::{
    Condition, HASH_VERSION, NodeClaim, NodePool, Quantity, ResourceList, Resources, Status,
    names::{
        annotation,
        condition::{NODE_CLASS_READY, VALIDATION_SUCCEEDED},
        resource,
    },
    text,
};
use tenon_cloud::ClassState;

use crate::{
    Context, Result,
    api::set_condition,
    brake::Brake,
    index::Change,
    queue::{Queue, Requeue},
};

/// Folds the changes of a burst of claims into few writes.
const SETTLE: Duration = Duration::from_millis(300);

pub async fn run(context: Arc<Context>) {
    let queue = Arc::new(Queue::default());
    let subscriber = queue.clone();
    context.subscribe(move |change| {
        if let Change::Pool(name) = change {
            subscriber.add_after(name, SETTLE);
        }
    });
    let follow_cloud = async {
        let mut changes = context.cloud.changes();
        loop {
            context.index().pools().for_each(|pool| queue.add(pool.name()));
            if changes.changed().await.is_err() {
                break;
            }
        }
    };
    tokio::join!(follow_cloud, queue.run(&context, "nodepool", 4, |name| reconcile(context.clone(), name)));
}

async fn reconcile(context: Arc<Context>, name: String) -> Result<Requeue> {
    let Some(pool) = context.pool(&name) else { return Ok(None) };
    stamp_hash(&context, &pool).await?;

    let class = context.cloud.class_state(&pool.class().name);
    let (validation, health) = (validation(&context, &pool), Brake::of(&context, &pool).health());
    let (resources, nodes) = usage(&context, &name);
    context
        .edit_pool_status(&name, |status| {
            (status.resources, status.nodes) = (resources.clone(), nodes);
            set_condition(&mut status.conditions, &*pool, validation.clone());
            set_condition(&mut status.conditions, &*pool, health.clone());
            // Just after a restart the class is unknown, which is no news about it.
            if class != ClassState::Unknown || status.conditions.get(NODE_CLASS_READY).is_none() {
                set_condition(&mut status.conditions, &*pool, class_readiness(&pool, &class));
            }
            if let ClassState::Ready { generation, .. } = class {
                status.node_class_observed_generation = Some(generation);
            }
            let dependents = [VALIDATION_SUCCEEDED, NODE_CLASS_READY];
            status.conditions.summarize(&dependents, pool.metadata.generation, tenon_runtime::now());
        })
        .await?;
    Ok(None)
}

/// When the hash's version changes, claims get the new hash first, so that an upgrade drifts none.
async fn stamp_hash(context: &Context, pool: &NodePool) -> Result<()> {
    if pool.annotation(annotation::POOL_HASH_VERSION) != Some(HASH_VERSION) {
        let is_stale = |claim: &&Arc<NodeClaim>| {
            claim.pool() == Some(pool.name())
                && context.manages(claim.class())
                && claim.annotation(annotation::POOL_HASH_VERSION) != Some(HASH_VERSION)
        };
        let stale: Vec<_> = context.index().claims().filter(is_stale).cloned().collect();
        for claim in stale {
            context.edit_claim(claim.name(), |claim| crate::drift::restamp(claim, pool)).await?;
        }
    }
    let stamp = |pool: &mut NodePool| {
        let stamps = [
            (annotation::POOL_HASH, pool.template_hash()),
            (annotation::POOL_HASH_VERSION, HASH_VERSION.into()),
        ];
        pool.metadata
            .annotations
            .get_or_insert_default()
            .extend(stamps.map(|(key, value)| (key.to_owned(), value)));
    };
    context.edit_pool(pool.name(), stamp).await.map(drop)
}

fn validation(context: &Context, pool: &NodePool) -> Condition {
    let problems = [pool.problems(), context.pool_problems(pool)].concat();
    if problems.is_empty() {
        return Condition::met(VALIDATION_SUCCEEDED, "");
    }
    Condition::new(VALIDATION_SUCCEEDED, Status::False, "NodePoolValidationFailed", text::list(problems, 5))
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
fn usage(context: &Context, pool: &str) -> (ResourceList, i64) {
    let index = context.index();
    let (mut total, mut nodes) = (Resources::default(), 0);
    for claim in index.claims().filter(|claim| claim.pool() == Some(pool) && !index.is_leaving(claim)) {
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
