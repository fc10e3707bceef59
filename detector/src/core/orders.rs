use std::time::Duration;

use detector_client::policy::Outcome;
use detector_client::protocol::{Reason, State};
use nix::sys::signal::Signal;

use super::{MonotonicTime, Unknown};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    /// Look at the job's processes and call `Watch::sampled`. With `evidence`, keep what was seen for a report.
    Sample {
        evidence: bool,
    },
    /// Ask the other nodes and the scheduler, and call `Watch::consulted`.
    /// The scheduler need only be asked if the nodes have all been silent for `silence`.
    Consult {
        silence: Duration,
        /// Without a kill at stake, the scheduler may be spared the question.
        before_kill: bool,
    },
    /// Prove the probes and try the mounts, unless a check that began at `after` or later is under way.
    CheckNode {
        after: MonotonicTime,
    },
    Entered(State),
    /// Progress has ended a warning or a reported stall.
    Recovered,
    Warn {
        verdict: Verdict,
        left: Duration,
    },
    /// Record the evidence, run the actions and call `Watch::actions_done`.
    Verdict(Verdict),
    /// A verdict that was to end the job will not do so after all.
    Withdrawn(Restraint),
    /// Send the first signal, and call `Watch::signal_sent`.
    Signal(Signal),
    /// Kill or requeue the job, and call `Watch::kill_done`.
    End(Outcome),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Verdict {
    pub reason: Reason,
    pub outcome: Outcome,
    /// Why the outcome is only a report.
    pub restraint: Option<Restraint>,
    pub silence: Duration,
    pub limit: Duration,
    /// False when they ran for the verdict before, and may have provoked the I/O that withdrew it.
    pub runs_actions: bool,
}

/// A reason to report a job instead of ending it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Restraint {
    Policy,
    DryRun,
    Disarmed,
    Unknown(Unknown),
    TargetUnmatched,
    PartOfJob,
    NodeRestrained,
    DaemonLapsed,
    SchedulerFailed,
    TargetOverflows,
    Recovered,
    ClockRestarted,
}

impl Restraint {
    pub const fn unknown(self) -> Option<Unknown> {
        if let Self::Unknown(unknown) = self { Some(unknown) } else { None }
    }

    pub const fn explanation(self) -> &'static str {
        match self {
            Self::Policy => "its policy says to report",
            Self::DryRun => "the daemon is in a dry run",
            Self::Disarmed => "the daemon is disarmed",
            Self::Unknown(unknown) => unknown.explanation(),
            Self::TargetUnmatched => "no process has matched its target",
            Self::PartOfJob => "only part of the job can be seen from here (scope=lead judges it by that part)",
            Self::NodeRestrained => "another of its nodes does not watch it, or would only report it",
            Self::SchedulerFailed => "the scheduler did not end it; it is judged again after another timeout",
            Self::TargetOverflows => "its target matches too many names by their full path: match the short names",
            Self::DaemonLapsed => "the daemon was held up before it could act",
            Self::Recovered => "it has made progress since the verdict",
            Self::ClockRestarted => "it has been paused, changed, suspended or blocked since the verdict, or has ended",
        }
    }
}
