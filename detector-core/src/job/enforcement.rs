//! From a verdict to the kill: the actions, the first signal, the grace time, the last check and SIGKILL. Only this
//! changes a job's phase, and only this lets a lead's order through.

use std::time::Duration;

use detector_client::policy::{Outcome, Scope};
use detector_client::protocol::{Reason, State};

use super::clock::{Restart, SilenceId};
use super::confirm::{self, Suspicion};
use super::detectors::{self, Deadline, Detector, idle};
use super::facts::Facts;
use super::gaps::Gaps;
use super::restraints::{self, ANY, BRAKES, LASTING, Source};
use super::step::Step;
use crate::mutation::Safeguard;
use crate::node::TOLERATED_LAPSE;
use crate::{
    EndCheck, EndResult, JobEffect, LeadOrder, MonotonicTime, NodeView, OrderedAction, Presence, Restraint, Role,
    Unknown, Verdict,
};

/// When no action ran, the readings behind the verdict serve for the signal too if they are this recent.
const STILL_FRESH: Duration = Duration::from_millis(100);

#[derive(Clone, Debug)]
pub struct Enforcement {
    phase: Phase,
    /// The state that the daemon was last told of.
    announced: State,
    /// For each reason, whether its verdict would have ended the job at the last step.
    was_lethal: Option<[bool; Reason::ALL.len()]>,
    /// The silence in which a verdict has spared the job for its work. That is reported only once.
    spared_in: Option<SilenceId>,
    /// When a kill was withdrawn after its actions had run, unless the job has clearly recovered since.
    withdrawn_after_actions: Option<MonotonicTime>,
    requeue_has_failed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Watching,
    /// There is a verdict. The actions run, the owner is told, and then it is confirmed once more.
    Acting(Acting),
    /// The verdict was only a report. The job stays `stalled` until it makes progress or its restraint ends.
    Reported(Verdict),
    /// The first signal is on its way or has been sent. `until` is `NEVER` while it is on its way.
    Grace {
        verdict: Verdict,
        until: MonotonicTime,
    },
    /// The last check before the kill is being made.
    LastCheck {
        verdict: Verdict,
        after_grace: bool,
    },
    Killing(Verdict),
    KillingForLead,
    Killed {
        at: MonotonicTime,
    },
    Unkillable,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Acting {
    verdict: Verdict,
    /// When the actions had finished and the owner had been told.
    done: Option<MonotonicTime>,
    any_action_ran: bool,
    /// Why the kill will be withdrawn when they have.
    reprieve: Option<Restraint>,
}

impl Enforcement {
    pub const fn new() -> Self {
        Self {
            phase: Phase::Watching,
            announced: State::Pending,
            was_lethal: None,
            spared_in: None,
            withdrawn_after_actions: None,
            requeue_has_failed: false,
        }
    }

    // How far the job is.

    /// `None` while the job has no verdict.
    pub fn state(&self) -> Option<State> {
        match self.phase {
            Phase::Watching => None,
            Phase::Acting(_) | Phase::Reported(_) => Some(State::Stalled),
            Phase::Grace { .. } | Phase::LastCheck { .. } | Phase::Killing(_) | Phase::KillingForLead => {
                Some(State::Killing)
            }
            Phase::Killed { .. } => Some(State::Killed),
            Phase::Unkillable => Some(State::Unkillable),
        }
    }

    pub fn has_verdict(&self) -> bool {
        self.phase != Phase::Watching
    }

    /// The verdict whose actions are running, or that awaits its second confirmation.
    pub fn acting_on(&self) -> Option<Verdict> {
        if let Phase::Acting(acting) = self.phase { Some(acting.verdict) } else { None }
    }

    pub fn reported(&self) -> Option<Verdict> {
        if let Phase::Reported(verdict) = self.phase { Some(verdict) } else { None }
    }

