//! What the identity's roles allow it to do to a resource.

use serde::Deserialize;

use super::{Arm, ArmError};

pub(crate) const DEPLOY_TO_RESERVATION: &str = "Microsoft.Compute/capacityReservationGroups/deploy/action";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Permission {
    pub actions: Vec<String>,
    pub not_actions: Vec<String>,
}

impl Permission {
    pub fn allows(&self, action: &str) -> bool {
        let covers = |pattern: &String| {
            let (pattern, action) = (pattern.to_lowercase(), action.to_lowercase());
            match pattern.split_once('*') {
                Some((head, tail)) => action.strip_prefix(head).is_some_and(|rest| rest.ends_with(tail)),
                None => pattern == action,
            }
        };
        self.actions.iter().any(covers) && !self.not_actions.iter().any(covers)
    }
}

impl Arm {
    pub async fn may(&self, id: &str, action: &str) -> Result<bool, ArmError> {
        let permissions: Vec<Permission> =
            self.list(&format!("{id}/providers/Microsoft.Authorization/permissions")).await?;
        Ok(permissions.iter().any(|permission| permission.allows(action)))
    }
}
