//! Looks fields up in any of the spellings that Azure's tools print.
//!
//! Resource Manager writes `properties.networkProfile.dnsServiceIP`. The CLI lifts `properties` and writes
//! `networkProfile.dnsServiceIp`, with nulls for what is unset.

use std::collections::BTreeMap;

use serde_json::Value;
use tenon_api::text;
use tenon_report::input::{FieldError, PathStep};

/// A value, and where it is in the file. A field that is absent has the value null.
#[derive(Clone)]
pub struct Field<'a> {
    value: &'a Value,
    path: Vec<PathStep>,
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value) -> Self {
        Self { value, path: Vec::new() }
    }

    pub fn value(&self) -> &'a Value {
        self.value
    }

    /// `path` has dots between its keys.
    pub fn at(&self, path: &str) -> Result<Self, FieldError> {
        path.split('.').try_fold(self.clone(), |parent, key| {
            if !parent.value.is_object() && !parent.value.is_null() {
                return Err(parent.is_not("an object"));
            }
            let found = parent.child(key).or_else(|| parent.child("properties")?.child(key));
            Ok(found.unwrap_or_else(|| parent.step(key.into(), &Value::Null)))
        })
    }

    fn child(&self, key: &str) -> Option<Self> {
        let (key, value) = self.value.as_object()?.iter().find(|(own, _)| own.eq_ignore_ascii_case(key))?;
        Some(self.step(key.as_str().into(), value))
    }

    fn step(&self, step: PathStep, value: &'a Value) -> Self {
        Self { value, path: self.path.iter().cloned().chain([step]).collect() }
    }

    pub fn items(&self) -> Result<Vec<Self>, FieldError> {
        match self.value {
            Value::Null => Ok(Vec::new()),
            Value::Array(items) => {
                Ok(items.iter().enumerate().map(|(at, item)| self.step(PathStep::Index(at), item)).collect())
            }
            _ => Err(self.is_not("a list")),
        }
    }

    /// `None` for empty text too.
    pub fn text(&self) -> Result<Option<&'a str>, FieldError> {
        let text = match self.value {
            Value::Null => "",
            Value::String(text) => text.trim(),
            _ => return Err(self.is_not("text; put it in quotes")),
        };
        // No quoting keeps these as text: az reads the file that an argument names after an @, and a shell drops NUL.
        if text.starts_with('@') || text.contains(char::is_control) {
            return Err(self.is_not("a value of Azure's, which has no control character and no leading @"));
        }
        Ok(Some(text).filter(|text| !text.is_empty()))
    }

    pub fn required_text(&self) -> Result<&'a str, FieldError> {
        self.text()?.ok_or_else(|| self.error("is missing; give all that `az aks show` prints"))
    }

    pub fn parsed<T>(&self, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T, FieldError> {
        parse(self.required_text()?).ok_or_else(|| self.is_not(expected))
    }

    /// Whether the field at `path` has this text, in any letter case.
    pub fn is(&self, path: &str, expected: &str) -> Result<bool, FieldError> {
        Ok(self.at(path)?.text()?.is_some_and(|text| text.eq_ignore_ascii_case(expected)))
    }

    pub fn flag(&self, path: &str) -> Result<Option<bool>, FieldError> {
        let field = self.at(path)?;
        match field.value {
            Value::Null => Ok(None),
            Value::Bool(flag) => Ok(Some(*flag)),
            _ => Err(field.is_not("true or false")),
        }
    }

    pub fn is_on(&self, path: &str) -> Result<bool, FieldError> {
        Ok(self.flag(path)? == Some(true))
    }

    /// An object whose values are text of any kind, as they are.
    pub fn texts(&self) -> Result<BTreeMap<String, String>, FieldError> {
        if !self.value.is_object() && !self.value.is_null() {
            return Err(self.is_not("an object"));
        }
        let entries = self.value.as_object().into_iter().flatten().map(|(key, value)| match value {
            Value::String(text) => Ok((key.clone(), text.clone())),
            _ => Err(self.step(key.as_str().into(), value).is_not("text; put it in quotes")),
        });
        entries.collect()
    }

    pub fn error(&self, cause: impl Into<String>) -> FieldError {
        FieldError { field: self.path.clone(), cause: cause.into() }
    }

    pub fn is_not(&self, expected: &str) -> FieldError {
        self.error(format!("{} is not {expected}", text::shorten(&self.value.to_string(), 200)))
    }
}
