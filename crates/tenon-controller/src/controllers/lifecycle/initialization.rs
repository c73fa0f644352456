//! What a registered node lacks before it can run the pods that it was bought for.

use tenon_api::{NodeClaim, Resources, names::annotation};
use tenon_planner::devices::Devices;
use tenon_state::NodeInfo;

/// The reason and message of what the node still lacks.
pub fn obstacle(claim: &NodeClaim, node: &NodeInfo, devices: &Devices) -> Option<(&'static str, String)> {
    if !node.is_ready() {
        return Some(("NodeNotReady", "the Node is not Ready".to_owned()));
    }
    let startup_taints = claim.spec.node.startup_taints();
    if let Some(taint) =
        node.taints.iter().find(|taint| startup_taints.iter().any(|own| own.same_slot(taint)))
    {
        return Some(("StartupTaintsExist", format!("the startup taint {taint} is still there")));
    }
    if let Some(taint) = node.taints.iter().find(|taint| taint.is_ephemeral()) {
        return Some(("KnownEphemeralTaintsExist", format!("the taint {taint} is still there")));
    }
    let (inventory, mut allocatable) = (devices.on_node(&node.name), node.allocatable.clone());
    let mut drivers = claim.annotation(annotation::DRA_DRIVERS).into_iter().flat_map(|list| list.split(','));
    if let Some(driver) = drivers.find(|driver| !inventory.drivers().contains(driver)) {
        return Some((
            "DRADriverPoolsNotPublished",
            format!("the DRA driver {driver} has not published the node's devices"),
        ));
    }
    devices.add_extended_resources(&inventory, &mut allocatable);
    let requests = Resources::from(&claim.spec.resources.as_ref()?.requests);
    let (missing, _) = requests.iter().find(|(name, _)| allocatable.get(name) == 0)?;
    Some(("ResourceNotRegistered", format!("the Node does not advertise {missing}")))
}

#[cfg(test)]
mod tests {
    use tenon_api::{Effect, ResourceRequests, Taint};

    use super::*;
    use crate::fixtures::{claim, node};

    #[test]
    fn a_node_must_be_ready_without_its_startup_taints_and_with_its_devices() {
        let taint = |key: &str| Taint::new(key, "", Effect::NoSchedule);
        let cases = [
            (true, "user", "cpu", None),
            (false, "user", "cpu", Some("NodeNotReady")),
            (true, "startup", "cpu", Some("StartupTaintsExist")),
            (true, "node.kubernetes.io/not-ready", "cpu", Some("KnownEphemeralTaintsExist")),
            (true, "node.cilium.io/agent-not-ready", "cpu", Some("KnownEphemeralTaintsExist")),
            (true, "user", "nvidia.com/gpu", Some("ResourceNotRegistered")),
        ];
        for (is_ready, key, resource, expected) in cases {
            let mut claim = claim("a");
            claim.spec.node.startup_taints = Some(vec![taint("startup")]);
            claim.spec.resources =
                Some(ResourceRequests { requests: Resources::default().with(resource, 1).to_list() });
            let node = NodeInfo { taints: vec![taint(key)], ..node("a", is_ready).try_into().unwrap() };
            assert_eq!(obstacle(&claim, &node, &Devices::default()).map(|(reason, _)| reason), expected);
        }
    }
}
