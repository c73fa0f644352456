//! Which devices of a node a claim gets. Like kube-scheduler, this searches depth first and takes the first that do.

use std::{collections::BTreeSet, sync::Arc};

use fixedbitset::FixedBitSet;

use super::{
    claim::{ClaimSpec, MOST_PARTS, Request},
    device::Inventory,
    store::{DeviceNeeds, Devices, Need, Origin},
};
use crate::Node;

/// The devices that one search may try. Only a claim with constraints or overlapping requests needs more than it takes.
const MOST_STEPS: u32 = 20_000;

/// Why a claim gets no devices, the least telling cause first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("no allowed size is known to have a device that it selects")]
    NoMatch,
    #[error("no allowed size has enough devices that it selects")]
    TooFew,
    #[error("no allowed size is known to have devices that meet its constraint on {0}")]
    Constraint(String),
    #[error("finding devices that meet its constraints costs too much")]
    TooCostly,
    #[error("{0}")]
    Selector(Arc<str>),
    #[error("the devices that it selects use {0}, which Tenon does not model")]
    Unmodelled(&'static str),
}

/// A node's devices, and which of them are taken.
#[derive(Clone, Debug)]
pub(crate) struct Usage {
    inventory: Inventory,
    taken: FixedBitSet,
    /// The claims that pods share, and that have their devices here.
    shared: Vec<Arc<str>>,
}

impl Usage {
    pub fn new(inventory: &Inventory) -> Self {
        Self {
            inventory: inventory.clone(),
            taken: FixedBitSet::with_capacity(inventory.len()),
            shared: Vec::new(),
        }
    }

    /// With the claims that are allocated there, and those of the pods that are on their way.
    pub fn of_node(devices: &Devices, node: &Node) -> Self {
        let mut usage = Self::new(&node.devices);
        usage.taken.extend((0..node.devices.len()).filter(|at| devices.is_allocated(&node.devices[*at])));
        for pod in node.pods.iter().filter(|_| !node.devices.is_empty()) {
            for need in devices.unmet_needs(pod, &node.devices) {
                // What the pod cannot have must not go to another pod either.
                if usage.meet(&need).is_err() {
                    usage.taken.insert_range(..);
                }
            }
        }
        usage
    }

    /// Gives one more pod its devices. After an error, the usage is of no more use.
    pub fn take(&mut self, needs: &DeviceNeeds) -> Result<(), (Arc<str>, Refusal)> {
        needs
            .claims
            .iter()
            .try_for_each(|need| self.meet(need).map_err(|refusal| (need.title.0.clone(), refusal)))
    }

    /// The usage with so many more pods, if they all get their devices.
    pub fn with(&self, needs: &DeviceNeeds, pods: u32) -> Option<Self> {
        let mut after = self.clone();
        (0..pods).all(|_| after.take(needs).is_ok()).then_some(after)
    }

    pub fn drivers_in_use(&self) -> BTreeSet<&str> {
        self.taken.ones().map(|at| self.inventory[at].driver.as_str()).collect()
    }

    fn meet(&mut self, need: &Need) -> Result<(), Refusal> {
        if matches!(&need.origin, Origin::Shared(id) if self.shared.contains(id)) {
            return Ok(());
        }
        // The alternatives are those that an empty node would give. Ones that depend on what is free would leave the
        // outcome to the order in which the scheduler takes the pods.
        let all: Vec<_> = need.spec.requests.iter().map(Vec::as_slice).collect();
        let alternatives = if all.iter().any(|it| it.len() > 1) {
            let empty = FixedBitSet::with_capacity(self.inventory.len());
            let mut chosen: Vec<_> = Search::run(&self.inventory, empty, &need.spec, &all)?
                .into_iter()
                .map(|(it, _)| it)
                .collect();
            chosen.dedup_by(|a, b| std::ptr::eq(*a, *b));
            chosen.into_iter().map(std::slice::from_ref).collect()
        } else {
            all
        };
        match Search::run(&self.inventory, self.taken.clone(), &need.spec, &alternatives) {
            Ok(chosen) => self.taken.extend(chosen.into_iter().map(|(_, device)| device)),
            // A device plugin serves the resource on this node, and its allocatable says how much there is.
            Err(Refusal::NoMatch) if need.origin == Origin::ExtendedResource => {}
            Err(refusal) => return Err(refusal),
        }
        if let Origin::Shared(id) = &need.origin {
            self.shared.push(id.clone());
        }
        Ok(())
    }
}

