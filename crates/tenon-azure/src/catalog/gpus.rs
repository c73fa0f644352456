//! Which GPU sizes a class can use. On AKS the image decides, as it brings the driver or refuses the GPU.

use super::sku::Sku;
use crate::{
    class::{Architecture, AzureNodeClassSpec, BootstrapMode, ImageFamily},
    sizes::SizeName,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum GpuSupport {
    /// The image and its driver are the user's own.
    Any,
    Aks {
        installs_driver: bool,
        is_azure_linux: bool,
    },
}

impl GpuSupport {
    pub fn of(spec: &AzureNodeClassSpec) -> Self {
        if spec.bootstrap.mode != BootstrapMode::Aks {
            return Self::Any;
        }
        let is_azure_linux = spec.images.is_empty() && spec.image_family == Some(ImageFamily::AzureLinux);
        Self::Aks { installs_driver: spec.installs_gpu_driver(), is_azure_linux }
    }

    /// It names the series that are known not to work, so that a new one is usable without a release of Tenon.
    pub fn admits(self, sku: &Sku, name: &SizeName<'_>) -> bool {
        let Self::Aks { installs_driver, is_azure_linux } = self else { return true };
        let is_nvidia = name.gpu_manufacturer() == "nvidia";
        let series = (name.capitals, name.version);
        let is_unsupported = matches!(series, ("NV", Some("2" | "4")) | ("NG" | "NP", _));
        // Only NVIDIA's driver is ever asked for, so `gpu.mode` makes no difference to other GPUs.
        let lacks_driver = is_nvidia && sku.architecture != Some(Architecture::Amd64);
        let needs_ubuntu = !is_nvidia
            || matches!(series, ("NC" | "ND" | "NV", None) | ("NC", Some("2")) | ("NV", Some("3")))
            || matches!(name.accelerator, Some("RTXPRO6000BSE" | "GB200" | "GB300"));
        !sku.has_gpu()
            || !(is_unsupported || (installs_driver && lacks_driver) || (is_azure_linux && needs_ubuntu))
    }
}
