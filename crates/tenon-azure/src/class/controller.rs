//! Keeps each class checked, and writes the outcome to it. Each class has a task of its own, so a
//! slow or broken one delays no other.

use std::{
    collections::{BTreeMap, BTreeSet},
    panic::AssertUnwindSafe,
    sync::Arc,
    time::Duration,
};

use futures::FutureExt;
use kube::{
    Api, ResourceExt,
    api::{ListParams, Patch, PatchParams},
    core::DeserializeGuard,
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tenon_api::{NodeClaim, NodeClassRef};
use tenon_cloud::{
    ClassState, CloudError, Write, WriteGate,
    watch::{Event, Need, follow},
};
use tenon_runtime::Panic;
use tokio::{sync::watch, task::JoinSet, time::Instant};
use tracing::{error, warn};

use super::{AzureNodeClass, CLASS_KIND, Checks, FINALIZER, HASH_VERSION, Resolved, Resolver, annotation};
use crate::{
    bootstrap::secret_name,
    in_time,
    instance::{Inventory, Retagger},
};

/// What is known of every class.
#[derive(Default)]
pub(crate) struct Classes(Mutex<Known>);

#[derive(Default)]
struct Known {
    listed: bool,
    classes: BTreeMap<String, Entry>,
}

struct Entry {
    state: ClassState,
    /// The last time that the class passed its checks, which may not be the last time it was checked.
    resolved: Option<Arc<Resolved>>,
}

impl Classes {
    pub fn get(&self, name: &str) -> (ClassState, Option<Arc<Resolved>>) {
        let known = self.0.lock();
        match known.classes.get(name) {
            Some(entry) => (entry.state.clone(), entry.resolved.clone()),
            None if known.listed => (ClassState::NotFound, None),
            None => (ClassState::Unknown, None),
        }
    }
}

pub(crate) struct Controller {
    pub resolver: Resolver,
    pub classes: Classes,
    pub inventory: Arc<Inventory>,
    pub gate: WriteGate,
    pub changed: watch::Sender<()>,
}

/// How soon a standby notices that it may write. Looking costs no request.
const GATE_POLL: Duration = Duration::from_secs(1);

/// A write that met a conflict leaves `tags_due` in the past, and must not be repeated at once.
fn next_look(due: Instant, tags_due: Instant, least: Duration) -> Instant {
    due.min(tags_due).max(Instant::now() + least)
}

impl Controller {
    pub async fn run(self: Arc<Self>) {
        let api = Api::<DeserializeGuard<AzureNodeClass>>::all(self.resolver.client.clone());
        let mut feeds = BTreeMap::<String, watch::Sender<Arc<AzureNodeClass>>>::new();
        let mut tasks = JoinSet::new();
        let mut relisted = BTreeSet::new();
        let handle = |event: Event<DeserializeGuard<AzureNodeClass>>| {
            match event {
                Event::ListBegan => relisted.clear(),
                Event::Apply(class) => {
                    let name = class.name_any();
                    relisted.insert(name.clone());
                    match (class.0, feeds.get(&name)) {
                        (Ok(class), Some(feed)) if feed.borrow().uid() == class.uid() => {
                            drop(feed.send_replace(class.into()))
                        }
                        (Ok(class), _) => {
                            let (feed, updates) = watch::channel(Arc::new(class));
                            feeds.insert(name.clone(), feed);
                            self.replace(&name, ClassState::Unknown);
                            tasks.spawn(self.clone().supervise(updates));
                        }
                        (Err(invalid), _) => {
                            feeds.remove(&name);
                            self.replace(
                                &name,
                                ClassState::NotReady { reason: "Unreadable".into(), message: invalid.error },
                            );
                        }
                    }
                }
                Event::Delete(class) => {
                    let name = class.name_any();
                    relisted.remove(&name);
                    feeds.remove(&name);
                    self.classes.0.lock().classes.remove(&name);
                    self.changed.send_replace(());
                }
                Event::ListEnded => {
                    feeds.retain(|name, _| relisted.contains(name));
                    let mut known = self.classes.0.lock();
                    known.classes.retain(|name, _| relisted.contains(name));
                    known.listed = true;
                    self.changed.send_replace(());
                }
            }
            while tasks.try_join_next().is_some() {}
        };
        follow(api, CLASS_KIND.kind, Need::Required, &self.gate, handle).await;
    }

    /// A panic in one check must not leave the class unchecked for ever.
    async fn supervise(self: Arc<Self>, feed: watch::Receiver<Arc<AzureNodeClass>>) {
        while let Err(panic) = AssertUnwindSafe(self.clone().follow(feed.clone())).catch_unwind().await {
            error!(class = feed.borrow().name_any(), error = %Panic::from(panic), "cannot check the class");
            tokio::time::sleep(self.resolver.options.poll_interval).await;
            if feed.has_changed().is_err() {
                return;
            }
        }
    }

    fn replace(&self, name: &str, state: ClassState) {
        self.classes.0.lock().classes.insert(name.into(), Entry { state, resolved: None });
        self.changed.send_replace(());
    }

    /// Follows one class until its feed closes.
    async fn follow(self: Arc<Self>, mut feed: watch::Receiver<Arc<AzureNodeClass>>) {
        let options = &self.resolver.options;
        let mut last: Option<(Option<i64>, Checks)> = None;
        let mut images = feed.borrow().status.clone().unwrap_or_default().images;
        let (mut due, mut tags_due, mut retry) = (Instant::now(), Instant::now(), options.poll_interval);
        let (mut secret_checked, mut retagger, mut write_retry) =
            (false, Retagger::default(), Duration::ZERO);
        loop {
            let class = feed.borrow_and_update().clone();
            let generation = class.metadata.generation;
            if last.take_if(|(checked, _)| *checked != generation).is_some() {
                self.publish(&feed, &class, None);
                (tags_due, retagger) = (Instant::now(), Retagger::default());
            }
            // An observer has no right to the Secret. A standby reads it as soon as it leads.
            let with_secret = self.gate.is_leading() && secret_name(&class.spec).is_some();
            if last.is_none() || due <= Instant::now() || (with_secret && !secret_checked) {
                let checks = self.resolver.check(&class, &images, with_secret).await;
                secret_checked = with_secret;
                if let Some(resolved) = &checks.resolved {
                    images.clone_from(&resolved.settings.images);
                    (due, retry) = (Instant::now() + options.node_class_refresh, options.poll_interval);
                } else {
                    due = Instant::now() + retry.min(options.node_class_refresh);
                    retry = (retry * 2).min(options.node_class_refresh);
                }
                // A check that could not be made leaves a passed one standing.
                let inconclusive = checks.resolved.is_none() && checks.fault().is_none();
                if inconclusive && last.as_ref().is_some_and(|(_, last)| last.resolved.is_some()) {
                    let cause =
                        checks.outcomes.iter().find_map(|(_, problem)| Some(&problem.as_ref()?.message));
                    warn!(class = class.name_any(), cause, "cannot check the class; keeping its last result");
                } else {
                    last = Some((generation, checks));
                }
            }
            let Some((_, checks)) = &last else { continue };
            self.publish(&feed, &class, Some(checks));

            let written = self.write(&class, checks, &mut tags_due, &mut retagger).await;
            write_retry = if written.is_ok() { Duration::ZERO } else { write_retry };
            let wake = match written {
                Ok(()) if class.metadata.deletion_timestamp.is_none() => {
                    next_look(due, tags_due, options.poll_interval)
                }
                Ok(()) => Instant::now() + options.poll_interval,
                Err(CloudError::Blocked(_)) => Instant::now() + GATE_POLL,
                Err(error) => {
                    warn!(class = class.name_any(), %error, "cannot update the class");
                    write_retry =
                        (write_retry * 2).max(options.poll_interval).min(options.node_class_refresh);
                    Instant::now() + write_retry
                }
            };
            if let Ok(Err(_)) = tokio::time::timeout_at(wake, feed.changed()).await {
                return;
            }
        }
    }

    fn publish(
        &self,
        feed: &watch::Receiver<Arc<AzureNodeClass>>,
        class: &AzureNodeClass,
        checks: Option<&Checks>,
    ) {
        let resolved = checks.and_then(|checks| checks.resolved.clone());
        let state = match (&resolved, checks.and_then(Checks::fault)) {
            _ if class.metadata.deletion_timestamp.is_some() => ClassState::Terminating,
            (Some(resolved), _) => ClassState::Ready {
                generation: class.metadata.generation.unwrap_or(0),
                revision: resolved.revision(),
            },
            (None, Some(fault)) => ClassState::NotReady {
                reason: fault.reason.clone().unwrap_or_default(),
                message: fault.message.clone(),
            },
            (None, None) => ClassState::Unknown,
        };
        let mut known = self.classes.0.lock();
        // A closed feed means that the entry now belongs to another class of this name.
        let Some(entry) = known.classes.get_mut(&class.name_any()).filter(|_| feed.has_changed().is_ok())
        else {
            return;
        };
        let resolved = resolved.or_else(|| entry.resolved.clone());
        if entry.state != state || entry.resolved != resolved {
            *entry = Entry { state, resolved };
            self.changed.send_replace(());
        }
    }

    /// Makes at most one write to the class. The event that it causes brings the next.
    async fn write(
        &self,
        class: &AzureNodeClass,
        checks: &Checks,
        tags_due: &mut Instant,
        retagger: &mut Retagger,
    ) -> Result<(), CloudError> {
        self.gate.check(Write::Upkeep)?;
        let held = class.finalizers().iter().any(|finalizer| finalizer == FINALIZER);
        let others =
            class.finalizers().iter().map(String::as_str).filter(|finalizer| *finalizer != FINALIZER);
        if class.metadata.deletion_timestamp.is_some() {
            if held && !self.in_use(&class.name_any()).await? {
                self.patch(class, json!({"metadata": {"finalizers": others.collect::<Vec<_>>()}})).await?;
            }
            return Ok(());
        }

        let hash = checks.resolved.as_ref().map(|resolved| &resolved.hash);
        if !held || hash.is_some_and(|hash| class.annotations().get(annotation::HASH) != Some(hash)) {
            let finalizers: Vec<_> = others.chain([FINALIZER]).collect();
            let annotations = json!({annotation::HASH: hash, annotation::HASH_VERSION: HASH_VERSION});
            return self
                .patch(class, json!({"metadata": {"finalizers": finalizers, "annotations": annotations}}))
                .await;
        }

        let before = class.status.clone().unwrap_or_default();
        let mut status = before.clone();
        let (generation, now) = (class.metadata.generation, tenon_runtime::now());
        checks.conditions().for_each(|condition| status.conditions.set(condition, generation, now));
        status.conditions.summarize(&checks.outcomes.each_ref().map(|(kind, _)| *kind), generation, now);
        if let Some(resolved) = &checks.resolved {
            status.images.clone_from(&resolved.settings.images);
            status.kubernetes_version = Some(resolved.version.to_string());
        }
        // A key is recorded before any VM gets it, and forgotten only once none has it.
        let keys: BTreeSet<_> = before.tag_keys.iter().chain(class.spec.tags.keys()).cloned().collect();
        status.tag_keys = keys.into_iter().collect();
        if status == before && *tags_due <= Instant::now() {
            let options = &self.resolver.options;
            let settled =
                retagger.pass(&self.inventory, &class.name_any(), &class.spec.tags, &status.tag_keys).await;
            // Azure allows a VM four updates a minute, and one that is refused may be refused for good.
            *tags_due = Instant::now()
                + if matches!(settled, Ok(false)) {
                    options.poll_interval * 4
                } else {
                    options.node_class_refresh
                };
            if settled? && !retagger.has_given_up() {
                status.tag_keys = class.spec.tags.keys().cloned().collect();
            }
        }
        if status != before {
            let mut patch = json!({"status": status});
            patch["status"]["tagKeys"] = json!(Some(&status.tag_keys).filter(|keys| !keys.is_empty()));
            self.patch(class, patch).await?;
        }
        Ok(())
    }

    async fn patch(&self, class: &AzureNodeClass, mut patch: Value) -> Result<(), CloudError> {
        self.gate.check(Write::Upkeep)?;
        patch["metadata"]["resourceVersion"] = json!(class.metadata.resource_version);
        let api = Api::<AzureNodeClass>::all(self.resolver.client.clone());
        let (name, params, is_status) =
            (class.name_any(), PatchParams::default(), patch.get("status").is_some());
        let patch = Patch::Merge(patch);
        let write = async {
            let outcome = if is_status {
                api.patch_status(&name, &params, &patch).await
            } else {
                api.patch(&name, &params, &patch).await
            };
            match outcome {
                // The watch is about to deliver the newer class, or its deletion.
                Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(()),
                other => other.map(drop),
            }
        };
        in_time(write).await.map_err(CloudError::retry)
    }

    async fn in_use(&self, name: &str) -> Result<bool, CloudError> {
        let class = NodeClassRef::new(CLASS_KIND.group, CLASS_KIND.kind, name);
        let api = Api::<DeserializeGuard<NodeClaim>>::all(self.resolver.client.clone());
        let mut params = ListParams::default().limit(50);
        loop {
            let page = in_time(api.list(&params)).await.map_err(CloudError::retry)?;
            let uses = |claim: &DeserializeGuard<NodeClaim>| match &claim.0 {
                Ok(claim) => *claim.class() == class,
                Err(_) => claim.labels().get(&class.label_key()) == Some(&class.name),
            };
            if page.items.iter().any(uses) {
                return Ok(true);
            }
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(false);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overdue_tags_cause_no_hot_loop() {
        let (now, least) = (Instant::now(), Duration::from_secs(5));
        let later = now + least * 1000;
        assert!((now + least..later).contains(&next_look(later, now, least)));
        assert_eq!(next_look(later + least, later, least), later);
    }
}
