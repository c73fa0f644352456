//! Carries a scenario's actions and faults out in the simulated world.

use std::{sync::LazyLock, time::Duration};

use anyhow::{Context, Result};
use base64::prelude::*;
use jiff::Timestamp;
use serde_json::{Value, json};
use tenon_sandbox::{
    AllocationError, CatalogMode, Chaos, EventKind, Fault as AzureFault, ResourceKind, Role, Switch,
};

use crate::{
    azure::Azure,
    kube::{Kind, server},
    model::agent,
    scenario::{Action, Fault, Pause, Setup, Target, manifests},
    world::{Shared, World},
};

static CA: LazyLock<Option<String>> = LazyLock::new(|| tenon_sandbox::new_ca_certificate().ok());
/// Longer than `--azure-operation-timeout`.
const HUNG_OPERATION: Duration = Duration::from_mins(25);

pub(crate) struct User {
    world: Shared,
    azure: Azure,
    operation_time: Duration,
}

impl User {
    /// Makes what a cluster has before any scenario starts, and things that are not Tenon's.
    pub fn install(world: &Shared, azure: &Azure, setup: &Setup) -> Result<Self> {
        let ca = BASE64_STANDARD.encode(CA.as_ref().context("cannot make a CA certificate")?);
        let cluster = json!({"server": "https://127.0.0.1:6443", "certificate-authority-data": ca});
        let kubeconfig = json!({"clusters": [{"name": "", "cluster": cluster}]}).to_string();
        let class = serde_saphyr::from_str(include_str!("../../../config/examples/sandbox-class.yaml"))?;
        world.with(|world| {
            for name in ["default", "kube-system"] {
                world.store.create(Kind::Namespace, json!({"metadata": {"name": name}}));
            }
            world.store.create(
                Kind::ConfigMap,
                json!({"metadata": {"name": "cluster-info"}, "data": {"kubeconfig": kubeconfig}}),
            );
            world.store.create(Kind::AzureNodeClass, class);
            manifests::karpenters_objects().into_iter().for_each(|object| apply(world, object));
        });
        for (kind, suffix) in
            [(ResourceKind::Vm, "vm"), (ResourceKind::Nic, "nic"), (ResourceKind::OsDisk, "disk")]
        {
            // Another cluster's orphans, which a sweep would take if it did not read the cluster's tag.
            let claim = format!("{}-{suffix}", manifests::THEIRS);
            let name = tenon_azure::vm_name(&claim);
            let tags =
                vec![("tenon.dev_cluster".into(), "another".into()), ("tenon.dev_nodeclaim".into(), claim)];
            azure.emulator.inject(AzureFault::CreateResource {
                kind,
                name,
                tags,
                age: Duration::from_hours(1),
            })?;
        }
        Ok(Self { world: world.clone(), azure: azure.clone(), operation_time: setup.operation_time })
    }

