//! From one of Karpenter's NodePools to a copy with a new name and Tenon's class kind.

use serde_json::{Value, json};
use tenon_api::{NodePool, validation::is_label_value};
use tenon_azure::{CLASS_KIND, labels};
use tenon_report::input::{FieldError, normalize, parse};

use super::{Converted, metadata, selectors::OLD_CLASS_LABEL};

pub fn is_tenons(pool: &Value) -> bool {
    let class = &pool["spec"]["template"]["spec"]["nodeClassRef"];
    class["group"] == CLASS_KIND.group && class["kind"] == CLASS_KIND.kind
}

pub fn convert(mut old: Value, suffix: &str, unknown: &mut Vec<FieldError>) -> Result<Converted, FieldError> {
    normalize(&mut old);
    let pool: NodePool = parse(old.clone(), unknown)?;
    // Serde also reads a struct from an array. The edits below index by key, and would panic on one.
    if !old.pointer("/spec/template/spec").is_some_and(Value::is_object) {
        return Err(FieldError::new("spec.template.spec", "must be an object, as must its parents"));
    }
    let name = format!("{}{suffix}", pool.name());
    let refusal = if pool.class().kind != "AKSNodeClass" {
        Some((
            "spec.template.spec.nodeClassRef",
            format!("not converted: Tenon has no class like {}", pool.class().kind),
        ))
    } else if !is_label_value(&name) {
        Some((
            "metadata.name",
            format!(
                "not converted: {name} is not a label value of at most 63 characters; choose another --suffix"
            ),
        ))
    } else {
        None
    };
    if let Some((field, message)) = refusal {
        return Ok(Converted { manifest: None, findings: vec![(field.to_owned(), message)] });
    }

    let in_spec = unknown.iter().map(FieldError::field_name).filter(|field| field.starts_with("spec."));
    let mut findings: Vec<_> =
        in_spec.map(|field| (field, "copied, but Tenon does not act on it".to_owned())).collect();
    let problems = pool.problems().into_iter().chain(labels::pool_problems(&pool));
    findings.extend(
        problems.map(|problem| (problem.field, format!("the new pool will not be Ready: {}", problem.cause))),
    );

    // Editing the original keeps what its author wrote, and leaves out the defaults that they left out.
    let mut spec = old["spec"].take();
    let template = &mut spec["template"];
    template["spec"]["nodeClassRef"] =
        json!({"group": CLASS_KIND.group, "kind": CLASS_KIND.kind, "name": pool.class().name});
    let requirements = pool.spec.template.spec.requirements.iter().enumerate();
    for (index, requirement) in requirements.rev() {
        let message = match requirement.key.as_str() {
            OLD_CLASS_LABEL => {
                template["spec"]["requirements"].as_array_mut().map(|all| all.remove(index));
                "dropped: Tenon's nodes do not have this label"
            }
            labels::ULTRA_SSD if !requirement.allows(Some("false")) => {
                "set ultraSSDEnabled in the class, or no size will match"
            }
            labels::FIPS if !requirement.allows(None) => {
                "Tenon's nodes do not have this label, so no size will match"
            }
            _ => continue,
        };
        findings.push((
            format!("spec.template.spec.requirements[{index}]"),
            format!("{}: {message}", requirement.key),
        ));
    }
    if let Some(replicas) = pool.spec.replicas.filter(|replicas| *replicas > 0) {
        spec["replicas"] = 0.into();
        let message = format!(
            "set to 0, so that applying it buys nothing; scale it up to {replicas} as you scale the old pool down"
        );
        findings.push(("spec.replicas".to_owned(), message));
    }
    let manifest = json!({"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": metadata(&old, &name), "spec": spec});
    Ok(Converted { manifest: Some(manifest), findings })
}
