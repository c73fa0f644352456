//! Azure's instance size flexibility: the sizes that one reservation covers, and their ratios.
//!
//! Reading the true table takes a role that few clusters get. This knows the series in which a group is the series and
//! a ratio is the vCPU count. Any other size is covered only as itself, which never makes a VM seem cheaper than it is.

use tenon_planner::Flexibility;

use crate::sizes::SizeName;

pub fn flexibility(size: &str) -> Option<Flexibility> {
    let name =
        SizeName::parse(size).filter(|name| name.accelerator.is_none() && !size.ends_with("_Promo"))?;
    let version: u32 = name.version?.parse().ok()?;
    // An isolated size, which has an `i`, has a group of its own.
    let is_regular =
        matches!((name.capitals, version), ("D" | "E", 3..) | ("F", 2..)) && !name.features.contains('i');
    // A size with constrained vCPUs, such as E16-4s_v5, is billed for the first number.
    let vcpus = size.split(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty())?;
    // The largest sizes of these series have less memory for each vCPU than the others, and a ratio of their own.
    let is_odd = name.capitals == "E" && matches!((vcpus, version), ("64", 3) | ("112" | "128" | "192", _));
    (is_regular && !is_odd)
        .then(|| Some(Flexibility { group: name.series(), ratio: vcpus.parse().ok()? }))
        .flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_is_a_series_and_odd_sizes_have_none() {
        let of = |size| flexibility(size).map(|it| (it.group, it.ratio));
        assert_eq!(of("Standard_D8ds_v5"), Some(("Dds_v5".into(), 8.0)));
        assert_eq!(of("Standard_E16-4s_v5"), Some(("Es_v5".into(), 16.0)));
        assert_eq!(of("Standard_F4s_v2"), Some(("Fs_v2".into(), 4.0)));
        for size in [
            "Standard_B2s",
            "Standard_DS3_v2",
            "Standard_E64s_v3",
            "Standard_E104ids_v5",
            "Standard_NC6s_v3",
            "x",
        ] {
            assert_eq!(of(size), None, "{size}");
        }
    }

    /// Azure sets ratios by price, so a size that strays from its group's price has a ratio that this does not know.
    #[test]
    fn within_a_group_the_list_price_follows_the_ratio() {
        let mut groups = std::collections::BTreeMap::<String, Vec<(f64, String)>>::new();
        for size in crate::sizes::builtin() {
            if let Some((it, price)) = flexibility(&size.name).zip(size.price) {
                groups.entry(it.group).or_default().push((price / it.ratio, size.name));
            }
        }
        let mut strays = Vec::new();
        for sizes in groups.values_mut() {
            sizes.sort_by(|a, b| a.0.total_cmp(&b.0));
            let usual = sizes[sizes.len() / 2].0;
            strays.extend(
                sizes
                    .iter()
                    .filter(|(each, _)| (each / usual - 1.0).abs() > 0.03)
                    .map(|(each, name)| format!("{name} {:.2}", each / usual)),
            );
        }
        assert!(groups.len() > 30 && strays.is_empty(), "{strays:?}");
    }
}
