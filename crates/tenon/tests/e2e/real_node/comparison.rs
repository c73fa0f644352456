//! What a kubelet reports, less the names, times and amounts that differ between any two nodes.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{Node, Pod},
};
use kube::ResourceExt;
use serde_json::{Value, json};

/// The sandbox also plays Azure's disk driver, which does not run on the real nodes.
const DISK_DRIVER_KEYS: [&str; 2] = ["topology.disk.csi.azure.com/zone", "csi.volume.kubernetes.io/nodeid"];

/// One line for each fact.
#[derive(Default)]
pub struct Behaviour(BTreeSet<String>);

impl Behaviour {
    pub fn note_node(&mut self, node: &Node, lease: &Lease) {
        let (name, status) = (node.name_any(), json!(node.status));
        let is_compared = |key: &&String| !DISK_DRIVER_KEYS.contains(&key.as_str());
        for key in node.labels().keys().filter(is_compared) {
            self.note("node label", key, &json!(node.labels()[key].replace(&name, "NAME")));
        }
        for key in node.annotations().keys().filter(is_compared) {
            self.note("node annotation", key, &json!("present"));
        }
        for field in ["capacity", "allocatable"] {
            for (resource, amount) in status[field].as_object().unwrap() {
                // A kubelet lists each size of huge page that its processor has, with none reserved.
                if !(resource.starts_with("hugepages-") && amount == "0") {
                    self.note(field, resource, &json!("present"));
                }
            }
        }
        for address in status["addresses"].as_array().unwrap() {
            self.note("node", "address", &address["type"]);
        }
        for field in ["architecture", "operatingSystem", "kubeletVersion"] {
            self.note("node", field, &status["nodeInfo"][field]);
        }
        self.note_conditions("node", &status);
        self.note("lease", "seconds", &json!(lease.spec)["leaseDurationSeconds"]);
        self.note("lease", "owner", &json!(lease.owner_references())[0]["kind"]);
    }

    pub fn note_pod(&mut self, subject: &str, pod: &Pod) {
        let status = json!(pod.status);
        let container = &status["containerStatuses"][0];
        let states: BTreeMap<_, _> = (container["state"].as_object().into_iter().flatten())
            .map(|(state, details)| (state, [&details["reason"], &details["exitCode"]]))
            .collect();
        self.note(subject, "phase", &json!([status["phase"], status["reason"]]));
        self.note(subject, "has a start time", &json!(status["startTime"].is_string()));
        self.note(subject, "container", &json!(states));
        for field in ["ready", "started", "restartCount"] {
            self.note(subject, field, &container[field]);
        }
        self.note_conditions(subject, &status);
    }

    fn note_conditions(&mut self, subject: &str, status: &Value) {
        for condition in status["conditions"].as_array().into_iter().flatten() {
            self.note(
                subject,
                "condition",
                &json!([condition["type"], condition["status"], condition["reason"]]),
            );
        }
    }

    fn note(&mut self, subject: &str, field: &str, value: &Value) {
        self.0.insert(format!("{subject}: {field}: {value}"));
    }

    pub fn assert_same_as(&self, simulated: &Self) {
        let only_real = self.0.difference(&simulated.0).map(|fact| format!("only real       {fact}"));
        let only_simulated = simulated.0.difference(&self.0).map(|fact| format!("only simulated  {fact}"));
        let differences: Vec<_> = only_real.chain(only_simulated).collect();
        println!("Compared {} facts", self.0.len());
        assert!(differences.is_empty(), "the kubelets differ:\n{}", differences.join("\n"));
    }
}
