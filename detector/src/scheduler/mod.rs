//! Whatever starts jobs and ends them. Each scheduler is one module that implements [`Scheduler`], and has one line in
//! `wiring.rs`.

mod directory;
mod host;
mod interface;
mod job;
#[cfg(feature = "kubernetes")]
mod kubernetes;
mod rate_limit;
pub mod slurm;
pub mod standalone;
mod unseen;
mod wiring;

pub use directory::{Directory, Located, USUAL_DAYS};
pub use host::{Adjustments, Host, HostCall, NewJob, Remote, Site, TenantSocket, WatchedJob};
pub use interface::{Checklist, Health, PeerJob, Scheduler};
pub use job::{
    Accounting, Announcement, Description, FinalStatus, FindVictims, LastCheck, Notice, Peers, Requester, ScheduledJob,
    Stall, Task, membership,
};
pub use wiring::{CONVENTIONS, all};
