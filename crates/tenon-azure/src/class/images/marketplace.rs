//! Images of the Azure Marketplace.

use tenon_api::{ImageState, ImageVersion};

use super::{
    Wanted,
    definition::{Definition, Entry},
    split_version,
};
use crate::{
    arm::Arm,
    class::{CheckFailure, ResolvedImage, Version},
};

/// `publisher:offer:sku`, with or without `:version`, as `az vm image list` prints it.
pub(crate) struct Urn<'a> {
    pub publisher: &'a str,
    pub offer: &'a str,
    pub sku: &'a str,
    pub version: Option<&'a str>,
}

impl<'a> Urn<'a> {
    pub fn parse(id: &'a str) -> Option<Self> {
        let mut parts = id.split(':');
        let urn = Self {
            publisher: parts.next()?,
            offer: parts.next()?,
            sku: parts.next()?,
            version: parts.next(),
        };
        (!id.contains('/') && parts.next().is_none()).then_some(urn)
    }
}

pub(super) async fn resolve(
    arm: &Arm,
    urn: &Urn<'_>,
    wanted: &Wanted<'_>,
) -> Result<(ResolvedImage, Vec<ImageVersion>), CheckFailure> {
    let Urn { publisher, offer, sku, .. } = urn;
    let location = &arm.scope.location;
    let versions = arm.scope.compute(&format!(
        "locations/{location}/publishers/{publisher}/artifacttypes/vmimage/offers/{offer}/skus/{sku}/versions"
    ));
    let unreadable = CheckFailure::reading("Image", wanted.id);
    let mut names: Vec<String> = match wanted.pinned {
        Some(pinned) => vec![pinned.into()],
        // The listing is a bare array without dates. If it omits the version in use, that one must not drift for it.
        None => {
            let listed: Vec<Entry<Option<serde::de::IgnoredAny>>> =
                arm.get(&versions).await.map_err(&unreadable)?;
            listed.into_iter().map(|it| it.name).chain(wanted.current.map(str::to_owned)).collect()
        }
    };
    names.sort_by_cached_key(|name| (Version::parse(name), name.clone()));
    names.dedup();
    let id = |name: &String| format!("{}:{name}", wanted.id);
    let mut listed: Vec<_> =
        names.iter().map(|name| ImageVersion::new(&id(name), ImageState::Unproven)).collect();
    loop {
        let (id, states) = wanted.choose(arm, &listed)?;
        let path = format!("{versions}/{}", split_version(&id).1.unwrap_or_default());
        match arm.find::<Entry<Definition>>(&path).await.map_err(&unreadable)? {
            Some(found) => return Ok((found.properties.describe(id, wanted)?, states)),
            None => listed.retain(|version| version.id != id),
        }
    }
}
