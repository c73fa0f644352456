use serde_json::{Value, json};
use tenon_api::{Commitment, Term};

use super::*;
use crate::{
    Flexibility,
    disruption::tests::{Cluster, at, size},
};

/// `d2` and `d8` are of one group, and cost $0.10 a vCPU with a disk of $0.01. `odd` costs $1, and has no group.
fn sizes() -> Vec<InstanceType> {
    let grouped = |cpu: i64, rate| {
        let flexibility = Some(Flexibility { group: "d".into(), ratio: cpu as f64 });
        let billing =
            Billing { flexibility, disk_price: 0.01, savings_plan_rates: [(Term::P3Y, rate)].into() };
        InstanceType { billing, ..size(&format!("d{cpu}"), cpu, 8, cpu as f64 / 10.0 + 0.01) }
    };
    vec![grouped(2, 0.16), grouped(8, 0.4), size("odd", 4, 8, 1.0)]
}

pub(crate) fn commitments(specs: &[Value], pools: &[crate::Pool]) -> Arc<Commitments> {
    let named = specs
        .iter()
        .enumerate()
        .map(|(at, spec)| Commitment::new(&format!("c{at}"), serde_json::from_value(spec.clone()).unwrap()));
    Arc::new(Commitments::new(named.collect::<Vec<_>>().iter(), pools, at(0)))
}

pub(crate) fn reserved(size: &str, count: i32, is_flexible: bool) -> Value {
    json!({"reservedInstances": {"size": size, "count": count, "sizeFlexibility": is_flexible}})
}

pub(crate) fn discounted(amount: f64, percent: f64) -> Value {
    json!({"savingsPlan": {"hourlyAmount": amount, "discountPercent": percent}})
}

/// A name that ends in `*` is spot.
fn bill(specs: &[Value], vms: &[&str]) -> Bill {
    let pools = Cluster::selling(sizes()).snapshot.pools;
    let mut bill = Bill::new(commitments(specs, &pools));
    for name in vms {
        let size = pools[0].catalog.get(name.trim_end_matches('*')).unwrap();
        bill.add(Meter::of(size, &size.offerings[usize::from(name.ends_with('*'))]), 1);
    }
    bill
}

#[test]
fn the_bill_follows_azures_rules() {
    let by_rates = |amount: f64| json!({"savingsPlan": {"hourlyAmount": amount, "term": "P3Y"}});
    let mut expired = reserved("d8", 1, true);
    expired["expires"] = json!(at(0));
    let cases: [(&str, &[Value], &[&str], f64); 11] = [
        ("no commitment", &[], &["d2", "odd"], 1.21),
        ("the disk is not covered", &[reserved("D8", 1, true)], &["d2", "d2"], 0.02),
        ("a VM is partly covered", &[reserved("d2", 1, true)], &["d8"], 0.61),
        ("reservations add up", &[reserved("d2", 1, true), reserved("d2", 3, true)], &["d8"], 0.01),
        ("without flexibility", &[reserved("d8", 1, false)], &["d2"], 0.21),
        (
            "the narrower one goes first",
            &[reserved("d2", 1, true), reserved("d2", 1, false)],
            &["d2", "d8"],
            0.62,
        ),
        ("an unknown ratio", &[reserved("odd", 1, true)], &["odd", "odd", "d2"], 1.21),
        ("spot is never covered", &[reserved("d8", 1, true), discounted(0.0, 50.0)], &["d8*"], 0.2025),
        (
            "a plan is drawn down at its own rate, after reservations",
            &[discounted(0.25, 50.0), reserved("d8", 1, true)],
            &["d8", "odd"],
            0.76,
        ),
        ("the greatest discount goes first", &[by_rates(0.48)], &["d2", "d8", "odd"], 1.6),
        ("expired", &[expired], &["d8"], 0.81),
    ];
    for (case, specs, vms, expected) in cases {
        let total = bill(specs, vms).total();
        assert!((total - expected).abs() < 1e-9, "{case}: {total}");
    }
}

#[test]
fn the_shares_and_the_unused_amounts_make_up_the_total() {
    let bill = bill(&[discounted(2.0, 50.0), reserved("d2", 1, true)], &["d8", "odd", "odd"]);
    let settlement = bill.settle();
    let used: Vec<_> = settlement.usage().map(|(_, used)| (used * 100.0).round()).collect();
    assert_eq!(used, [100.0, 65.0]);
    let shares = bill.lines.iter().map(|line| settlement.share_of(line.meter()) * f64::from(line.count));
    assert!((shares.sum::<f64>() + settlement.unused_amount() - 2.01).abs() < 1e-9);
}

#[test]
fn a_commitment_says_what_it_cannot_cover() {
    let specs = [
        reserved("odd", 1, true),
        reserved("absent", 1, true),
        json!({"savingsPlan": {"hourlyAmount": 1, "term": "P1Y"}}),
    ];
    let all = bill(&specs, &[]).commitments;
    let gaps: Vec<_> = all.in_force.iter().filter_map(|cover| cover.gap.clone()).collect();
    assert_eq!(gaps, [Gap::UnknownSize("absent".into()), Gap::UnknownRatio("odd".into()), Gap::UnknownRates]);
    assert_eq!(bill(&[json!({})], &[]).commitments.unreadable.as_deref(), Some("c0"));
}

#[test]
fn a_reserved_unit_is_billed_used_or_not_and_a_commitment_covers_it_once() {
    let mut sizes = sizes();
    sizes[1].offerings[0].reservation = Some("units".into());
    let mut pools = Cluster::selling(sizes).snapshot.pools;
    let reservation = crate::reserved::Reservation { id: "units".into(), size: "d8".into(), units: 2 };
    Arc::make_mut(&mut pools[0].catalog).reservations = vec![reservation].into();
    let (d2, d8) = (pools[0].catalog.get("d2").unwrap(), pools[0].catalog.get("d8").unwrap());
    // A VM in a unit adds only its disk. The reserved instance is used up by the units, so `d2` is at list price.
    for (specs, unused) in [(vec![], 1.6), (vec![reserved("d8", 1, true)], 0.8)] {
        let mut bill = Bill::new(commitments(&specs, &pools));
        let mut total = bill.total();
        assert!((total - unused).abs() < 1e-9, "{total}");
        for (size, expected) in [d8, d8, d8, d2].into_iter().zip([0.01, 0.01, 0.81, 0.21]) {
            bill.add(Meter::of(size, &size.offerings[0]), 1);
            total += expected;
            assert!((bill.total() - total).abs() < 1e-9, "{}: {}", size.name, bill.total());
        }
    }
}
