//! Azure behind the `CloudProvider` trait.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client};
use prometheus_client::registry::Registry;
use tenon_api::{Choice, NodeClaim, NodeClassRef, NodePool, validation::Problem};
use tenon_cloud::{
    Claimed, ClassKind, ClassState, CloudError, CloudProvider, Deletion, Drift, Instance, Presence,
    RepairPolicy, Write, WriteGate,
};
use tenon_planner::{Catalog, Quota};
use tokio::sync::watch;

use crate::{
    arm::{Arm, Transport, network},
    bootstrap::Tokens,
    catalog::{Market, Settings},
    class::{self, AzureNodeClassSpec, Classes, Controller, Resolved, Resolver},
    instance::{Inventory, Launcher, Owner, Pools},
    labels,
    metrics::Metrics,
    options::{Options, SetupError},
};

pub struct AzureProvider {
    launcher: Launcher,
    controller: Arc<Controller>,
}

impl AzureProvider {
    /// Reads the cluster's identity, and does not contact Azure: an outage there stops no start-up.
    /// `get`, `list`, `delete`, `sweep` and `release` work at once; all else needs `run`.
    pub async fn new(
        client: Client,
        options: Options,
        registry: &mut Registry,
        gate: WriteGate,
    ) -> Result<Self, SetupError> {
        Self::with_transport(network(&options)?, client, options, registry, gate).await
    }

    pub async fn with_transport(
        transport: Arc<dyn Transport>,
        client: Client,
        options: Options,
        registry: &mut Registry,
        gate: WriteGate,
    ) -> Result<Self, SetupError> {
        let options = Arc::new(options);
        let metrics = Metrics::new(registry);
        let arm = Arc::new(Arm::new(options.clone(), transport, gate.clone(), metrics.clone())?);
        let namespace = crate::in_time(Api::<Namespace>::all(client.clone()).get("kube-system")).await;
        let uid = namespace.and_then(|namespace| namespace.metadata.uid.ok_or("it has none".into()));
        let inventory = Arc::new(Inventory::new(
            arm.clone(),
            Owner(uid.map_err(SetupError::ClusterId)?),
            options.orphan_grace,
        ));
        let changed = watch::Sender::new(());
        let launcher = Launcher {
            market: Arc::new(Market::new(arm.clone(), options.clone(), metrics, changed.clone())),
            tokens: Tokens::new(client.clone(), gate.clone(), options.bootstrap_token_ttl),
            pools: Pools::new(options.node_class_refresh),
            inventory: inventory.clone(),
            arm: arm.clone(),
            client: client.clone(),
            options: options.clone(),
        };
        let resolver = Resolver { arm, client, options };
        let controller =
            Arc::new(Controller { resolver, classes: Classes::default(), inventory, gate, changed });
        Ok(Self { launcher, controller })
    }

    /// The class as it last passed its checks, and why it may launch nothing now, if it may not.
    fn class_of(&self, claim: &NodeClaim) -> Result<(Arc<Resolved>, Option<CloudError>), CloudError> {
        let name = &claim.class().name;
        let (state, resolved) = self.controller.classes.get(name);
        let unchecked = || CloudError::retry(format!("AzureNodeClass {name} has not been checked yet"));
        let refusal = match state {
            ClassState::Unknown => Some(unchecked()),
            _ => state.problem().map(|why| CloudError::Invalid(format!("AzureNodeClass {name} {why}"))),
        };
        match resolved {
            Some(resolved) => Ok((resolved, refusal)),
            None => Err(refusal.unwrap_or_else(unchecked)),
        }
    }
}

