//! Resource IDs.

use crate::options::{Options, SetupError, required};

/// Where this controller's VMs live.
#[derive(Clone, Debug)]
pub(crate) struct Scope {
    pub subscription: String,
    pub resource_group: String,
    pub location: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Vm,
    Nic,
    Disk,
}

impl std::fmt::Display for Kind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Vm => "VM",
            Self::Nic => "NIC",
            Self::Disk => "disk",
        })
    }
}

impl Scope {
    pub fn new(options: &Options) -> Result<Self, SetupError> {
        let name = |value: &Option<String>, flag| {
            let value = required(value, flag)?;
            if !is_azure_name(&value) {
                return Err(SetupError::Invalid(flag, format!("is not an Azure name: {value:?}")));
            }
            Ok(value)
        };
        Ok(Self {
            subscription: name(&options.subscription_id, "subscription-id")?,
            resource_group: name(&options.resource_group, "resource-group")?,
            location: name(&options.location, "location")?.to_lowercase(),
        })
    }

    /// A path under the subscription's Compute provider.
    pub fn compute(&self, rest: &str) -> String {
        format!("/subscriptions/{}/providers/Microsoft.Compute/{rest}", self.subscription)
    }

    /// A path under the resource group's providers.
    pub fn in_group(&self, rest: &str) -> String {
        format!(
            "/subscriptions/{}/resourceGroups/{}/providers/{rest}",
            self.subscription, self.resource_group
        )
    }

    pub fn collection(&self, kind: Kind) -> String {
        self.in_group(match kind {
            Kind::Vm => "Microsoft.Compute/virtualMachines",
            Kind::Nic => "Microsoft.Network/networkInterfaces",
            Kind::Disk => "Microsoft.Compute/disks",
        })
    }

    pub fn id(&self, kind: Kind, name: &str) -> String {
        format!("{}/{name}", self.collection(kind))
    }

    /// As cloud-provider-azure spells it, with the group in lower case.
    pub fn provider_id(&self, vm: &str) -> String {
        let lowered = Self { resource_group: self.resource_group.to_lowercase(), ..self.clone() };
        format!("azure://{}", lowered.id(Kind::Vm, vm))
    }

    /// Reads the provider ID of a standalone VM, in any case of letters, as its scope and its name. Each part is safe
    /// to put in a URL. An ID names no region, so the scope has this one's.
    pub fn parse_provider_id<'a>(&self, id: &'a str) -> Option<(Self, &'a str)> {
        let parts: Vec<_> = id.split('/').collect();
        let [_, _, _, _, subscription, _, group, _, _, _, vm] = parts[..] else { return None };
        let scope = Self { subscription: subscription.into(), resource_group: group.into(), ..self.clone() };
        let is_valid = [subscription, group, vm].into_iter().all(is_azure_name)
            && id.eq_ignore_ascii_case(&format!("azure://{}", scope.id(Kind::Vm, vm)));
        is_valid.then_some((scope, vm))
    }

    /// Azure ignores the case of both names.
    pub fn is_same_group(&self, other: &Self) -> bool {
        self.subscription.to_lowercase() == other.subscription.to_lowercase()
            && self.resource_group.to_lowercase() == other.resource_group.to_lowercase()
    }
}

/// Azure's rule for a resource group's name, which also covers subscriptions and VMs. It admits nothing that could
/// change the meaning of a URL, such as `/`, `?`, `%` or `..`.
fn is_azure_name(name: &str) -> bool {
    !name.is_empty()
        && !name.ends_with('.')
        && name.chars().all(|c| c.is_alphanumeric() || "-_.()".contains(c))
}

/// The name that follows `key` in a resource ID.
pub(crate) fn segment<'a>(id: &'a str, key: &str) -> Option<&'a str> {
    let mut parts = id.split('/').skip(1);
    while let (Some(kind), Some(name)) = (parts.next(), parts.next()) {
        if kind.eq_ignore_ascii_case(key) {
            return Some(name);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn scope() -> Scope {
        Scope { subscription: "s".into(), resource_group: "MC_Nodes".into(), location: "eastus".into() }
    }

    #[test]
    fn a_provider_id_has_its_group_in_lower_case() {
        let id = scope().provider_id("tenon-a");
        assert_eq!(
            id,
            "azure:///subscriptions/s/resourceGroups/mc_nodes/providers/Microsoft.Compute/virtualMachines/tenon-a"
        );
    }

    #[test]
    fn a_name_is_never_taken_for_a_key() {
        let id =
            "/subscriptions/s/resourcegroups/subnets/providers/Microsoft.Network/virtualNetworks/v/subnets/n";
        assert_eq!(segment(id, "resourceGroups"), Some("subnets"));
        assert_eq!(segment(id, "subnets"), Some("n"));
    }

    proptest! {
        #[test]
        fn fuzz_an_id_gives_its_names_back(
            names in prop::array::uniform3(r"[\w.()-]{1,12}|providers|virtualMachines|resourceGroups"),
        ) {
            let [subscription, group, vm] = names;
            let scope = Scope { subscription, resource_group: group.clone(), ..scope() };
            for (id, group) in [(scope.provider_id(&vm), group.to_lowercase()), (scope.id(Kind::Vm, &vm), group)] {
                prop_assert_eq!(segment(&id, "SUBSCRIPTIONS"), Some(&*scope.subscription));
                prop_assert_eq!(segment(&id, "resourcegroups"), Some(&*group));
                prop_assert_eq!(segment(&id, "virtualMachines"), Some(&*vm));
            }
        }

        #[test]
        fn fuzz_a_segment_of_any_text_follows_its_key(id in r"(azure:|/|/|(?i:subnets)|(?s:.)){0,12}") {
            if let Some(name) = segment(&id, "subnets") {
                let pair = format!("/subnets/{name}").to_ascii_lowercase();
                prop_assert!(!name.contains('/') && id.to_ascii_lowercase().contains(&pair));
            }
        }
    }
}
