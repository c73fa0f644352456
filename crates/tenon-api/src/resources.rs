//! Amounts of resources, as integers that are cheap to add and compare.

use std::{
    collections::BTreeMap,
    iter::Sum,
    ops::{AddAssign, SubAssign},
    sync::Arc,
};

use k8s_openapi::apimachinery::pkg::api::resource::Quantity as RawQuantity;

use crate::{Quantity, QuantityError, ResourceList, names::resource};

/// CPU is in millicores and all else in whole units. Absent means zero, and arithmetic saturates.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Resources {
    pub cpu: i64,
    pub memory: i64,
    pub pods: i64,
    pub ephemeral_storage: i64,
    /// Sorted by name, with no zeros, so that equal amounts compare equal.
    extended: Vec<(Arc<str>, i64)>,
}

impl Resources {
    pub fn new(cpu: i64, memory: i64, pods: i64) -> Self {
        Self { cpu, memory, pods, ..Self::default() }
    }

    /// Parses the quantities of a built-in Kubernetes object.
    pub fn parse(list: Option<&BTreeMap<String, RawQuantity>>) -> Result<Self, QuantityError> {
        let mut resources = Self::default();
        for (name, text) in list.into_iter().flatten() {
            resources.set(name, text.0.parse::<Quantity>()?.amount(name));
        }
        Ok(resources)
    }

    pub fn get(&self, name: &str) -> i64 {
        match name {
            resource::CPU => self.cpu,
            resource::MEMORY => self.memory,
            resource::PODS => self.pods,
            resource::EPHEMERAL_STORAGE => self.ephemeral_storage,
            _ => self.extended().find(|(known, _)| *known == name).map_or(0, |(_, amount)| amount),
        }
    }

    pub fn set(&mut self, name: &str, amount: i64) {
        match name {
            resource::CPU => self.cpu = amount,
            resource::MEMORY => self.memory = amount,
            resource::PODS => self.pods = amount,
            resource::EPHEMERAL_STORAGE => self.ephemeral_storage = amount,
            _ => match (self.extended.binary_search_by(|(known, _)| (**known).cmp(name)), amount) {
                (Ok(index), 0) => drop(self.extended.remove(index)),
                (Ok(index), _) => self.extended[index].1 = amount,
                (Err(_), 0) => {}
                (Err(index), _) => self.extended.insert(index, (name.into(), amount)),
            },
        }
    }

    #[must_use]
    pub fn with(mut self, name: &str, amount: i64) -> Self {
        self.set(name, amount);
        self
    }

    /// Every resource with an amount other than zero.
    pub fn iter(&self) -> impl Iterator<Item = (&str, i64)> {
        let standard = [
            (resource::CPU, self.cpu),
            (resource::MEMORY, self.memory),
            (resource::PODS, self.pods),
            (resource::EPHEMERAL_STORAGE, self.ephemeral_storage),
        ];
        standard.into_iter().filter(|(_, amount)| *amount != 0).chain(self.extended())
    }

    /// The resources other than CPU, memory, pods and ephemeral storage.
    pub fn extended(&self) -> impl Iterator<Item = (&str, i64)> {
        self.extended.iter().map(|(name, amount)| (&**name, *amount))
    }

    /// The bytes of huge pages of every size.
    pub fn huge_pages(&self) -> i64 {
        let pages = self.extended().filter(|(name, _)| name.starts_with(resource::HUGE_PAGES));
        pages.fold(0, |sum, (_, amount)| sum.saturating_add(amount))
    }

    /// Whether `room` has enough of each resource that this asks for.
    pub fn fits_in(&self, room: &Self) -> bool {
        let fits = |wanted: i64, available: i64| wanted <= 0 || wanted <= available;
        fits(self.cpu, room.cpu)
            && fits(self.memory, room.memory)
            && fits(self.pods, room.pods)
            && fits(self.ephemeral_storage, room.ephemeral_storage)
            && self.extended().all(|(name, amount)| fits(amount, room.get(name)))
    }

    /// Replaces each amount with `merge(own, other's)`. `merge(x, 0)` must be `x`.
    pub fn combine(&mut self, other: &Self, merge: impl Fn(i64, i64) -> i64) {
        self.cpu = merge(self.cpu, other.cpu);
        self.memory = merge(self.memory, other.memory);
        self.pods = merge(self.pods, other.pods);
        self.ephemeral_storage = merge(self.ephemeral_storage, other.ephemeral_storage);
        for (name, amount) in other.extended() {
            self.set(name, merge(self.get(name), amount));
        }
    }

    pub fn to_list(&self) -> ResourceList {
        self.iter().map(|(name, amount)| (name.to_owned(), Quantity::of(name, amount))).collect()
    }
}

impl From<&ResourceList> for Resources {
    fn from(list: &ResourceList) -> Self {
        list.iter().fold(Self::default(), |sum, (name, quantity)| sum.with(name, quantity.amount(name)))
    }
}

impl AddAssign<&Resources> for Resources {
    fn add_assign(&mut self, other: &Resources) {
        self.combine(other, i64::saturating_add);
    }
}

impl SubAssign<&Resources> for Resources {
    fn sub_assign(&mut self, other: &Resources) {
        self.combine(other, i64::saturating_sub);
    }
}

impl<'a> Sum<&'a Resources> for Resources {
    fn sum<I: Iterator<Item = &'a Resources>>(items: I) -> Self {
        let mut sum = Self::default();
        items.for_each(|item| sum += item);
        sum
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_extended_resource_that_returns_to_zero_is_absent() {
        let gpu = Resources::default().with("nvidia.com/gpu", 2);
        let mut sum = Resources::new(1, 2, 3);
        sum += &gpu;
        assert!(gpu.fits_in(&sum));
        sum -= &gpu;
        assert!(!gpu.fits_in(&sum));
        assert_eq!(sum, Resources::new(1, 2, 3));
    }

    #[test]
    fn an_overdrawn_resource_does_not_stop_a_pod_that_asks_for_none() {
        assert!(Resources::new(0, 1, 1).fits_in(&Resources::new(-5, 1, 1)));
    }
}
