//! The bill for an hour: the commitments, which are fixed, and the usage that they do not cover.
//!
//! So a VM has no price of its own. It costs what it adds to the bill, and removing it saves what it takes off.
//! Provisioning, fallbacks and consolidation all ask here, or they would undo each other. Amounts are in USD an hour.

mod commitments;
#[cfg(test)]
pub(crate) mod tests;

use std::sync::Arc;

use tenon_api::names::{SPOT, label};

pub use self::commitments::{Commitments, Cover, Gap};
use crate::{Billing, InstanceType, NewNode, Node, Offering, Snapshot, Stage};

/// Amounts that differ by less are equal.
const EPSILON: f64 = 1e-9;

static NO_BILLING: std::sync::LazyLock<Billing> = std::sync::LazyLock::new(Billing::default);

/// All that the bill needs to know of one VM.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Meter<'a> {
    size: &'a str,
    billing: &'a Billing,
    /// The list price, with the disk.
    pub price: f64,
    is_spot: bool,
    reservation: Option<&'a str>,
}

impl<'a> Meter<'a> {
    /// An offering without a price counts as free.
    pub fn of(size: &'a InstanceType, offering: &'a Offering) -> Self {
        let (price, is_spot) = (offering.price.unwrap_or(0.0), offering.capacity_type() == SPOT);
        Self {
            size: &size.name,
            billing: &size.billing,
            price,
            is_spot,
            reservation: offering.reservation.as_deref(),
        }
    }

    /// `None` if the node's price is not known. A node that no claim made is priced by its labels.
    pub fn of_node(node: &'a Node) -> Option<Self> {
        let Some(price) = node.price else {
            let agrees = |(key, value): (&String, &String)| {
                key == label::ZONE || node.label(key).is_none_or(|own| own == value)
            };
            let size = node.size.as_ref().filter(|_| node.claim.is_none())?;
            let offering = size
                .offerings
                .iter()
                .filter(|it| it.labels.iter().all(agrees))
                .min_by_key(|it| it.capacity_type() == SPOT)?;
            return offering.price.map(|_| Self { reservation: None, ..Self::of(size, offering) });
        };
        Some(Self {
            size: node.label(label::INSTANCE_TYPE).unwrap_or_default(),
            billing: node.size.as_ref().map_or(&NO_BILLING, |size| &size.billing),
            price,
            is_spot: node.label(label::CAPACITY_TYPE) == Some(SPOT),
            reservation: crate::reserved::of_node(node),
        })
    }

    /// The part of the price that a commitment can cover.
    fn compute_price(self) -> Option<f64> {
        (!self.is_spot).then(|| (self.price - self.billing.disk_price).max(0.0))
    }
}

/// The VMs of one size, price and capacity type, or of one capacity reservation.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Line {
    size: Arc<(String, Billing)>,
    price: f64,
    is_spot: bool,
    count: i32,
    reservation: Option<Arc<str>>,
    /// The reservation's. An unused one is billed as a VM without a disk, and commitments cover it as one.
    units: i32,
}

impl Line {
    fn new(meter: Meter) -> Self {
        let size = Arc::new((meter.size.to_owned(), meter.billing.clone()));
        Self {
            size,
            price: meter.price,
            is_spot: meter.is_spot,
            count: 0,
            reservation: meter.reservation.map(Arc::from),
            units: 0,
        }
    }

    /// The VMs' worth of compute that is billed.
    fn billed(&self) -> f64 {
        self.count.max(self.units).into()
    }

