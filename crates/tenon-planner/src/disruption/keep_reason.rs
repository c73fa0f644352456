//! Why a node stays.

use jiff::Timestamp;
use tenon_api::DisruptionReason;

/// Each message names what a person would have to change. Prices are in USD an hour.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum KeepReason {
    #[error("it belongs to no NodePool")]
    NoPool,
    #[error("it is not initialized yet")]
    NotInitialized,
    #[error("it is already being removed")]
    Leaving,
    #[error("pods are on their way to it")]
    Nominated,
    #[error("its room is booked for a ProvisioningRequest")]
    Booked,
    #[error("the node has the annotation karpenter.sh/do-not-disrupt")]
    NodeProtected,
    #[error("pod {pod} has the annotation karpenter.sh/do-not-disrupt{}", until.map(|at| format!(" until {at}")).unwrap_or_default())]
    PodProtected { pod: String, until: Option<Timestamp> },
    #[error("PodDisruptionBudget {budget} allows no eviction of pod {pod}")]
    PodBudget { pod: String, budget: String },
    #[error("pod {pod} cannot be evicted, since several PodDisruptionBudgets select it: {budgets}")]
    SeveralPodBudgets { pod: String, budgets: String },
    #[error("it holds the local volume of PersistentVolumeClaim {0}")]
    LocalVolume(String),
    #[error(
        "{pods} of its pods tolerate the disruption taint and must be evicted together, which PodDisruptionBudget {budget} does not allow"
    )]
    TolerantPods { pods: usize, budget: String },
    #[error(
        "the pods that share ResourceClaim {claim} must be evicted together, which PodDisruptionBudget {budget} does not allow"
    )]
    SharedClaim { claim: String, budget: String },
    #[error("{limit}, so no node is disrupted as {reason}")]
    Limited { reason: DisruptionReason, limit: CapReason },

    #[error("NodePool {0} is static, and holds its replicas whatever pods there are")]
    Static(String),
    #[error("NodePool {0} has consolidateAfter: Never")]
    NeverConsolidated(String),
    #[error("its pods changed less than consolidateAfter ago; it is considered from {0}")]
    Settling(Timestamp),
    #[error("NodePool {pool} has consolidationPolicy: WhenEmpty, and the node runs pod {pod}")]
    NotEmpty { pool: String, pod: String },
    #[error("it is the canary of a new image")]
    ImageCanary,
    #[error("it is part of the share that a DisruptionPolicy's minOnDemandPercent keeps on demand")]
    OnDemandShare,
    #[error("it holds the spare room of CapacityBuffer {0}")]
    Buffer(String),
    #[error("nothing can replace it: pod {pod} would have no node: {reason}")]
    NoPlace { pod: String, reason: String },
    #[error("nothing can replace it: {0}")]
    NoReplacement(String),
    #[error("kube-scheduler could bind pod {pod} to node {node}, which cannot attach its {disk} disk")]
    UnattachableDisk { pod: String, node: String, disk: &'static str },
    #[error("the price of {0} is not known")]
    NoPrice(String),
    #[error(
        "it costs ${price:.4}/h, and the pods that fit on no other node need at least ${least:.4}/h, which leaves too little to save"
    )]
    WellUsed { price: f64, least: f64 },
    #[error("it costs ${price:.4}/h, and the cheapest replacement, {replacement}, costs ${cost:.4}/h")]
    NoCheaper { price: f64, replacement: String, cost: f64 },
    #[error(
        "replacing it with {replacement} would save ${saving:.4}/h, under the ${least:.4}/h that minSavings of a DisruptionPolicy sets"
    )]
    SmallSaving { replacement: String, saving: f64, least: f64 },
    #[error(
        "its pool's demand keeps changing, and the saving would not pay for moving its pods before the next change"
    )]
    DemandChanging,
    #[error(
        "Commitment {name} has shrunk or expired, and its nodes are released one by one; this one from {until}"
    )]
    CommitmentReduced { name: String, until: Timestamp },
    #[error("Commitment {0} cannot be read, so no saving is certain")]
    CommitmentUnreadable(String),
    #[error("a cheaper spot node could replace it, but the feature gate SpotToSpotConsolidation is off")]
    SpotToSpotOff,
    #[error("only {found} cheaper spot sizes hold its pods, and replacing one spot node takes {needed}")]
    FewSpotSizes { found: usize, needed: usize },
    #[error("the cheaper sizes have {found} values of {key}, under the pool's minValues of {needed}")]
    MinValues { key: String, found: usize, needed: usize },
    #[error(
        "NodePool {pool} has consolidationPolicy: Balanced, and the share of its price saved is {score:.2} times the share of its pods moved, under 0.5"
    )]
    Unbalanced { pool: String, score: f64 },
    #[error("it is no longer {0}")]
    NoLonger(DisruptionReason),
    #[error("the plan for its pods failed the safety check: {0}")]
    Unsafe(String),
    #[error("other nodes came first in this round of the search")]
    NotTried,
}

