//! The IDs of Azure resources.

use tenon_report::input::FieldError;

use super::{Field, guid};

// What follows `providers` in an ID. Each `*` is a name.
pub const MANAGED_CLUSTER: &str = "Microsoft.ContainerService/managedClusters/*";
pub const IDENTITY: &str = "Microsoft.ManagedIdentity/userAssignedIdentities/*";
pub const SUBNET: &str = "Microsoft.Network/virtualNetworks/*/subnets/*";
pub const DISK_ENCRYPTION_SET: &str = "Microsoft.Compute/diskEncryptionSets/*";

#[derive(Debug, PartialEq)]
pub struct ResourceId {
    pub text: String,
    pub subscription: String,
    pub resource_group: String,
}

impl ResourceId {
    pub(super) fn read(field: &Field, kind: &str) -> Result<Self, FieldError> {
        let pattern = format!("/subscriptions/*/resourceGroups/*/providers/{kind}");
        field.parsed(&format!("an ID of the form {pattern}"), |text| {
            let (parts, expected): (Vec<_>, Vec<_>) =
                (text.split('/').collect(), pattern.split('/').collect());
            let fits = |(part, expected): (&&str, &&str)| match *expected {
                "*" => !part.is_empty() && !part.contains('?') && !part.starts_with('@'),
                literal => part.eq_ignore_ascii_case(literal),
            };
            if parts.len() != expected.len() || !parts.iter().zip(&expected).all(fits) {
                return None;
            }
            Some(Self {
                text: text.to_owned(),
                subscription: guid(parts[2])?,
                resource_group: parts[4].to_owned(),
            })
        })
    }

    pub(super) fn read_optional(field: &Field, kind: &str) -> Result<Option<Self>, FieldError> {
        field.text()?.map(|_| Self::read(field, kind)).transpose()
    }

    /// The ID of a child resource's parent, such as a subnet's VNet.
    pub fn parent(&self) -> &str {
        self.text.rsplitn(3, '/').last().unwrap_or_default()
    }
}
