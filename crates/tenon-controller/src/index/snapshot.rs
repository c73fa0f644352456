//! From the index to the planner's snapshot.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use tenon_api::{
    Effect, Labels, NodeClaim, NodeClassRef, NodePool, Resources, Taint,
    names::{condition, label},
};
use tenon_planner::{
    Catalog, DaemonSet, Node, Pod, PodShape, Pool, Snapshot, Stage, disruption::Limit, launch,
};

use super::{Assignments, ClaimEntry, Index, NodeInfo};

/// Whose pools and claims a snapshot is about, and what they can buy.
pub struct View<'a> {
    /// Other claims' nodes appear as foreign nodes, and other pools not at all.
    pub manages: &'a dyn Fn(&NodeClassRef) -> bool,
    pub catalog: &'a dyn Fn(&NodeClassRef) -> Option<Arc<Catalog>>,
    pub now: Timestamp,
}

impl Index {
    /// Its pending pods are those that the scheduler gave up on, and those that must move off
    /// leaving nodes, less any that a claim is kept for. Quota and spend are left unlimited.
    pub fn snapshot(&self, view: &View) -> Snapshot {
        let mut assignments = self.assignments(view.now);
        let mut pending: Vec<_> = self.unbound_pods().filter(|pod| pod.is_provisionable()).cloned().collect();
        let (mut nodes, mut claimed) = (Vec::new(), BTreeSet::new());
        let mut catalogs = HashMap::new();
        for entry in self.claims.values().filter(|entry| (view.manages)(entry.object.class())) {
            let class = entry.object.class();
            let catalog = catalogs.entry(class).or_insert_with(|| (view.catalog)(class).unwrap_or_default());
            let info = self.node_of(&entry.object);
            claimed.extend(info.map(|info| &info.name));
            let node = self.claimed_node(entry, info, catalog, &mut assignments, view.now);
            if node.stage == Stage::Leaving {
                pending.extend(
                    node.pods.iter().filter(|pod| self.will_move(pod, view.now)).map(Pod::as_successor),
                );
            }
            nodes.push(Arc::new(node));
        }
        let foreign = self.nodes().filter(|info| !claimed.contains(&info.name));
        nodes.extend(foreign.map(|info| Arc::new(self.real_node(info))));
        pending.retain(|pod| !assignments.pods.contains(&pod.uid));
        self.seat_preemptors(&mut nodes, &assignments);

        let pools = self.pools().filter(|pool| (view.manages)(pool.class()));
        let mut snapshot = Snapshot {
            pools: pools.map(|pool| self.snapshot_pool(pool, view)).collect(),
            nodes,
            pending,
            spare: self.buffers.values().flat_map(|buffer| buffer.pods()).cloned().collect(),
            daemon_sets: self.sized_daemon_sets(),
            storage: self.storage.clone(),
            namespaces: self.namespaces.clone(),
            pod_budgets: self.budgets_after_surges(),
            policies: self.policies.values().cloned().collect(),
            ..Snapshot::default()
        };
        self.apply_overlays(view, &mut snapshot);
        snapshot
    }

    fn snapshot_pool(&self, object: &Arc<NodePool>, view: &View) -> Pool {
        let catalog = (view.catalog)(object.class());
        let problem = object.launch_problems().first().map(ToString::to_string);
        let blocked = if object.metadata.deletion_timestamp.is_some() {
            Some("it is being deleted".to_owned())
        } else if let Some(cause) = self.why_unreadable::<NodePool>(object.name()).or(problem.as_deref()) {
            Some(format!("it is not valid: {cause}"))
        } else {
            catalog.is_none().then(|| format!("no sizes are known for its class {}", object.class().name))
        };
        let catalog = catalog.unwrap_or_default();
        let observed = Arc::new(self.observed(object.name(), &catalog));
        Pool {
            blocked,
            observed,
            holds: self.unreadable_holds(object),
            ..Pool::new(self.with_rollout(object), catalog)
        }
    }

