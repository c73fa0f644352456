//! Tenon's Azure provider.
