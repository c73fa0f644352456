//! Users' objects, rewritten as the few plain ones that the simulator's models read.
//!
//! Those know one namespace, one container, and selectors on one label. The workloads are fixed for a run, so each
//! selector is resolved here, and the workloads that it selects get a label of their own for it.

use std::{cmp::Ordering, collections::BTreeMap};

use serde_json::{Value, json};
use tenon_api::{
    Labels, Operator, Requirement, ToleratedValue, Toleration,
    names::{annotation, label},
};
use tenon_planner::{
    Pod, PodShape, Snapshot,
    pod::{AffinityTerm, NodeTerm, Protection, Surge},
};

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

pub(super) fn workload_name(index: usize) -> String {
    format!("w{index}")
}

struct Rewriter<'a> {
    snapshot: &'a Snapshot,
    /// Those of the workloads, and then those of the DaemonSets.
    shapes: Vec<&'a PodShape>,
    /// The label for each set of those that some selector selects.
    sets: BTreeMap<Vec<usize>, String>,
    /// The labels that every new node has with one value. The simulator's nodes may lack them.
    constant: Labels,
}

/// `pods` has a pod of each workload. `budgets` has the `maxUnavailable` and `minAvailable` of each PodDisruptionBudget.
pub(super) fn rewrite(
    snapshot: &Snapshot,
    pods: &[&Pod],
    budgets: &BTreeMap<String, [Value; 2]>,
) -> Vec<Value> {
    let shapes = pods.iter().map(|pod| &*pod.shape).chain(snapshot.daemon_sets.iter().map(|set| &*set.shape));
    let mut sizes = snapshot.pools.iter().flat_map(|pool| pool.catalog.instance_types());
    let mut constant = sizes.next().map(|size| size.labels.clone()).unwrap_or_default();
    sizes.for_each(|size| constant.retain(|key, value| size.labels.get(key) == Some(value)));
    let mut rewriter = Rewriter { snapshot, shapes: shapes.collect(), sets: BTreeMap::new(), constant };
    let mut templates: Vec<_> =
        rewriter.shapes.clone().into_iter().map(|shape| rewriter.template(shape)).collect();
    for (members, key) in &rewriter.sets {
        members.iter().for_each(|at| templates[*at]["metadata"]["labels"][key] = "true".into());
    }

    let mut objects = Vec::new();
    for (at, mut template) in templates.into_iter().enumerate() {
        let name = workload_name(at);
        template["metadata"]["labels"]["app"] = name.as_str().into();
        let selector = json!({"matchLabels": {"app": name}});
        let mut object = json!({"kind": "DaemonSet", "metadata": {"name": name, "namespace": "default"}, "spec": {"selector": selector, "template": template}});
        if let Some(pod) = pods.get(at) {
            let volumes = snapshot.storage.resolve(pod).unwrap_or_default();
            let is_stateful = pod.shape.is_owned_by("StatefulSet");
            (object["kind"], object["spec"]["replicas"]) =
                (if is_stateful { "StatefulSet" } else { "Deployment" }.into(), 0.into());
            if is_stateful && !volumes.attachments.is_empty() {
                let is_premium = snapshot
                    .disk_types
                    .iter()
                    .any(|known| volumes.disk_types.iter().any(|own| own.eq_ignore_ascii_case(known.name)));
                let claim = json!({"storageClassName": if is_premium { "managed-premium" } else { "managed-csi" }, "accessModes": ["ReadWriteOnce"]});
                object["spec"]["volumeClaimTemplates"] =
                    json!([{"metadata": {"name": "data"}, "spec": claim}]);
            }
            let budget = snapshot.pod_budgets.iter().find(|budget| budget.covers(pod));
            if let Some([most, least]) =
                budget.and_then(|it| budgets.get(&format!("{}/{}", it.namespace, it.name)))
            {
                let spec = json!({"selector": selector, "maxUnavailable": most, "minAvailable": least});
                objects.push(
                    json!({"kind": "PodDisruptionBudget", "metadata": object["metadata"], "spec": spec}),
                );
            }
        }
        objects.push(object);
    }
    objects
}

fn toleration(toleration: &Toleration) -> Option<Value> {
    let (operator, value) = match &toleration.value {
        None => ("Exists", String::new()),
        Some(ToleratedValue::Equal(value)) => ("Equal", value.clone()),
        Some(ToleratedValue::Compared(order, number)) => {
            (if *order == Ordering::Greater { "Gt" } else { "Lt" }, number.to_string())
        }
        Some(ToleratedValue::Nothing) => return None,
    };
    let (key, effect) =
        (toleration.key.as_deref().unwrap_or_default(), toleration.effect.map_or("", |it| it.as_str()));
    Some(json!({"key": key, "operator": operator, "value": value, "effect": effect}))
}

