//! The one place that lists the schedulers.

use super::interface::Scheduler;
use super::{slurm, standalone};
use crate::conventions::Conventions;

pub const CONVENTIONS: Conventions = Conventions(&[slurm::CONVENTIONS]);

/// Each with its default configuration.
pub fn all() -> Vec<Box<dyn Scheduler>> {
    vec![Box::new(standalone::Standalone), Box::new(slurm::Slurm::default())]
}
