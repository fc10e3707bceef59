//! The decisions: (jobs, observations, now) -> actions. Nothing here does I/O or reads a clock.
//!
//! A `Watch` is one job. It is told what happened (`inputs`), and each `step` says what to do (`actions`).

mod actions;
mod inputs;
mod judge;
mod moment;
mod news;
#[cfg(test)]
mod properties;
mod rest;
#[cfg(test)]
mod tests;
mod watch;

pub use actions::{Action, Restraint, Verdict};
pub use inputs::{Consultation, Finding, Node, Observation, Others, Presence, Role, Sample};
pub use moment::Moment;
pub use rest::{Demand, Hooks, RestPlanner};
pub use watch::{Memory, Watch};
