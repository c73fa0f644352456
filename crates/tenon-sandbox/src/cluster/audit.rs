//! The API server's record of all writes, and of the controller's reads.

use std::path::Path;

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde_json::Value;

use crate::CONTROLLER_USER;

const WRITES: [&str; 5] = ["create", "update", "patch", "delete", "deletecollection"];

pub(super) fn policy() -> String {
    format!(
        r#"
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived, ResponseStarted]
rules:
  - level: None
    users: ["system:apiserver", "tenon-sandbox"]
  - level: Metadata
    verbs: {WRITES:?}
  - level: Metadata
    users: ["{CONTROLLER_USER}"]
"#
    )
}

/// One write to the API server. Fields that do not apply are empty.
#[derive(Clone, Debug)]
pub struct AuditEntry {
    pub time: Timestamp,
    pub user: String,
    pub verb: String,
    pub resource: String,
    pub subresource: String,
    pub namespace: String,
    pub name: String,
    pub status: u64,
}

/// The writes in the log.
pub(crate) fn read_audit_log(path: &Path) -> Result<Vec<AuditEntry>> {
    let log = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    // The last line may be half written.
    let entries = log.split_inclusive('\n').filter(|line| line.ends_with('\n')).map(parse);
    entries
        .filter(|entry| entry.as_ref().map_or(true, |entry| WRITES.contains(&entry.verb.as_str())))
        .collect()
}

fn parse(line: &str) -> Result<AuditEntry> {
    let event: Value = serde_json::from_str(line)?;
    let text = |pointer| event.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_owned();
    Ok(AuditEntry {
        time: text("/stageTimestamp").parse()?,
        user: text("/user/username"),
        verb: text("/verb"),
        resource: text("/objectRef/resource"),
        subresource: text("/objectRef/subresource"),
        namespace: text("/objectRef/namespace"),
        name: text("/objectRef/name"),
        status: event["responseStatus"]["code"].as_u64().unwrap_or_default(),
    })
}
