//! The drift that a change to a class would cause, as far as can be told without Azure.

use tenon_api::{NodeClaim, text};

use super::{AzureNodeClassSpec, Fingerprint, ResolvedImage, Version, annotation, images::split_version};

/// The reason and message that a launched claim would get if its class went from `old` to `new`.
pub fn predicted_drift(
    claim: &NodeClaim,
    old: &AzureNodeClassSpec,
    new: &AzureNodeClassSpec,
) -> Option<(&'static str, String)> {
    let recorded = claim.annotation(annotation::FIELDS).and_then(|json| serde_json::from_str(json).ok());
    let changes = recorded.unwrap_or_else(|| Fingerprint::of(old)).changes_to(&Fingerprint::of(new));
    if !changes.is_empty() {
        let (class, changes) = (claim.class(), text::list(changes, 5));
        return Some(("NodeClassDrift", format!("{} {} changed: {changes}", class.kind, class.name)));
    }
    let running = claim.annotation(annotation::KUBERNETES_VERSION).and_then(Version::parse);
    let pinned = new.kubernetes_version.as_deref().and_then(Version::parse);
    let version = match (running, pinned, &old.kubernetes_version) {
        (Some(was), Some(is), _) if was != is => Some(format!("{was} → {is}")),
        (Some(was), None, Some(_)) => Some(format!("{was} → the control plane's, if that is newer")),
        _ => None,
    };
    (version.map(|change| ("K8sVersionDrift", format!("Kubernetes version: {change}"))))
        .or_else(|| Some(("ImageDrift", format!("image: {}", image(claim, old, new, running)?))))
        .or_else(|| super::reservations::drift(claim, new))
}

fn image(
    claim: &NodeClaim,
    old: &AzureNodeClassSpec,
    new: &AzureNodeClassSpec,
    kubernetes: Option<Version>,
) -> Option<String> {
    let booted = claim.status.as_ref()?.image_id.as_deref()?.to_lowercase();
    let (definition, version) = split_version(&booted);
    let name = |definition: &str| definition.rsplit('/').next().unwrap_or_default().to_owned();
    let was = format!("{} {}", name(definition), version.unwrap_or_default());
    let twin = old.trusted_launch_twin(&booted, kubernetes).map(|id| id.to_lowercase());
    let definition = twin.as_deref().unwrap_or(definition);
    let policy = new.image_policy.clone().unwrap_or_default();
    let is_rejected = policy.reject.iter().any(|name| version == Some(name));
    let promoted = policy.promote.filter(|name| Version::parse(name) > version.and_then(Version::parse));
    let (old, new) = (wanted(old, kubernetes), wanted(new, kubernetes));
    let pin =
        |images: &[Wanted]| images.iter().find(|(own, _)| own == definition).map(|(_, pin)| pin.clone());
    let is = match (pin(&old), pin(&new)) {
        (_, Some(Some(pin))) if version != Some(&pin) => format!("{} {pin}", name(definition)),
        (_, Some(None)) if promoted.is_some() => format!("{} {}", name(definition), promoted?),
        (_, Some(None)) if is_rejected => "the last good version".to_owned(),
        (Some(Some(_)), Some(None)) => {
            "the newest version, if there is a newer one and its canary works".to_owned()
        }
        (_, None) if old != new => text::list(new.iter().map(|(definition, _)| name(definition)), 3),
        _ => return None,
    };
    Some(format!("{was} → {is}"))
}

/// An image definition in lower case, and the version that it is pinned to.
type Wanted = (String, Option<String>);

fn wanted(spec: &AzureNodeClassSpec, kubernetes: Option<Version>) -> Vec<Wanted> {
    let mut ids: Vec<_> = spec.images.iter().map(|image| image.id.clone()).collect();
    if ids.is_empty() {
        let family = ResolvedImage::of_family(spec, kubernetes);
        ids.extend(family.into_iter().map(|image| image.id));
    }
    let split = |id: &String| {
        let (definition, version) = split_version(id);
        (definition.to_lowercase(), version.map(str::to_owned).or_else(|| spec.image_version.clone()))
    };
    ids.iter().map(split).collect()
}
