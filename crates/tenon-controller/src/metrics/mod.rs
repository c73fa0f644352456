//! Prometheus metrics. Counts of what happened are kept as it happens; all that describes the
//! cluster now is worked out from the index for each scrape, and costs no memory in between.

mod conditions;
mod disruption;
mod families;
mod fleet;
mod nodes;
mod page;
mod process;
mod recorded;
mod summary;

use std::fmt::{self, Write};

use prometheus_client::{encoding::prometheus_text, registry::Registry};
pub(crate) use recorded::Recorded;

use crate::Context;
use page::Page;

/// Writes every metric in Prometheus's text format. `registry` holds those of other crates.
pub(crate) fn write(out: &mut impl Write, context: &Context, registry: &Registry) -> fmt::Result {
    prometheus_text::encode(out, registry)?;
    context.metrics.write(out)?;
    process::write(&mut Page::new(out), context)?;
    // A standby knows the cluster too, but a sum over the replicas would then count all twice.
    if !context.gate.is_leading() {
        return Ok(());
    }
    let snapshot = context.snapshot();
    disruption::write(out, context, &snapshot)?;
    let page = &mut Page::new(out);
    fleet::write(page, context, &snapshot)?;
    if !context.settings.disable_cluster_state_observability {
        nodes::write(page, context, &snapshot)?;
        conditions::write(page, context, &snapshot)?;
    }
    Ok(())
}
