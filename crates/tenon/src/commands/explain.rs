//! `tenon explain`: why a pod, node or pool is as it is.

use std::{ffi::OsStr, process::ExitCode};

use clap::{
    ValueEnum,
    builder::{EnumValueParser, PossibleValue, TypedValueParser},
    error::ErrorKind,
};
use jiff::Timestamp;
use kube::Client;
use tenon_planner::disruption::DisruptionOptions;
use tenon_report::{
    explain::{Explanation, Subject},
    output::{self, Report},
};

use super::Query;
use crate::{connection::block_on, source::Cluster};

#[derive(clap::Args)]
pub struct Args {
    /// The kind, or KIND/NAME as kubectl prints it
    #[arg(value_parser = KindParser, ignore_case = true)]
    kind: (Kind, Option<String>),
    /// The name; a pod's or a request's may be NAMESPACE/NAME
    name: Option<String>,
    /// The namespace of the pod or the request [default: the context's]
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
    #[value(aliases = ["provisioningrequests", "provreq", "provisioningrequest.autoscaling.x-k8s.io"])]
    ProvisioningRequest,
}

/// Reads `KIND` or `KIND/NAME`. It is a type rather than a function, so that help and completions list the kinds.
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
    let Some(name) = joined.xor(args.name).filter(|name| !name.is_empty()) else {
        clap::Error::raw(ErrorKind::ValueValidation, "name one object, as KIND NAME or KIND/NAME\n").exit()
    };
    block_on(async {
        let client = if args.query.source.dump.is_empty() {
            Some(args.query.source.connection.client().await?)
        } else {
            None
        };
        let cluster = match &client {
            Some(client) => Cluster::live(client, output::warn).await?,
            None => args.query.source.load().await?,
        };
        let namespace = args.namespace.as_deref().or(client.as_ref().map(Client::default_namespace));
        let subject = match kind {
            Kind::Pod | Kind::ProvisioningRequest => {
                // Tenon's own output names pods as `namespace/name`, so that form can be pasted here.
                let (namespace, name) =
                    name.split_once('/').unwrap_or((namespace.unwrap_or("default"), &name));
                if matches!(kind, Kind::Pod) {
                    Subject::Pod { namespace, name }
                } else {
                    Subject::ProvisioningRequest { namespace, name }
                }
            }
            Kind::Node => Subject::Node(&name),
            Kind::NodeClaim => Subject::NodeClaim(&name),
            Kind::NodePool => Subject::NodePool(&name),
        };
        let options = DisruptionOptions { spot_to_spot: args.spot_to_spot, ..DisruptionOptions::default() };
        let (source, now) = (args.query.sizes.source(), Timestamp::now());
        Explanation::of(cluster, subject, &source, &options, client.clone(), now)
            .await?
            .print(args.query.output)?;
        Ok(ExitCode::SUCCESS)
    })
}
