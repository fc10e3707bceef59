//! Every condition that allows or holds off a kill, in the order in which a silent job meets them.
//!
//! 1. Progress restarts the clock. So does time that was not observed, or in which the job had an excuse.
//! 2. The clock must pass the deadline. Where work makes a difference, the job must not have worked for as long.
//! 3. Fresh readings must confirm that: of the node, of the other nodes and the scheduler, and of the processes.
//! 4. The other nodes and the scheduler must agree.
//! 5. Nothing may be unknown, and nothing else may restrain the verdict. Otherwise it is only a report.
//! 6. Until the first signal, any sign of life withdraws it.
//! 7. A last check comes before the kill.
//!
//! Part 8 is what this node tells a job's lead. `Safeguard::X.when(condition)` is just `condition`: the name lets the
//! simulation switch it off, to show that it would miss it.

use std::time::Duration;

use detector_client::policy::{Outcome, Policy, Scope, Source};
use detector_client::protocol::{Part, Reason};

use super::Job;
use super::activity::Counting;
use super::clocks::STAMP_SLACK;
use super::consultation::{Finding, Others, Round};
use super::phase::Acting;
use crate::EndCause;
use crate::mutation::Safeguard;
use crate::node::{TOLERATED_LAPSE, is_long_lapse};
use crate::{
    EndCheck, LeadOrder, MonotonicTime, NodeView, OrderedAction, Presence, Profile, Reading, Restraint, Role, Route,
    RunStatus, Sample, Stamps, StorageWait, Unknown, Verdict, Vote,
};

// 1. What restarts the clock

/// A mount that takes longer than this share of a job's timeout to answer may have caused its silence.
const SLOW_MOUNTS_PER_TIMEOUT: u32 = 4;

impl Job {
    /// Progress is a stamp, a ping, or this: I/O through a mapping, which makes no call for the probes to see.
    pub(super) fn has_mapped_since(&self, stamp: MonotonicTime, sample: &Sample) -> bool {
        // Pages that came before the last stamp are old news, and a debugger maps pages into the job that it inspects.
        let compares_with = self.samples.started;
        let is_new = compares_with >= stamp.max(self.history.debugger_left);
        Safeguard::MappedPages.when(sample.mapped_more.is_true() && is_new)
    }

    /// The job cannot be expected to do I/O now.
    pub(super) fn has_excuse(&self) -> bool {
        // A job on several nodes may well have no process on this one.
        let spans_nodes = matches!(self.role, Role::Lead | Role::Follower);
        Safeguard::Pause.when(self.persisted.paused_until.is_some())
            || Safeguard::Suspension.when(self.samples.presence == Presence::Suspended)
            || Safeguard::NoProcess.when(self.samples.presence == Presence::Empty && !spans_nodes)
    }

    /// The clock does not run now.
    pub(super) fn is_excused(&self) -> bool {
        self.has_excuse() || Safeguard::DetachedProbes.when(self.clocks.probes_detached)
    }

    /// Silence counts only from this time.
    pub(super) fn observed_since(&self, stamps: &Stamps, node: &NodeView, now: MonotonicTime) -> MonotonicTime {
        let mount_was_slow = node.slowest_mount.took > self.policy.timeout / SLOW_MOUNTS_PER_TIMEOUT;
        let restarts = [
            self.is_excused().then_some(now),
            stamps.resumed.filter(|_| Safeguard::Suspension.is_on()),
            node.seeing_since.filter(|_| Safeguard::DetachedProbes.is_on()),
            Safeguard::Lapse.when(is_long_lapse(node.lapse, self.policy.timeout)).then_some(now),
            Safeguard::NodeRecovery.is_on().then_some(node.recovered_at),
            Safeguard::SlowMount.when(mount_was_slow).then_some(node.slowest_mount.came),
        ];
        restarts.into_iter().flatten().max().unwrap_or_default()
    }

    /// Restart when a restraint ends, as on `arm`, or silence from the restrained time would kill at once. `lethal`
    /// says for each kind of verdict whether it would end the job.
    pub(super) fn has_become_lethal(was: [bool; 3], lethal: [bool; 3]) -> bool {
        Safeguard::RestraintEnd.when(lethal.into_iter().zip(was).any(|(is, was)| is && !was))
    }

