//! Hashes of a process's state, by which the daemon tells that it has come back to one that it was in before.

mod hash;
mod pages;
mod registers;

pub use pages::{MemoryHashes, Sketch, hash_memory};
pub use registers::{ThreadId, hash_registers};
