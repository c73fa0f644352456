//! Removes nodes that can never rejoin.
//!
//! When the cloud moves a VM to another host, an ephemeral OS disk is made anew. The kubelet's certificate goes with
//! the old disk, and the bootstrap token was revoked when the node first joined. The VM runs and bills on.

mod decision;

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Node;
use tenon_api::{NodeClaim, text};
use tenon_runtime::{ReconcileErrors, Requeue, Result, Write, now};
use tenon_state::NodeInfo;

use self::decision::{Done, LONGEST_SILENCE, RECHECK, Step, View};
use crate::{
    brake_writer::BrakeWriter,
    cluster::Cluster,
    events::{Event, Recorder, Subject},
    machines::MeteredMachines,
    reader::Reader,
    writer::Writer,
};

const NAME: &str = "silent-node";
const AT_ONCE: usize = 4;
const EVENT_REPEAT: Duration = Duration::from_mins(30);

pub struct Controller {
    pub cluster: Arc<Cluster>,
    pub reader: Arc<Reader>,
    pub writer: Arc<Writer>,
    pub machines: Arc<MeteredMachines>,
    pub brakes: Arc<BrakeWriter>,
    pub events: Arc<Recorder>,
    pub errors: ReconcileErrors,
}

impl Controller {
    pub async fn run(self) {
        self.cluster.store.claim_queue().run(&self.errors, NAME, AT_ONCE, |name| self.reconcile(name)).await;
    }

    async fn reconcile(&self, name: String) -> Result<Requeue> {
        let (gate, mut done) = (self.writer.gate(), Done::default());
        loop {
            let Some(claim) = &self.cluster.claim(&name) else { return Ok(None) };
            let stable_for = gate.stable_for();
            let step = decision::next(&View { index: &self.cluster.index(), claim, stable_for, done }, now());
            match step {
                Step::Wait(wait) => return Ok(wait),
                Step::Keep { node, cause } => {
                    self.warn(claim, &node, "SilentNodeKept", &format!("The node is kept, because {cause}"));
                    return Ok(Some(RECHECK));
                }
                Step::CheckVm => {
                    gate.check(Write::Removal)?;
                    let vm = self.machines.get(NAME, claim).await?;
                    done.runs_on_ephemeral_disk = Some(vm.is_some_and(|vm| vm.runs_on_ephemeral_disk));
                }
                Step::ReadNodes => done.nodes_listed = Some(self.reader.refresh_all::<Node>().await?),
                // The claim gets no deadline. Should the node be alive after all, it is drained like any other.
                Step::Remove(node) => {
                    let delay = self.brakes.remove(claim, "Unhealthy").await?;
                    if delay.is_none() {
                        let what = "Removing the node, as its VM runs on an ephemeral OS disk that may have been wiped";
                        self.warn(claim, &node, "SilentNodeRemoved", what);
                    }
                    return Ok(delay);
                }
            }
        }
    }

    fn warn(&self, claim: &NodeClaim, node: &NodeInfo, reason: &str, what: &str) {
        let message =
            format!("The kubelet has been silent for over {}. {what}", text::duration(LONGEST_SILENCE));
        for subject in [node.reference(), claim.reference()] {
            self.events.publish(Event::warning(&subject, reason, &message).repeat_after(EVENT_REPEAT));
        }
    }
}