    /// Restart if the new policy could bring a verdict sooner, or counts other I/O than the stamps show.
    pub(super) fn policy_restarts_clock(&self, new: &Policy) -> bool {
        let old = &self.policy;
        let counts_other_io = (new.count, &new.ignore, &new.target, new.default_ignore, new.scope)
            != (old.count, &old.ignore, &old.target, old.default_ignore, old.scope)
            || (new.on_repeat, &new.progress) != (old.on_repeat, &old.progress);
        let is_stricter = new.timeout < old.timeout
            || new.blocked_limit() < old.blocked_limit()
            || new.startup < old.startup
            || (old.busy_outcome() == Outcome::Report && new.busy_outcome() != Outcome::Report)
            || launch_limit(new) < launch_limit(old);
        Safeguard::PolicyChange.when(counts_other_io || is_stricter)
    }

    /// Restart when this node begins to decide, or decides by other nodes than before.
    pub(super) fn role_restarts_clock(new: Role) -> bool {
        Safeguard::RoleChange.when(new != Role::Follower)
    }

    /// Restart when the job gives up nodes, or has them replaced. They can no longer say when it last made progress there.
    pub(super) fn loses_nodes(&self, new: &Profile) -> bool {
        let node_count = |profile: &Profile| profile.placement?.node_count;
        let membership = |profile: &Profile| Some(profile.placement?.membership);
        Safeguard::RoleChange.when(node_count(new) < node_count(&self.profile))
            || Safeguard::Replacement.when(membership(new) != membership(&self.profile))
    }

    /// Restart when the probes have only just been told of the job's cgroup, or of a name that matches its target.
    pub(super) fn missed_progress_restarts_clock() -> bool {
        Safeguard::MissedProgress.is_on()
    }

    /// Restart when repeats end a reported silence. They have to last a whole timeout of their own.
    pub(super) fn end_of_silence_restarts_clock() -> bool {
        Safeguard::SilenceEnd.is_on()
    }

    /// Restart when a step that was allowed a longer silence begins or ends.
    pub(super) fn step_restarts_clock(&self, timeout_before: Duration) -> bool {
        Safeguard::StepEnd.when(self.timeout() != timeout_before)
    }
}

fn launch_limit(policy: &Policy) -> Duration {
    policy.launch_timeout.unwrap_or(Duration::MAX)
}

// 2. The deadline

const FATAL_RETRY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub(super) struct Deadline {
    pub reason: Reason,
    pub start: MonotonicTime,
    pub limit: Duration,
    pub at: MonotonicTime,
}

impl Job {
    /// A follower leaves silence to the lead. That it waits for storage is its own to report.
    pub(super) fn is_judged_here(&self) -> bool {
        !self.is_excused() && (self.role != Role::Follower || self.is_blocked())
    }

    /// A job that waits for storage gets `blocked-timeout` and `on-blocked` instead of `timeout` and `on-stall`.
    pub(super) fn storage_wait_in(sample: &Sample) -> StorageWait {
        sample.storage_wait.known().copied().filter(|_| Safeguard::StorageWait.is_on()).unwrap_or(StorageWait::None)
    }

    /// Stands in for a sample that does not return. Reading `/proc` takes locks that a task holds while it waits for
    /// storage, so this is taken for such a wait.
    pub(super) fn stuck_sample(now: MonotonicTime) -> Sample {
        let sample = Sample { presence: Reading::Known(Presence::Active), work: None, ..Sample::empty(now) };
        if !Safeguard::StuckSample.is_on() {
            return sample;
        }
        let why = "reading one of them in /proc does not return";
        let (presence, has_written) = (Reading::Unknown(why.into()), Reading::Unknown(why.into()));
        Sample { presence, has_written, storage_wait: Reading::Known(StorageWait::Counted), ..sample }
    }

    /// A step with a longer timeout is judged first, and its job only after that.
    pub fn timeout(&self) -> Duration {
        let own = self.policy.timeout;
        if Safeguard::StepTimeout.when(self.step_allowance >= own) { self.step_allowance + own } else { own }
    }

    pub(super) fn startup_ends(&self) -> Option<MonotonicTime> {
        Some(self.persisted.first_process? + self.policy.startup?).filter(|_| Safeguard::Startup.is_on())
    }

