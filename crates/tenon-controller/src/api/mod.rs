//! Every write to the API server: gated, rate-limited, timed out, and shown in the index at once.

mod edit;
pub(crate) mod raw;
mod removal;

use std::time::Duration;

pub use edit::set as set_condition;
use parking_lot::Mutex;
use tenon_cloud::{Write, WriteGate};
use tokio::{sync::Semaphore, time::Instant};

use crate::{Error, Result, Settings};

/// Hundreds of claims can be edited at once. Each request in flight needs a connection, whose buffers
/// stay in the pool after it.
const EDITS_IN_FLIGHT: usize = 16;

pub struct Client {
    kube: kube::Client,
    gate: WriteGate,
    timeout: Duration,
    spacing: Duration,
    burst: Duration,
    /// When the bucket of writes will be full again.
    refilled_at: Mutex<Instant>,
    edits: Semaphore,
}

impl Client {
    pub(crate) fn new(kube: kube::Client, gate: WriteGate, settings: &Settings) -> Self {
        let spacing = Duration::from_secs(1) / settings.kube_client_qps.max(1);
        Self {
            kube,
            gate,
            timeout: settings.kube_client_timeout,
            spacing,
            burst: spacing.saturating_mul(settings.kube_client_burst),
            refilled_at: Mutex::new(Instant::now()),
            edits: Semaphore::new(EDITS_IN_FLIGHT),
        }
    }

    /// For building requests. Send them through [`Client::read`] or [`Client::write`].
    pub fn kube(&self) -> kube::Client {
        self.kube.clone()
    }

    pub async fn read<T>(&self, request: impl Future<Output = kube::Result<T>>) -> Result<T> {
        Ok(tokio::time::timeout(self.timeout, request).await.map_err(|_| Error::Timeout)??)
    }

    pub async fn write<T>(&self, write: Write, request: impl Future<Output = kube::Result<T>>) -> Result<T> {
        self.gate.check(write)?;
        let wait = {
            let (mut refilled_at, now) = (self.refilled_at.lock(), Instant::now());
            *refilled_at = (*refilled_at).max(now) + self.spacing;
            (*refilled_at - now).saturating_sub(self.burst)
        };
        if !wait.is_zero() {
            tokio::time::sleep(wait).await;
            self.gate.check(write)?;
        }
        self.read(request).await
    }
}
