//! Where each version of a class's images stands on its way to the fleet.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{NodeClaim, names::annotation};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ImageVersion {
    /// The ID of the image version.
    pub id: String,
    /// In use: `Good`, `Unproven` or `Pinned`. Not in use: `Candidate`, `TooNew`, `Failed`, `Rejected` or `Previous`.
    #[schemars(with = "String")]
    pub state: ImageState,
    /// Why it has failed.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// When it was published or, where the cloud does not say, first seen.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub published_at: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ImageState {
    /// In use, and a node has run pods on it or a user has promoted it.
    Good,
    /// In use, for want of a good one.
    Unproven,
    Pinned,
    /// The next to be tried on a canary.
    Candidate,
    /// Set aside, since its canary failed.
    Failed,
    Rejected,
    /// Good, and replaced by a newer one.
    Previous,
    /// Younger than the class's `minAge`. A state of a later release is read as this too, and is then worked out anew.
    #[serde(other)]
    TooNew,
}

impl ImageVersion {
    pub fn new(id: &str, state: ImageState) -> Self {
        Self { id: id.to_owned(), state, message: String::new(), published_at: None }
    }

    pub fn is(&self, id: &str) -> bool {
        self.id.eq_ignore_ascii_case(id)
    }

    /// The failed versions that hold a class back: those that no newer version of their image has overtaken. Each
    /// image's versions are listed oldest first.
    pub fn set_aside(versions: &[Self]) -> impl Iterator<Item = &Self> {
        let image =
            |version: &Self| version.id.rsplit_once(['/', ':']).map(|(image, _)| image.to_lowercase());
        versions.iter().enumerate().filter_map(move |(at, version)| {
            let overtakes = |newer: &Self| {
                matches!(newer.state, ImageState::Good | ImageState::Unproven)
                    && image(newer) == image(version)
            };
            (version.state == ImageState::Failed && !versions[at..].iter().any(overtakes)).then_some(version)
        })
    }
}

impl NodeClaim {
    /// Whether its node boots the class's candidate image, on which there is no verdict yet.
    pub fn is_image_canary(&self) -> bool {
        self.annotation(annotation::IMAGE_CANARY).is_some()
    }

    pub fn image_id(&self) -> Option<&str> {
        self.status.as_ref()?.image_id.as_deref().filter(|id| !id.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::{ImageState::*, *};

    #[test]
    fn a_failed_version_is_set_aside_until_a_newer_one_of_its_image_is_in_use() {
        let versions = [("a/1", Failed), ("a/2", Good), ("a/3", Failed), ("a/4", Candidate), ("b/1", Good)]
            .map(|(id, state)| ImageVersion::new(id, state));
        assert_eq!(ImageVersion::set_aside(&versions).collect::<Vec<_>>(), [&versions[2]]);
    }
}
