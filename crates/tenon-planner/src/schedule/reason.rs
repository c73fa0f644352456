//! Why a pod has no place: for each pool, the constraint that ruled out its last size.

use rustc_hash::FxHashMap;
use tenon_api::{
    Requirement, WaitReason,
    names::{label, resource},
    text,
};

use super::{
    constraints::ActiveConstraints,
    demand::Group,
    devices::DraftDevices,
    fallback::Fallbacks,
    offer_set::OfferSet,
    placer::Placer,
    rule::{Kind, Rule, Subject},
    shortage::{self, Why},
    template::{PoolLabels, missing_driver, untolerated},
};
use crate::{disruption::CapReason, mismatch, pod::NodeTerm};

/// Up to this many pools each get their reason. Of more, only those that the pod could use do, if there are any.
const MOST_POOLS: usize = 6;
/// The reasons that are shown are the weightiest among this many pools.
const MOST_POOLS_EXAMINED: usize = 24;

pub(super) struct Explainer<'p, 'a> {
    placer: &'p Placer<'a>,
    /// By the pool's place in the snapshot, each worked out when it is first needed. The error is why it has none.
    offers: FxHashMap<usize, Result<OfferSet, String>>,
}

impl<'p, 'a> Explainer<'p, 'a> {
    pub fn new(placer: &'p Placer<'a>) -> Self {
        Self { placer, offers: FxHashMap::default() }
    }

    /// Begins with the pool that is nearest to giving the pod a node.
    pub fn explain(&mut self, constraints: &ActiveConstraints) -> Why {
        let pools = self.placer.context.pools;
        if pools.is_empty() {
            return "no node has room, and there is no NodePool".to_owned().into();
        }
        let (usable, others): (Vec<_>, Vec<_>) =
            (0..pools.len()).partition(|at| is_meant_for(&pools[*at], constraints.group));
        let others =
            others.iter().take(if usable.is_empty() || pools.len() <= MOST_POOLS { MOST_POOLS } else { 0 });
        let examined = usable.iter().take(MOST_POOLS_EXAMINED).map(|at| (*at, true));
        let examined = examined.chain(others.map(|at| (*at, false)));
        let mut reasons: Vec<_> =
            examined.map(|(at, is_meant)| (at, self.of_pool(constraints, at, is_meant))).collect();
        reasons.sort_by_key(|(_, why)| why.cause);
        reasons.truncate(MOST_POOLS);
        let rest = Some(pools.len() - reasons.len()).filter(|count| *count > 0).map(|count| {
            let why = if usable.len() > MOST_POOLS { "not listed" } else { "not meant for this pod" };
            format!("{}: {why}", text::count(count, "other NodePool"))
        });
        let lines =
            reasons.iter().map(|(at, why)| format!("NodePool {}: {}", pools[*at].pool.name(), why.text));
        Why { cause: reasons[0].1.cause, text: lines.chain(rest).collect::<Vec<_>>().join(". ") }
    }

    fn of_pool(&mut self, constraints: &ActiveConstraints, at: usize, is_meant: bool) -> Why {
        let own = &self.placer.context.pools[at];
        // A pool without sizes seems to lack every label that they would have given it.
        let blocked =
            own.pool.blocked.as_ref().filter(|_| is_meant || own.pool.catalog.instance_types().is_empty());
        if let Some(text) = blocked {
            let is_back_off =
                |it: &CapReason| matches!(it, CapReason::BackingOff { cause, .. } if cause == text);
            let backs_off = own.pool.disruption_blocks.iter().any(is_back_off);
            let cause = if backs_off { WaitReason::LaunchesFailing } else { WaitReason::PoolNotReady };
            return Why { cause, text: text.clone() };
        }
        let why = why_unusable(own, constraints.group)
            .map(Why::from)
            .or_else(|| self.rule_out(constraints, at).err());
        why.unwrap_or_else(|| "no size meets all of the pod's constraints at once".to_owned().into())
    }

    fn rule_out(&mut self, constraints: &ActiveConstraints, pool: usize) -> Result<(), Why> {
        let (context, market) = (self.placer.context, self.placer.context.market);
        let offers = self.offers.entry(pool).or_insert_with(|| {
            let templates =
                market.templates.iter().zip(&market.of_template).filter(|(it, _)| it.pool_index == pool);
            let (offers, pool) =
                (OfferSet::of_ranges(templates.map(|(_, own)| own.clone())), context.pools[pool].pool);
            Some(offers).filter(|offers| !offers.is_empty()).ok_or_else(|| {
                mismatch::why_no_size(&pool.object, &pool.catalog).map_or_else(
                    || "no size meets the pool's requirements".to_owned(),
                    |problem| problem.to_string(),
                )
            })
        });
        sift(self.placer, constraints, Sieve(offers.clone()?))
    }
}

