//! A pod that must move does not insist on a preference that its present node does not meet. If it did, moving it
//! would need more nodes than it has now, and the node could never be replaced by a cheaper one.

use std::{cell::LazyCell, sync::Arc};

use rustc_hash::{FxHashMap, FxHashSet};
use tenon_api::Effect;

use super::{
    demand::{Group, Preference, Traits},
    rule::{Kind, Rule, RuleId, RuleIndex, Scope},
    topology::covers,
};
use crate::{Node, Snapshot};

/// Splits each group by the preferences that its pods keep. The census is empty unless a preference needed it.
pub(super) fn drop_unmet_preferences<'a>(
    snapshot: &'a Snapshot,
    rules: &[Rule<'a>],
    groups: Vec<Group<'a>>,
) -> (Vec<Group<'a>>, Census<'a>) {
    let nodes = LazyCell::new(|| {
        snapshot.nodes.iter().map(|node| (node.name.as_str(), &**node)).collect::<FxHashMap<_, _>>()
    });
    let (mut census, mut split) = (None, Vec::<Group>::new());
    for group in groups {
        if group.pods.iter().all(|pod| pod.node.is_none()) {
            split.push(group);
            continue;
        }
        let (first, shape) = (split.len(), group.shape);
        for pod in group.pods {
            let node = pod.node.as_deref().and_then(|name| nodes.get(name));
            let mut is_met = |preference: &Preference, node: &'a Node| match preference {
                Preference::Node(term) => term.iter().all(|requirement| requirement.matches(&node.labels)),
                Preference::AvoidSoftTaints => {
                    let mut soft = node.taints.iter().filter(|it| it.effect == Effect::PreferNoSchedule);
                    soft.all(|taint| taint.is_tolerated_by(&shape.tolerations))
                }
                Preference::Rule(id) => {
                    let census = census.get_or_insert_with(|| Census::new(snapshot, rules));
                    census.is_met(
                        snapshot,
                        *id,
                        &rules[*id],
                        node,
                        rules[*id].counts(shape, &snapshot.namespaces),
                    )
                }
                _ => true,
            };
            let kept = group.traits.preferences.iter().filter_map(|preference| match preference {
                _ if node.is_none_or(|node| is_met(preference, node)) => Some(*preference),
                Preference::Rule(id) if rules[*id].kind == Kind::AntiAffinity => {
                    Some(Preference::SpareLonePods(*id))
                }
                _ => None,
            });
            let preferences: Vec<_> = kept.collect();
            match split[first..].iter_mut().find(|known| known.traits.preferences == preferences) {
                Some(known) => known.pods.push(pod),
                None => {
                    let traits = Traits { preferences, ..group.traits.clone() };
                    split.push(Group { pods: vec![pod], shape, size: Vec::new(), traits });
                }
            }
        }
    }
    (split, census.unwrap_or_default())
}

/// The pods that each preferred rule counts in each domain before the plan, those of leaving nodes included.
#[derive(Default)]
pub(super) struct Census<'a> {
    counts: FxHashMap<(RuleId, &'a str), u32>,
    /// For each spread that was asked about, the count of its emptiest domain.
    least: FxHashMap<RuleId, u32>,
    /// The domains of each topology key and scope that a spread has asked about.
    domains: FxHashMap<(&'a str, Option<Scope<'a>>), FxHashSet<&'a str>>,
}

fn domain<'n>(rule: &Rule, node: &'n Node) -> Option<&'n str> {
    if rule.is_per_host() {
        return Some(&node.name);
    }
    node.label(rule.key).filter(|_| rule.scope().is_none_or(|scope| covers(scope, node)))
}

impl<'a> Census<'a> {
    fn new(snapshot: &'a Snapshot, rules: &[Rule<'a>]) -> Self {
        let (index, mut known) = (RuleIndex::new(rules, &snapshot.namespaces), FxHashMap::default());
        let mut counts = FxHashMap::default();
        for node in &snapshot.nodes {
            for pod in &node.pods {
                let ids = known.entry(Arc::as_ptr(&pod.shape)).or_insert_with(|| index.counting(&pod.shape));
                for id in ids.iter().filter(|id| !rules[**id].required) {
                    domain(&rules[*id], node)
                        .into_iter()
                        .for_each(|at| *counts.entry((*id, at)).or_default() += 1);
                }
            }
        }
        Self { counts, ..Self::default() }
    }

    /// Whether the node's domain has exactly one of the rule's pods.
    pub fn has_lone_pod(&self, id: RuleId, rule: &Rule, node: &'a Node) -> bool {
        domain(rule, node).is_some_and(|at| self.counts.get(&(id, at)) == Some(&1))
    }

    /// For a pod on `node`. `counts_itself` is whether the rule counts that pod too.
    fn is_met(
        &mut self,
        snapshot: &'a Snapshot,
        id: RuleId,
        rule: &Rule<'a>,
        node: &'a Node,
        counts_itself: bool,
    ) -> bool {
        let count_in = |domain: &'a str| self.counts.get(&(id, domain)).copied().unwrap_or(0);
        let Some(count) = domain(rule, node).map(count_in) else { return rule.kind == Kind::AntiAffinity };
        match rule.kind {
            Kind::Affinity => count > u32::from(counts_itself),
            Kind::AntiAffinity => count <= u32::from(counts_itself),
            // As in planning, a host with no pods could always be added.
            Kind::Spread { max_skew, .. } if rule.is_per_host() || count <= max_skew => count <= max_skew,
            Kind::Spread { max_skew, .. } => {
                let emptiest = || {
                    let all = || snapshot.nodes.iter().filter_map(|node| domain(rule, node)).collect();
                    let domains = self.domains.entry((rule.key, rule.scope().cloned())).or_insert_with(all);
                    domains.iter().copied().map(count_in).min().unwrap_or(0)
                };
                count - *self.least.entry(id).or_insert_with(emptiest) <= max_skew
            }
        }
    }
}
