//! Runs the planner's search, unless it has already tried every node of the same cluster.

use std::sync::Arc;

use tenon_api::DisruptionReason;
use tenon_planner::{
    Snapshot,
    disruption::{Candidates, Decision, DisruptionOptions},
};
use tenon_runtime::{Result, compute, now};
use tokio::time::Instant;

use super::decision::has_stranded_pod;
use crate::{cluster::Cluster, metrics::Metrics};

#[derive(Debug, Default)]
pub struct Searcher {
    /// The cluster's fingerprint and the reasons, in the last search.
    last_input: (u64, Vec<DisruptionReason>),
    /// The rounds that are still to be tried on that input.
    rounds_left: usize,
    round: usize,
}

impl Searcher {
    /// `None` if nothing has changed since a search that found nothing.
    pub async fn next(
        &mut self,
        cluster: &Arc<Cluster>,
        options: &DisruptionOptions,
        metrics: &Arc<Metrics>,
        reasons: &[DisruptionReason],
    ) -> Result<Option<(Snapshot, Decision)>> {
        let (cluster, options, metrics) = (cluster.clone(), options.clone(), metrics.clone());
        let (mut reasons, round) = (reasons.to_vec(), self.round);
        if has_stranded_pod(&cluster.index(), now()) {
            reasons.retain(|reason| *reason != DisruptionReason::Underutilized);
        }
        let exhausted = (self.rounds_left == 0).then(|| self.last_input.clone());
        let found = compute(move || {
            let snapshot = cluster.snapshot();
            cluster.observe_demand(&snapshot);
            let candidates = Candidates::new(&snapshot, &options, now());
            let (started, input) = (Instant::now(), (candidates.fingerprint(), reasons));
            let decision =
                (exhausted.as_ref() != Some(&input)).then(|| candidates.decide(&input.1, round))?;
            metrics.disruption.searched(started.elapsed(), &decision);
            Some((input, snapshot, decision))
        });
        let Some((input, snapshot, decision)) = found.await? else { return Ok(None) };
        if input != self.last_input {
            (self.last_input, self.rounds_left) = (input, decision.rounds);
        }
        if decision.commands.is_empty() {
            self.rounds_left = self.rounds_left.saturating_sub(1);
            self.round = self.round.wrapping_add(1);
        }
        Ok(Some((snapshot, decision)))
    }
}
