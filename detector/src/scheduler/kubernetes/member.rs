//! A watched container, as the daemon sees it: a job whose nodes are the containers of its gang.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use detector_client::policy::{Outcome, Policy};
use detector_client::protocol::{Reason as Why, Report};
use detector_core::{EndCheck, Profile, RunStatus};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::Notify;
use tokio::task::{AbortHandle, spawn_blocking};
use tokio::time::timeout;

use super::api::Api;
use super::cgroups;
use super::container::{Container, Key, PodId};
use super::events::{EventRecorder, Reason};
use super::link::{Kill, SharedMember, pods_of, profile_of};
use super::log::Log;
use super::request::Request;
use super::stall_report::StallReport;
use super::survey::Roster;
use crate::cgroup::{Cgroup, Hierarchies};
use crate::cluster::{JobKey, Peer};
use crate::evidence::{Evidence, Surroundings};
use crate::limits::Limits;
use crate::os::lock;
use crate::scheduler::rate_limit::BackOff;
use crate::scheduler::unseen::MustHaveProcesses;
use crate::scheduler::{
    Accounting, Announcement, Description, Host, HostCall, LastCheck, Notice, Peers, Requester, ScheduledJob, Stall,
    Task,
};
use crate::{explain, os};

/// The pods of the ranks that stand out get the verdict's Event too, up to this many.
const SUSPECTS_TOLD: usize = 8;
const LOG_TIMEOUT: Duration = Duration::from_secs(2);

/// How a registration stores the container.
#[derive(Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Origin {
    Kubernetes(MemberSpec),
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MemberSpec {
    pub container: Container,
    pub request: Request,
    /// It is watched at its owner's request, with their policy.
    pub asked: bool,
    /// That request was refused, and it is only reported.
    pub is_mistaken: bool,
    pub is_imposed: bool,
    pub pid_namespace: Option<u32>,
    /// The pods of the last announced kill, whose condition has to be cleared if that is withdrawn.
    pub marked: Vec<PodId>,
}

pub struct Member {
    spec: MemberSpec,
    link: Arc<SharedMember>,
    surveys: Option<AbortHandle>,
    /// For the Events that announce no kill.
    back_off: BackOff,
    /// That of the last announced kill.
    report: Option<StallReport>,
}

impl Member {
    pub fn new(spec: MemberSpec, api: Arc<Api>, host: &dyn Host) -> Self {
        let link = SharedMember {
            own: spec.container.clone(),
            request: spec.request.clone(),
            recorder: EventRecorder { api, remote: host.remote() },
            site: host.site().policy(),
            allow_opt_out: host.site().limits.allow_opt_out,
            peer_port: host.site().peer_port,
            known: Mutex::default(),
            wake: Notify::new(),
            turn: tokio::sync::Mutex::default(),
        };
        Self { spec, link: Arc::new(link), surveys: None, back_off: BackOff::default(), report: None }
    }

    /// Tells each of the node's members of the others in its namespace.
    pub fn introduce<'a>(members: impl Iterator<Item = &'a Self>) {
        let mut members: Vec<_> = members.map(|member| &member.link).collect();
        members.sort_by_key(|link| &link.own.pod.namespace);
        for of_namespace in members.chunk_by(|a, b| a.own.pod.namespace == b.own.pod.namespace) {
            let neighbours: Arc<[_]> = of_namespace.iter().map(|link| Arc::downgrade(link)).collect();
            for link in of_namespace {
                lock(&link.known).neighbours = neighbours.clone();
            }
        }
    }

    pub fn spec(&self) -> &MemberSpec {
        &self.spec
    }

    pub fn container(&self) -> &Container {
        &self.spec.container
    }

    fn roster(&self) -> Option<Roster> {
        let known = lock(&self.link.known);
        known.kill.as_ref().map(|kill| &kill.roster).or(known.roster.as_ref()).cloned()
    }

    /// On its own pod, the other `pods`, and its owner.
    fn event(&self, others: &[Container], reason: Reason, text: &str) -> Task<()> {
        let owner = self.roster().and_then(|roster| roster.owner);
        self.link.recorder.event(&pods_of(others.iter().chain([self.container()])), owner.as_ref(), reason, text)
    }

    fn event_unless_frequent(&mut self, reason: Reason, text: &str) {
        if self.back_off.allows_call(os::now()) {
            tokio::spawn(self.event(&[], reason, text));
        }
    }

    /// Returns the verdict's StallReport, and a task that creates that and the Events.
    fn publish(&self, report: &Report, message: &str) -> (StallReport, Task<()>) {
        let (owner, suspects) = (self.roster().and_then(|roster| roster.owner), self.suspects(report));
        let stored = StallReport::new(self.link.recorder.clone(), &self.container().pod, owner.as_ref(), report);
        let pointer = format!("{message} See: kubectl get stallreport {} -o yaml", stored.name);
        let [with_report, without] = [&pointer, message].map(|text| self.event(&suspects, Reason::Stalled, text));
        (stored.clone(), Box::pin(async move { if stored.create().await { with_report } else { without }.await }))
    }

    fn suspects(&self, report: &Report) -> Vec<Container> {
        let labels: BTreeSet<_> =
            report.stacks.groups.iter().filter(|it| it.suspect).flat_map(|it| &it.nodes).collect();
        let members = self.roster().into_iter().flat_map(|roster| roster.members);
        members.filter(|member| labels.contains(&member.label)).take(SUSPECTS_TOLD).collect()
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.surveys.iter().for_each(AbortHandle::abort);
    }
}

