//! iostall ends batch jobs that have stopped doing I/O.
//!
//! Data flows one way: `probe`, `cgroup` and `inspect` observe, `watchdog` decides, and `daemon` acts. `cli`, `run`
//! and `compat` are the daemon's clients, and `slurm` holds what is known of one scheduler.

mod actions;
mod cgroup;
pub mod cli;
pub mod compat;
mod daemon;
mod explain;
mod inspect;
mod os;
mod probe;
mod records;
mod run;
mod slurm;
mod watchdog;

/// For the benchmark, which measures these by themselves.
#[doc(hidden)]
pub mod bench {
    pub use crate::probe::Programs;
    pub use crate::slurm::{Answer, Cluster, ClusterConfig, ClusterKey, SIGNATURE_HEADER, SlurmJob};
}
