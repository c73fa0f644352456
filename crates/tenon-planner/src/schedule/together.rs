//! Places pods that must share a node in *bundles*: one pod, and its share of the pods that need it as a neighbour.
//! Placed one at a time, the needed pods would fill a node by themselves, and leave the others nowhere to go.

use rustc_hash::FxHashMap;

use super::{
    demand::{Amounts, plus},
    offer_set::OfferSet,
    placer::{Placer, Queue},
    rule::{Kind, RuleId},
};

/// Each queue's index with its number of pods. A queue comes after the one whose pods it needs.
type Bundle = Vec<(usize, u32)>;

/// The queues that take part in one affinity to a host.
#[derive(Default)]
struct Parties {
    owners: Vec<usize>,
    /// Those that the affinity selects, and that do not own it.
    needed: Vec<usize>,
}

/// How far one queue's bundles have looked through the existing nodes and the drafts.
#[derive(Default)]
struct Cursor {
    nodes: usize,
    drafts: usize,
}

/// What the next of one queue's bundles may hold.
struct Bounds {
    /// The most pods from one queue.
    pods: u32,
    queues: usize,
    /// A queue that the last bundle left out because no offer suits both, such as one tied to another zone.
    first: Option<usize>,
}

/// Pods that fit in no bundle stay in their queues.
pub(super) fn place<'a>(placer: &mut Placer<'a>, queues: &mut [&mut Queue<'a>]) {
    let (first_draft, mut parties) = (placer.drafts.len(), FxHashMap::<RuleId, Parties>::default());
    for (at, queue) in queues.iter().enumerate() {
        for role in queue.constraints.host_affinities(placer.context) {
            let Parties { owners, needed } = parties.entry(role.rule).or_default();
            if role.owns { owners.push(at) } else { needed.push(at) }
        }
    }
    for leader in 0..queues.len() {
        let (mut cursor, mut bounds) =
            (Cursor::default(), Bounds { pods: u32::MAX, queues: usize::MAX, first: None });
        while !queues[leader].waiting.is_empty() {
            let bundle = bundle(placer, queues, &parties, leader, &mut bounds);
            if matches!(bundle[..], [(_, 1)]) {
                break;
            }
            if !place_bundle(placer, queues, &bundle, &mut cursor) {
                // No node holds them all, so as many as can are kept together.
                match bundle.iter().map(|(_, pods)| pods / 2).max().unwrap_or(0) {
                    0 => bounds.queues = bundle.len().div_ceil(2),
                    half => bounds.pods = half,
                }
                cursor = Cursor::default();
            }
        }
    }
    placer.shrink(first_draft);
}

/// One pod of the `leader`, and a share of each queue that needs it, directly or through another.
fn bundle(
    placer: &Placer,
    queues: &[&mut Queue],
    parties: &FxHashMap<RuleId, Parties>,
    leader: usize,
    bounds: &mut Bounds,
) -> Bundle {
    let offers_of =
        |at: usize| OfferSet::union(queues[at].constraints.domain_offers.iter().map(|it| &*it.offers));
    let (mut bundle, mut next, mut common, first) =
        (vec![(leader, 1)], 0, offers_of(leader), bounds.first.take());
    while let Some(&(queue, pods)) = bundle.get(next) {
        for role in queues[queue].constraints.host_affinities(placer.context).filter(|role| role.counts) {
            let Parties { owners, needed } = &parties[&role.rule];
            let to_come: u64 = needed.iter().map(|at| u64::from(queues[*at].len())).sum();
            let start = owners.iter().position(|owner| Some(*owner) == first).unwrap_or(0);
            for &owner in owners[start..].iter().chain(&owners[..start]) {
                // With no other pod to come that the affinity selects, its owners can only follow each other, and so
                // must all go to one node.
                let waiting = u64::from(queues[owner].len());
                let share = if to_come == 0 {
                    waiting
                } else {
                    (waiting * u64::from(pods)).div_ceil(to_come).min(waiting)
                };
                let on_new_host = host_limit(placer, queues[owner], placer.host(placer.drafts.len()));
                let (share, has_place) =
                    ((share as u32).min(bounds.pods).min(on_new_host), bundle.len() < bounds.queues);
                match bundle.iter_mut().find(|(known, _)| *known == owner) {
                    Some((_, known)) if to_come == 0 => *known = share.max(*known),
                    None if share > 0 && has_place => {
                        let own = offers_of(owner);
                        if !own.is_empty() && !common.is_empty() && own.is_disjoint(&common) {
                            bounds.first.get_or_insert(owner);
                            continue;
                        }
                        common = &common & &own;
                        bundle.push((owner, share));
                    }
                    _ => {}
                }
            }
        }
        next += 1;
    }
    bundle
}