impl ScheduledJob for Member {
    fn describe(&self) -> Description {
        let Container { pod, label, .. } = self.container();
        Description {
            scheduler_name: "Kubernetes",
            key_prefix: "",
            title: Some(pod.name.clone()),
            alias: Some(format!("{}/{}", pod.namespace, pod.name)),
            partition: Some(pod.namespace.clone()),
            tenant: Some(pod.namespace.clone()),
            node_name: Some(label.clone()),
            pid_namespace: self.spec.pid_namespace,
            ..Description::requested_by(Requester::Owner)
        }
    }

    fn origin(&self) -> Value {
        serde_json::json!(Origin::Kubernetes(self.spec.clone()))
    }

    fn profile(&self) -> Profile {
        profile_of(lock(&self.link.known).roster.as_ref(), self.container())
    }

    fn cgroup_candidates(&self, hierarchies: &Hierarchies) -> Vec<PathBuf> {
        cgroups::candidates(
            self.container(),
            self.link.recorder.api.config().unwrap_or_default().cgroup_root(),
            hierarchies,
        )
    }

    fn is_imposed(&self, _: &Limits) -> bool {
        self.spec.is_imposed
    }

    fn site_policy(&self, for_all_jobs: Policy) -> Policy {
        let config = self.link.recorder.api.config().unwrap_or_default();
        let mut policy = config.policy_for(&self.container().pod.namespace, self.spec.asked, for_all_jobs);
        if self.spec.is_mistaken {
            policy.only_report();
        }
        policy
    }

    fn take_policy(&mut self, policy: &Policy) {
        let now = Some((policy.scope, policy.timeout));
        if std::mem::replace(&mut lock(&self.link.known).policy, now) != now {
            self.link.wake.notify_waiters();
        }
        self.surveys.get_or_insert_with(|| tokio::spawn(self.link.clone().keep_surveying()).abort_handle());
    }

    fn learn_from_cgroup(&mut self, cgroup: &Cgroup) -> bool {
        lock(&self.link.known).cgroup.get_or_insert_with(|| cgroup.path().to_owned());
        false
    }

    fn outside_evidence(&self) -> Option<Box<dyn Evidence>> {
        Some(Box::new(MustHaveProcesses("no process of the container can be found in its cgroup")))
    }

    fn surroundings(&self) -> Surroundings {
        let siblings = self.link.siblings();
        let known = lock(&self.link.known);
        let probes = known.roster.as_ref().map(|roster| roster.probes.clone()).unwrap_or_default();
        Surroundings { probes, has_dependents: known.has_dependents, keeps_remote_shells: true, siblings }
    }

