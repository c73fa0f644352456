//! What every request passes before a service sees it: faults, authentication, and the log.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{Query, State};
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::http::{HeaderMap, Method, Uri};
use parking_lot::Mutex;
use serde_json::Value;

use super::RESOURCE_GRAPH_PATH;
use super::catalog::PRICES_PATH;
use super::cloud::Cloud;
use super::protocol::{ArmError, Outcome, Reply, Request, bad, server_error};
use super::throttle::too_many_requests;
use crate::LoggedRequest;
use crate::tripwire::{CONTROLLER_KILLED, Kill};

/// Longer than any client's timeout.
const HANG: Duration = Duration::from_secs(600);

enum Fate {
    Answer(Outcome),
    Hang,
    KillController,
}

pub(super) async fn receive(
    State(cloud): State<Arc<Mutex<Cloud>>>,
    Query(query): Query<BTreeMap<String, String>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Reply {
    if let Some(vm) = super::scheduled_events::vm_of(uri.path()) {
        return match headers.get("metadata").filter(|value| *value == "true").and(query.get("api-version")) {
            Some(_) => Reply::ok(cloud.lock().scheduled_events(vm)),
            None => {
                bad("BadRequest", "The header Metadata and the parameter api-version are required.").into()
            }
        };
    }
    let fate = {
        let mut cloud = cloud.lock();
        let body = serde_json::from_slice(&body).unwrap_or(Value::Null);
        let mut request =
            Request { method, uri, endpoint: cloud.endpoint.clone(), query, body, stale: false };
        let (fate, takes_effect_unheard) = cloud.decide(&mut request, &headers);
        let lost_answer = takes_effect_unheard.then(|| cloud.route(&request));
        cloud.record(&request, &fate, lost_answer);
        if let (Fate::KillController, Some(hooks)) = (&fate, &cloud.hooks) {
            hooks.kill_controller();
        }
        fate
    };
    match fate {
        Fate::Answer(outcome) => return outcome.unwrap_or_else(Reply::from),
        Fate::Hang => tokio::time::sleep(HANG).await,
        Fate::KillController => {}
    }
    ArmError::new(504, "GatewayTimeout", "The gateway did not receive a response in time.").into()
}

impl Cloud {
    /// The request's fate, and whether it is to take effect although a fault takes its answer.
    fn decide(&mut self, request: &mut Request, headers: &HeaderMap) -> (Fate, bool) {
        if request.uri.path() == PRICES_PATH {
            return (Fate::Answer(self.prices(request)), false);
        }
        if let Err(error) = self.admit(request, headers) {
            return (Fate::Answer(Err(error)), false);
        }
        if request.uri.path() == RESOURCE_GRAPH_PATH {
            return (Fate::Answer(self.faults.eviction_rates(request)), false);
        }
        let writes = request.method != Method::GET;
        if writes && let Some(kill) = self.faults.tripwire.count() {
            return (Fate::KillController, kill == Kill::AfterEffect);
        }
        if let Some((chaos, dice)) = &mut self.faults.chaos {
            let [throttle, error, hang, stale, takes_effect] =
                [chaos.throttle, chaos.error, chaos.hang, chaos.stale, 0.5].map(|share| dice.f64() < share);
            request.stale = stale;
            if throttle {
                return (Fate::Answer(Err(too_many_requests("the subscription", 1))), false);
            }
            if error || hang {
                let fate = if error { Fate::Answer(Err(server_error())) } else { Fate::Hang };
                return (fate, writes && takes_effect);
            }
        }
        (Fate::Answer(self.route(request)), false)
    }

    fn admit(&self, request: &Request, headers: &HeaderMap) -> Outcome<()> {
        let header = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let unauthorized = |code, message| Err(ArmError::new(401, code, message));
        match header(AUTHORIZATION).strip_prefix("Bearer ").map(|token| self.tokens.get(token)) {
            None => return unauthorized("AuthenticationFailed", "The 'Authorization' header is missing."),
            Some(None) => return unauthorized("InvalidAuthenticationToken", "The access token is invalid."),
            Some(Some(false)) => {
                return unauthorized("ExpiredAuthenticationToken", "The access token has expired.");
            }
            Some(Some(true)) => {}
        }
        let Some(version) = request.parameter("api-version") else {
            return Err(bad("MissingApiVersionParameter", "The api-version query parameter is required."));
        };
        if version.trim_end_matches("-preview").parse::<jiff::civil::Date>().is_err() {
            return Err(bad(
                "InvalidApiVersionParameter",
                format!("The api-version '{version}' is invalid."),
            ));
        }
        // It needs no role, and shows only what the identity may read.
        if request.uri.path() != RESOURCE_GRAPH_PATH {
            self.faults.authorize(request)?;
        }
        if [Method::PUT, Method::PATCH].contains(&request.method) {
            if !header(CONTENT_TYPE).starts_with("application/json") {
                return Err(ArmError::new(
                    415,
                    "UnsupportedMediaType",
                    "Only 'application/json' is supported.",
                ));
            }
            if !request.body.is_object() {
                return Err(bad("InvalidRequestContent", "The request content is not a JSON object."));
            }
        }
        Ok(())
    }

    fn record(&mut self, request: &Request, fate: &Fate, lost_answer: Option<Outcome>) {
        let (status, code) = match fate {
            Fate::Answer(Ok(reply)) => {
                (reply.status, reply.body.as_ref().and_then(|it| it["error"]["code"].as_str()))
            }
            Fate::Answer(Err(error)) => (error.status, Some(error.code)),
            Fate::Hang => (0, Some("Hang")),
            Fate::KillController => (0, Some(CONTROLLER_KILLED)),
        };
        self.log.push(LoggedRequest {
            time: tenon_runtime::now(),
            method: request.method.to_string(),
            path: request.uri.path().to_owned(),
            status,
            lost_status: lost_answer.map(|lost| lost.map_or_else(|error| error.status, |reply| reply.status)),
            code: code.map(str::to_owned),
            size: request.text("/properties/hardwareProfile/vmSize").map(str::to_owned),
        });
    }
}
