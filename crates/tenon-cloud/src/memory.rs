//! A cloud that exists only in memory. It shows that the conformance suite assumes nothing of Azure.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use parking_lot::Mutex;
use tenon_api::{Choice, NodeClaim, NodeClassRef, NodePool, validation::Problem};
use tenon_planner::{Catalog, InstanceType, Quota};
use tenon_runtime::{Write, WriteGate};
use tokio::{sync::watch, time::Instant};

use crate::{
    CatalogCache, Claimed, ClassKind, ClassState, Classes, Cloud, CloudError, Deletion, Drift, Instance,
    InstanceState, MachineRef, Machines, Market, Presence,
    conformance::{CLASS, Event, World},
};

const KIND: ClassKind = ClassKind { group: "memory.tenon.dev", kind: "MemoryNodeClass" };
const ID_PREFIX: &str = "memory://";
const REFRESH: Duration = Duration::from_millis(20);
const REVISION: &str = "memory.tenon.dev/revision";

/// The cloud itself, which outlives any provider. It has one class, `default`.
#[derive(Clone)]
struct MemoryWorld {
    gate: WriteGate,
    changed: watch::Sender<()>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    sizes: Vec<InstanceType>,
    retired: BTreeSet<String>,
    /// Sizes that will fail to launch.
    exhausted: BTreeSet<String>,
    limits: Quota,
    failing_bootstraps: u32,
    revision: i64,
    /// By name, which is that of the claim that each was made for.
    machines: BTreeMap<String, Machine>,
}

struct Machine {
    instance: Instance,
    bootstrap: Option<Result<(), CloudError>>,
    released: bool,
}

struct MemoryProvider {
    world: MemoryWorld,
    /// Locked after the world's state, where both are needed.
    cache: Mutex<Cache>,
}

/// What a provider forgets when it restarts.
struct Cache {
    listed: CatalogCache<InstanceType>,
    catalog: Option<Arc<Catalog>>,
    /// Sizes that have failed to launch.
    unavailable: BTreeSet<String>,
    /// What the last sweep found without a claim.
    orphans: BTreeSet<String>,
}

impl Cache {
    fn rebuild_catalog(&mut self) {
        let sizes = self.listed.iter().map(|(size, launchable)| {
            let available = launchable && !self.unavailable.contains(&size.name);
            let mut size = size.clone();
            size.offerings.iter_mut().for_each(|offering| offering.available &= available);
            size
        });
        self.catalog = Some(Catalog::new(sizes).into());
    }
}

impl State {
    fn owned(&mut self, machine: MachineRef<'_>) -> Result<Option<&mut Machine>, CloudError> {
        let name = match machine.provider_id {
            Some(id) => id
                .strip_prefix(ID_PREFIX)
                .ok_or_else(|| CloudError::Invalid(format!("{id} is not an ID of this cloud")))?,
            None => machine.claim,
        };
        Ok(self
            .machines
            .get_mut(name)
            .filter(|found| !found.released && found.instance.claim == machine.claim))
    }

    fn quota(&self, catalog: &Catalog, unlaunched: &[(&str, &Choice)]) -> Quota {
        let planned = unlaunched.iter().filter(|(claim, _)| !self.machines.contains_key(*claim));
        let choices =
            self.machines.values().map(|m| &m.instance.choice).chain(planned.map(|(_, choice)| *choice));
        let mut left = self.limits.clone();
        for (size, offering) in choices.filter_map(|choice| catalog.find(choice)) {
            for (_, units) in left.iter_mut().filter(|(name, _)| offering.quotas.contains(name)) {
                *units -= size.quota_units;
            }
        }
        left
    }
}

fn exists(class: &NodeClassRef) -> bool {
    *class == KIND.named(CLASS)
}

#[async_trait]
impl Classes for MemoryProvider {
    async fn run(self: Arc<Self>) {
        std::future::pending().await
    }

    fn kinds(&self) -> &[ClassKind] {
        &[KIND]
    }

    fn state(&self, class: &NodeClassRef) -> ClassState {
        let generation = self.world.state.lock().revision;
        if exists(class) {
            ClassState::Ready { generation, revision: generation.to_string() }
        } else {
            ClassState::NotFound
        }
    }

    fn pool_problems(&self, _: &NodePool) -> Vec<Problem> {
        Vec::new()
    }

    fn drift(&self, claim: &NodeClaim) -> Drift {
        let now = self.world.state.lock().revision.to_string();
        match claim.annotation(REVISION) {
            _ if !exists(claim.class()) => Drift::Unknown,
            Some(was) if was != now => Drift::Drifted {
                reason: "NodeClassDrift".into(),
                message: format!("revision: {was} → {now}"),
            },
            _ => Drift::None,
        }
    }
}

