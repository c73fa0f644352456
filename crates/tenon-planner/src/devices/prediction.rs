//! The devices of nodes that do not exist yet: the catalog's, corrected by what real nodes have published.

use std::sync::Arc;

use crate::{InstanceType, Snapshot};

/// Corrects the pools' catalogs, and gives each starting node the devices that its drivers have yet to publish.
pub fn shape_catalogs(snapshot: &mut Snapshot) {
    let Snapshot { pools, nodes, devices, .. } = snapshot;
    if !devices.has_classes() {
        return;
    }
    for pool in pools.iter_mut() {
        let catalog = pool.catalog.map(|size| {
            let observed =
                pool.observed.get(&size.name).map(|it| it.devices.generalized()).unwrap_or_default();
            if observed.is_empty() && size.devices.is_empty() {
                return size.clone();
            }
            let mut size =
                InstanceType { devices: size.devices.corrected_by(&observed), ..InstanceType::clone(size) };
            devices.add_extended_resources(&size.devices, &mut size.allocatable);
            Arc::new(size)
        });
        pool.catalog = Arc::new(catalog);
    }
    for node in nodes {
        let pool = pools.iter().find(|pool| node.stage.is_starting() && node.pool() == Some(pool.name()));
        let predicted = pool.and_then(|pool| pool.catalog.get(&node.size.as_ref()?.name));
        if predicted.is_some_and(|size| !size.devices.is_empty()) || !node.devices.is_empty() {
            let node = Arc::make_mut(node);
            node.devices =
                predicted.map_or(node.devices.clone(), |size| size.devices.corrected_by(&node.devices));
            devices.add_extended_resources(&node.devices, &mut node.allocatable);
        }
    }
}
