//! The decision step. It writes nothing, so an observer can run it too.

use std::sync::Arc;

use tenon_api::DisruptionReason;
use tenon_planner::{
    Snapshot,
    disruption::{Decision, Survey},
};
use tenon_runtime::compute;

use super::rules;
use crate::{Context, Result};

/// Remembers which cluster has been searched to the end without a find.
#[derive(Debug, Default)]
pub struct Searcher {
    question: (u64, Vec<DisruptionReason>),
    /// The rounds that are still to be tried on it.
    rounds_left: usize,
    round: usize,
}

impl Searcher {
    /// `None` if nothing has changed since a search that found nothing.
    pub async fn next(
        &mut self,
        context: &Arc<Context>,
        reasons: &[DisruptionReason],
    ) -> Result<Option<(Snapshot, Decision)>> {
        let (context, reasons, round) = (context.clone(), reasons.to_vec(), self.round);
        let exhausted = (self.rounds_left == 0).then(|| self.question.clone());
        let found = compute(move || {
            let (snapshot, rules) = (context.snapshot(), rules(&context));
            let survey = Survey::new(&snapshot, &rules, tenon_runtime::now());
            let started = tokio::time::Instant::now();
            let question = (survey.fingerprint(), reasons);
            let decision =
                (exhausted.as_ref() != Some(&question)).then(|| survey.decide(&question.1, round))?;
            context.metrics.searched(started, &decision);
            Some((question, snapshot, decision))
        });
        let Some((question, snapshot, decision)) = found.await? else { return Ok(None) };
        if question != self.question {
            (self.question, self.rounds_left) = (question, decision.rounds);
        }
        if decision.commands.is_empty() {
            self.rounds_left = self.rounds_left.saturating_sub(1);
            self.round = self.round.wrapping_add(1);
        }
        Ok(Some((snapshot, decision)))
    }
}
