//! Who hung: the stacks of a job's processes, grouped by rank across its nodes.
//!
//! On each node, `launch` starts a `reader` as the job's owner. `merge` joins what the nodes have found, and `blame`
//! says which group stands out. No decision about a kill depends on any of it.

mod blame;
mod group;
mod launch;
mod merge;
pub mod reader;

pub use blame::suspect_node;
pub use group::NodeStacks;
pub use launch::{Queue, ReadOrder, Readers};
pub use merge::Merger;
