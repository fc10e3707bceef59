//! From a job's state and the time to what must be done.

use std::time::Duration;

use detector_client::policy::Outcome;
use detector_client::protocol::{Reason, State};

use super::confirm::Suspicion;
use super::watch::{Acting, Phase, SIGHTINGS_FOR_BLOCKED};
use super::{MonotonicTime, Node, Order, Presence, Role, Stamps, Verdict, Watch};

/// The kernel side stamps once a tick, so the last I/O can be a little later than its stamp. A tick is at most 10 ms,
/// and a virtual machine can deliver one late.
pub(super) const STAMP_SLACK: Duration = Duration::from_millis(40);

const SHORTEST_SAMPLE_SPACING: Duration = Duration::from_millis(25);
/// The spacing while something is about to be decided.
const CLOSE_SAMPLE_SPACING: Duration = Duration::from_millis(200);
/// Sampling a large job takes at most this share of a core, unless its timeout needs more.
const SAMPLE_COST_FACTOR: u32 = 200;
/// A mount that takes longer than this share of a job's timeout to answer may have caused its silence.
const SLOW_MOUNTS_PER_TIMEOUT: u32 = 4;

#[derive(Clone, Copy)]
struct Deadline {
    reason: Reason,
    start: MonotonicTime,
    limit: Duration,
    at: MonotonicTime,
}

impl Watch {
    /// Takes in what the kernel side saw, and adds to `orders`. Returns when the next step is due, if it matters.
    pub fn step(
        &mut self,
        observation: &Stamps,
        node: &Node,
        now: MonotonicTime,
        orders: &mut Vec<Order>,
    ) -> Option<MonotonicTime> {
        self.discount_unobserved_time(node, now);
        self.observe(observation);
        if self.memory.paused_until.is_some_and(|until| now >= until) {
            self.resume(now);
        }
        self.restart_if_now_lethal(node, now);

        let mut due = self.carry_out(node, now, orders);
        self.notice_recovery(orders);
        if self.phase == Phase::Watching {
            due = self.judge(node, now, orders);
        }
        if self.state() != self.announced {
            self.announced = self.state();
            orders.push(Order::Entered(self.announced));
        }
        [due, self.memory.paused_until, self.sample_if_due(node, now, orders)].into_iter().flatten().min()
    }

    fn discount_unobserved_time(&mut self, node: &Node, now: MonotonicTime) {
        let was_blind = std::mem::replace(&mut self.blind, node.seeing_since.is_none());
        if node.has_lapsed_for(self.policy.timeout) || self.is_excused() {
            self.restart(now);
        }
        if self.is_idle_by_right() {
            self.gap_start = now;
        }
        self.restart(node.known_since);
        if node.slowest_mount.took > self.policy.timeout / SLOW_MOUNTS_PER_TIMEOUT {
            self.restart(node.slowest_mount.came);
        }
        if let Some(since) = node.seeing_since {
            if self.awaits_output() && (was_blind || since > self.launch_clock) {
                self.missed_something(since);
            }
            self.restart(since);
        }
    }

    /// Restart the clock when a restraint ends, as on `arm`, or silence from before would kill at once.
    fn restart_if_now_lethal(&mut self, node: &Node, now: MonotonicTime) {
        if matches!(self.phase, Phase::Acting(_)) {
            return;
        }
        let lethal = [Reason::NoIo, Reason::BlockedInStorage].map(|reason| self.restraint(reason, node).is_none());
        if self.was_lethal.replace(lethal).is_some_and(|was| (lethal[0] && !was[0]) || (lethal[1] && !was[1])) {
            self.watch_afresh(now);
        }
    }

    fn notice_recovery(&mut self, orders: &mut Vec<Order>) {
        if matches!(self.phase, Phase::Acting(_)) {
            return;
        }
        let progressed = std::mem::take(&mut self.progressed);
        if progressed && matches!(self.phase, Phase::Reported(_)) {
            self.phase = Phase::Watching;
        }
        if self.warned_of.is_some_and(|warned| self.is_excused() || self.deadline().at > warned) {
            self.warned_of = None;
        }
        let was_in_doubt = matches!(self.announced, State::Questionable | State::Stalled);
        if progressed && was_in_doubt && self.state() == State::Running {
            self.announced = State::Running;
            orders.push(Order::Recovered);
        }
    }