    pub fn act(&self, action: &Action) {
        let mut action = action.clone();
        if action.target().is_some_and(|(kind, target)| !self.resolve(kind, target)) {
            return;
        }
        self.world.with(|world| {
            world.trace.step(action.to_string());
            world.auditor.saw_action(&action);
            act_on_cluster(world, &action);
        });
        match action {
            Action::Azure(fault) => self.inject(fault),
            Action::DeleteVm(Target::Named(vm)) => self.inject(AzureFault::DeleteVm { vm }),
            Action::EvictSpot(Target::Named(vm)) => self.inject(AzureFault::EvictSpot { vm, policy: None }),
            Action::Reprovision(Target::Named(vm)) => self.reprovision(vm),
            Action::Notice(Target::Named(vm), kind, notice) => {
                self.inject(AzureFault::ScheduleEvent { kind, vms: vec![vm.clone()], notice });
                tokio::spawn(agent::report_events(self.world.clone(), self.azure.emulator.clone(), vm));
            }
            Action::CancelNotice(Target::Named(vm)) => self.inject(AzureFault::CancelEvents { vm }),
            Action::EvictOffering(Target::Named(name), notice) => {
                let vms = self.azure.emulator.resources().vms;
                let first = vms.iter().find(|vm| vm.name == name);
                for vm in vms.iter().filter(|vm| {
                    vm.priority == "Spot"
                        && first.is_some_and(|it| (&it.size, &it.zone) == (&vm.size, &vm.zone))
                }) {
                    let node = Target::Named(vm.name.clone());
                    self.act(&notice.map_or(Action::EvictSpot(node.clone()), |time| {
                        Action::Notice(node, EventKind::Preempt, time)
                    }));
                }
            }
            Action::Pause(pause) => {
                let (world, client) = (self.world.clone(), server::client(&self.world, None));
                tokio::spawn(async move {
                    let Ok(request) = tenon_controller::pause::request(&client, pause, None).await else {
                        return;
                    };
                    if pause != Pause::Off {
                        let is_acknowledged =
                            request.is_acknowledged(Duration::from_secs(20)).await.unwrap_or(false);
                        world.with(|world| {
                            let outcome = if is_acknowledged {
                                "a pause was acknowledged"
                            } else {
                                "a pause was not acknowledged"
                            };
                            world.trace.reach(outcome);
                            world.trace.step(outcome.to_owned());
                            if is_acknowledged {
                                world.auditor.saw_acknowledgement(pause);
                            }
                        });
                    }
                });
            }
            _ => {}
        }
    }

    fn resolve(&self, kind: Kind, target: &mut Target) -> bool {
        self.world.with(|world| world.auditor.resolve(kind, target))
    }

    /// The emulator refuses a fault whose VM is gone or of the wrong kind, which is then no fault.
    fn inject(&self, fault: AzureFault) {
        if let Err(error) = self.azure.emulator.inject(fault) {
            self.world.with(|world| world.trace.note(format!("no effect: {error}")));
        }
    }

    /// It spares a node that is still starting, whose end is a matter of `--initialization-timeout`.
    fn reprovision(&self, vm: String) {
        let is_initialized = self.world.with(|world| {
            let claim = vm.strip_prefix("tenon-").and_then(|name| world.store.get(Kind::NodeClaim, name));
            claim.is_some_and(|claim| claim.true_since("Initialized").is_some())
        });
        if is_initialized && self.azure.emulator.inject(AzureFault::ReprovisionVm { vm: vm.clone() }).is_ok()
        {
            self.world.with(|world| {
                world.trace.reach("an ephemeral OS disk was wiped");
                world.auditor.saw_wipe(vm);
            });
        }
    }

    pub fn begin(&self, fault: &Fault, until: Timestamp) {
        let mut fault = fault.clone();
        if let Fault::Node(target, _) = &mut fault
            && !self.resolve(Kind::Node, target)
        {
            return;
        }
        self.switch(&fault, true).into_iter().for_each(|change| self.inject(change));
        self.world.with(|world| {
            world.trace.step(format!("begin {fault:?}"));
            if matches!(fault, Fault::LeaderCutOff) {
                world.replicas.cut_off = world.leader();
            }
            world.faults.push((fault, until));
            faults_changed(world);
        });
    }

    /// Ends the faults that last no longer than until `time`.
    pub fn end_faults(&self, time: Timestamp) {
        let ended: Vec<_> =
            self.world.with(|world| world.faults.extract_if(.., |(_, until)| *until <= time).collect());
        if ended.is_empty() {
            return;
        }
        let lasting: Vec<_> = self.world.with(|world| {
            ended.iter().for_each(|(fault, _)| world.trace.step(format!("end {fault:?}")));
            faults_changed(world);
            world.faults().cloned().collect()
        });
        // Undoing one fault of Azure's can undo another of its kind.
        let undone = ended.iter().flat_map(|(fault, _)| self.switch(fault, false));
        undone
            .chain(lasting.iter().flat_map(|fault| self.switch(fault, true)))
            .for_each(|change| self.inject(change));
    }

