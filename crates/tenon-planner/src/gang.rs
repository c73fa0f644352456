//! Plans the pods of a ProvisioningRequest: all of them, or none.

use std::{collections::BTreeSet, sync::Arc};

use tenon_api::{
    Booking, RequestTerms, Requirement, Resources, Taint, WaitReason,
    names::{NO_ZONE, label},
};

use crate::{
    CheckedPlan, Ledger, Node, Options, Pod, PodShape, Snapshot, Stage, bill::Bill, checked_plan,
    devices::Usage, launch, spot,
};

/// The kind that owns a pod which only stands for one of a request's.
pub const OWNER: &str = "ProvisioningRequest";

#[derive(Clone, Debug, PartialEq)]
pub struct Gang {
    /// For each of the request's sets, a pod like those in it, and their number.
    pub sets: Vec<(Pod, usize)>,
    pub terms: RequestTerms,
}

/// Room for all the pods that had none.
#[derive(Clone, Debug)]
pub struct GangPlan {
    /// Has no unplaced pod.
    pub plan: CheckedPlan,
    pub zone: Option<String>,
    /// The shape of each set's pods in the plan.
    shapes: Vec<Arc<PodShape>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NoRoom {
    pub cause: WaitReason,
    pub message: String,
}

impl GangPlan {
    /// How many of these pods of the plan are of each set.
    pub fn counts(&self, pods: &[Arc<Pod>]) -> Vec<usize> {
        self.shapes
            .iter()
            .map(|shape| pods.iter().filter(|pod| Arc::ptr_eq(&pod.shape, shape)).count())
            .collect()
    }

    /// Makes the snapshot what it will be once the room is booked. Its nodes keep their indices.
    pub fn apply_to(&self, snapshot: &mut Snapshot) {
        let (mut ledger, first_new) = (Ledger::new(snapshot), snapshot.nodes.len());
        for new in &self.plan.new_nodes {
            let Some(pool) = snapshot.pool(&new.pool) else { continue };
            ledger.charge(&new.pool, &new.instance_type, &new.offering);
            snapshot.nodes.push(Arc::new(Node::planned(
                &format!("booked-{}", snapshot.nodes.len()),
                &pool.object,
                new,
            )));
        }
        ledger.store_in(snapshot);
        for at in
            self.plan.existing.iter().map(|placement| placement.node).chain(first_new..snapshot.nodes.len())
        {
            Arc::make_mut(&mut snapshot.nodes[at]).taints.push(Taint::reserved(""));
        }
    }
}

impl Gang {
    pub fn size(&self) -> usize {
        self.sets.iter().map(|(_, count)| count).sum()
    }

    /// How many pods of each set these bookings leave without room.
    pub fn missing<'a>(&self, bookings: impl Iterator<Item = &'a Booking> + Clone) -> Vec<usize> {
        let booked = |set: usize| {
            bookings
                .clone()
                .filter_map(|it| it.pods.get(set))
                .fold(0, |sum: usize, it| sum.saturating_add(*it))
        };
        self.sets.iter().enumerate().map(|(set, (_, count))| count.saturating_sub(booked(set))).collect()
    }

    /// So many pods of each set.
    pub fn pods(&self, counts: &[usize]) -> Vec<Arc<Pod>> {
        let of_set = |((pod, most), count): (&(Pod, usize), &usize)| {
            let pod = pod.clone();
            (0..*count.min(most)).map(move |n| {
                Arc::new(Pod {
                    name: format!("{}-{n}", pod.name),
                    uid: format!("{}-{n}", pod.name),
                    ..pod.clone()
                })
            })
        };
        self.sets.iter().zip(counts).flat_map(of_set).collect()
    }

    /// Whether a node still has the room that is booked on it.
    pub fn fits(&self, snapshot: &Snapshot, node: &Node, booking: &Booking) -> bool {
        let (mut room, mut devices) = (node.room(), Usage::of_node(&snapshot.devices, node));
        let mut gets_devices =
            |pod: &Pod| snapshot.device_needs(pod).is_ok_and(|needs| devices.take(&needs).is_ok());
        self.pods(&booking.pods).iter().all(|pod| room.take(pod) && gets_devices(pod))
    }

