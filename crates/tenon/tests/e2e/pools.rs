//! The CRDs' rules, and the pools that get past them.

use serde_json::{Value, json};
use tenon_api::{Status, names::condition};

use crate::harness::{Cluster, objects::*, wait_for};

fn requiring(requirement: Value) -> Value {
    pool("bad", &[]).with("spec.template.spec.requirements", json!([requirement]))
}

#[tokio::test]
async fn a_bad_pool_is_refused_or_not_ready_by_field_and_others_keep_working() {
    let cluster = Cluster::start().await;
    let bad = || pool("bad", &[]);
    let bad_overlay = |spec| overlay("bad", LARGE, spec);
    let refused = [
        (bad().with("spec.weight", json!(101)), "spec.weight"),
        (bad().with("spec.limits", json!({"cpu": "lots"})), "spec.limits.cpu"),
        (bad().with("spec.template.spec.expireAfter", json!("30d")), "spec.template.spec.expireAfter"),
        (bad().with("spec.template.spec.nodeClassRef.name", json!("")), "nodeClassRef.name"),
        (
            bad().with("spec.template.metadata.labels", json!({"karpenter.sh/nodepool": "x"})),
            "metadata.labels",
        ),
        (
            bad().with("spec.disruption.budgets", json!([{"nodes": "1", "schedule": "@daily"}])),
            "spec.disruption.budgets",
        ),
        (bad().with("spec.disruption.budgets", json!([{"nodes": "101%"}])), "budgets[0].nodes"),
        (bad().with("spec.replicas", json!(1)).with("spec.weight", json!(1)), "'weight'"),
        (bad().with("spec.replicas", json!(1)).with("spec.limits", json!({"cpu": 1})), "'limits.nodes'"),
        (requiring(json!({"key": "a", "operator": "In"})), "requirements"),
        (requiring(json!({"key": "a", "operator": "Gt", "values": ["-1"]})), "requirements"),
        (requiring(json!({"key": "a", "operator": "In", "values": ["b"], "minValues": 2})), "minValues"),
        (requiring(requirement("kubernetes.io/hostname", &["a"])), "requirements[0].key"),
        (requiring(requirement("karpenter.sh/nodepool", &["a"])), "requirements"),
        (bad_overlay(json!({"price": "1", "priceAdjustment": "+1"})), "cannot set both"),
        (bad_overlay(json!({"priceAdjustment": "-101%"})), "spec.priceAdjustment"),
        (bad_overlay(json!({"priceAdjustment": "10%"})), "spec.priceAdjustment"),
        (bad_overlay(json!({"capacity": {"cpu": "1"}})), "cannot set cpu"),
        (bad_overlay(json!({"weight": 10001})), "spec.weight"),
        (buffer_with("bad", json!({"podTemplateRef": {"name": "shape"}})), "needs 'replicas'"),
        (buffer("web", 1).with("spec.podTemplateRef.name", json!("shape")), "cannot set both"),
    ];
    for (object, field) in refused {
        let output = cluster.try_create(&[object]);
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && error.contains(field), "{field}: {error}");
    }

    let taints =
        json!([{"key": "a", "effect": "NoSchedule"}, {"key": "a", "value": "b", "effect": "NoSchedule"}]);
    let not_ready = [
        ("twice", "spec.template.spec.taints", taints, "spec.template.spec.taints[1]"),
        (
            "cron",
            "spec.disruption.budgets",
            json!([{"schedule": "a b c d e", "duration": "1h"}]),
            "budgets[0]",
        ),
        ("classless", "spec.template.spec.nodeClassRef.name", json!("absent"), "nodeClassRef"),
        (
            "arch",
            "spec.template.spec.requirements",
            json!([requirement("kubernetes.io/arch", &["z80"])]),
            "requirements[0]",
        ),
    ];
    for (name, path, value, field) in not_ready {
        cluster.create(&[pool(name, &[]).with(path, value).with("spec.weight", json!(100))]);
        wait_for(&format!("pool {name} to name {field}"), async || {
            let ready = cluster.pool(name).await.conditions().get(condition::READY).cloned();
            ready
                .clone()
                .filter(|ready| ready.status == Status::False && ready.message.contains(field))
                .ok_or(ready)
        })
        .await;
    }

    // A bad budget stops only disruption, so this pool would still launch.
    cluster.run("delete nodepool cron");
    let mut plain = pool("plain", &[]);
    plain["spec"].as_object_mut().unwrap().remove("disruption");
    cluster.create(&[plain.clone(), deployment("web", 1, "1", "1Gi")]);
    cluster.wait_for_pods("web", 1).await;
    let claim = cluster.wait_for_claims(1).await.remove(0);
    assert_eq!(claim.pool(), Some("plain"));
    let defaults = "{.spec.template.spec.expireAfter},{.spec.disruption.consolidateAfter},{.spec.disruption.budgets[0].nodes}";
    assert_eq!(cluster.run(&format!("get nodepool plain -o jsonpath={defaults}")), "720h,0s,10%");

    let mut longer = serde_json::to_value(&claim).unwrap().with("spec.expireAfter", json!("Never"));
    longer["metadata"] = json!({"name": claim.name()});
    let changes = [
        (longer, "spec is immutable"),
        (plain.clone().with("spec.template.spec.nodeClassRef.kind", json!("Other")), "kind is immutable"),
        (plain.with("spec.replicas", json!(1)), "static"),
    ];
    for (object, rule) in changes {
        let error = String::from_utf8(cluster.try_create(&[object]).stderr).unwrap();
        assert!(error.contains(rule), "{rule}: {error}");
    }
    cluster.assert_no_errors_logged();
}
