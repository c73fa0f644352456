//! Everything that could be launched, as one list.

use std::{cell::RefCell, cmp::Reverse, ops::Range, rc::Rc, sync::Arc};

use fixedbitset::FixedBitSet;
use rustc_hash::{FxHashMap, FxHashSet};
use tenon_api::{
    Requirement, Resources, Toleration,
    names::{self, label, resource},
};

use super::{
    demand::{Demand, fits},
    devices::Inventories,
    offer_set::OfferSet,
    template::{Template, untolerated},
};
use crate::{
    InstanceType, Offering, Pool, Snapshot,
    bill::{Idle, Meter},
    pod::NodeTerm,
};

/// What a free offer counts as, in USD an hour for each unit of its bulk. It is far below any real price, and
/// makes the packer take no more free capacity than the pods need.
const FREE_RATE: f64 = 1e-6;

/// One way to launch a node: a template, a size, a zone and a capacity type.
pub(super) struct Offer<'a> {
    pub template: usize,
    pub size: &'a Arc<InstanceType>,
    pub offering: &'a Offering,
    /// Identifies the template and size. The offers of one listing differ in zone and capacity type.
    pub listing: usize,
    /// A later tier is used only for what earlier ones cannot take: lower weights, then unknown prices.
    pub tier: (Reverse<i32>, bool),
    /// The price. If it is unknown or zero, a number that grows with the size.
    pub cost: f64,
    /// Its place among all offers, best first: by tier, then cost, then the least capacity.
    pub rank: usize,
}

impl Offer<'_> {
    /// Its cost, less what idle commitments cover of it. `kept` is the share of that discount which is left out, so that
    /// of two offers that are both covered the cheaper one wins.
    pub fn cost_beside(&self, idle: &Idle, kept: f64) -> f64 {
        self.cost - idle.discount(Meter::of(self.size, self.offering)) * (1.0 - kept)
    }
}

/// The value of one of the catalogs' labels for every offer.
pub(super) struct Column<'a> {
    pub values: Vec<Option<&'a str>>,
    /// For each offer, an index into `values`.
    pub of: Vec<usize>,
}

pub(super) struct Market<'a> {
    pub templates: &'a [Template<'a>],
    /// By template, and within each by rank.
    pub offers: Vec<Offer<'a>>,
    /// Offers that can be bought now, and that hold their DaemonSets.
    pub available: FixedBitSet,
    pub of_template: Vec<Range<usize>>,
    /// Where each of the snapshot's DaemonSets runs.
    pub daemons: Vec<OfferSet>,
    pub inventories: Inventories,
    /// The labels that can differ between the offers of one template.
    catalog_keys: FxHashSet<&'a str>,
    listings: Vec<Range<usize>>,
    /// The offers, ordered by listing.
    by_listing: Vec<usize>,
    /// What is left for pods on each offer, `axes` numbers at a time.
    rooms: Vec<i64>,
    axes: usize,
    columns: RefCell<FxHashMap<String, Rc<Column<'a>>>>,
    matches: RefCell<FxHashMap<Requirement, OfferSet>>,
}

