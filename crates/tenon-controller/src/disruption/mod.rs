//! Removes empty, drifted and underutilized nodes, within budgets and replacement first.
//!
//! One loop searches for commands and starts them. The other carries on those that have started,
//! going only by their marks, so a restart changes nothing and a long search delays no drain.

mod drive;
mod report;
mod rollouts;
mod search;
mod settings;
mod start;

use std::{sync::Arc, time::Duration};

pub use search::Searcher;
pub use settings::DisruptionSettings;
use tenon_api::DisruptionReason::{Drifted, Empty, Underutilized};
use tenon_cloud::Write;
use tenon_planner::disruption::{Command, Rules};
use tokio::{
    sync::{Mutex, Notify},
    time::Instant,
};

use crate::{Context, Result};

/// The shortest time between two searches, however often they are asked for.
const SPACING: Duration = Duration::from_millis(500);

struct Disruption {
    context: Arc<Context>,
    /// Held while commands start or move on, so that neither sees the other's work half done.
    acting: Mutex<()>,
    /// Asks for a search before the interval is over.
    news: Notify,
}

pub async fn run(context: Arc<Context>) {
    let disruption = Disruption { context, acting: Mutex::default(), news: Notify::new() };
    tokio::join!(disruption.decide(), disruption.drive());
}

pub fn rules(context: &Context) -> Rules {
    Rules {
        options: context.planner.clone(),
        spot_to_spot: context.settings.feature_gates.spot_to_spot_consolidation,
        max_disrupted_nodes: context.settings.disruption.max_disrupted_nodes,
        ignore_delays: false,
    }
}

/// Consolidation that waits to see whether the cluster stays as it is.
struct Proposal {
    commands: Vec<Command>,
    due: Instant,
}

impl Disruption {
    async fn decide(&self) {
        let settings = &self.context.settings.disruption;
        let (mut searcher, mut reporter, mut proposal) =
            (Searcher::default(), report::Reporter::default(), None);
        loop {
            if self.context.gate.check(Write::Removal).is_ok() {
                self.log_failure(self.decide_once(&mut searcher, &mut reporter, &mut proposal).await);
            }
            let next = Instant::now() + settings.disruption_interval;
            let is_open = self.context.gate.check(Write::Removal).is_ok();
            let due = proposal.as_ref().filter(|_| is_open).map_or(next, |proposal| proposal.due.min(next));
            tokio::time::sleep(SPACING.min(settings.disruption_interval)).await;
            let _ = tokio::time::timeout_at(due, self.news.notified()).await;
        }
    }

    async fn decide_once(
        &self,
        searcher: &mut Searcher,
        reporter: &mut report::Reporter,
        proposal: &mut Option<Proposal>,
    ) -> Result<()> {
        if let Some(ripe) = proposal.take_if(|proposal| proposal.due <= Instant::now()) {
            self.start(ripe.commands).await?;
        }
        // Drift does not wait for a proposal, which then fails validation if the two collide.
        let reasons: &[_] = if proposal.is_some() { &[Drifted] } else { &[Empty, Drifted, Underutilized] };
        let Some((snapshot, decision)) = searcher.next(&self.context, reasons).await? else { return Ok(()) };
        reporter.kept(&self.context, &snapshot, &decision);
        let (drifted, commands): (Vec<_>, Vec<_>) =
            decision.commands.into_iter().partition(|c| c.reason == Drifted);
        if !commands.is_empty() {
            commands.iter().for_each(|command| report::proposed(&self.context, command));
            let due = Instant::now() + self.context.settings.disruption.consolidation_validation;
            *proposal = Some(Proposal { commands, due });
        }
        self.start(drifted).await
    }
}

impl Disruption {
    fn log_failure<T>(&self, outcome: Result<T>) -> Option<T> {
        outcome.inspect_err(|error| self.context.report("disruption", None, error)).ok()
    }
}
