//! Gets a machine for a claim, falling back from offering to offering.

use std::{sync::Arc, time::Duration};

use tenon_api::{Choice, Condition, NodeClaim, Status, names::condition::LAUNCHED};
use tenon_cloud::{ClassState, CloudError, Instance, Write};
use tenon_planner::{
    Catalog,
    launch::{self, Headroom},
};

use super::{Deadline, give_up, live_claim, step_began};
use crate::{
    Context, Result,
    api::{add_finalizer, set_condition},
    queue::Requeue,
};

const NO_CAPACITY: &str = "InsufficientCapacityError";
const CLASS_NOT_READY: &str = "NodeClassNotReady";
const CREATE_FAILED: &str = "CreateInstanceFailed";
const CLAIM_POLL: Duration = Duration::from_secs(1);
const CLASS_POLL: Duration = Duration::from_secs(1);

pub async fn reconcile(context: Arc<Context>, name: String) -> Result<Requeue> {
    // Entered before the claim is read, so that termination either sees the launch or prevents it.
    let _launching = Launching::begin(&context, &name);
    let Some(claim) = live_claim(&context, &name).filter(|claim| !claim.conditions().is_true(LAUNCHED))
    else {
        return Ok(None);
    };
    context.gate.check(Write::Launch)?;
    // The first conditions, all unknown, which start the clock.
    context.edit_claim_status(&name, |_| {}).await?;

    let class = &claim.class().name;
    let state = context.cloud.class_state(class);
    if let Some(problem) = state.problem().filter(|_| state != ClassState::Unknown) {
        return give_up(&context, &claim, CLASS_NOT_READY, &format!("The class {class} {problem}")).await;
    }
    if !context.knows_class(claim.class()) {
        let message = format!("the class {class} or its sizes are not known yet");
        let waiting = Condition::new(LAUNCHED, Status::Unknown, "NodeClassReadinessUnknown", message);
        context.set_claim_condition(&claim, waiting).await?;
        return Ok(Some(CLASS_POLL));
    }
    // A claim that was written by hand lacks these.
    let prepare = |claim: &mut NodeClaim| {
        let catalog = context.catalog(claim.class()).unwrap_or_default();
        claim.metadata.labels = Some(launch::own_labels(claim, &catalog));
        add_finalizer(claim.metadata.finalizers.get_or_insert_default());
    };
    context.edit_claim(&name, prepare).await?;
    // An operation of the cloud's can hang for longer than the claim lives. Termination removes what it has made.
    let abandoned = async {
        while live_claim(&context, &name).is_some() {
            tokio::time::sleep(CLAIM_POLL).await;
        }
    };
    tokio::select! {
        outcome = launch(&context, &name) => outcome,
        () = abandoned => Ok(None),
    }
}

/// Runs beside the launch, so that it holds whatever that is waiting for.
pub async fn enforce_deadline(context: &Context, claim: &NodeClaim) -> Result<Requeue> {
    let Some(launched) = claim.conditions().get(LAUNCHED) else { return Ok(None) };
    context.gate.check(Write::Launch)?;
    let cause = if launched.message.is_empty() { "no VM was created" } else { &launched.message };
    Deadline { since: step_began(claim), allowed: context.settings.launch_timeout, reason: "LaunchFailed" }
        .enforce(context, claim, cause)
        .await
}

