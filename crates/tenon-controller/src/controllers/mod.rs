//! One module for each controller. They affect each other only through the objects that they write, and the index.

pub mod buffer;
pub mod commitment;
pub mod disruption;
pub mod drift;
pub mod garbage;
pub mod image;
pub mod interruption;
pub mod launch;
pub mod lifecycle;
pub mod overlay;
pub mod pause;
pub mod pool;
pub mod provisioning;
pub mod repair;
pub mod request;
pub mod reservation;
pub mod silent_node;
pub mod static_pool;
pub mod status;
pub mod termination;
