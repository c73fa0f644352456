//! Books the room that a request lacks: on running nodes, and on new ones.

use std::{sync::Arc, time::Duration};

use tenon_api::{Booking, Condition, text};
use tenon_planner::{Options, Pod, Purchase, Snapshot, gang::GangPlan};
use tenon_runtime::{Result, Write, compute, now};

use super::{
    decision::{Step, View, is_member, not_yet},
    progress::Progress,
};
use crate::{
    cluster::Cluster,
    planning::{Buyer, Purpose},
    writer::Writer,
};

/// How long after a start the classes may take to be checked.
const START_UP: Duration = Duration::from_mins(1);

pub struct Purchaser<'a, 'id> {
    pub cluster: &'a Cluster,
    pub writer: &'a Writer,
    pub buyer: &'a Buyer,
    pub options: &'a Options,
    pub taints_nodes: bool,
    /// The request's `namespace/name`.
    pub id: &'id str,
    pub view: &'a View,
}

impl<'id> Purchaser<'_, 'id> {
    /// `taken` are the nodes without a claim that requests count on. `report` stores a status, and says whether it did.
    pub async fn book(
        &self,
        taken: &[&String],
        buying: &mut Option<&'id str>,
        report: impl AsyncFnOnce(Condition, &Progress) -> Result<bool>,
    ) -> Result<Step> {
        let (view, planning) = (self.view, self.buyer.lock().await);
        self.writer.gate().check(Write::Claim)?;
        let (Ok(gang), Some(snapshot)) = (view.gang.clone(), self.snapshot(taken)) else {
            return Ok(Step::Wait);
        };
        let (options, bookings, zone) = (self.options.clone(), view.bookings(), view.progress.zone.clone());
        let planned = compute(move || (gang.plan(&snapshot, &options, &bookings, zone.as_deref()), snapshot));
        let (planned, snapshot) = match planned.await? {
            (Ok(planned), snapshot) => (planned, snapshot),
            (Err(no_room), _) => return Ok(view.without_room(&no_room.message, now())),
        };
        let new_nodes = &planned.plan.new_nodes;
        // The cloud's capacity is known only by asking. Two requests that asked together could each get half of it.
        if let Some(other) = buying.filter(|_| new_nodes.len() > 1 && !view.has_bought()) {
            let message = format!("It waits until ProvisioningRequest {other} has its VMs");
            return Ok(Step::Report(not_yet("Queued", &message), view.progress.clone()));
        }
        let allowed = planning.within_brakes(&snapshot, new_nodes);
        // A node that initializes ends a brake on failed launches, but not one on early losses. Under that, a gang
        // would be bought node by node, while the first ones idle.
        let has_lost_nodes = |node: &Purchase| {
            snapshot
                .pool(&node.pool)
                .is_some_and(|pool| self.cluster.brake(&pool.object, now()).has_lost_nodes(now()))
        };
        if allowed.len() < new_nodes.len() && (allowed.is_empty() || new_nodes.iter().any(has_lost_nodes)) {
            let message = "Its pool tries one node at a time, since new nodes there have failed";

            return Ok(if view.has_bought() {
                Step::Wait
            } else {
                Step::Report(not_yet("Queued", message), view.progress.clone())
            });
        }

        // The round is counted before anything is bought, so that no crash makes the purchases endless.
        let nodes = view.bookings().len() + new_nodes.len() + planned.plan.existing.len();
        let message = format!("Waiting for {} to be ready", text::count(nodes, "node"));
        if !report(not_yet("Provisioning", &message), &self.next_round(&snapshot, &planned)).await? {
            return Ok(Step::Wait);
        }
        if new_nodes.len() > 1 {
            *buying = Some(self.id);
        }
        for placement in &planned.plan.existing {
            let booking = self.booking(&planned, &placement.pods, false);
            self.writer
                .edit_plan(snapshot.nodes[placement.node].claim_name(), |plan| {
                    plan.booking = Some(booking.clone())
                })
                .await?;
        }
        for node in allowed {
            let Some(pool) = snapshot.pool(&node.pool) else { continue };
            let why = &format!("{} of ProvisioningRequest {}", text::count(node.pods.len(), "pod"), self.id);
            let booking = Some(self.booking(&planned, &node.pods, true));
            planning.create_claim(&pool.object, node, Purpose { why, booking, ..Purpose::default() }).await?;
        }
        Ok(Step::Wait)
    }

    /// `None` just after a start, when a class that is not checked yet would pass for a lack of room.
    fn snapshot(&self, taken: &[&String]) -> Option<Snapshot> {
        let mut snapshot = self.cluster.snapshot();
        for node in snapshot.nodes.iter_mut().filter(|node| taken.contains(&&node.name)) {
            Arc::make_mut(node).nominated = true;
        }
        let is_known = snapshot.pools.iter().all(|pool| self.cluster.knows_class(pool.object.class()));
        (is_known || self.writer.gate().stable_for() > START_UP).then_some(snapshot)
    }

    fn next_round(&self, snapshot: &Snapshot, planned: &GangPlan) -> Progress {
        let mut progress =
            Progress { retry_at: None, zone: planned.zone.clone(), ..self.view.progress.clone() };
        progress.rounds += 1;
        progress.started_at.get_or_insert_with(now);
        for placement in &planned.plan.existing {
            let node = &snapshot.nodes[placement.node];
            progress
                .other_nodes
                .extend(node.claim.is_none().then(|| (node.name.clone(), planned.counts(&placement.pods))));
        }
        progress
    }

    fn booking(&self, planned: &GangPlan, pods: &[Arc<Pod>], is_bought: bool) -> Booking {
        Booking {
            request: self.id.to_owned(),
            uid: self.view.request.metadata.uid.clone().unwrap_or_default(),
            attempt: self.view.progress.attempt,
            pods: planned.counts(pods),
            is_bought,
            is_tainted: self.taints_nodes,
        }
    }

    /// Another pod may have got in before the taint, and a node may be smaller than the catalog said.
    pub async fn confirm(&self) -> Result<Step> {
        let (Ok(gang), snapshot, bookings) = (&self.view.gang, self.cluster.snapshot(), self.view.bookings())
        else {
            return Ok(Step::Wait);
        };
        let mut step = self.view.provisioned(gang);
        for node in snapshot.nodes.iter().filter(|node| node.is_booked()) {
            // A pod of the request that has come early takes the room that was booked for it.
            if node.pods.iter().any(|pod| is_member(&self.view.request, pod)) {
                continue;
            }
            if bookings
                .iter()
                .any(|(claim, booking)| claim == node.claim_name() && !gang.fits(&snapshot, node, booking))
            {
                // The claim stays booked for no pod, so that it is given back with the others if the attempt fails.
                self.writer
                    .edit_plan(node.claim_name(), |plan| {
                        plan.booking.iter_mut().for_each(|it| it.pods.clear())
                    })
                    .await?;
                step = Step::Wait;
            }
        }
        Ok(step)
    }
}
