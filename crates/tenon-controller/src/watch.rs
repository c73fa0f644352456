//! Feeds the index from the API server.

use std::sync::Arc;

use futures::{FutureExt, future::BoxFuture};
use k8s_openapi::api::{apps::v1 as apps, core::v1 as core, policy::v1 as policy, storage::v1 as storage};
use kube::{Resource, api::ListParams};
use rustc_hash::FxHashSet;
use tenon_api::{CapacityBuffer, DisruptionPolicy, NodeClaim, NodeOverlay, NodePool};
use tenon_cloud::watch::{Event, Need, follow};
use tokio::{sync::oneshot, task::JoinSet};

use crate::{
    Context, Result,
    api::raw::{Kind, RawObject},
    index::{Indexed, key_of},
    pause,
};

/// A page is held whole while it is read, so this bounds the peak of memory.
const PAGE_SIZE: u32 = 100;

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

impl Watch {
    fn of<K: Indexed>(context: &Arc<Context>, need: Need) -> Self {
        let (sender, synced) = oneshot::channel();
        Self { task: watch(context.clone(), Kind::of::<K>(), need, sender).boxed(), synced }
    }
}

async fn watch(context: Arc<Context>, kind: Kind, need: Need, synced: oneshot::Sender<()>) {
    let mut synced = Some(synced);
    // What the watch has shown, and the part of it that a new listing has not shown again yet.
    let (mut known, mut unseen) = (FxHashSet::<Box<str>>::default(), FxHashSet::default());
    let handle = |event: Event<RawObject>| match event {
        Event::ListBegan => {
            unseen.extend(known.drain());
            unseen.extend((kind.read_directly)(&context.index()));
        }
        Event::Apply(object) => {
            let key = key_of(object.meta());
            kind.store(&context, &object, &|_| true);
            unseen.remove(key.as_str());
            known.insert(key.into());
        }
        Event::Delete(object) => {
            let key = key_of(object.meta());
            context.update(|index| (kind.remove)(index, &key));
            known.remove(key.as_str());
        }
        Event::ListEnded => {
            context
                .update(|index| std::mem::take(&mut unseen).iter().for_each(|key| (kind.remove)(index, key)));
            synced.take().map(|synced| synced.send(()));
        }
    };
    follow(kind.api(&context), &kind.resource.kind, need, &context.gate, handle).await;
}

/// Reads again what the last leader may have written or obeyed. A standby's watches can lag behind it.
pub async fn catch_up(context: &Context) -> Result<()> {
    read_all::<NodeClaim>(context).await?;
    read_all::<NodePool>(context).await?;
    read_one::<core::Namespace>(context, pause::HOLDER).await.map(drop)
}

/// Puts an object in the index as the API server has it now, and says whether it exists. A watch that lags
/// reports no error, so this comes before each step that cannot be undone.
pub(crate) async fn read_one<K: Indexed>(context: &Context, name: &str) -> Result<bool> {
    let kind = Kind::of::<K>();
    let object = context.client.read(kind.api(context).get_opt(name)).await?;
    object.iter().for_each(|object| store_unless_deleted(context, &kind, object));
    Ok(object.is_some())
}

/// As [`read_one`], for every object of a kind.
pub(crate) async fn read_all<K: Indexed>(context: &Context) -> Result<()> {
    let (kind, mut params) = (Kind::of::<K>(), ListParams::default().limit(PAGE_SIZE));
    loop {
        let page = match context.client.read(kind.api(context).list(&params)).await {
            // Its CRD is not installed.
            Err(error) if error.code() == Some(404) => return Ok(()),
            page => page?,
        };
        page.items.iter().for_each(|object| store_unless_deleted(context, &kind, object));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(());
        }
    }
}

/// The watch may have seen the object go by now, and it must not come back.
fn store_unless_deleted(context: &Context, kind: &Kind, object: &RawObject) {
    if object.meta().deletion_timestamp.is_none() {
        kind.store(context, object, &|_| true);
    }
}
