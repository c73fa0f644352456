//! The settings of a cluster that Tenon cannot serve, and those that it serves with a warning.

use tenon_api::text;
use tenon_azure::AzureCloud;
use tenon_report::input::FieldError;

use super::{AutoProvisioning, Field};

/// What follows if the field at `path` has `value`, in any letter case.
struct Rule {
    path: &'static str,
    value: Setting,
    consequence: &'static str,
}

enum Setting {
    Is(&'static str),
    Off,
    /// Anything but null, empty text or an empty list.
    Any,
}

const AUTO_PROVISIONING: Rule = Rule {
    path: "nodeProvisioningProfile.mode",
    value: Setting::Is("Auto"),
    consequence: "node auto-provisioning is on, and would buy nodes for the same pods as Tenon. Once its nodes are \
                  gone, turn it off with `az aks update --node-provisioning-mode Manual`",
};

const AUTOMATIC: Rule = Rule {
    path: "sku.name",
    value: Setting::Is("Automatic"),
    consequence: "AKS Automatic provisions its own nodes, and locks the node resource group. Use a cluster of the \
                  Base SKU",
};

const NO_PROXY: &str = "Tenon cannot set a node up to use an HTTP proxy";
/// Of Kubernetes 1.
const OLDEST_MINOR: u32 = 30;

const OBSTACLES: &[Rule] = &[
    Rule {
        path: "nodeResourceGroupProfile.restrictionLevel",
        value: Setting::Is("ReadOnly"),
        consequence: "the node resource group is locked, so no role lets Tenon create a VM in it. Lift the lockdown \
                      with `az aks update --nrg-lockdown-restriction-level Unrestricted`",
    },
    Rule {
        path: "networkProfile.networkPlugin",
        value: Setting::Is("kubenet"),
        consequence: "Tenon cannot set a node up for kubenet. Move the cluster to Azure CNI Overlay",
    },
    Rule {
        path: "networkProfile.loadBalancerSku",
        value: Setting::Is("basic"),
        consequence: "Tenon's nodes need a Standard load balancer",
    },
    Rule { path: "httpProxyConfig.httpProxy", value: Setting::Any, consequence: NO_PROXY },
    Rule { path: "httpProxyConfig.httpsProxy", value: Setting::Any, consequence: NO_PROXY },
    Rule {
        path: "bootstrapProfile.artifactSource",
        value: Setting::Is("Cache"),
        consequence: "the cluster is network isolated, and Tenon's nodes download from Microsoft's public hosts",
    },
    Rule {
        path: "extendedLocation.name",
        value: Setting::Any,
        consequence: "Tenon cannot place a VM in an extended zone",
    },
];

const POD_SUBNET: Rule = Rule {
    path: "podSubnetId",
    value: Setting::Any,
    consequence: "Tenon cannot set a node up for Azure CNI with a pod subnet",
};

const FIREWALL: &str = "new nodes download from mcr.microsoft.com and packages.aks.azure.com. Let them through \
                        your firewall";

const WARNINGS: &[Rule] = &[
    AUTO_PROVISIONING,
    Rule {
        path: "networkProfile.networkPlugin",
        value: Setting::Is("none"),
        consequence: "your own CNI must run on each new node. If it taints new nodes, list that taint in the pool's \
                      startupTaints",
    },
    Rule {
        path: "networkProfile.networkPolicy",
        value: Setting::Is("calico"),
        consequence: "Tenon does not set a node up for Calico. Check on the first node that policies are enforced",
    },
    Rule {
        path: "networkProfile.outboundType",
        value: Setting::Is("userDefinedRouting"),
        consequence: FIREWALL,
    },
    Rule { path: "networkProfile.outboundType", value: Setting::Is("none"), consequence: FIREWALL },
    Rule {
        path: "securityProfile.customCaTrustCertificates",
        value: Setting::Any,
        consequence: "Tenon's nodes will not trust these certificate authorities",
    },
    Rule {
        path: "enableRbac",
        value: Setting::Off,
        consequence: "a cluster without Kubernetes RBAC may not accept the bootstrap tokens with which nodes join",
    },
];

impl Rule {
    fn check(&self, object: &Field) -> Result<Option<FieldError>, FieldError> {
        let field = object.at(self.path)?;
        let applies = match self.value {
            Setting::Is(value) => object.is(self.path, value)?,
            Setting::Off => object.flag(self.path)? == Some(false),
            Setting::Any if field.value().is_array() => !field.items()?.is_empty(),
            Setting::Any => field.text()?.is_some(),
        };
        Ok(applies.then(|| field.error(self.consequence)))
    }
}

/// Each cause for which Tenon cannot serve the cluster.
pub fn obstacles(root: &Field, auto_provisioning: AutoProvisioning) -> Result<Vec<FieldError>, FieldError> {
    // It implies other obstacles, whose remedies it forbids.
    if let Some(automatic) = AUTOMATIC.check(root)? {
        return Ok(vec![automatic]);
    }
    let mut found = Vec::new();
    let refused = (auto_provisioning == AutoProvisioning::Refuse).then_some(&AUTO_PROVISIONING);
    for rule in refused.into_iter().chain(OBSTACLES) {
        found.extend(rule.check(root)?);
    }
    for pool in root.at("agentPoolProfiles")?.items()? {
        if let Some(obstacle) = POD_SUBNET.check(&pool)? {
            found.push(obstacle);
            break;
        }
    }
    for family in root.at("networkProfile.ipFamilies")?.items()? {
        if family.required_text()?.eq_ignore_ascii_case("IPv6") {
            found.push(family.error("the cluster uses IPv6, and Tenon's nodes get only IPv4 addresses"));
        }
    }
    let version = root.at("currentKubernetesVersion")?;
    let minor =
        version.text()?.and_then(|text| text.strip_prefix("1.")?.split('.').next()?.parse::<u32>().ok());
    if minor.is_some_and(|minor| minor < OLDEST_MINOR) {
        found.push(version.error(format!("Tenon needs Kubernetes 1.{OLDEST_MINOR} or later")));
    }
    let principal = root.at("servicePrincipalProfile.clientId")?;
    if principal.text()?.is_some_and(|id| !id.eq_ignore_ascii_case("msi")) {
        found.push(principal.error(
            "the cluster uses a service principal, and Tenon's nodes need a kubelet identity. Run `az aks update \
             --enable-managed-identity`, and upgrade the node pools' images",
        ));
    }
    Ok(found)
}

pub fn warnings(root: &Field, cloud: AzureCloud) -> Result<Vec<FieldError>, FieldError> {
    let mut found = Vec::new();
    for rule in WARNINGS {
        found.extend(rule.check(root)?);
    }
    let (pools, mut autoscaled) = (root.at("agentPoolProfiles")?, Vec::new());
    for pool in pools.items()? {
        if pool.is_on("enableAutoScaling")? && !pool.is("osType", "Windows")? {
            autoscaled.push(pool.at("name")?.required_text()?);
        }
    }
    if !autoscaled.is_empty() {
        found.push(pools.error(format!(
            "the cluster autoscaler is on for {}, and may buy nodes for the same pods as Tenon. Turn it off with \
             `az aks nodepool update --disable-cluster-autoscaler`",
            text::list(autoscaled, 5)
        )));
    }
    if cloud != AzureCloud::Public {
        found.push(root.at("location")?.error(
            "AKS's community images and download hosts may not exist in a sovereign cloud. If the class's \
             ImagesReady is false, name your own in spec.images",
        ));
    }
    Ok(found)
}