    /// Its silence has been reported, and it cannot be killed until something changes that shows without the probes.
    /// So they may rest. Transfers and waits are seen by the probes, which is why only computing counts here.
    pub fn is_dormant(&self, facts: &Facts) -> bool {
        let Some(verdict) = self.reported().filter(|it| it.reason == Reason::NoIo) else { return false };
        match verdict.restraint {
            _ if facts.is_blocked() => false,
            Some(Restraint::Busy) => facts.activity.is_computing(),
            Some(Restraint::Policy | Restraint::DryRun | Restraint::Disarmed | Restraint::PartOfJob) => true,
            _ => false,
        }
    }

    pub fn is_running_actions(&self) -> bool {
        matches!(self.phase, Phase::Acting(Acting { done: None, .. }))
    }

    pub fn is_in_grace(&self) -> bool {
        matches!(self.phase, Phase::Grace { .. })
    }

    /// From the end of the grace time until the kill has reported back.
    pub fn is_ending(&self) -> bool {
        matches!(self.phase, Phase::LastCheck { .. } | Phase::Killing(_) | Phase::KillingForLead)
    }

    /// From its signal until the scheduler is told. A job that exits ends its grace, and its epilog can then come before
    /// the scheduler's answer.
    pub fn awaits_requeue(&self, facts: &Facts, node: &NodeView) -> bool {
        let verdict = match self.phase {
            Phase::Grace { verdict, .. } => verdict,
            Phase::LastCheck { verdict, after_grace: true } if restraints::from(BRAKES, facts, node).is_none() => {
                verdict
            }
            _ => return false,
        };
        verdict.outcome == Outcome::Requeue
    }

    /// Why the job would be killed even if its policy is to requeue it. `scheduler` is the name to call that by.
    pub fn requeue_obstacle(&self, facts: &Facts, scheduler: &str) -> Option<String> {
        let failure = self.requeue_has_failed.then(|| format!("{scheduler} has failed to requeue it"));
        facts.members.run()?.requeue_obstacle.clone().or(failure)
    }

    pub fn announced(&self) -> State {
        self.announced
    }

    /// Returns the state that was announced before.
    pub fn note_announced(&mut self, state: State) -> State {
        std::mem::replace(&mut self.announced, state)
    }

    // What calls off a verdict.

    /// Also calls off a kill whose first signal has not been sent.
    pub fn restart_clock(&mut self, why: Restart, at: MonotonicTime, facts: &mut Facts) {
        if !why.is_heeded() {
            return;
        }
        self.reprieve(Restraint::ClockRestarted, at);
        if self.has_verdict() {
            facts.clock.restart_later(at);
        } else {
            facts.clock.restart(at);
        }
    }

    /// Restarts the clock, and forgets a verdict that was only reported.
    pub fn watch_afresh(&mut self, why: Restart, at: MonotonicTime, facts: &mut Facts) {
        if self.reported().is_some() && why.is_heeded() {
            self.phase = Phase::Watching;
        }
        facts.idleness.forget_telling();
        self.restart_clock(why, at, facts);
    }

    /// Calls off a kill whose first signal has not been sent, if `at` is after its verdict. That takes effect when the
    /// actions have finished.
    pub fn reprieve(&mut self, why: Restraint, at: MonotonicTime) {
        if let Phase::Acting(acting) = &mut self.phase
            && at >= acting.verdict.given
            && (why != Restraint::Recovered || Detector::of(acting.verdict.reason).progress_withdraws)
        {
            acting.reprieve.get_or_insert(why);
        }
    }

    pub fn note_progress(&mut self, at: MonotonicTime, facts: &Facts) {
        self.reprieve(Restraint::Recovered, MonotonicTime::NEVER);
        let is_only_trickle = facts.policy.on_idle.outcome() != Outcome::Report && idle::start(facts).is_some();
        // I/O that an action provoked is over well within a timeout, so this is the job's own.
        if !is_only_trickle
            && self.withdrawn_after_actions.is_some_and(|withdrawn| at > withdrawn + facts.policy.timeout)
        {
            self.withdrawn_after_actions = None;
        }
    }

    /// For a job whose repeats are no progress. They still end a verdict for silence.
    pub fn note_repeat(&mut self, at: MonotonicTime, facts: &mut Facts) {
        let Some(verdict) = self.acting_on().or(self.reported()).filter(|it| it.reason == Reason::NoIo) else { return };
        if verdict.restraint.is_none() {
            self.reprieve(Restraint::Recovered, MonotonicTime::NEVER);
        } else {
            facts.clock.note_recovery();
            self.restart_clock(Restart::RepeatsBegan, at, facts);
        }
    }