    pub(super) fn deadline(&self) -> Deadline {
        let earliest = self.startup_ends().unwrap_or_default();
        let slack = if Safeguard::StampSlack.is_on() { STAMP_SLACK } else { Duration::ZERO };
        let after = |reason, start, limit| Deadline { reason, start, limit, at: (start + limit + slack).max(earliest) };
        if let Some(line) = self.fatal.pending {
            // After an excuse, as from a node that is still blocked, the others are asked again, but not at once.
            let again = (self.clocks.last_restart > line)
                .then(|| self.clocks.last_restart + self.work_period().min(FATAL_RETRY));
            return Deadline {
                reason: Reason::FatalOutput,
                start: line,
                limit: Duration::ZERO,
                at: again.unwrap_or(line),
            };
        }
        if self.is_blocked() {
            let start = self.clocks.silence.max(self.samples.wait.first_seen);
            return after(Reason::BlockedInStorage, start, self.policy.blocked_limit());
        }
        // A step with a longer timeout may run on another node.
        let elsewhere = if Safeguard::PeerTimeout.is_on() { self.consultation.others_timeout } else { Duration::ZERO };
        let (reason, start, limit) = self.stall(self.timeout().max(elsewhere));
        let mut stall = after(reason, start, limit);
        stall.at = stall.at.max(self.idle_long_enough_at(reason, limit));
        let launch_limit = self.policy.launch_timeout.filter(|_| self.awaits_output());
        let launch = launch_limit.map(|limit| after(Reason::FailedToStart, self.clocks.launch, limit));
        launch.filter(|launch| launch.at <= stall.at).unwrap_or(stall)
    }

    /// Where work makes a difference, a job that has stopped working gets a whole `limit` from then.
    fn idle_long_enough_at(&self, reason: Reason, limit: Duration) -> MonotonicTime {
        let applies =
            Safeguard::RecentWork.when(is_about_timeout(reason) && self.goes_by_work(reason) && !self.is_busy());
        if applies { self.signs.anywhere().work + limit } else { MonotonicTime::default() }
    }

    /// What the job is suspected of, since when, and how long that is allowed.
    fn stall(&self, timeout: Duration) -> (Reason, MonotonicTime, Duration) {
        let (last, start) = (self.signs.anywhere(), self.clocks.silence);
        // One report of repeats is enough. The job can still get a verdict by falling silent.
        let only_reports = self.policy.repeat_outcome() == Outcome::Report;
        let is_open = !only_reports || !self.signs.told_of_repeats;
        // A job that repeats itself and works has no deadline.
        let idle_since = if Safeguard::Working.is_on() { start.max(last.work) } else { start };
        // Repeats from early in its startup say nothing of what it does when that ends.
        let idle_since = idle_since.max(self.startup_ends().unwrap_or_default() - timeout);
        match self.counting() {
            Counting::AnyIo => (Reason::NoIo, start, timeout),
            Counting::NewIo if is_open && Self::repeats(last.io, idle_since, timeout) => {
                (Reason::Repeating, idle_since, timeout)
            }
            Counting::NewIo => (Reason::NoIo, start.max(last.io), timeout),
            Counting::Matches => (Reason::NoProgress, start, self.time_for_match(timeout)),
        }
    }

    fn time_for_match(&self, timeout: Duration) -> Duration {
        self.policy.launch_timeout.filter(|_| !self.persisted.pattern_matched).unwrap_or_default().max(timeout)
    }

    /// A job whose last few calls before a hang were repeats is silent, and is not repeating.
    pub(super) fn repeats(last_io: MonotonicTime, last_new_io: MonotonicTime, timeout: Duration) -> bool {
        last_io >= last_new_io + timeout / 2
    }

    /// Whether it matters to a verdict for `reason` if the job is working.
    fn goes_by_work(&self, reason: Reason) -> bool {
        match reason {
            Reason::NoIo | Reason::NoProgress | Reason::FailedToStart => {
                self.policy.busy_outcome() != self.policy.on_stall
            }
            Reason::Repeating => true,
            Reason::BlockedInStorage | Reason::FatalOutput => false,
        }
    }

