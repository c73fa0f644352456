//! Checks on a pool that hold with or without an API server. Each problem names its field.

use jiff::Timestamp;

use crate::{NodePool, NodeSpec, Operator, Requirement, names::label};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {cause}")]
pub struct Problem {
    pub field: String,
    pub cause: String,
}

impl Problem {
    pub fn new(field: impl Into<String>, cause: impl Into<String>) -> Self {
        Self { field: field.into(), cause: cause.into() }
    }
}

pub fn is_label_value(text: &str) -> bool {
    let inner = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
    let edge = |c: char| c.is_ascii_alphanumeric();
    text.is_empty()
        || (text.len() <= 63 && text.chars().all(inner) && text.starts_with(edge) && text.ends_with(edge))
}

pub fn is_label_key(text: &str) -> bool {
    let is_dns_label = |part: &str| {
        let inner = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        !part.is_empty() && part.chars().all(inner) && !part.starts_with('-') && !part.ends_with('-')
    };
    let (domain_is_valid, name) = match text.split_once('/') {
        Some((domain, name)) => (domain.len() <= 253 && domain.split('.').all(is_dns_label), name),
        None => (true, text),
    };
    domain_is_valid && !name.is_empty() && is_label_value(name)
}

/// Whether only Kubernetes or Tenon may set this label.
pub fn is_restricted(key: &str) -> bool {
    let domain = key.split('/').next().unwrap_or_default();
    key == label::HOSTNAME || (domain.ends_with("karpenter.sh") && key != label::CAPACITY_TYPE)
}

fn key_problem(key: &str) -> Option<String> {
    if !is_label_key(key) {
        return Some(format!("{key:?} is not a valid label key"));
    }
    is_restricted(key).then(|| format!("label {key:?} is restricted"))
}

fn value_problem(value: &str) -> Option<String> {
    (!is_label_value(value)).then(|| format!("{value:?} is not a valid label value"))
}

/// The values of the labels that have only a few. Sizes and zones come and go, so they are not judged.
fn known_values(key: &str) -> Option<&'static [&'static str]> {
    match label::canonical(key) {
        label::ARCH => Some(&["amd64", "arm64"]),
        label::OS => Some(&["linux", "windows"]),
        label::CAPACITY_TYPE => Some(&["on-demand", "spot", "reserved"]),
        _ => None,
    }
}

pub(crate) fn requirement_problem(requirement: &Requirement) -> Option<String> {
    let Requirement { key, operator, values, min_values } = requirement;
    let is_bound = |value: &String| value.parse::<i64>().is_ok_and(|bound| bound >= 0);
    let least = usize::try_from(min_values.unwrap_or(1)).ok().filter(|least| (1..=50).contains(least));
    let cause = match (operator, least) {
        (_, None) => "minValues must be from 1 to 50".to_owned(),
        (Operator::In, _) if values.is_empty() => "operator In needs a value".to_owned(),
        (Operator::In, Some(least)) if values.len() < least => format!("minValues needs {least} values"),
        (Operator::In, Some(least))
            if let Some(known) = known_values(key)
                && values.iter().filter(|value| known.contains(&value.as_str())).count() < least =>
        {
            format!("{key} needs at least {least} of the values {}", known.join(", "))
        }
        _ if operator.is_comparison() && !(values.len() == 1 && values.iter().all(is_bound)) => {
            format!("operator {operator:?} needs exactly one integer, 0 or more")
        }
        _ => return key_problem(key).or_else(|| values.iter().find_map(|value| value_problem(value))),
    };
    Some(cause)
}

fn taint_problems(spec: &NodeSpec, report: &mut impl FnMut(String, Option<String>)) {
    let lists = [("taints", spec.taints()), ("startupTaints", spec.startup_taints())];
    let mut seen = Vec::new();
    for (list, taints) in lists {
        for (index, taint) in taints.iter().enumerate() {
            let cause = if !is_label_key(&taint.key) {
                Some(format!("{:?} is not a valid taint key", taint.key))
            } else if seen.iter().any(|earlier| taint.same_slot(earlier)) {
                Some(format!("key {:?} with effect {:?} is listed twice", taint.key, taint.effect))
            } else {
                value_problem(&taint.value)
            };
            report(format!("spec.template.spec.{list}[{index}]"), cause);
            seen.push(taint.clone());
        }
    }
}

