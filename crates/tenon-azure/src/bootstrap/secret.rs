//! The Secret that a custom template reads.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Secret;
use tenon_runtime::Client;

use crate::class::{AzureNodeClassSpec, CheckFailure};

pub(crate) fn secret_name(class: &AzureNodeClassSpec) -> Option<&str> {
    class.bootstrap.custom.as_ref()?.secret_name.as_deref()
}

/// Empty for a class that names no Secret.
pub(crate) async fn template_secrets(
    client: &Client,
    class: &AzureNodeClassSpec,
) -> Result<BTreeMap<String, String>, CheckFailure> {
    let Some(name) = secret_name(class) else { return Ok(BTreeMap::new()) };
    let subject = format!("bootstrap.custom.secretName: the Secret {}/{name}", client.default_namespace());
    let secret =
        client.namespaced::<Secret>(client.default_namespace()).get(name).await.map_err(|error| {
            let definite = error.code().and_then(|status| refusal(status, &subject));
            definite.unwrap_or_else(|| {
                CheckFailure::unknown(format!("{subject} cannot be read: {}", crate::api_cause(error)))
            })
        })?;
    let entries = secret.data.into_iter().flatten();
    Ok(entries.map(|(key, value)| (key, String::from_utf8_lossy(&value.0).into_owned())).collect())
}

/// What the user must do about an HTTP status, if waiting will not help.
fn refusal(status: u16, subject: &str) -> Option<CheckFailure> {
    let (reason, fix) = match status {
        403 => (
            "SecretUnreadable",
            "is forbidden: add it to the chart's bootstrapSecrets, or grant the controller get on it",
        ),
        404 => ("SecretNotFound", "does not exist: create it, or correct the name"),
        _ => return None,
    };
    Some(CheckFailure::wrong(reason, format!("{subject} {fix}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_missing_or_forbidden_secret_is_the_classs_fault() {
        assert!(refusal(403, "s").unwrap().message.contains("bootstrapSecrets"));
        assert_eq!(refusal(404, "s").unwrap().reason.as_deref(), Some("SecretNotFound"));
        assert_eq!((refusal(429, "s"), refusal(503, "s")), (None, None));
    }
}
