//! The `tenon` command.

mod cluster;
mod commands;
mod connection;
mod explanation;
mod footprint;
mod inert_flags;
mod input;
mod logging;
mod manifests;
mod migration;
mod output;
mod reference;
mod reports;
mod signals;

use std::process::ExitCode;

use clap::Parser;

/// A Kubernetes node provisioner for Azure.
#[derive(Parser)]
#[command(name = "tenon", version, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    // Fails only if a provider is installed already.
    #[expect(
        deprecated,
        reason = "kube and rcgen use ring, and a second TLS provider would double the build"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    match cli.command.run() {
        Ok(code) => code,
        Err(error) if is_broken_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            let lines: Vec<_> = describe(&error).lines().map(tenon_api::text::printable).collect();
            eprintln!("error: {}", lines.join("\n"));
            ExitCode::FAILURE
        }
    }
}

/// The chain of causes. Of the API server's refusal it keeps the message, where kube prints the whole reply.
fn describe(error: &anyhow::Error) -> String {
    let mut causes = Vec::new();
    for cause in error.chain() {
        if let Some(kube::Error::Api(status)) = cause.downcast_ref() {
            causes.push(status.message.clone());
            break;
        }
        causes.push(cause.to_string());
    }
    causes.join(": ")
}

/// A reader such as `head` has seen enough.
fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_is_told_in_the_api_servers_words() {
        let refusal = kube::Error::Api(kube::core::Status::failure("pods is forbidden", "Forbidden").boxed());
        assert_eq!(
            describe(&anyhow::Error::new(refusal).context("cannot list")),
            "cannot list: pods is forbidden"
        );
    }
}
