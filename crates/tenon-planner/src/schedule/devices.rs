//! The devices of the offers, and of the drafts that may become any of them.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::{market::Offer, offer_set::OfferSet};
use crate::devices::{DeviceNeeds, Usage};

/// The distinct inventories among the offers. Empty if no pending pod needs a device.
#[derive(Default)]
pub(super) struct Inventories {
    unused: Vec<Usage>,
    /// For each offer, an index into `unused`.
    of: Vec<usize>,
}

/// What a draft's pods take of each inventory that can serve them all. `None` while they need no device.
#[derive(Clone, Default)]
pub(super) struct DraftDevices(Option<FxHashMap<usize, Usage>>);

impl Inventories {
    pub fn new(offers: &[Offer]) -> Self {
        let (mut unused, mut known) = (Vec::new(), FxHashMap::default());
        let index = |offer: &Offer<'_>| {
            *known.entry(offer.size.devices.clone()).or_insert_with_key(|inventory| {
                unused.push(Usage::new(inventory));
                unused.len() - 1
            })
        };
        Self { of: offers.iter().map(index).collect(), unused }
    }

    /// Those of the offers on which so many more pods get their devices, and what is then taken there.
    pub fn narrow(
        &self,
        offers: &OfferSet,
        before: &DraftDevices,
        needs: &DeviceNeeds,
        pods: u32,
    ) -> (OfferSet, DraftDevices) {
        let mut after = FxHashMap::default();
        let mut serves = |inventory: usize| {
            let usage =
                || before.0.as_ref().map_or(self.unused.get(inventory), |known| known.get(&inventory));
            after.entry(inventory).or_insert_with(|| usage()?.with(needs, pods)).is_some()
        };
        let offers = offers.iter().filter(|at| serves(self.of[*at])).collect();
        (offers, DraftDevices(Some(after.into_iter().filter_map(|(at, usage)| Some((at, usage?))).collect())))
    }

    /// The drivers that a draft's node must wait for, if it is bought as this offer.
    pub fn drivers<'d>(&self, draft: &'d DraftDevices, offer: usize) -> BTreeSet<&'d str> {
        draft
            .0
            .as_ref()
            .and_then(|known| known.get(&self.of[offer]))
            .map(Usage::drivers_in_use)
            .unwrap_or_default()
    }

    /// The most telling reason for which one of the offers does not serve a pod.
    pub fn why_not(&self, offers: &OfferSet, needs: &DeviceNeeds) -> String {
        let inventories: BTreeSet<_> = offers.iter().map(|at| self.of[at]).collect();
        let refusals = inventories.into_iter().filter_map(|at| self.unused[at].clone().take(needs).err());
        refusals
            .max_by(|a, b| a.1.cmp(&b.1))
            .map(|(claim, refusal)| format!("{claim}: {refusal}"))
            .unwrap_or_default()
    }
}
