//! The controller publishes why pods wait and nodes stay, keeps it over a restart, and is silent while nothing changes.

use crate::support::*;

fn status(sim: &Simulation) -> Value {
    sim.get(ControllerStatus, "tenon").map(|it| it.json["status"].clone()).unwrap_or_default()
}

/// Returns the entry's message.
#[track_caller]
fn wait_for_reason(sim: &Simulation, list: &str, reason: &str) -> String {
    sim.wait_for(reason, || {
        Some(status(sim)[list][0].clone())
            .filter(|it| it["reason"] == reason)
            .map(|it| message(&it).to_owned())
    })
}

fn retry(sim: &Simulation) {
    sim.patch(ControllerStatus, "tenon", json!({"spec": {"retryLaunches": now()}}));
}

#[test]
fn a_quota_wall_is_named_with_its_numbers_whatever_other_pools_lack() {
    script(&["--quota-refresh=24h"], |sim| {
        let quota = |limit| sim.inject(Azure::SetQuota { name: "standardDASv5Family".into(), limit });
        quota(6);
        sim.waive_promise(5);
        sim.waive_promise(8);
        sim.apply((0..20).map(|number| pool(&format!("a{number}"), &[SMALL])));
        sim.apply([pool("large", &[LARGE]), deployment("web", 2, "3", "1Gi")]);
        sim.wait(5 * MINUTE);
        let said = wait_for_reason(sim, "waitingPods", "Quota");
        assert!(
            said.starts_with("NodePool large") && said.contains("standardDASv5Family has 2 of 6"),
            "{said}"
        );
        let writes = sim.writes().len();
        sim.wait(30 * MINUTE);
        assert_eq!(sim.writes().len(), writes);

        quota(8);
        retry(sim);
        sim.wait(2 * MINUTE);
        assert!(sim.pods("web").iter().all(|pod| pod.is_ready));
    });
}

#[test]
fn an_avoided_offering_outlasts_a_restart_until_it_is_retried() {
    script(&[], |sim| {
        sim.begin(Fault::NoCapacity(SMALL.into()));
        sim.apply([pool("default", &[SMALL]), deployment("web", 1, "1", "1Gi")]);
        let said = wait_for_reason(sim, "waitingPods", "NoCapacity");
        let (avoided, tries) = (status(sim)["cloud"]["avoided"].clone(), sim.vms_bought());
        assert!(
            names(&said, "AllocationFailed") && said.contains(&avoided[0]["until"].as_str().unwrap()[..13]),
            "{said}"
        );

        sim.heal();
        sim.start_controller(&[]);
        sim.wait(10 * MINUTE);
        assert_eq!((&status(sim)["cloud"]["avoided"], sim.vms_bought()), (&avoided, tries));
        retry(sim);
        sim.wait(2 * MINUTE);
        assert!(sim.pods("web")[0].is_ready && status(sim)["cloud"]["avoided"].is_null());
    });
}

#[test]
fn a_failing_bootstrap_is_the_cause_throughout_and_a_retry_ends_the_back_off() {
    script(&["--launch-backoff=1m"], |sim| {
        sim.begin(Fault::ScriptsFail);
        sim.apply([pool("default", &[SMALL]), deployment("web", 1, "1", "1Gi")]);
        wait_for_reason(sim, "waitingPods", "LaunchesFailing");
        sim.wait_until("a long back-off", || {
            let status = status(sim);
            assert!(
                status["waitingPods"][0]["reason"] == "Planning"
                    || names(message(&status["waitingPods"][0]), "50"),
                "{status}"
            );
            names(message(&status["backOffs"][0]), "16m")
        });
        sim.heal();
        retry(sim);
        sim.wait(2 * MINUTE);
        assert!(sim.pods("web")[0].is_ready && status(sim)["backOffs"].is_null());
    });
}

#[test]
fn a_drifted_node_that_stays_has_its_reason_and_a_failing_watch_is_named() {
    script(&[], |sim| {
        sim.apply([pool("default", &[SMALL]), protected(deployment("web", 1, "1", "1Gi"))]);
        let pod = sim.wait_for_pods("web", 1).remove(0);
        sim.patch(NodePool, "default", relabel("a"));
        assert!(names(&wait_for_reason(sim, "keptNodes", "DoNotDisrupt"), &pod.name));
        sim.begin(Fault::WatchFails(PodDisruptionBudget));
        wait_for_reason(sim, "keptNodes", "WatchFailing");
        sim.wait_until("the kind", || status(sim)["failingWatches"] == json!(["PodDisruptionBudget"]));
    });
}

#[test]
#[should_panic(expected = "promise 8 is broken")]
fn the_auditor_notices_a_reason_that_no_fault_of_its_knowledge_bears_out() {
    script(&[], |sim| {
        sim.waive_promise(5);
        sim.inject(Azure::SetQuota { name: "cores".into(), limit: 0 });
        sim.apply([pool("default", &[SMALL]), deployment("web", 1, "1", "1Gi")]);
        sim.wait(10 * MINUTE);
    });
}
