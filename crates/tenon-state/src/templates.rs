//! What the templates of workloads say about pods that do not exist yet: those of DaemonSets on new nodes, and the
//! successors of pods that were resized in place.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::{
    apps::v1::{DaemonSet, StatefulSet},
    core::v1::{LimitRange, PodSpec},
    node::v1::RuntimeClass,
    scheduling::v1::PriorityClass,
};
use rustc_hash::FxHashMap;
use tenon_api::Resources;
use tenon_planner::{
    Pod,
    pod::{Admission, template_requests},
};

use crate::{
    change::Change,
    index::{Applied, Index, Indexed},
};

#[derive(Debug, Default)]
pub(crate) struct Templates {
    admission: Admission,
    /// Kept so that they can be admitted again when a LimitRange or a RuntimeClass changes.
    daemon_sets: BTreeMap<String, DaemonSet>,
    /// What each template requests, by the kind of its workload and then its `namespace/name`.
    requests: BTreeMap<String, FxHashMap<String, Resources>>,
}

impl Templates {
    /// The controller does not watch ReplicaSets, so it goes by the Deployment's template, which is the same outside a
    /// rollout.
    pub fn requests_for(&self, pod: &Pod) -> Option<&Resources> {
        let owner = pod.shape.owner.as_ref().filter(|_| pod.may_be_resized && pod.node.is_some())?;
        let own = self
            .requests
            .get(&owner.kind)
            .and_then(|all| all.get(&format!("{}/{}", pod.shape.namespace, owner.name)));
        own.or_else(|| {
            self.requests.get("Deployment").filter(|_| owner.kind == "ReplicaSet")?.get(&pod.workload())
        })
    }
}

impl Index {
    pub fn admission(&self) -> &Admission {
        &self.templates.admission
    }

    pub fn add_priority_class(&mut self, class: PriorityClass) {
        self.templates.admission.add_priority_class(class);
    }

    /// Records the pod template of a workload, or with `None` forgets it.
    pub fn set_template(&mut self, kind: &str, key: &str, spec: Option<&PodSpec>) -> Applied {
        let requests = spec.map(template_requests).transpose()?;
        let of_kind = self.templates.requests.entry(kind.to_owned()).or_default();
        let before = match requests.clone() {
            Some(requests) => of_kind.insert(key.to_owned(), requests),
            None => of_kind.remove(key),
        };
        if before != requests && self.is_synced() {
            self.size_successors(|pod| {
                key.split_once('/').is_some_and(|(namespace, _)| namespace == pod.shape.namespace)
            });
        }
        Ok(())
    }

    /// Applies every template. Objects come in any order at first, so this is done once they are all in.
    pub fn apply_templates(&mut self) {
        self.size_successors(|_| true);
        self.admit_daemon_sets();
    }

    fn size_successors(&mut self, is_concerned: impl Fn(&Pod) -> bool) {
        let mut resized = Vec::new();
        for (id, pod) in self.pods.all.iter().filter(|(_, pod)| pod.may_be_resized && is_concerned(pod)) {
            let template = self.templates.requests_for(pod);
            if pod.successor_shape.is_some() || template.is_some_and(|it| !it.fits_in(&pod.shape.requests)) {
                let mut pod = Pod::clone(pod);
                pod.size_successor(template, &mut self.shapes);
                resized.push((Arc::clone(id), pod));
            }
        }
        resized.into_iter().for_each(|(id, pod)| self.set_pod(&id, Some(pod)));
    }

    fn admit_daemon_sets(&mut self) {
        for key in Vec::from_iter(self.templates.daemon_sets.keys().cloned()) {
            // Both the template and the defaults were read before, so this cannot fail.
            let _ = self.admit_daemon_set(&key);
        }
    }

    fn admit_daemon_set(&mut self, key: &str) -> Applied {
        let object = self.templates.daemon_sets.get(key);
        let admitted =
            object.map(|object| self.shapes.daemon_set(object, &self.templates.admission)).transpose()?;
        if crate::apply::put(&mut self.daemon_sets, key, admitted) {
            self.observed.forget_daemon_set(key);
            // It may be a driver's, or a sign of an upgrade.
            self.departed.clear();
            self.changed(Change::DaemonSets);
        }
        Ok(())
    }
}

impl Indexed for DaemonSet {
    fn store(index: &mut Index, key: &str, object: Option<Self>) -> Applied {
        match object {
            None => drop(index.templates.daemon_sets.remove(key)),
            Some(mut set) => {
                index.shapes.daemon_set(&set, &index.templates.admission)?;
                // The annotation in which kubectl keeps the whole manifest is the larger part of many objects.
                (set.metadata.annotations, set.status) = (None, None);
                index.templates.daemon_sets.insert(key.to_owned(), set);
            }
        }
        index.admit_daemon_set(key)
    }
}

impl Indexed for StatefulSet {
    fn store(index: &mut Index, key: &str, set: Option<Self>) -> Applied {
        index.set_template("StatefulSet", key, set.and_then(|set| set.spec.template.spec).as_ref())
    }
}

impl Indexed for LimitRange {
    fn store(index: &mut Index, key: &str, range: Option<Self>) -> Applied {
        index.templates.admission.set_limit_range(key, range)?;
        if index.is_synced() {
            index.admit_daemon_sets();
        }
        Ok(())
    }
}

impl Indexed for RuntimeClass {
    fn store(index: &mut Index, key: &str, class: Option<Self>) -> Applied {
        index.templates.admission.set_runtime_class(key, class)?;
        if index.is_synced() {
            index.admit_daemon_sets();
        }
        Ok(())
    }
}
