//! What a ProvisioningRequest needs next.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tenon_api::{
    Backoff, Booking, ClaimPhase, Condition, NodeClaim, ProvisioningRequest, Status,
    names::{
        condition::{BOOKING_EXPIRED, FAILED, PROVISIONED},
        taint,
    },
    text, time,
};
use tenon_planner::{Pod, gang::Gang};
use tenon_state::{Index, Unplannable, has_waited};

use super::{handover, progress::Progress};

/// These three are as in Cluster Autoscaler.
const BOOKING_TIME: Duration = Duration::from_mins(10);
const RETRIES: Backoff = Backoff::new(Duration::from_mins(1), Duration::from_mins(10));
const LIFETIME: Duration = Duration::from_hours(7 * 24);
/// The first purchase, and those in place of nodes that failed.
const MOST_ROUNDS: u32 = 4;
/// A pod that the scheduler has not bound for this long does not fit the booked room.
const STUCK_POD: Duration = Duration::from_mins(1);

/// A request can be seen before the templates that were created with it.
const WATCH_LAG: Duration = Duration::from_secs(10);

pub const NO_ROOM: &str = "CapacityIsNotFound";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeState {
    Lost,
    Launching,
    Starting,
    /// Initialized and Ready, with the taint if it is to have one.
    Ready,
}

/// A claim of the present attempt.
#[derive(Clone, Debug)]
pub struct Booked {
    pub claim: Arc<NodeClaim>,
    pub booking: Booking,
    pub state: NodeState,
}

pub struct View {
    pub request: Arc<ProvisioningRequest>,
    pub progress: Progress,
    pub gang: Result<Gang, Unplannable>,
    pub booked: Vec<Booked>,
    /// The pods that name the request.
    pub pods: Vec<Arc<Pod>>,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Wait,
    Report(Condition, Progress),
    /// Find room for the pods that have none.
    Plan,
    /// All nodes are ready. Check that they still have the room, and say so.
    Confirm,
    /// Let each pod onto the node of the claim with this UID.
    Admit(Vec<(Arc<Pod>, String)>),
}

pub fn is_member(request: &ProvisioningRequest, pod: &Pod) -> bool {
    pod.shape.request == request.metadata.name
        && request.metadata.namespace.as_ref() == Some(&pod.shape.namespace)
        && pod.deleted_at.is_none()
}

pub fn state_of(index: &Index, claim: &NodeClaim, taints_nodes: bool) -> NodeState {
    let is_ready = || {
        index
            .node_of(claim)
            .is_some_and(|node| node.is_ready() && (!taints_nodes || node.has_taint(taint::RESERVED)))
    };
    match index.phase(claim) {
        ClaimPhase::Launching => NodeState::Launching,
        ClaimPhase::Running if is_ready() => NodeState::Ready,
        ClaimPhase::Joining | ClaimPhase::Initializing | ClaimPhase::Running => NodeState::Starting,
        _ => NodeState::Lost,
    }
}

impl View {
    /// The bookings that still hold, by the name of their claim, or of a node that has none.
    pub fn bookings(&self) -> Vec<(String, Booking)> {
        let own = self.booked.iter().filter(|it| it.state != NodeState::Lost);
        let others = self
            .progress
            .other_nodes
            .iter()
            .map(|(node, pods)| (node.clone(), Booking { pods: pods.clone(), ..Booking::default() }));
        own.map(|it| (it.claim.name().to_owned(), it.booking.clone())).chain(others).collect()
    }

    fn lacks_room(&self, gang: &Gang) -> bool {
        gang.missing(self.bookings().iter().map(|(_, booking)| booking)).iter().any(|pods| *pods > 0)
    }

    pub fn has_bought(&self) -> bool {
        self.booked.iter().any(|it| it.booking.is_bought)
    }

    /// Whether it has begun to buy, and the cloud has yet to grant all of its VMs.
    /// One whose pool is braked may lack them for long, and must not hold up the requests of other pools.
    pub fn is_buying(&self, is_braked: bool) -> bool {
        let Some(gang) = self.gang.as_ref().ok().filter(|gang| gang.size() > 1) else { return false };
        self.has_bought()
            && !self.request.conditions().is_true(PROVISIONED)
            && ((self.lacks_room(gang) && !is_braked)
                || self.booked.iter().any(|it| it.state == NodeState::Launching))
    }

    /// Gives up the attempt, if one is under way. A request that has taken nothing can be planned again at no cost.
    pub fn without_room(&self, cause: &str, now: Timestamp) -> Step {
        if self.gang.as_ref().is_ok_and(|gang| !gang.terms.may_retry) {
            return self.fail(NO_ROOM, cause);
        }
        if self.progress.rounds == 0 {
            return Step::Report(
                not_yet(NO_ROOM, cause),
                Progress { retry_at: None, ..self.progress.clone() },
            );
        }
        let retry_at = time::after(now, RETRIES.delay(self.progress.attempt.saturating_sub(1)));
        let message = format!("{cause}. Its nodes are given back, and it is tried again at {retry_at:.0}");
        Step::Report(not_yet(NO_ROOM, &message), self.progress.next_attempt(Some(retry_at)))
    }

