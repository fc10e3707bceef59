//! How each event changes a job's state.

use std::time::Duration;

use detector_client::policy::{Policy, Source};
use detector_client::protocol::Reason;

use super::Job;
use super::activity::Counting;
use super::fatal::FatalLines;
use super::phase::{Phase, Told};
use crate::node::scan_spacing;
use crate::{
    CgroupLifetime, JobEffect, JobEvent, MonotonicTime, NodeView, PolicyId, Presence, Profile, Reading, Restraint,
    Role, Sample, Stamps, StorageWait,
};

impl Job {
    pub(super) fn apply(&mut self, event: JobEvent, node: &NodeView, now: MonotonicTime) {
        match event {
            JobEvent::Refresh => {}
            JobEvent::Pinged if self.policy.count.contains(Source::Ping) => self.ping(now),
            JobEvent::Pinged => {}
            JobEvent::WatchedAgain => self.persisted.run_started = Some(now),
            JobEvent::CommandEnded => {
                self.persisted.command_ended = true;
                // The command's last silence is not its leftovers'.
                self.ping(now);
            }
            JobEvent::Ordered(order) => self.take_order(order, node),
            JobEvent::Paused { until } => self.pause(until, now),
            JobEvent::Resumed => self.resume(now),
            JobEvent::PolicyChanged(policy) => self.set_policy(*policy, node, now),

            JobEvent::ProfileChanged(profile) => self.set_profile(profile, node, now),
            JobEvent::CgroupChanged { lost, present } => self.cgroup_changed(lost, present, now),
            JobEvent::ProcessJoined => self.samples.is_wanted = true,
            JobEvent::TargetsAdded => self.may_have_missed_progress(now),
            JobEvent::TargetsOverflowed => self.samples.target_overflows = true,
            JobEvent::Asked(question) => {
                self.questions.push((question, now));
                self.samples.is_wanted = true;
                self.request_node_check(now);
            }

            JobEvent::Sampled(sample) => self.sampled(&sample, now),
            JobEvent::SampleStuck => self.sample_stuck(now),
            JobEvent::PeersAnswered(votes) => self.peers_answered(votes, now),
            JobEvent::SchedulerAnswered(run) => self.scheduler_answered(run, node, now),
            JobEvent::ActionsDone { any_ran, debugger_ran } => self.actions_done(any_ran, debugger_ran, now),
            JobEvent::SignalPrepared { is_protected } => self.signal_prepared(is_protected, now),
            JobEvent::SignalSent => self.start_grace(now),
            JobEvent::EndPrepared(check) => self.end_prepared(check, node, now),
            JobEvent::Ended(result) => self.ended(result, now),
        }
    }

    pub(super) fn discount_unobserved_time(&mut self, stamps: &Stamps, node: &NodeView, now: MonotonicTime) {
        self.clocks.probes_detached = node.seeing_since.is_none();
        // The first output may have come while the probes were detached or blind.
        let trusted_since = node.seeing_since.unwrap_or_default().max(node.recovered_at);
        if trusted_since > self.clocks.trusted_since {
            self.clocks.trusted_since = trusted_since;
            if self.awaits_output() {
                self.may_have_missed_progress(trusted_since);
            }
        }
        self.restart_clock(self.observed_since(stamps, node, now));
    }

    pub(super) fn take_in(&mut self, stamps: &Stamps) {
        self.persisted.launched |= stamps.has_output;
        self.persisted.target_seen |= stamps.target_seen;
        if let Some((first, last)) = self.take_in_signs(stamps).filter(|&(_, last)| last > self.clocks.last_stamp) {
            self.clocks.last_stamp = last;
            self.persisted.pattern_matched |= self.counting() == Counting::Matches;
            self.set_presence(Presence::Active, last);
            self.book_progress(first, last);
            self.progress(last);
        }
        stamps.last_fatal.inspect(|&at| self.take_fatal_line(at, true));
    }

    fn ping(&mut self, now: MonotonicTime) {
        self.persisted.launched = true;
        self.note_new_io(now);
        self.book_progress(now, now);
        self.progress(now);
    }

    fn pause(&mut self, until: MonotonicTime, now: MonotonicTime) {
        self.persisted.paused_until = Some(until);
        self.settle_fatal_lines(now);
        self.watch_afresh(now);
    }

