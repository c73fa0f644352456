//! One request: the write gate, rate limits, a token, a timeout and retries.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{
    HeaderMap, Method, Request,
    header::{AUTHORIZATION, CONTENT_TYPE},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, value::RawValue};
use tenon_api::Backoff;
use tenon_runtime::{Write, WriteGate};
use tokio::{sync::Semaphore, time::Instant};
use tracing::debug;
use url::Url;

use super::{
    ArmError, Refusal, Scope,
    credential::{Credential, SharedHttp},
    operation::Operation,
    throttle::Throttle,
    transport::{Transport, exchange, is_loopback},
};
use crate::{
    metrics::Metrics,
    options::{Options, SetupError},
};

/// Enough to ride out a dropped connection or a single 5xx. A longer outage is left to the caller's own retries.
const ATTEMPTS: u32 = 4;
/// Each request in flight needs a connection, whose buffers stay in the pool after it.
const IN_FLIGHT: usize = 32;
const RETRY: Backoff = Backoff::doubling(Duration::from_millis(250), ATTEMPTS - 1);
/// Far more pages than any listing has; one that never ends is an outage.
const MOST_PAGES: usize = 1000;

pub(crate) struct Arm {
    pub scope: Scope,
    pub options: Arc<Options>,
    endpoint: Url,
    transport: Arc<dyn Transport>,
    credential: Credential,
    pub(super) throttle: Throttle,
    in_flight: Semaphore,
    gate: WriteGate,
    metrics: Metrics,
}

pub(super) struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn retry_after(&self) -> Option<Duration> {
        self.header("retry-after")?
            .trim()
            .parse::<u32>()
            .ok()
            .map(|seconds| Duration::from_secs(seconds.min(3600).into()))
    }

    pub fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T, ArmError> {
        serde_json::from_slice(&self.body).map_err(unreadable)
    }
}

