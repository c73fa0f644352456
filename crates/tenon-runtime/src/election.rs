//! Lease election. Expiry is judged on this process's monotonic clock, never on another's wall clock.

use std::time::Duration;

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
};
use kube::{Api, api::PostParams};
use tokio::time::{Instant, sleep, timeout};

use crate::{Client, Error, Result, WriteGate};

pub struct LeaseSettings {
    /// Empty is the process's own.
    pub namespace: String,
    pub name: String,
    pub duration: Duration,
}

pub struct Election {
    api: Api<Lease>,
    name: String,
    identity: String,
    duration: Duration,
    gate: WriteGate,
    /// The Lease as last seen, and when that version was first seen.
    seen: Option<(Lease, Instant)>,
}

impl Election {
    /// A process that restarts under the same `identity` takes its Lease back at once.
    pub fn new(client: &Client, lease: LeaseSettings, identity: String, gate: WriteGate) -> Self {
        let LeaseSettings { namespace, name, duration } = lease;
        let api = client
            .namespaced(if namespace.is_empty() { client.default_namespace() } else { &namespace })
            .ungated;
        Self { api, name, identity, duration, gate, seen: None }
    }

    /// The leader stops writing this long after its last renewal, well before a standby may start. This and the
    /// retry period keep the proportions of client-go's defaults: 15 s, 10 s and 2 s.
    fn renew_deadline(&self) -> Duration {
        self.duration * 2 / 3
    }

    fn retry_period(&self) -> Duration {
        self.duration * 2 / 15
    }

    pub async fn acquire(&mut self) {
        let mut was_reported = false;
        loop {
            match self.try_acquire_or_renew().await {
                Ok(true) => return,
                Ok(false) => {}
                Err(error) if !std::mem::replace(&mut was_reported, true) => {
                    tracing::warn!(lease = self.name, %error, "cannot take the Lease");
                }
                Err(_) => {}
            }
            sleep(self.retry_period() / 2).await;
        }
    }

    /// Takes the Lease unless its holder shows signs of life, and then returns that holder.
    pub async fn take_if_abandoned(&mut self) -> Result<Option<String>> {
        let mut first_seen = None;
        while !self.try_acquire_or_renew().await? {
            let Some((lease, since)) = &self.seen else { continue };
            if *first_seen.get_or_insert(*since) != *since {
                return Ok(Some(holder(lease).unwrap_or_default().to_owned()));
            }
            sleep(self.retry_period() / 2).await;
        }
        Ok(None)
    }

    /// Renews the Lease, and returns once it is lost.
    pub async fn renew_until_lost(&mut self) {
        let mut renewed = Instant::now();
        while renewed.elapsed() < self.renew_deadline() {
            sleep(self.retry_period()).await;
            let started = Instant::now();
            match self.try_acquire_or_renew().await {
                Ok(true) => renewed = started,
                Ok(false) => break,
                Err(error) => tracing::warn!(lease = self.name, %error, "cannot renew the Lease"),
            }
        }
        self.gate.resign();
    }

    /// Lets a standby take over at once. Call it only after all work has stopped.
    pub async fn release(&mut self) {
        self.gate.resign();
        let release = async {
            let mut lease = self.api.get(&self.name).await?;
            if let Some(spec) =
                lease.spec.as_mut().filter(|spec| spec.holder_identity.as_ref() == Some(&self.identity))
            {
                spec.holder_identity = None;
                self.api.replace(&self.name, &PostParams::default(), &lease).await?;
            }
            Ok::<(), Error>(())
        };
        if let Err(error) = timeout(self.renew_deadline() / 3, release).await.unwrap_or(Err(Error::Timeout)) {
            tracing::warn!(lease = self.name, %error, "cannot release the Lease");
        }
    }

    /// Takes or renews the Lease, and opens the gate until the renew deadline. False if another holds it.
    async fn try_acquire_or_renew(&mut self) -> Result<bool> {
        let started = Instant::now();
        let outcome =
            timeout(self.renew_deadline() / 3, self.write_lease()).await.unwrap_or(Err(Error::Timeout));
        match &outcome {
            Ok(true) => self.gate.lead_until(started + self.renew_deadline()),
            Ok(false) => {}
            // A write whose reply was lost has changed the version.
            Err(_) => self.seen = self.seen.take().filter(|(lease, _)| !self.is_holder(lease)),
        }
        outcome
    }

    fn is_holder(&self, lease: &Lease) -> bool {
        holder(lease) == Some(self.identity.as_str())
    }

    async fn write_lease(&mut self) -> Result<bool> {
        if !self.seen.as_ref().is_some_and(|(lease, _)| self.is_holder(lease)) {
            let current = self.api.get_opt(&self.name).await?;
            if current.as_ref() != self.seen.as_ref().map(|(lease, _)| lease) {
                self.seen = current.map(|lease| (lease, Instant::now()));
            }
        }
        let written = match &self.seen {
            None => {
                let metadata = ObjectMeta { name: Some(self.name.clone()), ..ObjectMeta::default() };
                self.api
                    .create(&PostParams::default(), &self.as_holder(Lease { metadata, spec: None }))
                    .await?
            }
            Some((lease, since)) => {
                let seconds = lease.spec.as_ref().and_then(|spec| spec.lease_duration_seconds).unwrap_or(0);
                let is_live = since.elapsed() < Duration::from_secs(seconds.try_into().unwrap_or(0));
                if holder(lease).is_some() && !self.is_holder(lease) && is_live {
                    return Ok(false);
                }
                self.api.replace(&self.name, &PostParams::default(), &self.as_holder(lease.clone())).await?
            }
        };
        self.seen = Some((written, Instant::now()));
        Ok(true)
    }

    fn as_holder(&self, mut lease: Lease) -> Lease {
        let (now, is_renewal) = (Some(MicroTime(crate::now())), self.is_holder(&lease));
        let spec: &mut LeaseSpec = lease.spec.get_or_insert_default();
        if !is_renewal {
            spec.acquire_time.clone_from(&now);
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.holder_identity = Some(self.identity.clone());
        spec.lease_duration_seconds =
            Some(self.duration.as_millis().div_ceil(1000).try_into().unwrap_or(i32::MAX));
        spec.renew_time = now;
        lease
    }
}

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}
