//! A private gallery, AKS's community galleries, and a few marketplace images.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::cloud::Cloud;
use super::protocol::{ArmError, Outcome, Reply, Request, bad, id, invalid, not_found, text};
use super::{LOCATION, Size};

const GALLERIES: &str = "Microsoft.Compute/galleries";
const UBUNTU: &str = "AKSUbuntu-38d80f77-467a-481f-a8d4-09b6d4220bd2";
const AZURE_LINUX: &str = "AKSAzureLinux-f7c7cda5-1c9a-4bdc-a222-9614c968580b";

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Private,
    Community,
    Marketplace,
}

pub(super) struct Image {
    source: Source,
    /// In the marketplace, `publisher:offer`.
    gallery: &'static str,
    name: String,
    arch: &'static str,
    generation: &'static str,
    /// `TrustedLaunchSupported` allows Trusted Launch, and `TrustedLaunch` demands it.
    security_type: Option<&'static str>,
    os_type: &'static str,
    os_state: &'static str,
    /// The purchase plan that a VM must name, or null.
    plan: Value,
    /// Oldest first, with the time of publication.
    pub versions: Vec<(String, Timestamp)>,
}

pub(super) fn initial() -> Vec<Image> {
    let days_ago = |days: i64| tenon_runtime::now() - SignedDuration::from_hours(24 * days);
    let gen2 = |source, gallery, name: &str, [old, new]: [&str; 2]| Image {
        source,
        gallery,
        name: name.to_owned(),
        arch: "x64",
        generation: "V2",
        security_type: Some("TrustedLaunchSupported"),
        os_type: "Linux",
        os_state: "Generalized",
        plan: Value::Null,
        versions: vec![(old.to_owned(), days_ago(60)), (new.to_owned(), days_ago(30))],
    };
    let private = |name| gen2(Source::Private, "images", name, ["1.0.0", "1.1.0"]);
    let canonical = |name| {
        gen2(Source::Marketplace, "Canonical:ubuntu-24_04-lts", name, ["24.04.202607010", "24.04.202608010"])
    };
    let plan = json!({"publisher": "vendor", "product": "linux", "name": "paid"});
    let mut images = vec![
        private("kubeadm"),
        Image { generation: "V1", security_type: None, ..private("kubeadm-gen1") },
        Image { arch: "Arm64", ..private("kubeadm-arm64") },
        Image { plan: plan.clone(), ..private("paid") },
        Image { os_state: "Specialized", ..private("specialized") },
        Image { os_type: "Windows", ..private("windows") },
        canonical("server"),
        Image { arch: "Arm64", ..canonical("server-arm64") },
        Image { plan, ..gen2(Source::Marketplace, "vendor:linux", "paid", ["1.9.0", "1.10.0"]) },
    ];
    // AKS has withdrawn Azure Linux V2.
    for (gallery, release, suffix) in
        [(UBUNTU, "2204", "containerd"), (UBUNTU, "2404", "containerd"), (AZURE_LINUX, "V3", "")]
    {
        let aks = |variant: &str| {
            let name = format!("{release}{variant}{suffix}");
            Image {
                security_type: None,
                ..gen2(Source::Community, gallery, &name, ["202607.01.0", "202608.01.0"])
            }
        };
        images.extend([
            aks("gen2"),
            Image { generation: "V1", ..aks("") },
            Image { arch: "Arm64", ..aks("gen2arm64") },
            Image { security_type: Some("TrustedLaunch"), ..aks("gen2TL") },
        ]);
    }
    images
}

impl Image {
    fn id(&self) -> String {
        let path = format!("{}/images/{}", self.gallery, self.name);
        match self.source {
            Source::Private => id(GALLERIES, &path),
            Source::Community => format!("/CommunityGalleries/{path}"),
            Source::Marketplace => format!("{}:{}", self.gallery, self.name),
        }
    }

