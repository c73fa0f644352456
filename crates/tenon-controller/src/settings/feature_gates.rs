//! The value of `--feature-gates`.

use std::str::FromStr;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FeatureGates {
    pub node_repair: bool,
    pub spot_to_spot_consolidation: bool,
    pub node_overlay: bool,
    pub static_capacity: bool,
    pub capacity_buffer: bool,
    pub provisioning_request: bool,
}

impl FeatureGates {
    /// Whether the gate that has a kind's name is on.
    pub(crate) fn enables_kind(self, kind: &str) -> bool {
        match kind {
            "NodeOverlay" => self.node_overlay,
            "CapacityBuffer" => self.capacity_buffer,
            _ => false,
        }
    }
}

impl FromStr for FeatureGates {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut gates = Self::default();
        for pair in text.split(',').map(str::trim).filter(|pair| !pair.is_empty()) {
            let parsed = pair
                .split_once('=')
                .and_then(|(name, value)| Some((name.trim(), value.trim().parse().ok()?)));
            match parsed.ok_or_else(|| format!("{pair:?} is not Name=true or Name=false"))? {
                ("NodeRepair", on) => gates.node_repair = on,
                ("SpotToSpotConsolidation", on) => gates.spot_to_spot_consolidation = on,
                ("NodeOverlay", on) => gates.node_overlay = on,
                ("StaticCapacity", on) => gates.static_capacity = on,
                ("CapacityBuffer", on) => gates.capacity_buffer = on,
                ("ProvisioningRequest", on) => gates.provisioning_request = on,
                // Nodes in a capacity reservation are on-demand ones, so Karpenter's gate has nothing to switch.
                ("ReservedCapacity", _) => {}
                (name, _) => return Err(format!("{name:?} is not a feature gate")),
            }
        }
        Ok(gates)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelt_gate_is_refused() {
        assert!("NodeRepair=true, ReservedCapacity=false".parse::<FeatureGates>().unwrap().node_repair);
        assert!("NodeRepiar=true".parse::<FeatureGates>().is_err());
    }
}
