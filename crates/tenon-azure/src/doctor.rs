//! Azure's part of `tenon doctor`. It reads through a shut write gate, so it cannot change anything.

use std::sync::Arc;

use kube::ResourceExt;
use prometheus_client::registry::Registry;
use serde::{Deserialize, Serialize};
use tenon_api::text;
use tenon_runtime::{Client, WriteGate};

use crate::{
    AzureNodeClass, Options,
    arm::{Arm, ArmError},
    catalog::{Sku, list_sizes, quota},
    class::{CheckFailure, Resolver},
    metrics::Metrics,
};

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub check: String,
    pub outcome: Outcome,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Ok,
    Warning,
    Failed,
}

impl Finding {
    pub fn ok(check: &str, message: impl ToString) -> Self {
        Self { check: check.into(), outcome: Outcome::Ok, message: message.to_string(), fix: None }
    }

    pub fn warning(check: &str, message: impl ToString, fix: impl ToString) -> Self {
        Self { outcome: Outcome::Warning, fix: Some(fix.to_string()), ..Self::ok(check, message) }
    }

    pub fn failed(check: &str, message: impl ToString, fix: impl ToString) -> Self {
        Self { outcome: Outcome::Failed, ..Self::warning(check, message, fix) }
    }
}

const ACTIONS: [&str; 10] = [
    "Microsoft.Compute/virtualMachines/read",
    "Microsoft.Compute/virtualMachines/write",
    "Microsoft.Compute/virtualMachines/delete",
    "Microsoft.Compute/virtualMachines/extensions/write",
    "Microsoft.Compute/disks/read",
    "Microsoft.Compute/disks/write",
    "Microsoft.Compute/disks/delete",
    "Microsoft.Network/networkInterfaces/read",
    "Microsoft.Network/networkInterfaces/write",
    "Microsoft.Network/networkInterfaces/delete",
];
const RETRY: &str = "Check that this machine reaches Azure and the API server, and run the check again";

pub async fn examine(client: Client, options: Options, classes: &[AzureNodeClass]) -> Vec<Finding> {
    const CHECK: &str = "credentials";
    let options = Arc::new(options);
    let metrics = Metrics::new(&mut Registry::default());
    let connect = |transport| Arm::new(options.clone(), transport, WriteGate::default(), metrics);
    let arm = match crate::arm::network(&options).and_then(connect) {
        Ok(arm) => Arc::new(arm),
        Err(error) => {
            let fix = "Give doctor the controller's AZURE_* variables, or run it in the controller's pod";
            return vec![Finding::failed(CHECK, error, fix)];
        }
    };
    let permissions = arm.list(&arm.scope.in_group("Microsoft.Authorization/permissions")).await;
    let mut findings = match permissions {
        Err(error @ ArmError::Credential(_)) => {
            let fix = "Check the tenant and client IDs, and the identity's federated credential or secret";
            return vec![Finding::failed(CHECK, error, fix)];
        }
        Err(error) if !error.is_definite() => return vec![Finding::failed(CHECK, error, RETRY)],
        answer => vec![Finding::ok(CHECK, "Azure accepts the identity's token"), roles(&arm, answer)],
    };
    findings.push(match tokio::try_join!(list_sizes(&arm), quota::fetch(&arm)) {
        Ok((sizes, left)) => room(&arm.scope.location, &sizes, &left),
        Err(error) if error.is_definite() => Finding::failed(
            "quota",
            error,
            "Check --azure-location, and let the identity read the subscription's SKUs and usages",
        ),
        Err(error) => Finding::failed("quota", error, RETRY),
    });

    let resolver = Resolver { arm, client, options };
    for class in classes {
        let check = format!("class {}", class.name_any());
        // Doctor's namespace and rights need not be the controller's, so it cannot judge the Secret.
        let checks = resolver.check(class, &[], false).await;
        let failures = checks.outcomes.iter().filter_map(|(_, failure)| failure.as_ref());
        findings
            .extend(failures.map(|failure| Finding::failed(&check, &failure.message, fix(failure, class))));
        findings.extend(checks.resolved.map(|class| {
            let (images, subnet) =
                (class.catalog_inputs.images.len(), class.subnet_id.rsplit('/').next().unwrap_or_default());
            Finding::ok(
                &check,
                format!("Kubernetes {}, {}, subnet {subnet}", class.version, text::count(images, "image")),
            )
        }));
    }
    findings
}

