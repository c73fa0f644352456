//! Deserializes a JSON value, and says which field is wrong if that fails.

use std::fmt;

use serde::de::DeserializeOwned;
use serde_json::Value;
use tenon_api::{text, validation::Problem};

/// One part of the path to a field.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PathStep {
    Key(String),
    Index(usize),
}

impl From<&str> for PathStep {
    fn from(key: &str) -> Self {
        Self::Key(key.to_owned())
    }
}

/// What is wrong with one field of an object.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct FieldError {
    pub field: Vec<PathStep>,
    pub cause: String,
}

impl FieldError {
    /// `field` is written as in `spec.taints[0].key`.
    pub fn new(field: &str, cause: impl Into<String>) -> Self {
        let step = |part: &str| match part.strip_suffix(']').and_then(|index| index.parse().ok()) {
            Some(index) => PathStep::Index(index),
            None => part.into(),
        };
        let field = field.split(['.', '[']).filter(|part| !part.is_empty()).map(step).collect();
        Self { field, cause: cause.into() }
    }

    /// Puts `step` in front of the field's path.
    #[must_use]
    pub fn under(mut self, step: impl Into<PathStep>) -> Self {
        self.field.insert(0, step.into());
        self
    }

    pub fn field_name(&self) -> String {
        let steps = self.field.iter().map(|step| match step {
            PathStep::Key(key) => format!(".{key}"),
            PathStep::Index(index) => format!("[{index}]"),
        });
        steps.collect::<String>().trim_start_matches('.').to_owned()
    }
}

impl From<Problem> for FieldError {
    fn from(problem: Problem) -> Self {
        Self::new(&problem.field, problem.cause)
    }
}

impl fmt::Display for FieldError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let message = match self.field_name() {
            field if field.is_empty() => self.cause.clone(),
            field => format!("{field}: {}", self.cause),
        };
        f.write_str(&text::shorten(&message, 500))
    }
}

/// Adds to `unknown` each field that `T` has no place for, even if the rest then fails.
pub fn parse<T: DeserializeOwned>(mut value: Value, unknown: &mut Vec<FieldError>) -> Result<T, FieldError> {
    normalize(&mut value);
    let mut note = |path: serde_ignored::Path| {
        let field = ignored_steps(&path);
        if !matches!(field.as_slice(), [PathStep::Key(key)] if key == "apiVersion" || key == "kind") {
            unknown.push(FieldError { field, cause: "unknown field".to_owned() });
        }
    };
    serde_path_to_error::deserialize(serde_ignored::Deserializer::new(value, &mut note)).map_err(|error| {
        let steps = error.path().iter().filter_map(|segment| match segment {
            serde_path_to_error::Segment::Seq { index } => Some(PathStep::Index(*index)),
            serde_path_to_error::Segment::Map { key } => Some(key.as_str().into()),
            _ => None,
        });
        let cause = error.inner().to_string().replace("expected i32", "expected a 32-bit whole number");
        let is_scalar = ["boolean", "integer", "floating point"].iter().any(|kind| cause.contains(kind));
        let hint = if is_scalar && cause.ends_with("expected a string") { "; put it in quotes" } else { "" };
        FieldError { field: steps.collect(), cause: format!("{cause}{hint}") }
    })
}

/// Reads values as kubectl and the API server do: a null is an absent field, and `3.0` is 3.
pub fn normalize(value: &mut Value) {
    match value {
        Value::Object(fields) => fields.retain(|_, field| {
            normalize(field);
            !field.is_null()
        }),
        Value::Array(items) => items.iter_mut().for_each(normalize),
        Value::Number(number) if number.is_f64() => {
            if let Some(whole) = number.as_f64().filter(|float| float.fract() == 0.0 && float.abs() < 1e15) {
                *number = (whole as i64).into();
            }
        }
        _ => {}
    }
}

fn ignored_steps(path: &serde_ignored::Path) -> Vec<PathStep> {
    use serde_ignored::Path;
    let (parent, step) = match path {
        Path::Root => return Vec::new(),
        Path::Seq { parent, index } => (parent, Some(PathStep::Index(*index))),
        Path::Map { parent, key } => (parent, Some(key.as_str().into())),
        Path::Some { parent } | Path::NewtypeStruct { parent } | Path::NewtypeVariant { parent } => {
            (parent, None)
        }
    };
    ignored_steps(parent).into_iter().chain(step).collect()
}
