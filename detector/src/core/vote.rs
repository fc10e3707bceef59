//! What a job's other nodes and its scheduler answer when its lead asks.

use std::time::Duration;

use detector_client::policy::{Key, Outcome, Policy};
use detector_client::protocol::Activity;
use serde::{Deserialize, Serialize};

use super::Profile;

const MAX_UNKNOWN_CHARACTERS: usize = 400;

/// One node's view of a job.
#[derive(Clone, Debug, PartialEq)]
pub struct Vote {
    /// The name of the job's state there, for reports.
    pub state: String,
    /// The time since its last I/O there, for reports.
    pub last_io: Option<Duration>,
    /// The time without I/O of any kind, new or not.
    pub silence: Duration,
    pub doing: Doing,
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

/// What the job is doing on one node. The lead takes the times that its own policy goes by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Doing {
    pub activity: Activity,
    pub since_new_io: Duration,
    /// By that node's own policy, which may have a `progress` pattern.
    pub since_progress: Duration,
    pub since_work: Duration,
    pub since_unread_text: Duration,
    pub since_fatal_line: Option<Duration>,
    /// Zero during one.
    pub since_pause: Duration,
    pub pattern_matched: bool,
    pub rules: Rules,
}

/// What the lead has to know of another node's policy, since the owner can change it on one node alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rules {
    /// Hashes of the patterns.
    pub progress: Option<u64>,
    pub fatal: Option<u64>,
    /// Hashes of the lists.
    pub target: Option<u64>,
    pub ignore: Option<u64>,
    /// `default-ignore` is off.
    #[serde(default)]
    pub counts_monitors: bool,
    /// A bit for each source that counts. `None` from a node that does not say.
    pub sources: Option<u16>,
    /// `on-busy` only reports, and `on-stall` does not.
    pub spares_work: bool,
    /// `on-repeat` ends no job.
    pub spares_repeats: bool,
}

impl Rules {
    pub fn of(policy: &Policy) -> Self {
        // FNV-1a, which is the same in every build.
        let mix = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        let hash = |pattern: &String| pattern.bytes().fold(0xcbf2_9ce4_8422_2325, mix);
        Self {
            progress: policy.progress.as_ref().map(hash),
            fatal: policy.fatal.as_ref().map(hash),
            target: (!policy.target.is_empty()).then(|| hash(&policy.target.join(","))),
            ignore: (!policy.ignore.is_empty()).then(|| hash(&policy.ignore.join(","))),
            counts_monitors: !policy.default_ignore,
            sources: Some(policy.count.bits()),
            spares_work: policy.busy_outcome() == Outcome::Report && policy.on_stall != Outcome::Report,
            spares_repeats: policy.repeat_outcome() == Outcome::Report,
        }
    }
}

/// What a change of one key, on one node alone, does to a job on several.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// It holds for the job.
    Job,
    /// Only the lead acts on the key.
    Lead,
    /// It does what was asked only once every node has it.
    Node,
}

impl Reach {
    /// A vote can hold off a kill and never brings one nearer, so only a milder value carries over to the job.
    pub fn of(key: Key, old: &Policy, new: &Policy) -> Self {
        let kills_otherwise = |old: Outcome, new: Outcome| new != old && new != Outcome::Report;
        let launch_limit = |policy: &Policy| policy.launch_timeout.unwrap_or(Duration::MAX);
        let needs_every_node = match key {
            Key::WarnAt | Key::WarnSignal | Key::OnWarn => return Self::Lead,
            Key::Signal | Key::SignalTo | Key::Grace | Key::Action | Key::Scope => return Self::Lead,
            // A follower reports its own wait for storage, but only the lead kills for one.
            Key::BlockedTimeout | Key::OnBlocked => return Self::Lead,
            Key::Timeout => new.timeout < old.timeout,
            Key::Startup => new.startup < old.startup,
            Key::LaunchTimeout => launch_limit(new) < launch_limit(old),
            // A vote says whether the job may be ended, and not how.
            Key::OnStall => kills_otherwise(old.on_stall, new.on_stall),
            Key::OnBusy => kills_otherwise(old.on_busy, new.on_busy),
            Key::OnRepeat => kills_otherwise(old.repeat_outcome(), new.repeat_outcome()),
            // Each node sorts its own I/O, and the lead heeds only patterns that are the same as its own.
            Key::Progress => new.progress != old.progress,
            Key::Fatal => new.fatal != old.fatal,
            Key::Count => new.count != old.count,
            Key::Ignore => new.ignore != old.ignore,
            Key::DefaultIgnore => new.default_ignore != old.default_ignore,
            Key::Target => new.target != old.target,
        };
        if needs_every_node { Self::Node } else { Self::Job }
    }
}

impl Doing {
    /// For a node that tells only of its silence. All of its I/O may be new, and its processes may be working.
    pub fn assumed(silence: Duration, has_processes: bool) -> Self {
        Self {
            activity: if has_processes { Activity::Unknown } else { Activity::Asleep },
            since_new_io: silence,
            since_progress: silence,
            since_work: if has_processes { Duration::ZERO } else { Duration::MAX },
            since_unread_text: Duration::MAX,
            since_fatal_line: None,
            since_pause: Duration::MAX,
            pattern_matched: false,
            rules: Rules::default(),
        }
    }

    /// It may be working there, and that node's policy would only report it for its silence.
    pub fn is_spared(&self) -> bool {
        self.rules.spares_work && self.since_work.is_zero()
    }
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
            doing: Doing::assumed(Duration::MAX, false),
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