#[async_trait]
impl Market for MemoryProvider {
    async fn run(self: Arc<Self>) {
        loop {
            {
                let (state, mut cache) = (self.world.state.lock(), self.cache.lock());
                let sizes = state.sizes.iter().filter(|size| !state.retired.contains(&size.name));
                let listing = sizes.map(|size| (size.name.clone(), size.clone()));
                let (_, has_changed) = cache.listed.observe(listing, Instant::now());
                if has_changed {
                    cache.rebuild_catalog();
                    self.world.changed.send_replace(());
                }
            }
            tokio::time::sleep(REFRESH).await;
        }
    }

    fn catalog(&self, class: &NodeClassRef) -> Option<Arc<Catalog>> {
        self.cache.lock().catalog.clone().filter(|_| exists(class))
    }

    fn quota(&self, unlaunched: &[(&str, &Choice)]) -> Quota {
        let catalog = self.cache.lock().catalog.clone().unwrap_or_default();
        self.world.state.lock().quota(&catalog, unlaunched)
    }

    fn size_presence(&self, instance_type: &str) -> Presence {
        self.cache.lock().listed.presence(instance_type)
    }
}

#[async_trait]
impl Machines for MemoryProvider {
    async fn create(&self, claim: &NodeClaim, choice: &Choice) -> Result<Instance, CloudError> {
        let catalog =
            self.catalog(claim.class()).ok_or_else(|| CloudError::Invalid("no such class".into()))?;
        let mut state = self.world.state.lock();
        if let Some(machine) = state.owned(MachineRef::named(claim.name()))? {
            return Ok(machine.instance.clone());
        }
        if state.machines.contains_key(claim.name()) {
            return Err(CloudError::Invalid("a released machine has the claim's name".into()));
        }
        self.world.gate.check(Write::Launch)?;
        let unavailable =
            |code: &str| CloudError::Unavailable { code: code.into(), message: choice.to_string() };
        let (size, offering) =
            catalog.find(choice).filter(|(_, o)| o.available).ok_or_else(|| unavailable("NotOffered"))?;
        let left = state.quota(&catalog, &[]);
        if offering.quotas.iter().any(|name| left.get(name).is_some_and(|left| *left < size.quota_units)) {
            return Err(unavailable("NoQuota"));
        }
        if state.exhausted.contains(&size.name) {
            let mut cache = self.cache.lock();
            cache.unavailable.insert(size.name.clone());
            cache.rebuild_catalog();
            self.world.changed.send_replace(());
            return Err(unavailable("NoCapacity"));
        }
        let instance = Instance {
            claim: claim.name().into(),
            provider_id: format!("{ID_PREFIX}{}", claim.name()),
            choice: choice.clone(),
            state: InstanceState::Alive,
            created_at: Some(tenon_runtime::now()),
            image_id: Some("image".into()),
            runs_on_ephemeral_disk: false,
            labels: size.labels_with(offering),
            annotations: [(REVISION.into(), state.revision.to_string())].into(),
            capacity: size.capacity.clone(),
            allocatable: size.allocatable.clone(),
        };
        state.machines.insert(
            claim.name().into(),
            Machine { instance: instance.clone(), bootstrap: None, released: false },
        );
        Ok(instance)
    }

    async fn bootstrap(&self, claim: &NodeClaim) -> Result<(), CloudError> {
        let mut state = self.world.state.lock();
        if let Some(outcome) = &state.owned(claim.into())?.ok_or(CloudError::Gone)?.bootstrap {
            return outcome.clone();
        }
        self.world.gate.check(Write::Upkeep)?;
        let outcome = match state.failing_bootstraps.checked_sub(1) {
            None => Ok(()),
            Some(left) => {
                state.failing_bootstraps = left;
                Err(CloudError::BootstrapFailed { exit_code: Some(1), message: "the script failed".into() })
            }
        };
        state.owned(claim.into())?.ok_or(CloudError::Gone)?.bootstrap.insert(outcome).clone()
    }

    async fn registered(&self, _: &NodeClaim) -> Result<(), CloudError> {
        Ok(self.world.gate.check(Write::Upkeep)?)
    }

    async fn get(&self, machine: MachineRef<'_>) -> Result<Option<Instance>, CloudError> {
        Ok(self.world.state.lock().owned(machine)?.map(|machine| machine.instance.clone()))
    }

