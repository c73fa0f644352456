//! How long a pool's layout is likely to last, going by how fast its demand has lately changed, and what a move must
//! therefore save to pay for itself.

use std::collections::{BTreeMap, VecDeque};

use jiff::{SignedDuration, Timestamp};
use rustc_hash::FxHashSet;

use tenon_api::Resources;

use super::{Command, caps::policies, projection::Projection};
use crate::{Pool, Snapshot, bulk};

/// The default of a DisruptionPolicy's `evictionCost`, in USD. At this, a simulated day evicts each pod about once.
const EVICTION_COST: f64 = 0.003;
/// How long old and new nodes are both paid for, in hours.
const OVERLAP: f64 = 2.0 / 60.0;
const SAMPLE_INTERVAL: SignedDuration = SignedDuration::from_secs(10);
/// Demand has changed once it has moved by this share of the pool's capacity.
const SMALLEST_CHANGE: f64 = 0.02;
/// A layout is out of date once demand has moved by this share.
const OUTDATING_CHANGE: f64 = 0.1;
/// The rate of change is the highest over these periods, in minutes.
const WINDOWS: [i64; 3] = [5, 30, 360];
/// So many jumps in a period are no trend, and so many of its largest changes are left out of the rate.
const JUMPS: usize = 2;
/// One scale-up or scale-down shows in every sample for about this long, while its pods are created or deleted.
const JUMP_DURATION: SignedDuration = SignedDuration::from_secs(30);
/// A layout lasts at least this many times as long as demand has stood still.
const QUIET_FACTOR: f64 = 3.0;
/// Demand that changes more slowly than this, in minutes for a layout, is steady.
const STEADY: f64 = 24.0 * 60.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Trend {
    /// How long a new layout is likely to last. It is a power of two, so that it seldom changes.
    pub minutes: u32,
    pub direction: Direction,
    /// The least that a new node should hold, in CPUs as [`bulk`] counts them. Zero unless demand is growing.
    pub least_load: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    Growing,
    Shrinking,
    /// It grew, and the next step up is overdue.
    Wavering,
}

impl Trend {
    /// For how many layouts the two parts of a saving last: that from giving up room, and that from cheaper sizes.
    /// These were tuned on swinging loads in the simulator.
    fn lifetimes(self, buys: bool) -> (f64, f64) {
        match self.direction {
            // The room is not needed again until demand turns.
            Direction::Shrinking if !buys => (8.0, 8.0),
            // The room would be bought back at once.
            Direction::Growing => (0.0, 1.0),
            // The next step down would undo a replacement, and the next step up would need the room.
            Direction::Shrinking | Direction::Wavering => (0.1, 0.5),
        }
    }
}

/// What each pool's pods have requested lately. It is only a hint, and starts empty after a restart.
#[derive(Debug, Default)]
pub struct DemandHistory {
    sampled_at: Timestamp,
    pools: BTreeMap<String, PoolHistory>,
}

#[derive(Debug)]
struct PoolHistory {
    /// The demand at the last change.
    level: f64,
    /// When it was first observed.
    since: Timestamp,
    /// Each as a signed share of the pool's capacity. The newest is last.
    changes: VecDeque<(Timestamp, f64)>,
}

impl DemandHistory {
    pub fn observe(&mut self, snapshot: &Snapshot, now: Timestamp) {
        if now.duration_since(self.sampled_at) < SAMPLE_INTERVAL {
            return;
        }
        self.sampled_at = now;
        let mut earlier = std::mem::take(&mut self.pools);
        for (pool, nodes) in snapshot.nodes_by_pool() {
            // A pod that is moving is on its old node and on the replacement.
            let mut seen = FxHashSet::default();
            let pods =
                nodes.iter().flat_map(|node| node.movable_pods()).filter(|pod| pod.deleted_at.is_none());
            let demand: f64 =
                pods.filter(|pod| seen.insert(&pod.uid)).map(|pod| bulk(&pod.shape.requests)).sum();
            let capacity: f64 = nodes.iter().map(|node| bulk(&node.allocatable)).sum();
            let mut history = earlier.remove(pool).unwrap_or(PoolHistory {
                level: demand,
                since: now,
                changes: VecDeque::new(),
            });
            let change = (demand - history.level) / capacity.max(history.level).max(1.0);
            if change.abs() >= SMALLEST_CHANGE {
                history.level = demand;
                // A pool's first nodes come one by one, for pods that were all there before.
                if now.duration_since(history.since) > JUMP_DURATION {
                    history.changes.push_back((now, change));
                }
            }
            history
                .changes
                .retain(|(time, _)| now.duration_since(*time).as_mins() < WINDOWS[WINDOWS.len() - 1]);
            self.pools.insert(pool.to_owned(), history);
        }
    }

