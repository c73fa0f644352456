//! Lists and watches one kind for ever, and tells the write gate whether that works.
//!
//! kube's `watcher` reports each failure, but not that a watch has resumed on a kind that does not change.

use std::{fmt::Debug, pin::pin, time::Duration};

use futures::TryStreamExt;
use kube::{
    Resource,
    api::{ListParams, WatchEvent, WatchParams},
};
use serde::de::DeserializeOwned;
use tenon_api::Backoff;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::{Api, WriteGate, client::PAGE_SIZE};

const PAGE_TIMEOUT: Duration = Duration::from_secs(60);
/// The API server ends each watch after this long. One that outlasts it by [`OVERDUE`] has lost its connection.
const WATCH_SECONDS: u32 = 60;
const OVERDUE: Duration = Duration::from_secs(10);
/// A new watch counts as healthy once it has lasted this long. Errors and missed events come at its very start.
const CATCH_UP: Duration = Duration::from_millis(500);
const RETRY: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(5));
/// At the longest back-off, a lasting failure is logged about once a minute.
const FAILURES_PER_LOG_LINE: u32 = 12;

pub enum Event<K> {
    /// Every object that exists is about to be applied.
    ListBegan,
    /// Those that were not applied since [`Event::ListBegan`] are gone.
    ListEnded,
    Apply(K),
    Delete(K),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Required,
    /// Without its CRD there can be no such object, which is an empty listing.
    IfInstalled,
    /// Tenon can do without the kind, so a refusal or a missing CRD is an empty listing.
    IfPermitted,
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Kube(#[from] kube::Error),
    #[error("the API server did not answer in time")]
    Silence(#[from] tokio::time::error::Elapsed),
    #[error("the API server ended the watch at once")]
    Ended,
}

impl Failure {
    fn code(&self) -> Option<u16> {
        if let Self::Kube(kube::Error::Api(status)) = self { Some(status.code) } else { None }
    }
}

struct Watch<'a, K, F> {
    api: &'a kube::Api<K>,
    kind: &'a str,
    gate: &'a WriteGate,
    handle: F,
    /// Where to resume, unless a new listing is needed.
    version: Option<String>,
    /// In a row.
    failures: u32,
    has_seen_object: bool,
}

pub async fn follow<K>(api: Api<K>, kind: &str, need: Need, handle: impl FnMut(Event<K>))
where
    K: Resource + Clone + Debug + DeserializeOwned,
{
    let gate = api.client.gate();
    let mut watch =
        Watch { api: &api.ungated, kind, gate, handle, version: None, failures: 0, has_seen_object: false };
    gate.set_watch_health(kind, false);
    loop {
        let outcome = match watch.version.clone() {
            Some(version) => watch.resume(&version).await,
            None => watch.list().await,
        };
        let Err(failure) = outcome else { continue };
        let is_uninstalled = failure.code() == Some(404);
        // Objects that were there have not gone away just because the permission has.
        let is_forbidden = failure.code() == Some(403) && need == Need::IfPermitted && !watch.has_seen_object;
        // 504 is also the answer to a version from the future, as after etcd was restored.
        if is_forbidden
            || matches!(failure.code(), Some(404 | 410 | 504))
            || matches!(failure, Failure::Kube(kube::Error::SerdeError(_)))
        {
            watch.version = None;
        }
        if is_forbidden && watch.failures == 0 {
            tracing::warn!(kind, "not allowed to watch, so doing without; apply the roles of this release");
        }
        if is_uninstalled && need == Need::IfPermitted && watch.failures == 0 {
            tracing::warn!(kind, "not installed, so doing without; apply the CRDs of this release");
        }
        let is_empty = is_forbidden || (is_uninstalled && need != Need::Required);
        if is_empty {
            [Event::ListBegan, Event::ListEnded].into_iter().for_each(&mut watch.handle);
        } else if watch.failures.is_multiple_of(FAILURES_PER_LOG_LINE) && failure.code() != Some(410) {
            let hint =
                if is_uninstalled { "; install the CRDs: kubectl apply --server-side -f crds/" } else { "" };
            tracing::warn!(kind, error = %failure, "cannot watch{hint}");
        }
        gate.set_watch_health(kind, is_empty);
        sleep(RETRY.jittered(watch.failures, fastrand::f64())).await;
        watch.failures = watch.failures.saturating_add(1);
    }
}

impl<K: Resource + Clone + Debug + DeserializeOwned, F: FnMut(Event<K>)> Watch<'_, K, F> {
    async fn list(&mut self) -> Result<(), Failure> {
        (self.handle)(Event::ListBegan);
        let mut params = ListParams::default().limit(PAGE_SIZE);
        loop {
            let page = timeout(PAGE_TIMEOUT, self.api.list(&params)).await??;
            self.has_seen_object |= !page.items.is_empty();
            page.items.into_iter().map(Event::Apply).for_each(&mut self.handle);
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                self.version = Some(page.metadata.resource_version.unwrap_or_default());
                (self.handle)(Event::ListEnded);
                self.gate.set_watch_health(self.kind, true);
                return Ok(());
            }
        }
    }

    /// Returns when the API server ends the watch.
    async fn resume(&mut self, version: &str) -> Result<(), Failure> {
        let params = WatchParams::default().timeout(WATCH_SECONDS);
        let mut events = pin!(timeout(OVERDUE, self.api.watch(&params, version)).await??);
        let began = Instant::now();
        let mut is_established = false;
        loop {
            let wait =
                if is_established { Duration::from_secs(WATCH_SECONDS.into()) + OVERDUE } else { CATCH_UP };
            let event = match timeout_at(began + wait, events.try_next()).await {
                Ok(event) => event?,
                Err(silence) if is_established => return Err(silence.into()),
                Err(_) => {
                    (is_established, self.failures) = (true, 0);
                    self.gate.set_watch_health(self.kind, true);
                    continue;
                }
            };
            let (object, event): (_, fn(K) -> Event<K>) = match event {
                None => return if is_established { Ok(()) } else { Err(Failure::Ended) },
                Some(WatchEvent::Error(status)) => return Err(kube::Error::Api(status).into()),
                Some(WatchEvent::Bookmark(bookmark)) => {
                    self.version = Some(bookmark.metadata.resource_version);
                    continue;
                }
                Some(WatchEvent::Added(object) | WatchEvent::Modified(object)) => (object, Event::Apply),
                Some(WatchEvent::Deleted(object)) => (object, Event::Delete),
            };
            self.version.clone_from(&object.meta().resource_version);
            self.has_seen_object = true;
            (self.handle)(event(object));
        }
    }
}
