//! Checks a class against Azure and the cluster. It only reads, so `tenon doctor` uses it too.

use std::sync::Arc;

use serde_json::Value;
use tenon_api::{Condition, ImageState, ImageVersion, Status, names::condition::VALIDATION_SUCCEEDED};
use tenon_planner::NodeFeatures;
use tenon_runtime::Client;

use super::{
    AzureNodeClass, AzureNodeClassSpec, BootstrapMode, Fingerprint, ImageHistory, ReservedUnits, Version,
    images,
};
use crate::{
    arm::{Arm, ArmError, DEPLOY_TO_RESERVATION, segment},
    bootstrap::{self, AksCluster, ApiServer},
    catalog::CatalogInputs,
    instance::claim_name,
    options::Options,
};

/// Why a check did not pass.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct CheckFailure {
    /// `None` when the check could not be made, which says nothing about the class.
    pub reason: Option<String>,
    pub message: String,
}

impl CheckFailure {
    pub fn wrong(reason: &str, message: impl Into<String>) -> Self {
        Self { reason: Some(reason.into()), message: message.into() }
    }

    pub fn unknown(message: impl Into<String>) -> Self {
        Self { reason: None, message: message.into() }
    }

    pub fn condition(&self, kind: &str) -> Condition {
        match &self.reason {
            Some(reason) => Condition::new(kind, Status::False, reason, &self.message),
            None => Condition::new(kind, Status::Unknown, "CheckFailed", &self.message),
        }
    }

    pub fn reading<'a>(kind: &'a str, id: &'a str) -> impl Fn(ArmError) -> Self + 'a {
        move |error| Self {
            reason: error
                .is_definite()
                .then(|| format!("{kind}{}", if error.is_not_found() { "NotFound" } else { "Unreadable" })),
            message: format!("cannot read {id}: {error}"),
        }
    }
}

/// A class that passed every check, with all that a launch needs.
#[derive(Debug, PartialEq)]
pub(crate) struct Resolved {
    pub name: String,
    /// With the controller's defaults filled in.
    pub spec: AzureNodeClassSpec,
    pub fingerprint: Fingerprint,
    pub hash: String,
    pub version: Version,
    pub subnet_id: String,
    pub api_server: ApiServer,
    pub aks: Option<AksCluster>,
    pub catalog_inputs: CatalogInputs,
    pub image_versions: Vec<ImageVersion>,
    /// Why the capacity reservation group is not used. Nodes are bought without it meanwhile.
    pub reservation_problem: Option<CheckFailure>,
}

impl Resolved {
    /// The image versions, with the verdicts that have come since the check.
    pub fn judged_versions(&self, verdicts: &[ImageVersion]) -> Vec<ImageVersion> {
        let mut versions = self.image_versions.clone();
        images::judge(&mut versions, verdicts);
        versions
    }

    pub fn image_history(&self) -> ImageHistory {
        let in_use = self.catalog_inputs.images.iter().map(|image| image.id.clone()).collect();
        ImageHistory { in_use, versions: self.image_versions.clone(), of_claims: None }
    }

    /// The ID of the candidate among the other versions of an image.
    pub fn candidate_for(&self, id: &str) -> Option<&str> {
        let image = |id| images::split_version(id).0;
        let mut candidates =
            self.image_versions.iter().filter(|it| it.state == ImageState::Candidate && !it.is(id));
        candidates.find(|it| image(&it.id).eq_ignore_ascii_case(image(id))).map(|it| it.id.as_str())
    }

    /// Candidates count, so that a halt or a back-off neither keeps a new one from being tried nor outlives a failed one.
    pub fn revision(&self, verdicts: &[ImageVersion]) -> String {
        let versions = self.judged_versions(verdicts);
        let candidates =
            versions.iter().filter(|it| it.state == ImageState::Candidate).map(|it| it.id.as_str());
        let images: Vec<_> =
            self.catalog_inputs.images.iter().map(|image| image.id.as_str()).chain(candidates).collect();
        crate::sha256_hex(format!("{} {} {}", self.hash, self.version, images.join(" ")).as_bytes())[..16]
            .into()
    }

