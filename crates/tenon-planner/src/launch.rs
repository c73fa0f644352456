//! From a planned node to a claim, and from a claim to the offerings worth trying.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use tenon_api::{
    Choice, DaemonOverhead, HASH_VERSION, Labels, NodeClaim, NodeClaimSpec, NodePool, NodeSpec, PlanRecord,
    Record, Requirement, ResourceRequests, Resources,
    names::{self, annotation},
};

use crate::{Catalog, Ledger, NewNode, Pool, Purchase, bill::Meter};

/// The claim for a checked node. It is created with its finalizer, so no VM can outlive it.
pub fn claim(name: &str, pool: &NodePool, purchase: &Purchase, record: &PlanRecord) -> NodeClaim {
    unchecked_claim(name, pool, purchase, record)
}

/// For what-if snapshots, whose claims are never created.
pub(crate) fn unchecked_claim(name: &str, pool: &NodePool, node: &NewNode, record: &PlanRecord) -> NodeClaim {
    let template = &pool.spec.template;
    let spec = NodeClaimSpec {
        node: NodeSpec { requirements: node.requirements.clone(), ..template.spec.clone() },
        resources: Some(ResourceRequests { requests: node.requests.to_list() }),
    };
    let mut annotations = template.metadata.annotations.clone().unwrap_or_default();
    annotations.extend(
        [
            (annotation::POOL_HASH, pool.template_hash()),
            (annotation::POOL_HASH_VERSION, HASH_VERSION.to_owned()),
            (annotation::MIN_VALUES_RELAXED, node.min_values_relaxed.to_string()),
            // Not `Record::write`: it would keep unknown fields from an annotation of the same name in the
            // template.
            (annotation::TEMPLATE_METADATA, template.metadata.to_json()),
            (annotation::DAEMON_OVERHEAD, DaemonOverhead(node.daemon_overhead.to_list()).to_json()),
            (annotation::PLAN, record.to_json()),
        ]
        .map(|(key, value)| (key.to_owned(), value)),
    );
    annotations.extend(
        (!node.drivers.is_empty()).then(|| (annotation::DRA_DRIVERS.to_owned(), node.drivers.join(","))),
    );
    let mut claim = NodeClaim::new(name, spec);
    claim.metadata.labels = Some(node.labels.clone());
    claim.metadata.annotations = Some(annotations);
    claim.metadata.finalizers = Some(vec![names::FINALIZER.to_owned()]);
    claim.metadata.owner_references = pool.metadata.uid.clone().map(|uid| {
        vec![OwnerReference {
            api_version: "karpenter.sh/v1".to_owned(),
            kind: "NodePool".to_owned(),
            name: pool.name().to_owned(),
            uid,
            block_owner_deletion: Some(true),
            controller: None,
        }]
    });
    claim
}

/// The labels of a claim's node that do not depend on its offering.
pub fn own_labels(claim: &NodeClaim, catalog: &Catalog) -> Labels {
    let mut labels = claim.metadata.labels.clone().unwrap_or_default();
    labels.entry(claim.class().label_key()).or_insert_with(|| claim.class().name.clone());
    let requirements = &claim.spec.node.requirements;
    let asked = requirements.iter().map(|r| (&r.key, &r.values));
    for (key, values) in catalog.selectable_labels.iter().chain(asked) {
        let allowed = |value: &&String| requirements.iter().all(|r| r.key != *key || r.allows(Some(value)));
        let is_open = !labels.contains_key(key) && !catalog.label_keys.contains(names::label::canonical(key));
        if let Some(value) = values.iter().find(allowed).filter(|_| is_open) {
            labels.insert(key.clone(), value.clone());
        }
    }
    labels
}

/// Whether anything that the pool allows is on sale.
pub fn has_offering(pool: &Pool) -> bool {
    !offerings(pool).is_empty()
}

/// All that the pool allows and that is on sale.
pub fn offerings(pool: &Pool) -> Vec<Choice> {
    let node = pool.object.spec.template.spec.clone();
    let mut claim = NodeClaim::new(pool.name(), NodeClaimSpec { node, resources: None });
    claim.metadata.labels = Some(pool.object.node_labels());
    let is_sold = |r: &Requirement| pool.catalog.label_keys.contains(names::label::canonical(&r.key));
    claim.spec.node.requirements.retain(is_sold);
    choices(&claim, &pool.catalog, &Ledger::default())
}

