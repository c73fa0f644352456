//! A cloud that exists only in memory. It shows that the conformance suite assumes nothing of Azure.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use parking_lot::Mutex;
use tenon_api::{Choice, NodeClaim, NodePool, validation::Problem};
use tenon_planner::{Catalog, InstanceType, Quota};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::{
    CatalogCache, Claimed, ClassKind, ClassState, CloudError, CloudProvider, Deletion, Drift, Instance,
    InstanceState, Presence, Write, WriteGate,
    conformance::{CLASS, Event, World},
};

const REFRESH: Duration = Duration::from_millis(20);
const REVISION: &str = "memory.tenon.dev/revision";

/// It has one class, `default`. Things happen to it through [`World`].
struct MemoryProvider {
    gate: WriteGate,
    changed: watch::Sender<()>,
    state: Mutex<State>,
}

struct State {
    sizes: Vec<InstanceType>,
    retired: BTreeSet<String>,
    listed: CatalogCache<InstanceType>,
    catalog: Option<Arc<Catalog>>,
    /// Sizes that will fail to launch, and whether a launch has found that out.
    exhausted: BTreeMap<String, bool>,
    limits: Quota,
    failing_bootstraps: u32,
    revision: i64,
    machines: BTreeMap<String, Machine>,
    /// What the last sweep found without a claim.
    orphans: BTreeSet<String>,
}

struct Machine {
    instance: Instance,
    bootstrap: Option<Result<(), CloudError>>,
    released: bool,
}

impl MemoryProvider {
    fn new(sizes: Vec<InstanceType>, gate: WriteGate) -> Self {
        let state = State {
            sizes,
            retired: BTreeSet::new(),
            listed: CatalogCache::new(REFRESH),
            catalog: None,
            exhausted: BTreeMap::new(),
            limits: Quota::new(),
            failing_bootstraps: 0,
            revision: 1,
            machines: BTreeMap::new(),
            orphans: BTreeSet::new(),
        };
        Self { gate, changed: watch::Sender::new(()), state: state.into() }
    }
}

impl State {
    fn rebuild(&mut self) {
        let sizes = self.listed.iter().map(|(size, launchable)| {
            let available = launchable && self.exhausted.get(&size.name) != Some(&true);
            let mut size = size.clone();
            size.offerings.iter_mut().for_each(|offering| offering.available &= available);
            size
        });
        self.catalog = Some(Catalog::new(sizes).into());
    }

    fn ours(&mut self, claim: &str) -> Option<&mut Machine> {
        self.machines.get_mut(claim).filter(|machine| !machine.released)
    }

    fn quota(&self, unlaunched: &[(&str, &Choice)]) -> Quota {
        let planned = unlaunched.iter().filter(|(claim, _)| !self.machines.contains_key(*claim));
        let choices =
            self.machines.values().map(|m| &m.instance.choice).chain(planned.map(|(_, choice)| *choice));
        let mut left = self.limits.clone();
        for (size, offering) in choices.filter_map(|choice| self.catalog.as_ref()?.find(choice)) {
            for (_, units) in left.iter_mut().filter(|(name, _)| offering.quotas.contains(name)) {
                *units -= size.quota_units;
            }
        }
        left
    }
}

