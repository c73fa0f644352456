//! The existing nodes that take pods, and a way to skip those that a selector rules out.

use std::{cell::RefCell, rc::Rc};

use rustc_hash::FxHashMap;
use tenon_api::{Operator, Requirement};

use crate::{Snapshot, Stage};

/// For each value of a label, the places in [`Hosts::all`] of the nodes that have it.
type Places<'a> = FxHashMap<&'a str, Vec<usize>>;

pub(super) struct Hosts<'a> {
    snapshot: &'a Snapshot,
    /// Indices of the snapshot's nodes: running ones first, then booting, then planned.
    all: Rc<[usize]>,
    by_key: RefCell<FxHashMap<String, Places<'a>>>,
}

impl<'a> Hosts<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        let at_stage = |stage| (0..snapshot.nodes.len()).filter(move |at| snapshot.nodes[*at].stage == stage);
        let all = [Stage::Running, Stage::Booting, Stage::Planned].into_iter().flat_map(at_stage).collect();
        Self { snapshot, all, by_key: RefCell::default() }
    }

    /// In order, all the nodes that meet the requirements, and perhaps others.
    pub fn candidates<'r>(&self, requirements: impl IntoIterator<Item = &'r Requirement>) -> Rc<[usize]> {
        let mut by_key = self.by_key.borrow_mut();
        let listing: Vec<_> = requirements.into_iter().filter(|it| it.operator == Operator::In).collect();
        for Requirement { key, .. } in &listing {
            if !by_key.contains_key(key) {
                by_key.insert(key.clone(), self.places(key));
            }
        }
        let lists = |it: &&'r Requirement| {
            it.values.iter().filter_map(|value| by_key[&it.key].get(value.as_str())).collect::<Vec<_>>()
        };
        let Some(fewest) =
            listing.iter().map(lists).min_by_key(|lists| lists.iter().map(|list| list.len()).sum::<usize>())
        else {
            return Rc::clone(&self.all);
        };
        let mut places: Vec<_> = fewest.into_iter().flatten().copied().collect();
        places.sort_unstable();
        places.dedup();
        places.into_iter().map(|place| self.all[place]).collect()
    }

    fn places(&self, key: &str) -> Places<'a> {
        let mut places = Places::default();
        for (place, at) in self.all.iter().enumerate() {
            if let Some(value) = self.snapshot.nodes[*at].label(key) {
                places.entry(value).or_default().push(place);
            }
        }
        places
    }
}