    /// A pool or a policy that cannot be read may say that nothing is to be disrupted.
    fn unreadable_holds(&self, pool: &NodePool) -> Vec<Limit> {
        let governs = |kind: &str, name: &str| match kind {
            "NodePool" => name == pool.name(),
            "DisruptionPolicy" => {
                self.unreadable_policies.get(name).is_none_or(|selector| selector.selects(pool))
            }
            _ => false,
        };
        let unreadable = self.unreadable.iter().filter(|((kind, name), _)| governs(kind, name));
        unreadable
            .map(|((kind, name), problem)| Limit::Unreadable {
                object: format!("{kind} {name}"),
                problem: problem.clone(),
            })
            .collect()
    }

    /// The room that a pod's victims leave is that pod's.
    fn seat_preemptors(&self, nodes: &mut [Arc<Node>], assignments: &Assignments) {
        for pod in self.unbound_pods().filter(|pod| pod.nominated_node.is_some() && pod.deleted_at.is_none())
        {
            if let Some(node) = nodes.iter_mut().find(|node| pod.nominated_node.as_ref() == Some(&node.name))
            {
                let node = Arc::make_mut(node);
                node.nominated = true;
                node.pods.extend((!assignments.pods.contains(&pod.uid)).then(|| pod.clone()));
            }
        }
    }

    /// Capacity is not bought for a pod that no drain will move.
    fn will_move(&self, pod: &Pod, now: Timestamp) -> bool {
        let mut budgets = self.pod_budgets().filter(|budget| budget.covers(pod));
        let is_held = budgets.next().is_some_and(|first| first.never_allows || budgets.next().is_some());
        pod.is_reschedulable() && !pod.is_protected(now) && !is_held
    }

    /// A live pod shows what admission added to the template, so a DaemonSet counts at the larger size.
    fn sized_daemon_sets(&self) -> Vec<DaemonSet> {
        let mut newest = HashMap::<(&str, &str), &Pod>::new();
        for pod in self.pods().filter(|pod| pod.deleted_at.is_none()) {
            if let Some(owner) = pod.shape.owner.as_ref().filter(|owner| owner.kind == "DaemonSet") {
                let known = newest.entry((&pod.shape.namespace, &owner.name)).or_insert(pod);
                if (pod.created_at, &pod.name) > (known.created_at, &known.name) {
                    *known = pod;
                }
            }
        }
        let sized = |set: &DaemonSet| {
            let Some(pod) = set.id.split_once('/').and_then(|id| newest.get(&id)) else { return set.clone() };
            let mut requests = set.shape.requests.clone();
            requests.combine(&pod.shape.requests, i64::max);
            DaemonSet { id: set.id.clone(), shape: Arc::new(PodShape { requests, ..(*set.shape).clone() }) }
        };
        self.daemon_sets().map(sized).collect()
    }

    /// A node as its Node object describes it.
    fn real_node(&self, info: &NodeInfo) -> Node {
        let mut node = Node {
            name: info.name.clone(),
            stage: if info.deleted_at.is_some() { Stage::Leaving } else { Stage::Running },
            ready: info.is_ready(),
            // The version that cannot be read may have the annotation.
            do_not_disrupt: info.do_not_disrupt
                || (!self.unreadable.is_empty() && self.why_unreadable::<core::Node>(&info.name).is_some()),
            idle_since: self.pods.idle_since.get(&info.name).copied(),
            labels: info.labels.clone(),
            taints: info.taints.clone(),
            capacity: info.capacity.clone(),
            allocatable: info.allocatable.clone(),
            volume_slots: self.volume_slots.get(&info.name).cloned().unwrap_or_default(),
            pods: self.pods_on(&info.name).cloned().collect(),
            ..Node::default()
        };
        let cordon = Taint::new("node.kubernetes.io/unschedulable", "", Effect::NoSchedule);
        if info.cordoned && !info.has_taint(&cordon.key) {
            node.taints.push(cordon);
        }
        // Pods' keys are canonical, so a node that has only an alias needs the key it stands for.
        let aliased = label::ALIASES.iter().filter_map(|(alias, key)| Some((*key, info.label(alias)?)));
        add_missing(&mut node.labels, aliased.chain([(label::HOSTNAME, info.name.as_str())]));
        node
    }

