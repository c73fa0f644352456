//! `diff`, `plan --consolidate`, `status` and `explain` on a dump of a cluster that Karpenter runs.

use serde_json::{Value, json};
use tenon_api::NodePool;

use crate::{
    cli::{Folder, assert_has, each},
    harness::objects::{With, requirement},
};

const IMAGE: &str = "/CommunityGalleries/g/images/base";

fn pool() -> Value {
    let class = json!({"group": "karpenter.azure.com", "kind": "AKSNodeClass", "name": "aks"});
    let template =
        json!({"metadata": {"labels": {"team": "a"}}, "spec": {"nodeClassRef": class, "requirements": []}});
    json!({"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": "main"}, "spec": {"template": template}})
}

fn class(spec: Value) -> Value {
    json!({"apiVersion": "karpenter.azure.com/v1beta1", "kind": "AKSNodeClass", "metadata": {"name": "aks"}, "spec": spec})
}

fn pod(name: &str, node: &str, cpu: u32) -> Value {
    let refused = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
    json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "uid": name, "labels": {"app": name}},
        "spec": {"nodeName": node, "containers": [{"name": "c", "resources": {"requests": {"cpu": cpu}}}]},
        "status": if node.is_empty() { json!({"conditions": [refused]}) } else { json!({"phase": "Running"}) },
    })
}

/// A large Node and its claim.
fn machine(pool: &Value, name: &str) -> [Value; 2] {
    let pool: NodePool = serde_json::from_value(pool.clone()).unwrap();
    let labels = json!({
        "karpenter.sh/nodepool": "main", "team": "a", "node.kubernetes.io/instance-type": "large",
        "topology.kubernetes.io/zone": "eastus-1", "karpenter.sh/capacity-type": "on-demand",
    });
    let annotations = json!({"karpenter.sh/nodepool-hash": pool.template_hash(), "karpenter.sh/nodepool-hash-version": "v3"});
    let metadata = json!({"name": name, "labels": labels, "annotations": annotations});
    let initialized =
        json!({"type": "Initialized", "status": "True", "lastTransitionTime": "2026-01-01T00:00:00Z"});
    let status = json!({"providerID": name, "nodeName": name, "imageID": format!("{IMAGE}/versions/1.0.0"), "conditions": [initialized]});
    let room = json!({"allocatable": {"cpu": 8, "memory": "32Gi", "pods": 110}});
    [
        json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": {"providerID": name}, "status": room}),
        json!({"apiVersion": "karpenter.sh/v1", "kind": "NodeClaim", "metadata": metadata, "spec": pool.spec.template.spec, "status": status}),
    ]
}

/// `n-9` runs 1 CPU, and `n-23` runs 8 CPU that a PodDisruptionBudget holds.
fn objects(pool: &Value) -> Vec<Value> {
    let budget = json!({
        "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "db"},
        "spec": {"selector": {"matchLabels": {"app": "db"}}}, "status": {"disruptionsAllowed": 0},
    });
    let class = class(json!({"osDiskSizeGB": 128, "imageFamily": "Ubuntu"}));
    let rest = vec![pool.clone(), class, budget, pod("web", "n-9", 1), pod("db", "n-23", 8)];
    [machine(pool, "n-23").to_vec(), machine(pool, "n-9").to_vec(), rest].concat()
}

fn dump(objects: Vec<Value>) -> Folder {
    Folder::with(&[("dump.json", &json!({"apiVersion": "v1", "items": objects, "kind": "List"}).to_string())])
}

fn diff(folder: &Folder, change: &Value) -> crate::cli::Run {
    folder.write("change.json", change.to_string());
    folder.tenon("diff -f change.json --dump dump.json --catalog catalog.json -o json")
}