impl Arm {
    pub fn new(
        options: Arc<Options>,
        transport: Arc<dyn Transport>,
        gate: WriteGate,
        metrics: Metrics,
    ) -> Result<Self, SetupError> {
        let scope = Scope::new(&options)?;
        let endpoint = options.resource_manager();

        if endpoint.scheme() != "https" && !(endpoint.scheme() == "http" && is_loopback(&endpoint)) {
            return Err(SetupError::Invalid(
                "resource-manager-endpoint",
                "must use https, unless it is on loopback".into(),
            ));
        }
        let http = SharedHttp(transport.clone(), options.request_timeout);
        let credential = Credential::new(&options, Arc::new(http))?;
        Ok(Self {
            scope,
            endpoint,
            transport,
            credential,
            throttle: Throttle::new(options.request_share),
            in_flight: Semaphore::new(IN_FLIGHT),
            options,
            gate,
            metrics,
        })
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, ArmError> {
        self.read(self.url(path)).await?.json()
    }

    /// A POST that only reads.
    pub async fn query<T: DeserializeOwned>(&self, path: &str, body: &Value) -> Result<T, ArmError> {
        self.send(Method::POST, self.url(path), Some(body), None).await?.json()
    }

    /// `None` only if Azure says that there is no such resource.
    pub async fn find<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, ArmError> {
        match self.get(path).await {
            Err(error) if error.is_absent() => Ok(None),
            found => found.map(Some),
        }
    }

    pub async fn list<T: DeserializeOwned + Send>(&self, path: &str) -> Result<Vec<T>, ArmError> {
        let mut items = Vec::new();
        self.each(path, &mut |item| serde_json::from_str(item).map(|item| items.push(item))).await?;
        Ok(items)
    }

    /// Hands over each item of a listing as JSON text, holding one page at a time.
    pub async fn each(
        &self,
        path: &str,
        take: &mut (dyn FnMut(&str) -> serde_json::Result<()> + Send),
    ) -> Result<(), ArmError> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Page<'a> {
            #[serde(borrow)]
            value: Vec<&'a RawValue>,
            next_link: Option<String>,
        }
        let mut url = self.url(path);
        for _ in 0..MOST_PAGES {
            let reply = self.read(url).await?;
            let page: Page<'_> = reply.json()?;
            page.value.iter().try_for_each(|item| take(item.get())).map_err(unreadable)?;
            match page.next_link.filter(|link| !link.is_empty()) {
                Some(link) => url = follow(&self.endpoint, &link)?,
                None => return Ok(()),
            }
        }
        Err(ArmError::Unanswered("the listing does not end".into()))
    }

    /// Reads from outside Resource Manager, with no token. A request that gets no answer is sent again only if the
    /// host `has_answered` before: behind a firewall, each try would take a whole timeout.
    pub async fn get_anonymously<T: DeserializeOwned>(
        &self,
        url: &Url,
        has_answered: bool,
    ) -> Result<T, ArmError> {
        let mut attempt = 0;
        loop {
            let (error, retry_after) =
                match self.exchange(Request::get(url.as_str()).body(Bytes::new())).await {
                    Ok(reply) if reply.status == 200 => return reply.json(),
                    Ok(reply) => {
                        let error = ArmError::Refused(Refusal::from_reply(reply.status, &reply.body));
                        if !matches!(reply.status, 408 | 429 | 500..) {
                            return Err(error);
                        }
                        (error, reply.retry_after())
                    }
                    Err(error) if has_answered => (error, None),
                    Err(error) => return Err(error),
                };
            let wait = retry_after.unwrap_or_else(|| RETRY.jittered(attempt, fastrand::f64()));
            self.before_retry(&mut attempt, error, wait).await?;
        }
    }

    /// Waits, or gives up with `error`.
    async fn before_retry(&self, attempt: &mut u32, error: ArmError, wait: Duration) -> Result<(), ArmError> {
        *attempt += 1;
        if *attempt == ATTEMPTS || wait > self.options.request_timeout {
            return Err(error);
        }
        tokio::time::sleep(wait).await;
        Ok(())
    }

    pub async fn put(&self, path: &str, body: &Value, write: Write) -> Result<Operation, ArmError> {
        self.start(Method::PUT, path, Some(body), write).await
    }

    pub async fn patch(&self, path: &str, body: &Value) -> Result<Operation, ArmError> {
        self.start(Method::PATCH, path, Some(body), Write::Upkeep).await
    }

    pub async fn delete(&self, path: &str, write: Write) -> Result<Operation, ArmError> {
        match self.start(Method::DELETE, path, None, write).await {
            Err(error) if error.is_absent() => Ok(Operation::done()),
            started => started,
        }
    }

    async fn start(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
        write: Write,
    ) -> Result<Operation, ArmError> {
        let url = self.url(path);
        let reply = self.send(method, url.clone(), body, Some(write)).await?;
        Operation::started(&reply, url)
    }

    pub(super) async fn read(&self, url: Url) -> Result<Reply, ArmError> {
        self.send(Method::GET, url, None, None).await
    }

    /// Every request here is idempotent, so one that got no answer is simply sent again.
    async fn send(
        &self,
        method: Method,
        url: Url,
        body: Option<&Value>,
        write: Option<Write>,
    ) -> Result<Reply, ArmError> {
        let permitted = || write.map_or(Ok(()), |write| self.gate.check(write));
        let mut attempt = 0;
        loop {
            permitted()?;
            let held = self.throttle.held_for(&method);
            if held > self.options.request_timeout {
                return Err(ArmError::Throttled(held));
            }
            self.throttle.admit(&method, is_network(url.path())).await;
            let turn = self.in_flight.acquire().await;
            let token = self.credential.token().await?;
            let request = Request::builder()
                .method(method.clone())
                .uri(url.as_str())
                .header(AUTHORIZATION, format!("Bearer {}", token.secret()));
            let request = match body {
                Some(body) => request.header(CONTENT_TYPE, "application/json").body(body.to_string().into()),
                None => request.body(Bytes::new()),
            };
            // Leadership may have ended during the waits above.
            permitted()?;
            let sent = Instant::now();
            let outcome = self.exchange(request).await;
            drop(turn);
            let status = outcome.as_ref().ok().map(|reply| reply.status);
            let duration = sent.elapsed();
            self.metrics.request(method.as_str(), resource_type(url.path()), status, duration);
            // The query is left out: that of an operation's URL holds a signature.
            debug!(%method, path = url.path(), status, ?duration, "ARM request");

            let backoff = RETRY.jittered(attempt, fastrand::f64());
            let (error, wait) = match outcome {
                Err(error) => (error, backoff),
                Ok(reply) if (200..300).contains(&reply.status) => return Ok(reply),
                Ok(reply) => self.after_refusal(&method, &reply, backoff)?,
            };
            self.before_retry(&mut attempt, error, wait).await?;
        }
    }

    async fn exchange(&self, request: http::Result<Request<Bytes>>) -> Result<Reply, ArmError> {
        let response = exchange(&*self.transport, request, self.options.request_timeout).await;
        let (head, body) = response.map_err(ArmError::Unanswered)?.into_parts();
        Ok(Reply { status: head.status.as_u16(), headers: head.headers, body })
    }

    /// How long to wait before asking again, or an error if asking again is no use.
    fn after_refusal(
        &self,
        method: &Method,
        reply: &Reply,
        backoff: Duration,
    ) -> Result<(ArmError, Duration), ArmError> {
        let refusal = Refusal::from_reply(reply.status, &reply.body);
        let wait = reply.retry_after().unwrap_or(backoff);
        match reply.status {
            429 => {
                // These two concern one resource; anything else, the subscription. Network nests the first in a
                // `RetryableError`.
                let concerns_one = |cause: &Refusal| {
                    matches!(
                        cause.code.as_str(),
                        "RetryableErrorDueToAnotherOperation" | "OperationNotAllowed"
                    )
                };
                if !refusal.causes().any(concerns_one) {
                    self.throttle.hold(method, wait);
                }
                Ok((ArmError::Throttled(wait), wait))
            }
            408 | 500 | 502 | 503 | 504 => Ok((ArmError::Refused(refusal), wait)),
            401 => {
                self.credential.renew();
                Ok((ArmError::Refused(refusal), wait))
            }
            _ => Err(ArmError::Refused(refusal)),
        }
    }

    /// `path` may end in a query.
    fn url(&self, path: &str) -> Url {
        let mut url = self.endpoint.clone();
        let (path, query) =
            path.split_once('?').map_or((path, String::new()), |(path, query)| (path, format!("&{query}")));
        url.set_path(path);
        url.set_query(Some(&format!("api-version={}{query}", api_version(path))));
        url
    }
}

