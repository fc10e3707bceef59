//! The warning before a verdict, with `warn-signal` and `on-warn`. The job may well be healthy then.

use std::time::Duration;

use detector_client::protocol::Reason;

use super::clock::SilenceId;
use super::detectors::{self, Deadline, Detector};
use super::facts::Facts;
use super::restraints::{self, BRAKES};
use super::step::Step;
use crate::{JobEffect, MonotonicTime, Restraint, Verdict};

#[derive(Clone, Debug, Default)]
pub struct Warnings {
    /// The deadline that the open warning is about.
    deadline: Option<MonotonicTime>,
    /// A job whose work comes and goes has several deadlines in one silence, and must not be told of each.
    told_in: Option<SilenceId>,
    /// When a warning's signal and actions were last ordered, and how long the I/O that they provoke may last.
    acted: Option<(MonotonicTime, Duration)>,
}

impl Warnings {
    pub fn is_open(&self) -> bool {
        self.deadline.is_some()
    }

    /// When to warn of this deadline, if at all.
    pub fn due(&self, deadline: Deadline, facts: &Facts) -> Option<MonotonicTime> {
        let share = facts.policy.warn_at.filter(|_| !self.is_open() && deadline.reason != Reason::FatalOutput)?;
        Some(deadline.at - deadline.limit.mul_f64(1.0 - share))
    }

    /// `verdict` is the one that the job would get now.
    pub fn warn(&mut self, deadline: Deadline, mut verdict: Verdict, facts: &Facts, step: &mut Step) {
        // An early warning comes before the job's work has been measured. It is the only one, so it tells of the kill.
        if verdict.restraint == Some(Restraint::Busy) && !facts.activity.is_measured() && !facts.activity.was_busy() {
            verdict.outcome = Detector::of(deadline.reason).outcome_asked(&facts.policy);
            verdict.restraint = None;
        }
        self.deadline = Some(deadline.at);
        let left = deadline.at.since(step.now);
        if self.told_in != Some(facts.clock.silence()) {
            self.told_in = Some(facts.clock.silence());
            step.emit(JobEffect::Warn { verdict, left });
        }
        if facts.policy.warn_signal.is_some() || !facts.policy.on_warn.is_empty() {
            self.act(deadline, verdict, facts, step);
        }
    }

    /// The checkpoint that a warning provokes is I/O, and restarts the clock. If the next warning provoked another, a
    /// hung job would live for ever. So the job must first have gone on for longer than a checkpoint would.
    fn act(&mut self, deadline: Deadline, verdict: Verdict, facts: &Facts, step: &mut Step) {
        if self.acted.is_some_and(|(at, wait)| deadline.start <= at + wait) {
            return;
        }
        // It doubles, so that even a checkpoint that takes longer than the timeout is not repeated for ever.
        let earlier_wait = self.acted.map_or(Duration::ZERO, |(_, wait)| wait);
        self.acted = Some((step.now, (earlier_wait * 2).max(deadline.limit)));

        // Where a brake or a doubt would hold off the kill, nothing is signalled either. Nor can a job that waits for
        // storage write a checkpoint.
        let is_held = restraints::from(BRAKES, facts, step.node).is_some()
            || verdict.restraint.and_then(Restraint::unknown).is_some()
            || verdict.reason == Reason::BlockedInStorage;
        let signal = facts.policy.warn_signal.filter(|_| !is_held);
        step.emit(JobEffect::ActAtWarning { verdict, left: deadline.at.since(step.now), signal });
    }

    pub fn close(&mut self) {
        self.deadline = None;
    }

    pub fn close_if_outdated(&mut self, facts: &Facts) {
        if self.deadline.is_some_and(|warned| facts.is_excused() || detectors::deadline(facts).at > warned) {
            self.close();
        }
    }
}