impl<'a> Market<'a> {
    pub fn new(snapshot: &'a Snapshot, demand: &Demand, templates: &'a [Template<'a>]) -> Self {
        let (mut listed, mut listings, mut of_template) = (Vec::new(), Vec::new(), Vec::new());
        for (at, template) in templates.iter().enumerate() {
            let start = listed.len();
            list(at, template, &mut listed, &mut listings);
            of_template.push(start..listed.len());
        }
        let mut ranked: Vec<_> = (0..listed.len()).collect();
        ranked.sort_by_cached_key(|at| {
            let Offer { tier, cost, offering, size, .. } = listed[*at];
            (tier, cost.to_bits(), offering.zone() == names::NO_ZONE, size.bulk().max(0.0).to_bits())
        });
        let mut next: Vec<_> = of_template.iter().map(|range| range.start).collect();
        let mut by_listing = vec![0; listed.len()];
        for (rank, at) in ranked.into_iter().enumerate() {
            let offer = &mut listed[at];
            (offer.rank, by_listing[at]) = (rank, next[offer.template]);
            next[offer.template] += 1;
        }
        of_template.iter().for_each(|range| listed[range.clone()].sort_unstable_by_key(|offer| offer.rank));
        let mut seen = FxHashSet::default();
        let catalogs = templates.iter().map(|it| &it.pool.catalog).filter(|it| seen.insert(Arc::as_ptr(it)));
        let mut market = Self {
            templates,
            inventories: if demand.axes.has_devices {
                Inventories::new(&listed)
            } else {
                Inventories::default()
            },
            offers: listed,
            available: FixedBitSet::new(),
            of_template,
            daemons: Vec::new(),
            catalog_keys: catalogs.flat_map(|catalog| &catalog.label_keys).map(String::as_str).collect(),
            listings,
            by_listing,
            rooms: Vec::new(),
            axes: demand.axes.len(),
            columns: RefCell::default(),
            matches: RefCell::default(),
        };
        market.measure(snapshot, demand);
        let nothing = vec![0; market.axes];
        market.available =
            market.flags(|at| market.offers[at].offering.available && market.has_room(at, &nothing));
        market
    }

    /// Works out where DaemonSets run, and the room that they leave.
    fn measure(&mut self, snapshot: &Snapshot, demand: &Demand) {
        let mut observed_on = FxHashMap::<&str, Vec<usize>>::default();
        let mut rooms = vec![0; self.offers.len() * self.axes];
        for listing in 0..self.listings.len() {
            let siblings = self.listing(listing);
            let Offer { template, size, .. } = self.offers[siblings[0]];
            let mut allocatable = size.allocatable.clone();
            if let Some(observed) = self.templates[template].pool.observed.get(&size.name) {
                correct(&mut allocatable, &observed.allocatable);
                observed
                    .daemon_sets
                    .iter()
                    .for_each(|id| observed_on.entry(id).or_default().extend(siblings));
            }
            let room: Vec<_> = demand
                .axes
                .of(&allocatable)
                .chain(demand.axes.slots(&size.volume_slots))
                .chain(demand.axes.has_devices.then_some(size.devices.len() as i64))
                .collect();
            siblings.iter().for_each(|at| rooms[at * self.axes..][..self.axes].copy_from_slice(&room));
        }
        for set in &snapshot.daemon_sets {
            let selected = self.selecting(&set.shape.node_selector, &set.shape.required_terms, |pool| {
                tolerates(&set.shape.tolerations, pool)
            });
            let observed = observed_on.remove(set.id.as_str()).into_iter().flatten().collect();
            let (runs, size) = (
                OfferSet::union([&selected, &observed]),
                Vec::from_iter(demand.axes.of(&set.shape.requests)),
            );
            for at in runs.iter() {
                let room = rooms[at * self.axes..].iter_mut().zip(&size);
                room.for_each(|(room, taken)| *room = room.saturating_sub(*taken));
            }
            self.daemons.push(runs);
        }
        self.rooms = rooms;
    }

    pub fn room(&self, offer: usize) -> &[i64] {
        &self.rooms[offer * self.axes..][..self.axes]
    }

    pub fn has_room(&self, offer: usize, need: &[i64]) -> bool {
        fits(need, self.room(offer))
    }

    pub fn template(&self, offer: usize) -> &'a Template<'a> {
        &self.templates[self.offers[offer].template]
    }

    /// All the offers of this offer's template.
    pub fn beside(&self, offer: usize) -> OfferSet {
        OfferSet::of_ranges([self.of_template[self.offers[offer].template].clone()])
    }

    /// The templates that have some of these offers.
    pub fn templates_in(&self, offers: &OfferSet) -> impl Iterator<Item = usize> {
        let first_from =
            move |start| Some(self.offers[offers.within(start..self.offers.len()).next()?].template);
        std::iter::successors(first_from(0), move |template| first_from(self.of_template[*template].end))
    }

    pub fn listing(&self, listing: usize) -> &[usize] {
        &self.by_listing[self.listings[listing].clone()]
    }

    /// One bit for each offer.
    pub fn flags(&self, is_set: impl Fn(usize) -> bool) -> FixedBitSet {
        let mut flags = FixedBitSet::with_capacity(self.offers.len());
        flags.extend((0..self.offers.len()).filter(|at| is_set(*at)));
        flags
    }

    pub fn column(&self, key: &str) -> Rc<Column<'a>> {
        if let Some(column) = self.columns.borrow().get(key) {
            return Rc::clone(column);
        }
        let mut column = Column { values: Vec::new(), of: vec![0; self.offers.len()] };
        let mut known = FxHashMap::default();
        for listing in 0..self.listings.len() {
            let siblings = self.listing(listing);
            let size = self.offers[siblings[0]].size;
            let shared = size.labels.get(key).map(String::as_str).or(self.template(siblings[0]).label(key));
            for at in siblings {
                let value = self.offers[*at].offering.labels.get(key).map(String::as_str).or(shared);
                column.of[*at] = *known.entry(value).or_insert_with(|| {
                    column.values.push(value);
                    column.values.len() - 1
                });
            }
        }
        Rc::clone(self.columns.borrow_mut().entry(key.to_owned()).or_insert(Rc::new(column)))
    }

    /// Those of the offers that have a label, split by its value.
    pub fn by_value(&self, key: &str, offers: &OfferSet) -> Vec<(&'a str, OfferSet)> {
        let column = self.catalog_keys.contains(key).then(|| self.column(key));
        let mut parts = FxHashMap::<&str, Vec<usize>>::default();
        for template in self.templates_in(offers) {
            let own = self.templates[template].label(key);
            for at in offers.within(self.of_template[template].clone()) {
                let value = column.as_ref().map_or(own, |column| column.values[column.of[at]]);
                value.into_iter().for_each(|value| parts.entry(value).or_default().push(at));
            }
        }
        let mut parts: Vec<_> =
            parts.into_iter().map(|(value, offers)| (value, offers.into_iter().collect())).collect();
        parts.sort_unstable_by_key(|(value, _)| *value);
        parts
    }

