//! Taints and tolerations.

use std::{cmp::Ordering, fmt};

use k8s_openapi::api::core::v1 as core;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{names::taint, schema};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum Effect {
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

impl Effect {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NoSchedule => "NoSchedule",
            Self::PreferNoSchedule => "PreferNoSchedule",
            Self::NoExecute => "NoExecute",
        }
    }

    pub fn parse(text: &str) -> Option<Self> {
        [Self::NoSchedule, Self::PreferNoSchedule, Self::NoExecute].into_iter().find(|e| e.as_str() == text)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Taint {
    /// The taint's key, in the syntax of a label key.
    #[schemars(length(min = 1), regex(pattern = schema::LABEL_KEY))]
    pub key: String,
    /// The taint's value, in the syntax of a label value.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(regex(pattern = schema::LABEL_VALUE))]
    pub value: String,
    /// What happens to pods that do not tolerate the taint.
    pub effect: Effect,
    /// When the taint was added.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(extend("format" = "date-time"))]
    pub time_added: Option<String>,
}

impl Taint {
    pub fn new(key: &str, value: &str, effect: Effect) -> Self {
        Self { key: key.to_owned(), value: value.to_owned(), effect, time_added: None }
    }

    pub fn disrupted() -> Self {
        Self::new(taint::DISRUPTED, "", Effect::NoSchedule)
    }

    pub fn unregistered() -> Self {
        Self::new(taint::UNREGISTERED, "", Effect::NoExecute)
    }

    pub fn reserved(claim_uid: &str) -> Self {
        Self::new(taint::RESERVED, claim_uid, Effect::NoSchedule)
    }

    /// `None` for an effect that Kubernetes does not define.
    pub fn from_core(taint: &core::Taint) -> Option<Self> {
        let time_added = taint.time_added.as_ref().map(|time| time.0.to_string());
        let value = taint.value.as_deref().unwrap_or_default();
        Some(Self { time_added, ..Self::new(&taint.key, value, Effect::parse(&taint.effect)?) })
    }

    /// A node holds one taint for each key and effect.
    pub fn same_slot(&self, other: &Self) -> bool {
        self.key == other.key && self.effect == other.effect
    }

    /// Whether a node is expected to carry this taint only while it starts.
    pub fn is_ephemeral(&self) -> bool {
        match self.key.as_str() {
            "node.kubernetes.io/not-ready" => self.effect != Effect::PreferNoSchedule,
            "node.kubernetes.io/unreachable" => self.effect == Effect::NoSchedule,
            "node.cloudprovider.kubernetes.io/uninitialized" | taint::UNREGISTERED => true,
            // Cilium's operator puts this on a new node until its agent runs, whether or not the pool declares it.
            "node.cilium.io/agent-not-ready" => true,
            key => key.starts_with("readiness.k8s.io/"),
        }
    }

    pub fn is_tolerated_by(&self, tolerations: &[Toleration]) -> bool {
        tolerations.iter().any(|toleration| toleration.tolerates(self))
    }
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.value.is_empty() { "" } else { "=" };
        write!(f, "{}{separator}{}:{}", self.key, self.value, self.effect.as_str())
    }
}

/// In each field, `None` matches anything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Toleration {
    pub key: Option<String>,
    pub value: Option<ToleratedValue>,
    pub effect: Option<Effect>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ToleratedValue {
    Equal(String),
    /// `Gt` or `Lt`: how the taint's value must compare with this number.
    Compared(Ordering, i64),
    /// The operator is unknown, or has no number to compare with.
    Nothing,
}

impl ToleratedValue {
    fn matches(&self, value: &str) -> bool {
        match self {
            Self::Equal(wanted) => wanted == value,
            Self::Compared(order, bound) => integer(value).is_some_and(|value| value.cmp(bound) == *order),
            Self::Nothing => false,
        }
    }
}

/// Kubernetes takes no plus sign and no leading zero.
fn integer(text: &str) -> Option<i64> {
    text.parse().ok().filter(|number: &i64| number.to_string() == text)
}

impl Toleration {
    pub fn tolerates(&self, taint: &Taint) -> bool {
        self.key.as_ref().is_none_or(|key| *key == taint.key)
            && self.value.as_ref().is_none_or(|value| value.matches(&taint.value))
            && self.effect.is_none_or(|effect| effect == taint.effect)
    }
}

impl From<&core::Toleration> for Toleration {
    fn from(toleration: &core::Toleration) -> Self {
        let text = toleration.value.as_deref().unwrap_or_default();
        let compared = |order| {
            integer(text).map_or(ToleratedValue::Nothing, |bound| ToleratedValue::Compared(order, bound))
        };
        Self {
            key: toleration.key.clone().filter(|key| !key.is_empty()),
            value: match toleration.operator.as_deref().unwrap_or_default() {
                "Exists" => None,
                "" | "Equal" => Some(ToleratedValue::Equal(text.to_owned())),
                "Gt" => Some(compared(Ordering::Greater)),
                "Lt" => Some(compared(Ordering::Less)),
                _ => Some(ToleratedValue::Nothing),
            },
            effect: toleration.effect.as_deref().and_then(Effect::parse),
        }
    }
}
