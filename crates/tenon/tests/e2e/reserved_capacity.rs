//! A capacity reservation group, and the rights that it needs.

use tenon_sandbox::{Action, Fault};

use crate::{
    cli::assert_has,
    harness::{Cluster, TENON, objects::*, wait_until},
};

#[tokio::test]
async fn doctor_names_each_missing_right_and_a_reserved_unit_needs_no_quota() {
    let cluster = Cluster::with(&[], &["--node-class-refresh=1s"]).await;
    cluster.fault(Fault::ReserveCapacity { size: LARGE.into(), count: 1, zone: Some("2".into()) }).await;
    cluster.fault(Fault::SetQuota { name: "cores".into(), limit: 4 }).await;
    cluster.patch("azurenodeclass/default", &using_reservations());
    for (action, right) in [
        (Action::ReadReservationGroup, "capacityReservationGroups/read on reserved"),
        (Action::ReadReservations, "capacityReservations/read on reserved"),
        (Action::DeployToReservation, "deploy/action on reserved"),
    ] {
        cluster.fault(Fault::Withhold { actions: vec![action] }).await;
        let report = cluster.command(TENON).arg("doctor").output().unwrap();
        assert_eq!(report.status.code(), Some(1));
        assert_has(String::from_utf8_lossy(&report.stdout), right);
    }

    cluster.fault(Fault::Withhold { actions: Vec::new() }).await;
    wait_until("the unit to be known", async || {
        cluster.run("get azurenodeclass default -o json").contains("\"units\": 1")
    })
    .await;
    cluster.create(&[pool("default", &[SMALL, LARGE]), deployment("web", 1, "1", "1Gi")]);
    cluster.wait_for_pods("web", 1).await;
    assert_eq!(cluster.resources().await.unwrap().vms[0].size, LARGE);
    cluster.assert_no_errors_logged();
}