    /// Those of the offers whose labels meet the requirement.
    pub fn narrow(&self, offers: &OfferSet, requirement: &Requirement) -> OfferSet {
        if !self.catalog_keys.contains(requirement.key.as_str()) {
            let meeting = self
                .templates_in(offers)
                .filter(|at| requirement.allows(self.templates[*at].label(&requirement.key)));
            return offers & &OfferSet::of_ranges(meeting.map(|at| self.of_template[at].clone()));
        }
        let mut matches = self.matches.borrow_mut();
        if !matches.contains_key(requirement) {
            let column = self.column(&requirement.key);
            let verdicts: Vec<_> = column.values.iter().map(|value| requirement.allows(*value)).collect();
            matches.insert(
                requirement.clone(),
                (0..self.offers.len()).filter(|at| verdicts[column.of[*at]]).collect(),
            );
        }
        offers & &matches[requirement]
    }

    /// Those of the offers that meet one of the terms, or all of them if there are no terms.
    pub fn narrow_to_any(&self, offers: OfferSet, terms: &[NodeTerm]) -> OfferSet {
        let meeting = |term: &NodeTerm| term.iter().fold(offers.clone(), |left, it| self.narrow(&left, it));
        if terms.is_empty() {
            offers
        } else {
            OfferSet::union(&terms.iter().map(meeting).collect::<Vec<_>>())
        }
    }

    /// The offers that meet `all`, and one of `any` if there are any, of the pools that `is_allowed` accepts.
    pub fn selecting(
        &self,
        all: &[Requirement],
        any: &[NodeTerm],
        is_allowed: impl Fn(&Pool) -> bool,
    ) -> OfferSet {
        // Most templates are ruled out by their own labels, without a look at their offers.
        let is_own = |it: &&Requirement| !self.catalog_keys.contains(it.key.as_str());
        let (own, sold): (Vec<_>, Vec<_>) = all.iter().partition(is_own);
        let of_terms: Vec<Vec<_>> = any.iter().map(|term| term.iter().filter(is_own).collect()).collect();
        let suits = |template: &Template| {
            let meets = |term: &Vec<&Requirement>| term.iter().all(|it| it.allows(template.label(&it.key)));
            meets(&own) && (any.is_empty() || of_terms.iter().any(meets)) && is_allowed(template.pool)
        };
        let suitable = self.templates.iter().zip(&self.of_template).filter(|(template, _)| suits(template));
        let offers = OfferSet::of_ranges(suitable.map(|(_, range)| range.clone()));
        self.narrow_to_any(sold.into_iter().fold(offers, |left, it| self.narrow(&left, it)), any)
    }
}

pub(super) fn tolerates(tolerations: &[Toleration], pool: &Pool) -> bool {
    untolerated(pool.object.spec.template.spec.taints(), tolerations, false).is_none()
}

/// Appends the offers whose labels meet the template's requirements and agree with its labels.
fn list<'a>(
    at: usize,
    template: &'a Template,
    offers: &mut Vec<Offer<'a>>,
    listings: &mut Vec<Range<usize>>,
) {
    let catalog = &template.pool.catalog;
    let weight = Reverse(template.pool.object.spec.weight.unwrap_or(0));
    let contested: Vec<_> =
        template.labels.iter().filter(|(key, _)| catalog.label_keys.contains(*key)).collect();
    let mut undecided = Vec::new();
    for size in catalog.instance_types().iter().filter(|size| size.labels.contains_key(label::INSTANCE_TYPE))
    {
        undecided.clear();
        let allowed = template.requirements.iter().all(|r| match size.labels.get(&r.key) {
            Some(value) => r.allows(Some(value)),
            None => {
                undecided.push(r);
                true
            }
        });
        let start = offers.len();
        for offering in size.offerings.iter().filter(|_| allowed) {
            let sold = |key: &str| offering.labels.get(key).or_else(|| size.labels.get(key));
            let value = |key| offering.labels.get(key).map(String::as_str).or_else(|| template.label(key));
            if undecided.iter().all(|r| r.allows(value(r.key.as_str())))
                && contested.iter().all(|(key, own)| sold(key).is_none_or(|sold| sold == *own))
            {
                let price = offering.price.filter(|price| price.is_finite());
                let cost = match price {
                    Some(price) if price > 0.0 => price,
                    Some(_) => FREE_RATE * size.bulk().max(1.0),
                    None => size.bulk().max(0.0),
                };
                let (listing, tier) = (listings.len(), (weight, price.is_none()));
                offers.push(Offer { template: at, size, offering, listing, tier, cost, rank: 0 });
            }
        }
        listings.extend((offers.len() > start).then_some(start..offers.len()));
    }
}

/// Lowers each prediction to what a real node has shown.
fn correct(predicted: &mut Resources, observed: &Resources) {
    for name in [resource::CPU, resource::MEMORY, resource::PODS, resource::EPHEMERAL_STORAGE] {
        if (1..predicted.get(name)).contains(&observed.get(name)) {
            predicted.set(name, observed.get(name));
        }
    }
}
