//! From a job's state and the time to a warning or a verdict.

use std::time::Duration;

use detector_client::policy::Outcome;
use detector_client::protocol::{Reason, State};

use super::Job;
use super::phase::{Acting, Phase, Told};
use super::safeguards::{Deadline, Suspicion, is_about_timeout};
use crate::{JobEffect, MonotonicTime, NodeView, Presence, Restraint, Verdict};

const SAMPLES_PER_TIMEOUT: u32 = 5;
const SHORTEST_SAMPLE_SPACING: Duration = Duration::from_millis(25);
/// The spacing while something is about to be decided.
const CLOSE_SAMPLE_SPACING: Duration = Duration::from_millis(200);
/// Samples of a large job are this many times further apart than they take, unless its timeout needs them sooner.
const SAMPLE_COST_FACTOR: u32 = 200;

impl Job {
    pub(super) fn step(&mut self, node: &NodeView, now: MonotonicTime) {
        match self.persisted.paused_until {
            Some(until) if now >= until => self.resume(now),
            Some(until) => self.step_again_by(until),
            None => {}
        }
        if self.cgroup.due.take_if(|due| now >= *due).is_some() && !self.cgroup.was_ever_present {
            self.emit(JobEffect::CgroupMissing);
        }
        self.signs.has_unread_text = self.may_have_missed_match(now);
        self.tell_of_unread_text();
        self.restart_if_now_lethal(node, now);
        self.carry_out(node, now);
        self.notice_recovery();
        if self.phase == Phase::Watching && self.is_judged_here() {
            self.judge(node, now);
            self.tell_of_repeats(node, now);
        }
        if matches!(self.phase, Phase::Watching | Phase::Reported(_)) && !self.is_excused() {
            self.poll_for_fatal_lines(node, now);
        }
        if self.state() != self.announced {
            self.announced = self.state();
            self.emit(JobEffect::Entered(self.announced));
        }
        self.sample_if_due(node, now);
    }

    fn restart_if_now_lethal(&mut self, node: &NodeView, now: MonotonicTime) {
        // The comparison is put off until the actions have finished, and not lost.
        if matches!(self.phase, Phase::Acting(_)) {
            return;
        }
        let lethal = [Reason::NoIo, Reason::BlockedInStorage, Reason::Repeating]
            .map(|reason| self.restraint(reason, node).is_none());
        if self.history.was_lethal.replace(lethal).is_some_and(|was| Self::has_become_lethal(was, lethal)) {
            self.watch_afresh(now);
        }
    }

    /// Ends a warning, or a stall that was only reported.
    fn notice_recovery(&mut self) {
        if matches!(self.phase, Phase::Acting(_)) {
            return;
        }
        let progressed = std::mem::take(&mut self.clocks.progressed);
        if progressed {
            self.history.told = Told::default();
        }
        if progressed && matches!(self.phase, Phase::Reported(_)) {
            self.phase = Phase::Watching;
            self.clocks.start_no_earlier_than_last_restart();
        }
        if self.history.warned_of.is_some_and(|warned| self.is_excused() || self.deadline().at > warned) {
            self.history.warned_of = None;
        }
        let was_in_doubt = matches!(self.announced, State::Questionable | State::Stalled);
        if progressed && was_in_doubt && self.state() == State::Running {
            self.announced = State::Running;
            if !self.persisted.command_ended {
                self.emit(JobEffect::Recovered);
            }
        }
    }

    fn judge(&mut self, node: &NodeView, now: MonotonicTime) {
        let deadline = self.deadline();
        let suspicion = |due: MonotonicTime| Suspicion {
            reason: deadline.reason,
            due,
            silence: due.since(deadline.start).min(deadline.limit),
            is_final: due == deadline.at,
        };
        if now >= deadline.at {
            if self.confirm(suspicion(deadline.at), node, now) {
                self.give_verdict(deadline, node, now);
            }
            return;
        }
        self.step_again_by(deadline.at);

        // A step with a longer timeout on another node may have ended, and only asking shows that.
        let own = self.policy.timeout;
        if self.consultation.others_timeout > own && now >= self.consultation.finished + own {
            self.consult(Some(own), false, node, now);
        }

        let wants_warning = self.history.warned_of.is_none() && deadline.reason != Reason::FatalOutput;
        let Some(share) = self.policy.warn_at.filter(|_| wants_warning) else { return };
        let warn_at = deadline.at - deadline.limit.mul_f64(1.0 - share);
        if now < warn_at {
            self.step_again_by(warn_at);
        } else if self.confirm(suspicion(warn_at), node, now) {
            self.history.warned_of = Some(deadline.at);
            let (verdict, left) = (self.verdict_to_warn_of(deadline, node, now), deadline.at.since(now));
            if !self.history.told.warning {
                self.history.told.warning = true;
                self.emit(JobEffect::Warn { verdict, left });
            }
            if self.acts_at_warning(deadline) {
                let earlier = self.history.acted_at_warning.map_or(Duration::ZERO, |(_, wait)| wait);
                self.history.acted_at_warning = Some((now, Self::wait_after_acting(earlier, deadline)));
                self.emit(JobEffect::ActAtWarning { verdict, left, signal: self.warning_signal(verdict, node) });
            }
        }
    }

