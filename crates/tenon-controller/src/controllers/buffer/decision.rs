//! What a CapacityBuffer's status should be.

use std::{collections::HashMap, sync::Arc};

use jiff::Timestamp;
use tenon_api::{
    ACTIVE_CAPACITY, CapacityBufferStatus, Condition, Status,
    names::condition::{PROVISIONING, READY_FOR_PROVISIONING},
    text,
};
use tenon_planner::{CheckedPlan, Pod, Snapshot};
use tenon_state::{Buffer, Unresolved};

/// Why each spare pod that has no room on a running node has none, by UID.
pub type Shortfall<'a> = HashMap<&'a str, &'a str>;

const ON_ITS_WAY: &str = "nodes are being launched";

pub fn shortfall<'a>(snapshot: &Snapshot, plan: &'a CheckedPlan) -> Shortfall<'a> {
    let starting = plan.existing.iter().filter(|to| snapshot.nodes[to.node].stage.is_starting());
    let coming = starting.map(|to| &to.pods).chain(plan.new_nodes.iter().map(|node| &node.pods));
    let unplaced = plan.unplaced.iter().map(|group| (&group.pods, group.reason.as_str()));
    let groups = coming.map(|pods| (pods, ON_ITS_WAY)).chain(unplaced);
    groups.flat_map(|(pods, why)| pods.iter().map(move |pod| (pod.uid.as_str(), why))).collect()
}

/// `None` until the buffer's template has been read.
pub fn next(buffer: &Buffer, shortfall: &Shortfall, now: Timestamp) -> Option<CapacityBufferStatus> {
    let object = &buffer.object;
    let conditions = object.status.as_ref().map(|status| status.conditions.clone()).unwrap_or_default();
    let mut status = CapacityBufferStatus { conditions, ..CapacityBufferStatus::default() };
    let conditions = match buffer.resolution.as_ref()? {
        Err(Unresolved { reason, message }) => [
            Condition::new(READY_FOR_PROVISIONING, Status::False, reason, message),
            Condition::new(PROVISIONING, Status::False, "NotReadyForProvisioning", ""),
        ],
        Ok(spare) => {
            status.replicas = spare.pods.len().try_into().ok();
            status.pod_template_ref.clone_from(&object.spec.pod_template_ref);
            status.pod_template_generation = spare.template_generation;
            status.provisioning_strategy = Some(ACTIVE_CAPACITY.to_owned());
            [
                Condition::new(READY_FOR_PROVISIONING, Status::True, "Resolved", ""),
                room(&spare.pods, shortfall),
            ]
        }
    };
    for condition in conditions {
        status.conditions.set(condition, object.metadata.generation, now);
    }
    Some(status)
}

fn room(pods: &[Arc<Pod>], shortfall: &Shortfall) -> Condition {
    let short: Vec<&str> = pods.iter().filter_map(|pod| shortfall.get(pod.uid.as_str()).copied()).collect();
    if pods.is_empty() {
        Condition::new(PROVISIONING, Status::False, "BufferEmpty", "")
    } else if short.is_empty() {
        Condition::new(PROVISIONING, Status::True, "FitsExistingCapacity", "")
    } else {
        let why = short.iter().find(|why| **why != ON_ITS_WAY).unwrap_or(&ON_ITS_WAY);
        let message = format!("no room yet for {} of {}: {why}", text::count(short.len(), "pod"), pods.len());
        Condition::new(PROVISIONING, Status::False, "RequiresNewCapacity", message)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tenon_state::BufferPods;

    use super::*;
    use crate::fixtures::at;

    #[test]
    fn the_status_says_whether_every_spare_pod_has_room() {
        let pods = |uids: &[&str]| {
            let pods =
                uids.iter().map(|uid| Arc::new(Pod { uid: (*uid).into(), ..Pod::default() })).collect();
            Some(Ok(BufferPods { pods, template_generation: None }))
        };
        let cases = [
            (None, None),
            (
                Some(Err(Unresolved { reason: "PodTemplateNotFound", message: String::new() })),
                Some("NotReadyForProvisioning"),
            ),
            (pods(&[]), Some("BufferEmpty")),
            (pods(&["placed"]), Some("FitsExistingCapacity")),
            (pods(&["placed", "short"]), Some("RequiresNewCapacity")),
        ];
        for (resolution, expected) in cases {
            let object =
                Arc::new(serde_json::from_value(json!({"metadata": {}, "spec": {"replicas": 1}})).unwrap());
            let status = next(&Buffer { object, resolution }, &[("short", ON_ITS_WAY)].into(), at(0));
            assert_eq!(
                status.as_ref().map(|it| it.conditions.get(PROVISIONING).unwrap().reason.as_str()),
                expected
            );
        }
    }
}
