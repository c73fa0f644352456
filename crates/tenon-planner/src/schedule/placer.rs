//! Every pod gets its place here. The placer enforces all constraints, so the search and the packer may
//! propose anything.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    budget::PurchaseBudget,
    cluster::{Cluster, Scan},
    committed::TIE_BREAK,
    constraints::ActiveConstraints,
    context::Context,
    demand::{Amounts, plus},
    devices::DraftDevices,
    fallback::Fallbacks,
    offer_set::OfferSet,
    topology::Topology,
};
use crate::{MinValuesPolicy, Pod, bill::Idle};

/// A node that the plan will buy. Its size may still change.
pub(super) struct Draft<'a> {
    /// The offers whose labels suit all its pods.
    pub suitable: OfferSet,
    pub chosen: usize,
    pub used: Amounts,
    pub pods: Vec<&'a Arc<Pod>>,
    pub devices: DraftDevices,
    /// The most that it could grow to on each axis, when it last refused a pod.
    ceiling: Option<Amounts>,
}

/// A group's pods that have no place yet.
pub(super) struct Queue<'a> {
    pub constraints: ActiveConstraints<'a>,
    pub waiting: &'a [&'a Arc<Pod>],
    scan: Scan,
    /// Drafts before this one have no room for the group, whatever else is placed.
    first_draft: usize,
}

pub(super) struct Placer<'a> {
    pub context: &'a Context<'a>,
    pub cluster: Cluster<'a>,
    pub budget: PurchaseBudget<'a>,
    pub drafts: Vec<Draft<'a>>,
    /// By node of the snapshot.
    pub existing: BTreeMap<usize, Vec<&'a Arc<Pod>>>,
    /// No claim may fall back on these.
    pub offers_in_unplanned_domains: OfferSet,
    /// How many searches share the work that one plan may do.
    pub searches: u64,
}

impl Draft<'_> {
    /// Whether it is known that no size can take `more`.
    pub fn is_full(&self, more: &[i64]) -> bool {
        let is_over = |((used, more), most): ((&i64, &i64), &i64)| used.saturating_add(*more) > *most;
        self.ceiling.as_ref().is_some_and(|most| self.used.iter().zip(more).zip(most).any(is_over))
    }
}

impl<'a> Queue<'a> {
    pub fn new(constraints: ActiveConstraints<'a>, waiting: &'a [&'a Arc<Pod>]) -> Self {
        Self { constraints, waiting, scan: Scan::default(), first_draft: 0 }
    }

    pub fn len(&self) -> u32 {
        self.waiting.len().try_into().unwrap_or(u32::MAX)
    }

    /// Gives up the next preference, if there is one.
    pub fn relax(&mut self, context: &Context<'a>) -> bool {
        self.constraints
            .relaxed(context)
            .map(|constraints| *self = Self::new(constraints, self.waiting))
            .is_some()
    }

    fn take(&mut self, pods: u32) -> &'a [&'a Arc<Pod>] {
        let (taken, rest) = self.waiting.split_at(pods as usize);
        self.waiting = rest;
        taken
    }
}

impl<'a> Placer<'a> {
    pub fn new(context: &'a Context<'a>, topology: Topology<'a>) -> Self {
        Self {
            context,
            offers_in_unplanned_domains: topology.offers_in_unplanned_domains(&context.domain_index),
            cluster: Cluster::new(context, topology),
            budget: context.budget.clone(),
            drafts: Vec::new(),
            existing: BTreeMap::new(),
            searches: 1,
        }
    }

    /// Places one pod on an existing node, else on a draft, else on a new node. Returns whether it did.
    pub fn place(&mut self, queue: &mut Queue<'a>) -> bool {
        if queue.waiting.is_empty() {
            return false;
        }
        if let Some(node) = self.cluster.find(&queue.constraints, &mut queue.scan) {
            return self.put_on_node(queue, node, 1) > 0;
        }
        let domain_offers = self.cluster.open_domain_offers(&queue.constraints);
        if domain_offers.is_empty() {
            return false;
        }
        let size = &queue.constraints.group.size;
        if let Some(hosts) = self.cluster.neighbour_hosts(&queue.constraints) {
            let first = self.host(0);
            return hosts.into_iter().filter_map(|host| host.checked_sub(first)).any(|draft| {
                !self.drafts[draft].is_full(size)
                    && domain_offers.iter().any(|subset| self.put_on_draft(queue, draft, *subset, 1))
            });
        }
        for draft in queue.first_draft..self.drafts.len() {
            let is_full = self.drafts[draft].is_full(size);
            if !is_full && domain_offers.iter().any(|subset| self.put_on_draft(queue, draft, *subset, 1)) {
                return true;
            }
            if draft == queue.first_draft && (is_full || !self.may_take_later(queue, draft, &domain_offers)) {
                queue.first_draft += 1;
            }
        }
        if self.cluster.host_room(&queue.constraints, self.host(self.drafts.len())) == 0 {
            return false;
        }
        let best = |subset: &usize| {
            Some((*subset, self.best(&queue.constraints.domain_offers[*subset].offers, size)?))
        };
        let Some((subset, offer)) = domain_offers.iter().find_map(best) else { return false };
        let draft = self.open(offer);
        self.put_on_draft(queue, draft, subset, 1)
    }

