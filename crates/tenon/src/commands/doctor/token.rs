//! Whether a node's bootstrap token may ask for the kubelet's certificate, and have it approved.

use std::collections::BTreeSet;

use k8s_openapi::api::authorization::v1::ResourceAttributes;
use kube::Client;
use tenon_azure::{
    AzureNodeClass,
    doctor::{Finding, token_group},
};

use super::review::is_allowed;

pub const CHECK: &str = "bootstrap-token";
/// Each token is a user of this form.
const USER: &str = "system:bootstrap:abcdef";
const EVERY_TOKEN: &str = "system:bootstrappers";

/// `None` if no class joins its nodes by the kubelet's TLS bootstrap.
pub async fn rights(client: &Client, classes: &[AzureNodeClass]) -> anyhow::Result<Option<Finding>> {
    let groups: BTreeSet<_> = classes.iter().filter_map(|class| token_group(&class.spec)).collect();
    let bind = |role: &str, group: &str| {
        let name = role.rsplit(':').next().unwrap_or_default();
        format!(
            "`kubectl create clusterrolebinding tenon:{name}:{group} --clusterrole={role} --group={group}`"
        )
    };
    let mut warning = None;
    for group in &groups {
        let may = async |verb: &str, subresource: Option<&str>| {
            let access = ResourceAttributes {
                verb: Some(verb.into()),
                group: Some("certificates.k8s.io".into()),
                resource: Some("certificatesigningrequests".into()),
                subresource: subresource.map(Into::into),
                ..ResourceAttributes::default()
            };
            let groups = [group, EVERY_TOKEN, "system:authenticated"].map(str::to_owned);
            is_allowed(client, USER, &groups, access).await
        };
        for verb in ["create", "list", "watch"] {
            if !may(verb, None).await? {
                let message = format!(
                    "a token in {group} may not {verb} certificatesigningrequests, so no node can join"
                );
                return Ok(Some(Finding::failed(
                    CHECK,
                    message,
                    format!("Run {}", bind("system:node-bootstrapper", group)),
                )));
            }
        }
        // This right is what kube-controller-manager approves by. A cluster may have an approver of its own.
        if !may("create", Some("nodeclient")).await? {
            let role = "system:certificates.k8s.io:certificatesigningrequests:nodeclient";
            warning = Some(Finding::warning(
                CHECK,
                format!("Kubernetes will not approve the certificate that a token in {group} asks for"),
                format!("Unless something else approves it, run {}", bind(role, group)),
            ));
        }
    }
    let ok = || Finding::ok(CHECK, "a node's token can get the kubelet's certificate");
    Ok(warning.or_else(|| (!groups.is_empty()).then(ok)))
}
