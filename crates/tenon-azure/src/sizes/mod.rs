//! The built-in table of VM sizes: what offline commands plan with, what the sandbox offers, and
//! the prices of last resort.

mod name;

use serde::Serialize;

pub(crate) use self::name::SizeName;
use crate::class::Architecture;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Size {
    pub name: String,
    /// The quota family.
    pub family: &'static str,
    pub vcpus: u32,
    pub vcpus_available: u32,
    pub memory_mib: u64,
    pub arch: Architecture,
    pub gpus: u32,
    pub max_data_disks: u32,
    pub hyper_v_generations: &'static str,
    pub disk_controllers: &'static str,
    pub cache_disk_mib: u64,
    pub temp_disk_mib: u64,
    pub nvme_disk_mib: u64,
    pub premium_storage: bool,
    pub accelerated_networking: bool,
    /// Linux on-demand list price in East US, in USD per hour.
    pub price: Option<f64>,
}

pub fn builtin() -> Vec<Size> {
    include_str!("series.txt")
        .lines()
        .filter(|line| !line.starts_with('#'))
        .flat_map(|line| series(line).unwrap_or_else(|| panic!("malformed line in series.txt: {line}")))
        .collect()
}

fn series(line: &'static str) -> Option<Vec<Size>> {
    let columns: Vec<_> = line.split('|').map(str::trim).collect();
    let [pattern, family, traits, gib, usd, disks, cache, temp, nvme, sizes] = columns[..] else {
        return None;
    };
    let has = |wanted: &str| traits.split(' ').any(|word| word == wanted);
    let (disks_per_vcpu, most_disks) = disks.split_once('/')?;

    let size = |entry: &str| {
        let count = entry.split(',').next()?;
        let (vcpus, available) = count.split_once('-').unwrap_or((count, count));
        let vcpus: u32 = vcpus.parse().ok()?;
        let scaled = |per_vcpu: &str| Some(per_vcpu.parse::<f64>().ok()? * f64::from(vcpus));
        let figure = |key: &str, per_vcpu: &str| match entry.split(',').find_map(|o| o.strip_prefix(key)) {
            Some(whole) => whole.parse().ok(),
            None => scaled(per_vcpu),
        };
        let mib = |gib: f64| (gib * 1024.0).round() as u64;
        let name = format!("Standard_{}", pattern.replace('#', count));
        Some(Size {
            family,
            vcpus,
            vcpus_available: available.parse().ok()?,
            memory_mib: mib(figure("gib=", gib)?),
            arch: if has("arm64") { Architecture::Arm64 } else { Architecture::Amd64 },
            gpus: figure("gpus=", "0")? as u32,
            max_data_disks: (scaled(disks_per_vcpu)? as u32).min(most_disks.parse().ok()?),
            hyper_v_generations: match (has("gen1"), has("gen2")) {
                (true, true) => "V1,V2",
                (true, false) => "V1",
                (false, _) => "V2",
            },
            disk_controllers: match (has("scsi"), has("nvme")) {
                (true, true) => "SCSI,NVMe",
                (false, true) => "NVMe",
                (_, false) => "SCSI",
            },
            cache_disk_mib: mib(scaled(cache)?),
            temp_disk_mib: mib(scaled(temp)?),
            nvme_disk_mib: mib(scaled(nvme)?),
            premium_storage: SizeName::parse(&name)?.features.contains('s'),
            accelerated_networking: !has("slow-nic"),
            price: Some((figure("usd=", usd)? * 1e4).round() / 1e4),
            name,
        })
    };
    sizes.split(' ').map(size).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn size(name: &str) -> Size {
        builtin().into_iter().find(|size| size.name == name).unwrap()
    }

    #[test]
    fn every_series_parses_to_distinct_sizes() {
        let sizes = builtin();
        assert!(sizes.len() > 300);
        assert_eq!(sizes.iter().map(|size| &size.name).collect::<BTreeSet<_>>().len(), sizes.len());
        assert!(sizes.iter().all(|size| size.max_data_disks >= 4 && size.price > Some(0.0)));
    }

    #[test]
    fn figures_scale_with_vcpus_unless_overridden() {
        let plain = size("Standard_D4as_v5");
        assert_eq!((plain.memory_mib, plain.price, plain.max_data_disks), (16384, Some(0.172), 8));
        assert_eq!(size("Standard_E96s_v5").memory_mib, 672 * 1024);
        assert_eq!(size("Standard_NC64as_T4_v3").gpus, 4);
        let constrained = size("Standard_E8-4s_v5");
        assert_eq!((constrained.vcpus, constrained.vcpus_available), (8, 4));
    }

    #[test]
    fn rows_serialize_with_camel_case_keys() {
        let row = serde_json::to_value(size("Standard_D2pds_v6")).unwrap();
        assert_eq!(row["arch"], "arm64");
        assert_eq!(row["hyperVGenerations"], "V2");
        assert_eq!(row["nvmeDiskMib"], 110 * 1024);
    }
}
