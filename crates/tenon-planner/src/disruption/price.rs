//! Whether a consolidation is worth its disruption, and stays so whichever fallback size is launched.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use tenon_api::{
    ConsolidationPolicy, Operator, Requirement,
    names::{self, label},
};

use super::{
    Command, KeepReason, candidates::disruption_cost, caps::policies, command::price_of,
    projection::Projection, trend,
};
use crate::{InstanceType, NewNode, Node, Snapshot, Stage};

/// The defaults of a DisruptionPolicy's `minSavings`.
const LEAST_PERCENT: f64 = 5.0;
const LEAST_PER_HOUR: f64 = 0.005;
/// As in Karpenter, one spot node is replaced only if this many cheaper sizes would do. With fewer,
/// replacements would chase the cheapest size, which is the most often evicted.
const SPOT_SIZES: usize = 15;
/// Under `consolidationPolicy: Balanced`, the least ratio of the share of a pool's price that is saved to the
/// share of its disruption cost that is incurred.
const LEAST_BALANCE: f64 = 0.5;
/// Prices that differ by less are equal.
pub(super) const PRICE_EPSILON: f64 = 1e-9;

pub(super) fn is_spot(node: &Node) -> bool {
    node.label(label::CAPACITY_TYPE) == Some(names::SPOT)
}

/// The minimum saving, in USD an hour, that is worth moving the pods of these nodes for.
pub(super) fn least_saving(snapshot: &Snapshot, nodes: &[Arc<Node>]) -> f64 {
    let price = price_of(nodes);
    let names: BTreeSet<_> = nodes.iter().filter_map(|node| node.pool()).collect();
    let of_pool = |pool: &crate::Pool| {
        let set = || policies(snapshot, &pool.object).filter_map(|policy| policy.spec.min_savings);
        let percent = set().filter_map(|min| min.percent).reduce(f64::max).unwrap_or(LEAST_PERCENT);
        let per_hour = set().filter_map(|min| min.per_hour).reduce(f64::max).unwrap_or(LEAST_PER_HOUR);
        per_hour.max(price * percent / 100.0)
    };
    names.into_iter().filter_map(|name| snapshot.pool(name)).map(of_pool).fold(0.0, f64::max)
}

/// Returns how far the saving exceeds the least one, and narrows the replacements' fallbacks to match.
pub(super) fn judge(projection: &Projection, command: &mut Command) -> Result<f64, KeepReason> {
    if let Some(new) = command.replacements.iter().find(|new| new.offering.price.is_none()) {
        return Err(KeepReason::NoPrice(new.choice().to_string()));
    }
    let (price, saving, added) = (command.removed(), command.savings(), command.added());
    let least = least_saving(&projection.snapshot, &command.nodes);
    let replacement = || match command.replacements.len() {
        0 => "room on other nodes".to_owned(),
        _ => command.replacement_sizes(),
    };
    if saving <= PRICE_EPSILON {
        return Err(KeepReason::NoCheaper { price, replacement: replacement(), cost: price - saving });
    }
    if saving + PRICE_EPSILON < least {
        return Err(KeepReason::SmallSaving { replacement: replacement(), saving, least });
    }
    let to_pay_off =
        if projection.options.ignore_delays { 0.0 } else { trend::saving_to_pay_off(projection, command) };
    if saving < to_pay_off {
        return Err(KeepReason::DemandChanging);
    }
    let least = least.max(to_pay_off);
    check_balance(&projection.snapshot, command)?;

    let from_spot = command.nodes.iter().any(|node| is_spot(node));
    // What is saved beyond the minimum is shared out by price, and each replacement may fall back on a size that costs
    // its share more. The minimum saving is then still made if all of them do, and no commitment covers a fallback.
    let slack = (saving - least.max(2.0 * PRICE_EPSILON)).max(0.0) / command.cost().max(PRICE_EPSILON);
    for (new, added) in command.replacements.iter_mut().zip(added) {
        let ceiling = added + slack * new.offering.price.unwrap_or(0.0) + PRICE_EPSILON;
        let spot_to_spot = from_spot && new.offering.capacity_type() == names::SPOT;
        if spot_to_spot && !projection.options.spot_to_spot {
            return Err(KeepReason::SpotToSpotOff);
        }
        narrow(&projection.snapshot, new, ceiling, spot_to_spot && command.nodes.len() == 1)?;
    }
    Ok(saving - least)
}