async fn launch(context: &Context, name: &str) -> Result<Requeue> {
    let (mut tried, mut last_failure) =
        (Vec::new(), "no available offering meets the claim's requirements".to_owned());
    while let Some(claim) = live_claim(context, name) {
        let catalog = context.catalog_for(&claim).unwrap_or_default();
        let choice = match next_choice(context, &claim, &catalog, &tried).await? {
            Some(choice) => choice,
            // The machine of an earlier attempt may be what has used up the quota.
            None => match context
                .metered("lifecycle", "Get", context.cloud.get(name))
                .await?
                .filter(|instance| !tried.contains(&instance.choice))
            {
                Some(instance) => instance.choice,
                None => {
                    return give_up(
                        context,
                        &claim,
                        NO_CAPACITY,
                        &format!("Nothing can be launched: {last_failure}"),
                    )
                    .await;
                }
            },
        };
        match context.metered("lifecycle", "Create", context.cloud.create(&claim, &choice)).await {
            Ok(instance) => return record(context, &claim, &catalog, instance).await,
            Err(error @ CloudError::Unavailable { .. }) => {
                last_failure = format!("{choice} is unavailable: {error}");
                context.events.warning(&claim, NO_CAPACITY, &last_failure);
                tried.push(choice);
            }
            Err(error @ CloudError::Exhausted { .. }) => {
                return give_up(context, &claim, NO_CAPACITY, &error.to_string()).await;
            }
            Err(CloudError::Invalid(cause)) => return give_up(context, &claim, "LaunchFailed", &cause).await,
            Err(CloudError::Blocked(blocked)) if context.gate.check(Write::Launch).is_ok() => {
                let message =
                    format!("{choice} failed, and its VM may not be removed for another try: {blocked}");
                return give_up(context, &claim, NO_CAPACITY, &message).await;
            }
            Err(CloudError::Blocked(blocked)) => return Err(blocked.into()),
            Err(error) => {
                let condition = Condition::new(LAUNCHED, Status::Unknown, CREATE_FAILED, error.to_string());
                context.set_claim_condition(&claim, condition).await?;
                return Err(error.into());
            }
        }
    }
    Ok(None)
}

/// The planned offering, which the planner has paid for, or else the cheapest that there is room for.
async fn next_choice(
    context: &Context,
    claim: &NodeClaim,
    catalog: &Catalog,
    tried: &[Choice],
) -> Result<Option<Choice>> {
    let is_available = |choice: &Choice| catalog.find(choice).is_some_and(|(_, offering)| offering.available);
    if let Some(planned) =
        claim.plan().choice.filter(|planned| is_available(planned) && !tried.contains(planned))
    {
        return Ok(Some(planned));
    }
    let _planning = context.planning.lock().await;
    let choices = launch::choices(claim, catalog, &headroom(context, claim));
    let Some(choice) = choices.into_iter().find(|choice| !tried.contains(choice)) else { return Ok(None) };
    let price = catalog.find(&choice).and_then(|(_, offering)| offering.price);
    context.edit_plan(claim.name(), |plan| (plan.choice, plan.price) = (Some(choice.clone()), price)).await?;
    Ok(Some(choice))
}

/// The claim's own share, and that of the nodes it replaces, is free to spend again.
fn headroom(context: &Context, claim: &NodeClaim) -> Headroom {
    let (mut snapshot, replaced) = (context.snapshot(), claim.plan().replaces);
    let is_freed = |name: &str| name == claim.name() || replaced.iter().any(|old| old == name);
    snapshot.nodes.retain(|node| !node.claim.as_ref().is_some_and(|other| is_freed(other.name())));
    context.headroom(&mut snapshot, claim.pool())
}

/// Labels go first, so that a claim that is `Launched` always has them.
async fn record(
    context: &Context,
    claim: &NodeClaim,
    catalog: &Catalog,
    instance: Instance,
) -> Result<Requeue> {
    let overlays = context.overlay_annotations(claim, &instance.choice);
    let describe = |claim: &mut NodeClaim| {
        claim.metadata.annotations.get_or_insert_default().extend(overlays.clone());
        claim.metadata.labels.get_or_insert_default().extend(instance.labels.clone());
        claim.metadata.annotations.get_or_insert_default().extend(instance.annotations.clone());
    };
    context.edit_claim(claim.name(), describe).await?;
    let price = catalog.find(&instance.choice).and_then(|(_, offering)| offering.price);
    let message =
        format!("{}{}", instance.choice, price.map(|price| format!(" at ${price:.4}/h")).unwrap_or_default());
    context
        .edit_claim_status(claim.name(), |status| {
            status.provider_id = Some(instance.provider_id.clone());
            status.image_id.clone_from(&instance.image_id);
            (status.capacity, status.allocatable) =
                (instance.capacity.to_list(), instance.allocatable.to_list());
            set_condition(&mut status.conditions, claim, Condition::met(LAUNCHED, &message));
        })
        .await?;
    Ok(None)
}

struct Launching<'a> {
    context: &'a Context,
    claim: &'a str,
}

impl<'a> Launching<'a> {
    fn begin(context: &'a Context, claim: &'a str) -> Self {
        context.launching.lock().insert(claim.to_owned());
        Self { context, claim }
    }
}

impl Drop for Launching<'_> {
    fn drop(&mut self) {
        self.context.launching.lock().remove(self.claim);
    }
}
