//! The tag and the extension by which AKS knows a VM for one of its nodes. The join depends on neither.

use serde_json::json;
use tenon_api::NodeClaim;
use tenon_cloud::CloudError;
use tenon_runtime::Write;
use tracing::warn;

use super::{Address, Inventory, Launcher};
use crate::{
    arm::{Arm, Kind},
    labels,
};

pub(super) const TAG: (&str, &str) = ("compute.aks.billing", "linux");
const EXTENSION: &str = "computeAksLinuxBilling";

impl Launcher {
    /// Call it once the node has joined, so that it cannot hold up the bootstrap's own extension. It works in the
    /// background: in a burst the write waits its turn, and pods must not wait with it.
    pub fn add_billing_extension(&self, claim: &NodeClaim) {
        // The label and not the class, which may have changed since the launch.
        if claim.label(labels::CLUSTER).is_none() {
            return;
        }
        let (arm, inventory, claim) = (self.arm.clone(), self.inventory.clone(), claim.clone());
        tokio::spawn(async move {
            if let Err(error) = put_extension(&arm, &inventory, &claim).await {
                warn!(claim = claim.name(), %error, "cannot add AKS's billing extension; the node works without it");
            }
        });
    }
}

async fn put_extension(arm: &Arm, inventory: &Inventory, claim: &NodeClaim) -> Result<(), CloudError> {
    let address = Address::of(&arm.scope, claim.into())?;
    inventory.find_ours(Kind::Vm, &address).await?.ok_or(CloudError::Gone)?;
    let body = json!({"location": arm.scope.location, "properties": {
        "publisher": "Microsoft.AKS",
        "type": "Compute.AKS.Linux.Billing",
        "typeHandlerVersion": "1.0",
        "autoUpgradeMinorVersion": true,
        "settings": {},
    }});
    arm.put(&format!("{}/extensions/{EXTENSION}", address.id(Kind::Vm)), &body, Write::Upkeep).await?;
    Ok(())
}
