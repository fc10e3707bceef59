//! How each piece of news changes a job's state, and when it restarts the clock.

use std::time::Duration;

use detector_client::policy::{Outcome, Policy, Source};
use detector_client::protocol::Reason;

use super::watch::{Enquiry, Phase, SIGHTINGS_FOR_BLOCKED};
use super::{Consultation, Finding, MonotonicTime, Presence, Restraint, Role, Sample, Stamps, Unknown, Verdict, Watch};

impl Watch {
    /// A new policy. If it could bring a verdict sooner, or counts other things, the clock restarts.
    pub fn set_policy(&mut self, policy: Policy, now: MonotonicTime) {
        let old = &self.policy;
        let counts_other_things = (policy.count, &policy.ignore, &policy.target, policy.default_ignore, policy.scope)
            != (old.count, &old.ignore, &old.target, old.default_ignore, old.scope);
        let launch_limit = |policy: &Policy| policy.launch_timeout.unwrap_or(Duration::MAX);
        let sooner = policy.timeout < old.timeout
            || policy.blocked_limit() < old.blocked_limit()
            || policy.startup < old.startup
            || launch_limit(&policy) < launch_limit(old);
        let changed = policy != *old;
        // The lead goes by its own launch-timeout, so a longer one here can only waive that.
        self.memory.launched |= self.role == Role::Follower && launch_limit(&policy) > launch_limit(old);
        if policy.target != old.target {
            (self.memory.target_seen, self.target_overflows) = (false, false);
        }
        self.policy = policy;
        if counts_other_things || sooner {
            self.missed_something(now);
        }
        if changed && matches!(self.phase, Phase::Reported(_) | Phase::Acting(_)) {
            self.watch_afresh(now);
        }
    }

    pub fn set_role(&mut self, role: Role, now: MonotonicTime) {
        if std::mem::replace(&mut self.role, role) == role {
            return;
        }
        self.others = None;
        self.reprieve(Restraint::ClockRestarted, now);
        if role != Role::Follower {
            self.restart(now);
        }
    }

    pub fn set_step_allowance(&mut self, allowance: Duration, now: MonotonicTime) {
        let before = self.timeout();
        self.step_allowance = allowance;
        if self.timeout() < before {
            self.restart(now);
        }
    }

    /// What runs from now on is a new program: it gets its `startup`, and its `target` has to match again.
    pub(super) fn expect_new_program(&mut self) {
        (self.memory.first_process, self.memory.target_seen) = (None, false);
        self.withdrawn_after_actions = None;
    }

    /// Whatever takes the cgroup's name is not what was judged.
    pub fn lose_cgroup(&mut self, now: MonotonicTime) {
        self.drop_verdict(now);
        self.find(Presence::Empty, now);
        self.last_stamp = now;
        self.expect_new_program();
    }

    /// Returns whether the ping counted.
    pub fn ping(&mut self, now: MonotonicTime) -> bool {
        let counts = self.policy.count.contains(Source::Ping);
        if counts {
            self.memory.launched = true;
            self.progress(now, now);
        }
        counts
    }

    pub fn pause(&mut self, until: MonotonicTime, now: MonotonicTime) {
        self.close_gap(now);
        self.memory.paused_until = Some(until);
        self.watch_afresh(now);
    }

    pub fn resume(&mut self, now: MonotonicTime) {
        if self.memory.paused_until.take().is_some() {
            self.gap_start = now;
            self.restart(now);
        }
    }

    /// Progress may have gone unseen until now: the cgroup was not tracked, say.
    pub fn missed_something(&mut self, now: MonotonicTime) {
        self.restart(now);
        self.launch_in_doubt = Some(now);
        self.wants_sample = true;
    }

    /// The verdict that is being carried out no longer applies, or cannot be. The job is judged anew.
    pub fn drop_verdict(&mut self, now: MonotonicTime) {
        if matches!(self.phase, Phase::Acting(_) | Phase::Grace { .. } | Phase::Killing) {
            self.phase = Phase::Watching;
        }
        self.watch_afresh(now);
    }

