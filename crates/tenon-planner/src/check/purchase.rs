//! Proof, as a type, that a new node has passed the checker.

use std::{borrow::Borrow, ops::Deref};

use super::{Violation, check};
use crate::{NewNode, Options, Plan, Snapshot};

/// A node that may be bought. Only this module makes one, and [`crate::launch::claim`] takes nothing else.
#[derive(Clone, Debug)]
pub struct Purchase(NewNode);

pub type CheckedPlan = Plan<Purchase>;

/// Plans for the snapshot's pending pods, and checks the plan. A violation is a bug in the planner.
pub fn checked_plan(snapshot: &Snapshot, options: &Options) -> Result<CheckedPlan, Violation> {
    approve(snapshot, options, crate::plan(snapshot, options))
}

pub(crate) fn approve(snapshot: &Snapshot, options: &Options, plan: Plan) -> Result<CheckedPlan, Violation> {
    check(snapshot, options, &plan)?;
    let Plan { new_nodes, existing, unplaced } = plan;
    Ok(Plan { new_nodes: new_nodes.into_iter().map(Purchase).collect(), existing, unplaced })
}

impl Purchase {
    /// For a node that was planned for placeholder pods, which must not be assigned to its claim.
    pub(crate) fn drop_pods(&mut self) {
        self.0.pods.clear();
    }
}

impl Deref for Purchase {
    type Target = NewNode;

    fn deref(&self) -> &NewNode {
        &self.0
    }
}

impl Borrow<NewNode> for Purchase {
    fn borrow(&self) -> &NewNode {
        &self.0
    }
}