#[test]
fn diff_says_which_nodes_drift_why_and_at_what_cost() {
    let folder = dump(objects(&pool()));
    let found = diff(&folder, &pool().with("spec.template.metadata.labels.team", json!("b"))).json(0);
    assert_eq!(each(&found["drifted"], "node"), json!(["n-9", "n-23"]));
    assert_eq!(found["drifted"][0]["message"], "spec.template.metadata.labels.team: a → b");
    assert_eq!(
        (&found["blocked"][0]["node"], &found["blocked"][0]["reason"]),
        (&json!("n-23"), &json!("PodDisruptionBudget"))
    );
    assert_eq!([&found["podsMoved"], &found["hourlyCostBefore"], &found["hourlyCostAfter"]], [2.0, 0.6, 0.4]);

    let only_small = json!([requirement("node.kubernetes.io/instance-type", &["small"])]);
    let found = diff(&folder, &pool().with("spec.template.spec.requirements", only_small)).json(0);
    assert_eq!(each(&found["drifted"], "reason"), json!(["RequirementsDrifted", "RequirementsDrifted"]));
    assert_eq!((&found["blocked"][0]["reason"], &found["podsMoved"]), (&json!("NoReplacement"), &json!(1)));

    for harmless in [pool().with("spec.weight", json!(5)), class(json!({"tags": {"a": "b"}}))] {
        assert_eq!(diff(&folder, &harmless).json(0)["drifted"], json!([]));
    }
    for (spec, change) in
        [(json!({"maxPods": 50}), "maxPods: default → 50"), (json!({"fipsMode": "FIPS"}), "spec.fipsMode")]
    {
        assert_has(&diff(&folder, &class(spec)).json(0)["drifted"][0]["message"], change);
    }
    let other_kind = pool().with("spec.template.spec.nodeClassRef.kind", json!("AzureNodeClass"));
    assert_has(diff(&folder, &other_kind).error(), "cannot change");
}

fn own_class() -> Value {
    let spec = json!({"bootstrap": {"mode": "Kubeadm"}, "images": [{"id": IMAGE}]});
    class(spec).with("apiVersion", json!("tenon.dev/v1alpha1")).with("kind", json!("AzureNodeClass"))
}

fn own_pool(class: &str) -> Value {
    let reference = json!({"group": "tenon.dev", "kind": "AzureNodeClass", "name": class});
    pool().with("spec.template.spec.nodeClassRef", reference)
}

#[test]
fn diff_fails_on_a_change_that_leaves_a_class_or_a_pool_not_ready() {
    let named = |object: Value, name: &str| object.with("metadata.name", json!(name));
    let not_ready = json!([{
        "type": "Ready", "status": "False", "reason": "ImageNotFound", "message": "no-such-image",
        "lastTransitionTime": "2026-01-01T00:00:00Z",
    }]);
    let failed = named(own_class(), "failed").with("status.conditions", not_ready);
    let more = vec![
        own_class().with("status.kubernetesVersion", json!("1.35.2")),
        named(own_class(), "deleted").with("metadata.deletionTimestamp", json!("2026-01-01T00:00:00Z")),
        failed.clone(),
        named(own_pool("failed"), "stuck"),
    ];
    let folder = dump([objects(&own_pool("aks")), more].concat());
    let changed = |field: &str, value| own_class().with(&format!("spec.{field}"), value);
    // As `kubectl get -o yaml` prints it.
    let exported = own_pool("aks").with("metadata.uid", json!("u"));
    let template = json!({"mode": "Custom", "custom": {"template": "{{ tokn }}"}});
    let both = ["AzureNodeClass aks", "NodePool main"].as_slice();
    for (change, objects, cause) in [
        (changed("bootstrap.mode", json!("AKS")), both, "kubeletIdentity"),
        (changed("bootstrap", template), both, "bootstrap.custom.template"),
        (changed("tags", json!({"team": "a", "Team": "b"})), both, "tags"),
        (changed("kubernetesVersion", json!("1.36.0")), both, "1.35.2"),
        (named(own_class(), "failed"), &["AzureNodeClass failed", "NodePool stuck"], "no-such-image"),
        (own_pool("typo"), &["NodePool main"], "AzureNodeClass typo"),
        (named(own_pool("typo"), "new"), &["NodePool new"], "AzureNodeClass typo"),
        (own_pool("failed"), &["NodePool main"], "no-such-image"),
        (own_pool("deleted"), &["NodePool main"], "being deleted"),
        (exported.with("spec.limits.cpu", json!(-1)), &["NodePool main"], "spec.limits.cpu"),
    ] {
        let run = diff(&folder, &change);
        assert_eq!(run.text(1), "");
        let listed = run.stderr.lines().skip(1).map(|line| line.trim().split_once(':').unwrap().0);
        assert_eq!(listed.collect::<Vec<_>>(), objects, "{}", run.stderr);
        assert_has(&run.stderr, cause);
    }

    // What is broken already fails no other change, nor the one that may repair it.
    for change in [
        changed("kubernetesVersion", json!("1.34.0")),
        failed.with("spec.imageVersion", json!("2.0.0")),
        json!([named(own_class(), "new"), own_pool("new")]),
    ] {
        diff(&folder, &change).json(0);
    }
    let without_classes = dump(objects(&own_pool("aks")));
    diff(&without_classes, &named(own_pool("aks"), "new")).json(0);
}

