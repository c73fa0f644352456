//! Plans a mix of spread, affinity and anti-affinity on 400 sizes, and then ten times as many pods.
//! Also plans pods with device claims.

use std::sync::Arc;

use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use fastrand::Rng;
use serde_json::json;
use tenon_api::{
    NodeClassRef, NodePool, NodeSpec, Requirement, Resources,
    names::{self, label},
};
use tenon_planner::{
    Catalog, InstanceType, Offering, Options, Pod, PodShape, Pool, Snapshot, check,
    devices::{Attribute, Device},
    plan,
    pod::{AffinityTerm, ClaimSource, Selector, Shapes, Spread},
};

const MIB: i64 = 1 << 20;
const VALUES: [&str; 7] = ["a", "b", "c", "d", "e", "f", "g"];

/// 1 to 100 CPUs with 1, 2, 4 or 8 GiB for each, so that no size makes another pointless.
fn catalog() -> Catalog {
    let size = |(cpu, gib): (i64, i64)| {
        let name = format!("size-{cpu}x{gib}");
        let price = cpu as f64 * (0.033 + 0.004 * gib as f64);
        let kinds = [(names::ON_DEMAND, price), (names::SPOT, price * 0.3)];
        let offerings = kinds
            .iter()
            .flat_map(|(kind, price)| ["1", "2", "3"].map(|zone| Offering::new(zone, kind, Some(*price))));
        InstanceType {
            labels: [(label::INSTANCE_TYPE.to_owned(), name.clone())].into(),
            capacity: Resources::new(cpu * 1000, cpu * gib * 1024 * MIB, 110),
            allocatable: Resources::new(cpu * 995 - 100, (cpu * gib * 950 - 300) * MIB, 110),
            offerings: offerings.collect(),
            name,
            ..InstanceType::default()
        }
    };
    Catalog::new((1..=100).flat_map(|cpu| [1, 2, 4, 8].map(|gib| (cpu, gib))).map(size))
}

fn shape(kind: usize, rng: &mut Rng) -> PodShape {
    let mut value = || VALUES[rng.usize(..VALUES.len())];
    let labels = [("group".to_owned(), value().to_owned())].into();
    let selector = Selector(Some(vec![Requirement::equals("group", value())]));
    let cpu = [100, 250, 500, 1000, 1500][rng.usize(..5)];
    let requests = Resources::new(cpu, [100, 256, 512, 1024, 2048, 4096][rng.usize(..6)] * MIB, 1);
    let mut shape = PodShape { namespace: "default".to_owned(), labels, requests, ..PodShape::default() };
    let topology_key = if kind % 2 == 1 { label::ZONE } else { label::HOSTNAME }.to_owned();
    if let 1 | 2 = kind {
        let (required, honors_affinity) = (true, true);
        shape.spreads.push(Spread {
            topology_key,
            selector,
            max_skew: 1,
            required,
            honors_affinity,
            ..Spread::default()
        });
    } else if kind > 0 {
        let terms = if kind == 3 { &mut shape.affinities } else { &mut shape.anti_affinities };
        terms.push(AffinityTerm {
            topology_key,
            selector,
            namespaces: vec!["default".to_owned()],
            ..AffinityTerm::default()
        });
    }
    shape
}

/// Equal fifths: plain, zone spread, hostname spread, zone affinity and hostname anti-affinity.
fn snapshot(pods: usize) -> Snapshot {
    let (mut rng, mut shapes) = (Rng::with_seed(1), Shapes::default());
    let pod =
        |n| Pod { name: format!("pod-{n}"), shape: shapes.intern(shape(n % 5, &mut rng)), ..Pod::default() };
    let pool = NodePool::with_defaults(
        "default",
        NodeSpec::new(NodeClassRef::new("bench", "Class", "default"), Vec::new()),
    );
    let pools = vec![Pool::new(Arc::new(pool), Arc::new(catalog()))];
    Snapshot { pools, pending: (0..pods).map(pod).map(Arc::new).collect(), ..Snapshot::default() }
}

