//! `tenon demo`: a sandbox, and a narrated tour of it.

mod narrator;
mod tour;

use std::{path::Path, process::ExitCode, time::Duration};

use anyhow::Context;
use tenon_report::output::{BOLD, DIM, PLAIN};
use tenon_sandbox::Sandbox;

use self::narrator::{Narrator, say};
use super::sandbox;

/// The shell's exit status for SIGINT.
const INTERRUPTED: u8 = 130;
/// Controller flags that shorten waits which take minutes in production.
const SHORT_WAITS: [&str; 5] = [
    "--catalog-refresh=2s",
    "--disruption-interval=1s",
    "--consolidation-validation=2s",
    "--min-drain-duration=1s",
    "--deletion-poll-interval=1s",
];

#[derive(clap::Args)]
pub struct Args {
    /// Leave the cluster up after the tour, until Ctrl-C
    #[arg(long)]
    keep: bool,
}

#[tokio::main]
pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let interrupted = crate::signals::interruption()?;
    let mut dir =
        tempfile::Builder::new().prefix("tenon-demo-").tempdir().context("cannot make a temporary folder")?;
    let mut is_over = false;
    // Dropping the tour stops the sandbox's processes.
    let outcome = tokio::select! {
        biased;
        () = interrupted => Ok(()),
        outcome = show(dir.path(), args.keep, &mut is_over) => outcome,
    };
    if outcome.as_ref().is_err_and(|error| !crate::is_broken_pipe(error)) {
        dir.disable_cleanup(true);
    }
    outcome.with_context(|| format!("the demo failed; its logs are in {}", dir.path().display()))?;
    Ok(if is_over { ExitCode::SUCCESS } else { ExitCode::from(INTERRUPTED) })
}

async fn show(dir: &Path, keep: bool, is_over: &mut bool) -> anyhow::Result<()> {
    say(BOLD, "\nTenon gives a Kubernetes cluster on Azure the cheapest nodes that run its pods.")?;
    say(
        PLAIN,
        "\nThis tour takes about a minute, and all of it runs on this machine: a real Kubernetes control\n\
         plane, Tenon's controller, an emulator of Azure, and a simulated kubelet for each VM.",
    )?;
    say(DIM, "\nStarting the sandbox, with waits shortened from minutes to seconds...")?;
    let mut options = sandbox::options(dir.to_owned())?;
    options.azure.boot_delay = Duration::from_secs(2);
    options.controller_flags = SHORT_WAITS.map(String::from).into();
    let sandbox = Sandbox::start(options).await?;

    let mut narrator = Narrator::new(sandbox.handle(), dir);
    tokio::select! {
        outcome = tour::run(&mut narrator) => outcome?,
        failure = sandbox.failure() => return Err(failure),
    }
    *is_over = true;
    if !keep {
        say(BOLD, "\nThat is the tour. Next:")?;
        say(
            PLAIN,
            "  tenon plan -f PATH    what your own manifests would cost\n  tenon demo --keep     the same cluster, to play with\n",
        )?;
        return Ok(());
    }
    say(BOLD, "\nThe cluster stays up until Ctrl-C. In another terminal:")?;
    let info = sandbox.handle().info();
    let folders = [std::env::current_exe()?, info.kubectl.clone()]
        .map(|program| quoted(program.parent().unwrap_or(dir)));
    let lines = format!(
        "  cd {}\n  export KUBECONFIG=$PWD/kubeconfig PATH={}:$PATH\n  kubectl scale deployment web --replicas=60\n  tenon status --watch\n",
        quoted(dir),
        folders.join(":"),
    );
    say(PLAIN, &lines)?;
    Err(sandbox.failure().await)
}

/// For pasting into a shell.
fn quoted(path: &Path) -> String {
    format!("'{}'", path.display().to_string().replace('\'', r"'\''"))
}
