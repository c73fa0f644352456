//! `tenon doctor`: checks an installation, and says how to fix what is wrong.

mod review;
mod token;

use std::process::ExitCode;

use anyhow::Context;
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    authentication::v1::SelfSubjectReview,
    authorization::v1::{ResourceAttributes, SelfSubjectAccessReview},
    rbac::v1::PolicyRule,
};
use kube::{Api, Client, ResourceExt, core::DeserializeGuard};
use serde::Serialize;
use serde_json::Value;
use tenon_api::{Taint, Toleration, names::taint, text};
use tenon_azure::{
    AzureNodeClass,
    doctor::{Finding, Outcome},
};
use tenon_report::output::{BAD, Format, GOOD, PLAIN, Page, Report, WARNING};

use super::{crds, smoke};
use crate::{
    connection::{Connection, block_on},
    manifests,
};

/// Kinds that the controller cannot start without. The others are behind feature gates.
const REQUIRED_KINDS: [&str; 4] = ["NodePool", "NodeClaim", "AzureNodeClass", "DisruptionPolicy"];
/// The roles of earlier releases lack these, and the controller runs without them.
const OPTIONAL_RESOURCES: [&str; 9] = [
    "commitments",
    "commitments/status",
    "controllerstatuses",
    "controllerstatuses/status",
    "csidrivers",
    "limitranges",
    "runtimeclasses",
    "statefulsets",
    "subjectaccessreviews",
];

#[derive(clap::Args)]
pub struct Args {
    /// The controller's namespace
    #[arg(short, long, default_value = "tenon-system")]
    namespace: String,
    /// The controller's ServiceAccount
    #[arg(long, default_value = "tenon", value_name = "NAME")]
    service_account: String,
    /// How to print the result
    #[arg(short, long, value_enum, default_value_t, conflicts_with = "launch")]
    output: Format,
    #[command(flatten)]
    smoke: smoke::Args,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    azure: tenon_azure::Options,
}

#[derive(Serialize)]
struct Diagnosis {
    findings: Vec<Finding>,
}

