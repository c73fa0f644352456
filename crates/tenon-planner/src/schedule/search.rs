//! Asks the packer for the cheapest nodes, and proposes them to the placer.
//!
//! A dry run on a copy of the cluster settles which pods go on existing nodes, and the topology domain of
//! each of the others. Those others are packed, and the dry run's steps are then repeated through the placer.
//! A pod that the placer refuses stays in its queue.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::{
    cluster::Scan,
    placer::{Placer, Queue},
    proposal::{self, PodBatch},
};

enum Target {
    Node(usize),
    PodBatch(usize),
}

struct Step {
    queue: usize,
    target: Target,
    pods: u32,
}

pub(super) fn place<'a>(placer: &mut Placer<'a>, queues: Vec<&mut Queue<'a>>) {
    // Pods that can use very many pools are packed apart from the others, so they first take the room that those leave.
    let is_free = |queue: &&mut Queue| {
        let constraints = &queue.constraints;
        constraints.multi_node_roles.is_empty()
            && constraints
                .domain_offers
                .iter()
                .any(|it| proposal::spans_many_templates(placer.context.market, &it.offers))
    };
    let (mut free, mut bound): (Vec<_>, Vec<_>) = queues.into_iter().partition(is_free);
    let first = placer.drafts.len();
    pack(placer, &mut bound);
    for queue in &mut free {
        for draft in first..placer.drafts.len() {
            while placer.has_spare_room(draft, queue) && placer.put_on_draft(queue, draft, 0, 1) {}
        }
    }
    pack(placer, &mut free);
}

fn pack<'a>(placer: &mut Placer<'a>, queues: &mut [&mut Queue<'a>]) {
    let (steps, batches) = dry_run(placer, queues);
    let domain_offers: Vec<_> = batches.iter().map(|batch| batch.subset).collect();
    let proposals = proposal::propose(placer, &batches);

    let first = placer.drafts.len();
    let mut assignments = vec![VecDeque::new(); domain_offers.len()];
    for (offer, contents) in proposals {
        if placer.budget.admits(offer) {
            let draft = placer.open(offer);
            contents.into_iter().for_each(|(batch, pods)| assignments[batch].push_back((draft, pods)));
        }
    }
    for Step { queue, target, mut pods } in steps {
        let batch = match target {
            Target::PodBatch(batch) => batch,
            Target::Node(node) => {
                placer.put_on_node(queues[queue], node, pods);
                continue;
            }
        };
        while let Some((draft, free)) = assignments[batch].front_mut().filter(|_| pods > 0) {
            let assigned = pods.min(*free);
            placer.put_on_draft(queues[queue], *draft, domain_offers[batch], assigned);
            (pods, *free) = (pods - assigned, *free - assigned);
            assignments[batch].pop_front_if(|(_, free)| *free == 0);
        }
    }
    placer.shrink(first);
}

fn dry_run<'q, 'a>(placer: &Placer<'a>, queues: &'q [&mut Queue<'a>]) -> (Vec<Step>, Vec<PodBatch<'q, 'a>>) {
    let mut cluster = placer.cluster.clone();
    let (mut steps, mut batches) = (Vec::new(), Vec::<PodBatch>::new());
    let mut known = FxHashMap::default();
    let mut waiting: Vec<_> =
        queues.iter().enumerate().map(|(at, queue)| (at, queue.len(), Scan::default())).collect();
    // A group that a rule stops may fit once the groups after it have changed the counts.
    loop {
        let before = steps.len();
        for (queue, left, scan) in &mut waiting {
            let constraints = &queues[*queue].constraints;
            while *left > 0 {
                let (target, pods) = if let Some(node) = cluster.find(constraints, scan) {
                    (Target::Node(node), cluster.put(constraints, node, *left))
                } else if let Some(&subset) = cluster.open_domain_offers(constraints).first() {
                    let domains = &constraints.domain_offers[subset].domains;
                    let pods = cluster.multi_node_room(constraints, domains).min(*left);
                    cluster.record(constraints, domains, None, pods);
                    let batch = *known.entry((*queue, subset)).or_insert_with(|| {
                        batches.push(PodBatch { constraints, subset, pods: 0 });
                        batches.len() - 1
                    });
                    batches[batch].pods += pods;
                    (Target::PodBatch(batch), pods)
                } else {
                    break;
                };
                *left -= pods;
                steps.push(Step { queue: *queue, target, pods });
            }
        }
        waiting
            .retain(|(queue, left, _)| *left > 0 && !queues[*queue].constraints.multi_node_roles.is_empty());
        if steps.len() == before {
            return (steps, batches);
        }
    }
}
