//! What the daemon holds for a watched job in order to perform its effects. The job's state is in the core.

use std::path::PathBuf;
use std::sync::Arc;

use detector_client::policy::{Key, Policy};
use detector_client::protocol::{ActionResult, Event, Failure, LastIo, Reason, Refusal, Report};
use detector_core::{JobId, MemberSockets, MonotonicTime, QuestionId, Stamps, Vote};
use tokio::sync::{Semaphore, oneshot};

use super::registration::{Registration, StoredJob};
use super::store::Store;
use super::tracker::DirectoryWatch;
use crate::cgroup::Cgroup;
use crate::evidence::content::Content;
use crate::evidence::{Details, Resource, Sampler};
use crate::limits::Account;
use crate::os;
use crate::probe::{Filtering, FoundInJob, SlotId, Table};
use crate::scheduler::{Requester, ScheduledJob};
use crate::stacks::Readers;

pub struct RegisteredJob {
    pub id: JobId,
    pub registration: Registration,
    pub scheduled: Box<dyn ScheduledJob>,

    /// Where the probes stamp its I/O.
    pub slot: SlotId,
    pub filtering: Filtering,
    pub content: Content,
    pub found: FoundInJob,

    pub cgroup_candidates: Vec<PathBuf>,
    pub cgroup: Option<Arc<Cgroup>>,
    pub directory_watches: Vec<Arc<DirectoryWatch>>,

    /// `None` while a sample is being taken.
    pub sampler: Option<Sampler>,
    /// From the newest sample.
    pub details: Details,
    pub last_ping: Option<(MonotonicTime, LastIo)>,
    pub verdicts: Verdicts,
    pub stack_readers: Readers,
    /// Other nodes' questions that the core has yet to answer.
    pub questions: Vec<(QuestionId, oneshot::Sender<Vote>)>,
    /// When the last round of votes ended, and the sockets that it showed.
    pub member_sockets: Option<(MonotonicTime, Arc<MemberSockets>)>,
    /// When this node last gave its changes to the others, unless one has missed that.
    pub changes_shared_at: Option<MonotonicTime>,
    /// The lead should not get the changes of all ranks at once.
    pub turns_to_ask_lead: Arc<Semaphore>,
}

/// What the daemon keeps of a job's verdicts.
#[derive(Default)]
pub struct Verdicts {
    pub open: Option<Box<OpenVerdict>>,
    pub last_reason: Option<Reason>,
    /// The last kill was ordered by the job's lead.
    pub is_leads_kill: bool,
    /// The report of the verdict that is being carried out, once its actions are over.
    pub lethal: Option<Box<Report>>,
    /// Its JVMs have yet to be asked for their threads.
    pub may_ask_jvms: bool,
    /// For the report of a verdict that does not run the actions again.
    pub last_actions: Vec<ActionResult>,
}

/// A verdict whose stacks are being read, or whose actions are running.
pub struct OpenVerdict {
    pub number: u64,
    pub report: Report,
    pub brief: String,
    pub runs_actions: bool,
    pub awaits_daemon: bool,
    pub awaits_guard: bool,
    pub ignores_debuggers: bool,
    pub any_ran: bool,
}

impl Verdicts {
    pub fn last_reason(&self) -> Reason {
        self.last_reason.unwrap_or(Reason::NoIo)
    }

    /// For the events of a kill.
    pub fn cause_of_kill(&self) -> &'static str {
        if self.is_leads_kill { "lead" } else { self.last_reason().name() }
    }
}

impl RegisteredJob {
    pub fn new(
        id: JobId,
        registration: Registration,
        scheduled: Box<dyn ScheduledJob>,
        slot: SlotId,
        content: Content,
        cgroup_candidates: Vec<PathBuf>,
    ) -> Self {
        Self {
            id,
            registration,
            scheduled,
            slot,
            content,
            filtering: Filtering::default(),
            found: FoundInJob::default(),
            cgroup_candidates,
            cgroup: None,
            directory_watches: Vec::new(),
            sampler: Some(Sampler::default()),
            details: Details::default(),
            last_ping: None,
            verdicts: Verdicts::default(),
            stack_readers: Readers::default(),
            questions: Vec::new(),
            member_sockets: None,
            changes_shared_at: None,
            turns_to_ask_lead: Arc::new(Semaphore::new(2)),
        }
    }

