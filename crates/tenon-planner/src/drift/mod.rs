//! Whether a node still matches what its pool declares, and if not, what changed.

use std::{collections::BTreeSet, fmt, time::Duration};

use jiff::Timestamp;
use tenon_api::{
    DaemonOverhead, Effect, HASH_VERSION, Labels, NodeClaim, NodePool, Record, Requirement, Resources, Taint,
    TemplateMetadata,
    names::{annotation, label, taint},
    text,
};

use crate::{DaemonSet, Node, Pod, Room};

/// The reasons of the `Drifted` condition that do not come from a cloud provider.
pub mod reason {
    pub const NODE_POOL: &str = "NodePoolDrifted";
    pub const REQUIREMENTS: &str = "RequirementsDrifted";
    pub const SIZE_GONE: &str = "InstanceTypeNotFound";
    pub const DAEMON_SET: &str = "DaemonSetDoesNotFit";
    pub const EXPIRING: &str = "Expiring";
    /// The node is to give its pods to a canary of the class's candidate image.
    pub const IMAGE_CANARY: &str = "ImageCanary";

    pub const ALL: [&str; 6] = [NODE_POOL, REQUIREMENTS, SIZE_GONE, DAEMON_SET, EXPIRING, IMAGE_CANARY];
}

const UNSET: &str = "(unset)";

#[derive(Clone, Debug, PartialEq)]
pub enum Drift {
    /// The template's hash changed. No change is listed if the claim does not record the old value.
    NodePool(Vec<Change>),
    Requirements {
        requirement: Requirement,
        value: Option<String>,
    },
    SizeGone(String),
    /// Found by the cloud provider, such as a new image.
    Provider {
        reason: String,
        message: String,
    },
    DaemonSet {
        id: String,
        resource: String,
        needs: String,
        free: String,
    },
    /// The node is in the last tenth of its life, which ends at this time.
    Expiring(Timestamp),
}

/// One field of a pool, as the node was launched with it and as it is now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub field: String,
    pub from: String,
    pub to: String,
}

impl Drift {
    pub fn reason(&self) -> &str {
        match self {
            Self::NodePool(_) => reason::NODE_POOL,
            Self::Requirements { .. } => reason::REQUIREMENTS,
            Self::SizeGone(_) => reason::SIZE_GONE,
            Self::Provider { reason, .. } => reason,
            Self::DaemonSet { .. } => reason::DAEMON_SET,
            Self::Expiring(_) => reason::EXPIRING,
        }
    }
}

impl fmt::Display for Drift {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NodePool(changes) if changes.is_empty() => {
                f.write_str("spec.template has changed since the node was launched")
            }
            Self::NodePool(changes) => f.write_str(&text::list(changes, 5)),
            Self::Requirements { requirement, value } => {
                let (key, whole) = (&requirement.key, requirement.to_string());
                let (from, to) =
                    (value.as_deref().unwrap_or(UNSET), whole.trim_start_matches(key).trim_start());
                write!(f, "spec.template.spec.requirements: {key}: {from} → {to}")
            }
            Self::SizeGone(size) => write!(f, "size {size} is no longer in the catalog"),
            Self::Provider { message, .. } => f.write_str(message),
            Self::DaemonSet { id, resource, needs, free } => {
                write!(f, "DaemonSet {id} needs {needs} of {resource}, and the node has {free} free")
            }
            Self::Expiring(at) => write!(f, "the node is in the last tenth of its life, which ends at {at}"),
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} → {}", self.field, self.from, self.to)
    }
}

/// How a launched claim differs from a pool, which need not have been applied yet.
pub fn from_pool(claim: &NodeClaim, pool: &NodePool) -> Option<Drift> {
    // Hashes of different versions cannot be compared.
    let is_comparable = claim.annotation(annotation::POOL_HASH_VERSION) == Some(HASH_VERSION);
    let hash = claim.annotation(annotation::POOL_HASH).filter(|_| is_comparable);
    if hash.is_some_and(|hash| hash != pool.template_hash()) {
        return Some(Drift::NodePool(changes(claim, pool)));
    }
    pool.spec.template.spec.requirements.iter().find_map(|written| {
        let requirement = written.clone().canonical();
        let aliases = label::ALIASES.iter().filter(|(_, key)| *key == requirement.key);
        let value = claim
            .label(&requirement.key)
            .or_else(|| aliases.filter_map(|(alias, _)| claim.label(alias)).next());
        let drift = || Drift::Requirements { requirement: written.clone(), value: value.map(str::to_owned) };
        (!requirement.allows(value)).then(drift)
    })
}

