//! The live catalog: sizes, prices, quota and unavailable offerings, and the loops that keep them fresh.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tenon_api::{Avoided, Backoff, Choice, CloudStatus, Offerings, names::SPOT, time};
use tenon_cloud::{CatalogCache, Listing, Presence};
use tenon_planner::{Catalog, Quota};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use tracing::warn;

use super::{
    Builder, CatalogInputs, Prices, Sku, UnavailableOfferings, avoidance, eviction_rates,
    quota::{self, Demand, QuotaUsage},
    zones::ZoneFailures,
};
use crate::{
    arm::{Arm, ArmError},
    metrics::Metrics,
    options::{AzureCloud, Options},
};

pub(crate) struct LiveCatalog {
    arm: Arc<Arm>,
    options: Arc<Options>,
    metrics: Metrics,
    changed: watch::Sender<()>,
    /// Wakes `follow_quota` early.
    quota_stale: Notify,
    /// Wakes `expire_unavailable`, since the next expiry may now be sooner.
    avoided_changed: Notify,
    state: Mutex<State>,
    quota: Mutex<QuotaUsage>,
}

struct State {
    sizes: CatalogCache<Sku>,
    /// `None` until the price list has been tried once.
    prices: Option<Prices>,
    /// The price list has failed every time, and the built-in table stands in.
    prices_are_guessed: bool,
    zones: ZoneFailures,
    eviction_rates: Arc<BTreeMap<String, f64>>,
    quota_tried: bool,
    status: Arc<CloudStatus>,
    built: Vec<Built>,
}

/// The catalog of the classes that have these inputs.
struct Built {
    inputs: CatalogInputs,
    /// Before the avoided offerings are taken out.
    listed: Catalog,
    /// After they are. `None` when that must be done again.
    current: Option<Arc<Catalog>>,
    used: Instant,
}

/// A catalog that nothing has asked for in this long belongs to a class that has changed or gone.
const UNUSED_CATALOG_LIFETIME: Duration = Duration::from_secs(600);
/// Nothing can launch before the first listing of sizes, so that one is retried sooner than a refresh.
const LONGEST_FIRST_LISTING_RETRY: Duration = Duration::from_secs(60);

impl LiveCatalog {
    pub fn new(arm: Arc<Arm>, options: Arc<Options>, metrics: Metrics, changed: watch::Sender<()>) -> Self {
        let sizes = CatalogCache::new(options.catalog_refresh);
        let state = State {
            sizes,
            prices: None,
            prices_are_guessed: false,
            zones: ZoneFailures::default(),
            eviction_rates: Arc::default(),
            quota_tried: false,
            status: Arc::default(),
            built: Vec::new(),
        };
        let (quota_stale, avoided_changed) = Default::default();
        Self {
            arm,
            options,
            metrics,
            changed,
            quota_stale,
            avoided_changed,
            state: state.into(),
            quota: Mutex::default(),
        }
    }

    /// `None` until sizes are listed, and prices and quota have each been tried once.
    pub fn for_class(&self, inputs: &CatalogInputs) -> Option<Arc<Catalog>> {
        let State { sizes, prices, prices_are_guessed, quota_tried, status, eviction_rates, built, .. } =
            &mut *self.state.lock();
        let prices = prices.as_ref().filter(|_| *quota_tried && !sizes.is_empty())?;
        let now = Instant::now();
        let index = built.iter().position(|built| built.inputs == *inputs).unwrap_or_else(|| {
            built.retain(|built| now < built.used + UNUSED_CATALOG_LIFETIME);
            let builder = Builder::new(
                inputs,
                prices,
                &self.arm.scope.location,
                self.options.cloud != AzureCloud::China,
            );
            let mut listed = builder.catalog(sizes.iter());
            listed.prices_are_guessed = *prices_are_guessed;
            listed.spot_eviction_rates = eviction_rates.clone();
            built.push(Built { inputs: inputs.clone(), listed, current: None, used: now });
            built.len() - 1
        });
        let Built { listed, current, used, .. } = &mut built[index];
        *used = now;
        Some(current.get_or_insert_with(|| listed.without_avoided(status).into()).clone())
    }

