//! What the daemon asks of a scheduler about one of its jobs.
//!
//! These methods run on the thread that owns the jobs, so none may wait. Whatever can is returned as a [`Task`], or
//! spawned.

use std::any::Any;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use detector_client::policy::{Outcome, Policy};
use detector_client::protocol::Report;
use detector_core::{EndCause, EndCheck, FinalState, Profile, RunStatus};
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::cgroup::{Cgroup, Hierarchies};
use crate::cluster::Peer;
use crate::evidence::{Evidence, Surroundings};
use crate::limits::Limits;

pub type Task<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// From a job's cgroup to the cgroups through which it is killed. It is called again for as long as any is left.
pub type FindVictims = Box<dyn Fn(&Arc<Cgroup>) -> Vec<Arc<Cgroup>> + Send>;

/// One watched job, as its scheduler knows it. The defaults suit a job on one node with nobody to ask or tell.
pub trait ScheduledJob: Any + Send {
    // What it knows.

    fn describe(&self) -> Description;

    /// What `Scheduler::restore` needs, as an object with a field `kind`. It is stored, so old forms must stay readable.
    fn origin(&self) -> Value;

    fn profile(&self) -> Profile;

    /// Every path at which its cgroup may appear.
    fn cgroup_candidates(&self, hierarchies: &Hierarchies) -> Vec<PathBuf>;

    /// Whether it would be watched even if its owner had not asked.
    fn is_imposed(&self, limits: &Limits) -> bool;

    /// The site's policy for this job, from the one for all jobs.
    fn site_policy(&self, for_all_jobs: Policy) -> Policy {
        for_all_jobs
    }

    /// The policy that is in force, from the start and after each change.
    fn take_policy(&mut self, _policy: &Policy) {}

    /// Returns whether the cgroup has shown something that changes its `profile` or `origin`.
    fn learn_from_cgroup(&mut self, _cgroup: &Cgroup) -> bool {
        false
    }

    /// Searches the rest of the node for the job, and sets `Sample::is_being_prepared`.
    fn outside_evidence(&self) -> Option<Box<dyn Evidence>> {
        None
    }

    fn surroundings(&self) -> Surroundings {
        Surroundings::default()
    }

    fn peers(&self) -> Option<Peers> {
        None
    }

    /// Why a `set` here may not reach the node that decides. `confirm` can settle that.
    fn obstacle_to_change(&self) -> Option<&'static str> {
        None
    }

    /// What goes into its record.
    fn accounting(&self) -> Accounting {
        Accounting::default()
    }

    /// Asks how it has ended. Called only on its lead, and only if its final silence was long enough to matter.
    fn final_status(&self) -> Option<Task<FinalStatus>> {
        None
    }

    // Confirming that this run is still the live one.

    /// Unless it is `before_kill`, a rate limit may skip the question.
    fn confirm(&mut self, _before_kill: bool) -> Task<RunStatus> {
        Box::pin(async { RunStatus::Unknown("this job has no scheduler to ask".into()) })
    }

    // Telling the owner.

    /// `output_is_stuck`: writing to the job's output may hang on a dead mount.
    fn tell(&mut self, _notice: Notice, _output_is_stuck: bool) {}

    /// Whether it keeps a message for `Notice::OutputRecovered`.
    fn holds_notice(&self) -> bool {
        false
    }

    fn announce(&mut self, _stall: Stall) -> Announcement {
        Announcement::default()
    }

    /// Corrects the scheduler's record of an announced kill. `why` holds none of the job's own text.
    fn retract(&mut self, _why: String) {}

    // Ending the job.

    fn victims(&self) -> FindVictims {
        Box::new(|cgroup| vec![cgroup.clone()])
    }

    /// Sends the first signal where only the scheduler can. Returns the cgroups that the daemon is to signal here.
    fn signal(&self, cgroup: Option<Arc<Cgroup>>, _signal: Signal) -> Task<Vec<Arc<Cgroup>>> {
        Box::pin(async { cgroup.into_iter().collect() })
    }

    /// Whether ending the job takes the scheduler, and if so whether it still has the run that was judged.
    fn last_check(&self, _cgroup: Option<&Arc<Cgroup>>, _outcome: Outcome, _after_grace: bool) -> LastCheck {
        LastCheck::Now(EndCheck::LocalKillSuffices)
    }

    /// Cancels or requeues the job. Returns whether that worked. The daemon then kills what is left on this node, and
    /// on the others unless `Peers::scheduler_ends`.
    fn end(&self, _outcome: Outcome) -> Task<bool> {
        Box::pin(async { false })
    }

    /// The daemon has stopped watching it.
    fn unwatched(&mut self, _cause: EndCause, _last: &FinalState) {}
}

