//! [`Classes`] for Azure.

use std::sync::Arc;

use async_trait::async_trait;
use tenon_api::{ImageVersion, NodeClaim, NodeClassRef, NodePool, validation::Problem};
use tenon_cloud::{ClassImages, ClassKind, ClassState, Classes, Drift};
use tenon_runtime::ReconcileErrors;

use crate::{
    class::{self, CLASS_KIND, ClassCache, ClassController, aks},
    labels,
};

pub(super) struct AzureClasses {
    pub cache: Arc<ClassCache>,
    pub controller: ClassController,
    pub errors: ReconcileErrors,
}

#[async_trait]
impl Classes for AzureClasses {
    async fn run(self: Arc<Self>) {
        self.controller.run(&self.errors).await;
    }

    fn kinds(&self) -> &[ClassKind] {
        &[CLASS_KIND]
    }

    fn observed_kinds(&self) -> &[ClassKind] {
        &[aks::KIND]
    }

    fn state(&self, class: &NodeClassRef) -> ClassState {
        // An AKSNodeClass gets the catalog of the AzureNodeClass of its name, so it waits for that one's check.
        if aks::KIND.matches(class) && self.cache.get(&CLASS_KIND.named(&class.name)).0 == ClassState::Unknown
        {
            return ClassState::Unknown;
        }
        self.cache.get(class).0
    }

    fn pool_problems(&self, pool: &NodePool) -> Vec<Problem> {
        labels::pool_problems(pool)
    }

    fn pool_warnings(&self, pool: &NodePool) -> Vec<Problem> {
        labels::pool_warnings(pool)
    }

    fn images(&self) -> Vec<ClassImages> {
        self.cache.images()
    }

    fn candidate_for(&self, claim: &NodeClaim) -> Option<String> {
        self.cache.get(claim.class()).1?.candidate_for(claim.image_id()?).map(str::to_owned)
    }

    fn judge_image(&self, class: &NodeClassRef, verdict: ImageVersion) {
        if CLASS_KIND.matches(class) {
            self.cache.judge_image(&class.name, verdict);
        }
    }

    fn drift(&self, claim: &NodeClaim) -> Drift {
        match self.cache.get(claim.class()) {
            (ClassState::Ready { .. }, Some(class)) => class::drift(claim, &class),
            _ => Drift::Unknown,
        }
    }
}
