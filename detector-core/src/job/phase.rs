//! How far a job is on its way from silence to a kill.

use std::time::Duration;

use crate::{MonotonicTime, Restraint, Verdict};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Watching,
    /// There is a verdict. The actions run, the owner is told, and then it is confirmed once more.
    Acting(Acting),
    /// The verdict was only a report. The job stays `stalled` until it makes progress or its restraint ends.
    Reported(Verdict),
    /// The first signal is on its way or has been sent. `until` is `NEVER` while it is on its way.
    Grace {
        verdict: Verdict,
        until: MonotonicTime,
    },
    /// The last check before the kill is being made.
    LastCheck {
        verdict: Verdict,
        after_grace: bool,
    },
    Killing(Verdict),
    KillingForLead,
    Killed {
        at: MonotonicTime,
    },
    Unkillable,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Acting {
    pub verdict: Verdict,
    pub since: MonotonicTime,
    /// When the actions had finished and the owner had been told.
    pub done: Option<MonotonicTime>,
    pub any_action_ran: bool,
    /// Why the kill will be withdrawn when they have.
    pub reprieve: Option<Restraint>,
}

/// What earlier warnings and verdicts mean for the next one.
#[derive(Clone, Debug, Default)]
pub struct History {
    /// The deadline that the owner has been warned of.
    pub warned_of: Option<MonotonicTime>,
    pub told: Told,
    /// Whether a stall, a wait for storage, and repeats would have ended the job at the last step.
    pub was_lethal: Option<[bool; 3]>,
    pub pause_ended: MonotonicTime,
    pub actions_ended: MonotonicTime,
    /// When an action's debugger last let go of the job.
    pub debugger_left: MonotonicTime,
    /// When a kill was withdrawn after its actions had run, unless the job has clearly recovered since.
    pub withdrawn_after_actions: Option<MonotonicTime>,
    /// When a warning's signal and actions were last ordered, and how long the I/O that they provoke may last.
    pub acted_at_warning: Option<(MonotonicTime, Duration)>,
    pub requeue_has_failed: bool,
}

/// What the owner has heard of the present silence. A job whose work comes and goes must not hear it again each time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Told {
    pub warning: bool,
    /// The verdict that spared the job for its work.
    pub spared: bool,
}
