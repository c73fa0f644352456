//! The provider's Prometheus metrics.

use std::time::Duration;

use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::Registry,
};

type Labels<const N: usize> = [(&'static str, String); N];

#[derive(Clone)]
pub(crate) struct Metrics {
    requests: Family<Labels<3>, Counter>,
    durations: Family<Labels<1>, Histogram, fn() -> Histogram>,
    refreshes: Family<Labels<2>, Counter>,
    refreshed_at: Family<Labels<1>, Gauge>,
    pub unavailable: Gauge,
}

impl Metrics {
    pub fn new(registry: &mut Registry) -> Self {
        let metrics = Self {
            requests: Family::default(),
            durations: Family::new_with_constructor(|| Histogram::new([0.05, 0.25, 1.0, 5.0, 30.0])),
            refreshes: Family::default(),
            refreshed_at: Family::default(),
            unavailable: Gauge::default(),
        };
        let Self { requests, durations, refreshes, refreshed_at, unavailable } = metrics.clone();
        registry.register("tenon_arm_requests", "Requests to Azure Resource Manager", requests);
        registry.register("tenon_arm_request_duration_seconds", "How long Azure took to answer", durations);
        registry.register("tenon_catalog_refreshes", "Attempts to read sizes, prices and quota", refreshes);
        registry.register(
            "tenon_catalog_refreshed_timestamp_seconds",
            "When each was last read in full",
            refreshed_at,
        );
        registry.register(
            "tenon_catalog_unavailable_marks",
            "Sets of offerings avoided after a refused launch",
            unavailable,
        );
        metrics
    }

    /// `status` is `None` when no answer came.
    pub fn request(&self, method: &str, resource: &str, status: Option<u16>, took: Duration) {
        let code = status.map_or("none".into(), |status| status.to_string());
        self.requests
            .get_or_create(&[("method", method.into()), ("resource", resource.into()), ("code", code)])
            .inc();
        self.durations.get_or_create(&[("method", method.into())]).observe(took.as_secs_f64());
    }

    pub fn refreshed(&self, source: &str, result: &str) {
        self.refreshes.get_or_create(&[("source", source.into()), ("result", result.into())]).inc();
        // Zero until the first success, so that an alert on its age fires then too.
        let gauge = self.refreshed_at.get_or_create(&[("source", source.into())]);
        if result == "ok" {
            gauge.set(tenon_runtime::now().as_second());
        }
    }
}
