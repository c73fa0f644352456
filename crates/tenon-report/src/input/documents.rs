//! Splits text into objects. It reads YAML documents, streams of JSON values, and Lists.

use std::{cell::Cell, fmt, rc::Rc};

use anyhow::anyhow;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::{Origin, PathStep, Sink};

/// The JSON parser has the same limit built in.
const MAX_DEPTH: usize = 128;

pub struct Document<'a> {
    pub text: &'a str,
    pub first_line: usize,
}

/// What YAML aliases may still add to the whole input. Only what a document expands to beyond its own length counts.
/// So a dump of any size passes, but small documents whose aliases expand exponentially ("billion laughs") do not,
/// however many there are.
#[derive(Clone, Copy)]
pub struct AliasAllowance {
    values: usize,
    bytes: usize,
}

impl Default for AliasAllowance {
    fn default() -> Self {
        Self { values: 1_000_000, bytes: 64 << 20 }
    }
}

pub fn read(file: &str, text: &str, allowance: &mut AliasAllowance, sink: &mut Sink) -> anyhow::Result<()> {
    for document in split(text) {
        if is_json(document.text) {
            read_json(file, &document, sink)?;
        } else if document.text.lines().any(has_content) {
            let mut reader = Reader::new(file, &document, sink);
            let (length, used) = (document.text.len(), Rc::new(Cell::new((0, 0))));
            let report = Rc::clone(&used);
            let options = yaml_options(length, *allowance)
                .with_budget_report(move |it| report.set((it.nodes, it.total_scalar_bytes)));
            let parsed =
                serde_saphyr::with_deserializer_from_str_with_options(document.text, options, |yaml| {
                    Root(&mut reader).deserialize(yaml)
                });
            reader.finish(parsed.map_err(|error| {
                let line = error.location().and_then(|at| usize::try_from(at.line()).ok());
                (
                    line.unwrap_or(1),
                    syntax_cause("YAML", &error.render_with_formatter(&serde_saphyr::UserMessageFormatter)),
                )
            }))?;
            let (values, bytes) = used.get();
            allowance.values = allowance.values.saturating_sub(values.saturating_sub(length));
            allowance.bytes = allowance.bytes.saturating_sub(bytes.saturating_sub(length));
        }
    }
    Ok(())
}

/// Splits at `---` and `...` as kubectl does, which keeps anchors within one document.
fn split(text: &str) -> Vec<Document<'_>> {
    let mut documents = Vec::new();
    let (mut start, mut first_line, mut offset) = (0, 1, 0);
    for (index, line) in text.split_inclusive('\n').enumerate() {
        // Files that were joined with `cat` keep their byte order marks.
        let bare = line.trim_start_matches('\u{feff}');
        let rest = bare.strip_prefix("---").or_else(|| bare.strip_prefix("..."));
        if let Some(rest) = rest.filter(|rest| rest.chars().next().is_none_or(char::is_whitespace)) {
            documents.push(Document { text: &text[start..offset], first_line });
            (start, first_line) =
                (offset + line.len() - rest.trim_start_matches([' ', '\t']).len(), index + 1);
        } else if bare.len() < line.len() && text[start..offset].trim().is_empty() {
            (start, first_line) = (offset + line.len() - bare.len(), index + 1);
        }
        offset += line.len();
    }
    documents.push(Document { text: &text[start..], first_line });
    documents
}

/// Not blank, a comment or a directive.
fn has_content(line: &str) -> bool {
    !(line.trim().is_empty() || line.trim_start().starts_with('#') || line.starts_with('%'))
}

/// YAML's flow style also starts with a brace, but does not quote its keys.
fn is_json(text: &str) -> bool {
    let inside = text.trim_start_matches(|c: char| c.is_whitespace() || c == '[').strip_prefix('{');
    inside.is_some_and(|inside| inside.trim_start().starts_with('"'))
}

