//! Questions between nodes: their format, their authentication and the client. A job is known here only by a key that
//! its scheduler makes and reads.

mod client;
mod config;
pub mod hostlist;
mod key;
mod requests;
mod tickets;
mod wire;

pub use client::{Cluster, Peer};
pub use config::{ClusterConfig, short_host_name};
pub use key::ClusterKey;
pub use requests::{Fetched, NodesByRemark};
pub use tickets::Tickets;
pub use wire::{Answer, JobKey, MAX_MESSAGE_BYTES, Order, Outcome, QUESTION_PATH, Question, SIGNATURE_HEADER};