    pub fn sku(&self, name: &str) -> Option<Sku> {
        self.state.lock().sizes.get(name).cloned()
    }

    pub fn presence(&self, name: &str) -> Presence {
        self.state.lock().sizes.presence(name)
    }

    pub fn status(&self) -> Arc<CloudStatus> {
        self.state.lock().status.clone()
    }

    /// `cause` is a reason and a message.
    pub fn avoid(&self, offerings: UnavailableOfferings, lifetime: Duration, cause: (&str, &str)) {
        let mut state = self.state.lock();
        let dead_zone = state.zones.failed(&offerings, lifetime, Instant::now());
        if let Some((offerings, lifetime)) = &dead_zone {
            warn!(?offerings, ?lifetime, "avoiding a zone in which several families have no capacity");
        }
        let dead_zone =
            dead_zone.map(|it| (it, (Avoided::ZONE_OUTAGE, "several families have no capacity there")));
        for ((offerings, lifetime), cause) in dead_zone.into_iter().chain([((offerings, lifetime), cause)]) {
            if let Some(offerings) = offerings.among(state.sizes.iter().map(|(sku, _)| sku)) {
                let until = time::after(tenon_runtime::now(), lifetime);
                avoidance::add(Arc::make_mut(&mut state.status), offerings, cause, until);
            }
        }
        self.unavailable_changed(&mut state);
    }

    /// Azure has allocated a VM in the zone, so the zone as a whole is no longer avoided.
    pub fn zone_has_capacity(&self, zone: &str) {
        let mut state = self.state.lock();
        state.zones.allocated(zone);
        let whole = Offerings { zone: Some(zone.to_owned()), ..Offerings::default() };
        if state.status.avoided.iter().any(|it| it.offerings == whole) {
            Arc::make_mut(&mut state.status).avoided.retain(|it| it.offerings != whole);
            self.unavailable_changed(&mut state);
        }
    }

    pub fn restore(&self, earlier: &CloudStatus) {
        let mut state = self.state.lock();
        let status = Arc::make_mut(&mut state.status);
        status.avoided.extend(earlier.avoided.iter().filter(|it| it.until > tenon_runtime::now()).cloned());
        status.spot_evictions.clone_from(&earlier.spot_evictions);
        if status.quotas.is_empty() {
            status.quotas.clone_from(&earlier.quotas);
        }
        if status.price_source.is_none() {
            (status.price_source, status.prices_read_at) =
                (earlier.price_source.clone(), earlier.prices_read_at);
        }
        self.unavailable_changed(&mut state);
    }

    pub fn spot_evicted(&self, choice: &Choice) {
        let mut state = self.state.lock();
        if avoidance::add_eviction(Arc::make_mut(&mut state.status), choice, tenon_runtime::now()) {
            self.unavailable_changed(&mut state);
        }
    }

    pub fn retry(&self) {
        let mut state = self.state.lock();
        Arc::make_mut(&mut state.status).avoided.clear();
        state.zones = ZoneFailures::default();
        self.unavailable_changed(&mut state);
        self.quota_stale.notify_one();
    }

    fn unavailable_changed(&self, state: &mut State) {
        state.built.iter_mut().for_each(|built| built.current = None);
        self.metrics.unavailable.set(state.status.avoided.len() as i64);
        self.changed.send_replace(());
        self.avoided_changed.notify_one();
    }

    fn refreshed(&self, source: &str, result: &str) {
        self.metrics.refreshed(source, result);
        let mut state = self.state.lock();
        let failing = &mut Arc::make_mut(&mut state.status).failing_reads;
        failing.retain(|other| other != source);
        failing.extend((result != "ok").then(|| source.to_owned()));
        failing.sort();
    }

