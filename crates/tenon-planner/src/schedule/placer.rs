//! The one path by which a pod gets a place. It knows every constraint; the search only proposes to it.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    budget::PurchaseBudget,
    cluster::{Cluster, Scan},
    context::Context,
    demand::{Amounts, fits, plus},
    fallback::Fallbacks,
    market::OfferSet,
    stance::Stance,
    topology::Topology,
};
use crate::{MinValuesPolicy, Pod};

/// A node that the plan will buy. Its size may still change.
pub(super) struct Draft<'a> {
    /// The offers whose labels suit all its pods.
    pub suitable: OfferSet,
    pub chosen: usize,
    pub used: Amounts,
    pub pods: Vec<&'a Arc<Pod>>,
    /// The most that it could grow to on each axis, when it last refused a pod.
    ceiling: Option<Amounts>,
}

/// A group's pods that have no place yet.
pub(super) struct Queue<'a> {
    pub stance: Stance<'a>,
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
    /// Offers that no claim may fall back on.
    pub surprises: OfferSet,
}

impl<'a> Queue<'a> {
    pub fn new(stance: Stance<'a>, waiting: &'a [&'a Arc<Pod>]) -> Self {
        Self { stance, waiting, scan: Scan::default(), first_draft: 0 }
    }

    pub fn len(&self) -> u32 {
        self.waiting.len().try_into().unwrap_or(u32::MAX)
    }

    /// Gives up the next preference, if there is one.
    pub fn relax(&mut self, context: &Context<'a>) -> bool {
        self.stance.relaxed(context).map(|stance| *self = Self::new(stance, self.waiting)).is_some()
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
            surprises: topology.surprises(&context.atlas),
            cluster: Cluster::new(context, topology),
            budget: context.budget.clone(),
            drafts: Vec::new(),
            existing: BTreeMap::new(),
        }
    }

    /// Places one pod on an existing node, else on a draft, else on a new node. Returns whether it did.
    pub fn place(&mut self, queue: &mut Queue<'a>) -> bool {
        if queue.waiting.is_empty() {
            return false;
        }
        if let Some(node) = self.cluster.find(&queue.stance, &mut queue.scan) {
            return self.put_on_node(queue, node, 1) > 0;
        }
        let cells = self.cluster.open_cells(&queue.stance);
        if cells.is_empty() {
            return false;
        }
        for draft in queue.first_draft..self.drafts.len() {
            let Draft { used, ceiling, .. } = &self.drafts[draft];
            let is_full =
                ceiling.as_ref().is_some_and(|most| !fits(&plus(used, &queue.stance.group.size, 1), most));
            if !is_full && cells.iter().any(|cell| self.put_on_draft(queue, draft, *cell, 1)) {
                return true;
            }
            if draft == queue.first_draft && (is_full || !self.may_take_later(queue, draft, &cells)) {
                queue.first_draft += 1;
            }
        }
        if self.cluster.host_room(&queue.stance, self.host(self.drafts.len())) == 0 {
            return false;
        }
        let size = &queue.stance.group.size;
        let best = |cell: &usize| Some((*cell, self.best(&queue.stance.cells[*cell].offers, size)?));
        let Some((cell, offer)) = cells.iter().find_map(best) else { return false };
        let draft = self.open(offer);
        self.put_on_draft(queue, draft, cell, 1)
    }

    pub fn has_node_for(&mut self, queue: &mut Queue<'a>) -> bool {
        self.cluster.find(&queue.stance, &mut queue.scan).is_some()
    }

    /// Whether a draft that refused a pod did so only for the sake of counts that other pods will change.
    fn may_take_later(&self, queue: &Queue, draft: usize, tried: &[usize]) -> bool {
        let (stance, host, draft) = (&queue.stance, self.host(draft), &self.drafts[draft]);
        if self.cluster.host_room(stance, host) == 0 {
            return self.cluster.awaits_neighbour(stance, host);
        }
        let need = plus(&draft.used, &stance.group.size, 1);
        let mut untried = stance.cells.iter().enumerate().filter(|(cell, _)| !tried.contains(cell));
        untried
            .any(|(_, cell)| self.context.holding(&(&cell.offers & &draft.suitable), &need).next().is_some())
    }

