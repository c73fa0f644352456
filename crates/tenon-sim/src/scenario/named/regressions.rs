//! The smallest scenario for each fault that has been found. The auditor judges all of them.

use std::time::Duration;

use http::Method;
use serde_json::{Value, json};

use super::{Named, apply, drift, from_rest, minutes, scale};
use crate::{
    Kind,
    model::kubelet::RESIZE_TO,
    scenario::{Action, Fault, Pause, Scenario, Step, Target, demand::trickle, manifests::*},
};

const ANY: Target = Target::Any(0);

pub const ALL: &[Named] = &[
    ("pod-watch-fails", || vm_under_unseen_pods(Fault::WatchFails(Kind::Pod))),
    ("pod-watch-lags", || vm_under_unseen_pods(Fault::WatchLags(Kind::Pod, Duration::from_mins(2)))),
    ("pause-unseen", || {
        let pause = |pause| Step::Do(Action::Pause(pause));
        let steps = [
            lasting(Fault::WatchFails(Kind::Namespace)),
            minutes(1),
            pause(Pause::All),
            minutes(1),
            drift("b"),
            minutes(10),
        ];
        from_rest(
            [general(), web(2)],
            steps.into_iter().chain([expect_nothing_replaced(), pause(Pause::Off)]),
        )
    }),
    ("policy-unreadable", || {
        let freeze =
            policy("freeze", json!({"paused": true, "canary": {"nodes": 9_999_999_999_i64, "soak": "1m"}}));
        from_rest(
            [general(), web(2)],
            [apply(freeze), minutes(1), drift("b"), minutes(10), expect_nothing_replaced()],
        )
    }),
    ("rollout-record-damaged", || {
        let steps =
            [annotate_pool(json!("{")), minutes(1), drift("b"), minutes(10), expect_nothing_replaced()];
        from_rest([general(), web(2)], steps.into_iter().chain([annotate_pool(Value::Null)]))
    }),
    ("halt-replaced", || halted(Action::Replace(Kind::NodePool, "general".into()))),
    ("halt-restored", || halted(Action::RestorePool("general".into()))),
    ("halt-resumed", || {
        let resumed = Step::Expect(3, "the rollout to go on", |it| it.evictions == 2);
        let steps = [
            lasting(Fault::ScriptsFail),
            drift("b"),
            minutes(5),
            Step::Heal,
            annotate_pool(Value::Null),
            minutes(10),
            resumed,
        ];
        from_rest([general(), web(2)], steps).with_flags(&["--disruption-backoff=30m"])
    }),
    ("prices-guessed", || {
        let objects = [pool("general", &[LARGE, "Standard_D4s_v5"]), deployment("web", 6, "1", "512Mi")];
        let mut scenario = from_rest(
            objects,
            [lasting(Fault::PricesDown), Step::Do(Action::Crash), minutes(10), expect_nothing_replaced()],
        );
        scenario
            .setup
            .sizes
            .iter_mut()
            .filter(|it| it.name == "Standard_D4s_v5")
            .for_each(|it| it.price = Some(0.1));
        scenario
    }),
    ("tolerant-pods-held", || tolerant_pods(0)),
    ("tolerant-pods-moved", || tolerant_pods(3)),
    ("local-volume", || {
        let objects =
            [general(), storage_class(LOCAL_CLASS), apart(stateful_set("db", 2, "3", "1Gi", LOCAL_CLASS))];
        from_rest(objects, [drift("b"), minutes(10), expect_nothing_replaced()])
    }),
    ("preemptor", || {
        let low =
            annotated(deployment("low", 1, "3", "512Mi"), "pod-delete.stage.kwok.x-k8s.io/delay", "45s");
        let steps = [
            apply(urgent("3")),
            minutes(3),
            Step::Expect(5, "the preemptor to get the node", |it| it.vms_bought == 1),
        ];
        from_rest([one_node_pool(), low.with_pod("terminationGracePeriodSeconds", json!(60))], steps)
    }),
    ("spread-rollouts", || {
        let pool = pool("general", &["Standard_D8ds_v5"])
            .with("spec.disruption", json!({"consolidateAfter": "1m", "budgets": [{"nodes": "2"}]}));
        let app = |name| {
            [spread(deployment(name, 3, "1500m", "512Mi"), ZONE, "DoNotSchedule"), disruption_budget(name, 1)]
        };
        let rollouts = ["b", "c", "d"].into_iter().flat_map(|team| [drift(team), minutes(8)]);
        from_rest([pool].into_iter().chain(["a", "b", "c", "d"].into_iter().flat_map(app)), rollouts)
    }),
    ("reserved-for-a-stuck-pod", || {
        let low = apply(stateful_set("low", 1, "3", "512Mi", UNSERVED_CLASS));
        let steps = [low, Step::Wait(Duration::from_secs(10)), apply(urgent("2")), minutes(5)];
        from_rest([one_node_pool(), storage_class(UNSERVED_CLASS)], steps)
    }),
    ("surge-under-a-spread", || {
        let surging = annotated(
            spread(deployment("web", 1, "1", "512Mi"), ZONE, "DoNotSchedule"),
            "tenon.dev/surge",
            "true",
        );
        let in_zone =
            |zone: &str| deployment(zone, 1, "100m", "128Mi").with_pod("nodeSelector", json!({ZONE: zone}));
        let small = pool("general", &[SMALL]).with(
            "spec.disruption",
            json!({"consolidationPolicy": "WhenEmpty", "budgets": [{"nodes": "1"}]}),
        );
        let filler = in_zone("eastus-2").with_pod(
            "containers",
            deployment("", 1, "1500m", "1Gi")["spec"]["template"]["spec"]["containers"].clone(),
        );
        let replaced = Step::Expect(5, "the drain to end", |it| it.evictions >= 3);
        from_rest([small, surging, in_zone("eastus-1"), filler], [drift("b"), minutes(20), replaced])
    }),
    ("affinity-to-a-held-pod", || {
        // The anchor's budget keeps it on a deleted node, while the plan has it in another zone, where there is room.
        let affinity = json!({"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [pods_of("anchor", ZONE)]}});
        let unready =
            annotated(deployment("anchor", 2, "100m", "128Mi"), "sandbox.tenon.dev/ready-after", "24h");
        let elsewhere = deployment("other", 1, "1", "1Gi")
            .with_pod("nodeSelector", json!({ZONE: "eastus-2", "karpenter.sh/nodepool": "second"}));
        let follower = deployment("follower", 1, "100m", "128Mi").with_pod("affinity", affinity);
        let steps = [
            apply(pool("second", &[LARGE])),
            apply(elsewhere),
            minutes(2),
            Step::Do(Action::Delete(Kind::NodeClaim, ANY)),
            minutes(1),
            apply(follower),
            minutes(15),
        ];
        from_rest([general(), unready, disruption_budget("anchor", 1)], steps)
    }),
    ("affinity-to-a-protected-pod-on-a-drifted-node", || {
        // Only the grace period moves the anchor, so nothing is planned for it while the node waits for its replacement.
        let affinity = json!({"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [pods_of("anchor", ZONE)]}});
        let anchor =
            annotated(deployment("anchor", 1, "100m", "128Mi"), "karpenter.sh/do-not-disrupt", "true");
        let follower = deployment("follower", 1, "100m", "128Mi").with_pod("affinity", affinity);
        let pool = general().with("spec.template.spec.terminationGracePeriod", json!("2m"));
        from_rest(
            [pool, anchor, follower],
            [Step::Do(Action::Patch(Kind::NodePool, ANY, relabel("new"))), Step::Settle],
        )
    }),
    ("unready-pod-under-a-budget-for-none", || {
        let unready = annotated(web(1), "sandbox.tenon.dev/ready-after", "24h");
        let steps = [Step::Do(Action::Delete(Kind::NodeClaim, ANY)), minutes(20)];
        from_rest([general(), unready, disruption_budget("web", 1)], steps)
    }),
    ("affinity-to-a-pod-that-never-leaves", || {
        let affinity = json!({"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [pods_of("web", ZONE)]}});
        let follower = deployment("follower", 1, "100m", "128Mi").with_pod("affinity", affinity);
        let steps =
            [Step::Do(Action::Delete(Kind::NodeClaim, ANY)), minutes(5), apply(follower), minutes(15)];
        from_rest([general(), web(1), disruption_budget("web", 0)], steps)
    }),
    ("preemption-of-the-affinity-target", || {
        let affinity = json!({"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [pods_of("web", ZONE)]}});
        from_rest([one_node_pool(), web(1)], [apply(urgent("3").with_pod("affinity", affinity)), minutes(10)])
    }),
    ("dead-zone", || {
        let workload = spread(deployment("web", 6, "1500m", "512Mi"), ZONE, "ScheduleAnyway");
        from_rest([pool("general", &[])], [lasting(Fault::DeadZone(2)), apply(workload), minutes(20)])
    }),
    ("hung-launch", || from_rest([general()], [lasting(Fault::HungOperations), apply(web(1)), minutes(15)])),
    ("long-outage-ends", || {
        let steps = [lasting(Fault::ReaderRole), apply(web(1)), minutes(62), Step::Heal, minutes(20)];
        from_rest([general()], steps)
    }),
    ("budget-typo", || {
        let typo = json!({"spec": {"disruption": {"budgets": [{"nodes": "0", "schedule": "0 24 * * *", "duration": "8h"}]}}});
        from_rest(
            [general(), web(1)],
            [Step::Do(Action::Patch(Kind::NodePool, ANY, typo)), scale("web", 2), minutes(10)],
        )
    }),
    ("mass-drain", || {
        let objects = [
            pool("general", &[LARGE]),
            deployment("web", 200, "100m", "64Mi"),
            urgent("3").with("spec.replicas", json!(0)),
        ];
        let deletions = (0..6).map(|number| Step::Do(Action::Delete(Kind::NodeClaim, Target::Any(number))));
        let steps = deletions.chain([Step::Wait(Duration::from_secs(10)), scale("high", 1), minutes(10)]);
        from_rest(objects, steps).with_flags(&["--kube-client-qps=10", "--kube-client-burst=10"])
    }),
    ("claims-refused", || {
        let refusal = Fault::Admission { kind: Kind::NodeClaim, method: Method::POST, code: 403 };
        from_rest([general(), web(2)], [lasting(refusal), drift("b"), scale("web", 3), Step::HoldStill])
    }),
    ("new-nodes-fail", || {
        let few = Step::Expect(7, "purchases to slow down", |it| it.vms_bought <= 8);
        let steps = [lasting(Fault::NewNodesFail), apply(web(1)), Step::HoldStill, few];
        from_rest([general()], steps)
            .with_flags(&["--feature-gates=NodeRepair=true", "--node-repair-toleration=10s"])
    }),
    ("new-spot-nodes-fail", || {
        let requirements = [requirement("karpenter.sh/capacity-type", &["spot"])];
        let spot = general().with("spec.template.spec.requirements", json!(requirements));
        let few = Step::Expect(7, "purchases to slow down", |it| it.vms_bought <= 6);
        from_rest([spot], [lasting(Fault::NewNodesFail), apply(web(1)), Step::HoldStill, few])
    }),
    ("claim-writes-refused", || {
        let refusal = Fault::Admission { kind: Kind::NodeClaim, method: Method::PATCH, code: 500 };
        let soon = |seconds| Step::Wait(Duration::from_secs(seconds));
        // Some claims can never be marked as initialized, and the later ones never as failed.
        let steps = [apply(web(6)), soon(75), lasting(refusal), scale("web", 12), Step::HoldStill];
        let mut scenario = from_rest([general()], steps);
        scenario.setup.node_startup = Duration::from_mins(1);
        scenario
    }),
    ("expiry-while-launches-fail", || {
        let expiring = general().with("spec.template.spec.expireAfter", json!("30m"));
        let lasting_nodes = Step::Do(Action::Patch(
            Kind::NodePool,
            ANY,
            json!({"spec": {"template": {"spec": {"expireAfter": "720h"}}}}),
        ));
        let paced = Step::Expect(7, "the working nodes to go one at a time", |it| it.evictions <= 2);
        let steps = [lasting(Fault::ScriptsFail), scale("web", 7), minutes(26), paced, lasting_nodes];
        from_rest([expiring, web(6)], steps)
    }),
    ("resized-pod", || {
        let boosted = annotated(deployment("java", 1, "3", "512Mi"), RESIZE_TO, "500m");
        from_rest(
            [general(), boosted],
            [minutes(30), Step::Expect(7, "no buying back", |it| it.evictions == 0)],
        )
    }),
    ("claim-forced-while-booting", || {
        from_rest(
            [general()],
            [
                apply(web(1)),
                Step::Wait(Duration::from_secs(25)),
                Step::Do(Action::ForceDelete(Kind::NodeClaim, ANY)),
            ],
        )
    }),
    ("claim-forced-under-a-budget", || {
        from_rest(
            [general(), web(1), disruption_budget("web", 0)],
            [Step::Do(Action::ForceDelete(Kind::NodeClaim, ANY)), minutes(20)],
        )
    }),
    ("disruption-record-damaged", || {
        let damage = Step::Do(Action::Patch(
            Kind::NodeClaim,
            ANY,
            json!({"metadata": {"annotations": {"tenon.dev/disruption": "{"}}}),
        ));
        let refusal = lasting(Fault::Admission { kind: Kind::NodeClaim, method: Method::PATCH, code: 403 });
        from_rest(
            [general()],
            [apply(web(1)), Step::Wait(Duration::from_secs(25)), refusal, damage, minutes(1)],
        )
    }),
    ("trickle", || {
        let pool = pool("general", &[LARGE]).with("spec.disruption.consolidateAfter", json!("30s"));
        let jobs = trickle("blip", Duration::from_secs(3), 6, Duration::from_mins(4));
        let steps = [scale("fill", 0)].into_iter().chain(jobs).chain([Step::Expect(
            4,
            "one node to be left",
            |it| it.vms == 1,
        )]);
        from_rest([pool, deployment("fill", 5, "3", "512Mi")], steps)
    }),
];

fn general() -> Value {
    pool("general", &[SMALL, LARGE, "Standard_D8as_v5"])
}

fn one_node_pool() -> Value {
    pool("general", &[LARGE]).with("spec.limits", json!({"cpu": "4"}))
}

/// A node for each pod.
fn web(replicas: usize) -> Value {
    apart(deployment("web", replicas, "1", "512Mi"))
}

fn urgent(cpu: &str) -> Value {
    deployment("high", 1, cpu, "512Mi").with_pod("priority", json!(1_000_000))
}

fn lasting(fault: Fault) -> Step {
    Step::Break(fault, Duration::from_hours(24))
}

fn annotate_pool(rollout: Value) -> Step {
    Step::Do(Action::Patch(
        Kind::NodePool,
        ANY,
        json!({"metadata": {"annotations": {"tenon.dev/rollout": rollout}}}),
    ))
}

/// For a cluster of two nodes.
fn expect_nothing_replaced() -> Step {
    Step::Expect(3, "no node to be replaced", |it| (it.vms_bought, it.evictions) == (2, 0))
}

fn vm_under_unseen_pods(fault: Fault) -> Scenario {
    let pool = pool("general", &[LARGE]).with("spec.disruption.consolidateAfter", json!("Never"));
    let protected = annotated(deployment("db", 2, "500m", "512Mi"), "karpenter.sh/do-not-disrupt", "true");
    let blind =
        [scale("web", 0), minutes(1), lasting(fault), apply(protected), Step::Wait(Duration::from_secs(10))];
    from_rest(
        [pool, web(1)],
        blind.into_iter().chain([Step::Do(Action::Delete(Kind::NodeClaim, ANY)), minutes(10)]),
    )
}

fn halted(rewrite: Action) -> Scenario {
    let held = Step::Expect(3, "no launch after the halt", |it| it.vms_bought <= 4);
    let steps = [lasting(Fault::ScriptsFail), drift("b"), minutes(5), Step::Do(rewrite), minutes(10), held];
    from_rest([general(), web(2)], steps).with_flags(&["--disruption-backoff=30m"])
}

/// Three pods that tolerate every taint are left on a node that is far too large for them.
fn tolerant_pods(max_unavailable: usize) -> Scenario {
    let db = tolerating_all(deployment("db", 3, "300m", "512Mi"));
    let outcome = match max_unavailable {
        0 => Step::Expect(6, "the pods to stay", |it| it.evictions == 0),
        _ => Step::Expect(6, "the pods to move to a small node", |it| {
            it.evictions >= 3 && it.hourly_cost < 0.1
        }),
    };
    let objects = [
        pool("general", &[SMALL, "Standard_D8as_v5"]),
        db,
        disruption_budget("db", max_unavailable),
        deployment("batch", 1, "6", "512Mi"),
    ];
    from_rest(objects, [scale("batch", 0), minutes(10), outcome])
}
