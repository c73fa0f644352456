/// The parts of a VM size's name, such as `Standard_NV12ads_A10_v5`.
#[derive(Debug, PartialEq)]
pub(crate) struct SizeName<'a> {
    /// The family letter and any sub-family letters: `NV`.
    pub capitals: &'a str,
    /// `ads`.
    pub features: &'a str,
    pub accelerator: Option<&'a str>,
    pub version: Option<&'a str>,
}

impl<'a> SizeName<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let mut parts = name.strip_prefix("Standard_")?.split('_');
        let head = parts.next()?;
        let (capitals, rest) = head.split_at(head.find(|c: char| !c.is_ascii_uppercase())?);
        let features = rest.trim_start_matches(|c: char| c.is_ascii_digit() || c == '-');
        if capitals.is_empty() || features.len() == rest.len() {
            return None;
        }
        let mut parsed = Self { capitals, features, accelerator: None, version: None };
        for part in parts.filter(|part| *part != "Promo") {
            match part.strip_prefix(['v', 'V']) {
                // `V710` is an accelerator, but a few sizes spell their version `V2`.
                Some(digits) if matches!(digits.as_bytes(), [b'0'..=b'9'] | [b'0'..=b'9', b'0'..=b'9']) => {
                    parsed.version = Some(digits);
                }
                _ if part.starts_with(|c: char| c.is_ascii_uppercase()) => parsed.accelerator = Some(part),
                _ => {}
            }
        }
        Some(parsed)
    }

    pub fn family(&self) -> &'a str {
        &self.capitals[..1]
    }

    pub fn series(&self) -> String {
        let version = self.version.map(|version| format!("_v{version}")).unwrap_or_default();
        format!("{}{}{version}", self.capitals, self.features)
    }

    pub fn is_confidential(&self) -> bool {
        matches!(self.capitals, "DC" | "EC" | "NCC")
    }

    /// Azure's listing counts a fraction of a GPU as one, so this goes by the vCPUs that come with a whole one.
    pub fn has_part_of_a_gpu(&self, vcpus: i64) -> bool {
        let whole = match (self.capitals, self.accelerator, self.version) {
            ("NV", Some("A10"), _) => 36,
            ("NV", Some("V710"), _) => 24,
            ("NV", None, Some("4")) | ("NG", Some("V620"), _) => 32,
            ("NC", Some("RTXPRO6000BSE"), _) => 128,
            _ => 0,
        };
        vcpus < whole
    }

    /// The vendor of the GPU, for a size that has one. Azure's listing does not say.
    pub fn gpu_manufacturer(&self) -> &'static str {
        let amd = matches!(self.accelerator, Some("MI300X" | "V710" | "V620"))
            || (self.capitals, self.version) == ("NV", Some("4"));
        if amd { "amd" } else { "nvidia" }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn odd_names_parse() {
        for (name, series, accelerator) in [
            ("Standard_D4pls_v6", "Dpls_v6", None),
            ("Standard_DS13-4_v2", "DS_v2", None),
            ("Standard_NV12ads_A10_v5", "NVads_v5", Some("A10")),
            ("Standard_NV8ads_V710_v5", "NVads_v5", Some("V710")),
            ("Standard_DC8as_cc_v5", "DCas_v5", None),
            ("Standard_M416s_8_v2", "Ms_v2", None),
            ("Standard_NC24lds_xl_RTXPRO6000BSE_v6", "NClds_v6", Some("RTXPRO6000BSE")),
            ("Standard_D13_v2_Promo", "D_v2", None),
            ("Standard_NV6", "NV", None),
        ] {
            let parsed = SizeName::parse(name).unwrap();
            assert_eq!((parsed.series().as_str(), parsed.accelerator), (series, accelerator), "{name}");
        }
    }

    #[test]
    fn other_text_is_not_a_size() {
        for name in ["", "Basic_A1", "Standard_", "Standard_D", "Standard_4", "Standard_Dé", "Standard__v2"]
        {
            assert_eq!(SizeName::parse(name), None, "{name}");
        }
    }

    proptest! {
        #[test]
        fn fuzz_a_size_name_gives_its_parts_back(
            capitals in "[A-Z]{1,3}",
            vcpus in "[0-9]{1,3}(-[0-9]{1,2})?",
            features in "[a-z]{0,5}",
            accelerator in prop::option::of("[A-Z][0-9]{3}X?"),
            version in prop::option::of("[0-9]{1,2}"),
        ) {
            let head = format!("Standard_{capitals}{vcpus}{features}");
            let parts = [Some(head), accelerator.clone(), version.as_ref().map(|version| format!("v{version}"))];
            let name = parts.into_iter().flatten().collect::<Vec<_>>().join("_");
            let (accelerator, version) = (accelerator.as_deref(), version.as_deref());
            let expected = SizeName { capitals: &capitals, features: &features, accelerator, version };
            prop_assert_eq!(SizeName::parse(&name), Some(expected));
        }

        #[test]
        fn fuzz_any_size_has_a_family_and_a_numeric_version(name in r"Standard_(D4)?([A-Z0-9_+-]|_[vV][-+0-9]?|.){0,6}") {
            if let Some(parsed) = SizeName::parse(&name) {
                prop_assert!(parsed.series().starts_with(parsed.family()));
                prop_assert!(parsed.version.unwrap_or_default().bytes().all(|byte| byte.is_ascii_digit()));
            }
        }
    }
}