struct Search<'a, 'r> {
    inventory: &'a Inventory,
    taken: FixedBitSet,
    spec: &'r ClaimSpec,
    chosen: Vec<(&'r Request, usize)>,
    steps_left: u32,
    /// The most telling cause so far.
    refusal: Refusal,
}

impl<'a, 'r> Search<'a, 'r> {
    fn run(
        inventory: &'a Inventory,
        taken: FixedBitSet,
        spec: &'r ClaimSpec,
        requests: &[&'r [Request]],
    ) -> Result<Vec<(&'r Request, usize)>, Refusal> {
        let mut search = Self {
            inventory,
            taken,
            spec,
            chosen: Vec::new(),
            steps_left: MOST_STEPS,
            refusal: Refusal::NoMatch,
        };
        if search.requests(requests)? { Ok(search.chosen) } else { Err(search.refusal) }
    }

    fn note(&mut self, refusal: Refusal) {
        if refusal > self.refusal {
            self.refusal = refusal;
        }
    }

    /// Returns whether all of these requests now have devices. An error ends the whole search.
    fn requests(&mut self, requests: &[&'r [Request]]) -> Result<bool, Refusal> {
        let Some((alternatives, rest)) = requests.split_first() else { return Ok(true) };
        for request in *alternatives {
            let (mut free, mut matching) = (Vec::new(), 0);
            for (at, device) in self.inventory.iter().enumerate() {
                self.step()?;
                if request.selects(device).map_err(Refusal::Selector)? {
                    matching += 1;
                    match device.unmodelled {
                        Some(feature) => self.note(Refusal::Unmodelled(feature)),
                        None => free.extend((!device.is_tainted && !self.taken.contains(at)).then_some(at)),
                    }
                }
            }
            let count = request.count.unwrap_or(matching);
            if matching > 0 {
                self.note(Refusal::TooFew);
                if count <= MOST_PARTS - self.chosen.len() && self.devices(request, &free, count, rest)? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// Gives a request `count` of the `free` devices, and goes on to the `rest`.
    fn devices(
        &mut self,
        request: &'r Request,
        free: &[usize],
        count: usize,
        rest: &[&'r [Request]],
    ) -> Result<bool, Refusal> {
        if count == 0 {
            return self.requests(rest);
        }
        let mut last_tried = None;
        for (place, &device) in free.iter().enumerate().take((free.len() + 1).saturating_sub(count)) {
            self.step()?;
            // A device that is the same as the one that has just failed would fail too.
            let fingerprint = self.inventory[device].fingerprint;
            if last_tried.replace(fingerprint) == Some(fingerprint)
                || !self.keeps_constraints(request, device)
            {
                continue;
            }
            self.taken.insert(device);
            self.chosen.push((request, device));
            if self.devices(request, &free[place + 1..], count - 1, rest)? {
                return Ok(true);
            }
            self.chosen.pop();
            self.taken.remove(device);
        }
        Ok(false)
    }

    fn step(&mut self) -> Result<(), Refusal> {
        self.steps_left = self.steps_left.checked_sub(1).ok_or(Refusal::TooCostly)?;
        Ok(())
    }

    fn keeps_constraints(&mut self, request: &Request, device: usize) -> bool {
        let broken = self.spec.constraints.iter().filter(|it| it.binds(request)).find(|constraint| {
            let value = |at: usize| self.inventory[at].attributes.get(&constraint.attribute);
            let mut others = self.chosen.iter().filter(|(other, _)| constraint.binds(other));
            value(device).is_none()
                || others.any(|(_, other)| (value(*other) == value(device)) == constraint.is_distinct)
        });
        broken.inspect(|it| self.note(Refusal::Constraint(it.attribute.clone()))).is_none()
    }
}