    /// More processes match the target than the kernel side can be told of, so some of their I/O goes unseen.
    pub fn target_overflows(&mut self) {
        self.target_overflows = true;
    }

    /// The job has had its signal, and is to be requeued when it has finished its checkpoint.
    pub fn awaits_requeue(&self) -> bool {
        matches!(self.phase, Phase::Grace { verdict: Verdict { outcome: Outcome::Requeue, .. }, .. })
    }

    /// Whether the next sample has to find out if a process has ever written.
    pub fn doubts_launch(&self) -> bool {
        !self.memory.launched && (self.launch_in_doubt.is_some() || self.awaits_output())
    }

    pub fn request_sample(&mut self) {
        self.wants_sample = true;
    }

    pub fn sampled(&mut self, sample: &Sample, now: MonotonicTime) {
        // Growth since a sample from before the last stamp may be older than that stamp.
        let sample_before = self.sample.asked;
        let growth_is_news = sample.mapped_more && sample_before >= self.last_stamp.max(self.debugger_left);
        self.sample = Enquiry { open: false, asked: sample.started, answered: now };
        self.sample_cost = sample.cost;
        self.memory.target_seen |= sample.target_seen;
        self.memory.delegates |= sample.delegates;
        (self.sample_incomplete, self.has_remote_shell) = (sample.incomplete, sample.has_remote_shell);
        if self.launch_in_doubt.take_if(|until| sample.started >= *until).is_some() {
            self.memory.launched |= sample.has_written;
        }
        // A debugger that an action attached is no suspension.
        if sample.started < self.last_stamp.max(self.actions_ended) || self.is_running_actions() {
            return;
        }
        self.find(sample.presence, now);
        if growth_is_news {
            // The pages may have come at any time since the sample before, which rounds the next gap up.
            let earliest = self.gap_start.max(sample_before);
            self.progress(now, now);
            self.gap_start = earliest;
        } else if sample.in_storage && sample.presence == Presence::Active {
            if self.sightings == 0 {
                (self.first_sighting, self.waiter_counts) = (now, false);
            }
            self.sightings = self.sightings.saturating_add(1);
            self.waiter_counts |= sample.waiter_counts;
        } else {
            if std::mem::take(&mut self.sightings) >= SIGHTINGS_FOR_BLOCKED {
                self.leave_storage(now);
            }
            self.seen_outside_storage = now;
        }
    }

    /// The wait of a process whose I/O is no progress only stops the clock. If it restarted it, a helper beside the
    /// target could keep a hung job alive for ever.
    fn leave_storage(&mut self, now: MonotonicTime) {
        if self.waiter_counts || self.phase != Phase::Watching {
            self.watch_afresh(now);
        } else {
            let waited = now.since(self.clock.max(self.seen_outside_storage));
            (self.clock, self.launch_clock) = (self.clock + waited, now);
        }
    }

    pub fn consulted(&mut self, consultation: &Consultation, now: MonotonicTime) {
        self.consultation = Enquiry { open: false, asked: consultation.asked, answered: now };
        let before = self.others.take().and_then(|others| others.restraint);
        match consultation.finding {
            Finding::Unanswered => {}
            Finding::Excused => self.restart(now),
            Finding::Heard(others) => {
                self.others = Some(others);
                self.others_timeout = others.timeout;
                self.memory.launched |= others.launched;
                self.memory.target_seen |= others.target_seen;
                // They measured before now, so this errs towards a later time.
                let their_progress = now - others.silence;
                if their_progress > self.clock + now.since(consultation.asked) {
                    self.progressed = true;
                    self.reprieve(Restraint::Recovered, now);
                }
                self.clock = self.clock.max(their_progress);
                self.gap_start = self.gap_start.max(their_progress);
                if self.acted_on_limit().is_some_and(|limit| others.timeout > limit || others.silence < limit) {
                    self.reprieve(Restraint::ClockRestarted, now);
                }
                let was_held_by_others =
                    matches!(self.phase, Phase::Reported(Verdict { restraint: Some(Restraint::NodeRestrained), .. }));
                // The job may have been waiting for the controller too.
                let missed_scheduler = before == Some(Restraint::Unknown(Unknown::Scheduler));
                let found_again = (was_held_by_others || missed_scheduler) && others.restraint.is_none();
                // With no process here, the job's time only counts once it is known to have had some elsewhere.
                let had_processes = std::mem::replace(&mut self.others_had_processes, others.have_processes);
                let was_running = self.has_processes() || (had_processes && others.have_processes);
                if found_again || !was_running {
                    self.watch_afresh(now);
                }
            }
        }
    }

