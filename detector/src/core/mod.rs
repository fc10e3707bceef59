//! The decisions: (jobs, observations, now) -> orders. Nothing here does I/O or reads a clock.
//!
//! A `Watch` is one job. It is told what happened (`inputs`), and each `step` says what to do (`orders`).

mod confirm;
mod enforce;
mod inputs;
mod judge;
mod news;
mod orders;
#[cfg(test)]
mod properties;
mod rest;
mod route;
#[cfg(test)]
mod tests;
mod time;
mod unknown;
mod watch;

pub use inputs::{Consultation, Finding, Node, Others, Presence, Role, Sample, SlowAnswer, Stamps};
pub use orders::{Order, Restraint, Verdict};
pub use rest::{Demand, ProbeMode, RestPlanner};
pub use route::Route;
pub use time::MonotonicTime;
pub use unknown::Unknown;
pub use watch::{PersistedState, Watch};
