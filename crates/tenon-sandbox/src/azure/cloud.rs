//! All of the emulator's state. The other modules add the behaviour of one service each.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio_util::sync::CancellationToken;

use super::disks::Disk;
use super::faults::Faults;
use super::images::{self, Image};
use super::network::{self, Pool};
use super::nics::Nic;
use super::operations::Operation;
use super::throttle::Buckets;
use super::vms::Vm;
use super::{EmulatorOptions, Hooks};
use crate::request_log::RequestLog;
use crate::support::spawn_until;

/// Resources are keyed by their lower-cased names.
pub(super) struct Cloud {
    pub options: EmulatorOptions,
    pub endpoint: String,
    pub vms: BTreeMap<String, Vm>,
    pub nics: BTreeMap<String, Nic>,
    pub disks: BTreeMap<String, Disk>,
    pub images: Vec<Image>,
    pub pools: Vec<Pool>,
    pub events: Vec<super::scheduled_events::ScheduledEvent>,
    pub operations: FxHashMap<String, Operation>,
    /// Each access token, and whether it is still valid.
    pub tokens: HashMap<String, bool>,
    pub addresses_given: u32,
    pub buckets: Buckets,
    pub faults: Faults,
    pub log: RequestLog,
    pub hooks: Option<Arc<dyn Hooks>>,
    pub stop: CancellationToken,
    pub this: Weak<Mutex<Cloud>>,
}

impl Cloud {
    pub fn new(options: EmulatorOptions, endpoint: String, stop: CancellationToken) -> Arc<Mutex<Self>> {
        Arc::new_cyclic(|this| {
            Mutex::new(Self {
                options,
                endpoint,
                vms: BTreeMap::new(),
                nics: BTreeMap::new(),
                disks: BTreeMap::new(),
                images: images::initial(),
                pools: network::initial_pools(),
                events: Vec::new(),
                operations: FxHashMap::default(),
                tokens: HashMap::new(),
                addresses_given: 0,
                buckets: Buckets::default(),
                faults: Faults::default(),
                log: RequestLog::default(),
                hooks: None,
                stop,
                this: this.clone(),
            })
        })
    }

    /// Makes a change once `event` has happened.
    pub fn when<T: Send>(
        &self,
        event: impl Future<Output = T> + Send + 'static,
        change: impl FnOnce(&mut Self, T) + Send + 'static,
    ) {
        let this = self.this.clone();
        spawn_until(&self.stop, async move {
            let outcome = event.await;
            if let Some(cloud) = this.upgrade() {
                change(&mut cloud.lock(), outcome);
            }
        });
    }
}
