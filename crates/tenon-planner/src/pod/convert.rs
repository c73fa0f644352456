//! From Kubernetes' pod objects to the planner's.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use k8s_openapi::{
    api::{apps::v1 as apps, core::v1 as core},
    apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta},
};
use rustc_hash::FxHashSet;
use tenon_api::{
    Effect, Labels, Operator, QuantityError, Requirement, Toleration,
    names::{annotation, label, taint},
    parse_duration,
};

use super::{
    Admission, AffinityTerm, ClaimSource, HostPort, NodeTerm, Owner, Phase, Pod, PodShape, Protection,
    Selector, Spread, Surge, Unsupported, size,
};
use crate::{DaemonSet, NodeFeatures};

/// The VerticalPodAutoscaler's webhook puts this on each pod whose requests it has set.
const SIZED_BY_VPA: &str = "vpaUpdates";

/// Makes pods, giving equal ones the same shape.
#[derive(Debug, Default)]
pub struct Shapes(FxHashSet<Arc<PodShape>>);

impl Shapes {
    pub fn pod(&mut self, pod: &core::Pod) -> Result<Pod, QuantityError> {
        let (metadata, status) = (&pod.metadata, pod.status.as_ref());
        let no_spec = core::PodSpec::default();
        let spec = pod.spec.as_ref().unwrap_or(&no_spec);
        let name = metadata.name.clone().unwrap_or_default();
        let condition = |kind: &str| status?.conditions.as_ref()?.iter().find(|c| c.type_ == kind);
        let nominated_node =
            status.and_then(|s| s.nominated_node_name.clone()).filter(|node| !node.is_empty());
        let refused = condition("PodScheduled").is_some_and(|c| c.reason.as_deref() == Some("Unschedulable"));
        let volume_claims =
            spec.volumes.iter().flatten().filter_map(|volume| match &volume.persistent_volume_claim {
                Some(source) => Some(source.claim_name.clone()),
                None => volume.ephemeral.as_ref().map(|_| format!("{name}-{}", volume.name)),
            });
        let reservations = spec.tolerations.iter().flatten().filter(|toleration| is_reservation(toleration));
        let reservations: Vec<_> = reservations.filter_map(|toleration| toleration.value.clone()).collect();
        // Each change to the spec adds one to the generation, and each reservation was such a change.
        let is_unchanged = metadata.generation.is_some_and(|count| count <= 1 + reservations.len() as i64);
        let has_autoscaler = metadata.annotations.as_ref().is_some_and(|all| all.contains_key(SIZED_BY_VPA));
        Ok(Pod {
            uid: metadata.uid.clone().unwrap_or_default(),
            shape: self.intern(shape(metadata, spec, status)?),
            volume_claims: volume_claims.collect(),
            generated_claims: spec
                .resource_claims
                .iter()
                .flatten()
                .map(|claim| {
                    let mut generated =
                        status.iter().flat_map(|status| status.resource_claim_statuses.iter().flatten());
                    generated.find(|it| it.name == claim.name)?.resource_claim_name.clone()
                })
                .collect(),
            extended_resource_claim: status
                .and_then(|it| Some(it.extended_resource_claim_status.as_ref()?.resource_claim_name.clone())),
            node: spec.node_name.clone().filter(|node| !node.is_empty()),
            phase: match status.and_then(|status| status.phase.as_deref()) {
                None | Some("Pending") => Phase::Pending,
                Some("Running") => Phase::Running,
                Some("Succeeded") => Phase::Succeeded,
                Some("Failed") => Phase::Failed,
                Some(_) => Phase::Unknown,
            },
            ready: condition("Ready").is_some_and(|ready| ready.status == "True"),
            unschedulable: refused && nominated_node.is_none(),
            nominated_node,
            is_resize_infeasible: size::is_resize_infeasible(status),
            may_be_resized: !is_unchanged && !has_autoscaler,
            earlier_requests: None,
            successor_shape: None,
            created_at: metadata.creation_timestamp.as_ref().map(|time| time.0),
            started_at: status.and_then(|status| status.start_time.as_ref()).map(|time| time.0),
            deleted_at: metadata.deletion_timestamp.as_ref().map(|time| time.0),
            reservations,
            name,
        })
    }