    /// The job has made progress.
    pub fn end_report(&mut self, facts: &mut Facts) {
        if self.reported().is_some() {
            self.phase = Phase::Watching;
            Gaps::idleness_ended(&mut facts.persisted.totals);
            facts.clock.catch_up();
        }
    }

    /// Gives up the verdict that is being carried out. The job is judged anew.
    pub fn drop_verdict(&mut self, facts: &mut Facts, now: MonotonicTime) {
        if !matches!(self.phase, Phase::Killed { .. } | Phase::Unkillable) {
            self.phase = Phase::Watching;
        }
        self.restart_clock(Restart::VerdictDropped, now, facts);
    }

    pub fn presence_changed(&mut self, at: MonotonicTime, facts: &mut Facts, step: &mut Step) {
        match self.phase {
            // The cgroup is in use again, and must not go unwatched.
            Phase::Killed { at: killed } if at > killed => self.phase = Phase::Watching,
            Phase::Unkillable if !facts.has_processes() => {
                self.phase = Phase::Killed { at };
                self.expect_new_program(facts, step);
            }
            _ => {}
        }
        self.watch_afresh(Restart::Excused, at, facts);
    }

    /// What runs from now on is a new program: it gets its `startup`, and its `target` has to match again.
    pub fn expect_new_program(&mut self, facts: &mut Facts, step: &mut Step) {
        self.withdrawn_after_actions = None;
        facts.persisted.first_process = None;
        facts.persisted.target_seen = false;
        facts.persisted.pattern_matched = false;
        facts.fatal.settle(facts.clock.last_stamp());
        step.emit(JobEffect::ForgetTarget);
    }

    // The verdict.

    /// The verdict that the job would get now.
    pub fn verdict_at(&self, deadline: Deadline, facts: &Facts, step: &Step) -> Verdict {
        let restraint = restraints::for_verdict(deadline.reason, ANY, facts, step.node);
        Verdict {
            reason: deadline.reason,
            outcome: if restraint.is_some() { Outcome::Report } else { Detector::of(deadline.reason).outcome(facts) },
            activity: facts.activity_anywhere(step.now),
            restraint,
            kills_instead_of_requeue: false,
            given: step.now,
            silence: step.now.since(deadline.start),
            limit: deadline.limit,
            runs_actions: restraint.is_some() || self.withdrawn_after_actions.is_none(),
        }
    }

    pub fn give_verdict(&mut self, deadline: Deadline, facts: &mut Facts, step: &mut Step) {
        let mut verdict = self.verdict_at(deadline, facts, step);
        if verdict.restraint == Some(Restraint::Busy) && Detector::of(verdict.reason).is_about_timeout {
            if self.spared_in == Some(facts.clock.silence()) {
                self.phase = Phase::Reported(verdict);
                return;
            }
            self.spared_in = Some(facts.clock.silence());
        }
        // Settled here, so that the owner is told what will really happen.
        if verdict.outcome == Outcome::Requeue && self.requeue_obstacle(facts, "").is_some() {
            verdict.outcome = Outcome::Kill;
            verdict.kills_instead_of_requeue = true;
        }
        // These two are reported only once.
        match verdict.reason {
            Reason::FailedToStart if verdict.outcome == Outcome::Report => facts.persisted.launched = true,
            Reason::Repeating => facts.activity.note_told_of_repeats(),
            _ => {}
        }
        // No action runs for a command's leftovers, and the command's record leaves them out.
        let is_for_leftovers = facts.persisted.command_ended;
        let done = is_for_leftovers.then_some(step.now);
        self.phase = Phase::Acting(Acting { verdict, done, any_action_ran: false, reprieve: None });
        self.announced = State::Stalled;
        if is_for_leftovers {
            step.emit(JobEffect::LeftoversStalled(verdict));
            step.again_by(step.now);
        } else {
            let started = facts.persisted.first_process.unwrap_or(step.now);
            facts.gaps.verdict(verdict.record(started), &mut facts.persisted.totals);
            step.emit(JobEffect::Verdict(verdict));
        }
    }

