//! `tenon explain`: why a pod, node or pool is as it is.

use std::process::ExitCode;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;
use kube::{Api, Client, api::ListParams};
use tenon_planner::disruption::Rules;

use crate::{
    cluster::{Cluster, SizeArgs, Source},
    connection::block_on,
    explanation::{Explainer, Explanation},
    output::{Format, Report},
};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_enum, ignore_case = true)]
    kind: Kind,
    name: String,
    /// The pod's namespace [default: the context's]
    #[arg(short, long)]
    namespace: Option<String>,
    /// Reason as a controller with the feature gate SpotToSpotConsolidation does
    #[arg(long)]
    spot_to_spot: bool,
    /// How to print the result
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    sizes: SizeArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
#[value(rename_all = "lower")]
enum Kind {
    #[value(aliases = ["pods", "po"])]
    Pod,
    #[value(aliases = ["nodes", "no"])]
    Node,
    #[value(alias = "nodeclaims")]
    NodeClaim,
    #[value(alias = "nodepools")]
    NodePool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    block_on(async {
        let client =
            if args.source.dump.is_empty() { Some(args.source.connection.client().await?) } else { None };
        let mut cluster = match &client {
            Some(client) => Cluster::live(client).await?,
            None => args.source.load().await?,
        };
        let namespace = args.namespace.as_deref().or(client.as_ref().map(Client::default_namespace));
        // Workloads and messages name pods as `namespace/name`.
        let (namespace, name) =
            args.name.split_once('/').unwrap_or((namespace.unwrap_or("default"), &args.name));

        let now = Timestamp::now();
        let snapshot = cluster.snapshot(&args.sizes, now)?;
        let rules = Rules { spot_to_spot: args.spot_to_spot, ..Rules::default() };
        let explainer = Explainer { index: &cluster.index, snapshot: &snapshot, rules: &rules, now };
        let (mut explanation, namespace) = match args.kind {
            Kind::Pod => (explainer.pod(&format!("{namespace}/{name}"))?, namespace),
            Kind::Node => (explainer.node("Node", &args.name)?, "default"),
            Kind::NodeClaim => (explainer.node("NodeClaim", &args.name)?, "default"),
            Kind::NodePool => (explainer.pool(&args.name)?, "default"),
        };
        explanation.notes.push(format!(
            "Sizes and list prices are from {}; the controller also knows quota, capacity and today's prices.",
            args.sizes.origin()
        ));
        if let Some(client) = client.clone() {
            match events(Api::namespaced(client, namespace), &explanation).await {
                Ok(events) => explanation.set_events(events, now),
                Err(error) => explanation.notes.push(format!("Cannot list events: {error}")),
            }
        }
        explanation.print(args.output)?;
        Ok(ExitCode::SUCCESS)
    })
}

async fn events(api: Api<Event>, explanation: &Explanation) -> kube::Result<Vec<Event>> {
    let mut events = Vec::new();
    for (kind, name) in &explanation.subjects {
        let selector = format!("involvedObject.kind={kind},involvedObject.name={name}");
        events.extend(api.list(&ListParams::default().fields(&selector)).await?);
    }
    Ok(events)
}
