//! iostall ends batch jobs that have stopped doing I/O.
//!
//! Data flows one way: `probe`, `cgroup` and `inspect` observe, `watchdog` decides, and `daemon` acts. `cli`, `run`
//! and `compat` are the daemon's clients, and `slurm` holds what is known of one scheduler.

mod actions;
mod cgroup;
pub mod cli;
pub mod compat;
mod conventions;
mod core;
mod daemon;
mod evidence;
mod explain;
mod os;
mod probe;
mod process;
mod records;
mod run;
mod scheduler;

/// For the benchmark, which measures these by themselves.
#[doc(hidden)]
pub mod bench {
    pub use crate::probe::Programs;
    pub use crate::scheduler::slurm::{Answer, Cluster, ClusterConfig, ClusterKey, SIGNATURE_HEADER, SlurmJob};
}