    fn deadline(&self) -> Deadline {
        let earliest = self.startup_ends().unwrap_or_default();
        let after = |reason, start: MonotonicTime, limit| Deadline {
            reason,
            start,
            limit,
            at: (start + limit + STAMP_SLACK).max(earliest),
        };
        let deadline = if self.is_blocked() {
            after(Reason::BlockedInStorage, self.clock.max(self.first_sighting), self.policy.blocked_limit())
        } else {
            after(Reason::NoIo, self.clock, self.timeout().max(self.others_timeout))
        };
        let launch_limit = self.policy.launch_timeout.filter(|_| self.awaits_output() && !self.is_blocked());
        launch_limit
            .map(|limit| after(Reason::FailedToStart, self.launch_clock, limit))
            .filter(|launch| launch.at <= deadline.at)
            .unwrap_or(deadline)
    }

    fn judge(&mut self, node: &Node, now: MonotonicTime, orders: &mut Vec<Order>) -> Option<MonotonicTime> {
        if self.is_excused() || (self.role == Role::Follower && !self.is_blocked()) {
            return None;
        }
        let deadline = self.deadline();
        let suspicion = |due: MonotonicTime| Suspicion {
            reason: deadline.reason,
            due,
            silence: due.since(deadline.start).min(deadline.limit),
            is_final: due == deadline.at,
        };
        if now >= deadline.at {
            if !self.is_confirmed(suspicion(deadline.at), node, now, orders) {
                return self.next_consultation();
            }
            let verdict = self.verdict(deadline, node, now);
            // A failure to start is reported once.
            self.memory.launched |= deadline.reason == Reason::FailedToStart && verdict.outcome == Outcome::Report;
            self.phase = Phase::Acting(Acting { verdict, since: now, done: None, any_ran: false, reprieve: None });
            self.announced = State::Stalled;
            self.warned_of = None;
            orders.push(Order::Verdict(verdict));
            return None;
        }

        // Another node's longer timeout may be shortened again, and only asking shows that.
        let own = self.policy.timeout;
        if self.others_timeout > own && now >= self.consultation.answered + own {
            self.consult(own, false, orders);
        }

        let share_left = self.policy.warn_at.filter(|_| self.warned_of.is_none()).map(|share| 1.0 - share);
        let Some(warn_at) = share_left.map(|share| deadline.at - deadline.limit.mul_f64(share)) else {
            return Some(deadline.at);
        };
        if now < warn_at {
            return Some(warn_at);
        }
        if self.is_confirmed(suspicion(warn_at), node, now, orders) {
            self.warned_of = Some(deadline.at);
            orders.push(Order::Warn { verdict: self.verdict(deadline, node, now), left: deadline.at.since(now) });
        }
        Some(deadline.at)
    }

    fn verdict(&self, deadline: Deadline, node: &Node, now: MonotonicTime) -> Verdict {
        let restraint = self.restraint_of_verdict(deadline.reason, node);
        Verdict {
            reason: deadline.reason,
            outcome: if restraint.is_some() { Outcome::Report } else { self.outcome_asked(deadline.reason) },
            restraint,
            silence: now.since(deadline.start),
            limit: deadline.limit,
            runs_actions: restraint.is_some() || self.withdrawn_after_actions.is_none(),
        }
    }

    pub(super) fn is_running_actions(&self) -> bool {
        matches!(self.phase, Phase::Acting(Acting { done: None, .. }))
    }

    pub(super) fn may_be_blocked(&self) -> bool {
        (1..SIGHTINGS_FOR_BLOCKED).contains(&self.sightings)
    }

    /// A job that makes progress is plainly running, so only silent ones cost a sample.
    fn sample_if_due(&mut self, node: &Node, now: MonotonicTime, orders: &mut Vec<Order>) -> Option<MonotonicTime> {
        let in_grace = matches!(self.phase, Phase::Grace { .. });
        let close = self.may_be_blocked() || in_grace;
        let spacing =
            if close { CLOSE_SAMPLE_SPACING } else { node.sample_spacing.max(self.sample_cost * SAMPLE_COST_FACTOR) };
        let spacing = spacing.min(self.policy.timeout / 5).max(SHORTEST_SAMPLE_SPACING);
        let quiet_since = match node.seeing_since {
            // A job with an excuse lets the hooks rest, so the end of its excuse must be looked for during rests.
            _ if in_grace || self.presence != Presence::Active => MonotonicTime::default(),
            Some(since) => since.max(self.last_progress),
            None => now,
        };
        let due = quiet_since.max(self.sample.answered) + spacing;
        if (self.wants_sample || now >= due) && !self.is_running_actions() && self.phase != Phase::Killing {
            self.take_sample(self.phase == Phase::Watching && now >= self.deadline().at, orders);
        }
        (close && !self.sample.open).then_some(due)
    }

    pub(super) fn take_sample(&mut self, evidence: bool, orders: &mut Vec<Order>) {
        if !std::mem::replace(&mut self.sample.open, true) {
            self.wants_sample = false;
            orders.push(Order::Sample { evidence });
        }
    }
}
