//! What a scheduler may ask of the daemon.

use std::any::Any;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use detector_client::policy::{Policy, Settings};
use detector_client::protocol::{Refusal, Reply, State};
use detector_core::{EndCause, JobId, MonotonicTime, effective_policy};
use tokio::sync::oneshot;

use super::ScheduledJob;
use crate::caller::Response;
use crate::cgroup::{Cgroup, Hierarchies};
use crate::cluster::Changes;
use crate::conventions::Conventions;
use crate::limits::Limits;
use crate::pauses::Pauses;

pub trait Host {
    fn site(&self) -> Site<'_>;

    fn remote(&self) -> Remote;

    fn job(&self, name: &str) -> Option<WatchedJob<'_>>;

    /// The jobs whose names begin with `prefix`.
    fn jobs<'a>(&'a self, prefix: &'a str) -> Box<dyn Iterator<Item = WatchedJob<'a>> + 'a>;

    /// Starts to watch a job whose name is free. `reason` goes into its first event. On an error nothing has changed.
    fn watch(&mut self, job: NewJob, reason: &str) -> Result<(), Refusal>;

    /// Replaces a watched job's owner and `ScheduledJob`, and adds to its settings. If that moves it to another
    /// cgroup, it starts afresh there. On an error it is watched as before.
    fn rewatch(&mut self, job: NewJob, reason: &str) -> Result<(), Refusal>;

    /// `cause` and `why` go into its last event.
    fn unwatch(&mut self, name: &str, cause: EndCause, why: &str);

    fn adjustments(&self, name: &str) -> Adjustments;

    /// Starts or replaces the job's pause with this label, or with no `length` ends it.
    fn pause(&mut self, name: &str, label: &str, length: Option<Duration>) -> Result<(), Refusal>;

    /// Serves a tenant's jobs in the network namespace of this process.
    fn listen_beside(&mut self, pid: u32, tenant: &str) -> anyhow::Result<TenantSocket>;

    /// Looks for a job's cgroup again, and unwatches the job if it has ended with that.
    fn refresh_cgroup(&mut self, name: &str);

    /// What someone who has just asked for a watch on this job should know, and might not expect.
    fn notes_on(&self, name: &str) -> Vec<String>;

    /// Replies once the probes are attached and the registrations are stored, with a note for each that is not.
    fn once_in_force(&self, notes: Vec<String>, reply: Box<dyn FnOnce(Vec<String>) -> Reply + Send>) -> Response;

    /// Logs and counts that the scheduler's record of this job cannot be read. With `None`, it is its list of jobs.
    fn note_unreadable(&mut self, job: Option<&str>, message: String);
}

/// It is closed when the last copy is dropped.
pub type TenantSocket = Arc<dyn Send + Sync>;

/// The node, and the daemon's configuration.
pub struct Site<'a> {
    pub hierarchies: &'a Hierarchies,
    pub conventions: Conventions,
    pub socket: &'a Path,
    pub limits: &'a Limits,
    pub settings: &'a Settings,
    /// This node's name in the cluster.
    pub node: String,
    /// Where each node listens for the others, if they ask each other.
    pub peer_port: Option<u16>,
    pub action_timeout: Duration,
}

impl Site<'_> {
    /// The site's policy for all jobs.
    pub fn policy(&self) -> Policy {
        Policy::default().with(self.settings)
    }

    /// Whether the site lets a user turn the policy `granted` into the one that this job would get.
    pub fn check_request(&self, granted: &Policy, job: &NewJob) -> Result<(), Refusal> {
        let NewJob { settings, scheduled, .. } = job;
        let wanted =
            effective_policy(scheduled.site_policy(self.policy()), settings, None, scheduled.profile().can_requeue);
        self.limits.check_policy(&[granted], &wanted, scheduled.is_imposed(self.limits))
    }
}

pub struct NewJob {
    pub name: String,
    pub uid: u32,
    pub settings: Settings,
    pub scheduled: Box<dyn ScheduledJob>,
    /// It is about to start here, so its owner is to be told if no cgroup appears.
    pub is_starting: bool,
    /// The command line, for the history.
    pub command: Option<String>,
    /// It is the trial of `iostall doctor`, which the metrics leave out.
    pub is_trial: bool,
    /// From an earlier watch on the same processes.
    pub adjustments: Adjustments,
}

/// What has been done to a job by command since it was watched.
#[derive(Clone, Default)]
pub struct Adjustments {
    pub changes: Changes,
    pub paused_until: Option<MonotonicTime>,
    pub pauses: Pauses,
}

impl NewJob {
    pub fn new(name: String, uid: u32, settings: Settings, scheduled: Box<dyn ScheduledJob>) -> Self {
        let adjustments = Adjustments::default();
        Self { name, uid, settings, scheduled, is_starting: false, command: None, is_trial: false, adjustments }
    }
}

pub struct WatchedJob<'a> {
    pub id: JobId,
    pub uid: u32,
    pub state: State,
    pub policy: &'a Policy,
    pub cgroup: Option<&'a Arc<Cgroup>>,
    pub scheduled: &'a dyn ScheduledJob,
}

impl<'a> WatchedJob<'a> {
    /// `None` if the job is of another kind.
    pub fn scheduled_as<T: ScheduledJob>(&self) -> Option<&'a T> {
        (self.scheduled as &dyn Any).downcast_ref()
    }
}

/// Reaches the daemon from a task.
#[derive(Clone)]
pub struct Remote(pub Arc<dyn Fn(HostCall) + Send + Sync>);

pub enum HostCall {
    /// A call to the scheduler has failed.
    CountError,
    /// Whether a network mount is down.
    HasOutage(oneshot::Sender<bool>),
    /// Jobs may have started or ended: call `Scheduler::sync`.
    Sync,
    /// `ScheduledJob::profile` has news of the job with this name.
    ProfileChanged(String),
    ProcessJoined(JobId),
    /// Unwatches a job whose command has ended, unless it is unkillable. Replies whether it is.
    RunEnded {
        id: JobId,
        exit_status: Option<u8>,
        reply: oneshot::Sender<bool>,
    },
}

impl Remote {
    pub fn tell(&self, call: HostCall) {
        (self.0)(call);
    }

    pub async fn ask(&self, call: impl FnOnce(oneshot::Sender<bool>) -> HostCall) -> bool {
        let (reply, answer) = oneshot::channel();
        self.tell(call(reply));
        answer.await.unwrap_or_default()
    }
}
