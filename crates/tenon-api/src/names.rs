//! Every label, annotation, taint and condition name that Tenon reads or writes.

pub const FINALIZER: &str = "karpenter.sh/termination";
/// The field manager of Tenon's writes.
pub const MANAGER: &str = "tenon";
/// The reason of the event with which Tenon says why it deletes a claim.
pub const REMOVING_EVENT: &str = "Removing";

pub const ON_DEMAND: &str = "on-demand";
pub const SPOT: &str = "spot";
/// The zone of a VM that is placed by region.
pub const NO_ZONE: &str = "0";

pub mod label {
    pub const NODE_POOL: &str = "karpenter.sh/nodepool";
    pub const CAPACITY_TYPE: &str = "karpenter.sh/capacity-type";
    pub const REGISTERED: &str = "karpenter.sh/registered";
    pub const INITIALIZED: &str = "karpenter.sh/initialized";
    pub const DO_NOT_SYNC_TAINTS: &str = "karpenter.sh/do-not-sync-taints";
    pub const ZONE: &str = "topology.kubernetes.io/zone";
    pub const REGION: &str = "topology.kubernetes.io/region";
    pub const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";
    pub const WINDOWS_BUILD: &str = "node.kubernetes.io/windows-build";
    pub const ARCH: &str = "kubernetes.io/arch";
    pub const OS: &str = "kubernetes.io/os";
    pub const HOSTNAME: &str = "kubernetes.io/hostname";
    /// Not a label: the one field of a Node that `matchFields` can select.
    pub const NODE_NAME: &str = "metadata.name";
    pub const EXCLUDE_FROM_LOAD_BALANCERS: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

    /// Older or driver-specific keys, each with the key that it stands for.
    pub const ALIASES: [(&str, &str); 6] = [
        ("failure-domain.beta.kubernetes.io/zone", ZONE),
        ("failure-domain.beta.kubernetes.io/region", REGION),
        ("beta.kubernetes.io/arch", ARCH),
        ("beta.kubernetes.io/os", OS),
        ("beta.kubernetes.io/instance-type", INSTANCE_TYPE),
        ("topology.disk.csi.azure.com/zone", ZONE),
    ];

    /// The key that `key` stands for: itself, unless it is an alias.
    pub fn canonical(key: &str) -> &str {
        ALIASES.iter().find(|(alias, _)| *alias == key).map_or(key, |(_, canonical)| canonical)
    }

    /// A node's value for `key`. Its name is listed among its labels only where that differs from its hostname.
    pub fn value<'a>(labels: &'a crate::Labels, key: &str) -> Option<&'a str> {
        let hostname = || if key == NODE_NAME { labels.get(HOSTNAME) } else { None };
        labels.get(key).or_else(hostname).map(String::as_str)
    }
}

