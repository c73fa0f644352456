//! Moves that a plan cannot make safe. kube-scheduler binds each evicted pod's successor at once, to any node that
//! has room, and knows nothing of the pods that are to follow it or of the disks that a node can attach.

use std::{cell::LazyCell, sync::Arc};

use rustc_hash::{FxHashMap, FxHashSet};
use tenon_api::Resources;

use super::KeepReason;
use crate::{Node, Pod, Room, Snapshot, Stage};

/// The running nodes that stay, each with its room.
fn staying<'a>(snapshot: &'a Snapshot, removed: &[usize]) -> Vec<(&'a Node, Room)> {
    let removed: FxHashSet<_> = removed.iter().collect();
    let nodes = snapshot
        .nodes
        .iter()
        .enumerate()
        .filter(|(at, node)| node.stage == Stage::Running && !removed.contains(at));
    nodes.map(|(_, node)| (&**node, node.room())).collect()
}

/// Those that the scheduler could bind the pod to now.
fn takers<'s, 'a>(nodes: &'s [(&'a Node, Room)], pod: &'s Pod) -> impl Iterator<Item = &'s (&'a Node, Room)> {
    nodes.iter().filter(|(node, room)| room.fits(pod) && pod.shape.may_run_on(&node.labels, &node.taints))
}

/// Whether some node has room for one of these pods, but not for the pods that must share its node.
pub(super) fn may_split_neighbours(snapshot: &Snapshot, removed: &[usize], pods: &[Arc<Pod>]) -> bool {
    let mut followers = FxHashMap::<_, Vec<_>>::default();
    for pod in pods.iter().filter(|pod| pod.shape.needs_neighbour()) {
        followers.entry(&pod.node).or_default().push(pod);
    }
    let nodes = LazyCell::new(|| staying(snapshot, removed));
    pods.iter().any(|pod| {
        let follows = |other: &&&Arc<Pod>| {
            other.uid != pod.uid
                && other
                    .shape
                    .required_affinities()
                    .all(|term| term.selects(&pod.shape, &snapshot.namespaces))
        };
        let own: Vec<_> = followers
            .get(&pod.node)
            .into_iter()
            .flatten()
            .filter(follows)
            .map(|other| &other.shape)
            .collect();
        !own.is_empty() && {
            let need: Resources = own.iter().map(|shape| &shape.requests).chain([&pod.shape.requests]).sum();
            !takers(&nodes, pod).all(|(node, room)| {
                need.fits_in(room.resources())
                    && own.iter().all(|it| it.may_run_on(&node.labels, &node.taints))
            })
        }
    })
}

/// A pod that is bound to a node that cannot attach its disk never starts.
pub(super) fn check_disks(snapshot: &Snapshot, removed: &[usize]) -> Result<(), KeepReason> {
    let nodes = LazyCell::new(|| staying(snapshot, removed));
    let pods = removed.iter().flat_map(|at| snapshot.nodes[*at].movable_pods());
    for pod in pods.filter(|pod| !pod.volume_claims.is_empty()) {
        let Ok(volumes) = snapshot.storage.resolve(pod) else { continue };
        for disk in snapshot.disk_types_of(&volumes) {
            let is_in_reach = |node: &Node| {
                volumes
                    .topologies
                    .iter()
                    .all(|terms| terms.iter().any(|term| term.iter().all(|it| it.matches(&node.labels))))
            };
            if let Some((node, _)) =
                takers(&nodes, pod).find(|(node, _)| !node.attaches(disk) && is_in_reach(node))
            {
                return Err(KeepReason::UnattachableDisk {
                    pod: pod.id(),
                    node: node.name.clone(),
                    disk: disk.name,
                });
            }
        }
    }
    Ok(())
}
