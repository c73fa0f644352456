//! What commands print: JSON, or text that is safe for a terminal.

use std::{
    collections::HashMap,
    env,
    fmt::Display,
    io::{self, IsTerminal, Write},
};

use clap::builder::styling::{AnsiColor, Style};
use comfy_table::{CellAlignment, presets};
use jiff::Timestamp;
use serde::Serialize;
use tenon_api::{
    ResourceList, Resources,
    text::{self, printable},
};

/// 8,760 hours a year, divided by 12.
const HOURS_A_MONTH: f64 = 730.0;

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARNING: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Json,
}

/// A command's result, in both formats.
pub trait Report: Serialize {
    fn write(&self, page: &mut Page);

    fn print(&self, format: Format) -> io::Result<()> {
        let mut page = Page::default();
        match format {
            Format::Table => self.write(&mut page),
            Format::Json => page.text = serde_json::to_string_pretty(self)? + "\n",
        }
        page.print()
    }
}

/// Text for standard output. Control characters in what is added are escaped.
pub struct Page {
    text: String,
    colored: bool,
}

impl Default for Page {
    fn default() -> Self {
        let is_color_off = env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
            || env::var_os("TERM").is_some_and(|term| term == "dumb");
        Self { text: String::new(), colored: io::stdout().is_terminal() && !is_color_off }
    }
}

impl Page {
    /// For a format that has done its own escaping.
    pub(crate) fn verbatim(text: String) -> Self {
        Self { text, colored: false }
    }

    /// Adds to the current line.
    pub fn span(&mut self, style: Style, text: impl Display) -> &mut Self {
        let style = if self.colored { style } else { PLAIN };
        self.text += &format!("{style}{}{style:#}", printable(&text.to_string()));
        self
    }

    pub fn line(&mut self, style: Style, text: impl Display) -> &mut Self {
        self.span(style, text).text.push('\n');
        self
    }

    /// One empty line between what came before and what follows.
    pub fn gap(&mut self) -> &mut Self {
        if !self.text.is_empty() && !self.text.ends_with("\n\n") {
            self.text.push('\n');
        }
        self
    }

    /// A heading and its indented lines, or nothing if there are none.
    pub fn section(&mut self, style: Style, heading: &str, lines: impl IntoIterator<Item = impl Display>) {
        for (index, line) in lines.into_iter().enumerate() {
            if index == 0 {
                self.gap().line(style.bold(), heading);
            }
            self.line(PLAIN, format_args!("  {line}"));
        }
    }

    /// Columns in kubectl's manner, or nothing if there are no rows. A heading that starts with `>`
    /// is aligned to the right.
    pub fn table<const N: usize>(
        &mut self,
        headings: [&str; N],
        rows: impl IntoIterator<Item = (Style, [String; N])>,
    ) {
        let mut table = comfy_table::Table::new();
        table.load_style(presets::NOTHING).set_header(headings.map(|text| text.trim_start_matches('>')));
        let mut styles = vec![BOLD];
        for (style, cells) in rows {
            table.add_row(cells.map(|cell| printable(&cell)));
            styles.push(style);
        }
        for (column, heading) in table.column_iter_mut().zip(headings) {
            column.set_padding((0, 2));
            if heading.starts_with('>') {
                column.set_cell_alignment(CellAlignment::Right);
            }
        }
        if !table.is_empty() {
            self.gap();
            table.lines().zip(styles).for_each(|(line, style)| _ = self.line(style, line.trim_end()));
        }
    }

    /// Prints what has been added since the last call.
    pub fn print(&mut self) -> io::Result<()> {
        let mut stdout = io::stdout().lock();
        stdout.write_all(std::mem::take(&mut self.text).as_bytes())?;
        stdout.flush()
    }
}

/// Prints a line of progress. A failure to print is ignored, so that a closed pipe does not interrupt the work.
pub fn say(message: impl Display) {
    let _ = writeln!(io::stdout(), "{}", printable(&message.to_string()));
}

/// `a, b and 3 more: text`, once for each text, in the order of first appearance.
pub fn grouped<'a>(entries: impl IntoIterator<Item = (&'a str, String)>) -> Vec<String> {
    let mut groups = HashMap::<String, (usize, Vec<&str>)>::new();
    for (position, (name, text)) in entries.into_iter().enumerate() {
        groups.entry(text).or_insert((position, Vec::new())).1.push(name);
    }
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, (position, _))| *position);
    groups.into_iter().map(|(text, (_, names))| format!("{}: {text}", text::list(names, 3))).collect()
}

pub fn before_and_after(page: &mut Page, before: f64, after: f64) {
    page.gap().line(PLAIN, format_args!("Before  {}", cost(before)));
    page.line(PLAIN, format_args!("After   {}", cost(after)));
}

/// Unlike `eprintln!`, this does not panic if standard error is closed.
pub fn warn(message: impl Display) {
    let _ = writeln!(io::stderr(), "warning: {}", printable(&message.to_string()));
}

/// For a format that has no place for notes.
pub fn note(message: impl Display) {
    let _ = writeln!(io::stderr(), "note: {}", printable(&message.to_string()));
}

/// `$0.1720`, or `-` for an unknown price.
pub fn price(hourly: Option<f64>) -> String {
    hourly.map_or_else(|| "-".to_owned(), |hourly| format!("${hourly:.4}"))
}

/// `$0.172 an hour, $125.56 a month`.
pub fn cost(hourly: f64) -> String {
    format!("${hourly:.3} an hour, ${:.2} a month", monthly(hourly))
}

pub fn monthly(hourly: f64) -> f64 {
    rounded(hourly * HOURS_A_MONTH)
}

/// Drops the floating-point error that adding prices leaves. Adding zero turns -0 into 0.
pub fn rounded(dollars: f64) -> f64 {
    (dollars * 1e8).round() / 1e8 + 0.0
}

pub fn cores(millicores: i64) -> String {
    trimmed(millicores as f64 / 1000.0)
}

pub fn gib(bytes: i64) -> String {
    trimmed(bytes as f64 / f64::from(1 << 30)) + "Gi"
}

fn trimmed(number: f64) -> String {
    format!("{number:.2}").trim_end_matches('0').trim_end_matches('.').to_owned()
}

/// `3m20s`, or `-` for an unknown time.
pub fn age(since: Option<Timestamp>, now: Timestamp) -> String {
    let elapsed = since.map(|since| now.duration_since(since).try_into().unwrap_or_default());
    elapsed.map_or_else(|| "-".to_owned(), text::duration)
}

/// Two bars, for how much of the CPU and of the memory is requested.
pub fn usage_bars(requests: &ResourceList, allocatable: &ResourceList) -> (String, String) {
    let (used, total) = (Resources::from(requests), Resources::from(allocatable));
    (bar(used.cpu, total.cpu), bar(used.memory, total.memory))
}

/// `█████░░░  62%`.
fn bar(used: i64, total: i64) -> String {
    const WIDTH: usize = 8;
    let share = if total > 0 { used as f64 / total as f64 } else { 0.0 };
    let full = ((share * WIDTH as f64).round() as usize).min(WIDTH);
    format!("{}{} {:3.0}%", "█".repeat(full), "░".repeat(WIDTH - full), share * 100.0)
}
