//! Small things that every part of the sandbox needs.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use jiff::SignedDuration;
use ring::digest::{SHA256, digest};
use rustls::crypto::CryptoProvider;
use tokio_util::sync::CancellationToken;

/// Parses `500ms`, `2s`, `1m30s` or `0`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    text.parse::<SignedDuration>()
        .ok()
        .and_then(|signed| u32::try_from(signed.as_secs()).ok().and(Duration::try_from(signed).ok()))
        .ok_or_else(|| format!("{text:?} is not a duration such as 500ms, 2s or 1m30s"))
}

#[expect(deprecated, reason = "rcgen uses ring, and a second TLS provider would double the build")]
pub(crate) fn crypto() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

pub(crate) fn install_crypto() {
    // An error means that a provider is already installed.
    let _ = crypto().install_default();
}

pub(crate) fn sha256_hex(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(crate) fn uuid() -> String {
    let hex = format!("{:032x}", fastrand::u128(..));
    format!("{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

/// The time in whole seconds, as Kubernetes stores it.
pub(crate) fn now() -> String {
    format!("{:.0}", tenon_runtime::now())
}

/// Writes a file that only its owner can read, and that no reader sees half written.
pub(crate) fn write_private(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    let draft = path.with_added_extension("draft");
    OpenOptions::new()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(&draft)
        .and_then(|mut file| file.write_all(content.as_ref()))
        .and_then(|()| fs::rename(&draft, path))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Spawns a task that ends when `stop` is cancelled.
pub(crate) fn spawn_until(stop: &CancellationToken, task: impl Future<Output: Send> + Send + 'static) {
    let stop = stop.clone();
    tokio::spawn(async move { drop(stop.run_until_cancelled(task).await) });
}

/// Repeats `attempt` until it succeeds; after `patience` it returns the last error.
pub(crate) async fn retry<T, E, F>(patience: Duration, mut attempt: impl FnMut() -> F) -> Result<T, E>
where
    F: Future<Output = Result<T, E>>,
{
    let start = Instant::now();
    loop {
        match attempt().await {
            Err(_) if start.elapsed() < patience => {}
            outcome => return outcome,
        }
        let pause = (start.elapsed() / 8).clamp(Duration::from_millis(50), Duration::from_secs(1));
        tokio::time::sleep(pause).await;
    }
}

/// An HTTP client for loopback, which ignores the environment's proxies.
pub(crate) fn loopback_client() -> Result<reqwest::Client> {
    install_crypto();
    Ok(reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(Duration::from_secs(180)).build()?)
}
