//! Everything that is known about Slurm. Another scheduler would be one more module like this.

mod commands;
mod comment;
mod config;
mod conventions;
mod ending;
mod enquiries;
pub mod hook;
mod hostlist;
mod job;
mod messages;
mod notices;
mod peers;
mod rate_limit;
pub mod record;
mod spool;
pub mod strays;

pub use commands::{Controller, Scheduler, SharedRateLimit};
pub use comment::Asked;
pub use config::{ClusterConfig, SlurmConfig};
pub use conventions::{CONVENTIONS, STEP_DAEMON};
pub use enquiries::{Enquiries, Round};
pub use job::{SlurmJob, short_host_name};
pub use messages::{Answer, ClusterKey, MAX_MESSAGE_BYTES, QUESTION_PATH, Question, SIGNATURE_HEADER};
pub use peers::Cluster;
pub use rate_limit::{BackOff, jittered};
pub use record::Record;
pub use spool::Spool;
