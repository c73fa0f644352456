//! Every AzureNodeClass as the watch last gave it, with the outcome of its checks.

use std::{collections::BTreeMap, sync::Arc};

use kube::{Resource, ResourceExt, core::DeserializeGuard};
use parking_lot::Mutex;
use tenon_api::{ImageVersion, NodeClassRef};
use tenon_cloud::{ClassImages, ClassState};
use tenon_runtime::watch::Event;
use tokio::sync::{Notify, watch};

use super::{AzureNodeClass, CLASS_KIND, Checks, ImageHistory, ImagePolicy, Resolved, images};

pub(crate) struct ClassCache {
    classes: Mutex<Entries>,
    changed: watch::Sender<()>,
    /// Notified of each verdict on an image.
    pub(super) judged: Notify,
}

#[derive(Default)]
struct Entries {
    /// Until the first listing has ended, a class without an entry may still exist.
    is_listed: bool,
    by_name: BTreeMap<String, Entry>,
}

struct Entry {
    /// `None` if the object cannot be deserialized.
    class: Option<Arc<AzureNodeClass>>,
    /// Whether the latest listing, or the watch since, has shown the class.
    is_seen: bool,
    state: ClassState,
    /// From the last check that the class passed. It outlives a failed check, since running nodes still need it.
    resolved: Option<Arc<Resolved>>,
    /// The verdicts on images that the status does not show yet.
    verdicts: Vec<ImageVersion>,
}

impl ClassCache {
    pub fn new(changed: watch::Sender<()>) -> Self {
        Self { classes: Mutex::default(), changed, judged: Notify::new() }
    }

    /// The class's state, and the result of the last check that it passed.
    pub fn get(&self, class: &NodeClassRef) -> (ClassState, Option<Arc<Resolved>>) {
        if !CLASS_KIND.matches(class) {
            return (ClassState::NotFound, None);
        }
        let classes = self.classes.lock();
        match classes.by_name.get(&class.name) {
            Some(entry) => (entry.state.clone(), entry.resolved.clone()),
            None if classes.is_listed => (ClassState::NotFound, None),
            None => (ClassState::Unknown, None),
        }
    }

    pub fn images(&self) -> Vec<ClassImages> {
        let of_class = |(name, entry): (&String, &Entry)| {
            let resolved =
                entry.resolved.as_ref().filter(|_| matches!(entry.state, ClassState::Ready { .. }))?;
            Some(ClassImages {
                class: CLASS_KIND.named(name),
                api_version: AzureNodeClass::api_version(&()).into_owned(),
                uid: entry.class.as_ref()?.uid(),
                soak: ImagePolicy::soak(resolved.spec.image_policy.as_ref()),
                versions: resolved.judged_versions(&entry.verdicts),
            })
        };
        self.classes.lock().by_name.iter().filter_map(of_class).collect()
    }

    pub fn judge_image(&self, name: &str, verdict: ImageVersion) {
        let mut classes = self.classes.lock();
        let Some(Entry { resolved: Some(resolved), verdicts, state, .. }) = classes.by_name.get_mut(name)
        else {
            return;
        };
        if !resolved
            .judged_versions(verdicts)
            .iter()
            .any(|it| it.is(&verdict.id) && images::takes(it.state, verdict.state))
        {
            return;
        }
        verdicts.retain(|earlier| !earlier.is(&verdict.id));
        verdicts.push(verdict);
        if let ClassState::Ready { revision, .. } = state {
            *revision = resolved.revision(verdicts);
        }
        self.changed.send_replace(());
        self.judged.notify_one();
    }

    /// What the status says, with the verdicts since. The last check stands in for a status that is not stored, or
    /// that the CRD of an earlier release has pruned.
    pub(super) fn image_history(&self, name: &str) -> ImageHistory {
        let mut classes = self.classes.lock();
        let Some(entry) = classes.by_name.get_mut(name) else { return ImageHistory::default() };
        let status = entry.class.as_ref().and_then(|class| class.status.clone()).unwrap_or_default();
        let checked = entry.resolved.as_deref().map(Resolved::image_history).unwrap_or_default();
        let in_use = if status.images.is_empty() {
            checked.in_use
        } else {
            status.images.into_iter().map(|it| it.id).collect()
        };
        let mut versions =
            if status.image_versions.is_empty() { checked.versions.clone() } else { status.image_versions };
        let is_open = |versions: &[ImageVersion], verdict: &ImageVersion| {
            versions.iter().all(|it| !it.is(&verdict.id) || images::takes(it.state, verdict.state))
        };
        entry.verdicts.retain(|it| is_open(&versions, it) || is_open(&checked.versions, it));
        images::judge(&mut versions, &entry.verdicts);
        let unlisted: Vec<_> = entry
            .verdicts
            .iter()
            .filter(|it| !versions.iter().any(|known| known.is(&it.id)))
            .cloned()
            .collect();
        ImageHistory { in_use, versions: [versions, unlisted].concat(), of_claims: None }
    }

    pub(super) fn names(&self) -> Vec<String> {
        self.classes.lock().by_name.keys().cloned().collect()
    }

    pub(super) fn object(&self, name: &str) -> Option<Arc<AzureNodeClass>> {
        self.classes.lock().by_name.get(name)?.class.clone()
    }

