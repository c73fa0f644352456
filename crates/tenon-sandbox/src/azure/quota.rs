//! vCPU quotas.

use std::collections::BTreeMap;

use serde_json::json;

use super::cloud::Cloud;
use super::protocol::{Outcome, Reply, conflict};
use super::{LOCATION, Size};

const REGIONAL: &str = "cores";
const SPOT: &str = "lowPriorityCores";
const DEFAULT_LIMIT: u32 = 1_000_000;

/// The quotas that a VM counts against.
fn quotas(size: &Size, spot: bool) -> Vec<&str> {
    if spot { vec![SPOT] } else { vec![&size.family, REGIONAL] }
}

impl Cloud {
    /// The vCPUs in use under each quota. Deallocated and failed VMs count, and so does reserved capacity.
    pub fn cores_in_use(&self) -> BTreeMap<&str, u32> {
        let families = self.options.sizes.iter().map(|size| size.family.as_str());
        let mut used: BTreeMap<&str, u32> = families.chain([REGIONAL, SPOT]).map(|name| (name, 0)).collect();
        for vm in self.vms.values() {
            for name in quotas(&vm.spec.size, vm.spec.eviction.is_some()) {
                *used.entry(name).or_default() += vm.spec.size.vcpus;
            }
        }
        for (size, units) in self.unused_units().filter_map(|(name, units)| Some((self.size(name)?, units))) {
            quotas(size, false)
                .into_iter()
                .for_each(|name| *used.entry(name).or_default() += size.vcpus * units);
        }
        used
    }

    fn limit(&self, name: &str) -> u32 {
        self.faults.quotas.get(name).copied().unwrap_or(DEFAULT_LIMIT)
    }

    pub fn usages(&self) -> Reply {
        Reply::list(self.cores_in_use().into_iter().map(|(name, used)| {
            let limit = self.limit(name);
            json!({"unit": "Count", "currentValue": used, "limit": limit, "name": {"value": name, "localizedValue": name}})
        }))
    }

    pub fn check_quota(&self, size: &Size, spot: bool) -> Outcome<()> {
        let in_use = self.cores_in_use();
        for name in quotas(size, spot) {
            let (used, limit, more) = (in_use.get(name).copied().unwrap_or(0), self.limit(name), size.vcpus);
            if used + more > limit {
                let title = match name {
                    SPOT => "LowPriorityCores".to_owned(),
                    REGIONAL => "Total Regional Cores".to_owned(),
                    family => format!("{family} Cores"),
                };
                let message = format!(
                    "Operation could not be completed as it results in exceeding approved {title} quota. \
                     Additional details - Deployment Model: Resource Manager, Location: {LOCATION}, \
                     Current Limit: {limit}, Current Usage: {used}, Additional Required: {more}, \
                     (Minimum) New Limit Required: {}.",
                    used + more
                );
                return Err(conflict("OperationNotAllowed", message));
            }
        }
        Ok(())
    }
}
