//! Families of the client library, declared with their label names.

use prometheus_client::{
    metrics::{counter::Counter, family::Family, histogram::Histogram},
    registry::{Metric, Registry},
};

/// Seconds, from a call that is answered at once to a drain that takes hours.
const BUCKETS: [f64; 19] = [
    0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 30.0, 45.0, 60.0, 120.0, 300.0, 600.0, 1800.0,
    3600.0, 14400.0,
];

type Labels = Vec<(&'static str, String)>;

/// A family with its label names, to which callers give the values in order.
pub struct Labelled<M, const N: usize> {
    names: [&'static str; N],
    family: Family<Labels, M>,
}

impl<M: Clone, const N: usize> Labelled<M, N> {
    pub fn with(&self, values: [&str; N]) -> M {
        self.family.get_or_create_owned(&self.names.into_iter().zip(values.map(str::to_owned)).collect())
    }
}

#[derive(Default)]
pub struct Builder(pub Registry);

impl Builder {
    pub fn add<M, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        names: [&'static str; N],
        new: fn() -> M,
    ) -> Labelled<M, N>
    where
        Family<Labels, M>: Metric,
    {
        let family = Family::new_with_constructor(new);
        self.0.register(name, help, family.clone());
        Labelled { names, family }
    }

    /// `name` gets the suffix `_total`.
    pub fn counter<const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        labels: [&'static str; N],
    ) -> Labelled<Counter, N> {
        self.add(name, help, labels, Counter::default)
    }

    pub fn histogram<const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        labels: [&'static str; N],
    ) -> Labelled<Histogram, N> {
        self.add(name, help, labels, || Histogram::new(BUCKETS))
    }
}
