//! Installs objects in the cluster.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::api::{DynamicObject, Patch, PatchParams, PostParams};
use kube::core::GroupVersionKind;
use kube::discovery::{Scope, pinned_kind};
use kube::{Api, Client};
use serde_json::{Value, json};

use super::ControlPlane;
use crate::support::retry;

/// Applies the documents of a YAML stream in order, server-side.
pub(crate) async fn apply(client: &Client, yaml: &str) -> Result<()> {
    let objects: Vec<Value> = serde_saphyr::from_multiple(yaml).context("the manifest is not YAML")?;
    let mut kinds = HashMap::new();
    for object in objects.iter().filter(|object| !object.is_null()) {
        let text = |pointer| object.pointer(pointer).and_then(Value::as_str);
        let ((api_version, kind), name) = (text("/apiVersion").zip(text("/kind")))
            .zip(text("/metadata/name"))
            .context("an object lacks apiVersion, kind or metadata.name")?;
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let gvk = GroupVersionKind::gvk(group, version, kind);
        if !kinds.contains_key(&gvk) {
            // A new CRD takes a moment to be served.
            let found = retry(Duration::from_secs(30), || pinned_kind(client, &gvk)).await;
            kinds.insert(
                gvk.clone(),
                found.with_context(|| format!("the cluster has no {api_version} {kind}"))?,
            );
        }
        let (resource, capabilities) = &kinds[&gvk];
        let api: Api<DynamicObject> = match capabilities.scope {
            Scope::Cluster => Api::all_with(client.clone(), resource),
            Scope::Namespaced => Api::namespaced_with(
                client.clone(),
                text("/metadata/namespace").unwrap_or("default"),
                resource,
            ),
        };
        api.patch_metadata(name, &PatchParams::apply("tenon-sandbox").force(), &Patch::Apply(object))
            .await
            .with_context(|| format!("cannot apply {kind} {name}"))?;
    }
    Ok(())
}

pub(crate) async fn service_account_token(client: &Client, namespace: &str, name: &str) -> Result<String> {
    let request = json!({
        "apiVersion": "authentication.k8s.io/v1",
        "kind": "TokenRequest",
        "spec": {"expirationSeconds": 365 * 24 * 3600},
    });
    let reply: Value = Api::<ServiceAccount>::namespaced(client.clone(), namespace)
        .create_subresource("token", name, &PostParams::default(), &request)
        .await
        .with_context(|| format!("cannot get a token for the ServiceAccount {namespace}/{name}"))?;
    Ok(reply["status"]["token"].as_str().context("the API server returned no token")?.to_owned())
}

/// What `kubeadm init` leaves in a cluster so that nodes can join.
pub(super) async fn node_joining(plane: &ControlPlane) -> Result<String> {
    let cluster = plane.access.cluster();
    let field = |name: &str| cluster[name].as_str().unwrap_or_default();
    Ok(include_str!("node-joining.yaml")
        .replace("$SERVER", field("server"))
        .replace("$CA", field("certificate-authority-data"))
        .replace("$PORT", &plane.access.port.to_string())
        .replace("$VERSION", &plane.version().await?))
}
