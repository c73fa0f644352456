//! A claim's machine: a VM, its NIC and its OS disk, all of one name.

mod inventory;
mod join;
mod launch;
mod pools;
mod request;
mod resource;
mod retag;
mod tags;

pub(crate) use self::{inventory::Inventory, launch::Launcher, pools::Pools, retag::Retagger, tags::Owner};

/// The name of a claim's VM, NIC, OS disk and node.
pub fn vm_name(claim: &str) -> String {
    // A host name has at most 63 characters, and Azure allows no dot in it.
    const ROOM: usize = 63 - "tenon-".len();
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    if claim.len() <= ROOM && claim.chars().all(plain) {
        return format!("tenon-{claim}");
    }
    let head: String = claim.chars().map(|c| if plain(c) { c } else { '-' }).take(ROOM - 9).collect();
    format!("tenon-{head}-{}", &crate::sha256_hex(claim.as_bytes())[..8])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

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
