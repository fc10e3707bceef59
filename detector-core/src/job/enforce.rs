//! From a verdict to the kill: the actions, the first signal, the grace time, the last check and SIGKILL.

use std::time::Duration;

use detector_client::policy::Outcome;
use detector_client::protocol::{Reason, State};

use super::Job;
use super::phase::{Acting, Phase};
use super::safeguards::LastWord;
use super::safeguards::{Suspicion, progress_withdraws};
use crate::{
    EndCheck, EndResult, JobEffect, LeadOrder, MonotonicTime, NodeView, OrderedAction, Presence, Restraint, Unknown,
    Verdict,
};

impl Job {
    /// Takes the verdict, if there is one, as far as it can go now.
    pub(super) fn carry_out(&mut self, node: &NodeView, now: MonotonicTime) {
        match self.phase {
            Phase::Acting(Acting { verdict: Verdict { outcome: Outcome::Report, .. }, done: None, .. }) => {}
            Phase::Acting(Acting { verdict, .. }) if verdict.outcome == Outcome::Report => {
                self.phase = Phase::Reported(verdict);
                self.close_fatal_lines(verdict, now);
            }
            Phase::Acting(acting) => match (self.late_brake(false, node), acting.done) {
                (Some(brake), _) => self.stop_kill(acting.verdict, brake, now),
                (None, Some(done)) => self.begin_kill_unless_reprieved(acting, done, node, now),
                (None, None) => {}
            },
            Phase::Grace { verdict, until } => match self.late_brake(true, node) {
                Some(brake) => self.stop_kill(verdict, brake, now),
                None if self.grace_is_over(until, node, now) => self.prepare_end(verdict, true),
                None if now < until => self.step_again_by(until),
                None => {}
            },
            Phase::Reported(verdict) => self.follow_up(verdict, node, now),
            _ => {}
        }
    }

    /// Calls off a kill whose first signal has not been sent. It takes effect when the actions have finished.
    pub(super) fn reprieve(&mut self, why: Restraint, at: MonotonicTime) {
        if let Phase::Acting(acting) = &mut self.phase
            && at >= acting.since
            && (why != Restraint::Recovered || progress_withdraws(acting.verdict.reason))
        {
            acting.reprieve.get_or_insert(why);
        }
    }

    pub(super) fn actions_done(&mut self, any_ran: bool, debugger_ran: bool, now: MonotonicTime) {
        if debugger_ran {
            self.history.debugger_left = now;
        }
        let Phase::Acting(acting) = &mut self.phase else { return };
        (acting.done, acting.any_action_ran) = (Some(now), any_ran);
        if any_ran {
            self.history.actions_ended = now;
            // I/O that the actions provoked must not end a reported stall, or they would run again after each timeout.
            if acting.verdict.outcome == Outcome::Report {
                (self.clocks.last_stamp, self.clocks.progressed) = (now, false);
                self.signs.told_of_repeats |= acting.verdict.reason == Reason::Repeating;
            }
        }
    }

    fn begin_kill_unless_reprieved(
        &mut self,
        acting: Acting,
        done: MonotonicTime,
        node: &NodeView,
        now: MonotonicTime,
    ) {
        let verdict = acting.verdict;
        if let Some(why) = self.reprieve_of(&acting) {
            self.note_withdrawal(&acting, now);
            self.drop_verdict(now);
            return self.emit(JobEffect::Withdrawn(why));
        }
        let suspicion = Suspicion { reason: verdict.reason, due: done, silence: Duration::ZERO, is_final: true };
        if self.needs_second_confirmation(&acting, done) && !self.confirm(suspicion, node, now) {
            return;
        }
        if let Some(restraint) = self.restraint_of_verdict(verdict.reason, node) {
            if restraint == Restraint::Busy {
                self.note_withdrawal(&acting, now);
            }
            return self.stop_kill(verdict, restraint, now);
        }

        if self.has_worked_since(verdict, now) {
            self.note_withdrawal(&acting, now);
            self.drop_verdict(now);
            return self.emit(JobEffect::Withdrawn(Restraint::Busy));
        }

        self.persisted.launched |= verdict.reason == Reason::FailedToStart;
        self.announced = State::Killing;
        self.emit(JobEffect::Entered(State::Killing));
        if self.policy.signal.is_some() {
            self.phase = Phase::Grace { verdict, until: MonotonicTime::NEVER };
            self.emit(JobEffect::PrepareSignal);
        } else {
            self.prepare_end(verdict, false);
        }
    }

    /// An action may have provoked the I/O or the work that saved the job, so the next verdict runs none.
    fn note_withdrawal(&mut self, acting: &Acting, now: MonotonicTime) {
        if acting.any_action_ran {
            self.history.withdrawn_after_actions.get_or_insert(now);
        }
    }

    /// Turns the verdict into a report.
    fn stop_kill(&mut self, verdict: Verdict, restraint: Restraint, now: MonotonicTime) {
        self.phase = Phase::Reported(Verdict { outcome: Outcome::Report, restraint: Some(restraint), ..verdict });
        self.close_fatal_lines(verdict, now);
        self.emit(JobEffect::Withdrawn(restraint));
        // So that the restraint's end is noticed even if it comes before the next step.
        self.history.was_lethal = Some([false; 3]);
        if restraint == Restraint::DaemonLapsed {
            self.watch_afresh(now);
        }
    }

