//! A pool's requirements that match nothing in its catalog, each with what is on offer instead.

use std::collections::BTreeSet;

use tenon_api::{
    NodePool, Operator, Requirement,
    names::{NO_ZONE, label},
    text,
    validation::Problem,
};

use crate::{Catalog, InstanceType, Offering};

/// A message lists all of a label's values up to this many, and else only the nearest.
const FEW_VALUES: usize = 12;

type Offer<'a> = (&'a InstanceType, &'a Offering);

fn offers(catalog: &Catalog) -> impl Iterator<Item = Offer<'_>> {
    catalog
        .instance_types()
        .iter()
        .flat_map(|size| size.offerings.iter().map(move |offering| (&**size, offering)))
}

fn value<'a>((size, offering): Offer<'a>, key: &str) -> Option<&'a str> {
    offering.labels.get(key).or_else(|| size.labels.get(key)).map(String::as_str)
}

/// The pool's requirements and labels on the keys that the catalog decides, each with its field.
fn demands(pool: &NodePool, catalog: &Catalog) -> Vec<(String, Requirement)> {
    let template = &pool.spec.template;
    let requirements = template.spec.requirements.iter().enumerate();
    let requirements = requirements
        .map(|(at, it)| (format!("spec.template.spec.requirements[{at}]"), it.clone().canonical()));
    let is_sold = |key: &String| offers(catalog).any(|offer| value(offer, key).is_some());
    let labels = template
        .metadata
        .labels
        .iter()
        .flatten()
        .filter(|(key, _)| catalog.label_keys.contains(*key) && is_sold(key));
    let labels = labels
        .map(|(key, value)| ("spec.template.metadata.labels".to_owned(), Requirement::equals(key, value)));
    requirements.filter(|(_, it)| catalog.label_keys.contains(&it.key)).chain(labels).collect()
}

/// Every mismatch. Whether a size can be bought just now plays no part, so the answer seldom changes.
pub fn all(pool: &NodePool, catalog: &Catalog) -> Vec<Problem> {
    let mut problems = Vec::from_iter(why_no_size(pool, catalog));
    for (field, requirement) in demands(pool, catalog) {
        if problems.iter().all(|known| known.field != field) {
            problems.extend(stray_values(&requirement, catalog).map(|cause| Problem::new(field, cause)));
        }
    }
    problems
}

/// The requirement that rules out the last size, if none is left.
pub fn why_no_size(pool: &NodePool, catalog: &Catalog) -> Option<Problem> {
    let mut left: Vec<_> = offers(catalog).collect();
    for (field, requirement) in
        demands(pool, catalog).into_iter().filter(|_| !catalog.instance_types().is_empty())
    {
        let passes = |offer: &Offer| requirement.allows(value(*offer, &requirement.key));
        if !left.iter().any(passes) {
            let others = if offers(catalog).any(|offer| passes(&offer)) {
                " and the requirements before it"
            } else {
                ""
            };
            let offered = left.iter().filter_map(|offer| value(*offer, &requirement.key)).collect();
            let hint = hint(&requirement, requirement.values.first().map_or("", String::as_str), &offered);
            return Some(Problem::new(field, format!("no size meets {requirement}{others}; {hint}")));
        }
        left.retain(passes);
    }
    None
}

/// Names the listed values that no size has, where that looks like a slip.
fn stray_values(requirement: &Requirement, catalog: &Catalog) -> Option<String> {
    let Requirement { key, operator, values, .. } = requirement;
    // Validation knows the values of these, and a pool may well list one that its class has no use for.
    if matches!(key.as_str(), label::ARCH | label::OS | label::CAPACITY_TYPE) {
        return None;
    }
    let offered: BTreeSet<_> = offers(catalog).filter_map(|offer| value(offer, key)).collect();
    let is_stray = |value: &&String| match operator {
        // A list of CPU counts may have gaps that no size fills.
        Operator::In => key == label::ZONE || value.parse::<u64>().is_err(),
        Operator::NotIn => offered.iter().any(|known| is_respelling(value, known)),
        _ => false,
    };
    let stray: Vec<_> =
        values.iter().filter(|value| !offered.contains(value.as_str())).filter(is_stray).collect();
    let hint = hint(requirement, stray.first()?, &offered);
    Some(format!("no size has {key} {}; {hint}", text::list(stray, 5)))
}

