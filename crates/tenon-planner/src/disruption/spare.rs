//! The room that CapacityBuffers keep. Their spare pods are placed as provisioning would place them, and from
//! then on move with a node's own pods.

use std::sync::Arc;

use super::{KeepReason, projection::Projection};
use crate::{Placement, Pod, Snapshot, Stage, plan};

/// How many empty nodes a decision tries to clear of spare pods, since each try plans all of them again.
pub(super) const MOST_SPARE_PLANS: usize = 12;

fn has_spare_pods(pods: &[Arc<Pod>]) -> bool {
    pods.iter().any(|pod| pod.is_spare())
}

impl Projection<'_> {
    /// Where the spare pods would go on the existing nodes, leaving out `without`.
    pub(super) fn plan_spare_pods(&self, without: Option<usize>) -> Vec<Placement> {
        let mut what_if = Snapshot { pending: self.snapshot.spare.clone(), ..self.snapshot.clone() };
        for node in what_if.nodes.iter_mut().filter(|node| has_spare_pods(&node.pods)) {
            Arc::make_mut(node).pods.retain(|pod| !pod.is_spare());
        }
        without.into_iter().for_each(|index| Arc::make_mut(&mut what_if.nodes[index]).stage = Stage::Leaving);
        plan(&what_if, &self.options.planner).existing
    }

    pub(super) fn set_spare_pods(&mut self, placements: Vec<Placement>) {
        for index in 0..self.snapshot.nodes.len() {
            if has_spare_pods(&self.snapshot.nodes[index].pods) {
                self.edit(index).pods.retain(|pod| !pod.is_spare());
            }
        }
        placements.into_iter().for_each(|placement| self.edit(placement.node).pods.extend(placement.pods));
    }

    /// Moves spare pods off an empty node, if provisioning would then buy nothing for them.
    pub(super) fn move_spare_pods_off(&mut self, index: usize) -> Result<(), KeepReason> {
        let Some(pod) = self.snapshot.nodes[index].pods.iter().find(|pod| pod.is_spare()) else {
            return Ok(());
        };
        let kept = KeepReason::Buffer(pod.workload());
        self.spare_plans_left = self.spare_plans_left.checked_sub(1).ok_or(kept.clone())?;
        let staying = self.snapshot.nodes.iter().filter(|node| node.stage != Stage::Leaving);
        let placed = staying.flat_map(|node| &node.pods).filter(|pod| pod.is_spare()).count();
        let placements = self.plan_spare_pods(Some(index));
        if placements.iter().map(|placement| placement.pods.len()).sum::<usize>() < placed {
            return Err(kept);
        }
        self.set_spare_pods(placements);
        Ok(())
    }
}
