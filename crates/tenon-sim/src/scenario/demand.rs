//! A seed's pools, policies and workloads, and the changes that users make to them on an ordinary day.

use std::time::Duration;

use serde_json::{Value, json};

use super::{Action, Setup, Step, Target, generate::Dice, manifests::*};
use crate::{
    Kind,
    model::kubelet::{RESIZE_TO, STARTUP_TAINT},
};

pub(super) struct Demand {
    pub pools: Vec<String>,
    workloads: Vec<(Kind, String)>,
    /// Makes names and values that no earlier change has used.
    changes: usize,
}

impl Demand {
    /// Also returns the objects that the cluster starts with.
    pub fn new(dice: &mut Dice, setup: &Setup, has_gates: bool) -> (Self, Vec<Value>) {
        let mut demand = Self { pools: Vec::new(), workloads: Vec::new(), changes: 0 };
        let mut objects = Vec::from([DISK_CLASS, LOCAL_CLASS, UNSERVED_CLASS].map(storage_class));
        for name in &["general", "second"][..dice.one_of(&[1, 1, 2])] {
            objects.push(random_pool(dice, setup, name));
            demand.pools.push((*name).to_owned());
        }
        if has_gates && dice.percent(40) {
            objects.push(pool("fixed", &[SMALL, LARGE]).with("spec.replicas", json!(dice.0.usize(1..4))));
            demand.pools.push("fixed".to_owned());
        }
        objects.extend(dice.percent(25).then(|| random_policy(dice)));
        objects.extend(dice.percent(60).then(|| tolerating_all(daemon_set("agent", "100m", "128Mi"))));
        objects.extend(dice.percent(25).then(|| daemon_set("logs", "100m", "128Mi")));
        for _ in 0..dice.0.usize(1..=6) {
            objects.extend(demand.add_workload(dice));
        }
        if let Some((_, name)) = demand.workloads.iter().find(|(kind, _)| *kind == Kind::Deployment) {
            objects.extend((has_gates && dice.percent(30)).then(|| buffer(name, dice.0.usize(1..4))));
        }
        (demand, objects)
    }

    /// A workload, and perhaps its PodDisruptionBudget.
    fn add_workload(&mut self, dice: &mut Dice) -> Vec<Value> {
        self.changes += 1;
        let (name, replicas) = (format!("app{}", self.changes), dice.one_of(&[1, 1, 2, 3, 3, 5, 8]));
        let (cpu, memory) =
            (dice.one_of(&["100m", "300m", "700m", "1500m", "3"]), dice.one_of(&["128Mi", "512Mi", "2Gi"]));
        let (kind, mut workload) = match dice.0.u8(..100) {
            0..80 => (Kind::Deployment, deployment(&name, replicas, cpu, memory)),
            80..90 => (Kind::StatefulSet, stateful_set(&name, replicas.min(3), cpu, memory, DISK_CLASS)),
            90..97 => (Kind::StatefulSet, stateful_set(&name, replicas.min(3), cpu, memory, LOCAL_CLASS)),
            _ => (Kind::StatefulSet, stateful_set(&name, 1, cpu, memory, UNSERVED_CLASS)),
        };
        workload = self.with_placement(dice, workload, &name);
        for (chance, key, value) in [
            (6, "karpenter.sh/do-not-disrupt", "true"),
            (4, "karpenter.sh/do-not-disrupt", "10m"),
            (8, "tenon.dev/surge", "true"),
            (30, "sandbox.tenon.dev/ready-after", "20s"),
            (30, "pod-delete.stage.kwok.x-k8s.io/delay", dice.one_of(&["5s", "25s", "80s"])),
            (if cpu == "3" { 40 } else { 0 }, RESIZE_TO, "500m"),
        ] {
            if dice.percent(chance) {
                workload = annotated(workload, key, value);
            }
        }
        workload = workload.with_pod("terminationGracePeriodSeconds", json!(dice.one_of(&[30, 30, 90])));
        workload = workload.with_pod("priority", json!(dice.one_of(&[0, 0, 0, 1000, 1_000_000])));
        if dice.percent(10) {
            workload = tolerating_all(workload);
        }
        let budget = dice.percent(45).then(|| disruption_budget(&name, dice.one_of(&[1, 1, 1, 2, 0])));
        self.workloads.push((kind, name));
        [workload].into_iter().chain(budget).collect()
    }

    fn with_placement(&self, dice: &mut Dice, workload: Value, name: &str) -> Value {
        let zone = format!("eastus-{}", dice.0.u8(1..=3));
        match (dice.0.u8(..100), self.workloads.first()) {
            (0..20, _) => spread(workload, ZONE, "DoNotSchedule"),
            (20..30, _) => spread(workload, ZONE, "ScheduleAnyway"),
            (30..34, _) => spread(workload, HOSTNAME, "DoNotSchedule"),
            (34..46, _) => apart(workload),
            (46..50, _) => workload.with_pod(
                "affinity.podAntiAffinity.preferredDuringSchedulingIgnoredDuringExecution",
                json!([{"weight": 100, "podAffinityTerm": pods_of(name, HOSTNAME)}]),
            ),
            (50..54, Some((_, other))) => workload.with_pod(
                "affinity.podAffinity.requiredDuringSchedulingIgnoredDuringExecution",
                json!([pods_of(other, ZONE)]),
            ),
            (54..59, _) => workload.with_pod("nodeSelector", json!({ZONE: zone})),
            (59..64, _) => workload.with_pod(
                "affinity.nodeAffinity.preferredDuringSchedulingIgnoredDuringExecution",
                json!([{"weight": 100, "preference": {"matchExpressions": [requirement(ZONE, &[&zone])]}}]),
            ),
            (64..70, _) => in_pool(workload, &dice.one_of(&self.pools)),
            _ => workload,
        }
    }

