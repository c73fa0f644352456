//! How a ProvisioningRequest stands, and what it would get now.

use anyhow::Context;
use tenon_api::{
    ProvisioningRequest,
    names::condition::{ACCEPTED, BOOKING_EXPIRED, FAILED, PROVISIONED},
    text,
};

use super::{Explainer, Explanation};
use crate::{output, problems, requests};

impl Explainer<'_> {
    /// `id` is `namespace/name`.
    pub fn request(&self, id: &str) -> anyhow::Result<Explanation> {
        let request =
            self.index.requests().get(id).with_context(|| format!("there is no ProvisioningRequest {id}"))?;
        let is = |kind| request.conditions().is_true(kind);
        let summary = match () {
            () if !request.is_for_tenon() => {
                "is for another provisioner, by its class or its processorInstance"
            }
            () if is(FAILED) => "has failed, and nothing is bought for its pods",
            () if is(BOOKING_EXPIRED) => "was provisioned, and its pods are now like any other",
            () if is(PROVISIONED) => "is provisioned, and its room is booked",
            () if is(ACCEPTED) => "is not provisioned yet",
            () => {
                "has not been accepted. The controller needs the feature gate ProvisioningRequest, and the pods in its scope"
            }
        };
        let mut explanation = self.explanation("ProvisioningRequest", id, summary.to_owned());
        explanation.add("Conditions", request.conditions().iter().map(|it| self.describe(it)));
        let booked = self.index.bookings().filter(|(_, it)| it.request == id).map(|(claim, booking)| {
            let pods =
                text::count(booking.pods.iter().fold(0, |sum: usize, it| sum.saturating_add(*it)), "pod");
            format!("NodeClaim {} ({:?}), for {pods}", claim.name(), self.index.phase(claim))
        });
        explanation.add("Booked", booked);
        if requests::is_open(request) {
            explanation.add("What it lacks", self.outlook(request));
        }
        Ok(explanation)
    }

    fn outlook(&self, request: &ProvisioningRequest) -> Vec<String> {
        let gang = match self.index.requests().gang(request, self.index.admission()) {
            Ok(gang) => gang,
            Err(cause) => return vec![cause.to_string()],
        };
        match requests::plan_one(self.index, self.snapshot, &self.options.planner, request, &gang) {
            Err(no_room) => vec![no_room.message, problems::next_step(no_room.cause).to_owned()],
            Ok(planned) => {
                let new = planned.plan.new_nodes.iter().map(|node| {
                    format!(
                        "{} of NodePool {}, at {} an hour",
                        node.choice(),
                        node.pool,
                        output::price(node.offering.price)
                    )
                });
                let existing = planned
                    .plan
                    .existing
                    .iter()
                    .map(|to| format!("the room on node {}", self.snapshot.nodes[to.node].name));
                new.chain(existing).collect()
            }
        }
    }
}
