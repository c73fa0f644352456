//! A region's retail prices for the commands that have no credentials, with a cache on disk.

use std::{path::PathBuf, time::Duration};

use bytes::Bytes;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use url::Url;

use crate::{
    arm::{ArmError, transport},
    catalog::Prices,
};

pub const PUBLIC_ENDPOINT: &str = "https://prices.azure.com/api/retail/prices";
/// List prices change about once a month, and spot prices little more often.
const FRESH_FOR: SignedDuration = SignedDuration::from_hours(24);
const PAGE_TIMEOUT: Duration = Duration::from_secs(60);
const TRIES: u64 = 3;

#[derive(Clone, Debug)]
pub struct RetailSource {
    pub endpoint: Url,
    pub ca_bundle: Option<PathBuf>,
    /// The folder for the copies.
    pub cache: PathBuf,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RetailPrices {
    pub read_at: Timestamp,
    endpoint: String,
    pub prices: Prices,
    /// Why an old copy stands in, or why no copy could be kept.
    #[serde(skip)]
    pub problem: Option<String>,
}

impl RetailSource {
    /// `region` must be a valid label value, since it becomes part of a file name and of a query.
    pub fn prices(&self, region: &str, now: Timestamp) -> Result<RetailPrices, String> {
        if !tenon_api::validation::is_label_value(region) {
            return Err(format!("{region:?} is not a region"));
        }
        let path = self.cache.join(format!("{region}.json"));
        let cached =
            std::fs::read(&path).ok().and_then(|bytes| serde_json::from_slice::<RetailPrices>(&bytes).ok());
        let cached = cached.filter(|copy| copy.endpoint == self.endpoint.as_str());
        if let Some(fresh) = cached.as_ref().filter(|copy| now.duration_since(copy.read_at).abs() < FRESH_FOR)
        {
            return Ok(fresh.clone());
        }
        match self
            .fetch(region)
            .map_err(|cause| format!("cannot read the retail prices of {region}: {cause}"))
        {
            Ok(prices) => {
                let mut found =
                    RetailPrices { read_at: now, endpoint: self.endpoint.to_string(), prices, problem: None };
                // A copy that is cut short does not parse, and is then fetched again.
                let saved = std::fs::create_dir_all(&self.cache)
                    .and_then(|()| std::fs::write(&path, serde_json::to_vec(&found)?));
                found.problem =
                    saved.err().map(|error| format!("cannot keep the prices in {}: {error}", path.display()));
                Ok(found)
            }
            Err(cause) => {
                cached.map(|copy| RetailPrices { problem: Some(cause.clone()), ..copy }).ok_or(cause)
            }
        }
    }

    /// On a thread of its own, since the caller may or may not be inside a runtime.
    fn fetch(&self, region: &str) -> Result<Prices, String> {
        let fetch = || {
            let network = transport::network_to(&self.endpoint, self.ca_bundle.as_ref())
                .map_err(|it| it.to_string())?;
            let network = &*network;
            let get = |url: Url, _| async move {
                let mut tries = 0;
                loop {
                    let request = http::Request::get(url.as_str()).body(Bytes::new());
                    let reply = transport::exchange(network, request, PAGE_TIMEOUT)
                        .await
                        .map_err(ArmError::Unanswered)?;
                    tries += 1;
                    match reply.status().as_u16() {
                        200 => {
                            return serde_json::from_slice(reply.body())
                                .map_err(|it| ArmError::Unanswered(it.to_string()));
                        }
                        429 if tries < TRIES => tokio::time::sleep(Duration::from_secs(10 * tries)).await,
                        _ => return Err(ArmError::Unanswered(format!("the answer was {}", reply.status()))),
                    }
                }
            };
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .map_err(|it| it.to_string())?;
            runtime.block_on(Prices::read(self.endpoint.clone(), region, get)).map_err(|it| it.to_string())
        };
        std::thread::scope(|scope| scope.spawn(fetch).join())
            .unwrap_or_else(|_| Err("the request panicked".to_owned()))
    }
}
