//! The decisions: (jobs, observations, now) -> orders. Nothing here does I/O or reads a clock.
//!
//! A `Watch` is one job. It is told what happened (`inputs`), and each `step` says what to do (`orders`).

mod confirm;
mod enforce;
mod inputs;
mod judge;
mod moment;
mod news;
mod orders;
#[cfg(test)]
mod properties;
mod rest;
#[cfg(test)]
mod tests;
mod unknown;
mod watch;

pub use inputs::{Consultation, Finding, Node, Observation, Others, Presence, Role, Sample, SlowAnswer};
pub use moment::Moment;
pub use orders::{Order, Restraint, Verdict};
pub use rest::{Demand, Hooks, RestPlanner};
pub use unknown::Unknown;
pub use watch::{Memory, Watch};
