//! The API client of every controller. It keeps kube's client to itself, and each method that writes takes a
//! [`Write`] for the gate to judge. So a write that bypasses the gate does not compile.

use std::{fmt::Debug, hash::Hash, sync::Arc, time::Duration};

use k8s_openapi::{NamespaceResourceScope, api::core::v1::Pod, apimachinery::pkg::version::Info};
use kube::{
    Resource,
    api::{ApiResource, DeleteParams, EvictParams, ListParams, ObjectList, Patch, PatchParams, PostParams},
    core::DynamicResourceScope,
};
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use tenon_api::names::MANAGER;
use tokio::time::Instant;

use crate::{
    Error, Result, Write, WriteGate,
    refusals::{self, Refusals},
};

/// A page is held whole while it is read, so this bounds the peak of memory.
pub(crate) const PAGE_SIZE: u32 = 100;

#[derive(Clone, Copy, Debug)]
pub struct ClientLimits {
    pub writes_per_second: u32,
    pub burst: u32,
    /// For the answer to one request. It starts once the rate limit has let the request go.
    pub timeout: Duration,
}

impl Default for ClientLimits {
    /// The rate is Karpenter's default.
    fn default() -> Self {
        Self { writes_per_second: 200, burst: 300, timeout: Duration::from_secs(15) }
    }
}

/// What a write is for, and whether its caller repeats it until it succeeds.
#[derive(Clone, Copy)]
pub struct WriteIntent {
    write: Write,
    refusal_key: Option<u64>,
}

impl From<Write> for WriteIntent {
    fn from(write: Write) -> Self {
        Self { write, refusal_key: None }
    }
}

impl WriteIntent {
    /// A write that is repeated, and that `identity` tells from others. Once the API server has refused it, it is
    /// sent less and less often, and fails with [`Error::RefusedBefore`] in between.
    pub fn repeated(write: Write, identity: impl Hash) -> Self {
        Self { write, refusal_key: Some(refusals::key(identity)) }
    }
}

#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    kube: kube::Client,
    gate: WriteGate,
    limits: ClientLimits,
    /// The rate limit's state (GCRA, a token bucket kept as one time): when the bucket will be full again.
    refilled_at: Mutex<Instant>,
    refusals: Mutex<Refusals>,
}

impl Client {
    /// `kube` must not retry by itself: it would repeat a refused eviction for minutes.
    pub fn new(kube: kube::Client, gate: WriteGate, limits: ClientLimits) -> Self {
        let refilled_at = Mutex::new(Instant::now());
        Self(Arc::new(Shared { kube, gate, limits, refilled_at, refusals: Mutex::default() }))
    }

    pub fn gate(&self) -> &WriteGate {
        &self.0.gate
    }

    /// The namespace that this process runs in.
    pub fn default_namespace(&self) -> &str {
        self.0.kube.default_namespace()
    }

    pub async fn apiserver_version(&self) -> Result<Info> {
        within(self.0.limits.timeout, self.0.kube.apiserver_version()).await
    }

    pub fn all<K: Resource<DynamicType = ()>>(&self) -> Api<K> {
        self.wrap(kube::Api::all(self.0.kube.clone()))
    }

    pub fn namespaced<K>(&self, namespace: &str) -> Api<K>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    {
        self.wrap(kube::Api::namespaced(self.0.kube.clone(), namespace))
    }

    /// For a kind that is known only at run time.
    pub fn dynamic<K>(&self, resource: &ApiResource, namespace: Option<&str>) -> Api<K>
    where
        K: Resource<DynamicType = ApiResource, Scope = DynamicResourceScope>,
    {
        let kube = self.0.kube.clone();
        self.wrap(match namespace {
            Some(namespace) => kube::Api::namespaced_with(kube, namespace, resource),
            None => kube::Api::all_with(kube, resource),
        })
    }

    fn wrap<K>(&self, ungated: kube::Api<K>) -> Api<K> {
        Api { ungated, client: self.clone(), timeout: self.0.limits.timeout }
    }