    fn give_verdict(&mut self, deadline: Deadline, node: &NodeView, now: MonotonicTime) {
        let mut verdict = self.verdict(deadline, node, now);
        if verdict.restraint == Some(Restraint::Busy) && is_about_timeout(verdict.reason) {
            if self.history.told.spared {
                self.phase = Phase::Reported(verdict);
                self.history.warned_of = None;
                return;
            }
            self.history.told.spared = true;
        }
        // Settled here, so that the owner is told what will really happen.
        if verdict.outcome == Outcome::Requeue && self.requeue_obstacle("").is_some() {
            (verdict.outcome, verdict.kills_instead_of_requeue) = (Outcome::Kill, true);
        }
        // A failure to start is reported only once.
        self.persisted.launched |= deadline.reason == Reason::FailedToStart && verdict.outcome == Outcome::Report;
        self.signs.told_of_repeats |= deadline.reason == Reason::Repeating;
        self.phase = Phase::Acting(Acting { verdict, since: now, done: None, any_action_ran: false, reprieve: None });
        self.announced = State::Stalled;
        self.history.warned_of = None;
        if self.persisted.command_ended {
            self.emit(JobEffect::LeftoversStalled(verdict));
            self.actions_done(false, false, now);
            return self.step_again_by(now);
        }
        self.book_verdict(verdict, now);
        self.emit(JobEffect::Verdict(verdict));
    }

    /// An early warning comes before the job's work has been measured. It is the only one, so it tells of the kill.
    fn verdict_to_warn_of(&self, deadline: Deadline, node: &NodeView, now: MonotonicTime) -> Verdict {
        let verdict = self.verdict(deadline, node, now);
        if verdict.restraint == Some(Restraint::Busy) && self.signs.work.is_none() && !self.signs.was_busy {
            return Verdict { outcome: self.outcome_asked(deadline.reason), restraint: None, ..verdict };
        }
        verdict
    }

    fn verdict(&self, deadline: Deadline, node: &NodeView, now: MonotonicTime) -> Verdict {
        let restraint = self.restraint_of_verdict(deadline.reason, node);
        Verdict {
            reason: deadline.reason,
            outcome: if restraint.is_some() { Outcome::Report } else { self.outcome(deadline.reason) },
            activity: self.activity(now),
            restraint,
            kills_instead_of_requeue: false,
            given: now,
            silence: now.since(deadline.start),
            limit: deadline.limit,
            runs_actions: restraint.is_some() || self.history.withdrawn_after_actions.is_none(),
        }
    }

    /// A job that makes progress is plainly running, so only silent ones cost a sample.
    fn sample_if_due(&mut self, node: &NodeView, now: MonotonicTime) {
        let in_grace = matches!(self.phase, Phase::Grace { .. });
        let is_close = self.samples.wait.is_unconfirmed() || in_grace;
        let routine = node.sample_spacing.max(self.samples.cost * SAMPLE_COST_FACTOR);
        let spacing = if is_close { CLOSE_SAMPLE_SPACING } else { routine };
        let spacing = spacing.min(self.policy.timeout / SAMPLES_PER_TIMEOUT).max(SHORTEST_SAMPLE_SPACING);
        let quiet_since = match node.seeing_since {
            // The probes may rest while a job is empty or suspended, so then only samples can show that this has ended.
            _ if in_grace || self.samples.presence != Presence::Active => MonotonicTime::default(),
            Some(since) => since.max(self.clocks.last_progress),
            None => now,
        };
        // A job that only repeats itself is sampled too, once it has done so for long enough to measure its work.
        let repeats_since = node
            .seeing_since
            .map_or(MonotonicTime::NEVER, |since| since.max(self.signs.quiet_since + self.work_period()));
        let due = (quiet_since + spacing).min(repeats_since).max(self.samples.finished + spacing);
        if (self.samples.is_wanted || now >= due) && !self.is_running_actions() && !self.is_being_ended() {
            self.take_sample(self.phase == Phase::Watching && now >= self.deadline().at);
        }
        if is_close && !self.samples.is_running {
            self.step_again_by(due);
        }
    }
}
