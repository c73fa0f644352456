//! NodeOverlays and CapacityBuffers.

use tenon_sim::Kind;

use crate::support::*;

const GATES: &[&str] = &["--feature-gates=NodeOverlay=true,CapacityBuffer=true"];

/// Waits until an object's conditions have these reasons, and its status these replicas.
#[track_caller]
fn wait_for_status(sim: &Simulation, kind: Kind, name: &str, reasons: [&str; 2], replicas: Option<u64>) {
    sim.wait_until(&format!("{name} to be {reasons:?} with {replicas:?} replicas"), || {
        let object = sim.get(kind, name).unwrap();
        object.list("/status/conditions").iter().map(|condition| &condition["reason"]).eq(reasons)
            && object.json["status"]["replicas"].as_u64() == replicas
    });
}

#[test]
fn overlays_change_what_is_bought() {
    script(&[], |sim| {
        // The auditor holds a consolidation to Azure's prices, which an overlay is there to change.
        sim.waive_promise(7);
        let discount = json!({"priceAdjustment": "-90%", "capacity": {"x.io/key": 2}});
        let web = deployment("web", 1, "1", "1Gi");
        sim.apply([overlay("discount", LARGE, discount), pool("default", &[SMALL, LARGE]), web]);
        sim.wait_for_pods("web", 1);
        assert_eq!(sim.all(NodeClaim)[0].label(INSTANCE_TYPE), Some(SMALL), "the gate is off");

        sim.start_controller(GATES);
        sim.apply([overlay("rival", LARGE, json!({"price": "99"}))]);
        wait_for_status(sim, NodeOverlay, "discount", ["ValidationSucceeded", "Ready"], None);
        wait_for_status(sim, NodeOverlay, "rival", ["Conflict", "UnhealthyDependents"], None);
        sim.wait_for_event(normal("ConsolidationApproved").naming(LARGE));
        sim.wait_until("the replacement", || sim.vms_bought() == 2);
        let claim = sim.wait_for_claims(1).remove(0);
        assert_eq!(claim.label(INSTANCE_TYPE), Some(LARGE));
        assert_eq!(claim.annotation("karpenter.sh/price-overlay-applied"), Some("true"));

        // The node does not initialize until something advertises the resource, and none is bought meanwhile.
        sim.apply([needing(deployment("keyed", 1, "1", "1Gi"), "x.io/key")]);
        let second = sim.wait_for("a second node", || {
            sim.all(NodeClaim)
                .into_iter()
                .find(|other| other.name != claim.name && other.node_name().is_some())
        });
        assert!(second.annotation("karpenter.sh/capacity-overlay-applied").is_some());
        sim.wait(MINUTE);
        assert_eq!(sim.get(NodeClaim, &second.name).unwrap().true_since("Initialized"), None);
        advertise(sim, node_of(&second), "x.io/key", "2");
        sim.wait_for_pods("keyed", 1);
        assert_eq!(sim.vms_bought(), 3);
        assert_no_errors_logged(sim);
    });
}

#[test]
fn a_buffer_keeps_room_ahead_of_its_workload_and_gives_it_back() {
    script(GATES, |sim| {
        let of = |name| json!({"apiGroup": "apps", "kind": "Deployment", "name": name});
        let is_unusable = |name, reason| {
            wait_for_status(sim, CapacityBuffer, name, [reason, "NotReadyForProvisioning"], None)
        };
        let has_room_for = |name, pods| {
            wait_for_status(sim, CapacityBuffer, name, ["Resolved", "FitsExistingCapacity"], Some(pods))
        };
        sim.apply([
            pool("default", &[SMALL]),
            buffer_with("ahead", json!({"scalableRef": of("web"), "replicas": 1, "percentage": 100})),
            buffer_with("shaped", json!({"podTemplateRef": {"name": "shape"}, "limits": {"cpu": "2"}})),
            buffer_with("huge", json!({"scalableRef": of("web"), "replicas": 2_000_000_000})),
            buffer_with("path", json!({"scalableRef": of("web/scale"), "replicas": 1})),
        ]);
        is_unusable("ahead", "ScalableRefNotFound");
        is_unusable("shaped", "PodTemplateNotFound");
        let web = deployment("web", 0, "1200m", "1Gi");
        sim.apply([web.clone()]);
        has_room_for("ahead", 1);
        is_unusable("huge", "ResolutionFailed");
        is_unusable("path", "ResolutionFailed");
        let first = sim.wait_for_claims(1).remove(0);
        sim.wait_for_event(normal("Unconsolidatable").on(NodeClaim, &first.name).naming("default/ahead"));

        sim.start_controller(GATES);
        sim.scale("web", 2);
        has_room_for("ahead", 2);
        sim.wait_for_pods("web", 2);
        sim.wait_for_claims(4);
        assert_eq!(sim.vms_bought(), 4, "the first node outlived the restart");

        sim.apply([pod_template("shape", &web)]);
        sim.delete(CapacityBuffer, "ahead");
        sim.delete(Deployment, "web");
        has_room_for("shaped", 1);
        sim.wait_for_claims(1);
        sim.delete(CapacityBuffer, "shaped");
        sim.wait_until_empty();
        assert_no_errors_logged(sim);
    });
}
