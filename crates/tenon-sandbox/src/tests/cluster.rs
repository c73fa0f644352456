//! One whole sandbox, with this test in the controller's place.

use std::fs;

use anyhow::Result;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod};
use kube::api::DeleteParams;
use kube::{Api, ResourceExt};
use rcgen::PublicKeyData;

use super::*;
use crate::support::sha256_hex;
use crate::{Fault, Handle, NodeHealth, Options, Sandbox};

const TOKEN: &str = "abcdef.0123456789abcdef";
const OBJECTS: &str = r#"
apiVersion: v1
kind: Secret
metadata: {name: bootstrap-token-abcdef, namespace: kube-system}
type: bootstrap.kubernetes.io/token
stringData:
  token-id: abcdef
  token-secret: "0123456789abcdef"
  usage-bootstrap-authentication: "true"
  usage-bootstrap-signing: "true"
  auth-extra-groups: system:bootstrappers:kubeadm:default-node-token
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: disk}
provisioner: disk.csi.azure.com
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data}
spec: {storageClassName: disk, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
---
apiVersion: v1
kind: Pod
metadata: {name: web}
spec:
  nodeSelector: {team: a}
  volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]
  containers:
    - name: web
      image: web
      resources: {requests: {cpu: 1500m}, limits: {nvidia.com/gpu: 1}}
      volumeMounts: [{name: data, mountPath: /data}]
"#;
const LATER_OBJECTS: &str = r#"
apiVersion: v1
kind: Pod
metadata: {name: too-big}
spec: {nodeName: good, containers: [{name: a, image: a, resources: {requests: {cpu: 500m}}}]}
---
apiVersion: v1
kind: Node
metadata: {name: rack-7, annotations: {kwok.x-k8s.io/node: fake}, labels: {site: basement}}
---
apiVersion: v1
kind: Pod
metadata: {name: task, annotations: {sandbox.tenon.dev/run-for: 200ms}}
spec: {nodeSelector: {site: basement}, restartPolicy: Never, containers: [{name: a, image: a}]}
"#;

#[tokio::test(flavor = "multi_thread")]
async fn a_vm_joins_only_with_the_right_payload_and_runs_pods() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let options = Options {
        dir: dir.path().to_owned(),
        azure: emulator_options(),
        manifests: None,
        controller: "false".into(),
        controller_flags: Vec::new(),
        start_controller: false,
        api_proxy: false,
        audit_log: true,
        feature_gates: None,
        guests: None,
    };
    let sandbox = Sandbox::start(options.clone()).await?;
    assert!(Sandbox::start(options).await.is_err_and(|error| error.to_string().contains("already running")));
    let handle = Handle::open(dir.path()).await?;
    handle.apply(OBJECTS).await?;

    let (server, pin) = discover(&handle).await?;
    kubeadm_discovers(&handle, &join_configuration(&server, TOKEN, &pin)).await?;
    only_the_right_payload_joins(&handle, &server, &pin).await?;
    pods_run(&handle).await?;
    assert!(
        handle.writes_by("system:node:good")?.iter().any(|it| it.verb == "create" && it.resource == "nodes")
    );
    let refused = handle.inject(Fault::StartController { flags: None }).await.unwrap_err();
    assert!(refused.to_string().contains("the controller stopped"), "{refused}");

    sandbox.stop();
    assert!(std::net::TcpStream::connect(server).is_err());
    assert!(Handle::open(dir.path()).await.is_err());
    Ok(())
}

/// The API server's address from `cluster-info`, and the pin of its CA.
async fn discover(handle: &Handle) -> Result<(String, String)> {
    let info = Api::<ConfigMap>::namespaced(handle.client(), "kube-public").get("cluster-info").await?;
    let kubeconfig: Value = serde_saphyr::from_str(&info.data.unwrap()["kubeconfig"])?;
    let server = kubeconfig["clusters"][0]["cluster"]["server"].as_str().unwrap().replace("https://", "");
    let key = fs::read_to_string(handle.info().kubeconfig.with_file_name("control-plane/ca.key"))?;
    Ok((server, format!("sha256:{}", sha256_hex(&rcgen::KeyPair::from_pem(&key)?.subject_public_key_info()))))
}

