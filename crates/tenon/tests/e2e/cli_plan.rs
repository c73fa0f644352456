//! `tenon plan` on manifests and dumps.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::cli::{Folder, Run, assert_has, each, workload};

pub const POOL: &str = "---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata: {name: main}
spec:
  template:
    spec:
      nodeClassRef: {group: karpenter.azure.com, kind: AKSNodeClass, name: aks}
      requirements:
      - {key: karpenter.azure.com/sku-family, operator: In, values: [D]}
";

pub fn plan(input: &str) -> Run {
    Folder::with(&[("in.yaml", input)]).tenon("plan -f in.yaml --catalog catalog.json -o json")
}

/// The pods of each workload on the nodes of a list.
pub fn placed(nodes: &Value) -> Value {
    let mut counts = BTreeMap::<&str, u64>::new();
    for pods in nodes.as_array().unwrap().iter().flat_map(|node| node["pods"].as_array().unwrap()) {
        *counts.entry(pods["workload"].as_str().unwrap()).or_default() += pods["count"].as_u64().unwrap();
    }
    json!(counts)
}

fn pod(name: &str, owner: Option<(&str, &str)>, node: &str, phase: &str) -> Value {
    let owners: Vec<_> =
        owner.iter().map(|(kind, name)| json!({"kind": kind, "name": name, "controller": true})).collect();
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"name": name, "uid": name, "labels": {"pod-template-hash": "abc"}, "ownerReferences": owners},
        "spec": {"nodeName": node, "containers": [{"name": "main", "resources": {"requests": {"cpu": 1}}}]},
        "status": {"phase": phase},
    })
}

#[test]
fn the_cheapest_nodes_hold_the_pods_and_their_daemon_sets() {
    let web = workload("Deployment", "web", "replicas: 8", "1");
    let found = plan(&(POOL.to_owned() + &web)).json(0);
    let node = &found["nodeClaims"][0];
    assert_eq!(
        [&node["name"], &node["nodePool"], &node["instanceType"], &node["capacityType"]],
        ["main-1", "main", "large", "on-demand"]
    );
    assert_eq!(
        (&node["price"], &node["pods"]),
        (&json!(0.3), &json!([{"workload": "default/web", "count": 8}]))
    );
    assert_eq!([&found["hourlyCost"], &found["monthlyCost"]], [0.3, 219.0]);

    let found = plan(&(web + &workload("DaemonSet", "logs", "", "100m"))).json(0);
    assert_eq!(
        (&found["hourlyCost"], placed(&found["nodeClaims"])),
        (&json!(0.4), json!({"default/web": 8}))
    );
    assert_has(&found["notes"], "Assumed a general-purpose NodePool");
}

#[test]
fn each_kind_of_workload_has_its_own_count() {
    let input = [
        workload("Deployment", "one", "", "0.1"),
        workload("Deployment", "none", "replicas: 0", "1e-1"),
        workload("ReplicaSet", "set", "replicas: 9", "100m"),
        workload("ReplicaSet", "set", "replicas: 2.0", "'.1'"),
        workload("StatefulSet", "db", "replicas: 3", "100000u"),
        workload("Job", "batch", "parallelism: 9\n  completions: 4", "100m"),
        workload("Job", "held", "suspend: true", "100m"),
        "---\n{apiVersion: v1, kind: Service, metadata: {name: one}}\n".to_owned(),
        "---\n{apiVersion: container.cnrm.cloud.google.com/v1, kind: NodePool}\n".to_owned(),
    ];
    let found = plan(&input.concat()).json(0);
    assert_eq!(
        placed(&found["nodeClaims"]),
        json!({"default/one": 1, "default/set": 2, "default/db": 3, "default/batch": 4})
    );
    assert_eq!(found["nodeClaims"][0]["requests"]["cpu"], "1");
    assert_has(&found["notes"], "Skipped other kinds: NodePool (1), Service (1).");
}

