//! Runs the commands that need no cluster, in a folder of files.

use std::{
    fs::{self, File},
    path::Path,
    process::{Command, Output, Stdio},
};

use serde_json::{Value, json};
use tempfile::TempDir;

/// Holds `catalog.json`, whose sizes are `small` (2 CPU, $0.10) and `large` (8 CPU, $0.30).
pub struct Folder(TempDir);

pub struct Run {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Folder {
    pub fn with(files: &[(&str, &str)]) -> Self {
        let size = |name: &str, cpu: u32, price: f64| {
            let room = json!({"cpu": cpu.to_string(), "memory": format!("{}Gi", cpu * 4), "pods": "110"});
            let offerings = ["eastus-1", "eastus-2"]
                .map(|zone| json!({"zone": zone, "capacityType": "on-demand", "price": price}));
            let labels = json!({"kubernetes.io/arch": "amd64", "karpenter.azure.com/sku-family": "D"});
            let slots = json!({"disk.csi.azure.com": 2});
            json!({"name": name, "labels": labels, "capacity": room, "allocatable": room, "volumeSlots": slots, "offerings": offerings})
        };
        let folder = Self(TempDir::new().unwrap());
        folder.write(
            "catalog.json",
            json!({"instanceTypes": [size("small", 2, 0.1), size("large", 8, 0.3)]}).to_string(),
        );
        files.iter().for_each(|(name, text)| folder.write(name, text));
        folder
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path().join(name)).unwrap()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    /// The file named `stdin`, if there is one, is standard input.
    pub fn tenon(&self, arguments: &str) -> Run {
        let stdin = File::open(self.0.path().join("stdin")).map_or(Stdio::null(), Stdio::from);
        let mut command = Command::new(env!("CARGO_BIN_EXE_tenon"));
        command.args(arguments.split(' ')).current_dir(&self.0).stdin(stdin);
        command
            .env_clear()
            .env("KUBECONFIG", "no-kubeconfig")
            .env("XDG_CACHE_HOME", self.path().join(".cache"));
        command.output().unwrap().into()
    }
}

impl From<Output> for Run {
    fn from(output: Output) -> Self {
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { code: output.status.code(), stdout, stderr }
    }
}

impl Run {
    #[track_caller]
    pub fn json(&self, code: i32) -> Value {
        serde_json::from_str(self.text(code)).unwrap()
    }

    #[track_caller]
    pub fn text(&self, code: i32) -> &str {
        assert_eq!(self.code, Some(code), "{}{}", self.stdout, self.stderr);
        &self.stdout
    }

    /// The message of a run that refused its input.
    #[track_caller]
    pub fn error(&self) -> &str {
        assert_eq!(self.text(1), "");
        self.stderr.lines().last().unwrap().strip_prefix("error: ").unwrap()
    }
}

#[track_caller]
pub fn assert_has(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

/// One field of each item of an array.
pub fn each(items: &Value, field: &str) -> Value {
    items.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

/// `spec` goes above the template, and is indented by two.
pub fn workload(kind: &str, name: &str, spec: &str, cpu: &str) -> String {
    let group = if kind == "Job" { "batch" } else { "apps" };
    format!(
        "---
apiVersion: {group}/v1
kind: {kind}
metadata: {{name: {name}}}
spec:
  {spec}
  template:
    metadata: {{labels: {{app: {name}}}}}
    spec:
      containers:
      - name: main
        resources:
          requests: {{cpu: {cpu}}}
"
    )
}

#[test]
fn completions_know_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish"] {
        assert_has(Folder::with(&[]).tenon(&format!("completions {shell}")).text(0), "kubeconfig");
    }
}

#[test]
fn a_command_without_a_cluster_says_how_to_name_one() {
    assert_has(Folder::with(&[]).tenon("status").error(), "set KUBECONFIG or pass --kubeconfig");
}
