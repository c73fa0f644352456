//! Pods that claim GPUs by dynamic resource allocation.

use tenon_sim::scenario::batch::add_gpu_sizes;

use crate::support::*;

fn with_gpus(steps: impl FnOnce(&Simulation) + Send + 'static) {
    let mut setup = setup(&[]);
    add_gpu_sizes(&mut setup);
    tenon_sim::script(setup, |sim| {
        sim.apply(gpu_driver());
        steps(sim);
        assert_no_errors_logged(sim);
    });
}

fn model(name: &str, replicas: usize, gpus: usize) -> Value {
    claiming(deployment(name, replicas, "1", "2Gi"), gpus)
}

fn sizes(sim: &Simulation) -> Vec<String> {
    sim.resources().vms.into_iter().map(|vm| vm.size).collect()
}

#[test]
fn a_node_is_initialized_once_its_driver_has_published_and_is_bought_once() {
    with_gpus(|sim| {
        sim.observe(|objects| {
            let initialized = objects.all(NodeClaim).filter(|it| it.true_since("Initialized").is_some());
            assert!(initialized.count() <= objects.all(ResourceSlice).len());
        });
        sim.apply([pool("default", &[]), model("model", 3, 1)]);
        sim.wait_for_pods("model", 3);
        sim.settle(MINUTE);
        assert_eq!((sizes(sim), sim.vms_bought()), (vec![ONE_GPU.to_owned(); 3], 3));
    });
}

#[test]
fn free_devices_of_a_running_node_are_used_before_another_is_bought() {
    with_gpus(|sim| {
        sim.apply([pool("default", &[]), model("model", 1, 2)]);
        for (replicas, nodes) in [(1, 1), (2, 1), (3, 2)] {
            sim.scale("model", replicas);
            sim.wait_for_pods("model", replicas);
            assert_eq!(sim.vms_bought(), nodes);
        }
    });
}

#[test]
fn drift_and_consolidation_move_pods_with_claims() {
    with_gpus(|sim| {
        sim.apply([pool("default", &[]), model("pair", 1, 2), model("single", 1, 1)]);
        sim.wait_for_pods("pair", 1);
        let old = sim.wait_for_claims(1);
        sim.patch(NodePool, "default", relabel("research"));
        sim.wait_until_gone(NodeClaim, &old[0].name);
        sim.wait_for_pods("pair", 1);
        assert_eq!((sizes(sim), sim.vms_bought()), (vec![FOUR_GPUS.to_owned()], 2));

        sim.delete(Deployment, "pair");
        sim.wait_until("a smaller node", || sizes(sim) == [ONE_GPU]);
        sim.wait_for_pods("single", 1);
    });
}

#[test]
fn a_claim_that_cannot_be_served_buys_nothing_and_harms_only_its_own_pod() {
    for (field, value, cause) in [
        ("count", json!(9), "enough devices"),
        ("adminAccess", json!(true), "admin access"),
        ("deviceClassName", json!("absent"), "DeviceClass absent"),
        ("selectors", json!([{"cel": {"expression": "1 / 0 == 1"}}]), "1 / 0"),
    ] {
        with_gpus(move |sim| {
            let mut template = gpu_driver().pop().unwrap();
            let request = &mut template["spec"]["spec"]["devices"]["requests"][0]["exactly"];
            request["count"] = json!(1);
            request[field] = value;
            sim.apply([template, pool("default", &[]), model("odd", 1, 8), model("fine", 1, 1)]);
            sim.wait_for_pods("fine", 1);
            let event = sim.wait_for_event(warning("FailedScheduling").on(Pod, &sim.pods("odd")[0].name));
            assert!(event.message.contains(cause), "{event:?}");
            sim.wait(10 * MINUTE);
            assert_eq!(sim.vms_bought(), 1);
        });
    }
}

#[test]
fn a_pools_limit_counts_the_gpus_that_a_driver_serves() {
    with_gpus(|sim| {
        sim.apply([
            pool("default", &[]).with("spec.limits", json!({"nvidia.com/gpu": "1"})),
            model("model", 1, 1),
        ]);
        sim.wait_for_pods("model", 1);
        sim.wait(MINUTE);
        sim.scale("model", 2);
        sim.wait(10 * MINUTE);
        assert_eq!(sim.vms_bought(), 1);
    });
}
