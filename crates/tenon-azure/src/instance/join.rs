//! Runs a VM's bootstrap through the script extension, and reports how it ended.

use std::collections::BTreeMap;

use azure_core::auth::Secret;
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;
use tenon_api::{Labels, NodeClaim, Taint};
use tenon_cloud::{CloudError, InstanceState};
use tenon_runtime::Write;

use super::{
    Address, Launcher, request,
    resource::{EXTENSION, EXTENSION_FAILED, Resource, Script},
};
use crate::{
    arm::{ArmError, Kind, PollBackoff},
    bootstrap::{self, Join, Route, ScriptFailure},
    catalog::Sku,
    class::{Resolved, Version, annotation},
    labels::GPU_MANUFACTURER,
};

impl Launcher {
    pub async fn bootstrap(
        &self,
        claim: &NodeClaim,
        address: &Address<'_>,
        class: &Resolved,
    ) -> Result<(), CloudError> {
        let route = Route::of(&class.spec);
        if route == (Route::CustomData { watcher: None }) {
            return Ok(());
        }
        let mut backoff = PollBackoff::new(&self.arm);
        loop {
            // Azure can answer 404 to a read of a new VM, but not to a write. So if none is found, the write of the
            // extension decides whether it is gone.
            let vm = self.inventory.find(Kind::Vm, address).await?;
            if let Some(vm) = &vm {
                let alive = vm.instance(address).state == InstanceState::Alive;
                if !alive || !self.inventory.owner.owns(vm, address) {
                    return Err(CloudError::Gone);
                }
            } else {
                // Writing the extension again would revoke the token of a script that is running.
                self.inventory.confirm_no_vm(address).await?;
            }
            match vm.as_ref().map_or(Script::Absent, Resource::script) {
                Script::Absent => return self.run_extension(claim, address, class, route).await,
                Script::Running => backoff.wait(None).await?,
                Script::Succeeded => return Ok(()),
                Script::Failed(message) => return Err(failure(&message, class)),
            }
        }
    }

    async fn run_extension(
        &self,
        claim: &NodeClaim,
        address: &Address<'_>,
        class: &Resolved,
        route: Route,
    ) -> Result<(), CloudError> {
        let settings = match route {
            Route::CustomData { watcher } => json!({"commandToExecute": watcher}),
            Route::Script => {
                let size = claim.label(tenon_api::names::label::INSTANCE_TYPE).unwrap_or_default();
                let sku = self
                    .catalog
                    .sku(size)
                    .ok_or_else(|| CloudError::retry(format!("the size {size:?} is not listed")))?;
                let script = self
                    .payload(claim, address, &claim.metadata.labels.clone().unwrap_or_default(), class, &sku)
                    .await?;
                json!({"script": BASE64_STANDARD.encode(script.secret())})
            }
        };
        let id = format!("{}/extensions/{EXTENSION}", address.id(Kind::Vm));
        // The VM is paid for already, so a pause does not keep it from joining.
        let operation =
            self.arm.put(&id, &request::extension(&self.arm.scope.location, settings), Write::Upkeep).await;
        let outcome = async { operation?.finish(&self.arm).await }.await;
        outcome.map_err(|error| match &error {
            _ if error.is_absent() => CloudError::Gone,
            ArmError::Refused(refusal) if refusal.code == EXTENSION_FAILED => {
                failure(&refusal.message, class)
            }
            _ => error.into(),
        })
    }

    /// Issues the claim a token, and renders the bootstrap around it.
    pub(super) async fn payload(
        &self,
        claim: &NodeClaim,
        address: &Address<'_>,
        labels: &Labels,
        class: &Resolved,
        sku: &Sku,
    ) -> Result<Secret, CloudError> {
        let node = &claim.spec.node;
        let mut taints = vec![Taint::unregistered()];
        for taint in node.taints().iter().chain(node.startup_taints()) {
            if !taints.iter().any(|other| other.same_slot(taint)) {
                taints.push(Taint { time_added: None, ..taint.clone() });
            }
        }
        let version = claim
            .annotation(annotation::KUBERNETES_VERSION)
            .and_then(Version::parse)
            .unwrap_or(class.version);
        let mut kubelet_flags = class.catalog_inputs.kubelet_flags(sku);
        kubelet_flags.extend(class.spec.kubelet.iter().flat_map(|kubelet| kubelet.flags(version)));
        let secrets = self.template_secrets(class).await?;
        let token = self.tokens.issue(claim.name(), &class.spec).await?;
        let join = Join {
            class: &class.spec,
            node_name: &address.node_name(),
            provider_id: &address.provider_id(),
            vm_size: &sku.name,
            kubernetes_version: &version.to_string(),
            nvidia_gpu: labels.get(GPU_MANUFACTURER).is_some_and(|vendor| vendor == "nvidia"),
            labels,
            taints: &taints,
            kubelet_flags,
            api_server: &class.api_server,
            token: &token,
            aks: class.aks.as_ref(),
            secrets: &secrets,
        };
        bootstrap::render(&join).map_err(CloudError::Invalid)
    }

    pub(super) async fn template_secrets(
        &self,
        class: &Resolved,
    ) -> Result<BTreeMap<String, String>, CloudError> {
        bootstrap::template_secrets(&self.client, &class.spec)
            .await
            .map_err(|failure| CloudError::retry(failure.message))
    }
}

fn failure(message: &str, class: &Resolved) -> CloudError {
    let ScriptFailure { exit_code, output } = ScriptFailure::parse(message);
    let message = if bootstrap::secret_name(&class.spec).is_some() {
        "the output is withheld, as the script holds secrets".into()
    } else {
        output
    };
    CloudError::BootstrapFailed { exit_code, message }
}