    fn version(&self, name: &str) -> Option<&(String, Timestamp)> {
        if name == "latest" { self.versions.last() } else { self.versions.iter().find(|(it, _)| it == name) }
    }

    fn envelope(&self, name: &str, id: String, properties: Value) -> Value {
        let mut document = json!({"name": name, "location": LOCATION, "properties": properties});
        if self.source == Source::Community {
            document["identifier"] = json!({"uniqueId": id});
        } else {
            document["id"] = id.into();
            document["properties"]["provisioningState"] = "Succeeded".into();
        }
        document
    }

    /// What a gallery's definition and a marketplace version have in common, with the plan under `plan_key`.
    fn properties(&self, plan_key: &str) -> Value {
        let controllers = (self.generation == "V2").then_some("SCSI, NVMe");
        let features = [("DiskControllerTypes", controllers), ("SecurityType", self.security_type)];
        let features =
            features.iter().filter_map(|(name, value)| Some(json!({"name": name, "value": (*value)?})));
        let mut properties = json!({
            "architecture": self.arch,
            "hyperVGeneration": self.generation,
            "features": features.collect::<Vec<_>>(),
        });
        if !self.plan.is_null() {
            properties[plan_key] = self.plan.clone();
        }
        properties
    }

    fn document(&self) -> Value {
        let mut properties = self.properties("purchasePlan");
        properties["osType"] = self.os_type.into();
        properties["osState"] = self.os_state.into();
        properties["identifier"] = json!({"publisher": "sandbox", "offer": self.gallery, "sku": self.name});
        self.envelope(&self.name, self.id(), properties)
    }

    fn version_document(&self, (name, published): &(String, Timestamp)) -> Value {
        let mut properties = json!({"publishedDate": published, "excludeFromLatest": false});
        if self.source == Source::Private {
            properties["targetRegions"] = json!([{"name": "East US", "regionalReplicaCount": 1}]);
            properties =
                json!({"publishingProfile": properties, "storageProfile": {"osDiskImage": {"sizeInGB": 30}}});
        }
        self.envelope(name, format!("{}/versions/{name}", self.id()), properties)
    }

    fn check_boots_on(&self, size: &Size) -> Outcome<()> {
        let name = &size.name;
        let message = if self.arch != size.azure_arch() {
            format!("The VM size '{name}' does not support the image's CPU architecture '{}'.", self.arch)
        } else if !size.hyper_v_generations.contains(self.generation) {
            format!(
                "The selected VM size '{name}' cannot boot Hypervisor Generation '{}'.",
                &self.generation[1..]
            )
        } else if size.disk_controllers == "NVMe" && self.generation != "V2" {
            format!("The VM size '{name}' cannot boot with an OS image that lacks the NVMe disk controller.")
        } else {
            return Ok(());
        };
        Err(bad("BadRequest", message))
    }

    fn check_suits(&self, vm: &Value) -> Outcome<()> {
        let properties = &vm["properties"];
        let trusted_launch = properties["securityProfile"]["securityType"] == "TrustedLaunch";
        if trusted_launch && self.security_type.is_none() {
            Err(bad("BadRequest", "Use of TrustedLaunch setting is not supported for the provided image."))
        } else if !trusted_launch && self.security_type == Some("TrustedLaunch") {
            Err(bad("BadRequest", "The image only supports VMs with the security type TrustedLaunch."))
        } else if vm["plan"] != self.plan {
            Err(bad("VMMarketplaceInvalidInput", "The plan in the request is not that of the image."))
        } else if self.os_state == "Specialized" && !properties["osProfile"].is_null() {
            Err(invalid("osProfile", "it is not allowed with a specialized image"))
        } else if self.os_type == "Windows" && !properties["osProfile"]["linuxConfiguration"].is_null() {
            Err(invalid("linuxConfiguration", "it is not allowed with a Windows image"))
        } else {
            Ok(())
        }
    }
}

