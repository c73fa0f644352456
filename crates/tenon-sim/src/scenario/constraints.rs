//! Workloads whose size or place depends on more than their own template says at first sight.

use serde_json::{Value, json};

use super::{Setup, all_sizes, generate::Dice, manifests::*};

const REQUIRED_NODES: &str = "affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution";

/// The objects of one kind of constraint, in the order in which to apply them.
pub(super) fn draw(dice: &mut Dice, setup: &mut Setup) -> Vec<Value> {
    let (replicas, cpu) = (dice.0.usize(1..5), dice.one_of(&["100m", "400m", "700m"]));
    let plain = |name: &str| deployment(name, replicas, cpu, "256Mi");
    match dice.0.u8(..10) {
        0 => vec![plain("cache"), beside(plain("client"), "cache")],
        1 => vec![beside(plain("flock"), "flock")],
        2 => {
            let daemon = daemon_set("proxy", "20m", "32Mi");
            vec![
                if dice.percent(50) { tolerating_all(daemon) } else { daemon },
                beside(plain("meshed"), "proxy"),
            ]
        }
        3 => {
            let name = json!({"key": "metadata.name", "operator": dice.one_of(&["In", "NotIn"]), "values": ["gone"]});
            vec![
                plain("named")
                    .with_pod(REQUIRED_NODES, json!({"nodeSelectorTerms": [{"matchFields": [name]}]})),
            ]
        }
        4 => {
            let class = runtime_class("kata", "250m", json!({"kubernetes.io/os": "linux"}));
            vec![class, plain("sandboxed").with_pod("runtimeClassName", json!("kata"))]
        }
        5 => {
            let daemon = tolerating_all(without_requests(daemon_set("bare", "0", "0")));
            vec![limit_range("60m"), daemon, without_requests(plain("defaulted"))]
        }
        6 => vec![plain("pooled").with_pod("resources.requests", json!({"cpu": "1", "memory": "1Gi"}))],
        7 => {
            let daemon = daemon_set("legacy", "20m", "32Mi");
            vec![tolerating_all(daemon).with_pod("nodeSelector", json!({"beta.kubernetes.io/arch": "amd64"}))]
        }
        // Neither can run, so nothing is to be bought for them.
        8 => {
            let windows = plain("windows").with_pod("nodeSelector", json!({"kubernetes.io/os": "windows"}));
            let mut paged = plain("paged");
            paged["spec"]["template"]["spec"]["containers"][0]["resources"]["requests"]["hugepages-2Mi"] =
                "1Gi".into();
            vec![windows.with_pod("os.name", json!("windows")), paged]
        }
        _ => {
            add_sizes_without_premium_storage(setup);
            vec![
                storage_class(PREMIUM_CLASS),
                stateful_set("fast", replicas.min(3), cpu, "256Mi", PREMIUM_CLASS),
            ]
        }
    }
}

/// They are the cheapest on sale.
pub fn add_sizes_without_premium_storage(setup: &mut Setup) {
    for mut size in
        all_sizes().into_iter().filter(|size| ["Standard_D2_v3", "Standard_D4_v3"].contains(&&*size.name))
    {
        size.price = size.price.map(|price| price / 3.0);
        if setup.sizes.iter().all(|known| known.name != size.name) {
            setup.sizes.push(size);
        }
    }
}
