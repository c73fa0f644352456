//! When to ask about a claim's VM, what the answer means, and which Nodes have lost their claim.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use jiff::Timestamp;
use tenon_api::{NodeClaim, time};
use tenon_cloud::InstanceState;
use tenon_state::{Index, NodeInfo};

use crate::ownership::Ownership;

pub struct View<'a> {
    pub index: &'a Index,
    pub claim: &'a NodeClaim,
    /// When the cloud was last asked about the claim's VM.
    pub last_check: Option<Timestamp>,
    pub interval: Duration,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    /// A Ready Node has a VM, so a healthy cluster costs no request.
    Idle,
    Wait(Duration),
    CheckVm {
        has_node: bool,
    },
}

pub fn next(view: &View, now: Timestamp) -> Step {
    let (claim, node) = (view.claim, view.index.node_of(view.claim));
    if view.index.phase(claim).is_deleted()
        || claim.node_name().is_none()
        || node.is_some_and(|node| node.is_ready())
    {
        return Step::Idle;
    }
    let wait = view.last_check.and_then(|at| time::left(at, view.interval, now));
    wait.map_or(Step::CheckVm { has_node: node.is_some() }, Step::Wait)
}

#[derive(Debug, PartialEq)]
pub enum Finding {
    Keep,
    /// With the cause.
    DeleteClaim(&'static str),
    /// The index may lag, so only the API server can say that the Node is gone.
    ConfirmNodeGone,
}

pub fn after_check(vm: Option<InstanceState>, has_node: bool) -> Finding {
    match vm {
        None | Some(InstanceState::Deleting) => Finding::DeleteClaim("The VM no longer exists"),
        Some(InstanceState::Stopped) => Finding::DeleteClaim("The VM is deallocated"),
        Some(InstanceState::Alive) if has_node => Finding::Keep,
        Some(InstanceState::Alive) => Finding::ConfirmNodeGone,
    }
}

/// The Nodes of Tenon's VMs that have no claim, each with the name that its claim would have. `claim_name` gives
/// that for a provider ID, and `node_name` gives the name of a claim's Node.
pub fn orphaned_nodes(
    index: &Index,
    ownership: &Ownership,
    claim_name: impl Fn(&str) -> Option<String>,
    node_name: impl Fn(&str) -> Option<String>,
) -> Vec<(Arc<NodeInfo>, String)> {
    let claims: BTreeSet<_> = index.claim_names();
    let unclaimed = index.nodes().filter(|node| ownership.is_orphaned(index, node));
    let named = unclaimed.filter_map(|node| Some((node.clone(), claim_name(node.provider_id.as_ref()?)?)));
    // A long claim name is shortened in its VM's name, so a provider ID does not always give it back.
    let is_claimed =
        |node: &NodeInfo| claims.iter().any(|claim| node_name(claim).as_ref() == Some(&node.name));
    named.filter(|(node, claim)| !claims.contains(claim) && !is_claimed(node)).collect()
}

#[cfg(test)]
mod tests {
    use tenon_api::names::condition::LAUNCHED;

    use super::*;
    use crate::fixtures::{World, at, claim, claim_with, deleted, node, running_claim};

    #[test]
    fn only_the_vm_of_an_unready_or_missing_node_is_checked() {
        let unready = || World::running().with(node("a", false));
        let cases = [
            (World::running(), None, Step::Idle),
            (World::new().with(claim_with("a", &[LAUNCHED])), None, Step::Idle),
            (unready().with(deleted(running_claim("a"))), None, Step::Idle),
            (unready(), None, Step::CheckVm { has_node: true }),
            (unready(), Some(at(-20)), Step::Wait(Duration::from_secs(100))),
            (World::new().with(running_claim("a")), Some(at(-120)), Step::CheckVm { has_node: false }),
        ];
        for (row, (world, last_check, expected)) in cases.into_iter().enumerate() {
            let view = View {
                index: &world.index,
                claim: world.claim(),
                last_check,
                interval: Duration::from_mins(2),
            };
            assert_eq!(next(&view, at(0)), expected, "row {row}");
        }
    }

    #[test]
    fn a_claim_stays_while_its_vm_lives_and_has_a_node() {
        use InstanceState::{Alive, Deleting, Stopped};
        assert_eq!(
            [true, false].map(|has_node| after_check(Some(Alive), has_node)),
            [Finding::Keep, Finding::ConfirmNodeGone]
        );
        for vm in [None, Some(Stopped), Some(Deleting)] {
            assert!(matches!(after_check(vm, true), Finding::DeleteClaim(_)), "{vm:?}");
        }
    }

    #[test]
    fn a_node_is_not_orphaned_while_a_claim_may_still_record_it() {
        let nodes = ["orphan", "launching", "short"].map(|name| node(name, true));
        let world = nodes
            .into_iter()
            .fold(World::running(), World::with)
            .with(claim("launching"))
            .with(claim("short-for-this"));
        let claim_name = |id: &str| id.strip_prefix("test://").map(str::to_owned);
        let node_name = |claim: &str| claim.split('-').next().map(str::to_owned);
        let orphans = orphaned_nodes(&world.index, &world.ownership, claim_name, node_name);
        assert_eq!(orphans.iter().map(|(_, claim)| claim).collect::<Vec<_>>(), ["orphan"]);
    }
}