    /// It is working on some node, or may be.
    fn is_busy(&self) -> bool {
        let is_busy_elsewhere =
            self.consultation.others.as_ref().is_some_and(|others| others.vote.since_work.is_zero());
        Safeguard::Working.when(self.is_busy_here() || is_busy_elsewhere)
    }

    /// A line is too old if it came before a pause ended, before the watch began, or before the last report of one.
    pub(super) fn heeds_fatal_line(&self, at: MonotonicTime) -> bool {
        let is_old = self.persisted.paused_until.is_some() || at <= self.fatal.settled_until;
        self.policy.fatal.is_some() && !Safeguard::OldFatalLine.when(is_old) && Some(at) != self.fatal.last_taken
    }
}

/// Progress takes back no fatal line. Nor is it enough against a failure to start, which takes output.
pub(super) fn progress_withdraws(reason: Reason) -> bool {
    !matches!(reason, Reason::FailedToStart | Reason::FatalOutput)
}

/// Whether the verdict is for a whole `timeout` without progress, on all of the job's nodes.
pub(super) fn is_about_timeout(reason: Reason) -> bool {
    matches!(reason, Reason::NoIo | Reason::Repeating | Reason::NoProgress)
}

// 3. Fresh readings

/// If the scheduler takes longer than this to answer, the other nodes are asked again.
const VOTES_STAY_FRESH: Duration = Duration::from_secs(2);

/// Measuring work takes a period of quiet, one for the shares of the processor and one for the profile. Two are spare.
const PERIODS_TO_MEASURE: u32 = 5;

/// What is to be confirmed.
#[derive(Clone, Copy)]
pub(super) struct Suspicion {
    pub reason: Reason,
    /// Readings from before this time do not count.
    pub due: MonotonicTime,
    /// The silence that the other nodes must show too.
    pub silence: Duration,
    /// A verdict or a signal follows, and not only a warning.
    pub is_final: bool,
}

/// The next thing that a warning, a verdict or a signal is waiting for.
pub(super) enum Missing {
    /// A check of the probes and the mounts that begins at this time or later.
    NodeCheck(MonotonicTime),
    Consultation,
    Sample,
    /// More samples, to tell a wait for storage from a passing call.
    Sightings,
    /// More samples, to tell whether the job is working.
    Work,
}

impl Job {
    /// Readings from before `due` do not count. Each must also be newer than the one before it in this list, since
    /// that one may have taken minutes.
    pub(super) fn missing_reading(&self, suspicion: Suspicion, node: &NodeView) -> Option<Missing> {
        let Suspicion { reason, due, is_final, .. } = suspicion;
        let (consultation, (check_started, check_finished)) = (&self.consultation, self.node_check);
        let mut fresh_after = due;
        if self.must_consult(reason, node) {
            // A round that began for another purpose may have left the scheduler out.
            let lacks_run =
                consultation.skipped_scheduler && is_final && self.restraint_of_verdict(reason, node).is_none();
            if consultation.others.is_none()
                || Safeguard::FreshConsultation.when(consultation.started < due || lacks_run)
            {
                return Some(Missing::Consultation);
            }
            fresh_after = consultation.finished;
        }
        if Safeguard::FreshNodeCheck.when(check_started < fresh_after) {
            return Some(Missing::NodeCheck(fresh_after));
        }
        let doubts_launch =
            reason == Reason::FailedToStart && self.samples.launch_in_doubt.is_some() && self.samples.problem.is_none();
        if Safeguard::FreshSample.when(self.samples.started < fresh_after.max(check_finished) || doubts_launch) {
            return Some(Missing::Sample);
        }
        // If that takes too long, the job counts as working.
        let is_measuring =
            self.signs.work.is_none() && self.samples.finished < fresh_after + self.work_period() * PERIODS_TO_MEASURE;
        first_that_applies([
            (self.samples.wait.is_unconfirmed(), Missing::Sightings),
            (Safeguard::FreshWork.when(is_measuring && is_final && self.goes_by_work(reason)), Missing::Work),
        ])
    }

    fn must_consult(&self, reason: Reason, node: &NodeView) -> bool {
        // That this node waits for storage is worth reporting whatever the others do.
        let is_local_report = reason == Reason::BlockedInStorage && self.restraint(reason, node).is_some();
        matches!(self.role, Role::Scheduled | Role::Lead | Role::Isolated) && !is_local_report
    }

