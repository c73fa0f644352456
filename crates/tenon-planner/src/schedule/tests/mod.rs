//! A small cloud and cluster to plan in. Every plan made here also passes the checker.

mod checker;
mod commitments;
mod devices;
mod disks;
mod fuzz;
mod neighbours;
mod nodes;
mod pools;
mod properties;
mod scarcity;
mod sharing;

use std::sync::Arc;

use k8s_openapi::api::{apps::v1 as apps, core::v1 as core};
use serde_json::{Value, json};
use tenon_api::{
    NodeClassRef, NodePool, NodeSpec, PlanRecord, Resources,
    names::{self, label},
};

use crate::{
    Billing, Catalog, Flexibility, InstanceType, Ledger, NewNode, Node, Offering, Options, Plan, Pod, Pool,
    Snapshot, check, launch, plan, pod::Shapes,
};

const GIB: i64 = 1 << 30;
const DISKS: &str = "disk.csi.azure.com";
const ZONES: [&str; 3] = ["a", "b", "c"];

/// Sold in three zones, on demand and as spot at 30% of the price. It attaches a disk for each CPU.
fn size(family: &str, cpu: i64, gib_per_cpu: i64, arch: &str, price_per_cpu: f64) -> InstanceType {
    let name = format!("{family}{cpu}");
    let labels =
        [(label::INSTANCE_TYPE, &*name), (label::ARCH, arch), ("family", family), ("cpu", &cpu.to_string())];
    let kinds = [(names::ON_DEMAND, 1.0, family), (names::SPOT, 0.3, names::SPOT)];
    let offerings = kinds.iter().flat_map(|(kind, share, quota)| {
        let price = Some(price_per_cpu * cpu as f64 * share);
        ZONES
            .map(|zone| Offering { quotas: [(*quota).to_owned()].into(), ..Offering::new(zone, kind, price) })
    });
    InstanceType {
        labels: labels.map(|(key, value)| (key.to_owned(), value.to_owned())).into(),
        capacity: Resources::new(cpu * 1000, cpu * gib_per_cpu * GIB, 110),
        allocatable: Resources::new(cpu * 1000 - 100, cpu * gib_per_cpu * GIB - GIB / 2, 110),
        volume_slots: [(DISKS.to_owned(), cpu as u32)].into(),
        quota_units: cpu,
        devices: Default::default(),
        billing: Billing {
            flexibility: Some(Flexibility { group: family.to_owned(), ratio: cpu as f64 }),
            ..Billing::default()
        },
        offerings: offerings.collect(),
        name,
    }
}

/// 2 to 32 CPUs in the families `f` (2 GiB a CPU, and the cheapest), `d` (4), `e` (8) and `p` (4, Arm).
fn sizes() -> Vec<InstanceType> {
    let families = [
        ("f", 2, "amd64", 0.04),
        ("d", 4, "amd64", 0.05),
        ("e", 8, "amd64", 0.065),
        ("p", 4, "arm64", 0.045),
    ];
    let of = |(family, gib, arch, price)| [2, 4, 8, 16, 32].map(|cpu| size(family, cpu, gib, arch, price));
    families.into_iter().flat_map(of).collect()
}

/// Merges objects, and replaces all else.
fn merge(base: &mut Value, patch: Value) {
    match (base, patch) {
        (Value::Object(base), Value::Object(patch)) => {
            patch.into_iter().for_each(|(key, value)| merge(base.entry(key).or_insert(Value::Null), value));
        }
        (base, patch) => *base = patch,
    }
}

fn is_in(key: &str, values: &[&str]) -> Value {
    json!({"key": key, "operator": "In", "values": values})
}

fn requiring(requirements: Value) -> Value {
    json!({"template": {"spec": {"requirements": requirements}}})
}

