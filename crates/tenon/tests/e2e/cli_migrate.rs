//! `tenon migrate` on files.

use serde_json::{Value, json};

use crate::{
    cli::{Folder, assert_has, each, workload},
    cli_setup::aks_show,
    harness::objects::With,
};

const KARPENTER: &str = "
apiVersion: karpenter.azure.com/v1beta1
kind: AKSNodeClass
metadata: {name: aks}
spec:
  maxPods: 50
  fipsMode: FIPS
  artifactStreaming: {enabled: false}
  tags: {team: 'yes', karpenter.sh_x: a}
  kubelet: {podPidsLimit: 99, novel: 1}
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: main
  uid: u
  annotations: {karpenter.sh/nodepool-hash: '1', owner: me}
spec:
  replicas: 3
  template:
    spec:
      nodeClassRef: {group: karpenter.azure.com, kind: AKSNodeClass, name: aks}
      requirements:
      - {key: karpenter.azure.com/aksnodeclass, operator: In, values: [aks]}
      - {key: karpenter.azure.com/sku-family, operator: In, values: ['N', D]}
status: {nodes: 3}
";

#[test]
fn pools_and_classes_convert_and_each_loss_is_listed() {
    let selecting = |name, selector| {
        workload("Deployment", name, "", "1") + &format!("      nodeSelector: {{{selector}}}\n")
    };
    let workloads = selecting("pinned", "karpenter.sh/nodepool: main") + &selecting("free", "team: a");
    let folder = Folder::with(&[("old.yaml", KARPENTER), ("apps.yaml", &workloads)]);
    let found = folder.tenon("migrate -f old.yaml apps.yaml -o json").json(0);

    let kubelet = json!({
        "podPidsLimit": 99, "containerLogMaxSize": "50Mi", "containerLogMaxFiles": 5, "cpuCFSQuota": true,
        "cpuCFSQuotaPeriod": "100ms", "cpuManagerPolicy": "none", "topologyManagerPolicy": "none",
    });
    let spec =
        json!({"bootstrap": {"mode": "AKS"}, "maxPods": 50, "tags": {"team": "yes"}, "kubelet": kubelet});
    assert_eq!(
        (&found["manifests"][0]["kind"], &found["manifests"][0]["spec"]),
        (&json!("AzureNodeClass"), &spec)
    );
    let pool = json!({
        "apiVersion": "karpenter.sh/v1", "kind": "NodePool",
        "metadata": {"name": "main-tenon", "annotations": {"owner": "me"}},
        "spec": {"replicas": 0, "template": {"spec": {
            "nodeClassRef": {"group": "tenon.dev", "kind": "AzureNodeClass", "name": "aks"},
            "requirements": [{"key": "karpenter.azure.com/sku-family", "operator": "In", "values": ["N", "D"]}],
        }}},
    });
    assert_eq!(found["manifests"][1], pool);
    let fields = [
        "spec.fipsMode",
        "spec.kubelet.novel",
        "spec.tags.karpenter.sh_x",
        "spec.bootstrap.aks",
        "spec.template.spec.requirements[0]",
        "spec.replicas",
        "spec.template.spec.nodeSelector",
    ];
    assert_eq!(each(&found["findings"], "field"), json!(fields));
    assert_eq!(found["findings"][6]["object"], "Deployment default/pinned");
    assert_has(&found["findings"][6]["message"], "list main-tenon too");

    // The YAML reads back, and is never offered twice under one name.
    folder.write("new.yaml", folder.tenon("migrate -f old.yaml").text(0));
    assert_has(folder.tenon("catalog -f new.yaml --gpu").text(0), "Standard_NC");
    let again = folder.tenon("migrate -f old.yaml new.yaml -o json").json(0);
    assert_eq!(each(&again["manifests"], "kind"), json!(["AzureNodeClass"]));
    assert_has(&again["findings"], "NodePool main-tenon exists already");
    assert_has(folder.tenon("migrate -f new.yaml").error(), "found no NodePool or AKSNodeClass");
}

#[test]
fn classes_get_the_subnet_and_network_of_the_cluster() {
    let subnet = |name: &str| {
        let group = "/subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups/network";
        format!("{group}/providers/Microsoft.Network/virtualNetworks/v/subnets/{name}")
    };
    let class = |name: &str, spec: Value| json!({"apiVersion": "karpenter.azure.com/v1beta1", "kind": "AKSNodeClass", "metadata": {"name": name}, "spec": spec});
    let classes = json!([class("aks", json!({})), class("own", json!({"vnetSubnetID": subnet("own")}))]);
    let folder = Folder::with(&[("classes.json", &classes.to_string()), ("old.yaml", KARPENTER)]);
    let migrate = |cluster: &Value, files: &str| {
        folder.write("stdin", cluster.to_string());
        folder.tenon(&format!("migrate --cluster - -o json -f {files}"))
    };

    let mut custom = aks_show();
    custom["agentPoolProfiles"][0]["vnetSubnetId"] = json!(subnet("nodes"));
    let found = migrate(&custom, "classes.json").json(0);
    let specs = each(&found["manifests"], "spec");
    assert_eq!(each(&specs, "vnetSubnetID"), json!([subnet("nodes"), subnet("own")]));
    let identity = &custom["identityProfile"]["kubeletidentity"];
    let aks = json!({
        "kubeletIdentity": {"resourceID": identity["resourceId"], "clientID": identity["clientId"]},
        "networkPlugin": "Overlay", "networkDataplane": "Cilium", "clusterDNS": "10.96.0.10",
    });
    let bootstrap = json!({"mode": "AKS", "apiServerEndpoint": "shop.example.com:443", "aks": aks});
    assert_eq!(each(&specs, "bootstrap"), json!([bootstrap, bootstrap]));
    assert_eq!(each(&found["findings"], "object"), json!(["AKSNodeClass own"]));

    // A migration starts from node auto-provisioning, so that is no refusal here.
    let managed =
        aks_show().with("nodeProvisioningProfile.mode", json!("Auto")).with("tags", json!({"unit": "a"}));
    let fields = each(&migrate(&managed, "old.yaml").json(0)["findings"], "field");
    for field in
        ["spec.vnetSubnetID", "spec.tags", "spec.template.spec.startupTaints", "nodeProvisioningProfile.mode"]
    {
        assert!(fields.as_array().unwrap().contains(&json!(field)), "{field} is not in {fields}");
    }
    let kubenet = managed.with("networkProfile.networkPlugin", json!("kubenet"));
    assert_eq!(migrate(&kubenet, "old.yaml").text(1), "");
    assert_has(migrate(&custom, "-").error(), "the same input");
}

#[test]
fn a_list_in_place_of_a_pools_spec_is_refused() {
    let pool = "apiVersion: karpenter.sh/v1
kind: NodePool
metadata: {name: main}
spec:
- spec: {nodeClassRef: {group: karpenter.azure.com, kind: AKSNodeClass, name: aks}, requirements: []}
";
    let run = Folder::with(&[("pool.yaml", pool)]).tenon("migrate -f pool.yaml");
    assert!(run.error().starts_with("pool.yaml:4: NodePool main: spec.template.spec: must be an object"));
}
