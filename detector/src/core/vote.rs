//! What a job's other nodes and its scheduler answer when its lead asks.

use std::time::Duration;

use super::Profile;

const MAX_UNKNOWN_CHARACTERS: usize = 400;

/// One node's view of a job.
#[derive(Clone, Debug, PartialEq)]
pub struct Vote {
    /// The name of the job's state there, for reports.
    pub state: String,
    /// The time since its last I/O there, for reports.
    pub last_io: Option<Duration>,
    pub silence: Duration,
    pub timeout: Duration,
    pub has_processes: bool,
    /// Its silence there has an excuse, so the lead's clock restarts.
    pub holds_off: bool,
    /// The lead may report the job, but not end it.
    pub only_reports: bool,
    pub launched: bool,
    pub target_seen: bool,
    /// What that node cannot see, read or ask.
    pub unknown: Option<String>,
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
            state: "unknown".into(),
            last_io: None,
            silence: Duration::MAX,
            timeout: Duration::ZERO,
            has_processes: false,
            holds_off: false,
            only_reports: false,
            launched: false,
            target_seen: false,
            unknown: None,
        }
    }

    /// Also sets `only_reports`, for leads of older releases, which do not read `unknown`.
    pub fn not_knowing(self, what: &str) -> Self {
        Self { only_reports: true, unknown: Some(what.chars().take(MAX_UNKNOWN_CHARACTERS).collect()), ..self }
    }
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
