//! The room that CapacityBuffers keep. Their pods are seated as provisioning would seat them, and
//! from then on move with a node's own pods.

use std::sync::Arc;

use super::{KeepReason, world::World};
use crate::{Placement, Pod, Snapshot, Stage, plan};

/// Each costs a plan of all spare pods. The dearest empty nodes are tried first.
pub(super) const MOST_RESEATINGS: usize = 12;

fn holds_spare(pods: &[Arc<Pod>]) -> bool {
    pods.iter().any(|pod| pod.is_spare())
}

impl World<'_> {
    /// Where the spare pods would sit on the nodes that there are, less `without`.
    pub(super) fn seats(&self, without: Option<usize>) -> Vec<Placement> {
        let mut question = Snapshot { pending: self.snapshot.spare.clone(), ..self.snapshot.clone() };
        for node in question.nodes.iter_mut().filter(|node| holds_spare(&node.pods)) {
            Arc::make_mut(node).pods.retain(|pod| !pod.is_spare());
        }
        without
            .into_iter()
            .for_each(|index| Arc::make_mut(&mut question.nodes[index]).stage = Stage::Leaving);
        plan(&question, &self.rules.planner).existing
    }

    pub(super) fn seat(&mut self, seats: Vec<Placement>) {
        for index in 0..self.snapshot.nodes.len() {
            if holds_spare(&self.snapshot.nodes[index].pods) {
                self.edit(index).pods.retain(|pod| !pod.is_spare());
            }
        }
        seats.into_iter().for_each(|seat| self.edit(seat.node).pods.extend(seat.pods));
    }

    /// Moves spare pods off an empty node, if provisioning would then buy nothing for them.
    pub(super) fn vacate(&mut self, index: usize) -> Result<(), KeepReason> {
        let Some(pod) = self.snapshot.nodes[index].pods.iter().find(|pod| pod.is_spare()) else {
            return Ok(());
        };
        let kept = KeepReason::Buffer(pod.workload());
        self.reseatings_left = self.reseatings_left.checked_sub(1).ok_or(kept.clone())?;
        let staying = self.snapshot.nodes.iter().filter(|node| node.stage != Stage::Leaving);
        let seated = staying.flat_map(|node| &node.pods).filter(|pod| pod.is_spare()).count();
        let seats = self.seats(Some(index));
        if seats.iter().map(|seat| seat.pods.len()).sum::<usize>() < seated {
            return Err(kept);
        }
        self.seat(seats);
        Ok(())
    }
}