    pub(super) fn votes_are_stale(waited_for_scheduler: Duration) -> bool {
        Safeguard::FreshVotes.when(waited_for_scheduler > VOTES_STAY_FRESH)
    }
}

// 4. The other nodes and the scheduler

impl Job {
    /// A job whose run is over is dropped and never killed, since its ID may now mean another run. Returns the reason
    /// and the explanation for its last event.
    pub(super) fn reason_to_drop(run: &RunStatus) -> Option<(EndCause, &'static str)> {
        match *run {
            RunStatus::Over(why) => Some((EndCause::Stale, why)),
            RunStatus::Exempt(why) => Some((EndCause::Exempt, why)),
            _ => None,
        }
        .filter(|_| Safeguard::RunOver.is_on())
    }

    /// Adds up a round that `Consultation::record` has taken in.
    pub(super) fn finding(&self, round: &Round) -> Finding {
        let (consultation, vote) = (&self.consultation, Vote::combine(round.votes_cast()));
        let run = if let RunStatus::Live(run) = &round.run { Some(run) } else { None };

        // The round may have left out some of the job's nodes, and this one may not be the lead after all.
        if Safeguard::NodesInDoubt.when(run.is_some_and(|run| run.correction.is_some())) {
            return Finding::Unanswered;
        }
        if Safeguard::RunNotRunning.when(run.is_some_and(|run| !run.is_running)) || vote.is_excused {
            return Finding::Excused;
        }
        if Safeguard::NodesInDoubt.when(round.nodes_in_doubt && !matches!(round.run, RunStatus::Unknown(_)))
            || Safeguard::LostPeer.when(consultation.deserves_retry())
        {
            return Finding::Unanswered;
        }

        let stands_for_all = |first_component| first_component && self.policy.scope == Scope::Lead;
        let is_part =
            consultation.run.as_ref().is_some_and(|it| it.is_component && !stands_for_all(it.is_first_component));
        let has_other_policy = !consultation.other_policies.is_empty();
        let restraints = [
            (Safeguard::LostPeer.when(consultation.has_missing_vote()), Restraint::Unknown(Unknown::NodeLost)),
            (has_other_policy, Restraint::Unknown(Unknown::Policy)),
            (Safeguard::PeerUnknown.when(consultation.peer_problem.is_some()), Restraint::Unknown(Unknown::OtherNode)),
            (
                Safeguard::SchedulerUnknown.when(consultation.scheduler_problem.is_some()),
                Restraint::Unknown(Unknown::Scheduler),
            ),
            (Safeguard::Component.when(is_part), Restraint::PartOfJob),
            (Safeguard::PeerRestraint.when(vote.only_reports), Restraint::NodeRestrained),
        ];
        let one_has_no_process = round.votes_cast().any(|vote| !vote.has_processes);
        Finding::Heard(Box::new(Others { vote, one_has_no_process, restraint: first_that_applies(restraints) }))
    }
}

fn first_that_applies<T, const N: usize>(conditions: [(bool, T); N]) -> Option<T> {
    conditions.into_iter().find_map(|(applies, result)| applies.then_some(result))
}

// 5. What makes a verdict a report

impl Job {
    /// Why a verdict for `reason` would only be reported now. What is unknown comes first, since it casts doubt on the
    /// verdict itself.
    pub fn restraint_of_verdict(&self, reason: Reason, node: &NodeView) -> Option<Restraint> {
        (self.unknown(node).map(Restraint::Unknown))
            .or(self.restraint(reason, node))
            .or(self.is_spared_for_work(reason).then_some(Restraint::Busy))
            .or(self.consultation.restraint())
    }

    pub(super) fn is_spared_for_work(&self, reason: Reason) -> bool {
        self.goes_by_work(reason) && self.is_busy() && self.outcome(reason) == Outcome::Report
    }

    /// What the policy asks for, given what the job is doing.
    pub(super) fn outcome(&self, reason: Reason) -> Outcome {
        match reason {
            _ if !self.goes_by_work(reason) || !self.is_busy() => self.outcome_asked(reason),
            Reason::Repeating => Outcome::Report,
            _ => self.policy.busy_outcome(),
        }
    }

