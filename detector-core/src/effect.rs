//! What the core tells the daemon to do.

use std::path::PathBuf;
use std::time::Duration;

use detector_client::policy::Outcome;
use detector_client::policy::Signal;
use detector_client::protocol::{Activity, State};

use super::{
    Closing, JobId, MonotonicTime, OrderedAction, PersistedState, ProbeMode, QuestionId, Restraint, Verdict, Vote,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// Attach or detach the probes, and send `Event::ProbesSet`. After a failure, keep trying.
    SetProbes {
        request: u64,
        mode: ProbeMode,
    },
    /// Try the mounts and prove the probes, and send `Event::NodeChecked`.
    CheckNode {
        not_before: MonotonicTime,
    },
    /// Ask the schedulers for their jobs. While the daemon stood still, their hooks will have given up on it.
    SyncSchedulers,
    Log(NodeChange),
    Job(JobId, JobEffect),
}

#[derive(Clone, Debug, PartialEq)]
pub enum NodeChange {
    MountDown(PathBuf),
    MountUp(PathBuf),
    /// With its holder.
    VolumeDown(String),
    ProbesNotAttached(String),
    ProbesBlind(String),
    ProbesSee,
    /// The daemon stood still for long enough to restart some job's clock.
    Lapsed(Duration),
}

#[derive(Clone, Debug, PartialEq)]
pub enum JobEffect {
    // Readings.
    /// Sample the job's processes, and send `Sampled`.
    Sample {
        /// Keep the threads and their stacks too.
        for_report: bool,
        /// A verdict or another node waits for it.
        is_urgent: bool,
        /// Also search the rest of the node for the job's processes, which is expensive.
        search_outside: bool,
    },
    /// Ask each of the job's other nodes for its vote, and send `PeersAnswered`.
    AskPeers,
    /// Ask whether this run is still the live one, and send `SchedulerAnswered`. Unless a kill depends on it, a rate
    /// limit may skip the question.
    AskScheduler {
        before_kill: bool,
    },
    /// Answer another node's question.
    Answer(QuestionId, Box<Vote>),
    /// Compare the job's policy with theirs, so that all have the newest changes. `None` means the lead on a follower,
    /// and all other nodes on the lead.
    SharePolicy(Option<Vec<String>>),

    // Records and messages.
    Save,
    /// Clear the probes' note that a process has matched `target`.
    ForgetTarget,
    Entered(State),
    /// Progress has ended a warning or a reported stall.
    Recovered,
    PeerLost {
        node: String,
        why: String,
    },
    /// Tell the owner that no cgroup has appeared.
    CgroupMissing,
    /// Tell the owner that some of the job's text was not matched against its patterns.
    UnreadText,
    /// Tell the owner that the job has only repeated itself for this long. No verdict follows.
    Repeating {
        activity: Activity,
        duration: Duration,
    },
    /// Tell the owner that the job has been idle for this long. No verdict follows.
    Idle {
        duration: Duration,
        /// It has been seen to work, or to do more than a trickle of I/O after its start.
        was_ever_active: bool,
    },
    Warn {
        verdict: Verdict,
        left: Duration,
    },
    /// Follows `Warn`: run the actions of `on-warn`, and send the signal if there is one.
    ActAtWarning {
        verdict: Verdict,
        left: Duration,
        signal: Option<Signal>,
    },
    /// Write the report, tell the owner, run the actions, and send `ActionsDone`.
    Verdict(Verdict),
    /// The verdict on a run's leftovers. The command has not stalled, so there is no report and no action runs.
    LeftoversStalled(Verdict),
    /// A verdict that was to end the job will not do so after all.
    Withdrawn(Restraint),

    // The kill.
    /// See whether the cgroup is protected, and send `SignalPrepared` at once.
    PrepareSignal,
    /// Send the first signal, and then `SignalSent`. `judged` is the time of the verdict, for orders to other nodes.
    Signal {
        signal: Signal,
        judged: MonotonicTime,
    },
    /// Make the last check, and send `EndPrepared`. The scheduler has to be asked again only `after_grace`: otherwise
    /// it has just answered, and the event is sent at once.
    PrepareEnd {
        outcome: Outcome,
        after_grace: bool,
    },
    /// Kill or requeue the job, and send `Ended`.
    End {
        outcome: Outcome,
        through_scheduler: bool,
        judged: MonotonicTime,
    },
    /// The reply to `JobEvent::Ordered`: do it on this node. After a kill, send `Ended`.
    Obey(OrderedAction),
    /// The other reply, with the reason. `None` if the job has no process here.
    Decline(Option<String>),

    /// Stop watching the job, with `Event::Unwatch`. `cause` and `why` go into its last event.
    Unwatch {
        cause: EndCause,
        why: &'static str,
    },
    /// The reply to `Event::Unwatch`.
    Unwatched(Box<FinalState>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct FinalState {
    pub state: State,
    pub persisted: PersistedState,
    pub closing: Closing,
    /// The longest silence that it has outlived, its last one included.
    pub longest_gap: Duration,
    /// It has had its signal, and was to be requeued once it had written its checkpoint.
    pub awaits_requeue: bool,
}

/// Why a job is no longer watched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EndCause {
    Exited,
    Epilog,
    CgroupRemoved,
    NodeRebooted,
    NotRestored,
    /// Root has stopped the watch.
    Unwatched,
    /// It is watched anew under the same name.
    Moved,
    /// The scheduler has ended the run, and nothing told this node.
    Stale,
    /// The site does not watch such a job.
    Exempt,
}

impl EndCause {
    /// The word in events and records.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Exited => "exited",
            Self::Epilog => "epilog",
            Self::CgroupRemoved => "cgroup-removed",
            Self::NodeRebooted => "node-rebooted",
            Self::NotRestored => "not-restored",
            Self::Unwatched => "unwatched",
            Self::Moved => "moved",
            Self::Stale => "stale",
            Self::Exempt => "exempt",
        }
    }
}
