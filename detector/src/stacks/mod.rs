//! Who hung: the stacks of a job's processes, grouped by rank across its nodes.
//!
//! On each node, `launch` has an inspector read them. `merge` joins what the nodes have found, and `blame` says which
//! group stands out. No decision about a kill depends on any of it.

mod blame;
mod launch;
mod merge;
mod waits;

pub use blame::{Movement, suspect_node};
pub use launch::{ReadOrder, Readers, WaitsOrder};
pub use merge::Merger;

pub use crate::inspect::stacks::group::{Inspected, NodeStacks};
