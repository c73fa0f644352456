//! What every provider must do. A failed check panics, as in any test.

use std::time::Duration;

use async_trait::async_trait;
use tenon_api::{
    Choice, NodeClaim, NodeClaimSpec, NodeClaimStatus, NodeClassRef, NodeSpec, Pause,
    names::{ON_DEMAND, SPOT, label},
};
use tenon_runtime::{Blocked, WriteGate};
use tokio::time::Instant;

use crate::{
    Claimed, ClassKind, ClassState, Cloud, CloudError, Deletion, Drift, Instance, InstanceState, MachineRef,
    Presence,
};

/// The class that the provider must have.
pub const CLASS: &str = "default";
/// Only a failing check waits this long.
const PATIENCE: Duration = Duration::from_secs(120);

/// The cloud behind a provider.
#[async_trait]
pub trait World: Sync {
    async fn happen(&self, event: Event<'_>);

    /// The machines that exist, whoever owns them.
    async fn machines(&self) -> usize;

    /// Another provider for this cloud, as after a restart: it remembers nothing, and is not running yet.
    async fn new_provider(&self) -> Cloud;
}

pub enum Event<'a> {
    /// The size leaves the listing.
    Retire(&'a str),
    Restore(&'a str),
    /// The size stays listed, and fails to launch.
    Exhaust(&'a str),
    /// A quota gets this limit.
    Limit(&'a str, u32),
    FailNextBootstrap,
    /// The claim's machine is deleted from outside.
    Vanish(&'a str),
    /// The claim's spot machine is evicted, and kept.
    Deallocate(&'a str),
    /// The class changes in a way that needs new nodes.
    ChangeClass,
}

/// The provider must be running and have no machine. `sizes` are from three quota families.
pub async fn check(cloud: &Cloud, gate: &WriteGate, world: &dyn World, sizes: [&str; 3]) {
    let [plain, scarce, limited] = sizes;
    let suite = Suite { cloud, world, size: plain };
    suite.classes_have_a_state_and_a_catalog().await;
    suite.a_class_of_another_kind_is_another_class().await;
    suite.a_machine_is_created_once_and_deleted().await;
    suite.a_recorded_id_finds_its_machine_or_fails().await;
    suite.a_closed_gate_stops_writes(gate).await;
    suite.a_failed_bootstrap_is_reported_again_after_a_restart().await;
    suite.a_lost_machine_is_noticed().await;
    suite.a_sweep_takes_only_what_no_claim_names().await;
    suite.a_size_without_capacity_is_avoided_and_leaves_nothing(scarce).await;
    suite.quota_counts_each_claim_once(limited).await;
    suite.a_retired_size_is_gone_until_it_returns().await;
    suite.a_changed_class_drifts_its_claims().await;
    suite.a_released_machine_is_never_touched().await;
}

/// The reference to a class of the first kind that the provider manages.
pub fn class(cloud: &Cloud, name: &str) -> NodeClassRef {
    cloud.classes.kinds()[0].named(name)
}

/// A claim of the class [`CLASS`] that requires nothing.
pub fn claim(cloud: &Cloud, name: &str) -> NodeClaim {
    let class = class(cloud, CLASS);
    NodeClaim::new(name, NodeClaimSpec { node: NodeSpec::new(class, Vec::new()), resources: None })
}

/// Creates the claim's machine, and returns the claim as a controller would then have recorded it.
pub async fn launch(cloud: &Cloud, mut claim: NodeClaim, choice: &Choice) -> Result<NodeClaim, CloudError> {
    let Instance { labels, annotations, provider_id, image_id, .. } =
        cloud.machines.create(&claim, choice).await?;
    claim.metadata.labels.get_or_insert_default().extend(labels);
    claim.metadata.annotations = Some(annotations);
    claim.status =
        Some(NodeClaimStatus { provider_id: Some(provider_id), image_id, ..NodeClaimStatus::default() });
    Ok(claim)
}

async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !holds().await {
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

async fn wait_until_ready(cloud: &Cloud) {
    let class = class(cloud, CLASS);
    let ready = async || {
        matches!(cloud.classes.state(&class), ClassState::Ready { .. })
            && cloud.market.catalog(&class).is_some()
    };
    eventually("the class is ready", ready).await;
}

struct Suite<'a> {
    cloud: &'a Cloud,
    world: &'a dyn World,
    size: &'a str,
}

impl Suite<'_> {
    /// The size's first offering of a capacity type, and whether it is available.
    fn offering(&self, size: &str, capacity_type: &str) -> Option<(Choice, bool)> {
        let catalog = self.cloud.market.catalog(&class(self.cloud, CLASS))?;
        let size = catalog.get(size)?;
        let offering = size.offerings.iter().find(|offering| offering.capacity_type() == capacity_type)?;
        Some((size.choice(offering), offering.available))
    }

    fn choice(&self, size: &str, capacity_type: &str) -> Choice {
        self.offering(size, capacity_type).expect("the size is in the catalog").0
    }

    async fn try_launch(&self, name: &str, size: &str) -> Result<NodeClaim, CloudError> {
        launch(self.cloud, claim(self.cloud, name), &self.choice(size, ON_DEMAND)).await
    }

    async fn launch(&self, name: &str) -> NodeClaim {
        self.try_launch(name, self.size).await.expect("the launch succeeds")
    }

    async fn state(&self, name: &str) -> Option<InstanceState> {
        self.cloud
            .machines
            .get(MachineRef::named(name))
            .await
            .expect("the cloud answers")
            .map(|instance| instance.state)
    }

    async fn remove(&self, name: &str) {
        eventually("the machine is gone", async || {
            self.cloud.machines.delete(MachineRef::named(name)).await == Ok(Deletion::Gone)
        })
        .await;
        assert_eq!(self.state(name).await, None);
    }

    async fn classes_have_a_state_and_a_catalog(&self) {
        wait_until_ready(self.cloud).await;
        assert_eq!(self.cloud.classes.state(&class(self.cloud, "missing")), ClassState::NotFound);
        assert!(self.cloud.market.catalog(&class(self.cloud, "missing")).is_none());
        let address = || {
            self.cloud
                .market
                .catalog(&class(self.cloud, CLASS))
                .map(|catalog| (std::sync::Arc::as_ptr(&catalog), catalog))
        };
        let (first, second) = (address(), address());
        assert_eq!(first.map(|found| found.0), second.map(|found| found.0), "an unchanged catalog is shared");

        let mut classless = claim(self.cloud, "classless");
        classless.spec.node.node_class_ref.name = "missing".into();
        let refused = self.cloud.machines.create(&classless, &self.choice(self.size, ON_DEMAND)).await;
        assert!(matches!(refused, Err(CloudError::Invalid(_))), "{refused:?}");
        assert_eq!(self.cloud.classes.drift(&classless), Drift::Unknown);
    }

    async fn a_class_of_another_kind_is_another_class(&self) {
        let unrelated = ClassKind { group: "example.com", kind: "OtherNodeClass" };
        assert!(self.cloud.market.catalog(&unrelated.named(CLASS)).is_none());
        for kind in self.cloud.classes.observed_kinds() {
            assert!(self.cloud.market.catalog(&kind.named("missing")).is_some(), "{kind:?} has an estimate");
        }
        for kind in self.cloud.classes.observed_kinds().iter().chain([&unrelated]) {
            let mut foreign = claim(self.cloud, "foreign");
            foreign.spec.node.node_class_ref = kind.named(CLASS);
            assert_eq!(self.cloud.classes.state(foreign.class()), ClassState::NotFound);
            assert_eq!(self.cloud.classes.drift(&foreign), Drift::Unknown);
            let refused = self.cloud.machines.create(&foreign, &self.choice(self.size, ON_DEMAND)).await;
            assert!(matches!(refused, Err(CloudError::Invalid(_))), "{refused:?}");
        }
    }

    async fn a_machine_is_created_once_and_deleted(&self) {
        assert_eq!(self.cloud.machines.delete(MachineRef::named("never-launched")).await, Ok(Deletion::Gone));
        let (bare, choice) = (claim(self.cloud, "once"), self.choice(self.size, ON_DEMAND));
        let made = self.cloud.machines.create(&bare, &choice).await.expect("the launch succeeds");
        assert_eq!((&made.choice, made.labels[label::INSTANCE_TYPE].as_str()), (&choice, self.size));
        assert!(made.allocatable.cpu > 0 && made.allocatable.fits_in(&made.capacity));

        let adopted = self
            .cloud
            .machines
            .create(&bare, &self.choice(self.size, SPOT))
            .await
            .expect("the machine is adopted");
        assert_eq!(Instance { created_at: made.created_at, ..adopted }, made);
        assert_eq!(self.world.machines().await, 1);
        let listed = self.cloud.machines.list().await.expect("the cloud answers");
        let listed: Vec<_> =
            listed.iter().map(|found| (&found.claim, &found.provider_id, &found.choice)).collect();
        assert_eq!(listed, [(&made.claim, &made.provider_id, &choice)]);

        let launched = self.launch("once").await;
        for _ in 0..2 {
            assert_eq!(self.cloud.machines.bootstrap(&launched).await, Ok(()));
            assert_eq!(self.cloud.machines.registered(&launched).await, Ok(()));
        }
        self.remove("once").await;
        assert_eq!(self.world.machines().await, 0);
    }

    async fn a_recorded_id_finds_its_machine_or_fails(&self) {
        let (machines, launched) = (&self.cloud.machines, self.launch("recorded").await);
        let found = machines.get((&launched).into()).await.expect("the cloud answers");
        assert_eq!(found.as_ref().map(MachineRef::from), Some((&launched).into()));
        assert!(launched.provider_id().is_some_and(|id| machines.is_in_scope(id)));

        const FOREIGN_ID: &str = "another-cloud://recorded";
        let unparsable = MachineRef { claim: "recorded", provider_id: Some(FOREIGN_ID) };
        let errors = [
            machines.get(unparsable).await.err(),
            machines.delete(unparsable).await.err(),
            machines.release(unparsable).await.err(),
        ];
        for error in errors {
            assert!(error.as_ref().is_some_and(|error| error.to_string().contains(FOREIGN_ID)), "{error:?}");
        }
        assert!(!machines.is_in_scope(FOREIGN_ID));
        assert_eq!(self.state("recorded").await, Some(InstanceState::Alive));
        self.remove("recorded").await;
    }

    async fn a_closed_gate_stops_writes(&self, gate: &WriteGate) {
        let launched = self.launch("kept").await;
        gate.set_pause(Pause::All);
        assert_eq!(self.try_launch("paused", self.size).await, Err(Blocked::Paused.into()));
        assert_eq!(self.cloud.machines.delete(MachineRef::named("kept")).await, Err(Blocked::Paused.into()));
        gate.set_pause(Pause::Off);
        gate.resign();
        let not_leader = Some(CloudError::from(Blocked::NotLeader));
        assert_eq!(self.try_launch("deposed", self.size).await.err(), not_leader);
        assert_eq!(self.cloud.machines.bootstrap(&launched).await.err(), not_leader);
        assert_eq!(self.cloud.machines.registered(&launched).await.err(), not_leader);
        assert_eq!(self.cloud.machines.release(MachineRef::named("kept")).await.err(), not_leader);
        assert_eq!(self.cloud.machines.delete(MachineRef::named("kept")).await.err(), not_leader);
        assert_eq!((self.state("kept").await, self.world.machines().await), (Some(InstanceState::Alive), 1));
        gate.lead();
        self.remove("kept").await;
    }

    async fn a_failed_bootstrap_is_reported_again_after_a_restart(&self) {
        self.world.happen(Event::FailNextBootstrap).await;
        let launched = self.launch("broken").await;
        let fails = async |cloud: &Cloud| {
            wait_until_ready(cloud).await;
            let outcome = cloud.machines.bootstrap(&launched).await;
            assert!(
                matches!(outcome, Err(CloudError::BootstrapFailed { exit_code: Some(1..), .. })),
                "{outcome:?}"
            );
        };
        fails(self.cloud).await;
        // Only one bootstrap fails, so a provider that ran the script again would report a success.
        let restarted = self.world.new_provider().await;
        tokio::select! {
            () = restarted.clone().run() => panic!("the provider stopped running"),
            () = fails(&restarted) => {}
        }
        self.remove("broken").await;
    }

    async fn a_lost_machine_is_noticed(&self) {
        let launched = self.launch("vanished").await;
        self.world.happen(Event::Vanish("vanished")).await;
        eventually("the machine has vanished", async || self.state("vanished").await.is_none()).await;
        assert_eq!(self.cloud.machines.bootstrap(&launched).await, Err(CloudError::Gone));
        self.remove("vanished").await;

        let spot = launch(self.cloud, claim(self.cloud, "evicted"), &self.choice(self.size, SPOT)).await;
        spot.expect("the launch succeeds");
        self.world.happen(Event::Deallocate("evicted")).await;
        assert_eq!(self.state("evicted").await, Some(InstanceState::Stopped));
        self.remove("evicted").await;
    }

    async fn a_sweep_takes_only_what_no_claim_names(&self) {
        let (_, by_id, _) = tokio::join!(self.launch("by-name"), self.launch("by-id"), self.launch("orphan"));
        let claimed = Claimed {
            names: ["by-name".into()].into(),
            provider_ids: by_id.provider_id().map(str::to_lowercase).into_iter().collect(),
        };
        assert_eq!(self.cloud.machines.sweep(&claimed).await, Ok(Vec::new()), "a new orphan is spared");
        let swept = async || {
            self.cloud.machines.sweep(&claimed).await.is_ok() && self.state("orphan").await.is_none()
        };
        eventually("the orphan is swept", swept).await;
        for name in ["by-name", "by-id"] {
            assert_eq!(self.state(name).await, Some(InstanceState::Alive));
            self.remove(name).await;
        }
    }

    async fn a_size_without_capacity_is_avoided_and_leaves_nothing(&self, size: &str) {
        self.world.happen(Event::Exhaust(size)).await;
        let mut changes = self.cloud.changes.clone();
        changes.mark_unchanged();
        let refused = self.try_launch("fallback", size).await;
        assert!(matches!(refused, Err(CloudError::Unavailable { .. })), "{refused:?}");
        assert!(changes.has_changed().is_ok_and(|changed| changed));
        assert_eq!(self.offering(size, ON_DEMAND).map(|(_, available)| available), Some(false));
        assert_eq!(
            (self.world.machines().await, self.cloud.market.size_presence(size)),
            (0, Presence::Listed)
        );
        assert_eq!(self.launch("fallback").await.label(label::INSTANCE_TYPE), Some(self.size));
        self.remove("fallback").await;
    }

    async fn quota_counts_each_claim_once(&self, size: &str) {
        let (catalog, choice) = (
            self.cloud.market.catalog(&class(self.cloud, CLASS)).unwrap_or_default(),
            self.choice(size, ON_DEMAND),
        );
        let (size, offering) = catalog.find(&choice).expect("the size is in the catalog");
        let (quota, units) = (&offering.quotas[0], size.quota_units);
        let left = |claims: &[&str]| {
            self.cloud
                .market
                .quota(&claims.iter().map(|name| (*name, &choice)).collect::<Vec<_>>())
                .remove(quota)
        };
        self.world.happen(Event::Limit(quota, units as u32)).await;
        eventually("the limit is known", async || left(&[]) == Some(units)).await;
        assert_eq!(left(&["first"]), Some(0));

        let (first, second) =
            tokio::join!(self.try_launch("first", &size.name), self.try_launch("second", &size.name));
        let (winner, loser) = if first.is_ok() { ("first", second) } else { ("second", first) };
        assert!(matches!(loser, Err(CloudError::Unavailable { .. })), "{loser:?}");
        eventually("the launch counts once", async || [left(&[]), left(&[winner])] == [Some(0); 2]).await;
        self.remove(winner).await;
        eventually("the quota is free again", async || left(&[]) == Some(units)).await;
    }

    async fn a_retired_size_is_gone_until_it_returns(&self) {
        let (_, choice) = (self.launch("retired").await, self.choice(self.size, ON_DEMAND));
        self.world.happen(Event::Retire(self.size)).await;
        eventually("the size is gone", async || self.cloud.market.size_presence(self.size) == Presence::Gone)
            .await;
        let refused = self.cloud.machines.create(&claim(self.cloud, "late"), &choice).await;
        assert!(matches!(refused, Err(CloudError::Unavailable { .. })), "{refused:?}");
        let adopted = self.cloud.machines.create(&claim(self.cloud, "retired"), &choice).await;
        assert_eq!(adopted.map(|instance| instance.choice), Ok(choice));
        self.remove("retired").await;
        self.world.happen(Event::Restore(self.size)).await;
        eventually("the size is back", async || {
            self.cloud.market.size_presence(self.size) == Presence::Listed
        })
        .await;
    }

    async fn a_changed_class_drifts_its_claims(&self) {
        let (old, state) = (self.launch("old").await, self.cloud.classes.state(&class(self.cloud, CLASS)));
        assert_eq!(self.cloud.classes.drift(&old), Drift::None);
        self.world.happen(Event::ChangeClass).await;
        let says_what_changed = async || matches!(self.cloud.classes.drift(&old), Drift::Drifted { message, .. } if message.contains('→'));
        eventually("the claim has drifted", says_what_changed).await;
        assert_ne!(self.cloud.classes.state(&class(self.cloud, CLASS)), state);
        assert_ne!(
            self.cloud.classes.drift(&self.launch("old").await),
            Drift::None,
            "adoption hides no drift"
        );
        assert_eq!(self.cloud.classes.drift(&self.launch("new").await), Drift::None);
        tokio::join!(self.remove("old"), self.remove("new"));
    }

    async fn a_released_machine_is_never_touched(&self) {
        tokio::join!(self.launch("released"), self.launch("orphan"));
        for _ in 0..2 {
            assert_eq!(self.cloud.machines.release(MachineRef::named("released")).await, Ok(()));
        }
        assert_eq!(self.cloud.machines.delete(MachineRef::named("released")).await, Ok(Deletion::Disowned));
        assert!(matches!(self.try_launch("released", self.size).await, Err(CloudError::Invalid(_))));
        let swept = async || {
            self.cloud.machines.sweep(&Claimed::default()).await.is_ok()
                && self.state("orphan").await.is_none()
        };
        eventually("the orphan beside it is swept", swept).await;
        assert_eq!((self.cloud.machines.list().await, self.world.machines().await), (Ok(Vec::new()), 1));
    }
}
