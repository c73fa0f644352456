//! End-to-end tests of the `tenon` binary. Those that are ignored take long, and `hack/soak` or
//! `hack/real-node` runs them.
#![cfg(test)]

mod agent;
mod availability;
mod azure_capacity;
mod azure_class;
mod azure_provider;
mod azure_rig;
mod cli;
mod cli_bill;
mod cli_catalog;
mod cli_demo;
mod cli_dump;
mod cli_live;
mod cli_migrate;
mod cli_plan;
mod cli_repository;
mod cli_setup;
mod cli_simulate;
mod consolidation;
mod differential;
mod differential_devices;
mod gangs;
mod harness;
mod install;
mod install_aks;
mod lifecycle;
mod metrics;
mod package;
mod pools;
mod promises;
mod real_node;
mod reservation;
mod reserved_capacity;
mod safety;
mod safety_beside;
mod safety_uninstall;
mod troubleshooting;
