//! Kills the controller at its Nth write of each job, and expects the job done all the same.

use std::time::Duration;

use kube::ResourceExt;
use tenon_api::{NodeClaim, names::label};
use tenon_sandbox::Fault;

use super::{
    auditor::{Auditor, budgeted_pool},
    setting,
    sightings::BUDGETED,
};
use crate::harness::{Cluster, objects::*, wait_until};

/// Near the request for a VM. The simulator and `hack/soak` try every N.
const SAMPLE: u32 = 6;
/// Longer than a round of the disruption loop.
const QUIET: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, Debug)]
enum Job {
    Launch,
    FailedScript,
    Drift,
    Consolidation,
    Termination,
    Emptiness,
}

// Each job leaves the cluster as the next one needs it, and the last as the first does.
const REPLACING: &[Job] = &[Job::Launch, Job::Drift, Job::Consolidation, Job::Emptiness];
const FAILING: &[Job] = &[Job::FailedScript, Job::Termination, Job::Emptiness];

#[tokio::test]
#[ignore = "hack/soak runs it"]
async fn a_crash_before_a_write_of_launch_drift_or_consolidation_breaks_no_promise() {
    crash_throughout(REPLACING, false).await;
}

#[tokio::test]
async fn a_crash_after_a_write_of_launch_drift_or_consolidation_breaks_no_promise() {
    crash_throughout(REPLACING, true).await;
}

#[tokio::test]
#[ignore = "hack/soak runs it"]
async fn a_crash_before_a_write_of_a_failed_script_or_termination_breaks_no_promise() {
    crash_throughout(FAILING, false).await;
}

#[tokio::test]
#[ignore = "hack/soak runs it"]
async fn a_crash_after_a_write_of_a_failed_script_or_termination_breaks_no_promise() {
    crash_throughout(FAILING, true).await;
}

async fn crash_throughout(jobs: &[Job], after: bool) {
    let flags = ["--disruption-backoff", "1s", "--batch-max-duration", "2s"];
    let cluster = Cluster::with(&["--api-proxy"], &flags).await;
    let mut auditor = Auditor::start(&cluster, &[budgeted_pool("default", &[SMALL, LARGE], 1)]).await;
    cluster.create(&[
        in_pool(deployment("bulk", 0, "2500m", "1Gi"), "default"),
        in_pool(deployment(BUDGETED, 0, "200m", "64Mi"), "default"),
        disruption_budget(BUDGETED, 1),
    ]);
    auditor.settle(QUIET, <[_]>::is_empty).await;

    let every = |first: u64| (first.try_into().unwrap()..1000).collect();
    for nth in setting("TENON_CRASH_FROM").map_or(vec![SAMPLE], every) {
        let kills_before = auditor.kills.len();
        for job in jobs {
            let (kills, requests) = (auditor.kills.len(), auditor.vm_requests);
            let point = format!("{job:?}, {} write {nth}", if after { "after" } else { "before" });
            println!("trying {point}");
            cluster.fault(Fault::KillAtWrite { nth, after }).await;
            let before = cluster.claims().await;
            job.begin(&cluster, &auditor, nth).await;
            auditor.settle(QUIET, |claims| job.is_done(&before, claims)).await;
            cluster.fault(Fault::CancelKill).await;
            auditor.check().await;
            auditor.kills[kills..].iter().for_each(|write| println!("crashed in {point}: {write}"));
            assert_eq!(auditor.vm_requests - requests, job.vms_needed(), "VMs asked for in {point}");
        }
        // No job has this many writes.
        if auditor.kills.len() == kills_before {
            break;
        }
    }
    assert!(!auditor.kills.is_empty(), "the controller was never killed");
    assert!(cluster.controller().await.unwrap().starts as usize > auditor.kills.len());
}

impl Job {
    async fn begin(self, cluster: &Cluster, auditor: &Auditor<'_>, round: u32) {
        match self {
            Self::Launch | Self::FailedScript => {
                cluster.fault(Fault::FailCse { count: matches!(self, Self::FailedScript).into() }).await;
                // The large pod comes first, so that one node is right however the pods are batched.
                cluster.scale("bulk", 1);
                wait_until("the large pod", async || !cluster.pods("bulk").await.is_empty()).await;
                cluster.scale(BUDGETED, 2);
            }
            Self::Drift => cluster.relabel("default", &format!("team-{round}")),
            Self::Consolidation => cluster.scale("bulk", 0),
            Self::Termination => _ = cluster.run("delete node -l tenon.dev/azurenodeclass --wait=false"),
            Self::Emptiness => {
                cluster.pods(BUDGETED).await.iter().for_each(|pod| auditor.excuse(&pod.name_any()));
                // Both at once: a node with the small pods alone would be consolidated.
                cluster.run(&format!("scale deployment/{BUDGETED} deployment/bulk --replicas=0"));
            }
        }
    }

    fn is_done(self, before: &[NodeClaim], claims: &[NodeClaim]) -> bool {
        let size = if matches!(self, Self::Consolidation) { SMALL } else { LARGE };
        match (self, claims) {
            (Self::Emptiness, _) => claims.is_empty(),
            (_, [only]) => {
                only.label(label::INSTANCE_TYPE) == Some(size)
                    && before.iter().all(|old| old.uid() != only.uid())
            }
            _ => false,
        }
    }

    fn vms_needed(self) -> usize {
        match self {
            Self::Emptiness => 0,
            Self::Launch | Self::Drift | Self::Consolidation | Self::Termination => 1,
            Self::FailedScript => 2,
        }
    }
}
