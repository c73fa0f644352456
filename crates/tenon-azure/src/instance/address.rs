//! Where a claim's machine is in Azure: at the provider ID that the claim records, or else under a name derived from
//! the claim's.

use std::borrow::Cow;

use tenon_cloud::{CloudError, MachineRef};

use crate::arm::{Kind, Scope};

const PREFIX: &str = "tenon-";

/// The resource group and the name of a claim's VM, NIC and OS disk. It says nothing of who owns what is there.
#[derive(Debug)]
pub(crate) struct Address<'a> {
    pub claim: &'a str,
    pub scope: Cow<'a, Scope>,
    pub name: String,
    /// Whether this is the derived address. The sweep finds resources only there.
    pub is_derived: bool,
}

impl<'a> Address<'a> {
    /// Where Tenon creates the claim's machine.
    pub fn derived(scope: &'a Scope, claim: &'a str) -> Self {
        Self { claim, scope: Cow::Borrowed(scope), name: vm_name(claim), is_derived: true }
    }

    pub fn of(scope: &'a Scope, machine: MachineRef<'a>) -> Result<Self, CloudError> {
        let MachineRef { claim, provider_id } = machine;
        let derived = Self::derived(scope, claim);
        let Some(id) = provider_id.filter(|id| id.to_lowercase() != derived.provider_id().to_lowercase())
        else {
            return Ok(derived);
        };
        let (scope, name) = scope.parse_provider_id(id).ok_or_else(|| {
            CloudError::Invalid(format!(
                "the provider ID {id:?} of {claim} is not of the form \
                 azure:///subscriptions/ID/resourceGroups/GROUP/providers/Microsoft.Compute/virtualMachines/NAME"
            ))
        })?;
        Ok(Self { claim, scope: Cow::Owned(scope), name: name.into(), is_derived: false })
    }

    pub fn id(&self, kind: Kind) -> String {
        self.scope.id(kind, &self.name)
    }

    pub fn provider_id(&self) -> String {
        self.scope.provider_id(&self.name)
    }

    /// The kubelet takes the host name, in lower case.
    pub fn node_name(&self) -> String {
        self.name.to_lowercase()
    }
}

/// Whether the ID is in this resource group, with a name that [`vm_name`] could give.
pub(crate) fn is_in_scope(scope: &Scope, provider_id: &str) -> bool {
    let parsed = scope.parse_provider_id(provider_id);
    parsed.is_some_and(|(other, name)| other.is_same_group(scope) && name.to_lowercase().starts_with(PREFIX))
}

/// The inverse of [`Address::derived`]. For a claim whose name was shortened, it gives the shortened name.
pub(crate) fn claim_name(scope: &Scope, provider_id: &str) -> Option<String> {
    // Some of Azure's replies have an ID in upper case.
    let name = provider_id.rsplit('/').next()?.to_lowercase();
    let claim = name.strip_prefix(PREFIX)?;
    Address::derived(scope, claim).provider_id().eq_ignore_ascii_case(provider_id).then(|| claim.into())
}