/// Whether the pod's selectors and tolerations leave it this pool.
fn is_meant_for(own: &PoolLabels, group: &Group) -> bool {
    own.may_suit(group.shape)
        && !own.pool.object.is_static()
        && untolerated(own.pool.object.spec.template.spec.taints(), &group.shape.tolerations, false).is_none()
}

/// Why a pool launches nothing for a group's pods, whatever their size.
fn why_unusable(own: &PoolLabels, group: &Group) -> Option<String> {
    let (pool, shape) = (own.pool, group.shape);
    let only_term = shape.required_terms.iter().filter(|_| shape.required_terms.len() == 1).flatten();
    Some(if pool.object.is_static() {
        "it has a fixed number of nodes".to_owned()
    } else if let Some(taint) =
        untolerated(pool.object.spec.template.spec.taints(), &shape.tolerations, false)
    {
        format!("does not tolerate the taint {taint}")
    } else if let Some(features) = shape.node_features.missing_from(pool.node_features) {
        format!("needs the feature {features}, which the pool's nodes are not known to declare")
    } else if let Some(driver) = missing_driver(pool, group) {
        format!("needs the CSI driver {driver}, which has not registered on the pool's nodes")
    } else if let Some(wanted) =
        shape.node_selector.iter().chain(only_term).find(|wanted| own.rules_out(wanted))
    {
        unmet_requirement(wanted, own.values(&wanted.key))
    } else if !own.may_suit(shape) {
        unmet_terms(&shape.required_terms)
    } else {
        return None;
    })
}

fn unmet_requirement(wanted: &Requirement, mut offered: Vec<&str>) -> String {
    offered.sort_by(|a, b| text::natural_order(a, b));
    match wanted.key.as_str() {
        label::HOSTNAME | label::NODE_NAME => format!("needs {wanted}, which a new node cannot be"),
        _ if offered.is_empty() => format!("needs {wanted}; the pool's nodes have no such label"),
        _ => format!("needs {wanted}; the pool offers {}", text::list(offered, 5)),
    }
}

fn unmet_terms(terms: &[NodeTerm]) -> String {
    format!("needs {}; the pool offers none of these", spell(terms))
}

fn spell(terms: &[NodeTerm]) -> String {
    let all = |term: &NodeTerm| term.iter().map(ToString::to_string).collect::<Vec<_>>().join(" and ");
    terms.iter().map(all).collect::<Vec<_>>().join(", or ")
}

/// The offers that are still in the running.
struct Sieve(OfferSet);

impl Sieve {
    /// `why` is given the offers as they were before the last of them went.
    fn keep<E>(&mut self, kept: OfferSet, why: impl FnOnce(&OfferSet) -> E) -> Result<(), E> {
        if kept.is_empty() {
            return Err(why(&self.0));
        }
        self.0 = kept;
        Ok(())
    }

    fn retain<E>(&mut self, keep: impl Fn(usize) -> bool, why: impl FnOnce(&OfferSet) -> E) -> Result<(), E> {
        self.keep(self.0.iter().filter(|at| keep(*at)).collect(), why)
    }
}

fn sift(placer: &Placer, constraints: &ActiveConstraints, mut sieve: Sieve) -> Result<(), Why> {
    let (context, market, group) = (placer.context, placer.context.market, constraints.group);
    sift_labels(placer, constraints, &mut sieve)?;
    sift_devices(placer, group, &mut sieve)?;
    for daemon in &constraints.selection.clashes {
        let id = &context.snapshot.daemon_sets[*daemon].id;
        let why = |_: &_| format!("a host port or anti-affinity keeps it off the nodes of DaemonSet {id}");
        sieve.retain(|at| !market.daemons[*daemon].contains(at), why)?;
    }
    for (axis, need) in group.size.iter().enumerate() {
        let most = |offers: &OfferSet| offers.iter().map(|at| market.room(at)[axis]).max().unwrap_or(0);
        sieve.retain(
            |at| market.room(at)[axis] >= *need,
            |offers| too_large(placer, axis, *need, most(offers)),
        )?;
    }
    // What the cloud lacks comes last, so that a dead zone is not blamed on the pod's spread.
    sift_topology(placer, constraints, &mut sieve)?;
    sieve.retain(|at| market.available.contains(at), |offers| shortage::unavailable(placer, offers))?;
    sieve.retain(|at| placer.budget.admits(at), |offers| shortage::over_budget(placer, offers))?;
    let suitable = placer.in_planned_domains(&sieve.0);
    match sieve
        .0
        .iter()
        .next()
        .and_then(|best| Fallbacks::missed_minimum(context, &suitable, best, &group.size))
    {
        Some((Requirement { key, min_values, .. }, found)) => Err(format!(
            "minValues asks for {} values of {key}; the sizes that fit have {found}",
            min_values.unwrap_or(0)
        )
        .into()),
        None => Ok(()),
    }
}

