//! Every write to the API server: gated, rate-limited, timed out, and shown in the index at once.

mod edit;
pub(crate) mod raw;
mod refusals;
mod removal;

use std::{hash::Hash, time::Duration};

pub use edit::{add_finalizer, set as set_condition};
use parking_lot::Mutex;
pub(crate) use refusals::HELD_BACK;
use tenon_cloud::{Write, WriteGate};
use tokio::{sync::Semaphore, time::Instant};

use crate::{Error, Result, Settings};

/// Hundreds of claims can be edited at once. Each request in flight needs a connection, whose buffers
/// stay in the pool after it.
const EDITS_IN_FLIGHT: usize = 16;

/// Writes wait for the rate limit in the order of their coming. With few evictions in that line, the drain of a
/// whole pool does not delay the claims for its pods.
const EVICTIONS_IN_FLIGHT: usize = 8;

pub struct Client {
    kube: kube::Client,
    gate: WriteGate,
    timeout: Duration,
    spacing: Duration,
    burst: Duration,
    /// When the bucket of writes will be full again.
    refilled_at: Mutex<Instant>,
    edits: Semaphore,
    evictions: Semaphore,
    /// Apart from evictions, so that a webhook which makes those hang does not delay a deadline.
    pod_deletions: Semaphore,
    refusals: Mutex<refusals::Refusals>,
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
            evictions: Semaphore::new(EVICTIONS_IN_FLIGHT),
            pod_deletions: Semaphore::new(EVICTIONS_IN_FLIGHT),
            refusals: Mutex::default(),
        }
    }

    /// For building requests. Send them through [`Client::read`] or [`Client::write`].
    pub fn kube(&self) -> kube::Client {
        self.kube.clone()
    }

    pub async fn read<T>(&self, request: impl Future<Output = kube::Result<T>>) -> Result<T> {
        Ok(tokio::time::timeout(self.timeout, request).await.map_err(|_| Error::Timeout)??)
    }

    /// As [`Client::write`], for a write that its caller repeats until it succeeds. `what` identifies it. Once
    /// the API server has refused it, it is sent less and less often, and fails with that refusal in between.
    pub async fn change<T>(
        &self,
        write: Write,
        what: impl Hash,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T> {
        self.gate.check(write)?;
        let key = refusals::key(what);
        self.refusals.lock().check(key, Instant::now())?;
        let outcome = self.write(write, request).await;
        self.refusals.lock().record(key, outcome.as_ref().err(), Instant::now());
        outcome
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