    /// AKS attaches its security group to the subnet, unless the VNet is the user's own.
    pub fn security_group(&self) -> Option<&str> {
        let own_vnet = |aks: &&AksCluster| {
            segment(&self.subnet_id, "resourceGroups")
                .is_none_or(|group| !group.eq_ignore_ascii_case(&aks.resource_group))
        };
        let of_aks = self.aks.as_ref().filter(own_vnet).map(|aks| aks.security_group_id.as_str());
        self.spec.network_security_group_id.as_deref().or(of_aks)
    }
}

pub(crate) struct Checks {
    /// By condition type.
    pub outcomes: [(&'static str, Option<CheckFailure>); 5],
    pub resolved: Option<Arc<Resolved>>,
}

impl Checks {
    /// The first check that showed the class to be wrong, as opposed to one that could not be made.
    pub fn definite_failure(&self) -> Option<&CheckFailure> {
        self.outcomes
            .iter()
            .filter_map(|(_, failure)| failure.as_ref())
            .find(|failure| failure.reason.is_some())
    }

    pub fn conditions(&self) -> impl Iterator<Item = Condition> {
        self.outcomes.iter().map(|(kind, failure)| match failure {
            None => Condition::met(kind, ""),
            Some(failure) => failure.condition(kind),
        })
    }
}

#[cfg(test)]
impl Checks {
    const KINDS: [&str; 5] = ["A", "B", "C", "D", "E"];

    pub fn passed() -> Self {
        let spec = AzureNodeClassSpec::default();
        let resolved = Resolved {
            name: "default".into(),
            fingerprint: Fingerprint::of(&spec),
            spec,
            hash: "hash".into(),
            version: Version::parse("1.34.0").unwrap(),
            subnet_id: String::new(),
            api_server: ApiServer { endpoint: String::new(), ca_pem: String::new(), ca_pins: Vec::new() },
            aks: None,
            catalog_inputs: CatalogInputs::default(),
            image_versions: Vec::new(),
            reservation_problem: None,
        };
        Self { outcomes: Self::KINDS.map(|kind| (kind, None)), resolved: Some(resolved.into()) }
    }

    pub fn failed(failure: CheckFailure) -> Self {
        Self { outcomes: Self::KINDS.map(|kind| (kind, Some(failure.clone()))), resolved: None }
    }
}

#[derive(Clone)]
pub(crate) struct Resolver {
    pub arm: Arc<Arm>,
    pub client: Client,
    pub options: Arc<Options>,
}

impl Resolver {
    /// Only a process that launches needs the template's Secret, and so asks for `with_secret`.
    pub async fn check(&self, class: &AzureNodeClass, previous: &ImageHistory, with_secret: bool) -> Checks {
        let mut spec = class.spec.clone();
        spec.vnet_subnet_id = spec.vnet_subnet_id.or_else(|| self.options.subnet_id.clone());

        let valid = async {
            let inputs = Self::validate(&spec, self.options.tenant_id.is_some())?;
            if let Some(id) = &spec.disk_encryption_set_id {
                let read = self.arm.get::<serde::de::IgnoredAny>(id).await;
                read.map_err(CheckFailure::reading("DiskEncryptionSet", id))?;
            }
            match self.reservations(&spec).await {
                Ok(reservations) => Ok((CatalogInputs { reservations, ..inputs }, None)),
                Err(unknown) if unknown.reason.is_none() => Err(unknown),
                Err(problem) => Ok((inputs, Some(problem))),
            }
        };
        let software = async {
            let version = self.version(&spec).await;
            let images = match &version {
                Ok(version) => images::resolve(&self.arm, &spec, *version, previous).await,
                Err(_) => Err(CheckFailure::unknown("images depend on the Kubernetes version")),
            };
            (version, images)
        };
        let joining = async {
            let api_server = ApiServer::discover(&self.client, &spec.bootstrap).await?;
            if with_secret {
                bootstrap::template_secrets(&self.client, &spec).await?;
            }
            Ok::<_, CheckFailure>(api_server)
        };
        let (valid, (version, images), network, api_server) =
            tokio::join!(valid, software, self.network(&spec), joining);

        let outcomes = [
            (VALIDATION_SUCCEEDED, valid.as_ref().err().cloned()),
            ("KubernetesVersionReady", version.as_ref().err().cloned()),
            ("ImagesReady", images.as_ref().err().cloned()),
            ("SubnetsReady", network.as_ref().err().cloned()),
            ("BootstrapReady", api_server.as_ref().err().cloned()),
        ];
        let (
            Ok((catalog_inputs, reservation_problem)),
            Ok(version),
            Ok((images, image_versions)),
            Ok((subnet_id, aks)),
            Ok(api_server),
        ) = (valid, version, images, network, api_server)
        else {
            return Checks { outcomes, resolved: None };
        };
        let fingerprint = Fingerprint::of(&spec);
        let resolved = Resolved {
            name: class.metadata.name.clone().unwrap_or_default(),
            catalog_inputs: CatalogInputs {
                images,
                node_features: NodeFeatures::of_kubelet(|minor| version.is_at_least(1, minor)),
                labels: bootstrap::labels(&spec, aks.as_ref(), Some(version)),
                ..catalog_inputs
            },
            hash: fingerprint.hash(),
            reservation_problem,
            image_versions,
            fingerprint,
            spec,
            version,
            subnet_id,
            api_server,
            aks,
        };
        Checks { outcomes, resolved: Some(Arc::new(resolved)) }
    }

    /// What the CRD's schema cannot check.
    pub fn validate(spec: &AzureNodeClassSpec, has_tenant: bool) -> Result<CatalogInputs, CheckFailure> {
        let wrong = |message: String| CheckFailure::wrong("AzureNodeClassValidationFailed", message);
        if spec.bootstrap.mode == BootstrapMode::Aks {
            if spec.bootstrap.aks.as_ref().is_none_or(|aks| aks.kubelet_identity.is_none()) {
                return Err(wrong(
                    "set bootstrap.aks.kubeletIdentity to the cluster's kubelet identity".into(),
                ));
            }
            if !has_tenant {
                return Err(wrong("bootstrap.mode AKS needs the controller's --azure-tenant-id".into()));
            }
        }
        let mut keys = std::collections::BTreeSet::new();
        if let Some(key) = spec.tags.keys().find(|key| !keys.insert(key.to_lowercase())) {
            return Err(wrong(format!(
                "tags: {key:?} differs from another key only in case, which Azure ignores"
            )));
        }
        bootstrap::rehearse(spec).map_err(wrong)?;
        CatalogInputs::from_class(spec).map_err(|error| wrong(error.to_string()))
    }

    async fn reservations(&self, spec: &AzureNodeClassSpec) -> Result<Vec<ReservedUnits>, CheckFailure> {
        const KIND: &str = "CapacityReservationGroup";
        let (Some(id), scope) = (spec.reservation_group(), &self.arm.scope) else { return Ok(Vec::new()) };
        let unusable = |why: &str| {
            Err(CheckFailure::wrong(
                "CapacityReservationGroupUnusable",
                format!("{id} cannot be used: {why}"),
            ))
        };
        if !segment(id, "subscriptions").is_some_and(|it| it.eq_ignore_ascii_case(&scope.subscription)) {
            return unusable("it is in another subscription, whose zones have other numbers");
        } else if spec.ultra_ssd_enabled == Some(true) {
            return unusable("Azure reserves no capacity for VMs with ultraSSDEnabled");
        }
        let group: Value = self.arm.get(id).await.map_err(CheckFailure::reading(KIND, id))?;
        if !group["location"].as_str().is_some_and(|it| it.eq_ignore_ascii_case(&scope.location)) {
            return unusable(&format!("it is not in {}", scope.location));
        }
        // With the right to read alone, every launch into the group would fail.
        if !self.arm.may(id, DEPLOY_TO_RESERVATION).await.map_err(CheckFailure::reading(KIND, id))? {
            return unusable(&format!("the identity lacks {DEPLOY_TO_RESERVATION}"));
        }
        let (collection, mut members) = (format!("{id}/capacityReservations"), Vec::new());
        for listed in
            self.arm.list::<Value>(&collection).await.map_err(CheckFailure::reading(KIND, &collection))?
        {
            let path =
                format!("{collection}/{}?$expand=instanceView", listed["name"].as_str().unwrap_or_default());
            let member = self.arm.find(&path).await.map_err(CheckFailure::reading(KIND, &path))?;
            members.extend(member.and_then(|it| {
                ReservedUnits::of(&it, |vm| claim_name(scope, &format!("azure://{vm}")).is_some())
            }));
        }
        Ok(members)
    }

    async fn version(&self, spec: &AzureNodeClassSpec) -> Result<Version, CheckFailure> {
        let unknown = |cause: String| {
            CheckFailure::unknown(format!("cannot read the control plane's version: {cause}"))
        };
        let info = self.client.apiserver_version().await.map_err(crate::api_cause).map_err(unknown)?;
        let control_plane = Version::parse(&info.git_version).ok_or_else(|| unknown(info.git_version))?;
        control_plane.for_nodes(spec.kubernetes_version.as_deref())
    }

    async fn network(&self, spec: &AzureNodeClassSpec) -> Result<(String, Option<AksCluster>), CheckFailure> {
        let subnet =
            spec.vnet_subnet_id.clone().filter(|id| segment(id, "subnets").is_some()).ok_or_else(|| {
                CheckFailure::wrong(
                    "SubnetNotSet",
                    "set vnetSubnetID, or the controller's --azure-subnet-id, to a subnet's ID",
                )
            })?;
        self.arm
            .get::<serde::de::IgnoredAny>(&subnet)
            .await
            .map_err(CheckFailure::reading("Subnet", &subnet))?;
        if spec.bootstrap.mode != BootstrapMode::Aks {
            return Ok((subnet, None));
        }

        let scope = &self.arm.scope;
        let aks = AksCluster {
            tenant_id: self.options.tenant_id.clone().unwrap_or_default(),
            subscription_id: scope.subscription.clone(),
            resource_group: scope.resource_group.clone(),
            location: scope.location.clone(),
            subnet_id: subnet.clone(),
            vnet_guid: self.vnet_guid(spec, &subnet).await?,
            security_group_id: match &spec.network_security_group_id {
                Some(id) => id.clone(),
                None => self.aks_security_group().await?,
            },
        };
        aks.check_labels(spec).map_err(|message| CheckFailure::wrong("SubnetUnsuitable", message))?;
        Ok((subnet, Some(aks)))
    }

    /// Only the overlay needs it, and a role on the subnet does not allow reading it. Otherwise it is empty.
    async fn vnet_guid(&self, spec: &AzureNodeClassSpec, subnet: &str) -> Result<String, CheckFailure> {
        let plugin = spec.bootstrap.aks.as_ref().and_then(|aks| aks.network_plugin).unwrap_or_default();
        if plugin != super::NetworkPlugin::Overlay {
            return Ok(String::new());
        }
        let id = subnet.rsplitn(3, '/').last().unwrap_or_default();
        let vnet: Value = self.arm.get(id).await.map_err(CheckFailure::reading("Subnet", id))?;
        Ok(vnet["properties"]["resourceGuid"].as_str().unwrap_or_default().into())
    }

    async fn aks_security_group(&self) -> Result<String, CheckFailure> {
        let collection = self.arm.scope.in_group("Microsoft.Network/networkSecurityGroups");
        let groups: Vec<Value> =
            self.arm.list(&collection).await.map_err(CheckFailure::reading("SecurityGroup", &collection))?;
        let mut names = groups.iter().filter_map(|group| group["name"].as_str());
        let name = names
            .find(|name| name.starts_with("aks-agentpool-") && name.ends_with("-nsg"))
            .ok_or_else(|| {
                let group = &self.arm.scope.resource_group;
                CheckFailure::wrong(
                    "SecurityGroupNotFound",
                    format!("{group} has no aks-agentpool-*-nsg: set networkSecurityGroupID"),
                )
            })?;
        Ok(format!("{collection}/{name}"))
    }
}