    /// Returns once the gate, the back-off and the rate limit all allow the write.
    async fn admit(&self, intent: WriteIntent) -> Result<()> {
        let Shared { gate, limits, refilled_at, refusals, .. } = &*self.0;
        gate.check(intent.write)?;
        intent.refusal_key.map_or(Ok(()), |key| refusals.lock().check(key, Instant::now()))?;
        let spacing = Duration::from_secs(1) / limits.writes_per_second.max(1);
        let wait = {
            let (mut refilled_at, now) = (refilled_at.lock(), Instant::now());
            *refilled_at = (*refilled_at).max(now) + spacing;
            (*refilled_at - now).saturating_sub(spacing.saturating_mul(limits.burst))
        };
        if !wait.is_zero() {
            tokio::time::sleep(wait).await;
            gate.check(intent.write)?;
        }
        Ok(())
    }
}

async fn within<T>(timeout: Duration, request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    Ok(tokio::time::timeout(timeout, request).await.map_err(|_| Error::Timeout)??)
}

/// The requests for one kind.
#[derive(Clone)]
pub struct Api<K> {
    /// Only for watches, and for the Lease, which is what opens the gate.
    pub(crate) ungated: kube::Api<K>,
    pub(crate) client: Client,
    timeout: Duration,
}

impl<K: Clone + Debug + DeserializeOwned> Api<K> {
    /// Shortens the wait for each answer.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(self.timeout), ..self }
    }

    pub async fn get(&self, name: &str) -> Result<K> {
        within(self.timeout, self.ungated.get(name)).await
    }

    pub async fn get_opt(&self, name: &str) -> Result<Option<K>> {
        within(self.timeout, self.ungated.get_opt(name)).await
    }

    pub async fn list(&self, params: &ListParams) -> Result<ObjectList<K>> {
        within(self.timeout, self.ungated.list(params)).await
    }

    /// Lists every object, a page at a time.
    pub async fn for_each(&self, mut visit: impl FnMut(K)) -> Result<()> {
        let mut params = ListParams::default().limit(PAGE_SIZE);
        loop {
            let page = self.list(&params).await?;
            page.items.into_iter().for_each(&mut visit);
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(());
            }
        }
    }

    pub async fn create(&self, intent: impl Into<WriteIntent>, object: &K) -> Result<K>
    where
        K: Serialize,
    {
        let params = PostParams { field_manager: Some(MANAGER.to_owned()), dry_run: false };
        self.write(intent.into(), self.ungated.create(&params, object)).await
    }

    pub async fn patch(&self, intent: impl Into<WriteIntent>, name: &str, patch: &Patch<Value>) -> Result<K> {
        self.write(intent.into(), self.ungated.patch(name, &patch_params(), patch)).await
    }

    pub async fn patch_status(
        &self,
        intent: impl Into<WriteIntent>,
        name: &str,
        patch: &Patch<Value>,
    ) -> Result<K> {
        self.write(intent.into(), self.ungated.patch_status(name, &patch_params(), patch)).await
    }

    /// Returns the object if finalizers keep it.
    pub async fn delete(
        &self,
        intent: impl Into<WriteIntent>,
        name: &str,
        params: &DeleteParams,
    ) -> Result<Option<K>> {
        Ok(self.write(intent.into(), self.ungated.delete(name, params)).await?.left())
    }

    async fn write<T>(
        &self,
        intent: WriteIntent,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T> {
        self.client.admit(intent).await?;
        let outcome = within(self.timeout, request).await;
        if let Some(key) = intent.refusal_key {
            self.client.0.refusals.lock().record(key, outcome.as_ref().err(), Instant::now(), fastrand::f64);
        }
        outcome
    }
}

impl Api<Pod> {
    /// A PodDisruptionBudget's refusal is an error with code 429.
    pub async fn evict(
        &self,
        intent: impl Into<WriteIntent>,
        name: &str,
        options: DeleteParams,
    ) -> Result<()> {
        let params = EvictParams { delete_options: Some(options), ..EvictParams::default() };
        self.write(intent.into(), self.ungated.evict(name, &params)).await.map(drop)
    }
}

fn patch_params() -> PatchParams {
    PatchParams { field_manager: Some(MANAGER.to_owned()), ..PatchParams::default() }
}
