//! Tenon's cluster index and controllers.
