//! The chart, the plain manifest, their roles, and the manifests that users copy. Needs helm.

use std::{fs, process::Command};

use k8s_openapi::api::core::v1::Pod;
use kube::{Api, api::ListParams};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{
    Cluster, TENON, node_name,
    objects::*,
    tools::{files, outcome, read, root},
    wait_for, wait_until,
};

pub const REQUIRED: &str = "--set=image.repository=registry.invalid/tenon,azure.resourceGroup=nodes,\
    azure.location=eastus,azure.subscriptionID=00000000-0000-0000-0000-000000000000,azure.tenantID=tenant,\
    azure.clientID=00000000-0000-0000-0000-000000000000";

#[test]
fn generated_files_are_current() {
    let fresh = TempDir::new().unwrap();
    outcome(Command::new(root().join("hack/generate")).arg(fresh.path()).env("TENON", TENON)).unwrap();
    let generated = files(fresh.path());
    assert!(generated.len() > 4, "{generated:?}");
    for file in generated {
        let path = file.strip_prefix(fresh.path()).unwrap().to_str().unwrap();
        assert!(read(path) == fs::read_to_string(&file).unwrap(), "{path} is stale: run hack/generate");
    }
    let (chart, version) = (read("config/chart/Chart.yaml"), env!("CARGO_PKG_VERSION"));
    assert!(chart.contains(&format!("version: {version}\nappVersion: {version}\n")), "{chart}");
}

fn render(flags: &str) -> Result<Vec<Value>, String> {
    let mut helm = Command::new("helm");
    helm.args(["template", "tenon", "config/chart", "--kube-version=1.34.0"]).args(flags.split(' '));
    outcome(&mut helm).map(|yaml| serde_saphyr::from_multiple(&yaml).unwrap())
}

#[test]
fn the_chart_names_a_wrong_value_and_sets_only_variables_that_tenon_reads() {
    assert!(render("--set=replicas=2").unwrap_err().contains("set image.repository"));
    for (setting, complaint) in [
        ("azure.location=", "set azure.location"),
        ("azure.subscriptionID=production", "subscriptionID"),
        ("azure.credential=client-secret", "set azure.clientSecretName"),
        ("reserveNode=false", "reserveNode"),
        ("featureGates.NodeRepiar=true", "NodeRepiar"),
    ] {
        let error = render(&format!("{REQUIRED} --set={setting}")).unwrap_err();
        assert!(error.contains(complaint), "{setting}: {error}");
    }

    let help = outcome(Command::new(TENON).args(["run", "--help"]).env_clear()).unwrap();
    for credential in ["workload-identity", "managed-identity", "client-secret"] {
        let objects = render(&format!(
            "{REQUIRED} --set=azure.credential={credential},azure.clientSecretName=azure \
             --set=azure.subnetID=/subscriptions/s/subnets/s,featureGates.NodeRepair=true \
             --set=monitoring.alerts=true,monitoring.dashboard=true,monitoring.serviceMonitor=true"
        ))
        .unwrap();
        let of_kind = |kind: &str| objects.iter().find(|object| object["kind"] == kind).unwrap();
        let variables = of_kind("Deployment")["spec"]["template"]["spec"]["containers"][0]["env"].as_array();
        assert!(variables.unwrap().contains(&json!({"name": "FEATURE_GATES", "value": "NodeRepair=true"})));
        for variable in variables.unwrap() {
            assert!(help.contains(&format!("{}=]", variable["name"].as_str().unwrap())), "{variable}");
        }
        assert_eq!(of_kind("PrometheusRule")["spec"]["groups"][0]["name"], "tenon");
        assert_eq!(
            of_kind("ConfigMap")["data"]["tenon.json"],
            read("config/chart/monitoring/dashboard.json")
        );
    }
}