/// What a scheduler says of a job, for messages and requests.
pub struct Description {
    pub requester: Requester,
    /// The scheduler's name in messages.
    pub scheduler_name: &'static str,
    /// What its users type before a policy key.
    pub key_prefix: &'static str,
    /// What its owner calls it. Other jobs may be called the same.
    pub title: Option<String>,
    /// Another name by which its owner may ask for its report.
    pub alias: Option<String>,
    pub partition: Option<String>,
    /// Its owner, if that is no user of the node. Then only root and its own processes can address it.
    pub tenant: Option<String>,
    /// The scheduler's name for this node.
    pub node_name: Option<String>,
    /// The inode of a PID namespace whose first process is the job. What enters its cgroup from outside is not.
    pub pid_namespace: Option<u32>,
    /// The job gets `kill-timeout` to go after `end`, before what is left of it here is killed.
    pub ends_slowly: bool,
}

impl Description {
    /// Of a job that no scheduler has started.
    pub const fn requested_by(requester: Requester) -> Self {
        Self {
            requester,
            scheduler_name: "the scheduler",
            key_prefix: "--",
            title: None,
            alias: None,
            partition: None,
            tenant: None,
            node_name: None,
            pid_namespace: None,
            ends_slowly: false,
        }
    }
}

/// Who gave a job its own settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Requester {
    Root,
    /// Its owner, through the scheduler.
    Owner,
    /// A process of its owner's that stays connected, and runs the owner's actions: `iostall run` or `io-watchdog`.
    Guard,
}

#[derive(Default)]
pub struct Accounting {
    /// Names this run of the job in the same way on all of its nodes.
    pub run: Option<String>,
    pub user: Option<String>,
    pub account: Option<String>,
    pub qos: Option<String>,
    pub reservation: Option<String>,
    pub nodes: Option<String>,
    pub node_count: Option<u32>,
    /// Until its time limit, when the scheduler was last asked.
    pub time_left: Option<Duration>,
}

#[derive(Default)]
pub struct FinalStatus {
    pub succeeded: Option<bool>,
    pub alias: Option<String>,
    /// It turns out to be a kind of job that the site does not watch.
    pub is_exempt: bool,
}

#[derive(Default)]
pub struct Peers {
    /// The job's other nodes. A follower may know only its lead.
    pub nodes: Vec<Peer>,
    /// The one that decides. `None` if that is this node, or is not known.
    pub lead: Option<Peer>,
    /// Whether `ScheduledJob::signal` and `end` reach them. Otherwise their daemons are given an order.
    pub scheduler_signals: bool,
    pub scheduler_ends: bool,
}

/// A verdict, for the job's owner.
pub struct Stall<'a> {
    pub report: &'a Report,
    /// The report's message without any of the job's own text, such as the names of its files.
    pub brief: &'a str,
    /// For a guard: the owner's actions.
    pub actions: Vec<String>,
    pub action_timeout: Duration,
    /// Writing to the job's output may hang on a dead mount.
    pub output_is_stuck: bool,
}

pub enum Notice {
    /// `is_unknown`: the job will only be reported, because something about it is unknown.
    Warning {
        text: String,
        /// As in `Stall`.
        brief: String,
        outcome: Outcome,
        is_unknown: bool,
    },
    /// For a guard: the owner's `on-warn`.
    RunForWarning {
        report: Box<Report>,
        actions: Vec<String>,
        timeout: Duration,
    },
    Withdrawn {
        text: String,
    },
    /// The kill has begun, and will be over within this time.
    Killing {
        within: Duration,
    },
    /// More of the explanation, for the owner alone. It has come only as the kill began.
    Addendum {
        lines: Vec<String>,
    },
    KillFinished,
    CgroupMissing {
        text: String,
    },
    UnwatchedByRoot,
    /// The job's output can be written again. Thousands of nodes find that at once, and should spread their messages.
    OutputRecovered {
        timeout: Duration,
    },
}

#[derive(Default)]
pub struct Announcement {
    /// A guard has taken the owner's actions, and will report on them.
    pub guard_runs_actions: bool,
    /// Writes the kill into the scheduler's record, and ends when the owner has had time to get the message.
    pub recording: Option<Task<()>>,
}

pub enum LastCheck {
    Now(EndCheck),
    Later(Task<EndCheck>),
}

/// For `Placement::membership`, from whatever identifies a job's parts.
pub fn membership(parts: &impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(parts)
}