/// `known` in another letter case, or without its prefix: `1` for `eastus-1`, `D4s_v5` for `Standard_D4s_v5`.
fn is_respelling(written: &str, known: &str) -> bool {
    let stem = known.split_once(['-', '_']).map_or(known, |(_, stem)| stem);
    written.eq_ignore_ascii_case(known) || written.eq_ignore_ascii_case(stem)
}

fn hint(requirement: &Requirement, written: &str, offered: &BTreeSet<&str>) -> String {
    let mut offered: Vec<_> = offered.iter().copied().collect();
    offered.sort_by(|a, b| text::natural_order(a, b));
    // The zone of regional placement comes last, lest it be taken for a bare zone number.
    offered.sort_by_key(|value| requirement.key == label::ZONE && *value == NO_ZONE);
    match offered.as_slice() {
        [] => "none has that label".to_owned(),
        few if few.len() <= FEW_VALUES => format!("on offer are {}", few.join(", ")),
        [first, .., last] if requirement.operator.is_comparison() => {
            format!("on offer are {first} to {last}")
        }
        _ => {
            let lower = written.to_lowercase();
            offered.sort_by_cached_key(|known| {
                (!is_respelling(written, known), strsim::osa_distance(&lower, &known.to_lowercase()))
            });
            format!("the nearest on offer are {}", offered[..3].join(", "))
        }
    }
}

#[cfg(test)]
mod tests {
    use tenon_api::{NodeClassRef, NodeSpec};

    use super::*;

    fn causes(requirements: &[(&str, Operator, &[&str])]) -> Vec<String> {
        let size = |cpu: u32| {
            let name = format!("Standard_D{cpu}s");
            let labels =
                [(label::INSTANCE_TYPE.into(), name.clone()), ("cpu".into(), cpu.to_string())].into();
            let offerings =
                ["0", "eastus-1", "eastus-2"].map(|zone| Offering::new(zone, "spot", None)).into();
            InstanceType { name, labels, offerings, ..InstanceType::default() }
        };
        let requirements = requirements
            .iter()
            .map(|(key, operator, values)| Requirement::new(key, *operator, values.iter().copied()));
        let pool = NodePool::with_defaults(
            "p",
            NodeSpec::new(NodeClassRef::new("g", "K", "n"), requirements.collect()),
        );
        all(&pool, &Catalog::new((1..20).map(|n| size(2 * n))))
            .into_iter()
            .map(|problem| problem.cause)
            .collect()
    }

    #[test]
    fn a_slip_is_named_with_what_is_on_offer() {
        use Operator::{Gt, In, NotIn};
        let (zone, size) = (label::ZONE, label::INSTANCE_TYPE);
        let cases: [(&[(_, _, &[_])], &str); 7] = [
            (&[(zone, In, &["1", "2"])], "on offer are eastus-1, eastus-2, 0"),
            (&[(zone, In, &["eastus-1", "2"])], "zone 2; on offer are eastus-1"),
            (&[(zone, NotIn, &["2"])], "zone 2; on offer are eastus-1"),
            (&[(size, In, &["Standard_D2s", "d16s"])], "the nearest on offer are Standard_D16s"),
            (&[(size, In, &["Standrad_D32s"])], "the nearest on offer are Standard_D32s"),
            (&[("cpu", Gt, &["64"])], "on offer are 2 to 38"),
            (
                &[(size, In, &["Standard_D2s"]), ("cpu", Gt, &["4"])],
                "the requirements before it; on offer are 2",
            ),
        ];
        for (requirements, expected) in cases {
            let found = causes(requirements);
            assert!(found.len() == 1 && found[0].contains(expected), "{found:?}");
        }
        let harmless: [(_, _, &[_]); 4] = [
            ("cpu", In, &["3", "4"]),
            (size, NotIn, &["Standard_B2s"]),
            (label::CAPACITY_TYPE, In, &["spot", "reserved"]),
            ("team", In, &["x"]),
        ];
        assert_eq!(causes(&harmless), [""; 0]);
    }
}
