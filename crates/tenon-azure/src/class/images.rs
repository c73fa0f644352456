//! From a class's images to the versions that new nodes boot.

use jiff::Timestamp;
use serde::Deserialize;

use super::{Architecture, AzureNodeClassSpec, CheckFailure, ImageFamily, ResolvedImage, Version};
use crate::arm::Arm;

const UBUNTU_GALLERY: &str = "AKSUbuntu-38d80f77-467a-481f-a8d4-09b6d4220bd2";
const AZURE_LINUX_GALLERY: &str = "AKSAzureLinux-f7c7cda5-1c9a-4bdc-a222-9614c968580b";
const COMMUNITY: &str = "/CommunityGalleries/";

impl ResolvedImage {
    pub(crate) fn is_community(&self) -> bool {
        community_path(&self.id).is_some()
    }

    /// An AKS family's images, without versions: x64 Gen2, x64 Gen1 and arm64.
    pub(crate) fn of_family(family: ImageFamily, kubernetes: Option<Version>) -> Vec<Self> {
        let from = |minor| kubernetes.is_none_or(|version| version.is_at_least(1, minor));
        let (gallery, release, suffix) = match family {
            ImageFamily::Ubuntu if from(34) => (UBUNTU_GALLERY, "2404", "containerd"),
            ImageFamily::Ubuntu2404 => (UBUNTU_GALLERY, "2404", "containerd"),
            ImageFamily::Ubuntu | ImageFamily::Ubuntu2204 => (UBUNTU_GALLERY, "2204", "containerd"),
            ImageFamily::AzureLinux => (AZURE_LINUX_GALLERY, if from(32) { "V3" } else { "V2" }, ""),
        };
        let variants = [
            ("gen2", Architecture::Amd64, 2),
            ("", Architecture::Amd64, 1),
            ("gen2arm64", Architecture::Arm64, 2),
        ];
        let image = |(variant, architecture, hyper_v_generation)| Self {
            id: format!("{COMMUNITY}{gallery}/images/{release}{variant}{suffix}"),
            architecture,
            hyper_v_generation,
            nvme: variant == "gen2",
            trusted_launch: variant == "gen2",
        };
        variants.map(image).into()
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry<P> {
    name: String,
    properties: P,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Definition {
    architecture: Option<String>,
    hyper_v_generation: Option<String>,
    features: Option<Vec<Feature>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Feature {
    name: String,
    value: String,
}

/// A community version has these at the top; a private one, under `publishingProfile`.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Publication {
    published_date: Option<String>,
    exclude_from_latest: Option<bool>,
    target_regions: Option<Vec<Entry<()>>>,
    provisioning_state: Option<String>,
    publishing_profile: Option<Box<Publication>>,
}

impl Entry<Publication> {
    fn profile(&self) -> &Publication {
        self.properties.publishing_profile.as_deref().unwrap_or(&self.properties)
    }

    fn may_be_latest(&self, location: &str, current: Option<&str>) -> bool {
        let here = |region: &Entry<()>| region.name.replace(' ', "").eq_ignore_ascii_case(location);
        let boots = match self.properties.provisioning_state.as_deref() {
            // A version that is being updated, say with another region, still boots.
            None | Some("Succeeded" | "Updating") => true,
            Some("Deleting") => false,
            // So does the one in use after a failed replication. Dropping it would downgrade every node.
            Some(_) => current == Some(&self.name),
        };
        self.profile().exclude_from_latest != Some(true)
            && self.profile().target_regions.as_ref().is_none_or(|regions| regions.iter().any(here))
            && boots
    }

    fn recency(&self) -> (Option<Timestamp>, Option<Version>) {
        (
            self.profile().published_date.as_ref().and_then(|date| date.parse().ok()),
            Version::parse(&self.name),
        )
    }
}

pub(super) async fn resolve(
    arm: &Arm,
    spec: &AzureNodeClassSpec,
    kubernetes: Version,
    previous: &[ResolvedImage],
) -> Result<Vec<ResolvedImage>, CheckFailure> {
    let mut wanted = Vec::new();
    for image in &spec.images {
        let (definition, pinned) = split_version(&image.id);
        let found: Entry<Definition> =
            arm.get(&path(arm, definition)).await.map_err(CheckFailure::reading("Image", definition))?;
        wanted.push((describe(definition, found.properties, spec.trusted_launch().is_some())?, pinned));
    }
    if wanted.is_empty() {
        let family = ResolvedImage::of_family(spec.image_family.unwrap_or_default(), Some(kubernetes));
        wanted.extend(family.into_iter().map(|image| (image, None)));
    }

    let mut images = Vec::new();
    for (mut image, pinned) in wanted {
        let mut earlier = previous.iter().map(|image| split_version(&image.id));
        let current =
            earlier.find(|(id, _)| id.eq_ignore_ascii_case(&image.id)).and_then(|(_, version)| version);
        let version = version(arm, &image.id, pinned.or(spec.image_version.as_deref()), current).await?;
        image.id = format!("{}/versions/{version}", image.id);
        images.push(image);
    }
    if spec.trusted_launch().is_some() && !images.iter().any(|image| image.trusted_launch) {
        return Err(CheckFailure::wrong(
            "ImageUnsuitable",
            "security.trustedLaunch is on, and no image supports it",
        ));
    }
    Ok(images)
}

fn describe(id: &str, definition: Definition, trusted_launch: bool) -> Result<ResolvedImage, CheckFailure> {
    let Definition { architecture, hyper_v_generation, features } = definition;
    let demands_trusted_launch = |f: &Feature| {
        f.name.eq_ignore_ascii_case("SecurityType") && f.value.eq_ignore_ascii_case("TrustedLaunch")
    };
    if !trusted_launch && features.iter().flatten().any(demands_trusted_launch) {
        return Err(CheckFailure::wrong(
            "ImageUnsuitable",
            format!("{id} boots only with Trusted Launch: set security.trustedLaunch.vtpm or secureBoot"),
        ));
    }
    let has = |name: &str, part: &str| {
        features
            .iter()
            .flatten()
            .any(|f| f.name.eq_ignore_ascii_case(name) && f.value.to_lowercase().contains(part))
    };
    Ok(ResolvedImage {
        id: id.into(),
        architecture: Architecture::from_azure(architecture.as_deref()).ok_or_else(|| {
            CheckFailure::wrong("ImageUnsuitable", format!("{id} is neither x64 nor Arm64"))
        })?,
        hyper_v_generation: if hyper_v_generation.as_deref() == Some("V2") { 2 } else { 1 },
        nvme: has("DiskControllerTypes", "nvme"),
        trusted_launch: has("SecurityType", "trustedlaunch"),
    })
}

async fn version(
    arm: &Arm,
    id: &str,
    pinned: Option<&str>,
    current: Option<&str>,
) -> Result<String, CheckFailure> {
    let collection = format!("{}/versions", path(arm, id));
    let mut versions: Vec<Entry<Publication>> =
        arm.list(&collection).await.map_err(CheckFailure::reading("Image", id))?;
    // A listing that omits the version in use must not drift its nodes: ask for that one by name.
    if let Some(name) =
        pinned.or(current).filter(|name| !versions.iter().any(|version| version.name == *name))
    {
        let found = arm.find(&format!("{collection}/{name}")).await;
        versions.extend(found.map_err(CheckFailure::reading("Image", id))?);
    }
    let chosen = match pinned {
        Some(name) => versions.into_iter().find(|version| version.name == name),
        None => versions
            .into_iter()
            .filter(|v| v.may_be_latest(&arm.scope.location, current))
            .max_by_key(Entry::recency),
    };
    chosen.map(|version| version.name).ok_or_else(|| {
        let which = pinned.map_or(format!("in {}", arm.scope.location), str::to_owned);
        CheckFailure::wrong("ImageNotFound", format!("{id} has no version {which}"))
    })
}

pub(super) fn split_version(id: &str) -> (&str, Option<&str>) {
    let mut parts = id.rsplitn(3, '/');
    match (parts.next(), parts.next(), parts.next()) {
        (Some(version), Some(key), Some(rest)) if key.eq_ignore_ascii_case("versions") => {
            (rest, Some(version))
        }
        _ => (id, None),
    }
}

fn community_path(id: &str) -> Option<&str> {
    let (prefix, rest) = id.split_at_checked(COMMUNITY.len())?;
    prefix.eq_ignore_ascii_case(COMMUNITY).then_some(rest)
}

fn path(arm: &Arm, id: &str) -> String {
    match community_path(id) {
        Some(rest) => {
            arm.scope.compute(&format!("locations/{}/communityGalleries/{rest}", arm.scope.location))
        }
        None => id.into(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_family_follows_the_kubernetes_version() {
        let first = |family, version| ResolvedImage::of_family(family, Version::parse(version)).remove(0).id;
        assert!(first(ImageFamily::Ubuntu, "1.33.5").ends_with("/images/2204gen2containerd"));
        assert!(first(ImageFamily::Ubuntu, "1.34.0").ends_with("/images/2404gen2containerd"));
        assert!(first(ImageFamily::AzureLinux, "1.31.0").ends_with("/images/V2gen2"));
    }

    #[test]
    fn only_a_finished_version_in_the_region_may_be_latest() {
        let may = |properties| {
            let version: Entry<Publication> =
                serde_json::from_value(json!({"properties": properties})).unwrap();
            version.may_be_latest("eastus", None)
        };
        assert!(may(json!({"publishingProfile": {"targetRegions": [{"name": "East US"}]}})));
        assert!(!may(json!({"publishingProfile": {"targetRegions": [{"name": "East US 2"}]}})));
        assert!(!may(json!({"publishingProfile": {"excludeFromLatest": true}})));
        assert!(!may(json!({"excludeFromLatest": true})));
        assert!(!may(json!({"provisioningState": "Creating"})));
    }

    #[test]
    fn the_version_in_use_outlasts_a_failed_replication() {
        let may = |state, current| {
            let version = json!({"name": "1.1.0", "properties": {"provisioningState": state}});
            serde_json::from_value::<Entry<Publication>>(version)
                .unwrap()
                .may_be_latest("eastus", Some(current))
        };
        assert!(may("Failed", "1.1.0"));
        assert!(!may("Failed", "1.0.0"));
        assert!(!may("Deleting", "1.1.0"));
    }

    #[test]
    fn an_image_that_demands_trusted_launch_needs_the_field() {
        let problem = |value, trusted_launch| {
            let definition =
                json!({"architecture": "x64", "features": [{"name": "SecurityType", "value": value}]});
            describe("image", serde_json::from_value(definition).unwrap(), trusted_launch).err()
        };
        assert!(problem("TrustedLaunch", false).unwrap().message.contains("security.trustedLaunch"));
        assert_eq!(problem("TrustedLaunch", true), None);
        assert_eq!(problem("TrustedLaunchSupported", false), None);
    }

    proptest! {
        #[test]
        fn fuzz_an_image_id_loses_nothing_when_split(id in r"(/CommunityGalleries|/(?i:versions)/|/|.){0,20}") {
            let (definition, version) = split_version(&id);
            let joined = version.map_or(definition.to_owned(), |version| format!("{definition}/versions/{version}"));
            prop_assert!(joined.eq_ignore_ascii_case(&id));
            prop_assert!(community_path(&id).is_none_or(|rest| id.ends_with(rest)));
        }
    }
}
