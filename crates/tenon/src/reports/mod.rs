//! What the read-only commands found, as JSON and as text. Field names are public promises.

pub mod diff;
pub mod plan;
pub mod savings;
pub mod status;