fn changes(claim: &NodeClaim, pool: &NodePool) -> Vec<Change> {
    let mut changes = Vec::new();
    let mut compare = |field: String, from: Option<String>, to: Option<String>| {
        let shown = |value: Option<String>| text::shorten(value.as_deref().unwrap_or(UNSET), 200);
        if from != to {
            changes.push(Change {
                field: format!("spec.template.{field}"),
                from: shown(from),
                to: shown(to),
            });
        }
    };

    let template = &pool.spec.template;
    let recorded = TemplateMetadata::read(&claim.metadata).valid();
    // Without the record, a key that was removed cannot be told from one that the pool never set.
    let only_declared = |own: &Option<Labels>, declared: &Option<Labels>| {
        let is_declared = |key: &String| declared.as_ref().is_some_and(|all| all.contains_key(key));
        Some(own.clone()?.into_iter().filter(|(key, _)| is_declared(key)).collect())
    };
    let old = recorded.unwrap_or_else(|| TemplateMetadata {
        labels: only_declared(&claim.metadata.labels, &template.metadata.labels),
        annotations: only_declared(&claim.metadata.annotations, &template.metadata.annotations),
    });
    for (name, from, to) in [
        ("labels", &old.labels, &template.metadata.labels),
        ("annotations", &old.annotations, &template.metadata.annotations),
    ] {
        let keys: BTreeSet<_> = from.iter().chain(to).flat_map(Labels::keys).collect();
        for key in keys {
            let value = |map: &Option<Labels>| map.as_ref()?.get(key).cloned();
            compare(format!("metadata.{name}.{key}"), value(from), value(to));
        }
    }

    let (old, new) = (&claim.spec.node, &template.spec);
    let taints = |taints: &Option<Vec<Taint>>| {
        let sorted: BTreeSet<_> = taints.as_ref()?.iter().map(Taint::to_string).collect();
        Some(format!("[{}]", text::list(sorted, usize::MAX)))
    };
    compare("spec.taints".into(), taints(&old.taints), taints(&new.taints));
    compare("spec.startupTaints".into(), taints(&old.startup_taints), taints(&new.startup_taints));
    let class = |spec: &tenon_api::NodeSpec| Some(spec.node_class_ref.name.clone());
    compare("spec.nodeClassRef.name".into(), class(old), class(new));
    // `60m` and `1h` hash alike.
    if old.expire_after.duration() != new.expire_after.duration() {
        let (from, to) = (old.expire_after.to_string(), new.expire_after.to_string());
        compare("spec.expireAfter".into(), Some(from), Some(to));
    }
    let (from, to) = (old.termination_grace_period.as_ref(), new.termination_grace_period.as_ref());
    if from.map(tenon_api::Span::duration) != to.map(tenon_api::Span::duration) {
        compare(
            "spec.terminationGracePeriod".into(),
            from.map(ToString::to_string),
            to.map(ToString::to_string),
        );
    }
    changes
}

/// When the last tenth of a claim's life begins.
pub fn expiring_from(claim: &NodeClaim) -> Option<Timestamp> {
    let life: Duration = claim.spec.node.expire_after.duration()?;
    claim.created_at()?.checked_add(life - life / 10).ok()
}

pub fn from_age(claim: &NodeClaim, now: Timestamp) -> Option<Drift> {
    claim.expires_at().filter(|_| expiring_from(claim).is_some_and(|from| from <= now)).map(Drift::Expiring)
}

/// Whether `unscheduled`, a DaemonSet's pod that the scheduler could not fit on `node`, calls for a larger
/// node. It does not if the node was bought with room for it, and another pod took that room. Of `node`, only
/// the claim, labels, taints, allocatable and pods are read.
pub fn from_daemon(node: &Node, unscheduled: &Pod, daemon_sets: &[DaemonSet]) -> Option<Drift> {
    let id = unscheduled.shape.daemon_set()?;

    let staying = node.pods.iter().filter(|pod| pod.node.is_some() && pod.deleted_at.is_none());
    let room = Room::new(&node.allocatable, staying);
    let free = room.resources();
    let (resource, needs) =
        unscheduled.shape.requests.iter().find(|(name, amount)| *amount > free.get(name))?;

    let keeps_out =
        |taint: &&Taint| taint.effect != Effect::PreferNoSchedule && taint.key != taint::DISRUPTED;
    let runs_here = |set: &&DaemonSet| {
        set.shape.selects(&node.labels)
            && node.taints.iter().filter(keeps_out).all(|taint| taint.is_tolerated_by(&set.shape.tolerations))
    };
    let admitted: Resources = daemon_sets.iter().filter(runs_here).map(|set| &set.shape.requests).sum();
    let written: Resources = daemon_sets.iter().filter(runs_here).map(|set| &set.written_requests).sum();
    // Format version 1 recorded the overhead without what admission adds, and an upgrade must drift no node.
    let is_kept = |planned: i64| admitted.get(resource) <= planned || written.get(resource) == planned;
    let planned = DaemonOverhead::read(&node.claim.as_ref()?.metadata).valid();
    if planned.is_some_and(|planned| is_kept(Resources::from(&planned.0).get(resource))) {
        return None;
    }
    let shown = |amount: i64| tenon_api::Quantity::of(resource, amount.max(0)).to_string();
    Some(Drift::DaemonSet {
        id,
        resource: resource.to_owned(),
        needs: shown(needs),
        free: shown(free.get(resource)),
    })
}

#[cfg(test)]
mod tests;
