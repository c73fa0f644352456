//! The user's own template.

use base64::{Engine, prelude::BASE64_STANDARD};
use minijinja::{Environment, ErrorKind, UndefinedBehavior, syntax::SyntaxConfig, value::Serde};
use serde_json::json;

use super::{Join, shell_quote};

/// A step of a template, or 64 bytes that it makes, burns one. Without a limit a loop could stall Tenon.
const FUEL: u64 = 200_000;

pub(super) fn render(join: &Join<'_>) -> Result<String, String> {
    let custom = join.class.bootstrap.custom.as_ref().ok_or("bootstrap.custom is not set")?;
    let pairs = |(name, value): (&str, &str)| format!("{name}={value}");
    let values = json!({
        "nodeName": join.node_name,
        "providerID": join.provider_id,
        "vmSize": join.vm_size,
        "kubernetesVersion": join.kubernetes_version,
        "installGPUDriver": join.installs_gpu_driver(),
        "labels": join.kubelet_labels().into_iter().map(pairs).collect::<Vec<_>>(),
        "taints": join.taint_flags()?,
        "kubeletArgs": join.kubelet_flags.iter()
            .map(|(name, value)| (*name, value.as_str()))
            .chain([("provider-id", join.provider_id)])
            .map(pairs)
            .collect::<Vec<_>>(),
        "apiServerEndpoint": join.api_server.endpoint,
        "caCert": join.api_server.ca_pem,
        "caCertHashes": join.api_server.ca_pins,
        "k3sCAHash": super::k3s::ca_hash(&join.api_server.ca_pem),
        "token": join.token.secret(),
        "secrets": join.secrets,
    });
    environment()
        .and_then(|environment| environment.render_named_str("template", &custom.template, Serde(&values)))
        .map_err(described)
}

pub(super) fn check_syntax(template: &str) -> Result<(), String> {
    let environment = environment().map_err(described)?;
    environment.template_from_named_str("template", template).map(drop).map_err(described)
}

pub(super) fn reads_taints(template: &str) -> bool {
    let names = environment().and_then(|it| Ok(it.template_from_str(template)?.undeclared_variables(false)));
    names.is_ok_and(|names| names.contains("taints"))
}

fn described(error: minijinja::Error) -> String {
    match error.kind() {
        ErrorKind::OutOfFuel => "bootstrap.custom.template: it loops too long or makes too much text".into(),
        _ => format!("bootstrap.custom.template: {error}"),
    }
}

fn environment<'a>() -> Result<Environment<'a>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().keep_trailing_newline(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.add_filter("base64", |text: &str| BASE64_STANDARD.encode(text));
    environment.add_filter("sha256", |text: &str| crate::sha256_hex(text.as_bytes()));
    environment.add_filter("quote", |text: &str| shell_quote(text));
    Ok(environment)
}
