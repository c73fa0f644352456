//! The sandbox's own tests, and a bare Azure client that they share.

mod cluster;
mod emulator;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::ensure;
use base64::prelude::*;
use reqwest::header::HeaderMap;
use reqwest::{Certificate, Method};
use serde_json::{Value, json};

use crate::azure::{RESOURCE_GROUP, SUBSCRIPTION};
use crate::script::KUBEADM_CONFIG;
use crate::support::{install_crypto, retry};
use crate::{EmulatorOptions, Size};

const PATIENCE: Duration = Duration::from_secs(120);
const SIZE: &str = "Standard_D2ds_v5";

fn emulator_options() -> EmulatorOptions {
    let general = Size {
        name: SIZE.into(),
        family: "standardDDSv5Family".into(),
        vcpus: 2,
        vcpus_available: 2,
        memory_mib: 8192,
        arch: "amd64".into(),
        max_data_disks: 4,
        hyper_v_generations: "V1,V2".into(),
        disk_controllers: "SCSI".into(),
        temp_disk_mib: 75 * 1024,
        premium_storage: true,
        price: Some(0.113),
        ..Size::default()
    };
    let named = |name: &str| Size { name: name.into(), ..general.clone() };
    let sizes = vec![
        named(SIZE),
        Size { arch: "arm64".into(), ..named("Standard_D2pds_v5") },
        Size { disk_controllers: "NVMe".into(), ..named("Standard_D2s_v6") },
        Size { hyper_v_generations: "V1".into(), price: None, ..named("Standard_D2_v2") },
        Size { gpus: 1, ..named("Standard_NC4as_T4_v3") },
    ];
    EmulatorOptions { operation_time: Duration::from_millis(10), ..EmulatorOptions::new(sizes) }
}

fn id(path: &str) -> String {
    format!("/subscriptions/{SUBSCRIPTION}/resourceGroups/{RESOURCE_GROUP}/providers/Microsoft.{path}")
}

fn vm_id(name: &str) -> String {
    id(&format!("Compute/virtualMachines/{name}"))
}

fn nic_id(name: &str) -> String {
    id(&format!("Network/networkInterfaces/{name}"))
}

fn nic_body() -> Value {
    let subnet = json!({"id": id("Network/virtualNetworks/nodes/subnets/default")});
    json!({"location": "eastus", "properties": {"ipConfigurations": [{"name": "a", "properties": {"subnet": subnet}}]}})
}

fn vm_body(name: &str) -> Value {
    let key = json!({"path": "/home/azureuser/.ssh/authorized_keys", "keyData": "ssh-ed25519 AAAA"});
    json!({
        "location": "eastus",
        "zones": ["2"],
        "tags": {"team": "a"},
        "properties": {
            "hardwareProfile": {"vmSize": SIZE},
            "storageProfile": {
                "imageReference": {"id": id("Compute/galleries/images/images/kubeadm/versions/1.0.0")},
                "osDisk": {"name": name, "createOption": "FromImage", "diskSizeGB": 128, "deleteOption": "Delete"},
            },
            "networkProfile": {"networkInterfaces": [{"id": nic_id(name), "properties": {"deleteOption": "Delete"}}]},
            "osProfile": {
                "computerName": name,
                "adminUsername": "azureuser",
                "linuxConfiguration": {"disablePasswordAuthentication": true, "ssh": {"publicKeys": [key]}},
            },
        },
    })
}

/// `value` with the field at a JSON pointer set.
pub(crate) fn with(mut value: Value, pointer: &str, field: Value) -> Value {
    let slot = pointer.split('/').skip(1).fold(&mut value, |value, key| match key.parse::<usize>() {
        Ok(index) => &mut value[index],
        Err(_) => &mut value[key],
    });
    *slot = field;
    value
}

pub(crate) fn script_writing(path: &str, content: &Value) -> String {
    format!("#!/bin/sh\necho '{}' | base64 -d > {path}\n", BASE64_STANDARD.encode(content.to_string()))
}

