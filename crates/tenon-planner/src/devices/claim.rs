//! What a ResourceClaim asks for.

use std::sync::Arc;

use k8s_openapi::api::resource::v1 as dra;
use rustc_hash::FxHashSet;

use super::{device::Device, selector::Selector};

/// The API's limits on a claim's requests, constraints and devices, and on a request's selectors and alternatives.
pub(super) const MOST_PARTS: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct ClaimSpec {
    /// The alternatives of each request, the preferred first.
    pub requests: Vec<Vec<Request>>,
    pub constraints: Vec<Constraint>,
    /// Completes "it uses ..., which Tenon does not model".
    pub unmodelled: Option<&'static str>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Request {
    /// `request`, or `request/alternative`.
    pub name: String,
    pub class: String,
    /// Once the claim is resolved, the class's come first.
    pub selectors: Vec<Arc<Selector>>,
    /// `None` is every device that matches.
    pub count: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Constraint {
    /// Empty is all of them.
    pub requests: Vec<String>,
    pub attribute: String,
    /// Whether the values must all differ, or all be the same.
    pub is_distinct: bool,
}

/// Gives equal expressions one selector, which is then compiled once.
#[derive(Clone, Debug, Default)]
pub(super) struct Selectors(FxHashSet<Arc<Selector>>);

impl Selectors {
    pub fn intern(&mut self, written: Option<&Vec<dra::DeviceSelector>>) -> Vec<Arc<Selector>> {
        // Sweeping only when the table would grow keeps the cost constant for each selector.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|selector| Arc::strong_count(selector) > 1);
            self.0.reserve(self.0.len());
        }
        let intern = |source: &str| {
            let new = Selector::new(source);
            let selector = self.0.get(&new).cloned().unwrap_or_else(|| Arc::new(new));
            self.0.insert(selector.clone());
            selector
        };
        // A selector of a kind that a later Kubernetes adds has no expression, and so fails.
        written
            .into_iter()
            .flatten()
            .map(|it| it.cel.as_ref().map_or("", |cel| &cel.expression))
            .map(intern)
            .collect()
    }
}

impl ClaimSpec {
    pub fn new(spec: Option<&dra::ResourceClaimSpec>, selectors: &mut Selectors) -> Self {
        let (written, mut claim) =
            (spec.and_then(|spec| spec.devices.clone()).unwrap_or_default(), Self::default());
        for dra::DeviceRequest { name, exactly, first_available } in written.requests.into_iter().flatten() {
            claim.note(exactly.as_ref().is_some_and(|it| it.admin_access == Some(true)), "admin access");
            let only = exactly.map(|it| dra::DeviceSubRequest {
                name: name.clone(),
                allocation_mode: it.allocation_mode,
                capacity: it.capacity,
                count: it.count,
                derived_attributes: it.derived_attributes,
                device_class_name: it.device_class_name,
                selectors: it.selectors,
                tolerations: it.tolerations,
            });
            let listed = first_available
                .into_iter()
                .flatten()
                .map(|it| dra::DeviceSubRequest { name: format!("{name}/{}", it.name), ..it });
            let alternatives: Vec<_> =
                only.into_iter().chain(listed).map(|it| claim.request(it, selectors)).collect();
            claim.note(alternatives.is_empty(), "a request with neither exactly nor firstAvailable");
            claim.requests.push(alternatives);
        }
        for constraint in written.constraints.into_iter().flatten() {
            let is_distinct = constraint.match_attribute.is_none();
            let attribute = constraint.match_attribute.or(constraint.distinct_attribute).unwrap_or_default();
            claim.note(attribute.is_empty(), "a constraint of an unknown kind");
            claim.constraints.push(Constraint {
                requests: constraint.requests.unwrap_or_default(),
                attribute,
                is_distinct,
            });
        }
        let mut parts =
            claim.requests.iter().map(Vec::len).chain([claim.requests.len(), claim.constraints.len()]);
        let is_too_large = parts.any(|count| count > MOST_PARTS);
        claim.note(is_too_large, "more requests or constraints than Kubernetes allows");
        claim
    }

    fn request(&mut self, written: dra::DeviceSubRequest, selectors: &mut Selectors) -> Request {
        self.note(written.capacity.is_some(), "consumable capacity");
        self.note(written.derived_attributes.is_some_and(|it| !it.is_empty()), "derived attributes");
        let mode = written.allocation_mode.as_deref().unwrap_or("ExactCount");
        self.note(!matches!(mode, "ExactCount" | "All"), "an unknown allocationMode");
        Request {
            name: written.name,
            class: written.device_class_name,
            selectors: selectors.intern(written.selectors.as_ref()),
            count: (mode != "All").then(|| usize::try_from(written.count.unwrap_or(1)).unwrap_or(1).max(1)),
        }
    }

    fn note(&mut self, applies: bool, feature: &'static str) {
        self.unmodelled = self.unmodelled.or(applies.then_some(feature));
    }

    /// The fewest devices that it takes of any node.
    pub fn least_devices(&self) -> usize {
        let least = |alternatives: &Vec<Request>| {
            alternatives.iter().map(|it| it.count.unwrap_or(1).min(MOST_PARTS + 1)).min()
        };
        self.requests.iter().filter_map(least).sum()
    }
}

impl Request {
    /// As in Kubernetes, a selector is not evaluated for a device that an earlier one has ruled out.
    pub fn selects(&self, device: &Device) -> Result<bool, Arc<str>> {
        self.selectors
            .iter()
            .map(|it| it.selects(device))
            .find(|verdict| *verdict != Ok(true))
            .unwrap_or(Ok(true))
    }
}

impl Constraint {
    pub fn binds(&self, request: &Request) -> bool {
        let parent = request.name.split('/').next().unwrap_or_default();
        self.requests.is_empty() || self.requests.iter().any(|name| *name == request.name || name == parent)
    }
}
