//! The reasons that the controllers last found for not acting. The status controller publishes them.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::AtomicBool},
};

use parking_lot::Mutex;
use tenon_api::WaitReason;
use tenon_planner::{Pod, disruption::Command};

#[derive(Default)]
pub struct Findings {
    pub waiting: Mutex<WaitingPods>,
    /// By the name of a drifted node: a code and a message.
    pub kept: Mutex<HashMap<String, (&'static str, String)>>,
    /// Set by `tenon retry`, until provisioning has forgotten its pods' back-offs.
    pub is_retry_asked: AtomicBool,
}

impl Findings {
    /// Notes why a command did not start.
    pub fn keep(&self, command: &Command, code: &'static str, message: &str) {
        self.kept
            .lock()
            .extend(command.nodes.iter().map(|node| (node.name.clone(), (code, message.to_owned()))));
    }
}

/// By pod UID.
#[derive(Default)]
pub struct WaitingPods(HashMap<String, (WaitReason, Arc<str>)>);

impl WaitingPods {
    pub fn add(&mut self, pods: &[Arc<Pod>], reason: WaitReason, message: &str) {
        let message: Arc<str> = message.into();
        self.0.extend(pods.iter().map(|pod| (pod.uid.clone(), (reason, message.clone()))));
    }

    pub fn get(&self, pod: &Pod) -> Option<(WaitReason, &str)> {
        self.0.get(&pod.uid).map(|(reason, message)| (*reason, &**message))
    }
}
