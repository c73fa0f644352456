//! Correlated spot evictions and maintenance, with and without a policy. With `TENON_HOURS=168` and `--nocapture` it
//! prints the table of docs/spot.md.

use tenon_sandbox::EventKind;

use crate::support::*;

const PODS: usize = 60;
/// The chance in each hour that one offering is taken back whole, and that no notice comes before.
const EVICTION: f64 = 0.04;
const NO_NOTICE: f64 = 0.2;
/// The chance in each hour that one node is redeployed.
const MAINTENANCE: f64 = 0.002;

#[derive(Debug, Default)]
struct Figures {
    cost: f64,
    lost_without_notice: usize,
    most_lost_at_once: usize,
}

/// Each offering has dice of its own for each hour, so both runs meet the same Azure.
fn dice(hour: u64, key: &str) -> fastrand::Rng {
    fastrand::Rng::with_seed(
        key.bytes().fold(hour + seed(), |hash, byte| hash.wrapping_mul(1_000_003) ^ u64::from(byte)),
    )
}

fn run(hours: u64, spot: Value) -> Figures {
    tenon_sim::script(setup(&["--catalog-refresh=24h", "--quota-refresh=24h"]), move |sim| {
        let pool = with_capacity_types(with_budget(pool("default", &[]), "20%"), &["spot", "on-demand"]);
        sim.apply([policy("spot", json!({"spot": spot})), deployment("web", PODS, "900m", "2Gi"), pool]);
        sim.wait_for_pods("web", PODS);
        let mut figures = Figures::default();
        for hour in 0..hours {
            let (vms, pods) = (sim.resources().vms, sim.pods("web"));
            let mut lost = 0;
            for vm in vms.iter().filter(|vm| sim.get(Node, &vm.name).is_some()) {
                let (mut dice, node) =
                    (dice(hour, &format!("{} {:?}", vm.size, vm.zone)), vm.name.as_str().into());
                let own = pods.iter().filter(|pod| pod.node_name() == Some(&vm.name)).count();
                // The first hour always has an eviction, so that a short run shows one.
                if vm.priority == "Spot"
                    && (dice.f64() < EVICTION
                        || (hour == 0
                            && vms
                                .iter()
                                .find(|it| it.priority == "Spot")
                                .is_some_and(|it| (&it.size, &it.zone) == (&vm.size, &vm.zone))))
                {
                    let has_notice = dice.f64() >= NO_NOTICE;
                    lost += own;
                    figures.lost_without_notice += if has_notice { 0 } else { own };
                    sim.act(if has_notice {
                        Action::Notice(node, EventKind::Preempt, Duration::from_secs(30))
                    } else {
                        Action::EvictSpot(node)
                    });
                } else if self::dice(hour, &vm.name).f64() < MAINTENANCE {
                    sim.act(Action::Notice(node, EventKind::Redeploy, 10 * MINUTE));
                }
            }
            figures.most_lost_at_once = figures.most_lost_at_once.max(lost);
            for _ in 0..60 {
                sim.wait(MINUTE);
                figures.cost += sim.outcome().hourly_cost / 60.0;
            }
        }
        figures
    })
}

#[test]
fn a_policy_bounds_what_one_eviction_takes_at_a_price() {
    let hours =
        std::env::var("TENON_HOURS").map_or(2, |text| text.parse().expect("TENON_HOURS is a whole number"));
    let policies = [
        Value::Null,
        json!({"maxOfferingPercent": 15}),
        json!({"maxOfferingPercent": 15, "minOnDemandPercent": 20}),
    ];
    let [without, spread, based] = policies.map(|policy| {
        let figures = run(hours, policy.clone());
        let Figures { cost, lost_without_notice: lost, most_lost_at_once: most } = figures;
        println!("| `{policy}` | ${cost:.0} | {lost} | {}% |", most * 100 / PODS);
        figures
    });
    assert!(
        spread.most_lost_at_once < without.most_lost_at_once && based.cost > without.cost,
        "{without:?} {spread:?} {based:?}"
    );
}
