//! [`Market`] for Azure.

use std::sync::Arc;

use async_trait::async_trait;
use tenon_api::{Choice, CloudStatus, NodeClassRef};
use tenon_cloud::{Market, Presence};
use tenon_planner::{Catalog, Quota};

use crate::{
    catalog::{CatalogInputs, LiveCatalog},
    class::{AzureNodeClassSpec, CLASS_KIND, ClassCache, aks},
};

pub(super) struct AzureMarket {
    pub classes: Arc<ClassCache>,
    pub catalog: Arc<LiveCatalog>,
}

#[async_trait]
impl Market for AzureMarket {
    async fn run(self: Arc<Self>) {
        self.catalog.run().await;
    }

    fn catalog(&self, class: &NodeClassRef) -> Option<Arc<Catalog>> {
        let of_class =
            |class: &NodeClassRef| self.catalog.for_class(&self.classes.get(class).1?.catalog_inputs);
        if !aks::KIND.matches(class) {
            return of_class(class);
        }
        // `tenon migrate` turns an AKSNodeClass into an AzureNodeClass of the same name. Until then, assume that
        // it has AKS's defaults.
        let migrated = CLASS_KIND.named(&class.name);
        of_class(&migrated).or_else(|| {
            let mut inputs = CatalogInputs::from_class(&AzureNodeClassSpec::of_aks()).ok()?;
            inputs.guess_cluster_labels(None);
            self.catalog.for_class(&inputs)
        })
    }

    fn quota(&self, unlaunched: &[(&str, &Choice)]) -> Quota {
        self.catalog.quota(unlaunched)
    }

    fn status(&self) -> Arc<CloudStatus> {
        self.catalog.status()
    }

    fn restore(&self, earlier: &CloudStatus) {
        self.catalog.restore(earlier);
    }

    fn spot_evicted(&self, choice: &Choice) {
        self.catalog.spot_evicted(choice);
    }

    fn retry(&self) {
        self.catalog.retry();
    }

    fn size_presence(&self, instance_type: &str) -> Presence {
        self.catalog.presence(instance_type)
    }
}