#[async_trait]
impl CloudProvider for MemoryProvider {
    fn name(&self) -> &'static str {
        "memory"
    }

    fn class_kind(&self) -> ClassKind {
        ClassKind { group: "memory.tenon.dev", kind: "MemoryNodeClass" }
    }

    async fn run(self: Arc<Self>) {
        loop {
            {
                let state = &mut *self.state.lock();
                let sizes = state.sizes.iter().filter(|size| !state.retired.contains(&size.name));
                if state.listed.observe(sizes.map(|size| (size.name.clone(), size.clone())), Instant::now()).1
                {
                    state.rebuild();
                    self.changed.send_replace(());
                }
            }
            tokio::time::sleep(REFRESH).await;
        }
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    fn class_state(&self, class: &str) -> ClassState {
        let generation = self.state.lock().revision;
        if class == CLASS {
            ClassState::Ready { generation, revision: generation.to_string() }
        } else {
            ClassState::NotFound
        }
    }

    fn pool_problems(&self, _: &NodePool) -> Vec<Problem> {
        Vec::new()
    }

    fn provider_id(&self, claim: &str) -> String {
        format!("memory://{claim}")
    }

    fn catalog(&self, class: &str) -> Option<Arc<Catalog>> {
        self.state.lock().catalog.clone().filter(|_| class == CLASS)
    }

    fn quota(&self, unlaunched: &[(&str, &Choice)]) -> Quota {
        self.state.lock().quota(unlaunched)
    }

    fn size_presence(&self, instance_type: &str) -> Presence {
        self.state.lock().listed.presence(instance_type)
    }

    fn drift(&self, claim: &NodeClaim) -> Drift {
        let now = self.state.lock().revision.to_string();
        match claim.annotation(REVISION) {
            _ if claim.class().name != CLASS => Drift::Unknown,
            Some(was) if was != now => Drift::Drifted {
                reason: "NodeClassDrift".into(),
                message: format!("revision: {was} → {now}"),
            },
            _ => Drift::None,
        }
    }

    async fn create(&self, claim: &NodeClaim, choice: &Choice) -> Result<Instance, CloudError> {
        let catalog =
            self.catalog(&claim.class().name).ok_or_else(|| CloudError::Invalid("no such class".into()))?;
        let mut state = self.state.lock();
        if let Some(machine) = state.ours(claim.name()) {
            return Ok(machine.instance.clone());
        }
        if state.machines.contains_key(claim.name()) {
            return Err(CloudError::Invalid("a released machine has the claim's name".into()));
        }
        self.gate.check(Write::Launch)?;
        let unavailable =
            |code: &str| CloudError::Unavailable { code: code.into(), message: choice.to_string() };
        let (size, offering) =
            catalog.find(choice).filter(|(_, o)| o.available).ok_or_else(|| unavailable("NotOffered"))?;
        let left = state.quota(&[]);
        if offering.quotas.iter().any(|name| left.get(name).is_some_and(|left| *left < size.quota_units)) {
            return Err(unavailable("NoQuota"));
        }
        if let Some(known) = state.exhausted.get_mut(&size.name) {
            *known = true;
            state.rebuild();
            self.changed.send_replace(());
            return Err(unavailable("NoCapacity"));
        }
        let instance = Instance {
            claim: claim.name().into(),
            provider_id: self.provider_id(claim.name()),
            choice: choice.clone(),
            state: InstanceState::Alive,
            created_at: Some(tenon_runtime::now()),
            image_id: Some("image".into()),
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
        let mut state = self.state.lock();
        if let Some(outcome) = &state.ours(claim.name()).ok_or(CloudError::Gone)?.bootstrap {
            return outcome.clone();
        }
        self.gate.check(Write::Upkeep)?;
        let outcome = match state.failing_bootstraps.checked_sub(1) {
            None => Ok(()),
            Some(left) => {
                state.failing_bootstraps = left;
                Err(CloudError::BootstrapFailed { exit_code: Some(1), message: "the script failed".into() })
            }
        };
        state.ours(claim.name()).ok_or(CloudError::Gone)?.bootstrap.insert(outcome).clone()
    }

    async fn registered(&self, _: &NodeClaim) -> Result<(), CloudError> {
        Ok(self.gate.check(Write::Upkeep)?)
    }

    async fn get(&self, claim: &str) -> Result<Option<Instance>, CloudError> {
        Ok(self.state.lock().ours(claim).map(|machine| machine.instance.clone()))
    }

    async fn list(&self) -> Result<Vec<Instance>, CloudError> {
        let state = self.state.lock();
        Ok(state.machines.values().filter(|machine| !machine.released).map(|m| m.instance.clone()).collect())
    }

    async fn delete(&self, claim: &str) -> Result<Deletion, CloudError> {
        let mut state = self.state.lock();
        if state.ours(claim).is_none() {
            return Ok(Deletion::Gone);
        }
        self.gate.check(Write::Removal)?;
        state.machines.remove(claim);
        Ok(Deletion::InProgress)
    }

    /// "A while" is two sweeps in a row.
    async fn sweep(&self, claimed: &Claimed) -> Result<Vec<String>, CloudError> {
        let mut state = self.state.lock();
        let unclaimed = state.machines.iter().filter(|(claim, machine)| {
            !machine.released
                && !claimed.names.contains(*claim)
                && !claimed.provider_ids.contains(&machine.instance.provider_id)
        });
        let orphans: BTreeSet<_> = unclaimed.map(|(claim, _)| claim.clone()).collect();
        let due: Vec<_> = orphans.intersection(&state.orphans).cloned().collect();
        state.orphans = orphans;
        for claim in &due {
            self.gate.check(Write::Removal)?;
            state.machines.remove(claim);
        }
        Ok(due)
    }

    async fn release(&self, claim: &str) -> Result<(), CloudError> {
        if let Some(machine) = self.state.lock().ours(claim) {
            self.gate.check(Write::Upkeep)?;
            machine.released = true;
        }
        Ok(())
    }
}

#[async_trait]
impl World for MemoryProvider {
    async fn happen(&self, event: Event<'_>) {
        let mut state = self.state.lock();
        match event {
            Event::Retire(size) => _ = state.retired.insert(size.into()),
            Event::Restore(size) => _ = state.retired.remove(size),
            Event::Exhaust(size) => _ = state.exhausted.insert(size.into(), false),
            Event::Limit(quota, units) => _ = state.limits.insert(quota.into(), units.into()),
            Event::FailNextBootstrap => state.failing_bootstraps += 1,
            Event::Vanish(claim) => _ = state.machines.remove(claim),
            Event::Deallocate(claim) => {
                state.ours(claim).into_iter().for_each(|m| m.instance.state = InstanceState::Stopped)
            }
            Event::ChangeClass => state.revision += 1,
        }
        self.changed.send_replace(());
    }

    async fn machines(&self) -> usize {
        self.state.lock().machines.len()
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
        let (names, gate) = (["a", "b", "c"], WriteGate::open());
        let provider = Arc::new(MemoryProvider::new(names.map(size).into(), gate.clone()));
        tokio::spawn(provider.clone().run());
        crate::conformance::check(&*provider, &gate, &*provider, names).await;
    }
}