/// An on-demand pool, with `patch` merged into its spec.
fn pool(name: &str, patch: Value) -> Pool {
    let mut object =
        NodePool::with_defaults(name, NodeSpec::new(NodeClassRef::new("test", "Class", "c"), Vec::new()));
    let mut spec = serde_json::to_value(&object.spec).unwrap();
    merge(&mut spec, requiring(json!([is_in(label::CAPACITY_TYPE, &[names::ON_DEMAND])])));
    merge(&mut spec, patch);
    object.spec = serde_json::from_value(spec).unwrap();
    Pool::new(Arc::new(object), Arc::new(Catalog::new(sizes())))
}

fn spread(key: &str, app: &str) -> Value {
    let selector = json!({"matchLabels": {"app": app}});
    json!({"topologyKey": key, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": selector})
}

fn term(key: &str, app: &str) -> Value {
    json!({"topologyKey": key, "labelSelector": {"matchLabels": {"app": app}}})
}

/// `kind` is `nodeAffinity`, `podAffinity` or `podAntiAffinity`.
fn required(kind: &str, rule: Value) -> Value {
    json!({"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": rule}}})
}

fn preferred(kind: &str, rules: Value) -> Value {
    json!({"affinity": {kind: {"preferredDuringSchedulingIgnoredDuringExecution": rules}}})
}

fn pod_spec(millicores: i64, patch: Value) -> Value {
    let requests = json!({"cpu": format!("{millicores}m"), "memory": format!("{millicores}Mi")});
    let mut spec = json!({"containers": [{"name": "main", "resources": {"requests": requests}}]});
    merge(&mut spec, patch);
    spec
}

/// Replicas labelled `app`, with a MiB of memory for each millicore.
fn pods(app: &str, count: usize, millicores: i64, patch: Value) -> Vec<Arc<Pod>> {
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": app, "uid": app});
    let metadata = json!({"labels": {"app": app}, "ownerReferences": [owner]});
    let pod: core::Pod =
        serde_json::from_value(json!({"metadata": metadata, "spec": pod_spec(millicores, patch)})).unwrap();
    let pod = Shapes::default().pod(&pod).unwrap();
    (0..count).map(|n| Arc::new(Pod { name: format!("{app}-{n}"), ..pod.clone() })).collect()
}

/// A running node of a size, which no claim made.
fn node(name: &str, size: &str, zone: &str, pods: Vec<Arc<Pod>>) -> Node {
    let size = sizes().into_iter().find(|known| known.name == size).unwrap();
    let mut labels = size.labels_with(&Offering::new(zone, names::ON_DEMAND, None));
    labels.insert(label::HOSTNAME.to_owned(), name.to_owned());
    let InstanceType { capacity, allocatable, volume_slots, .. } = size;
    Node {
        labels: labels.into(),
        capacity,
        allocatable,
        volume_slots,
        pods,
        ..Node::new(name, crate::Stage::Running)
    }
}

#[derive(Clone, Debug)]
struct Scenario {
    snapshot: Snapshot,
    options: Options,
}

impl Scenario {
    fn new(pools: impl IntoIterator<Item = Pool>) -> Self {
        let snapshot = Snapshot { pools: pools.into_iter().collect(), ..Snapshot::default() };
        Self { snapshot, options: Options::default() }
    }

    fn pending(mut self, app: &str, count: usize, millicores: i64, patch: Value) -> Self {
        self.snapshot.pending.extend(pods(app, count, millicores, patch));
        self
    }

    fn node(mut self, node: Node) -> Self {
        self.snapshot.nodes.push(Arc::new(node));
        self
    }

    fn daemon_set(mut self, name: &str, millicores: i64, patch: Value) -> Self {
        let template = json!({"metadata": {"labels": {"app": name}}, "spec": pod_spec(millicores, patch)});
        let set = json!({"metadata": {"name": name}, "spec": {"selector": {}, "template": template}});
        let set: apps::DaemonSet = serde_json::from_value(set).unwrap();
        self.snapshot.daemon_sets.push(Shapes::default().daemon_set(&set, &Default::default()).unwrap());
        self
    }

