//! Why a pod has no place: for each pool, the constraint that ruled out its last size.

use tenon_api::{
    Requirement,
    names::{label, resource},
    text,
};

use super::{
    constraints::ActiveConstraints,
    fallback::Fallbacks,
    market::{OfferSet, why_unusable},
    placer::Placer,
    rule::{Kind, Rule, Subject},
};
use crate::ledger::Shortage;
use crate::pod::NodeTerm;

pub(super) fn explain(placer: &Placer, constraints: &ActiveConstraints) -> String {
    let pools = &placer.context.snapshot.pools;
    if pools.is_empty() {
        return "no node has room, and there is no NodePool".to_owned();
    }
    let reasons = pools.iter().enumerate().map(|(at, pool)| {
        let reason =
            why_unusable(pool, constraints.group).or_else(|| rule_out(placer, constraints, at).err());
        let reason = reason.as_deref().unwrap_or("no size meets all of the pod's constraints at once");
        format!("NodePool {}: {reason}", pool.name())
    });
    reasons.collect::<Vec<_>>().join(". ")
}

/// The offers that are still in the running.
struct Sieve(OfferSet);

impl Sieve {
    /// `why` is given the offers as they were before the last of them went.
    fn keep(&mut self, kept: &OfferSet, why: impl FnOnce(&OfferSet) -> String) -> Result<(), String> {
        if self.0.is_disjoint(kept) {
            return Err(why(&self.0));
        }
        self.0.intersect_with(kept);
        Ok(())
    }

    fn retain(
        &mut self,
        keep: impl Fn(usize) -> bool,
        why: impl FnOnce(&OfferSet) -> String,
    ) -> Result<(), String> {
        let mut kept = OfferSet::with_capacity(self.0.len());
        kept.extend(self.0.ones().filter(|at| keep(*at)));
        self.keep(&kept, why)
    }
}

fn rule_out(placer: &Placer, constraints: &ActiveConstraints, pool: usize) -> Result<(), String> {
    let (context, market, group) = (placer.context, placer.context.market, constraints.group);
    let mut of_pool = market.none();
    let templates = market.templates.iter().zip(&market.of_template);
    templates
        .filter(|(template, _)| template.pool_index == pool)
        .for_each(|(_, own)| of_pool.union_with(own));
    if of_pool.is_clear() {
        return Err("no size meets the pool's requirements".to_owned());
    }
    let mut sieve = Sieve(of_pool);
    sift_labels(placer, constraints, &mut sieve)?;
    for daemon in &constraints.clashes {
        let id = &context.snapshot.daemon_sets[*daemon].id;
        let why = |_: &_| format!("a host port or anti-affinity keeps it off the nodes of DaemonSet {id}");
        sieve.retain(|at| !market.daemons[*daemon].contains(at), why)?;
    }
    for (axis, need) in group.size.iter().enumerate() {
        let most = |offers: &OfferSet| offers.ones().map(|at| market.room(at)[axis]).max().unwrap_or(0);
        sieve.retain(
            |at| market.room(at)[axis] >= *need,
            |offers| too_large(placer, axis, *need, most(offers)),
        )?;
    }
    let sizes = |offers: &OfferSet| {
        let mut names: Vec<_> = offers.ones().map(|at| market.offers[at].size.name.as_str()).collect();
        names.sort_unstable();
        names.dedup();
        text::list(names, 3)
    };
    sieve.keep(&market.available, |offers| {
        format!("no size that fits is available now ({})", sizes(offers))
    })?;
    let short = |offers: &OfferSet| match offers.ones().find_map(|at| placer.budget.shortage(at)) {
        Some(Shortage::Limit(name)) => format!("any size that fits would exceed the pool's limit on {name}"),
        Some(Shortage::Quota(name)) => {
            format!("no quota is left for any size that fits ({name} for the cheapest)")
        }
        Some(Shortage::Spend) | None => "any size that fits would exceed the cap on spending".to_owned(),
    };
    sieve.retain(|at| placer.budget.admits(at), short)?;
    sift_topology(placer, constraints, &mut sieve)?;
    let suitable = placer.in_planned_domains(&sieve.0);
    match sieve.0.minimum().and_then(|best| Fallbacks::missed_minimum(context, &suitable, best, &group.size))
    {
        Some((Requirement { key, min_values, .. }, found)) => Err(format!(
            "minValues asks for {} values of {key}; the sizes that fit have {found}",
            min_values.unwrap_or(0)
        )),
        None => Ok(()),
    }
}