    fn meter(&self) -> Meter<'_> {
        Meter {
            size: &self.size.0,
            billing: &self.size.1,
            price: self.price,
            is_spot: self.is_spot,
            reservation: self.reservation.as_deref(),
        }
    }

    fn is_for(&self, meter: Meter) -> bool {
        if self.reservation.is_some() || meter.reservation.is_some() {
            return self.reservation.as_deref() == meter.reservation;
        }
        (self.price, self.is_spot) == (meter.price, meter.is_spot)
            && (&*self.size.0, &self.size.1) == (meter.size, meter.billing)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bill {
    commitments: Arc<Commitments>,
    lines: Vec<Line>,
}

/// A bill, worked out.
pub struct Settlement<'b> {
    bill: &'b Bill,
    /// For each commitment in force, the share of it that is used.
    used: Vec<f64>,
    /// For each line: how many VMs' worth of compute is not covered, and its part of the commitments' amounts.
    lines: Vec<(f64, f64)>,
}

/// The commitments that are not used up, each with what is left of its quantity, and the reservations that have a free unit.
#[derive(Clone, Debug, Default)]
pub struct Idle(Vec<(Arc<Cover>, f64)>, Vec<Arc<str>>);

impl Snapshot {
    /// Takes out the nodes that stay, so that no pod is planned onto them. They still use the commitments.
    pub(crate) fn hide_staying_nodes(&mut self) {
        if let Some(bill) = Bill::if_committed(self) {
            Arc::make_mut(&mut self.commitments).other_vms = bill.lines;
        }
        self.nodes.retain(|node| node.stage == Stage::Leaving);
    }
}

impl Bill {
    pub fn new(commitments: Arc<Commitments>) -> Self {
        // The lines of the other VMs began with those of the reservations.
        let lines =
            if commitments.other_vms.is_empty() { &commitments.reserved } else { &commitments.other_vms };
        Self { lines: lines.clone(), commitments }
    }

    /// For the nodes that stay, whoever made them.
    pub fn of(snapshot: &Snapshot) -> Self {
        let mut bill = Self::new(snapshot.commitments.clone());
        let staying = snapshot.nodes.iter().filter(|node| node.stage != Stage::Leaving);
        staying.filter_map(|node| Meter::of_node(node)).for_each(|meter| bill.add(meter, 1));
        bill
    }

    /// `None` if no commitment is in force, so that each VM costs its list price.
    pub(crate) fn if_committed(snapshot: &Snapshot) -> Option<Self> {
        snapshot.commitments.has_any().then(|| Self::of(snapshot))
    }

    /// Enters so many VMs, or removes them if the number is negative.
    pub fn add(&mut self, meter: Meter, count: i32) {
        match self.lines.iter_mut().find(|line| line.is_for(meter)) {
            Some(line) => line.count += count,
            None => self.lines.push(Line { count, ..Line::new(meter) }),
        }
    }

    /// Enters the nodes, and returns what each adds to the bill after those before it.
    pub fn add_each<'n>(&mut self, nodes: impl IntoIterator<Item = &'n NewNode>) -> Vec<f64> {
        let mut before = self.total();
        let add = |node: &NewNode| {
            self.add(Meter::of(&node.instance_type, &node.offering), 1);
            let after = self.total();
            (after - std::mem::replace(&mut before, after)).max(0.0)
        };
        nodes.into_iter().map(add).collect()
    }

    pub fn total(&self) -> f64 {
        self.settle().total()
    }

    pub fn settle(&self) -> Settlement<'_> {
        let uncovered = |line: &Line| (line.billed(), 0.0);
        let mut lines: Vec<_> = self.lines.iter().map(uncovered).collect();
        let used = self.commitments.in_force.iter().map(|cover| self.apply(cover, &mut lines)).collect();
        Settlement { bill: self, used, lines }
    }

    /// Covers what it can of `lines`, and returns the share of the commitment that this takes.
    fn apply(&self, cover: &Cover, lines: &mut [(f64, f64)]) -> f64 {
        let meters = self.lines.iter().map(Line::meter).enumerate();
        let mut covered: Vec<_> =
            meters.filter_map(|(at, it)| Some((at, cover.taken_by(it)?, it.compute_price()?))).collect();
        let wanted: f64 = covered.iter().map(|(at, each, _)| lines[*at].0 * each).sum();
        if wanted <= 0.0 || cover.quantity <= 0.0 {
            return 0.0;
        }
        // A savings plan serves the greatest discount first. Azure does not say which VMs a reservation serves, so each
        // gets the same share of it.
        covered.sort_by(|a, b| (a.1 / a.2).total_cmp(&(b.1 / b.2)));
        let (share, mut left) =
            (if cover.is_savings_plan() { 1.0 } else { (cover.quantity / wanted).min(1.0) }, cover.quantity);
        for (at, each, _) in covered {
            let (uncovered, paid) = &mut lines[at];
            let taken = (*uncovered * each * share).min(left);
            (*uncovered, left) = ((*uncovered - taken / each).max(0.0), left - taken);
            *paid += cover.hourly_amount.unwrap_or(0.0) * taken / cover.quantity;
        }
        (wanted / cover.quantity).min(1.0)
    }
}

