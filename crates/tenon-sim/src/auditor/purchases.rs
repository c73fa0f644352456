//! Promise 1 at every moment: nothing is bought twice, past a limit, or for a pod that cannot use it.

use tenon_sandbox::kubelet_rules::millis;

use super::{Auditor, POOL, Write};
use crate::{
    kube::{Kind, Object},
    model::volumes::cannot_attach,
};

fn cpu_of(claim: &Object) -> Option<i128> {
    claim.json["status"]["capacity"]["cpu"].as_str().and_then(millis)
}

impl Auditor {
    /// For a claim that has just got its VM.
    fn check_launch(&mut self, claim: &Object) {
        let planned = claim.record("tenon.dev/plan");
        let is_planned = |pod: &Object| {
            planned["pods"].as_array().is_some_and(|uids| uids.iter().any(|uid| uid == pod.uid()))
        };
        let stranded = self
            .objects
            .all(Kind::Pod)
            .find(|pod| is_planned(pod) && cannot_attach(&self.objects, pod, claim))
            .cloned();
        if let Some(pod) = stranded {
            self.breach(
                1,
                format!("{} cannot attach the disk of {}", claim.name, pod.name),
                &[&claim.name, &pod.name],
            );
        }
        let limit =
            self.pool_of(claim).and_then(|pool| pool.spec()["limits"]["cpu"].as_str().and_then(millis));
        let Some(limit) = limit else { return };
        let members = self.ours(Kind::NodeClaim).filter(|it| it.label(POOL) == claim.label(POOL));
        let billed = members.filter(|it| it.true_since("InstanceTerminating").is_none());
        let sizes: Vec<_> = billed.filter_map(|it| cpu_of(it)).collect();
        let (total, largest) = (sizes.iter().sum::<i128>(), sizes.iter().copied().max().unwrap_or(0));
        if total > limit + limit.max(largest) {
            let message =
                format!("{} takes its pool to {total}m of CPU, under a limit of {limit}m", claim.name);
            self.breach(1, message, &[claim.label(POOL).unwrap_or_default()]);
        }
    }

    pub(super) fn check_purchase(&mut self, old: Option<&Object>, new: Option<&Object>) {
        let is_launched = |it: &&Object| it.kind == Kind::NodeClaim && it.true_since("Launched").is_some();
        if let Some(claim) = new.filter(is_launched).filter(|_| old.is_some_and(|old| !is_launched(&old))) {
            self.check_launch(claim);
        }
        let Some(new) = new.filter(|_| old.is_none()) else { return };
        if new.kind == Kind::Node {
            self.booted.insert(new.name.clone());
        }
        if new.kind != Kind::NodeClaim {
            return;
        }
        self.check_price(new);
        let pods =
            |claim: &Object| claim.record("tenon.dev/plan")["pods"].as_array().cloned().unwrap_or_default();
        let is_starting = |claim: &Object| {
            claim.deleted_at.is_none()
                && claim.annotation("tenon.dev/failed").is_none()
                && claim.true_since("Registered").is_none()
                && self.node_of(claim).is_none()
        };
        let own = pods(new);
        let twin = self.ours(Kind::NodeClaim).find(|it| {
            it.name != new.name && is_starting(it) && pods(it).iter().any(|pod| own.contains(pod))
        });
        if let Some(twin) = twin.cloned() {
            self.breach(
                1,
                format!("{} was bought for a pod that has {}", new.name, twin.name),
                &[&new.name, &twin.name],
            );
        }
    }

    /// A VM whose allocation failed is deleted and created again, which is no second purchase.
    pub(super) fn check_vm_purchase(&mut self, write: Write) {
        if let Write::CreateVm(name) = write
            && self.booted.contains(name)
            && !self.destroyed.contains(name)
        {
            self.breach(1, format!("the VM {name} was bought a second time"), &[name]);
        }
    }
}
