//! Small clusters, built by hand, for the tests of drift and disruption.

mod bill;
mod consolidation;
mod fuzz;
mod guards;
mod neighbours;
mod restarts;
mod rollouts;
mod simulation;
mod steady;

use std::{sync::Arc, time::Duration};

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tenon_api::{
    Condition, DisruptionPolicy, DisruptionReason,
    DisruptionReason::{Drifted, Empty, Underutilized},
    DisruptionRecord, NodeClaim, NodePool, Record, Resources, Status,
    names::{self, annotation, condition, label},
};

use super::{Candidates, Decision, DisruptionOptions, KeepReason, command::running};
use crate::{
    Catalog, InstanceType, NewNode, Node, Offering, Pod, PodShape, Pool, Snapshot,
    pod::{Owner, Phase},
};

const GIB: i64 = 1 << 30;

pub(crate) fn at(second: i64) -> Timestamp {
    Timestamp::UNIX_EPOCH + SignedDuration::from_secs(1_800_000_000 + second)
}

pub(crate) fn size(name: &str, cpu: i64, gib: i64, price: f64) -> InstanceType {
    let room = Resources::new(cpu * 1000, gib * GIB, 110);
    InstanceType {
        name: name.into(),
        labels: [(label::INSTANCE_TYPE.into(), name.into())].into(),
        capacity: room.clone(),
        allocatable: room,
        offerings: vec![
            Offering::new("a", names::ON_DEMAND, Some(price)),
            Offering::new("a", names::SPOT, Some(price / 4.0)),
        ],
        ..InstanceType::default()
    }
}

/// A Ready pod of a ReplicaSet, with 1 GiB for each of its CPUs.
pub(crate) fn pod(app: &str, cpu: i64) -> Pod {
    let shape = PodShape {
        namespace: "default".into(),
        labels: [("app".into(), app.into())].into(),
        owner: Some(Owner { kind: "ReplicaSet".into(), name: app.into() }),
        requests: Resources::new(cpu * 1000, cpu * GIB, 1),
        ..PodShape::default()
    };
    Pod {
        name: app.into(),
        shape: Arc::new(shape),
        phase: Phase::Running,
        ready: true,
        created_at: Some(at(-60)),
        ..Pod::default()
    }
}

pub(crate) fn reshaped(mut pod: Pod, change: impl FnOnce(&mut PodShape)) -> Pod {
    change(Arc::make_mut(&mut pod.shape));
    pod
}

/// One on-demand pool, `default`, without budgets. Sizes `d2` to `d16` cost $0.05 a CPU, and a little more if small.
pub(crate) struct Cluster {
    pub snapshot: Snapshot,
    pub options: DisruptionOptions,
    pub now: Timestamp,
}

impl Cluster {
    pub fn new() -> Self {
        Self::selling([
            size("d2", 2, 8, 0.12),
            size("d4", 4, 16, 0.21),
            size("d8", 8, 32, 0.4),
            size("d16", 16, 64, 0.8),
        ])
    }

    pub fn selling(sizes: impl IntoIterator<Item = InstanceType>) -> Self {
        let pool = json!({"metadata": {"name": "default", "generation": 1}, "spec": {
            "disruption": {"budgets": []},
            "template": {"spec": {
                "nodeClassRef": {"group": "g", "kind": "K", "name": "n"},
                "requirements": [{"key": label::CAPACITY_TYPE, "operator": "In", "values": ["on-demand"]}],
            }},
        }});
        let pool = Pool::new(Arc::new(serde_json::from_value(pool).unwrap()), Arc::new(Catalog::new(sizes)));
        Self {
            snapshot: Snapshot { pools: vec![pool], ..Snapshot::default() },
            options: DisruptionOptions::default(),
            now: at(0),
        }
    }

    pub fn pool(&mut self) -> &mut NodePool {
        Arc::make_mut(&mut self.snapshot.pools[0].object)
    }

    pub fn disruption(&mut self, settings: Value) {
        self.pool().spec.disruption = serde_json::from_value(settings).unwrap();
    }

