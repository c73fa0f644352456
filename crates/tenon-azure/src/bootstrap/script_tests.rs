//! Runs rendered scripts for real, with their paths moved into a temporary folder and stand-ins for what they call.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
    process::Command,
};

use serde_json::json;
use tenon_api::Taint;

use super::tests::{aks, example, rendered};

struct Host(tempfile::TempDir);

impl Host {
    /// A script finds only these of the machine's programs, so a step without a stand-in fails and changes nothing.
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir(dir.path().join("bin")).unwrap();
        for name in ["base64", "bash", "cat", "install", "mkdir", "nohup", "rm", "timeout", "touch"] {
            let mut places = ["/usr/bin", "/bin"].into_iter().map(|dir| Path::new(dir).join(name));
            symlink(places.find(|path| path.exists()).unwrap(), dir.path().join("bin").join(name)).unwrap();
        }
        Self(dir)
    }

    /// A program that logs its name and arguments, and then runs `body`.
    fn program(self, path: &str, body: &str) -> Self {
        let file = self.0.path().join(path);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(&file, format!("#!/bin/sh\necho \"${{0##*/}} $*\" >> calls\n{body}\n")).unwrap();
        fs::set_permissions(file, fs::Permissions::from_mode(0o755)).unwrap();
        self
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.0.path().join(path)).unwrap_or_default()
    }

    /// Returns the calls that were logged.
    fn run(&self, script: &str) -> Vec<String> {
        let moved = ["/etc/", "/opt/", "/var/"]
            .iter()
            .fold(script.to_owned(), |script, dir| script.replace(dir, &format!(".{dir}")));
        let output = Command::new("bash")
            .args(["-euo", "pipefail", "-c", &format!("{moved}\nwait")])
            .env("PATH", self.0.path().join("bin"))
            .env("KUBERNETES_VERSION", "1.34.1")
            .current_dir(&self.0)
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        self.read("calls").lines().map(str::to_owned).collect()
    }
}

#[test]
fn the_aks_launcher_starts_on_an_image_without_its_log_folder() {
    let host = Host::new().program("opt/azure/containers/aks-node-controller-launcher.sh", "");
    let calls = host.run(&rendered(aks("Overlay"), Taint::unregistered()).unwrap());
    assert_eq!(calls, ["aks-node-controller-launcher.sh "]);
}

#[test]
fn pre_join_runs_once_cloud_init_has_ended_even_in_failure() {
    let host =
        Host::new().program("bin/cloud-init", "exit 2").program("bin/kubeadm", "").program("bin/own", "");
    let bootstrap = json!({"mode": "Kubeadm", "kubeadm": {"preJoin": "own step"}});
    let calls = host.run(&rendered(bootstrap, Taint::unregistered()).unwrap());
    assert_eq!(calls[..2], ["cloud-init status --wait", "own step"]);
}

#[test]
fn pre_join_runs_on_an_image_without_cloud_init() {
    let host = Host::new().program("bin/kubeadm", "").program("bin/own", "");
    let bootstrap = json!({"mode": "Kubeadm", "kubeadm": {"preJoin": "own step"}});
    assert_eq!(host.run(&rendered(bootstrap, Taint::unregistered()).unwrap())[0], "own step");
}

/// `apt_get` is the body of that program. containerd's default configuration lacks SystemdCgroup, as in 2.0 and 2.1.
fn after_the_kubeadm_example(apt_get: &str) -> (Host, Vec<String>) {
    let programs = ["curl", "apt-mark", "containerd", "systemctl", "modprobe", "sysctl", "sleep"];
    let host = programs.iter().fold(Host::new(), |host, name| host.program(&format!("bin/{name}"), ""));
    let host = host.program("bin/apt-get", apt_get);
    for dir in ["apt/sources.list.d", "modules-load.d", "sysctl.d"] {
        fs::create_dir_all(host.0.path().join("etc").join(dir)).unwrap();
    }
    let calls = host.run(example("kubeadm")["kubeadm"]["preJoin"].as_str().unwrap());
    (host, calls)
}

#[test]
fn the_kubeadm_example_tries_apt_again() {
    let (_, calls) = after_the_kubeadm_example("[ -e failed ] || { touch failed; exit 100; }");
    assert!(calls.iter().any(|call| call.contains("kubeadm=1.34.1-*")), "{calls:?}");
}

#[test]
fn the_kubeadm_example_sets_the_cgroup_driver_whatever_containerds_defaults() {
    let (host, _) = after_the_kubeadm_example("");
    assert!(host.read("etc/containerd/config.toml").contains("SystemdCgroup = true"));
}
