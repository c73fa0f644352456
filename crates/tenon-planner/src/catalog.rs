//! What a cloud sells.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::reserved::Reservation;
use serde::{Deserialize, Serialize};
use tenon_api::{
    Avoided, Choice, CloudStatus, Labels, QuotaStatus, Requirement, Resources, Term, names::label,
};

/// The most volumes that a node can attach, by CSI driver. A driver that is not listed has no limit.
pub type VolumeSlots = BTreeMap<String, u32>;

/// The sizes that one node class can launch.
#[derive(Clone, Debug, Default)]
pub struct Catalog {
    /// Sorted by name.
    instance_types: Vec<Arc<InstanceType>>,
    /// The labels that the size and offering decide. A pool cannot give them values of its own.
    pub label_keys: BTreeSet<String>,
    /// Labels that every node has, with whichever of these values it asks for. The first is the default.
    pub selectable_labels: BTreeMap<String, Vec<String>>,
    /// The region's price list has not been read yet, so the prices come from a built-in table.
    pub prices_are_guessed: bool,
    /// As the cloud publishes them: by size in lower case, as a share of one.
    pub spot_eviction_rates: Arc<BTreeMap<String, f64>>,
    /// What the kubelet of a new node is expected to declare.
    pub node_features: crate::NodeFeatures,
    /// The same for every class of a region.
    pub disk_types: Arc<[DiskType]>,
    pub reservations: Arc<[Reservation]>,
}

/// A type of disk that not every node can attach. kube-scheduler knows nothing of this.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct DiskType {
    /// As a StorageClass names it, in any letter case.
    pub name: &'static str,
    /// Each with the words that complete "its disk needs ...". A node that lacks the label passes.
    pub needs: Vec<(Requirement, &'static str)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct InstanceType {
    pub name: String,
    /// Includes the instance type label.
    pub labels: Labels,
    pub capacity: Resources,
    pub allocatable: Resources,
    pub volume_slots: VolumeSlots,
    /// What DRA drivers are expected to publish.
    pub devices: crate::devices::Inventory,
    /// What one node takes from each quota of its offering.
    pub quota_units: i64,
    pub billing: Billing,
    pub offerings: Vec<Offering>,
}

/// How commitments apply to a size. With the default, only a reservation of the size itself and a stated discount do.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Billing {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flexibility: Option<Flexibility>,
    /// The part of each offering's price that is for the OS disk, which no commitment covers.
    pub disk_price: f64,
    /// USD an hour under a savings plan.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub savings_plan_rates: BTreeMap<Term, f64>,
}

/// A reservation with size flexibility covers the sizes of its group in proportion to their ratios.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Flexibility {
    pub group: String,
    pub ratio: f64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Offering {
    /// The zone, the capacity type, and any other label that depends on them. Shared between sizes.
    pub labels: Arc<Labels>,
    /// USD an hour. An offering without a price is usable, and ranked last.
    pub price: Option<f64>,
    pub available: bool,
    /// The quotas that a node counts against.
    pub quotas: Arc<[String]>,
    /// The ID of the capacity reservation that a node is associated with.
    pub reservation: Option<Arc<str>>,
}

/// The units left of each quota. One that is not listed is unlimited.
pub type Quota = BTreeMap<String, i64>;

/// Offerings name their quotas in lower case.
pub fn quota_left(quotas: &[QuotaStatus]) -> Quota {
    quotas.iter().map(|quota| (quota.name.to_lowercase(), quota.left)).collect()
}

impl Catalog {
    pub fn new(instance_types: impl IntoIterator<Item = impl Into<Arc<InstanceType>>>) -> Self {
        let mut instance_types: Vec<Arc<InstanceType>> = instance_types.into_iter().map(Into::into).collect();
        instance_types.sort_by(|a, b| a.name.cmp(&b.name));
        let standard = [
            label::ZONE,
            label::REGION,
            label::CAPACITY_TYPE,
            label::INSTANCE_TYPE,
            label::ARCH,
            label::OS,
            label::WINDOWS_BUILD,
        ];
        let mut keys = BTreeSet::from(standard);
        for size in &instance_types {
            let of_offerings = size.offerings.iter().flat_map(|offering| offering.labels.keys());
            keys.extend(size.labels.keys().chain(of_offerings).map(String::as_str));
        }
        let label_keys = keys.into_iter().map(str::to_owned).collect();
        Self { instance_types, label_keys, ..Self::default() }
    }

