//! One job's state machine.
//!
//! `Job` turns each event into `facts`. The `detectors` find the next deadline in them, `confirm` gets fresh readings
//! when it has passed, and `enforcement` takes the verdict to the kill, unless one of the `restraints` applies.

mod activity;
mod clock;
mod confirm;
mod detectors;
mod enforcement;
mod facts;
mod fatal;
mod gaps;
mod idleness;
mod members;
mod notices;
mod restraints;
mod samples;
mod slow_start;
mod step;
#[cfg(test)]
mod tests;
mod view;
mod voting;
mod warnings;

use std::time::Duration;

pub use activity::most_active;
use clock::Restart;
use confirm::Suspicion;
use detector_client::policy::{Outcome, Policy, Source};
use detector_client::protocol::{Reason, State};
use detectors::{Deadline, Detector, idle, no_progress};
use enforcement::Enforcement;
use facts::{Counting, Facts};
use fatal::FatalLines;
pub use gaps::{Closing, Silences, Totals};
use members::Finding;
use notices::Notices;
pub use step::Output;
use step::Step;
pub use view::JobView;
use warnings::Warnings;

use crate::mutation::Safeguard;
use crate::node::{is_long_lapse, scan_spacing};
use crate::{
    CgroupLifetime, FinalState, JobEffect, JobEvent, JobSpec, MonotonicTime, NodeView, PersistedState, PolicyId,
    Presence, Profile, Reading, Restraint, Role, Sample, Stamps, StorageWait, Unknown, Vote,
};

/// A mount that takes longer than this share of a job's timeout to answer may have caused its silence.
const SLOW_MOUNTS_PER_TIMEOUT: u32 = 4;
/// How far another node's last I/O may be from the start of its silence, if it is the cause of that.
const SAME_MOMENT: Duration = Duration::from_secs(1);

const FATAL_POLLS_PER_TIMEOUT: u32 = 5;
const SHORTEST_FATAL_POLL_SPACING: Duration = Duration::from_secs(1);
const LONGEST_FATAL_POLL_SPACING: Duration = Duration::from_secs(30);

const SAMPLES_PER_TIMEOUT: u32 = 5;
const SHORTEST_SAMPLE_SPACING: Duration = Duration::from_millis(25);
/// The spacing while something is about to be decided.
const CLOSE_SAMPLE_SPACING: Duration = Duration::from_millis(200);
/// Samples of a large job are this many times further apart than they take, unless its timeout needs them sooner.
const SAMPLE_COST_FACTOR: u32 = 200;

#[derive(Clone, Debug)]
pub struct Job {
    facts: Facts,
    enforcement: Enforcement,
    warnings: Warnings,
    notices: Notices,
    /// As it was at the last `JobEffect::Save`.
    saved: PersistedState,
    has_cgroup: bool,
    has_had_cgroup: bool,
    /// When the probes were last attached, or the node last recovered from a fault.
    trusted_since: MonotonicTime,
}

impl Job {
    pub fn start(spec: JobSpec, stamps: &Stamps, node: &NodeView, now: MonotonicTime) -> (Self, Output) {
        let mut step = Step::new(node, now);
        let mut job = Self::new(spec, &mut step);
        job.take_step(JobEvent::Refresh, stamps, &mut step);
        (job, step.into_output())
    }

    fn new(spec: JobSpec, step: &mut Step) -> Self {
        let (node, now) = (step.node, step.now);
        let JobSpec { policy, profile, persisted, presence, has_cgroup, had_cgroup, is_starting } = spec;
        let role = profile.role(policy.scope, node.can_ask_peers);
        let mut job = Self {
            facts: Facts::new(policy, profile, role, persisted.clone(), now),
            enforcement: Enforcement::new(),
            warnings: Warnings::default(),
            notices: Notices::default(),
            saved: persisted,
            has_cgroup,
            has_had_cgroup: had_cgroup || has_cgroup,
            trusted_since: now,
        };
        if is_starting {
            job.notices.expect_cgroup(job.facts.policy.timeout, now);
        }
        job.set_presence(presence, now, step);
        job.enforcement.note_announced(job.view().state());
        job.store_and_observe(step);
        if role == Role::Follower {
            step.emit(JobEffect::SharePolicy(None));
        }
        job
    }

