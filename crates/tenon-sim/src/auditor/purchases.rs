//! Promise 1 at every moment: nothing is bought twice.

use super::{Auditor, Write};
use crate::kube::{Kind, Object};

impl Auditor {
    pub(super) fn check_purchase(&mut self, old: Option<&Object>, new: Option<&Object>) {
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
