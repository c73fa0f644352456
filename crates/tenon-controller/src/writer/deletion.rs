//! Deletions name a UID, so that another object of the same name is never hit.

use kube::api::{DeleteParams, Preconditions};
use tenon_runtime::Result;

pub fn by_uid(uid: &str) -> DeleteParams {
    DeleteParams::default().preconditions(Preconditions { uid: Some(uid.to_owned()), resource_version: None })
}

/// `None` if the object is gone already, or its name now belongs to another.
pub fn unless_gone<T>(reply: Result<T>) -> Result<Option<T>> {
    match reply {
        Err(error) if matches!(error.code(), Some(404 | 409)) => Ok(None),
        other => other.map(Some),
    }
}
