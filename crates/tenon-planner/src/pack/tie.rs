//! The arithmetic of spread and anti-affinity within one domain.

/// A pod's part in one rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tie {
    pub rule: usize,
    /// That of a spread. `None` keeps owners and counted pods apart.
    pub max_skew: Option<u32>,
    /// The rule limits where the pod goes.
    pub owns: bool,
    /// The rule counts the pod.
    pub counts: bool,
    /// The pod must not break the rule for owners that are already there.
    pub yields: bool,
}

/// The pods of one rule in one domain.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Count {
    pub matching: u32,
    pub owners: u32,
}

impl Tie {
    /// How many such pods the domain takes. Skew is measured from `floor`.
    pub fn room(&self, count: Count, floor: u32) -> u32 {
        let gives_way = self.yields && count.owners > 0;
        match self.max_skew.map(|skew| floor.saturating_add(skew)) {
            None if gives_way || (self.owns && count.matching > 0) => 0,
            None if self.owns && self.counts => 1,
            Some(most) if self.counts && (self.owns || gives_way) => most.saturating_sub(count.matching),
            Some(most) if self.owns && count.matching > most => 0,
            _ => u32::MAX,
        }
    }
}

impl Count {
    pub fn add(&mut self, tie: &Tie, pods: u32) {
        self.matching += if tie.counts { pods } else { 0 };
        self.owners += if tie.owns { pods } else { 0 };
    }

    pub(super) fn remove(&mut self, tie: &Tie) {
        self.matching -= u32::from(tie.counts);
        self.owners -= u32::from(tie.owns);
    }
}
