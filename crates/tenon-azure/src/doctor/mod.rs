//! Azure's part of `tenon doctor`. It reads through a shut write gate, so it cannot change anything.

mod access;
mod finding;

use std::sync::Arc;

use kube::ResourceExt;
use prometheus_client::registry::Registry;
use tenon_api::text;
use tenon_runtime::{Client, WriteGate};

use self::finding::RETRY;
pub use self::finding::{Finding, Outcome};
use crate::{
    AzureNodeClass, AzureNodeClassSpec, Options,
    arm::{Arm, ArmError},
    catalog::{Sku, list_sizes, quota},
    class::{BootstrapMode, CheckFailure, ImageHistory, Resolver},
    metrics::Metrics,
};

const CREDENTIALS: &str = "credentials";

/// The narrowest group of the bootstrap tokens that a class's nodes get. `None` for a custom bootstrap, which may use
/// its token in any way.
pub fn token_group(spec: &AzureNodeClassSpec) -> Option<String> {
    let extra = Some(crate::bootstrap::token_groups(spec)).filter(|group| !group.is_empty());
    (spec.bootstrap.mode != BootstrapMode::Custom)
        .then(|| extra.unwrap_or_else(|| "system:bootstrappers".into()))
}

pub async fn examine(client: Client, options: Options, classes: &[AzureNodeClass]) -> Vec<Finding> {
    let options = Arc::new(options);
    let metrics = Metrics::new(&mut Registry::default());
    let connect = |transport| Arm::new(options.clone(), transport, WriteGate::default(), metrics);
    let arm = match crate::arm::network(&options).and_then(connect) {
        Ok(arm) => Arc::new(arm),
        Err(error) => {
            let fix = "Give doctor the controller's AZURE_* variables, or run it in the controller's pod";
            return vec![Finding::failed(CREDENTIALS, error, fix)];
        }
    };
    check(&Resolver { arm, client, options }, classes).await
}

pub(crate) async fn check(resolver: &Resolver, classes: &[AzureNodeClass]) -> Vec<Finding> {
    let arm = &resolver.arm;
    let permissions = arm.list(&arm.scope.in_group("Microsoft.Authorization/permissions")).await;
    let mut findings = match permissions {
        Err(error @ ArmError::Credential(_)) => {
            let fix = "Check the tenant and client IDs, and the identity's federated credential or secret";
            return vec![Finding::failed(CREDENTIALS, error, fix)];
        }
        Err(error) if !error.is_definite() => return vec![Finding::failed(CREDENTIALS, error, RETRY)],
        answer => {
            vec![Finding::ok(CREDENTIALS, "Azure accepts the identity's token"), access::roles(arm, answer)]
        }
    };
    findings.push(access::deny_assignments(arm).await);
    findings.push(match tokio::try_join!(list_sizes(arm), quota::fetch(arm)) {
        Ok((sizes, quotas)) => room(&arm.scope.location, &sizes, &tenon_planner::quota_left(&quotas)),
        Err(error) if error.is_definite() => Finding::failed(
            "quota",
            error,
            "Check --azure-location, and let the identity read the subscription's SKUs and usages",
        ),
        Err(error) => Finding::failed("quota", error, RETRY),
    });

    for class in classes {
        let check = format!("class {}", class.name_any());
        // Doctor's namespace and rights need not be the controller's, so it cannot judge the Secret.
        let checks = resolver.check(class, &ImageHistory::default(), false).await;
        let of_reservation = checks.resolved.as_ref().and_then(|class| class.reservation_problem.as_ref());
        let failures =
            checks.outcomes.iter().filter_map(|(_, failure)| failure.as_ref()).chain(of_reservation);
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
    findings.extend(access::linked_resources(arm, classes, resolver.options.subnet_id.as_ref()).await);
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
