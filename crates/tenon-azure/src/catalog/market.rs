//! The live catalog: sizes, prices, quota and marks, and the loops that keep them fresh.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tenon_api::{Choice, names::SPOT};
use tenon_cloud::{CatalogCache, Listing, Presence};
use tenon_planner::{Catalog, InstanceType, Quota};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use tracing::warn;

use super::{
    Builder, Mark, Prices, Settings, Sku,
    quota::{self, Demand, Ledger},
    zones::ZoneFailures,
};
use crate::{
    arm::{Arm, ArmError},
    metrics::Metrics,
    options::{Cloud, Options},
};

pub(crate) struct Market {
    arm: Arc<Arm>,
    options: Arc<Options>,
    metrics: Metrics,
    changed: watch::Sender<()>,
    quota_stale: Notify,
    marked: Notify,
    state: Mutex<State>,
    ledger: Mutex<Ledger>,
}

struct State {
    sizes: CatalogCache<Sku>,
    /// `None` until the price list has been tried once.
    prices: Option<Prices>,
    /// The price list has failed every time, and the built-in table stands in.
    prices_are_guessed: bool,
    zones: ZoneFailures,
    quota_tried: bool,
    marks: Vec<(Mark, Instant)>,
    built: Vec<Built>,
}

struct Built {
    settings: Settings,
    unmarked: Catalog,
    marked: Option<Arc<Catalog>>,
    used: Instant,
}

/// A catalog that nothing has asked for in this long belongs to a class that has changed or gone.
const UNUSED: Duration = Duration::from_secs(600);

impl Market {
    pub fn new(arm: Arc<Arm>, options: Arc<Options>, metrics: Metrics, changed: watch::Sender<()>) -> Self {
        let sizes = CatalogCache::new(options.catalog_refresh);
        let state = State {
            sizes,
            prices: None,
            prices_are_guessed: false,
            zones: ZoneFailures::default(),
            quota_tried: false,
            marks: Vec::new(),
            built: Vec::new(),
        };
        let (quota_stale, marked) = Default::default();
        Self {
            arm,
            options,
            metrics,
            changed,
            quota_stale,
            marked,
            state: state.into(),
            ledger: Mutex::default(),
        }
    }

    pub fn catalog(&self, settings: &Settings) -> Option<Arc<Catalog>> {
        let State { sizes, prices, prices_are_guessed, quota_tried, marks, built, .. } =
            &mut *self.state.lock();
        let prices = prices.as_ref().filter(|_| *quota_tried && !sizes.is_empty())?;
        let now = Instant::now();
        let index = built.iter().position(|built| built.settings == *settings).unwrap_or_else(|| {
            built.retain(|built| now < built.used + UNUSED);
            let builder =
                Builder::new(settings, prices, &self.arm.scope.location, self.options.cloud != Cloud::China);
            let mut unmarked = builder.catalog(sizes.iter());
            unmarked.prices_are_guessed = *prices_are_guessed;
            built.push(Built { settings: settings.clone(), unmarked, marked: None, used: now });
            built.len() - 1
        });
        let Built { unmarked, marked, used, .. } = &mut built[index];
        *used = now;
        Some(
            marked
                .get_or_insert_with(|| unmarked.map(|size| apply(marks, sizes.get(&size.name), size)).into())
                .clone(),
        )
    }

    pub fn sku(&self, name: &str) -> Option<Sku> {
        self.state.lock().sizes.get(name).cloned()
    }

    pub fn presence(&self, name: &str) -> Presence {
        self.state.lock().sizes.presence(name)
    }

    pub fn avoid(&self, mark: Mark, lifetime: Duration) {
        let mut state = self.state.lock();
        let now = Instant::now();
        let dead_zone = state.zones.failed(&mark, lifetime, now);
        if let Some((mark, lifetime)) = &dead_zone {
            warn!(?mark, ?lifetime, "avoiding a zone in which several families have no capacity");
        }
        for (mark, lifetime) in dead_zone.into_iter().chain([(mark, lifetime)]) {
            state.marks.retain(|(old, _)| *old != mark);
            state.marks.push((mark, now + lifetime));
        }
        self.marks_changed(&mut state);
        self.marked.notify_one();
    }

    /// Azure has allocated a VM there.
    pub fn zone_served(&self, zone: &str) {
        let mut state = self.state.lock();
        state.zones.served(zone);
        let whole = Mark::whole_zone(zone);
        if state.marks.extract_if(.., |(mark, _)| *mark == whole).count() > 0 {
            self.marks_changed(&mut state);
        }
    }

    fn marks_changed(&self, state: &mut State) {
        state.built.iter_mut().for_each(|built| built.marked = None);
        self.metrics.marks.set(state.marks.len() as i64);
        self.changed.send_replace(());
    }

    pub fn quota(&self, planned: &[(&str, &Choice)]) -> Quota {
        let demands: Vec<_> =
            planned.iter().filter_map(|(claim, choice)| Some((*claim, self.demand(choice)?))).collect();
        self.ledger.lock().left(demands.into_iter())
    }