    /// Whether a draft holds one more of the queue's pods without a change of size.
    pub fn has_spare_room(&self, draft: usize, queue: &Queue) -> bool {
        let (draft, constraints) = (&self.drafts[draft], &queue.constraints);
        let mut axes =
            draft.used.iter().zip(&constraints.group.size).zip(self.context.market.room(draft.chosen));
        axes.all(|((used, more), room)| used.saturating_add(*more) <= *room)
            && constraints.domain_offers.iter().any(|subset| subset.offers.contains(draft.chosen))
    }

    pub fn has_node_for(&mut self, queue: &mut Queue<'a>) -> bool {
        self.cluster.find(&queue.constraints, &mut queue.scan).is_some()
    }

    /// Whether a draft that refused a pod might take it once other pods have changed the rules' counts.
    fn may_take_later(&self, queue: &Queue, draft: usize, tried: &[usize]) -> bool {
        let (constraints, host, draft) = (&queue.constraints, self.host(draft), &self.drafts[draft]);
        if self.cluster.host_room(constraints, host) == 0 {
            return false;
        }
        let need = plus(&draft.used, &constraints.group.size, 1);
        let mut untried =
            constraints.domain_offers.iter().enumerate().filter(|(subset, _)| !tried.contains(subset));
        untried.any(|(_, subset)| {
            self.context.fitting((&*subset.offers & &draft.suitable).iter(), &need).next().is_some()
        })
    }

    /// Puts up to `most` pods on a node that suits them, and returns how many it took.
    pub fn put_on_node(&mut self, queue: &mut Queue<'a>, node: usize, most: u32) -> u32 {
        let pods = self.cluster.put(&queue.constraints, node, most.min(queue.len()));
        if pods > 0 {
            self.existing.entry(node).or_default().extend(queue.take(pods));
        }
        pods
    }

    /// Starts an empty draft. The budget must admit the offer.
    pub fn open(&mut self, offer: usize) -> usize {
        self.budget.charge(offer);
        self.drafts.push(Draft {
            suitable: self.context.market.beside(offer),
            chosen: offer,
            used: vec![0; self.context.demand.axes.len()],
            pods: Vec::new(),
            devices: DraftDevices::default(),
            ceiling: None,
        });
        self.drafts.len() - 1
    }

    /// Puts all `pods` on a draft, or none. The draft is narrowed to one `subset` of the group's
    /// `domain_offers`, and changes its offer if need be.
    pub fn put_on_draft(&mut self, queue: &mut Queue<'a>, at: usize, subset: usize, pods: u32) -> bool {
        let (constraints, host) = (&queue.constraints, self.host(at));
        let subset = &constraints.domain_offers[subset];
        let allowed = self
            .cluster
            .host_room(constraints, host)
            .min(self.cluster.multi_node_room(constraints, &subset.domains));
        let draft = &self.drafts[at];
        if draft.suitable.is_disjoint(&subset.offers) || pods > allowed.min(queue.len()) {
            return false;
        }
        let (mut suitable, used) =
            (&draft.suitable & &*subset.offers, plus(&draft.used, &constraints.group.size, pods.into()));
        let mut devices = None;
        if let Some(needs) = &constraints.group.traits.devices {
            let (serving, taken) =
                self.context.market.inventories.narrow(&suitable, &draft.devices, needs, pods);
            (suitable, devices) = (serving, Some(taken));
        }
        let Some(chosen) = self.offer_for(at, &suitable, &used) else { return false };
        self.cluster.record(constraints, &subset.domains, Some(host), pods);
        self.switch(at, chosen);
        let draft = &mut self.drafts[at];
        (draft.suitable, draft.used) = (suitable, used);
        devices.into_iter().for_each(|taken| draft.devices = taken);
        draft.pods.extend(queue.take(pods));
        true
    }

