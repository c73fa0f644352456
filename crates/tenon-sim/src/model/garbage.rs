//! The garbage collector: an object goes once its owners have.

use serde_json::Value;

use crate::{kube::Kind, world::World};

pub(super) fn step(world: &mut World) {
    for kind in [
        Kind::NodeClaim,
        Kind::Node,
        Kind::CSINode,
        Kind::ResourceSlice,
        Kind::PodTemplate,
        Kind::ProvisioningRequest,
    ] {
        for object in world.store.copies(kind).iter().filter(|object| object.deleted_at.is_none()) {
            let exists = |owner: &Value| {
                let found =
                    world.store.get(Kind::named(owner["kind"].as_str()?)?, owner["name"].as_str()?)?;
                Some(owner["uid"] == found.uid())
            };
            let owners = object.list("/metadata/ownerReferences");
            if !owners.is_empty() && owners.iter().all(|owner| exists(owner) != Some(true)) {
                world.store.delete(kind, &object.name, None);
            }
        }
    }
}
