//! ProvisioningRequests in `plan` and `explain`.

use std::{borrow::Cow, sync::Arc};

use tenon_api::{ProvisioningRequest, WaitReason, names::condition::PROVISIONED};
use tenon_planner::{
    CheckedPlan, Options, Pod, PodShape, Snapshot, Unplaced, Violation, checked_plan,
    gang::{Gang, GangPlan, NoRoom},
};
use tenon_state::Index;

/// Room for the pods of a request that have none booked.
pub(crate) fn plan_one(
    index: &Index,
    snapshot: &Snapshot,
    options: &Options,
    request: &ProvisioningRequest,
    gang: &Gang,
) -> Result<GangPlan, NoRoom> {
    let own = index.bookings().filter(|(claim, it)| {
        request.metadata.uid.as_ref() == Some(&it.uid) && !index.phase(claim).is_leaving()
    });
    let booked: Vec<_> = own.map(|(claim, booking)| (claim.name().to_owned(), booking.clone())).collect();
    gang.plan(snapshot, options, &booked, request.detail("zone"))
}

pub(crate) fn is_open(request: &ProvisioningRequest) -> bool {
    request.is_for_tenon() && !request.is_over() && !request.conditions().is_true(PROVISIONED)
}

/// Plans each open request whole, oldest first, and then the snapshot's pending pods.
pub(crate) fn plan_all(
    index: &Index,
    snapshot: &Snapshot,
    options: &Options,
) -> Result<CheckedPlan, Violation> {
    let (mut after, mut all) = (Cow::Borrowed(snapshot), CheckedPlan::default());
    for (id, request) in index.requests().in_order().into_iter().filter(|(_, request)| is_open(request)) {
        let (pods, NoRoom { cause, message }) = match index.requests().gang(request, index.admission()) {
            Ok(gang) => match plan_one(index, &after, options, request, &gang) {
                Ok(planned) => {
                    planned.apply_to(after.to_mut());
                    all.new_nodes.extend(planned.plan.new_nodes);
                    all.existing.extend(planned.plan.existing);
                    continue;
                }
                Err(no_room) => (gang.pods(&gang.missing(std::iter::empty())), no_room),
            },
            Err(cause) => {
                (stand_in(request), NoRoom { cause: WaitReason::Constraint, message: cause.to_string() })
            }
        };
        all.unplaced.push(Unplaced {
            pods,
            cause,
            reason: format!("ProvisioningRequest {id} gets nothing. {message}"),
        });
    }
    let rest = checked_plan(&after, options)?;
    all.new_nodes.extend(rest.new_nodes);
    all.existing.extend(rest.existing);
    all.unplaced.extend(rest.unplaced);
    Ok(all)
}

/// One pod with the request's name, for a request whose pods are not known.
fn stand_in(request: &ProvisioningRequest) -> Vec<Arc<Pod>> {
    let namespace = request.metadata.namespace.clone().unwrap_or_default();
    let shape = Arc::new(PodShape { namespace, ..Default::default() });
    vec![Arc::new(Pod {
        name: request.metadata.name.clone().unwrap_or_default(),
        shape,
        ..Default::default()
    })]
}
