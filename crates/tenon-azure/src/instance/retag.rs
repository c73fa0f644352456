//! Brings a class's changed tags to the resources that exist.

use std::collections::HashMap;

use tracing::warn;

use super::{
    Inventory,
    inventory::KINDS,
    resource::Resource,
    tags::{self, Tags},
};
use crate::arm::{ArmError, Kind};

/// For each kind of resource. It leaves most of the subscription's burst of 200 writes to launches.
const MOST_WRITES_A_PASS: usize = 60;
/// Azure Policy can undo a write that was accepted, so the tries must end. One is too few, since a listing can lag
/// behind a write that worked.
const MOST_TRIES: u8 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RetagOutcome {
    /// Every resource has the class's tags.
    Done,
    /// The pass wrote tags, and a later one must see whether they stayed.
    InProgress,
    /// The only resources with wrong tags are those that have had all their tries.
    GaveUp,
}

/// Lasts as long as one generation of a class.
#[derive(Default)]
pub(crate) struct Retagger {
    /// The accepted writes to each resource whose tags are still wrong, by its claim.
    tries: HashMap<Kind, HashMap<String, u8>>,
}

impl Retagger {
    fn has_given_up(&self) -> bool {
        self.tries.values().flat_map(HashMap::values).any(|count| *count == MOST_TRIES)
    }

    /// `managed` holds every key that the class has ever set.
    pub async fn pass(
        &mut self,
        inventory: &Inventory,
        class: &str,
        wanted: &Tags,
        managed: &[String],
    ) -> Result<RetagOutcome, ArmError> {
        if managed.is_empty() {
            return Ok(RetagOutcome::Done);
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
                let address = inventory.derived_address(claim);
                let Some(tags) = inventory.find_ours(kind, &address).await?.as_ref().and_then(change) else {
                    continue;
                };
                match inventory.set_tags(kind, &address, &tags).await {
                    Ok(_) => *count += 1,
                    Err(error) => failure = Some(error),
                }
                if *count == MOST_TRIES {
                    warn!(class, %kind, name = address.name, "something undoes the class's tags, such as Azure Policy; this was the last try");
                }
            }
        }
        match failure {
            Some(error) => Err(error),
            None if !settled => Ok(RetagOutcome::InProgress),
            None if self.has_given_up() => Ok(RetagOutcome::GaveUp),
            None => Ok(RetagOutcome::Done),
        }
    }
}