fn check_balance(snapshot: &Snapshot, command: &Command) -> Result<(), KeepReason> {
    let balanced = |pool: &&crate::Pool| {
        pool.object.spec.disruption.consolidation_policy == ConsolidationPolicy::Balanced
    };
    for pool in snapshot.pools.iter().filter(balanced) {
        let totals = |nodes: &[Arc<Node>]| {
            let members =
                || nodes.iter().filter(|n| n.pool() == Some(pool.name()) && n.stage != Stage::Leaving);
            (price_of(members()), members().map(|node| disruption_cost(node)).sum::<f64>())
        };
        let (price, moved) = totals(&command.nodes);
        if moved > 0.0 {
            let (pool_price, pool_cost) = totals(&snapshot.nodes);
            let saving = command.savings() * price / command.price();
            let score = (saving / pool_price) / (moved / pool_cost);
            if score + PRICE_EPSILON < LEAST_BALANCE {
                return Err(KeepReason::Unbalanced { pool: pool.name().to_owned(), score });
            }
        }
    }
    Ok(())
}

/// Pins the capacity type, and drops the other sizes whose list price is above `ceiling`.
fn narrow(
    snapshot: &Snapshot,
    new: &mut NewNode,
    ceiling: f64,
    needs_choice: bool,
) -> Result<(), KeepReason> {
    let Some(pool) = snapshot.pool(&new.pool) else { return Err(KeepReason::NoPool) };
    let capacity_type = Requirement::equals(label::CAPACITY_TYPE, new.offering.capacity_type());
    new.requirements.retain(|requirement| requirement.key != label::CAPACITY_TYPE);
    new.requirements.push(capacity_type);

    let dearest = |size: &InstanceType| {
        let allowed = size.offerings.iter().filter(|offering| {
            let value = |key: &str| offering.labels.get(key).map(String::as_str);
            new.requirements.iter().all(|r| value(&r.key).is_none_or(|value| r.allows(Some(value))))
        });
        allowed.map(|offering| offering.price.unwrap_or(f64::INFINITY)).fold(0.0, f64::max)
    };
    let is_list = |r: &Requirement| r.key == label::INSTANCE_TYPE && r.operator == Operator::In;
    let listed = new.requirements.iter().filter(|r| is_list(r)).flat_map(|r| &r.values);
    let others =
        listed.filter(|name| **name != new.instance_type.name).filter_map(|name| pool.catalog.get(name));
    let mut sizes = vec![&new.instance_type];
    sizes.extend(others.filter(|size| (PRICE_EPSILON..=ceiling).contains(&dearest(size))));
    let zone_is_dearer = dearest(&new.instance_type) > ceiling.max(new.offering.price.unwrap_or(0.0));

    let wanted = pool.object.spec.template.spec.requirements.iter().filter(|_| !new.min_values_relaxed);
    let min_values: BTreeMap<&str, usize> = wanted
        .filter_map(|r| Some((label::canonical(&r.key), usize::try_from(r.min_values?).ok()?)))
        .collect();
    let shortfall = |sizes: &[&Arc<InstanceType>]| {
        min_values.iter().find_map(|(key, needed)| {
            let found = sizes.iter().filter_map(|size| size.labels.get(*key)).collect::<BTreeSet<_>>().len();
            // A key that no size has is a label of offerings, such as the zone, and dropping sizes does not
            // narrow it.
            (found > 0 && found < *needed).then(|| KeepReason::MinValues {
                key: (*key).to_owned(),
                found,
                needed: *needed,
            })
        })
    };
    if needs_choice {
        if sizes.len() < SPOT_SIZES {
            return Err(KeepReason::FewSpotSizes { found: sizes.len(), needed: SPOT_SIZES });
        }
        let enough = (SPOT_SIZES..sizes.len()).find(|count| shortfall(&sizes[..*count]).is_none());
        sizes.truncate(enough.unwrap_or(sizes.len()));
    }
    if let Some(kept) = shortfall(&sizes) {
        return Err(kept);
    }
    let cheap = Requirement::new(label::INSTANCE_TYPE, Operator::In, sizes.iter().map(|size| &size.name));
    new.requirements.retain(|requirement| !is_list(requirement));
    new.requirements.push(cheap);
    if zone_is_dearer {
        new.requirements.push(Requirement::equals(label::ZONE, new.offering.zone()));
    }
    Ok(())
}
