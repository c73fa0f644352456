//! From a class's images to the versions that new nodes boot.

mod definition;
mod family;
mod gallery;
mod marketplace;
mod promotion;

pub(crate) use self::{
    family::System,
    marketplace::Urn,
    promotion::{ImageHistory, judge, takes},
};
use super::{Architecture, AzureNodeClassSpec, CheckFailure, ImagePolicy, ResolvedImage, Version};
use crate::arm::Arm;
use tenon_api::{ImageState, ImageVersion};

pub(super) async fn resolve(
    arm: &Arm,
    spec: &AzureNodeClassSpec,
    kubernetes: Version,
    previous: &ImageHistory,
) -> Result<(Vec<ResolvedImage>, Vec<ImageVersion>), CheckFailure> {
    let (mut images, mut versions) = (Vec::new(), Vec::new());
    for image in &spec.images {
        let wanted = Wanted::new(&image.id, spec, previous);
        let (found, own) = match Urn::parse(&image.id) {
            Some(urn) => marketplace::resolve(arm, &urn, &wanted).await?,
            None => gallery::resolve(arm, &wanted).await?,
        };
        images.push(found);
        versions.extend(own);
    }
    if spec.images.is_empty() {
        for expected in ResolvedImage::of_family(spec, Some(kubernetes)) {
            let wanted = Wanted { is_from_aks: true, ..Wanted::new(&expected.id, spec, previous) };
            let found = gallery::resolve(arm, &wanted).await;
            let (found, own) =
                found.map_err(|failure| System::of(spec, Some(kubernetes)).explain(failure, arm))?;
            versions.extend(own);
            // A definition that leaves something out must not take sizes away from nodes that run on them.
            let is_amd64_gen2 = expected.nvme && expected.architecture == Architecture::Amd64;
            let (architecture, hyper_v_generation) = (expected.architecture, expected.hyper_v_generation);
            images.push(ResolvedImage {
                architecture,
                hyper_v_generation,
                nvme: found.nvme || is_amd64_gen2,
                ..found
            });
        }
    }
    if spec.trusted_launch().is_some() && !images.iter().any(|image| image.trusted_launch) {
        return Err(CheckFailure::wrong(
            "ImageUnsuitable",
            "security.trustedLaunch is on, and no image supports it",
        ));
    }
    Ok((images, versions))
}

/// One image of a class.
struct Wanted<'a> {
    /// Without a version.
    id: &'a str,
    pinned: Option<&'a str>,
    /// The version that the class last resolved to.
    current: Option<&'a str>,
    trusted_launch: bool,
    is_from_aks: bool,
    policy: ImagePolicy,
    history: &'a ImageHistory,
}

impl<'a> Wanted<'a> {
    fn new(id: &'a str, spec: &'a AzureNodeClassSpec, history: &'a ImageHistory) -> Self {
        let (id, pinned) = split_version(id);
        let mut earlier = history.in_use.iter().map(|id| split_version(id));
        Self {
            id,
            pinned: pinned.or(spec.image_version.as_deref()),
            current: earlier
                .find(|(other, _)| other.eq_ignore_ascii_case(id))
                .and_then(|(_, version)| version),
            trusted_launch: spec.trusted_launch().is_some(),
            is_from_aks: false,
            policy: spec.image_policy.clone().unwrap_or_default(),
            history,
        }
    }

    /// Of the usable versions, oldest first: the ID of the one to use, and the states of all.
    fn choose(
        &self,
        arm: &Arm,
        listed: &[ImageVersion],
    ) -> Result<(String, Vec<ImageVersion>), CheckFailure> {
        let chosen = match self.pinned {
            Some(_) => {
                listed.first().map(|it| (it.id.clone(), vec![ImageVersion::new(&it.id, ImageState::Pinned)]))
            }
            None => promotion::promote(listed, &self.policy, self.history, tenon_runtime::now()),
        };
        chosen.ok_or_else(|| {
            let unpinned = match listed {
                [] => format!("in {}", arm.scope.location),
                _ => "that imagePolicy.reject leaves".to_owned(),
            };
            let which = self.pinned.map_or(unpinned, str::to_owned);
            CheckFailure::wrong("ImageNotFound", format!("{} has no version {which}", self.id))
        })
    }
}

/// Splits a gallery image's ID or a marketplace image's URN. The version `latest` counts as none.
pub(super) fn split_version(id: &str) -> (&str, Option<&str>) {
    if let Some((rest, version)) =
        id.rsplit_once(':').filter(|_| Urn::parse(id).is_some_and(|urn| urn.version.is_some()))
    {
        return (rest, Some(version).filter(|version| !version.eq_ignore_ascii_case("latest")));
    }
    let mut parts = id.rsplitn(3, '/');
    match (parts.next(), parts.next(), parts.next()) {
        (Some(version), Some(key), Some(rest)) if key.eq_ignore_ascii_case("versions") => {
            (rest, Some(version))
        }
        _ => (id, None),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn fuzz_an_image_id_loses_nothing_when_split(id in r"(/CommunityGalleries|/(?i:versions)/|/|a:|.){0,20}") {
            let (definition, version) = split_version(&id);
            let separator = if Urn::parse(&id).is_some() { ":" } else { "/versions/" };
            let joined = version.map_or(definition.to_owned(), |version| format!("{definition}{separator}{version}"));
            prop_assert!(joined.eq_ignore_ascii_case(&id));
            prop_assert!(gallery::community_path(&id).is_none_or(|rest| id.ends_with(rest)));
        }
    }
}
