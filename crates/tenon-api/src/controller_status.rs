//! `ControllerStatus`: what only the leading controller knows.

use jiff::Timestamp;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{CloudStatus, text};

/// Requests to the leader, which `tenon retry` makes. Each is carried out once for each new value.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "tenon.dev",
    version = "v1alpha1",
    kind = "ControllerStatus",
    plural = "controllerstatuses",
    doc = "What only the leading controller knows. It creates the one object, named tenon.",
    status = "Published",
    derive = "PartialEq",
    printcolumn(name = "Changed", type_ = "date", json_path = ".status.changedAt")
)]
#[serde(rename_all = "camelCase")]
pub struct ControllerStatusSpec {
    /// Forgets the avoided offerings and the back-offs, and reads the quota again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry_launches: Option<String>,
    /// Makes each image that was set aside a candidate again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry_images: Option<String>,
}

impl ControllerStatus {
    pub const NAME: &str = "tenon";
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Published {
    /// When any other field last changed. Nothing is written while all stays the same.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub changed_at: Option<Timestamp>,
    /// The `namespace/name` of the Lease that the leader renews. Unset without leader election.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lease: Option<String>,
    /// Quota, avoided offerings and prices.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cloud: Option<CloudStatus>,
    /// The kinds that cannot be watched.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failing_watches: Vec<String>,
    /// The pools that launch nothing for a while, since their launches failed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub back_offs: Vec<PoolBackOff>,
    /// `--max-hourly-spend`, in USD.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spend_cap: Option<f64>,
    /// Why pods wait, by workload and reason.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waiting_pods: Vec<Held<WaitReason>>,
    /// Why drifted nodes stay, by pool and reason.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kept_nodes: Vec<Held<String>>,
    /// The images that failed on a canary.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failed_images: Vec<FailedImage>,
    /// The requests in the spec that have been carried out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub done: Option<ControllerStatusSpec>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PoolBackOff {
    /// The pool's name.
    pub node_pool: String,
    /// When it may launch again.
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub until: Timestamp,
    /// What failed.
    pub message: String,
}

/// The pods of one workload, or the nodes of one pool, that are held up for one reason.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(bound = "")]
pub struct Held<R> {
    /// The workload as `namespace/name`, or the pool.
    pub owner: String,
    /// The cause, as one CamelCase word.
    #[schemars(with = "String")]
    pub reason: R,
    /// The cause for the first of them, for people.
    pub message: String,
    /// How many there are.
    #[schemars(with = "i64")]
    pub count: usize,
    /// The first few.
    pub names: Vec<String>,
}

impl<R: Ord + Clone> Held<R> {
    /// These bound the object at about 250 KB.
    pub const MOST_GROUPS: usize = 100;
    const MOST_NAMES: usize = 5;
    const LONGEST_MESSAGE: usize = 1024;

    /// Groups entries of a reason, an owner, a name and a message, in that order.
    pub fn group(mut entries: Vec<(R, String, &str, &str)>) -> Vec<Self> {
        entries.sort();
        let groups = entries.chunk_by(|a, b| (&a.0, &a.1) == (&b.0, &b.1));
        let held = groups.take(Self::MOST_GROUPS).map(|group| Self {
            owner: group[0].1.clone(),
            reason: group[0].0.clone(),
            message: text::shorten(group[0].3, Self::LONGEST_MESSAGE),
            count: group.len(),
            names: group.iter().take(Self::MOST_NAMES).map(|entry| entry.2.to_owned()).collect(),
        });
        held.collect()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FailedImage {
    /// The class's name.
    pub node_class: String,
    /// The ID of the image version.
    pub id: String,
    /// What went wrong.
    pub message: String,
}

/// Why a pod has no node. Where several apply, the first is the one that matters: it is nearest to giving it one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum WaitReason {
    Paused,
    WatchFailing,
    /// The API server does not let Tenon create or change its claim.
    WriteFailing,
    /// The planner or its checker has failed.
    Bug,
    /// Its pool's launches fail, or its own nodes do.
    LaunchesFailing,
    Quota,
    NoCapacity,
    SpendCap,
    Limit,
    PoolNotReady,
    /// No pool has a size that meets what it asks for.
    Constraint,
    /// It is part of a ProvisioningRequest, which gets room for all of its pods or for none.
    ProvisioningRequest,
    /// A node has room for it, and kube-scheduler has not bound it.
    HasRoom,
    OutOfScope,
    /// Its node is on its way.
    Starting,
    /// The planner has not looked at it yet. A reason of a later release is read as this too.
    #[serde(other)]
    Planning,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_are_bounded_and_the_worst_reason_comes_first() {
        let names: Vec<_> = (0..300).map(|number| format!("{number:03}")).collect();
        let starting = names.iter().map(|name| (WaitReason::Starting, name.clone(), &**name, ""));
        let at_quota = names.iter().map(|name| (WaitReason::Quota, "web".to_owned(), &**name, "full"));
        let held = Held::group(starting.chain(at_quota).collect());
        assert_eq!(
            (held.len(), held[0].reason, held[0].count, held[0].names.len()),
            (100, WaitReason::Quota, 300, 5)
        );
    }

    #[test]
    fn a_reason_of_a_later_release_is_readable() {
        assert_eq!(serde_json::from_str::<WaitReason>("\"Unheard\"").unwrap(), WaitReason::Planning);
    }
}
