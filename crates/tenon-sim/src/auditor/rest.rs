//! Promise 4, and promise 1 at rest: once faults have stopped, all work ends and nothing is left over.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use tenon_runtime::now;
use tenon_sandbox::Resources;

use super::{Auditor, Breach, DISRUPTED, DISRUPTION, POOL, RESERVED, duration, gangs::booking, since};
use crate::{
    kube::{Kind, Object},
    model::budgets::covers,
    scenario::manifests::THEIRS,
};

/// How long after `consolidateAfter` two of a pool's nodes may both run nothing but a trickle of Jobs.
const LONGEST_IDLE: Duration = Duration::from_mins(12);

impl Auditor {
    /// The first thing that is still wrong, unless all work is done and the controller has written nothing for `quiet`.
    pub fn check_rest(&self, resources: &Resources, quiet: Duration) -> Result<(), Breach> {
        let (written, path) = &self.activity.last;
        if since(*written) < quiet {
            let name = path.rsplit('/').next().unwrap_or_default();
            return Err(Breach::new(
                7,
                format!("the controller still writes, last to {path}"),
                &[name, "Chose"],
            ));
        }
        if let Some((pod, _)) = self.runnable_pods().first() {
            return Err(Breach::new(4, format!("{} could run, and does not", pod.name), &[&pod.name]));
        }
        if let Some(request) = self.neglected_request() {
            return Err(Breach::new(
                4,
                format!("{} could have room, and has none", request.name),
                &[&request.name],
            ));
        }
        for claim in self.ours(Kind::NodeClaim) {
            if let Some(work) = self.unfinished_work(claim) {
                return Err(Breach::new(4, format!("{} {work}", claim.name), &[&claim.name]));
            }
        }

        let claimed: BTreeSet<_> =
            self.ours(Kind::NodeClaim).map(|claim| format!("tenon-{}", claim.name)).collect();
        // A Node whose claim was removed by force is still drained under its pods' protection.
        let draining = self
            .ours(Kind::Node)
            .filter(|node| node.deleted_at.is_some() && node.is_ready && self.holds_drain(&node.name));
        let wanted = &claimed | &draining.map(|node| node.name.clone()).collect();
        let ours = |names: Vec<&String>| {
            names.into_iter().filter(|name| !name.contains(THEIRS)).cloned().collect::<BTreeSet<_>>()
        };
        for (kind, names) in [
            ("Nodes", ours(self.objects.all(Kind::Node).map(|node| &node.name).collect())),
            ("VMs", ours(resources.vms.iter().map(|vm| &vm.name).collect())),
            ("NICs", ours(resources.nics.iter().map(|nic| &nic.name).collect())),
            // A VM with an ephemeral OS disk has no disk of its own.
            ("disks", &ours(resources.disks.iter().map(|disk| &disk.name).collect()) | &wanted),
        ] {
            if let Some(name) = names.symmetric_difference(&wanted).next() {
                return Err(Breach::new(1, format!("the {kind} and the claims differ by {name}"), &[name]));
            }
        }
        Ok(())
    }

    /// Whether a pod's annotation or budget keeps it on its node.
    fn holds_drain(&self, node: &str) -> bool {
        self.objects.pods_on(node).any(|pod| {
            let budget = self.objects.all(Kind::PodDisruptionBudget).find(|budget| covers(budget, pod));
            // Pods that tolerate every taint would come back one by one, so they must be free to go together.
            let is_tolerant = pod.spec()["tolerations"][0]["operator"] == "Exists";
            let together = if is_tolerant {
                self.objects.pods_on(node).filter(|it| it.label("app") == pod.label("app")).count()
            } else {
                1
            };
            pod.annotation("karpenter.sh/do-not-disrupt") == Some("true")
                || pod.annotation("tenon.dev/surging-for").is_some()
                || budget.is_some_and(|it| {
                    it.json["status"]["disruptionsAllowed"].as_u64() < Some(together as u64)
                })
        })
    }

    /// Whether nothing that a user has set keeps this node.
    fn may_go(&self, claim: &Object, node: &Object) -> bool {
        let is_draining = |other: &Arc<Object>| other.deleted_at.is_some();
        self.pool_of(claim).is_some_and(|pool| !self.is_pool_held(&pool.name))
            && node.annotation("karpenter.sh/do-not-disrupt").is_none()
            && !self.holds_drain(&node.name)
            && self.local_volume_on(node).is_none()
            // A drain that a pod holds uses up a budget.
            && !self.ours(Kind::NodeClaim).any(is_draining)
            // So does a node that is not Ready.
            && self.wiped.is_empty()
    }

