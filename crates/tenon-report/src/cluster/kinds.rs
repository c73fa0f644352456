//! The kinds that commands read: those of the index, the cloud's node classes, and workloads.

use std::any::TypeId;

use k8s_openapi::{
    NamespaceResourceScope,
    api::{
        apps::v1::ReplicaSet,
        autoscaling::v2::HorizontalPodAutoscaler,
        batch::v1::{CronJob, Job},
        core::v1::ReplicationController,
        scheduling::v1::PriorityClass,
    },
};
use kube::Resource;
use serde_json::Value;
use tenon_state::{Index, Indexed, KindVisitor, Requirement, for_each_kind};

use crate::{
    ClassApi, OfflineCloud,
    input::{FieldError, parse},
};

pub struct Kind {
    pub name: String,
    pub api_version: String,
    pub plural: String,
    pub(super) is_namespaced: bool,
    /// Roles that were written for an earlier release do not allow listing it.
    pub(super) may_be_forbidden: bool,
    pub(super) role: Role,
}

#[derive(Clone, Copy)]
pub(super) enum Role {
    /// The index keeps it. The function parses an object and stores it there unchanged.
    Indexed(fn(&mut Index, Value, &mut Vec<FieldError>) -> Result<(), FieldError>),
    OwnClass,
    OtherClass,
    /// It makes pods or shapes them, and the controller does not watch it.
    Unwatched,
}

impl Kind {
    fn of<K: Resource<DynamicType = ()> + 'static>(role: Role) -> Self {
        Self {
            name: K::kind(&()).into_owned(),
            api_version: K::api_version(&()).into_owned(),
            plural: K::plural(&()).into_owned(),
            is_namespaced: TypeId::of::<K::Scope>() == TypeId::of::<NamespaceResourceScope>(),
            may_be_forbidden: false,
            role,
        }
    }

    fn of_class(class: &ClassApi, role: Role) -> Self {
        let [name, api_version, plural] = [class.kind, class.api_version, class.plural].map(str::to_owned);
        Self { name, api_version, plural, is_namespaced: false, may_be_forbidden: false, role }
    }

    pub(super) fn is_class(&self) -> bool {
        matches!(self.role, Role::OwnClass | Role::OtherClass)
    }

    /// Whether the fields that Tenon reads are the same in every version of its group.
    fn has_any_version(&self) -> bool {
        matches!(self.role, Role::OtherClass)
            || matches!(self.name.as_str(), "HorizontalPodAutoscaler" | "PriorityClass" | "RuntimeClass")
    }

    /// Whether an unknown field in a handwritten object is an error rather than a warning. In these kinds a
    /// misspelt field would change what Tenon buys or disrupts.
    pub(super) fn rejects_unknown_fields(&self) -> bool {
        matches!(self.role, Role::OwnClass)
            || matches!(self.name.as_str(), "NodePool" | "DisruptionPolicy" | "Commitment")
    }
}

/// In the order in which they are listed from a cluster.
pub struct Kinds(Vec<Kind>);

impl KindVisitor for Kinds {
    fn visit<K: Indexed>(&mut self, requirement: Requirement) {
        // A buffer has pods only once the controller has looked up its template, which the commands do not do.
        if K::kind(&()) != "CapacityBuffer" {
            let store = Role::Indexed(|index, object, unknown| apply::<K>(index, parse(object, unknown)?));
            self.0.push(Kind {
                may_be_forbidden: matches!(
                    requirement,
                    Requirement::IfPermitted | Requirement::IfServingRequests
                ),
                ..Kind::of::<K>(store)
            });
        }
    }
}

pub(super) fn apply<K: Indexed>(index: &mut Index, object: K) -> Result<(), FieldError> {
    index.apply(object).map_err(|error| FieldError::new("", error.to_string()))
}

impl Kinds {
    pub fn of<C: OfflineCloud>() -> Self {
        let mut kinds = Self(Vec::new());
        for_each_kind(&mut kinds);
        let others = C::OTHER_CLASSES.iter().map(|class| Kind::of_class(class, Role::OtherClass));
        let classes = [Kind::of_class(&C::OWN_CLASS, Role::OwnClass)].into_iter().chain(others);
        // Classes come right after the claims that name them, so that a missing permission shows before the
        // long listing of pods.
        let at = kinds.0.iter().position(|kind| kind.name == "NodeClaim").map_or(0, |claims| claims + 1);
        kinds.0.splice(at..at, classes);
        kinds.0.extend([
            Kind::of::<ReplicationController>(Role::Unwatched),
            Kind::of::<HorizontalPodAutoscaler>(Role::Unwatched),
            Kind::of::<PriorityClass>(Role::Unwatched),
            Kind::of::<ReplicaSet>(Role::Unwatched),
            Kind::of::<Job>(Role::Unwatched),
            Kind::of::<CronJob>(Role::Unwatched),
        ]);
        kinds
    }

    pub fn all(&self) -> impl Iterator<Item = &Kind> {
        self.0.iter()
    }

    /// The kinds that the controller watches.
    pub fn watched(&self) -> impl Iterator<Item = &Kind> {
        self.all().filter(|kind| !matches!(kind.role, Role::Unwatched))
    }

    /// `None` for a kind that no command reads, such as another project's kind of the same name.
    pub(super) fn identify(&self, object: &Value) -> Result<Option<&Kind>, FieldError> {
        let name = object["kind"]
            .as_str()
            .ok_or_else(|| FieldError::new("kind", "must name a kind, such as Deployment"))?;
        let version = object["apiVersion"].as_str().unwrap_or_default().trim();
        let Some(kind) = self.all().find(|kind| kind.name.eq_ignore_ascii_case(name.trim())) else {
            // Every kind of these versions is known, so any other is a typo and must not be skipped silently.
            if matches!(version, "karpenter.sh/v1" | "apps/v1" | "batch/v1") && name != "ControllerRevision" {
                let of_version = self.all().filter(|kind| kind.api_version == version);
                let names: Vec<_> = of_version.map(|kind| kind.name.as_str()).collect();
                return Err(FieldError::new(
                    "kind",
                    format!("is not one of {version}: {}", names.join(", ")),
                ));
            }
            return Ok(None);
        };
        let is_same_group = group(version) == group(&kind.api_version);
        if !is_same_group && group(version).contains('.') {
            return Ok(None);
        }
        if name != kind.name {
            return Err(FieldError::new("kind", format!("must be spelt {}", kind.name)));
        }
        let is_readable = version == kind.api_version || (is_same_group && kind.has_any_version());
        if !is_readable {
            return Err(FieldError::new("apiVersion", format!("must be {}", kind.api_version)));
        }
        Ok(Some(kind))
    }
}

pub(super) fn group(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}