    async fn list(&self) -> Result<Vec<Instance>, CloudError> {
        let state = self.world.state.lock();
        Ok(state.machines.values().filter(|machine| !machine.released).map(|m| m.instance.clone()).collect())
    }

    async fn delete(&self, machine: MachineRef<'_>) -> Result<Deletion, CloudError> {
        let mut state = self.world.state.lock();
        if state.owned(machine)?.is_none() {
            return Ok(if state.machines.contains_key(machine.claim) {
                Deletion::Disowned
            } else {
                Deletion::Gone
            });
        }
        self.world.gate.check(Write::Removal)?;
        state.machines.remove(machine.claim);
        Ok(Deletion::InProgress)
    }

    /// In place of a grace period, an orphan must be found by two sweeps in a row.
    async fn sweep(&self, claimed: &Claimed) -> Result<Vec<String>, CloudError> {
        let (mut state, mut cache) = (self.world.state.lock(), self.cache.lock());
        let unclaimed = state.machines.iter().filter(|(claim, machine)| {
            !machine.released
                && !claimed.names.contains(*claim)
                && !claimed.provider_ids.contains(&machine.instance.provider_id)
        });
        let orphans: BTreeSet<_> = unclaimed.map(|(claim, _)| claim.clone()).collect();
        let due: Vec<_> = orphans.intersection(&cache.orphans).cloned().collect();
        cache.orphans = orphans;
        for claim in &due {
            self.world.gate.check(Write::Removal)?;
            state.machines.remove(claim);
        }
        Ok(due)
    }

    async fn release(&self, machine: MachineRef<'_>) -> Result<(), CloudError> {
        if let Some(machine) = self.world.state.lock().owned(machine)? {
            self.world.gate.check(Write::Upkeep)?;
            machine.released = true;
        }
        Ok(())
    }

    fn is_in_scope(&self, provider_id: &str) -> bool {
        provider_id.starts_with(ID_PREFIX)
    }
}

#[async_trait]
impl World for MemoryWorld {
    async fn happen(&self, event: Event<'_>) {
        let mut state = self.state.lock();
        match event {
            Event::Retire(size) => _ = state.retired.insert(size.into()),
            Event::Restore(size) => _ = state.retired.remove(size),
            Event::Exhaust(size) => _ = state.exhausted.insert(size.into()),
            Event::Limit(quota, units) => _ = state.limits.insert(quota.into(), units.into()),
            Event::FailNextBootstrap => state.failing_bootstraps += 1,
            Event::Vanish(claim) => _ = state.machines.remove(claim),
            Event::Deallocate(claim) => {
                if let Some(machine) = state.machines.get_mut(claim) {
                    machine.instance.state = InstanceState::Stopped;
                }
            }
            Event::ChangeClass => state.revision += 1,
        }
        self.changed.send_replace(());
    }

    async fn machines(&self) -> usize {
        self.state.lock().machines.len()
    }

    async fn new_provider(&self) -> Cloud {
        let cache = Cache {
            listed: CatalogCache::new(REFRESH),
            catalog: None,
            unavailable: BTreeSet::new(),
            orphans: BTreeSet::new(),
        };
        let provider = Arc::new(MemoryProvider { world: self.clone(), cache: cache.into() });
        Cloud {
            name: "memory",
            classes: provider.clone(),
            market: provider.clone(),
            machines: provider,
            changes: self.changed.subscribe(),
        }
    }
}

#[cfg(test)]
mod tests {
    use tenon_api::{
        Resources,
        names::{ON_DEMAND, SPOT, label},
    };
    use tenon_planner::Offering;

    use super::*;

    #[tokio::test]
    async fn the_memory_provider_conforms() {
        let size = |name: &str| {
            let offering = |kind| Offering {
                quotas: [format!("{name}-{kind}")].into(),
                ..Offering::new("z1", kind, Some(0.1))
            };
            InstanceType {
                name: name.into(),
                labels: [(label::INSTANCE_TYPE.into(), name.into())].into(),
                capacity: Resources::new(2000, 8 << 30, 110),
                allocatable: Resources::new(1900, 7 << 30, 110),
                quota_units: 2,
                offerings: vec![offering(ON_DEMAND), offering(SPOT)],
                ..InstanceType::default()
            }
        };
        let names = ["a", "b", "c"];
        let state = State { sizes: names.map(size).into(), ..State::default() };
        let world = MemoryWorld {
            gate: WriteGate::open(),
            changed: watch::Sender::new(()),
            state: Arc::new(state.into()),
        };
        let cloud = world.new_provider().await;
        tokio::spawn(cloud.clone().run());
        crate::conformance::check(&cloud, &world.gate, &world, names).await;
    }
}