    /// Plans the pods that are not `booked` yet, on nodes by their claim's name. `zone` is the one that those are in.
    pub fn plan(
        &self,
        snapshot: &Snapshot,
        options: &Options,
        booked: &[(String, Booking)],
        zone: Option<&str>,
    ) -> Result<GangPlan, NoRoom> {
        let mut what_if = snapshot.clone();
        what_if.pools.retain(|_| self.terms.may_buy);
        for node in &mut what_if.nodes {
            // Only a node of Tenon's can be tainted, so a check of capacity is all that may count on another.
            let is_ours = node.claim.is_some() || !self.terms.may_buy;
            if !(is_ours
                && node.stage == Stage::Running
                && node.ready
                && !node.nominated
                && !node.is_booked())
            {
                let node = Arc::make_mut(node);
                node.allocatable = Resources::default();
                let own = booked.iter().filter(|(claim, _)| claim == node.claim_name());
                let pods: Vec<_> = own.flat_map(|(_, booking)| self.pods(&booking.pods)).collect();
                node.pods.extend(pods);
            }
        }
        let missing = self.missing(booked.iter().map(|(_, booking)| booking));
        let zones = match zone {
            Some(zone) => BTreeSet::from([zone.to_owned()]),
            None if self.terms.is_single_zone => zones(&what_if),
            None => BTreeSet::new(),
        };
        let added = |plan: &GangPlan| {
            Bill::of(snapshot).add_each(plan.plan.new_nodes.iter().map(|it| &**it)).iter().sum::<f64>()
        };
        let outcomes = zones.iter().map(|zone| self.plan_in(&mut what_if, options, &missing, Some(zone)));
        // The cheapest zone that has room, or else the one that is nearest to having it.
        let rank = |outcome: &Result<GangPlan, (usize, NoRoom)>| match outcome {
            Ok(plan) => (0, None, added(plan).to_bits()),
            Err((left, why)) => (*left, Some(why.cause), 0),
        };
        if let Some(best) = outcomes.min_by_key(rank) {
            return best.map_err(|(_, why)| why);
        }
        let anywhere = self.plan_in(&mut what_if, options, &missing, None).map_err(|(_, why)| why)?;
        let no_zone = || NoRoom {
            cause: WaitReason::Constraint,
            message: "It asks for a single zone, and no pool offers any".to_owned(),
        };
        (!self.terms.is_single_zone).then_some(anywhere).ok_or_else(no_zone)
    }

    /// The error has the number of pods without a place.
    fn plan_in(
        &self,
        what_if: &mut Snapshot,
        options: &Options,
        missing: &[usize],
        zone: Option<&str>,
    ) -> Result<GangPlan, (usize, NoRoom)> {
        let mut gang = self.clone();
        for (pod, _) in &mut gang.sets {
            Arc::make_mut(&mut pod.shape)
                .node_selector
                .extend(zone.map(|zone| Requirement::equals(label::ZONE, zone)));
        }
        what_if.pending = gang.pods(missing);
        spot::set_shares(what_if);
        let plan = checked_plan(what_if, options).map_err(|violation| {
            let message = format!("Tenon's plan failed its own check, which is a bug: {violation}");
            (usize::MAX, NoRoom { cause: WaitReason::Bug, message })
        })?;
        let Some(first) = plan.unplaced.iter().min_by_key(|group| group.cause) else {
            let shapes = gang.sets.into_iter().map(|(pod, _)| pod.shape).collect();
            return Ok(GangPlan { plan, zone: zone.map(str::to_owned), shapes });
        };
        let left = plan.unplaced.iter().map(|group| group.pods.len()).sum();
        let place = zone.map_or(String::new(), |zone| format!(" in zone {zone}"));
        let why = if self.terms.may_buy {
            &first.reason
        } else {
            "no running node has it, and the request's class buys none"
        };
        Err((
            left,
            NoRoom {
                cause: first.cause,
                message: format!("No room for {left} of its {} pods{place}: {why}", self.size()),
            },
        ))
    }
}

fn zones(snapshot: &Snapshot) -> BTreeSet<String> {
    let on_sale = snapshot.pools.iter().flat_map(launch::offerings).map(|choice| choice.zone);
    let of_nodes = snapshot.nodes.iter().filter_map(|node| node.label(label::ZONE)).map(str::to_owned);
    let usable: BTreeSet<_> = on_sale.chain(of_nodes).filter(|zone| zone != NO_ZONE).collect();
    if !usable.is_empty() {
        return usable;
    }
    // A plan in a zone that is sold out fails with that cause.
    let offerings =
        snapshot.pools.iter().flat_map(|pool| pool.catalog.instance_types()).flat_map(|size| &size.offerings);
    offerings.map(|it| it.zone()).filter(|zone| *zone != NO_ZONE).map(str::to_owned).collect()
}
