//! `tenon completions`: a completion script for a shell.

use std::{io::Write, process::ExitCode};

use clap::CommandFactory;

#[derive(clap::Args)]
#[command(after_help = "For this session of bash: source <(tenon completions bash)")]
pub struct Args {
    shell: clap_complete::Shell,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    // The generator panics on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut crate::Cli::command(), "tenon", &mut script);
    std::io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}
