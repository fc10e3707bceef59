//! From a verdict to the kill. Until the first signal, any sign that the job is well withdraws it.

use std::time::Duration;

use detector_client::policy::Outcome;
use detector_client::protocol::{Reason, State};

use super::confirm::Suspicion;
use super::inputs::TOLERATED_LAPSE;
use super::watch::{Acting, Phase};
use super::{MonotonicTime, Node, Order, Restraint, Role, Unknown, Verdict, Watch};

/// When no action ran, the readings behind the verdict serve for the signal too if they are this recent.
const STILL_FRESH: Duration = Duration::from_millis(100);

impl Watch {
    /// Returns when the next step is due, if it matters.
    pub(super) fn carry_out(
        &mut self,
        node: &Node,
        now: MonotonicTime,
        orders: &mut Vec<Order>,
    ) -> Option<MonotonicTime> {
        let lapsed = node.lapse > TOLERATED_LAPSE && matches!(self.phase, Phase::Acting(_));
        let brake = node.brake().or(lapsed.then_some(Restraint::DaemonLapsed));
        match (self.phase, brake) {
            (Phase::Acting(Acting { verdict, .. }) | Phase::Grace { verdict, .. }, Some(brake))
                if self.is_condemned() =>
            {
                self.only_report(verdict, brake, orders);
                if node.brake().is_none() {
                    self.watch_afresh(now);
                }
            }
            (Phase::Acting(acting @ Acting { done: Some(done), .. }), _) => {
                if acting.verdict.outcome == Outcome::Report {
                    self.phase = Phase::Reported(acting.verdict);
                } else if !self.signal_unless_reprieved(acting, done, node, now, orders) {
                    return self.next_consultation();
                }
            }
            // The lead cannot tell from here whether the other nodes have finished their checkpoint.
            (Phase::Grace { verdict, until }, _) => {
                let has_exited = !self.has_processes() && self.role != Role::Lead;
                if has_exited || (now >= until && self.is_node_checked(until, node, now, orders)) {
                    self.phase = Phase::Killing;
                    orders.push(Order::End(verdict.outcome));
                }
            }
            (Phase::Reported(verdict), _) => self.follow_up(verdict, node, now, orders),
            _ => {}
        }
        if let Phase::Grace { until, .. } = self.phase { (now < until).then_some(until) } else { None }
    }

    /// Returns false while a reading is still missing.
    fn signal_unless_reprieved(
        &mut self,
        acting: Acting,
        done: MonotonicTime,
        node: &Node,
        now: MonotonicTime,
        orders: &mut Vec<Order>,
    ) -> bool {
        let verdict = acting.verdict;
        let has_launched = verdict.reason == Reason::FailedToStart && self.memory.launched;
        let is_now_blocked = verdict.reason != Reason::BlockedInStorage && self.is_blocked();
        let reprieve = acting.reprieve.or(has_launched.then_some(Restraint::Recovered));
        if let Some(why) = reprieve.or(is_now_blocked.then_some(Restraint::ClockRestarted)) {
            self.withdrawn_after_actions = self.withdrawn_after_actions.or(acting.any_ran.then_some(now));
            self.phase = Phase::Watching;
            self.restart(now);
            orders.push(Order::Withdrawn(why));
            return true;
        }
        let is_quick = self.role == Role::Alone && !acting.any_ran && done.since(acting.since) < STILL_FRESH;
        let suspicion = Suspicion { reason: verdict.reason, due: done, silence: Duration::ZERO, is_final: true };
        if !is_quick && !self.is_confirmed(suspicion, node, now, orders) {
            return false;
        }
        if let Some(restraint) = self.restraint_of_verdict(verdict.reason, node) {
            self.only_report(verdict, restraint, orders);
            return true;
        }

        self.memory.launched |= verdict.reason == Reason::FailedToStart;
        self.announced = State::Killing;
        let signal = self.policy.signal;
        orders.extend([Order::Entered(State::Killing), signal.map_or(Order::End(verdict.outcome), Order::Signal)]);
        self.phase = signal.map_or(Phase::Killing, |_| Phase::Grace { verdict, until: MonotonicTime::NEVER });
        true
    }

    fn only_report(&mut self, verdict: Verdict, restraint: Restraint, orders: &mut Vec<Order>) {
        self.phase = Phase::Reported(Verdict { outcome: Outcome::Report, restraint: Some(restraint), ..verdict });
        orders.push(Order::Withdrawn(restraint));
        // So that the restraint's end is noticed, however soon it comes.
        self.was_lethal = Some([false; 2]);
    }

    /// A job that was only reported is judged anew once what was unknown is known.
    fn follow_up(&mut self, verdict: Verdict, node: &Node, now: MonotonicTime, orders: &mut Vec<Order>) {
        let unknown = verdict.restraint.and_then(Restraint::unknown);
        if unknown.is_some() && self.unknown(node).is_none() {
            return self.watch_afresh(now);
        }
        let asks_scheduler = self.restraint_of_others() == Some(Restraint::Unknown(Unknown::Scheduler));
        // Only the other nodes know whether a job on several has recovered.
        if (asks_scheduler || self.role == Role::Lead) && now >= self.consultation.answered + self.policy.timeout / 2 {
            self.consult(if asks_scheduler { Duration::ZERO } else { Duration::MAX }, false, orders);
        }
    }

    /// Calls off a kill whose first signal has not been sent. It takes effect when the actions have finished.
    pub(super) fn reprieve(&mut self, why: Restraint, at: MonotonicTime) {
        if let Phase::Acting(acting) = &mut self.phase
            && at >= acting.since
            // Reading is progress, but no launch.
            && (why != Restraint::Recovered || acting.verdict.reason != Reason::FailedToStart)
        {
            acting.reprieve.get_or_insert(why);
        }
    }

    pub fn actions_done(&mut self, any_ran: bool, now: MonotonicTime) {
        let Phase::Acting(acting) = &mut self.phase else { return };
        (acting.done, acting.any_ran) = (Some(now), any_ran);
        if any_ran {
            self.actions_ended = now;
            // I/O that the actions provoked must not end a reported stall, or they would run again after each timeout.
            if acting.verdict.outcome == Outcome::Report {
                self.last_stamp = now;
                self.progressed = false;
            }
        }
    }

    /// A debugger maps pages into its subject, so their growth until now says nothing.
    pub fn debugger_left(&mut self, now: MonotonicTime) {
        self.debugger_left = now;
    }

    /// The grace time starts only now, since the scheduler can take long to deliver a signal.
    pub fn signal_sent(&mut self, now: MonotonicTime) {
        if let Phase::Grace { until, .. } = &mut self.phase {
            *until = now + self.policy.grace;
        }
    }
}