/// The preflight phase ends with discovery, and without root it changes nothing on the host.
async fn kubeadm_discovers(handle: &Handle, configuration: &Value) -> Result<()> {
    let dir = tempfile::tempdir()?;
    let (file, socket) = (dir.path().join("join.yaml"), dir.path().join("cri.sock"));
    let socket = json!(format!("unix://{}", socket.display()));
    let configuration = with(configuration.clone(), "/nodeRegistration/criSocket", socket);
    fs::write(&file, with(configuration, "/nodeRegistration/name", json!("probe")).to_string())?;
    let mut kubeadm = tokio::process::Command::from(handle.kubeadm(dir.path())?);
    kubeadm.args(["join", "phase", "preflight", "--ignore-preflight-errors=all", "--config"]).arg(file);
    let output = kubeadm.output().await?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

async fn only_the_right_payload_joins(handle: &Handle, server: &str, pin: &str) -> Result<()> {
    let arm = Arm::sign_in(&handle.info().environment).await;
    for (name, configuration, complaint) in [
        ("wrong-pin", join_configuration(server, TOKEN, "sha256:00"), Some("pinned")),
        ("wrong-server", join_configuration("127.0.0.1:1", TOKEN, pin), Some("exit status=51")),
        (
            "wrong-token",
            join_configuration(server, "abcdef.aaaaaaaaaaaaaaaa", pin),
            Some("refused the bootstrap token"),
        ),
        ("good", join_configuration(server, TOKEN, pin), None),
    ] {
        let vm = with(vm_body(name), "/properties/hardwareProfile/vmSize", json!("Standard_NC4as_T4_v3"));
        arm.finish(arm.launch(name, &vm).await).await;
        let operation = arm.run_script(name, &kubeadm_script(&configuration)).await;
        match complaint {
            Some(complaint) => assert!(operation["error"].to_string().contains(complaint), "{operation}"),
            None => assert_eq!(operation["status"], "Succeeded", "{operation}"),
        }
    }
    let nodes = Api::<Node>::all(handle.client()).list(&Default::default()).await?;
    assert_eq!(nodes.iter().map(Node::name_any).collect::<Vec<_>>(), ["good"]);
    Ok(())
}

async fn pods_run(handle: &Handle) -> Result<()> {
    let (pods, nodes) = (Api::<Pod>::default_namespaced(handle.client()), Api::<Node>::all(handle.client()));
    let reaches = async |name: &str, pointer: &str, wanted: Value| {
        let reached = retry(PATIENCE, || async {
            let pod = json!(pods.get_opt(name).await?);
            ensure!(*pod.pointer(pointer).unwrap_or(&Value::Null) == wanted, "{name}: {}", pod["status"]);
            Ok(())
        });
        reached.await
    };
    reaches("web", "/status/containerStatuses/0/ready", json!(true)).await?;
    let node = json!(nodes.get("good").await?);
    assert_eq!(node["spec"]["providerID"], format!("azure://{}", vm_id("good")));
    assert_eq!(node["metadata"]["labels"]["topology.kubernetes.io/zone"], "eastus-2");
    assert_eq!(node["spec"]["taints"][0]["key"], "dedicated");
    assert_eq!(node["status"]["allocatable"]["cpu"], "1900m");
    assert_eq!(
        node["status"]["allocatable"]["memory"],
        format!("{}Ki", 8192 * 1024 * 95 / 100 - 1124 * 1024)
    );

    handle.inject(Fault::RestartApiServer).await?;
    handle.apply(LATER_OBJECTS).await?;
    reaches("too-big", "/status/reason", json!("OutOfcpu")).await?;
    reaches("task", "/status/phase", json!("Succeeded")).await?;

    handle.inject(Fault::NodeHealth { node: "good".into(), health: NodeHealth::NotReady }).await?;
    let conditions = nodes.get("good").await?.status.unwrap().conditions.unwrap();
    assert!(conditions.iter().any(|it| it.type_ == "Ready" && it.status == "False"));
    pods.delete("web", &DeleteParams::default()).await?;
    reaches("web", "", Value::Null).await
}
