//! What happened in a run, a line at a time, and which states it reached.

use std::{collections::BTreeSet, fmt::Write};

use jiff::Timestamp;
use serde_json::Value;
use tenon_runtime::now;
use tenon_sandbox::LoggedRequest;

use crate::{
    Event,
    kube::{Kind, Object},
};

/// The most lines of a timeline that are about objects. The scenario's own steps come on top.
const TIMELINE: usize = 40;

pub struct Trace {
    /// If not, it records no lines or events.
    is_kept: bool,
    start: Timestamp,
    lines: Vec<Line>,
    /// The reasons of Tenon's events, and the states that the models name.
    pub reached: BTreeSet<String>,
    pub(crate) events: Vec<Event>,
    pub(crate) writes: Vec<LoggedRequest>,
    /// The lines that the controller logged as errors.
    pub(crate) errors: Vec<String>,
}

struct Line {
    at: Timestamp,
    is_step: bool,
    text: String,
}

impl Trace {
    pub(crate) fn new(is_kept: bool) -> Self {
        Self {
            is_kept,
            start: now(),
            lines: Vec::new(),
            reached: BTreeSet::new(),
            events: Vec::new(),
            writes: Vec::new(),
            errors: Vec::new(),
        }
    }

    pub(crate) fn reach(&mut self, state: &str) {
        if !self.reached.contains(state) {
            self.reached.insert(state.to_owned());
        }
    }

    pub(crate) fn note(&mut self, text: String) {
        // Tokio numbers tasks across the whole process, so the number depends on what else has run.
        let text = match text.split_once(" panicked with message") {
            Some((task, message)) => format!(
                "{}panicked with message{message}",
                task.trim_end_matches(|c: char| c.is_ascii_digit())
            ),
            None => text,
        };
        self.lines.extend(self.is_kept.then(|| Line { at: now(), is_step: false, text }));
    }

    pub(crate) fn step(&mut self, text: String) {
        self.lines.push(Line { at: now(), is_step: true, text: format!("* {text}") });
    }

    pub(crate) fn event(&mut self, event: &Value) {
        if !self.is_kept {
            return;
        }
        let event = Event::from(event);
        self.reach(&event.reason);
        self.note(format!("event {} {}: {}", event.name, event.reason, event.message));
        self.events.push(event);
    }

    pub(crate) fn write(&mut self, write: &LoggedRequest) {
        self.writes.push(write.clone());
        let parts: Vec<_> = write.path.split('/').collect();
        let first =
            parts.iter().rposition(|it| *it == "providers" || *it == "default" || it.starts_with("v1"));
        let first =
            first.filter(|first| parts.len() - first > 1 && parts[first + 1] != "status").unwrap_or(3);
        let detail = [&write.size, &write.code]
            .map(|it| it.as_ref().map(|it| format!(" {it}")).unwrap_or_default())
            .concat();
        self.note(format!(
            "write {} {} {}{detail}",
            write.method,
            parts[first + 1..].join("/"),
            write.true_status()
        ));
    }

    pub(crate) fn change(&mut self, old: Option<&Object>, new: Option<&Object>) {
        let Some(object) =
            new.or(old).filter(|it| matches!(it.kind, Kind::Pod | Kind::Node | Kind::NodeClaim))
        else {
            return;
        };
        let state = new.map_or_else(|| "is gone".to_owned(), describe);
        if old.is_none_or(|old| describe(old) != state) {
            self.note(format!("{} {} {state}", object.kind.name(), object.name));
        }
    }

    fn render<'a>(&self, lines: impl Iterator<Item = &'a Line>) -> String {
        lines.fold(String::new(), |mut text, line| {
            let millis = line.at.duration_since(self.start).as_millis();
            let _ = writeln!(
                text,
                "{:3}:{:06.3} {}",
                millis / 60_000,
                (millis % 60_000) as f64 / 1000.0,
                line.text
            );
            text
        })
    }

    /// Every line, after its minutes and seconds from the start.
    pub fn text(&self) -> String {
        self.render(self.lines.iter())
    }

    /// The last lines, other than writes.
    pub(crate) fn tail(&self, count: usize) -> String {
        let lines: Vec<_> = self.lines.iter().filter(|line| !line.text.starts_with("write ")).collect();
        self.render(lines[lines.len().saturating_sub(count)..].iter().copied())
    }

    /// The scenario's last steps, and the last lines that name one of `subjects`.
    pub fn timeline(&self, subjects: &[String]) -> String {
        let is_about = |line: &Line| {
            !line.text.starts_with("write PATCH") && subjects.iter().any(|name| line.text.contains(name))
        };
        let (mut steps, mut others) = (0..TIMELINE / 2, 0..TIMELINE);
        let mut lines: Vec<_> = self
            .lines
            .iter()
            .rev()
            .filter(|line| {
                if line.is_step { steps.next().is_some() } else { is_about(line) && others.next().is_some() }
            })
            .collect();
        lines.reverse();
        self.render(lines.into_iter())
    }
}

fn describe(object: &Object) -> String {
    let mut words = Vec::new();
    if object.kind == Kind::Pod {
        let pod = object.pod();
        words.push(pod.kubelet.status.phase.clone());
        words.extend(pod.node().map(|node| format!("on {node}")));
        words.extend(pod.nominated_node.as_ref().map(|node| format!("preempting on {node}")));
    } else {
        words.extend(object.label("topology.kubernetes.io/zone").map(str::to_owned));
        words.extend(
            object
                .taints
                .iter()
                .filter(|_| object.kind == Kind::Node)
                .map(|it| format!("tainted {}", it.key)),
        );
        words.extend(
            object.record("tenon.dev/disruption")["reason"].as_str().map(|it| format!("chosen as {it}")),
        );
    }
    words.push(if object.is_ready { "Ready" } else { "not Ready" }.to_owned());
    words.extend(object.deleted_at.map(|_| "being deleted".to_owned()));
    words.dedup();
    words.join(", ")
}
