//! The pods of a planned cluster, gathered by shape, and found by what a selector asks for.

use std::{cell::OnceCell, hash::Hash, sync::Arc};

use rustc_hash::FxHashMap;
use tenon_api::Operator;

use super::host::Host;
use crate::{Pod, PodShape, pod::Selector};

/// The pods of one shape, each with its host.
pub(super) struct ShapeGroup<'a> {
    pub shape: &'a PodShape,
    /// Whether the plan adds these pods, or they have their node already.
    pub is_added: bool,
    pub pods: Vec<(usize, &'a Pod)>,
}

pub(super) struct Shapes<'a> {
    pub groups: Vec<ShapeGroup<'a>>,
    places: OnceCell<Places<'a>>,
}

/// Indices of groups.
#[derive(Default)]
struct Places<'a> {
    by_namespace: FxHashMap<&'a str, Vec<usize>>,
    by_label: FxHashMap<(&'a str, &'a str), Vec<usize>>,
}

/// Groups values by key, in the order that the keys first appear.
pub(super) fn gather<K: Clone + Eq + Hash, V>(pairs: impl Iterator<Item = (K, V)>) -> Vec<(K, Vec<V>)> {
    let (mut groups, mut known) = (Vec::<(K, Vec<V>)>::new(), FxHashMap::default());
    for (key, value) in pairs {
        let at = *known.entry(key).or_insert_with_key(|key: &K| {
            groups.push((key.clone(), Vec::new()));
            groups.len() - 1
        });
        groups[at].1.push(value);
    }
    groups
}

impl<'a> Shapes<'a> {
    /// All added pods, and the residents that `matters` accepts.
    pub fn new(hosts: &'a [Host<'a>], matters: impl Fn(&PodShape) -> bool) -> Self {
        let pods = hosts.iter().enumerate().flat_map(|(at, host)| {
            let residents = host.residents.iter().filter(|pod| matters(&pod.shape)).map(|pod| (false, pod));
            let all = host.added.iter().map(|pod| (true, pod)).chain(residents);
            all.map(move |(is_added, pod)| ((Arc::as_ptr(&pod.shape), is_added), (at, &**pod)))
        });
        let groups = gather(pods).into_iter().map(|((_, is_added), pods)| ShapeGroup {
            shape: &pods[0].1.shape,
            is_added,
            pods,
        });
        Self { groups: groups.collect(), places: OnceCell::new() }
    }

    pub fn added(&self) -> impl Iterator<Item = &ShapeGroup<'a>> {
        self.groups.iter().filter(|group| group.is_added)
    }

    /// All the groups that the selector matches in these namespaces, and perhaps others. `None` is any namespace.
    pub fn candidates(&self, selector: &Selector, namespaces: Option<&[String]>) -> Vec<&ShapeGroup<'a>> {
        let Some(requirements) = &selector.0 else { return Vec::new() };
        let Places { by_namespace, by_label } = self.places.get_or_init(|| {
            let mut places = Places::default();
            for (at, ShapeGroup { shape, .. }) in self.groups.iter().enumerate() {
                places.by_namespace.entry(&shape.namespace).or_default().push(at);
                shape
                    .labels
                    .iter()
                    .for_each(|(key, value)| places.by_label.entry((key, value)).or_default().push(at));
            }
            places
        });
        let mut ways: Vec<Vec<&Vec<usize>>> = Vec::new();
        ways.extend(
            namespaces.map(|names| names.iter().filter_map(|name| by_namespace.get(name.as_str())).collect()),
        );
        for listing in requirements.iter().filter(|it| it.operator == Operator::In) {
            ways.push(
                listing
                    .values
                    .iter()
                    .filter_map(|value| by_label.get(&(listing.key.as_str(), value.as_str())))
                    .collect(),
            );
        }
        let Some(shortest) =
            ways.into_iter().min_by_key(|lists| lists.iter().map(|list| list.len()).sum::<usize>())
        else {
            return self.groups.iter().collect();
        };
        let mut places: Vec<_> = shortest.into_iter().flatten().collect();
        places.sort_unstable();
        places.dedup();
        places.into_iter().map(|at| &self.groups[*at]).collect()
    }
}