    fn claimed_node(
        &self,
        entry: &ClaimEntry,
        info: Option<&Arc<NodeInfo>>,
        catalog: &Catalog,
        assignments: &mut Assignments,
        now: Timestamp,
    ) -> Node {
        let ClaimEntry { object: claim, plan } = entry;
        let mut node = match info {
            Some(info) => self.real_node(info),
            None => Node { name: claim.name().to_owned(), ..Node::default() },
        };
        let initialized = claim.conditions().is_true(condition::INITIALIZED);
        node.stage = match (claim.provider_id(), initialized) {
            // A claim whose Node is gone is about to follow it.
            _ if self.is_leaving(claim) || (info.is_none() && claim.node_name().is_some()) => Stage::Leaving,
            (None, _) => Stage::Planned,
            (Some(_), false) => Stage::Booting,
            (Some(_), true) => Stage::Running,
        };
        node.taints.retain(|taint| *taint != Taint::reserved(claim.uid()));
        if !initialized {
            foresee(&mut node, claim, plan.choice.as_ref(), catalog);
        }
        let choice = node.choice();
        let listed = choice.as_ref().and_then(|choice| catalog.find(choice));
        let (today, bought) =
            (listed.and_then(|(_, offering)| offering.price), plan.price.filter(|_| plan.choice == choice));
        node.price = if catalog.prices_are_guessed { bought.or(today) } else { today.or(bought) };
        // Until its CSI driver has registered, a node's disk slots are the catalog's.
        for (driver, slots) in listed.iter().flat_map(|(size, _)| &size.volume_slots) {
            node.volume_slots.entry(driver.clone()).or_insert(*slots);
        }
        node.pods.extend(assignments.by_claim.remove(claim.name()).unwrap_or_default());
        node.nominated =
            plan.is_holding() || self.nominations.get(&node.name).is_some_and(|until| now < *until);
        node.claim = Some(claim.clone());
        node
    }
}

/// Fills in what a node that is still starting will have.
fn foresee(node: &mut Node, claim: &NodeClaim, planned: Option<&tenon_api::Choice>, catalog: &Catalog) {
    let spec = &claim.spec.node;
    let is_passing =
        |taint: &Taint| taint.is_ephemeral() || spec.startup_taints().iter().any(|t| t.same_slot(taint));
    node.taints.retain(|taint| !is_passing(taint) && !spec.taints().iter().any(|own| own.same_slot(taint)));
    node.taints.extend_from_slice(spec.taints());

    let mut labels = launch::own_labels(claim, catalog);
    let (capacity, allocatable) = match claim.status.as_ref().filter(|_| claim.provider_id().is_some()) {
        Some(status) => ((&status.capacity).into(), (&status.allocatable).into()),
        None => match planned.and_then(|choice| catalog.find(choice)) {
            Some((size, offering)) => {
                labels.extend(size.labels_with(offering));
                (size.capacity.clone(), size.allocatable.clone())
            }
            None => Default::default(),
        },
    };
    let name = node.name.clone();
    let later = [(label::REGISTERED, "true"), (label::INITIALIZED, "true"), (label::HOSTNAME, name.as_str())];
    add_missing(
        &mut node.labels,
        labels.iter().map(|(key, value)| (key.as_str(), value.as_str())).chain(later),
    );
    let fill = |real: &mut Resources, predicted: &Resources| {
        real.combine(predicted, |real, predicted| if real == 0 { predicted } else { real });
    };
    fill(&mut node.capacity, &capacity);
    fill(&mut node.allocatable, &allocatable);
}

fn add_missing<'a>(labels: &mut Arc<Labels>, more: impl Iterator<Item = (&'a str, &'a str)>) {
    for (key, value) in more {
        if !labels.contains_key(key) {
            Arc::make_mut(labels).insert(key.to_owned(), value.to_owned());
        }
    }
}
