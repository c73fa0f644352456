//! A scenario from a seed: a cluster, a storm of changes and faults, sometimes a fault that lasts, and a calm.

use std::time::Duration;

use fastrand::Rng;
use serde_json::json;
use tenon_sandbox::EventKind;

use super::{
    Action, Fault, Pause, Scenario, Setup, Step, batch, constraints,
    demand::Demand,
    faults::{self, TROUBLES},
    manifests::{commitment, deployment, policy, restarting_together},
};
use crate::Kind;

/// Random choices, in the words that the generators use.
pub(super) struct Dice(pub Rng);

impl Dice {
    pub fn percent(&mut self, chance: u8) -> bool {
        self.0.u8(..100) < chance
    }

    pub fn one_of<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.0.usize(..choices.len())].clone()
    }

    pub fn seconds(&mut self, least: u64, most: u64) -> Duration {
        Duration::from_secs(self.0.u64(least..=most))
    }
}

const GATES: &str = "NodeRepair=true,StaticCapacity=true,CapacityBuffer=true,SpotToSpotConsolidation=true";

impl Scenario {
    pub fn from_seed(seed: u64) -> Self {
        let dice = &mut Dice(Rng::with_seed(seed));
        let has_gates = dice.percent(40);
        let mut setup = setup(dice, seed, has_gates);
        let (mut demand, objects) = Demand::new(dice, &setup, has_gates);
        let mut steps: Vec<_> = objects.into_iter().map(|object| Step::Do(Action::Apply(object))).collect();
        steps.push(Step::Wait(dice.seconds(20, 300)));

        let first_change = steps.len();
        // A few kinds of trouble for each seed, so that each comes often enough there to meet the others.
        let troubles: Vec<_> = (0..dice.0.usize(..=4)).map(|_| dice.one_of(TROUBLES)).collect();
        for _ in 0..dice.0.usize(8..24) {
            if !troubles.is_empty() && dice.percent(45) {
                steps.extend(dice.one_of(&troubles)(dice, &setup));
            } else {
                steps.extend(demand.change(dice));
            }
            let longest = dice.one_of(&[3, 30, 120, 300]);
            steps.push(Step::Wait(dice.seconds(0, longest)));
        }
        add_rarities(&mut Dice(Rng::with_seed(!seed)), &mut setup, &mut steps, first_change);

        steps.extend([Step::Heal, Step::Do(Action::Pause(Pause::Off))]);
        // Nodes that expire within the hour would never let the cluster rest.
        let lasting = json!({"spec": {"template": {"spec": {"expireAfter": "720h"}}}});
        steps.extend(
            demand
                .pools
                .iter()
                .map(|pool| Step::Do(Action::Patch(Kind::NodePool, pool.as_str().into(), lasting.clone()))),
        );
        if dice.percent(35) {
            steps.push(Step::Break(faults::lasting(dice, &setup), Duration::from_hours(24)));
            steps.extend((0..3).flat_map(|_| demand.change(dice)).collect::<Vec<_>>());
            steps.extend([Step::HoldStill, Step::Heal]);
        }
        let elapsed: Duration = steps
            .iter()
            .filter_map(|step| if let Step::Wait(time) = step { Some(*time) } else { None })
            .sum();
        steps.extend([Step::Wait(Duration::from_mins(30).saturating_sub(elapsed)), Step::Settle]);
        Self { setup, steps }
    }
}

