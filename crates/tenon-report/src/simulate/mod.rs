//! `tenon simulate`: what goes into the simulator, and what is made of its samples. The caller runs the simulator.

mod load;
mod objects;
mod report;
mod tally;
mod time;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tenon_api::{Commitment, NodePool, text};
use tenon_planner::{
    Catalog, Options, Pod, Snapshot,
    bill::{Bill, Commitments, Meter},
    checked_plan,
};

pub use self::{
    load::{Change, Load},
    report::SimulationReport,
    tally::{Outcome, Sample, Tally, Vm},
};
use crate::{
    OfflineCloud,
    cluster::{CatalogSource, Catalogs, Cluster, Scale},
};

/// A load with more steps than this has its fresh plans made at even intervals instead.
const MOST_FRESH_PLANS: u32 = 336;
const WEEK: SignedDuration = SignedDuration::from_hours(7 * 24);
/// A Monday, 00:00 UTC.
const A_MONDAY: Timestamp = Timestamp::constant(4 * 86_400, 0);

/// One configuration under one load.
pub struct Scenario {
    /// The pools with their catalogs and the DaemonSets, and no node or pod.
    pub snapshot: Snapshot,
    /// The catalogs of the pools' classes, before any overlay.
    pub list_catalogs: Vec<Arc<Catalog>>,
    /// All that the simulated cluster starts with, but for the pools and their classes.
    pub objects: Vec<Value>,
    /// For each pool, the spec of its class if the input has it, and whether that is of Tenon's own kind.
    pub class_specs: Vec<(Value, bool)>,
    /// The load. Those at the start name every workload.
    pub changes: Vec<Change>,
    pub start: Timestamp,
    pub span: Duration,
    /// For each workload, as many pods as it ever has.
    pods: Vec<Vec<Arc<Pod>>>,
    commitments: Vec<Arc<Commitment>>,
    warnings: Vec<String>,
    notes: Vec<String>,
}

impl Scenario {
    pub fn new<C: OfflineCloud>(
        mut cluster: Cluster<C>,
        load: &Load,
        source: &CatalogSource,
        now: Timestamp,
    ) -> anyhow::Result<Self> {
        cluster.assume_pool_to_buy_from()?;
        let workloads: Vec<_> =
            cluster.workloads.list().map(|(id, kind, replicas)| (id.to_owned(), kind, replicas)).collect();
        let changes = resolve(load, &workloads)?;
        let mut peaks = vec![1; workloads.len()];
        changes.iter().for_each(|it| peaks[it.workload] = it.replicas.max(peaks[it.workload]));
        let most = load::MOST_PODS;
        ensure!(
            peaks.iter().sum::<usize>() <= most,
            "the workloads' peaks add up to more than the limit of {most} pods"
        );
        cluster.workloads.given =
            workloads.iter().zip(peaks).map(|((id, kind, _), peak)| ((id.clone(), *kind), peak)).collect();

        // Windows and budgets go by the weekday and the hour, and commitments by the date.
        let origin = load.start.unwrap_or(A_MONDAY);
        let weeks = now.duration_since(origin).as_secs().div_euclid(WEEK.as_secs()) + 1;
        let start = origin.checked_add(SignedDuration::from_secs(weeks * WEEK.as_secs()))?;
        let mut snapshot = cluster.snapshot_with_all_demand(source, Scale::Given, start)?;
        let mut by_workload = HashMap::<_, Vec<_>>::new();
        for pod in std::mem::take(&mut snapshot.pending) {
            by_workload
                .entry(pod.uid.rsplit_once('/').unwrap_or_default().0.to_owned())
                .or_default()
                .push(pod);
        }
        let pods: Vec<_> = workloads
            .iter()
            .map(|(id, kind, _)| by_workload.remove(&format!("{kind}/{id}")).unwrap_or_default())
            .collect();
        let firsts: Vec<_> = pods.iter().filter_map(|pods| Some(&**pods.first()?)).collect();
        if let Some((pod, cause)) = firsts.iter().find_map(|pod| Some((pod, pod.shape.unsupported.as_ref()?)))
        {
            bail!("{} cannot be simulated: {cause}", pod.workload());
        }
        snapshot.nodes.clear();
        snapshot.pools.iter_mut().for_each(|pool| pool.blocked = None);

        let mut objects = objects::rewrite(&snapshot, &firsts, &cluster.budget_amounts);
        let bare = |kind: &str, name: &Option<String>, spec: Value| json!({"kind": kind, "metadata": {"name": name}, "spec": spec});
        let commitments: Vec<_> = cluster.index.commitments().cloned().collect();
        objects.extend(commitments.iter().map(|it| bare("Commitment", &it.metadata.name, json!(it.spec))));
        objects.extend(
            snapshot.policies.iter().map(|it| bare("DisruptionPolicy", &it.metadata.name, json!(it.spec))),
        );
        objects.extend(
            cluster.index.overlays().map(|it| bare("NodeOverlay", &it.metadata.name, json!(it.spec))),
        );
        let class_spec = |pool: &NodePool| {
            let spec = cluster.class_objects.get(pool.class()).map(|class| class.spec.clone());
            (spec.unwrap_or_default(), pool.class().kind == C::OWN_CLASS.kind)
        };
        let class_specs = snapshot.pools.iter().map(|pool| class_spec(&pool.object)).collect();
        let (mut warnings, mut notes) = (cluster.warnings.clone(), cluster.notes.clone());
        let left_out =
            text::list(cluster.left_out().iter().map(|it| format!("{} {}", it.kind, it.name)), usize::MAX);
        warnings.extend((!left_out.is_empty()).then(|| format!("Not simulated: {left_out}.")));
        notes.retain(|note| !note.contains("CronJob"));
        notes.extend(crate::bill::note(&snapshot));
        let catalogs = Catalogs::<C>::new(source, &cluster.classes, &cluster.index)?;
        let list_catalogs =
            snapshot.pools.iter().map(|pool| catalogs.of_class(pool.object.class())).collect();
        Ok(Self {
            snapshot,
            list_catalogs,
            objects,
            class_specs,
            changes,
            start,
            span: load.span(),
            pods,
            commitments,
            warnings,
            notes,
        })
    }

