//! iostall ends batch jobs that have stopped doing I/O.
//!
//! `probe` and `evidence` observe, `detector-core` decides, and `daemon` performs what it decides, with the help of `scheduler`
//! and `cluster`. `cli`, `run` and `compat` are the daemon's clients. `docs/maintainers/architecture.md` has the map.

// The lint runs with the feature too, and then finds all that is really unused.
#![cfg_attr(not(feature = "kubernetes"), allow(dead_code, reason = "only that scheduler uses parts of the interface"))]

mod actions;
mod caller;
mod cgroup;
pub mod cli;
mod cluster;
pub mod compat;
mod conventions;
mod daemon;
mod descriptor;
mod evidence;
mod explain;
mod frameworks;
mod inspect;
mod limits;
mod mapping;
mod netlink;
mod os;
mod pauses;
mod probe;
mod process;
mod process_name;
mod records;
mod run;
mod scheduler;
mod shares;
mod sockets;
mod stacks;
mod summary;
mod system_call;
mod waits;

/// What the benchmark and the soak call directly.
#[doc(hidden)]
pub mod bench {
    pub use crate::cluster::{
        Answer, Cluster, ClusterConfig, ClusterKey, NodeAnswer, Order, Peer, PeerGroup, SIGNATURE_HEADER,
    };
    pub use crate::os::allow_all_files;
    pub use crate::probe::{Backend, Programs};
    pub use crate::stacks::{Merger, Movement};
    pub use detector_core::Vote;

    /// One look at what these processes wait for, as far as their chain.
    pub fn look_at_waits(pids: Vec<u32>) -> anyhow::Result<usize> {
        use crate::waits::{Contacts, Graph, Member, Viewer, chains};
        let member = |pid| Some(Member { pid, name: crate::process_name::ProcessName::of(pid)?, counts: true });
        let sockets = crate::sockets::LazySockets::of(pids.clone());
        let graph =
            Graph::look(pids.into_iter().filter_map(member).collect(), &[], &sockets, &Contacts::default(), &|| {})?;
        Ok(chains(&graph, &[], Viewer(0)).len())
    }
}

/// For the fuzz targets.
#[doc(hidden)]
pub mod fuzz {
    pub use crate::cluster::hostlist;
    pub use crate::compat::rcfile::Files;
    pub use crate::evidence::content::mask;
    pub use crate::inspect::stacks::fuzz::unwind_damaged_tables;
    pub use crate::scheduler::slurm::comment::{Asked, request_in};
}
