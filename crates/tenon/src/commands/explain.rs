//! `tenon explain`: why a pod, node or pool is as it is.

use std::{ffi::OsStr, process::ExitCode};

use clap::{
    ValueEnum,
    builder::{EnumValueParser, PossibleValue, TypedValueParser},
    error::ErrorKind,
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;
use kube::{Api, Client, api::ListParams};
use tenon_planner::disruption::Rules;

use super::Query;
use crate::{
    cluster::Cluster,
    connection::block_on,
    explanation::{Explainer, Explanation},
    output::Report,
};

#[derive(clap::Args)]
pub struct Args {
    /// The kind, or KIND/NAME as kubectl prints it
    #[arg(value_parser = KindParser, ignore_case = true)]
    kind: (Kind, Option<String>),
    /// The name; a pod's may be NAMESPACE/NAME
    name: Option<String>,
    /// The pod's namespace [default: the context's]
    #[arg(short, long)]
    namespace: Option<String>,
    /// Reason as a controller with the feature gate SpotToSpotConsolidation does
    #[arg(long)]
    spot_to_spot: bool,
    #[command(flatten)]
    query: Query,
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "lower")]
enum Kind {
    #[value(aliases = ["pods", "po"])]
    Pod,
    #[value(aliases = ["nodes", "no"])]
    Node,
    #[value(aliases = ["nodeclaims", "nodeclaim.karpenter.sh"])]
    NodeClaim,
    #[value(aliases = ["nodepools", "nodepool.karpenter.sh"])]
    NodePool,
}

/// Reads `KIND` or `KIND/NAME`. A function would hide the kinds from help and completions.
#[derive(Clone)]
struct KindParser;

impl TypedValueParser for KindParser {
    type Value = (Kind, Option<String>);

    fn parse_ref(
        &self,
        command: &clap::Command,
        arg: Option<&clap::Arg>,
        value: &OsStr,
    ) -> Result<Self::Value, clap::Error> {
        let parts = value.to_str().and_then(|text| text.split_once('/'));
        let kind = parts.map_or(value, |(kind, _)| kind.as_ref());
        Ok((EnumValueParser::new().parse_ref(command, arg, kind)?, parts.map(|(_, name)| name.to_owned())))
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(Kind::value_variants().iter().filter_map(Kind::to_possible_value)))
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (kind, joined) = args.kind;
    let Some(subject) = joined.xor(args.name).filter(|name| !name.is_empty()) else {
        clap::Error::raw(ErrorKind::ValueValidation, "name one object, as KIND NAME or KIND/NAME\n").exit()
    };
    block_on(async {
        let client = if args.query.source.dump.is_empty() {
            Some(args.query.source.connection.client().await?)
        } else {
            None
        };
        let mut cluster = match &client {
            Some(client) => Cluster::live(client).await?,
            None => args.query.source.load().await?,
        };
        let namespace = args.namespace.as_deref().or(client.as_ref().map(Client::default_namespace));
        // Workloads and messages name pods as `namespace/name`.
        let (namespace, name) = subject.split_once('/').unwrap_or((namespace.unwrap_or("default"), &subject));

        let now = Timestamp::now();
        let snapshot = cluster.snapshot(&args.query.sizes, now)?;
        let rules = Rules { spot_to_spot: args.spot_to_spot, ..Rules::default() };
        let explainer = Explainer { index: &cluster.index, snapshot: &snapshot, rules: &rules, now };
        let (mut explanation, namespace) = match kind {
            Kind::Pod => (explainer.pod(&format!("{namespace}/{name}"))?, namespace),
            Kind::Node => (explainer.node("Node", &subject)?, "default"),
            Kind::NodeClaim => (explainer.node("NodeClaim", &subject)?, "default"),
            Kind::NodePool => (explainer.pool(&subject)?, "default"),
        };
        explanation.notes.push(format!(
            "Sizes and list prices are from {}; the controller also knows quota, capacity and today's prices.",
            args.query.sizes.origin()
        ));
        if let Some(client) = client.clone() {
            match events(Api::namespaced(client, namespace), &explanation).await {
                Ok(events) => explanation.set_events(events, now),
                Err(error) => explanation.notes.push(format!("Cannot list events: {error}")),
            }
        }
        explanation.print(args.query.output)?;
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