    fn demand(&self, choice: &Choice) -> Option<Demand> {
        let state = self.state.lock();
        let sku = state.sizes.get(&choice.instance_type)?;
        Some(Demand {
            quotas: quota::names(sku, choice.capacity_type == SPOT).into(),
            units: sku.vcpus.into(),
        })
    }

    /// Sets quota aside for a launch, or names the quota that has no room for it.
    pub fn reserve<'a>(&'a self, claim: &'a str, choice: &Choice) -> Result<Reservation<'a>, String> {
        if let Some(demand) = self.demand(choice) {
            self.ledger.lock().reserve(claim, demand)?;
        }
        Ok(Reservation { market: self, claim })
    }

    /// The claim has no VM, or no longer has one.
    pub fn vacated(&self, claim: &str) {
        self.ledger.lock().forget(claim);
        self.quota_stale.notify_one();
    }

    pub async fn run(&self) {
        tokio::join!(self.follow_sizes(), self.follow_prices(), self.follow_quota(), self.expire_marks());
    }

    async fn follow_sizes(&self) {
        let mut retry = self.options.poll_interval;
        loop {
            let listing = match list_sizes(&self.arm).await {
                Ok(sizes) => self.take_sizes(sizes),
                Err(error) => {
                    warn!(%error, "cannot list VM sizes; keeping the last listing");
                    "failed"
                }
            };
            self.metrics.refreshed("sizes", listing);
            // Nothing can launch before the first listing, so that one is retried sooner.
            let wait = if self.state.lock().sizes.is_empty() { retry } else { Duration::MAX };
            retry = (retry * 2).min(Duration::from_secs(60));
            tokio::time::sleep(wait.min(self.options.catalog_refresh)).await;
        }
    }

    fn take_sizes(&self, sizes: Vec<Sku>) -> &'static str {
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
        let Some(url) = self.options.prices() else { return self.take_prices(None) };
        loop {
            let fetched = Prices::fetch(&self.arm, url.clone()).await;
            let fetched = fetched
                .inspect_err(
                    |error| warn!(%error, "cannot read prices; keeping the last or the built-in ones"),
                )
                .ok();
            self.metrics.refreshed("prices", if fetched.is_some() { "ok" } else { "failed" });
            let wait = if fetched.is_some() { Duration::MAX } else { self.options.catalog_refresh };
            self.take_prices(fetched);
            tokio::time::sleep(wait.min(self.options.price_refresh)).await;
        }
    }

    fn take_prices(&self, fetched: Option<Prices>) {
        let mut state = self.state.lock();
        let is_guess = fetched.is_none() && self.options.prices().is_some();
        let prices = fetched.or_else(|| state.prices.is_none().then(Prices::builtin));
        if prices.is_some() && (prices != state.prices || is_guess != state.prices_are_guessed) {
            (state.prices, state.prices_are_guessed) = (prices, is_guess);
            state.built.clear();
            self.changed.send_replace(());
        }
    }

    async fn follow_quota(&self) {
        loop {
            let asked = Instant::now();
            let fetched = quota::fetch(&self.arm).await;
            let fetched = fetched
                .inspect_err(|error| warn!(%error, "cannot read vCPU quota; keeping the last figures"))
                .ok();
            self.metrics.refreshed("quota", if fetched.is_some() { "ok" } else { "failed" });
            let moved = fetched.is_some_and(|left| self.ledger.lock().report(left, asked));
            if !std::mem::replace(&mut self.state.lock().quota_tried, true) || moved {
                self.changed.send_replace(());
            }
            let least = self.options.poll_interval.min(self.options.quota_refresh);
            tokio::time::sleep(least).await;
            let _ =
                tokio::time::timeout(self.options.quota_refresh - least, self.quota_stale.notified()).await;
        }
    }

    async fn expire_marks(&self) {
        loop {
            let next = self.state.lock().marks.iter().map(|(_, until)| *until).min();
            match next {
                None => self.marked.notified().await,
                Some(at) if tokio::time::timeout_at(at, self.marked.notified()).await.is_err() => {
                    let mut state = self.state.lock();
                    state.marks.retain(|(_, until)| *until > at);
                    self.marks_changed(&mut state);
                }
                Some(_) => {}
            }
        }
    }
}

/// Copies only the sizes that a mark touches.
fn apply(marks: &[(Mark, Instant)], sku: Option<&Sku>, size: &Arc<InstanceType>) -> Arc<InstanceType> {
    let mut marked = size.clone();
    for (index, offering) in size.offerings.iter().enumerate().filter(|(_, offering)| offering.available) {
        if sku.is_some_and(|sku| marks.iter().any(|(mark, _)| mark.covers(sku, offering))) {
            Arc::make_mut(&mut marked).offerings[index].available = false;
        }
    }
    marked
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
pub(crate) struct Reservation<'a> {
    market: &'a Market,
    claim: &'a str,
}

impl Reservation<'_> {
    pub fn accepted(&self) {
        self.market.ledger.lock().accepted(self.claim, Instant::now());
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.market.ledger.lock().finished(self.claim, Instant::now());
    }
}
