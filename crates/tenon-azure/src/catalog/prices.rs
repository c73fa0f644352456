//! Linux prices in USD per hour, from the retail price list or the built-in table.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};
use tenon_api::Term;
use url::Url;

use crate::{
    arm::{Arm, ArmError},
    sizes,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Prices(HashMap<String, Price>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Price {
    on_demand: Option<f64>,
    spot: Option<f64>,
    /// Under a savings plan of that term.
    one_year: Option<f64>,
    three_years: Option<f64>,
}

/// Spot prices move, so the built-in table has none. This is a cautious share of the list price.
const ASSUMED_SPOT_SHARE: f64 = 0.4;
/// Far more pages than any region has; a list that never ends is an outage.
const MOST_PAGES: usize = 500;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Page {
    items: Vec<Box<serde_json::value::RawValue>>,
    next_page_link: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Item {
    arm_sku_name: String,
    retail_price: f64,
    product_name: String,
    sku_name: String,
    meter_name: String,
    savings_plan: Option<Vec<PlanRate>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PlanRate {
    term: String,
    retail_price: f64,
}

impl Prices {
    pub fn builtin() -> Self {
        let price = |list: Option<f64>| Price {
            on_demand: list,
            spot: list.map(|usd| usd * ASSUMED_SPOT_SHARE),
            ..Price::default()
        };
        Self(sizes::builtin().into_iter().map(|size| (size.name, price(size.price))).collect())
    }

    pub(crate) async fn fetch(arm: &Arm, url: Url) -> Result<Self, ArmError> {
        let get = |url: Url, has_answered| async move { arm.get_anonymously(&url, has_answered).await };
        Self::read(url, &arm.scope.location, get).await
    }

    /// `get` reads one page. It is told whether the host has answered before.
    pub(crate) async fn read<F>(
        mut url: Url,
        region: &str,
        get: impl Fn(Url, bool) -> F,
    ) -> Result<Self, ArmError>
    where
        F: Future<Output = Result<Page, ArmError>>,
    {
        let filter = format!(
            "priceType eq 'Consumption' and currencyCode eq 'USD' and serviceFamily eq 'Compute' \
             and serviceName eq 'Virtual Machines' and armRegionName eq '{region}'"
        );
        url.query_pairs_mut()
            .append_pair("api-version", "2023-01-01-preview")
            .append_pair("$filter", &filter);
        let mut prices = Self::default();
        for pages_read in 0..MOST_PAGES {
            let page = get(url.clone(), pages_read > 0).await?;
            page.items.iter().for_each(|item| prices.add(item.get()));
            match page.next_page_link.filter(|link| !link.is_empty()) {
                Some(link) => url = crate::arm::follow(&url, &link)?,
                None if prices.0.is_empty() => {
                    return Err(ArmError::Unanswered("the price list is empty".into()));
                }
                None => return Ok(prices),
            }
        }
        Err(ArmError::Unanswered("the price list does not end".into()))
    }

    fn add(&mut self, item: &str) {
        let Ok(item) = serde_json::from_str::<Item>(item) else { return };
        let unwanted = item.product_name.ends_with(" Windows") || item.meter_name.ends_with(" Low Priority");
        if unwanted || item.retail_price <= 0.0 {
            return;
        }
        let price = self.0.entry(item.arm_sku_name).or_default();
        let slot = if item.sku_name.ends_with(" Spot") { &mut price.spot } else { &mut price.on_demand };
        // A size recurs, dearer, under Cloud Services; that price only stands in for a missing one.
        if slot.is_none() || !item.product_name.replace(' ', "").contains("CloudServices") {
            *slot = Some(item.retail_price);
            for rate in item.savings_plan.iter().flatten().filter(|rate| rate.retail_price > 0.0) {
                match rate.term.as_str() {
                    "1 Year" => price.one_year = Some(rate.retail_price),
                    "3 Years" => price.three_years = Some(rate.retail_price),
                    _ => {}
                }
            }
        }
    }

    pub(crate) fn savings_plan_rates(&self, size: &str) -> BTreeMap<Term, f64> {
        let rates = self
            .0
            .get(size)
            .into_iter()
            .flat_map(|it| [(Term::P1Y, it.one_year), (Term::P3Y, it.three_years)]);
        rates.filter_map(|(term, rate)| Some((term, rate?))).collect()
    }

    pub fn get(&self, size: &str, spot: bool) -> Option<f64> {
        self.0.get(size).and_then(|price| if spot { price.spot } else { price.on_demand })
    }
}

/// A managed OS disk's East US list price per hour. Azure bills the next tier up in size.
pub(crate) fn managed_disk(gib: i32, premium: bool) -> f64 {
    const MONTHLY: [(i32, f64, f64); 7] = [
        (32, 5.28, 2.40),
        (64, 10.21, 4.80),
        (128, 19.71, 9.60),
        (256, 38.01, 19.20),
        (512, 73.22, 38.40),
        (1024, 135.17, 76.80),
        (2048, 259.05, 153.60),
    ];
    let (_, premium_ssd, standard_ssd) = MONTHLY.into_iter().find(|tier| gib <= tier.0).unwrap_or(MONTHLY[6]);
    (if premium { premium_ssd } else { standard_ssd }) / 730.0
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_linux_virtual_machine_meters_count_in_any_order() {
        let mut items = [
            ("Virtual Machines Dasv5 Series", "D4as v5", 0.172),
            ("Virtual Machines Dasv5 Series", "D4as v5 Spot", 0.03),
            ("Virtual Machines Dasv5 Series", "D4as v5 Low Priority", 0.02),
            ("Virtual Machines Dasv5 Series Windows", "D4as v5", 0.356),
            ("Dasv5 Series Cloud Services", "D4as v5", 0.356),
            ("Virtual Machines Dasv5 Series", "D4as v5", 0.0),
        ];
        for _ in 0..2 {
            let mut prices = Prices::default();
            prices.add(r#"{"armSkuName": null}"#);
            for (product, meter, usd) in items {
                let item = json!({"armSkuName": "S", "retailPrice": usd, "productName": product, "skuName": meter, "meterName": meter});
                prices.add(&item.to_string());
            }
            assert_eq!((prices.get("S", false), prices.get("S", true)), (Some(0.172), Some(0.03)));
            items.reverse();
        }
    }

    #[test]
    fn a_disk_is_billed_at_the_next_tier() {
        assert_eq!(managed_disk(65, true), managed_disk(128, true));
        assert!(managed_disk(129, true) > managed_disk(128, true));
    }
}