    /// Puts up to `most` pods on a node that suits them, and returns how many it took.
    pub fn put_on_node(&mut self, queue: &mut Queue<'a>, node: usize, most: u32) -> u32 {
        let pods = self.cluster.put(&queue.stance, node, most.min(queue.len()));
        if pods > 0 {
            self.existing.entry(node).or_default().extend(queue.take(pods));
        }
        pods
    }

    /// Starts an empty draft. The budget must admit the offer.
    pub fn open(&mut self, offer: usize) -> usize {
        let market = self.context.market;
        self.budget.charge(offer);
        self.drafts.push(Draft {
            suitable: market.of_template[market.offers[offer].template].clone(),
            chosen: offer,
            used: vec![0; self.context.demand.axes.len()],
            pods: Vec::new(),
            ceiling: None,
        });
        self.drafts.len() - 1
    }

    /// Puts all `pods` on a draft, inside one of their cells, changing its offer if need be. Or puts none.
    pub fn put_on_draft(&mut self, queue: &mut Queue<'a>, at: usize, cell: usize, pods: u32) -> bool {
        let (stance, host, market) = (&queue.stance, self.host(at), self.context.market);
        let cell = &stance.cells[cell];
        let allowed = self.cluster.host_room(stance, host).min(self.cluster.wide_room(stance, &cell.domains));
        let draft = &self.drafts[at];
        if draft.suitable.is_disjoint(&cell.offers) || pods > allowed.min(queue.len()) {
            return false;
        }
        let (suitable, used) =
            (&draft.suitable & &cell.offers, plus(&draft.used, &stance.group.size, pods.into()));
        let current = draft.chosen;
        let chosen = if suitable.contains(current) && market.holds(current, &used) {
            Some(current).filter(|_| self.keeps_min_values(&suitable, current, &used))
        } else {
            self.replacement(current, &suitable, &used)
        };
        let Some(chosen) = chosen else {
            self.drafts[at].ceiling = Some(self.ceiling(draft));
            return false;
        };
        self.cluster.record(stance, &cell.domains, Some(host), pods);
        self.switch(at, chosen);
        let draft = &mut self.drafts[at];
        (draft.suitable, draft.used) = (suitable, used);
        draft.pods.extend(queue.take(pods));
        true
    }

    /// Gives each draft from `first` on the best offer that holds its pods, and frees what empty ones took.
    pub fn shrink(&mut self, first: usize) {
        for at in first..self.drafts.len() {
            let Draft { suitable, chosen, used, pods, .. } = &self.drafts[at];
            if pods.is_empty() {
                self.budget.refund(*chosen);
                self.drafts[at].suitable.clear();
            } else if let Some(better) =
                self.replacement(*chosen, suitable, used).filter(|best| best < chosen)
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
        let holding = self.context.holding(suitable, need);
        holding
            .take_while(move |at| offers[*at].tier <= offers[current].tier)
            .filter(move |at| budget.admits(*at))
    }

    fn replacement(&self, current: usize, suitable: &OfferSet, need: &[i64]) -> Option<usize> {
        self.alternatives(current, suitable, need)
            .next()
            .filter(|best| self.keeps_min_values(suitable, *best, need))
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
    fn best(&self, suitable: &OfferSet, need: &[i64]) -> Option<usize> {
        let mut refused = Vec::new();
        self.context.holding(suitable, need).filter(|at| self.budget.admits(*at)).find(|at| {
            let template = self.context.market.offers[*at].template;
            !refused.contains(&template) && {
                refused.push(template);
                self.keeps_min_values(suitable, *at, need)
            }
        })
    }

    pub fn keeps_min_values(&self, suitable: &OfferSet, chosen: usize, need: &[i64]) -> bool {
        self.context.options.min_values_policy == MinValuesPolicy::BestEffort
            || self.context.market.template(chosen).min_values().next().is_none()
            || Fallbacks::missed_minimum(self.context, &self.unsurprising(suitable), chosen, need).is_none()
    }

    pub fn unsurprising(&self, offers: &OfferSet) -> OfferSet {
        let mut offers = offers.clone();
        offers.difference_with(&self.surprises);
        offers
    }

    /// A draft's number among all hosts.
    pub fn host(&self, draft: usize) -> usize {
        self.context.snapshot.nodes.len() + draft
    }
}