    /// What is unknown about the job, here or at the last consultation.
    pub fn unknown(&self, node: &NodeView) -> Option<Unknown> {
        let a_node_is_empty = self.consultation.others.as_ref().is_some_and(|others| others.one_has_no_process);
        let may_run_there = Safeguard::RemoteShell.when(self.samples.has_remote_shell && a_node_is_empty);
        self.unknown_here(node)
            .or(self.consultation.restraint().and_then(Restraint::unknown))
            .or(may_run_there.then_some(Unknown::RemoteProcesses))
            .or(self.signs.has_unread_text.then_some(Unknown::Output))
    }

    fn unknown_here(&self, node: &NodeView) -> Option<Unknown> {
        let is_incomplete = Safeguard::UnseenProcesses.when(self.samples.problem.is_some());
        self.unknown_of_node(node).or(is_incomplete.then_some(Unknown::Processes))
    }

    /// Text that went unread on any node may have matched `progress`. That casts no doubt on a fatal line.
    pub(super) fn may_have_missed_match(&self, now: MonotonicTime) -> bool {
        let unread = self.signs.anywhere().unread_text;
        let matters = self.counting() == Counting::Matches && self.fatal.pending.is_none();
        let limit = || self.time_for_match(self.timeout().max(self.consultation.others_timeout));
        let is_recent = || now < unread + limit() + self.work_period();
        Safeguard::UnreadText.when(matters && unread > MonotonicTime::default() && is_recent())
    }

    fn unknown_of_node(&self, node: &NodeView) -> Option<Unknown> {
        first_that_applies([
            // Any job can be waiting for a mount at second hand, through a pipe or a socket.
            (Safeguard::DownMount.when(node.outage.is_some()), Unknown::Mount),
            (Safeguard::BlindProbes.when(node.probe_problem.is_some()), Unknown::Probes),
            (Safeguard::UnseenRoute.when(self.unseen_routes(node).next().is_some()), Unknown::Route),
        ])
    }

    /// The routes that the probes miss and by which this job could make progress.
    pub(super) fn unseen_routes(&self, node: &NodeView) -> impl Iterator<Item = Route> {
        let counts = |source| self.policy.count.contains(source);
        node.unseen_routes.iter().copied().filter(move |route| match route {
            // These two have to be set up before they are used, and a sample shows that.
            Route::Aio => self.samples.async_io.aio,
            Route::IoUring => self.samples.async_io.io_uring,
            Route::Net => counts(Source::NetSend) || counts(Source::NetReceive),
            Route::Meta => counts(Source::Meta),
            Route::Listing => counts(Source::Read),
            Route::ReadWrite | Route::Copy | Route::Sync | Route::Mmap => true,
        })
    }

    /// The restraints that are known without a new sample or consultation.
    pub fn restraint(&self, reason: Reason, node: &NodeView) -> Option<Restraint> {
        if let Some(unknown) = self.unknown_of_node(node) {
            return Some(Restraint::Unknown(unknown));
        }
        if self.outcome_asked(reason) == Outcome::Report {
            return Some(Restraint::Policy);
        }
        let has_typo = !self.policy.target.is_empty() && !self.persisted.target_seen;
        // With a launch-timeout, the owner has said how long the first match may take.
        let is_unmatched = self.awaits_match() && self.policy.launch_timeout.is_none() && reason != Reason::FatalOutput;
        let runs_outside = self.persisted.delegates && self.policy.scope != Scope::Lead;
        let is_partial = match self.profile.part {
            Part::Whole => false,
            Part::First => self.policy.scope != Scope::Lead,
            Part::Other => true,
        };
        self.brake(node).or(first_that_applies([
            (Safeguard::TargetUnmatched.when(has_typo), Restraint::TargetUnmatched),
            (Safeguard::PatternUnmatched.when(is_unmatched), Restraint::PatternUnmatched),
            (Safeguard::TargetOverflow.when(self.samples.target_overflows), Restraint::TargetOverflows),
            (Safeguard::Isolated.when(matches!(self.role, Role::Isolated | Role::Follower)), Restraint::PartOfJob),
            (Safeguard::EscapedTasks.when(runs_outside), Restraint::PartOfJob),
            (Safeguard::PartialRun.when(is_partial), Restraint::PartOfJob),
        ]))
    }

