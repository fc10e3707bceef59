//! What every client of the daemon needs: the policy vocabulary, the socket protocol and a blocking connection.
//!
//! The C libraries link this crate into other people's processes, so it has no threads, no async and no eBPF.

pub mod connection;
pub mod duration;
pub mod policy;
pub mod protocol;
pub mod text;
pub mod unbuffer;
