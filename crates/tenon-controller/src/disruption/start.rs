//! Starts commands: checks them again, marks their claims, and creates their replacements.

use std::{collections::BTreeSet, sync::Arc};

use futures::future::join_all;
use jiff::Timestamp;
use tenon_api::{DisruptionReason, NodeClaim, PlanRecord, names::annotation, text};
use tenon_cloud::Write;
use tenon_planner::{
    Node, Snapshot, Stage,
    disruption::{Command, Mark, Survey},
    launch,
};
use tenon_runtime::compute;

use super::{Disruption, report, rollouts, rules};
use crate::{
    Context, Result,
    drift::{self, Verdict},
};

/// How many commands start under one hold of the planning lock.
const BATCH: usize = 25;

impl Disruption {
    pub(super) async fn start(&self, proposed: Vec<Command>) -> Result<()> {
        if proposed.is_empty() {
            return Ok(());
        }
        let context = &self.context;
        {
            // A new revision starts slowly, and must not inherit the last one's pace.
            let _acting = self.acting.lock().await;
            // A pool that cannot be written drains nothing, and must not hold up the others.
            self.log_failure(rollouts::advance(context, &context.snapshot()).await);
        }
        let shared = context.clone();
        let commands = compute(move || {
            let (snapshot, rules) = (shared.snapshot(), rules(&shared));
            let verdicts = Survey::new(&snapshot, &rules, tenon_runtime::now()).validate(&proposed);
            let passed = verdicts.into_iter().zip(&proposed).filter_map(|(verdict, command)| {
                verdict.map_err(|kept| report::rejected(&shared, command, &kept)).ok()
            });
            passed.collect::<Vec<_>>()
        });
        let commands = commands.await?;

        let _acting = self.acting.lock().await;
        for batch in commands.chunks(BATCH) {
            let _planning = context.planning.lock().await;
            context.gate.check(Write::Removal)?;
            let (snapshot, rules, now) = (context.snapshot(), rules(context), tenon_runtime::now());
            let verdicts = Survey::new(&snapshot, &rules, now).confirm(batch);
            let holding = batch.iter().zip(verdicts).filter_map(|(command, verdict)| {
                verdict.map(|()| command).map_err(|kept| report::rejected(context, command, &kept)).ok()
            });
            let mut ledger = snapshot.clone();
            let is_needless =
                |command: &&Command| has_recovered(context, command) || command.repeats_a_purchase(&snapshot);
            let batch = holding.filter(|command| !is_needless(command));
            let batch: Vec<_> = batch.filter(|command| book(context, &mut ledger, command)).collect();
            let consolidating =
                batch.iter().filter(|command| command.reason == DisruptionReason::Underutilized);
            let pools: BTreeSet<_> =
                consolidating.flat_map(|command| &command.nodes).filter_map(|node| node.pool()).collect();
            for pool in pools {
                rollouts::edit(context, pool, |rollout, _| rollout.begin_consolidation(&snapshot, now))
                    .await?;
            }
            // One that fails half-way has no whole mark, and is treated like one that a crash cut short.
            let outcomes =
                join_all(batch.iter().map(|command| begin(context, &snapshot, command, now))).await;
            outcomes.into_iter().for_each(|outcome| _ = self.log_failure(outcome));
        }
        Ok(())
    }
}

/// Enters a command in the ledger, unless provisioning has spent the room for its replacements since
/// it was validated.
fn book(context: &Context, ledger: &mut Snapshot, command: &Command) -> bool {
    if command.replacements.is_empty() {
        return true;
    }
    let mut after = ledger.clone();
    after.nodes.retain(|node| command.nodes.iter().all(|leaving| leaving.name != node.name));
    for new in &command.replacements {
        let has_room =
            context.headroom(&mut after, Some(&new.pool)).admits(&new.instance_type, &new.offering);
        let Some(pool) = after.pool(&new.pool).filter(|_| has_room) else { return false };
        let name = format!("planned-{}", fastrand::u64(..));
        let claim = launch::claim(&name, &pool.object, new, &PlanRecord::default());
        after.nodes.push(Arc::new(Node {
            claim: Some(Arc::new(claim)),
            name,
            stage: Stage::Planned,
            labels: Arc::new(new.instance_type.labels_with(&new.offering)),
            capacity: new.instance_type.capacity.clone(),
            price: new.offering.price,
            ..Node::default()
        }));
    }
    *ledger = after;
    true
}

/// A condition lags behind its cause. A size that returns, for one, is for sale before its drift is cleared.
fn has_recovered(context: &Context, command: &Command) -> bool {
    let is_current = |claim: &NodeClaim| {
        let pool = claim.pool().and_then(|name| context.pool(name));
        pool.is_some_and(|pool| drift::assess(context, claim, &pool) == Verdict::Current)
    };
    command.reason == DisruptionReason::Drifted
        && command.nodes.iter().filter_map(|node| node.claim.as_deref()).any(is_current)
}

async fn begin(context: &Context, snapshot: &Snapshot, command: &Command, now: Timestamp) -> Result<()> {
    let claims: Vec<String> = command.nodes.iter().map(|node| node.claim_name().to_owned()).collect();
    let id = format!("{:012x}", fastrand::u64(..1 << 48));
    let mark_all = async |replacements: Option<Vec<String>>| -> Result<()> {
        for (place, node) in command.nodes.iter().enumerate() {
            let pool = node.pool().and_then(|name| snapshot.pool(name));
            let revision =
                pool.and_then(|pool| rollouts::revision(context, &pool.object)).unwrap_or_default();
            let queued = place + command.queued >= command.nodes.len();
            let (command, reason, replacements) = (id.clone(), command.reason, replacements.clone());
            let mark = Mark { command, reason, since: now, place, queued, replacements, revision };
            write_mark(context, node.claim_name(), Some(&mark)).await?;
        }
        Ok(())
    };

    let mut replacements = Vec::new();
    if !command.replacements.is_empty() {
        mark_all(None).await?;
    }
    let why = format!(
        "the pods of {} ({})",
        text::list(command.nodes.iter().map(|node| &node.name), 3),
        command.reason
    );
    for new in &command.replacements {
        let Some(pool) = snapshot.pool(&new.pool) else { return Ok(()) };
        let claim = context.create_claim(&pool.object, new, &claims, &why).await?;
        context.events.normal(&claim, "DisruptionLaunching", format!("Launching for {why}"));
        replacements.push(claim.name().to_owned());
    }
    mark_all(Some(replacements)).await?;
    report::started(context, command);
    context.metrics.disruption_began(command);
    Ok(())
}

pub(super) async fn write_mark(context: &Context, claim: &str, mark: Option<&Mark>) -> Result<()> {
    let edit = |claim: &mut NodeClaim| {
        let annotations = claim.metadata.annotations.get_or_insert_default();
        match mark {
            Some(mark) => annotations.insert(annotation::DISRUPTION.to_owned(), mark.to_json()),
            None => annotations.remove(annotation::DISRUPTION),
        };
    };
    context.edit_claim(claim, edit).await.map(drop)
}