    /// Changes each size of each pool.
    fn selling(mut self, change: impl Fn(&mut InstanceType)) -> Self {
        for pool in &mut self.snapshot.pools {
            let mut sizes = sizes();
            sizes.iter_mut().for_each(&change);
            pool.catalog = Arc::new(Catalog::new(sizes));
        }
        self
    }

    /// Gives each pending pod `disks` claims of its own, of a class that provisions in `zones`.
    fn with_disks(self, disks: usize, zones: &[&str]) -> Self {
        self.with_disks_of("Standard_LRS", disks, zones)
    }

    fn with_disks_of(mut self, disk_type: &str, disks: usize, zones: &[&str]) -> Self {
        let storage = Arc::make_mut(&mut self.snapshot.storage);
        let topologies = json!([{"matchLabelExpressions": [{"key": "topology.disk.csi.azure.com/zone", "values": zones}]}]);
        let class = json!({"provisioner": DISKS, "volumeBindingMode": "WaitForFirstConsumer", "allowedTopologies": topologies, "parameters": {"SKUNAME": disk_type}});
        storage.set_class("disks", Some(&serde_json::from_value(class).unwrap()));
        let claim = serde_json::from_value(json!({"spec": {"storageClassName": "disks"}})).unwrap();
        for pod in self.snapshot.pending.iter_mut().map(Arc::make_mut) {
            pod.volume_claims = (0..disks).map(|n| format!("{}-{n}", pod.name)).collect();
            pod.claim_ids().for_each(|id| storage.set_claim(&id, Some(&claim)));
        }
        self
    }

    /// Also makes sure that each claim's first choice at launch is the planned one.
    fn plan(&self) -> Plan {
        let plan = plan(&self.snapshot, &self.options);
        assert_eq!(check(&self.snapshot, &self.options, &plan), Ok(()));
        for node in &plan.new_nodes {
            let pool = self.snapshot.pool(&node.pool).unwrap();
            let record = PlanRecord { choice: Some(node.choice()), ..PlanRecord::default() };
            let claim = launch::unchecked_claim("claim", &pool.object, node, &record);
            assert_eq!(launch::choices(&claim, &pool.catalog, &Ledger::default())[0], node.choice());
        }
        plan
    }
}

fn default_scenario() -> Scenario {
    Scenario::new([pool("default", json!({}))])
}

/// The sizes that a plan buys, sorted.
fn bought(plan: &Plan) -> Vec<&str> {
    let mut names: Vec<_> = plan.new_nodes.iter().map(|node| node.instance_type.name.as_str()).collect();
    names.sort_unstable();
    names
}

fn unplaced(plan: &Plan) -> usize {
    plan.unplaced.iter().map(|unplaced| unplaced.pods.len()).sum()
}

/// How many pods of an app each new node gets, with the node.
fn homes<'p>(plan: &'p Plan, app: &str) -> Vec<(&'p NewNode, usize)> {
    let count = |node: &NewNode| node.pods.iter().filter(|pod| pod.shape.labels["app"] == app).count();
    plan.new_nodes.iter().map(|node| (node, count(node))).filter(|(_, count)| *count > 0).collect()
}

/// The pods of an app on new nodes in each of [`ZONES`].
fn per_zone(plan: &Plan, app: &str) -> [usize; 3] {
    ZONES.map(|zone| {
        homes(plan, app).iter().filter(|(node, _)| node.offering.zone() == zone).map(|(_, n)| n).sum()
    })
}

/// The values that a claim allows for a label.
fn allowed<'p>(node: &'p NewNode, key: &str) -> &'p [String] {
    &node.requirements.iter().find(|requirement| requirement.key == key).unwrap().values
}

fn host_port(port: i32) -> Value {
    let ports = json!([{"containerPort": port, "hostPort": port}]);
    json!({"initContainers": [{"name": "proxy", "restartPolicy": "Always", "ports": ports}]})
}
