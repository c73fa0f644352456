//! Installs from what `tenon setup aks` writes: with Helm, Argo CD and Flux. Needs helm.

use std::{collections::BTreeMap, fs, process::Command};

use serde_json::{Value, json};

use crate::{
    cli_setup::{aks_show, run_script, set_up},
    harness::{
        Cluster, TENON,
        objects::{With, deployment},
        tools::{Background, outcome, read, root},
        wait_for,
    },
};

#[tokio::test]
async fn what_az_aks_show_prints_gives_a_ready_class_and_a_first_pod() {
    let (cluster, namespace) = (Cluster::with(&["--no-controller", "--no-crds"], &[]).await, "provisioner");
    outcome(cluster.kubectl().args(["apply", "--server-side", "-f", "crds"])).unwrap();
    cluster.run("wait --for=condition=Established crd --all --timeout=120s");
    // kubectl reads YAML 1.1, in which these are not text unless they are quoted.
    let tags =
        json!({"y": "N", "on": "off", "a": "0123", "b": "1_000", "c": "1e3", "d": "2026-01-02", "e": ""});
    let shown = aks_show().with("fqdn", json!("localhost")).with("tags", tags.clone());
    let folder = set_up(&shown, &format!("--out aks --namespace {namespace}"));
    run_script(&folder, "aks", &[]).text(0);
    let file = |name: &str| folder.path().join("aks").join(name).display().to_string();
    let values = format!("-f {} -f {}", file("values.yaml"), file("identity-values.yaml"));
    let install =
        format!("install tenon config/chart --create-namespace {values} --set=image.repository=tenon");
    cluster.helm(namespace, &install);
    let _controller = run_as_deployed(&cluster, namespace);

    cluster.run(&format!("apply -f {} -f {}", file("class.yaml"), file("pool.yaml")));
    cluster.run("wait --for=condition=Ready azurenodeclass/aks nodepool/general --timeout=180s");
    let stored = cluster.run("get azurenodeclass aks -o jsonpath={.spec.tags}");
    assert_eq!(serde_json::from_str::<Value>(&stored).unwrap(), tags);

    let in_pool = json!({"karpenter.sh/nodepool": "general"});
    cluster.create(&[deployment("first", 1, "1", "1Gi").with_pod("nodeSelector", in_pool)]);
    let node = wait_for("a registered node", async || {
        let name = cluster.run("get nodes -l karpenter.sh/registered=true -o name");
        if name.is_empty() { Err(cluster.run("get nodeclaims -o name")) } else { Ok(name) }
    })
    .await;
    // As Cilium does. kubectl fails if the node lacks the taint.
    cluster.run(&format!("taint {} node.cilium.io/agent-not-ready-", node.trim().replace('/', " ")));
    cluster.wait_for_pods("first", 1).await;
    assert_eq!(cluster.vms_bought().await, 1);

    let metadata = json!({"name": "migrated"});
    let old =
        json!({"apiVersion": "karpenter.azure.com/v1beta1", "kind": "AKSNodeClass", "metadata": metadata});
    folder.write("old.json", old.with("spec", json!({"imageFamily": "AzureLinux"})).to_string());
    folder.write("aks/migrated.yaml", folder.tenon("migrate --cluster - -f old.json").text(0));
    cluster.run(&format!("apply -f {}", file("migrated.yaml")));
    cluster.run("wait --for=condition=Ready azurenodeclass/migrated --timeout=180s");
    cluster.assert_no_errors_logged();
}

fn variables(deployment: &Value) -> BTreeMap<String, String> {
    let variables = deployment["spec"]["template"]["spec"]["containers"][0]["env"].as_array().unwrap();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    variables.iter().map(|variable| (text(&variable["name"]), text(&variable["value"]))).collect()
}

