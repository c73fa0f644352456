//! One module for each command.

mod crds;

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the CustomResourceDefinitions, or write them to a folder
    Crds(crds::Args),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Crds(args) => crds::run(args),
        }
    }
}
