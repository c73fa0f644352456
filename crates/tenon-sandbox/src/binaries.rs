//! Finds the Kubernetes and etcd programs, and fetches them on first use.

use std::env;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::process::Command;

use crate::support::{install_crypto, sha256_hex};

const MINOR: &str = "1.34";
const KUBERNETES_RELEASE: &str = "https://dl.k8s.io/release/v1.34.3";
const ETCD_VERSION: &str = "v3.6.5";
const ETCD_RELEASES: &str = "https://github.com/etcd-io/etcd/releases/download";

/// Paths of the programs that the sandbox runs.
#[derive(Clone, Debug)]
pub struct Binaries {
    pub etcd: PathBuf,
    pub api_server: PathBuf,
    pub scheduler: PathBuf,
    pub controller_manager: PathBuf,
    pub kubectl: PathBuf,
    /// Only tests of the join need kubeadm.
    pub kubeadm: Option<PathBuf>,
}

impl Binaries {
    fn within(dirs: &[PathBuf]) -> Result<Self> {
        let need = |name| find(dirs, name).with_context(|| format!("it holds no program named {name}"));
        Ok(Self {
            etcd: need("etcd")?,
            api_server: need("kube-apiserver")?,
            scheduler: need("kube-scheduler")?,
            controller_manager: need("kube-controller-manager")?,
            kubectl: need("kubectl")?,
            kubeadm: find(dirs, "kubeadm"),
        })
    }
}

