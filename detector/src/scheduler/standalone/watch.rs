//! The daemon's side of `iostall watch`: a cgroup that root names, usually from a scheduler's hook.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use detector_client::policy::{Outcome, Settings};
use detector_client::protocol::{RefusalKind, Reply};
use detector_client::text::quoted;
use detector_core::{CgroupLifetime, EndCheck, LiveRun, Placement, Profile, Reading, RunStatus};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::hooks::{Hooks, Runner};
use super::nodes::{Key, Nodes};
use crate::caller::Handled;
use crate::cgroup::{Cgroup, Hierarchies};
use crate::cluster::hostlist;
use crate::evidence::Evidence;
use crate::explain;
use crate::limits::Limits;
use crate::scheduler::rate_limit::BackOff;
use crate::scheduler::unseen::MustHaveProcesses;
use crate::scheduler::{
    Accounting, Announcement, Description, Host, LastCheck, NewJob, Notice, PeerJob, Peers, Requester, ScheduledJob,
    Stall, Task,
};

const MAX_NAME_BYTES: usize = 256;

/// What root has said of the job. A stored one may have only `path` and `wait`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct WatchSpec {
    path: PathBuf,
    /// The cgroup may appear later, or go and return.
    wait: bool,
    name: String,
    uid: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    nodes: Option<Nodes>,
    #[serde(flatten)]
    hooks: Hooks,
    /// Its cgroup has appeared, so `path` is right.
    was_found: bool,
}

pub struct Watch {
    spec: WatchSpec,
    runner: Runner,
    /// For the messages that announce no kill.
    back_off: BackOff,
    /// The last verdict that was to kill it. It goes into the scheduler's record, and so has none of the job's own text.
    verdict: String,
}

impl Watch {
    pub fn new(spec: WatchSpec, host: &dyn Host) -> Self {
        let runner = Runner { remote: host.remote(), timeout: host.site().action_timeout, turn: Arc::default() };
        Self { spec, runner, back_off: BackOff::default(), verdict: String::new() }
    }

    fn leads(&self) -> bool {
        self.spec.nodes.as_ref().is_none_or(|nodes| nodes.lead() == Some(&nodes.own))
    }

    fn run(&self, program: &str, event: &str, outcome: Outcome, message: Message) -> Task<bool> {
        let outcome = json!(outcome).as_str().unwrap_or_default().to_owned();
        let variables = vec![
            ("IOSTALL_EVENT", event.to_owned()),
            ("IOSTALL_OUTCOME", outcome),
            ("IOSTALL_MESSAGE", message.for_owner),
            ("IOSTALL_BRIEF", message.brief),
            ("IOSTALL_UID", self.spec.uid.to_string()),
        ];
        self.runner.run(program.to_owned(), self.spec.name.clone(), variables)
    }

    /// `None` if this node has nobody to tell.
    fn notify(&self, event: &str, outcome: Outcome, message: Message) -> Option<Task<bool>> {
        let program = self.spec.hooks.notify.as_ref().filter(|_| self.leads())?;
        Some(self.run(program, event, outcome, message))
    }

    fn notify_unless_frequent(&mut self, event: &str, outcome: Outcome, message: Message) {
        if self.back_off.allows_call(crate::os::now()) {
            self.notify(event, outcome, message).map(tokio::spawn);
        }
    }
}

/// What a program is told, with and without the job's own text.
struct Message {
    for_owner: String,
    brief: String,
}

impl Message {
    fn for_anyone(text: String) -> Self {
        Self { for_owner: text.clone(), brief: text }
    }
}

impl ScheduledJob for Watch {
    fn describe(&self) -> Description {
        let node_name = self.spec.nodes.as_ref().map(|nodes| nodes.own.clone());
        Description { node_name, ends_slowly: true, ..Description::requested_by(Requester::Root) }
    }

    fn origin(&self) -> Value {
        let mut origin = json!(self.spec);
        origin["kind"] = "watch".into();
        origin
    }

    fn profile(&self) -> Profile {
        let WatchSpec { nodes, hooks, wait, .. } = &self.spec;
        let placement = (nodes.is_some() || hooks.end.is_some()).then(|| Placement {
            node_count: Some(nodes.as_ref().map_or(1, |nodes| nodes.names.len())),
            membership: nodes.as_ref().map_or(0, |nodes| crate::scheduler::membership(&nodes.names)),
            nodes_in_doubt: false,
            leads: self.leads(),
            is_component: false,
        });
        Profile {
            placement,
            cgroup: if *wait { CgroupLifetime::Reused } else { CgroupLifetime::EndsJob },
            can_requeue: hooks.end.is_some(),
            ..Profile::default()
        }
    }

    fn cgroup_candidates(&self, _: &Hierarchies) -> Vec<PathBuf> {
        vec![self.spec.path.clone()]
    }

    fn is_imposed(&self, _: &Limits) -> bool {
        true
    }

    fn learn_from_cgroup(&mut self, _: &Cgroup) -> bool {
        self.spec.nodes.is_some() && !std::mem::replace(&mut self.spec.was_found, true)
    }

    fn outside_evidence(&self) -> Option<Box<dyn Evidence>> {
        (!self.spec.was_found).then(|| Box::new(MustHaveProcesses("its cgroup has not appeared")) as _)
    }