    /// The restraints that hold off every kill on the node, even one that has begun.
    pub(super) fn brake(&self, node: &NodeView) -> Option<Restraint> {
        let by_operator = first_that_applies([
            (Safeguard::DryRun.when(node.dry_run), Restraint::DryRun),
            (Safeguard::Disarmed.when(node.disarmed), Restraint::Disarmed),
        ]);
        self.unknown_of_node(node).map(Restraint::Unknown).or(by_operator)
    }

    pub(super) fn outcome_asked(&self, reason: Reason) -> Outcome {
        let asked = match reason {
            Reason::BlockedInStorage => self.policy.on_blocked,
            Reason::Repeating => self.policy.repeat_outcome(),
            _ => self.policy.on_stall,
        };
        if asked == Outcome::Report && !Safeguard::ReportPolicy.is_on() { Outcome::Kill } else { asked }
    }
}

// 6. From the verdict to the first signal

/// When no action ran, the readings behind the verdict serve for the signal too if they are this recent.
const STILL_FRESH: Duration = Duration::from_millis(100);

impl Job {
    /// Why a kill is withdrawn now that its actions have finished. Whatever restarts the clock has left a reprieve.
    pub(super) fn reprieve_of(&self, acting: &Acting) -> Option<Restraint> {
        let has_launched = acting.verdict.reason == Reason::FailedToStart && self.persisted.launched;
        let is_now_blocked =
            !matches!(acting.verdict.reason, Reason::BlockedInStorage | Reason::FatalOutput) && self.is_blocked();
        let new =
            first_that_applies([(has_launched, Restraint::Recovered), (is_now_blocked, Restraint::ClockRestarted)]);
        acting.reprieve.or(new).filter(|_| Safeguard::Reprieve.is_on())
    }

    /// It has worked since the verdict, or works now and `on-busy` asks for a requeue where the verdict kills.
    pub(super) fn has_worked_since(&self, verdict: Verdict, now: MonotonicTime) -> bool {
        let kills = verdict.outcome == Outcome::Kill && !verdict.kills_instead_of_requeue;
        now < self.idle_long_enough_at(verdict.reason, verdict.limit)
            || (kills && self.outcome(verdict.reason) != Outcome::Kill)
    }

    /// Whether parts 3 to 5 are gone through again, with readings from after the actions.
    pub(super) fn needs_second_confirmation(&self, acting: &Acting, done: MonotonicTime) -> bool {
        let was_quick = self.role == Role::Alone && !acting.any_action_ran && done.since(acting.since) < STILL_FRESH;
        Safeguard::SecondConfirmation.when(!was_quick)
    }

    /// What stops a kill at once, even while the actions run. After the first signal nothing else does.
    pub(super) fn late_brake(&self, is_signalled: bool, node: &NodeView) -> Option<Restraint> {
        let lapsed = Safeguard::Lapse.when(!is_signalled && node.lapse > TOLERATED_LAPSE);
        self.brake(node).filter(|_| Safeguard::LateBrake.is_on()).or(lapsed.then_some(Restraint::DaemonLapsed))
    }
}

// 7. The last check

pub(super) enum LastWord {
    End {
        through_scheduler: bool,
    },
    Withdraw(Restraint),
    /// The job cannot be killed, and is `unkillable`.
    Refuse,
}

impl Job {
    /// The grace time is cut short only if the job has exited. A lead cannot tell that from its own node.
    pub(super) fn grace_is_over(&mut self, until: MonotonicTime, node: &NodeView, now: MonotonicTime) -> bool {
        let has_exited = !self.has_processes() && self.role != Role::Lead;
        has_exited || (now >= until && (!Safeguard::FreshNodeCheck.is_on() || self.use_node_check(until, node, now)))
    }

    /// A cgroup that holds process 1 or the daemon gets no signal of any kind.
    pub(super) fn may_signal(is_protected: bool) -> bool {
        !Safeguard::ProtectedCgroup.when(is_protected)
    }

