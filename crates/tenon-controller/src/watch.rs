//! Feeds the index from the API server.

use std::sync::Arc;

use kube::Resource;
use rustc_hash::FxHashSet;
use tenon_runtime::{
    Client,
    watch::{Event, Need, follow},
};
use tenon_state::{Index, Indexed, KindVisitor, Requirement, key_of};
use tokio::{sync::oneshot, task::JoinSet};

use crate::{
    raw::{Kind, RawObject},
    reader::Reader,
    settings::FeatureGates,
};

struct WatchedKinds {
    gates: FeatureGates,
    kinds: Vec<(Kind, Need)>,
}

impl KindVisitor for WatchedKinds {
    fn visit<K: Indexed>(&mut self, requirement: Requirement) {
        let need = match requirement {
            Requirement::Always => Need::Required,

            Requirement::IfFeatureGate if !self.gates.enables_kind(&K::kind(&())) => return,
            Requirement::IfServingRequests if !self.gates.provisioning_request => return,
            Requirement::IfPermitted | Requirement::IfServingRequests => Need::IfPermitted,
            Requirement::IfInstalled | Requirement::IfFeatureGate => Need::IfInstalled,
        };
        self.kinds.push((Kind::of::<K>(), need));
    }
}

/// Starts every watch in `tasks`. The future resolves once the first listing of each is in the index.
pub fn start(
    client: &Client,
    reader: &Arc<Reader>,
    gates: FeatureGates,
    tasks: &mut JoinSet<()>,
) -> impl Future<Output = ()> + use<> {
    let mut watched = WatchedKinds { gates, kinds: Vec::new() };
    tenon_state::for_each_kind(&mut watched);
    let start = |(kind, need)| {
        let (sender, listed) = oneshot::channel();
        tasks.spawn(watch(client.clone(), reader.clone(), kind, need, sender));
        listed
    };
    let (listings, store): (Vec<_>, _) =
        (watched.kinds.into_iter().map(start).collect(), reader.store.clone());
    async move {
        futures::future::join_all(listings).await;
        store.update(Index::track_changes);
    }
}

async fn watch(client: Client, reader: Arc<Reader>, kind: Kind, need: Need, listed: oneshot::Sender<()>) {
    let (client, Reader { store, events, .. }, mut listed) = (&client, &*reader, Some(listed));
    // What the watch has shown, and the part of it that a new listing has not shown again yet.
    let (mut known, mut unseen) = (FxHashSet::<Box<str>>::default(), FxHashSet::default());
    let handle = |event: Event<RawObject>| match event {
        Event::ListBegan => {
            unseen.extend(known.drain());
            unseen.extend((kind.keys_unknown_to_watch)(&store.index()));
        }
        Event::Apply(object) => {
            let key = key_of(object.meta());
            kind.store(store, events, &object, &|_| true);
            unseen.remove(key.as_str());
            known.insert(key.into());
        }
        Event::Delete(object) => {
            let key = key_of(object.meta());
            store.update(|index| (kind.remove)(index, &key));
            known.remove(key.as_str());
        }
        Event::ListEnded => {
            store
                .update(|index| std::mem::take(&mut unseen).iter().for_each(|key| (kind.remove)(index, key)));
            listed.take().map(|listed| listed.send(()));
        }
    };
    follow(kind.api(client), &kind.resource.kind, need, handle).await;
}
