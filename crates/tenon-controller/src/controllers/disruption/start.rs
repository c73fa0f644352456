//! Starts commands: checks them again, records them on their claims, and creates their replacements.

use std::{collections::BTreeSet, sync::Arc};

use futures::future::join_all;
use jiff::Timestamp;
use tenon_api::{DisruptionReason, DisruptionRecord, NodeClaim, text};
use tenon_planner::{
    Ledger, Snapshot,
    disruption::{
        Candidates, CheckedCommand, Command, DisruptionOptions, KeepReason, makes_way_for_canary, rollout,
    },
};
use tenon_runtime::{ReconcileErrors, Result, Write, compute, now};
use tokio::sync::Mutex;

use super::{decision::NAME, events::Announcer, records::Records};
use crate::{
    cluster::Cluster,
    controllers::drift::{self, Verdict},
    metrics::Metrics,
    planning::{Buyer, PlanningGuard, Purpose},
    writer::Writer,
};

/// How many commands start before provisioning gets a turn at the planning lock.
const BATCH: usize = 25;

pub struct Starter<'a> {
    pub cluster: &'a Arc<Cluster>,
    pub writer: &'a Writer,
    pub buyer: &'a Buyer,
    pub records: &'a Records<'a>,
    pub announcer: &'a Announcer,
    pub metrics: &'a Metrics,
    pub errors: &'a ReconcileErrors,
    pub options: &'a DisruptionOptions,
    pub commands_lock: &'a Mutex<()>,
}