/// Looks in `TENON_KUBE_BIN`, then in `PATH`, then in the user's cache, which it fills if need be.
/// Progress goes to standard error. Concurrent callers wait for the one that fills the cache.
pub async fn locate() -> Result<Binaries> {
    if let Some(dir) = variable("TENON_KUBE_BIN") {
        return Binaries::within(std::slice::from_ref(&dir))
            .with_context(|| format!("cannot use TENON_KUBE_BIN={}", dir.display()));
    }
    let path: Vec<PathBuf> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    if let Ok(found) = Binaries::within(&path) {
        return Ok(found);
    }
    let cache = variable("XDG_CACHE_HOME")
        .or_else(|| Some(variable("HOME")?.join(".cache")))
        .context("no cache directory: set HOME, XDG_CACHE_HOME or TENON_KUBE_BIN")?
        .join("tenon");
    fs::create_dir_all(&cache).with_context(|| format!("cannot create {}", cache.display()))?;
    let lock = File::create(cache.join("lock"))?;
    while let Err(error) = lock.try_lock() {
        ensure!(matches!(error, fs::TryLockError::WouldBlock), "cannot lock {}: {error}", cache.display());
        tokio::time::sleep(Duration::from_millis(200)).await;
    }

    let prefix = cache.join(format!("kubernetes-{MINOR}"));
    let bin = [prefix.join("bin")];
    let complete = prefix.join("complete");
    if !complete.exists() || Binaries::within(&bin).is_err() {
        eprintln!("Fetching Kubernetes {MINOR} and etcd into {} (first use only)", prefix.display());
        fill(&prefix, &path)
            .await
            .context("cannot fetch the control plane; TENON_KUBE_BIN can name a copy")?;
        File::create(complete)?;
    }
    Binaries::within(&bin).with_context(|| format!("cannot use {}", prefix.display()))
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn find(dirs: &[PathBuf], name: &str) -> Option<PathBuf> {
    let runnable = |file: fs::Metadata| file.is_file() && file.permissions().mode() & 0o111 != 0;
    let found = dirs.iter().map(|dir| dir.join(name)).find(|path| path.metadata().is_ok_and(runnable))?;
    std::path::absolute(found).ok()
}

async fn fill(prefix: &Path, path: &[PathBuf]) -> Result<()> {
    let clear = || if prefix.exists() { fs::remove_dir_all(prefix) } else { Ok(()) };
    if let Some(conda) = ["micromamba", "mamba", "conda"].iter().find_map(|name| find(path, name)) {
        clear()?;
        let mut create = Command::new(conda);
        create.args(["create", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"]);
        create.arg(prefix).arg("etcd");
        create.args(["server", "client", "node"].map(|part| format!("kubernetes-{part}={MINOR}")));
        match run(create).await {
            Ok(()) => return Ok(()),
            Err(error) => eprintln!("{error:#}; trying the release downloads"),
        }
    }
    clear()?;
    download_releases(&prefix.join("bin")).await
}

async fn run(mut command: Command) -> Result<()> {
    let program = command.as_std().get_program().display().to_string();
    let status = command.stdin(Stdio::null()).stdout(io::stderr()).kill_on_drop(true).status().await;
    let status = status.with_context(|| format!("cannot run {program}"))?;
    ensure!(status.success(), "{program} failed ({status})");
    Ok(())
}

async fn download_releases(bin: &Path) -> Result<()> {
    let arch = match (env::consts::OS, env::consts::ARCH) {
        ("linux", "x86_64") => "amd64",
        ("linux", "aarch64") => "arm64",
        (os, arch) => bail!("Kubernetes publishes no control plane for {os} on {arch}"),
    };
    install_crypto();
    let timeout = Duration::from_secs(60);
    let http = reqwest::Client::builder().no_gzip().connect_timeout(timeout).read_timeout(timeout).build()?;
    fs::create_dir_all(bin)?;
    for name in ["kube-apiserver", "kube-scheduler", "kube-controller-manager", "kubectl", "kubeadm"] {
        let url = format!("{KUBERNETES_RELEASE}/bin/linux/{arch}/{name}");
        download(&http, &url, &format!("{url}.sha256"), &bin.join(name)).await?;
        fs::set_permissions(bin.join(name), Permissions::from_mode(0o755))?;
    }
    let release = format!("{ETCD_RELEASES}/{ETCD_VERSION}");
    let folder = format!("etcd-{ETCD_VERSION}-linux-{arch}");
    let archive = bin.join("etcd.tar.gz");
    download(&http, &format!("{release}/{folder}.tar.gz"), &format!("{release}/SHA256SUMS"), &archive)
        .await?;
    let mut tar = Command::new("tar");
    tar.current_dir(bin).args(["-xzf", "etcd.tar.gz", "--strip-components=1", &format!("{folder}/etcd")]);
    run(tar).await?;
    Ok(fs::remove_file(archive)?)
}

/// Saves `url` if its SHA-256 is the one at `sums_url`: a bare digest, or `sha256sum` lines.
async fn download(http: &reqwest::Client, url: &str, sums_url: &str, to: &Path) -> Result<()> {
    let get = |url| async move { http.get(url).send().await?.error_for_status()?.bytes().await };
    let name = url.rsplit('/').next().unwrap_or(url);
    eprintln!("  {url}");
    let sums = get(sums_url).await?;
    let sums = String::from_utf8_lossy(&sums);
    let expected = sums
        .lines()
        .find_map(|line| {
            let mut words = line.split_whitespace();
            words.next().filter(|_| words.next().is_none_or(|file| file == name))
        })
        .with_context(|| format!("{sums_url} has no checksum for {name}"))?;
    let content = get(url).await?;
    let actual = sha256_hex(&content);
    ensure!(actual == expected, "{url} has the checksum {actual}, not {expected}");
    fs::write(to, content).with_context(|| format!("cannot write {}", to.display()))
}

#[cfg(test)]
mod tests {
    use axum::Router;
    use axum::routing::get;

    use super::*;
    use crate::support::loopback_client;

    #[tokio::test]
    async fn a_download_is_kept_only_when_its_checksum_matches() {
        let sums = format!("{}  other\n{}  tool\n", sha256_hex(b"other"), sha256_hex(b"program"));
        let app = Router::new()
            .route("/tool", get(async || "program"))
            .route("/sums", get(async move || sums))
            .route("/wrong", get(async || sha256_hex(b"another program")));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let base = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, app).into_future());
        let (http, dir) = (loopback_client().unwrap(), tempfile::tempdir().unwrap());
        let (url, to) = (format!("{base}/tool"), dir.path().join("tool"));

        let error = download(&http, &url, &format!("{base}/wrong"), &to).await.unwrap_err();
        assert!(error.to_string().contains("has the checksum"), "{error}");
        assert!(!to.exists());

        download(&http, &url, &format!("{base}/sums"), &to).await.unwrap();
        assert_eq!(fs::read(to).unwrap(), b"program");
    }
}
