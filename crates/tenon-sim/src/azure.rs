//! The sandbox's Azure emulator, reached by a call in place of a connection.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use axum::{Router, body::Body};
use bytes::Bytes;
use http::{
    Method, Request, Response,
    header::{AUTHORIZATION, CONTENT_TYPE},
};
use serde_json::Value;
use tenon_sandbox::{
    Emulator, EmulatorOptions,
    azure::{CLIENT_ID, CLIENT_SECRET, LOCATION, PRICES_PATH, RESOURCE_GROUP, SUBSCRIPTION, TENANT},
};
use tower::ServiceExt;

use crate::{
    model::kubelet::Guests,
    replica::Process,
    scenario::{Fault, Setup},
    world::Shared,
};

/// Only for links and checks. Nothing listens there, and nothing connects.
const ENDPOINT: &str = "https://127.0.0.1:1";
/// The message of the panics that [`Fault::Panics`] causes.
pub(crate) const INJECTED_PANIC: &str = "a panic that the simulator injected";

#[derive(Clone)]
pub(crate) struct Azure {
    pub emulator: Arc<Emulator>,
    router: Router,
    world: Shared,
    /// How many of the emulator's logged requests the auditor has seen.
    seen: Arc<AtomicUsize>,
}

impl Azure {
    pub fn start(world: &Shared, setup: &Setup) -> Self {
        let options = EmulatorOptions {
            operation_time: setup.operation_time,
            boot_delay: setup.boot_delay,
            boot_jitter: setup.boot_jitter,
            nic_reservation: Duration::from_secs(180),
            ..EmulatorOptions::new(setup.sizes.clone())
        };
        let (emulator, router) = Emulator::in_memory(ENDPOINT, options);
        emulator.connect(Arc::new(Guests(world.clone())));
        Self { emulator: Arc::new(emulator), router, world: world.clone(), seen: Arc::default() }
    }

    pub fn flags() -> [String; 9] {
        [
            ("subscription-id", SUBSCRIPTION),
            ("resource-group", RESOURCE_GROUP),
            ("location", LOCATION),
            ("credential", "client-secret"),
            ("tenant-id", TENANT),
            ("client-id", CLIENT_ID),
            ("authority-host", ENDPOINT),
            ("resource-manager-endpoint", ENDPOINT),
            ("prices-endpoint", &format!("{ENDPOINT}{PRICES_PATH}")),
        ]
        .map(|(flag, value)| format!("--azure-{flag}={value}"))
    }

    /// Creates a resource as someone other than the controller does, whom the auditor does not watch.
    pub async fn put(&self, resource: &Value) -> anyhow::Result<()> {
        let form = url::form_urlencoded::Serializer::new(String::new())
            .extend_pairs([("grant_type", "client_credentials"), ("client_id", CLIENT_ID)])
            .extend_pairs([("client_secret", CLIENT_SECRET), ("scope", &format!("{ENDPOINT}/.default"))])
            .finish();
        let login = Request::post(format!("/{TENANT}/oauth2/v2.0/token"));
        let token =
            self.call(login.header(CONTENT_TYPE, "application/x-www-form-urlencoded").body(form)?).await?;
        let [token, id] = [&token["access_token"], &resource["id"]].map(|it| it.as_str().unwrap_or_default());
        let put = Request::put(format!("{id}?api-version=2024-03-01"))
            .header(AUTHORIZATION, format!("Bearer {token}"))
            .header(CONTENT_TYPE, "application/json");
        self.call(put.body(resource.to_string())?).await?;
        self.seen.store(self.emulator.requests().len(), Relaxed);
        Ok(())
    }

    async fn call(&self, request: Request<String>) -> anyhow::Result<Value> {
        let Ok(response) = self.router.clone().oneshot(request.map(Body::from)).await;
        let status = response.status();
        let body = serde_json::from_slice(&axum::body::to_bytes(response.into_body(), usize::MAX).await?)?;
        anyhow::ensure!(status.is_success(), "the emulator answered {status}: {body}");
        Ok(body)
    }

    fn show_writes(&self) {
        let requests = self.emulator.requests_from(self.seen.load(Relaxed));
        self.seen.fetch_add(requests.len(), Relaxed);
        self.world
            .with(|world| requests.iter().filter(|it| it.is_write()).for_each(|it| world.saw_write(it)));
    }
}

/// One process's way to Azure.
pub(crate) struct Connection {
    azure: Azure,
    process: Process,
}

impl Connection {
    pub fn new(azure: &Azure, process: &Process) -> Self {
        Self { azure: azure.clone(), process: process.clone() }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.process.fmt(f)
    }
}

#[async_trait]
impl tenon_azure::Transport for Connection {
    async fn send(&self, request: Request<Bytes>) -> Result<Response<Bytes>, String> {
        let Self { azure, process } = self;
        let latency = || tokio::time::sleep(Duration::from_millis(fastrand::u64(10..150)));
        latency().await;
        if azure.world.with(|world| world.faults().any(|it| matches!(it, Fault::Panics)))
            && fastrand::f64() < 0.2
        {
            // Unlike `panic!`, this prints nothing.
            std::panic::resume_unwind(Box::new(INJECTED_PANIC));
        }
        let is_write = ![Method::GET, Method::POST].contains(request.method());
        if process.is_dead() || (is_write && !azure.world.with(|world| world.survives_write(process))) {
            return std::future::pending().await;
        }
        // The first poll carries the request out, even one whose answer then hangs.
        let mut answer = std::pin::pin!(azure.router.clone().oneshot(request.map(Body::from)));
        let first = futures::poll!(&mut answer);
        azure.show_writes();
        let Ok(response) = match first {
            std::task::Poll::Ready(response) => response,
            std::task::Poll::Pending => answer.await,
        };
        let (head, body) = response.into_parts();
        latency().await;
        Ok(Response::from_parts(
            head,
            axum::body::to_bytes(body, usize::MAX).await.map_err(|it| it.to_string())?,
        ))
    }
}
