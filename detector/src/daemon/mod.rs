//! The node daemon. The `engine` joins probe, cgroups and watchdog on one thread that never waits. Clients come in
//! through the `front`, and whatever can wait (samples, actions, kills, the scheduler, the `store`) runs aside.

mod config;
mod engine;
mod job;
mod journal;
mod limits;
mod metrics;
mod mounts;
mod server;
mod service;
mod store;
mod tracker;

pub use config::{Config, ConfigSource};
pub use service::{run, run_embedded};