    pub(super) fn signal_prepared(&mut self, is_protected: bool, now: MonotonicTime) {
        match (self.phase, self.policy.signal) {
            (Phase::Grace { verdict, .. }, Some(signal)) if Self::may_signal(is_protected) => {
                self.emit(JobEffect::Signal { signal, judged: verdict.given })
            }
            _ => self.start_grace(now),
        }
    }

    /// The grace time starts only when the signal has been sent, which through a scheduler can take long.
    pub(super) fn start_grace(&mut self, now: MonotonicTime) {
        if let Phase::Grace { until, .. } = &mut self.phase {
            *until = now + self.policy.grace;
        }
    }

    fn prepare_end(&mut self, verdict: Verdict, after_grace: bool) {
        self.phase = Phase::LastCheck { verdict, after_grace };
        self.emit(JobEffect::PrepareEnd { outcome: verdict.outcome, after_grace });
    }

    pub(super) fn end_prepared(&mut self, check: EndCheck, node: &NodeView, now: MonotonicTime) {
        let Phase::LastCheck { verdict, .. } = self.phase else { return };
        match self.last_word(check, node) {
            LastWord::End { through_scheduler } => {
                self.phase = Phase::Killing(verdict);
                self.emit(JobEffect::End { outcome: verdict.outcome, through_scheduler, judged: verdict.given });
            }
            LastWord::Withdraw(restraint) => self.give_up_kill(verdict, restraint, now),
            LastWord::Refuse => self.finish_kill(true, now),
        }
    }

    pub(super) fn ended(&mut self, result: EndResult, now: MonotonicTime) {
        match (self.phase, result) {
            (Phase::Killing(verdict), EndResult::SchedulerFailed) => {
                self.give_up_kill(verdict, Restraint::SchedulerFailed, now)
            }
            (Phase::Killing(_) | Phase::KillingForLead, _) => self.finish_kill(result == EndResult::Survivors, now),
            _ => {}
        }
    }

    pub(super) fn take_order(&mut self, order: LeadOrder, node: &NodeView) {
        if !self.has_processes() {
            return self.emit(JobEffect::Decline(None));
        }
        if let Some(why) = self.objection_to(order, node) {
            return self.emit(JobEffect::Decline(Some(why)));
        }
        if order.action == OrderedAction::Kill {
            self.phase = Phase::KillingForLead;
            self.announced = State::Killing;
        }
        self.emit(JobEffect::Obey(order.action));
    }

    fn give_up_kill(&mut self, verdict: Verdict, restraint: Restraint, now: MonotonicTime) {
        self.history.requeue_has_failed |=
            verdict.outcome == Outcome::Requeue && restraint == Restraint::SchedulerFailed;
        self.emit(JobEffect::Withdrawn(restraint));
        self.drop_verdict(now);
    }

    fn finish_kill(&mut self, has_survivors: bool, now: MonotonicTime) {
        self.book_kill();
        self.phase = if has_survivors { Phase::Unkillable } else { Phase::Killed { at: now } };
        self.samples.presence = if has_survivors { Presence::Active } else { Presence::Empty };
        self.samples.wait.end();
        self.clocks.last_stamp = now;
        self.expect_new_program();
    }

    /// A job that was spared for its work or its repeats is judged again when they have stopped for half a timeout.
    fn reopen_if_it_has_stopped(&mut self, verdict: Verdict, node: &NodeView, now: MonotonicTime) {
        self.clocks.start_no_earlier_than_last_restart();
        let next = self.deadline();
        let was_for_this = next.reason == verdict.reason && verdict.restraint != Some(Restraint::Busy);
        let is_spared = self.is_spared_for_work(next.reason) || self.restraint(next.reason, node).is_some();
        if now + next.limit / 2 >= next.at && !was_for_this && !is_spared {
            self.phase = Phase::Watching;
        }
    }

    /// A job that was only reported is judged anew once what was unknown is known.
    fn follow_up(&mut self, verdict: Verdict, node: &NodeView, now: MonotonicTime) {
        if self.fatal.pending.is_some() {
            return self.watch_afresh(self.clocks.last_restart);
        }
        if verdict.restraint.and_then(Restraint::unknown).is_some() && self.unknown(node).is_none() {
            return self.watch_afresh(now);
        }
        if verdict.restraint == Some(Restraint::Busy) || verdict.reason == Reason::Repeating {
            self.reopen_if_it_has_stopped(verdict, node, now);
        }
        let asks_scheduler = self.consultation.restraint() == Some(Restraint::Unknown(Unknown::Scheduler));
        let spacing = self.policy.timeout / 2;
        if asks_scheduler && now >= self.consultation.scheduler_tried + spacing {
            self.consult(Some(Duration::ZERO), false, node, now);
        } else {
            // Only the other nodes know whether the job has recovered there.
            self.poll_peers(spacing, node, now);
        }
    }
}
