//! Checks a class against Azure and the cluster. It only reads, so `tenon doctor` uses it too.

use std::sync::Arc;

use kube::Client;
use serde_json::Value;
use tenon_api::{Condition, Status, names::condition::VALIDATION_SUCCEEDED};

use super::{AzureNodeClass, AzureNodeClassSpec, BootstrapMode, Fingerprint, ResolvedImage, Version, images};
use crate::{
    arm::{Arm, ArmError, segment},
    bootstrap::{self, AksCluster, ApiServer},
    catalog::Settings,
    options::Options,
};

/// Why a check did not pass.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Problem {
    /// `None` when the check could not be made, which says nothing about the class.
    pub reason: Option<String>,
    pub message: String,
}

impl Problem {
    pub fn wrong(reason: &str, message: impl Into<String>) -> Self {
        Self { reason: Some(reason.into()), message: message.into() }
    }

    pub fn unknown(message: impl Into<String>) -> Self {
        Self { reason: None, message: message.into() }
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
    pub settings: Settings,
}

impl Resolved {
    pub fn revision(&self) -> String {
        let images: Vec<_> = self.settings.images.iter().map(|image| image.id.as_str()).collect();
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
    pub outcomes: [(&'static str, Option<Problem>); 5],
    pub resolved: Option<Arc<Resolved>>,
}

impl Checks {
    /// The first thing known to be wrong.
    pub fn fault(&self) -> Option<&Problem> {
        self.outcomes
            .iter()
            .filter_map(|(_, problem)| problem.as_ref())
            .find(|problem| problem.reason.is_some())
    }

    pub fn conditions(&self) -> impl Iterator<Item = Condition> {
        self.outcomes.iter().map(|(kind, problem)| match problem {
            None => Condition::met(kind, ""),
            Some(Problem { reason: Some(reason), message }) => {
                Condition::new(kind, Status::False, reason, message)
            }
            Some(Problem { reason: None, message }) => {
                Condition::new(kind, Status::Unknown, "CheckFailed", message)
            }
        })
    }
}

#[derive(Clone)]
pub(crate) struct Resolver {
    pub arm: Arc<Arm>,
    pub client: Client,
    pub options: Arc<Options>,
}

impl Resolver {
    /// `previous` holds the images that the class last resolved to. Only a process that launches
    /// needs the template's Secret, and so asks for `with_secret`.
    pub async fn check(
        &self,
        class: &AzureNodeClass,
        previous: &[ResolvedImage],
        with_secret: bool,
    ) -> Checks {
        let mut spec = class.spec.clone();
        spec.vnet_subnet_id = spec.vnet_subnet_id.or_else(|| self.options.subnet_id.clone());

        let valid = self.validate(&spec);
        let software = async {
            let version = self.version(&spec).await;
            let images = match &version {
                Ok(version) => images::resolve(&self.arm, &spec, *version, previous).await,
                Err(_) => Err(Problem::unknown("images depend on the Kubernetes version")),
            };
            (version, images)
        };
        let joining = async {
            let api_server = ApiServer::discover(&self.client, &spec.bootstrap).await?;
            if with_secret {
                bootstrap::template_secrets(&self.client, &spec).await?;
            }
            Ok::<_, Problem>(api_server)
        };
        let ((version, images), network, api_server) = tokio::join!(software, self.network(&spec), joining);

        let outcomes = [
            (VALIDATION_SUCCEEDED, valid.as_ref().err().cloned()),
            ("KubernetesVersionReady", version.as_ref().err().cloned()),
            ("ImagesReady", images.as_ref().err().cloned()),
            ("SubnetsReady", network.as_ref().err().cloned()),
            ("BootstrapReady", api_server.as_ref().err().cloned()),
        ];
        let (Ok(settings), Ok(version), Ok(images), Ok((subnet_id, aks)), Ok(api_server)) =
            (valid, version, images, network, api_server)
        else {
            return Checks { outcomes, resolved: None };
        };
        let fingerprint = Fingerprint::of(&spec);
        let resolved = Resolved {
            name: class.metadata.name.clone().unwrap_or_default(),
            settings: Settings {
                images,
                labels: bootstrap::labels(&spec, aks.as_ref(), Some(version)),
                ..settings
            },
            hash: fingerprint.hash(),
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
    fn validate(&self, spec: &AzureNodeClassSpec) -> Result<Settings, Problem> {
        let wrong = |message: String| Problem::wrong("AzureNodeClassValidationFailed", message);
        if spec.bootstrap.mode == BootstrapMode::Aks {
            if spec.bootstrap.aks.as_ref().is_none_or(|aks| aks.kubelet_identity.is_none()) {
                return Err(wrong(
                    "set bootstrap.aks.kubeletIdentity to the cluster's kubelet identity".into(),
                ));
            }
            if self.options.tenant_id.is_none() {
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
        Settings::from_class(spec).map_err(|error| wrong(error.to_string()))
    }

    async fn version(&self, spec: &AzureNodeClassSpec) -> Result<Version, Problem> {
        let unknown =
            |cause: String| Problem::unknown(format!("cannot read the control plane's version: {cause}"));
        let info = crate::in_time(self.client.apiserver_version()).await.map_err(unknown)?;
        let control_plane = Version::parse(&info.git_version).ok_or_else(|| unknown(info.git_version))?;
        control_plane.for_nodes(spec.kubernetes_version.as_deref())
    }

    async fn network(&self, spec: &AzureNodeClassSpec) -> Result<(String, Option<AksCluster>), Problem> {
        let subnet =
            spec.vnet_subnet_id.clone().filter(|id| segment(id, "subnets").is_some()).ok_or_else(|| {
                Problem::wrong(
                    "SubnetNotSet",
                    "set vnetSubnetID, or the controller's --azure-subnet-id, to a subnet's ID",
                )
            })?;
        self.arm.get::<serde::de::IgnoredAny>(&subnet).await.map_err(Problem::reading("Subnet", &subnet))?;
        if spec.bootstrap.mode != BootstrapMode::Aks {
            return Ok((subnet, None));
        }

        let vnet_id = subnet.rsplitn(3, '/').last().unwrap_or_default();
        let vnet: Value = self.arm.get(vnet_id).await.map_err(Problem::reading("Subnet", vnet_id))?;
        let scope = &self.arm.scope;
        let aks = AksCluster {
            tenant_id: self.options.tenant_id.clone().unwrap_or_default(),
            subscription_id: scope.subscription.clone(),
            resource_group: scope.resource_group.clone(),
            location: scope.location.clone(),
            subnet_id: subnet.clone(),
            vnet_guid: vnet["properties"]["resourceGuid"].as_str().unwrap_or_default().into(),
            security_group_id: match &spec.network_security_group_id {
                Some(id) => id.clone(),
                None => self.aks_security_group().await?,
            },
        };
        aks.check_labels(spec).map_err(|message| Problem::wrong("SubnetUnsuitable", message))?;
        Ok((subnet, Some(aks)))
    }

    async fn aks_security_group(&self) -> Result<String, Problem> {
        let collection = self.arm.scope.in_group("Microsoft.Network/networkSecurityGroups");
        let groups: Vec<Value> =
            self.arm.list(&collection).await.map_err(Problem::reading("SecurityGroup", &collection))?;
        let mut names = groups.iter().filter_map(|group| group["name"].as_str());
        let name = names
            .find(|name| name.starts_with("aks-agentpool-") && name.ends_with("-nsg"))
            .ok_or_else(|| {
                let group = &self.arm.scope.resource_group;
                Problem::wrong(
                    "SecurityGroupNotFound",
                    format!("{group} has no aks-agentpool-*-nsg: set networkSecurityGroupID"),
                )
            })?;
        Ok(format!("{collection}/{name}"))
    }
}
