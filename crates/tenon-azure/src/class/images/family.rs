//! The images that AKS publishes, and which of them an `imageFamily` stands for.

use super::{gallery::COMMUNITY, split_version};
use crate::{
    arm::Arm,
    class::{Architecture, AzureNodeClassSpec, CheckFailure, ImageFamily, ResolvedImage, Version},
    options::AzureCloud,
};

const UBUNTU_GALLERY: &str = "AKSUbuntu-38d80f77-467a-481f-a8d4-09b6d4220bd2";
const AZURE_LINUX_GALLERY: &str = "AKSAzureLinux-f7c7cda5-1c9a-4bdc-a222-9614c968580b";

/// A release of an operating system. The names are those of the label `os-sku-effective`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum System {
    Ubuntu2204,
    Ubuntu2404,
    AzureLinux2,
    AzureLinux3,
}

impl System {
    pub const AZURE_LINUX_2_WITHDRAWN: &str =
        "AKS has withdrawn Azure Linux V2, so use Kubernetes 1.32 or later, which gets V3, or Ubuntu";

    /// An unknown Kubernetes version counts as the newest.
    pub fn of(spec: &AzureNodeClassSpec, kubernetes: Option<Version>) -> Self {
        match spec.image_family.unwrap_or_default() {
            // As in Karpenter, so that a migrated class keeps its release.
            ImageFamily::Ubuntu if spec.trusted_launch().is_some() => Self::Ubuntu2204,
            family => Self::of_family(family, kubernetes),
        }
    }

    fn of_family(family: ImageFamily, kubernetes: Option<Version>) -> Self {
        let from = |minor| kubernetes.is_none_or(|version| version.is_at_least(1, minor));
        match family {
            ImageFamily::Ubuntu if from(34) => Self::Ubuntu2404,
            ImageFamily::Ubuntu2404 => Self::Ubuntu2404,
            ImageFamily::Ubuntu | ImageFamily::Ubuntu2204 => Self::Ubuntu2204,
            ImageFamily::AzureLinux if from(32) => Self::AzureLinux3,
            ImageFamily::AzureLinux => Self::AzureLinux2,
        }
    }

    fn image_id(self, variant: &str) -> String {
        let (gallery, release, suffix) = match self {
            Self::Ubuntu2204 => (UBUNTU_GALLERY, "2204", "containerd"),
            Self::Ubuntu2404 => (UBUNTU_GALLERY, "2404", "containerd"),
            Self::AzureLinux2 => (AZURE_LINUX_GALLERY, "V2", ""),
            Self::AzureLinux3 => (AZURE_LINUX_GALLERY, "V3", ""),
        };
        format!("{COMMUNITY}{gallery}/images/{release}{variant}{suffix}")
    }

    /// Adds the likely cause to a failure to find one of this release's images.
    pub(super) fn explain(self, mut failure: CheckFailure, arm: &Arm) -> CheckFailure {
        let cause = match self {
            _ if failure.reason.as_deref() != Some("ImageNotFound") => return failure,
            _ if arm.options.cloud != AzureCloud::Public => {
                "imageFamily names galleries of Azure's public cloud, so set images instead"
            }
            Self::AzureLinux2 => Self::AZURE_LINUX_2_WITHDRAWN,
            _ => return failure,
        };
        failure.message = format!("{}; {cause}", failure.message);
        failure
    }
}

impl ResolvedImage {
    /// The images of the class's family as AKS builds them, without versions.
    pub(crate) fn of_family(spec: &AzureNodeClassSpec, kubernetes: Option<Version>) -> Vec<Self> {
        let trusted_launch = spec.trusted_launch().is_some();
        let variants: &[_] = if trusted_launch {
            &[("gen2TL", Architecture::Amd64, 2)]
        } else {
            &[
                ("gen2", Architecture::Amd64, 2),
                ("", Architecture::Amd64, 1),
                ("gen2arm64", Architecture::Arm64, 2),
            ]
        };
        let image = |&(variant, architecture, hyper_v_generation): &(&str, Architecture, i32)| Self {
            id: System::of(spec, kubernetes).image_id(variant),
            architecture,
            hyper_v_generation,
            nvme: hyper_v_generation == 2,
            trusted_launch,
            plan: None,
        };
        variants.iter().map(image).collect()
    }
}

impl AzureNodeClassSpec {
    /// Earlier releases gave a Trusted Launch class its family's plain Gen2 image. If `booted` is that, this returns
    /// the ID of the image that it stands for, without a version, so that its node does not drift for the name alone.
    pub(in crate::class) fn trusted_launch_twin(
        &self,
        booted: &str,
        kubernetes: Option<Version>,
    ) -> Option<String> {
        let plain = System::of_family(self.image_family.unwrap_or_default(), kubernetes).image_id("gen2");
        let is_twin = self.images.is_empty()
            && self.trusted_launch().is_some()
            && split_version(booted).0.eq_ignore_ascii_case(&plain);
        is_twin.then(|| System::of(self, kubernetes).image_id("gen2TL"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_family_follows_the_kubernetes_version() {
        let first = |family, version| System::of_family(family, Version::parse(version)).image_id("gen2");
        assert!(first(ImageFamily::Ubuntu, "1.33.5").ends_with("/images/2204gen2containerd"));
        assert!(first(ImageFamily::Ubuntu, "1.34.0").ends_with("/images/2404gen2containerd"));
        assert!(first(ImageFamily::AzureLinux, "1.31.0").ends_with("/images/V2gen2"));
    }
}
