//! The node daemon. The `engine` joins probe, cgroups and watchdog on one thread that never waits. Clients come in
//! through the `front`, and whatever can wait (samples, actions, kills, the scheduler, the `store`) runs aside.

mod config;
mod engine;
pub mod explain;
mod front;
mod job;
mod journal;
pub mod limits;
mod metrics;
mod service;
pub mod store;
mod tracker;

pub use config::{Config, ConfigSource, read_text_file};
pub use service::{run, run_embedded};
