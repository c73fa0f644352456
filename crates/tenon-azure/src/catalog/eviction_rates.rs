//! The spot eviction rates that Azure publishes in Resource Graph.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;

use crate::arm::{Arm, ArmError};

/// A page has 1,000 rows, and a region about as many sizes.
const MOST_PAGES: usize = 10;

#[derive(Deserialize)]
struct Page {
    data: Vec<Row>,
    #[serde(rename = "$skipToken")]
    skip_token: Option<String>,
}

#[derive(Deserialize)]
struct Row {
    size: Option<String>,
    band: Option<String>,
}

/// By size in lower case, as a share of one.
pub(super) async fn fetch(arm: &Arm) -> Result<BTreeMap<String, f64>, ArmError> {
    // JSON's string is one in the query language too. Without the ID, the rows would not be paged.
    let query = format!(
        "SpotResources | where type =~ 'microsoft.compute/skuspotevictionrate/location' and location =~ {} \
         | project id, size = tostring(sku.name), band = tostring(properties.evictionRate)",
        json!(arm.scope.location)
    );
    let (mut rates, mut body) = (BTreeMap::new(), json!({"query": query}));
    for _ in 0..MOST_PAGES {
        let page: Page = arm.query("/providers/Microsoft.ResourceGraph/resources", &body).await?;
        rates.extend(
            page.data.into_iter().filter_map(|row| Some((row.size?.to_lowercase(), rate(&row.band?)?))),
        );
        let Some(token) = page.skip_token else { break };
        body["options"] = json!({"$skipToken": token});
    }
    Ok(rates)
}

/// The middle of a band such as `5-10`. The open one, `20+`, is taken to be half as much again.
fn rate(band: &str) -> Option<f64> {
    let percent = |text: &str| text.trim().parse::<u8>().ok().map(f64::from);
    match band.split_once('-') {
        Some((least, most)) => Some((percent(least)? + percent(most)?) / 200.0),
        None => Some(percent(band.strip_suffix('+')?)? * 0.015),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_band_is_read_as_its_middle() {
        let rates = ["0-5", "15-20", "20+", "", "NaN-1"].map(super::rate);
        assert_eq!(rates, [Some(0.025), Some(0.175), Some(0.3), None, None]);
    }
}