#[test]
fn diff_foresees_the_images_of_tenons_own_class() {
    let own = |version: &str| own_class().with("spec.imageVersion", json!(version));
    let folder = dump([objects(&own_pool("aks")), vec![own("1.0.0")]].concat());
    assert_eq!(diff(&folder, &own("1.0.0")).json(0)["drifted"], json!([]));
    assert_eq!(
        diff(&folder, &own("1.1.0")).json(0)["drifted"][0]["message"],
        "image: base 1.0.0 → base 1.1.0"
    );
}

#[test]
fn consolidation_is_priced_with_or_without_the_claims() {
    for left_out in ["", "NodeClaim"] {
        let folder = dump(objects(&pool()).into_iter().filter(|object| object["kind"] != left_out).collect());
        let found = folder.tenon("plan --consolidate -f dump.json --catalog catalog.json -o json").json(0);
        assert_eq!(
            (each(&found["removed"], "name"), each(&found["added"], "instanceType")),
            (json!(["n-9"]), json!(["small"]))
        );
        assert_eq!(
            [&found["hourlyCostBefore"], &found["hourlyCostAfter"], &found["monthlySavings"]],
            [0.6, 0.4, 146.0]
        );
        assert_eq!(
            found["kept"][0]["message"],
            "PodDisruptionBudget default/db allows no eviction of pod default/db"
        );
    }
    let folder = dump(objects(&pool()).into_iter().filter(|object| object["kind"] != "Pod").collect());
    assert_has(folder.tenon("plan --consolidate -f dump.json").error(), "has no Pods");
}

#[test]
fn status_lists_nodes_in_natural_order_and_shows_the_pause() {
    let paused = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "kube-system", "annotations": {"tenon.dev/pause": "all"}}});
    let folder = dump([objects(&pool()), vec![paused, pod("late", "", 1)]].concat());
    let found = folder.tenon("status --dump dump.json --catalog catalog.json -o json").json(0);
    assert_eq!(each(&found["nodes"], "name"), json!(["n-9", "n-23"]));
    assert_eq!([&found["pause"], &found["nodePools"][0]["requests"]["cpu"]], ["all", "9"]);
    assert_eq!([&found["hourlyCost"], &found["pendingPods"]], [0.6, 1.0]);

    assert_eq!(folder.tenon("status --dump dump.json -n shop -o json").json(0)["pendingPods"], 0);

    let table = folder.tenon("status --dump dump.json --catalog catalog.json");
    assert!(table.text(0).starts_with("Paused: Tenon launches, evicts and deletes nothing"));
    assert_has(table.text(0), "████████ 100%");
}

#[test]
fn explain_gives_the_reason_that_applies() {
    let [node, claim] = machine(&pool(), "n-5");
    let leaving = claim.with("metadata.deletionTimestamp", json!("2026-01-01T00:00:00Z"));
    let protected =
        pod("job", "n-5", 1).with("metadata.annotations", json!({"karpenter.sh/do-not-disrupt": "true"}));
    let untried = pod("gated", "", 1).with("status", json!({}));
    let more = vec![node, leaving, protected, untried, pod("huge", "", 130), pod("large", "", 8)];
    let folder = dump([objects(&pool()), more].concat());
    for (subject, reason) in [
        ("pod huge", "needs 130 CPU"),
        ("pod default/large", "NodePool main can buy large"),
        ("pod gated", "has not marked it Unschedulable"),
        ("po db", "PodDisruptionBudget db allows no eviction now"),
        ("node n-23", "It stays: PodDisruptionBudget default/db"),
        ("NodeClaim n-5", "pod default/job: it has the annotation karpenter.sh/do-not-disrupt"),
        ("node/n-23", "It stays: PodDisruptionBudget default/db"),
        ("Pod/default/large", "NodePool main can buy large"),
        ("nodepool.karpenter.sh/main", "NodePool main has 3 nodes"),
        ("nodepool main", "10% for any reason: 1 node at once"),
    ] {
        assert_has(
            folder.tenon(&format!("explain {subject} --dump dump.json --catalog catalog.json")).text(0),
            reason,
        );
    }
    for misuse in ["node", "node/", "node/n-9 n-23", "service/web"] {
        assert_eq!(folder.tenon(&format!("explain {misuse} --dump dump.json")).text(2), "");
    }
    assert_eq!(
        folder.tenon("explain pod db -n shop --dump dump.json").error(),
        "there is no pod shop/db, or it has finished"
    );
}