/// The name of a claim's VM, NIC, OS disk and node.
pub fn vm_name(claim: &str) -> String {
    // A host name has at most 63 characters, and Azure allows no dot in it.
    const ROOM: usize = 63 - PREFIX.len();
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    if claim.len() <= ROOM && claim.chars().all(plain) {
        return format!("{PREFIX}{claim}");
    }
    let head: String = claim.chars().map(|c| if plain(c) { c } else { '-' }).take(ROOM - 9).collect();
    format!("{PREFIX}{head}-{}", &crate::sha256_hex(claim.as_bytes())[..8])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const VMS: &str = "providers/Microsoft.Compute/virtualMachines";

    fn scope() -> Scope {
        Scope { subscription: "s".into(), resource_group: "MC_Nodes".into(), location: "eastus".into() }
    }

    fn id(group: &str, vm: &str) -> String {
        format!("azure:///subscriptions/s/resourceGroups/{group}/{VMS}/{vm}")
    }

    /// The path that a request for the VM of the claim `a` would have.
    fn path(provider_id: Option<&str>) -> Result<String, CloudError> {
        Ok(Address::of(&scope(), MachineRef { claim: "a", provider_id })?.id(Kind::Vm))
    }

    #[test]
    fn the_usual_id_gives_the_derived_address_in_any_case_of_letters() {
        let usual = id("mc_nodes", "tenon-a");
        assert_eq!(claim_name(&scope(), &usual.to_uppercase()).as_deref(), Some("a"));
        for recorded in [None, Some(usual.as_str()), Some(usual.to_uppercase().as_str())] {
            assert_eq!(path(recorded), Ok(format!("/subscriptions/s/resourceGroups/MC_Nodes/{VMS}/tenon-a")));
        }
    }

    #[test]
    fn a_recorded_id_wins_over_the_derived_name() {
        for (group, vm, in_scope) in
            [("mc_nodes", "aks-A", false), ("other", "tenon-a", false), ("MC_NODES", "Tenon-b", true)]
        {
            let (scope, recorded) = (scope(), id(group, vm).replace("resourceGroups", "resourcegroups"));
            let address =
                Address::of(&scope, MachineRef { claim: "a", provider_id: Some(&recorded) }).unwrap();
            let in_group = format!("/subscriptions/s/resourceGroups/{group}");
            assert_eq!(address.id(Kind::Vm), format!("{in_group}/{VMS}/{vm}"));
            assert_eq!(address.id(Kind::Disk), format!("{in_group}/providers/Microsoft.Compute/disks/{vm}"));
            assert_eq!((address.node_name(), is_in_scope(&scope, &recorded)), (vm.to_lowercase(), in_scope));
        }
    }

    #[test]
    fn an_id_that_is_not_a_standalone_vms_is_an_error_that_quotes_it() {
        let names = ["", ".", "..", "a/extensions/b", "a?b", "a#b", "a%2Fb", "a b", r"a\b"];
        let malformed = names.into_iter().flat_map(|name| [id("g", name), id(name, "a")]).chain([
            "tenon-a".into(),
            id("g", "a").replace("azure:", "aws:"),
            id("g", "a").replace("///", "//host/"),
            id("g", "a").replace("virtualMachines", "disks"),
            id("g", "0").replace("virtualMachines", "virtualMachineScaleSets/set/virtualMachines"),
        ]);
        for id in malformed {
            assert!(path(Some(&id)).unwrap_err().to_string().contains(&format!("{id:?}")));
            assert!(!is_in_scope(&scope(), &id), "{id}");
        }
    }

    #[test]
    fn only_a_derived_id_names_its_claim() {
        let ids = [id("MC_NODES", "tenon-a"), id("other", "tenon-a"), id("mc_nodes", "aks-a")];
        assert_eq!(ids.map(|id| claim_name(&scope(), &id)), [Some("a".into()), None, None]);
    }

    #[test]
    fn every_claim_gets_a_host_name_of_its_own() {
        assert_eq!(vm_name("default-x7k2p"), "tenon-default-x7k2p");
        let long = "a".repeat(200);
        let names = ["a.b", "a-b", "a/b", &format!("{long}1"), &format!("{long}2")].map(vm_name);
        assert!(names.iter().all(|name| name.len() <= 63 && !name.contains(['.', '/'])));
        assert_eq!(std::collections::BTreeSet::from(names).len(), 5);
    }

    proptest! {
        #[test]
        fn fuzz_claims_that_differ_get_valid_names_that_differ(claim in r"[a-z0-9.-]{0,70}[a-z0-9]|.{0,70}é") {
            let name = vm_name(&claim);
            prop_assert!(tenon_api::validation::is_label_value(&name) && !name.contains(['.', '_']), "{name}");
            prop_assert_ne!(name, vm_name(&format!("{claim}0")));
        }
    }
}
