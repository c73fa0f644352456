//! What each type of managed disk asks of the VM that it is attached to.
//!
//! The Standard types ask nothing, and neither does zone redundancy. Where a disk is, its volume's node affinity says.

use tenon_api::{
    Operator, Requirement,
    names::{NO_ZONE, label},
};
use tenon_planner::{Catalog, DiskType};

use crate::labels::{PREMIUM_STORAGE, ULTRA_SSD};

pub fn add_disk_types(catalog: &mut Catalog) {
    let not = |key, value| Requirement::new(key, Operator::NotIn, [value]);
    let premium = || (not(PREMIUM_STORAGE, "false"), "a size with premium storage");
    let ultra = (not(ULTRA_SSD, "false"), "a class with ultraSSDEnabled");
    let mut offerings = catalog.instance_types().iter().flat_map(|size| &size.offerings);
    let has_zones = offerings.any(|offering| offering.zone() != NO_ZONE);
    let zonal = has_zones.then(|| (not(label::ZONE, NO_ZONE), "a VM in a zone"));
    catalog.disk_types = [
        DiskType { name: "Premium_LRS", needs: vec![premium()] },
        DiskType { name: "Premium_ZRS", needs: vec![premium()] },
        DiskType { name: "PremiumV2_LRS", needs: [premium()].into_iter().chain(zonal).collect() },
        DiskType { name: "UltraSSD_LRS", needs: vec![premium(), ultra] },
    ]
    .into();
}
