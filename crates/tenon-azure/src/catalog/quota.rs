//! vCPU quota: what Azure last reported, less the launches that its report may not include.

use std::{collections::HashMap, sync::Arc, time::Duration};

use serde::Deserialize;
use tenon_api::QuotaStatus;
use tenon_planner::Quota;
use tokio::time::Instant;

use super::sku::Sku;
use crate::arm::{Arm, ArmError};

pub(crate) const REGIONAL: &str = "cores";
pub(crate) const SPOT: &str = "lowprioritycores";
/// Long enough for a launched claim to show as launched, so that it is not counted a second time.
const KEEP_FINISHED_LAUNCH: Duration = Duration::from_secs(60);

/// The quotas that a VM counts against. Spot takes neither family nor regional quota.
pub(super) fn names(sku: &Sku, spot: bool) -> Vec<String> {
    if spot { vec![SPOT.into()] } else { vec![sku.family.clone(), REGIONAL.into()] }
}

pub(crate) async fn fetch(arm: &Arm) -> Result<Vec<QuotaStatus>, ArmError> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Usage {
        name: Name,
        limit: i64,
        current_value: i64,
    }
    #[derive(Deserialize)]
    struct Name {
        value: String,
    }
    let mut quotas = Vec::new();
    let path = arm.scope.compute(&format!("locations/{}/usages", arm.scope.location));
    arm.each(&path, &mut |item| {
        // A quota that cannot be read counts as unlimited, and Azure still enforces it.
        if let Some(usage) = serde_json::from_str::<Usage>(item).ok().filter(|usage| usage.limit >= 0) {
            let Usage { name, limit, current_value: used } = usage;
            quotas.push(QuotaStatus { name: name.value, limit, used, left: limit.saturating_sub(used) });
        }
        Ok(())
    })
    .await?;
    // The same listing has counts of VMs, disks and the like.
    quotas.retain(|quota| ["cores", "family"].iter().any(|word| quota.name.to_lowercase().contains(word)));
    Ok(quotas)
}

#[derive(Clone, Debug)]
pub(crate) struct Demand {
    pub quotas: Arc<[String]>,
    pub units: i64,
}

#[derive(Default)]
pub(super) struct QuotaUsage {
    reported: Quota,
    launches: HashMap<String, Launch>,
}

struct Launch {
    demand: Demand,
    /// When Azure took the request, and began to count the VM.
    accepted: Option<Instant>,
    finished: Option<Instant>,
    reported: bool,
}

impl QuotaUsage {
    /// Takes a report that was asked for at `asked`. Returns whether it differs from the last.
    pub fn report(&mut self, left: Quota, asked: Instant) -> bool {
        self.launches.retain(|_, launch| launch.finished.is_none_or(|at| asked < at + KEEP_FINISHED_LAUNCH));
        for launch in self.launches.values_mut() {
            launch.reported = launch.accepted.is_some_and(|at| at < asked);
        }
        std::mem::replace(&mut self.reported, left) != self.reported
    }

    pub fn left<'a>(&self, planned: impl Iterator<Item = (&'a str, Demand)>) -> Quota {
        let mut left = self.reported.clone();
        let under_way =
            self.launches.values().filter(|launch| !launch.reported).map(|launch| launch.demand.clone());
        let planned =
            planned.filter(|(claim, _)| !self.launches.contains_key(*claim)).map(|(_, demand)| demand);
        for demand in under_way.chain(planned) {
            for name in demand.quotas.iter() {
                if let Some(units) = left.get_mut(name) {
                    *units = units.saturating_sub(demand.units);
                }
            }
        }
        left
    }

    /// Counts a launch, or names the quota that it would exceed and what is left of that.
    pub fn hold(&mut self, claim: &str, demand: Demand) -> Result<(), (String, i64)> {
        self.launches.remove(claim);
        let left = self.left(std::iter::empty());
        if let Some(name) =
            demand.quotas.iter().find(|name| left.get(*name).is_some_and(|left| *left < demand.units))
        {
            return Err((name.clone(), left[name]));
        }
        self.launches
            .insert(claim.into(), Launch { demand, accepted: None, finished: None, reported: false });
        Ok(())
    }

    pub fn accepted(&mut self, claim: &str, now: Instant) {
        if let Some(launch) = self.launches.get_mut(claim) {
            launch.accepted = Some(now);
        }
    }

    /// The launch is over. If no request was accepted, it took nothing.
    pub fn finished(&mut self, claim: &str, now: Instant) {
        match self.launches.get_mut(claim) {
            Some(launch) if launch.accepted.is_some() => launch.finished = Some(now),
            _ => self.forget(claim),
        }
    }

    pub fn forget(&mut self, claim: &str) {
        self.launches.remove(claim);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn four() -> Demand {
        Demand { quotas: ["family".to_owned(), "unreported".to_owned()].into(), units: 4 }
    }

    fn report(left: i64) -> Quota {
        [("family".into(), left)].into()
    }

    #[test]
    fn a_launch_is_counted_exactly_once_throughout() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let left = |usage: &QuotaUsage| usage.left([("a", four())].into_iter())["family"];
        let mut usage = QuotaUsage::default();
        usage.report(report(10), at(0));
        assert_eq!(left(&usage), 6, "planned");
        usage.hold("a", four()).unwrap();
        assert_eq!(left(&usage), 6, "under way");
        usage.accepted("a", at(2));
        usage.report(report(10), at(1));
        assert_eq!(left(&usage), 6, "accepted after the report was asked for");
        usage.finished("a", at(3));
        usage.report(report(6), at(4));
        assert_eq!(left(&usage), 6, "reported");
        usage.report(report(6), at(100));
        assert!(usage.launches.is_empty());
    }

    #[test]
    fn launches_cannot_share_the_last_of_a_quota() {
        let mut usage = QuotaUsage::default();
        usage.report(report(7), Instant::now());
        usage.hold("a", four()).unwrap();
        assert_eq!(usage.hold("b", four()), Err(("family".into(), 3)));
        usage.finished("a", Instant::now());
        assert_eq!(usage.hold("b", four()), Ok(()), "a refused launch took nothing");
    }
}
