//! `tenon plan` on what people keep in a repository, and on their mistakes.

use serde_json::{Value, json};

use crate::{
    cli::{Folder, assert_has, each, workload},
    cli_plan::{POOL, placed, plan},
    harness::objects::{With, daemon_set, deployment, pool, requirement, stateful_set},
};

/// Plans on the built-in sizes.
fn plan_objects(objects: &[Value], status: i32) -> Value {
    Folder::with(&[("in.json", &json!(objects).to_string())]).tenon("plan -f in.json -o json").json(status)
}

fn object(api_version: &str, kind: &str, name: &str, fields: Value) -> Value {
    fields.with("apiVersion", json!(api_version)).with("kind", json!(kind)).with("metadata.name", json!(name))
}

fn pool_requiring(requirements: &[Value]) -> Value {
    pool("main", &[]).with("spec.template.spec.requirements", json!(requirements))
}

#[test]
fn every_kind_that_makes_pods_is_in_the_cost_or_is_named() {
    let template = deployment("any", 1, "100m", "1Gi")["spec"]["template"].clone();
    let run = json!({"spec": {"jobTemplate": {"spec": {"parallelism": 2, "template": template}}}});
    let mut objects = vec![
        object("batch/v1", "CronJob", "nightly", run.clone()),
        object("batch/v1", "CronJob", "held", run.with("spec.suspend", json!(true))),
        object("v1", "ReplicationController", "old", json!({"spec": {"replicas": 3, "template": template}})),
    ];
    let custom = json!({"spec": {"workers": [{"template": template}]}});
    objects.extend(
        (0..12).map(|number| object("example.com/v1", &format!("Kind{number}"), "x", custom.clone())),
    );
    let found = plan_objects(&objects, 0);
    assert_eq!(placed(&found["nodeClaims"]), json!({"default/nightly": 2, "default/old": 3}));
    assert_eq!(found["leftOut"].as_array().unwrap().len(), 13);
    assert_has(each(&found["leftOut"], "name"), "default/held");
}

#[test]
fn an_autoscaler_bounds_the_replicas_and_gives_the_cost_at_each_end() {
    let autoscaler = "---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: web}
spec: {scaleTargetRef: {kind: Deployment, name: web}, minReplicas: 2, maxReplicas: 16}
";
    let costs = |replicas| {
        let found = plan(&(workload("Deployment", "web", replicas, "1") + autoscaler)).json(0);
        ["hourlyCostAtMinReplicas", "hourlyCost", "hourlyCostAtMaxReplicas"].map(|field| found[field].clone())
    };
    assert_eq!(costs("replicas: 4"), [0.1, 0.2, 0.6]);
    assert_eq!(costs("replicas: 99"), [0.1, 0.6, 0.6]);
    let unbounded =
        plan(&(workload("Deployment", "web", "", "1") + &autoscaler.replace("16", "2147483647"))).json(0);
    assert_eq!(
        [&unbounded["hourlyCost"], &unbounded["hourlyCostAtMaxReplicas"]],
        [&json!(0.1), &Value::Null]
    );
    assert_has(plan(&autoscaler.replace("16", "1")).error(), "spec.maxReplicas: 1 is less than minReplicas");
}

#[test]
fn patches_and_other_tools_settings_are_not_objects() {
    let web = workload("Deployment", "web", "replicas: 2\n  selector: {matchLabels: {app: web}}", "1");
    let web = web.replace("- name: main", "- name: main\n        image: web");
    let patch = "---\n{apiVersion: apps/v1, kind: Deployment, metadata: {name: web}, spec: {replicas: 9}}\n";
    let imageless = web.replace("image: web", "env: []").replace("replicas: 2", "replicas: 9");
    let settings =
        ["image: {tag: 1}\n", "kind: Deployment\n", "items: {a: 1}\n"].map(|it| it.to_owned() + &web);
    for input in
        [web.clone() + patch, patch.to_owned() + &web, web.clone() + &imageless].into_iter().chain(settings)
    {
        let run = plan(&input);
        assert_eq!(placed(&run.json(0)["nodeClaims"]), json!({"default/web": 2}));
        assert_has(&run.stderr, "skipped");
    }
    let folder = Folder::with(&[
        ("app/base/web.yaml", &web),
        ("app/prod/kustomization.yaml", "resources: [../base]\npatches: [{path: more.yaml}]"),
        ("app/prod/more.yaml", &web.replace("replicas: 2", "replicas: 9")),
    ]);
    let found = folder.tenon("plan -f app --catalog catalog.json -o json").json(0);
    assert_eq!(placed(&found["nodeClaims"]), json!({"default/web": 2}));
    assert_has(&found["notes"], "kubectl kustomize");
}

