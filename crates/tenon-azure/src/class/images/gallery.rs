//! Images of private and community galleries.

use jiff::Timestamp;
use serde::Deserialize;
use tenon_api::{ImageState, ImageVersion};

use super::{
    Wanted,
    definition::{Definition, Entry},
};
use crate::{
    arm::Arm,
    class::{CheckFailure, ResolvedImage, Version},
};

pub(super) const COMMUNITY: &str = "/CommunityGalleries/";

impl ResolvedImage {
    pub(crate) fn is_community(&self) -> bool {
        community_path(&self.id).is_some()
    }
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
        self.profile().exclude_from_latest != Some(true) && self.boots(location, current)
    }

    fn boots(&self, location: &str, current: Option<&str>) -> bool {
        let here = |region: &Entry<()>| region.name.replace(' ', "").eq_ignore_ascii_case(location);
        let boots = match self.properties.provisioning_state.as_deref() {
            // A version that is being updated, say with another region, still boots.
            None | Some("Succeeded" | "Updating") => true,
            Some("Deleting") => false,
            // So does the one in use after a failed replication. Dropping it would downgrade every node.
            Some(_) => current == Some(&self.name),
        };
        self.profile().target_regions.as_ref().is_none_or(|regions| regions.iter().any(here)) && boots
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
    wanted: &Wanted<'_>,
) -> Result<(ResolvedImage, Vec<ImageVersion>), CheckFailure> {
    let (path, unreadable) = (path(arm, wanted.id), CheckFailure::reading("Image", wanted.id));
    let definition: Entry<Definition> = arm.get(&path).await.map_err(&unreadable)?;
    let mut versions: Vec<Entry<Publication>> =
        arm.list(&format!("{path}/versions")).await.map_err(&unreadable)?;
    // A listing that omits the version in use must not drift its nodes: ask for that one by name.
    if let Some(name) =
        wanted.pinned.or(wanted.current).filter(|name| !versions.iter().any(|version| version.name == *name))
    {
        versions.extend(arm.find(&format!("{path}/versions/{name}")).await.map_err(&unreadable)?);
    }
    let listed = usable(&versions, wanted, &arm.scope.location).into_iter().map(|version| ImageVersion {
        published_at: version.recency().0,
        ..ImageVersion::new(&format!("{}/versions/{}", wanted.id, version.name), ImageState::Unproven)
    });
    let (id, states) = wanted.choose(arm, &listed.collect::<Vec<_>>())?;
    Ok((definition.properties.describe(id, wanted)?, states))
}

/// Oldest first.
fn usable<'a>(
    versions: &'a [Entry<Publication>],
    wanted: &Wanted<'_>,
    location: &str,
) -> Vec<&'a Entry<Publication>> {
    let mut all: Vec<_> =
        versions.iter().filter(|it| wanted.pinned.is_none_or(|name| it.name == name)).collect();
    all.sort_by_cached_key(|version| version.recency());
    let is_eligible = |version: &Entry<Publication>| version.may_be_latest(location, wanted.current);
    match all.iter().rposition(|version| is_eligible(version)) {
        _ if wanted.pinned.is_some() => {}
        // The version in use may be excluded because a newer one is out, and must stay until that is proved.
        Some(newest) => {
            all.truncate(newest + 1);
            all.retain(|it| {
                is_eligible(it) || (wanted.current == Some(&it.name) && it.boots(location, wanted.current))
            });
        }
        // Karpenter ignores excludeFromLatest, so nothing keeps AKS from setting it on every version.
        None => all.retain(|_| wanted.is_from_aks),
    }
    all
}

pub(super) fn community_path(id: &str) -> Option<&str> {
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
    use serde_json::json;

    use super::*;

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
    fn an_excluded_version_is_a_last_resort_and_only_for_an_aks_family() {
        let chosen = |is_from_aks, is_older_excluded: bool| {
            let version =
                |name, excluded| json!({"name": name, "properties": {"excludeFromLatest": excluded}});
            let versions = json!([version("1.0.0", is_older_excluded), version("2.0.0", true)]);
            let versions: Vec<_> = serde_json::from_value(versions).unwrap();
            let (spec, history) = Default::default();
            let wanted = Wanted { is_from_aks, ..Wanted::new("", &spec, &history) };
            usable(&versions, &wanted, "eastus").pop().map(|version| version.name.clone())
        };
        assert_eq!(chosen(true, false).unwrap(), "1.0.0");
        assert_eq!(chosen(true, true).unwrap(), "2.0.0");
        assert_eq!(chosen(false, true), None);
    }
}
