//! Whether a launched claim is still what its class would launch.

use tenon_api::{ImageState, Labels, NodeClaim, names::label, text};
use tenon_cloud::Drift;

use super::{Fingerprint, HASH_VERSION, Resolved, Version, annotation, images::split_version};
use crate::labels::KUBELET_IDENTITY;

/// What a claim records of its class. `hash` and `version` are those its VM was created with, which
/// an adopted VM may not share with the class of today.
pub(crate) fn annotations(class: &Resolved, hash: &str, version: &str) -> Labels {
    let mut annotations = Labels::from([
        (annotation::HASH.into(), hash.into()),
        (annotation::HASH_VERSION.into(), HASH_VERSION.into()),
        (annotation::KUBERNETES_VERSION.into(), version.into()),
    ]);
    if hash == class.hash {
        annotations.insert(annotation::FIELDS.into(), class.fingerprint.to_json());
    }
    annotations
}

/// What a claim does not record is not drift.
pub(crate) fn drift(claim: &NodeClaim, class: &Resolved) -> Drift {
    let found = (identity(claim, class).map(|message| ("KubeletIdentityDrift", message)))
        .or_else(|| Some(("NodeClassDrift", fields(claim, class)?)))
        .or_else(|| Some(("K8sVersionDrift", version(claim, class)?)))
        .or_else(|| Some(("ImageDrift", image(claim, class)?)))
        .or_else(|| super::reservations::drift(claim, &class.spec));
    found.map_or(Drift::None, |(reason, message)| Drift::Drifted { reason: reason.into(), message })
}

fn identity(claim: &NodeClaim, class: &Resolved) -> Option<String> {
    let (was, is) = (claim.label(KUBELET_IDENTITY)?, class.catalog_inputs.labels.get(KUBELET_IDENTITY)?);
    (!was.eq_ignore_ascii_case(is)).then(|| format!("kubelet identity: {was} → {is}"))
}

fn fields(claim: &NodeClaim, class: &Resolved) -> Option<String> {
    let was = claim.annotation(annotation::HASH)?;
    if claim.annotation(annotation::HASH_VERSION)? != HASH_VERSION || was == class.hash {
        return None;
    }
    let recorded =
        claim.annotation(annotation::FIELDS).and_then(|json| serde_json::from_str::<Fingerprint>(json).ok());
    let changes =
        recorded.map(|fields| fields.changes_to(&class.fingerprint)).filter(|changes| !changes.is_empty());
    let changes = changes.unwrap_or_else(|| vec![format!("hash: {was} → {}", class.hash)]);
    Some(format!("AzureNodeClass {} changed: {}", class.name, text::list(changes, 5)))
}

fn version(claim: &NodeClaim, class: &Resolved) -> Option<String> {
    let was = Version::parse(claim.annotation(annotation::KUBERNETES_VERSION)?)?;
    // In the middle of an upgrade the API servers disagree, and an old one must not undo new nodes.
    let differs =
        if class.spec.kubernetes_version.is_some() { was != class.version } else { was < class.version };
    differs.then(|| format!("Kubernetes version: {was} → {}", class.version))
}

fn image(claim: &NodeClaim, class: &Resolved) -> Option<String> {
    let was = claim.status.as_ref()?.image_id.as_deref().filter(|id| !id.is_empty())?;
    let images = &class.catalog_inputs.images;
    let is_candidate = class.image_versions.iter().any(|it| it.is(was) && it.state == ImageState::Candidate);
    if is_candidate || images.iter().any(|image| image.id.eq_ignore_ascii_case(was)) {
        return None;
    }
    let (definition, version) = split_version(was);
    if class.spec.trusted_launch_twin(was, Some(class.version)).is_some() {
        let wanted = split_version(&images.first()?.id).1.and_then(Version::parse);
        let order = version.and_then(Version::parse).cmp(&wanted);
        if order.is_eq() || (order.is_gt() && class.spec.image_version.is_none()) {
            return None;
        }
    }
    let successor = (images.iter().find(|image| split_version(&image.id).0.eq_ignore_ascii_case(definition)))
        .or_else(|| {
            images.iter().find(|image| claim.label(label::ARCH) == Some(image.architecture.as_str()))
        });
    let is = successor.map_or("none for this architecture", |image| &image.id);
    let short = |id: &str| {
        let (definition, version) = split_version(id);
        let name = definition.rsplit('/').next().unwrap_or_default();
        version.map_or(name.to_owned(), |version| format!("{name} {version}"))
    };
    Some(if short(was) == short(is) {
        format!("image: {was} → {is}")
    } else {
        format!("image: {} → {}", short(was), short(is))
    })
}