impl NodePool {
    /// All that is wrong with the pool on any cloud.
    pub fn problems(&self) -> Vec<Problem> {
        let budgets = self.spec.disruption.budgets.iter().enumerate().filter_map(|(index, budget)| {
            let error = budget.allowance(1).err().or(budget.is_active(Timestamp::UNIX_EPOCH).err())?;
            Some(Problem::new(format!("spec.disruption.budgets[{index}]"), error.to_string()))
        });
        self.launch_problems().into_iter().chain(budgets).collect()
    }

    /// The problems that keep the pool from launching. A bad budget stops only disruption.
    pub fn launch_problems(&self) -> Vec<Problem> {
        let mut problems = Vec::new();
        let mut report = |field: String, cause: Option<String>| {
            problems.extend(cause.map(|cause| Problem { field, cause }));
        };
        let template = &self.spec.template;

        report("metadata.name".into(), value_problem(self.name()));
        report("spec.template.spec.nodeClassRef.name".into(), value_problem(&self.class().name));
        for (key, value) in template.metadata.labels.iter().flatten() {
            let contradicted =
                template.spec.requirements.iter().find(|r| r.key == *key && !r.allows(Some(value)));
            let conflict =
                || contradicted.map(|requirement| format!("{value:?} fails the requirement {requirement}"));
            let cause = key_problem(key).or_else(|| value_problem(value)).or_else(conflict);
            report(format!("spec.template.metadata.labels.{key}"), cause);
        }
        for key in template.metadata.annotations.iter().flat_map(|annotations| annotations.keys()) {
            let cause = (!is_label_key(&key.to_lowercase())).then(|| format!("{key:?} is not a valid key"));
            report("spec.template.metadata.annotations".into(), cause);
        }
        for (index, requirement) in template.spec.requirements.iter().enumerate() {
            report(format!("spec.template.spec.requirements[{index}]"), requirement_problem(requirement));
        }
        taint_problems(&template.spec, &mut report);
        for (name, limit) in &self.spec.limits {
            report(
                format!("spec.limits.{name}"),
                limit.is_negative().then(|| format!("{limit} is negative")),
            );
        }
        let bad_weight = self.spec.weight.filter(|weight| !(1..=100).contains(weight));
        report("spec.weight".into(), bad_weight.map(|weight| format!("{weight} is not from 1 to 100")));

        problems
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_problem_names_its_field() {
        let pool: NodePool = serde_json::from_value(json!({
            "metadata": {"name": "p"},
            "spec": {
                "template": {
                    "metadata": {"labels": {"bad key": "x", "team": "a", "fine": "y"}},
                    "spec": {
                        "nodeClassRef": {"group": "g", "kind": "K", "name": "n"},
                        "requirements": [
                            {"key": "team", "operator": "In", "values": ["b"]},
                            {"key": "size", "operator": "Gt", "values": ["big"]},
                            {"key": "karpenter.sh/nodepool", "operator": "Exists"},
                        ],
                        "taints": [{"key": "a", "effect": "NoSchedule"}],
                        "startupTaints": [{"key": "a", "value": "other", "effect": "NoSchedule"}],
                    },
                },
                "limits": {"cpu": -1},
                "disruption": {"budgets": [{"nodes": "1"}, {"schedule": "99 * * * *", "duration": "1h"}]},
            },
        }))
        .unwrap();
        let fields: Vec<_> = pool.problems().into_iter().map(|problem| problem.field).collect();
        assert_eq!(
            fields,
            [
                "spec.template.metadata.labels.bad key",
                "spec.template.metadata.labels.team",
                "spec.template.spec.requirements[1]",
                "spec.template.spec.requirements[2]",
                "spec.template.spec.startupTaints[0]",
                "spec.limits.cpu",
                "spec.disruption.budgets[1]",
            ]
        );
    }
}