fn sift_labels(placer: &Placer, constraints: &ActiveConstraints, sieve: &mut Sieve) -> Result<(), String> {
    let (market, shape) = (placer.context.market, constraints.group.shape);
    let only_term = if let [term] = shape.required_terms.as_slice() { term.as_slice() } else { &[] };
    for requirement in shape.node_selector.iter().chain(only_term) {
        sieve.keep(market.narrow(&sieve.0, requirement), |offers| {
            let offered = market.by_value(&requirement.key, offers).into_iter().map(|(value, _)| value);
            unmet_requirement(requirement, offered.collect())
        })?;
    }
    sieve.keep(market.narrow_to_any(sieve.0.clone(), &shape.required_terms), |_| {
        unmet_terms(&shape.required_terms)
    })?;
    let volumes = &constraints.group.traits.volumes;
    for terms in &volumes.topologies {
        sieve.keep(market.narrow_to_any(sieve.0.clone(), terms), |_| {
            format!("a volume needs {}", spell(terms))
        })?;
    }
    for disk in &volumes.disk_types {
        for (need, words) in &disk.needs {
            sieve.keep(market.narrow(&sieve.0, need), |_| format!("its {} disk needs {words}", disk.name))?;
        }
    }
    Ok(())
}

fn sift_devices(placer: &Placer, group: &Group, sieve: &mut Sieve) -> Result<(), String> {
    let (market, Some(needs)) = (placer.context.market, &group.traits.devices) else { return Ok(()) };
    for (claim, reach) in &needs.allocated {
        sieve.keep(market.narrow_to_any(sieve.0.clone(), reach), |_| {
            format!("its {claim} is allocated on {}", spell(reach))
        })?;
    }
    sieve.keep(market.inventories.narrow(&sieve.0, &DraftDevices::default(), needs, 1).0, |offers| {
        match placer.context.snapshot.devices.network_drivers(needs).first() {
            Some(driver) => format!(
                "it claims devices of {driver} that belong to no one node, which Tenon does not model"
            ),
            None => market.inventories.why_not(offers, needs),
        }
    })?;
    let has_host = placer.cluster.is_tied_to_another_host(group, placer.host(placer.drafts.len()));
    if has_host {
        Err("it shares a ResourceClaim with pods on a node that has no room for it".to_owned())
    } else {
        Ok(())
    }
}

fn sift_topology(placer: &Placer, constraints: &ActiveConstraints, sieve: &mut Sieve) -> Result<(), String> {
    let (context, topology) = (placer.context, &placer.cluster.topology);
    for role in &constraints.multi_node_roles {
        let partition = context.domain_index.of_offers(role.rule);
        let inside = partition.parts.iter().map(|(domain, part)| (Some(*domain), &sieve.0 & part));
        let parts = inside.chain([(None, &sieve.0 - &partition.covered)]);
        let open: Vec<_> =
            parts.filter(|(at, _)| topology.room(role, *at) > 0).map(|(_, part)| part).collect();
        sieve.keep(OfferSet::union(&open), |_| blocked_by(&context.demand.rules[role.rule], role.owns))?;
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
        _ if name.starts_with(resource::HUGE_PAGES) => (1_i128 << 30, " GiB", *name),
        _ => (1, "", *name),
    };
    // The need rounds up and the offer down, so that they never read the same.
    let hundredths = |amount: i64, up: i128| ((i128::from(amount.max(0)) * 100 + up) / unit) as f64 / 100.0;
    let (need, most) = (hundredths(need, unit - 1), hundredths(most, 0));
    let of = if suffix.is_empty() { "" } else { "of " };
    format!("needs {need}{suffix} {of}{noun}; the largest allowed size offers {most}{suffix}")
}
