//! Adds up a run's samples as they come, in memory that does not depend on how many there are.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use serde::Serialize;
use tenon_api::names::{ON_DEMAND, SPOT};
use tenon_planner::bill::{Bill, Meter};

use super::Scenario;
use crate::{bill::CommitmentUse, output::rounded};

/// The points of each series.
const POINTS: u32 = 240;

#[derive(Clone, Debug, PartialEq)]
pub struct Vm {
    pub pool: String,
    pub size: String,
    pub is_spot: bool,
}

/// The simulated cluster over a few seconds.
pub struct Sample {
    pub period: Range<Duration>,
    pub vms: Vec<Vm>,
    /// DaemonSets' pods are in neither count.
    pub running_pods: usize,
    pub pending_pods: usize,
    /// Both since the start.
    pub evictions: usize,
    pub vms_bought: usize,
}

/// The mean of a value over each of [`POINTS`] equal parts of the run.
#[derive(Clone, Serialize)]
#[serde(into = "Vec<f64>")]
pub(super) struct Series {
    span: Duration,
    pub means: Vec<f64>,
}

impl From<Series> for Vec<f64> {
    fn from(series: Series) -> Self {
        series.means.into_iter().map(|mean| (mean * 1e4).round() / 1e4).collect()
    }
}

impl Series {
    fn new(span: Duration) -> Self {
        Self { span, means: vec![0.0; POINTS as usize] }
    }

    fn add(&mut self, period: &Range<Duration>, value: f64) {
        let [from, to] =
            [period.start, period.end].map(|time| time.div_duration_f64(self.span) * f64::from(POINTS));
        for (at, mean) in self.means.iter_mut().enumerate().take(to.ceil() as usize).skip(from as usize) {
            *mean += value * (to.min(at as f64 + 1.0) - from.max(at as f64));
        }
    }

    /// The value times the seconds.
    fn integral(&self) -> f64 {
        self.means.iter().sum::<f64>() / f64::from(POINTS) * self.span.as_secs_f64()
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Outcome {
    /// USD over the whole run, like the next.
    pub(super) cost: f64,
    pub(super) fresh_plan_cost: f64,
    pub(super) evictions: usize,
    pub(super) pending_pod_seconds: u64,
    pub(super) vms_bought: usize,
    pub(super) peak_pods: usize,
    /// Their mean use while they were in force.
    pub(super) commitments: Vec<CommitmentUse>,
    /// The hours that VMs of each size ran.
    pub(super) vm_hours: BTreeMap<String, f64>,
    pub(super) series: AllSeries,
    pub(super) warnings: Vec<String>,
    pub(super) notes: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct AllSeries {
    pub hourly_cost: Series,
    pub fresh_plan_hourly_cost: Series,
    pub running_pods: Series,
    pub pending_pods: Series,
    pub nodes: Series,
}

pub struct Tally<'a> {
    scenario: &'a Scenario,
    outcome: Outcome,
    /// By commitment: the seconds for which it was in force, and those times the share in use.
    usage: BTreeMap<String, (f64, f64)>,
    /// The VMs of the last sample, and since when they have been the same.
    fleet: (Vec<Vm>, Range<Duration>),
}

impl Scenario {
    /// `simulate` is to give the tally every sample of the run. The fresh plans are made meanwhile.
    pub fn run(&self, simulate: impl FnOnce(&mut Tally) -> anyhow::Result<()>) -> anyhow::Result<Outcome> {
        let series = || Series::new(self.span);
        let outcome = Outcome {
            cost: 0.0,
            fresh_plan_cost: 0.0,
            evictions: 0,
            pending_pod_seconds: 0,
            vms_bought: 0,
            peak_pods: 0,
            commitments: Vec::new(),
            vm_hours: BTreeMap::new(),
            series: AllSeries {
                hourly_cost: series(),
                fresh_plan_hourly_cost: series(),
                running_pods: series(),
                pending_pods: series(),
                nodes: series(),
            },
            warnings: self.warnings.clone(),
            notes: self.notes.clone(),
        };
        let (mut tally, mut fresh) =
            (Tally { scenario: self, outcome, usage: BTreeMap::new(), fleet: Default::default() }, series());
        let unplaced = std::thread::scope(|scope| {
            let plans = scope.spawn(|| self.plan_afresh(|period, cost| fresh.add(&period, cost)));
            simulate(&mut tally)?;
            plans.join().map_err(|_| anyhow::anyhow!("the planner panicked, which is a bug"))?
        })?;
        tally.bill_fleet();
        let Tally { mut outcome, usage, .. } = tally;
        outcome.warnings.extend(unplaced);
        (outcome.cost, outcome.fresh_plan_cost) =
            (rounded(outcome.series.hourly_cost.integral() / 3600.0), rounded(fresh.integral() / 3600.0));
        outcome.series.fresh_plan_hourly_cost = fresh;
        outcome.pending_pod_seconds = outcome.series.pending_pods.integral().round() as u64;
        outcome.commitments =
            usage.iter().map(|(name, (seconds, used))| CommitmentUse::new(name, used / seconds)).collect();
        outcome.vm_hours.values_mut().for_each(|hours| *hours = (*hours * 100.0).round() / 100.0);
        Ok(outcome)
    }
}

impl Tally<'_> {
    /// A commitment can expire while the fleet stands still, so that is billed at least this often.
    const LONGEST_STRETCH: Duration = Duration::from_mins(5);

    pub fn add(&mut self, sample: Sample) {
        let Sample { period, vms, running_pods, pending_pods, evictions, vms_bought } = sample;
        if vms != self.fleet.0 || self.fleet.1.start + Self::LONGEST_STRETCH <= period.start {
            self.bill_fleet();
            self.fleet = (vms, period.clone());
        }
        self.fleet.1.end = period.end;
        let outcome = &mut self.outcome;
        (outcome.evictions, outcome.vms_bought) = (evictions, vms_bought);
        outcome.peak_pods = outcome.peak_pods.max(running_pods);
        outcome.series.running_pods.add(&period, running_pods as f64);
        outcome.series.pending_pods.add(&period, pending_pods as f64);
    }

    fn bill_fleet(&mut self) {
        let ((vms, period), snapshot) = (&self.fleet, &self.scenario.snapshot);
        let (seconds, mut bill) = (
            (period.end - period.start).as_secs_f64(),
            Bill::new(self.scenario.commitments_at(period.start)),
        );
        for vm in vms.iter().filter(|_| seconds > 0.0) {
            let capacity_type = if vm.is_spot { SPOT } else { ON_DEMAND };
            let size = snapshot.pool(&vm.pool).and_then(|pool| pool.catalog.get(&vm.size));
            let offering =
                size.and_then(|size| size.offerings.iter().find(|it| it.capacity_type() == capacity_type));
            size.zip(offering)
                .into_iter()
                .for_each(|(size, offering)| bill.add(Meter::of(size, offering), 1));
            *self
                .outcome
                .vm_hours
                .entry(crate::html::NodeRow::size_name(&vm.size, capacity_type))
                .or_default() += seconds / 3600.0;
        }
        let settlement = bill.settle();
        self.outcome.series.hourly_cost.add(period, settlement.total());
        self.outcome.series.nodes.add(period, vms.len() as f64);
        for (cover, share) in settlement.usage().filter(|_| seconds > 0.0) {
            let (in_force, used) = self.usage.entry(cover.name.clone()).or_default();
            (*in_force, *used) = (*in_force + seconds, *used + seconds * share);
        }
    }
}
