//! What is to be packed, and into what.

use fixedbitset::FixedBitSet;

use super::TopologyRole;

/// Any number of each bin may be bought.
pub(crate) struct Bin {
    pub room: Vec<i64>,
    pub price: f64,
}

pub(crate) struct Item {
    pub size: Vec<i64>,
    pub count: u32,
    /// The bins that it may go in.
    pub bins: FixedBitSet,
    /// Limits on what shares a bin with it.
    pub roles: Vec<TopologyRole>,
}

/// One bin that is bought, and how many of each item it holds.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Load {
    pub bin: usize,
    pub items: Counts,
}

/// Items, each with a number above zero.
pub(super) type Counts = Vec<(usize, u32)>;

/// Amounts are scaled to whole numbers that `f32` holds exactly, so that the hot loops use vector
/// instructions. Sizes round up and rooms down, so what fits here fits in truth.
pub(crate) struct Problem {
    pub(super) axes: usize,
    pub(super) items: Vec<Item>,
    pub(super) prices: Vec<f64>,
    sizes: Vec<f32>,
    rooms: Vec<f32>,
}

const LARGEST_EXACT: i64 = 1 << f32::MANTISSA_DIGITS;
/// What a bin costs beyond its price, as a share of the cheapest, so that fewer bins win a near tie.
const SURCHARGE: f64 = 0.002;

impl Problem {
    /// `bins` are sorted by price.
    pub fn new(bins: &[Bin], items: Vec<Item>) -> Self {
        let axes = bins.first().map_or(0, |bin| bin.room.len());
        let units: Vec<_> = (0..axes)
            .map(|axis| {
                let common = items.iter().fold(0, |common, item| gcd(common, item.size[axis])).max(1);
                let largest = bins.iter().map(|bin| bin.room[axis] / common).max().unwrap_or(0);
                common.saturating_mul(largest / LARGEST_EXACT + 1)
            })
            .collect();
        let up = |(size, unit): (&i64, &i64)| (size / unit + i64::from(size % unit > 0)) as f32;
        let sizes = items.iter().flat_map(|item| item.size.iter().zip(&units).map(up)).collect();
        let rooms =
            bins.iter().flat_map(|bin| bin.room.iter().zip(&units).map(|(room, unit)| (room / unit) as f32));
        let surcharge =
            SURCHARGE * bins.iter().map(|bin| bin.price).find(|price| *price > 0.0).unwrap_or(1.0);
        let prices = bins.iter().map(|bin| bin.price.max(0.0) + surcharge).collect();
        let mut problem = Self { axes, items, prices, sizes, rooms: rooms.collect() };
        for item in 0..problem.items.len() {
            let too_small = |bin: &usize| !fits(problem.size(item), problem.room(*bin));
            let too_small: Vec<_> = problem.items[item].bins.ones().filter(too_small).collect();
            too_small.into_iter().for_each(|bin| problem.items[item].bins.remove(bin));
        }
        problem
    }

    pub(super) fn size(&self, item: usize) -> &[f32] {
        &self.sizes[item * self.axes..][..self.axes]
    }

    pub(super) fn room(&self, bin: usize) -> &[f32] {
        &self.rooms[bin * self.axes..][..self.axes]
    }

    /// All the items that have a bin.
    pub(super) fn demand(&self) -> Counts {
        let packable =
            self.items.iter().enumerate().filter(|(_, item)| item.count > 0 && !item.bins.is_clear());
        packable.map(|(at, item)| (at, item.count)).collect()
    }

    pub(super) fn cost(&self, loads: &[Load]) -> f64 {
        loads.iter().map(|load| self.prices[load.bin]).sum()
    }

    /// Value for each dollar.
    pub(super) fn efficiency(&self, load: &Load, value: &[f64]) -> f64 {
        total_value(&load.items, value) / self.prices[load.bin]
    }

    /// The cheapest bin with room for all the items, that they may all go in. Topology roles are not looked
    /// at.
    pub(super) fn cheapest(&self, items: &[(usize, u32)]) -> Option<usize> {
        let total = |axis| items.iter().map(|(item, n)| self.size(*item)[axis] * *n as f32).sum::<f32>();
        let need: Vec<_> = (0..self.axes).map(total).collect();
        let mut roomy = self.items[items.first()?.0].bins.ones().filter(|bin| fits(&need, self.room(*bin)));
        roomy.find(|bin| items.iter().all(|(item, _)| self.items[*item].bins.contains(*bin)))
    }
}

pub(super) fn total_value(items: &[(usize, u32)], value: &[f64]) -> f64 {
    items.iter().map(|(item, count)| value[*item] * f64::from(*count)).sum()
}

fn fits(need: &[f32], room: &[f32]) -> bool {
    need.iter().zip(room).all(|(need, room)| need <= room)
}

fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
