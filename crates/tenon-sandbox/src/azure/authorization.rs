//! What the caller may do: its role, the actions that the role lacks, a deny assignment, and a policy on sizes.

use axum::http::Method;
use serde_json::json;

use super::faults::Faults;
use super::protocol::{ArmError, Outcome, Reply, Request, bad};
use crate::{Action, Role};

const API_VERSIONS: [&str; 3] = ["2015-07-01", "2018-07-01-preview", "2022-04-01"];
const EVERYONE: &str = "00000000-0000-0000-0000-000000000000";
/// The one principal that a lock leaves free, as AKS's does its own.
const OWNER: &str = "44444444-4444-4444-4444-444444444444";

impl Action {
    fn name(self) -> &'static str {
        match self {
            Self::ReadVnet => "Microsoft.Network/virtualNetworks/read",
            Self::JoinSubnet => "Microsoft.Network/virtualNetworks/subnets/join/action",
            Self::AssignIdentity => "Microsoft.ManagedIdentity/userAssignedIdentities/assign/action",
            Self::ReadReservationGroup => "Microsoft.Compute/capacityReservationGroups/read",
            Self::ReadReservations => "Microsoft.Compute/capacityReservationGroups/capacityReservations/read",
            Self::DeployToReservation => "Microsoft.Compute/capacityReservationGroups/deploy/action",
        }
    }

    fn is_needed_by(self, request: &Request) -> bool {
        let kind = request.uri.path().rsplit('/').nth(1).unwrap_or_default().to_lowercase();
        match (self, request.method.as_str(), kind.as_str()) {
            (Self::ReadVnet, "GET", "virtualnetworks") | (Self::JoinSubnet, "PUT", "networkinterfaces") => {
                true
            }
            (Self::AssignIdentity, "PUT", "virtualmachines") => {
                request.body["identity"]["userAssignedIdentities"].is_object()
            }
            (Self::ReadReservationGroup, "GET", "capacityreservationgroups") => true,
            (Self::ReadReservations, "GET", _) => {
                request.uri.path().to_lowercase().contains("/capacityreservations")
            }
            (Self::DeployToReservation, "PUT", "virtualmachines") => {
                request.body["properties"]["capacityReservation"].is_object()
            }
            _ => false,
        }
    }
}

impl Faults {
    pub fn authorize(&self, request: &Request) -> Outcome<()> {
        let (method, scope) = (&request.method, request.uri.path());
        let forbidden = |code, what: &str| {
            let message =
                format!("The client does not have authorization to perform {what} over scope '{scope}'.");
            Err(ArmError::new(403, code, message))
        };
        let reads = method == Method::GET;
        if self.role == Role::None || (self.role == Role::Reader && !reads) {
            return forbidden("AuthorizationFailed", method.as_str());
        }
        if let Some(action) = self.withheld.iter().find(|action| action.is_needed_by(request)) {
            return forbidden(
                if reads { "AuthorizationFailed" } else { "LinkedAuthorizationFailed" },
                action.name(),
            );
        }
        if self.is_group_locked && !reads {
            return forbidden("DenyAssignmentAuthorizationFailed", method.as_str());
        }
        Ok(())
    }

    /// The same at every scope. As in Azure, it does not show a deny assignment.
    pub fn permissions(&self, request: &Request) -> Outcome {
        check_api_version(request)?;
        let action = if self.role == Role::Contributor { "*" } else { "*/read" };
        let withheld: Vec<_> = self.withheld.iter().map(|action| action.name()).collect();
        Ok(Reply::list([json!({"actions": [action], "notActions": withheld})]))
    }

    pub fn deny_assignments(&self, request: &Request) -> Outcome {
        check_api_version(request)?;
        Ok(Reply::list(self.is_group_locked.then(|| {
            json!({"name": "55555555-5555-5555-5555-555555555555", "properties": {
                "denyAssignmentName": "lockdown",
                "permissions": [{"actions": ["*"], "notActions": ["*/read"]}],
                "doNotApplyToChildScopes": false,
                "principals": [{"id": EVERYONE, "type": "SystemDefined"}],
                "excludePrincipals": [{"id": OWNER, "type": "ServicePrincipal"}],
            }})
        })))
    }

    /// The message does not name the size. Only the expression that the policy evaluated does.
    pub fn check_size_policy(&self, vm: &str, size: &str) -> Outcome<()> {
        let allowed = &self.allowed_sizes;
        if allowed.is_empty() || allowed.iter().any(|it| it.eq_ignore_ascii_case(size)) {
            return Ok(());
        }
        let expression = json!({
            "result": "False",
            "expressionKind": "Field",
            "expression": "Microsoft.Compute/virtualMachines/sku.name",
            "path": "properties.hardwareProfile.vmSize",
            "expressionValue": size,
            "targetValue": allowed,
            "operator": "In",
        });
        let info = json!({"evaluationDetails": {"evaluatedExpressions": [expression]}});
        let message = format!("Resource '{vm}' was disallowed by policy.");
        let error = ArmError::new(403, "RequestDisallowedByPolicy", message);
        Err(error.with("additionalInfo", json!([{"type": "PolicyViolation", "info": info}])))
    }
}

fn check_api_version(request: &Request) -> Outcome<()> {
    let version = request.parameter("api-version").unwrap_or_default();
    if API_VERSIONS.contains(&version) {
        return Ok(());
    }
    Err(bad("InvalidResourceType", format!("Microsoft.Authorization has no api version '{version}'.")))
}