    fn obstacle_to_change(&self) -> Option<&'static str> {
        lock(&self.link.known)
            .roster
            .as_ref()?
            .has_lost_its_lead
            .then_some("the node of the gang's lead does not answer")
    }

    fn peers(&self) -> Option<Peers> {
        let Roster { members, lead, .. } = self.roster()?;
        let is_other = |member: &Container| member.id != self.container().id;
        let peer = |container: Container| Peer {
            name: container.label.clone(),
            ip: container.node_ip,
            key: JobKey::new(&Key { container }),
        };
        Some(Peers {
            nodes: members.into_iter().filter(is_other).map(peer).collect(),
            lead: lead.filter(is_other).map(peer),
            scheduler_signals: false,
            scheduler_ends: false,
        })
    }

    fn accounting(&self) -> Accounting {
        let roster = self.roster().unwrap_or_default();
        let nodes: BTreeSet<_> = roster.members.iter().map(|member| member.node_ip).collect();
        Accounting {
            run: Some(roster.gang).filter(|gang| !gang.is_empty()),
            account: Some(self.container().pod.namespace.clone()),
            node_count: Some(nodes.len().max(1) as u32),
            ..Accounting::default()
        }
    }

    fn confirm(&mut self, _: bool) -> Task<RunStatus> {
        let link = self.link.clone();
        Box::pin(async move { link.confirm().await.unwrap_or_else(|cause| RunStatus::Unknown(format!("{cause:#}"))) })
    }

    fn tell(&mut self, notice: Notice, _: bool) {
        match notice {
            // What is unknown tends to be so for many pods at once, so each gets only one Event: its verdict.
            Notice::Warning { is_unknown: true, .. } => {}
            Notice::Warning { outcome: Outcome::Report, .. } if !self.spec.asked => {}
            Notice::Warning { brief, .. } => self.event_unless_frequent(Reason::Warning, &brief),
            Notice::CgroupMissing { text } => self.event_unless_frequent(Reason::Mistake, &text),
            // Only now, since a process of the job that copies its output would pass for a recovery.
            Notice::Killing { .. } => {
                if let Some(kill) = &mut lock(&self.link.known).kill {
                    kill.has_begun = true;
                    if let Some(log) = kill.log.take() {
                        log.write();
                    }
                }
            }
            Notice::Addendum { lines } => {
                if let Some(report) = &mut self.report {
                    report.add(&lines);
                }
                let cgroup = lock(&self.link.known).cgroup.clone();
                spawn_blocking(move || Log::open(&Cgroup::open(&cgroup?).ok()?, &lines.join("\n")).map(Log::write));
            }
            Notice::KillFinished | Notice::Withdrawn { .. } => {
                lock(&self.link.known).kill = None;
                self.link.recorder.remote.tell(HostCall::Sync);
            }
            Notice::RunForWarning { .. } | Notice::UnwatchedByRoot | Notice::OutputRecovered { .. } => {}
        }
    }

    fn announce(&mut self, Stall { report, brief, .. }: Stall) -> Announcement {
        let message = explain::stacks::brief(&report.stacks).map_or(brief.to_owned(), |who| format!("{brief} {who}"));
        let (stored, publishing) = self.publish(report, &message);
        if report.outcome == Outcome::Report {
            if self.back_off.allows_call(os::now()) {
                tokio::spawn(publishing);
            }
            return Announcement::default();
        }
        self.report = Some(stored);
        let (link, lines) = (self.link.clone(), explain::for_owner(report));
        let mut known = lock(&self.link.known);
        let (roster, cgroup) = (known.roster.clone().unwrap_or_default(), known.cgroup.clone());
        self.spec.marked = pods_of(&roster.members);
        known.kill = Some(Kill {
            roster,
            reason: condition_reason(report.reason),
            message,
            log: None,
            is_marked: false,
            has_begun: false,
        });
        let recording = Box::pin(async move {
            let open = spawn_blocking(move || Log::open(&Cgroup::open(&cgroup?).ok()?, &lines));
            let log = timeout(LOG_TIMEOUT, open).await.ok().and_then(Result::ok).flatten();
            if let Some(kill) = &mut lock(&link.known).kill {
                kill.log = log;
            }
            publishing.await;
        });
        Announcement { guard_runs_actions: false, recording: Some(recording) }
    }

    fn retract(&mut self, why: String) {
        self.report.take().iter().for_each(StallReport::withdraw);
        lock(&self.link.known).kill = None;
        tokio::spawn(self.link.clone().retract(std::mem::take(&mut self.spec.marked), why));
    }

    fn last_check(&self, _: Option<&Arc<Cgroup>>, _: Outcome, after_grace: bool) -> LastCheck {
        if !lock(&self.link.known).kill.as_ref().is_some_and(|kill| kill.is_marked) {
            return LastCheck::Now(EndCheck::SchedulerUnreachable);
        }
        if !after_grace {
            return LastCheck::Now(EndCheck::LocalKillSuffices);
        }
        let link = self.link.clone();
        LastCheck::Later(Box::pin(async move {
            link.survey().await.map_or(EndCheck::SchedulerUnreachable, |_| EndCheck::LocalKillSuffices)
        }))
    }
}

fn condition_reason(reason: Why) -> &'static str {
    match reason {
        Why::NoIo => "NoIO",
        Why::FailedToStart => "FailedToStart",
        Why::BlockedInStorage => "BlockedInStorage",
        Why::Repeating => "Repeating",
        Why::Idle => "Idle",
        Why::NoProgress => "NoProgress",
        Why::FatalOutput => "FatalOutput",
    }
}