    pub fn actions_done(&mut self, any_ran: bool, facts: &mut Facts, now: MonotonicTime) {
        let Phase::Acting(acting) = &mut self.phase else { return };
        acting.done = Some(now);
        acting.any_action_ran = any_ran;
        if !any_ran {
            return;
        }
        facts.samples.note_actions(now);
        // I/O that the actions provoked must not end a reported stall, or they would run again after each timeout.
        if acting.verdict.outcome == Outcome::Report {
            facts.clock.disregard_io_until(now);
            if acting.verdict.reason == Reason::Repeating {
                facts.activity.note_told_of_repeats();
            }
        }
    }

    /// Takes the verdict, if there is one, as far as it can go now.
    pub fn carry_out(&mut self, facts: &mut Facts, step: &mut Step) {
        self.restart_if_now_lethal(facts, step);
        let brake = || restraints::from(BRAKES, facts, step.node).filter(|_| Safeguard::LateBrake.is_on());
        match self.phase {
            Phase::Acting(Acting { verdict: Verdict { outcome: Outcome::Report, .. }, done: None, .. }) => {}
            Phase::Acting(Acting { verdict, .. }) if verdict.outcome == Outcome::Report => {
                self.report(verdict, facts, step.now)
            }
            Phase::Acting(acting) => {
                let has_lapsed = Safeguard::Lapse.when(step.node.lapse > TOLERATED_LAPSE);
                if let Some(restraint) = brake().or(has_lapsed.then_some(Restraint::DaemonLapsed)) {
                    self.stop_kill(acting.verdict, restraint, facts, step);
                } else if let Some(done) = acting.done {
                    self.begin_kill_if_confirmed(acting, done, facts, step);
                }
            }
            // After the first signal only a brake stops the kill.
            Phase::Grace { verdict, until } => match brake() {
                Some(brake) => self.stop_kill(verdict, brake, facts, step),
                None => self.wait_out_grace(verdict, until, facts, step),
            },
            Phase::Reported(verdict) => self.follow_up(verdict, facts, step),
            _ => {}
        }
    }

    fn restart_if_now_lethal(&mut self, facts: &mut Facts, step: &Step) {
        // The comparison is put off until the actions have finished, and not lost.
        if self.acting_on().is_some() {
            return;
        }
        // A fatal line has no clock to restart.
        let is_lethal = |reason| {
            reason != Reason::FatalOutput && restraints::for_verdict(reason, LASTING, facts, step.node).is_none()
        };
        let lethal = Reason::ALL.map(is_lethal);
        let before = self.was_lethal.replace(lethal).unwrap_or(lethal);
        if lethal.into_iter().zip(before).any(|(is, was)| is && !was) {
            self.watch_afresh(Restart::BecameLethal, step.now, facts);
        }
    }

    // A verdict that is only a report.

    fn report(&mut self, verdict: Verdict, facts: &mut Facts, now: MonotonicTime) {
        self.phase = Phase::Reported(verdict);
        if verdict.reason == Reason::Idle {
            facts.idleness.note_told(now);
        }
        // A line that has had its report brings no kill later. A job that goes on writing them gets one in each timeout.
        if verdict.reason == Reason::FatalOutput {
            facts.fatal.settle(now + facts.policy.timeout);
        }
    }

    /// Turns a kill into a report.
    fn stop_kill(&mut self, verdict: Verdict, restraint: Restraint, facts: &mut Facts, step: &mut Step) {
        self.report(Verdict { outcome: Outcome::Report, restraint: Some(restraint), ..verdict }, facts, step.now);
        step.emit(JobEffect::Withdrawn(restraint));
        // So that the restraint's end is noticed even if it comes before the next step.
        self.was_lethal = Some(Reason::ALL.map(|_| false));
        if restraint == Restraint::DaemonLapsed {
            self.watch_afresh(Restart::VerdictDropped, step.now, facts);
        }
    }

