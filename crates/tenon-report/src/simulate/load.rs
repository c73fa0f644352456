//! The load file: how many replicas each workload has over time, as CSV.

use std::{collections::HashMap, path::Path, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use csv::StringRecord;
use jiff::Timestamp;
use tenon_api::text;

use super::time::{self, Time};
use crate::input;

const MOST_BYTES: u64 = 128 << 20;
const MOST_ROWS: usize = 1_000_000;
const LONGEST_DAYS: u64 = 35;
/// The header is among this many first lines.
const HEADER_WITHIN: usize = 50;
pub(super) const MOST_PODS: usize = 20_000;

pub struct Load {
    name: String,
    /// Each as `namespace/name`, with the line that first names it.
    pub(super) workloads: Vec<(String, u64)>,
    /// In the order of time.
    pub(super) changes: Vec<Change>,
    /// The time of the first row, if the file has dates.
    pub(super) start: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Change {
    pub at: Duration,
    /// An index into the workloads.
    pub workload: usize,
    pub replicas: usize,
    /// A workload is redeployed whenever this changes.
    pub version: Option<u32>,
}

/// Which column holds what.
struct Columns {
    time: usize,
    namespace: Option<usize>,
    version: Option<usize>,
    /// The columns of the workload and of the replicas. Without them, each other column is a workload.
    long: Option<(usize, usize)>,
    header: StringRecord,
}

impl Columns {
    fn of(header: StringRecord) -> Option<Self> {
        let find = |names: &[&str]| {
            names.iter().find_map(|name| header.iter().position(|it| it.eq_ignore_ascii_case(name)))
        };
        let time = find(&["time", "timestamp", "datetime", "date"])
            .filter(|_| header.iter().filter(|it| !it.is_empty()).count() > 1)?;
        let long =
            find(&["workload", "deployment", "name"]).zip(find(&["replicas", "pods", "count", "value"]));
        Some(Self { time, namespace: find(&["namespace"]), version: find(&["version"]), long, header })
    }

    /// The workload and the replicas in each of a row's cells that has any.
    fn cells<'r>(&'r self, row: &'r StringRecord) -> Vec<(&'r str, &'r str)> {
        let cell = |at| row.get(at).unwrap_or_default();
        match self.long {
            Some((workload, replicas)) => vec![(cell(workload), cell(replicas))],
            None => {
                let others =
                    self.header.iter().enumerate().filter(|(at, name)| *at != self.time && !name.is_empty());
                others
                    .map(|(at, name)| (name, cell(at)))
                    .filter(|(_, replicas)| !replicas.is_empty())
                    .collect()
            }
        }
    }
}

fn reader(text: &str, separator: u8) -> csv::Reader<&[u8]> {
    let mut builder = csv::ReaderBuilder::new();
    builder
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .trim(csv::Trim::All)
        .from_reader(text.as_bytes())
}

/// A row's position is before the empty lines that precede it.
fn line_of(row: &StringRecord, text: &str) -> u64 {
    row.position().map_or(0, |position| {
        let empty = text.bytes().skip(position.byte() as usize).take_while(|byte| b"\r\n".contains(byte));
        position.line() + empty.filter(|byte| *byte == b'\n').count() as u64
    })
}

/// A dashboard's average may have a fraction. `1,200` and `1.200` could be that or a thousands separator.
fn replicas(cell: &str) -> Result<usize, String> {
    if let Some((whole, digits)) = cell
        .split_once(['.', ','])
        .filter(|(whole, digits)| digits.len() == 3 && (1..=3).contains(&whole.len()) && *whole != "0")
    {
        return Err(format!(
            "{cell:?} could be {whole}{digits} or about {whole}; write the replicas as a whole number"
        ));
    }
    match cell.replace(',', ".").parse::<f64>() {
        Ok(count) if (0.0..=MOST_PODS as f64).contains(&count) => Ok(count.round() as usize),
        _ => Err(format!("{:?} is not a number of replicas from 0 to {MOST_PODS}", text::shorten(cell, 60))),
    }
}

impl Load {
    /// A workload without a namespace is in `namespace`.
    pub fn read(path: &Path, namespace: &str) -> anyhow::Result<Self> {
        let name = input::display_name(path);
        ensure!(
            path.metadata().map_or(0, |it| it.len()) <= MOST_BYTES,
            "{name}: larger than the limit of 128 MiB"
        );
        Self::parse(&input::text(path).map_err(|error| anyhow!("{name}{error}"))?, name, namespace)
    }

    fn parse(text: &str, name: String, namespace: &str) -> anyhow::Result<Self> {
        ensure!(
            text.lines().nth(MOST_ROWS + HEADER_WITHIN).is_none(),
            "{name}: has more than the limit of 1,000,000 rows"
        );
        let with_header = |separator| {
            let mut rows = reader(text, separator).into_records();
            let columns = rows.by_ref().take(HEADER_WITHIN).find_map(|row| Columns::of(row.ok()?))?;
            Some((columns, rows))
        };
        let (columns, rows) = b",;\t|".iter().copied().find_map(with_header).with_context(|| {
            format!("{name}: found no header with the columns time, workload and replicas")
        })?;

        let mut load = Self { name, workloads: Vec::new(), changes: Vec::new(), start: None };
        let (mut numbers, mut versions, mut times) = (HashMap::new(), HashMap::new(), Vec::new());
        let mut last = (String::new(), None);
        for row in rows {
            let row = row.with_context(|| load.name.clone())?;
            // Files that were joined repeat their header.
            if row.iter().all(str::is_empty) || row == columns.header || row[0].starts_with('#') {
                continue;
            }
            let (line, cell) = (line_of(&row, text), |at| row.get(at).unwrap_or_default());
            let refuse = |cause: String| anyhow!("{}:{line}: {cause}", load.name);
            if last.0 != cell(columns.time) {
                last = (cell(columns.time).to_owned(), time::parse(cell(columns.time)));
            }
            let time = last.1.ok_or_else(|| {
                refuse(format!(
                    "{:?} is not a time such as 2026-01-05T08:00:00Z, or a duration such as 90m",
                    text::shorten(&last.0, 60)
                ))
            })?;
            for (workload, count) in columns.cells(&row) {
                let own = columns.namespace.map(cell).filter(|it| !it.is_empty()).unwrap_or(namespace);
                let id = if workload.contains('/') {
                    workload.to_lowercase()
                } else {
                    format!("{own}/{workload}").to_lowercase()
                };
                let workload = *numbers.entry(id).or_insert_with_key(|id| {
                    load.workloads.push((id.clone(), line));
                    load.workloads.len() - 1
                });
                let next = versions.len() as u32;
                let version = columns
                    .version
                    .map(cell)
                    .filter(|it| !it.is_empty())
                    .map(|it| *versions.entry(it.to_owned()).or_insert(next));
                load.changes.push(Change {
                    at: Duration::ZERO,
                    workload,
                    replicas: replicas(count).map_err(refuse)?,
                    version,
                });
                times.push((time, line));
                ensure!(
                    times.len() <= MOST_ROWS,
                    "{}: has more than the limit of 1,000,000 values",
                    load.name
                );
            }
        }
        load.set_times(&times)?;
        Ok(load)
    }

    /// `times` has the time and the line of each change.
    fn set_times(&mut self, times: &[(Time, u64)]) -> anyhow::Result<()> {
        let (name, has_dates) = (&self.name, |time: &Time| matches!(time, Time::At(_)));
        let (first, _) = times.first().with_context(|| format!("{name}: has no rows below its header"))?;
        if let Some((_, line)) = times.iter().find(|(time, _)| has_dates(time) != has_dates(first)) {
            bail!("{name}:{line}: dates and durations are mixed; use one or the other");
        }
        let reading = |order: usize| {
            let stamp = |(time, _): &(Time, u64)| match time {
                Time::At(readings) => readings[order],
                Time::FromStart(offset) => Timestamp::UNIX_EPOCH.checked_add(*offset).ok(),
            };
            let stamps: Vec<_> = times.iter().map(stamp).collect::<Option<_>>()?;
            let start = if has_dates(first) { *stamps.iter().min()? } else { Timestamp::UNIX_EPOCH };
            Some((start, stamps.iter().map(|it| it.duration_since(start).unsigned_abs()).collect::<Vec<_>>()))
        };
        let (start, offsets) = match (reading(0), reading(1)) {
            (Some((_, day_first)), Some((_, month_first))) if day_first != month_first => {
                let differing = day_first.iter().zip(&month_first).position(|(a, b)| a != b).unwrap_or(0);
                bail!(
                    "{name}:{}: the date could have its day or its month first; write it as 2026-01-05",
                    times[differing].1
                )
            }
            (day_first, month_first) => day_first
                .or(month_first)
                .with_context(|| format!("{name}: some dates have the day first, and others the month"))?,
        };
        let mut rows: Vec<_> = self
            .changes
            .iter()
            .zip(offsets)
            .zip(times)
            .map(|((change, at), (_, line))| (Change { at, ..*change }, *line))
            .collect();
        rows.sort_by_key(|(change, _)| (change.at, change.workload));
        let clash = |pair: &&[(Change, u64)]| {
            (pair[0].0.at, pair[0].0.workload) == (pair[1].0.at, pair[1].0.workload) && pair[0].0 != pair[1].0
        };
        if let Some([(change, earlier), (_, line)]) = rows.windows(2).find(clash) {
            bail!(
                "{name}:{line}: line {earlier} gives {} other replicas at the same time",
                self.workloads[change.workload].0
            );
        }
        let (end, line) = rows.last().map_or((Duration::ZERO, 0), |(change, line)| (change.at, *line));
        ensure!(
            end.as_secs() <= LONGEST_DAYS * 86_400,
            "{name}:{line}: the load lasts longer than the limit of {LONGEST_DAYS} days"
        );
        ensure!(!end.is_zero(), "{name}: all rows have the same time, and the run ends at the last row");
        (self.changes, self.start) =
            (rows.into_iter().map(|(change, _)| change).collect(), has_dates(first).then_some(start));
        Ok(())
    }

    pub fn span(&self) -> Duration {
        self.changes.last().map_or(Duration::ZERO, |change| change.at)
    }

    pub(super) fn locate(&self, line: u64) -> String {
        format!("{}:{line}", self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Vec<(u64, String, usize)>, String> {
        let load = Load::parse(text, "load.csv".into(), "shop").map_err(|error| error.to_string())?;
        Ok(load
            .changes
            .iter()
            .map(|it| (it.at.as_secs() / 60, load.workloads[it.workload].0.clone(), it.replicas))
            .collect())
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let clean = read("time,workload,replicas\n0,shop/web,2\n90m,shop/web,5\n").unwrap();
        assert_eq!(clean, [(0, "shop/web".into(), 2), (90, "shop/web".into(), 5)]);
        for text in [
            "Load, by time\n\nReplicas;TIME;Workload;Note\n5,0;1:30;web;\"a;b\"\n;;\n2;0:00;Web\n",
            "sep=\t\r\ntime\tnamespace\tname\tpods\r\n25/01/2026 23:00\tshop\tweb\t2\r\n26/01/2026 00:30\tshop\tweb\t4.8\r\n",
            "\"Time\",\"shop/web\",\n1/2/2026 8:00,2\n1/2/2026 9:00,\n1/2/2026 9:30,5\n",
        ] {
            assert_eq!(read(text).as_ref(), Ok(&clean), "{text}");
        }
    }

    #[test]
    fn bad_input_gets_its_line_and_cause() {
        for (rows, expected) in [
            ("0,web,1\nnoon,web,2", "load.csv:3: \"noon\" is not a time"),
            ("0,web,1\n\n1h,web,-2", "load.csv:4: \"-2\" is not a number of replicas"),
            ("0,web,1.200", "load.csv:2: \"1.200\" could be 1200 or about 1"),
            ("0,web,1\n2026-01-01,web,2", "load.csv:3: dates and durations are mixed"),
            ("1/2/2026,web,1\n1/3/2026,web,2", "load.csv:3: the date could have its day or its month first"),
            ("1h,web,1\n60m,web,2", "load.csv:3: line 2 gives shop/web other replicas"),
            ("0,web,1\n36d,web,2", "load.csv:3: the load lasts longer than the limit of 35 days"),
            ("0,web,1", "all rows have the same time"),
            ("", "has no rows"),
        ] {
            let error = read(&format!("time,workload,replicas\n{rows}")).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
        assert!(read("0,web,1").unwrap_err().contains("found no header"));
        assert!(read(&"\n".repeat(2_000_000)).unwrap_err().contains("1,000,000 rows"));
    }
}
