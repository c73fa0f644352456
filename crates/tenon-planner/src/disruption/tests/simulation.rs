//! A generated cluster under a model of kube-scheduler, shared by a test and the benchmark.

use std::sync::Arc;

use fastrand::Rng;
use jiff::Timestamp;
use serde_json::json;
use tenon_api::{
    DisruptionReason::{Empty, Underutilized},
    Resources,
    names::{self, label},
};

use crate::{
    Catalog, InstanceType, Node, Offering, Options, Plan, Pod, PodShape, Pool, Snapshot,
    disruption::{Candidates, Command, DisruptionOptions},
    plan,
    pod::Owner,
};

const MIB: i64 = 1 << 20;

pub struct Simulation {
    pub snapshot: Snapshot,
    /// Each service's shape and full number of replicas.
    pub services: Vec<(Arc<PodShape>, usize)>,
    pub rng: Rng,
    pub created: usize,
    pub evicted: usize,
    commands: usize,
}

/// 400 sizes in three zones: 2, 4 or 8 GiB for each CPU, in generations of differing price. What
/// the kubelet and DaemonSets take is already off the allocatable.
fn catalog() -> Catalog {
    let mut sizes = Vec::new();
    for (family, gib, rate) in [("F", 2, 0.0385), ("D", 4, 0.043), ("E", 8, 0.0565)] {
        for generation in 0..17 {
            for cpus in [2, 4, 8, 16, 32, 48, 64, 96] {
                let name = format!("{family}{cpus}_v{generation}");
                let price = rate * cpus as f64 * (1.0 + 0.04 * f64::from(generation));
                let memory = cpus * gib * 1024 * MIB;
                sizes.push(InstanceType {
                    labels: [(label::INSTANCE_TYPE.into(), name.clone())].into(),
                    name,
                    capacity: Resources::new(cpus * 1000, memory, 110),
                    allocatable: Resources::new(cpus * 990 - 360, memory / 10 * 9 - 1024 * MIB, 107),
                    offerings: ["1", "2", "3"]
                        .map(|zone| Offering::new(zone, names::ON_DEMAND, Some(price)))
                        .into(),
                    ..InstanceType::default()
                });
            }
        }
    }
    Catalog::new(sizes.into_iter().take(400))
}

impl Simulation {
    /// No pods yet. `budget` is the pool's.
    pub fn new(seed: u64, services: usize, budget: &str) -> Self {
        let pool = json!({"metadata": {"name": "default"}, "spec": {
            "disruption": {"budgets": [{"nodes": budget}]},
            "template": {"spec": {"nodeClassRef": {"group": "g", "kind": "K", "name": "n"}, "requirements": []}},
        }});
        let pools = serde_json::from_value(pool).map(|pool| Pool::new(Arc::new(pool), Arc::new(catalog())));
        let mut rng = Rng::with_seed(seed);
        let service = |number| {
            let (name, cpu) =
                (format!("s{number}"), [50, 100, 100, 250, 250, 500, 1000, 2000][rng.usize(..8)]);
            let shape = PodShape {
                namespace: "default".into(),
                labels: [("app".into(), name.clone())].into(),
                owner: Some(Owner { kind: "ReplicaSet".into(), name }),
                requests: Resources::new(cpu, (cpu * MIB) << rng.u32(..5) >> 1, 1),
                ..PodShape::default()
            };
            (Arc::new(shape), 1 + (rng.f64().powi(4) * 60.0) as usize)
        };
        let services = (0..services).map(service).collect();
        let snapshot = Snapshot { pools: pools.into_iter().collect(), ..Snapshot::default() };
        Self { snapshot, services, rng, created: 0, evicted: 0, commands: 0 }
    }