impl Settlement<'_> {
    /// With the amounts of the commitments, as far as those are known.
    pub fn total(&self) -> f64 {
        (0..self.lines.len()).fold(self.unused_amount(), |sum, at| sum + self.of_line(at))
    }

    /// Each commitment in force, with the share of it that is used.
    pub fn usage(&self) -> impl Iterator<Item = (&Arc<Cover>, f64)> {
        self.bill.commitments.in_force.iter().zip(self.used.iter().copied())
    }

    /// What is paid for the parts of the commitments, and for the reserved units, that no VM uses.
    pub fn unused_amount(&self) -> f64 {
        let unused =
            |(at, line): (usize, &Line)| self.compute_of(at) * (line.billed() - f64::from(line.count.max(0)));
        let units = self.bill.lines.iter().enumerate().map(unused).fold(0.0, |sum, amount| sum + amount);
        self.usage().fold(units, |sum, (cover, used)| sum + cover.hourly_amount.unwrap_or(0.0) * (1.0 - used))
    }

    /// One VM's part of the total. The VM must be in the bill.
    pub fn share_of(&self, meter: Meter) -> f64 {
        let line = self.bill.lines.iter().position(|line| line.is_for(meter) && line.count > 0);
        line.map_or(0.0, |at| self.of_line(at) / f64::from(self.bill.lines[at].count))
    }

    fn of_line(&self, at: usize) -> f64 {
        let line = &self.bill.lines[at];
        f64::from(line.count.max(0))
            * (line.price - line.meter().compute_price().unwrap_or(0.0) + self.compute_of(at))
    }

    /// What the compute of each of a line's VMs and unused units comes to.
    fn compute_of(&self, at: usize) -> f64 {
        let (line, (uncovered, paid)) = (&self.bill.lines[at], self.lines[at]);
        (uncovered * line.meter().compute_price().unwrap_or(0.0) + paid) / line.billed().max(1.0)
    }

    pub fn idle(&self) -> Idle {
        let left = self.usage().map(|(cover, used)| (Arc::clone(cover), cover.quantity * (1.0 - used)));
        let free = self
            .bill
            .lines
            .iter()
            .filter(|line| line.count < line.units)
            .filter_map(|line| line.reservation.clone());
        Idle(left.filter(|(_, left)| *left > EPSILON).collect(), free.collect())
    }
}

impl Idle {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty() && self.1.is_empty()
    }

    /// How much less than its list price one more VM adds to the bill. It leaves out that the VM may take a savings
    /// plan's cover from VMs with a smaller discount, so a search must judge its result by [`Bill::total`].
    pub fn discount(&self, meter: Meter) -> f64 {
        if meter.reservation.is_some_and(|id| self.1.iter().any(|free| **free == *id)) {
            return meter.compute_price().unwrap_or(0.0);
        }
        let covered: f64 =
            self.0.iter().filter_map(|(cover, left)| Some(left / cover.taken_by(meter)?)).sum();
        meter.compute_price().unwrap_or(0.0) * covered.min(1.0)
    }
}
