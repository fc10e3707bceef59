//! The schedulers.

pub mod slurm;
pub mod standalone;

use crate::conventions::Conventions;

pub const CONVENTIONS: Conventions = Conventions(&[slurm::CONVENTIONS]);
