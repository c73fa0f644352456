//! What the API server's admission plugins do to a new pod: LimitRanger, RuntimeClass and Priority.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::{
        core::v1::{Container, LimitRange, LimitRangeItem, PodSpec},
        node::v1::{RuntimeClass, Scheduling},
        scheduling::v1::PriorityClass,
    },
    apimachinery::pkg::api::resource::Quantity as RawQuantity,
};
use tenon_api::{Quantity, QuantityError, Resources};

use super::size;

type Amounts = BTreeMap<String, RawQuantity>;
/// Why a pod is refused, if it is.
type Verdict = Result<Option<String>, QuantityError>;

/// The PriorityClasses that every cluster has.
const SYSTEM_PRIORITIES: [(&str, i32); 2] =
    [("system-cluster-critical", 2_000_000_000), ("system-node-critical", 2_000_001_000)];

#[derive(Clone, Debug, Default)]
pub struct Admission {
    /// By namespace, then by name.
    limit_ranges: BTreeMap<String, BTreeMap<String, Vec<LimitRangeItem>>>,
    runtime_classes: BTreeMap<String, Runtime>,
    priorities: BTreeMap<String, i32>,
    default_priority: Option<i32>,
}

#[derive(Clone, Debug)]
struct Runtime {
    overhead: Option<Amounts>,
    scheduling: Scheduling,
}

/// Adds the entries of `defaults` that `amounts` lacks.
fn fill(amounts: &mut Option<Amounts>, defaults: Option<&Amounts>) {
    for (name, amount) in defaults.into_iter().flatten() {
        amounts.get_or_insert_default().entry(name.clone()).or_insert_with(|| amount.clone());
    }
}

fn containers(spec: &mut PodSpec) -> impl Iterator<Item = &mut Container> {
    spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten())
}

impl Admission {
    /// `None` removes the object, here and below.
    pub fn set_limit_range(&mut self, id: &str, range: Option<LimitRange>) -> Result<(), QuantityError> {
        let (namespace, name) = id.split_once('/').unwrap_or_default();
        let Some(range) = range else {
            self.limit_ranges.get_mut(namespace).map(|ranges| ranges.remove(name));
            self.limit_ranges.retain(|_, ranges| !ranges.is_empty());
            return Ok(());
        };
        let mut items = range.spec.map(|spec| spec.limits).unwrap_or_default();
        for item in &mut items {
            for amounts in [&item.min, &item.max, &item.default, &item.default_request] {
                Resources::parse(amounts.as_ref())?;
            }
            // The API server's own defaults for a LimitRange.
            fill(&mut item.default, item.max.as_ref());
            fill(&mut item.default_request, item.default.as_ref());
            fill(&mut item.default_request, item.min.as_ref());
        }
        self.limit_ranges.entry(namespace.to_owned()).or_default().insert(name.to_owned(), items);
        Ok(())
    }

    pub fn set_runtime_class(
        &mut self,
        name: &str,
        class: Option<RuntimeClass>,
    ) -> Result<(), QuantityError> {
        let Some(class) = class else {
            self.runtime_classes.remove(name);
            return Ok(());
        };
        let overhead = class.overhead.and_then(|overhead| overhead.pod_fixed);
        Resources::parse(overhead.as_ref())?;
        self.runtime_classes
            .insert(name.to_owned(), Runtime { overhead, scheduling: class.scheduling.unwrap_or_default() });
        Ok(())
    }

    pub fn add_priority_class(&mut self, class: PriorityClass) {
        let value = class.value.unwrap_or_default();
        self.priorities.insert(class.metadata.name.unwrap_or_default(), value);
        if class.global_default == Some(true) {
            self.default_priority = Some(self.default_priority.map_or(value, |other| other.min(value)));
        }
    }

    fn priority(&self, class: &str) -> Option<i32> {
        let built_in = SYSTEM_PRIORITIES.iter().find(|(name, _)| *name == class).map(|(_, value)| value);
        self.priorities.get(class).or(built_in).copied()
    }

