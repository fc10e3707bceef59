//! Everything that is known about Slurm. Another scheduler would be one more module like this.

mod comment;
mod config;
mod enquiries;
pub mod hook;
mod hostlist;
mod job;
mod messages;
mod peers;
mod scheduler;
mod spool;

pub use comment::Asked;
pub use config::{ClusterConfig, SlurmConfig};
pub use enquiries::{Enquiries, Round};
pub use job::{STEP_DAEMON, SlurmJob, is_own_process, short_host_name};
pub use messages::{Answer, ClusterKey, MAX_MESSAGE_BYTES, QUESTION_PATH, Question, SIGNATURE_HEADER};
pub use peers::Cluster;
pub use scheduler::Scheduler;
pub use spool::Spool;
