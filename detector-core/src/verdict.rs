use std::time::Duration;

use detector_client::policy::Outcome;
use detector_client::protocol::{Activity, Reason, VerdictRecord};

use super::{MonotonicTime, Unknown};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Verdict {
    pub reason: Reason,
    pub outcome: Outcome,
    pub activity: Activity,
    /// Why the outcome is only a report.
    pub restraint: Option<Restraint>,
    /// The policy is to requeue the job, which is not possible. `JobView::requeue_obstacle` says why.
    pub kills_instead_of_requeue: bool,
    pub given: MonotonicTime,
    pub silence: Duration,
    pub limit: Duration,
    /// False if the actions ran for the previous verdict, and their own I/O may be what withdrew it.
    pub runs_actions: bool,
}

impl Verdict {
    /// `started` is when the job did.
    pub(crate) fn record(&self, started: MonotonicTime) -> VerdictRecord {
        let seconds = |time: Duration| time.as_millis() as f64 / 1000.0;
        VerdictRecord {
            reason: self.reason,
            outcome: self.outcome,
            activity: self.activity,
            after_seconds: seconds(self.given.since(started)),
            silence_seconds: seconds(self.silence),
            unknown: self.restraint.and_then(Restraint::unknown).map(|it| it.name().into()),
            killed: false,
            recovered: false,
        }
    }
}

/// A reason to report a job instead of ending it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Restraint {
    Policy,
    DryRun,
    Disarmed,
    Unknown(Unknown),
    /// It is working, or may be.
    Busy,
    TargetUnmatched,
    PatternUnmatched,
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
            Self::Busy => "it may be working (on-busy=kill makes the timeout a strict deadline on I/O)",
            Self::PatternUnmatched => "no line has matched its progress pattern yet",
            Self::PartOfJob => {
                "only part of the job can be seen from here (scope=lead, or for a pod scope=pod, judges it by that part)"
            }
            Self::NodeRestrained => "another of its nodes does not watch it, or would only report it",
            Self::SchedulerFailed => "the scheduler did not end it; it is judged again after another timeout",
            Self::TargetOverflows => "its target matches too many names by their full path: match the short names",
            Self::DaemonLapsed => "the daemon was held up before it could act",
            Self::Recovered => "it has made progress since the verdict",
            Self::ClockRestarted => "it has been paused, changed, suspended or blocked since the verdict, or has ended",
        }
    }
}
