//! What a snapshot needs that no Kubernetes object holds.

use std::sync::Arc;

use jiff::Timestamp;
use tenon_api::{Choice, CloudStatus, Labels, NodeClassRef, NodePool, Status, names::condition};
use tenon_planner::{Catalog, Pod, Quota, disruption::Trend};

/// The defaults are those of a command, which has no controller's settings or memory to ask.
pub trait SnapshotInputs {
    fn catalog(&self, class: &NodeClassRef) -> Option<Arc<Catalog>>;

    /// The pools of other classes are left out, and their nodes appear as nodes without a claim.
    fn manages(&self, _class: &NodeClassRef) -> bool {
        true
    }

    /// Whether it is for Tenon to buy a node for this pod.
    fn is_in_scope(&self, _pod: &Pod, _namespace_labels: &Labels) -> bool {
        true
    }

    /// Why the pool's class or its cloud lets it launch nothing.
    fn why_not_ready(&self, pool: &NodePool) -> Option<String> {
        why_not_ready(pool)
    }

    /// Why the pool's brake lets it launch nothing.
    fn why_backing_off(&self, _pool: &NodePool, _now: Timestamp) -> Option<String> {
        None
    }

    /// What is left once each of these claims has its VM.
    fn quota(&self, _unlaunched: &[(&str, &Choice)]) -> Quota {
        Quota::new()
    }

    fn cloud_status(&self) -> Arc<CloudStatus> {
        Arc::default()
    }

    /// How the pool's demand has changed lately.
    fn trend(&self, _pool: &str, _now: Timestamp) -> Option<Trend> {
        None
    }

    /// USD an hour.
    fn spend_cap(&self) -> Option<f64> {
        None
    }
}

/// Why a pool launches nothing, going by the `Ready` condition that its own controller wrote.
pub fn why_not_ready(pool: &NodePool) -> Option<String> {
    let conditions = pool.conditions();
    let ready = conditions.get(condition::READY).filter(|ready| ready.status == Status::False)?;
    // A bad disruption budget makes a pool not Ready too, but stops no launch.
    let has_bad_budget =
        conditions.is_true(condition::NODE_CLASS_READY) && pool.problems() != pool.launch_problems();
    (!has_bad_budget).then(|| format!("it is not ready: {}", ready.message))
}