    pub fn name(&self) -> &str {
        &self.registration.name
    }

    pub fn has_guard(&self) -> bool {
        self.scheduled.describe().requester == Requester::Guard
    }

    /// A kill counts in the metrics once, on the node that gave the verdict, and only if the job itself had stalled.
    pub fn counts_kill(&self) -> bool {
        !self.registration.is_trial && !self.registration.has_leftovers() && !self.verdicts.is_leads_kill
    }

    /// `None` on the lead itself.
    pub fn lead_name(&self) -> Option<String> {
        Some(self.scheduled.peers()?.lead?.name)
    }

    pub fn event(&self, event: &str, reason: &str, message: String) -> Event {
        Event { name: self.scheduled.describe().title, ..self.registration.event(event, reason, message) }
    }

    pub fn tenant(&self) -> Option<String> {
        self.scheduled.describe().tenant
    }

    pub fn save(&self, store: &Store) {
        store.save_job(&StoredJob { registration: self.registration.clone(), origin: self.scheduled.origin() });
    }

    /// Tells the probes which of the job's I/O is progress. On an error they count as before.
    pub fn set_filter(&mut self, policy: &Policy, table: &mut Table) -> Result<(), Refusal> {
        let (uid, settings) = (&self.registration.uid, self.registration.layers.settings());
        let description = self.scheduled.describe();
        let has_users_globs =
            description.requester != Requester::Root && (settings.has(Key::Ignore) || settings.has(Key::Target));
        let account = description.tenant.map(Account::Tenant).or((*uid != 0).then_some(Account::User(*uid)));
        let (pid_namespace, user) = (description.pid_namespace, account.filter(|_| has_users_globs));
        self.filtering = table.configure(self.slot, policy, &self.found, pid_namespace, user)?;
        self.scheduled.take_policy(policy);
        if let Some(reader) = table.take_queue_reader(self.slot) {
            self.content.read_text_from(reader);
        }
        self.content.configure(policy, &self.filtering, os::now());
        Ok(())
    }

    /// `now` must be from before this call.
    pub fn stamps(&mut self, table: &mut Table, now: MonotonicTime) -> Stamps {
        self.content.complete(table.observe(self.slot), now)
    }

    /// Counts the job's I/O from now on.
    pub fn bind(&mut self, cgroup: Cgroup, table: &mut Table) -> Result<(), Refusal> {
        table.bind(cgroup.identity(), self.slot)?;
        self.registration.cgroup = Some(cgroup.identity());
        self.cgroup = Some(Arc::new(cgroup));
        Ok(())
    }

    /// Corrects the scheduler's record, if that says that the job is being killed. Returns whether it did.
    pub fn retract_kill(&mut self, why: &str) -> bool {
        let was_announced = std::mem::take(&mut self.registration.kill_is_announced);
        if was_announced {
            self.scheduled.retract(why.to_owned());
        }
        was_announced
    }

    pub fn cgroup_name(&self) -> String {
        let expected = self.cgroup_candidates.first().filter(|_| self.cgroup_candidates.len() == 1);
        let path = self.cgroup.as_deref().map(Cgroup::path).or(expected.map(PathBuf::as_path));
        path.map(|it| it.to_string_lossy().into_owned()).unwrap_or_default()
    }

    pub fn last_io(&self, table: &Table, now: MonotonicTime) -> Option<LastIo> {
        let ping = self.last_ping.clone().map(|(at, ping)| LastIo { seconds_ago: now.since(at).as_secs_f64(), ..ping });
        let stamped = self.content.last_io(table.recorded(self.slot).last_io(), now);
        stamped.into_iter().chain(ping).min_by(|a, b| a.seconds_ago.total_cmp(&b.seconds_ago))
    }

    pub fn last_failure(&self, table: &Table, now: MonotonicTime) -> Option<Failure> {
        let failure = table.recorded(self.slot).last_failure(now)?;
        Some(Failure { script: self.content.script_of(failure.pid, &failure.comm), ..failure })
    }

    /// The mount that it waits on.
    pub fn mount(&self) -> Option<String> {
        if let Some(Resource::Mount(point)) = &self.details.waits_for { Some(point.clone()) } else { None }
    }
}
