//! A series for each node and each pod.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    sync::Arc,
};

use tenon_api::{Resources, names::label};
use tenon_planner::{Pod, PodShape, Snapshot};

use tenon_state::NodeInfo;

use crate::{
    cluster::Cluster,
    metrics::{Page, word},
};

const WELL_KNOWN: [&str; 8] = [
    label::NODE_POOL,
    label::CAPACITY_TYPE,
    label::ZONE,
    label::REGION,
    label::INSTANCE_TYPE,
    label::WINDOWS_BUILD,
    label::ARCH,
    label::OS,
];

struct NodeWithPods {
    node: Arc<NodeInfo>,
    is_managed: bool,
    pods: Vec<Arc<Pod>>,
}

impl NodeWithPods {
    fn total(&self, daemons: bool, amounts: fn(&PodShape) -> &Resources) -> Resources {
        let shapes = self.pods.iter().map(|pod| &*pod.shape);
        shapes.filter(|shape| !daemons || shape.is_owned_by("DaemonSet")).map(amounts).sum()
    }
}

pub fn write(page: &mut Page, cluster: &Cluster, snapshot: &Snapshot) -> fmt::Result {
    // Copied out, so that a slow reader does not hold up the watches.
    let (nodes, pods): (Vec<_>, Vec<_>) = {
        let index = cluster.index();
        let entry = |node: &Arc<NodeInfo>| NodeWithPods {
            node: node.clone(),
            is_managed: index.claim_of(node).is_some_and(|claim| cluster.ownership.manages(claim.class())),
            pods: index.pods_on(&node.name).cloned().collect(),
        };
        (index.nodes().map(entry).collect(), index.pods().cloned().collect())
    };
    write_nodes(page, &nodes, &label_names(snapshot))?;
    write_pods(page, &nodes, &pods)
}

/// The well-known node labels, the cloud's included, by their name in a metric.
fn label_names(snapshot: &Snapshot) -> BTreeMap<String, &str> {
    let of_cloud = snapshot.pools.iter().flat_map(|pool| &pool.catalog.label_keys).map(String::as_str);
    let name = |key: &str| {
        key.rsplit('/')
            .next()
            .unwrap_or(key)
            .replace(|c: char| !c.is_ascii_alphanumeric(), "_")
            .to_lowercase()
    };
    of_cloud.chain(WELL_KNOWN).map(|key| (name(key), key)).collect()
}

fn write_nodes(page: &mut Page, nodes: &[NodeWithPods], names: &BTreeMap<String, &str>) -> fmt::Result {
    let mut gauge = |name, help, amounts: fn(&NodeWithPods) -> Resources| {
        page.gauge(name, help)?;
        nodes.iter().try_for_each(|entry| {
            let NodeWithPods { node, is_managed, .. } = entry;
            let mut labels =
                vec![("node_name", node.name.as_str()), ("phase", ""), ("managed", word(*is_managed))];
            // To Prometheus an empty label is an absent one, so these are left out to save bytes.
            labels.extend(names.iter().filter_map(|(name, key)| Some((name.as_str(), node.label(key)?))));
            amounts(entry).iter().try_for_each(|(resource, amount)| page.resource(&labels, resource, amount))
        })
    };
    gauge("karpenter_nodes_allocatable", "What pods may use", |entry| entry.node.allocatable.clone())?;
    gauge("karpenter_nodes_system_overhead", "Capacity less allocatable", |entry| {
        let mut overhead = entry.node.capacity.clone();
        overhead -= &entry.node.allocatable;
        overhead
    })?;
    gauge("karpenter_nodes_total_pod_requests", "The requests of all the node's pods", |entry| {
        entry.total(false, |shape| &shape.requests)
    })?;
    gauge("karpenter_nodes_total_pod_limits", "The limits of all the node's pods", |entry| {
        entry.total(false, |shape| &shape.limits)
    })?;
    gauge("karpenter_nodes_total_daemon_requests", "The requests of its DaemonSet pods", |entry| {
        entry.total(true, |shape| &shape.requests)
    })?;
    gauge("karpenter_nodes_total_daemon_limits", "The limits of its DaemonSet pods", |entry| {
        entry.total(true, |shape| &shape.limits)
    })
}

fn write_pods(page: &mut Page, nodes: &[NodeWithPods], pods: &[Arc<Pod>]) -> fmt::Result {
    let nodes: HashMap<_, _> = nodes.iter().map(|entry| (&entry.node.name, entry)).collect();
    page.gauge("karpenter_pods_state", "Always 1, for each pod that has not finished")?;
    pods.iter().try_for_each(|pod| {
        let host = pod.node.as_ref().and_then(|name| nodes.get(name));
        let of_node = |key| host.and_then(|host| host.node.label(key)).unwrap_or_default();
        let owner = pod.shape.owner.as_ref().map(|owner| format!("{}/{}", owner.kind, owner.name));
        let labels = [
            ("name", pod.name.as_str()),
            ("namespace", &pod.shape.namespace),
            ("owner", owner.as_deref().unwrap_or_default()),
            ("node", pod.node.as_deref().unwrap_or_default()),
            ("scheduled", word(pod.node.is_some())),
            ("nodepool", of_node(label::NODE_POOL)),
            ("zone", of_node(label::ZONE)),
            ("arch", of_node(label::ARCH)),
            ("capacity_type", of_node(label::CAPACITY_TYPE)),
            ("instance_type", of_node(label::INSTANCE_TYPE)),
            ("phase", &format!("{:?}", pod.phase)),
            ("ready", word(pod.ready)),
            ("managed", word(host.is_some_and(|host| host.is_managed))),
        ];
        page.sample(&labels, 1.0)
    })
}
