//! `tenon commitments import`: from Azure's listings of reservations and savings plans to Commitment objects.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{anyhow, bail, ensure};
use jiff::{Timestamp, civil::Date, tz::TimeZone};
use serde_json::{Value, json};
use tenon_api::{Commitment, CommitmentSpec, ReservedInstances, SavingsPlan, Term, text};
use tenon_report::input;

pub struct Import {
    /// Reservations of other regions are left out. It may be unset if there is only one.
    pub region: Option<String>,
    /// The part of each that the cluster may use, from 0 to 1.
    pub share: f64,
    pub now: Timestamp,
}

/// Why an entry gives no Commitment.
enum Refusal {
    Skipped(String),
    /// A field is missing or has another type.
    Unreadable(&'static str),
}

/// REST answers have most fields under `properties`. The Azure CLI hoists them.
fn field<'a>(entry: &'a Value, name: &str) -> &'a Value {
    entry["properties"].get(name).unwrap_or(&entry[name])
}

fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.parse().ok())
}

impl Import {
    /// The objects as YAML. `warn` is told of each entry that is left out.
    pub fn run(&self, paths: &[PathBuf], warn: impl Fn(String)) -> anyhow::Result<String> {
        let (mut found, mut regions) = (BTreeMap::new(), std::collections::BTreeSet::new());
        input::read(paths, &mut |document, origin| {
            if document["nextLink"].as_str().is_some_and(|link| !link.is_empty()) {
                warn(format!("{}: the listing has another page, at its nextLink", origin.locate(&[])));
            }
            for entry in document["value"].as_array().map_or(std::slice::from_ref(&document), Vec::as_slice) {
                let title =
                    field(entry, "displayName").as_str().or(entry["name"].as_str()).unwrap_or("an entry");
                match self.convert(entry) {
                    Ok(spec) => {
                        regions.extend(spec.reserved_instances.as_ref().and(region_of(entry)));
                        let commitment = Commitment::new(&name_of(title, entry), spec);
                        if let Some(problem) = commitment.problem() {
                            bail!("{}: {title}: {problem}", origin.locate(&[]));
                        }
                        found.insert(commitment.name().to_owned(), commitment);
                    }
                    Err(Refusal::Skipped(why)) => warn(format!("skipped {title}: {why}")),
                    Err(Refusal::Unreadable(field)) => bail!(
                        "{}: {title}: cannot read {field}; expected Azure's listing of reservations or of savings plans",
                        origin.locate(&[])
                    ),
                }
            }
            Ok(())
        })?;
        ensure!(
            regions.len() < 2,
            "the reservations are in {}; name the cluster's region with --location",
            text::list(&regions, 5)
        );
        ensure!(
            !found.is_empty(),
            "found no commitment for VMs that is in force. Azure's listings are empty for an identity that may not read them"
        );
        let documents = found.into_values().map(|it| {
            Ok(format!("---\n{}", serde_saphyr::to_string(&json!(it)).map_err(|error| anyhow!("{error}"))?))
        });
        documents.collect()
    }

    fn convert(&self, entry: &Value) -> Result<CommitmentSpec, Refusal> {
        use Refusal::{Skipped, Unreadable};
        let text = |name| field(entry, name).as_str();
        let sku = entry["sku"]["name"].as_str().or(text("skuName")).ok_or(Unreadable("sku.name"))?;
        if let Some(state) =
            text("provisioningState").filter(|state| !state.eq_ignore_ascii_case("Succeeded"))
        {
            return Err(Skipped(format!("its state is {state}")));
        }
        let expires = match (text("expiryDateTime"), text("expiryDate")) {
            (Some(time), _) => Some(time.parse::<Timestamp>().map_err(|_| Unreadable("expiryDateTime"))?),
            (None, Some(day)) => {
                let start = day.parse::<Date>().and_then(|day| day.to_zoned(TimeZone::UTC));
                Some(start.map_err(|_| Unreadable("expiryDate"))?.timestamp())
            }
            (None, None) => None,
        };
        if let Some(end) = expires.filter(|end| *end <= self.now) {
            return Err(Skipped(format!("it expired at {end}")));
        }
        let expires = expires.and_then(|end| Timestamp::from_second(end.as_second()).ok());
        let commitment = field(entry, "commitment");
        if commitment.is_object() {
            let (currency, term) =
                (commitment["currencyCode"].as_str().unwrap_or("USD"), text("term").unwrap_or_default());
            let term = match term {
                _ if !sku.eq_ignore_ascii_case("Compute_Savings_Plan") => {
                    return Err(Skipped(format!("it is a {sku}")));
                }
                _ if currency != "USD" => {
                    return Err(Skipped(format!("it is in {currency}; write its Commitment in USD")));
                }
                "P1Y" => Term::P1Y,
                "P3Y" => Term::P3Y,
                other => {
                    return Err(Skipped(format!(
                        "Azure publishes no rates for the term {other:?}; write its Commitment with discountPercent"
                    )));
                }
            };
            let amount = number(&commitment["amount"]).ok_or(Unreadable("commitment.amount"))?;
            let plan = SavingsPlan {
                hourly_amount: (amount * self.share * 1e4).round() / 1e4,
                term: Some(term),
                discount_percent: None,
            };
            return Ok(CommitmentSpec { savings_plan: Some(plan), expires, reserved_instances: None });
        }
        match (text("reservedResourceType"), region_of(entry).zip(self.region.as_ref())) {
            (Some(kind), _) if kind != "VirtualMachines" => return Err(Skipped(format!("it is for {kind}"))),
            (_, Some((own, wanted))) if own != *wanted => return Err(Skipped(format!("it is in {own}"))),
            _ => {}
        }
        let quantity = number(field(entry, "quantity")).ok_or(Unreadable("quantity"))?;
        let reserved = ReservedInstances {
            size: sku.to_owned(),
            count: (quantity * self.share + 1e-9).floor() as i32,
            size_flexibility: Some(
                !text("instanceFlexibility").is_some_and(|it| it.eq_ignore_ascii_case("Off")),
            ),
            hourly_amount: None,
        };
        Ok(CommitmentSpec { reserved_instances: Some(reserved), expires, savings_plan: None })
    }
}

fn region_of(entry: &Value) -> Option<String> {
    Some(entry["location"].as_str()?.replace(' ', "").to_lowercase())
}

/// Display names repeat, so the start of the entry's own ID is added. The same entry always gets the same name.
fn name_of(title: &str, entry: &Value) -> String {
    let id = entry["id"].as_str().or(entry["name"].as_str()).and_then(|id| id.rsplit('/').next());
    let id = id.map_or_else(|| entry["sku"]["name"].to_string(), |id| id.chars().take(8).collect());
    let whole = format!("{} {id}", title.chars().take(40).collect::<String>()).to_lowercase();
    let words: Vec<_> =
        whole.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    if words.is_empty() { "commitment".to_owned() } else { words.join("-") }
}
