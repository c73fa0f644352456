//! Says on each NodeOverlay whether it is in effect, and on each claim whether one shaped it.

use std::sync::Arc;

use kube::{Api, Resource};
use tenon_api::{
    Choice, Condition, Labels, NodeClaim, NodeOverlay, Status,
    names::{annotation, condition::VALIDATION_SUCCEEDED},
};
use tenon_planner::{
    Catalog,
    overlay::{Overlaid, Rejection},
};

use super::Passes;
use crate::{
    Context, Result,
    api::set_condition,
    index::{Change, View},
};

pub async fn run(context: Arc<Context>) {
    let mut passes = Passes::new(&context, "overlay", |c| matches!(c, Change::Other | Change::PoolSpec(_)));
    loop {
        let overlays: Vec<_> = context.index().overlays().cloned().collect();
        let overlaid = context.overlaid();
        for overlay in overlays {
            passes.note(overlay.name(), report(&context, &overlay, &overlaid).await);
        }
        passes.rest().await;
    }
}

async fn report(context: &Context, overlay: &NodeOverlay, overlaid: &Overlaid) -> Result<()> {
    let condition = match overlaid.rejected.get(overlay.name()) {
        None => Condition::met(VALIDATION_SUCCEEDED, ""),
        Some(rejection) => {
            let reason = if let Rejection::Invalid(_) = rejection { "RuntimeValidation" } else { "Conflict" };
            Condition::new(VALIDATION_SUCCEEDED, Status::False, reason, rejection.to_string())
        }
    };
    let old = overlay.status.clone().unwrap_or_default();
    let mut new = old.clone();
    set_condition(&mut new.conditions, overlay, condition);
    new.conditions.summarize(&[VALIDATION_SUCCEEDED], overlay.metadata.generation, tenon_runtime::now());
    if context.write_status(&Api::all(context.client.kube()), overlay, &old, &new).await? {
        context.events.transitions(overlay.object_ref(&()), &old.conditions, &new.conditions);
    }
    Ok(())
}

impl Context {
    fn overlaid(&self) -> Arc<Overlaid> {
        let (manages, catalog) = (|class: &_| self.manages(class), |class: &_| self.catalog(class));
        self.index().overlaid(&View { manages: &manages, catalog: &catalog, now: tenon_runtime::now() })
    }

    /// The catalog of the claim's class, under the overlays of its pool.
    pub(crate) fn catalog_for(&self, claim: &NodeClaim) -> Option<Arc<Catalog>> {
        let pool = claim.pool().and_then(|name| self.pool(name)).filter(|pool| pool.class() == claim.class());
        let overlaid = pool.and_then(|pool| self.overlaid().catalogs.get(pool.name()).cloned());
        overlaid.or_else(|| self.catalog(claim.class()))
    }

    pub(crate) fn overlay_annotations(&self, claim: &NodeClaim, choice: &Choice) -> Labels {
        let (plain, overlaid) = (self.catalog(claim.class()), self.catalog_for(claim));
        let [plain, overlaid] = [&plain, &overlaid].map(|catalog| catalog.as_ref()?.find(choice));
        let changes = plain.zip(overlaid).into_iter().flat_map(|((size, offering), (new_size, new))| {
            [
                (annotation::PRICE_OVERLAY_APPLIED, offering.price != new.price),
                (annotation::CAPACITY_OVERLAY_APPLIED, size.capacity != new_size.capacity),
            ]
        });
        changes.filter(|(_, changed)| *changed).map(|(key, _)| (key.to_owned(), "true".to_owned())).collect()
    }
}
