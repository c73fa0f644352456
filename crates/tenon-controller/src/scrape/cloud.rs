//! What the provider knows: quota, and the states of images.

use std::fmt;

use tenon_api::QuotaStatus;

use crate::{cluster::Cluster, metrics::Page};

pub fn write(page: &mut Page, cluster: &Cluster) -> fmt::Result {
    let status = cluster.market.status();
    let mut gauge = |name, help, value: fn(&QuotaStatus) -> i64| {
        page.gauge(name, help)?;
        // A region has over a hundred families, of which a subscription uses a few.
        let mut in_use = status.quotas.iter().filter(|quota| quota.used > 0);
        in_use.try_for_each(|quota| page.sample(&[("quota", &quota.name)], value(quota) as f64))
    };
    gauge("tenon_quota_limit_vcpus", "The limit of each vCPU quota that is in use", |quota| quota.limit)?;
    gauge("tenon_quota_used_vcpus", "How much of it the whole subscription uses", |quota| quota.used)?;
    page.gauge("tenon_image_state", "Always 1, for each image version in a class's status")?;
    for images in cluster.classes.images() {
        for version in &images.versions {
            let state = format!("{:?}", version.state);
            page.sample(
                &[("nodeclass", &images.class.name), ("image", &version.id), ("state", &state)],
                1.0,
            )?;
        }
    }
    Ok(())
}
