//! Tests against the sandbox's emulator of Azure, in memory and in virtual time. They have no cluster.

mod access;
mod requests;

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use axum::{Router, body::Body};
use bytes::Bytes;
use http::{Request, Response};
use serde_json::{Value, json};
use tenon_runtime::{Client, Write, WriteGate};
use tenon_sandbox::{
    Emulator, EmulatorOptions, Fault,
    azure::{CLIENT_ID, CLIENT_SECRET, LOCATION, PRICES_PATH, RESOURCE_GROUP, SUBSCRIPTION, TENANT},
};
use tower::ServiceExt;

use crate::{
    Options, Transport,
    arm::{Arm, ArmError, Kind, Operation},
    class::Resolver,
    metrics::Metrics,
};

/// Nothing listens there, and nothing connects.
const ENDPOINT: &str = "https://127.0.0.1:1";

#[derive(Debug)]
struct Call {
    router: Router,
    /// How many more requests for a later page of a listing are refused with 429.
    pages_to_refuse: AtomicUsize,
}

#[async_trait]
impl Transport for Call {
    async fn send(&self, request: Request<Bytes>) -> Result<Response<Bytes>, String> {
        if request.uri().query().is_some_and(|query| query.contains("skiptoken"))
            && self.pages_to_refuse.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
        {
            return Ok(Response::builder().status(429).header("retry-after", 7).body(Bytes::new()).unwrap());
        }
        let Ok(response) = self.router.clone().oneshot(request.map(Body::from)).await;
        let (head, body) = response.into_parts();
        Ok(Response::from_parts(head, axum::body::to_bytes(body, usize::MAX).await.unwrap()))
    }
}

struct Azure {
    emulator: Emulator,
    call: Arc<Call>,
    arm: Arc<Arm>,
    options: Arc<Options>,
}

impl Azure {
    fn new() -> Self {
        let sizes = serde_json::from_value(json!(crate::sizes::builtin())).unwrap();
        let (emulator, router) = Emulator::in_memory(ENDPOINT, EmulatorOptions::new(sizes));
        let flags = [
            ("subscription-id", SUBSCRIPTION),
            ("resource-group", RESOURCE_GROUP),
            ("location", LOCATION),
            ("credential", "client-secret"),
            ("tenant-id", TENANT),
            ("client-id", CLIENT_ID),
            ("authority-host", ENDPOINT),
            ("resource-manager-endpoint", ENDPOINT),
            ("prices-endpoint", &format!("{ENDPOINT}{PRICES_PATH}")),
        ];
        let mut options =
            Options::from_flags(flags.map(|(flag, value)| format!("--azure-{flag}={value}"))).unwrap();
        let secret = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&secret, CLIENT_SECRET).unwrap();
        options.client_secret_file = Some(secret.path().into());
        let (options, call) = (Arc::new(options), Arc::new(Call { router, pages_to_refuse: 0.into() }));
        let metrics = Metrics::new(&mut Default::default());
        let arm = Arc::new(Arm::new(options.clone(), call.clone(), WriteGate::open(), metrics).unwrap());
        Self { emulator, call, arm, options }
    }

    fn inject(&self, fault: Fault) {
        self.emulator.inject(fault).unwrap();
    }

    fn operations_take(&self, time: Duration) {
        self.inject(Fault::OperationTime { time });
    }

    fn subnet(&self) -> String {
        self.arm.scope.in_group("Microsoft.Network/virtualNetworks/nodes/subnets/default")
    }

    /// Its API server has nothing, so only what a class asks of Azure can pass.
    fn resolver(&self) -> Resolver {
        let nothing = tower::service_fn(async |_| Response::builder().status(404).body(Body::empty()));
        let client =
            Client::new(kube::Client::new(nothing, "default"), WriteGate::default(), Default::default());
        Resolver { arm: self.arm.clone(), client, options: self.options.clone() }
    }

    async fn put(&self, kind: Kind, name: &str, body: &Value) -> Result<Operation, ArmError> {
        self.arm.put(&self.arm.scope.id(kind, name), body, Write::Launch).await
    }

    async fn put_nic(&self, name: &str) -> Result<Operation, ArmError> {
        let configuration = json!({"name": "a", "properties": {"subnet": {"id": self.subnet()}}});
        let body = json!({"location": LOCATION, "properties": {"ipConfigurations": [configuration]}});
        self.put(Kind::Nic, name, &body).await
    }

    async fn delete_nic(&self, name: &str) -> Operation {
        self.arm.delete(&self.arm.scope.id(Kind::Nic, name), Write::Removal).await.unwrap()
    }
}
