//! Runs a user's own cluster through a load, for `tenon simulate`. Nothing fails, and no trace or audit is kept.

use std::{ops::Range, sync::mpsc, time::Duration};

use anyhow::{Context, Result, anyhow};
use serde_json::{Value, json};
use tenon_runtime::now;
use tenon_sandbox::azure::VmInfo;

use crate::{
    Kind, Simulation,
    scenario::{
        Action, Setup,
        manifests::{DISK_CLASS, PREMIUM_CLASS, storage_class},
    },
    simulation::simulate,
};

/// Waiting is sampled, so this bounds its error for each pod.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(2);
/// The run starts without waiting for pods that have no node after this long.
const LONGEST_WARM_UP: Duration = Duration::from_mins(30);
/// Samples on their way to the caller.
const BACKLOG: usize = 4096;

pub struct Replay {
    pub setup: Setup,
    /// Each with the fields of its class that differ from the sandbox's.
    pub pools: Vec<(Value, Value)>,
    pub objects: Vec<Value>,
    /// In the order of time. The run ends at the last.
    pub changes: Box<dyn Iterator<Item = Change> + Send>,
}

pub struct Change {
    pub at: Duration,
    pub workload: String,
    pub replicas: usize,
    pub version: Option<u32>,
}

pub struct Sample {
    pub period: Range<Duration>,
    /// Each with its pool.
    pub vms: Vec<(String, VmInfo)>,
    pub running_pods: usize,
    pub pending_pods: usize,
    pub evictions: usize,
    pub vms_bought: usize,
}

impl Replay {
    pub fn run(self, each: impl FnMut(Sample)) -> Result<()> {
        let (samples, received) = mpsc::sync_channel(BACKLOG);
        let setup = Setup { is_audited: false, ..self.setup.clone() };
        std::thread::scope(|scope| {
            let run = scope.spawn(|| simulate(setup, move |simulation| self.play(simulation, &samples)));
            received.into_iter().for_each(each);
            run.join().map_err(|_| anyhow!("the simulation panicked"))??
        })
    }

    fn play(self, simulation: &Simulation, samples: &mpsc::SyncSender<Sample>) -> Result<()> {
        let pass = |time| simulation.advance(time).map_err(|breach| anyhow!("{}", breach.message));
        let mut changes = self.changes.peekable();
        for object in [DISK_CLASS, PREMIUM_CLASS].map(storage_class).into_iter().chain(self.objects) {
            simulation.user.act(&Action::Apply(object));
        }
        while let Some(change) = changes.next_if(|change| change.at.is_zero()) {
            simulation.scale_to(&change);
        }
        // The pools come last, so that the first pods are planned together.
        pass(Duration::from_secs(10))?;
        let sandbox_class = simulation
            .world
            .with(|world| world.store.get(Kind::AzureNodeClass, "default").cloned())
            .context("the sandbox's class is missing")?;
        for (number, (mut pool, fields)) in self.pools.into_iter().enumerate() {
            let (name, mut spec) = (format!("class-{number}"), sandbox_class.spec().clone());
            json_patch::merge(&mut spec, &fields);
            pool["spec"]["template"]["spec"]["nodeClassRef"] =
                json!({"group": "tenon.dev", "kind": "AzureNodeClass", "name": name});
            simulation.user.act(&Action::Apply(
                json!({"kind": "AzureNodeClass", "metadata": {"name": name}, "spec": spec}),
            ));
            simulation.user.act(&Action::Apply(pool));
        }
        let deadline = now() + LONGEST_WARM_UP;
        while simulation.sample(Range::default()).pending_pods > 0 && now() < deadline {
            pass(SAMPLE_INTERVAL)?;
        }
        simulation.world.with(|world| world.counts = Default::default());

        let mut time = Duration::ZERO;
        for change in changes {
            while time < change.at {
                // Sampling in the middle of each period keeps a change at its start from counting for more than it lasts.
                let length = SAMPLE_INTERVAL.min(change.at - time);
                pass(length / 2)?;
                samples.send(simulation.sample(time..time + length))?;
                pass(length - length / 2)?;
                time += length;
            }
            simulation.scale_to(&change);
        }
        Ok(())
    }
}

impl Simulation {
    fn scale_to(&self, change: &Change) {
        let mut patch = json!({"spec": {"replicas": change.replicas}});
        if let Some(version) = change.version {
            patch["spec"]["template"]["metadata"]["annotations"]["version"] = version.to_string().into();
        }
        self.world.with(|world| {
            for kind in [Kind::Deployment, Kind::StatefulSet] {
                world.store.merge(kind, &change.workload, &patch);
            }
        });
    }

    fn sample(&self, period: Range<Duration>) -> Sample {
        self.azure.emulator.forget_requests();
        let vms = self.azure.emulator.resources().vms;
        self.world.with(|world| {
            let with_pool = |vm: VmInfo| {
                let claim = world.store.get(Kind::NodeClaim, vm.tags.get("tenon.dev_nodeclaim")?)?;
                Some((claim.label("karpenter.sh/nodepool")?.to_owned(), vm))
            };
            let vms = vms.into_iter().filter_map(with_pool).collect();
            let pods = world
                .store
                .all(Kind::Pod)
                .filter(|it| it.deleted_at.is_none() && !it.pod().is_owned_by("DaemonSet"));
            let (running_pods, all) = pods
                .fold((0, 0), |(running, all), it| (running + usize::from(it.pod().is_running()), all + 1));
            let (evictions, vms_bought) = (world.counts.evictions, world.counts.vms_bought);
            Sample { period, vms, running_pods, pending_pods: all - running_pods, evictions, vms_bought }
        })
    }
}