    fn peers(&self) -> Option<Peers> {
        let nodes = self.spec.nodes.as_ref()?.peers(&self.spec.name);
        let lead = nodes.first().filter(|_| !self.leads()).cloned();
        Some(Peers { nodes, lead, scheduler_signals: false, scheduler_ends: self.spec.hooks.end.is_some() })
    }

    fn accounting(&self) -> Accounting {
        let Some(Nodes { names, .. }) = &self.spec.nodes else { return Accounting::default() };
        Accounting {
            run: Some(format!("watch:{}:{}", names[0], self.spec.name)),
            nodes: Some(hostlist::compress(names.iter().map(String::as_str))),
            node_count: Some(names.len() as u32),
            ..Accounting::default()
        }
    }

    /// The hooks say when it ends, and there is nobody else to ask.
    fn confirm(&mut self, _: bool) -> Task<RunStatus> {
        Box::pin(async { RunStatus::Live(LiveRun { is_running: true, ..LiveRun::default() }) })
    }

    fn tell(&mut self, notice: Notice, _: bool) {
        if let Notice::Warning { text, brief, outcome, is_unknown: false } = notice {
            self.notify_unless_frequent("warning", outcome, Message { for_owner: text, brief });
        }
    }

    fn announce(&mut self, Stall { report, brief, .. }: Stall) -> Announcement {
        let message = Message { for_owner: explain::for_owner(report), brief: brief.to_owned() };
        if report.outcome == Outcome::Report {
            self.notify_unless_frequent("verdict", report.outcome, message);
            return Announcement::default();
        }
        self.verdict = brief.to_owned();
        let notify = self.notify("verdict", report.outcome, message);
        Announcement { guard_runs_actions: false, recording: notify.map(|it| Box::pin(async { _ = it.await }) as _) }
    }

    fn retract(&mut self, why: String) {
        self.notify("withdrawn", Outcome::Report, Message::for_anyone(why)).map(tokio::spawn);
    }

    fn last_check(&self, _: Option<&Arc<Cgroup>>, _: Outcome, _: bool) -> LastCheck {
        LastCheck::Now(if self.spec.hooks.end.is_some() { EndCheck::RunIsLive } else { EndCheck::LocalKillSuffices })
    }

    fn end(&self, outcome: Outcome) -> Task<bool> {
        match &self.spec.hooks.end {
            Some(program) => self.run(program, "end", outcome, Message::for_anyone(self.verdict.clone())),
            None => Box::pin(async { false }),
        }
    }
}

pub struct Asked<'a> {
    pub name: &'a str,
    pub cgroup: &'a Path,
    pub wait: bool,
    pub uid: Option<u32>,
    pub nodes: Option<&'a str>,
    pub hooks: Hooks,
}

/// A name that is already watched keeps the settings, the owner, the nodes and the programs that are not given again.
pub fn start(host: &mut dyn Host, asked: Asked, settings: &Settings) -> Handled {
    let Asked { name, cgroup, wait, uid, nodes, hooks } = asked;
    if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains('\0') {
        return Err(
            RefusalKind::Invalid.because(format!("a job's name must be 1 to {MAX_NAME_BYTES} bytes, with no NUL"))
        );
    }
    let path = host.site().hierarchies.resolve(cgroup)?;
    if path.to_str().is_none() {
        return Err(RefusalKind::Invalid.because("the cgroup's path must be UTF-8"));
    }
    let nodes = nodes.map(|list| Nodes::parse(list, &host.site().node)).transpose()?;
    hooks.check()?;

    host.refresh_cgroup(name);
    let known = host.job(name).map(|job| Some(WatchSpec { uid: job.uid, ..job.scheduled_as::<Watch>()?.spec.clone() }));
    let is_new = known.is_none();
    let Some(before) = known.unwrap_or(Some(WatchSpec::default())) else {
        let advice = format!("the name {} is a run's or a scheduler's: choose another", quoted(name));
        return Err(RefusalKind::Invalid.because(advice));
    };
    let spec = WatchSpec {
        was_found: before.was_found && before.path == path,
        path,
        wait,
        name: name.to_owned(),
        uid: uid.unwrap_or(before.uid),
        nodes: nodes.or(before.nodes),
        hooks: Hooks { notify: hooks.notify.or(before.hooks.notify), end: hooks.end.or(before.hooks.end) },
    };
    let (uid, scheduled) = (spec.uid, Box::new(Watch::new(spec, host)));
    let job = NewJob::new(name.to_owned(), uid, settings.clone(), scheduled);
    if is_new { host.watch(job, "watch") } else { host.rewatch(job, "watch") }?;
    Ok(host.once_in_force(host.notes_on(name), Box::new(|notes| Reply::Done { notes })))
}

/// Nothing but the hook can tell this node where the job is, so one that is not watched is unknown.
pub fn find_for_peer(key: &Key, host: &dyn Host) -> PeerJob {
    let watch = host.job(&key.watch).and_then(|job| job.scheduled_as::<Watch>());
    let own_key = watch.and_then(|watch| Some(watch.spec.nodes.as_ref()?.key(&key.watch)));
    let why = if watch.is_some() { "it watches the job with other --nodes" } else { "it does not watch the job" };
    PeerJob {
        watched_as: (own_key.as_ref() == Some(key)).then(|| key.watch.clone()),
        node: key.node_listed.clone(),
        search: Box::new(|| Reading::Unknown(why.into())),
    }
}
