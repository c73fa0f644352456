use fastrand::Rng;
use fixedbitset::FixedBitSet;

use super::*;

fn bins() -> Vec<Bin> {
    let of = |cpu: i64| [(2, 0.040), (4, 0.048), (8, 0.063)].map(|(ratio, rate)| (cpu, ratio, rate));
    let sizes = [2, 4, 8, 16, 32].into_iter().flat_map(of);
    let bin = |(cpu, ratio, rate)| Bin {
        room: vec![cpu * 1000 - 400, cpu * ratio * 1000 - 900],
        price: cpu as f64 * rate,
    };
    let mut bins: Vec<_> = sizes.map(bin).collect();
    bins.sort_by(|a, b| a.price.total_cmp(&b.price));
    bins
}

fn item(size: [i64; 2], count: u32) -> Item {
    let mut allowed = FixedBitSet::with_capacity(bins().len());
    allowed.insert_range(..);
    Item { size: size.into(), count, bins: allowed, roles: Vec::new() }
}

/// The least cost, by trying every subset of the pods as the first bin.
fn optimum(problem: &Problem) -> f64 {
    let pods: Vec<_> = problem.demand().iter().flat_map(|(item, n)| vec![(*item, 1); *n as usize]).collect();
    let alone = |set: usize| {
        let items: Vec<_> = (0..pods.len()).filter(|pod| set >> pod & 1 == 1).map(|pod| pods[pod]).collect();
        problem.cheapest(&items).map_or(f64::INFINITY, |bin| problem.prices[bin])
    };
    let alone: Vec<_> = (0..1 << pods.len()).map(alone).collect();
    let mut least = vec![0.0];
    for set in 1..alone.len() {
        let subsets =
            std::iter::successors(Some(set), |part| Some((part - 1) & set).filter(|part| *part > 0));
        least.push(subsets.map(|part| alone[part] + least[set ^ part]).fold(f64::INFINITY, f64::min));
    }
    least[alone.len() - 1]
}

#[test]
fn small_batches_come_within_two_percent_of_the_optimum() {
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let mut random = || {
            let cpu = [250, 500, 1000, 2000, 4000][rng.usize(..5)];
            item([cpu, cpu << rng.u8(..5)], rng.u32(1..4))
        };
        let problem = Problem::new(&bins(), (0..4).map(|_| random()).collect());
        let (cost, optimum) = (problem.cost(&pack(&problem, 5_000_000, 0)), optimum(&problem));
        assert!((optimum - 1e-9..optimum * 1.02).contains(&cost), "seed {seed}: {cost} against {optimum}");
    }
}

#[test]
fn every_item_is_packed_once_and_no_bin_overflows() {
    let mut rng = Rng::with_seed(1);
    for kinds in [3, 30, 600] {
        let items =
            (0..kinds).map(|_| item([rng.i64(0..9000), rng.i64(0..40_000)], rng.u32(1..3000 / kinds)));
        let problem = Problem::new(&bins(), items.collect());
        let mut packed = vec![0; problem.items.len()];
        for load in pack(&problem, 3_000_000, 0) {
            for (axis, room) in bins()[load.bin].room.iter().enumerate() {
                let used = load
                    .items
                    .iter()
                    .map(|(item, count)| problem.items[*item].size[axis] * i64::from(*count));
                assert!(used.sum::<i64>() <= *room);
            }
            load.items.iter().for_each(|(item, count)| packed[*item] += count);
        }
        assert_eq!(packed, problem.items.iter().map(|item| item.count).collect::<Vec<_>>());
    }
}
