//! What is free on a node.

use std::sync::Arc;

use tenon_api::Resources;

use crate::Pod;

/// The one way to ask whether a node has room for a pod, so that a new kind of resource is added in one place.
/// The packer has a faster form of it (`schedule::demand::Axes`), and the checker its own, on purpose.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Room {
    free: Resources,
}

impl Room {
    /// What `pods` leave of `allocatable`.
    pub fn new<'a>(allocatable: &Resources, pods: impl IntoIterator<Item = &'a Arc<Pod>>) -> Self {
        let mut room = Self { free: allocatable.clone() };
        pods.into_iter().for_each(|pod| room.occupy(pod));
        room
    }

    pub fn fits(&self, pod: &Pod) -> bool {
        pod.shape.requests.fits_in(&self.free)
    }

    /// Adds the pod if it fits, and returns whether it did.
    pub fn take(&mut self, pod: &Pod) -> bool {
        let fits = self.fits(pod);
        if fits {
            self.occupy(pod);
        }
        fits
    }

    /// Adds the pod, even if that overcommits the node.
    pub fn occupy(&mut self, pod: &Pod) {
        self.free -= &pod.shape.requests;
    }

    /// Removes a pod that was added.
    pub fn release(&mut self, pod: &Pod) {
        self.free += &pod.shape.requests;
    }

    /// An amount is negative where the node is overcommitted.
    pub fn resources(&self) -> &Resources {
        &self.free
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::PodShape;

    fn pod(requests: Resources) -> Arc<Pod> {
        Arc::new(Pod { shape: Arc::new(PodShape { requests, ..PodShape::default() }), ..Pod::default() })
    }

    #[test]
    fn a_pod_is_taken_only_if_all_that_it_requests_is_free() {
        let before = Room::new(&Resources::new(4, 4, 3).with("gpu", 1), &[pod(Resources::new(1, 2, 1))]);
        for (requests, left) in [
            (Resources::new(3, 2, 1), Some(Resources::new(0, 0, 1).with("gpu", 1))),
            (Resources::new(0, 0, 1).with("gpu", 1), Some(Resources::new(3, 2, 1))),
            (Resources::new(4, 0, 1), None),
            (Resources::new(0, 3, 1), None),
            (Resources::new(0, 0, 1).with("fpga", 1), None),
        ] {
            let (mut room, pod) = (before.clone(), pod(requests));
            assert_eq!((room.fits(&pod), room.take(&pod)), (left.is_some(), left.is_some()), "{pod:?}");
            assert_eq!(room.resources(), left.as_ref().unwrap_or(before.resources()));
        }
    }

    #[test]
    fn an_overcommitted_node_recovers_when_the_pod_is_released() {
        let (mut room, large) = (Room::new(&Resources::new(2, 2, 9), []), pod(Resources::new(5, 1, 1)));
        room.occupy(&large);
        assert_eq!(room.resources().cpu, -3);
        assert!(room.fits(&pod(Resources::new(0, 1, 1))), "a pod that asks for no CPU still fits");
        room.release(&large);
        assert_eq!(room.resources(), &Resources::new(2, 2, 9));
    }
}
