//! Feeds the index from the API server.

use std::{pin::pin, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, future::BoxFuture};
use k8s_openapi::api::{apps::v1 as apps, core::v1 as core, policy::v1 as policy, storage::v1 as storage};
use kube::{
    Resource,
    runtime::watcher::{self, Event},
};
use rustc_hash::FxHashSet;
use tenon_api::{CapacityBuffer, DisruptionPolicy, NodeClaim, NodeOverlay, NodePool};
use tokio::{sync::oneshot, task::JoinSet};

use crate::{
    Context,
    api::raw::Kind,
    index::{Indexed, key_of},
};

/// A page is held whole while it is read, so this bounds the peak of memory.
const PAGE_SIZE: u32 = 100;
const LONGEST_RETRY: Duration = Duration::from_secs(5);

/// A watch that runs for ever, and the signal that its first listing is in the index.
struct Watch {
    task: BoxFuture<'static, ()>,
    synced: oneshot::Receiver<()>,
}

/// Starts every watch. Each result resolves once that watch's first listing is in the index.
pub fn start(context: &Arc<Context>, tasks: &mut JoinSet<()>) -> Vec<oneshot::Receiver<()>> {
    let (gates, mut watches) = (context.settings.feature_gates, always(context));
    watches.extend(gates.node_overlay.then(|| Watch::of::<NodeOverlay>(context, Need::IfInstalled)));
    watches.extend(gates.capacity_buffer.then(|| Watch::of::<CapacityBuffer>(context, Need::IfInstalled)));
    let start = |watch: Watch| {
        tasks.spawn(watch.task);
        watch.synced
    };
    watches.into_iter().map(start).collect()
}

fn always(context: &Arc<Context>) -> Vec<Watch> {
    vec![
        Watch::of::<NodePool>(context, Need::Required),
        Watch::of::<NodeClaim>(context, Need::Required),
        Watch::of::<DisruptionPolicy>(context, Need::IfInstalled),
        Watch::of::<core::Node>(context, Need::Required),
        Watch::of::<core::Pod>(context, Need::Required),
        Watch::of::<core::Namespace>(context, Need::Required),
        Watch::of::<core::PersistentVolume>(context, Need::Required),
        Watch::of::<core::PersistentVolumeClaim>(context, Need::Required),
        Watch::of::<apps::DaemonSet>(context, Need::Required),
        Watch::of::<apps::Deployment>(context, Need::Required),
        Watch::of::<policy::PodDisruptionBudget>(context, Need::Required),
        Watch::of::<storage::StorageClass>(context, Need::Required),
        Watch::of::<storage::CSINode>(context, Need::Required),
        Watch::of::<storage::VolumeAttachment>(context, Need::Required),
    ]
}

#[derive(Clone, Copy, PartialEq)]
enum Need {
    Required,
    /// Without its CRD there can be no such object, so the index is complete without them.
    IfInstalled,
}

impl Watch {
    fn of<K: Indexed>(context: &Arc<Context>, need: Need) -> Self {
        let (sender, synced) = oneshot::channel();
        Self { task: watch(context.clone(), Kind::of::<K>(), need, sender).boxed(), synced }
    }
}

async fn watch(context: Arc<Context>, kind: Kind, need: Need, synced: oneshot::Sender<()>) {
    let api = kind.api(&context);
    let mut events = pin!(watcher::watcher(api, watcher::Config::default().page_size(PAGE_SIZE)));
    let (mut synced, mut failures) = (Some(synced), 0_u32);
    // What the watch has shown, and the part of it that a new listing has not shown again yet.
    let (mut known, mut unseen) = (FxHashSet::<Box<str>>::default(), FxHashSet::default());
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => {
                unseen.extend(known.drain());
                unseen.extend((kind.own_writes)(&context.index()));
            }
            Ok(Event::Apply(object) | Event::InitApply(object)) => {
                let key = key_of(object.meta());
                kind.store(&context, &object, &|_| true);
                unseen.remove(key.as_str());
                known.insert(key.into());
                failures = 0;
            }
            Ok(Event::Delete(object)) => {
                let key = key_of(object.meta());
                context.update(|index| (kind.remove)(index, &key));
                known.remove(key.as_str());
            }
            Ok(Event::InitDone) => {
                context.update(|index| {
                    std::mem::take(&mut unseen).iter().for_each(|key| (kind.remove)(index, key))
                });
                synced.take().map(|synced| synced.send(()));
            }
            Err(error) => {
                let not_installed =
                    matches!(&error, watcher::Error::InitialListFailed(kube::Error::Api(s)) if s.code == 404);
                if not_installed && need == Need::IfInstalled {
                    synced.take().map(|synced| synced.send(()));
                } else if failures % 12 == 0 {
                    let hint = if not_installed {
                        "; install the CRDs: kubectl apply --server-side -f crds/"
                    } else {
                        ""
                    };
                    tracing::warn!(kind = kind.resource.kind, %error, "cannot watch{hint}");
                }
                failures = failures.wrapping_add(1);
                tokio::time::sleep((Duration::from_millis(250) * failures.min(100)).min(LONGEST_RETRY)).await;
            }
        }
    }
}

/// Reads every claim again. A standby's watch may lag behind the last leader's final writes.
pub async fn catch_up(context: &Context) -> crate::Result<()> {
    let kind = Kind::of::<NodeClaim>();
    let api = kind.api(context);
    let mut params = kube::api::ListParams::default().limit(PAGE_SIZE);
    loop {
        let page = context.client.read(api.list(&params)).await?;
        // One that is being deleted could be gone by now, and must not come back.
        for claim in page.items.into_iter().filter(|claim| claim.meta().deletion_timestamp.is_none()) {
            kind.store(context, &claim, &|_| true);
        }
        match page.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) => params = params.continue_token(&token),
            None => return Ok(()),
        }
    }
}
