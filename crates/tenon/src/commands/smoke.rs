//! `tenon doctor --launch`: boots one node, runs a pod on it, and removes it.
//!
//! It only writes a claim and a pod. The controller does the rest, so what is tested is the controller's
//! identity, roles and network rather than the caller's.

use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::{
    Api, Client, Resource,
    api::{DeleteParams, ListParams, PostParams},
};
use serde_json::json;
use tenon_api::{
    NodeClaim, Operator, Pause, Requirement,
    names::{self, condition, label},
    text,
};
use tenon_azure::{AzureNodeClass, CLASS_KIND, labels};
use tenon_controller::settings::interval;
use tenon_report::output::say;
use tokio::time::{sleep, timeout};

use super::pause;
use crate::signals::interruption;

/// The key of the node's label and taint. The value is the claim's name.
const KEY: &str = "tenon.dev/smoke-test";
const POLL: Duration = Duration::from_millis(500);
/// A controller first adds its finalizer to a claim. If there is none after this long, no controller is running.
const FINALIZER_TIMEOUT: Duration = Duration::from_secs(60);
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(15 * 60);

#[derive(clap::Args)]
#[group(id = "smoke")]
#[command(next_help_heading = "Smoke test")]
pub struct Args {
    /// Boot one tainted node, run a pod on it and remove it. Needs a running controller, and buys a VM
    #[arg(long)]
    pub launch: bool,
    /// The AzureNodeClass to boot from
    #[arg(long, value_name = "NAME", default_value = "default", requires = "launch")]
    launch_class: String,
    /// The VM size [default: the cheapest amd64 D size, v3 or later, with 1 CPU and 2 GiB to spare]
    #[arg(long, value_name = "SIZE", requires = "launch")]
    launch_size: Option<String>,
    /// The pod's image. It must run as any user, and keep running
    #[arg(
        long,
        value_name = "IMAGE",
        default_value = "mcr.microsoft.com/oss/kubernetes/pause:3.6",
        requires = "launch"
    )]
    launch_image: String,
    /// The pod's namespace
    #[arg(long, value_name = "NAME", default_value = "default", requires = "launch")]
    launch_namespace: String,
    /// How long the node and the pod may take to start
    #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = interval, requires = "launch")]
    launch_timeout: Duration,
}

pub async fn run(client: &Client, args: &Args) -> anyhow::Result<()> {
    let class = Api::<AzureNodeClass>::all(client.clone()).get_metadata_opt(&args.launch_class).await;
    let class = class.context("--launch needs an administrator's kubeconfig")?;
    ensure!(
        class.is_some(),
        "AzureNodeClass {} does not exist; name one with --launch-class",
        args.launch_class
    );
    ensure!(pause::read(client).await? == Pause::Off, "Tenon is paused, and could not remove the node");

    // From here on a signal no longer ends the process, so the node is always removed.
    let interrupted = interruption()?;
    let mut test = Test {
        client,
        args,
        claims: Api::all(client.clone()),
        name: String::new(),
        last_step_at: Instant::now(),
    };
    let claim = test.create_claim().await.context("cannot create the NodeClaim")?;
    let finished_in_time = tokio::select! {
        outcome = timeout(args.launch_timeout, test.boot(&claim)) => outcome.ok(),
        () = interrupted => Some(Err(anyhow::anyhow!("interrupted"))),
    };
    let outcome = match finished_in_time {
        Some(outcome) => outcome,
        None => Err(anyhow::anyhow!(
            "not done after {}: {}",
            text::duration(args.launch_timeout),
            test.state().await
        )),
    };
    if outcome.is_err() {
        test.step("Stopped; removing the node. Ctrl-C leaves the wait for that to the controller");
    }
    // A signal does not interrupt this request. Once the claim is deleted, the controller removes the node.
    let deleted = test.delete().await;
    let removed = tokio::select! {
        removed = timeout(REMOVAL_TIMEOUT, async { deleted?; test.await_removal().await }) => removed.unwrap_or_else(|late| Err(late.into())),
        () = interruption()? => Err(anyhow::anyhow!("interrupted")),
    };
    let removed = removed.with_context(|| {
        format!("NodeClaim {0} may remain; check with `kubectl get nodeclaim {0}`", test.name)
    });
    match (outcome, removed) {
        (Err(failure), Err(leftover)) => bail!("{failure:#}\n{leftover:#}"),
        (outcome, removed) => outcome.and(removed),
    }
}

struct Test<'a> {
    client: &'a Client,
    args: &'a Args,
    claims: Api<NodeClaim>,
    /// The name of both the claim and the pod.
    name: String,
    /// When the last step ended.
    last_step_at: Instant,
}