fn fix(failure: &CheckFailure, class: &AzureNodeClass) -> String {
    match &failure.reason {
        None => RETRY.into(),
        Some(reason) if reason.ends_with("Unreadable") => {
            "Check the ID, and let the identity read that resource".into()
        }
        Some(_) => format!("Correct it with `kubectl edit azurenodeclass {}`", class.name_any()),
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Permission {
    actions: Vec<String>,
    not_actions: Vec<String>,
}

impl Permission {
    fn allows(&self, action: &str) -> bool {
        let covers = |pattern: &String| {
            let (pattern, action) = (pattern.to_lowercase(), action.to_lowercase());
            match pattern.split_once('*') {
                Some((head, tail)) => action.strip_prefix(head).is_some_and(|rest| rest.ends_with(tail)),
                None => pattern == action,
            }
        };
        self.actions.iter().any(covers) && !self.not_actions.iter().any(covers)
    }
}

fn roles(arm: &Arm, answer: Result<Vec<Permission>, ArmError>) -> Finding {
    const CHECK: &str = "azure-roles";
    let group = &arm.scope.resource_group;
    let grant = format!("Give the identity Virtual Machine Contributor and Network Contributor on {group}");
    let permissions = match answer {
        Ok(permissions) => permissions,
        Err(error) if error.is_not_found() => {
            return Finding::failed(CHECK, error, "Check --azure-subscription-id and --azure-resource-group");
        }
        Err(error) => return Finding::failed(CHECK, error, grant),
    };
    let missing: Vec<_> =
        ACTIONS.into_iter().filter(|action| !permissions.iter().any(|p| p.allows(action))).collect();
    if missing.is_empty() {
        Finding::ok(CHECK, format!("the identity can manage VMs, NICs and disks in {group}"))
    } else {
        Finding::failed(CHECK, format!("the identity lacks {}", text::list(missing, 3)), grant)
    }
}

fn room(location: &str, sizes: &[Sku], left: &tenon_planner::Quota) -> Finding {
    const CHECK: &str = "quota";
    let has_room = |name: &str, sku: &Sku| left.get(name).is_none_or(|left| *left >= sku.vcpus.into());
    let usable = sizes.iter().filter(|sku| !sku.restricted && sku.vcpus >= 2);
    let fitting =
        usable.clone().filter(|sku| has_room(&sku.family, sku) && has_room(quota::REGIONAL, sku)).count();
    let shown = |name| left.get(name).map_or("unknown".into(), i64::to_string);
    let message = format!(
        "{fitting} of {} in {location} fit the on-demand quota; vCPUs left: {} regional, {} spot",
        text::count(usable.count(), "size"),
        shown(quota::REGIONAL),
        shown(quota::SPOT)
    );
    if fitting > 0 {
        return Finding::ok(CHECK, message);
    }
    Finding::failed(
        CHECK,
        message,
        format!("See `az vm list-usage --location {location}`, and request more vCPUs"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_and_exclusions_decide_a_permission() {
        let permission = Permission {
            actions: vec!["*/read".into(), "microsoft.compute/virtualMachines/*".into()],
            not_actions: vec!["Microsoft.Compute/*/delete".into()],
        };
        let allowed: Vec<_> = (0..ACTIONS.len()).filter(|index| permission.allows(ACTIONS[*index])).collect();
        assert_eq!(allowed, [0, 1, 3, 4, 7]);
    }
}