    pub fn quota(&self, planned: &[(&str, &Choice)]) -> Quota {
        let demands: Vec<_> =
            planned.iter().filter_map(|(claim, choice)| Some((*claim, self.demand(choice)?))).collect();
        self.quota.lock().left(demands.into_iter())
    }

    fn demand(&self, choice: &Choice) -> Option<Demand> {
        let state = self.state.lock();
        let sku = state.sizes.get(&choice.instance_type)?;
        Some(Demand {
            quotas: quota::names(sku, choice.capacity_type == SPOT).into(),
            units: sku.vcpus.into(),
        })
    }

    /// Sets quota aside for a launch, or says which quota has no room for it.
    pub fn hold_quota<'a>(&'a self, claim: &'a str, choice: &Choice) -> Result<QuotaHold<'a>, String> {
        if let Some(demand) = self.demand(choice) {
            let units = demand.units;
            let held = self.quota.lock().hold(claim, demand);
            held.map_err(|(name, left)| {
                format!("{}, and {choice} needs {units}", self.status().describe_quota(&name, left))
            })?;
        }
        Ok(QuotaHold { catalog: self, claim })
    }

    /// Stops counting the claim's launch, since it has no VM now, and reads the quota again soon.
    pub fn free_quota(&self, claim: &str) {
        self.quota.lock().forget(claim);
        self.read_quota_soon();
    }

    pub fn read_quota_soon(&self) {
        self.quota_stale.notify_one();
    }

    pub async fn run(&self) {
        tokio::join!(
            self.follow_sizes(),
            self.follow_prices(),
            self.follow_eviction_rates(),
            self.follow_quota(),
            self.expire_unavailable()
        );
    }

    async fn follow_sizes(&self) {
        let backoff = Backoff::new(self.options.poll_interval, LONGEST_FIRST_LISTING_RETRY);
        let mut retries = 0_u32;
        loop {
            let listing = match list_sizes(&self.arm).await {
                Ok(sizes) => self.record_sizes(sizes),
                Err(error) => {
                    warn!(%error, "cannot list VM sizes; keeping the last listing");
                    "failed"
                }
            };
            self.refreshed("sizes", listing);
            let mut wait = self.options.catalog_refresh;
            if self.state.lock().sizes.is_empty() {
                wait = wait.min(backoff.jittered(retries, fastrand::f64()));
                retries = retries.saturating_add(1);
            }
            tokio::time::sleep(wait).await;
        }
    }

