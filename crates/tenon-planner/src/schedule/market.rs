//! Everything that could be launched, as one list. A set of offers is a bitset over it.

use std::{cell::RefCell, cmp::Reverse, ops::Range, rc::Rc, sync::Arc};

use fixedbitset::FixedBitSet;
use rustc_hash::FxHashMap;
use tenon_api::{
    Effect, Requirement, Resources, Taint, Toleration,
    names::{self, label, resource},
};

use super::{
    demand::{Demand, Group, fits},
    template::Template,
};
use crate::{InstanceType, Offering, Pool, Snapshot, pod::NodeTerm};

pub(super) type OfferSet = FixedBitSet;

/// One way to launch a node: a template, a size, a zone and a capacity type.
pub(super) struct Offer<'a> {
    pub template: usize,
    pub size: &'a Arc<InstanceType>,
    pub offering: &'a Offering,
    /// Identifies the template and size. The offers of one listing differ in zone and capacity type.
    pub listing: usize,
    /// A later tier is used only for what earlier ones cannot take: lower weights, then unknown prices.
    pub tier: (Reverse<i32>, bool),
    /// The price. If it is unknown, a number that grows with the size.
    pub cost: f64,
}

/// The value of one label for every offer.
pub(super) struct Column<'a> {
    pub values: Vec<Option<&'a str>>,
    /// For each offer, an index into `values`.
    pub of: Vec<usize>,
}

pub(super) struct Market<'a> {
    pub templates: &'a [Template<'a>],
    /// Best first: by tier, then cost.
    pub offers: Vec<Offer<'a>>,
    /// Offers that can be bought now, and that hold their DaemonSets.
    pub available: OfferSet,
    pub of_template: Vec<OfferSet>,
    /// Where each of the snapshot's DaemonSets runs.
    pub daemons: Vec<OfferSet>,
    listings: Vec<Range<usize>>,
    /// The offers, ordered by listing.
    by_listing: Vec<usize>,
    /// What is left for pods on each offer, `axes` numbers at a time.
    rooms: Vec<i64>,
    axes: usize,
    columns: RefCell<FxHashMap<String, Rc<Column<'a>>>>,
    matches: RefCell<FxHashMap<Requirement, OfferSet>>,
}

/// Why a pool launches nothing for a group's pods, whatever their size.
pub(super) fn why_unusable(pool: &Pool, group: &Group) -> Option<String> {
    let spec = &pool.object.spec;
    let is_static = || spec.replicas.map(|_| "it has a fixed number of nodes".to_owned());
    let taint = || untolerated(spec.template.spec.taints(), &group.shape.tolerations, false);
    (pool.blocked.clone().or_else(is_static))
        .or_else(|| Some(format!("does not tolerate the taint {}", taint()?)))
        .or_else(|| lacking(pool, group))
}

/// What a group's pods need of a kubelet or a CSI driver, and the pool's nodes lack.
fn lacking(pool: &Pool, group: &Group) -> Option<String> {
    if let Some(features) = group.shape.node_features.missing_from(pool.node_features) {
        return Some(format!(
            "needs the feature {features}, which the pool's nodes are not known to declare"
        ));
    }
    let driver =
        group.traits.volumes.by_driver.keys().find(|driver| pool.missing_drivers.contains(*driver))?;
    Some(format!("needs the CSI driver {driver}, which has not registered on the pool's nodes"))
}

pub(super) fn untolerated<'t>(taints: &'t [Taint], by: &[Toleration], soft_too: bool) -> Option<&'t Taint> {
    taints
        .iter()
        .find(|taint| (soft_too || taint.effect != Effect::PreferNoSchedule) && !taint.is_tolerated_by(by))
}

/// The templates of the pools that some pending pod could use, in the order that breaks ties in price.
pub(super) fn templates<'a>(snapshot: &'a Snapshot, demand: &Demand) -> Vec<Template<'a>> {
    let usable = |pool: &Pool| demand.groups.iter().any(|g| why_unusable(pool, g).is_none());
    let mut pools: Vec<_> = snapshot.pools.iter().enumerate().filter(|(_, pool)| usable(pool)).collect();
    pools.sort_by_key(|(_, pool)| Reverse(pool.name()));
    pools.into_iter().flat_map(|(index, pool)| Template::all(pool, index, demand)).collect()
}