#[test]
fn volume_claim_templates_take_disk_slots() {
    let spec = "replicas: 5\n  volumeClaimTemplates: [{metadata: {name: data}}]";
    let found = plan(&workload("StatefulSet", "db", spec, "10m")).json(0);
    assert_eq!(each(&found["nodeClaims"], "instanceType"), json!(["small", "small", "small"]));
}

#[test]
fn a_dump_is_planned_once_and_fills_its_nodes_first() {
    let web = Some(("ReplicaSet", "web-abc"));
    let items = json!([
        {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "old"}, "status": {"allocatable": {"cpu": 3, "pods": 9}}},
        pod("web-abc-1", web, "old", "Running"),
        pod("web-abc-2", web, "", "Pending"),
        pod("web-abc-3", web, "old", "Failed"),
        pod("db-1", Some(("StatefulSet", "db")), "old", "Running"),
        pod("bare", None, "", "Pending"),
    ]);
    let set = workload("ReplicaSet", "web-abc", "replicas: 3", "1");
    let set =
        set.replace("{name: web-abc}", "{name: web-abc, ownerReferences: [{kind: Deployment, name: web}]}");
    let workloads = workload("Deployment", "web", "replicas: 3", "1")
        + &workload("StatefulSet", "db", "replicas: 2", "1");
    let found = plan(&format!("{}\n{set}{workloads}", json!({"items": items, "kind": "List"}))).json(0);

    assert_eq!(each(&found["existingNodes"], "name"), json!(["old"]));
    assert_eq!(found["existingNodes"][0]["pods"][0]["count"], 1);
    let all = [&found["existingNodes"], &found["nodeClaims"]]
        .map(|nodes| nodes.as_array().unwrap().clone())
        .concat();
    assert_eq!(placed(&all.into()), json!({"default/web": 2, "default/db": 1, "default/bare": 1}));
    assert_eq!(found["hourlyCost"], 0.2);
}

#[test]
fn running_pods_without_their_nodes_are_planned_afresh() {
    let found = plan(&pod("bare", None, "gone", "Running").to_string()).json(0);
    assert_eq!(placed(&found["nodeClaims"]), json!({"default/bare": 1}));
}

#[test]
fn pods_that_fit_nowhere_get_a_reason_and_status_3() {
    let input = POOL.to_owned()
        + &workload("Job", "train", "parallelism: 2", "130")
        + &workload("Job", "fine", "", "1");
    let found = plan(&input).json(3);
    assert_eq!(each(&found["unschedulable"], "workload"), json!(["default/train"]));
    assert_eq!((&found["unschedulable"][0]["count"], &found["hourlyCost"]), (&json!(2), &json!(0.1)));
    assert_has(&found["unschedulable"][0]["reason"], "needs 130 CPU");
}

#[test]
fn folders_and_standard_input_are_read_and_the_table_is_harmless() {
    let folder = Folder::with(&[
        ("app/deep/web.YML", &workload("Deployment", "\"web\\e[2J\"", "", "1")),
        ("app/values.yaml", "replicas: 3"),
        ("app/README.md", "not: [yaml"),
        ("stdin", &workload("Job", "batch", "", "1")),
    ]);
    let run = folder.tenon("plan -f app - -n shop --catalog catalog.json");
    assert_has(run.text(0), "shop/batch, shop/web\\u{1b}[2J");
    assert_has(run.text(0), "1 new node for 2 pods: $0.100 an hour, $73.00 a month.");
    assert!(!run.stdout.contains('\x1b'));
    assert_eq!(
        run.stderr,
        "warning: app/values.yaml:1: skipped a document that is not a Kubernetes object\n"
    );
}

#[test]
fn a_class_shapes_the_built_in_sizes() {
    let class = "---\n{apiVersion: karpenter.azure.com/v1beta1, kind: AKSNodeClass, metadata: {name: aks}, spec: {maxPods: 10}}\n";
    let input = POOL.to_owned() + class + &workload("Deployment", "web", "replicas: 25", "1m");
    let found =
        Folder::with(&[("in.yaml", &input)]).tenon("plan -f in.yaml --location westeurope -o json").json(0);
    assert_eq!(found["nodeClaims"].as_array().unwrap().len(), 3);
    assert_has(&found["nodeClaims"][0]["zone"], "westeurope-");
    assert_has(&found["notes"], "list prices");
}