    /// The offer that a draft would have, if it were narrowed to `suitable` and had to hold `used`.
    pub fn offer_for(&mut self, at: usize, suitable: &OfferSet, used: &[i64]) -> Option<usize> {
        let current = self.drafts[at].chosen;
        let chosen = if suitable.contains(current) && self.context.market.has_room(current, used) {
            Some(current).filter(|_| self.keeps_min_values(suitable, current, used))
        } else {
            self.replacement(current, suitable, used)
        };
        if chosen.is_none() {
            self.drafts[at].ceiling = Some(self.ceiling(&self.drafts[at]));
        }
        chosen
    }

    /// Gives each draft from `first` on the best offer that has room for its pods, and refunds the empty
    /// ones.
    pub fn shrink(&mut self, first: usize) {
        let has_commitments = self.context.snapshot.commitments.has_any();
        for at in first..self.drafts.len() {
            let Draft { suitable, chosen, used, pods, .. } = &self.drafts[at];
            if pods.is_empty() {
                self.budget.refund(*chosen);
                self.drafts[at].suitable = OfferSet::default();
            } else if let Some(better) =
                self.replacement(*chosen, suitable, used).filter(|best| best < chosen || has_commitments)
            {
                self.switch(at, better);
            }
        }
    }

    fn switch(&mut self, draft: usize, offer: usize) {
        let current = std::mem::replace(&mut self.drafts[draft].chosen, offer);
        if current != offer {
            self.budget.refund(current);
            self.budget.charge(offer);
        }
    }

    /// The offers with room for `need` that could be bought instead of `current`, in no worse a tier.
    fn alternatives(&self, current: usize, suitable: &OfferSet, need: &[i64]) -> impl Iterator<Item = usize> {
        let offers = &self.context.market.offers;
        let mut budget = self.budget.clone();
        budget.refund(current);
        let fitting = self.context.fitting(suitable.iter(), need);
        fitting
            .take_while(move |at| offers[*at].tier <= offers[current].tier)
            .filter(move |at| budget.admits(*at))
    }

    fn replacement(&self, current: usize, suitable: &OfferSet, need: &[i64]) -> Option<usize> {
        let mut budget = self.budget.clone();
        budget.refund(current);
        let (idle, mut alternatives) = (budget.idle(), self.alternatives(current, suitable, need));
        let best = if idle.is_empty() { alternatives.next() } else { self.least_added(alternatives, &idle) };
        best.filter(|best| self.keeps_min_values(suitable, *best, need))
    }

    /// The offer of the best tier that adds least to the bill.
    fn least_added(&self, offers: impl Iterator<Item = usize>, idle: &Idle) -> Option<usize> {
        offers.min_by_key(|at| {
            let offer = &self.context.market.offers[*at];
            (offer.tier, offer.cost_beside(idle, TIE_BREAK).to_bits(), offer.rank)
        })
    }

    fn ceiling(&self, draft: &Draft) -> Amounts {
        let mut most = self.context.market.room(draft.chosen).to_vec();
        for offer in self.alternatives(draft.chosen, &draft.suitable, &draft.used) {
            most.iter_mut()
                .zip(self.context.market.room(offer))
                .for_each(|(most, room)| *most = *room.max(most));
        }
        most
    }

    /// The best offer for a new node.
    pub fn best(&self, suitable: &OfferSet, need: &[i64]) -> Option<usize> {
        let idle = self.budget.idle();
        let fitting = self.context.fitting(suitable.iter(), need).filter(|at| self.budget.admits(*at));
        let covered = (!idle.is_empty()).then(|| self.least_added(fitting, &idle)).flatten();
        covered.filter(|at| self.keeps_min_values(suitable, *at, need)).or_else(|| {
            self.context.best(
                suitable,
                need,
                |at| self.budget.admits(at),
                |at| self.keeps_min_values(suitable, at, need),
            )
        })
    }

    pub fn keeps_min_values(&self, suitable: &OfferSet, chosen: usize, need: &[i64]) -> bool {
        self.context.options.min_values_policy == MinValuesPolicy::BestEffort
            || self.context.market.template(chosen).min_values().next().is_none()
            || Fallbacks::missed_minimum(self.context, &self.in_planned_domains(suitable), chosen, need)
                .is_none()
    }

    pub fn in_planned_domains(&self, offers: &OfferSet) -> OfferSet {
        offers - &self.offers_in_unplanned_domains
    }

    /// A draft's number among all hosts.
    pub fn host(&self, draft: usize) -> usize {
        self.context.snapshot.nodes.len() + draft
    }
}
