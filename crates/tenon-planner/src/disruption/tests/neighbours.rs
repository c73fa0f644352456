//! Moving pods that are tied to other pods or to a volume.

use tenon_api::{Operator, Requirement};

use super::*;
use crate::{
    DiskType,
    pod::{AffinityTerm, Selector},
};

fn on_host_of(app: &str, weight: Option<i32>) -> AffinityTerm {
    AffinityTerm {
        topology_key: label::HOSTNAME.into(),
        selector: Selector(Some(vec![Requirement::equals("app", app)])),
        namespaces: vec!["default".into()],
        weight,
        ..AffinityTerm::default()
    }
}

/// A pod whose claim is bound to a volume with this spec.
fn with_volume(cluster: &mut Cluster, spec: Value) -> Pod {
    let storage = Arc::make_mut(&mut cluster.snapshot.storage);
    storage.set_volume("pv", Some(&serde_json::from_value(json!({"spec": spec})).unwrap()));
    storage.set_claim(
        "default/data",
        Some(&serde_json::from_value(json!({"spec": {"volumeName": "pv"}})).unwrap()),
    );
    Pod { volume_claims: vec!["data".into()], ..pod("db", 1) }
}

#[test]
fn a_preference_holds_a_node_only_while_it_is_met() {
    let shy = || reshaped(pod("web", 1), |shape| shape.anti_affinities.push(on_host_of("web", Some(1))));
    let mut together = Cluster::new();
    together.add("a", "d4", [shy(), shy()]);
    assert_eq!(together.commands(), ["Underutilized: a → d2"]);

    let mut apart = Cluster::new();
    ["a", "b"].iter().for_each(|name| apart.add(name, "d2", [shy()]));
    assert_eq!(apart.commands(), [""; 0]);

    let mut mixed = Cluster::new();
    mixed.add("a", "d2", [shy(), shy()]);
    mixed.add("b", "d8", [shy(), pod("other", 5)]);
    mixed.node("b").do_not_disrupt = true;
    assert_eq!(mixed.commands(), [""; 0], "the pair does not join the replica that is alone");
}

#[test]
fn pods_that_share_a_host_move_together() {
    let follower = || reshaped(pod("web", 1), |shape| shape.affinities.push(on_host_of("cache", None)));
    for (spare, expected) in [(2, "Drifted: a"), (1, "Drifted: a → d2")] {
        let mut cluster = Cluster::new();
        cluster.add("a", "d2", [pod("cache", 1), follower()]);
        cluster.add("b", "d8", [pod("other", 8 - spare)]);
        cluster.node("b").do_not_disrupt = true;
        cluster.drift("a", crate::drift::reason::NODE_POOL);
        assert_eq!(cluster.commands(), [expected]);
    }
}

#[test]
fn a_volume_that_is_a_folder_of_the_node_keeps_it() {
    let mut cluster = Cluster::new();
    let db = with_volume(&mut cluster, json!({"hostPath": {"path": "/data"}}));
    cluster.add("a", "d8", [db]);
    assert_eq!(cluster.kept("a"), KeepReason::LocalVolume("default/data".into()));
}

#[test]
fn a_pod_is_not_moved_for_a_saving_while_a_node_that_cannot_attach_its_disk_has_room() {
    let mut cluster = Cluster::new();
    let csi =
        json!({"driver": "disk.csi.azure.com", "volumeHandle": "h", "volumeAttributes": {"skuName": "Fast"}});
    let db = with_volume(&mut cluster, json!({"csi": csi}));
    let need = (Requirement::new(label::INSTANCE_TYPE, Operator::NotIn, ["d4"]), "another size");
    cluster.snapshot.disk_types = [DiskType { name: "Fast", needs: vec![need] }].into();
    cluster.add("a", "d8", [db]);
    assert_eq!(cluster.commands(), ["Underutilized: a → d2"]);
    cluster.add("b", "d4", [pod("other", 3)]);
    cluster.node("b").do_not_disrupt = true;
    assert!(matches!(cluster.kept("a"), KeepReason::UnattachableDisk { node, .. } if node == "b"));
}
