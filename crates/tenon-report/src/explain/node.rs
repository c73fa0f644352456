//! Why a node has its size, why it drifted, why it stays, and what its drain waits for.

use anyhow::Context;
use tenon_api::{
    NodeClaim,
    names::{condition, label},
    text,
};
use tenon_planner::{Node, Stage, disruption::Candidates};

use super::{Explainer, Explanation};
use crate::{
    output,
    status::{State, paid_price},
};

const MAX_PODS: usize = 20;

impl Explainer<'_> {
    /// By its own name or by its claim's.
    pub(super) fn find_node(&self, name: &str) -> Option<&Node> {
        let mut nodes = self.snapshot.nodes.iter().map(|node| &**node);
        nodes.find(|node| node.name == name || (node.claim.is_some() && node.claim_name() == name))
    }

    pub fn node(&self, kind: &'static str, name: &str) -> anyhow::Result<Explanation> {
        let node = self.find_node(name).with_context(|| format!("there is no {kind} {name}"))?;
        let state = State::of(self.index, node);
        let Some(claim) = &node.claim else {
            let summary =
                format!("is {state:?} and has no NodeClaim: it counts as capacity, and is never changed");
            let mut explanation = self.explanation("Node", name, summary);
            explanation.add("Size", self.size(node));
            return Ok(explanation);
        };
        let pool = claim.pool().map_or("no NodePool".to_owned(), |pool| format!("NodePool {pool}"));
        let own_name = if kind == "Node" { &node.name } else { claim.name() };
        let mut explanation = self.explanation(kind, own_name, format!("is {state:?}, in {pool}"));
        explanation.involved_objects =
            vec![("NodeClaim", claim.name().to_owned()), ("Node", node.name.clone())];

        let why = Some(claim.plan().why).filter(|why| !why.is_empty());
        explanation
            .add("Size", self.size(node).into_iter().chain(why.map(|why| format!("Chosen for {why}"))));
        explanation.add("Start-up", self.start_up(node));
        explanation
            .add("Drift", claim.conditions().holding(condition::DRIFTED).map(|drift| self.describe(drift)));
        match node.stage {
            Stage::Planned | Stage::Booting => {}
            Stage::Leaving => {
                explanation.add("Removal", self.removal(claim));
                explanation.add(
                    "The drain waits for",
                    self.drain(node).into_iter().filter(|_| state == State::Terminating),
                );
            }
            Stage::Running => {
                let verdict = match Candidates::new(self.snapshot, self.options, self.now).explain(&node.name)
                {
                    Ok(command) => format!("At these prices it can go as {}: {command}", command.reason),
                    Err(reason) => format!("It stays: {reason}"),
                };
                let expiry = claim.expires_at().map(|at| format!("It expires at {at}"));
                // The controller also knows its own flags and prices.
                let kept = self
                    .index
                    .published()
                    .into_iter()
                    .flat_map(|it| &it.kept_nodes)
                    .find(|it| it.names.contains(&node.name));
                let kept =
                    kept.filter(|_| !self.lacks_leader && claim.conditions().is_true(condition::DRIFTED));
                let verdict = kept.map_or(verdict, |kept| format!("It stays: {}", kept.message));
                explanation.add("Disruption", [verdict].into_iter().chain(expiry));
            }
        }
        Ok(explanation)
    }

    pub(super) fn size(&self, node: &Node) -> Vec<String> {
        let bought_as = node.choice().map(|choice| choice.to_string());
        let name = bought_as.or(node.label(label::INSTANCE_TYPE).map(str::to_owned));
        let price = paid_price(node)
            .map_or(String::new(), |price| format!(" at {} an hour", output::price(Some(price))));
        let (used, total) = (node.requested(), &node.allocatable);
        let fill = format!(
            "Requested: {} of {} CPU and {} of {} memory, by {}",
            output::cores(used.cpu),
            output::cores(total.cpu),
            output::gib(used.memory),
            output::gib(total.memory),
            text::count(node.pods.len(), "pod"),
        );
        name.map(|name| name + &price).into_iter().chain([fill]).collect()
    }

    pub(super) fn start_up(&self, node: &Node) -> Vec<String> {
        let starting = node.claim.iter().filter(|_| node.stage.is_starting());
        let steps = [condition::LAUNCHED, condition::REGISTERED, condition::INITIALIZED];
        let conditions = starting.flat_map(|claim| steps.map(|step| claim.conditions().get(step)));
        conditions.flatten().map(|condition| self.describe(condition)).collect()
    }

    fn removal(&self, claim: &NodeClaim) -> Vec<String> {
        let steps = [
            condition::DISRUPTION_REASON,
            condition::DRAINED,
            condition::VOLUMES_DETACHED,
            condition::INSTANCE_TERMINATING,
        ];
        let conditions = steps.into_iter().filter_map(|step| claim.conditions().get(step));
        let mut lines: Vec<_> = conditions.map(|condition| self.describe(condition)).collect();
        let replaces_it = |other: &NodeClaim| other.plan().replaces.iter().any(|name| name == claim.name());
        let replacements =
            self.snapshot.nodes.iter().filter(|node| node.claim.as_deref().is_some_and(replaces_it));
        lines.extend(replacements.map(|node| {
            format!("Its replacement {} is {:?}", node.claim_name(), State::of(self.index, node))
        }));
        lines.extend(
            claim
                .termination_deadline()
                .map(|at| format!("Pods that remain at {at} are deleted, whatever protects them")),
        );
        lines
    }

    /// The pods and volumes that are still on the node. Pods that cannot be evicted now come first.
    fn drain(&self, node: &Node) -> Vec<String> {
        let evicted = node.pods.iter().filter(|pod| pod.node.is_some() && !pod.shape.outlasts_drain());
        let mut pods: Vec<_> = evicted.map(|pod| (pod.id(), self.eviction_obstacle(pod))).collect();
        pods.sort_by_key(|(_, obstacle)| obstacle.is_none());
        let more = pods.len().saturating_sub(MAX_PODS);
        let described = pods.into_iter().take(MAX_PODS).map(|(pod, obstacle)| {
            format!("pod {pod}: {}", obstacle.as_deref().unwrap_or("its turn to be evicted"))
        });
        let volumes = self
            .index
            .attached_volumes(&node.name)
            .map(|volume| format!("volume {volume}: it is still attached"));
        described.chain((more > 0).then(|| text::count(more, "more pod"))).chain(volumes).collect()
    }
}
