//! Asks the packer for the cheapest nodes, and proposes them to the placer.
//!
//! A rehearsal on a copy of the cluster settles which pods go on existing nodes, and the topology domain
//! of each of the others. Those are packed, and the rehearsal is then replayed for real. What the placer
//! refuses stays in its queue.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::{
    cluster::Scan,
    placer::{Placer, Queue},
    proposal::{self, Lot},
};

enum Target {
    Node(usize),
    Lot(usize),
}

struct Step {
    queue: usize,
    target: Target,
    pods: u32,
}

pub(super) fn place<'a>(placer: &mut Placer<'a>, queues: &mut [&mut Queue<'a>]) {
    let (steps, lots) = rehearse(placer, queues);
    let cells: Vec<_> = lots.iter().map(|lot| lot.cell).collect();
    let proposals = proposal::propose(placer, &lots);

    let first = placer.drafts.len();
    let mut seats = vec![VecDeque::new(); cells.len()];
    for (offer, contents) in proposals {
        if placer.budget.admits(offer) {
            let draft = placer.open(offer);
            contents.into_iter().for_each(|(lot, pods)| seats[lot].push_back((draft, pods)));
        }
    }
    for Step { queue, target, mut pods } in steps {
        let lot = match target {
            Target::Lot(lot) => lot,
            Target::Node(node) => {
                placer.put_on_node(queues[queue], node, pods);
                continue;
            }
        };
        while let Some((draft, free)) = seats[lot].front_mut().filter(|_| pods > 0) {
            let seated = pods.min(*free);
            placer.put_on_draft(queues[queue], *draft, cells[lot], seated);
            (pods, *free) = (pods - seated, *free - seated);
            seats[lot].pop_front_if(|(_, free)| *free == 0);
        }
    }
    placer.shrink(first);
}

fn rehearse<'q, 'a>(placer: &Placer<'a>, queues: &'q [&mut Queue<'a>]) -> (Vec<Step>, Vec<Lot<'q, 'a>>) {
    let mut cluster = placer.cluster.clone();
    let (mut steps, mut lots) = (Vec::new(), Vec::<Lot>::new());
    let mut known = FxHashMap::default();
    let mut waiting: Vec<_> =
        queues.iter().enumerate().map(|(at, queue)| (at, queue.len(), Scan::default())).collect();
    // A group that a rule holds back may be freed by those after it.
    loop {
        let before = steps.len();
        for (queue, left, scan) in &mut waiting {
            let stance = &queues[*queue].stance;
            while *left > 0 {
                let (target, pods) = if let Some(node) = cluster.find(stance, scan) {
                    (Target::Node(node), cluster.put(stance, node, *left))
                } else if let Some(&cell) = cluster.open_cells(stance).first() {
                    let domains = &stance.cells[cell].domains;
                    let pods = cluster.wide_room(stance, domains).min(*left);
                    cluster.record(stance, domains, None, pods);
                    let lot = *known.entry((*queue, cell)).or_insert_with(|| {
                        lots.push(Lot { stance, cell, pods: 0 });
                        lots.len() - 1
                    });
                    lots[lot].pods += pods;
                    (Target::Lot(lot), pods)
                } else {
                    break;
                };
                *left -= pods;
                steps.push(Step { queue: *queue, target, pods });
            }
        }
        waiting.retain(|(queue, left, _)| *left > 0 && !queues[*queue].stance.wide_ties.is_empty());
        if steps.len() == before {
            return (steps, lots);
        }
    }
}