    /// A job that was only reported is judged anew once what held off its kill is over.
    fn follow_up(&mut self, verdict: Verdict, facts: &mut Facts, step: &mut Step) {
        if facts.fatal.pending().is_some() {
            return self.watch_afresh(Restart::VerdictDropped, facts.clock.last_restart(), facts);
        }
        let was_in_doubt = verdict.restraint.and_then(Restraint::unknown).is_some();
        if was_in_doubt && restraints::what_is_unknown(facts, step.node).is_none() {
            return self.watch_afresh(Restart::DoubtEnded, step.now, facts);
        }
        let was_spared_for_work = verdict.restraint == Some(Restraint::Busy) && !self.is_dormant(facts);
        if was_spared_for_work || matches!(verdict.reason, Reason::Repeating | Reason::Idle) {
            self.reopen_if_it_has_stopped(verdict, facts, step);
        }
        let spacing = facts.policy.timeout / 2;
        let awaited = restraints::from(&[Source::Members], facts, step.node).and_then(Restraint::unknown);
        let compares_policies = awaited == Some(Unknown::Policy) && facts.role == Role::Scheduled;
        if awaited == Some(Unknown::Scheduler) && step.now >= facts.members.scheduler_tried() + spacing {
            confirm::start_round(Some(Duration::ZERO), false, facts, step);
        } else if compares_policies && step.now >= facts.members.finished() + spacing {
            // Under `scope=lead`, only a round before a kill asks the other nodes.
            confirm::start_round(None, true, facts, step);
        } else {
            // Only the other nodes know whether the job has recovered there.
            confirm::poll_peers(spacing, self.has_verdict(), facts, step);
        }
    }

    /// A job that was spared for its work or its repeats is judged again when they have stopped for half a timeout.
    fn reopen_if_it_has_stopped(&mut self, verdict: Verdict, facts: &mut Facts, step: &Step) {
        facts.clock.catch_up();
        let next = detectors::deadline(facts);
        let was_for_this = next.reason == verdict.reason && verdict.restraint != Some(Restraint::Busy);
        let is_spared = Detector::of(next.reason).spares_for_work(facts)
            || restraints::for_verdict(next.reason, LASTING, facts, step.node).is_some();
        let has_stopped = match (verdict.reason, facts.role) {
            // A trickle can have gaps of nearly a timeout, and one on another node shows only in a round.
            (Reason::Idle, Role::Lead) => facts.members.others().is_some() && facts.members.started() >= next.at,
            (Reason::Idle, _) => step.now >= next.at,
            _ => step.now + next.limit / 2 >= next.at,
        };
        if has_stopped && !was_for_this && !is_spared {
            self.phase = Phase::Watching;
        }
    }

    // The kill.

    /// The actions have finished, at `done`. Until the first signal, any sign of life withdraws the kill.
    fn begin_kill_if_confirmed(&mut self, acting: Acting, done: MonotonicTime, facts: &mut Facts, step: &mut Step) {
        let verdict = acting.verdict;
        if let Some(why) = acting.reason_to_withdraw(facts) {
            return self.withdraw(acting, why, facts, step);
        }
        let is_fresh = facts.role == Role::Alone && !acting.any_action_ran && done.since(verdict.given) < STILL_FRESH;
        let suspicion = Suspicion { reason: verdict.reason, due: done, silence: Duration::ZERO, is_final: true };
        if Safeguard::SecondConfirmation.when(!is_fresh) && !confirm::confirm(suspicion, facts, step) {
            return;
        }
        if let Some(restraint) = restraints::for_verdict(verdict.reason, ANY, facts, step.node) {
            if restraint == Restraint::Busy {
                self.note_withdrawal(acting, step.now);
            }
            return self.stop_kill(verdict, restraint, facts, step);
        }
        if verdict.reason == Reason::Idle && idle::has_ended(verdict, facts, step.now) {
            return self.withdraw(acting, Restraint::Recovered, facts, step);
        }
        if has_worked_since(verdict, facts, step.now) {
            return self.withdraw(acting, Restraint::Busy, facts, step);
        }

        facts.persisted.launched |= verdict.reason == Reason::FailedToStart;
        self.announced = State::Killing;
        step.emit(JobEffect::Entered(State::Killing));
        if facts.policy.signal.is_some() {
            self.phase = Phase::Grace { verdict, until: MonotonicTime::NEVER };
            step.emit(JobEffect::PrepareSignal);
        } else {
            self.prepare_end(verdict, false, step);
        }
    }