/// These have dice of their own, so that a seed which draws none of them is the scenario that it would be without.
fn add_rarities(dice: &mut Dice, setup: &mut Setup, steps: &mut Vec<Step>, first_change: usize) {
    let mut actions = Vec::new();
    if dice.percent(20) {
        // More than one, since a node with a managed OS disk is not affected.
        actions.extend((0..dice.0.usize(1..=3)).map(|_| Action::Reprovision(faults::any(dice))));
    }
    if dice.percent(10) {
        setup.kubernetes_version = dice.one_of(&["v1.35.0", "v1.36.0", "v1.37.0"]).to_owned();
        let workload = deployment("together", dice.0.usize(1..4), "700m", "512Mi");
        actions.push(Action::Apply(restarting_together(workload)));
    }
    for action in actions {
        steps.insert(dice.0.usize(first_change..=steps.len()), Step::Do(action));
    }
    for _ in 0..dice.one_of(&[0, 0, 1, 2]) {
        let (objects, at) = (constraints::draw(dice, setup), dice.0.usize(first_change..=steps.len()));
        steps.splice(at..at, objects.into_iter().map(|object| Step::Do(Action::Apply(object))));
    }
    // The same name can come twice, so that a commitment grows, shrinks or changes its kind.
    for _ in 0..if dice.percent(20) { dice.0.usize(1..=4) } else { 0 } {
        let mut spec = if dice.percent(65) {
            let (size, count) = (dice.one_of(&setup.sizes).name, dice.0.usize(..6));
            json!({"reservedInstances": {"size": size, "count": count, "sizeFlexibility": dice.percent(80)}})
        } else {
            json!({"savingsPlan": {"hourlyAmount": dice.one_of(&[0.05, 0.3, 2.0]), "term": "P3Y"}})
        };
        spec["expires"] = json!(dice.percent(30).then(|| setup.start + dice.seconds(60, 1800)));
        let action = Action::Apply(commitment(dice.one_of(&["first", "second"]), spec));
        steps.insert(dice.0.usize(..=steps.len()), Step::Do(action));
    }
    if dice.percent(15) {
        let (version, at) = ("3.0.0".to_owned(), dice.0.usize(first_change..=steps.len()));
        let broken = Step::Break(Fault::BrokenImage(version.clone()), dice.seconds(300, 3600));
        steps.splice(
            at..at,
            [broken, Step::Do(Action::Azure(tenon_sandbox::Fault::PublishImage { version }))],
        );
    }
    for _ in 0..if dice.percent(25) { dice.0.usize(1..=3) } else { 0 } {
        let (node, at) = (faults::any(dice), dice.0.usize(first_change..=steps.len()));
        let kind = dice.one_of(&[EventKind::Terminate, EventKind::Reboot, EventKind::Freeze]);
        let action = match dice.0.u8(..4) {
            0 => Action::EvictOffering(node.clone(), None),
            1 => Action::EvictOffering(node.clone(), Some(dice.seconds(5, 30))),
            _ => Action::Notice(node.clone(), kind, dice.seconds(120, 900)),
        };
        let cancellation = [Step::Wait(dice.seconds(0, 90)), Step::Do(Action::CancelNotice(node))];
        steps.splice(
            at..at,
            [Step::Do(action)]
                .into_iter()
                .chain(dice.percent(30).then_some(cancellation).into_iter().flatten()),
        );
    }
    if dice.percent(10) {
        let spot = json!({"maxOfferingPercent": dice.one_of(&[25, 50]), "minOnDemandPercent": dice.one_of(&[0, 30])});
        steps.insert(0, Step::Do(Action::Apply(policy("spot", json!({"spot": spot})))));
    }
    if dice.percent(5) {
        steps.insert(0, Step::Break(Fault::OldCrds, Duration::from_hours(24)));
    }
    let (first, later) = batch::draw(dice, setup);
    for action in later {
        steps.insert(dice.0.usize(first_change..=steps.len()), Step::Do(action));
    }
    steps.splice(..0, first.into_iter().map(Step::Do));
}

fn setup(dice: &mut Dice, seed: u64, has_gates: bool) -> Setup {
    let mut flags = Vec::from_iter(has_gates.then(|| format!("--feature-gates={GATES}")));
    for (chance, flag) in [
        (8, "--reserve-nodes=false"),
        (10, "--max-disrupted-nodes=2"),
        (5, "--max-hourly-spend=3"),
        (15, "--consolidation-validation=2s"),
        (15, "--disruption-interval=2s"),
        (15, "--disruption-backoff=10m"),
        (10, "--batch-idle-duration=100ms"),
        (10, "--preference-policy=Ignore"),
        (10, "--kube-client-qps=10"),
        (10, "--kube-client-burst=10"),
        (15, "--catalog-refresh=1m"),
        (15, "--node-repair-toleration=2m"),
        (15, "--orphan-grace=1m"),
    ] {
        flags.extend(dice.percent(chance).then(|| flag.to_owned()));
    }
    let mut sizes = Setup::default().sizes;
    // This region's prices are not those of Tenon's built-in table.
    for family in sizes.chunk_by_mut(|a, b| a.family == b.family) {
        let factor = dice.one_of(&[0.6, 0.8, 1.0, 1.3]);
        family.iter_mut().for_each(|size| size.price = size.price.map(|price| price * factor));
    }
    Setup {
        seed,
        flags,
        replicas: dice.one_of(&[1, 1, 2]),
        sizes,
        operation_time: dice.seconds(1, 30),
        boot_delay: dice.seconds(1, 60),
        boot_jitter: dice.seconds(0, 30),
        node_startup: dice.seconds(0, 15),
        watch_lag: Duration::from_millis(dice.one_of(&[0, 5, 50, 500])),
        longest_computation: Duration::from_millis(dice.one_of(&[2, 50, 500])),
        ..Setup::default()
    }
}