    /// The name that the simulated cluster has for a workload.
    pub fn name_of(workload: usize) -> String {
        objects::workload_name(workload)
    }

    fn commitments_at(&self, offset: Duration) -> Arc<Commitments> {
        Arc::new(Commitments::new(
            self.commitments.iter().map(Arc::as_ref),
            &self.snapshot.pools,
            self.start + offset,
        ))
    }

    /// Plans for an empty cluster through the load. `each` gets the period of each plan, and its bill in USD an hour.
    /// Returns a sentence on the first pods that no plan could place.
    fn plan_afresh(
        &self,
        mut each: impl FnMut(std::ops::Range<Duration>, f64),
    ) -> anyhow::Result<Option<String>> {
        let mut bounds: Vec<_> = self.changes.iter().map(|change| change.at).collect();
        bounds.dedup();
        if bounds.len() > MOST_FRESH_PLANS as usize + 1 {
            bounds = (0..=MOST_FRESH_PLANS).map(|step| self.span * step / MOST_FRESH_PLANS).collect();
        }
        let (mut replicas, mut changes, mut unplaced) =
            (vec![0; self.pods.len()], self.changes.iter().peekable(), None);
        let mut last: Option<(Vec<usize>, Arc<Commitments>, f64)> = None;
        for period in bounds.windows(2).map(|pair| pair[0]..pair[1]) {
            let middle = (period.start + period.end) / 2;
            while let Some(change) = changes.next_if(|change| change.at <= middle) {
                replicas[change.workload] = change.replicas;
            }
            let commitments = self.commitments_at(middle);
            if last.as_ref().is_none_or(|last| (&last.0, &last.1) != (&replicas, &commitments)) {
                let pending = self
                    .pods
                    .iter()
                    .zip(&replicas)
                    .flat_map(|(pods, count)| pods.iter().take(*count))
                    .cloned()
                    .collect();
                let snapshot =
                    Snapshot { pending, commitments: commitments.clone(), ..self.snapshot.clone() };
                let plan = checked_plan(&snapshot, &Options::default()).context(crate::plan::FAILED_CHECK)?;
                let first = plan.unplaced.iter().find_map(|it| {
                    Some(format!("Pods of {} cannot be placed: {}.", it.pods.first()?.workload(), it.reason))
                });
                unplaced = unplaced.or(first);
                let mut bill = Bill::new(commitments.clone());
                plan.new_nodes
                    .iter()
                    .for_each(|node| bill.add(Meter::of(&node.instance_type, &node.offering), 1));
                last = Some((replicas.clone(), commitments, bill.total()));
            }
            each(period, last.as_ref().map_or(0.0, |last| last.2));
        }
        Ok(unplaced)
    }
}

/// The load's changes, with indices into `workloads`, and after a change at the start for each that has none there.
fn resolve(load: &Load, workloads: &[(String, &str, usize)]) -> anyhow::Result<Vec<Change>> {
    let mut places = BTreeMap::<_, Vec<usize>>::new();
    workloads
        .iter()
        .enumerate()
        .for_each(|(at, (id, ..))| places.entry(id.to_lowercase()).or_default().push(at));
    let place = |(id, line): &(String, u64)| match places.get(id).map(Vec::as_slice) {
        Some([only]) => Ok(*only),
        Some(_) => bail!("{}: several kinds of workload are called {id}", load.locate(*line)),
        None => bail!(
            "{}: the manifests have no workload {}; they have {}",
            load.locate(*line),
            text::shorten(id, 200),
            text::list(places.keys(), 5)
        ),
    };
    let places = load.workloads.iter().map(place).collect::<anyhow::Result<Vec<_>>>()?;
    let mut first: Vec<_> = workloads
        .iter()
        .enumerate()
        .map(|(workload, it)| Change { at: Duration::ZERO, workload, replicas: it.2, version: None })
        .collect();
    let mut later = Vec::new();
    for change in load.changes.iter().map(|it| Change { workload: places[it.workload], ..*it }) {
        if change.at.is_zero() { first[change.workload] = change } else { later.push(change) }
    }
    first.append(&mut later);
    Ok(first)
}
