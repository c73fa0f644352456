//! The real control plane: etcd, kube-apiserver, kube-scheduler and kube-controller-manager.

mod access;
mod audit;
mod commands;
mod federation;
mod manifests;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::api::GetParams;
use kube::core::Request;
use kube::{Api, Client};
use parking_lot::Mutex;
use rcgen::KeyPair;

pub(crate) use self::access::{Access, Credential, connect};
pub use self::audit::AuditEntry;
pub(crate) use self::audit::read_audit_log;
use self::commands::Layout;
pub(crate) use self::federation::FederatedCredential;
pub(crate) use self::manifests::{apply, service_account_token};
use crate::binaries::Binaries;
use crate::pki::Authority;
use crate::process::{Process, free_ports};
use crate::support::write_private;

/// How long a program may take to come up on a busy machine.
pub(crate) const START_TIMEOUT: Duration = Duration::from_secs(180);

/// Dropping it stops every process and removes the cluster's data.
pub(crate) struct ControlPlane {
    pub access: Access,
    pub authority: Authority,
    pub client: Client,
    pub federated_credential: FederatedCredential,
    layout: Layout,
    api_server: Mutex<Option<Process>>,
    others: Mutex<Vec<Process>>,
}

impl ControlPlane {
    /// Starts etcd and the API server, with their files in `dir`.
    pub async fn start(
        binaries: &Binaries,
        dir: &Path,
        audit_log: Option<PathBuf>,
        feature_gates: Option<&str>,
    ) -> Result<Self> {
        let mut attempts_left = 3;
        loop {
            attempts_left -= 1;
            match Self::start_once(binaries, dir, audit_log.clone(), feature_gates).await {
                Err(error) if attempts_left > 0 && error.to_string().contains("address already in use") => {}
                outcome => return outcome,
            }
        }
    }

    async fn start_once(
        binaries: &Binaries,
        dir: &Path,
        audit_log: Option<PathBuf>,
        feature_gates: Option<&str>,
    ) -> Result<Self> {
        let [api_port, etcd_port, peer_port] = free_ports()?;
        let (binaries, dir) = (binaries.clone(), dir.to_owned());
        let layout = Layout {
            binaries,
            dir,
            api_port,
            etcd_port,
            peer_port,
            audit_log,
            feature_gates: feature_gates.map(str::to_owned),
        };
        fs::create_dir_all(&layout.dir)?;
        let _ = fs::remove_dir_all(layout.etcd_data());
        let etcd = layout.etcd()?;

        let authority = Authority::new("tenon-sandbox")?;
        let (ca, server) = (authority.identity(), authority.loopback_server()?);
        let accounts = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let access = Access { port: api_port, ca: ca.certificate.clone() };
        let kubeconfig = |user| -> Result<String> {
            Ok(access.kubeconfig(&Credential::Certificate(authority.administrator(user)?)))
        };
        for (name, content) in [
            ("ca.crt", ca.certificate),
            ("ca.key", ca.key),
            ("server.crt", server.certificate),
            ("server.key", server.key),
            ("service-accounts.key", accounts.serialize_pem()),
            ("service-accounts.pub", accounts.public_key_pem()),
            ("audit-policy.yaml", audit::policy()),
            ("kube-scheduler.kubeconfig", kubeconfig("system:kube-scheduler")?),
            ("kube-controller-manager.kubeconfig", kubeconfig("system:kube-controller-manager")?),
        ] {
            write_private(&layout.dir.join(name), content)?;
        }
        let client = connect(&kubeconfig("tenon-sandbox")?).await?;
        let plane = Self {
            access,
            authority,
            client,
            federated_credential: FederatedCredential { public_key: accounts.public_key_raw().to_vec() },
            layout,
            api_server: Mutex::new(None),
            others: Mutex::new(vec![etcd]),
        };
        plane.restart_api_server().await?;
        apply(&plane.client, &manifests::node_joining(&plane).await?).await?;
        Ok(plane)
    }

    /// Starts the scheduler and the controller manager. The garbage collector looks for new kinds
    /// only every 30 s, so CRDs are best installed first.
    pub fn start_controllers(&self, has_real_nodes: bool) -> Result<()> {
        let started = [self.layout.controller_manager(has_real_nodes)?, self.layout.scheduler()?];
        self.others.lock().extend(started);
        Ok(())
    }

    /// Waits until pods can be created.
    pub async fn controllers_ready(&self) -> Result<()> {
        let accounts = Api::<ServiceAccount>::namespaced(self.client.clone(), "default");
        self.wait_for("kube-controller-manager", || accounts.get("default")).await
    }

    /// Kills the API server if it runs, starts it, and waits until it is ready.
    pub async fn restart_api_server(&self) -> Result<()> {
        {
            let mut server = self.api_server.lock();
            *server = None;
            *server = Some(self.layout.api_server()?);
        }
        self.wait_for("kube-apiserver", || async {
            let request = Request::new("").get("readyz", &GetParams::default())?;
            anyhow::Ok(self.client.request_text(request).await?)
        })
        .await
    }

    /// Fails if a process has exited.
    pub fn check(&self) -> Result<()> {
        self.others.lock().iter_mut().chain(self.api_server.lock().as_mut()).try_for_each(Process::check)
    }

    async fn wait_for<T, E, F>(&self, name: &str, probe: impl Fn() -> F) -> Result<()>
    where
        F: Future<Output = Result<T, E>>,
    {
        let start = Instant::now();
        loop {
            let answer = tokio::time::timeout(Duration::from_secs(5), probe()).await;
            let ready = answer.is_ok_and(|answer| answer.is_ok());
            self.check()?;
            if ready {
                return Ok(());
            }
            let logs = self.layout.dir.display();
            ensure!(start.elapsed() < START_TIMEOUT, "{name} did not become ready; its log is in {logs}");
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    pub async fn version(&self) -> Result<String> {
        let version =
            self.client.apiserver_version().await.context("cannot read the API server's version")?;
        Ok(version.git_version.split(['-', '+']).next().unwrap_or_default().to_owned())
    }

    pub fn stop(&self) {
        *self.api_server.lock() = None;
        self.others.lock().clear();
        let _ = fs::remove_dir_all(self.layout.etcd_data());
    }
}

impl Drop for ControlPlane {
    fn drop(&mut self) {
        self.stop();
    }
}