/// One value or several in a row, as `jq` prints them.
fn read_json(file: &str, stream: &Document, sink: &mut Sink) -> anyhow::Result<()> {
    let mut rest = Document { text: stream.text, first_line: stream.first_line };
    while rest.text.lines().any(has_content) {
        let mut values = serde_json::Deserializer::from_str(rest.text).into_iter::<IgnoredAny>();
        let end = values.next().and_then(Result::ok).map_or(rest.text.len(), |_| values.byte_offset());
        let document = Document { text: &rest.text[..end], first_line: rest.first_line };
        let mut reader = Reader::new(file, &document, sink);
        let mut json = serde_json::Deserializer::from_str(document.text);
        let parsed = Root(&mut reader).deserialize(&mut json).and_then(|()| json.end());
        reader.finish(parsed.map_err(|error| {
            // Compact JSON is one long line, so there the column is needed too.
            let column =
                if error.column() > 200 { format!(" at column {}", error.column()) } else { String::new() };
            (error.line(), syntax_cause("JSON", &error.to_string()) + &column)
        }))?;
        let first_line = rest.first_line + document.text.bytes().filter(|byte| *byte == b'\n').count();
        rest = Document { text: &rest.text[end..], first_line };
    }
    Ok(())
}

fn yaml_options(length: usize, allowance: AliasAllowance) -> serde_saphyr::Options {
    let mut budget = serde_saphyr::Budget::default();
    let nodes = length.saturating_add(allowance.values);
    budget.max_depth = MAX_DEPTH;
    budget.max_nodes = nodes;
    budget.max_events = nodes.saturating_mul(2);
    budget.max_aliases = nodes;
    budget.max_anchors = nodes;
    budget.max_recorded_anchor_events = 100_000;
    budget.max_merge_keys = nodes;
    budget.max_total_scalar_bytes = length.saturating_add(allowance.bytes);
    budget.enforce_alias_anchor_ratio = false;
    let mut options = serde_saphyr::Options::default();
    options.budget = Some(budget);
    options.emit_comments = false;
    options.legacy_octal_numbers = true;
    options.with_snippet = false;
    options
}

fn syntax_cause(language: &str, message: &str) -> String {
    // A parser counts lines from the start of the document, not of the file.
    match message.split(" at line ").next().unwrap_or(message) {
        cause if cause == "recursion limit exceeded" || cause.contains("breached: Depth") => {
            format!("nested deeper than the limit of {MAX_DEPTH} levels")
        }
        cause if cause.starts_with("YAML document too large") => {
            "the anchors and aliases expand past the limit for the whole input; write some of them out"
                .to_owned()
        }
        cause => format!("invalid {language}: {cause}"),
    }
}

struct Reader<'a, 's> {
    file: &'a str,
    document: &'a Document<'a>,
    sink: &'a mut Sink<'s>,
    /// The sink's error. The parser can return only errors of its own type, so this one is kept here.
    sink_error: Option<anyhow::Error>,
}

impl<'a, 's> Reader<'a, 's> {
    fn new(file: &'a str, document: &'a Document<'a>, sink: &'a mut Sink<'s>) -> Self {
        Self { file, document, sink, sink_error: None }
    }

    fn finish(self, parsed: Result<(), (usize, String)>) -> anyhow::Result<()> {
        if let Some(sink_error) = self.sink_error {
            return Err(sink_error);
        }
        parsed.map_err(|(line, cause)| {
            let text = self.document.text.lines().nth(line.saturating_sub(1)).unwrap_or_default();
            let hint = match text {
                _ if text.contains("{{") => "; is this a template? Render it first",
                _ if text.contains('\u{a0}') => "; the line has a no-break space",
                _ => "",
            };
            anyhow!("{}:{}: {cause}{hint}", self.file, self.document.first_line + line.saturating_sub(1))
        })
    }