fn sift_labels(placer: &Placer, constraints: &ActiveConstraints, sieve: &mut Sieve) -> Result<(), String> {
    let (market, shape) = (placer.context.market, constraints.group.shape);
    let spell = |terms: &[NodeTerm]| {
        let all = |term: &NodeTerm| term.iter().map(ToString::to_string).collect::<Vec<_>>().join(" and ");
        terms.iter().map(all).collect::<Vec<_>>().join(", or ")
    };
    let only_term = if let [term] = shape.required_terms.as_slice() { term.as_slice() } else { &[] };
    for requirement in shape.node_selector.iter().chain(only_term) {
        sieve.keep(&market.selecting(std::slice::from_ref(requirement), &[]), |offers| {
            let column = market.column(&requirement.key);
            let mut values: Vec<_> = offers.ones().filter_map(|at| column.values[column.of[at]]).collect();
            values.sort_unstable();
            values.dedup();
            values.sort_by(|a, b| text::natural_order(a, b));
            match requirement.key.as_str() {
                label::HOSTNAME => format!("needs {requirement}, which a new node cannot be"),
                _ if values.is_empty() => format!("needs {requirement}; the pool's nodes have no such label"),
                _ => format!("needs {requirement}; the pool offers {}", text::list(values, 5)),
            }
        })?;
    }
    let why = |_: &_| format!("needs {}; the pool offers none of these", spell(&shape.required_terms));
    sieve.keep(&market.selecting(&[], &shape.required_terms), why)?;
    for terms in &constraints.group.traits.volumes.topologies {
        sieve.keep(&market.selecting(&[], terms), |_| format!("a volume needs {}", spell(terms)))?;
    }
    Ok(())
}

fn sift_topology(placer: &Placer, constraints: &ActiveConstraints, sieve: &mut Sieve) -> Result<(), String> {
    let (context, topology) = (placer.context, &placer.cluster.topology);
    for role in &constraints.multi_node_roles {
        let mut open = context.market.none();
        let parts = context.domain_index.of_offers(role.rule);
        parts
            .iter()
            .filter(|(at, _)| topology.room(role, *at) > 0)
            .for_each(|(_, part)| open.union_with(part));
        sieve.keep(&open, |_| blocked_by(&context.demand.rules[role.rule], role.owns))?;
    }
    let new_host = Some(placer.host(placer.drafts.len()));
    match constraints.host_roles.iter().find(|role| topology.room(role, new_host) == 0) {
        Some(role) => Err(blocked_by(&context.demand.rules[role.rule], role.owns)),
        None => Ok(()),
    }
}

fn blocked_by(rule: &Rule, is_own: bool) -> String {
    let key = rule.key;
    match (&rule.kind, &rule.subject) {
        (_, Subject::Port(port)) => format!("host port {} is taken", port.port),
        (Kind::Spread { max_skew, .. }, _) => {
            format!("the pool offers no {key} that keeps its topology spread within a skew of {max_skew}")
        }
        (Kind::Affinity, _) if rule.is_per_host() => {
            "its pod affinity needs a node that runs a matching pod and has room".into()
        }
        (Kind::Affinity, _) => {
            format!("its pod affinity needs a matching pod, and no {key} of the pool has one")
        }
        (Kind::AntiAffinity, _) if is_own => {
            format!("its pod anti-affinity rules out every {key} of the pool")
        }
        (Kind::AntiAffinity, _) => {
            format!("the anti-affinity of other pods rules out every {key} of the pool")
        }
    }
}

fn too_large(placer: &Placer, axis: usize, need: i64, most: i64) -> String {
    let axes = &placer.context.demand.axes;
    let Some(name) = axes.resources.get(axis) else {
        let driver = &axes.drivers[axis - axes.resources.len()];
        return format!("needs {need} volumes of {driver}; the largest allowed size attaches {most}");
    };
    let (unit, suffix, noun) = match *name {
        resource::CPU => (1000, "", "CPU"),
        resource::MEMORY | resource::EPHEMERAL_STORAGE => (1_i128 << 30, " GiB", *name),
        _ => (1, "", *name),
    };
    // The need rounds up and the offer down, so that they never read the same.
    let hundredths = |amount: i64, up: i128| ((i128::from(amount.max(0)) * 100 + up) / unit) as f64 / 100.0;
    let (need, most) = (hundredths(need, unit - 1), hundredths(most, 0));
    let of = if suffix.is_empty() { "" } else { "of " };
    format!("needs {need}{suffix} {of}{noun}; the largest allowed size offers {most}{suffix}")
}
