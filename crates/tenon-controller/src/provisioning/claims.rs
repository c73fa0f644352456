//! Turns a planned node into a claim.

use std::{collections::BTreeSet, sync::Arc};

use tenon_api::{NodeClaim, NodePool, PlanRecord, Taint, text};
use tenon_planner::{NewNode, Pod, launch};

use crate::{Context, Error, Result, brake, index::Index};

impl Context {
    /// Creates the claim for a planned node. Call it under the planning lock.
    ///
    /// Unbound pods are assigned to it. For bound ones it expects successors, and it replaces their
    /// claims as well as those in `replaces`. `why` completes "Chose this size for …".
    pub async fn create_claim(
        &self,
        pool: &NodePool,
        node: &NewNode,
        replaces: &[String],
        why: &str,
    ) -> Result<NodeClaim> {
        let price = node.offering.price;
        let mut record =
            PlanRecord { choice: Some(node.choice()), price, why: why.to_owned(), ..PlanRecord::default() };
        (record.replaces, record.at) = (replaces.to_vec(), Some(tenon_runtime::now()));
        record.catalog_size = self.catalog(pool.class()).map_or(0, |catalog| catalog.instance_types().len());
        {
            let index = self.index();
            assign(&index, &mut record, &node.pods);
            record.reserved =
                self.settings.reserve_nodes && record.is_holding() && can_reserve(&index, pool, node);
        }
        let (mut attempts, asked_at) = (0, tenon_runtime::now());
        let claim = loop {
            match self.post_claim(&launch::claim(&claim_name(pool.name()), pool, node, &record)).await {
                Err(error) if error.code() == Some(409) && attempts < 3 => attempts += 1,
                Err(error @ (Error::Refused(_) | Error::Timeout)) if error.code() != Some(429) => {
                    let message = format!("Cannot create a NodeClaim: {error}");
                    self.events.warning(pool, brake::CREATE_REFUSED, &message);
                    brake::record_refusal(self, pool, asked_at, &message).await?;
                    return Err(error);
                }
                reply => break reply?,
            }
        };
        let cost = price.map_or_else(|| "an unknown price".to_owned(), |price| format!("${price:.4}/h"));
        self.events.normal(&claim, "Planned", format!("Chose {} at {cost} for {why}", node.choice()));
        Ok(claim)
    }
}

/// Adds pods to what a claim is kept for.
pub(super) fn assign(index: &Index, record: &mut PlanRecord, pods: &[Arc<Pod>]) {
    // Pods that are gone would otherwise pile up in a claim that takes long to boot.
    if !record.pods.is_empty() {
        let named: BTreeSet<String> = record.pods.drain(..).collect();
        record.pods.extend(index.pods().map(|pod| &pod.uid).filter(|uid| named.contains(*uid)).cloned());
    }
    for pod in pods.iter().filter(|pod| !pod.is_spare()) {
        let Some(node) = &pod.node else {
            record.pods.push(pod.uid.clone());
            continue;
        };
        *record.expects.entry(pod.successor_key()).or_default() += 1;
        let claim = index.node(node).and_then(|node| index.claim_of(node));
        record.replaces.extend(claim.map(|claim| claim.name().to_owned()));
    }
    for list in [&mut record.pods, &mut record.replaces] {
        list.sort();
        list.dedup();
    }
}

/// `3 pods of default/web and default/db`.
pub(crate) fn describe(pods: &[Arc<Pod>]) -> String {
    let workloads: BTreeSet<String> = pods.iter().map(|pod| pod.workload()).collect();
    format!("{} of {}", text::count(pods.len(), "pod"), text::list(workloads, 3))
}

/// A node that waits for a DaemonSet to initialize must not keep that DaemonSet out.
fn can_reserve(index: &Index, pool: &NodePool, node: &NewNode) -> bool {
    let spec = &pool.spec.template.spec;
    if spec.startup_taints().is_empty() && node.requests.extended().next().is_none() {
        return true;
    }
    let reservation = Taint::reserved("any");
    // Selectors are not consulted: a device plugin often selects a label that only another DaemonSet adds.
    index.daemon_sets().map(|set| &set.shape.tolerations).all(|tolerations| {
        reservation.is_tolerated_by(tolerations)
            || !spec.taints().iter().all(|taint| taint.is_tolerated_by(tolerations))
    })
}

/// The name is chosen here rather than by the API server, so that a repeated request makes no twin.
fn claim_name(pool: &str) -> String {
    // As in Kubernetes: no vowels, so no words.
    const LETTERS: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
    // The name must fit a hostname, with a provider's prefix.
    const LONGEST_STEM: usize = 50;
    let stem: String = pool.chars().take(LONGEST_STEM).map(|c| if c == '.' { '-' } else { c }).collect();
    let suffix: String = (0..5).map(|_| char::from(LETTERS[fastrand::usize(..LETTERS.len())])).collect();
    format!("{stem}-{suffix}")
}
