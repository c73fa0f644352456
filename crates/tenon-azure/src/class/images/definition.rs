//! What Azure says of an image, and whether a node can boot from it.

use serde::Deserialize;

use super::Wanted;
use crate::class::{Architecture, CheckFailure, PurchasePlan, ResolvedImage};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Entry<P> {
    pub name: String,
    pub properties: P,
}

/// The properties of a gallery's image definition, or of a version in the marketplace.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Definition {
    architecture: Option<String>,
    hyper_v_generation: Option<String>,
    features: Option<Vec<Feature>>,
    os_state: Option<String>,
    os_type: Option<String>,
    /// The marketplace's form of `os_type`.
    os_disk_image: Option<OsDiskImage>,
    #[serde(alias = "plan")]
    purchase_plan: Option<PurchasePlan>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Feature {
    name: String,
    value: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct OsDiskImage {
    operating_system: Option<String>,
}

impl Definition {
    /// `id` is that of the version that was chosen.
    pub fn describe(self, id: String, wanted: &Wanted<'_>) -> Result<ResolvedImage, CheckFailure> {
        let unsuitable = |why: &str| CheckFailure::wrong("ImageUnsuitable", format!("{} {why}", wanted.id));
        let is =
            |value: Option<&str>, name: &str| value.is_some_and(|value| value.eq_ignore_ascii_case(name));
        let feature = |name: &str| {
            let mut features = self.features.iter().flatten();
            features
                .find(|it| it.name.eq_ignore_ascii_case(name))
                .map(|it| it.value.to_lowercase())
                .unwrap_or_default()
        };
        let os_type =
            self.os_type.as_deref().or_else(|| self.os_disk_image.as_ref()?.operating_system.as_deref());
        if is(os_type, "Windows") {
            return Err(unsuitable("is a Windows image, and Tenon makes Linux nodes only"));
        }
        if is(self.os_state.as_deref(), "Specialized") {
            return Err(unsuitable(
                "is specialized, and so takes no host name, keys or custom data: generalize it",
            ));
        }
        if !wanted.trusted_launch && feature("SecurityType") == "trustedlaunch" {
            return Err(unsuitable(
                "boots only with Trusted Launch: set security.trustedLaunch.vtpm or secureBoot",
            ));
        }
        Ok(ResolvedImage {
            id,
            architecture: Architecture::from_azure(self.architecture.as_deref())
                .ok_or_else(|| unsuitable("is neither x64 nor Arm64"))?,
            hyper_v_generation: if self.hyper_v_generation.as_deref() == Some("V2") { 2 } else { 1 },
            nvme: feature("DiskControllerTypes").contains("nvme"),
            trusted_launch: feature("SecurityType").contains("trustedlaunch"),
            // Galleries can hold a plan with nothing in it.
            plan: self.purchase_plan.filter(|plan| plan.name.as_ref().is_some_and(|name| !name.is_empty())),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn describe(definition: Value, trusted_launch: bool) -> Result<ResolvedImage, CheckFailure> {
        let (spec, history) = Default::default();
        let wanted = Wanted { trusted_launch, ..Wanted::new("image", &spec, &history) };
        serde_json::from_value::<Definition>(definition).unwrap().describe(String::new(), &wanted)
    }

    #[test]
    fn an_image_that_demands_trusted_launch_needs_the_field() {
        let problem = |value, trusted_launch| {
            describe(json!({"features": [{"name": "SecurityType", "value": value}]}), trusted_launch).err()
        };
        assert!(problem("TrustedLaunch", false).unwrap().message.contains("security.trustedLaunch"));
        assert_eq!(problem("TrustedLaunch", true), None);
        assert_eq!(problem("TrustedLaunchSupported", false), None);
    }

    #[test]
    fn an_empty_plan_is_none_and_a_marketplace_image_can_be_windows_too() {
        assert_eq!(describe(json!({"purchasePlan": {}}), false).unwrap().plan, None);
        assert!(describe(json!({"osDiskImage": {"operatingSystem": "Windows"}}), false).is_err());
    }
}
