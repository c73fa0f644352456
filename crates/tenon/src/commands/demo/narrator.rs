//! Prints the tour: its text, the commands that it runs, and the cluster's events.

use std::{
    collections::BTreeSet,
    io::{self, IsTerminal},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use clap::builder::styling::{AnsiColor, Style};
use k8s_openapi::api::core::v1::Event;
use kube::{Api, ResourceExt, api::ListParams};
use tenon_planner::drift;
use tenon_report::output::{BOLD, DIM, GOOD, PLAIN, Page, WARNING};
use tenon_sandbox::Handle;

const ACCENT: Style = AnsiColor::Cyan.on_default();
const LONGEST_WAIT: Duration = Duration::from_secs(180);
const POLL: Duration = Duration::from_millis(300);
/// The events that are steps in a node's life. Of the others, only warnings are shown.
const SHOWN_REASONS: [&str; 7] =
    ["Planned", "Launched", "Initialized", "Drifted", "DisruptionTerminating", "Evicted", "Finalized"];

pub struct Narrator<'a> {
    pub sandbox: &'a Handle,
    dir: PathBuf,
    chapter_began: Instant,
    seen: BTreeSet<String>,
}

pub fn say(style: Style, lines: &str) -> io::Result<()> {
    let mut page = Page::default();
    lines.split('\n').for_each(|line| {
        _ = page.line(style, if line.is_empty() { String::new() } else { format!("  {line}") })
    });
    page.print()
}

/// Gives a person time to read. It does not wait if the output is not a terminal.
async fn wait_for_reader(seconds: u64) {
    if io::stdout().is_terminal() {
        tokio::time::sleep(Duration::from_secs(seconds)).await;
    }
}

impl<'a> Narrator<'a> {
    pub fn new(sandbox: &'a Handle, dir: &Path) -> Self {
        Self { sandbox, dir: dir.to_owned(), chapter_began: Instant::now(), seen: BTreeSet::new() }
    }

    pub async fn chapter(&mut self, title: &str, story: &str) -> io::Result<()> {
        wait_for_reader(2).await;
        let rule = "─".repeat(96_usize.saturating_sub(title.len()));
        Page::default()
            .line(PLAIN, "")
            .span(ACCENT.bold(), title)
            .line(DIM, format_args!(" {rule}"))
            .print()?;
        say(PLAIN, story)?;
        wait_for_reader(2).await;
        self.chapter_began = Instant::now();
        Ok(())
    }

    /// Writes a manifest where the commands run.
    pub fn write_file(&self, name: &str, text: &str) -> anyhow::Result<()> {
        std::fs::write(self.dir.join(name), text)
            .with_context(|| format!("cannot write {name} in {}", self.dir.display()))
    }

    /// Shows a kubectl or tenon command, runs it, and shows what it printed.
    pub async fn run(&self, line: &str) -> anyhow::Result<()> {
        Page::default().line(PLAIN, "").span(GOOD.bold(), "  $ ").line(BOLD, line).print()?;
        let mut words = line.split(' ');
        let mut command = match words.next() {
            Some("kubectl") => self.sandbox.kubectl(),
            _ => Command::new(std::env::current_exe()?),
        };
        command.args(words).current_dir(&self.dir).env("KUBECONFIG", &self.sandbox.info().kubeconfig);
        let mut command = tokio::process::Command::from(command);
        // The child gets its own process group, so that Ctrl-C reaches only the tour, which then kills the child.
        let output = command.stdin(Stdio::null()).process_group(0).kill_on_drop(true).output().await?;
        ensure!(
            output.status.success(),
            "`{line}` failed: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        );
        let printed = String::from_utf8_lossy(&output.stdout);
        let result = printed.split("\nNotes\n").next().unwrap_or_default().trim_end();
        if !result.is_empty() {
            say(PLAIN, result)?;
        }
        Ok(())
    }

    /// Prints the controller's events as they come, until `is_over`.
    pub async fn watch(
        &mut self,
        awaited: &str,
        mut is_over: impl AsyncFnMut(&Handle) -> anyhow::Result<bool>,
    ) -> anyhow::Result<()> {
        say(PLAIN, "")?;
        let mut was_over = false;
        loop {
            self.print_events().await?;
            // One more round lets the last events arrive.
            if was_over {
                return Ok(());
            }
            was_over = is_over(self.sandbox).await?;
            ensure!(self.chapter_began.elapsed() < LONGEST_WAIT, "gave up waiting for {awaited}");
            tokio::time::sleep(POLL).await;
        }
    }

    async fn print_events(&mut self) -> anyhow::Result<()> {
        let api = Api::<Event>::default_namespaced(self.sandbox.client());
        let mut events = api.list(&ListParams::default().fields("source=karpenter")).await?.items;
        events.retain(|event| self.seen.insert(event.name_any()));
        events.sort_by_key(|event| event.resource_version().and_then(|version| version.parse::<u64>().ok()));
        let mut page = Page::default();
        for event in events {
            let (subject, is_warning) = (event.involved_object, event.type_.as_deref() == Some("Warning"));
            let [kind, name, reason, message] =
                [subject.kind, subject.name, event.reason, event.message].map(Option::unwrap_or_default);
            // A Node repeats its claim's events, and the Drifted event already says that a size is gone.
            let is_repeat = kind == "Node" || reason == drift::reason::SIZE_GONE;
            let is_shown = is_warning || SHOWN_REASONS.contains(&reason.as_str());
            if let Some(message) = outcome(&reason, &message).filter(|_| !is_repeat && is_shown) {
                page.span(DIM, format_args!("  {:3}s  ", self.chapter_began.elapsed().as_secs()));
                page.span(if is_warning { WARNING } else { ACCENT }, format_args!("{reason:21}  "));
                page.span(DIM, format_args!("{name:22}  ")).line(PLAIN, message);
            }
        }
        Ok(page.print()?)
    }
}

/// A condition's event starts with its status. One that is still unknown has no outcome yet.
fn outcome<'a>(reason: &str, message: &'a str) -> Option<&'a str> {
    match message.strip_prefix(reason).and_then(|rest| rest.strip_prefix(" is ")) {
        Some(status) if status.starts_with("Unknown") => None,
        Some(status) if status.starts_with("True") => status.split_once(": ").map(|(_, outcome)| outcome),
        _ => Some(message),
    }
}
