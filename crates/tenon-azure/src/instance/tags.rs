//! The tags that say a resource is Tenon's.

use std::collections::BTreeMap;

use super::{Address, billing, resource::Resource, vm_name};
use crate::class::Resolved;

pub(super) type Tags = BTreeMap<String, String>;

const PREFIX: &str = "tenon.dev_";
pub(super) const CLUSTER: &str = "tenon.dev_cluster";
pub(super) const CLAIM: &str = "tenon.dev_nodeclaim";
pub(super) const CLASS: &str = "tenon.dev_nodeclass";
pub(super) const CLASS_HASH: &str = "tenon.dev_nodeclass-hash";
pub(super) const KUBERNETES_VERSION: &str = "tenon.dev_kubernetes-version";

/// A cluster, known by the UID of its kube-system namespace.
#[derive(Clone, Debug)]
pub(crate) struct Owner(pub String);

impl Owner {
    pub(super) fn tags(&self, claim: &str, class: &Resolved) -> Tags {
        let own = [
            (CLUSTER, self.0.clone()),
            (CLAIM, claim.into()),
            (CLASS, class.name.clone()),
            (CLASS_HASH, class.hash.clone()),
            (KUBERNETES_VERSION, class.version.to_string()),
        ];
        let mut tags = class.spec.tags.clone();
        tags.extend(own.map(|(key, value)| (key.into(), value)));
        if class.aks.is_some() && !tags.keys().any(|key| key.eq_ignore_ascii_case(billing::TAG.0)) {
            tags.insert(billing::TAG.0.into(), billing::TAG.1.into());
        }
        tags
    }

    /// The claim that the resource was made for, if this cluster's Tenon made it. Tags alone are not enough, since
    /// clones and data disks can inherit them. So the resource must also have the name derived from that claim.
    pub(super) fn claim_of<'a>(&self, resource: &'a Resource) -> Option<&'a str> {
        self.tagged_claim(resource).filter(|claim| resource.name.eq_ignore_ascii_case(&vm_name(claim)))
    }

    /// Whether the resource has the address's name, and is tagged as this cluster's and as that claim's.
    pub(super) fn owns(&self, resource: &Resource, address: &Address<'_>) -> bool {
        self.tagged_claim(resource) == Some(address.claim)
            && resource.name.eq_ignore_ascii_case(&address.name)
    }

    fn tagged_claim<'a>(&self, resource: &'a Resource) -> Option<&'a str> {
        resource.tag(CLAIM).filter(|_| resource.tag(CLUSTER) == Some(&self.0))
    }

    pub(super) fn is_another_clusters(&self, resource: &Resource) -> bool {
        resource.tag(CLUSTER).is_some_and(|cluster| cluster != self.0)
    }
}

pub(super) fn without_ownership(tags: &Tags) -> Tags {
    let mut kept = tags.clone();
    kept.retain(|key, _| !key.to_lowercase().starts_with(PREFIX));
    kept
}

/// `tags` with the class's own, less those that the class has dropped. Other people's tags stay.
pub(super) fn updated(tags: &Tags, wanted: &Tags, managed: &[String]) -> Tags {
    let same = |a: &str, b: &str| a.to_lowercase() == b.to_lowercase();
    let mut updated = tags.clone();
    updated.retain(|key, _| !managed.iter().chain(wanted.keys()).any(|ours| same(ours, key)));
    for (key, value) in wanted {
        // Azure keeps the spelling that a key first had.
        updated.insert(tags.keys().find(|old| same(old, key)).unwrap_or(key).clone(), value.clone());
    }
    updated
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_update_touches_only_the_classs_keys() {
        let tags = |pairs: &[(&str, &str)]| {
            pairs.iter().map(|(k, v)| (k.to_string(), v.to_string())).collect::<Tags>()
        };
        let before = tags(&[("Team", "a"), ("dropped", "x"), ("policy", "y")]);
        let after =
            updated(&before, &tags(&[("team", "b"), ("new", "z")]), &["dropped".into(), "team".into()]);
        assert_eq!(after, tags(&[("Team", "b"), ("new", "z"), ("policy", "y")]));
    }
}
