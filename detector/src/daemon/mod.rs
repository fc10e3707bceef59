//! The node daemon. It performs the core's effects, and turns their results into events.
//!
//! One thread, the `engine`, owns the jobs and never waits. Clients reach it through the `server`. Whatever can wait
//! (samples, actions, kills, the scheduler, the `store`) runs on other threads, and reports back with a `message`.

mod brake;
mod config;
mod effects;
mod engine;
mod history;
mod host;
mod job;
mod journal;
mod library_timeouts;
mod lifecycle;
mod message;
mod metrics;
mod policy;
mod privacy;
mod probes;
mod registration;
mod registry;
mod relay;
mod reports;
mod requests;
mod resources;
mod server;
mod service;
mod store;
mod supervisor;
mod tracker;

pub use config::{Config, ConfigSource};
pub use service::{run, run_embedded, run_relay};
