//! Questions between nodes: their format, their authentication and the client. A job is known here only by a key that
//! its scheduler makes and reads.

mod changes;
mod client;
mod config;
pub mod hostlist;
mod key;
mod requests;
mod tickets;
mod wire;

pub use changes::{ChangeTime, Changes};
pub use client::{Cluster, Peer, PeerGroup};
pub use config::{ClusterConfig, short_host_name};
pub use key::ClusterKey;
pub use requests::{Fetched, NodesByRemark};
pub use tickets::Tickets;
pub use wire::{Answer, JobKey, MAX_MESSAGE_BYTES, NodeAnswer, Order, QUESTION_PATH, Question, SIGNATURE_HEADER};