    /// A pod that no API server has seen yet, as it will be once one has.
    pub fn admitted_pod(&mut self, mut pod: core::Pod, admission: &Admission) -> Result<Pod, QuantityError> {
        let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
        let refusal = admission.admit(namespace, pod.spec.get_or_insert_default())?;
        let mut pod = self.pod(&pod)?;
        if let Some(cause) = refusal {
            let unsupported = Some(Unsupported::Refused(cause));
            pod.shape = self.intern(PodShape { unsupported, ..PodShape::clone(&pod.shape) });
        }
        Ok(pod)
    }

    pub fn daemon_set(
        &mut self,
        daemon_set: &apps::DaemonSet,
        admission: &Admission,
    ) -> Result<DaemonSet, QuantityError> {
        let template = daemon_set.spec.template.clone();
        let namespace = daemon_set.metadata.namespace.clone();
        let mut spec = template.spec.unwrap_or_default();
        let written_requests = size::template_requests(&spec)?;
        // Room is kept even for pods that are refused now, since someone is likely to put that right.
        admission.admit(namespace.as_deref().unwrap_or_default(), &mut spec)?;
        let mut shape =
            shape(&ObjectMeta { namespace, ..template.metadata.unwrap_or_default() }, &spec, None)?;
        let name = daemon_set.metadata.name.clone().unwrap_or_default();
        let id = format!("{}/{name}", shape.namespace);
        shape.owner = Some(Owner { kind: "DaemonSet".to_owned(), name });

        let no_execute = ["not-ready", "unreachable"].map(|key| (key, Effect::NoExecute));
        let no_schedule = ["disk-pressure", "memory-pressure", "pid-pressure", "unschedulable"].into_iter();
        let no_schedule =
            no_schedule.chain((spec.host_network == Some(true)).then_some("network-unavailable"));
        let implied = no_execute.into_iter().chain(no_schedule.map(|key| (key, Effect::NoSchedule)));
        shape.tolerations.extend(implied.map(|(key, effect)| Toleration {
            key: Some(format!("node.kubernetes.io/{key}")),
            value: None,
            effect: Some(effect),
        }));
        Ok(DaemonSet { id, shape: self.intern(shape), written_requests })
    }

    pub fn intern(&mut self, shape: PodShape) -> Arc<PodShape> {
        if let Some(known) = self.0.get(&shape) {
            return Arc::clone(known);
        }
        // Sweeping only when the table would grow keeps the cost constant per shape.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|shape| Arc::strong_count(shape) > 1);
            self.0.reserve(self.0.len());
        }
        let shape = Arc::new(shape);
        self.0.insert(Arc::clone(&shape));
        shape
    }
}

fn is_reservation(toleration: &core::Toleration) -> bool {
    toleration.key.as_deref() == Some(taint::RESERVED) && toleration.operator.as_deref() != Some("Exists")
}