    /// The time after which a pool gives up a node without pods, if it ever does.
    fn consolidates_after(&self, claim: &Object) -> Option<Duration> {
        let pool = self.pool_of(claim).filter(|pool| pool.spec()["replicas"].is_null())?;
        let has_buffer = self.objects.all(Kind::CapacityBuffer).len() > 0;
        (!has_buffer)
            .then_some(&pool.spec()["disruption"]["consolidateAfter"])
            .and_then(|it| if it.is_null() { Some(Duration::ZERO) } else { duration(it) })
    }

    /// Whether a node for its pods can surely be bought.
    pub(super) fn is_replaceable(&self, claim: &Object, node: &Object) -> bool {
        let is_unconstrained = |pod: &Arc<Object>| {
            ["affinity", "nodeSelector", "topologySpreadConstraints", "volumes"]
                .iter()
                .all(|it| pod.spec()[it].is_null())
        };
        self.pool_of(claim).is_some_and(|pool| pool.spec()["limits"].is_null())
            && self.flag("--max-hourly-spend").is_none()
            && self.workloads_on(&node.name).all(is_unconstrained)
            && !self.waiting.has_shortage()
    }

    fn unfinished_work(&self, claim: &Object) -> Option<&'static str> {
        let Some(node) = self.node_of(claim) else { return Some("has no Node") };
        if claim.deleted_at.is_some() {
            return (!self.holds_drain(&node.name)).then_some("keeps its finalizer");
        }
        if self.wiped.contains(&node.name) {
            return (!self.may_stay_silent(node)).then_some("has lost its OS disk, and stays");
        }
        let is_empty = self.workloads_on(&node.name).next().is_none();
        // A pod that can never be bound is still planned for.
        let is_awaited = || self.objects.all(Kind::Pod).any(|pod| pod.pod().node().is_none());
        let found = [
            (!claim.is_ready || !node.is_ready, "is not Ready"),
            (claim.annotation(DISRUPTION).is_some(), "is still chosen for disruption"),
            (!booking(claim).is_null(), "is still booked"),
            (node.has_taint(DISRUPTED) || node.has_taint(RESERVED), "has a tainted Node"),
            (
                is_empty
                    && self.consolidates_after(claim).is_some()
                    && self.may_go(claim, node)
                    && !is_awaited(),
                "is empty",
            ),
            (
                claim.true_since("Drifted").is_some()
                    && self.is_replaceable(claim, node)
                    && self.may_go(claim, node)
                    && !is_awaited(),
                "is drifted",
            ),
        ];
        found.into_iter().find_map(|(holds, work)| holds.then_some(work))
    }

    pub(super) fn check_idle_nodes(&mut self) {
        let is_work = |pod: &&Arc<Object>| {
            !pod.pod().is_owned_by("DaemonSet")
                && (!pod.pod().is_owned_by("Job") || pod.pod().requests[0] > 100)
        };
        let work = || self.objects.all(Kind::Pod).filter(is_work);
        let busy: BTreeSet<_> = work().map(|pod| pod.pod().node()).collect();
        let is_calm = self.faults.is_empty()
            && !busy.contains(&None)
            && self.objects.all(Kind::DisruptionPolicy).len() == 0
            // Removing a node that a commitment pays for saves nothing.
            && self.objects.all(Kind::Commitment).len() == 0;
        let idle = self.ours(Kind::Node).filter(|node| is_calm && !busy.contains(&Some(&node.name)));
        let idle = idle.filter(|node| {
            self.claim_of(&node.name).is_some_and(|claim| {
                // A node in a capacity reservation is paid for either way.
                let is_spare =
                    booking(claim).is_null() && claim.annotation("tenon.dev/capacity-reservation").is_none();
                is_spare && claim.is_ready && self.may_go(claim, node)
            })
        });
        self.idle = idle
            .map(|node| (node.name.clone(), self.idle.get(&node.name).copied().unwrap_or_else(now)))
            .collect();

        let mut by_pool = BTreeMap::<_, Vec<String>>::new();
        for (node, time) in &self.idle {
            let Some(claim) = self.claim_of(node) else { continue };
            let pool = self
                .pool_of(claim)
                .filter(|it| it.spec()["disruption"]["consolidationPolicy"] == "WhenEmptyOrUnderutilized");
            let idle_for = since(*time).min(self.waiting.unhindered_for());
            if pool.and(self.consolidates_after(claim)).is_some_and(|wait| idle_for > wait * 2 + LONGEST_IDLE)
            {
                by_pool.entry(claim.label(POOL)).or_default().push(node.clone());
            }
        }
        let kept = by_pool.into_values().find(|nodes| nodes.len() > 1);
        if let Some(nodes) = kept {
            self.breach(
                4,
                format!("{nodes:?} are kept for a trickle of pods that one would hold"),
                &[&nodes[0], &nodes[1]],
            );
        }
    }
}
