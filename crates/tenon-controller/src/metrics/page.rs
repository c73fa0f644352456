//! Samples written straight to a reply. The client library would hold each one, and has no summary.

use std::fmt::{self, Write};

use jiff::Timestamp;
use tenon_api::names::resource;

pub struct Page<'a> {
    out: &'a mut dyn Write,
    family: String,
}

impl<'a> Page<'a> {
    pub fn new(out: &'a mut dyn Write) -> Self {
        Self { out, family: String::new() }
    }

    /// Begins the family that the next samples belong to.
    pub fn family(&mut self, kind: &str, name: &str, help: &str) -> fmt::Result {
        name.clone_into(&mut self.family);
        writeln!(self.out, "# HELP {name} {help}.\n# TYPE {name} {kind}")
    }

    pub fn gauge(&mut self, name: &str, help: &str) -> fmt::Result {
        self.family("gauge", name, help)
    }

    /// A gauge without labels.
    pub fn single(&mut self, name: &str, help: &str, value: f64) -> fmt::Result {
        self.gauge(name, help)?;
        self.sample(&[], value)
    }

    pub fn sample(&mut self, labels: &[(&str, &str)], value: f64) -> fmt::Result {
        self.part("", labels, value)
    }

    /// A sample such as a summary's `_sum`.
    pub fn part(&mut self, suffix: &str, labels: &[(&str, &str)], value: f64) -> fmt::Result {
        self.out.write_str(&self.family)?;
        self.out.write_str(suffix)?;
        for (position, (name, text)) in labels.iter().enumerate() {
            let opening = if position == 0 { '{' } else { ',' };
            if text.bytes().any(|byte| matches!(byte, b'\\' | b'"' | b'\n')) {
                let text = text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
                write!(self.out, "{opening}{name}=\"{text}\"")?;
            } else {
                write!(self.out, "{opening}{name}=\"{text}\"")?;
            }
        }
        writeln!(self.out, "{} {value}", if labels.is_empty() { "" } else { "}" })
    }

    /// Adds the label `resource_type`, and gives CPU in cores.
    pub fn resource(&mut self, labels: &[(&str, &str)], name: &str, amount: i64) -> fmt::Result {
        let value = if name == resource::CPU { amount as f64 / 1000.0 } else { amount as f64 };
        self.sample(&[labels, &[("resource_type", &name.to_lowercase().replace('-', "_"))]].concat(), value)
    }
}

pub fn word(value: bool) -> &'static str {
    if value { "true" } else { "false" }
}

/// Never negative, whatever another machine's clock said.
pub fn seconds_since(time: Timestamp) -> f64 {
    tenon_runtime::now().duration_since(time).as_secs_f64().max(0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_value_cannot_break_out_of_its_quotes() {
        let mut text = String::new();
        let mut page = Page::new(&mut text);
        page.gauge("g", "Help").unwrap();
        page.resource(&[("reason", "a\"} 1\n\\")], "cpu", 1500).unwrap();
        assert_eq!(text.lines().nth(2), Some(r#"g{reason="a\"} 1\n\\",resource_type="cpu"} 1.5"#));
    }
}