fn shape(
    metadata: &ObjectMeta,
    spec: &core::PodSpec,
    status: Option<&core::PodStatus>,
) -> Result<PodShape, QuantityError> {
    let annotated = |key: &str| metadata.annotations.as_ref()?.get(key).map(String::as_str);
    let owners = || metadata.owner_references.iter().flatten();
    let owner = owners().find(|owner| owner.controller == Some(true)).or(owners().next());
    let tolerations = spec.tolerations.iter().flatten().filter(|toleration| !is_reservation(toleration));
    let node_selector = spec.node_selector.iter().flatten();
    let grace_seconds = spec.termination_grace_period_seconds.unwrap_or(30);
    let mut shape = PodShape {
        namespace: metadata.namespace.clone().unwrap_or_else(|| "default".to_owned()),
        labels: metadata.labels.clone().unwrap_or_default(),
        owner: owner.map(|owner| Owner { kind: owner.kind.clone(), name: owner.name.clone() }),
        requests: size::requests(spec, status)?,
        limits: size::limits(spec)?,
        node_selector: node_selector
            .map(|(key, value)| Requirement::equals(key, value).canonical())
            .chain(spec.os.as_ref().map(|os| os_requirement(&os.name)))
            .collect(),
        tolerations: tolerations.map(Toleration::from).collect(),
        host_ports: host_ports(spec),
        node_features: NodeFeatures::used_by(spec),
        resource_claims: spec
            .resource_claims
            .iter()
            .flatten()
            .map(|claim| match &claim.resource_claim_template_name {
                Some(template) => ClaimSource::Template(template.clone()),
                None => ClaimSource::Named(claim.resource_claim_name.clone().unwrap_or_default()),
            })
            .collect(),
        request: annotation::CONSUMES_REQUEST.into_iter().find_map(annotated).map(str::to_owned),
        priority: spec.priority.unwrap_or_default(),
        critical: matches!(
            spec.priority_class_name.as_deref(),
            Some("system-cluster-critical" | "system-node-critical")
        ),
        deletion_cost: annotated(annotation::POD_DELETION_COST)
            .and_then(|cost| cost.parse().ok())
            .unwrap_or_default(),
        protection: protection(annotated(annotation::DO_NOT_DISRUPT)),
        surge: match (annotated(annotation::SURGING_FOR), annotated(annotation::SURGE)) {
            (Some(deployment), _) => Surge::Begun(deployment.to_owned()),
            (None, Some("true")) => Surge::Wanted,
            (None, Some("false")) => Surge::Refused,
            (None, _) => Surge::Unset,
        },
        grace_period: Duration::from_secs(grace_seconds.try_into().unwrap_or_default()),
        ..PodShape::default()
    };
    shape.spreads =
        spec.topology_spread_constraints.iter().flatten().map(|c| Spread::new(c, &shape.labels)).collect();
    if let Some(affinity) = &spec.affinity {
        add_affinity(&mut shape, affinity);
    }
    Ok(shape)
}

/// kube-scheduler ignores `spec.os`, but the kubelet of another system refuses the pod.
fn os_requirement(name: &str) -> Requirement {
    match name {
        // A handwritten Node may lack the label.
        "linux" => Requirement::new(label::OS, Operator::NotIn, ["windows"]),
        other => Requirement::equals(label::OS, other),
    }
}

fn add_affinity(shape: &mut PodShape, affinity: &core::Affinity) {
    // A DaemonSet's pod is pinned to its node by name, which would give each a shape of its own.
    if let Some(node) = affinity.node_affinity.as_ref().filter(|_| !shape.is_owned_by("DaemonSet")) {
        let required = node.required_during_scheduling_ignored_during_execution.iter();
        shape.required_terms =
            required.flat_map(|selector| &selector.node_selector_terms).map(node_term).collect();
        let preferred = node.preferred_during_scheduling_ignored_during_execution.iter().flatten();
        shape.preferred_terms = preferred.map(|term| (term.weight, node_term(&term.preference))).collect();
        shape.preferred_terms.sort_by_key(|(weight, _)| Reverse(*weight));
    }
    if let Some(near) = &affinity.pod_affinity {
        let required = &near.required_during_scheduling_ignored_during_execution;
        shape.affinities =
            pod_terms(shape, required, &near.preferred_during_scheduling_ignored_during_execution);
    }
    if let Some(apart) = &affinity.pod_anti_affinity {
        let required = &apart.required_during_scheduling_ignored_during_execution;
        shape.anti_affinities =
            pod_terms(shape, required, &apart.preferred_during_scheduling_ignored_during_execution);
    }
}

fn pod_terms(
    shape: &PodShape,
    required: &Option<Vec<core::PodAffinityTerm>>,
    preferred: &Option<Vec<core::WeightedPodAffinityTerm>>,
) -> Vec<AffinityTerm> {
    let required = required.iter().flatten().map(|term| (term, None));
    let preferred = preferred.iter().flatten().map(|term| (&term.pod_affinity_term, Some(term.weight)));
    let mut terms: Vec<_> = required
        .chain(preferred)
        .map(|(term, weight)| {
            let mut pods = selector(term.label_selector.as_ref());
            narrow(&mut pods, &term.match_label_keys, Operator::In, &shape.labels);
            narrow(&mut pods, &term.mismatch_label_keys, Operator::NotIn, &shape.labels);
            let mut namespaces = term.namespaces.clone().unwrap_or_default();
            if namespaces.is_empty() && term.namespace_selector.is_none() {
                namespaces.push(shape.namespace.clone());
            }
            AffinityTerm {
                topology_key: label::canonical(&term.topology_key).to_owned(),
                selector: pods,
                namespaces,
                namespace_selector: selector(term.namespace_selector.as_ref()),
                weight,
            }
        })
        .collect();
    terms.sort_by_key(|term| term.weight.map(Reverse));
    terms
}

