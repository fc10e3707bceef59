//! From a job's state and the time to what must be done.

use std::time::Duration;

use detector_client::policy::Outcome;
use detector_client::protocol::{Reason, State};

use super::inputs::TOLERATED_LAPSE;
use super::watch::{Phase, SIGHTINGS_FOR_BLOCKED};
use super::{Moment, Node, Observation, Order, Presence, Restraint, Role, Verdict, Watch};

/// The kernel side stamps once a tick, so the last I/O can be a little later than its stamp. A tick is at most 10 ms,
/// and a virtual machine can deliver one late.
pub(super) const STAMP_SLACK: Duration = Duration::from_millis(40);

const SHORTEST_SAMPLE_SPACING: Duration = Duration::from_millis(25);
/// The spacing while something is about to be decided.
const CLOSE_SAMPLE_SPACING: Duration = Duration::from_millis(200);
/// Sampling a large job takes at most this share of a core, unless its timeout needs more.
const SAMPLE_COST_FACTOR: u32 = 200;
const LONGEST_WAIT_TO_ASK_AGAIN: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
struct Deadline {
    reason: Reason,
    start: Moment,
    limit: Duration,
    at: Moment,
}

impl Watch {
    /// Takes in what the kernel side saw, and adds to `orders`. Returns when the next step is due, if it matters.
    pub fn step(
        &mut self,
        observation: &Observation,
        node: &Node,
        now: Moment,
        orders: &mut Vec<Order>,
    ) -> Option<Moment> {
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

    fn discount_unobserved_time(&mut self, node: &Node, now: Moment) {
        let was_blind = std::mem::replace(&mut self.blind, node.seeing_since.is_none());
        if node.has_lapsed_for(self.policy.timeout) || self.is_excused() {
            self.restart(now);
        }
        if let Some(since) = node.seeing_since {
            if self.awaits_output() && (was_blind || since > self.launch_clock) {
                self.missed_something(since);
            }
            self.restart(since);
        }
    }

    /// Arming the daemon shortens every deadline from never, so the clock restarts.
    fn restart_if_now_lethal(&mut self, node: &Node, now: Moment) {
        if matches!(self.phase, Phase::Acting { .. }) {
            return;
        }
        let lethal = [Reason::NoIo, Reason::BlockedInStorage].map(|reason| self.restraint(reason, node).is_none());
        if self.was_lethal.replace(lethal).is_some_and(|was| (lethal[0] && !was[0]) || (lethal[1] && !was[1])) {
            self.watch_afresh(now);
        }
    }

    fn notice_recovery(&mut self, orders: &mut Vec<Order>) {
        if matches!(self.phase, Phase::Acting { .. }) {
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
        let after = |reason, start: Moment, limit| Deadline {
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

    fn judge(&mut self, node: &Node, now: Moment, orders: &mut Vec<Order>) -> Option<Moment> {
        if self.is_excused() || (self.role == Role::Follower && !self.is_blocked()) {
            return None;
        }
        let deadline = self.deadline();
        if now >= deadline.at {
            if !self.is_confirmed(deadline, deadline.at, node, now, orders) {
                return self.next_consultation();
            }
            let verdict = self.verdict(deadline, node, now);
            self.memory.launched |= deadline.reason == Reason::FailedToStart;
            self.phase = Phase::Acting { verdict, done: false };
            self.announced = State::Stalled;
            self.warned_of = None;
            orders.push(Order::Verdict(verdict));
            return None;
        }

        // Another node's longer timeout may be shortened again, and only asking shows that.
        let own = self.policy.timeout;
        if self.others_timeout > own && now >= self.consultation.answered + own {
            self.consult(own, orders);
        }

        let share_left = self.policy.warn_at.filter(|_| self.warned_of.is_none()).map(|share| 1.0 - share);
        let Some(warn_at) = share_left.map(|share| deadline.at - deadline.limit.mul_f64(share)) else {
            return Some(deadline.at);
        };
        if now < warn_at {
            return Some(warn_at);
        }
        if self.is_confirmed(deadline, warn_at, node, now, orders) {
            self.warned_of = Some(deadline.at);
            orders.push(Order::Warn { verdict: self.verdict(deadline, node, now), left: deadline.at.since(now) });
        }
        Some(deadline.at)
    }

    /// Nothing is concluded from old news: the others are asked, and then the processes looked at, both after `due`.
    fn is_confirmed(
        &mut self,
        deadline: Deadline,
        due: Moment,
        node: &Node,
        now: Moment,
        orders: &mut Vec<Order>,
    ) -> bool {
        let mut fresh_after = due;
        if self.must_consult(deadline.reason, node) {
            if self.others.is_none() || self.consultation.asked < due {
                let was_unanswered = self.consultation.asked >= due;
                if !was_unanswered || self.next_consultation().is_some_and(|next| now >= next) {
                    let silence = due.since(deadline.start).min(deadline.limit);
                    self.consult(if deadline.reason == Reason::NoIo { silence } else { Duration::ZERO }, orders);
                }
                return false;
            }
            fresh_after = self.consultation.answered;
        }
        let doubts_launch = deadline.reason == Reason::FailedToStart && self.launch_in_doubt.is_some();
        if self.sample.asked < fresh_after || doubts_launch {
            self.take_sample(due == deadline.at, orders);
            return false;
        }
        !self.may_be_blocked()
    }

    fn must_consult(&self, reason: Reason, node: &Node) -> bool {
        // That this node waits on storage is worth reporting whatever the others do.
        let local_report = reason == Reason::BlockedInStorage && self.restraint(reason, node).is_some();
        matches!(self.role, Role::Scheduled | Role::Lead | Role::Isolated) && !local_report
    }

    fn next_consultation(&self) -> Option<Moment> {
        let waiting = !self.consultation.open && self.others.is_none() && self.consultation.answered > self.clock;
        waiting.then(|| self.consultation.answered + (self.policy.timeout / 10).min(LONGEST_WAIT_TO_ASK_AGAIN))
    }

    fn consult(&mut self, silence: Duration, orders: &mut Vec<Order>) {
        if !std::mem::replace(&mut self.consultation.open, true) {
            orders.push(Order::Consult { silence });
        }
    }

    fn verdict(&self, deadline: Deadline, node: &Node, now: Moment) -> Verdict {
        let restraint = self.restraint(deadline.reason, node).or(self.others.and_then(|others| others.restraint));
        Verdict {
            reason: deadline.reason,
            outcome: if restraint.is_some() { Outcome::Report } else { self.outcome_asked(deadline.reason) },
            restraint,
            silence: now.since(deadline.start),
            limit: deadline.limit,
        }
    }

    fn carry_out(&mut self, node: &Node, now: Moment, orders: &mut Vec<Order>) -> Option<Moment> {
        let lapsed = node.lapse > TOLERATED_LAPSE && matches!(self.phase, Phase::Acting { .. });
        let brake = node.restraint.or(lapsed.then_some(Restraint::DaemonLapsed));
        match (self.phase, brake) {
            (Phase::Acting { verdict, .. } | Phase::Grace { verdict, .. }, Some(brake)) if self.is_condemned() => {
                self.phase = Phase::Reported(Verdict { outcome: Outcome::Report, restraint: Some(brake), ..verdict });
                orders.push(Order::Withdrawn(brake));
                // So that the brake's release is noticed, however soon it comes.
                self.was_lethal = Some([false; 2]);
                if node.restraint.is_none() {
                    self.watch_afresh(now);
                }
            }
            (Phase::Acting { verdict, done: true }, _) => match (verdict.outcome, self.policy.signal) {
                (Outcome::Report, _) => self.phase = Phase::Reported(verdict),
                (outcome, signal) => {
                    self.announced = State::Killing;
                    orders.extend([Order::Entered(State::Killing), signal.map_or(Order::End(outcome), Order::Signal)]);
                    self.phase = match signal {
                        Some(_) => Phase::Grace { verdict, until: now + self.policy.grace },
                        None => Phase::Killing,
                    };
                }
            },
            // The lead cannot tell from here whether the other nodes have finished their checkpoint.
            (Phase::Grace { verdict, until }, _)
                if now >= until || (!self.has_processes() && self.role != Role::Lead) =>
            {
                self.phase = Phase::Killing;
                orders.push(Order::End(verdict.outcome));
            }
            // Only the other nodes know whether the job has recovered.
            (Phase::Reported(_), _)
                if self.role == Role::Lead && now >= self.consultation.answered + self.policy.timeout / 2 =>
            {
                self.consult(Duration::MAX, orders);
            }
            _ => {}
        }
        if let Phase::Grace { until, .. } = self.phase { Some(until) } else { None }
    }

    fn may_be_blocked(&self) -> bool {
        (1..SIGHTINGS_FOR_BLOCKED).contains(&self.sightings)
    }

    /// A job that makes progress is plainly running, so only silent ones cost a sample.
    fn sample_if_due(&mut self, node: &Node, now: Moment, orders: &mut Vec<Order>) -> Option<Moment> {
        let in_grace = matches!(self.phase, Phase::Grace { .. });
        let close = self.may_be_blocked() || in_grace;
        let spacing =
            if close { CLOSE_SAMPLE_SPACING } else { node.sample_spacing.max(self.sample_cost * SAMPLE_COST_FACTOR) };
        let spacing = spacing.min(self.policy.timeout / 5).max(SHORTEST_SAMPLE_SPACING);
        let quiet_since = match node.seeing_since {
            // A job with an excuse lets the hooks rest, so the end of its excuse must be looked for during rests.
            _ if in_grace || self.presence != Presence::Active => Moment::default(),
            Some(since) => since.max(self.last_progress),
            None => now,
        };
        let due = quiet_since.max(self.sample.answered) + spacing;
        if (self.wants_sample || now >= due) && !matches!(self.phase, Phase::Acting { .. } | Phase::Killing) {
            self.take_sample(self.phase == Phase::Watching && now >= self.deadline().at, orders);
        }
        (close && !self.sample.open).then_some(due)
    }

    fn take_sample(&mut self, evidence: bool, orders: &mut Vec<Order>) {
        if !std::mem::replace(&mut self.sample.open, true) {
            self.wants_sample = false;
            orders.push(Order::Sample { evidence });
        }
    }
}
