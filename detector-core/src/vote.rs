//! What a job's other nodes and its scheduler answer when its lead asks, and what the lead orders.

use std::time::Duration;

use detector_client::policy::Signal;
use detector_client::protocol::{Activity, State};
use serde::{Deserialize, Serialize};

use super::mutation::Safeguard;
use super::{Hearing, MonotonicTime, PolicyId, Profile, Reading, most_active};

const MAX_UNKNOWN_CHARACTERS: usize = 400;

/// One node's view of a job, or several combined. It has durations in place of times, since the nodes share no clock.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Vote {
    /// The policy that it was cast under. `None` from a node that does not watch the job.
    pub policy: Option<PolicyId>,
    /// These two are for reports.
    pub state: Option<State>,
    pub last_io: Option<Duration>,

    pub activity: Activity,
    /// Of any kind, new or not.
    pub since_io: Duration,
    pub since_new_io: Duration,
    /// What the policy counts as progress.
    pub since_progress: Duration,
    /// Zero while it works, or may be working.
    pub since_work: Duration,
    /// Zero unless it has been idle: not working, and with at most a trickle of new I/O.
    pub idle_for: Duration,
    pub was_ever_active: bool,
    pub since_unread_text: Duration,
    pub since_fatal_line: Option<Duration>,
    /// Zero during one.
    pub since_pause: Duration,
    /// Longer than the policy's while a step with a timeout of its own runs there.
    pub timeout: Duration,

    /// That node takes itself for the lead too. Only the scheduler can say which of the two is.
    pub leads: bool,
    pub has_processes: bool,
    /// Its silence there has an excuse, so the lead's clock restarts.
    pub is_excused: bool,
    /// The lead may report the job, but not end it.
    pub only_reports: bool,
    pub launched: bool,
    pub target_seen: bool,
    pub pattern_matched: bool,
    /// What that node cannot see, read or ask.
    pub unknown: Option<String>,
    /// The daemon adds it, and `count_outside_peers` takes it out before the lead's core gets the vote.
    pub hearing: Hearing,
}

/// What a node finds of a job that it is asked about but does not watch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnwatchedJob {
    Absent,
    /// The scheduler is still preparing the node for it.
    BeingPrepared,
    HasProcesses,
}

impl Vote {
    /// Of a node on which the job has nothing. It changes no verdict.
    pub fn abstention() -> Self {
        Self {
            policy: None,
            state: None,
            last_io: None,
            activity: Activity::Asleep,
            since_io: Duration::MAX,
            since_new_io: Duration::MAX,
            since_progress: Duration::MAX,
            since_work: Duration::MAX,
            idle_for: Duration::MAX,
            was_ever_active: false,
            since_unread_text: Duration::MAX,
            since_fatal_line: None,
            since_pause: Duration::MAX,
            timeout: Duration::ZERO,
            leads: false,
            has_processes: false,
            is_excused: false,
            only_reports: false,
            launched: false,
            target_seen: false,
            pattern_matched: false,
            unknown: None,
            hearing: Hearing::default(),
        }
    }

    /// A node that does not watch the job has no stamps for it, so it abstains only if the job has nothing there.
    pub fn on_unwatched(found: &Reading<UnwatchedJob>) -> Self {
        match found {
            _ if !Safeguard::UnwatchedProcesses.is_on() => Self::abstention(),
            Reading::Known(UnwatchedJob::Absent) => Self::abstention(),
            Reading::Known(UnwatchedJob::BeingPrepared) => Self { is_excused: true, ..Self::abstention() },
            Reading::Known(UnwatchedJob::HasProcesses) => Self { has_processes: true, ..Self::abstention() }
                .not_knowing("the job has processes there, and is not watched"),
            Reading::Unknown(why) => Self::abstention().not_knowing(why),
        }
    }

    pub fn not_knowing(self, what: &str) -> Self {
        Self { unknown: Some(what.chars().take(MAX_UNKNOWN_CHARACTERS).collect()), ..self }
    }

    pub(crate) fn is_under_other_policy(&self, own: PolicyId) -> bool {
        Safeguard::OtherPolicy.when(self.policy.is_some_and(|theirs| theirs != own))
    }

    /// What a node has matched against other patterns says nothing, and any of its I/O may be progress.
    pub(crate) fn allow_for_other_policy(&mut self, own: PolicyId) {
        if self.is_under_other_policy(own) {
            self.since_progress = self.since_io;
            self.since_fatal_line = None;
            self.pattern_matched = false;
            self.target_seen = false;
        }
    }

    /// What holds on any node holds for the job.
    pub(super) fn combine<'a>(votes: impl Iterator<Item = &'a Self>) -> Self {
        let mut all = Self::abstention();
        for vote in votes {
            if Safeguard::PeerProgress.is_on() {
                all.since_io = all.since_io.min(vote.since_io);
                all.since_new_io = all.since_new_io.min(vote.since_new_io);
                all.since_progress = all.since_progress.min(vote.since_progress);
            }
            if Safeguard::PeerWork.is_on() {
                all.since_work = all.since_work.min(vote.since_work);
                all.idle_for = all.idle_for.min(vote.idle_for);
            }
            if Safeguard::UnreadText.is_on() {
                all.since_unread_text = all.since_unread_text.min(vote.since_unread_text);
            }
            if Safeguard::PeerPause.is_on() {
                all.since_pause = all.since_pause.min(vote.since_pause);
            }
            all.activity = most_active([all.activity, vote.activity]);
            all.since_fatal_line = all.since_fatal_line.into_iter().chain(vote.since_fatal_line).min();
            all.timeout = all.timeout.max(vote.timeout);
            all.leads |= vote.leads;
            all.has_processes |= vote.has_processes;
            all.is_excused |= Safeguard::PeerExcuse.when(vote.is_excused);
            all.only_reports |= vote.only_reports;
            all.was_ever_active |= vote.was_ever_active;
            all.launched |= vote.launched;
            all.target_seen |= vote.target_seen;
            all.pattern_matched |= vote.pattern_matched;
            all.unknown = all.unknown.or_else(|| vote.unknown.clone());
        }
        all
    }
}

/// What a job's lead wants done on this node, where no scheduler does it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LeadOrder {
    pub action: OrderedAction,
    /// When the lead gave the warning or the verdict, on this node's clock and never too late. The order is for the run
    /// that was here then.
    pub judged: MonotonicTime,
    /// Process 1 or the daemon has come into the job's cgroup.
    pub is_protected: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OrderedAction {
    WarningSignal(Signal),
    FirstSignal(Signal),
    Kill,
}

/// What the scheduler says of the run that was registered here. A requeued job has several runs under one ID.
#[derive(Clone, Debug, PartialEq)]
pub enum RunStatus {
    /// The question was not worth a call, or a rate limit skipped it.
    NotAsked,
    Unknown(String),
    /// The run has ended or was replaced, and nothing told this node. With the explanation.
    Over(&'static str),
    /// It turns out to be a kind of job that the site does not watch. With the explanation.
    Exempt(&'static str),
    Live(LiveRun),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LiveRun {
    /// False while it is suspended, being prepared or being cleaned up.
    pub is_running: bool,
    /// It is one component of a larger job.
    pub is_component: bool,
    pub is_first_component: bool,
    /// Why it cannot be requeued.
    pub requeue_obstacle: Option<String>,
    /// Its nodes, or its lead, are not what this node believed.
    pub correction: Option<Profile>,
}