/// Runs the controller with the Deployment's variables and ServiceAccount. Of the sandbox's own Azure settings it
/// keeps only where the emulator and the token are.
fn run_as_deployed(cluster: &Cluster, namespace: &str) -> Background {
    let deployed = cluster.run(&format!("get deployment tenon -n {namespace} -o json"));
    let mut kubeconfig: Value = serde_json::from_str(&cluster.run("config view --raw -o json")).unwrap();
    kubeconfig["users"][0]["user"]["as"] = json!(format!("system:serviceaccount:{namespace}:tenon"));
    let kubeconfig_path = cluster.dir().join("deployed.kubeconfig");
    fs::write(&kubeconfig_path, kubeconfig.to_string()).unwrap();

    let mut command = cluster.command(TENON);
    for name in ["SUBSCRIPTION_ID", "RESOURCE_GROUP", "LOCATION", "CREDENTIAL", "TENANT_ID", "CLIENT_ID"] {
        command.env_remove(format!("AZURE_{name}"));
    }
    let mut variables = variables(&serde_json::from_str(&deployed).unwrap());
    variables.remove("AZURE_FEDERATED_TOKEN_FILE").unwrap();
    command.envs(variables).env("KUBECONFIG", kubeconfig_path).env("LEADER_ELECTION_NAMESPACE", namespace);
    command.args(["run", "--leader-election-lease-duration=60s"]);
    Background::start(&mut command, &cluster.info().controller_log)
}

const GITOPS_FOLDER: &str = "config/gitops/cluster";

fn example(name: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(&read(&format!("config/gitops/{name}.yaml"))).unwrap()
}

/// Renders a chart as a GitOps tool would from a repository that holds the setup's files. `files` are below `base`.
fn assert_renders(chart: &Value, namespace: &Value, base: &str, files: &Value, inline: &Value) {
    let repository = set_up(&aks_show(), &format!("--out {GITOPS_FOLDER}"));
    run_script(&repository, GITOPS_FOLDER, &[]).text(0);
    repository.write("config/chart/values.yaml", read("config/chart/values.yaml"));
    repository.write("inline.json", inline.to_string());

    let namespace = namespace.as_str().unwrap();
    let mut helm = Command::new("helm");
    helm.args([
        "template",
        "tenon",
        chart.as_str().unwrap(),
        "--kube-version=1.34.0",
        "--namespace",
        namespace,
    ]);
    for file in files.as_array().unwrap() {
        helm.arg("-f").arg(repository.path().join(base).join(file.as_str().unwrap()));
    }
    let yaml = outcome(helm.arg("-f").arg(repository.path().join("inline.json"))).unwrap();
    let objects: Vec<Value> = serde_saphyr::from_multiple(&yaml).unwrap();
    let variables = variables(objects.iter().find(|object| object["kind"] == "Deployment").unwrap());
    assert_eq!(variables["AZURE_RESOURCE_GROUP"], "tenon-sandbox");
    assert!(variables.contains_key("AZURE_SUBNET_ID"));
    assert!(objects.iter().all(|object| object["kind"] != "CustomResourceDefinition"));
    assert!(repository.read("az/calls").contains(&format!("system:serviceaccount:{namespace}:tenon")));

    let kustomization: Value =
        serde_saphyr::from_str(&read(&format!("{GITOPS_FOLDER}/kustomization.yaml"))).unwrap();
    for file in kustomization["resources"].as_array().unwrap() {
        assert!(repository.path().join(GITOPS_FOLDER).join(file.as_str().unwrap()).exists(), "{file}");
    }
}

#[test]
fn the_argo_cd_example_renders_and_prunes_no_crd_or_pool() {
    let applications = example("argocd");
    let of_path = |path: &str| {
        assert!(root().join(path).is_dir());
        applications.iter().find(|application| application["spec"]["source"]["path"] == path).unwrap()
    };
    for path in ["crds", GITOPS_FOLDER] {
        assert_eq!(of_path(path)["spec"]["syncPolicy"]["automated"]["prune"], false);
        assert_eq!(of_path(path)["metadata"].get("finalizers"), None);
    }
    let spec = &of_path("config/chart")["spec"];
    let (chart, helm) = (&spec["source"]["path"], &spec["source"]["helm"]);
    let namespace = &spec["destination"]["namespace"];
    assert_renders(chart, namespace, "config/chart", &helm["valueFiles"], &helm["valuesObject"]);
}

#[test]
fn the_flux_example_renders_and_prunes_no_crd_or_pool() {
    let objects = example("flux");
    let of_kind =
        |kind: &'static str| objects.iter().filter(move |it| it["kind"] == kind).map(|it| &it["spec"]);
    let pruning: Value = of_kind("Kustomization").map(|spec| json!([spec["path"], spec["prune"]])).collect();
    assert_eq!(pruning, json!([["crds", false], [GITOPS_FOLDER, false]]));
    let release = of_kind("HelmRelease").next().unwrap();
    let chart = &release["chart"]["spec"];
    assert_renders(
        &chart["chart"],
        &release["targetNamespace"],
        "",
        &chart["valuesFiles"],
        &release["values"],
    );
}
