//! Tells the job's ledger what happens. Nothing here bears on a verdict.

use std::time::Duration;

use detector_client::policy::Outcome;
use detector_client::protocol::{State, VerdictRecord};

use super::Job;
use super::activity::Counting;
use super::phase::{Acting, Phase};
use crate::{Closing, MonotonicTime, NodeView, Verdict};

/// How far another node's last I/O may be from the start of its silence, if it is the cause of that.
const SAME_MOMENT: Duration = Duration::from_secs(1);

impl Job {
    /// Comes before anything else changes, since it is about the time since the last event.
    pub(super) fn book_time(&mut self, node: &NodeView, now: MonotonicTime) {
        let is_unobserved = node.outage.is_some() || node.probe_problem.is_some();
        let was_excused = is_unobserved || self.is_off_the_books();
        self.gaps.advance(was_excused, &mut self.persisted.totals, now);
        if !was_excused && self.has_processes() {
            self.gaps.note_activity(self.activity(now));
        }
    }

    fn is_off_the_books(&self) -> bool {
        self.has_excuse() || self.is_blocked() || self.state() == State::Killing || self.persisted.command_ended
    }

    /// A checkpoint in the grace time is no recovery, and nor is the I/O that a report's actions provoke.
    pub(super) fn book_progress(&mut self, first: MonotonicTime, last: MonotonicTime) {
        let is_provoked = matches!(self.phase, Phase::Acting(Acting { verdict, done: None, .. }) if verdict.outcome == Outcome::Report);
        if self.state() != State::Killing && !is_provoked && !self.persisted.command_ended {
            self.gaps.progress(first, last, &mut self.persisted.totals);
        }
    }

    /// Another node's silence also starts again when its daemon does, which is no progress.
    pub(super) fn book_progress_elsewhere(&mut self, silence: Duration, now: MonotonicTime) {
        let limit = silence.saturating_add(SAME_MOMENT).as_secs_f64();
        if self.consultation.silences.iter().any(|node| node.last_io_seconds_ago.is_some_and(|ago| ago <= limit)) {
            self.book_progress(now - silence, now - silence);
        }
    }

    pub(super) fn book_work(&mut self, now: MonotonicTime) {
        if !self.is_off_the_books() {
            self.gaps.work(self.is_busy_here(), self.work_period(), &mut self.persisted.totals, now);
        }
    }

    pub(super) fn book_verdict(&mut self, verdict: Verdict, now: MonotonicTime) {
        let seconds = |time: Duration| time.as_millis() as f64 / 1000.0;
        let record = VerdictRecord {
            reason: verdict.reason,
            outcome: verdict.outcome,
            activity: verdict.activity,
            after_seconds: seconds(now.since(self.persisted.first_process.unwrap_or(now))),
            silence_seconds: seconds(verdict.silence),
            unknown: verdict.restraint.and_then(|it| it.unknown()).map(|it| it.name().into()),
            killed: false,
            recovered: false,
        };
        self.gaps.verdict(record, &mut self.persisted.totals);
    }

    pub(super) fn book_kill(&mut self) {
        if self.persisted.command_ended {
            return;
        }
        self.gaps.killed(self.phase != Phase::KillingForLead, &mut self.persisted.totals);
    }

    /// `state` is the job's, from before its last stamps were taken in.
    pub(super) fn close_books(&mut self, state: State, now: MonotonicTime) -> Closing {
        // A scheduler can end the job before the kill has reported back.
        if state == State::Killing {
            self.book_kill();
        }
        let [if_hung, if_healthy] = self.gaps.clone().close(&self.persisted.totals, now);
        let counted = match self.counting() {
            Counting::AnyIo => "any-io",
            Counting::NewIo => "new-io",
            Counting::Matches => "matches",
        };
        Closing { if_hung, if_healthy, activity: self.gaps.activity(), timeout: self.policy.timeout, counted }
    }
}
