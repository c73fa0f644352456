//! A private gallery, and AKS's community galleries.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::cloud::Cloud;
use super::protocol::{ArmError, Outcome, Reply, bad, id, invalid, not_found, text};
use super::{LOCATION, Size};

const GALLERIES: &str = "Microsoft.Compute/galleries";
const PRIVATE: &str = "images";
const UBUNTU: &str = "AKSUbuntu-38d80f77-467a-481f-a8d4-09b6d4220bd2";
const AZURE_LINUX: &str = "AKSAzureLinux-f7c7cda5-1c9a-4bdc-a222-9614c968580b";

pub(super) struct Image {
    gallery: &'static str,
    name: String,
    arch: &'static str,
    generation: &'static str,
    /// Oldest first, with the time of publication.
    pub versions: Vec<(String, Timestamp)>,
}

pub(super) fn initial() -> Vec<Image> {
    let ubuntu = |release| ["gen2", "", "gen2arm64"].map(|kind| format!("{release}{kind}containerd"));
    let azure_linux = |release| ["gen2", "", "gen2arm64"].map(|kind| format!("{release}{kind}"));
    let aks_versions = ["202607.01.0", "202608.01.0"];
    let families = [
        (PRIVATE, ["kubeadm", "kubeadm-gen1", "kubeadm-arm64"].map(str::to_owned), ["1.0.0", "1.1.0"]),
        (UBUNTU, ubuntu("2204"), aks_versions),
        (UBUNTU, ubuntu("2404"), aks_versions),
        (AZURE_LINUX, azure_linux("V2"), aks_versions),
        (AZURE_LINUX, azure_linux("V3"), aks_versions),
    ];
    let days_ago = |days: i64| tenon_runtime::now() - SignedDuration::from_hours(24 * days);
    let mut images = Vec::new();
    for (gallery, names, [old, new]) in families {
        for (name, (arch, generation)) in
            names.into_iter().zip([("x64", "V2"), ("x64", "V1"), ("Arm64", "V2")])
        {
            let versions = vec![(old.to_owned(), days_ago(60)), (new.to_owned(), days_ago(30))];
            images.push(Image { gallery, name, arch, generation, versions });
        }
    }
    images
}

impl Image {
    fn is_community(&self) -> bool {
        self.gallery != PRIVATE
    }

    fn id(&self) -> String {
        let path = format!("{}/images/{}", self.gallery, self.name);
        if self.is_community() { format!("/CommunityGalleries/{path}") } else { id(GALLERIES, &path) }
    }

    fn version(&self, name: &str) -> Option<&(String, Timestamp)> {
        if name == "latest" { self.versions.last() } else { self.versions.iter().find(|(it, _)| it == name) }
    }

    fn envelope(&self, name: &str, id: String, properties: Value) -> Value {
        let mut document = json!({"name": name, "location": LOCATION, "properties": properties});
        if self.is_community() {
            document["identifier"] = json!({"uniqueId": id});
        } else {
            document["id"] = id.into();
            document["properties"]["provisioningState"] = "Succeeded".into();
        }
        document
    }

    fn document(&self) -> Value {
        let features = match self.generation {
            "V2" => json!([
                {"name": "DiskControllerTypes", "value": "SCSI, NVMe"},
                {"name": "SecurityType", "value": "TrustedLaunchSupported"},
            ]),
            _ => json!([]),
        };
        let properties = json!({
            "osType": "Linux",
            "osState": "Generalized",
            "identifier": {"publisher": "sandbox", "offer": self.gallery, "sku": self.name},
            "architecture": self.arch,
            "hyperVGeneration": self.generation,
            "features": features,
        });
        self.envelope(&self.name, self.id(), properties)
    }

    fn version_document(&self, (name, published): &(String, Timestamp)) -> Value {
        let mut properties = json!({"publishedDate": published, "excludeFromLatest": false});
        if !self.is_community() {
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
}

impl Cloud {
    pub fn image(&self, community: bool, gallery: &str, name: &str, path: &[&str]) -> Outcome {
        let missing = || not_found(GALLERIES, &[&[gallery, "images", name], path].concat().join("/"));
        let image = self.images.iter().find(|image| {
            image.is_community() == community
                && image.gallery.eq_ignore_ascii_case(gallery)
                && image.name.eq_ignore_ascii_case(name)
        });
        let image = image.ok_or_else(missing)?;
        match path {
            [] => Ok(Reply::ok(image.document())),
            ["versions"] => Ok(Reply::list(image.versions.iter().map(|it| image.version_document(it)))),
            ["versions", version] => {
                Ok(Reply::ok(image.version_document(image.version(version).ok_or_else(missing)?)))
            }
            _ => Err(missing()),
        }
    }

    /// The version that a VM's image reference means, if that image boots on the size.
    pub fn resolve_image(&self, reference: &Value, size: &Size) -> Outcome<String> {
        let (community, wanted) = match (text(reference, "/id"), text(reference, "/communityGalleryImageId"))
        {
            (Some(id), None) => (false, id),
            (None, Some(id)) => (true, id),
            _ => return Err(invalid("imageReference", "give either id or communityGalleryImageId")),
        };
        let lower = wanted.to_lowercase();
        let (definition, version) = lower.split_once("/versions/").unwrap_or((&lower, "latest"));
        let (image, (version, _)) = (self.images.iter())
            .find(|image| image.is_community() == community && image.id().eq_ignore_ascii_case(definition))
            .and_then(|image| Some((image, image.version(version)?)))
            .ok_or_else(|| {
                let message =
                    format!("The gallery image {wanted} is not available in the {LOCATION} region.");
                ArmError::new(404, "GalleryImageNotFound", message)
            })?;
        image.check_boots_on(size)?;
        Ok(version.clone())
    }
}
