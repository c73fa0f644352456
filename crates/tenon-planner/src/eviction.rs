//! What PodDisruptionBudgets say to an eviction: the rule of the API server's Eviction API.

use std::sync::Arc;

use crate::{
    Pod, PodBudget,
    pod::{IndexedSelector, Phase, SelectorIndex},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict<'a> {
    Allowed,
    /// The budget would refuse, but the API server lets this pod go: it is not running, or it is unready and the
    /// budget has its healthy pods. A drain tries it. Voluntary disruption does not count on that, because the
    /// pod may be Ready a moment later.
    Exempt(&'a PodBudget),
    Refused(&'a PodBudget),
    /// The API server evicts no running pod that more than one budget selects.
    SeveralBudgets(Vec<&'a PodBudget>),
}

/// Finds the budgets that select a pod, for a caller that asks about many pods.
pub struct BudgetIndex<'a> {
    budgets: &'a [Arc<PodBudget>],
    selectors: SelectorIndex<'a>,
}

impl<'a> BudgetIndex<'a> {
    pub fn new(budgets: &'a [Arc<PodBudget>]) -> Self {
        let selectors = budgets.iter().enumerate().filter_map(|(id, budget)| {
            let namespaces = Some(std::slice::from_ref(&budget.namespace));
            Some(IndexedSelector { id, namespaces, requirements: budget.selector.0.as_ref()? })
        });
        Self { budgets, selectors: SelectorIndex::new(&selectors.collect::<Vec<_>>()) }
    }

    pub fn covering(&self, pod: &Pod) -> Vec<&'a PodBudget> {
        covering(pod, self.selectors.candidates(&pod.shape).into_iter().map(|at| &*self.budgets[at]))
    }
}

/// `budgets` may include those that do not select the pod.
pub fn verdict<'a>(pod: &Pod, budgets: impl IntoIterator<Item = &'a PodBudget>) -> Verdict<'a> {
    verdict_under(pod, &covering(pod, budgets))
}

fn covering<'a>(pod: &Pod, budgets: impl IntoIterator<Item = &'a PodBudget>) -> Vec<&'a PodBudget> {
    budgets.into_iter().filter(|budget| budget.covers(pod)).collect()
}

/// As [`verdict`], for a caller that has already found the budgets that select the pod.
pub(crate) fn verdict_under<'a>(pod: &Pod, covering: &[&'a PodBudget]) -> Verdict<'a> {
    match *covering {
        [] => Verdict::Allowed,
        [only] if only.allowed > 0 || (only.exempts_unready && !pod.ready) => Verdict::Allowed,
        [only] if counts_against(only, pod) => Verdict::Refused(only),
        [_, _, ..] if pod.phase == Phase::Running => Verdict::SeveralBudgets(covering.to_vec()),
        [first, ..] => Verdict::Exempt(first),
    }
}

/// Whether waiting will not help: several budgets select the pod, or one that allows no eviction at any time.
pub fn is_never_allowed<'a>(pod: &Pod, budgets: impl IntoIterator<Item = &'a PodBudget>) -> bool {
    let mut covering = budgets.into_iter().filter(|budget| budget.covers(pod));
    covering.next().is_some_and(|first| first.never_allows || covering.next().is_some())
}

/// Whether the budget would refuse one of these pods if all were evicted at once.
pub fn refuses_together(budget: &PodBudget, pods: &[Arc<Pod>]) -> bool {
    let counted = pods.iter().filter(|pod| budget.covers(pod) && counts_against(budget, pod)).count();
    usize::try_from(budget.allowed).unwrap_or(0) < counted
}

/// Whether evicting the pod uses one of the evictions that the budget allows.
fn counts_against(budget: &PodBudget, pod: &Pod) -> bool {
    pod.phase == Phase::Running && (pod.ready || !(budget.is_satisfied || budget.exempts_unready))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pod::Selector;

    fn budget(allowed: i32) -> PodBudget {
        PodBudget { selector: Selector(Some(Vec::new())), allowed, ..PodBudget::default() }
    }

    fn elsewhere() -> PodBudget {
        PodBudget { namespace: "other".into(), never_allows: true, ..budget(0) }
    }

    /// A Ready pod, a running one that is not Ready, and one that has not started.
    fn pods() -> [Arc<Pod>; 3] {
        [(Phase::Running, true), (Phase::Running, false), (Phase::Pending, false)]
            .map(|(phase, ready)| Arc::new(Pod { phase, ready, ..Pod::default() }))
    }

    #[test]
    fn the_verdict_follows_the_eviction_api() {
        for (budgets, expected) in [
            (vec![], ["allowed"; 3]),
            (vec![elsewhere(), budget(1)], ["allowed"; 3]),
            (vec![budget(0)], ["refused", "refused", "exempt"]),
            (vec![PodBudget { is_satisfied: true, ..budget(0) }], ["refused", "exempt", "exempt"]),
            (vec![PodBudget { exempts_unready: true, ..budget(0) }], ["refused", "allowed", "allowed"]),
            (vec![budget(1), budget(1)], ["several", "several", "exempt"]),
        ] {
            let found = pods().map(|pod| match verdict(&pod, &budgets) {
                Verdict::Allowed => "allowed",
                Verdict::Exempt(_) => "exempt",
                Verdict::Refused(_) => "refused",
                Verdict::SeveralBudgets(_) => "several",
            });
            assert_eq!(found, expected, "{budgets:?}");
        }
    }

    #[test]
    fn waiting_helps_unless_the_budgets_can_never_allow() {
        for (budgets, expected) in [
            (vec![elsewhere(), budget(0)], false),
            (vec![PodBudget { never_allows: true, ..budget(0) }], true),
            (vec![budget(1), budget(1)], true),
        ] {
            assert_eq!(is_never_allowed(&pods()[0], &budgets), expected, "{budgets:?}");
        }
    }

    #[test]
    fn pods_go_together_if_the_budget_allows_all_that_count() {
        for (budget, expected) in [
            (budget(2), false),
            (budget(1), true),
            (PodBudget { is_satisfied: true, ..budget(1) }, false),
            (PodBudget { exempts_unready: true, ..budget(1) }, false),
            (PodBudget { is_satisfied: true, ..budget(-1) }, true),
            (elsewhere(), false),
        ] {
            assert_eq!(refuses_together(&budget, &pods()), expected, "{budget:?}");
        }
    }
}
