//! One of the cluster's own node pools.

use tenon_api::text;
use tenon_azure::class::ImageFamily;
use tenon_report::input::FieldError;

use super::{Field, ResourceId, resource_id};

#[derive(Debug, PartialEq)]
pub struct AgentPool {
    pub name: String,
    /// `None` in the VNet that AKS manages, whose name is not in the file.
    pub subnet: Option<ResourceId>,
    /// `None` for a system that Tenon has no images of.
    pub image_family: Option<ImageFamily>,
    pub max_pods: Option<i32>,
    pub encryption_at_host: bool,
    pub vtpm: bool,
    pub secure_boot: bool,
    pub fips: bool,
    /// Its settings that a class has in another form, and that are left to the user.
    pub custom_settings: Vec<&'static str>,
}

impl AgentPool {
    /// The pool of that name, else the first system pool. A user pool is more often made for a special purpose.
    pub(super) fn choose(profiles: &Field, wanted: Option<&str>) -> Result<Self, FieldError> {
        let mut linux = Vec::new();
        for pool in profiles.items()? {
            if !pool.is("osType", "Windows")? {
                linux.push((pool.at("name")?.required_text()?, pool.is("mode", "System")?, pool));
            }
        }
        let chosen = match wanted {
            Some(wanted) => {
                linux.iter().find(|(name, ..)| name.eq_ignore_ascii_case(wanted)).ok_or_else(|| {
                    let names = text::list(linux.iter().map(|(name, ..)| name), 10);
                    profiles.error(format!("has no Linux pool {wanted:?}, only: {names}"))
                })
            }
            None => {
                let system = linux.iter().find(|(_, is_system, _)| *is_system);
                system.or(linux.first()).ok_or_else(|| profiles.error("has no Linux pool"))
            }
        };
        let (name, _, pool) = chosen?;
        let mut custom_settings = Vec::new();
        for field in ["kubeletConfig", "linuxOsConfig", "tags"] {
            let mut values = pool.at(field)?.value().as_object().into_iter().flat_map(|it| it.values());
            custom_settings.extend(values.any(|value| !value.is_null()).then_some(field));
        }
        Ok(Self {
            custom_settings,
            name: (*name).to_owned(),
            subnet: ResourceId::read_optional(&pool.at("vnetSubnetId")?, resource_id::SUBNET)?,
            image_family: image_family(pool.at("osSku")?.text()?.unwrap_or("Ubuntu")),
            max_pods: max_pods(&pool.at("maxPods")?)?,
            encryption_at_host: pool.is_on("enableEncryptionAtHost")?,
            vtpm: pool.is_on("securityProfile.enableVtpm")?,
            secure_boot: pool.is_on("securityProfile.enableSecureBoot")?,
            fips: pool.is_on("enableFips")?,
        })
    }
}

fn image_family(os_sku: &str) -> Option<ImageFamily> {
    match os_sku.to_lowercase().as_str() {
        "ubuntu" => Some(ImageFamily::Ubuntu),
        "ubuntu2204" => Some(ImageFamily::Ubuntu2204),
        "ubuntu2404" => Some(ImageFamily::Ubuntu2404),
        "azurelinux" | "azurelinux3" | "cblmariner" | "mariner" => Some(ImageFamily::AzureLinux),
        _ => None,
    }
}

fn max_pods(field: &Field) -> Result<Option<i32>, FieldError> {
    if field.value().is_null() {
        return Ok(None);
    }
    let count = (10..=250).find(|count| field.value().as_f64() == Some(f64::from(*count)));
    count.map(Some).ok_or_else(|| field.is_not("a whole number from 10 to 250"))
}