    /// `None` if the pool's demand is steady.
    pub fn trend(&self, pool: &str, now: Timestamp) -> Option<Trend> {
        let PoolHistory { level, since, changes } = self.pools.get(pool)?;
        let age = |time: &Timestamp| now.duration_since(*time).as_secs_f64() / 60.0;
        let rate = |window: i64| {
            let recent = changes.iter().filter(|(time, _)| age(time) < window as f64);
            let mut jumps: Vec<_> = recent.clone().map(|(time, _)| *time).collect();
            jumps.dedup_by(|later, first| later.duration_since(*first) <= JUMP_DURATION);
            if jumps.len() <= JUMPS {
                return 0.0;
            }
            let mut sizes: Vec<_> = recent.map(|(_, change)| change.abs()).collect();
            sizes.sort_by(|a, b| b.total_cmp(a));
            sizes.into_iter().skip(JUMPS).fold(0.0, |sum, size| sum + size)
                / age(since).clamp(1.0, window as f64)
        };
        let (changed_at, last) = changes.back()?;
        let by_rate = OUTDATING_CHANGE / WINDOWS.map(rate).into_iter().fold(0.0, f64::max);
        let minutes = by_rate.max(QUIET_FACTOR * age(changed_at));
        let direction = match () {
            () if *last < 0.0 => Direction::Shrinking,
            () if age(changed_at) < by_rate => Direction::Growing,
            () => Direction::Wavering,
        };
        (minutes < STEADY).then(|| Trend {
            minutes: 1 << minutes.max(1.0).log2().round() as u32,
            direction,
            // Smaller steps need more nodes and larger ones leave more unused. The sum is least near the square root.
            least_load: if direction == Direction::Growing { level.sqrt() as u32 } else { 0 },
        })
    }
}

/// The pool's trend and its `evictionCost`, unless a cost of zero tells Tenon to ignore the trend.
pub(crate) fn heeded(snapshot: &Snapshot, pool: &Pool) -> Option<(Trend, f64)> {
    let trend = pool.trend?;
    let set = policies(snapshot, &pool.object).filter_map(|policy| policy.spec.eviction_cost);
    Some((trend, set.reduce(f64::max).unwrap_or(EVICTION_COST))).filter(|(_, cost)| *cost > 0.0)
}

/// The USD an hour that a command must save to pay for its evictions and its overlap while its layout lasts.
pub(super) fn saving_to_pay_off(projection: &Projection, command: &Command) -> f64 {
    let snapshot = &projection.snapshot;
    let room = std::cell::LazyCell::new(|| price_of_room_given_up(projection, command));
    let of_pool = |(trend, each): (Trend, f64)| {
        let (of_room, of_rest) = trend.lifetimes(!command.replacements.is_empty());
        let cost = each * command.pods_moved() as f64 + OVERLAP * command.cost();
        let cost_an_hour = cost * 60.0 / f64::from(trend.minutes);
        // The saving at which `room * of_room + (saving - room) * of_rest` equals that.
        *room + (cost_an_hour - *room * of_room) / of_rest
    };
    let trends = command.nodes.iter().filter_map(|node| heeded(snapshot, snapshot.pool(node.pool()?)?));
    trends.map(of_pool).fold(0.0, f64::max)
}

/// In USD an hour, at the cheapest sizes.
fn price_of_room_given_up(projection: &Projection, command: &Command) -> f64 {
    let (mut old, mut new) = (Resources::default(), Resources::default());
    for node in &command.nodes {
        old += node.room().resources();
        old += &node.load();
    }
    for node in &command.replacements {
        new += &node.instance_type.allocatable;
        new -= &node.daemon_overhead;
    }
    (projection.lower_bound().of(&old) - projection.lower_bound().of(&new)).max(0.0)
}
