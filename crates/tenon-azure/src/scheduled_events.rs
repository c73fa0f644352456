//! Azure's Scheduled Events, as a VM reads them from its metadata service.

use std::time::Duration;

use serde::Deserialize;
use tenon_api::{Notice, NoticeKind};
use url::Url;

use crate::arm::with_sources;

/// A real reply has a few hundred bytes for each event.
const LONGEST_REPLY: usize = 256 << 10;

pub struct ScheduledEvents {
    client: reqwest::Client,
    url: Url,
    vm: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Reply {
    events: Vec<Event>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Event {
    event_type: String,
    resources: Vec<String>,
    /// Empty once the event has started.
    #[serde(default)]
    not_before: String,
}

impl ScheduledEvents {
    /// `timeout` is for the whole of one reply.
    pub fn new(endpoint: &str, vm: &str, timeout: Duration) -> Result<Self, String> {
        let url =
            format!("{}/metadata/scheduledevents?api-version=2020-07-01", endpoint.trim_end_matches('/'));
        let url = Url::parse(&url)
            .ok()
            .filter(|url| url.scheme() == "http")
            .ok_or("the endpoint is not an http URL")?;
        // The service is plain HTTP, so no certificates are loaded, and it refuses requests that come through a proxy.
        let builder = reqwest::Client::builder()
            .no_proxy()
            .tls_certs_only([])
            .redirect(reqwest::redirect::Policy::none());
        let client = builder.timeout(timeout).build().map_err(|error| with_sources(&error))?;
        Ok(Self { client, url, vm: vm.to_owned() })
    }

    /// The most pressing notice for this VM. An error says nothing about it.
    pub async fn notice(&self) -> Result<Option<Notice>, String> {
        let cause = |error: reqwest::Error| with_sources(&error);
        let mut reply =
            self.client.get(self.url.clone()).header("Metadata", "true").send().await.map_err(cause)?;
        if reply.status() != 200 {
            return Err(format!("the answer is {}", reply.status()));
        }
        let mut body = Vec::new();
        while let Some(chunk) = reply.chunk().await.map_err(cause)? {
            if body.len() + chunk.len() > LONGEST_REPLY {
                return Err(format!("the reply is longer than {LONGEST_REPLY} bytes"));
            }
            body.extend_from_slice(&chunk);
        }
        notice_in(&body, &self.vm)
    }
}

fn notice_in(body: &[u8], vm: &str) -> Result<Option<Notice>, String> {
    let reply: Reply =
        serde_json::from_slice(body).map_err(|error| format!("the reply cannot be read: {error}"))?;
    let mut notices = Vec::new();
    for event in
        reply.events.iter().filter(|event| event.resources.iter().any(|name| name.eq_ignore_ascii_case(vm)))
    {
        // A kind that Azure adds later must not hide the others.
        let Ok(kind) = event.event_type.parse() else { continue };
        let notice = Notice::new(kind, &event.not_before);
        if notice.at.is_none() && !event.not_before.is_empty() {
            return Err(format!("the time of a {kind} cannot be read"));
        }
        notices.push(notice);
    }
    // Maintenance that is days away must not hide what comes sooner.
    Ok(notices.into_iter().min_by_key(|it| {
        (it.kind != NoticeKind::Preempt, it.kind == NoticeKind::Freeze, it.at.is_none(), it.at, it.kind)
    }))
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tenon_api::NoticeKind::{Preempt, Reboot};

    use super::*;

    #[test]
    fn only_a_whole_reply_counts_and_in_it_the_most_pressing_event_of_this_vm() {
        const TIME: &str = "Sat, 01 Aug 2026 05:41:02 GMT";
        let event =
            |kind, vm, time| json!({"EventType": kind, "Resources": ["other", vm], "NotBefore": time});
        for (reply, expected) in [
            (json!({"Events": []}), Some(None)),
            (
                json!({"Events": [event("Redeploy", "vm", "Sat, 08 Aug 2026 05:41:02 GMT"), event("Reboot", "vm", TIME)]}),
                Some(Some(Reboot)),
            ),
            (json!({"Events": [event("Preempt", "vm2", TIME)]}), Some(None)),
            (json!({"Events": [event("Freeze", "vm", ""), event("Reboot", "VM", TIME)]}), Some(Some(Reboot))),
            (json!({"Events": [event("Melt", "vm", "?"), event("Preempt", "vm", "")]}), Some(Some(Preempt))),
            (json!({"Events": [event("Preempt", "vm", "soon")]}), None),
            (json!({"Events": [{"EventType": "Preempt"}]}), None),
            (json!({}), None),
        ] {
            let found = notice_in(reply.to_string().as_bytes(), "vm").ok();
            assert_eq!(found.map(|notice| notice.map(|it| it.kind)), expected, "{reply}");
        }
    }
}
