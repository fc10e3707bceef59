//! Describes an event to the daemon, for the jobs that have their tap open. Each function takes a `Subscribers` as a
//! number, and its result means nothing.
//!
//! Whatever cannot be described is marked as opaque in the job's slot, and so counts as new. Patterns do not depend on
//! the tap: their text goes through `queue`.

pub mod budget;
mod calls;
pub mod contacts;
mod operations;
pub mod queue;
mod records;
mod relays;
mod text;

pub use calls::system_call;
pub use operations::{
    OPERATION, change, copy, entry_of, exec, inode_identity, lookup, mapped, opaque, opened, read, sync,
};
pub use text::write;
