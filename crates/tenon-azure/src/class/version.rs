use std::fmt;

use super::CheckFailure;

/// A Kubernetes or image version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version(u64, u64, u64);

/// How many minor versions a kubelet may be behind the API server.
const MOST_SKEW: u64 = 3;

impl Version {
    /// Reads `1.34.1`, and also an API server's `v1.34.1+k3s1`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.trim_start_matches('v').split(['-', '+']).next()?.split('.');
        let mut next = || numbers.next()?.parse().ok();
        Some(Self(next()?, next()?, next()?))
    }

    pub fn is_at_least(self, major: u64, minor: u64) -> bool {
        self >= Self(major, minor, 0)
    }

    /// The version for new nodes, given the control plane's.
    pub fn for_nodes(self, pinned: Option<&str>) -> Result<Self, CheckFailure> {
        let Some(text) = pinned else { return Ok(self) };
        let wrong = |why: &str| {
            CheckFailure::wrong(
                "KubernetesVersionUnsupported",
                format!("kubernetesVersion {text} {why} the control plane's {self}"),
            )
        };
        match Self::parse(text) {
            None => Err(wrong("is not a version like")),
            Some(pinned) if pinned > self => Err(wrong("is ahead of")),
            Some(pinned) if !pinned.is_at_least(self.0, self.1.saturating_sub(MOST_SKEW)) => {
                Err(wrong("is more than three minor versions behind"))
            }
            Some(pinned) => Ok(pinned),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn nodes_are_never_ahead_of_the_control_plane_nor_far_behind() {
        let control_plane = Version::parse("v1.34.2+k3s1").unwrap();
        let nodes = |pinned| control_plane.for_nodes(pinned).ok().map(|version| version.to_string());
        assert_eq!(nodes(None).as_deref(), Some("1.34.2"));
        assert_eq!(nodes(Some("1.31.10")).as_deref(), Some("1.31.10"));
        for refused in ["1.34.10", "1.35.0", "1.30.9", "1.34", "1.99999999999999999999.0"] {
            assert_eq!(nodes(Some(refused)), None, "{refused}");
        }
    }

    proptest! {
        #[test]
        fn fuzz_a_version_survives_printing(numbers: (u64, u64, u64), suffix in r"([-+].{0,8})?") {
            let version = Version(numbers.0, numbers.1, numbers.2);
            prop_assert_eq!(Version::parse(&format!("v{version}{suffix}")), Some(version));
        }

        #[test]
        fn fuzz_no_pin_leaves_the_allowed_skew(text in r"v?([01]|.?)\.([23][0-9]|[0-9]{0,22})\.([0-9]|.){0,3}") {
            if let Ok(version) = Version(1, 34, 2).for_nodes(Some(&text)) {
                prop_assert!((Version(1, 31, 0)..=Version(1, 34, 2)).contains(&version));
            }
        }
    }
}
