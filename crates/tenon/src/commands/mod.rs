//! One module for each command.

mod agent;
mod catalog;
mod commitments;
mod completions;
mod cost;
mod crds;
#[cfg(feature = "sandbox")]
mod demo;
mod diff;
mod doctor;
mod explain;
mod migrate;
mod pause;
mod plan;
mod resume;
mod retry;
mod run;
#[cfg(feature = "sandbox")]
mod sandbox;
mod setup;
#[cfg(feature = "sandbox")]
mod simulate;
mod smoke;
mod status;
mod uninstall;

use std::process::ExitCode;

use tenon_report::output::Format;

use crate::source::{SizeArgs, Source};

/// The flags of each command that reports on a cluster or a dump.
#[derive(clap::Args)]
struct Query {
    /// How to print the result
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    sizes: SizeArgs,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Take a one-minute tour in a local sandbox
    #[cfg(feature = "sandbox")]
    Demo(demo::Args),
    /// Show the cheapest nodes for a set of workloads, with no cluster and no cloud
    Plan(plan::Args),
    /// Run manifests through a day or a week of their load, and report the cost, evictions and waiting
    #[cfg(feature = "sandbox")]
    Simulate(simulate::Args),
    /// Split a cluster's bill by namespace or label
    Cost(cost::Args),
    /// Declare reserved instances and savings plans
    #[command(subcommand)]
    Commitments(commitments::Action),
    /// List VM sizes and prices, or export them for --catalog
    Catalog(catalog::Args),
    /// Show pools and nodes with their fill, price and drift
    Status(status::Args),
    /// Say why a pod is pending, or why a node has its size, drifted, stays or is still draining
    Explain(explain::Args),
    /// Show which nodes a change to pools or classes would replace, before applying it
    Diff(diff::Args),
    /// Write the files that install Tenon on a cluster. Runs nothing and contacts nothing
    #[command(subcommand)]
    Setup(setup::Platform),
    /// Check CRDs, roles, credentials, classes and quota, and change nothing
    Doctor(Box<doctor::Args>),
    /// Convert Karpenter's NodePools and AKSNodeClasses, and list what does not carry over
    Migrate(migrate::Args),
    /// Stop every eviction and deletion at once
    Pause(pause::Args),
    /// Carry on after a pause, or with a halted rollout
    Resume(resume::Args),
    /// Forget avoided offerings and back-offs, as after a quota was raised
    Retry(retry::Args),
    /// Remove Tenon's objects, and either delete its nodes or leave them running
    Uninstall(Box<uninstall::Args>),
    /// Print a completion script for a shell
    Completions(completions::Args),
    /// Run the controller
    Run(Box<run::Args>),
    /// Report this node's eviction and maintenance notices. The chart runs it on each node
    Agent(agent::Args),
    /// Print the CustomResourceDefinitions, or write them to a folder
    Crds(crds::Args),
    /// Print a page of docs/reference
    #[command(hide = true)]
    Reference { page: crate::reference::Page },
    /// Run a local cluster with an emulated Azure
    #[cfg(feature = "sandbox")]
    Sandbox(sandbox::Args),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Plan(args) => plan::run(args),
            #[cfg(feature = "sandbox")]
            Self::Simulate(args) => simulate::run(args),
            Self::Cost(args) => cost::run(args),
            Self::Commitments(action) => commitments::run(action),
            Self::Catalog(args) => catalog::run(args),
            Self::Status(args) => status::run(args),
            Self::Explain(args) => explain::run(args),
            Self::Diff(args) => diff::run(args),
            #[cfg(feature = "sandbox")]
            Self::Demo(args) => demo::run(args),
            Self::Setup(platform) => setup::run(platform),
            Self::Doctor(args) => doctor::run(*args),
            Self::Migrate(args) => migrate::run(args),
            Self::Pause(args) => pause::pause(args),
            Self::Resume(args) => resume::run(args),
            Self::Retry(args) => retry::run(args),
            Self::Uninstall(args) => uninstall::run(*args),
            Self::Completions(args) => completions::run(args),
            Self::Run(args) => {
                crate::footprint::restart_with_defaults();
                run::run(*args)
            }
            Self::Agent(args) => agent::run(args),
            Self::Crds(args) => crds::run(args),
            Self::Reference { page } => page.print(&crds::definitions()),
            #[cfg(feature = "sandbox")]
            Self::Sandbox(args) => sandbox::run(args),
        }
    }
}
