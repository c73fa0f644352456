//! A job queue like Kueue: a suspended Job starts once its ProvisioningRequest has room.

use serde_json::json;

use super::owned_by;
use crate::{
    kube::{Kind, Object},
    scenario::manifests::{With, consuming, pod_template, provisioning_request},
    world::World,
};

/// Each is a request of its own. A Job that has used them up is dropped.
const ATTEMPTS: usize = 3;

pub(super) fn step(world: &mut World) {
    for job in world.store.copies(Kind::Job).iter().filter(|job| job.spec()["suspend"] == true) {
        let is_over =
            |request: &Object| ["Failed", "BookingExpired"].iter().any(|it| request.true_since(it).is_some());
        let mut names = (1..=ATTEMPTS).map(|attempt| format!("{}-{attempt}", job.name));
        let Some(name) =
            names.find(|name| world.store.get(Kind::ProvisioningRequest, name).is_none_or(|it| !is_over(it)))
        else {
            world.store.delete(Kind::Job, &job.name, None);
            continue;
        };
        match world.store.get(Kind::ProvisioningRequest, &name) {
            None => ask(world, job, &name),
            Some(request) if request.true_since("Provisioned").is_some() => {
                world.trace.reach("a queued Job was admitted");
                let admitted = consuming(json!({"spec": {"suspend": false}}), &name);
                world.store.merge(Kind::Job, &job.name, &admitted);
            }
            Some(_) => {}
        }
    }
}

/// The Job's own annotations are the request's parameters.
fn ask(world: &mut World, job: &Object, name: &str) {
    let pods = job.spec()["parallelism"].as_u64().unwrap_or(1) as usize;
    let parameters = job.json["metadata"].get("annotations").cloned().unwrap_or(json!({}));
    let request = provisioning_request(name, &[(name, pods)]).with("spec.parameters", parameters);
    for (kind, object) in
        [(Kind::PodTemplate, pod_template(name, &job.json)), (Kind::ProvisioningRequest, request)]
    {
        world.store.create(kind, object.with("metadata.ownerReferences", owned_by(job)));
    }
}