    /// The kind and name of each class that the pod names, and that is not known.
    pub fn unknown_classes(&self, spec: &PodSpec) -> impl Iterator<Item = String> + use<> {
        let runtime =
            spec.runtime_class_name.as_ref().filter(|name| !self.runtime_classes.contains_key(*name));
        let priority = spec
            .priority_class_name
            .as_ref()
            .filter(|name| spec.priority.is_none() && self.priority(name).is_none());
        let named = |kind, name: Option<&String>| {
            name.filter(|name| !name.is_empty()).map(|name| format!("{kind} {name}"))
        };
        named("RuntimeClass", runtime).into_iter().chain(named("PriorityClass", priority))
    }

    /// Changes the spec as creating the pod would. Returns why the pod would be refused, if it would.
    pub fn admit(&self, namespace: &str, spec: &mut PodSpec) -> Verdict {
        spec.priority = spec.priority.or(match spec.priority_class_name.as_deref() {
            None | Some("") => self.default_priority,
            Some(class) => self.priority(class),
        });
        // LimitRanger runs first, so it does not see a RuntimeClass's overhead.
        let by_ranges = self.apply_limit_ranges(namespace, spec)?;
        let by_runtime = self.apply_runtime_class(spec);
        Ok(by_ranges.or(by_runtime))
    }

    fn apply_limit_ranges(&self, namespace: &str, spec: &mut PodSpec) -> Verdict {
        let Some(ranges) = self.limit_ranges.get(namespace) else { return Ok(None) };
        let items = |kind: &'static str| {
            let all = ranges.iter().flat_map(|(name, items)| items.iter().map(move |item| (name, item)));
            all.filter(move |(_, item)| item.type_ == kind)
        };
        let mut refusal = None;
        for container in containers(spec) {
            let resources = container.resources.get_or_insert_default();
            // A container's own limit stands in for its request before any default does.
            fill(&mut resources.requests, resources.limits.as_ref());
            for (_, item) in items("Container") {
                fill(&mut resources.limits, item.default.as_ref());
                fill(&mut resources.requests, item.default_request.as_ref());
            }
            let requests = Resources::parse(resources.requests.as_ref())?;
            let limits = Resources::parse(resources.limits.as_ref())?;
            for (range, item) in items("Container") {
                let cause = breach(item, &requests, &limits)?;
                refusal = refusal.or(cause
                    .map(|cause| format!("under LimitRange {range}, container {} {cause}", container.name)));
            }
        }
        for (range, item) in items("Pod") {
            let cause = breach(item, &size::requests(spec, None)?, &size::limits(spec)?)?;
            refusal = refusal.or(cause.map(|cause| format!("under LimitRange {range}, the pod {cause}")));
        }
        Ok(refusal)
    }

    fn apply_runtime_class(&self, spec: &mut PodSpec) -> Option<String> {
        let (name, runtime) = self.runtime_classes.get_key_value(spec.runtime_class_name.as_ref()?)?;
        fill(&mut spec.overhead, runtime.overhead.as_ref());
        for toleration in runtime.scheduling.tolerations.iter().flatten() {
            spec.tolerations.get_or_insert_default().push(toleration.clone());
        }
        for (key, value) in runtime.scheduling.node_selector.iter().flatten() {
            let own = spec
                .node_selector
                .get_or_insert_default()
                .entry(key.clone())
                .or_insert_with(|| value.clone());
            if own != value {
                return Some(format!("it selects {key}={own}, and RuntimeClass {name} selects {value}"));
            }
        }
        None
    }
}

