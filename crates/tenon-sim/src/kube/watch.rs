//! Watches, which can lag, fall silent, break and expire.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use axum::body::Body;
use jiff::Timestamp;
use serde_json::json;
use tenon_runtime::now;
use tokio::sync::watch;

use super::{Kind, server::status};
use crate::{
    replica::Process,
    scenario::Fault,
    world::{Shared, World, sleep_until},
};

struct Watch {
    world: Shared,
    process: Process,
    kind: Kind,
    /// The version of the last change that was sent.
    sent: u64,
    ends_at: Timestamp,
    changed: watch::Receiver<u64>,
    is_over: bool,
    /// The connection was lost without either end being told.
    is_silent: bool,
}

enum Next {
    Send(String),
    WaitUntil(Timestamp),
    End,
}

pub(super) fn stream(world: Shared, process: Process, kind: Kind, query: &BTreeMap<String, String>) -> Body {
    let number = |key: &str| query.get(key).and_then(|text| text.parse::<u64>().ok());
    let watch = Watch {
        changed: world.with(|world| world.store.log(kind).latest.subscribe()),
        sent: number("resourceVersion").unwrap_or(0),
        ends_at: now() + Duration::from_secs(number("timeoutSeconds").unwrap_or(1800)),
        world,
        process,
        kind,
        is_over: false,
        is_silent: false,
    };
    Body::from_stream(futures::stream::unfold(watch, |mut watch| async move {
        let line = watch.line().await?;
        Some((Ok::<_, Infallible>(line + "\n"), watch))
    }))
}

impl Watch {
    async fn line(&mut self) -> Option<String> {
        while !self.is_over {
            let next = self.world.clone().with(|world| self.next(world));
            if self.is_silent {
                std::future::pending::<()>().await;
            }
            match next {
                Next::Send(line) => return Some(line),
                Next::End => break,
                Next::WaitUntil(time) => tokio::select! {
                    _ = self.changed.changed() => {}
                    () = sleep_until(time) => {}
                },
            }
        }
        None
    }

    fn next(&mut self, world: &mut World) -> Next {
        let mut lag = world.usual_lag;
        for fault in world.faults() {
            match fault {
                Fault::ApiServerDown => return Next::End,
                Fault::WatchFails(kind) if *kind == self.kind => return Next::End,
                Fault::WatchLags(kind, more) if *kind == self.kind => lag += *more,
                Fault::WatchSilent(kind) if *kind == self.kind => self.is_silent = true,
                _ => {}
            }
        }
        self.is_silent |= world.is_cut_off(&self.process);
        let (version, log) = (world.store.version, world.store.log(self.kind));
        if self.sent < log.oldest {
            self.is_over = true;
            world.trace.reach("a watch expired");
            return Next::Send(
                json!({"type": "ERROR", "object": status(410, "too old resource version")}).to_string(),
            );
        }
        let next = log.changes.get(log.changes.partition_point(|change| change.version <= self.sent));
        match next {
            Some(change) if change.at + lag <= now() => {
                self.sent = change.version;
                Next::Send(format!(r#"{{"type":"{}","object":{}}}"#, change.verb, change.object.text()))
            }
            Some(_) if self.ends_at <= now() => Next::End,
            Some(change) => Next::WaitUntil(self.ends_at.min(change.at + lag)),
            None if self.ends_at <= now() => {
                self.is_over = true;
                let metadata = json!({"resourceVersion": version.to_string()});
                let object = json!({"apiVersion": self.kind.api_version(), "kind": self.kind.name(), "metadata": metadata});
                Next::Send(json!({"type": "BOOKMARK", "object": object}).to_string())
            }
            None => Next::WaitUntil(self.ends_at),
        }
    }
}