impl Report for Diagnosis {
    fn write(&self, page: &mut Page) {
        for Finding { check, outcome, message, fix } in &self.findings {
            match outcome {
                Outcome::Ok => page.span(GOOD, "ok       "),
                Outcome::Warning => page.span(WARNING, "warning  "),
                Outcome::Failed => page.span(BAD, "failed   "),
            };
            page.line(PLAIN, format_args!("{check}: {message}"));
            if let Some(fix) = fix {
                page.line(PLAIN, format_args!("         {fix}"));
            }
        }
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    block_on(async {
        let client = args.connection.client().await?;
        client.apiserver_version().await.context("cannot reach the API server")?;
        let checked = |check: &str, finding: anyhow::Result<Finding>| {
            let unchecked = |error| format!("not checked: {error}");
            finding.unwrap_or_else(|error| {
                Finding::warning(check, unchecked(error), "Run doctor as an administrator")
            })
        };
        let mut findings = vec![
            checked("crds", served_kinds(&client).await),
            checked("rbac", permissions(&client, &args).await),
            checked("daemonsets", daemon_sets(&client).await),
        ];
        let classes = classes(&client, &mut findings).await;
        findings
            .extend(token::rights(&client, &classes).await.transpose().map(|it| checked(token::CHECK, it)));
        // The gate stays shut, so that the checks cannot write.
        let read_only = tenon_runtime::Client::new(client.clone(), Default::default(), Default::default());
        findings.extend(tenon_azure::doctor::examine(read_only, args.azure, &classes).await);

        let failed = findings.iter().any(|finding| finding.outcome == Outcome::Failed);
        Diagnosis { findings }.print(args.output)?;
        // Launch even after a failed check: the checks used the caller's credential, and the launch uses the
        // controller's.
        if args.smoke.launch {
            smoke::run(&client, &args.smoke).await?;
        }
        Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    })
}

async fn served_kinds(client: &Client) -> anyhow::Result<Finding> {
    let mut missing = Vec::new();
    for crd in crds::definitions() {
        let version = crd.spec.versions.first().map_or("", |version| &version.name);
        let served = match client.list_api_group_resources(&format!("{}/{version}", crd.spec.group)).await {
            Ok(list) => list.resources.iter().any(|resource| resource.name == crd.spec.names.plural),
            Err(kube::Error::Api(status)) if status.code == 404 => false,
            Err(error) => return Err(error.into()),
        };
        missing.extend((!served).then_some(crd.spec.names.kind));
    }
    let message = format!("the API server does not serve {}", missing.join(", "));
    // `create` leaves a CRD that Karpenter installed as it is.
    let fix = "Run `tenon crds | kubectl create -f -`";
    Ok(match missing.iter().any(|kind| REQUIRED_KINDS.contains(&kind.as_str())) {
        true => Finding::failed("crds", message, fix),
        false if missing.is_empty() => Finding::ok("crds", "every kind is served"),
        false => Finding::warning("crds", message, fix),
    })
}

/// Everything that the shipped roles allow.
fn needed_access(namespace: &str) -> anyhow::Result<Vec<ResourceAttributes>> {
    let mut needed = Vec::new();
    for role in serde_saphyr::from_multiple::<Value>(manifests::RBAC)? {
        let namespace = role["metadata"]["namespace"]
            .as_str()
            .map(|own| if own == "tenon-system" { namespace } else { own });
        let rules: Option<Vec<PolicyRule>> = serde_json::from_value(role["rules"].clone())?;
        for rule in rules.into_iter().flatten() {
            for path in rule.resources.iter().flatten() {
                let (resource, subresource) =
                    path.split_once('/').map_or((&**path, None), |(a, b)| (a, Some(b)));
                needed.extend(rule.verbs.iter().map(|verb| ResourceAttributes {
                    verb: Some(verb.clone()),
                    group: rule.api_groups.iter().flatten().next().cloned(),
                    resource: Some(resource.into()),
                    subresource: subresource.map(Into::into),
                    name: rule.resource_names.iter().flatten().next().cloned(),
                    namespace: namespace.map(Into::into),
                    ..ResourceAttributes::default()
                }));
            }
        }
    }
    Ok(needed)
}

/// Creating an access review changes nothing: the API server answers it and does not store it.
async fn permissions(client: &Client, args: &Args) -> anyhow::Result<Finding> {
    let account = format!("{}/{}", args.namespace, args.service_account);
    let user = format!("system:serviceaccount:{}", account.replace('/', ":"));
    let post = Default::default();
    let caller = Api::all(client.clone()).create(&post, &SelfSubjectReview::default()).await?;
    let is_caller = caller.status.and_then(|status| status.user_info?.username).as_ref() == Some(&user);
    let groups = ["system:serviceaccounts".into(), format!("system:serviceaccounts:{}", args.namespace)];

    let mut missing = Vec::new();
    for access in needed_access(&args.namespace)? {
        let path = [&access.resource, &access.subresource].into_iter().flatten().cloned().collect::<Vec<_>>();
        let described = format!("{} {}", access.verb.as_deref().unwrap_or_default(), path.join("/"));
        let is_allowed = if is_caller {
            let mut review = SelfSubjectAccessReview::default();
            review.spec.resource_attributes = Some(access);
            Api::all(client.clone()).create(&post, &review).await?.status.is_some_and(|status| status.allowed)
        } else {
            review::is_allowed(client, &user, &groups, access).await?
        };
        missing.extend((!is_allowed).then_some(described));
    }
    let message = format!("{account} may not {}", text::list(&missing, 6));
    let is_optional = |access: &&String| OPTIONAL_RESOURCES.iter().any(|resource| access.ends_with(resource));
    let needed: Vec<_> = missing.iter().filter(|access| !is_optional(access)).collect();
    Ok(match needed[..] {
        [] if missing.is_empty() => Finding::ok("rbac", format!("{account} has every permission it needs")),
        [] => Finding::warning("rbac", message, "Apply the roles of this release"),
        [only] if only == "patch pods" => {
            Finding::warning("rbac", message, "Grant it, or run with --reserve-nodes=false")
        }
        _ => Finding::failed(
            "rbac",
            message,
            "Apply the roles of this release, or pass --namespace and --service-account",
        ),
    })
}

async fn daemon_sets(client: &Client) -> anyhow::Result<Finding> {
    let tolerates = |set: &DaemonSet| {
        let pod = set.spec.template.spec.iter();
        let mut tolerations = pod.flat_map(|pod| pod.tolerations.iter().flatten());
        tolerations.any(|toleration| Toleration::from(toleration).tolerates(&Taint::reserved("any-claim")))
    };
    let sets = Api::<DaemonSet>::all(client.clone()).list(&Default::default()).await?;
    let late = sets.iter().filter(|set| !tolerates(set));
    let late: Vec<_> =
        late.map(|set| format!("{}/{}", set.namespace().unwrap_or_default(), set.name_any())).collect();
    if late.is_empty() {
        return Ok(Finding::ok("daemonsets", format!("all tolerate {}", taint::RESERVED)));
    }
    let message = format!(
        "these start late on a new node, as they do not tolerate {}: {}",
        taint::RESERVED,
        late.join(", ")
    );
    Ok(Finding::warning(
        "daemonsets",
        message,
        format!("Add the toleration {{key: {}, operator: Exists}}", taint::RESERVED),
    ))
}

async fn classes(client: &Client, findings: &mut Vec<Finding>) -> Vec<AzureNodeClass> {
    let listed = Api::<DeserializeGuard<AzureNodeClass>>::all(client.clone()).list(&Default::default()).await;
    let listed = match listed {
        Ok(listed) if !listed.items.is_empty() => listed.items,
        Err(error) if !matches!(&error, kube::Error::Api(status) if status.code == 404) => {
            findings.push(Finding::failed(
                "classes",
                error,
                "Run doctor as a user who may list AzureNodeClasses",
            ));
            Vec::new()
        }
        _ => {
            findings.push(Finding::warning("classes", "there is no AzureNodeClass to check", "Create one"));
            Vec::new()
        }
    };
    let readable = |class: DeserializeGuard<AzureNodeClass>| {
        let check = format!("class {}", class.name_any());
        let fix = "Use the release of tenon that installed the CRDs";
        class.0.map_err(|invalid| findings.push(Finding::failed(&check, invalid.error, fix))).ok()
    };
    listed.into_iter().filter_map(readable).collect()
}