    pub(super) fn last_word(&self, check: EndCheck, node: &NodeView) -> LastWord {
        // The scheduler may have taken minutes to answer.
        let brake = self.brake(node).filter(|_| Safeguard::BrakeAfterGrace.is_on());
        match (check, brake) {
            _ if !Self::may_signal(check == EndCheck::Protected) => LastWord::Refuse,
            (EndCheck::SchedulerUnreachable, _) if Safeguard::RunAfterGrace.is_on() => {
                LastWord::Withdraw(Restraint::SchedulerFailed)
            }
            (_, Some(brake)) => LastWord::Withdraw(brake),
            // The cgroup is held open, so it is still the judged run's. The job's ID may mean a new run.
            (EndCheck::RunIsOver, _) if Safeguard::RunAfterGrace.is_on() => LastWord::End { through_scheduler: false },
            (EndCheck::LocalKillSuffices | EndCheck::Protected, _) => LastWord::End { through_scheduler: false },
            _ => LastWord::End { through_scheduler: true },
        }
    }
}

// 8. This node's vote, when another node leads the job

impl Job {
    /// A vote needs a sample and a node check from after the question. Returns what is still missing.
    pub(super) fn missing_for_vote(&self, asked: MonotonicTime, node: &NodeView) -> Option<&'static str> {
        let missing = first_that_applies([
            (node.checked < asked, "a mount is slow to answer"),
            (self.samples.started < asked, "looking at the job's processes takes too long"),
        ]);
        missing.filter(|_| Safeguard::FreshAnswer.is_on())
    }

    pub(super) fn vote(&self, asked: MonotonicTime, node: &NodeView, now: MonotonicTime) -> Vote {
        let since = |at: MonotonicTime| now.since(at.max(self.clocks.last_restart));
        let ago = |at| if at == MonotonicTime::default() { Duration::MAX } else { now.since(at) };
        let vote = Vote {
            policy: Some(self.policy_id),
            state: Some(self.state()),
            last_io: None,
            activity: self.activity_here(now),
            since_io: since(self.clocks.silence.max(self.signs.here.io)),
            since_new_io: since(self.signs.here.new_io),
            since_progress: since(self.clocks.silence),
            since_work: if self.is_busy_here() { Duration::ZERO } else { since(self.signs.here.work) },
            since_unread_text: ago(self.signs.here.unread_text),
            since_fatal_line: self.fatal.last_taken.map(|at| now.since(at)),
            since_pause: if self.persisted.paused_until.is_some() {
                Duration::ZERO
            } else {
                ago(self.history.pause_ended)
            },
            pattern_matched: self.persisted.pattern_matched,
            timeout: self.timeout(),
            has_processes: self.has_processes(),
            is_excused: self.is_excused()
                || self.samples.wait.is_seen()
                || self.samples.is_being_prepared
                || self.startup_ends().is_some_and(|end| now < end),
            only_reports: self.brake(node).is_some() || Safeguard::TargetOverflow.when(self.samples.target_overflows),
            launched: self.persisted.launched,
            target_seen: self.persisted.target_seen,
            unknown: None,
        };
        match (self.unknown_here(node), self.missing_for_vote(asked, node)) {
            (Some(unknown), _) => vote.not_knowing(&self.explain(Restraint::Unknown(unknown), node)),
            (None, Some(missing)) => vote.not_knowing(missing),
            (None, None) => vote,
        }
    }

    pub(super) fn objection_to(&self, order: LeadOrder, node: &NodeView) -> Option<String> {
        if !Self::may_signal(order.is_protected) {
            return Some("its cgroup holds process 1 or the daemon".into());
        }
        if Safeguard::OrderForRun.when(self.persisted.run_started > Some(order.judged)) {
            return Some("the processes there have started since the job was judged".into());
        }
        let policy = &self.policy;
        let only_reports = [policy.on_stall, policy.on_blocked, policy.repeat_outcome()] == [Outcome::Report; 3];
        let by_policy = only_reports && !matches!(order.action, OrderedAction::WarningSignal(_));
        let restraint = match self.brake(node) {
            // What this node cannot see had no part in the verdict.
            Some(Restraint::Unknown(_)) if policy.scope == Scope::Lead => first_that_applies([
                (Safeguard::DryRun.when(node.dry_run), Restraint::DryRun),
                (Safeguard::Disarmed.when(node.disarmed), Restraint::Disarmed),
            ]),
            brake => brake,
        };
        let restraint =
            restraint.or(by_policy.then_some(Restraint::Policy)).filter(|_| Safeguard::OrderRestrained.is_on());
        Some(restraint?.explanation().into())
    }
}