    fn withdraw(&mut self, acting: Acting, why: Restraint, facts: &mut Facts, step: &mut Step) {
        self.note_withdrawal(acting, step.now);
        self.drop_verdict(facts, step.now);
        step.emit(JobEffect::Withdrawn(why));
    }

    /// An action may have provoked the I/O or the work that saved the job, so the next verdict runs none.
    fn note_withdrawal(&mut self, acting: Acting, now: MonotonicTime) {
        if acting.any_action_ran {
            self.withdrawn_after_actions.get_or_insert(now);
        }
    }

    pub fn signal_prepared(&mut self, is_protected: bool, facts: &Facts, step: &mut Step) {
        match (self.phase, facts.policy.signal) {
            (Phase::Grace { verdict, .. }, Some(signal)) if may_signal(is_protected) => {
                step.emit(JobEffect::Signal { signal, judged: verdict.given });
            }
            _ => self.start_grace(facts, step.now),
        }
    }

    /// The grace time starts only when the signal has been sent, which through a scheduler can take long.
    pub fn start_grace(&mut self, facts: &Facts, now: MonotonicTime) {
        if let Phase::Grace { until, .. } = &mut self.phase {
            *until = now + facts.policy.grace;
        }
    }

    /// The grace time is cut short only if the job has exited. A lead cannot tell that from its own node.
    fn wait_out_grace(&mut self, verdict: Verdict, until: MonotonicTime, facts: &mut Facts, step: &mut Step) {
        if !facts.has_processes() && facts.role != Role::Lead {
            self.prepare_end(verdict, true, step);
        } else if step.now < until {
            step.again_by(until);
        } else if !Safeguard::FreshNodeCheck.is_on() || confirm::use_node_check(until, facts, step) {
            self.prepare_end(verdict, true, step);
        }
    }

    fn prepare_end(&mut self, verdict: Verdict, after_grace: bool, step: &mut Step) {
        self.phase = Phase::LastCheck { verdict, after_grace };
        step.emit(JobEffect::PrepareEnd { outcome: verdict.outcome, after_grace });
    }

    pub fn end_prepared(&mut self, check: EndCheck, facts: &mut Facts, step: &mut Step) {
        let Phase::LastCheck { verdict, .. } = self.phase else { return };
        if !may_signal(check == EndCheck::Protected) {
            return self.finish_kill(true, facts, step);
        }
        if Safeguard::RunAfterGrace.when(check == EndCheck::SchedulerUnreachable) {
            return self.give_up_kill(verdict, Restraint::SchedulerFailed, facts, step);
        }
        // The scheduler may have taken minutes to answer.
        if let Some(brake) = restraints::from(BRAKES, facts, step.node).filter(|_| Safeguard::BrakeAfterGrace.is_on()) {
            return self.give_up_kill(verdict, brake, facts, step);
        }
        let through_scheduler = match check {
            EndCheck::LocalKillSuffices | EndCheck::Protected => false,
            // The cgroup is held open, so it is still the judged run's. The job's ID may mean a new run.
            EndCheck::RunIsOver => !Safeguard::RunAfterGrace.is_on(),
            EndCheck::RunIsLive | EndCheck::SchedulerUnreachable => true,
        };
        self.phase = Phase::Killing(verdict);
        step.emit(JobEffect::End { outcome: verdict.outcome, through_scheduler, judged: verdict.given });
    }

    pub fn ended(&mut self, result: EndResult, facts: &mut Facts, step: &mut Step) {
        match (self.phase, result) {
            (Phase::Killing(verdict), EndResult::SchedulerFailed) => {
                self.give_up_kill(verdict, Restraint::SchedulerFailed, facts, step);
            }
            (Phase::Killing(_) | Phase::KillingForLead, _) => {
                self.finish_kill(result == EndResult::Survivors, facts, step)
            }
            _ => {}
        }
    }