#[tokio::test]
async fn both_installs_run_restricted_and_their_removal_leaves_the_fleet() {
    let cluster = Cluster::with(&["--no-controller", "--no-crds"], &[]).await;
    kubectl(&cluster, "apply --server-side -f crds").unwrap();
    cluster.run("wait --for=condition=Established crd --all --timeout=120s");
    let pooled = foreign_node("pooled", "test://pooled", "64")
        .with("metadata.labels", json!({"karpenter.sh/nodepool": "kept", "kubernetes.io/os": "linux"}));
    let fixed = foreign_node("fixed", "test://fixed", "1")
        .with("metadata.labels", json!({"kubernetes.io/os": "linux"}));
    cluster.create(&[pool("kept", &[]), pooled, fixed]);
    let fleet = || cluster.run("get crds,nodepools,nodes -o name");
    let before = fleet();

    let overlay = overlay_from_the_docs(&cluster);
    kubectl(&cluster, &format!("apply -k {overlay}")).unwrap();
    let pods = runs_restricted(&cluster, "tenon-system", 2).await;
    assert!(
        pods[0].spec.as_ref().unwrap().containers[0].image.as_ref().unwrap().starts_with("registry.example")
    );
    only_the_reservation_can_be_patched(&cluster).await;
    only_its_own_tokens_can_be_written(&cluster).await;
    examples_and_documented_manifests_are_accepted(&cluster);
    kubectl(&cluster, &format!("delete --wait=false -k {overlay}")).unwrap();
    assert_eq!(fleet(), before);

    cluster.run("create namespace charted");
    cluster.run("label namespace charted pod-security.kubernetes.io/enforce=restricted");
    let helm = |arguments: &str| cluster.helm("charted", arguments);
    let account = "--as=system:serviceaccount:charted:tenon";
    let may = |what: &str| kubectl(&cluster, &format!("auth can-i {what} {account}")).is_ok();
    helm(&format!("install tenon config/chart {REQUIRED} --set=monitoring.dashboard=true"));
    runs_restricted(&cluster, "charted", 2).await;
    assert!(may("patch pods") && !may("get secrets --namespace=kube-system"));

    helm(&format!("upgrade tenon config/chart {REQUIRED} --set=reserveNodes=false"));
    wait_until("the right to patch pods to go", async || !may("patch pods")).await;
    assert!(may("create nodeclaims"));

    helm(&format!("upgrade tenon config/chart {REQUIRED} --set=observe=true"));
    wait_until("the right to create claims to go", async || !may("create nodeclaims")).await;
    for namespace in ["charted", "kube-system"] {
        let rights = cluster.run(&format!("auth can-i --list --namespace={namespace} {account}"));
        // Everyone may ask what they may do.
        let mut granted = rights.lines().skip(1).filter(|line| !line.starts_with("selfsubject"));
        let writes =
            |line: &str| ["create", "update", "patch", "delete"].iter().any(|verb| line.contains(verb));
        assert!(rights.contains("nodeclaims") && !granted.any(writes), "{rights}");
    }
    let shape = "jsonpath={.spec.replicas}{.spec.template.spec.containers[0].args}";
    assert_eq!(
        cluster.run(&format!("get deployment tenon -n charted -o {shape}")),
        r#"1["run","--observe"]"#
    );

    helm("uninstall tenon");
    assert!(kubectl(&cluster, "get clusterrole tenon").is_err());
    assert_eq!(fleet(), before);
}

fn kubectl(cluster: &Cluster, arguments: &str) -> Result<String, String> {
    outcome(cluster.kubectl().args(arguments.split(' ')))
}

/// Lays out the kustomization of docs/install.md beside a copy of config/install.
fn overlay_from_the_docs(cluster: &Cluster) -> String {
    let mut blocks = manifests_in(&read("docs/install.md")).into_iter();
    let kustomization = blocks.find(|block| block.contains("kind: Kustomization")).unwrap();
    let overlay = cluster.dir().join("overlay");
    fs::create_dir_all(overlay.join("config/install")).unwrap();
    for file in ["config/install/kustomization.yaml", "config/install/tenon.yaml"] {
        fs::write(overlay.join(file), read(file)).unwrap();
    }
    fs::write(overlay.join("kustomization.yaml"), kustomization).unwrap();
    overlay.display().to_string()
}

/// The roomier node belongs to a pool, and must get no replica.
async fn runs_restricted(cluster: &Cluster, namespace: &str, replicas: usize) -> Vec<Pod> {
    let pods = wait_for("Tenon's pods to be bound", async || {
        let api = Api::<Pod>::namespaced(cluster.client(), namespace);
        let pods = api.list(&ListParams::default()).await.unwrap().items;
        let bound = pods.iter().filter_map(node_name).count();
        if bound == replicas {
            Ok(pods)
        } else {
            Err(pods.into_iter().map(|pod| pod.status).collect::<Vec<_>>())
        }
    })
    .await;
    assert!(pods.iter().all(|pod| node_name(pod) == Some("fixed")));
    let lax = r#"run lax --image=app --overrides={"spec":{"serviceAccountName":"tenon"}}"#;
    let refusal = kubectl(cluster, &format!("--namespace={namespace} {lax}")).unwrap_err();
    assert!(refusal.contains("restricted"), "{refusal}");
    pods
}

const AS_TENON: &str = "--as=system:serviceaccount:tenon-system:tenon";