    /// The timeout behind a verdict of silence that is being carried out.
    fn acted_on_limit(&self) -> Option<Duration> {
        let Phase::Acting(acting) = self.phase else { return None };
        (acting.verdict.reason == Reason::NoIo).then_some(acting.verdict.limit)
    }

    pub fn kill_done(&mut self, survivors: bool, now: MonotonicTime) {
        if self.phase == Phase::Killing {
            self.phase = if survivors { Phase::Unkillable } else { Phase::Killed { at: now } };
            self.presence = if survivors { Presence::Active } else { Presence::Empty };
            self.expect_new_program();
            self.last_stamp = now;
            self.sightings = 0;
        }
    }

    /// The job is over.
    pub fn finish(&mut self, observation: &Stamps, now: MonotonicTime) {
        self.observe(observation);
        self.close_gap(now);
    }

    pub(super) fn observe(&mut self, observation: &Stamps) {
        self.memory.launched |= observation.has_output;
        self.memory.target_seen |= observation.target_seen;
        if let Some(stamp) = observation.last_progress.filter(|&stamp| stamp > self.last_stamp) {
            self.last_stamp = stamp;
            if self.presence != Presence::Active {
                self.find(Presence::Active, stamp);
            }
            self.progress(observation.first_progress.unwrap_or(stamp), stamp);
        }
        if let Some(resumed) = observation.resumed {
            self.restart(resumed);
        }
    }

    fn progress(&mut self, first: MonotonicTime, last: MonotonicTime) {
        self.close_gap(first);
        if std::mem::take(&mut self.sightings) >= SIGHTINGS_FOR_BLOCKED {
            self.launch_clock = self.launch_clock.max(last);
        }
        self.clock = self.clock.max(last);
        self.last_progress = self.last_progress.max(last);
        self.gap_start = self.gap_start.max(last);
        self.progressed = true;
        self.reprieve(Restraint::Recovered, MonotonicTime::NEVER);
        // An action's echo is over well within a timeout.
        self.withdrawn_after_actions.take_if(|withdrawn| last > *withdrawn + self.policy.timeout);
    }

    /// A silence that the job outlived is one that its timeout has to allow, even if no I/O ended it.
    fn close_gap(&mut self, end: MonotonicTime) {
        self.memory.longest_gap = self.memory.longest_gap.max(self.open_gap(end));
    }

    pub(super) fn find(&mut self, presence: Presence, now: MonotonicTime) {
        if presence == self.presence {
            return;
        }
        self.close_gap(now);
        self.gap_start = now;
        if presence != Presence::Empty {
            self.memory.first_process.get_or_insert(now);
        }
        self.presence = presence;
        match self.phase {
            // The cgroup is in use again, and must not go unwatched.
            Phase::Killed { at } if now > at => self.phase = Phase::Watching,
            Phase::Unkillable if presence == Presence::Empty => {
                self.phase = Phase::Killed { at: now };
                self.expect_new_program();
            }
            _ => {}
        }
        self.watch_afresh(now);
    }

    /// Restarts the clock, and forgets a verdict that was only reported.
    pub(super) fn watch_afresh(&mut self, now: MonotonicTime) {
        if matches!(self.phase, Phase::Reported(_)) {
            self.phase = Phase::Watching;
        }
        self.restart(now);
    }

    /// A reported stall goes on until there is real progress, so its clock keeps running.
    pub(super) fn restart(&mut self, at: MonotonicTime) {
        self.reprieve(Restraint::ClockRestarted, at);
        if self.phase == Phase::Watching {
            self.clock = self.clock.max(at);
            self.launch_clock = self.launch_clock.max(at);
        }
    }
}
