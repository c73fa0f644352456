//! Pending pods, gathered into groups that placement cannot tell apart.

use std::{collections::BTreeMap, ptr, rc::Rc, sync::Arc};

use rustc_hash::FxHashMap;
use tenon_api::{Resources, names::resource};

use super::{
    rule::{Kind, Rule, RuleId, RuleIndex, Rules},
    unmet::{self, Census},
};
use crate::{
    DiskType, Options, Pod, PodShape, PreferencePolicy, Snapshot, Stage, VolumeSlots, devices::DeviceNeeds,
    pod::NodeTerm,
};

/// One number for each of the [`Axes`].
pub(super) type Amounts = Vec<i64>;

/// What is measured on a node: the resources that anything asks for, then volumes by driver, and last devices.
pub(super) struct Axes<'a> {
    pub resources: Vec<&'a str>,
    pub drivers: Vec<String>,
    /// All devices are one axis, which only guides the packer. The placer allocates them one by one.
    pub has_devices: bool,
}

pub(super) struct Group<'a> {
    pub pods: Vec<&'a Arc<Pod>>,
    /// The shape of one of the pods. The others may have other labels and owners.
    pub shape: &'a PodShape,
    pub size: Amounts,
    pub traits: Traits<'a>,
}

/// What sets a group apart, besides its requests, node selection, tolerations and priority.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Traits<'a> {
    pub volumes: Volumes<'a>,
    pub devices: Option<Rc<DeviceNeeds>>,
    pub required: Vec<RuleId>,
    /// In the order in which they are given up.
    pub preferences: Vec<Preference<'a>>,
    pub counted_by: Vec<RuleId>,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Volumes<'a> {
    pub topologies: Vec<Vec<NodeTerm>>,
    pub by_driver: BTreeMap<String, i64>,
    pub disk_types: Vec<&'a DiskType>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Preference<'a> {
    Rule(RuleId),
    Node(&'a NodeTerm),
    AvoidSoftTaints,
    /// Break no rule of another pod of this plan, so that the scheduler can bind them in any order.
    RespectOthersRules,
    /// Meet the required pod affinity by going to a node of a DaemonSet that it selects.
    BesideDaemons,
    /// Meet it through the pods that run now. Once this is given up, it is met as with `BesideDaemons`.
    NearPresentPods,
    /// In place of a preferred anti-affinity that the pod does not meet now: join no pod that does meet it.
    SpareLonePods(RuleId),
}

/// For each rule, the places among the snapshot's DaemonSets of those that take part in it.
#[derive(Default)]
pub(super) struct DaemonRoles {
    owning: FxHashMap<RuleId, Vec<usize>>,
    counted: FxHashMap<RuleId, Vec<usize>>,
}

impl DaemonRoles {
    /// Of a DaemonSet's own rules, only its required anti-affinities are listed.
    pub fn owning(&self, rule: RuleId) -> &[usize] {
        self.owning.get(&rule).map_or(&[], Vec::as_slice)
    }

    pub fn counted_by(&self, rule: RuleId) -> &[usize] {
        self.counted.get(&rule).map_or(&[], Vec::as_slice)
    }
}

pub(super) struct Demand<'a> {
    pub axes: Axes<'a>,
    pub groups: Vec<Group<'a>>,
    /// Pods that cannot be planned for, and why.
    pub refused: Vec<(&'a Arc<Pod>, String)>,
    pub rules: Vec<Rule<'a>>,
    /// Pending pods own the first so many rules. The rest come from pods that have a node.
    pub owned_rules: usize,
    /// The node, and the rule, of each required anti-affinity of a pod that has a node.
    pub repelling: Vec<(usize, RuleId)>,
    pub daemons: DaemonRoles,
    pub census: Census<'a>,
}

impl<'a> Demand<'a> {
    pub fn new(snapshot: &'a Snapshot, options: &'a Options) -> Self {
        let (mut groups, refused) = by_shape(snapshot);
        let mut rules = Rules::default();
        groups.iter_mut().for_each(|group| group.read_rules(&mut rules, options));
        let owned_rules = rules.all.len();
        let (mut groups, census) = unmet::drop_unmet_preferences(snapshot, &rules.all, groups);

        let mut known = FxHashMap::default();
        let mut repelling = Vec::new();
        for (at, node) in snapshot.nodes.iter().enumerate().filter(|(_, node)| node.stage != Stage::Leaving) {
            for pod in node.pods.iter().filter(|pod| !pod.shape.anti_affinities.is_empty()) {
                let ids = known.entry(Arc::as_ptr(&pod.shape)).or_insert_with(|| rules.repelling(&pod.shape));
                repelling.extend(ids.iter().map(|id| (at, *id)));
            }
        }
        let mut daemons = DaemonRoles::default();
        for (at, set) in snapshot.daemon_sets.iter().enumerate() {
            rules
                .repelling(&set.shape)
                .into_iter()
                .for_each(|id| daemons.owning.entry(id).or_default().push(at));
        }

        let index = RuleIndex::new(&rules.all, &snapshot.namespaces);
        for (at, set) in snapshot.daemon_sets.iter().enumerate() {
            index
                .counting(&set.shape)
                .into_iter()
                .for_each(|id| daemons.counted.entry(id).or_default().push(at));
        }
        let mut present = FxHashMap::default();
        for Group { shape, traits, .. } in &mut groups {
            traits.counted_by = index.counting(shape);
            if traits.counted_by.iter().any(|id| *id < owned_rules && !traits.required.contains(id)) {
                traits.preferences.push(Preference::RespectOthersRules);
            }
            let selects_daemon =
                |id: &RuleId| rules.all[*id].kind == Kind::Affinity && !daemons.counted_by(*id).is_empty();
            if let Some(id) = traits.required.iter().copied().find(selects_daemon) {
                // A zone that has such a pod meets the affinity on any of its nodes, which may be far cheaper.
                let is_present = || {
                    let mut pods =
                        snapshot.nodes.iter().filter(|it| it.stage != Stage::Leaving).flat_map(|it| &it.pods);
                    pods.any(|pod| rules.all[id].counts(&pod.shape, &snapshot.namespaces))
                };
                let is_near = !shape.needs_neighbour() && *present.entry(id).or_insert_with(is_present);
                traits.preferences.push(if is_near {
                    Preference::NearPresentPods
                } else {
                    Preference::BesideDaemons
                });
            }
        }
        let mut groups = merge(groups);
        let axes = Axes::new(snapshot, &groups);
        for group in &mut groups {
            let volumes =
                axes.drivers.iter().map(|d| group.traits.volumes.by_driver.get(d).map_or(0, |n| *n));
            group.size = axes.of(&group.shape.requests).map(|amount| amount.max(0)).chain(volumes).collect();
            group.size.extend(
                axes.has_devices.then(|| group.traits.devices.as_ref().map_or(0, |it| it.least_devices())),
            );
        }
        groups.sort_by(|a, b| b.size.cmp(&a.size));
        Self { axes, groups, refused, rules: rules.all, owned_rules, repelling, daemons, census }
    }
}

fn by_shape(snapshot: &Snapshot) -> (Vec<Group<'_>>, Vec<(&Arc<Pod>, String)>) {
    let (mut groups, mut refused) = (Vec::<Group>::new(), Vec::new());
    let mut known = FxHashMap::default();
    for pod in &snapshot.pending {
        let resolved = match &pod.shape.unsupported {
            Some(unsupported) => Err(unsupported.to_string()),
            None => snapshot.storage.resolve(pod).map_err(|problem| problem.to_string()),
        };
        let (mut resolved, needs) =
            match resolved.and_then(|volumes| Ok((volumes, snapshot.device_needs(pod)?))) {
                Ok(resolved) => resolved,
                Err(reason) => {
                    refused.push((pod, reason));
                    continue;
                }
            };
        resolved.attachments.sort();
        resolved.attachments.dedup();
        let disk_types = snapshot.disk_types_of(&resolved);
        let mut volumes = Volumes { topologies: resolved.topologies, by_driver: BTreeMap::new(), disk_types };
        resolved
            .attachments
            .into_iter()
            .for_each(|(driver, _)| *volumes.by_driver.entry(driver).or_default() += 1);
        let devices = (!needs.is_empty()).then(|| Rc::new(needs));
        let at = *known.entry((ptr::from_ref(&*pod.shape), volumes, devices)).or_insert_with_key(
            |(_, volumes, devices)| {
                let traits =
                    Traits { volumes: volumes.clone(), devices: devices.clone(), ..Traits::default() };
                groups.push(Group { pods: Vec::new(), shape: &pod.shape, size: Vec::new(), traits });
                groups.len() - 1
            },
        );
        groups[at].pods.push(pod);
    }
    (groups, refused)
}

/// Joins groups that differ only in ways that no rule notices, such as the pods of a StatefulSet.
fn merge(groups: Vec<Group<'_>>) -> Vec<Group<'_>> {
    let mut merged = Vec::<Group>::new();
    let mut known = FxHashMap::default();
    for group in groups {
        let PodShape {
            requests, node_selector, required_terms, tolerations, node_features, priority, ..
        } = group.shape;
        let key = (
            requests,
            node_selector,
            required_terms,
            tolerations,
            node_features,
            priority,
            group.traits.clone(),
        );
        let at = *known.entry(key).or_insert(merged.len());
        match merged.get_mut(at) {
            Some(first) => first.pods.extend(group.pods),
            None => merged.push(group),
        }
    }
    merged
}

impl<'a> Group<'a> {
    /// Its rules, required and preferred.
    pub fn owned(&self) -> impl Iterator<Item = RuleId> {
        let preferred = self.traits.preferences.iter().filter_map(|preference| match preference {
            Preference::Rule(id) => Some(*id),
            _ => None,
        });
        self.traits.required.iter().copied().chain(preferred)
    }

    fn read_rules(&mut self, rules: &mut Rules<'a>, options: &'a Options) {
        let (shape, Traits { required, preferences, .. }) = (self.shape, &mut self.traits);
        let respects = options.preference_policy == PreferencePolicy::Respect;
        let near: Vec<_> = shape.required_affinities().collect();
        required.extend(near.iter().map(|term| {
            rules.intern(Rule {
                counts_spare_pods: shape.is_spare(),
                ..Rule::affinity(Kind::Affinity, term, &near)
            })
        }));
        required.extend(rules.repelling(shape));
        required.extend(shape.host_ports.iter().map(|port| rules.intern(Rule::port(port))));
        if respects {
            for (kind, terms) in
                [(Kind::Affinity, &shape.affinities), (Kind::AntiAffinity, &shape.anti_affinities)]
            {
                let preferred = terms.iter().filter(|term| term.weight.is_some());
                let ids = preferred.map(|term| rules.intern(Rule::affinity(kind.clone(), term, &[term])));
                preferences.extend(ids.map(Preference::Rule));
            }
            preferences.extend(shape.preferred_terms.iter().map(|(_, term)| Preference::Node(term)));
        }
        let workload = shape.owner.as_ref().filter(|_| shape.takes_default_spreads());
        let spreads = if workload.is_some() { &options.default_spreads } else { &shape.spreads };
        for spread in spreads.iter().filter(|spread| spread.required || respects) {
            let id = rules.intern(Rule::spread(shape, spread, spreads, workload));
            if spread.required { required.push(id) } else { preferences.push(Preference::Rule(id)) }
        }
        preferences.push(Preference::AvoidSoftTaints);
    }
}

impl<'a> Axes<'a> {
    fn new(snapshot: &'a Snapshot, groups: &[Group<'a>]) -> Self {
        let mut resources = vec![resource::CPU, resource::MEMORY, resource::PODS];
        let shapes = groups.iter().map(|group| group.shape);
        for shape in shapes.chain(snapshot.daemon_sets.iter().map(|set| &*set.shape)) {
            for (name, _) in shape.requests.iter() {
                if !resources.contains(&name) {
                    resources.push(name);
                }
            }
        }
        let mut drivers: Vec<_> = groups.iter().flat_map(|g| g.traits.volumes.by_driver.keys()).collect();
        drivers.sort();
        drivers.dedup();
        Self {
            resources,
            drivers: drivers.into_iter().cloned().collect(),
            has_devices: groups.iter().any(|group| group.traits.devices.is_some()),
        }
    }

    pub fn len(&self) -> usize {
        self.resources.len() + self.drivers.len() + usize::from(self.has_devices)
    }

    /// The amounts on the resource axes.
    pub fn of(&self, resources: &Resources) -> impl Iterator<Item = i64> {
        self.resources.iter().map(|name| resources.get(name))
    }

    /// The amounts on the volume axes.
    pub fn slots(&self, slots: &VolumeSlots) -> impl Iterator<Item = i64> {
        self.drivers.iter().map(|driver| slots.get(driver).copied().unwrap_or(u32::MAX).into())
    }
}

pub(super) fn fits(need: &[i64], room: &[i64]) -> bool {
    need.iter().zip(room).all(|(need, room)| need <= room)
}

/// `base + count * size`, on each axis.
pub(super) fn plus(base: &[i64], size: &[i64], count: i64) -> Amounts {
    base.iter().zip(size).map(|(base, size)| base.saturating_add(size.saturating_mul(count))).collect()
}
