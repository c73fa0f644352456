//! How far the status that a controller has published can be trusted.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client};
use tenon_api::{Published, time};

use crate::output;

/// Allows for a change of leader, and for clocks that differ.
const LEASE_GRACE: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Leader {
    /// There is no Lease to look at, or no right to.
    #[default]
    Unknown,
    Alive,
    Missing,
}

impl Leader {
    pub async fn of(client: &Client, published: Option<&Published>) -> Self {
        let Some((namespace, name)) = published.and_then(|it| it.lease.as_ref()?.split_once('/')) else {
            return Self::Unknown;
        };
        let Ok(lease) = Api::<Lease>::namespaced(client.clone(), namespace).get_opt(name).await else {
            return Self::Unknown;
        };
        let held = lease
            .and_then(|lease| lease.spec)
            .filter(|it| it.holder_identity.as_ref().is_some_and(|it| !it.is_empty()));
        let left = held.and_then(|spec| {
            let duration = Duration::from_secs(spec.lease_duration_seconds?.try_into().ok()?);
            time::left(spec.renew_time?.0, duration + LEASE_GRACE, Timestamp::now())
        });
        if left.is_some() { Self::Alive } else { Self::Missing }
    }

    /// Says how old the status is.
    pub fn note(self, published: &Published, now: Timestamp) -> String {
        let trust = match self {
            Self::Alive => "a leader keeps it current",
            Self::Missing => "no replica leads, so it may be out of date",
            Self::Unknown => "it holds as long as a controller runs",
        };
        let cloud = published.cloud.as_ref();
        let prices = cloud.and_then(|it| it.price_source.as_ref()).map_or(String::new(), |source| {
            let read =
                cloud.and_then(|it| it.prices_read_at).map(|at| format!(", read in the hour from {at:.0}"));
            format!(" The controller's own prices are from {source}{}.", read.unwrap_or_default())
        });
        let age = output::age(published.changed_at, now);
        format!(
            "Quota, avoided offerings and back-offs are from the controller's status, which last changed {age} ago; {trust}.{prices}"
        )
    }
}