    pub fn change(&mut self, dice: &mut Dice) -> Vec<Step> {
        self.changes += 1;
        let (kind, name) = dice.one_of(&self.workloads);
        let (workload, pool) = (Target::Named(name), Target::Named(dice.one_of(&self.pools)));
        let (fresh, any) = (format!("v{}", self.changes), Target::Any(dice.0.usize(..1000)));
        let action = match dice.0.u8(..100) {
            0..36 => {
                let most = if kind == Kind::Deployment { dice.one_of(&[3, 8, 20]) } else { 4 };
                Action::Patch(kind, workload, json!({"spec": {"replicas": dice.0.usize(..=most)}}))
            }
            36..44 => Action::Patch(kind, workload, annotated(json!({}), "example.com/version", &fresh)),
            44..52 => {
                return self.add_workload(dice).into_iter().map(|it| Step::Do(Action::Apply(it))).collect();
            }
            52..56 => Action::Delete(kind, workload),
            56..64 => Action::Apply(job(
                &format!("job{}", self.changes),
                dice.0.usize(1..8),
                "1",
                dice.0.u64(10..400),
            )),
            64..65 => {
                return trickle(
                    &format!("job{}", self.changes),
                    dice.seconds(2, 6),
                    dice.0.u64(5..60),
                    Duration::from_mins(20),
                );
            }
            65..78 => Action::Patch(Kind::NodePool, pool, relabel(&fresh)),
            78..80 => Action::Patch(Kind::AzureNodeClass, "default".into(), class_change(self.changes)),
            80..83 => {
                Action::Azure(tenon_sandbox::Fault::PublishImage { version: format!("2.0.{}", self.changes) })
            }
            83..86 => Action::Patch(
                Kind::NodePool,
                pool,
                json!({"spec": {"disruption": {"budgets": [{"nodes": random_budget(dice)}]}}}),
            ),
            86..88 if self.pools.iter().any(|it| it == "fixed") => Action::Patch(
                Kind::NodePool,
                "fixed".into(),
                json!({"spec": {"replicas": dice.0.usize(..5)}}),
            ),
            88..90 => Action::Apply(daemon_set(&format!("daemon{}", self.changes), "50m", "64Mi")),
            90..93 => Action::Delete(Kind::Pod, any),
            93..96 => Action::Delete(Kind::NodeClaim, any),
            _ => Action::Delete(Kind::Node, any),
        };
        vec![Step::Do(action)]
    }
}

/// One small Job after another, each of which runs for `seconds`.
pub(super) fn trickle(name: &str, interval: Duration, seconds: u64, lasting: Duration) -> Vec<Step> {
    let jobs = (0..lasting.as_secs() / interval.as_secs())
        .map(|number| job(&format!("{name}-{number}"), 1, "20m", seconds));
    jobs.flat_map(|job| [Step::Do(Action::Apply(job)), Step::Wait(interval)]).collect()
}

fn random_budget(dice: &mut Dice) -> &'static str {
    dice.one_of(&["10%", "10%", "1", "2", "3", "50%", "100%"])
}

fn random_pool(dice: &mut Dice, setup: &Setup, name: &str) -> Value {
    let sizes: Vec<_> = match dice.0.u8(..3) {
        0 => vec![dice.one_of(&[LARGE, "Standard_D8ds_v5"])],
        1 => setup.sizes.iter().filter(|size| size.vcpus <= 4).map(|size| size.name.as_str()).collect(),
        _ => Vec::new(),
    };
    let disruption = json!({
        "consolidationPolicy": dice.one_of(&["WhenEmptyOrUnderutilized", "WhenEmptyOrUnderutilized", "WhenEmpty", "Balanced"]),
        "consolidateAfter": dice.one_of(&["0s", "0s", "30s", "2m", "Never"]),
        "budgets": [{"nodes": random_budget(dice)}],
    });
    let mut pool = pool(name, &sizes).with("spec.disruption", disruption);
    for (chance, path, value) in [
        (20, "spec.limits", json!({"cpu": dice.one_of(&["8", "16", "32"])})),
        (30, "spec.weight", json!(dice.0.u8(1..=100))),
        (12, "spec.template.spec.expireAfter", json!(dice.one_of(&["15m", "25m"]))),
        (20, "spec.template.spec.terminationGracePeriod", json!(dice.one_of(&["2m", "10m"]))),
        (12, "spec.template.spec.startupTaints", json!([{"key": STARTUP_TAINT, "effect": "NoSchedule"}])),
    ] {
        if dice.percent(chance) {
            pool = pool.with(path, value);
        }
    }
    if dice.percent(20) {
        pool["spec"]["template"]["spec"]["requirements"][0]["values"] = json!(["spot", "on-demand"]);
    }
    pool
}

fn random_policy(dice: &mut Dice) -> Value {
    let spec = dice.one_of(&[
        json!({"canary": {"nodes": 1, "soak": "3m"}}),
        json!({"maxNodesPerHour": 12}),
        json!({"windows": [{"schedule": "*/10 * * * *", "duration": "4m"}]}),
        json!({"minSavings": {"percent": 15}}),
        json!({"surgeSingleReplicas": true}),
    ]);
    policy("policy", spec)
}
