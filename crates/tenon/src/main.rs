//! The `tenon` command: its flags, and the wiring of the library crates that do the work.

mod commands;
mod connection;
mod footprint;
mod inert_flags;
mod logging;
mod manifests;
mod reference;
mod signals;
mod source;
mod wiring;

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

/// Joins the chain of causes. For an error from the API server it shows only the message: kube would print the
/// whole reply.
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

/// A reader such as `head` has closed the pipe, which is not a failure.
fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_api_error_shows_only_the_servers_message() {
        let refusal = kube::Error::Api(kube::core::Status::failure("pods is forbidden", "Forbidden").boxed());
        assert_eq!(
            describe(&anyhow::Error::new(refusal).context("cannot list")),
            "cannot list: pods is forbidden"
        );
    }
}
