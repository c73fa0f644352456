//! The first four promises, checked from outside while things go wrong. `hack/soak` runs these at length.

mod auditor;
mod chaos;
mod compared;
mod crashes;
mod rest;
mod sightings;

/// A setting of `hack/soak`'s.
fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number, not {text:?}")))
}