    fn fail(&self, reason: &str, cause: &str) -> Step {
        Step::Report(Condition::new(FAILED, Status::True, reason, cause), self.progress.next_attempt(None))
    }

    pub fn end_booking(&self, reason: &str, message: &str) -> Step {
        Step::Report(Condition::new(BOOKING_EXPIRED, Status::True, reason, message), self.progress.clone())
    }

    pub fn provisioned(&self, gang: &Gang) -> Step {
        let reason = if gang.terms.may_buy { "CapacityIsProvisioned" } else { "CapacityIsFound" };
        let (pods, nodes) = (text::count(gang.size(), "pod"), text::count(self.bookings().len(), "node"));
        let message = format!("Room for {pods} on {nodes} is booked for {}", text::duration(BOOKING_TIME));
        Step::Report(Condition::new(PROVISIONED, Status::True, reason, message), self.progress.clone())
    }
}

pub fn not_yet(reason: &str, message: &str) -> Condition {
    Condition::new(PROVISIONED, Status::False, reason, message)
}

/// What the controller knows beyond the request.
pub struct Circumstances<'a> {
    /// The longest that an attempt may take.
    pub timeout: Duration,
    /// When this process last let a pod of the request in.
    pub admitted_at: Option<Timestamp>,
    /// How many it has let in.
    pub admitted: usize,
    /// Why a launch has failed lately.
    pub failure: Option<&'a str>,
}

pub fn next(view: &View, known: &Circumstances, now: Timestamp) -> Step {
    let View { request, progress, .. } = view;
    if let Some(since) = request.conditions().true_since(PROVISIONED) {
        return while_booked(view, since, known, now);
    }
    let valid = request
        .terms()
        .ok()
        .and_then(|terms| terms.valid_seconds)
        .map_or(LIFETIME, |it| Duration::from_secs(it.into()));
    let created_at = request.metadata.creation_timestamp.as_ref().map(|at| at.0);
    if created_at.is_some_and(|at| time::left(at, valid, now).is_none()) {
        let last = request.conditions().get(PROVISIONED).map_or("", |it| &it.message);
        return view
            .fail("Expired", format!("It had no room within {}. {last}", text::duration(valid)).trim_end());
    }
    let gang = match &view.gang {
        Err(Unplannable::Invalid(cause)) => return view.fail("InvalidRequest", cause),
        _ if progress.retry_at.is_some_and(|at| now < at) => return Step::Wait,
        Err(_) if created_at.is_some_and(|at| time::left(at, WATCH_LAG, now).is_some()) => return Step::Wait,
        Err(absent) => return view.without_room(&absent.to_string(), now),
        Ok(gang) => gang,
    };
    let (lacks_room, failure) =
        (view.lacks_room(gang), known.failure.map_or(String::new(), |it| format!(": {it}")));
    if !lacks_room && view.booked.iter().all(|it| matches!(it.state, NodeState::Ready | NodeState::Lost)) {
        Step::Confirm
    } else if progress.started_at.is_some_and(|at| time::left(at, known.timeout, now).is_none()) {
        view.without_room(
            &format!("Its nodes were not ready within {}{failure}", text::duration(known.timeout)),
            now,
        )
    } else if !lacks_room {
        Step::Wait
    } else if progress.rounds >= MOST_ROUNDS {
        view.without_room(&format!("Its nodes keep failing{failure}"), now)
    } else {
        Step::Plan
    }
}

fn while_booked(view: &View, since: Timestamp, known: &Circumstances, now: Timestamp) -> Step {
    let gang = match &view.gang {
        Ok(gang) => gang,
        Err(cause) => return view.end_booking("InvalidRequest", &cause.to_string()),
    };
    // The pods of a short job can be bound and gone between two passes.
    let bound = view.pods.iter().filter(|pod| pod.node.is_some()).count();
    if bound >= gang.size() || (known.admitted >= gang.size() && bound == view.pods.len()) {
        return view.end_booking("PodsAreBound", "All of its pods have a node");
    }
    // A pod that is let in gets its time to be bound, even if that comes late, as after a restart.
    let holding = view.booked.iter().filter(|it| it.state != NodeState::Lost);
    let (admissions, waits_since) = (
        handover::admissions(gang, holding.map(|it| (&*it.claim, &it.booking)), &view.pods),
        known.admitted_at.unwrap_or(since),
    );
    if view.lacks_room(gang) {
        // Not CapacityRevoked, for which Kueue rejects a job for good. After this it asks again.
        view.end_booking("CapacityIsLost", "One of its nodes is gone, or going")
    } else if !admissions.is_empty() {
        Step::Admit(admissions)
    } else if let Some(pod) = view.pods.iter().find(|pod| has_waited(pod, waits_since, STUCK_POD, now)) {
        view.end_booking("PodIsNotBound", &format!("The scheduler finds no node for pod {}", pod.name))
    } else if time::left(since, BOOKING_TIME, now).is_none() {
        view.end_booking(
            "CapacityReservationTimeExpired",
            &format!("Its pods did not all come within {}", text::duration(BOOKING_TIME)),
        )
    } else {
        Step::Wait
    }
}