pub mod annotation {
    pub const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
    pub const POOL_HASH: &str = "karpenter.sh/nodepool-hash";
    pub const POOL_HASH_VERSION: &str = "karpenter.sh/nodepool-hash-version";
    pub const TERMINATION_TIMESTAMP: &str = "karpenter.sh/nodeclaim-termination-timestamp";
    pub const MIN_VALUES_RELAXED: &str = "karpenter.sh/nodeclaim-min-values-relaxed";
    pub const PRICE_OVERLAY_APPLIED: &str = "karpenter.sh/price-overlay-applied";
    pub const CAPACITY_OVERLAY_APPLIED: &str = "karpenter.sh/capacity-overlay-applied";
    pub const POD_DELETION_COST: &str = "controller.kubernetes.io/pod-deletion-cost";
    /// On a claim: a [`crate::PlanRecord`] as JSON.
    pub const PLAN: &str = "tenon.dev/plan";
    /// On a claim: the pool's template metadata when the claim was made, so drift can say what changed.
    pub const TEMPLATE_METADATA: &str = "tenon.dev/template-metadata";
    /// On a claim: the disruption that is removing it, so that a restart resumes the work.
    pub const DISRUPTION: &str = "tenon.dev/disruption";
    /// On a claim: what DaemonSets were to take on its node, so drift can tell when they have grown.
    pub const DAEMON_OVERHEAD: &str = "tenon.dev/daemon-overhead";
    /// On a pool: a [`crate::RolloutRecord`] as JSON.
    pub const ROLLOUT: &str = "tenon.dev/rollout";
    /// On a pool: a number that grows with each change of [`ROLLOUT`]. One of the pool's claims has a copy of
    /// both, from which a pool that is created anew gets them back.
    pub const ROLLOUT_VERSION: &str = "tenon.dev/rollout-version";
    /// On a claim that will never be a working node: why. It is deleted as soon as no pause forbids that.
    pub const FAILED: &str = "tenon.dev/failed";
    /// On a pod: `true` or `false`, whether a Deployment's only pod gets a Ready successor before its eviction.
    pub const SURGE: &str = "tenon.dev/surge";
    /// On a pod that has been taken out of its ReplicaSet to start a successor: the `namespace/name` of its
    /// Deployment.
    pub const SURGING_FOR: &str = "tenon.dev/surging-for";
    /// On a pool: recent launch failures, so that its back-off survives a restart.
    pub const HISTORY: &str = "tenon.dev/history";
    /// On the `kube-system` Namespace: the emergency stop, `disruption` or `all`.
    pub const PAUSE: &str = "tenon.dev/pause";
    /// On the same Namespace: a token that the leader repeats in an event once it obeys the pause.
    pub const PAUSE_REQUEST: &str = "tenon.dev/pause-request";
    /// On the same Namespace: a [`crate::PauseNote`] as JSON.
    pub const PAUSE_NOTE: &str = "tenon.dev/pause-note";
    /// On a claim: its node boots the class's candidate image. It is removed once that is promoted or set aside.
    pub const IMAGE_CANARY: &str = "tenon.dev/image-canary";
    /// On a claim: the kind of the notice for which its node is being replaced.
    pub const INTERRUPTED: &str = "tenon.dev/interrupted";
    /// On a claim: the DRA drivers that must publish before its node is initialized, with commas between them.
    pub const DRA_DRIVERS: &str = "karpenter.sh/requested-dra-drivers";
    /// On a claim: the ID of the capacity reservation that its VM is associated with.
    pub const CAPACITY_RESERVATION: &str = "tenon.dev/capacity-reservation";
    /// On a pod: the name of the ProvisioningRequest that it is part of. The second is the older key.
    pub const CONSUMES_REQUEST: [&str; 2] = [
        "autoscaling.x-k8s.io/consume-provisioning-request",
        "cluster-autoscaler.kubernetes.io/consume-provisioning-request",
    ];
}

pub mod taint {
    pub const DISRUPTED: &str = "karpenter.sh/disrupted";
    pub const UNREGISTERED: &str = "karpenter.sh/unregistered";
    /// Keeps a new node for the pods planned for it. The value is the claim's UID.
    pub const RESERVED: &str = "tenon.dev/reserved";
}

pub mod resource {
    pub const CPU: &str = "cpu";
    pub const MEMORY: &str = "memory";
    pub const PODS: &str = "pods";
    pub const EPHEMERAL_STORAGE: &str = "ephemeral-storage";
    pub const NODES: &str = "nodes";
    /// The start of names such as `hugepages-2Mi`.
    pub const HUGE_PAGES: &str = "hugepages-";
}

pub mod condition {
    pub const READY: &str = "Ready";

    pub const VALIDATION_SUCCEEDED: &str = "ValidationSucceeded";
    pub const NODE_CLASS_READY: &str = "NodeClassReady";
    pub const NODE_REGISTRATION_HEALTHY: &str = "NodeRegistrationHealthy";
    pub const RATES_KNOWN: &str = "RatesKnown";
    pub const REQUIREMENTS_RECOGNIZED: &str = "RequirementsRecognized";
    pub const ROLLOUT_HALTED: &str = "RolloutHalted";
    pub const REPLICAS_LAUNCHED: &str = "ReplicasLaunched";

    pub const READY_FOR_PROVISIONING: &str = "ReadyForProvisioning";
    pub const PROVISIONING: &str = "Provisioning";
    pub const ACCEPTED: &str = "Accepted";
    pub const PROVISIONED: &str = "Provisioned";
    pub const FAILED: &str = "Failed";
    pub const BOOKING_EXPIRED: &str = "BookingExpired";

    pub const LAUNCHED: &str = "Launched";
    pub const REGISTERED: &str = "Registered";
    pub const INITIALIZED: &str = "Initialized";
    pub const CONSOLIDATABLE: &str = "Consolidatable";
    pub const DRIFTED: &str = "Drifted";
    pub const DISRUPTION_REASON: &str = "DisruptionReason";
    pub const DRAINED: &str = "Drained";
    pub const VOLUMES_DETACHED: &str = "VolumesDetached";
    pub const INSTANCE_TERMINATING: &str = "InstanceTerminating";
    pub const CONSISTENT_STATE_FOUND: &str = "ConsistentStateFound";
}
