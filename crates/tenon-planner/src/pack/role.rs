//! The arithmetic of spread and anti-affinity within one domain.

/// A pod's role in one topology rule: a spread, an anti-affinity or a host port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TopologyRole {
    pub rule: usize,
    /// Set for a spread. `None` is anti-affinity, which keeps owners and counted pods apart.
    pub max_skew: Option<u32>,
    /// The rule limits where the pod goes.
    pub owns: bool,
    /// The rule counts the pod.
    pub counts: bool,
    /// The pod must not break the rule for owners that are already there.
    pub respects_owners: bool,
}

/// The pods of one rule in one domain.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct DomainCount {
    pub matching: u32,
    pub owners: u32,
}

impl TopologyRole {
    /// How many such pods the domain takes. Skew is measured from `min_count`, that of the emptiest domain.
    pub fn room(&self, count: DomainCount, min_count: u32) -> u32 {
        let gives_way = self.respects_owners && count.owners > 0;
        match self.max_skew.map(|skew| min_count.saturating_add(skew)) {
            None if gives_way || (self.owns && count.matching > 0) => 0,
            None if self.owns && self.counts => 1,
            Some(most) if self.counts && (self.owns || gives_way) => most.saturating_sub(count.matching),
            Some(most) if self.owns && count.matching > most => 0,
            _ => u32::MAX,
        }
    }
}

impl DomainCount {
    pub fn add(&mut self, role: &TopologyRole, pods: u32) {
        self.matching += if role.counts { pods } else { 0 };
        self.owners += if role.owns { pods } else { 0 };
    }

    pub(super) fn remove(&mut self, role: &TopologyRole) {
        self.matching -= u32::from(role.counts);
        self.owners -= u32::from(role.owns);
    }
}