impl Test<'_> {
    fn step(&mut self, what: impl std::fmt::Display) {
        let took = std::mem::replace(&mut self.last_step_at, Instant::now()).elapsed();
        say(format_args!("{:>7.1}s  {what}", took.as_secs_f64()));
    }

    fn pods(&self) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &self.args.launch_namespace)
    }

    async fn create_claim(&mut self) -> anyhow::Result<NodeClaim> {
        self.name = format!("smoke-test-{:x}", jiff::Timestamp::now().as_millisecond());
        let size = self.args.launch_size.as_deref();
        let mut requirements = vec![Requirement::equals(label::CAPACITY_TYPE, names::ON_DEMAND)];
        match size {
            Some(size) => requirements.push(Requirement::equals(label::INSTANCE_TYPE, size)),
            // The cheapest of all is a burstable or an Arm size, which says little about the nodes that pools will buy.
            None => requirements.extend([
                Requirement::equals(label::ARCH, "amd64"),
                Requirement::equals(labels::SKU_FAMILY, "D"),
                Requirement::new(labels::SKU_VERSION, Operator::Gt, ["2"]),
            ]),
        }
        let claim = serde_json::from_value(json!({
            "metadata": {"name": self.name, "labels": {KEY: self.name}},
            "spec": {
                "nodeClassRef": {"group": CLASS_KIND.group, "kind": CLASS_KIND.kind, "name": self.args.launch_class},
                "requirements": requirements,
                "resources": size.is_none().then(|| json!({"requests": {"cpu": "1", "memory": "2Gi"}})),
                "taints": [{"key": KEY, "value": self.name, "effect": "NoSchedule"}],
                // Should this process be killed, the controller still removes the node.
                "expireAfter": format!("{}s", self.args.launch_timeout.as_secs().saturating_add(300)),
                "terminationGracePeriod": "1m",
            },
        }))?;
        let claim = self.claims.create(&PostParams::default(), &claim).await?;
        self.step(format!("Created NodeClaim {}", self.name));
        Ok(claim)
    }

    async fn boot(&mut self, claim: &NodeClaim) -> anyhow::Result<()> {
        let steps = [
            (condition::LAUNCHED, "Launched the VM"),
            (condition::REGISTERED, "Registered"),
            (condition::INITIALIZED, "The node is Ready"),
        ];
        for (kind, what) in steps {
            let detail = self.await_condition(kind).await?;
            self.step(if detail.is_empty() { what.to_owned() } else { format!("{what}: {detail}") });
        }
        // Created any earlier, the pod would be pending, and a pool might buy a node for it.
        self.pods()
            .create(&PostParams::default(), &self.pod(claim)?)
            .await
            .context("cannot create the pod")?;
        loop {
            let status =
                self.pods().get(&self.name).await.context("cannot read the pod")?.status.unwrap_or_default();
            if status.conditions.iter().flatten().any(|c| c.type_ == "Ready" && c.status == "True") {
                self.step(format!("Pod {}/{} is Ready", self.args.launch_namespace, self.name));
                return Ok(());
            }
            if matches!(status.phase.as_deref(), Some("Failed" | "Succeeded")) {
                bail!("the pod ended before it was Ready: {}", self.state().await);
            }
            sleep(POLL).await;
        }
    }

    async fn await_condition(&self, kind: &str) -> anyhow::Result<String> {
        loop {
            let Some(claim) = self.claims.get_opt(&self.name).await?.filter(|c| c.deleted_at().is_none())
            else {
                // The event that says why is sent in the background.
                sleep(POLL * 2).await;
                bail!("the controller gave the node up: {}", self.state().await);
            };
            if let Some(met) = claim.conditions().holding(kind) {
                return Ok(met.message.clone());
            }
            if claim.metadata.finalizers.is_none() && self.last_step_at.elapsed() > FINALIZER_TIMEOUT {
                bail!(
                    "no controller has taken the claim up: is `tenon run` running, and able to reach Azure?"
                );
            }
            sleep(POLL).await;
        }
    }

    fn pod(&self, claim: &NodeClaim) -> serde_json::Result<Pod> {
        serde_json::from_value(json!({
            "metadata": {"name": self.name, "ownerReferences": [claim.owner_ref(&())]},
            "spec": {
                "nodeSelector": {KEY: self.name},
                "tolerations": [{"key": KEY, "value": self.name}],
                "restartPolicy": "Never",
                "terminationGracePeriodSeconds": 1,
                "automountServiceAccountToken": false,
                "securityContext": {"runAsNonRoot": true, "runAsUser": 65534, "seccompProfile": {"type": "RuntimeDefault"}},
                "containers": [{
                    "name": "main",
                    "image": self.args.launch_image,
                    "resources": {"limits": {"cpu": "50m", "memory": "32Mi"}},
                    "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
                }],
            },
        }))
    }

    /// The latest warning about the claim or the pod, else what the claim waits for.
    async fn state(&self) -> String {
        let about = ListParams::default().fields(&format!("involvedObject.name={},type=Warning", self.name));
        let events = Api::<Event>::all(self.client.clone()).list(&about).await.into_iter().flatten();
        let warning = events.max_by_key(|event| event.metadata.name.clone()).and_then(|event| event.message);
        let claim = self.claims.get(&self.name).await.ok();
        let ready = claim.and_then(|claim| Some(claim.conditions().get(condition::READY)?.message.clone()));
        warning.or(ready).filter(|text| !text.is_empty()).unwrap_or_else(|| "nothing was reported".to_owned())
    }

    /// The claim owns the pod, so Kubernetes deletes that too.
    async fn delete(&self) -> anyhow::Result<()> {
        match self.claims.delete(&self.name, &DeleteParams::background()).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
            other => Ok(other.map(drop)?),
        }
    }

    async fn await_removal(&mut self) -> anyhow::Result<()> {
        while self.claims.get_metadata_opt(&self.name).await?.is_some() {
            sleep(POLL).await;
        }
        self.step("Removed the node and its VM");
        Ok(())
    }
}