pub(crate) fn join_configuration(server: &str, token: &str, pin: &str) -> Value {
    json!({
        "apiVersion": "kubeadm.k8s.io/v1beta4",
        "kind": "JoinConfiguration",
        "discovery": {"bootstrapToken": {"apiServerEndpoint": server, "token": token, "caCertHashes": [pin]}},
        "nodeRegistration": {
            "taints": [{"key": "dedicated", "value": "web", "effect": "PreferNoSchedule"}],
            "kubeletExtraArgs": [
                {"name": "node-labels", "value": "team=a,karpenter.sh/nodepool=default"},
                {"name": "cloud-provider", "value": "external"},
                {"name": "kube-reserved", "value": "cpu=100m,memory=1Gi"},
            ],
        },
    })
}

pub(crate) fn kubeadm_script(configuration: &Value) -> String {
    script_writing(KUBEADM_CONFIG, configuration)
}

struct Arm {
    http: reqwest::Client,
    endpoint: String,
    token: String,
}

struct Answer {
    status: u16,
    headers: HeaderMap,
    body: Value,
}

impl Answer {
    fn refusal(&self) -> (u16, &str) {
        (self.status, self.body["error"]["code"].as_str().unwrap_or_default())
    }
}

impl Arm {
    async fn sign_in(environment: &BTreeMap<String, String>) -> Self {
        install_crypto();
        let variable = |name: &str| environment[&format!("AZURE_{name}")].clone();
        let file = |name| std::fs::read_to_string(variable(name)).unwrap();
        let ca = Certificate::from_pem(file("CA_BUNDLE").as_bytes()).unwrap();
        let http = reqwest::Client::builder().no_proxy().tls_certs_only([ca]).build().unwrap();
        let endpoint = variable("RESOURCE_MANAGER_ENDPOINT");
        let form = [
            ("grant_type", "client_credentials"),
            ("client_id", &variable("CLIENT_ID")),
            ("scope", &format!("{endpoint}/.default")),
            ("client_assertion", &file("FEDERATED_TOKEN_FILE")),
            ("client_assertion_type", "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"),
        ];
        let url = format!("{}/{}/oauth2/v2.0/token", variable("AUTHORITY_HOST"), variable("TENANT_ID"));
        let reply: Value = http.post(url).form(&form).send().await.unwrap().json().await.unwrap();
        Self { http, endpoint, token: reply["access_token"].as_str().unwrap().to_owned() }
    }

    /// `target` is a resource id, or a link from an earlier answer.
    async fn send(&self, method: Method, target: &str, body: &Value) -> Answer {
        let url = match target.starts_with('/') {
            true => format!("{}{target}?api-version=2024-07-01", self.endpoint),
            false => target.to_owned(),
        };
        let reply = self.http.request(method, url).bearer_auth(&self.token).json(body).send().await.unwrap();
        let (status, headers) = (reply.status().as_u16(), reply.headers().clone());
        Answer { status, headers, body: reply.json().await.unwrap_or_default() }
    }

    async fn get(&self, target: &str) -> Answer {
        self.send(Method::GET, target, &Value::Null).await
    }

    async fn put(&self, target: &str, body: &Value) -> Answer {
        self.send(Method::PUT, target, body).await
    }

    async fn delete(&self, target: &str) -> Answer {
        self.send(Method::DELETE, target, &Value::Null).await
    }

    /// The final state of the operation that an answer began.
    async fn finish(&self, answer: Answer) -> Value {
        assert!(answer.status < 300, "{}", answer.body);
        let url = answer.headers["azure-asyncoperation"].to_str().unwrap();
        let ended = retry(PATIENCE, || async {
            let operation = self.get(url).await.body;
            ensure!(operation["endTime"].is_string(), "still running: {operation}");
            Ok(operation)
        });
        ended.await.unwrap()
    }

    /// Creates a NIC, and asks for a VM on it.
    async fn launch(&self, name: &str, vm: &Value) -> Answer {
        assert!(self.put(&nic_id(name), &nic_body()).await.status < 300);
        self.put(&vm_id(name), vm).await
    }

    async fn run_script(&self, vm: &str, script: &str) -> Value {
        let properties = json!({
            "publisher": "Microsoft.Azure.Extensions",
            "type": "CustomScript",
            "typeHandlerVersion": "2.0",
            "protectedSettings": {"script": BASE64_STANDARD.encode(script)},
        });
        let body = json!({"location": "eastus", "properties": properties});
        self.finish(self.put(&format!("{}/extensions/cse", vm_id(vm)), &body).await).await
    }
}
