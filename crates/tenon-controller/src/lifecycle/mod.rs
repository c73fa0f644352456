//! Takes a claim from nothing to a working node: launch, bootstrap, register, initialize.

mod bootstrap;
mod initialization;
mod launch;
mod registration;
mod upkeep;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tenon_api::{
    NodeClaim,
    names::{annotation, condition},
    text,
};
use tenon_cloud::Write;

use crate::{
    Context, Result, brake, clock,
    index::Change,
    queue::{Queue, Requeue},
};

/// A launch spends most of its time waiting for the cloud, which has rate limits of its own.
const CLAIMS_AT_ONCE: usize = 250;

/// After an outage, a pause or a failing watch, a step that is overdue gets this long to show that it is done.
pub(crate) const GRACE: Duration = Duration::from_mins(1);

pub async fn run(context: Arc<Context>) {
    // Launches have their own queue, so that a burst of them does not delay the nodes that are joining.
    let (launches, joins, bootstraps) =
        (Queue::of_claims(&context), Queue::of_claims(&context), Queue::of_claims(&context));
    // A pool's consolidateAfter applies to the claims that it has already.
    let (subscriber, pools) = (joins.clone(), Arc::new(Queue::default()));
    let follow_pool = |pool: String| {
        context
            .index()
            .claims()
            .filter(|claim| claim.pool() == Some(&pool))
            .for_each(|claim| subscriber.add(claim.name()));
        async { Ok(None) }
    };
    let changed_pools = pools.clone();
    context.subscribe(move |change| {
        if let Change::PoolSpec(name) = change {
            changed_pools.add(name);
        }
    });
    tokio::join!(
        pools.run(&context, "lifecycle", 1, follow_pool),
        launches.run(&context, "lifecycle", CLAIMS_AT_ONCE, |name| launch::reconcile(context.clone(), name)),
        joins.run(&context, "lifecycle", CLAIMS_AT_ONCE, |name| reconcile(context.clone(), name)),
        bootstraps.run(&context, "lifecycle", usize::MAX, |name| bootstrap::reconcile(context.clone(), name)),
    );
}

/// The claim, if it is Tenon's, has not failed and is not being deleted.
fn live_claim(context: &Context, name: &str) -> Option<Arc<NodeClaim>> {
    context
        .claim(name)
        .filter(|claim| claim.deleted_at().is_none() && claim.annotation(annotation::FAILED).is_none())
}

async fn reconcile(context: Arc<Context>, name: String) -> Result<Requeue> {
    let Some(claim) = context.claim(&name).filter(|claim| claim.deleted_at().is_none()) else {
        return Ok(None);
    };
    if let Some(reason) = claim.annotation(annotation::FAILED) {
        context.delete_claim(&claim).await?;
        context.metrics.claim_disrupted(&claim, reason.trim_end_matches("Error"));
        return Ok(None);
    }
    let mut expiry = claim.expires_at().and_then(clock::until);
    if claim.expires_at().is_some() && expiry.is_none() {
        let message = format!("The node has reached its expireAfter of {}", claim.spec.node.expire_after);
        context.gate.check(Write::Removal)?;
        if !claim.conditions().is_true(condition::INITIALIZED) {
            brake::record_failure(&context, &claim, "Expired", &format!("{message} before it was ready"))
                .await?;
        }
        expiry = brake::remove(&context, &claim, "Expired").await?;
        if expiry.is_none() {
            context.events.normal(&claim, "Expired", message);
            return Ok(None);
        }
    }
    let conditions = claim.conditions();
    let next = if !conditions.is_true(condition::LAUNCHED) {
        launch::enforce_deadline(&context, &claim).await?
    } else if !conditions.is_true(condition::REGISTERED) {
        registration::register(&context, &claim).await?
    } else if !conditions.is_true(condition::INITIALIZED) {
        initialization::initialize(&context, &claim).await?
    } else {
        upkeep::keep_up(&context, &claim).await?
    };
    Ok(next.into_iter().chain(expiry).min())
}

/// Marks a claim that will never be a working node, and counts that against its pool. The mark frees
/// its pods and ends all calls to the cloud for it, even while a pause puts off its deletion.
async fn give_up(context: &Context, claim: &NodeClaim, reason: &str, message: &str) -> Result<Requeue> {
    context.events.warning(claim, reason, message);
    brake::record_failure(context, claim, reason, message).await?;
    let mark = |claim: &mut NodeClaim| {
        claim
            .metadata
            .annotations
            .get_or_insert_default()
            .insert(annotation::FAILED.to_owned(), reason.to_owned());
    };
    context.edit_claim(claim.name(), mark).await?;
    Ok(None)
}

/// When the claim's launch began or, once it is launched, ended. Its creation will not do: in a large
/// burst a claim waits long for its turn, and is none the worse for it.
fn step_began(claim: &NodeClaim) -> Option<Timestamp> {
    claim.conditions().get(condition::LAUNCHED).map(|launched| launched.last_transition_time)
}

/// A step of the claim's life that must be over in time.
struct Deadline {
    since: Option<Timestamp>,
    allowed: Duration,
    /// The reason of the event, and of the pool's condition.
    reason: &'static str,
}

impl Deadline {
    /// The time left, or `None` after giving the claim up.
    async fn enforce(self, context: &Context, claim: &NodeClaim, cause: &str) -> Result<Requeue> {
        let grace =
            GRACE.min(self.allowed).checked_sub(context.gate.settled_for()).filter(|left| !left.is_zero());
        match clock::left(self.since.unwrap_or_else(tenon_runtime::now), self.allowed).or(grace) {
            Some(left) => Ok(Some(left)),
            None => {
                let message = format!("Gave up after {}: {cause}", text::duration(self.allowed));
                give_up(context, claim, self.reason, &message).await
            }
        }
    }
}
