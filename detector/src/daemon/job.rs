//! A watched job: what is stored of it, and what the daemon holds for it while it runs.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use detector_client::policy::Settings;
use detector_client::protocol::{ActionResult, Event, LastIo, Reason, Reply, Report, State};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::server::Outbox;
use super::tracker::DirectoryWatch;
use crate::cgroup::{Cgroup, Identity};
use crate::core::{MonotonicTime, PersistedState, Role, Watch};
use crate::evidence::{AsyncRoutes, Evidence, Resource, Trace};
use crate::explain;
use crate::os;
use crate::probe::{Filtering, SlotId, Table};
use crate::scheduler::slurm::{Answer, BackOff, Enquiries, SlurmJob};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Registration {
    pub name: String,
    pub uid: u32,
    /// Cgroup IDs and monotonic times mean nothing after a reboot.
    pub boot_id: String,
    pub origin: Origin,
    pub settings: Settings,
    /// What the program asked for through the C library.
    pub library_timeout: Option<Duration>,
    /// The cgroup that the job was last found in.
    pub cgroup: Option<Identity>,
    pub memory: PersistedState,
    /// The daemon may have frozen the job in order to signal it. One that finds this set thaws it.
    pub may_be_frozen: bool,
    /// Slurm's record says that the job is being killed. A daemon that finds this set corrects it.
    #[serde(default)]
    pub kill_is_announced: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Origin {
    Watch { path: PathBuf, wait: bool },
    Run { path: PathBuf },
    Slurm(Box<SlurmJob>),
}

/// Names one registration, and not a later one with the same name.
#[derive(Clone, Debug)]
pub struct JobRef {
    pub name: String,
    pub serial: u64,
}

pub struct Job {
    pub serial: u64,
    pub registration: Registration,
    pub watch: Watch,
    pub site_actions: Vec<String>,

    pub slot: SlotId,
    pub filtering: Filtering,
    pub more_targets: Vec<String>,

    /// Where its cgroup may be.
    pub places: Vec<PathBuf>,
    pub cgroup: Option<Arc<Cgroup>>,
    /// When to tell the owner of a Slurm job that none has appeared.
    pub cgroup_due: Option<MonotonicTime>,
    pub directory_watches: Vec<Arc<DirectoryWatch>>,

    /// `None` while a look at the processes is under way.
    pub trace: Option<Trace>,
    pub seen: Seen,
    pub last_ping: Option<(MonotonicTime, LastIo)>,
    pub verdict: Option<Box<OpenVerdict>>,
    pub last_reason: Option<Reason>,
    /// For the report of a verdict that does not run the actions again.
    pub last_actions: Vec<ActionResult>,
    pub is_trial: bool,
    /// Why the last verdict kills the job, though its policy is to requeue it.
    pub cannot_requeue: Option<String>,
    pub requeue_has_failed: bool,

    pub guard: Guard,
    pub enquiries: Enquiries,
    /// Other nodes' questions and when they came. They wait for a look at the processes and a check of the node.
    pub askers: Vec<(MonotonicTime, oneshot::Sender<Answer>)>,
    pub notices: Notices,
}

/// The particulars of the last look at the processes.
#[derive(Default)]
pub struct Seen {
    pub evidence: Option<Evidence>,
    pub resource: Option<Resource>,
    pub output_may_be_stuck: bool,
    pub problem: Option<String>,
    pub in_prolog: bool,
    /// From all looks so far.
    pub async_routes: AsyncRoutes,
}

/// What goes to a Slurm job's owner.
#[derive(Default)]
pub struct Notices {
    pub back_off: BackOff,
    /// A message that waits for the job's output to be writable.
    pub held: Option<String>,
    /// Held while a kill is announced, so that its retraction cannot overtake it.
    pub comment_turn: Arc<tokio::sync::Mutex<()>>,
    pub retraction: Option<tokio::task::AbortHandle>,
}

/// A verdict whose actions are running.
pub struct OpenVerdict {
    pub number: u64,
    pub report: Report,
    pub awaits_daemon: bool,
    pub awaits_guard: bool,
    pub any_ran: bool,
}

/// The processes that stand behind a run.
#[derive(Default)]
pub struct Guard {
    pub outbox: Option<Outbox>,
    pub keeper: Option<tokio::process::Child>,
    /// The guard has asked to end the run while its kill is under way.
    pub awaits_kill: Option<oneshot::Sender<()>>,
}

impl Job {
    pub fn name(&self) -> &str {
        &self.registration.name
    }

    pub fn reference(&self) -> JobRef {
        JobRef { name: self.name().to_owned(), serial: self.serial }
    }

    pub fn slurm(&self) -> Option<&SlurmJob> {
        if let Origin::Slurm(job) = &self.registration.origin { Some(job) } else { None }
    }

    pub fn is_run(&self) -> bool {
        matches!(self.registration.origin, Origin::Run { .. })
    }

    /// For a Slurm step whose cgroup is not there: it has been, and no other node still needs to hear of its I/O.
    pub fn is_finished_step(&self, now: MonotonicTime) -> bool {
        if self.slurm().is_none_or(|job| job.step.is_none()) || self.registration.cgroup.is_none() {
            return false;
        }
        match self.watch.role() {
            Role::Lead => self.enquiries.found_no_process || self.watch.state() == State::Killed,
            Role::Follower => self.cgroup.is_none() && self.watch.idle(now) > self.watch.policy().timeout,
            _ => true,
        }
    }

    pub fn is_visible_to(&self, uid: u32) -> bool {
        uid == 0 || uid == self.registration.uid
    }

    /// Returns whether a guard is there to read it.
    pub fn tell_guard(&self, reply: Reply) -> bool {
        self.guard.outbox.as_ref().is_some_and(|outbox| outbox.send(reply))
    }

    pub fn event(&self, event: &str, reason: &str, message: String) -> Event {
        self.registration.event(event, reason, message)
    }

    pub fn cgroup_name(&self) -> String {
        let expected = self.places.first().filter(|_| self.places.len() == 1).map(PathBuf::as_path);
        self.cgroup
            .as_deref()
            .map(Cgroup::path)
            .or(expected)
            .map(|it| it.to_string_lossy().into_owned())
            .unwrap_or_default()
    }

    pub fn last_io(&self, table: &Table, now: MonotonicTime) -> Option<LastIo> {
        let ping = self.last_ping.clone().map(|(at, ping)| LastIo { seconds_ago: now.since(at).as_secs_f64(), ..ping });
        table
            .recorded(self.slot)
            .last_io(now)
            .into_iter()
            .chain(ping)
            .min_by(|a, b| a.seconds_ago.total_cmp(&b.seconds_ago))
    }

    pub fn mount(&self) -> Option<String> {
        if let Some(Resource::Mount(point)) = &self.seen.resource { Some(point.clone()) } else { None }
    }
}

impl Registration {
    pub fn new(name: String, uid: u32, boot_id: &str, origin: Origin, settings: Settings) -> Self {
        Self {
            name,
            uid,
            boot_id: boot_id.to_owned(),
            origin,
            settings,
            library_timeout: None,
            cgroup: None,
            memory: PersistedState::default(),
            may_be_frozen: false,
            kill_is_announced: false,
        }
    }

    /// Whether its cgroup may appear later, or vanish and return.
    pub fn waits_for_cgroup(&self) -> bool {
        matches!(self.origin, Origin::Watch { wait: true, .. } | Origin::Slurm(_))
    }

    pub fn event(&self, event: &str, reason: &str, message: String) -> Event {
        Event {
            time: os::timestamp(),
            job: self.name.clone(),
            event: event.to_owned(),
            reason: reason.to_owned(),
            message,
            uid: self.uid,
            longest_gap_seconds: None,
            suggested_timeout_seconds: None,
        }
    }

    pub fn ended(&self, reason: &str, why: &str) -> Event {
        let (gap, suggested) = (self.memory.longest_gap, explain::suggested_timeout(self.memory.longest_gap));
        Event {
            longest_gap_seconds: Some(gap.as_secs_f64()),
            suggested_timeout_seconds: Some(suggested.as_secs_f64()),
            ..self.event("ended", reason, explain::ending(why, gap, suggested))
        }
    }
}