async fn only_the_reservation_can_be_patched(cluster: &Cluster) {
    cluster.run("run target --image=app --labels=team=a --annotations=note=a");
    let patch = |who: &str, changes: &[&Value]| {
        let mut command = cluster.kubectl();
        command.args(["patch", "pod", "target", "--type=json", "--dry-run=server", who]);
        outcome(command.arg("-p").arg(json!(changes).to_string()))
    };
    let add = |path: &str, value: Value| json!({"op": "add", "path": path, "value": value});
    let tolerate = |toleration| add("/spec/tolerations/-", toleration);
    let reservation =
        json!({"key": "tenon.dev/reserved", "operator": "Equal", "value": "uid", "effect": "NoSchedule"});
    let reserve = tolerate(reservation.clone());
    let others = [
        add("/spec/containers/0/image", json!("other")),
        add("/spec/activeDeadlineSeconds", json!(1)),
        add("/spec/tolerations/0/tolerationSeconds", json!(1)),
        add("/metadata/labels/team", json!("b")),
        add("/metadata/annotations/other", json!("b")),
        add("/metadata/finalizers", json!(["example.com/hold"])),
        json!({"op": "remove", "path": "/metadata/labels"}),
        tolerate(json!({"operator": "Exists"})),
        tolerate(reservation.clone().with("key", json!("other"))),
        tolerate(reservation.with("effect", json!("NoExecute"))),
    ];
    wait_until("the policy to take effect", async || patch(AS_TENON, &[&others[0]]).is_err()).await;
    patch(AS_TENON, &[&reserve]).unwrap();
    for other in &others {
        let refusal = patch(AS_TENON, &[&reserve, other]).unwrap_err();
        assert!(refusal.contains("may only add its reservation toleration"), "{other}: {refusal}");
    }
    patch("--namespace=default", &others.each_ref()).unwrap();
}

async fn only_its_own_tokens_can_be_written(cluster: &Cluster) {
    let secrets = |arguments: &str| kubectl(cluster, &format!("--namespace=kube-system {arguments}"));
    secrets("create secret generic theirs --type=bootstrap.kubernetes.io/token").unwrap();
    for write in ["create secret generic plain", "delete secret theirs"] {
        let attempt = format!("{write} --dry-run=server {AS_TENON}");
        let refusal = wait_for("a refusal", async || secrets(&attempt).err().ok_or(write)).await;
        assert!(refusal.contains("its own bootstrap tokens"), "{refusal}");
    }
}

/// The fenced blocks and here-documents of a page that hold whole objects.
fn manifests_in(page: &str) -> Vec<String> {
    let blocks = page.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'));
    let texts = blocks.flat_map(|(language, text)| match language {
        "yaml" => vec![text],
        _ => text
            .split("<<")
            .skip(1)
            .filter_map(|rest| Some(rest.split_once('\n')?.1.split_once("EOF")?.0))
            .collect(),
    });
    texts
        .filter(|text| text.lines().any(|line| line.trim().starts_with("apiVersion:")))
        .map(str::to_owned)
        .collect()
}

fn examples_and_documented_manifests_are_accepted(cluster: &Cluster) {
    // The files of other programs, which no API server here knows.
    const FOREIGN: [&str; 4] =
        ["kueue.x-k8s.io", "kustomize.config.k8s.io", "kubeadm.k8s.io", "karpenter.azure.com"];
    cluster.install_request_crd();
    let copies = cluster.dir().join("documented");
    fs::create_dir(&copies).unwrap();
    for page in files(&root().join("docs")).into_iter().chain([root().join("README.md")]) {
        let Ok(text) = fs::read_to_string(&page) else { continue };
        let manifests = manifests_in(&text);
        let objects = manifests.iter().flat_map(|yaml| {
            serde_saphyr::from_multiple::<Value>(yaml).unwrap_or_else(|error| panic!("{page:?}: {error}"))
        });
        let is_foreign =
            |object: &Value| FOREIGN.iter().any(|group| object["apiVersion"].to_string().contains(group));
        for (number, object) in objects.filter(|object| !object.is_null() && !is_foreign(object)).enumerate()
        {
            let name = format!("{}-{number}.json", page.file_stem().unwrap().display());
            fs::write(copies.join(name), object.to_string()).unwrap();
        }
    }
    for dir in ["config/examples", copies.to_str().unwrap()] {
        let apply = "apply --server-side --force-conflicts --dry-run=server --validate=strict --recursive";
        if let Err(error) = kubectl(cluster, &format!("{apply} -f {dir}")) {
            panic!("{error}");
        }
    }
    cluster.run("delete crd provisioningrequests.autoscaling.x-k8s.io");
}