    pub fn policy(&mut self, spec: Value) {
        self.snapshot.policies =
            vec![Arc::new(DisruptionPolicy::new("careful", serde_json::from_value(spec).unwrap()))];
    }

    /// A planned node of the first capacity type that the pool allows.
    pub fn new_node(&self, size: &str, pods: Vec<Arc<Pod>>) -> NewNode {
        let pool = &self.snapshot.pools[0];
        let instance_type = pool.catalog.get(size).unwrap().clone();
        let capacity_type = &pool.object.spec.template.spec.requirements[0].values[0];
        let offering =
            instance_type.offerings.iter().find(|o| o.capacity_type() == capacity_type).unwrap().clone();
        NewNode {
            pool: pool.name().into(),
            instance_type,
            offering,
            labels: pool.object.node_labels(),
            requirements: Vec::new(),
            requests: Resources::default(),
            daemon_overhead: Resources::default(),
            pods,
            min_values_relaxed: false,
            drivers: Default::default(),
        }
    }

    /// Adds a node that was bought for these pods an hour ago.
    pub fn add(&mut self, name: &str, size: &str, pods: impl IntoIterator<Item = Pod>) {
        let named = pods.into_iter().enumerate().map(|(number, pod)| {
            let name = format!("{}-{name}-{number}", pod.name);
            Arc::new(Pod { uid: name.clone(), name, ..pod })
        });
        let new = self.new_node(size, named.collect());
        let node = running(&self.snapshot, &new, name, at(-3600)).unwrap();
        self.snapshot.nodes.push(Arc::new(node));
        self.set(name, Condition::met(condition::INITIALIZED, ""));
    }

    pub fn node(&mut self, name: &str) -> &mut Node {
        Arc::make_mut(self.snapshot.nodes.iter_mut().find(|node| node.name == name).unwrap())
    }

    pub fn claim(&mut self, name: &str) -> &mut NodeClaim {
        Arc::make_mut(self.node(name).claim.as_mut().unwrap())
    }

    pub fn annotate(&mut self, name: &str, key: &str, value: String) {
        self.claim(name).metadata.annotations.get_or_insert_default().insert(key.into(), value);
    }

    fn set(&mut self, name: &str, condition: Condition) {
        let now = self.now;
        self.claim(name).status.get_or_insert_default().conditions.set(condition, None, now);
    }

    fn drift(&mut self, name: &str, reason: &str) {
        self.set(name, Condition::new(condition::DRIFTED, Status::True, reason, "a → b"));
    }

    fn remove(&mut self, name: &str) {
        self.snapshot.nodes.retain(|node| node.name != name);
    }

    fn wait(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
    }

    fn candidates(&self) -> Candidates<'_> {
        Candidates::new(&self.snapshot, &self.options, self.now)
    }

    fn decide(&self) -> Decision {
        self.candidates().decide(&[Empty, Drifted, Underutilized], 0)
    }

    /// Each command as `reason: nodes → sizes`.
    fn commands(&self) -> Vec<String> {
        let describe = |command: &super::Command| {
            let names: Vec<_> = command.nodes.iter().map(|node| node.name.as_str()).collect();
            format!("{}: {} → {}", command.reason, names.join(" "), command.replacement_sizes())
                .trim_end_matches([' ', '→'])
                .to_owned()
        };
        self.decide().commands.iter().map(describe).collect()
    }

    fn kept(&self, name: &str) -> KeepReason {
        let decision = self.decide();
        decision.kept.get(name).unwrap_or_else(|| panic!("{name} is not kept: {:?}", self.commands())).clone()
    }

    /// Records on the nodes one command that has created these replacements.
    fn start_command(&mut self, reason: DisruptionReason, nodes: &[&str], replacements: &[&str]) {
        for (place, name) in nodes.iter().enumerate() {
            let replacements = Some(replacements.iter().map(|name| (*name).to_owned()).collect());
            let (command, since) = (nodes[0].to_owned(), self.now);
            let record = DisruptionRecord {
                command,
                reason,
                since,
                place,
                queued: false,
                replacements,
                revision: String::new(),
            };
            self.annotate(name, annotation::DISRUPTION, record.to_json());
            self.node(name).stage = crate::Stage::Leaving;
        }
    }
}