fn mixed_constraints(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("plan");
    group.sample_size(10).sampling_mode(SamplingMode::Flat);
    for pods in [20_000, 200_000] {
        let (snapshot, options) = (snapshot(pods), Options::default());
        group.throughput(Throughput::Elements(pods as u64));
        let mut checked = false;
        group.bench_function(BenchmarkId::from_parameter(pods), |bencher| {
            if !std::mem::replace(&mut checked, true) {
                let made = plan(&snapshot, &options);
                assert_eq!(made.unplaced.first().map(|unplaced| &unplaced.reason), None);
                assert_eq!(check(&snapshot, &options, &made), Ok(()));
            }
            bencher.iter(|| plan(&snapshot, &options));
        });
    }
}

/// 50 workloads, each with a claim of its own kind. A size in five has 1 to 8 GPUs of one of four models.
fn snapshot_with_claims(pods: usize) -> Snapshot {
    let (mut snapshot, mut rng) = (snapshot(0), Rng::with_seed(1));
    let catalog = snapshot.pools[0].catalog.map(|size| {
        let cpus = size.capacity.cpu / 1000;
        let gpu = |number: i64| {
            Arc::new(Device::new(
                "gpu",
                [("model", Attribute::Int(cpus % 4)), ("link", Attribute::Int(number / 4))],
                [],
            ))
        };
        let devices = (0..=cpus / 13).filter(|_| cpus % 5 == 0).map(gpu).collect();
        Arc::new(InstanceType { devices, ..InstanceType::clone(size) })
    });
    snapshot.pools[0].catalog = Arc::new(catalog);
    let devices = Arc::make_mut(&mut snapshot.devices);
    let selectors = |expression: String| json!([{"cel": {"expression": expression}}]);
    let class = json!({"spec": {"selectors": selectors("device.driver == 'gpu'".to_owned())}});
    devices.set_class("gpu", serde_json::from_value(class).ok().as_ref());
    for workload in 0..50 {
        let mut gpus = |name: &str| {
            let selectors = selectors(format!("device.attributes['gpu'].model >= {}", rng.u8(..4)));
            json!({"name": name, "deviceClassName": "gpu", "count": rng.u8(1..=4), "selectors": selectors})
        };
        let request = match workload % 3 {
            0 => json!({"name": "gpus", "firstAvailable": [gpus("first"), gpus("second")]}),
            _ => json!({"name": "gpus", "exactly": gpus("")}),
        };
        let constraints = Vec::from_iter((workload % 2 == 0).then(|| json!({"matchAttribute": "gpu/link"})));
        let template =
            json!({"spec": {"spec": {"devices": {"requests": [request], "constraints": constraints}}}});
        devices.set_template(
            &format!("default/claim-{workload}"),
            serde_json::from_value(template).ok().as_ref(),
        );
        let resource_claims = vec![ClaimSource::Template(format!("claim-{workload}"))];
        let shape = Arc::new(PodShape { resource_claims, ..shape(0, &mut rng) });
        let pod =
            |n| Arc::new(Pod { name: format!("pod-{workload}-{n}"), shape: shape.clone(), ..Pod::default() });
        snapshot.pending.extend((0..pods / 50).map(pod));
    }
    snapshot
}

/// With the check, which the controller also runs on every plan.
fn device_claims(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("claims");
    group.sample_size(10).sampling_mode(SamplingMode::Flat);
    group.bench_function("1000", |bencher| {
        // A new snapshot each time, so that no selector's verdicts are remembered.
        bencher.iter(|| {
            let (snapshot, options) = (snapshot_with_claims(1000), Options::default());
            let made = plan(&snapshot, &options);
            assert_eq!(made.unplaced.first().map(|unplaced| &unplaced.reason), None);
            assert_eq!(check(&snapshot, &options, &made), Ok(()));
        });
    });
}

criterion_group!(benches, mixed_constraints, device_claims);
criterion_main!(benches);