impl Cloud {
    fn find_image(&self, source: Source, gallery: &str, name: &str) -> Option<&Image> {
        self.images.iter().find(|image| {
            image.source == source
                && image.gallery.eq_ignore_ascii_case(gallery)
                && image.name.eq_ignore_ascii_case(name)
        })
    }

    pub fn image(&self, community: bool, gallery: &str, name: &str, path: &[&str]) -> Outcome {
        let missing = || not_found(GALLERIES, &[&[gallery, "images", name], path].concat().join("/"));
        let source = if community { Source::Community } else { Source::Private };
        let image = self.find_image(source, gallery, name).ok_or_else(missing)?;
        match path {
            [] => Ok(Reply::ok(image.document())),
            ["versions"] => Ok(Reply::list(image.versions.iter().map(|it| image.version_document(it)))),
            ["versions", version] => {
                Ok(Reply::ok(image.version_document(image.version(version).ok_or_else(missing)?)))
            }
            _ => Err(missing()),
        }
    }

    /// `path` is what follows `publishers/`.
    pub fn marketplace_image(&self, request: &Request, path: &[&str]) -> Outcome {
        request.check_api_version(&["2023-09-01", "2024-03-01", "2024-07-01", "2024-11-01"])?;
        let missing = || ArmError::new(404, "NotFound", "Artifact: VMImage was not found.");
        let [publisher, "artifacttypes", "vmimage", "offers", offer, "skus", sku, "versions", rest @ ..] =
            path
        else {
            return Err(missing());
        };
        let image = self.find_image(Source::Marketplace, &format!("{publisher}:{offer}"), sku);
        let image = image.ok_or_else(missing)?;
        let entry = |(name, _): &(String, Timestamp)| json!({"name": name, "location": LOCATION});
        match rest {
            // A bare array, in the order of text and without dates.
            [] => {
                let mut versions = image.versions.clone();
                versions.sort();
                Ok(Reply::ok(versions.iter().map(entry).collect()))
            }
            [version] if *version != "latest" => {
                let mut document = entry(image.version(version).ok_or_else(missing)?);
                document["properties"] = image.properties("plan");
                document["properties"]["osDiskImage"] = json!({"operatingSystem": image.os_type});
                Ok(Reply::ok(document))
            }
            _ => Err(missing()),
        }
    }

    /// The version that a VM's image reference means, if that image suits the VM and boots on its size.
    pub fn resolve_image(&self, vm: &Value, size: &Size) -> Outcome<String> {
        let field = |name: &str| text(vm, &format!("/properties/storageProfile/imageReference/{name}"));
        let urn = ["publisher", "offer", "sku", "version"].map(field);
        let (source, wanted) = match (field("id"), field("communityGalleryImageId"), urn) {
            (Some(id), None, [None, None, None, None]) => (Source::Private, id.to_owned()),
            (None, Some(id), [None, None, None, None]) => (Source::Community, id.to_owned()),
            (None, None, [Some(publisher), Some(offer), Some(sku), Some(version)]) => {
                (Source::Marketplace, format!("{publisher}:{offer}:{sku}/versions/{version}"))
            }
            _ => {
                let forms = "give one of id, communityGalleryImageId, or publisher, offer, sku and version";
                return Err(invalid("imageReference", forms));
            }
        };
        let lower = wanted.to_lowercase();
        let (definition, version) = lower.split_once("/versions/").unwrap_or((&lower, "latest"));
        let (image, (version, _)) = (self.images.iter())
            .find(|image| image.source == source && image.id().eq_ignore_ascii_case(definition))
            .and_then(|image| Some((image, image.version(version)?)))
            .ok_or_else(|| {
                let code = if source == Source::Marketplace {
                    "PlatformImageNotFound"
                } else {
                    "GalleryImageNotFound"
                };
                ArmError::new(
                    404,
                    code,
                    format!("The image {wanted} is not available in the {LOCATION} region."),
                )
            })?;
        image.check_boots_on(size)?;
        image.check_suits(vm)?;
        Ok(version.clone())
    }
}
