//! Tenon's decisions, as pure functions.