#[test]
fn bad_input_gets_its_file_line_and_cause() {
    let web = |spec, cpu| workload("Deployment", "web", spec, cpu);
    let cases = [
        (POOL.to_owned() + "  limit: {cpu: 10}\n", "in.yaml:11: NodePool main: spec.limit: unknown field"),
        (
            POOL.replace("requirements", "requirments"),
            "in.yaml:9: NodePool main: spec.template.spec.requirments: unknown field",
        ),
        (
            POOL.replace("[D]", "[4]"),
            "in.yaml:10: NodePool main: spec.template.spec.requirements[0].values[0]: invalid type: integer `4`, expected a string; put it in quotes",
        ),
        (
            POOL.replace("sku-family", "sku-famly"),
            "in.yaml:10: NodePool main: spec.template.spec.requirements[0].key: the label",
        ),
        (POOL.replace("/v1", "/v1beta1"), "in.yaml:2: NodePool main: apiVersion: must be karpenter.sh/v1"),
        (
            POOL.to_owned() + &web("", "2 cores"),
            "in.yaml:23: Deployment web: spec.template.spec.containers[0].resources.requests.cpu: \"2 cores\" is not a quantity",
        ),
        (
            web("", "-1"),
            "in.yaml:13: Deployment web: spec.template.spec.containers[0].resources.requests.cpu: -1 is negative",
        ),
        (web("replicas: -1", "1"), "in.yaml:6: Deployment web: spec.replicas: -1 is negative"),
        (
            web("replicas: 2000000000", "1"),
            "in.yaml:6: Deployment web: spec.replicas: 2000000000 takes the input past the limit of 1,000,000 replicas",
        ),
        (
            web("", "1").replace("containers", "container"),
            "in.yaml:9: Deployment web: spec.template.spec.containers: needs at least one container",
        ),
        (web("", "1").replace("kind: Deployment\n", ""), "in.yaml:2: object web: kind: must name a kind"),
        (
            POOL.replace("NodePool", "NodePol"),
            "in.yaml:3: NodePol main: kind: is not one of karpenter.sh/v1: NodePool, NodeClaim",
        ),
        ("{\"a\": ".repeat(1000), "in.yaml:1: nested deeper than the limit of 128 levels"),
        ("{a: ".repeat(1000), "in.yaml:1: nested deeper than the limit of 128 levels"),
        ("- ".repeat(1000), "in.yaml:1: nested deeper than the limit of 128 levels"),
        ("just words".to_owned(), "in.yaml:1: not a Kubernetes object"),
        ("# nothing\n".to_owned(), "in.yaml: found no Kubernetes object"),
    ];
    for (input, expected) in cases {
        assert_has(plan(&input).error(), expected);
    }
    let folder =
        Folder::with(&[("in.yaml", POOL), ("bad.json", "{\"instanceTypes\": [\n{\"name\": \"a\"}]}")]);
    assert_has(folder.tenon("plan -f absent.yaml").error(), "absent.yaml: No such file");
    assert_eq!(
        folder.tenon("plan -f in.yaml --catalog bad.json").error(),
        "bad.json:2: catalog: instanceTypes[0]: missing field `capacity`"
    );
    assert_eq!([folder.tenon("plan").code, folder.tenon("plan -f in.yaml -o xml").code], [Some(2); 2]);
}

#[test]
fn a_misspelt_field_in_a_workload_is_a_warning() {
    let run = plan(&workload("Deployment", "web", "replica: 3", "1"));
    assert_eq!(placed(&run.json(0)["nodeClaims"]), json!({"default/web": 1}));
    assert_eq!(run.stderr, "warning: in.yaml:6: Deployment web: spec.replica: unknown field, ignored\n");
}
