//! Removes empty, drifted and underutilized nodes, within budgets and replacement first.
//!
//! One loop searches for commands and starts them. The other runs those that have started. It goes only by the
//! records on their claims, so a restart changes nothing and a long search delays no drain.

mod decision;
mod events;
mod records;
mod runner;
mod search;
mod start;

use std::{sync::Arc, time::Duration};

use tenon_api::DisruptionReason::{Drifted, Empty, Underutilized};
use tenon_planner::disruption::{Command, DisruptionOptions};
use tenon_runtime::{ReconcileErrors, Result, Write, reconcile_span};
use tokio::{
    sync::{Mutex, Notify},
    time::Instant,
};
use tracing::Instrument;

use self::{
    decision::NAME,
    events::{Announcer, KeepReasons},
    records::Records,
    runner::Runner,
    search::Searcher,
    start::Starter,
};
use crate::{
    cluster::Cluster, events::Recorder, metrics::Metrics, planning::Buyer, reader::Reader,
    settings::DisruptionSettings, writer::Writer,
};

/// The shortest time between two searches, however often they are asked for.
const SPACING: Duration = Duration::from_millis(500);

pub struct Controller {
    pub cluster: Arc<Cluster>,
    pub reader: Arc<Reader>,
    pub writer: Arc<Writer>,
    pub buyer: Arc<Buyer>,
    pub events: Arc<Recorder>,
    pub metrics: Arc<Metrics>,
    pub errors: ReconcileErrors,
    pub settings: DisruptionSettings,
    pub options: DisruptionOptions,
}

/// Consolidation that waits to see whether the cluster stays as it is.
struct Proposal {
    commands: Vec<Command>,
    due: Instant,
}

/// What the search loop keeps between passes.
#[derive(Default)]
struct SearchState {
    searcher: Searcher,
    keep_reasons: KeepReasons,
    proposal: Option<Proposal>,
}

impl Controller {
    pub async fn run(self) {
        let Self { cluster, reader, writer, buyer, events, metrics, errors, settings, options } = &self;
        let announcer = &Announcer { store: cluster.store.clone(), events: events.clone() };
        let records = &Records { cluster, writer, events, timeouts: settings.timeouts() };
        // Held while commands start or move on, so that neither loop sees the other's work half done.
        let commands_lock = &Mutex::new(());
        let starter =
            Starter { cluster, writer, buyer, records, announcer, metrics, errors, options, commands_lock };
        let runner = Runner {
            cluster,
            reader,
            writer,
            records,
            announcer,
            metrics,
            errors,
            settings,
            options,
            commands_lock,
        };
        let search_now = Notify::new();
        let loops =
            async { tokio::join!(self.search(&starter, announcer, &search_now), runner.run(&search_now)) };
        loops.instrument(reconcile_span(NAME, "")).await;
    }

    async fn search(&self, starter: &Starter<'_>, announcer: &Announcer, search_now: &Notify) {
        let (interval, mut state) = (self.settings.disruption_interval, SearchState::default());
        let may_remove = || self.writer.gate().check(Write::Removal).is_ok();
        loop {
            if may_remove()
                && let Err(error) = self.search_once(starter, announcer, &mut state).await
            {
                self.errors.report(NAME, None, &error);
            }
            let next = Instant::now() + interval;
            let due = state
                .proposal
                .as_ref()
                .filter(|_| may_remove())
                .map_or(next, |proposal| proposal.due.min(next));
            tokio::time::sleep(SPACING.min(interval)).await;
            let _ = tokio::time::timeout_at(due, search_now.notified()).await;
        }
    }

    async fn search_once(
        &self,
        starter: &Starter<'_>,
        announcer: &Announcer,
        state: &mut SearchState,
    ) -> Result<()> {
        if let Some(due) = state.proposal.take_if(|proposal| proposal.due <= Instant::now()) {
            starter.start(due.commands).await?;
        }
        // Drift does not wait for a proposal, which then fails validation if the two collide.
        let reasons: &[_] =
            if state.proposal.is_some() { &[Drifted] } else { &[Empty, Drifted, Underutilized] };
        let found = state.searcher.next(&self.cluster, &self.options, &self.metrics, reasons).await?;
        let Some((snapshot, decision)) = found else { return Ok(()) };
        state.keep_reasons.publish(announcer, &snapshot, &decision);
        {
            // A node that is proposed again keeps the reason for which its last start failed.
            let mut kept = self.cluster.findings.kept.lock();
            kept.retain(|name, _| {
                decision.commands.iter().flat_map(|it| &it.nodes).any(|node| node.name == *name)
            });
            kept.extend(events::kept_drifted_nodes(&snapshot, &decision));
        }
        let (drifted, commands): (Vec<_>, Vec<_>) =
            decision.commands.into_iter().partition(|c| c.reason == Drifted);
        if !commands.is_empty() {
            commands.iter().for_each(|command| announcer.proposed(command));
            state.proposal =
                Some(Proposal { commands, due: Instant::now() + self.settings.consolidation_validation });
        }
        starter.start(drifted).await
    }
}
