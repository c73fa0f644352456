//! Finds the label selectors that may match a pod, without trying them all.

use rustc_hash::FxHashMap;
use tenon_api::{Operator, Requirement};

use super::PodShape;

pub(crate) struct IndexedSelector<'a> {
    pub id: usize,
    /// `None` is any namespace.
    pub namespaces: Option<&'a [String]>,
    pub requirements: &'a [Requirement],
}

/// A namespace and a label's value. `None` is any.
type Filing<'a> = (Option<&'a str>, Option<&'a str>);

/// An inverted index. Each selector is filed under one label that it requires.
#[derive(Default)]
pub(crate) struct SelectorIndex<'a> {
    by_key: FxHashMap<&'a str, FxHashMap<Filing<'a>, Vec<usize>>>,
    /// Those that require no label, by namespace.
    others: FxHashMap<Option<&'a str>, Vec<usize>>,
}

impl<'a> SelectorIndex<'a> {
    pub fn new(selectors: &[IndexedSelector<'a>]) -> Self {
        let requires_label = |it: &&Requirement| matches!(it.operator, Operator::In | Operator::Exists);
        let mut uses = FxHashMap::<&Requirement, usize>::default();
        for requirement in selectors.iter().flat_map(|selector| selector.requirements) {
            *uses.entry(requirement).or_default() += 1;
        }
        let mut index = Self::default();
        for &IndexedSelector { id, namespaces, requirements } in selectors {
            // Many workloads share a label such as `component: server`, so the rarest one is taken.
            let rarest = requirements.iter().filter(requires_label).min_by_key(|it| uses[it]);
            for namespace in each_or_any(namespaces) {
                let Some(Requirement { key, operator, values, .. }) = rarest else {
                    index.others.entry(namespace).or_default().push(id);
                    continue;
                };
                for value in each_or_any((*operator == Operator::In).then_some(values)) {
                    index.by_key.entry(key).or_default().entry((namespace, value)).or_default().push(id);
                }
            }
        }
        index
    }

    /// The ids of all selectors that match the pod, and perhaps of others. Sorted.
    pub fn candidates(&self, shape: &PodShape) -> Vec<usize> {
        let mut ids = Vec::<usize>::new();
        for namespace in [Some(shape.namespace.as_str()), None] {
            ids.extend(self.others.get(&namespace).into_iter().flatten());
            for (key, value) in shape.labels.iter().filter(|_| !self.by_key.is_empty()) {
                let Some(filed) = self.by_key.get(key.as_str()) else { continue };
                for value in [Some(value.as_str()), None] {
                    ids.extend(filed.get(&(namespace, value)).into_iter().flatten());
                }
            }
        }
        ids.sort_unstable();
        ids.dedup();
        ids
    }
}

fn each_or_any(listed: Option<&[String]>) -> impl Iterator<Item = Option<&str>> {
    listed.into_iter().flatten().map(|it| Some(it.as_str())).chain(listed.is_none().then_some(None))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_meets_only_the_selectors_of_its_namespace_and_its_rarer_labels() {
        let (shop, other) = (["shop".to_owned()], ["other".to_owned()]);
        let server =
            |name| vec![Requirement::equals("component", "server"), Requirement::equals("name", name)];
        let only = |operator| vec![Requirement::new::<String>("name", operator, [])];
        let all = [
            (Some(&shop[..]), server("web")),
            (Some(&shop), server("db")),
            (Some(&other), server("web")),
            (None, only(Operator::Exists)),
            (Some(&shop), only(Operator::DoesNotExist)),
            (Some(&other), Vec::new()),
        ];
        let selectors: Vec<_> = (all.iter().enumerate())
            .map(|(id, (namespaces, requirements))| IndexedSelector {
                id,
                namespaces: *namespaces,
                requirements,
            })
            .collect();
        let labels = [("component".into(), "server".into()), ("name".into(), "web".into())].into();
        let shape = PodShape { namespace: "shop".into(), labels, ..PodShape::default() };
        assert_eq!(SelectorIndex::new(&selectors).candidates(&shape), [0, 3, 4]);
    }
}