    pub fn instance_types(&self) -> &[Arc<InstanceType>] {
        &self.instance_types
    }

    /// Their names must stay as they are.
    pub fn instance_types_mut(&mut self) -> impl Iterator<Item = &mut InstanceType> {
        self.instance_types.iter_mut().map(Arc::make_mut)
    }

    pub fn get(&self, name: &str) -> Option<&Arc<InstanceType>> {
        let index = self.instance_types.binary_search_by(|size| size.name.as_str().cmp(name)).ok()?;
        self.instance_types.get(index)
    }

    /// The offering that a choice names, available or not.
    pub fn find(&self, choice: &Choice) -> Option<(&Arc<InstanceType>, &Offering)> {
        let size = self.get(&choice.instance_type)?;
        let named = |o: &&Offering| o.zone() == choice.zone && o.capacity_type() == choice.capacity_type;
        Some((size, size.offerings.iter().find(named)?))
    }

    /// The same catalog with each size replaced by what `change` makes of it.
    #[must_use]
    pub fn map(&self, change: impl FnMut(&Arc<InstanceType>) -> Arc<InstanceType>) -> Self {
        Self { instance_types: self.instance_types.iter().map(change).collect(), ..self.clone() }
    }

    /// A copy in which the avoided offerings are not available, but for their reserved units. It shares the sizes that have none.
    #[must_use]
    pub fn without_avoided(&self, cloud: &CloudStatus) -> Self {
        self.map(|size| {
            let mut current = size.clone();
            for (at, offering) in size.offerings.iter().enumerate().filter(|(_, offering)| offering.available)
            {
                let covering = cloud
                    .avoided
                    .iter()
                    .filter(|it| it.offerings.contain(&size.name, offering.zone(), offering.capacity_type()));
                let Some(is_shortage) = covering.map(Avoided::is_shortage).min() else { continue };
                let avoided = &mut Arc::make_mut(&mut current).offerings[at];
                match offering.reservation.as_ref().filter(|_| is_shortage) {
                    // A node beyond the reservation's units now counts against those units, of which none is left.
                    Some(id) => avoided.quotas = [id.to_string()].into(),
                    None => avoided.available = false,
                }
            }
            current
        })
    }
}

/// Resources as one number, in CPUs. The weights are those of typical prices: 8 GB count as a CPU, and a GPU as 16.
pub fn bulk(resources: &Resources) -> f64 {
    let gpus = resources.extended().filter(|(name, _)| name.ends_with("/gpu"));
    resources.cpu as f64 / 1e3
        + resources.memory as f64 / 8e9
        + gpus.map(|(_, count)| 16.0 * count as f64).sum::<f64>()
}

impl InstanceType {
    /// To rank sizes that cost the same.
    pub fn bulk(&self) -> f64 {
        bulk(&self.capacity)
    }

    pub fn choice(&self, offering: &Offering) -> Choice {
        Choice {
            instance_type: self.name.clone(),
            zone: offering.zone().to_owned(),
            capacity_type: offering.capacity_type().to_owned(),
        }
    }

    /// The labels that the cloud gives a node bought as `offering`.
    pub fn labels_with(&self, offering: &Offering) -> Labels {
        self.labels.iter().chain(offering.labels.iter()).map(|(k, v)| (k.clone(), v.clone())).collect()
    }
}

impl Offering {
    /// An available offering that counts against no quota.
    pub fn new(zone: &str, capacity_type: &str, price: Option<f64>) -> Self {
        let labels = [(label::ZONE.into(), zone.into()), (label::CAPACITY_TYPE.into(), capacity_type.into())];
        Self { labels: Arc::new(labels.into()), price, available: true, ..Self::default() }
    }

    pub fn zone(&self) -> &str {
        self.labels.get(label::ZONE).map_or("", String::as_str)
    }

    pub fn capacity_type(&self) -> &str {
        self.labels.get(label::CAPACITY_TYPE).map_or("", String::as_str)
    }
}