/// The offerings that can fulfil a claim now: the planned one, then the rest by what they add to the bill. `ledger` must
/// leave the claim itself out of account.
pub fn choices(claim: &NodeClaim, catalog: &Catalog, ledger: &Ledger) -> Vec<Choice> {
    let own = own_labels(claim, catalog);
    let requirements: Vec<_> = claim.spec.node.requirements.iter().map(|r| r.clone().canonical()).collect();
    let requests = claim.spec.resources.as_ref().map(|r| Resources::from(&r.requests)).unwrap_or_default();
    let planned = claim.plan().choice;
    let pool = claim.pool().and_then(|pool| ledger.place_of(pool));

    let (mut found, idle) = (Vec::new(), ledger.idle());
    for size in catalog.instance_types().iter().filter(|size| requests.fits_in(&size.allocatable)) {
        for offering in
            size.offerings.iter().filter(|o| o.available && ledger.shortage(pool, size, o).is_none())
        {
            let sold = |key: &str| offering.labels.get(key).or_else(|| size.labels.get(key));
            let meets =
                requirements.iter().all(|r| r.allows(sold(&r.key).or(own.get(&r.key)).map(String::as_str)));
            if meets && own.iter().all(|(key, value)| sold(key).is_none_or(|sold| sold == value)) {
                let added = offering.price.map(|price| price - idle.discount(Meter::of(size, offering)));
                found.push((added.unwrap_or(f64::INFINITY), size.bulk(), size.choice(offering)));
            }
        }
    }
    // At one price a zone beats regional placement, which cannot attach zonal disks.
    let rank = |choice: &Choice| (Some(choice) != planned.as_ref(), choice.zone == names::NO_ZONE);
    found.sort_by(|(a_price, a_bulk, a), (b_price, b_bulk, b)| {
        let by_price = rank(a).0.cmp(&rank(b).0).then(a_price.total_cmp(b_price));
        by_price.then(rank(a).1.cmp(&rank(b).1)).then(a_bulk.total_cmp(b_bulk))
    });
    found.into_iter().map(|(.., choice)| choice).collect()
}

#[cfg(test)]
mod tests {
    use tenon_api::{NodeClassRef, Operator, names::label};

    use super::*;
    use crate::{InstanceType, Offering, Snapshot};

    fn size(name: &str, cpu: i64, price: Option<f64>) -> InstanceType {
        InstanceType {
            name: name.into(),
            labels: [(label::INSTANCE_TYPE.into(), name.into())].into(),
            capacity: Resources::new(cpu, 1, 1),
            allocatable: Resources::new(cpu, 1, 1),
            offerings: vec![
                Offering::new("a", names::ON_DEMAND, price),
                Offering::new("b", names::ON_DEMAND, price),
            ],
            ..InstanceType::default()
        }
    }

    #[test]
    fn the_planned_offering_comes_first_and_limits_bind_the_fallbacks() {
        let sizes = [("tiny", 1, 0.1), ("cheap", 2, 1.0), ("planned", 4, 2.0), ("huge", 64, 3.0)];
        let priced = sizes.map(|(name, cpu, price)| size(name, cpu * 1000, Some(price)));
        let catalog = Catalog::new(priced.into_iter().chain([size("a-priceless", 2000, None)]));
        let requirements = vec![
            Requirement::equals("failure-domain.beta.kubernetes.io/zone", "b"),
            Requirement::new("team", Operator::In, ["x", "y"]),
        ];
        let node = NodeSpec::new(NodeClassRef::new("g", "K", "n"), requirements);
        let resources = Some(ResourceRequests { requests: Resources::new(2000, 0, 0).to_list() });
        let mut claim = NodeClaim::new("c", NodeClaimSpec { node, resources });
        let choice =
            Choice { instance_type: "planned".into(), zone: "b".into(), capacity_type: "on-demand".into() };
        let record = PlanRecord { choice: Some(choice), ..PlanRecord::default() };
        claim.metadata.annotations = Some([(annotation::PLAN.into(), record.to_json())].into());

        claim.metadata.labels = Some([(label::NODE_POOL.into(), "p".into())].into());

        let mut pool = NodePool::with_defaults("p", claim.spec.node.clone());
        pool.spec.limits = Resources::new(8000, 0, 0).to_list();
        let pools = vec![Pool::new(pool.into(), catalog.clone().into())];
        let ledger = Ledger::new(&Snapshot { pools, ..Snapshot::default() });
        let found: Vec<_> =
            choices(&claim, &catalog, &ledger).into_iter().map(|c| (c.instance_type, c.zone)).collect();
        assert_eq!(found, ["planned", "cheap", "a-priceless"].map(|name| (name.to_owned(), "b".to_owned())));
        assert_eq!(own_labels(&claim, &catalog)["team"], "x");
    }
}
