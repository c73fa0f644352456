//! HorizontalPodAutoscalers, which bound the replicas of a workload.

use std::collections::BTreeMap;

use kube::api::ObjectMeta;
use serde::Deserialize;
use tenon_state::key_of;

use crate::input::FieldError;

/// How many replicas the workloads that have an autoscaler are given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scale {
    /// Their own number, brought within the autoscaler's bounds.
    AsWritten,
    Least,
    Most,
    /// Those of [`super::workloads::Workloads::given`], as if no pod existed yet.
    Given,
}

/// The fields that every version of the kind has.
#[derive(Deserialize)]
pub struct Autoscaler {
    metadata: ObjectMeta,
    spec: Spec,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    scale_target_ref: Target,
    min_replicas: Option<u32>,
    max_replicas: u32,
}

#[derive(Deserialize)]
struct Target {
    kind: String,
    name: String,
}

pub struct Bounds {
    /// The `namespace/name` of the autoscaler.
    pub autoscaler: String,
    least: usize,
    most: usize,
}

/// By the `namespace/name` and the kind of the workload.
#[derive(Default)]
pub struct Autoscalers(pub BTreeMap<(String, String), Bounds>);

impl Autoscalers {
    pub fn add(&mut self, Autoscaler { metadata, spec }: Autoscaler) -> Result<(), FieldError> {
        let (least, most) = (spec.min_replicas.unwrap_or(1) as usize, spec.max_replicas as usize);
        if most < least {
            return Err(FieldError::new(
                "spec.maxReplicas",
                format!("{most} is less than minReplicas, which is {least}"),
            ));
        }
        let target =
            format!("{}/{}", metadata.namespace.as_deref().unwrap_or_default(), spec.scale_target_ref.name);
        self.0.insert(
            (target, spec.scale_target_ref.kind),
            Bounds { autoscaler: key_of(&metadata), least, most },
        );
        Ok(())
    }

    /// The replicas of a workload that asks for `written`.
    pub fn replicas(&self, id: &str, kind: &str, written: usize, scale: Scale) -> usize {
        // An autoscaler leaves alone a workload that someone has scaled to zero.
        let bounds = self.0.get(&(id.to_owned(), kind.to_owned())).filter(|it| written > 0 || it.least == 0);
        bounds.map_or(written, |Bounds { least, most, .. }| match scale {
            Scale::AsWritten | Scale::Given => written.clamp(*least, *most),
            Scale::Least => *least,
            Scale::Most => *most,
        })
    }
}
