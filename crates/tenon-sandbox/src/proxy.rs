//! Stands between the controller and the API server, so that its requests can be counted and disturbed.

use std::sync::Arc;

use anyhow::Result;
use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, USER_AGENT};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use futures::stream;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::LoggedRequest;
use crate::cluster::Access;
use crate::request_log::RequestLog;
use crate::supervisor::Supervisor;
use crate::support::spawn_until;
use crate::tripwire::{CONTROLLER_KILLED, Kill, Tripwire};

pub(crate) struct Proxy {
    /// Plain HTTP. The proxy holds no credential: it passes the client's own token on.
    pub url: String,
    upstream: String,
    http: reqwest::Client,
    tripwire: Arc<Tripwire>,
    supervisor: Arc<Supervisor>,
    /// The share of writes that fail.
    chaos: Mutex<(f64, fastrand::Rng)>,
    /// Cancelled to expire the watches that are open.
    watches: Mutex<CancellationToken>,
    writes: Mutex<RequestLog>,
}

impl Proxy {
    pub async fn start(
        access: &Access,
        tripwire: Arc<Tripwire>,
        supervisor: Arc<Supervisor>,
        stop: &CancellationToken,
    ) -> Result<Arc<Self>> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let ca = reqwest::Certificate::from_pem(access.ca.as_bytes())?;
        let proxy = Arc::new(Self {
            url: format!("http://{}", listener.local_addr()?),
            upstream: access.url(),
            http: reqwest::Client::builder().no_proxy().no_gzip().tls_certs_only([ca]).build()?,
            tripwire,
            supervisor,
            chaos: Mutex::new((0.0, fastrand::Rng::with_seed(0))),
            watches: Mutex::default(),
            writes: Mutex::default(),
        });
        let app = Router::new().fallback(receive).with_state(proxy.clone());
        spawn_until(stop, axum::serve(listener, app).into_future());
        Ok(proxy)
    }

    pub fn fail_writes(&self, share: f64, seed: u64) {
        *self.chaos.lock() = (share, fastrand::Rng::with_seed(seed));
    }

    pub fn expire_watches(&self) {
        std::mem::take(&mut *self.watches.lock()).cancel();
    }

    pub fn writes(&self, first: usize) -> Vec<LoggedRequest> {
        self.writes.lock().starting_at(first)
    }

    async fn write(self: Arc<Self>, request: reqwest::RequestBuilder, method: Method, uri: Uri) -> Response {
        let kill = self.tripwire.count();
        let (fails, takes_effect) = {
            let (share, dice) = &mut *self.chaos.lock();
            (dice.f64() < *share, dice.bool())
        };
        let is_sent = kill.map_or(!fails || takes_effect, |kill| kill == Kill::AfterEffect);
        let answer = if is_sent { request.send().await.ok() } else { None };
        if kill.is_some() {
            // A controller that the sandbox did not start just loses the reply.
            let _ = self.supervisor.kill();
        }
        let (is_lost, status) = (kill.is_some() || fails, answer.as_ref().map(|it| it.status().as_u16()));
        self.writes.lock().push(LoggedRequest {
            time: Timestamp::now(),
            method: method.to_string(),
            path: uri.path().to_owned(),
            status: status.filter(|_| !is_lost).unwrap_or(0),
            lost_status: status.filter(|_| is_lost),
            code: kill.map(|_| CONTROLLER_KILLED.to_owned()),
            size: None,
        });
        relay(answer.filter(|_| !is_lost), None).await
    }
}

async fn receive(
    State(proxy): State<Arc<Proxy>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let target = uri.path_and_query().map_or("/", |target| target.as_str());
    let mut request = proxy.http.request(method.clone(), format!("{}{target}", proxy.upstream)).body(body);
    for name in [ACCEPT, AUTHORIZATION, CONTENT_TYPE, USER_AGENT] {
        if let Some(value) = headers.get(&name) {
            request = request.header(name, value);
        }
    }
    // No decision rests on an event, and the Lease is renewed whatever else goes on.
    let is_routine = uri.path().ends_with("/events") || uri.path().starts_with("/apis/coordination.k8s.io/");
    if method != Method::GET && !is_routine {
        // A task of its own carries the write out and logs it, even if the client dies meanwhile.
        let written = tokio::spawn(proxy.write(request, method, uri)).await;
        return written.unwrap_or_else(|_| unavailable());
    }
    let is_watch = uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "watch=true"));
    let expiry = is_watch.then(|| proxy.watches.lock().clone());
    relay(request.send().await.ok(), expiry).await
}

async fn relay(answer: Option<reqwest::Response>, expiry: Option<CancellationToken>) -> Response {
    let Some(answer) = answer else { return unavailable() };
    let status = answer.status();
    let kind = answer.headers().get(CONTENT_TYPE).map(|kind| [(CONTENT_TYPE, kind.clone())]);
    match expiry.filter(|_| status.is_success()) {
        Some(expiry) => (status, kind, watch_events(answer, expiry)).into_response(),
        None => {
            answer.bytes().await.map_or_else(|_| unavailable(), |body| (status, kind, body).into_response())
        }
    }
}

/// Passes whole lines on, so that the expiry never lands inside an event.
fn watch_events(answer: reqwest::Response, expiry: CancellationToken) -> Body {
    Body::from_stream(stream::try_unfold(Some((answer, expiry, Vec::new())), |open| async move {
        let Some((mut answer, expiry, mut lines)) = open else { return Ok(None) };
        let Some(chunk) = expiry.run_until_cancelled(answer.chunk()).await else {
            let event =
                json!({"type": "ERROR", "object": failure(410, "Expired", "too old resource version")});
            return Ok(Some((format!("{event}\n").into_bytes(), None)));
        };
        let Some(chunk) = chunk? else { return reqwest::Result::Ok(None) };
        lines.extend(chunk);
        let rest = lines.split_off(lines.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1));
        Ok(Some((lines, Some((answer, expiry, rest)))))
    }))
}

fn failure(code: u16, reason: &str, message: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": message})
}

fn unavailable() -> Response {
    let body = failure(503, "ServiceUnavailable", "the API server gave no answer");
    (StatusCode::SERVICE_UNAVAILABLE, axum::Json(body)).into_response()
}