    fn emit<E: de::Error>(
        &mut self,
        path: &[PathStep],
        mut value: Value,
        list: &Map<String, Value>,
    ) -> Result<(), E> {
        if let (Some(item), Some(kind)) = (value.as_object_mut(), item_kind(list).filter(|k| !k.is_empty())) {
            item.entry("kind").or_insert_with(|| kind.into());
            item.entry("apiVersion").or_insert_with(|| list.get("apiVersion").cloned().unwrap_or_default());
        }
        match value {
            Value::Null => Ok(()),
            Value::Object(mut inner) if item_kind(&inner).is_some() && inner.contains_key("items") => {
                let items = inner.remove("items").and_then(|items| serde_json::from_value(items).ok());
                let items: Vec<Value> = items.unwrap_or_default();
                items.into_iter().enumerate().try_for_each(|(index, item)| {
                    self.emit(&[path, &["items".into(), PathStep::Index(index)]].concat(), item, &inner)
                })
            }
            value => {
                let origin = Origin { file: self.file, document: self.document, path };
                (self.sink)(value, &origin).map_err(|sink_error| {
                    self.sink_error = Some(sink_error);
                    E::custom("refused")
                })
            }
        }
    }
}

/// `Pod` for a PodList, the empty string for a List, and `None` for any other object.
fn item_kind(object: &Map<String, Value>) -> Option<&str> {
    object.get("kind")?.as_str()?.strip_suffix("List")
}

/// A document: one object, a List, or an array.
struct Root<'r, 'a, 's>(&'r mut Reader<'a, 's>);

impl<'de> DeserializeSeed<'de> for Root<'_, '_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Root<'_, '_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object or a list of objects")
    }

    fn visit_unit<E: de::Error>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.0.emit(&[], text.into(), &Map::new())
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<(), E> {
        self.0.emit(&[], value.into(), &Map::new())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<(), E> {
        self.0.emit(&[], number.into(), &Map::new())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<(), E> {
        self.0.emit(&[], number.into(), &Map::new())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<(), E> {
        self.0.emit(&[], number.into(), &Map::new())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<(), A::Error> {
        Items { reader: self.0, path: &[], list: &Map::new() }.visit_seq(items).map(drop)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        let (mut object, mut waiting) = (Map::new(), None);
        while let Some(key) = fields.next_key::<String>()? {
            // kubectl prints `items` before `kind`.
            if key == "items" && (item_kind(&object).is_some() || !object.contains_key("kind")) {
                let path = &["items".into()];
                waiting = Some(fields.next_value_seed(Items { reader: self.0, path, list: &object })?);
            } else {
                object.insert(key, fields.next_value()?);
            }
        }
        match waiting {
            Some(items) if item_kind(&object).is_some() || !object.contains_key("kind") => {
                items.into_iter().try_for_each(|(index, item)| {
                    self.0.emit(&["items".into(), PathStep::Index(index)], item, &object)
                })
            }
            _ => self.0.emit(&[], object.into(), &Map::new()),
        }
    }
}

/// The items of a List. Those without a kind of their own are returned if the List's kind is not read yet.
struct Items<'r, 'a, 's> {
    reader: &'r mut Reader<'a, 's>,
    path: &'r [PathStep],
    list: &'r Map<String, Value>,
}

impl<'de> DeserializeSeed<'de> for Items<'_, '_, '_> {
    type Value = Vec<(usize, Value)>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Items<'_, '_, '_> {
    type Value = Vec<(usize, Value)>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of objects")
    }

    fn visit_unit<E: de::Error>(self) -> Result<Self::Value, E> {
        Ok(Vec::new())
    }

    /// Another tool's settings may have a field of that name.
    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<Self::Value, A::Error> {
        if self.list.contains_key("kind") {
            return Err(de::Error::invalid_type(de::Unexpected::Map, &self));
        }
        IgnoredAny.visit_map(fields).map(|_| vec![(0, Map::new().into())])
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let (mut waiting, mut index) = (Vec::new(), 0);
        let kind_may_follow = !self.path.is_empty() && !self.list.contains_key("kind");
        while let Some(item) = items.next_element::<Value>()? {
            if kind_may_follow && item.get("kind").is_none() {
                waiting.push((index, item));
            } else {
                self.reader.emit(&[self.path, &[PathStep::Index(index)]].concat(), item, self.list)?;
            }
            index += 1;
        }
        Ok(waiting)
    }
}