    /// Gives each service this many replicas. Pods are removed at random.
    pub fn scale(&mut self, replicas: impl Fn(usize, usize) -> usize) {
        let mut placed = vec![Vec::new(); self.services.len()];
        for (index, node) in self.snapshot.nodes.iter().enumerate() {
            for pod in &node.pods {
                let service = self.services.iter().position(|(shape, _)| Arc::ptr_eq(shape, &pod.shape));
                service.into_iter().for_each(|service| placed[service].push((index, pod.uid.clone())));
            }
        }
        let mut waiting = Vec::new();
        for (service, (shape, full)) in self.services.iter().enumerate() {
            let wanted = replicas(service, *full);
            self.rng.shuffle(&mut placed[service]);
            for (index, uid) in placed[service].iter().skip(wanted) {
                Arc::make_mut(&mut self.snapshot.nodes[*index]).pods.retain(|pod| pod.uid != *uid);
            }
            for _ in placed[service].len()..wanted {
                self.created += 1;
                let name = format!("p{}", self.created);
                waiting.push(Arc::new(Pod {
                    uid: name.clone(),
                    name,
                    shape: shape.clone(),
                    ..Pod::default()
                }));
            }
        }
        self.schedule(waiting);
    }

    /// Binds each pod to the least allocated node that holds it, and buys nodes for the rest.
    fn schedule(&mut self, mut pods: Vec<Arc<Pod>>) {
        self.rng.shuffle(&mut pods);
        pods.retain(|pod| {
            let share = |node: &Node| {
                let room = node.room();
                let (free, all) = (room.resources(), &node.allocatable);
                free.cpu as f64 / all.cpu as f64 + free.memory as f64 / all.memory as f64
            };
            let fitting = self.snapshot.nodes.iter_mut().filter(|node| node.room().fits(pod));
            let best = fitting.max_by(|a, b| share(a).total_cmp(&share(b)));
            let bind = |node: &mut Node| {
                node.pods.push(Arc::new(Pod { node: Some(node.name.clone()), ..Pod::clone(pod) }))
            };
            best.map(Arc::make_mut).map(bind).is_none()
        });
        let replacements = self.plan(pods).new_nodes;
        self.run(&Command {
            reason: Empty,
            nodes: Vec::new(),
            queued: 0,
            replacements,
            moves: Vec::new(),
            bill_change: None,
        });
    }

    fn plan(&self, pending: Vec<Arc<Pod>>) -> Plan {
        plan(
            &Snapshot { pools: self.snapshot.pools.clone(), pending, ..Snapshot::default() },
            &Options::default(),
        )
    }

    fn run(&mut self, command: &Command) {
        self.commands += 1;
        command.apply(&mut self.snapshot, &self.commands.to_string(), Timestamp::UNIX_EPOCH);
    }

    /// Carries out one decision, and says whether it had any command. Reservation steers the pods
    /// that are planned for replacements; the scheduler places the others as it likes.
    pub fn consolidate(&mut self) -> bool {
        let (snapshot, options) = (self.snapshot.clone(), DisruptionOptions::default());
        let candidates = Candidates::new(&snapshot, &options, Timestamp::UNIX_EPOCH);
        let proposed = candidates.decide(&[Empty, Underutilized], 0).commands;
        let commands: Vec<_> =
            candidates.validate(&proposed).iter().flatten().map(|checked| Command::clone(checked)).collect();
        let mut unsteered = Vec::new();
        for mut command in commands.iter().cloned() {
            self.evicted += command.pods_moved();
            unsteered.extend(command.moves.drain(..).flat_map(|(_, pods)| pods));
            self.run(&command);
        }
        self.schedule(unsteered);
        !commands.is_empty()
    }

    /// The price of the cluster, and that of a fresh plan for its pods.
    pub fn costs(&self) -> (f64, f64) {
        let nodes = || self.snapshot.nodes.iter();
        let pods = nodes().flat_map(|node| node.pods.iter().cloned()).collect();
        (nodes().filter_map(|node| node.price).sum(), self.plan(pods).hourly_cost())
    }

    /// Removes each pod with a chance of 60%.
    pub fn thin_out(&mut self) {
        for node in &mut self.snapshot.nodes {
            Arc::make_mut(node).pods.retain(|_| self.rng.f64() < 0.4);
        }
    }
}