    pub(super) fn resume(&mut self, now: MonotonicTime) {
        if self.persisted.paused_until.take().is_some() {
            self.history.pause_ended = now;
            self.settle_fatal_lines(now);
            self.restart_clock(now);
        }
    }

    fn set_policy(&mut self, policy: Policy, node: &NodeView, now: MonotonicTime) {
        if policy == self.policy {
            return;
        }
        self.set_role(self.profile.role(policy.scope, node.can_ask_peers), now);
        if policy.target != self.policy.target {
            (self.persisted.target_seen, self.samples.target_overflows) = (false, false);
        }
        self.persisted.pattern_matched &= policy.progress == self.policy.progress;
        if policy.fatal != self.policy.fatal {
            self.fatal = FatalLines { settled_until: now, ..FatalLines::default() };
        }
        if self.policy_restarts_clock(&policy) {
            self.restart_clock(now);
            self.doubt_launch(now);
        }
        self.policy_id = PolicyId::of(&policy);
        self.policy = policy;
        self.history.told = Told::default();
        if matches!(self.phase, Phase::Reported(_) | Phase::Acting(_)) {
            self.watch_afresh(now);
        }
        self.changed(now);
    }

    pub(super) fn set_profile(&mut self, profile: Profile, node: &NodeView, now: MonotonicTime) {
        self.set_role(profile.role(self.policy.scope, node.can_ask_peers), now);
        if self.loses_nodes(&profile) {
            self.restart_clock(now);
        }
        self.profile = profile;
        self.save();
    }

    fn set_role(&mut self, role: Role, now: MonotonicTime) {
        if std::mem::replace(&mut self.role, role) == role {
            return;
        }
        self.consultation.others = None;
        if matches!(role, Role::Lead | Role::Scheduled | Role::Follower) {
            self.emit(JobEffect::SharePolicy(None));
        }
        self.reprieve(Restraint::ClockRestarted, now);
        if Self::role_restarts_clock(role) {
            self.restart_clock(now);
        }
    }

    pub(crate) fn set_step_allowance(&mut self, allowance: Duration, now: MonotonicTime) {
        let before = self.timeout();
        self.step_allowance = allowance;
        if self.step_restarts_clock(before) {
            self.restart_clock(now);
        }
    }

    fn cgroup_changed(&mut self, lost: bool, present: bool, now: MonotonicTime) {
        // The verdict was on the program that has gone, and not on one that takes over its cgroup's name.
        if lost && self.profile.cgroup == CgroupLifetime::Reused && !self.is_being_ended() {
            self.drop_verdict(now);
            self.set_presence(Presence::Empty, now);
            self.clocks.last_stamp = now;
            self.expect_new_program();
        }
        self.cgroup.is_present = present;
        self.cgroup.was_ever_present |= present;
        self.may_have_missed_progress(now);
        self.changed(now);
    }

    /// The job is new, or has a new policy or cgroup: store it, and observe it closely.
    pub(super) fn changed(&mut self, now: MonotonicTime) {
        self.save();
        self.output.wakes_probes = true;
        self.step_again_by(now + scan_spacing(self.policy.timeout));
    }

    /// What runs from now on is a new program: it gets its `startup`, and its `target` has to match again.
    pub(super) fn expect_new_program(&mut self) {
        (self.persisted.first_process, self.persisted.target_seen) = (None, false);
        self.persisted.pattern_matched = false;
        self.history.withdrawn_after_actions = None;
        self.settle_fatal_lines(self.clocks.last_stamp);
        self.emit(JobEffect::ForgetTarget);
    }

    fn may_have_missed_progress(&mut self, until: MonotonicTime) {
        if Self::missed_progress_restarts_clock() {
            self.restart_clock(until);
        }
        self.doubt_launch(until);
    }

    fn doubt_launch(&mut self, until: MonotonicTime) {
        self.samples.launch_in_doubt = Some(until);
        self.samples.is_wanted = true;
    }