    /// What turns one of Azure's faults on or off in the emulator.
    fn switch(&self, fault: &Fault, on: bool) -> Option<AzureFault> {
        let no_capacity = |size: &str, zone| match on {
            true => {
                AzureFault::FailAllocation { size: size.to_owned(), zone, error: AllocationError::Capacity }
            }
            false => AzureFault::ResetAllocation,
        };
        let chaos = Chaos { seed: fastrand::u64(..), throttle: 0.1, error: 0.1, hang: 0.03, stale: 0.2 };
        Some(match fault {
            Fault::ArmChaos => AzureFault::ArmChaos(if on { chaos } else { Chaos::default() }),
            Fault::DeadZone(zone) => no_capacity("*", Some(zone.to_string())),
            Fault::NoCapacity(size) => no_capacity(size, None),
            Fault::SizeRetired(size) if on => AzureFault::RetireSize { size: size.clone() },
            Fault::SizeRetired(size) => AzureFault::RestoreSize { size: size.clone() },
            Fault::Catalog(mode) => AzureFault::Catalog { mode: if on { *mode } else { CatalogMode::Ok } },
            Fault::PricesDown => AzureFault::Prices { state: if on { Switch::Off } else { Switch::On } },
            Fault::ScriptsFail => AzureFault::FailCse { count: if on { u32::MAX } else { 0 } },
            Fault::BrokenImage(version) if on => AzureFault::BreakImage { version: version.clone() },
            Fault::BrokenImage(version) => AzureFault::RepairImage { version: version.clone() },
            Fault::HungOperations => {
                AzureFault::OperationTime { time: if on { HUNG_OPERATION } else { self.operation_time } }
            }
            Fault::Quota(cores) => {
                AzureFault::SetQuota { name: "cores".into(), limit: if on { *cores } else { 1_000_000 } }
            }
            Fault::ReaderRole => {
                AzureFault::AzureRole { role: if on { Role::Reader } else { Role::Contributor } }
            }
            _ => return None,
        })
    }
}

fn faults_changed(world: &mut World) {
    world.auditor.saw_faults(world.faults.iter().map(|(fault, _)| fault.clone()).collect());
    world.wake_all();
}

fn apply(world: &mut World, object: Value) {
    let kind = object["kind"].as_str().and_then(Kind::named).expect("scenarios use only the simulated kinds");
    let name = object["metadata"]["name"].as_str().unwrap_or_default();
    if world.store.edit(kind, name, |json| json["spec"] = object["spec"].clone()).is_none() {
        world.store.create(kind, object);
    }
}

fn act_on_cluster(world: &mut World, action: &Action) {
    let without = |field: &str| json!({"metadata": {field: null}});
    match action {
        Action::Apply(object) => apply(world, object.clone()),
        Action::Patch(kind, Target::Named(name), patch) => _ = world.store.merge(*kind, name, patch),
        Action::Replace(kind, Target::Named(name)) => {
            _ = world.store.merge(*kind, name, &without("annotations"))
        }
        Action::Delete(kind, Target::Named(name)) => _ = world.store.delete(*kind, name, None),
        Action::ForceDelete(kind, Target::Named(name)) => {
            world.store.merge(*kind, name, &without("finalizers"));
            world.store.delete(*kind, name, Some(0));
        }
        Action::RestorePool(Target::Named(name)) => {
            for claim in world
                .store
                .copies(Kind::NodeClaim)
                .iter()
                .filter(|it| it.label("karpenter.sh/nodepool") == Some(name))
            {
                world.store.merge(claim.kind, &claim.name, &without("ownerReferences"));
            }
            let spec = world.store.delete(Kind::NodePool, name, None).map(|pool| pool.spec().clone());
            world.store.create(Kind::NodePool, json!({"metadata": {"name": name}, "spec": spec}));
        }
        Action::Crash => world.kill_leader(),
        Action::CrashAtWrite { after, takes_effect } => world.replicas.crash = Some((*after, *takes_effect)),
        Action::ExpireWatches => {
            world.store.version += 1;
            for kind in Kind::ALL {
                world.store.log(kind).oldest = world.store.version;
            }
            world.wake_all();
        }
        _ => {}
    }
}
