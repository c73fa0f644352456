//! A report as one HTML file that loads nothing and runs no script.

use std::{collections::BTreeMap, fmt::Display};

use minijinja::{AutoEscape, Environment, value::Serde};
use serde::Serialize;
use tenon_api::{Resources, text};

use crate::output::{self, Format, Page, Report};

/// A table shows this many rows, and folds the rest away.
const ROWS_SHOWN: usize = 25;
/// The width and height of a chart's own coordinates. The page stretches them.
const CANVAS: f64 = 1000.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum SharedFormat {
    #[default]
    Table,
    Json,
    Html,
}

/// A report that can be sent to a colleague.
pub trait Shared: Report {
    fn document(&self) -> Document;

    fn print_as(&self, format: SharedFormat) -> anyhow::Result<()> {
        match format {
            SharedFormat::Table => Ok(self.print(Format::Table)?),
            SharedFormat::Json => Ok(self.print(Format::Json)?),
            SharedFormat::Html => Ok(Page::verbatim(self.document().render()?).print()?),
        }
    }
}

/// In the order in which the page shows it.
#[derive(Default, Serialize)]
pub struct Document {
    pub title: &'static str,
    /// The answer, in one sentence.
    pub headline: String,
    pub figures: Vec<Figure>,
    pub warnings: Vec<String>,
    pub charts: Vec<Chart>,
    pub tables: Vec<Table>,
    pub assumptions: Vec<String>,
}

impl Document {
    pub fn render(&self) -> Result<String, minijinja::Error> {
        let mut environment = Environment::new();
        environment.set_auto_escape_callback(|_| AutoEscape::Html);
        Ok(environment.render_str(include_str!("page.html"), Serde(self))? + "\n")
    }
}

#[derive(Serialize)]
pub struct Figure {
    label: &'static str,
    value: String,
    detail: String,
}

impl Figure {
    pub fn new(label: &'static str, value: impl Display, detail: impl Display) -> Self {
        Self { label, value: value.to_string(), detail: detail.to_string() }
    }

    /// An amount a month, with that of an hour below it.
    pub fn monthly(label: &'static str, hourly: f64) -> Self {
        Self::new(label, dollars(output::monthly(hourly)), format!("a month, or ${hourly:.3} an hour"))
    }
}

/// `$12,345` or, below a thousand, `$123.45`.
pub fn dollars(amount: f64) -> String {
    if amount.abs() < 1000.0 {
        return format!("${amount:.2}");
    }
    let digits = format!("{:.0}", amount.abs());
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    format!("{}${}", if amount < 0.0 { "-" } else { "" }, groups.join(","))
}

#[derive(Serialize)]
pub struct Cell {
    text: String,
    /// The percentage that a bar behind the text fills.
    bar: Option<u8>,
}

impl Cell {
    pub fn text(text: impl Display) -> Self {
        Self { text: text::printable(&text.to_string()), bar: None }
    }

    pub fn bar(share: f64) -> Self {
        let percent = if share.is_finite() { (share * 100.0).round() } else { 0.0 };
        Self { text: format!("{percent}%"), bar: Some(percent.clamp(0.0, 100.0) as u8) }
    }
}

#[derive(Serialize)]
pub struct Table {
    heading: String,
    /// Each with whether it is aligned to the right.
    columns: Vec<(&'static str, bool)>,
    shown: Vec<Vec<Cell>>,
    folded: Vec<Vec<Cell>>,
}

/// A node, as a row of a table.
pub struct NodeRow {
    pub name: String,
    /// With the capacity type, if that is not on demand.
    pub size: String,
    pub price: Option<f64>,
    pub requests: Resources,
    pub allocatable: Resources,
    pub pods: String,
}

impl Table {
    /// A column whose name starts with `>` is aligned to the right. The page leaves out a table without rows.
    pub fn new<const N: usize>(
        heading: impl Display,
        columns: [&'static str; N],
        rows: impl IntoIterator<Item = [Cell; N]>,
    ) -> Self {
        let mut rows = rows.into_iter().map(Vec::from);
        Self {
            heading: heading.to_string(),
            columns: columns.map(|name| (name.trim_start_matches('>'), name.starts_with('>'))).into(),
            shown: rows.by_ref().take(ROWS_SHOWN).collect(),
            folded: rows.collect(),
        }
    }

    /// The nodes by size, dearest first, and then one by one.
    pub fn of_nodes(heading: &str, nodes: &[NodeRow]) -> [Self; 2] {
        let bars = |used: &Resources, room: &Resources| {
            [Cell::bar(used.cpu as f64 / room.cpu as f64), Cell::bar(used.memory as f64 / room.memory as f64)]
        };
        let mut sizes = BTreeMap::<&str, (usize, f64, Resources, Resources)>::new();
        for node in nodes {
            let (count, price, used, room) = sizes.entry(&node.size).or_default();
            (*count, *price) = (*count + 1, *price + node.price.unwrap_or(0.0));
            *used += &node.requests;
            *room += &node.allocatable;
        }
        let mut sizes = Vec::from_iter(sizes);
        sizes.sort_by(|(_, a), (_, b)| b.1.total_cmp(&a.1));
        let by_size = sizes.into_iter().map(|(size, (count, price, used, room))| {
            let [cpu, memory] = bars(&used, &room);
            [Cell::text(size), Cell::text(count), cpu, memory, Cell::text(dollars(output::monthly(price)))]
        });
        let by_node = nodes.iter().map(|node| {
            let [cpu, memory] = bars(&node.requests, &node.allocatable);
            [
                Cell::text(&node.name),
                Cell::text(&node.size),
                cpu,
                memory,
                Cell::text(output::price(node.price)),
                Cell::text(&node.pods),
            ]
        });
        [
            Self::new(
                format!("{heading}, by size"),
                ["Size", ">Nodes", "CPU", "Memory", ">List price a month"],
                by_size,
            ),
            Self::new(heading, ["Node", "Size", "CPU", "Memory", ">An hour", "Pods"], by_node),
        ]
    }
}

impl NodeRow {
    pub fn size_name(size: &str, capacity_type: &str) -> String {
        if capacity_type == tenon_api::names::SPOT { format!("{size} (spot)") } else { size.to_owned() }
    }