    fn give_up_kill(&mut self, verdict: Verdict, restraint: Restraint, facts: &mut Facts, step: &mut Step) {
        self.requeue_has_failed |= verdict.outcome == Outcome::Requeue && restraint == Restraint::SchedulerFailed;
        step.emit(JobEffect::Withdrawn(restraint));
        self.drop_verdict(facts, step.now);
    }

    fn finish_kill(&mut self, has_survivors: bool, facts: &mut Facts, step: &mut Step) {
        self.record_kill(facts);
        self.phase = if has_survivors { Phase::Unkillable } else { Phase::Killed { at: step.now } };
        facts.samples.set_presence(if has_survivors { Presence::Active } else { Presence::Empty });
        facts.wait.end();
        facts.clock.set_last_stamp(step.now);
        self.expect_new_program(facts, step);
    }

    pub fn record_kill(&self, facts: &mut Facts) {
        if !facts.persisted.command_ended {
            facts.gaps.killed(self.phase != Phase::KillingForLead, &mut facts.persisted.totals);
        }
    }

    // A lead's order.

    pub fn take_order(&mut self, order: LeadOrder, facts: &Facts, step: &mut Step) {
        if !facts.has_processes() {
            return step.emit(JobEffect::Decline(None));
        }
        if let Some(why) = objection_to(order, facts, step.node) {
            return step.emit(JobEffect::Decline(Some(why.into())));
        }
        if order.action == OrderedAction::Kill {
            self.phase = Phase::KillingForLead;
            self.announced = State::Killing;
        }
        step.emit(JobEffect::Obey(order.action));
    }
}

impl Acting {
    /// Whatever restarts the clock has left a reprieve.
    fn reason_to_withdraw(&self, facts: &Facts) -> Option<Restraint> {
        let why = match self.verdict.reason {
            _ if self.reprieve.is_some() => self.reprieve,
            Reason::FailedToStart if facts.persisted.launched => Some(Restraint::Recovered),
            Reason::BlockedInStorage | Reason::FatalOutput => None,
            _ => facts.is_blocked().then_some(Restraint::ClockRestarted),
        };
        why.filter(|_| Safeguard::Reprieve.is_on())
    }
}

/// It has worked since the verdict, or works now and `on-busy` asks for a requeue where the verdict kills.
fn has_worked_since(verdict: Verdict, facts: &Facts, now: MonotonicTime) -> bool {
    let detector = Detector::of(verdict.reason);
    let kills = verdict.outcome == Outcome::Kill && !verdict.kills_instead_of_requeue;
    now < detector.idle_long_enough_at(facts, verdict.limit) || (kills && detector.outcome(facts) != Outcome::Kill)
}

/// A cgroup that holds process 1 or the daemon gets no signal of any kind.
fn may_signal(is_protected: bool) -> bool {
    !Safeguard::ProtectedCgroup.when(is_protected)
}

/// The lead has begun to act, so only what stops a kill in its grace time stops this, and a policy that never kills.
fn objection_to(order: LeadOrder, facts: &Facts, node: &NodeView) -> Option<&'static str> {
    if !may_signal(order.is_protected) {
        return Some("its cgroup holds process 1 or the daemon");
    }
    if Safeguard::OrderForRun.when(facts.run_started > order.judged) {
        return Some("the processes or the daemon there have started since the job was judged");
    }
    // Under `scope=lead`, what this node cannot see had no part in the verdict.
    let brakes = if facts.policy.scope == Scope::Lead { &[Source::Operator] } else { BRAKES };
    let never_kills =
        Reason::ALL.iter().all(|&reason| Detector::of(reason).outcome_asked(&facts.policy) == Outcome::Report);
    let is_warning = matches!(order.action, OrderedAction::WarningSignal(_));
    let restraint = restraints::from(brakes, facts, node).or((never_kills && !is_warning).then_some(Restraint::Policy));
    restraint.filter(|_| Safeguard::OrderRestrained.is_on()).map(Restraint::explanation)
}