    fn sampled(&mut self, sample: &Sample, now: MonotonicTime) {
        let previous_sample = self.samples.started;
        let has_progressed =
            self.counting() != Counting::Matches && self.has_mapped_since(self.clocks.last_stamp, sample);
        // Repeats may be progress, but they do not make these pages old.
        if self.has_mapped_since(self.signs.new_stamp, sample) && !self.is_running_actions() {
            self.note_new_io(now);
        }
        self.samples.record(sample, now);
        self.persisted.target_seen |= sample.target_seen.is_true();
        self.persisted.delegates |=
            self.profile.tasks_escape && sample.launchers.known().is_some_and(|it| it.task_launcher);
        if let Reading::Known(has_written) = sample.has_written
            && self.samples.launch_in_doubt.take_if(|until| sample.started >= *until).is_some()
        {
            self.persisted.launched |= has_written;
        }
        if sample.started >= self.signs.quiet_since {
            self.note_work(sample.work.as_ref(), now);
        }
        // A newer stamp says more than the rest of the sample. And an action's debugger would pass for a suspension.
        if sample.started < self.clocks.last_stamp.max(self.history.actions_ended) || self.is_running_actions() {
            return;
        }

        // Processes that cannot be listed may well be there.
        let presence = sample.presence.known().copied().unwrap_or(Presence::Active);
        self.set_presence(presence, now);
        let wait = Self::storage_wait_in(sample);
        if has_progressed {
            // The pages came at some time since the previous sample, so the next gap may have begun as early as that.
            self.book_progress(now, previous_sample);
            self.progress(now);
        } else if wait != StorageWait::None && presence == Presence::Active {
            self.samples.wait.add_sighting(wait, now);
        } else {
            // I/O during the actions ends the wait but not the report, so the report has to end here.
            let was_reported = matches!(self.phase, Phase::Reported(it) if it.reason == Reason::BlockedInStorage);
            if self.samples.wait.end() || was_reported {
                self.unblock(now);
            }
            self.samples.wait.last_clear = now;
        }
    }

    /// A sample is called stuck only after seconds, so this wait is no passing call and needs no more sightings.
    fn sample_stuck(&mut self, now: MonotonicTime) {
        self.sampled(&Self::stuck_sample(now), now);
        self.samples.wait.confirm_if_seen();
    }

    /// The end of a wait restarts the clock. If the waiting process's I/O is not progress, the clock only skips the
    /// length of the wait: otherwise a helper beside a hung target could keep the job alive for ever.
    fn unblock(&mut self, now: MonotonicTime) {
        if self.samples.wait.is_counted || self.phase != Phase::Watching {
            self.watch_afresh(now);
        } else {
            let waited = now.since(self.clocks.silence.max(self.samples.wait.last_clear));
            (self.clocks.silence, self.clocks.launch) = (self.clocks.silence + waited, now);
            self.clocks.last_restart = self.clocks.last_restart.max(self.clocks.silence);
        }
    }

    fn progress(&mut self, last: MonotonicTime) {
        if self.samples.wait.end() {
            self.clocks.launch = self.clocks.launch.max(last);
        }
        self.clocks.note_progress(last);
        if self.counting() == Counting::Matches {
            self.signs.measure_afresh(last);
        }
        self.reprieve(Restraint::Recovered, MonotonicTime::NEVER);
        // I/O that an action provoked is over well within a timeout, so this is the job's own.
        self.history.withdrawn_after_actions.take_if(|withdrawn| last > *withdrawn + self.policy.timeout);
    }

    pub(super) fn set_presence(&mut self, presence: Presence, now: MonotonicTime) {
        if presence == self.samples.presence {
            return;
        }
        if self.samples.presence == Presence::Empty {
            self.persisted.run_started = Some(now);
        }
        if presence != Presence::Empty {
            self.persisted.first_process.get_or_insert(now);
        }
        self.samples.presence = presence;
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

    /// Gives up the verdict that is being carried out. The job is judged anew.
    pub(super) fn drop_verdict(&mut self, now: MonotonicTime) {
        if matches!(self.phase, Phase::Acting(_) | Phase::Grace { .. }) || self.is_being_ended() {
            self.phase = Phase::Watching;
        }
        self.watch_afresh(now);
    }

    /// Restarts the clock, and forgets a verdict that was only reported.
    pub(super) fn watch_afresh(&mut self, now: MonotonicTime) {
        if matches!(self.phase, Phase::Reported(_)) {
            self.phase = Phase::Watching;
        }
        self.restart_clock(now);
    }

    /// Also calls off a kill that has not begun. A reported stall lasts until real progress, so its clock runs on.
    pub(super) fn restart_clock(&mut self, at: MonotonicTime) {
        self.reprieve(Restraint::ClockRestarted, at);
        self.clocks.last_restart = self.clocks.last_restart.max(at);
        if self.phase == Phase::Watching {
            if at > self.clocks.silence {
                self.history.told = Told::default();
            }
            self.clocks.restart(at);
        }
    }
}