impl Spread {
    /// `labels` are those of the pod that has the constraint.
    pub fn new(constraint: &core::TopologySpreadConstraint, labels: &Labels) -> Self {
        let mut pods = selector(constraint.label_selector.as_ref());
        narrow(&mut pods, &constraint.match_label_keys, Operator::In, labels);
        Self {
            topology_key: label::canonical(&constraint.topology_key).to_owned(),
            selector: pods,
            max_skew: constraint.max_skew.max(1),
            min_domains: constraint.min_domains,
            required: constraint.when_unsatisfiable != "ScheduleAnyway",
            honors_affinity: constraint.node_affinity_policy.as_deref() != Some("Ignore"),
            honors_taints: constraint.node_taints_policy.as_deref() == Some("Honor"),
        }
    }
}

/// Adds the pod's own value of each key to a selector.
fn narrow(selector: &mut Selector, keys: &Option<Vec<String>>, operator: Operator, labels: &Labels) {
    let Some(requirements) = &mut selector.0 else { return };
    let own =
        keys.iter().flatten().filter_map(|key| Some(Requirement::new(key, operator, [labels.get(key)?])));
    requirements.extend(own);
    requirements.sort();
    requirements.dedup();
}

/// An operator that Kubernetes does not know matches nothing there, and so here.
fn requirement(key: &str, operator: &str, values: &Option<Vec<String>>) -> Requirement {
    match Operator::parse(operator) {
        Some(operator) => Requirement::new(key, operator, values.iter().flatten()),
        None => Requirement::new::<String>(key, Operator::In, []),
    }
}

pub(crate) fn node_term(term: &core::NodeSelectorTerm) -> NodeTerm {
    let on_labels =
        term.match_expressions.iter().flatten().map(|e| requirement(&e.key, &e.operator, &e.values));
    // The only field that a term can match is the node's name.
    let on_name =
        term.match_fields.iter().flatten().map(|e| requirement(label::NODE_NAME, &e.operator, &e.values));
    let all: NodeTerm = on_labels.chain(on_name).map(Requirement::canonical).collect();
    // An empty term matches no node.
    if all.is_empty() { vec![Requirement::new::<String>(label::OS, Operator::In, [])] } else { all }
}

pub fn selector(selector: Option<&LabelSelector>) -> Selector {
    Selector(selector.map(|selector| {
        let equal =
            selector.match_labels.iter().flatten().map(|(key, value)| Requirement::equals(key, value));
        let expressions = selector.match_expressions.iter().flatten();
        equal.chain(expressions.map(|e| requirement(&e.key, &e.operator, &e.values))).collect()
    }))
}

fn host_ports(spec: &core::PodSpec) -> Vec<HostPort> {
    let sidecars = spec.init_containers.iter().flatten().filter(|container| size::is_sidecar(container));
    let ports = spec.containers.iter().chain(sidecars).flat_map(|container| container.ports.iter().flatten());
    ports
        .filter_map(|port| {
            // On the host's network the API server makes each container port a host port.
            let implied = (spec.host_network == Some(true)).then_some(port.container_port);
            Some(HostPort {
                port: port.host_port.filter(|port| *port > 0).or(implied)?,
                ip: port.host_ip.clone().filter(|ip| !matches!(ip.as_str(), "" | "0.0.0.0" | "::")),
                protocol: port.protocol.clone().unwrap_or_else(|| "TCP".to_owned()),
            })
        })
        .collect()
}

fn protection(annotation: Option<&str>) -> Protection {
    match annotation {
        None | Some("false") => Protection::None,
        Some("true") => Protection::Always,
        Some(text) => match parse_duration(text) {
            Ok(duration) if !duration.is_zero() => Protection::For(duration),
            _ => Protection::Invalid(text.to_owned()),
        },
    }
}