    /// Returns the names of the classes to reconcile.
    pub(super) fn apply(&self, event: Event<DeserializeGuard<AzureNodeClass>>) -> Vec<String> {
        let mut classes = self.classes.lock();
        let (names, has_changed) = match event {
            Event::ListBegan => {
                classes.by_name.values_mut().for_each(|entry| entry.is_seen = false);
                (Vec::new(), false)
            }
            Event::ListEnded => {
                classes.is_listed = true;
                let gone = classes.by_name.extract_if(.., |_, entry| !entry.is_seen);
                (gone.map(|(name, _)| name).collect(), true)
            }
            Event::Apply(class) => {
                let name = class.name_any();
                let old = classes.by_name.get(&name);
                let new = Entry::after(old, class);
                let has_changed =
                    old.is_none_or(|old| old.state != new.state || old.resolved != new.resolved);
                classes.by_name.insert(name.clone(), new);
                (vec![name], has_changed)
            }
            Event::Delete(class) => {
                classes.by_name.remove(&class.name_any());
                (vec![class.name_any()], true)
            }
        };
        if has_changed {
            self.changed.send_replace(());
        }
        names
    }

    /// Records the outcome of checking `checked`, which may have been edited or replaced in the meantime.
    pub(super) fn publish(&self, checked: &AzureNodeClass, checks: &Checks) {
        let mut classes = self.classes.lock();
        let Some(entry) = classes.by_name.get_mut(&checked.name_any()) else { return };
        let Some(class) = entry.class.as_ref().filter(|class| class.metadata.uid == checked.metadata.uid)
        else {
            return;
        };
        let state = state(
            class,
            Some(checks).filter(|_| class.metadata.generation == checked.metadata.generation),
            &entry.verdicts,
        );
        let resolved = checks.resolved.clone().or_else(|| entry.resolved.clone());
        if entry.state != state || entry.resolved != resolved {
            (entry.state, entry.resolved) = (state, resolved);
            self.changed.send_replace(());
        }
    }
}

impl Entry {
    fn after(old: Option<&Self>, class: DeserializeGuard<AzureNodeClass>) -> Self {
        let class = match class.0 {
            Ok(class) => class,
            Err(invalid) => {
                let state = ClassState::NotReady { reason: "Unreadable".into(), message: invalid.error };
                return Self { class: None, is_seen: true, state, resolved: None, verdicts: Vec::new() };
            }
        };
        let mut entry = Self {
            class: None,
            is_seen: true,
            state: state(&class, None, &[]),
            resolved: None,
            verdicts: Vec::new(),
        };
        if let Some(old @ Self { class: Some(before), .. }) = old
            && before.metadata.uid == class.metadata.uid
        {
            entry.resolved.clone_from(&old.resolved);
            entry.verdicts.clone_from(&old.verdicts);
            if before.metadata.generation == class.metadata.generation
                && entry.state != ClassState::Terminating
            {
                entry.state = old.state.clone();
            }
        }
        Self { class: Some(class.into()), ..entry }
    }
}

/// `checks` are those of the class's present generation, if it has had any.
fn state(class: &AzureNodeClass, checks: Option<&Checks>, verdicts: &[ImageVersion]) -> ClassState {
    match (checks.and_then(|checks| checks.resolved.as_ref()), checks.and_then(Checks::definite_failure)) {
        _ if class.metadata.deletion_timestamp.is_some() => ClassState::Terminating,
        (Some(resolved), _) => ClassState::Ready {
            generation: class.metadata.generation.unwrap_or(0),
            revision: resolved.revision(verdicts),
        },
        (None, Some(failure)) => ClassState::NotReady {
            reason: failure.reason.clone().unwrap_or_default(),
            message: failure.message.clone(),
        },
        (None, None) => ClassState::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::class::{AzureNodeClassSpec, aks};

    fn class(uid: &str, generation: i64) -> AzureNodeClass {
        let mut class = AzureNodeClass::new("default", AzureNodeClassSpec::default());
        (class.metadata.uid, class.metadata.generation) = (Some(uid.into()), Some(generation));
        class
    }

    fn applied(class: &AzureNodeClass) -> Event<DeserializeGuard<AzureNodeClass>> {
        Event::Apply(DeserializeGuard(Ok(class.clone())))
    }

    fn ready_cache() -> ClassCache {
        let cache = ClassCache::new(watch::Sender::new(()));
        cache.apply(applied(&class("a", 1)));
        cache.publish(&class("a", 1), &Checks::passed());
        cache
    }

    #[test]
    fn a_result_counts_only_for_the_object_and_generation_that_were_checked() {
        for (now, is_ready, is_resolved) in
            [(class("a", 1), true, true), (class("a", 2), false, true), (class("b", 1), false, false)]
        {
            let cache = ready_cache();
            let found = || {
                let (state, resolved) = cache.get(&CLASS_KIND.named("default"));
                (matches!(state, ClassState::Ready { .. }), resolved.is_some())
            };
            cache.apply(applied(&now));
            assert_eq!(found(), (is_ready, is_resolved), "{:?}", now.metadata);
            cache.publish(&class("a", 1), &Checks::passed());
            assert_eq!(found(), (is_ready, is_resolved), "a late result: {:?}", now.metadata);
        }
    }

    #[test]
    fn a_class_is_not_found_only_once_a_whole_listing_has_lacked_it() {
        let cache = ready_cache();
        let state = |name| cache.get(&CLASS_KIND.named(name)).0;
        cache.apply(Event::ListBegan);
        assert!(matches!(
            (state("default"), state("other")),
            (ClassState::Ready { .. }, ClassState::Unknown)
        ));
        assert_eq!(cache.apply(Event::ListEnded), ["default"]);
        assert_eq!((state("default"), state("other")), (ClassState::NotFound, ClassState::NotFound));
    }

    #[test]
    fn a_class_of_another_kind_does_not_share_the_name() {
        assert_eq!(ready_cache().get(&aks::KIND.named("default")), (ClassState::NotFound, None));
    }
}
