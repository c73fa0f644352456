//! kube-scheduler's filters and scores. They share no code with Tenon's planner.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use tenon_sandbox::kubelet_rules::{DISK_ZONE_LABEL, millis};

use super::kubelet::RESTART_ALL;
use crate::kube::{Kind, Labels, NodeTerm, Object, Objects, PodTerm};

pub(crate) struct Host {
    pub node: Arc<Object>,
    pub allocatable: [i128; 3],
    /// Those that its driver has published.
    pub gpus: usize,
    /// Terminating ones included.
    pub pods: Vec<Arc<Object>>,
    /// The pods that are preempting others here.
    pub nominated: Vec<Arc<Object>>,
}

pub(crate) fn hosts(objects: &Objects) -> BTreeMap<String, Host> {
    let mut hosts: BTreeMap<_, _> =
        objects.all(Kind::Node).map(|node| (node.name.clone(), Host::new(node.clone()))).collect();
    for slice in objects.all(Kind::ResourceSlice) {
        if let Some(host) = slice.node_name().and_then(|name| hosts.get_mut(name)) {
            host.gpus = slice.list("/spec/devices").len();
        }
    }
    for object in objects.all(Kind::Pod).filter(|it| !it.pod().is_finished()) {
        let pod = object.pod();
        if let Some(host) = pod.node().or(pod.nominated_node.as_deref()).and_then(|name| hosts.get_mut(name))
        {
            let list = if pod.node().is_some() { &mut host.pods } else { &mut host.nominated };
            list.push(object.clone());
        }
    }
    hosts
}

impl Host {
    pub fn new(node: Arc<Object>) -> Self {
        Self { allocatable: node.allocatable(), node, gpus: 0, pods: Vec::new(), nominated: Vec::new() }
    }

    /// What would be left with `pod` here, and without `victims`.
    fn left(&self, pod: &Object, victims: &[Arc<Object>]) -> [i128; 3] {
        let staying = self.pods.iter().filter(|it| victims.iter().all(|victim| victim.name != it.name));
        let ahead =
            self.nominated.iter().filter(|it| it.name != pod.name && it.pod().priority >= pod.pod().priority);
        let all = staying.chain(ahead).map(Arc::as_ref).chain([pod]);
        all.fold(self.allocatable, |left, it| [0, 1, 2].map(|axis| left[axis] - it.pod().requests[axis]))
    }

    pub fn has_room(&self, pod: &Object, victims: &[Arc<Object>]) -> bool {
        let has_enough = |(name, wanted): (&String, &i128)| {
            let used: i128 = self.pods.iter().filter_map(|it| it.pod().extended.get(name)).sum();
            self.node.json["status"]["allocatable"][name].as_str().and_then(millis) >= Some(used + wanted)
        };
        // Nothing is preempted for a device.
        let has_gpus =
            || self.pods.iter().map(|it| it.pod().gpus).sum::<usize>() + pod.pod().gpus <= self.gpus;
        (pod.pod().gpus == 0 || has_gpus())
            && self.left(pod, victims).iter().all(|left| *left >= 0)
            && pod.pod().extended.iter().all(has_enough)
    }
}