/// How many of a queue's pods a host takes once it has the neighbours that they need.
fn host_limit(placer: &Placer, queue: &Queue, host: usize) -> u32 {
    let roles = queue
        .constraints
        .host_roles
        .iter()
        .filter(|role| placer.context.demand.rules[role.rule].kind != Kind::Affinity);
    roles.map(|role| placer.cluster.topology.room(role, Some(host))).min().unwrap_or(u32::MAX)
}

/// Returns whether the bundle's first pod was placed.
fn place_bundle<'a>(
    placer: &mut Placer<'a>,
    queues: &mut [&mut Queue<'a>],
    bundle: &Bundle,
    cursor: &mut Cursor,
) -> bool {
    let leader = bundle[0].0;
    let nothing: Amounts = vec![0; placer.context.demand.axes.len()];
    let need = bundle
        .iter()
        .fold(nothing, |sum, (at, pods)| plus(&sum, &queues[*at].constraints.group.size, (*pods).into()));
    let is_open = |placer: &Placer, queues: &[&mut Queue], host: usize| {
        placer.cluster.host_room(&queues[leader].constraints, host) > 0
            && bundle.iter().all(|(at, pods)| host_limit(placer, queues[*at], host) >= *pods)
    };

    let hosts = queues[leader].constraints.hosts.clone();
    while let Some(node) = placer.cluster.next_with_room(&hosts, &mut cursor.nodes, &need) {
        if is_open(placer, queues, node)
            && placer.cluster.admits(&queues[leader].constraints, node)
            && bundle.iter().all(|(at, _)| placer.cluster.suits(&queues[*at].constraints, node))
        {
            // The node may have room for the next bundle too.
            cursor.nodes -= 1;
            for &(at, pods) in bundle {
                (0..pods).for_each(|_| _ = placer.put_on_node(queues[at], node, 1));
            }
            return true;
        }
    }

    let Some(common) = common_offers(placer, queues, bundle) else { return false };
    let mut found = None;
    while found.is_none() && cursor.drafts < placer.drafts.len() {
        let (at, draft) = (cursor.drafts, &placer.drafts[cursor.drafts]);
        if !draft.is_full(&need)
            && !draft.suitable.is_disjoint(&common)
            && is_open(placer, queues, placer.host(at))
        {
            let (suitable, used) = (&draft.suitable & &common, plus(&draft.used, &need, 1));
            found = placer.offer_for(at, &suitable, &used).map(|offer| (at, offer));
        }
        cursor.drafts += usize::from(found.is_none());
    }
    if found.is_none() && is_open(placer, queues, placer.host(placer.drafts.len())) {
        found = placer.best(&common, &need).map(|offer| (placer.open(offer), offer));
    }
    let Some((draft, offer)) = found else { return false };
    let waiting = queues[leader].len();
    for &(at, pods) in bundle {
        if let Some(subset) =
            queues[at].constraints.domain_offers.iter().position(|it| it.offers.contains(offer))
        {
            (0..pods).for_each(|_| _ = placer.put_on_draft(queues[at], draft, subset, 1));
        }
    }
    queues[leader].len() < waiting
}

/// The offers that suit all of a bundle's pods, in domains that their rules leave open.
fn common_offers(placer: &Placer, queues: &[&mut Queue], bundle: &Bundle) -> Option<OfferSet> {
    let of_member = |(place, (at, _)): (usize, &(usize, u32))| {
        let constraints = &queues[*at].constraints;
        let mut open = placer.cluster.open_domain_offers(constraints);
        // A follower's affinity to a zone opens only once the leader is there.
        if open.is_empty() && place > 0 {
            open.extend(0..constraints.domain_offers.len());
        }
        OfferSet::union(open.into_iter().map(|subset| &*constraints.domain_offers[subset].offers))
    };
    bundle
        .iter()
        .enumerate()
        .map(of_member)
        .reduce(|all, one| &all & &one)
        .filter(|common| !common.is_empty())
}
