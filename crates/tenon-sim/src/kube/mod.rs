//! A Kubernetes API server in memory.

mod kind;
mod object;
mod pod;
pub(crate) mod server;
mod store;
mod watch;

pub use kind::Kind;
pub use object::{Object, Objects};
pub(crate) use pod::{Labels, NodeTerm, Pod, PodTerm, Taint};
pub(crate) use store::Store;
