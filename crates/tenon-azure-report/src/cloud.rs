//! What is known of Azure without asking it.

use anyhow::Context;
use k8s_openapi::api::storage::v1::StorageClass;
use serde_json::Value;
use tenon_api::{
    Labels, NodeClaim, NodePool, Operator, Requirement,
    names::{ON_DEMAND, label},
    validation::Problem,
};
use tenon_azure::{
    AzureNodeClassSpec, CLASS_KIND,
    class::{aks, predicted_drift, predicted_problem},
    labels,
    offline::{self, Settings},
    retail::RetailSource,
};
use tenon_planner::{Catalog, InstanceType, drift::Drift};
use tenon_report::{ClassApi, OfflineCloud, PriceRequest, Provenance, input::FieldError, output};

use crate::class::Class;

/// The region of the built-in prices.
const DEFAULT_REGION: &str = "eastus";

pub struct OfflineAzure;

impl OfflineCloud for OfflineAzure {
    type Class = Class;
    type CatalogSettings = Settings;
    type Prices = offline::Prices;

    const OWN_CLASS: ClassApi =
        ClassApi { kind: CLASS_KIND.kind, api_version: "tenon.dev/v1alpha1", plural: "azurenodeclasses" };
    const OTHER_CLASSES: &[ClassApi] = &[ClassApi {
        kind: aks::KIND.kind,
        api_version: "karpenter.azure.com/v1beta1",
        plural: "aksnodeclasses",
    }];
    const FAMILY_LABEL: &str = labels::SKU_FAMILY;

    fn read_class(kind: &str, object: Value, unknown: &mut Vec<FieldError>) -> Result<Class, FieldError> {
        if kind == aks::KIND.kind { Class::read_aks(object) } else { Class::read_own(object, unknown) }
    }

    fn class_drift(claim: &NodeClaim, old: &Class, new: &Class) -> Option<Drift> {
        let (reason, message) = predicted_drift(claim, &old.spec, &new.spec)
            .or_else(|| Some(("NodeClassDrift", old.aks_only_change(new)?)))?;
        Some(Drift::Provider { reason: reason.to_owned(), message })
    }

    fn class_problem(class: &Class, control_plane: Option<&str>) -> Option<String> {
        // Karpenter takes from its own settings what Tenon's checks would miss in an AKSNodeClass.
        class.status.as_ref().and_then(|_| predicted_problem(&class.spec, control_plane))
    }

    fn control_plane_version(class: &Class) -> Option<&str> {
        class
            .status
            .as_ref()?
            .kubernetes_version
            .as_deref()
            .filter(|_| class.spec.kubernetes_version.is_none())
    }

    fn pool_problems(pool: &NodePool) -> Vec<Problem> {
        labels::pool_problems(pool)
    }

    fn pool_warnings(pool: &NodePool) -> Vec<Problem> {
        labels::pool_warnings(pool)
    }

    fn drawback(size: &InstanceType) -> Option<String> {
        offline::drawback(size)
    }

    fn general_purpose_requirements() -> (Vec<Requirement>, &'static str) {
        let requirements = vec![
            Requirement::new(labels::SKU_FAMILY, Operator::In, ["D", "E", "F"]),
            Requirement::equals(label::ARCH, "amd64"),
            Requirement::equals(label::CAPACITY_TYPE, ON_DEMAND),
            // A catalog file may lack the label.
            Requirement::new(labels::PREMIUM_STORAGE, Operator::NotIn, ["false"]),
        ];
        (requirements, "on-demand amd64 sizes of the D, E and F families, with premium storage")
    }

    fn catalog_settings(kind: &str, class: Option<&Class>) -> Settings {
        match class {
            Some(class) => class.settings.clone().with_reservations(&class.spec, class.status.as_ref()),
            None if kind == aks::KIND.kind => {
                Settings::from_class(&AzureNodeClassSpec::of_aks()).unwrap_or_default()
            }
            None => Settings::default(),
        }
    }

    fn prices(
        region: Option<&str>,
        request: Option<&PriceRequest>,
    ) -> anyhow::Result<(Option<Self::Prices>, Provenance)> {
        let region = region.unwrap_or(DEFAULT_REGION);
        let Some(PriceRequest { endpoint, ca_bundle, cache }) = request.cloned() else {
            let note = "Sizes are from the built-in table, at East US list prices of June 2026 with the OS disk; spot prices are estimates.";
            let warning = (region != DEFAULT_REGION).then(|| format!("The prices are those of {DEFAULT_REGION}, and not of {region}. --retail-prices reads its own."));
            return Ok((None, Provenance { note: note.to_owned(), warning }));
        };
        let (endpoint, now) = (endpoint.parse().context("--prices-endpoint")?, jiff::Timestamp::now());
        let read =
            RetailSource { endpoint, ca_bundle, cache }.prices(region, now).map_err(anyhow::Error::msg)?;
        let (time, age) = (read.read_at.strftime("%Y-%m-%d %H:%M UTC"), output::age(Some(read.read_at), now));
        let note = format!(
            "Sizes are from the built-in table, at the retail list prices of {region} as read at {time} ({age} ago), with the OS disk at its East US price."
        );
        Ok((
            Some(read.prices),
            Provenance { note, warning: read.problem.map(|problem| format!("Tenon {problem}.")) },
        ))
    }

    fn builtin_catalog(
        settings: &Settings,
        region: Option<&str>,
        prices: Option<&Self::Prices>,
        nodes: &[&Labels],
    ) -> Catalog {
        let mut settings = settings.clone();
        let of_aks = nodes.iter().copied().filter(|node| node.contains_key(labels::CLUSTER));
        settings.guess_cluster_labels(of_aks.max_by_key(|node| node.contains_key(labels::VNET_GUID)));
        offline::catalog_at(&settings, region.unwrap_or(DEFAULT_REGION), prices)
    }

    fn complete_catalog(catalog: &mut Catalog) {
        offline::add_disk_types(catalog);
        catalog
            .instance_types_mut()
            .for_each(|size| size.devices = offline::nvidia_devices(&size.name, &size.capacity));
        for size in catalog.instance_types_mut().filter(|size| size.billing.flexibility.is_none()) {
            size.billing.flexibility = offline::flexibility(&size.name);
        }
    }

    /// Goes by the names of the StorageClasses that AKS installs.
    fn guess_storage_class(name: &str) -> StorageClass {
        let (driver, disk_type) = match name {
            _ if name.starts_with("azurefile") => ("file", None),
            _ if name.starts_with("azureblob") => ("blob", None),
            _ if name.contains("ultra") => ("disk", Some("UltraSSD_LRS")),
            _ if name.contains("premium-v2") || name.contains("premium2") => ("disk", Some("PremiumV2_LRS")),
            _ if name.contains("premium") => ("disk", Some("Premium_LRS")),
            _ => ("disk", None),
        };
        StorageClass {
            provisioner: format!("{driver}.csi.azure.com"),
            parameters: disk_type.map(|it| [("skuName".to_owned(), it.to_owned())].into()),
            ..StorageClass::default()
        }
    }
}
