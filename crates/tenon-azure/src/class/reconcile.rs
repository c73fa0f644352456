//! The class controller: it watches AzureNodeClasses, and carries out the steps that `step` decides on.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kube::{ResourceExt, core::DeserializeGuard};
use parking_lot::Mutex;
use tenon_api::ImageState;
use tenon_cloud::CloudError;
use tenon_runtime::{
    Error, Queue, ReconcileErrors, Requeue, Result,
    watch::{Need, follow},
};
use tokio::time::Instant;
use tracing::warn;

use super::{
    AzureNodeClass, CLASS_KIND, ClassCache, Resolver,
    step::{self, Progress, Step, View},
    writes,
};
use crate::{arm::ArmError, instance::Inventory};

/// A check can wait minutes for Azure. With any limit, a few slow classes would delay the others.
const CLASSES_AT_ONCE: usize = usize::MAX;

pub(crate) struct ClassController {
    resolver: Resolver,
    cache: Arc<ClassCache>,
    inventory: Arc<Inventory>,
    /// By class name. A reconcile takes its entry out while it runs.
    progress: Mutex<BTreeMap<String, Progress>>,
}

impl ClassController {
    pub fn new(resolver: Resolver, cache: Arc<ClassCache>, inventory: Arc<Inventory>) -> Self {
        Self { resolver, cache, inventory, progress: Mutex::default() }
    }

    pub async fn run(&self, errors: &ReconcileErrors) {
        let queue = Queue::default();
        let classes = self.resolver.client.all::<DeserializeGuard<AzureNodeClass>>();
        let enqueue = |event| self.cache.apply(event).iter().for_each(|name| queue.add(name));
        let follow_verdicts = async {
            loop {
                self.cache.judged.notified().await;
                self.cache.names().iter().for_each(|name| queue.add(name));
            }
        };
        tokio::join!(
            follow_verdicts,
            follow(classes, CLASS_KIND.kind, Need::Required, enqueue),
            queue.run(errors, "nodeclass", CLASSES_AT_ONCE, |name| self.reconcile(name)),
        );
    }

    async fn reconcile(&self, name: String) -> Result<Requeue> {
        let earlier = self.progress.lock().remove(&name);
        let Some(class) = self.cache.object(&name) else { return Ok(None) };
        let mut progress = Progress::resume(earlier, &class, Instant::now());
        progress.learn(&self.cache.image_history(&name), Instant::now());
        let outcome = self.take_step(&class, &mut progress).await;
        if let Some(checks) = &progress.checks {
            self.cache.publish(&class, checks);
        }
        self.progress.lock().insert(name, progress);
        outcome.map(Some)
    }

    /// Returns how long to wait before the next step, unless the class changes sooner.
    async fn take_step(&self, class: &AzureNodeClass, progress: &mut Progress) -> Result<Duration> {
        let Resolver { client, options, .. } = &self.resolver;
        let view = View { class, progress, is_leading: client.gate().is_leading(), options };
        match step::next(&view, Instant::now(), tenon_runtime::now()) {
            Step::Wait(wait) => return Ok(wait),
            Step::Check { with_secret } => {
                self.check(class, progress, with_secret).await;
                return Ok(Duration::ZERO);
            }
            Step::Retag { keys } => return self.retag(class, progress, &keys).await.map(|()| Duration::ZERO),
            Step::WriteMetadata { hash } => writes::set_finalizer_and_hash(client, class, hash).await?,
            Step::WriteStatus(status) => {
                let stored = writes::set_status(client, class, &status).await?.and_then(|class| class.status);
                if stored.is_some_and(|stored| stored.image_versions.is_empty())
                    && !status.image_versions.is_empty()
                {
                    let wait = step::requeue_after(&view, Instant::now());
                    progress.pruned_versions = Some(status.image_versions);
                    return Ok(wait);
                }
            }
            Step::RemoveFinalizerIfUnused => writes::remove_finalizer_if_unused(client, class).await?,
        }
        Ok(step::requeue_after(&view, Instant::now()))
    }

    async fn check(&self, class: &AzureNodeClass, progress: &mut Progress, with_secret: bool) {
        let mut history = self.cache.image_history(&class.name_any());
        if !history.versions.iter().any(|it| matches!(it.state, ImageState::Good | ImageState::Pinned)) {
            history.of_claims = writes::images_of_claims(&self.resolver.client, &class.name_any()).await.ok();
        }
        let checks = self.resolver.check(class, &history, with_secret).await;
        if progress.ignores(&checks) {
            let cause = checks.outcomes.iter().find_map(|(_, failure)| Some(&failure.as_ref()?.message));
            warn!(class = class.name_any(), cause, "cannot check the class; keeping its last result");
        }
        progress.record_check(checks, with_secret, &self.resolver.options, Instant::now(), fastrand::f64());
    }

    async fn retag(&self, class: &AzureNodeClass, progress: &mut Progress, keys: &[String]) -> Result<()> {
        let outcome =
            progress.retagger.pass(&self.inventory, &class.name_any(), &class.spec.tags, keys).await;
        progress.record_retag(outcome.as_ref().ok().copied(), &self.resolver.options, Instant::now());
        outcome.map(drop).map_err(|error| match error {
            ArmError::Blocked(blocked) => Error::Blocked(blocked),
            // Without Azure's Retry-After, which would also put off the check of an edit to the class.
            other => CloudError::retry(other).into(),
        })
    }
}
