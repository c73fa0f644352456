//! Promises 1, 3 and 4 for ProvisioningRequests: all of a request's nodes or none, and kept for its pods.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde_json::Value;

use super::{Auditor, POOL, disruption::IN_FLIGHT, since};
use crate::{
    kube::{Kind, Object},
    scenario::manifests::CONSUMES,
};

/// How long a request that says it has no room may still have nodes.
const GIVING_BACK: Duration = Duration::from_mins(1);

/// Null for a claim without one.
pub(super) fn booking(claim: &Object) -> Value {
    claim.record("tenon.dev/plan")["booking"].clone()
}

impl Auditor {
    fn booked_for<'a>(&'a self, request: &'a Object) -> impl Iterator<Item = &'a Arc<Object>> {
        self.ours(Kind::NodeClaim).filter(|claim| booking(claim)["uid"] == request.uid())
    }

    /// The request that keeps nodes from being bought for this pod alone.
    pub(super) fn request_holding(&self, pod: &Object) -> Option<&Arc<Object>> {
        self.objects
            .get(Kind::ProvisioningRequest, pod.annotation(CONSUMES)?)
            .filter(|it| it.true_since("BookingExpired").is_none())
    }

    /// Whether a node is kept for a request that is not the pod's.
    pub(super) fn is_booked_for_others(&self, node: &str, pod: &Object) -> bool {
        let booking = self.claim_of(node).map(|claim| booking(claim)).unwrap_or_default();
        !booking.is_null() && self.request_holding(pod).is_none_or(|request| booking["uid"] != request.uid())
    }

    pub(super) fn check_provisioned(&mut self, old: Option<&Object>, new: Option<&Object>) {
        let is_provisioned =
            |it: &&Object| it.kind == Kind::ProvisioningRequest && it.true_since("Provisioned").is_some();
        let Some(request) = new.filter(is_provisioned).filter(|_| old.filter(is_provisioned).is_none())
        else {
            return;
        };
        let wanted: u64 = request.list("/spec/podSets").iter().filter_map(|set| set["count"].as_u64()).sum();
        let initialized = self.booked_for(request).filter(|claim| claim.true_since("Initialized").is_some());
        let places = |claim: &Arc<Object>| {
            booking(claim)["pods"].as_array().into_iter().flatten().filter_map(Value::as_u64).sum::<u64>()
        };
        let booked: u64 = initialized.map(places).sum();
        // A node may be lost, or a record damaged, while the status is on its way.
        if booked < wanted && !self.waiting.unhindered_for().is_zero() && !self.has_damaged_plan {
            let name = &request.name;
            self.breach(
                1,
                format!("{name} is Provisioned with initialized nodes for {booked} of {wanted} pods"),
                &[name],
            );
        }
    }

    pub(super) fn check_given_back(&mut self) {
        let earlier = std::mem::take(&mut self.not_given_back);
        let has_no_room = |it: &&Arc<Object>| {
            it.condition("Provisioned").is_some_and(|it| it["reason"] == "CapacityIsNotFound")
        };
        let refused = self.objects.all(Kind::ProvisioningRequest).filter(has_no_room);
        let kept =
            refused.flat_map(|request| self.booked_for(request)).filter(|claim| claim.deleted_at.is_none());
        let with_time = |claim: &Arc<Object>| {
            (claim.name.clone(), earlier.get(&claim.name).copied().unwrap_or_else(tenon_runtime::now))
        };
        self.not_given_back = kept.filter(|_| self.may_remove()).map(with_time).collect();
        let is_late = |(_, time): &(&String, &Timestamp)| since(**time) > GIVING_BACK;
        if let Some(name) = self.not_given_back.iter().find(is_late).map(|(name, _)| name.clone()) {
            self.breach(1, format!("{name} is kept for a request that has no room"), &[&name]);
        }
    }

    /// For a node that has just been tainted for a voluntary disruption.
    pub(super) fn check_not_booked(&mut self, node: &Object) {
        let has_booked = |request: &&Arc<Object>| {
            request.true_since("Provisioned").is_some_and(|time| since(time) > IN_FLIGHT)
                && request.true_since("BookingExpired").is_none()
                && self.booked_for(request).any(|claim| claim.node_name() == Some(&node.name))
        };
        let request = self.objects.all(Kind::ProvisioningRequest).find(has_booked).cloned();
        if let Some(request) = request {
            self.breach(
                3,
                format!("{} was disrupted while it was booked for {}", node.name, request.name),
                &[&node.name, &request.name],
            );
        }
    }

    /// A request that is still waiting, though a pool without limits could buy a node for each of its pods.
    pub(super) fn neglected_request(&self) -> Option<&Arc<Object>> {
        let can_buy = |set: &Value| {
            let template = set["podTemplateRef"]["name"]
                .as_str()
                .and_then(|name| self.objects.get(Kind::PodTemplate, name));
            let Some(pod) = template.map(|it| Object::new(Kind::Pod, it.json["template"].clone())) else {
                return false;
            };
            self.on_sale().iter().any(|host| {
                let pool = host.node.label(POOL).and_then(|name| self.objects.get(Kind::NodePool, name));
                pool.is_some_and(|it| it.spec()["limits"].is_null()) && host.has_room(&pod, &[])
            })
        };
        self.objects.all(Kind::ProvisioningRequest).find(|request| {
            ["Provisioned", "Failed"].iter().all(|it| request.true_since(it).is_none())
                && self
                    .flag("--feature-gates")
                    .is_some_and(|gates| gates.contains("ProvisioningRequest=true"))
                && request.list("/spec/podSets").iter().all(can_buy)
        })
    }
}
