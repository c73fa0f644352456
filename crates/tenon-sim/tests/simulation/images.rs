//! A new image is proved on a canary before any other node gets it, and scale-up never waits for it.

use crate::support::*;

const FLAGS: &[&str] = &["--node-class-refresh=10s"];
const OLD: &str = "1.1.0";
const NEW: &str = "1.2.0";

fn version(id: &Value) -> String {
    id.as_str().and_then(|id| id.rsplit('/').next()).unwrap_or_default().to_owned()
}

/// The image version of each claim, sorted.
fn fleet(sim: &Simulation) -> Vec<String> {
    let mut versions: Vec<_> =
        sim.all(NodeClaim).iter().map(|it| version(&it.json["status"]["imageID"])).collect();
    versions.sort();
    versions
}

#[track_caller]
fn wait_for_state(sim: &Simulation, name: &str, state: &str) {
    sim.wait_until(&format!("{name} to be {state}"), || {
        let class = sim.get(AzureNodeClass, "default").unwrap();
        class
            .list("/status/imageVersions")
            .iter()
            .any(|it| version(&it["id"]) == name && it["state"] == state)
    });
}

#[track_caller]
fn wait_for_fleet(sim: &Simulation, name: &str, nodes: usize) {
    sim.wait_until(&format!("{nodes} nodes on {name}"), || fleet(sim) == vec![name; nodes]);
    sim.wait_for_pods("web", nodes);
}

/// Nodes with one pod each, on the old image.
fn start(sim: &Simulation, nodes: usize) {
    sim.apply([with_budget(pool("default", &[SMALL]), "1"), deployment("web", nodes, "1", "1Gi")]);
    wait_for_fleet(sim, OLD, nodes);
    sim.wait(MINUTE);
}

fn publish(sim: &Simulation) {
    sim.inject(Azure::PublishImage { version: NEW.into() });
}

fn set_policy(sim: &Simulation, policy: Value) {
    sim.patch(AzureNodeClass, "default", json!({"spec": {"imagePolicy": policy}}));
}

#[test]
fn a_broken_image_delays_no_scale_up_and_stays_set_aside_after_a_restart() {
    let scale_up = |is_published: bool| {
        tenon_sim::script(setup(FLAGS), move |sim| {
            start(sim, 2);
            if is_published {
                sim.begin(Fault::BrokenImage(NEW.into()));
                publish(sim);
                sim.wait_until("a canary", || fleet(sim).contains(&NEW.to_owned()));
            }
            let began = now();
            sim.scale("web", 6);
            sim.wait_for_pods("web", 6);
            let took = now().duration_since(began).unsigned_abs();
            if is_published {
                sim.wait_for_event(warning("ImageSetAside").on(AzureNodeClass, "default").naming("34"));
                sim.wait_for_condition(AzureNodeClass, "default", ("ImageSetAside", "True", "CanaryFailed"));
                sim.start_controller(FLAGS);
                sim.settle(10 * MINUTE);
                assert_eq!(
                    (fleet(sim), sim.vms_bought(), sim.outcome().evictions),
                    (vec![OLD.to_owned(); 6], 7, 0)
                );
                assert_eq!(sim.events(&event("RolloutHalted")), []);

                sim.heal();
                sim.patch(ControllerStatus, "tenon", json!({"spec": {"retryImages": "1"}}));
                wait_for_fleet(sim, NEW, 6);
                assert_eq!(sim.get(AzureNodeClass, "default").unwrap().condition("ImageSetAside"), None);
            }
            took
        })
    };
    let (without, with) = (scale_up(false), scale_up(true));
    assert!(
        with <= without + Setup::default().boot_jitter + Setup::default().node_startup,
        "{with:?}, {without:?}"
    );
}

#[test]
fn a_good_image_changes_nothing_outside_the_window_and_the_fleet_ends_on_it() {
    script(FLAGS, |sim| {
        let opens = Setup::default().start + 60 * MINUTE;
        sim.apply([policy("night", json!({"windows": [{"schedule": "0 1 * * *", "duration": "2h"}]}))]);
        start(sim, 3);
        publish(sim);
        sim.wait_for_event(normal("ImageCanaryWaiting").naming(&opens.to_string()));
        sim.scale("web", 4);
        sim.wait(opens.duration_since(now()).unsigned_abs() - Duration::from_secs(1));
        assert_eq!((fleet(sim), sim.vms_bought()), (vec![OLD.to_owned(); 4], 4));
        assert_eq!(sim.events(&event("Drifted")), []);

        wait_for_state(sim, NEW, "Good");
        assert_eq!(fleet(sim).iter().filter(|it| *it == OLD).count(), 3, "only the canary went before");
        wait_for_fleet(sim, NEW, 4);
        sim.settle(5 * MINUTE);
        assert_eq!(sim.vms_bought(), 8);
        assert_no_errors_logged(sim);
    });
}

#[test]
fn a_canary_that_joins_and_then_fails_is_replaced() {
    script(FLAGS, |sim| {
        start(sim, 2);
        sim.begin(Fault::NewNodesFail);
        publish(sim);
        wait_for_state(sim, NEW, "Failed");
        sim.wait_for_event(normal("Removing").naming("ImageFailed"));
        sim.heal();
        wait_for_fleet(sim, OLD, 2);
    });
}

#[test]
fn a_user_can_delay_promote_reject_and_pin() {
    script(FLAGS, |sim| {
        start(sim, 2);
        set_policy(sim, json!({"minAge": "24h"}));
        publish(sim);
        wait_for_state(sim, NEW, "TooNew");
        sim.settle(5 * MINUTE);
        assert_eq!(sim.vms_bought(), 2);

        set_policy(sim, json!({"promote": NEW}));
        wait_for_fleet(sim, NEW, 2);
        set_policy(sim, json!({"reject": [NEW]}));
        wait_for_fleet(sim, OLD, 2);
        wait_for_state(sim, OLD, "Good");

        sim.patch(AzureNodeClass, "default", json!({"spec": {"imagePolicy": null, "imageVersion": OLD}}));
        wait_for_state(sim, OLD, "Pinned");
        sim.settle(5 * MINUTE);
        assert_eq!((sim.vms_bought(), sim.events(&event("Drifted").naming("ImageCanary"))), (6, vec![]));
    });
}

#[test]
fn a_candidate_takes_over_when_the_image_in_use_no_longer_boots() {
    script(FLAGS, |sim| {
        sim.apply([policy("frozen", json!({"paused": true}))]);
        start(sim, 1);
        sim.begin(Fault::BrokenImage(OLD.into()));
        publish(sim);
        sim.scale("web", 3);
        sim.wait_for_pods("web", 3);
        wait_for_state(sim, NEW, "Good");
    });
}

#[test]
fn under_the_crds_of_the_first_release_an_image_is_promoted_and_writes_stop() {
    script(FLAGS, |sim| {
        sim.begin(Fault::OldCrds);
        start(sim, 2);
        publish(sim);
        sim.wait_for_event(normal("ImagePromoted"));
        wait_for_fleet(sim, NEW, 2);
        sim.settle(15 * MINUTE);
        assert!(sim.get(AzureNodeClass, "default").unwrap().list("/status/imageVersions").is_empty());
        assert_no_errors_logged(sim);
    });
}
