//! One constraint on a node's labels.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Labels,
    names::{self, label},
    schema,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Gt,
    Lt,
    Gte,
    Lte,
}

impl Operator {
    pub fn parse(text: &str) -> Option<Self> {
        serde_json::from_value(text.into()).ok()
    }

    pub fn is_comparison(self) -> bool {
        matches!(self, Self::Gt | Self::Lt | Self::Gte | Self::Lte)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Requirement {
    /// The label that the requirement is about.
    #[schemars(length(max = 316), regex(pattern = schema::LABEL_KEY), extend("x-kubernetes-validations" = key_rules()))]
    pub key: String,
    /// How the label relates to the values.
    pub operator: Operator,
    /// A set for In and NotIn; one integer for Gt, Lt, Gte and Lte.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "atomic"))]
    pub values: Vec<String>,
    /// The least number of distinct values of this label among a claim's instance types.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 50))]
    pub min_values: Option<i32>,
}

fn key_rules() -> serde_json::Value {
    schema::rules(&[
        (
            "self in ['karpenter.sh/capacity-type', 'karpenter.sh/nodepool'] || !self.find('^([^/]+)').endsWith('karpenter.sh')",
            "label domain \"karpenter.sh\" is restricted",
        ),
        ("self != 'kubernetes.io/hostname'", "label \"kubernetes.io/hostname\" is restricted"),
    ])
}

/// The CEL rules of a list of requirements.
pub(crate) fn list_rules() -> serde_json::Value {
    schema::rules(&[
        (
            "self.all(x, x.operator == 'In' ? has(x.values) && x.values.size() != 0 : true)",
            "requirements with operator 'In' must have a value defined",
        ),
        (
            "self.all(x, x.operator in ['Gt', 'Lt', 'Gte', 'Lte'] ? has(x.values) && x.values.size() == 1 && int(x.values[0]) >= 0 : true)",
            "requirements with operator 'Gt', 'Lt', 'Gte' or 'Lte' must have a single integer value, 0 or more",
        ),
        (
            "self.all(x, x.operator == 'In' && has(x.minValues) ? has(x.values) && x.values.size() >= x.minValues : true)",
            "requirements with 'minValues' must have at least that many values specified in the 'values' field",
        ),
    ])
}

impl Requirement {
    pub fn new<V: Into<String>>(key: &str, operator: Operator, values: impl IntoIterator<Item = V>) -> Self {
        Self {
            key: key.to_owned(),
            operator,
            values: values.into_iter().map(Into::into).collect(),
            min_values: None,
        }
    }

    pub fn equals(key: &str, value: &str) -> Self {
        Self::new(key, Operator::In, [value])
    }

    /// The same requirement on the key that an alias stands for.
    #[must_use]
    pub fn canonical(mut self) -> Self {
        self.key = label::canonical(&self.key).to_owned();
        if self.key == label::ZONE {
            self.values
                .iter_mut()
                .filter(|zone| zone.is_empty())
                .for_each(|zone| *zone = names::NO_ZONE.into());
        }
        self
    }

    /// Whether a label with this value, or an absent one, passes.
    pub fn allows(&self, value: Option<&str>) -> bool {
        let listed = || value.is_some_and(|value| self.values.iter().any(|known| known == value));
        let order = || Some(value?.parse::<i64>().ok()?.cmp(&self.values.first()?.parse().ok()?));
        match self.operator {
            Operator::In => listed(),
            Operator::NotIn => !listed(),
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
            Operator::Gt => order().is_some_and(|order| order.is_gt()),
            Operator::Lt => order().is_some_and(|order| order.is_lt()),
            Operator::Gte => order().is_some_and(|order| order.is_ge()),
            Operator::Lte => order().is_some_and(|order| order.is_le()),
        }
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.allows(label::value(labels, &self.key))
    }
}

impl fmt::Display for Requirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.key, self.operator)?;
        match self.values.as_slice() {
            [] => Ok(()),
            [bound] if self.operator.is_comparison() => write!(f, " {bound}"),
            values => write!(f, " [{}]", crate::text::list(values, 5)),
        }
    }
}