impl<'a> Market<'a> {
    pub fn new(snapshot: &'a Snapshot, demand: &Demand, templates: &'a [Template<'a>]) -> Self {
        let (mut listed, mut listings) = (Vec::new(), Vec::new());
        for (at, template) in templates.iter().enumerate() {
            list(at, template, &mut listed, &mut listings);
        }
        let mut ranked: Vec<_> = listed.into_iter().enumerate().collect();
        ranked.sort_by_cached_key(|(_, offer)| {
            let regional = offer.offering.zone() == names::NO_ZONE;
            (
                offer.tier,
                offer.cost.max(0.0).to_bits(),
                regional,
                offer.template,
                Reverse(offer.size.capacity.cpu),
            )
        });
        let mut by_listing = vec![0; ranked.len()];
        let mut of_template = vec![OfferSet::with_capacity(ranked.len()); templates.len()];
        for (at, (place, offer)) in ranked.iter().enumerate() {
            by_listing[*place] = at;
            of_template[offer.template].insert(at);
        }
        let mut market = Self {
            templates,
            offers: ranked.into_iter().map(|(_, offer)| offer).collect(),
            available: OfferSet::new(),
            of_template,
            daemons: Vec::new(),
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
            market.filter(|at, offer| offer.offering.available && market.has_room(at, &nothing));
        market
    }

    /// Works out where DaemonSets run, and the room that they leave.
    fn measure(&mut self, snapshot: &Snapshot, demand: &Demand) {
        let mut daemons: Vec<_> = (snapshot.daemon_sets.iter().map(|set| &set.shape))
            .map(|shape| {
                let selected = self.selecting(&shape.node_selector, &shape.required_terms);
                &selected & &self.tolerating(&shape.tolerations, false)
            })
            .collect();
        let mut rooms = vec![0; self.offers.len() * self.axes];
        for listing in 0..self.listings.len() {
            let siblings = self.listing(listing);
            let Offer { template, size, .. } = self.offers[siblings[0]];
            let mut allocatable = size.allocatable.clone();
            if let Some(observed) = self.templates[template].pool.observed.get(&size.name) {
                correct(&mut allocatable, &observed.allocatable);
                let sets = snapshot.daemon_sets.iter().zip(&mut daemons);
                let seen = sets.filter(|(set, _)| observed.daemon_sets.contains(&set.id));
                seen.for_each(|(_, runs)| runs.extend(siblings.iter().copied()));
            }
            let room: Vec<_> =
                demand.axes.of(&allocatable).chain(demand.axes.slots(&size.volume_slots)).collect();
            siblings.iter().for_each(|at| rooms[at * self.axes..][..self.axes].copy_from_slice(&room));
        }
        for (set, runs) in snapshot.daemon_sets.iter().zip(&daemons) {
            let size: Vec<_> = demand.axes.of(&set.shape.requests).collect();
            for at in runs.ones() {
                let room = rooms[at * self.axes..].iter_mut().zip(&size);
                room.for_each(|(room, taken)| *room = room.saturating_sub(*taken));
            }
        }
        (self.daemons, self.rooms) = (daemons, rooms);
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

    pub fn listing(&self, listing: usize) -> &[usize] {
        &self.by_listing[self.listings[listing].clone()]
    }

    pub fn none(&self) -> OfferSet {
        OfferSet::with_capacity(self.offers.len())
    }

    pub fn filter(&self, keep: impl Fn(usize, &Offer) -> bool) -> OfferSet {
        let mut set = self.none();
        set.extend(self.offers.iter().enumerate().filter(|(at, offer)| keep(*at, offer)).map(|(at, _)| at));
        set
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

    /// Keeps the offers whose labels meet the requirement.
    pub fn narrow(&self, offers: &mut OfferSet, requirement: &Requirement) {
        let mut matches = self.matches.borrow_mut();
        if let Some(known) = matches.get(requirement) {
            return offers.intersect_with(known);
        }
        let column = self.column(&requirement.key);
        let verdicts: Vec<_> = column.values.iter().map(|value| requirement.allows(*value)).collect();
        let found = self.filter(|at, _| verdicts[column.of[at]]);
        offers.intersect_with(&found);
        matches.insert(requirement.clone(), found);
    }

    /// The offers that meet `all`, and one of `any` if there are any.
    pub fn selecting(&self, all: &[Requirement], any: &[NodeTerm]) -> OfferSet {
        let mut offers = self.none();
        if any.is_empty() {
            offers.insert_range(..);
        }
        any.iter().for_each(|term| offers.union_with(&self.selecting(term, &[])));
        all.iter().for_each(|requirement| self.narrow(&mut offers, requirement));
        offers
    }

    pub fn tolerating(&self, tolerations: &[Toleration], soft_too: bool) -> OfferSet {
        self.of_pools(|pool| {
            untolerated(pool.object.spec.template.spec.taints(), tolerations, soft_too).is_none()
        })
    }

    /// The offers whose taints the group tolerates, and whose nodes lack nothing that it needs.
    pub fn admitting(&self, group: &Group, soft_too: bool) -> OfferSet {
        self.of_pools(|pool| {
            untolerated(pool.object.spec.template.spec.taints(), &group.shape.tolerations, soft_too).is_none()
                && lacking(pool, group).is_none()
        })
    }

    fn of_pools(&self, keep: impl Fn(&Pool) -> bool) -> OfferSet {
        let mut offers = self.none();
        for (template, own) in self.templates.iter().zip(&self.of_template) {
            if keep(template.pool) {
                offers.union_with(own);
            }
        }
        offers
    }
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
                let bulk = size.capacity.cpu as f64 / 1e3 + size.capacity.memory as f64 / 8e9;
                let (tier, cost) = ((weight, price.is_none()), price.unwrap_or(bulk));
                offers.push(Offer { template: at, size, offering, listing: listings.len(), tier, cost });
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