/// What the pods that are already placed mean for one more.
pub(crate) struct Filter<'a> {
    pod: &'a Object,
    /// For each spread, the matching pods in each domain that has an eligible node.
    spreads: Vec<(&'a PodTerm, BTreeMap<String, usize>)>,
    /// For each affinity, the domains with a matching pod.
    near: Vec<(&'a PodTerm, BTreeSet<String>)>,
    /// The labels of the domains that an anti-affinity closes, the pod's own or another's.
    closed: BTreeSet<(String, String)>,
    /// For each bound volume, where it can be mounted.
    volumes: Vec<Vec<NodeTerm>>,
    /// Whether a claim of the pod has a class that no provisioner serves.
    lacks_volume: bool,
}

impl<'a> Filter<'a> {
    pub fn new(pod: &'a Object, hosts: &BTreeMap<String, Host>, objects: &Objects) -> Self {
        let own = pod.pod();
        let mut filter = Self {
            pod,
            spreads: own.spreads.iter().map(|term| (term, BTreeMap::new())).collect(),
            near: own.near.iter().map(|term| (term, BTreeSet::new())).collect(),
            closed: BTreeSet::new(),
            volumes: objects
                .volumes_of(pod)
                .map(|it| NodeTerm::all(&it.spec()["nodeAffinity"]["required"]))
                .collect(),
            lacks_volume: !own.kubelet.claims().all(|name| super::volumes::is_served(objects, name)),
        };
        for Host { node, pods, .. } in hosts.values() {
            // By default a spread ignores taints, so a node that is being drained is still a domain.
            for (term, counts) in
                filter.spreads.iter_mut().filter(|_| own.selects_node(&node.name, &node.labels))
            {
                if let Some(domain) = node.labels.get(&term.topology_key) {
                    let matching =
                        pods.iter().filter(|it| it.deleted_at.is_none() && term.selects(&it.labels));
                    *counts.entry(domain.clone()).or_default() += matching.count();
                }
            }
            for other in pods {
                for (term, domains) in filter.near.iter_mut().filter(|(term, _)| term.selects(&other.labels))
                {
                    domains.extend(node.labels.get(&term.topology_key).cloned());
                }
                let ours = own.apart.iter().filter(|term| term.selects(&other.labels));
                let theirs = other.pod().apart.iter().filter(|term| term.selects(&pod.labels));
                for key in ours.chain(theirs).map(|term| &term.topology_key) {
                    filter.closed.extend(node.labels.get(key).map(|domain| (key.clone(), domain.clone())));
                }
            }
        }
        filter
    }

    /// Counts the DaemonSets that run everywhere as neighbours on `host`, which does not exist yet.
    pub fn expect_daemons_on(&mut self, host: &str, objects: &Objects) {
        for set in objects
            .all(Kind::DaemonSet)
            .filter(|set| set.spec()["template"]["spec"]["nodeSelector"].is_null())
        {
            let labels = Labels::from([("app".to_owned(), set.name.clone())]);
            for (_, domains) in self.near.iter_mut().filter(|(term, _)| term.selects(&labels)) {
                domains.insert(host.to_owned());
            }
        }
    }

    /// Every filter but the one for resources. The taint `ignored` does not count.
    pub fn admits(&self, node: &Object, ignored: &str) -> bool {
        let (pod, labels) = (self.pod.pod(), &node.labels);
        let keeps_spread = |(term, counts): &(&PodTerm, BTreeMap<String, usize>)| {
            term.when_unsatisfiable == "ScheduleAnyway"
                || skew(term, counts, labels).is_some_and(|it| it < term.max_skew)
        };
        let is_near = |(term, domains): &(&PodTerm, BTreeSet<String>)| {
            let is_first = domains.is_empty() && term.selects(&self.pod.labels);
            labels.get(&term.topology_key).is_some_and(|domain| is_first || domains.contains(domain))
        };
        !self.lacks_volume
            // No volume can be made for a node until the disk driver has said where it is.
            && (pod.kubelet.claims().next().is_none() || labels.contains_key(DISK_ZONE_LABEL))
            && node.taints.iter().all(|taint| taint.key == ignored || pod.tolerates(taint))
            && (!pod.restarts_all || node.list("/status/declaredFeatures").iter().any(|it| it == RESTART_ALL))
            && pod.selects_node(&node.name, labels)
            && self.volumes.iter().all(|terms| terms.iter().any(|term| term.selects(&node.name, labels)))
            && self.closed.iter().all(|(key, domain)| labels.get(key) != Some(domain))
            && self.spreads.iter().all(keeps_spread)
            && self.near.iter().all(is_near)
    }

    /// Least allocated, with the weights that the default profile gives to preferences and spreads.
    pub fn score(&self, host: &Host) -> i128 {
        let (pod, node, left) = (self.pod.pod(), &host.node, host.left(self.pod, &[]));
        let free: i128 = (0..2).map(|axis| 50 * left[axis] / host.allocatable[axis].max(1)).sum();
        let preferred =
            pod.preferred_nodes.iter().filter(|term| term.selects(&node.name, &node.labels)).count();
        let crowded =
            pod.preferably_apart.iter().filter(|term| host.pods.iter().any(|it| term.selects(&it.labels)));
        let skews = self.spreads.iter().filter_map(|(term, counts)| skew(term, counts, &node.labels));
        free + 200 * preferred as i128 - 200 * crowded.count() as i128 - 100 * skews.sum::<usize>() as i128
    }
}

/// How many more matching pods a node's domain has than the emptiest one.
fn skew(term: &PodTerm, counts: &BTreeMap<String, usize>, labels: &Labels) -> Option<usize> {
    let here = counts.get(labels.get(&term.topology_key)?).copied().unwrap_or(0);
    Some(here - counts.values().copied().min().unwrap_or(0).min(here))
}