impl Starter<'_> {
    pub async fn start(&self, proposed: Vec<Command>) -> Result<()> {
        if proposed.is_empty() {
            return Ok(());
        }
        {
            // The rollout of a new revision starts slowly, and must not go on at the speed of the last one.
            let _commands = self.commands_lock.lock().await;
            // A pool that cannot be written drains nothing, and must not hold up the others.
            if let Err(error) = self.records.advance_rollouts(&self.cluster.snapshot()).await {
                self.errors.report(NAME, None, &error);
            }
        }
        let commands = self.validate(proposed).await?;
        let _commands = self.commands_lock.lock().await;
        for batch in commands.chunks(BATCH) {
            self.start_batch(&self.buyer.lock().await, batch).await?;
        }
        Ok(())
    }

    /// Plans each command again, on the cluster as it is now.
    async fn validate(&self, proposed: Vec<Command>) -> Result<Vec<CheckedCommand>> {
        let (cluster, options, announcer) =
            (self.cluster.clone(), self.options.clone(), self.announcer.clone());
        let validation = compute(move || {
            let verdicts = Candidates::new(&cluster.snapshot(), &options, now()).validate(&proposed);
            let verdicts = verdicts.into_iter().zip(&proposed);
            verdicts
                .filter_map(|(verdict, command)| {
                    verdict.map_err(|kept| reject(&cluster, &announcer, command, &kept)).ok()
                })
                .collect()
        });
        Ok(validation.await?)
    }

    async fn start_batch(&self, planning: &PlanningGuard<'_>, batch: &[CheckedCommand]) -> Result<()> {
        self.writer.gate().check(Write::Removal)?;
        let (snapshot, now) = (self.cluster.snapshot(), now());
        let mut ledger = Ledger::new(&snapshot);
        let mut commands = Vec::new();
        for (command, verdict) in
            batch.iter().zip(Candidates::new(&snapshot, self.options, now).confirm(batch))
        {
            match verdict {
                Err(kept) => reject(self.cluster, self.announcer, command, &kept),
                Ok(()) if self.is_no_longer_drifted(command) => {}
                Ok(()) if command.repeats_a_purchase(&snapshot) => self.cluster.findings.keep(
                    command,
                    "NoReplacement",
                    "a replacement that was bought for it earlier is still there",
                ),
                // Since the validation, provisioning may have used the limits, quota or spend that it counted on.
                Ok(()) if !command.replacements.is_empty() && !ledger.book_replacement(command) => {
                    self.cluster.findings.keep(
                        command,
                        "NoReplacement",
                        "its replacement would exceed a limit, a quota or the spend cap",
                    )
                }
                Ok(()) => commands.push(command),
            }
        }
        let consolidating =
            commands.iter().filter(|command| command.reason == DisruptionReason::Underutilized);
        let pools: BTreeSet<_> =
            consolidating.flat_map(|command| &command.nodes).filter_map(|node| node.pool()).collect();
        for pool in pools {
            self.records
                .edit_rollout(pool, |record, _| rollout::begin_consolidation(record, &snapshot, now))
                .await?;
        }
        // A command that fails half-way has an incomplete record, like one that a crash cut short.
        let outcomes =
            join_all(commands.iter().map(|command| self.begin(planning, &snapshot, command, now))).await;
        for (command, error) in
            commands.iter().zip(outcomes).filter_map(|(command, outcome)| Some((command, outcome.err()?)))
        {
            self.cluster.findings.keep(
                command,
                "WriteFailing",
                &format!("Tenon cannot start its replacement: {error}"),
            );
            self.errors.report(NAME, None, &error);
        }
        Ok(())
    }

    /// The `Drifted` condition lags behind its cause. A size that returns, for one, is on sale before that is cleared.
    fn is_no_longer_drifted(&self, command: &Command) -> bool {
        let is_current = |claim: &NodeClaim| {
            self.cluster
                .pool_of(claim)
                .is_some_and(|pool| drift::assess(self.cluster, claim, &pool) == Verdict::Current)
        };
        command.reason == DisruptionReason::Drifted
            && command.nodes.iter().filter_map(|node| node.claim.as_deref()).any(is_current)
    }

    /// The claims get their record before anything is bought, and again once the replacements have names.
    async fn begin(
        &self,
        planning: &PlanningGuard<'_>,
        snapshot: &Snapshot,
        command: &CheckedCommand,
        now: Timestamp,
    ) -> Result<()> {
        let id = format!("{:012x}", fastrand::u64(..1 << 48));
        if !command.replacements.is_empty() {
            self.record(snapshot, command, &id, None, now).await?;
        }
        let claims: Vec<String> = command.nodes.iter().map(|node| node.claim_name().to_owned()).collect();
        let why = &format!(
            "the pods of {} ({})",
            text::list(command.nodes.iter().map(|node| &node.name), 3),
            command.reason
        );
        let is_image_canary = command.reason == DisruptionReason::Drifted
            && command.nodes.iter().any(|node| makes_way_for_canary(node));
        let mut replacements = Vec::new();
        for new in command.purchases() {
            let Some(pool) = snapshot.pool(&new.pool) else { return Ok(()) };
            let purpose =
                Purpose { why, disruption: Some((command.reason, &claims)), is_image_canary, booking: None };
            let claim = planning.create_claim(&pool.object, new, purpose).await?;
            self.announcer.events.normal(&claim, "DisruptionLaunching", format!("Launching for {why}"));
            replacements.push(claim.name().to_owned());
        }
        self.record(snapshot, command, &id, Some(replacements), now).await?;
        self.announcer.started(command);
        self.metrics.disruption.began(command);
        Ok(())
    }

    async fn record(
        &self,
        snapshot: &Snapshot,
        command: &Command,
        id: &str,
        replacements: Option<Vec<String>>,
        since: Timestamp,
    ) -> Result<()> {
        for (place, node) in command.nodes.iter().enumerate() {
            let pool = node.pool().and_then(|name| snapshot.pool(name));
            let record = DisruptionRecord {
                command: id.to_owned(),
                reason: command.reason,
                since,
                place,
                queued: place + command.queued >= command.nodes.len(),
                replacements: replacements.clone(),
                revision: pool.and_then(|pool| self.records.revision(&pool.object)).unwrap_or_default(),
            };
            self.records.write_disruption(node.claim_name(), Some(&record)).await?;
        }
        Ok(())
    }
}

fn reject(cluster: &Cluster, announcer: &Announcer, command: &Command, kept: &KeepReason) {
    cluster.findings.keep(command, kept.finer_code(), &kept.to_string());
    announcer.rejected(command, kept);
}
