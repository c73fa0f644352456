//! The kinds of trouble that a seed draws from.

use std::time::Duration;

use http::Method;
use serde_json::json;
use tenon_sandbox::{CatalogMode, Fault as AzureFault, NodeHealth};

use super::{
    Action, Fault, Pause, Setup, Step, Target,
    generate::Dice,
    manifests::{policy, relabel},
};
use crate::Kind::{self, *};

/// Each makes the steps of one occurrence.
pub(super) const TROUBLES: &[fn(&mut Dice, &Setup) -> Vec<Step>] = &[
    |dice, _| once(dice, &[Action::Crash, Action::ExpireWatches, Action::Azure(AzureFault::ExpireTokens)]),
    |dice, _| vec![Step::Do(Action::CrashAtWrite { after: dice.0.u32(..40), takes_effect: dice.0.bool() })],
    |dice, _| {
        vec![Step::Break(dice.one_of(&[Fault::LeaderCutOff, Fault::ApiServerDown]), dice.seconds(5, 90))]
    },
    |dice, _| for_a_while(dice, |_| Fault::ApiChaos),
    |dice, _| for_a_while(dice, |dice| Fault::WatchFails(watched(dice))),
    |dice, _| for_a_while(dice, |dice| Fault::WatchLags(watched(dice), dice.seconds(2, 90))),
    |dice, _| for_a_while(dice, |dice| Fault::WatchSilent(watched(dice))),
    |dice, _| for_a_while(dice, admission),
    |dice, _| for_a_while(dice, |_| Fault::ArmChaos),
    |dice, _| vec![Step::Break(Fault::DeadZone(dice.0.u8(1..=3)), dice.seconds(300, 1800))],
    |dice, setup| for_a_while(dice, |dice| lasting(dice, setup)),
    |dice, _| for_a_while(dice, |dice| dice.one_of(&[Fault::HungOperations, Fault::Panics])),
    |dice, _| {
        for_a_while(dice, |dice| {
            Fault::Node(any(dice), dice.one_of(&[NodeHealth::NotReady, NodeHealth::Unreachable]))
        })
    },
    |dice, setup| {
        let modes = [CatalogMode::Error, CatalogMode::Empty, CatalogMode::Partial, CatalogMode::Broken];
        let faults = [
            Fault::Catalog(dice.one_of(&modes)),
            Fault::SizeRetired(dice.one_of(&setup.sizes).name),
            Fault::PricesDown,
        ];
        // After a restart, the controller has no earlier answer to compare with.
        [Step::Break(dice.one_of(&faults), dice.seconds(60, 1200))]
            .into_iter()
            .chain(dice.percent(60).then_some(Step::Do(Action::Crash)))
            .collect()
    },
    |dice, _| {
        let node = any(dice);
        once(dice, &[Action::DeleteVm(node.clone()), Action::EvictSpot(node)])
    },
    |dice, _| {
        let (kind, target) =
            (dice.one_of(&[NodeClaim, NodeClaim, Node, NodePool, PodDisruptionBudget]), any(dice));
        let stripped = json!({"metadata": {"finalizers": null}});
        once(
            dice,
            &[
                Action::Replace(kind, target.clone()),
                Action::ForceDelete(kind, target.clone()),
                Action::Patch(kind, target, stripped),
            ],
        )
    },
    damaged_record,
    |dice, _| {
        let pause = dice.one_of(&[Pause::Disruption, Pause::All, Pause::Off]);
        let blind = dice.percent(30).then(|| Step::Break(stale(dice, Namespace), dice.seconds(30, 300)));
        blind.into_iter().chain([Step::Do(Action::Pause(pause))]).collect()
    },
    |dice, _| {
        let unreadable = json!({"paused": true, "canary": {"nodes": 9_999_999_999_i64, "soak": "1m"}});
        let spec = dice.one_of(&[json!({"paused": true}), unreadable]);
        let blind =
            dice.percent(30).then(|| Step::Break(stale(dice, DisruptionPolicy), dice.seconds(30, 300)));
        blind
            .into_iter()
            .chain(once(
                dice,
                &[Action::Apply(policy("freeze", spec)), Action::Delete(DisruptionPolicy, "freeze".into())],
            ))
            .collect()
    },
    |dice, _| {
        let protect = json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}});
        vec![Step::Do(Action::Patch(dice.one_of(&[Node, Pod]), any(dice), protect))]
    },
    // A rollout that fails, and a pool that is then written anew.
    |dice, _| {
        let pool = Target::from("general");
        let rewrite =
            dice.one_of(&[Action::Replace(NodePool, pool.clone()), Action::RestorePool(pool.clone())]);
        let change = Action::Patch(NodePool, pool, relabel(&dice.0.u32(..).to_string()));
        vec![
            Step::Break(Fault::ScriptsFail, dice.seconds(120, 600)),
            Step::Do(change),
            Step::Wait(dice.seconds(30, 240)),
            Step::Do(rewrite),
        ]
    },
];

