use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use tenon_api::Operator;

use super::*;
use crate::{
    disruption::tests::{Cluster, at, pod, reshaped},
    pod::Owner,
};

fn launched() -> (Cluster, NodeClaim) {
    let mut cluster = Cluster::new();
    cluster.pool().spec.template.metadata.labels =
        Some([("team".into(), "a".into()), ("old".into(), "x".into())].into());
    cluster.add("n", "d4", [pod("web", 3)]);
    let claim = cluster.claim("n").clone();
    (cluster, claim)
}

#[test]
fn a_template_change_is_told_field_by_field() {
    let (mut cluster, mut claim) = launched();
    let pool = cluster.pool();
    pool.spec.weight = Some(9);
    pool.spec.template.spec.expire_after = "43200m".to_owned().try_into().unwrap();
    assert_eq!(from_pool(&claim, pool), None);

    pool.spec.template.metadata.labels = Some([("team".into(), "b".into())].into());
    pool.spec.template.spec.taints = Some(vec![Taint::new("gpu", "", Effect::NoSchedule)]);
    let drift = from_pool(&claim, pool).unwrap();
    assert_eq!(drift.reason(), "NodePoolDrifted");
    assert_eq!(
        drift.to_string(),
        "spec.template.metadata.labels.old: x → (unset), spec.template.metadata.labels.team: a → b, \
         spec.template.spec.taints: (unset) → [gpu:NoSchedule]"
    );

    claim.metadata.annotations.as_mut().unwrap().remove(annotation::TEMPLATE_METADATA);
    assert!(
        from_pool(&claim, pool)
            .unwrap()
            .to_string()
            .starts_with("spec.template.metadata.labels.team: a → b, ")
    );
}

#[test]
fn requirements_drift_only_the_nodes_that_fail_them() {
    let (mut cluster, claim) = launched();
    let mut with = |requirement| {
        let mut pool = cluster.pool().clone();
        pool.spec.template.spec.requirements.push(requirement);
        from_pool(&claim, &pool).map(|drift| drift.to_string())
    };
    assert_eq!(with(Requirement::new("beta.kubernetes.io/instance-type", Operator::In, ["d2", "d4"])), None);
    assert_eq!(with(Requirement::new("absent", Operator::NotIn, ["x"])), None);
    assert_eq!(
        with(Requirement::equals(label::ZONE, "b")).unwrap(),
        "spec.template.spec.requirements: topology.kubernetes.io/zone: a → In [b]"
    );
}

#[test]
fn a_node_drifts_in_the_last_tenth_of_its_life() {
    let (_, mut claim) = launched();
    claim.metadata.creation_timestamp = Some(Time(at(0)));
    claim.spec.node.expire_after = "1000s".to_owned().try_into().unwrap();
    assert_eq!([899, 900].map(|age| from_age(&claim, at(age))), [None, Some(Drift::Expiring(at(1000)))]);
    claim.spec.node.expire_after = tenon_api::SpanOrNever::Never;
    assert_eq!(from_age(&claim, at(i64::from(i32::MAX))), None);
}

#[test]
fn a_daemon_set_drifts_a_node_only_if_it_grew_past_the_free_room() {
    let (mut cluster, _) = launched();
    let mut verdict = |planned: i64, cpu: i64| {
        cluster.annotate("n", annotation::DAEMON_OVERHEAD, format!(r#"{{"cpu": "{planned}"}}"#));
        let owner = Some(Owner { kind: "DaemonSet".into(), name: "logs".into() });
        let unscheduled = reshaped(pod("logs", cpu), |shape| shape.owner = owner);
        let sets = [DaemonSet {
            id: "default/logs".into(),
            shape: Arc::clone(&unscheduled.shape),
            written_requests: unscheduled.shape.requests.clone(),
        }];
        from_daemon(cluster.node("n"), &unscheduled, &sets).map(|drift| drift.to_string())
    };
    assert_eq!(verdict(0, 1), None);
    assert_eq!(verdict(2, 2), None);
    assert_eq!(verdict(1, 2).unwrap(), "DaemonSet default/logs needs 2 of cpu, and the node has 1 free");
}
