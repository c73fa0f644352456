//! What the identity may do in Azure: in its resource group, and to the resources that classes name.

use std::collections::BTreeSet;

use serde::Deserialize;
use tenon_api::text;

use super::finding::{Finding, RETRY};
use crate::{
    AzureNodeClass,
    arm::{Arm, ArmError, DEPLOY_TO_RESERVATION, Permission},
};

const ACTIONS: [&str; 10] = [
    "Microsoft.Compute/virtualMachines/read",
    "Microsoft.Compute/virtualMachines/write",
    "Microsoft.Compute/virtualMachines/delete",
    "Microsoft.Compute/virtualMachines/extensions/write",
    "Microsoft.Compute/disks/read",
    "Microsoft.Compute/disks/write",
    "Microsoft.Compute/disks/delete",
    "Microsoft.Network/networkInterfaces/read",
    "Microsoft.Network/networkInterfaces/write",
    "Microsoft.Network/networkInterfaces/delete",
];
/// An action, and the narrowest built-in role that has it.
type Right = (&'static str, &'static str);
const JOIN_SUBNET: Right = ("Microsoft.Network/virtualNetworks/subnets/join/action", "Network Contributor");
const JOIN_SECURITY_GROUP: Right =
    ("Microsoft.Network/networkSecurityGroups/join/action", "Network Contributor");
const ASSIGN_IDENTITY: Right =
    ("Microsoft.ManagedIdentity/userAssignedIdentities/assign/action", "Managed Identity Operator");
const USE_RESERVATION: [Right; 3] = [
    ("Microsoft.Compute/capacityReservationGroups/read", "Reader"),
    ("Microsoft.Compute/capacityReservationGroups/capacityReservations/read", "Reader"),
    (DEPLOY_TO_RESERVATION, "Contributor"),
];
/// The principal that stands for all others in a deny assignment.
const EVERYONE: &str = "00000000-0000-0000-0000-000000000000";

pub(super) fn roles(arm: &Arm, answer: Result<Vec<Permission>, ArmError>) -> Finding {
    const CHECK: &str = "azure-roles";
    let group = &arm.scope.resource_group;
    let grant = format!("Give the identity Virtual Machine Contributor and Network Contributor on {group}");
    let permissions = match answer {
        Ok(permissions) => permissions,
        Err(error) if error.is_not_found() => {
            return Finding::failed(CHECK, error, "Check --azure-subscription-id and --azure-resource-group");
        }
        Err(error) => return Finding::failed(CHECK, error, grant),
    };
    let missing: Vec<_> =
        ACTIONS.into_iter().filter(|action| !permissions.iter().any(|p| p.allows(action))).collect();
    if missing.is_empty() {
        Finding::ok(CHECK, format!("the identity can manage VMs, NICs and disks in {group}"))
    } else {
        Finding::failed(CHECK, format!("the identity lacks {}", text::list(missing, 3)), grant)
    }
}

/// Reading a subnet or an identity does not show that a VM may use it. `None` if the classes name nothing.
pub(super) async fn linked_resources(
    arm: &Arm,
    classes: &[AzureNodeClass],
    default_subnet: Option<&String>,
) -> Option<Finding> {
    const CHECK: &str = "azure-access";
    let mut needed = BTreeSet::new();
    for spec in classes.iter().map(|class| &class.spec) {
        let kubelet =
            spec.bootstrap.aks.iter().filter_map(|aks| Some(&aks.kubelet_identity.as_ref()?.resource_id));
        needed.extend(spec.vnet_subnet_id.as_ref().or(default_subnet).map(|id| (id, JOIN_SUBNET)));
        needed.extend(spec.network_security_group_id.iter().map(|id| (id, JOIN_SECURITY_GROUP)));
        needed.extend(spec.identities.iter().chain(kubelet).map(|id| (id, ASSIGN_IDENTITY)));
        needed.extend(
            spec.capacity_reservation
                .iter()
                .flat_map(|it| USE_RESERVATION.map(|right| (&it.group_id, right))),
        );
    }
    let (mut lacking, mut grants) = (Vec::new(), Vec::new());
    for (id, (action, role)) in &needed {
        let name = id.rsplit('/').next().unwrap_or_default();
        match arm.may(id, action).await {
            Ok(true) => continue,
            Ok(false) => lacking.push(format!("{action} on {name}")),
            Err(error) if error.is_definite() => lacking.push(format!("{action} on {name} ({error})")),
            Err(error) => return Some(Finding::failed(CHECK, error, RETRY)),
        }
        grants.push(format!("{role} on {id}"));
    }
    if lacking.is_empty() {
        let message = "the identity can use the subnets, security groups, identities and reservations that the classes name";
        return (!needed.is_empty()).then(|| Finding::ok(CHECK, message));
    }
    let message = format!("the identity lacks {}", lacking.join("; "));
    Some(Finding::failed(CHECK, message, format!("Give the identity {}", grants.join("; "))))
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Denial {
    deny_assignment_name: Option<String>,
    permissions: Vec<Permission>,
    principals: Vec<Principal>,
    do_not_apply_to_child_scopes: Option<bool>,
}

#[derive(Deserialize)]
struct Principal {
    id: String,
}

/// A deny assignment overrules every role, and the listing of permissions does not show it. It is only a warning,
/// since an assignment spares some principals, and Tenon does not know its own object ID.
pub(super) async fn deny_assignments(arm: &Arm) -> Finding {
    #[derive(Deserialize)]
    struct Assignment {
        properties: Denial,
    }
    const CHECK: &str = "azure-lockdown";
    let group = &arm.scope.resource_group;
    let path = arm.scope.in_group("Microsoft.Authorization/denyAssignments?$filter=atScope()");
    let assignments: Vec<Assignment> = match arm.list(&path).await {
        Ok(assignments) => assignments,
        Err(error) => {
            let fix = format!("Look for deny assignments under Access control of {group} in the portal");
            return Finding::warning(CHECK, format!("not checked: {error}"), fix);
        }
    };
    let blocks_tenon = |denial: &Denial| {
        denial.do_not_apply_to_child_scopes != Some(true)
            && denial.principals.iter().any(|principal| principal.id == EVERYONE)
            && denial.permissions.iter().any(|denied| ACTIONS.iter().any(|action| denied.allows(action)))
    };
    let Some(denial) = assignments.into_iter().map(|it| it.properties).find(blocks_tenon) else {
        return Finding::ok(CHECK, format!("no deny assignment locks {group}"));
    };
    let name = denial.deny_assignment_name.unwrap_or_default();
    Finding::warning(
        CHECK,
        format!("the deny assignment {name:?} locks {group}, so launches fail unless it spares the identity"),
        "On AKS, set the node resource group's restriction level to Unrestricted. AKS Automatic is not supported",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_and_exclusions_decide_a_permission() {
        let permission = Permission {
            actions: vec!["*/read".into(), "microsoft.compute/virtualMachines/*".into()],
            not_actions: vec!["Microsoft.Compute/*/delete".into()],
        };
        let allowed: Vec<_> = (0..ACTIONS.len()).filter(|index| permission.allows(ACTIONS[*index])).collect();
        assert_eq!(allowed, [0, 1, 3, 4, 7]);
    }
}