/// A fault that can go on for hours.
pub(super) fn lasting(dice: &mut Dice, setup: &Setup) -> Fault {
    match dice.0.u8(..16) {
        0..5 => admission(dice),
        5..7 => Fault::WatchFails(watched(dice)),
        7 => Fault::DeadZone(dice.0.u8(1..=3)),
        8 => Fault::NoCapacity(dice.one_of(&setup.sizes).name),
        9 => Fault::ScriptsFail,
        10 => Fault::NewNodesFail,
        11 => Fault::Quota(dice.0.u32(..24)),
        12 => Fault::ReaderRole,
        13 => Fault::DetachStuck,
        14 => Fault::HungOperations,
        _ => Fault::PricesDown,
    }
}

fn once(dice: &mut Dice, actions: &[Action]) -> Vec<Step> {
    vec![Step::Do(dice.one_of(actions))]
}

fn for_a_while(dice: &mut Dice, fault: impl FnOnce(&mut Dice) -> Fault) -> Vec<Step> {
    vec![Step::Break(fault(dice), dice.seconds(20, 600))]
}

pub(super) fn any(dice: &mut Dice) -> Target {
    Target::Any(dice.0.usize(..1000))
}

fn watched(dice: &mut Dice) -> Kind {
    let central = [Pod, Pod, Node, NodeClaim, NodePool];
    let others = [
        Namespace,
        PodDisruptionBudget,
        DisruptionPolicy,
        AzureNodeClass,
        PersistentVolume,
        PersistentVolumeClaim,
        DaemonSet,
        Deployment,
        StorageClass,
        CSINode,
        VolumeAttachment,
    ];
    if dice.percent(60) { dice.one_of(&central) } else { dice.one_of(&others) }
}

fn stale(dice: &mut Dice, kind: Kind) -> Fault {
    dice.one_of(&[
        Fault::WatchFails(kind),
        Fault::WatchSilent(kind),
        Fault::WatchLags(kind, Duration::from_mins(1)),
    ])
}

fn admission(dice: &mut Dice) -> Fault {
    let (kind, method) = dice.one_of(&[
        (NodeClaim, Method::POST),
        (NodeClaim, Method::POST),
        (NodeClaim, Method::PATCH),
        (NodeClaim, Method::DELETE),
        (Node, Method::PATCH),
        (Node, Method::DELETE),
        (Pod, Method::PATCH),
        (Pod, Method::POST),
        (Pod, Method::DELETE),
        (NodePool, Method::PATCH),
        (AzureNodeClass, Method::PATCH),
        (Secret, Method::POST),
        (Secret, Method::DELETE),
        (Event, Method::POST),
    ]);
    Fault::Admission { kind, method, code: dice.one_of(&[403, 403, 500, 504]) }
}

fn damaged_record(dice: &mut Dice, _: &Setup) -> Vec<Step> {
    let (kind, key) = dice.one_of(&[
        (NodePool, "tenon.dev/rollout"),
        (NodePool, "tenon.dev/history"),
        (NodeClaim, "tenon.dev/plan"),
        (NodeClaim, "tenon.dev/disruption"),
    ]);
    let text =
        dice.one_of(&["{", "[]", r#"{"halt": {"fault": "OfALaterRelease"}, "pods": 7, "failedRounds": -1}"#]);
    let typo = json!({"spec": {"disruption": {"budgets": [{"nodes": "0", "schedule": "0 24 * * *", "duration": "8h"}]}}});
    let action = match dice.percent(20) {
        true => Action::Patch(NodePool, any(dice), typo),
        false => Action::Patch(kind, any(dice), json!({"metadata": {"annotations": {key: text}}})),
    };
    vec![Step::Do(action)]
}
