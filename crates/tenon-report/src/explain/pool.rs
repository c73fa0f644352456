//! Whether a pool can launch, how near its limits it is, and why its nodes stay.

use anyhow::Context;
use tenon_api::{
    DisruptionReason::{Drifted, Empty, Underutilized},
    Quantity,
    names::condition,
    text,
};
use tenon_planner::{Pool, disruption::Candidates};

use super::{Explainer, Explanation};
use crate::{output, savings::KeptNode, status::paid_price};

impl Explainer<'_> {
    pub fn pool(&self, name: &str) -> anyhow::Result<Explanation> {
        let pool = self.snapshot.pool(name).with_context(|| format!("there is no NodePool {name}"))?;
        let nodes = || self.snapshot.nodes.iter().filter(|node| node.pool() == Some(name));
        let cost = output::cost(output::rounded(nodes().filter_map(|node| paid_price(node)).sum()));
        let summary = format!("has {}: {cost}", text::count(nodes().count(), "node"));
        let mut explanation = self.explanation("NodePool", name, summary);
        explanation.add("Why it launches nothing", pool.blocked.clone());
        explanation
            .add("Conditions", pool.object.conditions().iter().map(|condition| self.describe(condition)));
        explanation.add("Limits", self.limits(pool));
        explanation.add("Budgets", self.budgets(pool));

        let drifts = nodes().filter_map(|node| {
            let drift = node.claim.as_ref()?.conditions().holding(condition::DRIFTED)?;
            Some((node.name.as_str(), format!("{}: {}", drift.reason, drift.message)))
        });
        explanation.add("Drifted", output::grouped(drifts));
        let decision = Candidates::new(self.snapshot, self.options, self.now)
            .decide(&[Empty, Drifted, Underutilized], 0);
        let own = decision
            .commands
            .iter()
            .filter(|command| command.nodes.iter().any(|node| node.pool() == Some(name)));
        explanation.add("What can go next", own.map(|command| format!("{}: {command}", command.reason)));
        let kept = nodes().filter_map(|node| decision.kept.get_key_value(&node.name));
        explanation.add("Why its nodes stay", KeptNode::lines(&KeptNode::all(kept)));
        Ok(explanation)
    }

    fn limits(&self, pool: &Pool) -> Vec<String> {
        let usage = self.snapshot.usage(pool.name());
        let limits = pool.object.spec.limits.iter();
        limits
            .map(|(name, limit)| format!("{name}: {} of {limit}", Quantity::of(name, usage.get(name))))
            .collect()
    }

    fn budgets(&self, pool: &Pool) -> Vec<String> {
        let nodes = self.snapshot.nodes.iter().filter(|node| node.pool() == Some(pool.name()));
        let count = nodes.filter(|node| !node.stage.is_starting()).count();
        let budgets = pool.object.spec.disruption.budgets.iter().map(|budget| {
            let reasons = if budget.reasons.is_empty() {
                "any reason".to_owned()
            } else {
                text::list(&budget.reasons, 3)
            };
            let effect = match (budget.is_active(self.now), budget.allowance(count)) {
                (Ok(true), Ok(allowed)) => format!("{} at once", text::count(allowed, "node")),
                (Ok(false), _) => "outside its schedule now".to_owned(),
                (Err(error), _) | (_, Err(error)) => format!("allows nothing: {error}"),
            };
            format!("{} for {reasons}: {effect}", budget.nodes)
        });
        let policies =
            self.snapshot.policies.iter().filter(|policy| policy.spec.node_pools.selects(&pool.object));
        let policies = policies.map(|policy| {
            let paused = if policy.spec.paused { ", and is paused" } else { "" };
            format!(
                "DisruptionPolicy {} applies too{paused}",
                policy.metadata.name.as_deref().unwrap_or_default()
            )
        });
        budgets.chain(policies).collect()
    }
}