/// How these requests and limits break one item of a LimitRange.
fn breach(item: &LimitRangeItem, requests: &Resources, limits: &Resources) -> Verdict {
    let shown = Quantity::of;
    for (name, least) in Resources::parse(item.min.as_ref())?.iter() {
        if requests.get(name) < least {
            return Ok(Some(format!("requests less {name} than the minimum of {}", shown(name, least))));
        }
    }
    for (name, most) in Resources::parse(item.max.as_ref())?.iter() {
        if !(1..=most).contains(&limits.get(name)) || requests.get(name) > most {
            return Ok(Some(format!(
                "needs a limit and a request of at most {} of {name}",
                shown(name, most)
            )));
        }
    }
    for (name, ratio) in item.max_limit_request_ratio.iter().flatten() {
        // CPU is the resource whose amounts are in thousandths.
        let thousandths = i128::from(ratio.0.parse::<Quantity>()?.amount("cpu"));
        let (limit, request) = (i128::from(limits.get(name)), i128::from(requests.get(name)));
        if limit == 0 || limit * 1000 > request * thousandths {
            return Ok(Some(format!("needs a limit on {name} of at most {} times its request", ratio.0)));
        }
    }
    let exceeded =
        limits.iter().find(|(name, limit)| item.type_ == "Container" && requests.get(name) > *limit);
    Ok(exceeded.map(|(name, limit)| format!("requests more {name} than its limit of {}", shown(name, limit))))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    /// The millicores that the pod ends up with, or `None` if it is refused.
    fn cpu_under(item: Value, resources: Value) -> Option<i64> {
        let mut admission = Admission::default();
        admission
            .set_limit_range("shop/range", from_value(json!({"spec": {"limits": [item]}})).unwrap())
            .unwrap();
        let mut spec = from_value(json!({"containers": [{"name": "c", "resources": resources}]})).unwrap();
        assert_eq!(admission.admit("other", &mut PodSpec::clone(&spec)).unwrap(), None);
        admission
            .admit("shop", &mut spec)
            .unwrap()
            .is_none()
            .then(|| size::requests(&spec, None).unwrap().cpu)
    }

    #[test]
    fn a_limit_range_gives_defaults_and_refuses_what_is_outside_it() {
        let cpu = |amount: &str| json!({"cpu": amount});
        let container = |field: &str, amount: &str| json!({"type": "Container", field: cpu(amount)});
        for (item, resources, expected) in [
            (container("defaultRequest", "1"), json!({}), Some(1000)),
            (container("default", "2"), json!({}), Some(2000)),
            (container("max", "3"), json!({}), Some(3000)),
            (container("min", "250m"), json!({}), Some(250)),
            (container("defaultRequest", "1"), json!({"limits": cpu("4")}), Some(4000)),
            (container("default", "2"), json!({"requests": cpu("1")}), Some(1000)),
            (container("default", "2"), json!({"requests": cpu("3")}), None),
            (container("min", "2"), json!({"requests": cpu("1")}), None),
            (container("max", "2"), json!({"limits": cpu("3")}), None),
            (
                container("maxLimitRequestRatio", "1.5"),
                json!({"requests": cpu("2"), "limits": cpu("3")}),
                Some(2000),
            ),
            (
                container("maxLimitRequestRatio", "1.5"),
                json!({"requests": cpu("1"), "limits": cpu("3")}),
                None,
            ),
            (json!({"type": "Pod", "max": cpu("2")}), json!({}), None),
            (json!({"type": "Pod", "max": cpu("2")}), json!({"limits": cpu("1")}), Some(1000)),
        ] {
            assert_eq!(cpu_under(item.clone(), resources.clone()), expected, "{item} {resources}");
        }
    }

    #[test]
    fn classes_add_overhead_placement_and_priority() {
        let mut admission = Admission::default();
        let scheduling = json!({"nodeSelector": {"vm": "kata"}, "tolerations": [{"key": "kata"}]});
        let class =
            json!({"handler": "h", "overhead": {"podFixed": {"cpu": "250m"}}, "scheduling": scheduling});
        admission.set_runtime_class("kata", from_value(class).unwrap()).unwrap();
        admission.add_priority_class(
            from_value(json!({"metadata": {"name": "low"}, "value": -5, "globalDefault": true})).unwrap(),
        );
        let admitted = |mut spec: Value| {
            spec["containers"] = json!([]);
            let mut spec = from_value(spec).unwrap();
            admission.admit("shop", &mut spec).unwrap().map_or(Ok(spec), Err)
        };
        let spec = admitted(json!({"runtimeClassName": "kata"})).unwrap();
        assert_eq!((size::requests(&spec, None).unwrap().cpu, spec.priority), (250, Some(-5)));
        assert_eq!((&*spec.node_selector.unwrap()["vm"], spec.tolerations.unwrap().len()), ("kata", 1));
        assert!(admitted(json!({"runtimeClassName": "kata", "nodeSelector": {"vm": "no"}})).is_err());
        assert_eq!(
            admitted(json!({"priorityClassName": "system-node-critical"})).unwrap().priority,
            Some(2_000_001_000)
        );
        let spec = admitted(json!({"priorityClassName": "a", "runtimeClassName": "b"})).unwrap();
        assert_eq!(
            admission.unknown_classes(&spec).collect::<Vec<_>>(),
            ["RuntimeClass b", "PriorityClass a"]
        );
    }
}
