//! What a cluster looks like once faults have stopped and the controller has nothing left to do.

use std::collections::BTreeSet;

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{Node, Pod},
};
use kube::{ResourceExt, api::ListParams};
use tenon_api::{
    NodeClaim,
    names::{annotation, condition},
};

use super::sightings::PROTECTED;
use crate::{
    harness::{Cluster, is_ready, node_name},
    safety_beside::THEIRS,
};

/// Tenon's claims, or the first thing that is still wrong.
pub async fn claims_at_rest(cluster: &Cluster) -> Result<Vec<NodeClaim>, String> {
    let all = ListParams::default();
    let pods: Vec<Pod> = cluster.list(&all).await;
    every_pod_runs(&pods, &cluster.list(&all).await)?;

    let mut claims = cluster.claims().await;
    claims.retain(|claim| claim.name() != THEIRS);
    for claim in &claims {
        unfinished_work(claim, &pods).map_or(Ok(()), |work| Err(format!("{} {work}", claim.name())))?;
    }

    let nodes: Vec<Node> = cluster.nodes().await;
    let is_closed = |node: &&Node| node.spec.iter().any(|spec| spec.taints.iter().flatten().next().is_some());
    if let Some(node) = nodes.iter().find(is_closed) {
        return Err(format!("{} is tainted", node.name_any()));
    }
    let claimed: BTreeSet<_> = claims.iter().map(|claim| tenon_azure::vm_name(claim.name())).collect();
    let resources = cluster.resources().await.unwrap();
    let running = resources.vms.iter().filter(|vm| vm.power_state.as_deref() == Some("running"));
    for (kind, names) in [
        ("Nodes", ours(nodes.iter().map(Node::name_any))),
        ("VMs", ours(resources.vms.iter().map(|vm| vm.name.clone()))),
        ("running VMs", ours(running.map(|vm| vm.name.clone()))),
        ("NICs", ours(resources.nics.iter().map(|nic| nic.name.clone()))),
        // A VM with an ephemeral OS disk has no disk of its own.
        ("disks", &ours(resources.disks.iter().map(|disk| disk.name.clone())) | &claimed),
    ] {
        if names != claimed {
            return Err(format!("{kind} and claims differ by {:?}", &names ^ &claimed));
        }
    }
    Ok(claims)
}

fn ours(names: impl Iterator<Item = String>) -> BTreeSet<String> {
    names.filter(|name| !name.contains(THEIRS)).collect()
}

fn app(pod: &Pod) -> &str {
    pod.labels().get("app").map_or("", String::as_str)
}

fn every_pod_runs(pods: &[Pod], deployments: &[Deployment]) -> Result<(), String> {
    if let Some(pod) = pods.iter().find(|pod| !is_ready(pod)) {
        return Err(format!("{} is not Ready", pod.name_any()));
    }
    for deployment in deployments {
        let (name, replicas) = (deployment.name_any(), deployment.spec.replicas);
        let count = pods.iter().filter(|pod| app(pod) == name).count();
        if i32::try_from(count).ok() != replicas {
            return Err(format!("{name} has {count} pods"));
        }
    }
    Ok(())
}

fn unfinished_work(claim: &NodeClaim, pods: &[Pod]) -> Option<&'static str> {
    let is_daemon = |pod: &Pod| pod.owner_references().iter().any(|owner| owner.kind == "DaemonSet");
    let own = pods.iter().filter(|pod| node_name(pod) == claim.node_name() && !is_daemon(pod));
    let (apps, conditions): (Vec<_>, _) = (own.map(app).collect(), claim.conditions());
    let found = [
        (claim.deleted_at().is_some(), "keeps its finalizer"),
        (!conditions.is_true(condition::READY), "is not Ready"),
        (claim.plan().has_assigned_pods(), "is still kept for pods"),
        (claim.annotation(annotation::DISRUPTION).is_some(), "is marked"),
        (conditions.is_true(condition::DISRUPTION_REASON), "says that it is being disrupted"),
        (conditions.is_true(condition::DRIFTED) && !apps.contains(&PROTECTED), "is drifted"),
        (apps.is_empty(), "is empty"),
    ];
    found.into_iter().find_map(|(holds, work)| holds.then_some(work))
}
