//! Images of the Azure Marketplace.

use super::{
    Wanted,
    definition::{Definition, Entry},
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
) -> Result<ResolvedImage, CheckFailure> {
    let Urn { publisher, offer, sku, .. } = urn;
    let location = &arm.scope.location;
    let versions = arm.scope.compute(&format!(
        "locations/{location}/publishers/{publisher}/artifacttypes/vmimage/offers/{offer}/skus/{sku}/versions"
    ));
    let unreadable = CheckFailure::reading("Image", wanted.id);
    let mut candidates: Vec<String> = match wanted.pinned {
        Some(pinned) => vec![pinned.into()],
        // The listing is a bare array without dates. If it omits the version in use, that one must not drift for it.
        None => {
            let listed: Vec<Entry<Option<serde::de::IgnoredAny>>> =
                arm.get(&versions).await.map_err(&unreadable)?;
            let newest = listed.into_iter().map(|it| it.name).max_by_key(|name| Version::parse(name));
            newest.into_iter().chain(wanted.current.map(str::to_owned)).collect()
        }
    };
    candidates.sort_by_key(|name| Version::parse(name));
    for name in candidates.iter().rev() {
        let found: Option<Entry<Definition>> =
            arm.find(&format!("{versions}/{name}")).await.map_err(&unreadable)?;
        if let Some(found) = found {
            return found.properties.describe(format!("{}:{name}", wanted.id), wanted);
        }
    }
    Err(wanted.no_version(arm))
}