#[test]
fn a_template_is_planned_as_admission_will_leave_it() {
    let range = |item: Value| object("v1", "LimitRange", "all", json!({"spec": {"limits": [item]}}));
    let runtime = json!({
        "handler": "kata", "overhead": {"podFixed": {"cpu": "250m"}},
        "scheduling": {"nodeSelector": {"kubernetes.io/arch": "arm64"}},
    });
    let web = deployment("web", 1, "1", "1Gi")
        .with_pod("containers", json!([{"name": "main"}]))
        .with_pod("runtimeClassName", json!("kata"));
    let defaults = range(json!({"type": "Container", "default": {"cpu": "3"}}));
    let runtime = object("node.k8s.io/v1", "RuntimeClass", "kata", runtime);
    let found = plan_objects(&[web, defaults, runtime, pool("main", &[])], 0);
    assert_eq!(found["nodeClaims"][0]["requests"]["cpu"], "3250m");
    assert_has(&found["nodeClaims"][0]["instanceType"], "4p");

    let bounded = range(json!({"type": "Container", "max": {"cpu": "1"}}));
    let found = plan_objects(&[deployment("web", 1, "2", "1Gi"), bounded], 3);
    assert_has(&found["unschedulable"][0]["reason"], "LimitRange all");
}

#[test]
fn an_aks_add_on_that_selects_the_clusters_label_takes_room() {
    let exists = json!({"matchExpressions": [{"key": "kubernetes.azure.com/cluster", "operator": "Exists"}]});
    let add_on = daemon_set("add-on", "1", "1Gi").with_pod(
        "affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution",
        json!({"nodeSelectorTerms": [exists]}),
    );
    let input = format!("{POOL}---\n{add_on}\n{}", workload("Deployment", "web", "", "1500m"));
    let found = Folder::with(&[("in.yaml", &input)]).tenon("plan -f in.yaml -o json").json(0);
    assert_eq!(found["nodeClaims"][0]["requests"]["cpu"], "2500m");
}

#[test]
fn each_type_of_azure_disk_gets_a_size_that_attaches_it() {
    let sizes = [requirement("node.kubernetes.io/instance-type", &["Standard_D2_v3", "Standard_D4s_v3"])];
    let plan_for = |disk_type: &str, status| {
        let class = json!({
            "provisioner": "disk.csi.azure.com", "volumeBindingMode": "WaitForFirstConsumer",
            "parameters": {"skuName": disk_type},
        });
        let class = object("storage.k8s.io/v1", "StorageClass", "disks", class);
        plan_objects(&[pool_requiring(&sizes), class, stateful_set("db", 1, "1", "1Gi", "disks")], status)
    };
    for (disk_type, size) in [
        ("StandardSSD_ZRS", "Standard_D2_v3"),
        ("Premium_LRS", "Standard_D4s_v3"),
        ("premium_zrs", "Standard_D4s_v3"),
        ("PremiumV2_LRS", "Standard_D4s_v3"),
    ] {
        assert_eq!(plan_for(disk_type, 0)["nodeClaims"][0]["instanceType"], size, "{disk_type}");
    }
    assert_has(&plan_for("UltraSSD_LRS", 3)["unschedulable"][0]["reason"], "ultraSSDEnabled");
}

#[test]
fn a_pools_mistake_or_poor_choice_is_a_warning() {
    let size = |name| requirement("node.kubernetes.io/instance-type", &[name]);
    for (requirement, status, expected) in [
        (requirement("karpenter.k8s.aws/instance-category", &["c"]), 0, "use karpenter.azure.com/sku-family"),
        (requirement("topology.kubernetes.io/zone", &["1"]), 3, "on offer are eastus-1, eastus-2"),
        (size("Standard_D4as_v55"), 3, "the nearest on offer are Standard_D4as_v5"),
        (size("Standard_B2ms"), 0, "burstable"),
        (size("Standard_D2_v3"), 0, "no premium storage"),
        (size("Standard_NV6ads_A10_v5"), 0, "fraction of a GPU"),
    ] {
        let found = plan_objects(&[pool_requiring(&[requirement]), deployment("web", 1, "1", "1Gi")], status);
        assert_has(&found["warnings"], expected);
    }
}

#[test]
fn no_example_pool_allows_a_size_that_gets_a_warning() {
    let examples = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../config/examples")).unwrap();
    let pools = examples
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.to_string_lossy().ends_with("-pool.yaml"));
    let catalog = tenon_azure::offline::catalog(&Default::default(), "eastus");
    let mut allowed = 0;
    for path in pools {
        let folder = Folder::with(&[("pool.yaml", &std::fs::read_to_string(&path).unwrap())]);
        for size in folder.tenon("catalog -f pool.yaml -o json").json(0)["instanceTypes"].as_array().unwrap()
        {
            let size = catalog.get(size["name"].as_str().unwrap()).unwrap();
            assert_eq!(tenon_azure::offline::drawback(size), None, "{} in {}", size.name, path.display());
            allowed += 1;
        }
    }
    assert!(allowed > 0);
}