#[async_trait]
impl CloudProvider for AzureProvider {
    fn name(&self) -> &'static str {
        "azure"
    }

    fn class_kind(&self) -> ClassKind {
        class::CLASS_KIND
    }

    async fn run(self: Arc<Self>) {
        tokio::join!(self.launcher.market.run(), self.controller.clone().run());
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.controller.changed.subscribe()
    }

    fn class_state(&self, class: &str) -> ClassState {
        self.controller.classes.get(class).0
    }

    fn pool_problems(&self, pool: &NodePool) -> Vec<Problem> {
        labels::pool_problems(pool)
    }

    fn catalog(&self, class: &str) -> Option<Arc<Catalog>> {
        self.launcher.market.catalog(&self.controller.classes.get(class).1?.settings)
    }

    /// An AzureNodeClass of the same name is what `tenon migrate` makes of it. Without one, AKS's defaults.
    fn foreign_catalog(&self, class: &NodeClassRef) -> Option<Arc<Catalog>> {
        let defaults = || Settings::from_class(&AzureNodeClassSpec::of_aks()).ok();
        self.catalog(&class.name).or_else(|| self.launcher.market.catalog(&defaults()?))
    }

    fn observes(&self, class: &NodeClassRef) -> bool {
        ClassKind { group: "karpenter.azure.com", kind: "AKSNodeClass" }.matches(class)
    }

    fn repair_policies(&self) -> Vec<RepairPolicy> {
        let patience = self.launcher.options.node_repair_toleration;
        let policies = [
            ("Ready", "False", patience),
            ("Ready", "Unknown", patience),
            ("kubernetes.azure.com/NodeHealthy", "False", Duration::ZERO),
            ("PreemptionScheduled", "True", Duration::ZERO),
        ];
        policies.map(|(condition, status, toleration)| RepairPolicy { condition, status, toleration }).into()
    }

    fn provider_id(&self, claim: &str) -> String {
        self.launcher.arm.scope.provider_id(&crate::vm_name(claim))
    }

    fn claim_name(&self, provider_id: &str) -> Option<String> {
        let claim = provider_id.rsplit('/').next()?.strip_prefix(&crate::vm_name(""))?.to_owned();
        self.provider_id(&claim).eq_ignore_ascii_case(provider_id).then_some(claim)
    }

    fn node_name(&self, claim: &str) -> Option<String> {
        Some(crate::vm_name(claim))
    }

    fn orphan_grace(&self) -> Duration {
        self.launcher.options.orphan_grace
    }

    fn quota(&self, unlaunched: &[(&str, &Choice)]) -> Quota {
        self.launcher.market.quota(unlaunched)
    }

    fn size_presence(&self, instance_type: &str) -> Presence {
        self.launcher.market.presence(instance_type)
    }

    fn drift(&self, claim: &NodeClaim) -> Drift {
        match self.controller.classes.get(&claim.class().name) {
            (ClassState::Ready { .. }, Some(class)) => class::drift(claim, &class),
            _ => Drift::Unknown,
        }
    }

    async fn create(&self, claim: &NodeClaim, choice: &Choice) -> Result<Instance, CloudError> {
        let (class, refusal) = self.class_of(claim)?;
        let refusal = refusal.or_else(|| self.controller.gate.check(Write::Launch).err().map(Into::into));
        self.launcher.create(claim, choice, &class, refusal).await
    }

    async fn bootstrap(&self, claim: &NodeClaim) -> Result<(), CloudError> {
        self.launcher.bootstrap(claim, &self.class_of(claim)?.0).await
    }

    async fn registered(&self, claim: &NodeClaim) -> Result<(), CloudError> {
        self.launcher.tokens.revoke(claim.name()).await
    }

    async fn get(&self, claim: &str) -> Result<Option<Instance>, CloudError> {
        self.launcher.inventory.get(claim).await
    }

    async fn list(&self) -> Result<Vec<Instance>, CloudError> {
        Ok(self.launcher.inventory.list().await?)
    }

    async fn delete(&self, claim: &str) -> Result<Deletion, CloudError> {
        let deletion = self.launcher.inventory.delete(claim).await?;
        if deletion == Deletion::Gone {
            self.launcher.market.vacated(claim);
            self.launcher.tokens.revoke(claim).await?;
        }
        Ok(deletion)
    }

    async fn sweep(&self, claimed: &Claimed) -> Result<Vec<String>, CloudError> {
        self.launcher.inventory.sweep(claimed).await
    }

    async fn release(&self, claim: &str) -> Result<(), CloudError> {
        Ok(self.launcher.inventory.release(claim).await?)
    }
}
