//! `NodeOverlay`: what the operator knows about sizes and the cloud does not say.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Conditions, Operator, Requirement, ResourceList,
    names::{label, resource},
    requirement, schema,
    validation::{Problem, requirement_problem},
};

const FIXED_RESOURCES: [&str; 4] =
    [resource::CPU, resource::MEMORY, resource::PODS, resource::EPHEMERAL_STORAGE];

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "karpenter.sh",
    version = "v1alpha1",
    kind = "NodeOverlay",
    doc = "A change to the price or the extended resources of the sizes that it selects.",
    category = "karpenter",
    shortname = "overlays",
    status = "NodeOverlayStatus",
    derive = "PartialEq",
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Ready")].status"#
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Weight", type_ = "integer", priority = "1", json_path = ".spec.weight")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = spec_rules()))]
pub struct NodeOverlaySpec {
    /// The labels of the offerings that the overlay applies to, their pool's included. Empty is all.
    #[schemars(length(max = 100), extend("x-kubernetes-validations" = requirement::list_rules()))]
    pub requirements: Vec<Requirement>,
    /// The price in USD an hour, in place of the cloud's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = r"^\d+(\.\d+)?$"))]
    pub price: Option<String>,
    /// A signed change to the cloud's price: USD an hour, such as `+0.05`, or a share, such as `-30%`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = r"^([+-]\d*\.?\d+|\+\d*\.?\d+%|-(\d{1,2}(\.\d+)?|100)%)$"))]
    pub price_adjustment: Option<String>,
    /// Extended resources that the nodes will advertise.
    #[serde(default, skip_serializing_if = "ResourceList::is_empty")]
    pub capacity: ResourceList,
    /// Where overlays set the same thing, the heaviest wins. Unset is 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 10000))]
    pub weight: Option<i32>,
}

fn spec_rules() -> serde_json::Value {
    schema::rules(&[
        ("!has(self.price) || !has(self.priceAdjustment)", "cannot set both 'price' and 'priceAdjustment'"),
        (
            "self.requirements.all(x, x.operator != 'NotIn' || (has(x.values) && x.values.size() != 0))",
            "requirements with operator 'NotIn' must have a value defined",
        ),
        ("self.requirements.all(x, !has(x.minValues))", "requirements cannot have 'minValues'"),
        (
            "!has(self.capacity) || !['cpu', 'memory', 'pods', 'ephemeral-storage'].exists(x, x in self.capacity)",
            "'capacity' cannot set cpu, memory, pods or ephemeral-storage",
        ),
    ])
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeOverlayStatus {
    /// `ValidationSucceeded` and `Ready`. An overlay that is not valid has no effect.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PriceChange {
    Set(f64),
    Add(f64),
    Percent(f64),
}

impl PriceChange {
    /// An unknown price stays unknown, unless it is set outright.
    pub fn apply(self, price: Option<f64>) -> Option<f64> {
        let changed = match self {
            Self::Set(price) => price,
            Self::Add(amount) => price? + amount,
            Self::Percent(percent) => price? * (1.0 + percent / 100.0),
        };
        Some(changed.max(0.0))
    }
}

impl NodeOverlay {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    /// Checks the overlay, which may have been stored under a laxer CRD, and reads its price.
    pub fn validate(&self) -> Result<Option<PriceChange>, Problem> {
        let spec = &self.spec;
        for (index, requirement) in spec.requirements.iter().enumerate() {
            let cause = match requirement.operator {
                Operator::NotIn if requirement.values.is_empty() => {
                    Some("operator NotIn needs a value".into())
                }
                _ if requirement.key == label::NODE_POOL => None,
                _ => requirement_problem(requirement),
            };
            if let Some(cause) = cause {
                return Err(Problem::new(format!("spec.requirements[{index}]"), cause));
            }
        }
        for (name, amount) in &spec.capacity {
            let field = format!("spec.capacity.{name}");
            if FIXED_RESOURCES.contains(&name.as_str()) || name == resource::NODES {
                return Err(Problem::new(field, "only extended resources can be set"));
            }
            if amount.is_negative() {
                return Err(Problem::new(field, "must be 0 or more"));
            }
        }
        // The bound keeps sums of prices finite.
        let number = |text: &str| text.parse::<f64>().ok().filter(|number| number.abs() < 1e9);
        match (&spec.price, &spec.price_adjustment) {
            (None, None) => Ok(None),
            (Some(_), Some(_)) => Err(Problem::new("spec.price", "cannot be set with priceAdjustment")),
            (Some(price), None) => number(price)
                .filter(|price| *price >= 0.0)
                .map(|price| Some(PriceChange::Set(price)))
                .ok_or_else(|| Problem::new("spec.price", format!("{price:?} is not a price"))),
            (None, Some(text)) => {
                let change = match text.strip_suffix('%') {
                    Some(percent) => number(percent).filter(|n| *n >= -100.0).map(PriceChange::Percent),
                    None => number(text).map(PriceChange::Add),
                };
                change.filter(|_| text.starts_with(['+', '-'])).map(Some).ok_or_else(|| {
                    let cause = format!("{text:?} is not a signed amount, or a percentage from -100%");
                    Problem::new("spec.priceAdjustment", cause)
                })
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_adjustment_needs_a_sign_and_never_takes_a_price_below_zero() {
        let adjusted = |text: &str, price| {
            let spec = NodeOverlaySpec { price_adjustment: Some(text.into()), ..NodeOverlaySpec::default() };
            NodeOverlay::new("o", spec).validate().ok().map(|change| change.unwrap().apply(price))
        };
        for (text, price) in [("+0.5", 2.5), ("-25%", 1.5), ("+50%", 3.0), ("-100%", 0.0), ("-3", 0.0)] {
            assert_eq!(adjusted(text, Some(2.0)), Some(Some(price)), "{text}");
        }
        assert_eq!(adjusted("-25%", None), Some(None));
        for text in ["5", "10%", "-101%", "+inf", "+NaN", "-", "+1e300"] {
            assert_eq!(adjusted(text, Some(2.0)), None, "{text}");
        }
    }
}
