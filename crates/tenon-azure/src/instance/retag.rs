//! Brings a class's changed tags to the resources that exist.

use std::collections::HashMap;

use tracing::warn;

use super::{
    Inventory,
    inventory::KINDS,
    resource::Resource,
    tags::{self, Tags},
    vm_name,
};
use crate::arm::{ArmError, Kind};

const MOST_WRITES_A_PASS: usize = 60;
/// Azure Policy can undo a write that it accepts. More than one, since a write shows late.
const MOST_TRIES: u8 = 3;

/// Lasts as long as one version of a class.
#[derive(Default)]
pub(crate) struct Retagger {
    /// The accepted writes to each resource whose tags are still wrong, by its claim.
    tries: HashMap<Kind, HashMap<String, u8>>,
}

impl Retagger {
    /// Whether the last pass left some resource with wrong tags for good.
    pub fn has_given_up(&self) -> bool {
        self.tries.values().flat_map(HashMap::values).any(|count| *count == MOST_TRIES)
    }

    /// `managed` holds every key that the class has ever set. Returns whether nothing was left to do.
    pub async fn pass(
        &mut self,
        inventory: &Inventory,
        class: &str,
        wanted: &Tags,
        managed: &[String],
    ) -> Result<bool, ArmError> {
        if managed.is_empty() {
            return Ok(true);
        }
        let change = |resource: &Resource| {
            let tags = resource
                .tags
                .as_ref()
                .filter(|_| resource.tag(tags::CLASS) == Some(class) && !resource.is("Deleting"))?;
            Some(tags::updated(tags, wanted, managed)).filter(|updated| updated != tags)
        };
        let (mut settled, mut failure) = (true, None);
        for kind in KINDS {
            let stale = inventory.ours(kind, |claim, found| change(found).map(|_| claim.to_owned())).await?;
            let tries = self.tries.entry(kind).or_default();
            *tries =
                stale.into_iter().map(|claim| tries.remove_entry(&claim).unwrap_or((claim, 0))).collect();
            let open = tries.iter_mut().filter(|(_, count)| **count < MOST_TRIES);
            for (claim, count) in open.take(MOST_WRITES_A_PASS) {
                settled = false;
                // A write replaces every tag, so it must not start from a stale listing.
                let Some(tags) = inventory.find_ours(kind, claim).await?.as_ref().and_then(change) else {
                    continue;
                };
                let name = vm_name(claim);
                match inventory.set_tags(kind, &name, &tags).await {
                    Ok(_) => *count += 1,
                    Err(error) => failure = Some(error),
                }
                if *count == MOST_TRIES {
                    warn!(class, %kind, name, "something undoes the class's tags, such as Azure Policy; this was the last try");
                }
            }
        }
        failure.map_or(Ok(settled), Err)
    }
}