/// Why a cap allows no more of a pool's nodes to be disrupted.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum CapReason {
    #[error("spec.disruption.budgets[{index}] of NodePool {pool} (nodes: {nodes}) is used up")]
    Budget { pool: String, index: usize, nodes: String },
    #[error("{object} cannot be read: {problem}")]
    Unreadable { object: String, problem: String },
    #[error("--max-disrupted-nodes={0} is reached")]
    Cluster(usize),
    #[error("DisruptionPolicy {0} is paused")]
    Paused(String),
    #[error("no window of DisruptionPolicy {policy} is open{}", opens.map(|at| format!(" until {at}")).unwrap_or_default())]
    Window { policy: String, opens: Option<Timestamp> },
    #[error("maxNodesPerHour: {most} of DisruptionPolicy {policy} is reached")]
    Hourly { policy: String, most: usize },
    #[error("the canary nodes of DisruptionPolicy {0} are being replaced")]
    Canary(String),
    #[error("the canary nodes of DisruptionPolicy {policy} soak until {until}")]
    Soak { policy: String, until: Timestamp },
    #[error("the rollout is halted until {until}: {cause}")]
    Halted { cause: String, until: Timestamp },
    #[error("the rollout waits for its earlier replacements to prove healthy")]
    SlowStart,
    #[error("the pool's drifted nodes are being replaced first")]
    RollingOut,
    #[error("the pool's last consolidation has not finished")]
    Consolidating,
    #[error("the pool's last consolidation saved nothing, and the next waits until {0}")]
    Setback(Timestamp),
    #[error("NodePool {pool} buys nothing, since {cause}")]
    BackingOff { pool: String, cause: String },
    #[error("the region's prices have not been read yet")]
    GuessedPrices,
}

impl KeepReason {
    /// A stable name, for JSON output and metrics.
    pub fn code(&self) -> &'static str {
        match self {
            Self::NoPool => "NoPool",
            Self::NotInitialized => "NotInitialized",
            Self::Leaving => "Leaving",
            Self::Nominated => "Nominated",
            Self::Booked => "Booked",
            Self::NodeProtected | Self::PodProtected { .. } => "DoNotDisrupt",
            Self::PodBudget { .. }
            | Self::SeveralPodBudgets { .. }
            | Self::TolerantPods { .. }
            | Self::SharedClaim { .. } => "PodDisruptionBudget",
            Self::LocalVolume(_) => "LocalVolume",
            Self::Limited { limit: CapReason::Halted { .. }, .. } => "RolloutHalted",
            Self::Limited { .. } => "Limited",
            Self::Static(_) | Self::NeverConsolidated(_) | Self::NotEmpty { .. } => "ConsolidationDisabled",
            Self::Settling(_) | Self::ImageCanary => "Settling",
            Self::Buffer(_) => "CapacityBuffer",
            Self::OnDemandShare => "OnDemandShare",
            Self::NoPlace { .. } | Self::NoReplacement(_) | Self::MinValues { .. } => "NoReplacement",
            Self::UnattachableDisk { .. } => "UnattachableDisk",
            Self::DemandChanging => "DemandChanging",
            Self::CommitmentReduced { .. } => "CommitmentReduced",
            Self::NoPrice(_) | Self::CommitmentUnreadable(_) => "NoPrice",
            Self::WellUsed { .. } | Self::NoCheaper { .. } => "NoCheaper",
            Self::SmallSaving { .. } | Self::Unbalanced { .. } => "SmallSaving",
            Self::SpotToSpotOff | Self::FewSpotSizes { .. } => "SpotToSpot",
            Self::NoLonger(_) => "Changed",
            Self::Unsafe(_) => "FailedCheck",
            Self::NotTried => "NotTried",
        }
    }

    /// As [`Self::code`], and it tells one cap from another.
    pub fn finer_code(&self) -> &'static str {
        let Self::Limited { limit, .. } = self else { return self.code() };
        match limit {
            CapReason::Budget { .. } | CapReason::Cluster(_) => "Budget",
            CapReason::Unreadable { .. } => "Unreadable",
            CapReason::Paused(_) => "PolicyPaused",
            CapReason::Window { .. } => "Window",
            CapReason::Hourly { .. } => "MaxNodesPerHour",
            CapReason::Canary(_) | CapReason::Soak { .. } => "Canary",
            CapReason::SlowStart => "SlowStart",
            CapReason::BackingOff { .. } => "LaunchesFailing",
            CapReason::Halted { .. }
            | CapReason::RollingOut
            | CapReason::Consolidating
            | CapReason::Setback(_)
            | CapReason::GuessedPrices => self.code(),
        }
    }

    /// Whether the reason goes away by itself, so that it needs no event.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Limited { limit, .. } => {
                matches!(limit, CapReason::SlowStart | CapReason::RollingOut | CapReason::Consolidating)
            }
            _ => matches!(
                self,
                Self::NotInitialized
                    | Self::Leaving
                    | Self::Nominated
                    | Self::Booked
                    | Self::ImageCanary
                    | Self::Settling(_)
                    | Self::NotTried
            ),
        }
    }

    /// Whether something guards the node, rather than there being no gain in removing it.
    pub fn is_guard(&self) -> bool {
        matches!(
            self,
            Self::NoPool
                | Self::NodeProtected
                | Self::PodProtected { .. }
                | Self::PodBudget { .. }
                | Self::SeveralPodBudgets { .. }
                | Self::TolerantPods { .. }
                | Self::SharedClaim { .. }
                | Self::LocalVolume(_)
                | Self::Limited { .. }
        )
    }
}