    fn record_sizes(&self, sizes: Vec<Sku>) -> &'static str {
        let mut state = self.state.lock();
        let (listing, changed) =
            state.sizes.observe(sizes.into_iter().map(|sku| (sku.name.clone(), sku)), Instant::now());
        if changed {
            state.built.clear();
        }
        // Even an unchanged listing moves a missing size towards being gone.
        self.changed.send_replace(());
        match listing {
            Listing::Trusted => "ok",
            Listing::Empty => {
                warn!("Azure listed no VM sizes; keeping the last listing");
                "empty"
            }
            Listing::Distrusted { lost, of } => {
                warn!(lost, of, "the listing of VM sizes lost too many at once to be believed; keeping them");
                "distrusted"
            }
        }
    }

    async fn follow_prices(&self) {
        let Some(url) = self.options.prices() else { return self.record_prices(None) };
        loop {
            let fetched = Prices::fetch(&self.arm, url.clone()).await;
            let fetched = fetched
                .inspect_err(
                    |error| warn!(%error, "cannot read prices; keeping the last or the built-in ones"),
                )
                .ok();
            self.refreshed("prices", if fetched.is_some() { "ok" } else { "failed" });
            let Options { price_refresh, catalog_refresh, .. } = *self.options;
            let wait = if fetched.is_some() { price_refresh } else { price_refresh.min(catalog_refresh) };
            self.record_prices(fetched);
            tokio::time::sleep(wait).await;
        }
    }

    fn record_prices(&self, fetched: Option<Prices>) {
        let mut state = self.state.lock();
        let is_guess = fetched.is_none() && self.options.prices().is_some();
        if fetched.is_some() || state.prices.is_none() {
            // To the hour, so that a short --price-refresh does not make an idle cluster write.
            let hour = tenon_runtime::now().as_second() / 3600 * 3600;
            let source = if fetched.is_some() {
                "Azure's retail price list"
            } else {
                "the built-in table for East US"
            };
            let status = Arc::make_mut(&mut state.status);
            status.price_source = Some(source.to_owned());
            status.prices_read_at = jiff::Timestamp::from_second(hour).ok().filter(|_| fetched.is_some());
        }
        let prices = fetched.or_else(|| state.prices.is_none().then(Prices::builtin));
        if prices.is_some() && (prices != state.prices || is_guess != state.prices_are_guessed) {
            (state.prices, state.prices_are_guessed) = (prices, is_guess);
            state.built.clear();
            self.changed.send_replace(());
        }
    }

    /// Not every identity or cloud may read them, and Tenon does well without.
    async fn follow_eviction_rates(&self) {
        loop {
            match eviction_rates::fetch(&self.arm).await {
                Ok(rates) if rates != *self.state.lock().eviction_rates => {
                    let mut state = self.state.lock();
                    state.eviction_rates = Arc::new(rates);
                    state.built.clear();
                    self.changed.send_replace(());
                }
                Ok(_) => {}
                Err(error) => tracing::info!(%error, "cannot read the published spot eviction rates"),
            }
            tokio::time::sleep(self.options.price_refresh).await;
        }
    }

    async fn follow_quota(&self) {
        loop {
            let asked = Instant::now();
            let fetched = quota::fetch(&self.arm).await;
            let fetched = fetched
                .inspect_err(|error| warn!(%error, "cannot read vCPU quota; keeping the last figures"))
                .ok();
            self.refreshed("quota", if fetched.is_some() { "ok" } else { "failed" });
            let moved = fetched.is_some_and(|quotas| {
                let left = tenon_planner::quota_left(&quotas);
                Arc::make_mut(&mut self.state.lock().status).quotas = quotas;
                self.quota.lock().report(left, asked)
            });
            if !std::mem::replace(&mut self.state.lock().quota_tried, true) || moved {
                self.changed.send_replace(());
            }
            let least = self.options.poll_interval.min(self.options.quota_refresh);
            tokio::time::sleep(least).await;
            let _ =
                tokio::time::timeout(self.options.quota_refresh - least, self.quota_stale.notified()).await;
        }
    }

    async fn expire_unavailable(&self) {
        loop {
            let Some(wait) = avoidance::until_first_expiry(&self.status(), tenon_runtime::now()) else {
                self.avoided_changed.notified().await;
                continue;
            };
            if tokio::time::timeout(wait, self.avoided_changed.notified()).await.is_err() {
                let mut state = self.state.lock();
                Arc::make_mut(&mut state.status).avoided.retain(|it| it.until > tenon_runtime::now());
                self.unavailable_changed(&mut state);
            }
        }
    }
}

pub(crate) async fn list_sizes(arm: &Arm) -> Result<Vec<Sku>, ArmError> {
    let location = &arm.scope.location;
    let mut sizes = Vec::new();
    arm.each(&arm.scope.compute(&format!("skus?$filter=location eq '{location}'")), &mut |item| {
        sizes.extend(Sku::parse(item, location));
        Ok(())
    })
    .await?;
    Ok(sizes)
}

/// Quota set aside for one launch, until it ends or is dropped.
pub(crate) struct QuotaHold<'a> {
    catalog: &'a LiveCatalog,
    claim: &'a str,
}

impl QuotaHold<'_> {
    pub fn accepted(&self) {
        self.catalog.quota.lock().accepted(self.claim, Instant::now());
    }
}

impl Drop for QuotaHold<'_> {
    fn drop(&mut self) {
        self.catalog.quota.lock().finished(self.claim, Instant::now());
    }
}