    pub fn of(node: &tenon_planner::Node) -> Self {
        use tenon_api::names::label::{CAPACITY_TYPE, INSTANCE_TYPE};
        Self {
            name: node.name.clone(),
            size: Self::size_name(
                node.label(INSTANCE_TYPE).unwrap_or("unknown"),
                node.label(CAPACITY_TYPE).unwrap_or_default(),
            ),
            price: tenon_planner::bill::Meter::of_node(node).map(|meter| meter.price),
            requests: node.requested(),
            allocatable: node.allocatable.clone(),
            pods: node.movable_pods().count().to_string(),
        }
    }

    /// In the order of their names.
    pub fn all<'a>(nodes: impl IntoIterator<Item = &'a std::sync::Arc<tenon_planner::Node>>) -> Vec<Self> {
        let mut rows: Vec<_> = nodes.into_iter().map(|node| Self::of(node)).collect();
        rows.sort_by(|a, b| text::natural_order(&a.name, &b.name));
        rows
    }
}

/// Lines over one period of time.
#[derive(Serialize)]
pub struct Chart {
    heading: &'static str,
    /// From the top down.
    y_labels: Vec<String>,
    x_labels: Vec<String>,
    /// Each line's name, and its points as SVG writes them.
    lines: Vec<(String, String)>,
}

impl Chart {
    /// Each line's values are evenly spaced over `span`.
    pub fn new(
        heading: &'static str,
        unit: &str,
        span: std::time::Duration,
        lines: Vec<(String, Vec<f64>)>,
    ) -> Self {
        let highest = lines.iter().flat_map(|(_, values)| values).copied().fold(1e-3, f64::max);
        let magnitude = 10_f64.powf((highest / 4.0).log10().floor());
        let steps = [1.0, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 7.5].map(|step| step * magnitude);
        let step = steps.into_iter().find(|step| 4.0 * step >= highest).unwrap_or(10.0 * magnitude);
        let points = |values: Vec<f64>| {
            let width = CANVAS / values.len().max(1) as f64;
            let point = |(at, value): (usize, &f64)| {
                format!("{:.1},{:.1}", (at as f64 + 0.5) * width, CANVAS * (1.0 - value / (4.0 * step)))
            };
            values.iter().enumerate().map(point).collect::<Vec<_>>().join(" ")
        };
        Self {
            heading,
            y_labels: (0..=4)
                .rev()
                .map(|line| format!("{unit}{}", output::rounded(step * f64::from(line))))
                .collect(),
            x_labels: (0..=4).map(|line| text::duration(span * line / 4)).collect(),
            lines: lines.into_iter().map(|(name, values)| (name, points(values))).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_text_stays_text_and_long_tables_fold() {
        let hostile = "</td><script>alert(\"1\")</script>";
        let table = Table::new(hostile, ["Name"], (0..30).map(|_| [Cell::text(hostile)]));
        let chart = Chart::new(
            "Cost",
            "$",
            std::time::Duration::from_hours(4),
            vec![(hostile.into(), vec![0.0, 7.0])],
        );
        let document = Document {
            headline: hostile.into(),
            warnings: vec![hostile.into()],
            tables: vec![table],
            charts: vec![chart],
            ..Document::default()
        };
        let page = document.render().unwrap();
        assert!(!page.contains("<script") && page.matches("&lt;script&gt;").count() >= 34);
        assert!(page.contains("5 more rows") && page.contains("250.0,1000.0 750.0,125.0"), "{page}");
    }

    #[test]
    fn large_amounts_are_grouped() {
        assert_eq!([12.345, 1234.5, -1_234_567.0].map(dollars), ["$12.35", "$1,234", "-$1,234,567"]);
    }
}
