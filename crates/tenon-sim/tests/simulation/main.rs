//! The simulator's share of `hack/test`: scripts, the regressions, and a fixed set of seeds.
#![cfg(test)]

mod capacity;
mod capacity_shaping;
mod commitments;
mod consolidation;
mod constraints;
mod crashes;
mod devices;
mod disruption;
mod drift;
mod gangs;
mod images;
mod notices;
mod pause;
mod provisioning;
mod reservation;
mod reserved_capacity;
mod seeds;
mod silent_node;
mod spot;
mod spot_week;
mod status;
mod support;
mod termination;
mod upgrade;