impl Rewriter<'_> {
    fn pods_that(&mut self, selects: impl Fn(&PodShape) -> bool, topology_key: &str) -> Value {
        let members = (0..self.shapes.len()).filter(|at| selects(self.shapes[*at])).collect();
        let next = format!("set-{}", self.sets.len());
        let key = self.sets.entry(members).or_insert(next);
        json!({"topologyKey": topology_key, "labelSelector": {"matchLabels": {key.as_str(): "true"}}})
    }

    fn node_term<'r>(&self, requirements: impl Iterator<Item = &'r Requirement>) -> Value {
        let open =
            requirements.filter(|it| self.constant.get(&it.key).is_none_or(|value| !it.allows(Some(value))));
        let mut all: Vec<_> =
            open.map(|it| json!({"key": it.key, "operator": it.operator, "values": it.values})).collect();
        // An empty term would match no node.
        all.push(json!({"key": label::HOSTNAME, "operator": Operator::Exists, "values": []}));
        json!({"matchExpressions": all})
    }

    fn pod_affinity(&mut self, terms: &[AffinityTerm]) -> Value {
        let (namespaces, mut required, mut preferred) = (&self.snapshot.namespaces, Vec::new(), Vec::new());
        for term in terms {
            let rewritten = self.pods_that(|other| term.selects(other, namespaces), &term.topology_key);
            match term.weight {
                Some(weight) => preferred.push(json!({"weight": weight, "podAffinityTerm": rewritten})),
                None => required.push(rewritten),
            }
        }
        json!({REQUIRED: required, PREFERRED: preferred})
    }

    fn template(&mut self, shape: &PodShape) -> Value {
        let mut requests = shape.requests.to_list();
        requests.remove(tenon_api::names::resource::PODS);
        let (any, mut spreads) = ([NodeTerm::new()], Vec::new());
        let terms = if shape.required_terms.is_empty() { &any[..] } else { &shape.required_terms };
        let terms: Vec<_> =
            terms.iter().map(|term| self.node_term(shape.node_selector.iter().chain(term))).collect();
        let preferred = shape
            .preferred_terms
            .iter()
            .map(|(weight, term)| json!({"weight": weight, "preference": self.node_term(term.iter())}));
        let of_nodes =
            json!({REQUIRED: {"nodeSelectorTerms": terms}, PREFERRED: preferred.collect::<Vec<_>>()});
        let mut apart = self.pod_affinity(&shape.anti_affinities);
        for port in &shape.host_ports {
            let term = self.pods_that(
                |other| other.host_ports.iter().any(|own| own.clashes_with(port)),
                label::HOSTNAME,
            );
            apart[REQUIRED].as_array_mut().into_iter().for_each(|terms| terms.push(term.clone()));
        }
        for spread in &shape.spreads {
            let mut term = self.pods_that(
                |other| other.namespace == shape.namespace && spread.selector.matches(&other.labels),
                &spread.topology_key,
            );
            (term["maxSkew"], term["whenUnsatisfiable"]) = (
                spread.max_skew.max(1).into(),
                if spread.required { "DoNotSchedule" } else { "ScheduleAnyway" }.into(),
            );
            spreads.push(term);
        }
        let mut annotations = json!({});
        match &shape.protection {
            Protection::Always => annotations[annotation::DO_NOT_DISRUPT] = "true".into(),
            Protection::For(time) => {
                annotations[annotation::DO_NOT_DISRUPT] = format!("{}s", time.as_secs()).into()
            }
            Protection::None | Protection::Invalid(_) => {}
        }
        if matches!(shape.surge, Surge::Wanted | Surge::Refused) {
            annotations[annotation::SURGE] = (shape.surge == Surge::Wanted).to_string().into();
        }
        json!({
            "metadata": {"labels": {}, "annotations": annotations},
            "spec": {
                "containers": [{"name": "main", "image": "app", "resources": {"requests": requests}}],
                "priority": shape.priority,
                "terminationGracePeriodSeconds": shape.grace_period.as_secs().min(86_400),
                "tolerations": shape.tolerations.iter().filter_map(toleration).collect::<Vec<_>>(),
                "affinity": {"nodeAffinity": of_nodes, "podAffinity": self.pod_affinity(&shape.affinities), "podAntiAffinity": apart},
                "topologySpreadConstraints": spreads,
            },
        })
    }
}
