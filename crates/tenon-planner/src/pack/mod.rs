//! Bin packing by price, on bare numbers.

mod tie;

pub(crate) use tie::{Count, Tie};