    pub const fn view(&self) -> JobView<'_> {
        JobView(self)
    }

    pub fn handle(&mut self, event: JobEvent, stamps: &Stamps, node: &NodeView, now: MonotonicTime) -> Output {
        let mut step = Step::new(node, now);
        self.take_step(event, stamps, &mut step);
        step.into_output()
    }

    pub fn finish(mut self, stamps: &Stamps, node: &NodeView, now: MonotonicTime) -> FinalState {
        let state = self.view().state();
        let awaits_requeue = self.enforcement.awaits_requeue(&self.facts, node);
        let mut step = Step::new(node, now);
        self.advance_gaps(&step);
        self.take_stamps(stamps, &mut step);
        let longest_gap = self.view().longest_gap().max(self.view().open_gap());
        // A scheduler can end the job before the kill has reported back.
        if state == State::Killing {
            self.enforcement.record_kill(&mut self.facts);
        }
        let counted = match self.facts.counting() {
            Counting::AnyIo => "any-io",
            Counting::NewIo => "new-io",
            Counting::Matches => "matches",
        };
        let Facts { gaps, persisted, policy, .. } = self.facts;
        let activity = gaps.activity();
        let [if_hung, if_healthy] = gaps.close(&persisted.totals, now);
        FinalState {
            // Whatever became of its leftovers, the command itself was not killed.
            state: if persisted.command_ended { State::Running } else { state },
            persisted,
            closing: Closing { if_hung, if_healthy, activity, timeout: policy.timeout, counted },
            longest_gap,
            awaits_requeue,
        }
    }

    fn take_step(&mut self, event: JobEvent, stamps: &Stamps, step: &mut Step) {
        self.advance_gaps(step);
        // The stamps come first, since I/O from while a reading was being taken outdates that reading.
        self.discount_unobserved_time(stamps, step);
        self.take_stamps(stamps, step);
        self.apply(event, step);
        if stamps.last_timed_match.is_some() {
            // Whether it counts depends on the job's work, which this event may have measured.
            self.take_stamps(stamps, step);
        }
        self.decide(step);
        // A round that had nobody to ask is over as soon as it begins.
        while self.conclude_round(step) {
            self.decide(step);
        }
        if self.facts.persisted.differs_much_from(&self.saved) {
            self.save(step);
        }
        voting::answer_questions(self.view().state(), &mut self.facts, step);
    }

    fn apply(&mut self, event: JobEvent, step: &mut Step) {
        let (facts, now) = (&mut self.facts, step.now);
        match event {
            JobEvent::Refresh => {}
            JobEvent::Pinged if facts.policy.count.contains(Source::Ping) => self.ping(now),
            JobEvent::Pinged => {}
            JobEvent::Paused { until } => self.pause(until, now),
            JobEvent::Resumed => self.resume(now),
            JobEvent::PolicyChanged(policy) => self.set_policy(*policy, step),
            JobEvent::WatchedAgain => facts.run_started = now,
            JobEvent::CommandEnded => {
                facts.persisted.command_ended = true;
                // The command's last silence is not its leftovers'.
                self.ping(now);
            }

            JobEvent::ProfileChanged(profile) => self.set_profile(profile, step),
            JobEvent::CgroupChanged { lost, present } => self.cgroup_changed(lost, present, step),
            JobEvent::ProcessJoined => facts.samples.want_one(),
            JobEvent::TargetsAdded => self.may_have_missed_progress(now),
            JobEvent::TargetsOverflowed => facts.target_overflows = true,
            JobEvent::Asked(question) => {
                facts.questions.push_back((question, now));
                facts.samples.want_one();
                step.request_node_check(now);
            }
            JobEvent::Ordered(order) => self.enforcement.take_order(order, facts, step),

            JobEvent::Sampled(sample) => self.take_sample(&sample, step),
            JobEvent::SampleStuck => {
                self.take_sample(&samples::stuck_sample(now), step);
                // A sample is called stuck only after seconds, so this wait is no passing call.
                self.facts.wait.confirm_if_seen();
            }
            JobEvent::PeersAnswered(votes) => {
                facts.members.take_votes(votes, facts.policy_id, step);
                self.conclude_round(step);
            }
            JobEvent::SchedulerAnswered(run) => {
                if let Some(correction) = facts.members.take_run(run, step) {
                    self.set_profile(correction, step);
                }
                self.conclude_round(step);
            }
            JobEvent::ActionsDone { any_ran, debugger_ran } => {
                if debugger_ran {
                    facts.samples.note_debugger(now);
                }
                self.enforcement.actions_done(any_ran, facts, now);
            }
            JobEvent::SignalPrepared { is_protected } => self.enforcement.signal_prepared(is_protected, facts, step),
            JobEvent::SignalSent => self.enforcement.start_grace(facts, now),
            JobEvent::EndPrepared(check) => self.enforcement.end_prepared(check, facts, step),
            JobEvent::Ended(result) => self.enforcement.ended(result, facts, step),
        }
    }

    // Deciding.

    fn decide(&mut self, step: &mut Step) {
        match self.facts.persisted.paused_until {
            Some(until) if step.now >= until => self.resume(step.now),
            Some(until) => step.again_by(until),
            None => {}
        }
        self.facts.may_have_missed_match = no_progress::may_have_missed_match(&self.facts, step.now);
        self.notices.tell(self.has_had_cgroup, &self.facts, step);
        self.enforcement.carry_out(&mut self.facts, step);
        self.notice_recovery(step);
        // A follower leaves silence to the lead. That it waits for storage is its own to report.
        let is_judged_here = !self.facts.is_excused() && (self.facts.role != Role::Follower || self.facts.is_blocked());
        if is_judged_here && !self.enforcement.has_verdict() {
            self.judge(step);
            notices::tell_of_repeats(self.enforcement.has_verdict(), &mut self.facts, step);
            notices::tell_of_idleness(self.enforcement.has_verdict(), &mut self.facts, step);
        }
        self.poll_for_fatal_lines(step);
        let state = self.view().state();
        if self.enforcement.note_announced(state) != state {
            step.emit(JobEffect::Entered(state));
        }
        self.sample_if_due(step);
    }

    /// Ends a warning, or a stall that was only reported.
    fn notice_recovery(&mut self, step: &mut Step) {
        if self.enforcement.acting_on().is_some() {
            return;
        }
        let has_progressed = self.facts.clock.take_recovery();
        let has_recovered = match self.enforcement.reported() {
            Some(verdict) if verdict.reason == Reason::Idle => idle::has_ended(verdict, &self.facts, step.now),
            _ => has_progressed,
        };
        if has_recovered {
            self.enforcement.end_report(&mut self.facts);
        }
        self.warnings.close_if_outdated(&self.facts);
        let was_in_doubt = matches!(self.enforcement.announced(), State::Questionable | State::Stalled);
        if has_recovered && was_in_doubt && self.view().state() == State::Running {
            self.enforcement.note_announced(State::Running);
            if !self.facts.persisted.command_ended {
                step.emit(JobEffect::Recovered);
            }
        }
    }

    /// Gives the warning or the verdict that is due, once fresh readings confirm it.
    fn judge(&mut self, step: &mut Step) {
        let (facts, now) = (&mut self.facts, step.now);
        let deadline = detectors::deadline(facts);
        if now >= deadline.at {
            if confirm::confirm(suspicion(deadline, deadline.at), facts, step) {
                self.enforcement.give_verdict(deadline, facts, step);
                self.warnings.close();
            }
            return;
        }
        step.again_by(deadline.at);

        // A step with a longer timeout on another node may have ended, and only asking shows that.
        let own = facts.policy.timeout;
        if facts.members.longest_timeout() > own && now >= facts.members.finished() + own {
            confirm::start_round(Some(own), false, facts, step);
        }

        let Some(warn_at) = self.warnings.due(deadline, facts) else { return };
        if now < warn_at {
            step.again_by(warn_at);
        } else if confirm::confirm(suspicion(deadline, warn_at), facts, step) {
            self.warnings.warn(deadline, self.enforcement.verdict_at(deadline, facts, step), facts, step);
        }
    }

    /// No node can bring a kill nearer by itself, so the lead has to ask.
    fn poll_for_fatal_lines(&mut self, step: &mut Step) {
        let (facts, has_verdict) = (&mut self.facts, self.enforcement.has_verdict());
        let may_get_verdict = !has_verdict || self.enforcement.reported().is_some();
        if facts.policy.fatal.is_some() && facts.fatal.pending().is_none() && may_get_verdict && !facts.is_excused() {
            let spacing = facts.policy.timeout / FATAL_POLLS_PER_TIMEOUT;
            let spacing = spacing.clamp(SHORTEST_FATAL_POLL_SPACING, LONGEST_FATAL_POLL_SPACING);
            confirm::poll_peers(spacing, has_verdict, facts, step);
        }
    }

    /// A job that makes progress is plainly running, so only silent ones cost a sample.
    fn sample_if_due(&mut self, step: &mut Step) {
        let Self { facts, enforcement, .. } = self;
        let is_close = facts.wait.is_unconfirmed() || enforcement.is_in_grace();
        let routine = step.node.sample_spacing.max(facts.samples.cost() * SAMPLE_COST_FACTOR);
        // The first sample after a rest finds the calls that the probes will miss, and the clock runs only from then.
        let has_rested = step.node.seeing_since.is_some_and(|since| facts.samples.started() < since);
        let spacing = if is_close || has_rested { CLOSE_SAMPLE_SPACING } else { routine };
        let spacing = spacing.min(facts.policy.timeout / SAMPLES_PER_TIMEOUT).max(SHORTEST_SAMPLE_SPACING);
        let quiet_since = match step.node.seeing_since {
            // The probes may rest while a job is empty or suspended, so then only samples can show that this has ended.
            _ if enforcement.is_in_grace() || facts.samples.presence() != Presence::Active => MonotonicTime::default(),
            Some(since) => since.max(facts.clock.last_progress()),
            None if enforcement.is_dormant(facts) => MonotonicTime::default(),
            None => step.now,
        };
        // A job that only repeats itself is sampled too, once it has done so for long enough to measure its work.
        let period = facts.work_period();
        let repeats_since = facts.activity.quiet_since() + period;
        // Only a sample tells which processes run an ignored script, and only a sample ends a measurement.
        let has_names = !facts.policy.ignore.is_empty() || !facts.policy.target.is_empty();
        let is_wanted_anyway = has_names || facts.samples.measures_work();
        let in_spite_of_io = if is_wanted_anyway { MonotonicTime::default() } else { facts.light_work_measured_from() };
        let with_io = repeats_since.min(in_spite_of_io.max(facts.samples.finished() + period));
        let with_io = step.node.seeing_since.map_or(MonotonicTime::NEVER, |since| since.max(with_io));
        // Work and waits are seen only from the sample that begins their measurement, so that one is not spaced out.
        let begins_measuring = facts.samples.started() < repeats_since && step.now >= repeats_since;
        let gap = if begins_measuring { SHORTEST_SAMPLE_SPACING } else { spacing };
        let due = (quiet_since + spacing).min(with_io).max(facts.samples.finished() + gap);
        let is_due = facts.samples.is_wanted() || step.now >= due;
        if is_due && !enforcement.is_running_actions() && !enforcement.is_ending() {
            let for_report = !enforcement.has_verdict() && step.now >= detectors::deadline(facts).at;
            confirm::take_sample(for_report, facts, step);
        }
        if is_close && !facts.samples.is_running() {
            step.again_by(due);
        }
    }

    fn save(&mut self, step: &mut Step) {
        self.saved = self.facts.persisted.clone();
        step.emit(JobEffect::Save);
    }

    // Time that does not count.

    fn restart_clock(&mut self, why: Restart, at: MonotonicTime) {
        self.enforcement.restart_clock(why, at, &mut self.facts);
    }

    fn watch_afresh(&mut self, why: Restart, at: MonotonicTime) {
        self.enforcement.watch_afresh(why, at, &mut self.facts);
    }

    fn discount_unobserved_time(&mut self, stamps: &Stamps, step: &Step) {
        let (node, timeout) = (step.node, self.facts.policy.timeout);
        self.facts.probes_detached = node.seeing_since.is_none();
        // The first output may have come while the probes were detached or blind.
        let trusted_since = node.seeing_since.unwrap_or_default().max(node.recovered_at);
        if trusted_since > self.trusted_since {
            self.trusted_since = trusted_since;
            if self.facts.awaits_output() {
                self.may_have_missed_progress(trusted_since);
            }
        }
        let mount_was_slow = node.slowest_mount.took > timeout / SLOW_MOUNTS_PER_TIMEOUT;
        let restarts = [
            (Restart::Excused, self.facts.is_excused().then_some(step.now)),
            (Restart::Resumed, stamps.resumed),
            (Restart::ProbesAttached, node.seeing_since),
            (Restart::Lapse, is_long_lapse(node.lapse, timeout).then_some(step.now)),
            (Restart::NodeRecovered, Some(node.recovered_at)),
            (Restart::SlowMount, mount_was_slow.then_some(node.slowest_mount.came)),
        ];
        for (why, at) in restarts {
            if let Some(at) = at {
                self.restart_clock(why, at);
            }
        }
    }

    fn may_have_missed_progress(&mut self, until: MonotonicTime) {
        self.restart_clock(Restart::MissedProgress, until);
        self.facts.samples.doubt_launch(until);
    }

    fn pause(&mut self, until: MonotonicTime, now: MonotonicTime) {
        self.facts.persisted.paused_until = Some(until);
        self.facts.fatal.settle(now);
        self.watch_afresh(Restart::Excused, now);
    }

    fn resume(&mut self, now: MonotonicTime) {
        if self.facts.is_paused() {
            self.facts.persisted.paused_until = None;
            self.facts.pause_ended = now;
            self.facts.fatal.settle(now);
            self.restart_clock(Restart::Excused, now);
        }
    }

    // Progress on this node.

    fn take_stamps(&mut self, stamps: &Stamps, step: &mut Step) {
        let facts = &mut self.facts;
        facts.persisted.launched |= stamps.has_output;
        facts.persisted.target_seen |= stamps.target_seen;
        let seen = facts.activity.here();
        facts.activity.take_stamps(stamps);
        if let Some(at) = stamps.last_progress.filter(|&at| at > seen.io && at > facts.clock.last_stamp()) {
            self.note_repeat(at);
        }
        if let Some(at) = stamps.last_new.filter(|&at| at > seen.new_io) {
            self.note_new_io(at);
        }
        if let Some(at) = stamps.last_bulk {
            self.note_bulk_io(at);
        }
        if let Some((first, last)) =
            progress_in(stamps, &self.facts).filter(|&(_, last)| last > self.facts.clock.last_stamp())
        {
            self.facts.clock.set_last_stamp(last);
            self.facts.persisted.pattern_matched |= self.facts.counting() == Counting::Matches;
            self.set_presence(Presence::Active, last, step);
            self.end_gap(first, last);
            self.progress(last);
        }
        if let Some(at) = stamps.last_fatal {
            self.take_fatal_line(at, true);
        }
    }

    fn ping(&mut self, now: MonotonicTime) {
        self.facts.persisted.launched = true;
        self.note_new_io(now);
        self.note_bulk_io(now);
        self.end_gap(now, now);
        self.progress(now);
    }

    fn note_repeat(&mut self, at: MonotonicTime) {
        if self.facts.counting() == Counting::NewIo {
            self.enforcement.note_repeat(at, &mut self.facts);
        }
    }

    fn note_bulk_io(&mut self, at: MonotonicTime) {
        let Facts { idleness, persisted, policy, .. } = &mut self.facts;
        idleness.note_bulk_io(at, persisted.first_process.is_some_and(|started| at > started + policy.timeout));
    }

    fn note_new_io(&mut self, at: MonotonicTime) {
        // What ends a whole timeout without new I/O is no trickle yet.
        if at > self.facts.activity.anywhere().new_io + self.facts.timeout_on_any_node() {
            self.facts.idleness.interrupt();
        }
        self.facts.activity.note_new_io(at);
        if self.facts.counting() != Counting::Matches {
            self.facts.activity.measure_afresh(at);
        }
    }

    fn progress(&mut self, at: MonotonicTime) {
        let facts = &mut self.facts;
        if facts.wait.end() {
            facts.clock.restart_launch(at);
        }
        facts.clock.progress(at);
        if facts.counting() == Counting::Matches {
            facts.activity.measure_afresh(at);
        }
        self.enforcement.note_progress(at, facts);
    }

    fn take_fatal_line(&mut self, at: MonotonicTime, is_here: bool) {
        let facts = &mut self.facts;
        if facts.policy.fatal.is_some() && facts.fatal.is_news(at, facts.is_paused()) {
            facts.fatal.take(at, is_here, facts.role != Role::Follower);
        }
    }

    // Samples.

    fn take_sample(&mut self, sample: &Sample, step: &mut Step) {
        let (facts, now) = (&self.facts, step.now);
        let previous_sample = facts.samples.started();
        let is_running_actions = self.enforcement.is_running_actions();
        let has_progressed = facts.counting() != Counting::Matches
            && facts.samples.shows_mapped_io_since(facts.clock.last_stamp(), sample);
        // Repeats may be progress, but they do not make these pages old.
        if facts.samples.shows_mapped_io_since(facts.activity.new_stamp(), sample) && !is_running_actions {
            self.note_new_io(now);
        }
        if self.facts.samples.shows_mapped_io_since(MonotonicTime::default(), sample) && !is_running_actions {
            self.note_bulk_io(now);
        }
        let facts = &mut self.facts;
        facts.persisted.launched |= facts.samples.record(sample, now);
        facts.persisted.target_seen |= sample.target_seen.is_true();
        facts.persisted.delegates |=
            facts.profile.tasks_escape && sample.launchers.known().is_some_and(|it| it.task_launcher);
        self.take_work(sample, now);
        if sample.missed_open_call.is_true() {
            self.restart_clock(Restart::MissedProgress, now);
            if self.facts.awaits_output() {
                self.facts.samples.doubt_launch(now);
            }
        }
        if let Some(since) = sample.wrote_since {
            self.take_writes(since, step);
        }
        // A newer stamp says more than the rest of the sample. And an action's debugger would pass for a suspension.
        if sample.started < self.facts.clock.last_stamp().max(self.facts.samples.actions_ended()) || is_running_actions
        {
            return;
        }

        // Processes that cannot be listed may well be there.
        let presence = sample.presence.known().copied().unwrap_or(Presence::Active);
        self.set_presence(presence, now, step);
        let wait = sample.storage_wait.known().copied().unwrap_or(StorageWait::None);
        if has_progressed {
            // The pages came at some time since the previous sample, so the next gap may have begun as early as that.
            self.end_gap(now, previous_sample);
            self.progress(now);
        } else if Safeguard::StorageWait.when(wait != StorageWait::None) && presence == Presence::Active {
            self.facts.wait.see(wait, now);
        } else {
            self.end_wait(now);
        }
    }

    /// While the probes rest, a write by a job that has made none in its silence is taken for its recovery.
    fn take_writes(&mut self, since: MonotonicTime, step: &Step) {
        let facts = &mut self.facts;
        if since < facts.activity.here().io.max(facts.clock.last_stamp()) {
            return;
        }
        if step.node.seeing_since.is_some_and(|attached| attached <= since) {
            facts.activity.note_uncounted_write(step.now);
        } else if self.enforcement.is_dormant(facts) && !facts.activity.writes_without_progress() {
            self.note_new_io(step.now);
            self.end_gap(step.now, since);
            self.progress(step.now);
        }
    }

    fn take_work(&mut self, sample: &Sample, now: MonotonicTime) {
        let measures_gaps = self.measures_gaps();
        let facts = &mut self.facts;
        let is_silent = facts.is_quiet(sample.started);
        if sample.why_unknown().is_some() || sample.storage_wait != Reading::Known(StorageWait::None) {
            facts.idleness.interrupt();
        } else if sample.started >= facts.idleness.light_since() {
            facts.idleness.note_work(sample.work.as_ref(), is_silent, facts.policy.timeout, now);
        }
        if sample.started >= facts.activity.quiet_since() {
            let work = sample.work.clone().filter(|_| is_silent || sample.presence == Reading::Known(Presence::Empty));
            facts.activity.note_work(work, now);
            if facts.activity.is_measured() && measures_gaps {
                facts.gaps.work(facts.activity.is_busy(), facts.work_period(), &mut facts.persisted.totals, now);
            }
        }
    }

    /// The end of a wait restarts the clock. If the waiting process's I/O is not progress, the clock only skips the
    /// length of the wait: otherwise a helper beside a hung target could keep the job alive for ever.
    fn end_wait(&mut self, now: MonotonicTime) {
        // I/O during the actions ends the wait but not the report, so the report has to end here.
        let was_reported = self.enforcement.reported().is_some_and(|it| it.reason == Reason::BlockedInStorage);
        if self.facts.wait.end() || was_reported {
            if self.facts.wait.is_counted() || self.enforcement.has_verdict() {
                self.watch_afresh(Restart::Unblocked, now);
            } else {
                self.facts.clock.skip(self.facts.wait.last_clear(), now);
            }
        }
        self.facts.wait.see_none(now);
    }

    fn set_presence(&mut self, presence: Presence, at: MonotonicTime, step: &mut Step) {
        let facts = &mut self.facts;
        if presence == facts.samples.presence() {
            return;
        }
        if !facts.has_processes() {
            facts.run_started = at;
        }
        if presence != Presence::Empty {
            facts.persisted.first_process.get_or_insert(at);
        }
        facts.samples.set_presence(presence);
        self.enforcement.presence_changed(at, facts, step);
    }

    // The other nodes.

    /// Returns whether there was a finished round to conclude.
    fn conclude_round(&mut self, step: &mut Step) -> bool {
        let facts = &mut self.facts;
        let Some((finding, started)) = facts.members.conclude(facts.policy_id, facts.policy.scope, step) else {
            return false;
        };
        self.take_finding(finding, started, step.node, step.now);
        true
    }

    fn take_finding(&mut self, finding: Finding, started: MonotonicTime, node: &NodeView, now: MonotonicTime) {
        let restraint_from_others = |facts: &Facts| restraints::from(&[restraints::Source::Members], facts, node);
        // While the scheduler was down, the job may have been waiting for it too.
        let scheduler_was_down = restraint_from_others(&self.facts) == Some(Restraint::Unknown(Unknown::Scheduler));
        let had_processes = self.facts.members.had_processes();
        self.facts.members.keep(&finding, started, now);
        match finding {
            Finding::Unanswered => return,
            Finding::Excused => return self.restart_clock(Restart::Excused, now),
            Finding::Heard(others) => self.take_vote(&others.vote, started, now),
        }

        let was_held_by_others =
            self.enforcement.reported().is_some_and(|it| it.restraint == Some(Restraint::NodeRestrained));
        if (was_held_by_others || scheduler_was_down) && restraint_from_others(&self.facts).is_none() {
            self.watch_afresh(Restart::DoubtEnded, now);
        }
        // With no process here, silence counts only between two rounds that both found processes elsewhere.
        let was_running = self.facts.has_processes() || (had_processes && self.facts.members.had_processes());
        if !was_running {
            self.watch_afresh(Restart::Excused, now);
        }
    }

    /// The others voted during the round, so their times are late by up to its length, and never early.
    fn take_vote(&mut self, others: &Vote, round_started: MonotonicTime, now: MonotonicTime) {
        let (facts, delay) = (&mut self.facts, now.since(round_started));
        facts.persisted.launched |= others.launched;
        facts.persisted.target_seen |= others.target_seen;
        facts.persisted.pattern_matched |= others.pattern_matched && facts.policy.progress.is_some();

        let their_progress = now - others.since_progress;
        if their_progress > facts.clock.silent_since() + delay {
            facts.clock.note_recovery();
            // A node's silence also starts again when its daemon does, which ends no gap.
            let limit = others.since_progress.saturating_add(SAME_MOMENT).as_secs_f64();
            if facts.members.silences().iter().any(|node| node.last_io_seconds_ago.is_some_and(|ago| ago <= limit)) {
                self.end_gap(their_progress, their_progress);
            }
            self.enforcement.reprieve(Restraint::Recovered, now);
        }
        self.facts.clock.progress_elsewhere(their_progress);
        if let Some(verdict) = self.enforcement.acting_on()
            && Detector::of(verdict.reason).is_about_timeout
            && (others.timeout > verdict.limit || others.since_progress < verdict.limit)
        {
            self.enforcement.reprieve(Restraint::ClockRestarted, now);
        }

        self.facts.activity.take_vote(others, delay, now);
        self.facts.idleness.take_vote(others, now);
        let verdict = self.enforcement.acting_on().or(self.enforcement.reported());
        if verdict.is_some_and(|verdict| others.since_io < verdict.limit) {
            self.note_repeat(self.facts.activity.elsewhere().io);
        }

        if let Some(since) = others.since_fatal_line {
            // Dated early, so that a line that has been dealt with never passes for a later one.
            self.take_fatal_line(round_started - since, false);
        }
        let is_for_fatal_line = self.enforcement.acting_on().is_some_and(|it| it.reason == Reason::FatalOutput);
        if self.facts.fatal.take_pause_elsewhere(now - others.since_pause) && is_for_fatal_line {
            self.enforcement.reprieve(Restraint::ClockRestarted, now);
        }
    }

    // Changes to the job.

    fn set_policy(&mut self, policy: Policy, step: &mut Step) {
        if policy == self.facts.policy {
            return;
        }
        self.set_role(self.facts.profile.role(policy.scope, step.node.can_ask_peers), step);
        let facts = &mut self.facts;
        facts.policy_id = PolicyId::of(&policy);
        let old = std::mem::replace(&mut facts.policy, policy);
        if facts.policy.target != old.target {
            facts.persisted.target_seen = false;
            facts.target_overflows = false;
        }
        if facts.policy.progress != old.progress {
            facts.persisted.pattern_matched = false;
        }
        if facts.policy.on_idle != old.on_idle {
            facts.idleness.forget_telling();
        }
        if facts.policy.fatal != old.fatal {
            facts.fatal = FatalLines::heeded_after(step.now);
        }
        facts.clock.begin_new_silence();
        if crate::policy::outdates_silence(&old, &facts.policy) && Restart::PolicyChanged.is_heeded() {
            facts.samples.doubt_launch(step.now);
            self.restart_clock(Restart::PolicyChanged, step.now);
        }
        if self.view().state() == State::Stalled {
            self.watch_afresh(Restart::VerdictDropped, step.now);
        }
        self.store_and_observe(step);
    }

    fn set_profile(&mut self, profile: Profile, step: &mut Step) {
        self.set_role(profile.role(self.facts.policy.scope, step.node.can_ask_peers), step);
        let (old, new) = (self.facts.profile.placement, profile.placement);
        if new.and_then(|it| it.node_count) < old.and_then(|it| it.node_count) {
            self.restart_clock(Restart::RoleChanged, step.now);
        }
        if new.map(|it| it.membership) != old.map(|it| it.membership) {
            self.restart_clock(Restart::NodesReplaced, step.now);
        }
        self.facts.profile = profile;
        self.save(step);
    }

    fn set_role(&mut self, role: Role, step: &mut Step) {
        if role == self.facts.role {
            return;
        }
        self.facts.role = role;
        self.facts.members.forget_others();
        if matches!(role, Role::Lead | Role::Scheduled | Role::Follower) {
            step.emit(JobEffect::SharePolicy(None));
        }
        self.enforcement.reprieve(Restraint::ClockRestarted, step.now);
        if role != Role::Follower {
            self.restart_clock(Restart::RoleChanged, step.now);
        }
    }

    pub fn set_step_allowance(&mut self, allowance: Duration, now: MonotonicTime) {
        let before = self.facts.timeout();
        self.facts.step_allowance = allowance;
        if self.facts.timeout() != before {
            self.restart_clock(Restart::StepChanged, now);
        }
    }

    fn cgroup_changed(&mut self, lost: bool, present: bool, step: &mut Step) {
        // The verdict was on the program that has gone, and not on one that takes over its cgroup's name.
        if lost && self.facts.profile.cgroup == CgroupLifetime::Reused && !self.enforcement.is_ending() {
            self.enforcement.drop_verdict(&mut self.facts, step.now);
            self.set_presence(Presence::Empty, step.now, step);
            self.facts.clock.set_last_stamp(step.now);
            self.enforcement.expect_new_program(&mut self.facts, step);
        }
        self.has_cgroup = present;
        self.has_had_cgroup |= present;
        self.may_have_missed_progress(step.now);
        self.store_and_observe(step);
    }

    /// The job is new, or has a new policy or cgroup.
    fn store_and_observe(&mut self, step: &mut Step) {
        self.save(step);
        step.wake_probes();
        step.again_by(step.now + scan_spacing(self.facts.policy.timeout));
    }

    // Its gaps, which bear on no verdict.

    /// Comes before anything else changes, since it is about the time since the last event.
    fn advance_gaps(&mut self, step: &Step) {
        let counts = self.measures_gaps() && step.node.outage.is_none() && step.node.probe_problem.is_none();
        let facts = &mut self.facts;
        if counts && facts.probes_detached {
            facts.gaps.note_rest(&mut facts.persisted.totals, step.now);
        }
        facts.gaps.advance(!counts, &mut facts.persisted.totals, step.now);
        if counts && facts.has_processes() {
            facts.gaps.note_activity(facts.activity_anywhere(step.now));
        }
    }

    fn measures_gaps(&self) -> bool {
        !self.facts.has_excuse() && !self.facts.is_blocked() && !self.is_ending_or_over()
    }

    fn is_ending_or_over(&self) -> bool {
        self.enforcement.state() == Some(State::Killing) || self.facts.persisted.command_ended
    }

    /// A checkpoint in the grace time is no recovery, and nor is the I/O that a report's actions provoke.
    fn end_gap(&mut self, at: MonotonicTime, next_begins: MonotonicTime) {
        let is_report = self.enforcement.acting_on().is_some_and(|verdict| verdict.outcome == Outcome::Report);
        let is_provoked = is_report && self.enforcement.is_running_actions();
        if !is_provoked && !self.is_ending_or_over() {
            self.facts.gaps.progress(at, next_begins, &mut self.facts.persisted.totals);
        }
    }
}

/// For a warning, `due` is before the deadline.
fn suspicion(deadline: Deadline, due: MonotonicTime) -> Suspicion {
    let silence = due.since(deadline.start).min(deadline.limit);
    Suspicion { reason: deadline.reason, due, silence, is_final: due == deadline.at }
}

/// The first and the last progress that the stamps show, by what the policy counts.
fn progress_in(stamps: &Stamps, facts: &Facts) -> Option<(MonotonicTime, MonotonicTime)> {
    match facts.counting() {
        Counting::AnyIo => stamps.last_progress.map(|last| (stamps.first_progress.unwrap_or(last), last)),
        Counting::NewIo => stamps.last_new.map(|last| (last, last)),
        Counting::Matches => {
            // In a job that works, `Time = 0.5 s` is a step counter. In one that does not, it is a clock.
            let is_overdue = facts.samples.finished() >= facts.clock.silent_since() + facts.policy.timeout;
            let is_working = facts.activity.is_busy() && (facts.activity.is_measured() || is_overdue);
            stamps.last_match.max(stamps.last_timed_match.filter(|_| is_working)).map(|last| (last, last))
        }
    }
}