fn unreadable(error: serde_json::Error) -> ArmError {
    ArmError::Unanswered(format!("the reply cannot be read: {error}"))
}

/// A link from a reply. One to another host is refused, since the token would go with it.
pub(crate) fn follow(from: &Url, link: &str) -> Result<Url, ArmError> {
    let url =
        from.join(link).ok().filter(|url| url.scheme() == from.scheme() && url.origin() == from.origin());
    url.ok_or_else(|| ArmError::Unanswered("the reply links to another host".into()))
}

fn is_network(path: &str) -> bool {
    super::segment(path, "providers")
        .is_some_and(|provider| provider.eq_ignore_ascii_case("Microsoft.Network"))
}

/// The last type in a path. Names sit between the types, so metrics get few values.
fn resource_type(path: &str) -> &str {
    path.split('/').skip(1).step_by(2).last().unwrap_or_default()
}

fn api_version(path: &str) -> &'static str {
    match resource_type(path).to_ascii_lowercase().as_str() {
        // These can follow the ID of any provider's resource.
        "permissions" | "denyassignments" => "2022-04-01",
        _ if is_network(path) => "2024-03-01",
        "skus" => "2021-07-01",
        "resources" => "2022-10-01",
        // Galleries have API versions of their own, which the marketplace does not know.
        "images" | "versions" if super::segment(path, "publishers").is_none() => "2023-07-03",
        "disks" | "diskencryptionsets" => "2024-03-02",
        _ => "2024-07-01",
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use reqwest::header::{HeaderName, HeaderValue};

    use super::*;

    fn retry_after(value: &[u8]) -> Option<Duration> {
        let header = (HeaderName::from_static("retry-after"), HeaderValue::from_bytes(value).ok()?);
        Reply { status: 429, headers: HeaderMap::from_iter([header]), body: Bytes::new() }.retry_after()
    }

    proptest! {
        #[test]
        fn fuzz_retry_after_is_at_most_an_hour(seconds: u32, shift in 0..32, text in r"([0-9]{1,12}|[-+. ]|.){0,4}") {
            let seconds = u64::from(seconds >> shift);
            let read = retry_after(format!(" {seconds} ").as_bytes());
            prop_assert_eq!(read, Some(Duration::from_secs(seconds.min(3600))));
            prop_assert!(retry_after(text.as_bytes()) <= Some(Duration::from_secs(3600)));
        }

        #[test]
        fn fuzz_no_link_takes_the_token_elsewhere(link in r"(https?:|blob:|//|[/\\@:?#.]|arm\.example|other\.example|8443|.){0,8}") {
            if let Ok(url) = follow(&Url::parse("https://arm.example/a").unwrap(), &link) {
                prop_assert_eq!((url.scheme(), url.host_str(), url.port()), ("https", Some("arm.example"), None));
            }
        }
    }
}
