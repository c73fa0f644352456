//! Promise 7: while demand stands still, purchases, evictions and writes die away.

use std::collections::BTreeMap;

use jiff::Timestamp;
use tenon_runtime::now;
use tenon_sandbox::LoggedRequest;

use super::{Auditor, DISRUPTION, Write};
use crate::kube::{Kind, Object};

/// In a quarter of an hour, for each pool. A pool that is backing off tries once in five minutes.
const MOST_CLAIMS: usize = 12;
/// In a quarter of an hour, for each pod. A rollout and the consolidation after it can each move it.
const MOST_EVICTIONS: usize = 3;
/// In a quarter of an hour, to any one object.
const MOST_WRITES: usize = 60;
/// A managed OS disk is part of the price that Tenon plans with, in USD an hour.
const OS_DISK: f64 = 0.03;

#[derive(Default)]
pub(super) struct Activity {
    /// When the controller last wrote, and to what.
    pub last: (Timestamp, String),
    /// By method and path.
    writes: BTreeMap<String, usize>,
    claims: usize,
    /// By the pods' label `app`.
    evictions: BTreeMap<String, usize>,
}

impl Auditor {
    pub(super) fn count(&mut self, request: &LoggedRequest, write: Option<Write>) {
        let activity = &mut self.activity;
        activity.last =
            (now(), request.path.trim_end_matches("/status").trim_end_matches("/eviction").to_owned());
        *activity.writes.entry(format!("{} {}", request.method, request.path)).or_default() += 1;
        match write {
            Some(Write::CreateClaim) => activity.claims += 1,
            Some(Write::Evict(pod)) => {
                let pod = self.objects.get(Kind::Pod, pod).filter(|pod| !pod.pod().is_owned_by("DaemonSet"));
                if let Some(app) = pod.and_then(|pod| pod.label("app")) {
                    *activity.evictions.entry(app.to_owned()).or_default() += 1;
                }
            }
            _ => {}
        }
    }

    pub(crate) fn begin_counting(&mut self) {
        self.activity = Activity { last: self.activity.last.clone(), ..Activity::default() };
    }

    pub(crate) fn check_died_away(&mut self) {
        let Activity { writes, claims, evictions, .. } = &self.activity;
        let pods =
            |app: &str| self.objects.all(Kind::Pod).filter(|pod| pod.label("app") == Some(app)).count();
        // Each claim's token is created at the same path.
        let objects = |path: &str| {
            if path.ends_with("/secrets") { self.ours(Kind::NodeClaim).count().max(1) } else { 1 }
        };
        let (excess, subject) = if let Some((path, count)) =
            writes.iter().find(|(path, count)| **count > MOST_WRITES * objects(path))
        {
            (
                format!("{count} times {path}"),
                path.trim_end_matches("/status")
                    .trim_end_matches("/eviction")
                    .rsplit('/')
                    .next()
                    .unwrap_or_default(),
            )
        } else if let Some((app, count)) =
            evictions.iter().find(|(app, count)| **count > MOST_EVICTIONS * pods(app).max(1))
        {
            (format!("{count} evictions of {app}"), app.as_str())
        } else if *claims > MOST_CLAIMS * self.ours(Kind::NodePool).count().max(1) && !self.is_rolling_out() {
            (format!("{claims} new claims"), "Chose")
        } else {
            return;
        };
        let subject = subject.to_owned();
        self.breach(7, format!("long after the last change, a quarter of an hour had {excess}"), &[&subject]);
    }

    /// Whether the claims that were made have stayed, as those of a long rollout do.
    fn is_rolling_out(&self) -> bool {
        let is_new = |claim: &&std::sync::Arc<Object>| super::since(claim.created_at()).as_secs() < 15 * 60;
        let working = self
            .ours(Kind::NodeClaim)
            .filter(is_new)
            .filter(|claim| self.node_of(claim).is_some_and(|node| node.is_ready));
        working.count() * 2 > self.activity.claims
    }

    /// A consolidation on any other price than Azure's is undone once the real one is known.
    pub(super) fn check_price(&mut self, claim: &Object) {
        let plan = claim.record("tenon.dev/plan");
        let replaced = plan["replaces"][0].as_str().and_then(|name| self.objects.get(Kind::NodeClaim, name));
        let is_consolidation = replaced
            .map(|it| it.record(DISRUPTION))
            .is_some_and(|it| it["reason"] == "Underutilized" && it["replacements"].is_null());
        let size = self.setup.sizes.iter().find(|size| plan["choice"]["instanceType"] == *size.name);
        let real = size.and_then(|size| {
            if plan["choice"]["capacityType"] == "spot" { size.spot_price() } else { size.price }
        });
        if let Some((real, planned)) = real.zip(plan["price"].as_f64()).filter(|_| is_consolidation)
            && !(-1e-6..OS_DISK).contains(&(planned - real))
        {
            self.breach(
                7,
                format!("{} was bought to save at ${planned:.3}/h, and costs ${real:.3}/h", claim.name),
                &[&claim.name],
            );
        }
    }
}
