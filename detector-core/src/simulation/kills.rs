//! Carries out verdicts, and puts each step before the oracle.

use std::time::Duration;

use detector_client::policy::Outcome;
use detector_client::protocol::{Reason, State};

use super::cluster::{Cluster, Task};
use super::daemon::Work;
use super::facts::Kind;
use super::oracle::{self, Accusation, Audit, Harm};
use super::run::{Quirk, RunId};
use crate::{EndCheck, EndResult, JobEvent, JobId, MonotonicTime, Restraint, Unknown, Verdict};

#[derive(Clone, Copy)]
pub struct OpenVerdict {
    given: MonotonicTime,
    accusation: Accusation,
    runs_actions: bool,
    signalled: Option<MonotonicTime>,
}

impl Cluster {
    fn verdict(&mut self, node: usize, id: RunId) -> Option<&mut OpenVerdict> {
        self.daemons[node].watched.get_mut(&id)?.verdict.as_mut()
    }

    /// The open verdict, for a step that the core may order only if there is one.
    fn verdict_for(&mut self, step: &str, node: usize, id: RunId) -> Option<OpenVerdict> {
        let open = self.verdict(node, id).copied();
        self.enforce(id, Harm::WrongKill, open.map(drop).ok_or_else(|| format!("{step} without a verdict")));
        open
    }

    pub fn open_verdict(&mut self, node: usize, id: RunId, verdict: Verdict) {
        let (run, now) = (&mut self.runs[id], self.now);
        let accusation = Accusation { node, reason: verdict.reason, outcome: verdict.outcome, actions_ended: None };
        let runs_actions = verdict.runs_actions && !run.part(node).policy.action.is_empty();
        run.was_told_of_failed_start |= verdict.reason == Reason::FailedToStart;
        let (harm, ruling) = match verdict.restraint {
            Some(restraint) => (Harm::WrongReport, oracle::report_fits(run, node, verdict.reason, restraint, now)),
            None => (Harm::WrongVerdict, oracle::may_kill(run, accusation, now)),
        };
        run.last_verdict = now;
        run.unread_text_reported = verdict.restraint == Some(Restraint::Unknown(Unknown::Output));
        match (verdict.reason, verdict.restraint) {
            (Reason::Repeating, _) => run.told_of_repeats = now,
            (Reason::NoIo, Some(_)) if node == run.lead() => run.silence_reported = now,
            (Reason::FatalOutput, Some(_)) if node == run.lead() => run.fatal_reported = now,
            _ => {}
        }
        self.enforce(id, harm, ruling);
        self.tally.count_one_of("verdict", verdict.reason);
        if let Some(restraint) = &verdict.restraint {
            self.tally.count_one_of("report", restraint);
        }

        let Some(watched) = self.daemons[node].watched.get_mut(&id) else { return };
        watched.verdict = Some(OpenVerdict { given: now, accusation, runs_actions, signalled: None });
    }

    pub fn start_actions(&mut self, node: usize, id: RunId) {
        let Some(open) = self.verdict(node, id).copied() else { return };
        let has_ended = self.runs[id].facts.on(node, self.now).has(Kind::CommandEnded);
        self.enforce(id, Harm::WrongReport, if has_ended { Err("its command has not stalled".into()) } else { Ok(()) });
        let took =
            if open.runs_actions { self.random.share(self.runs[id].timeout, 1, 50) } else { self.random.delay() };
        self.spawn(node, took, Work::FinishActions { run: id, verdict: open.given });
        self.maybe_add_incident(id, took);
    }

    pub fn finish_actions(&mut self, node: usize, id: RunId, given: MonotonicTime) {
        let (now, quirk) = (self.now, self.runs[id].quirk);
        let Some(open) = self.verdict(node, id).filter(|open| open.given == given) else { return };
        let any_ran = open.runs_actions;
        open.accusation.actions_ended = any_ran.then_some(now);
        // The report stands through I/O during its actions, since they may have provoked it.
        if any_ran && open.accusation.reason == Reason::Repeating {
            self.runs[id].told_of_repeats = now;
        }
        // This I/O is no fact, since it shows nothing about the job's health.
        if any_ran && quirk == Quirk::DumpsOnAction {
            self.tally.count("I/O provoked by actions");
            self.stamp(id, node, Kind::Io, true);
        }
        // Pages that a job maps while a debugger runs are known to go unseen.
        self.tell_job(node, id, JobEvent::ActionsDone { any_ran, debugger_ran: any_ran && quirk != Quirk::Maps });
    }

    pub fn withdraw(&mut self, node: usize, id: RunId, restraint: Restraint) {
        let Some(open) = self.verdict_for("a withdrawal", node, id) else { return };
        let ruling = oracle::report_fits(&self.runs[id], node, open.accusation.reason, restraint, self.now);
        self.enforce(id, Harm::WrongReport, ruling);
        self.tally.count_one_of("withdrawn", restraint);
        self.daemons[node].watched.entry(id).and_modify(|watched| watched.verdict = None);
    }

    fn is_protected(&self, node: usize, id: RunId) -> bool {
        self.runs[id].facts.on(node, self.now).has(Kind::Protected)
    }

    pub fn prepare_signal(&mut self, node: usize, id: RunId) {
        self.tell_job(node, id, JobEvent::SignalPrepared { is_protected: self.is_protected(node, id) });
    }

    pub fn signal(&mut self, node: usize, id: RunId) {
        let Some(open) = self.verdict_for("a signal", node, id) else { return };
        let run = &self.runs[id];
        let ruling = oracle::may_touch(run, node, self.now).and(oracle::may_kill(run, open.accusation, self.now));
        let grace = run.part(node).policy.grace;
        self.enforce(id, Harm::WrongKill, ruling.map_err(|why| format!("signalled, but {why}")));
        self.tally.count("signals");
        let delay = self.random.delay();
        self.spawn(node, delay, Work::FinishSignal { run: id, verdict: open.given });
        self.maybe_add_incident(id, grace / 2);
        if self.random.percent(25) {
            let delay = self.random.up_to(grace);
            self.after(delay, Task::Finish(id));
        }
    }

    pub fn finish_signal(&mut self, node: usize, id: RunId, given: MonotonicTime) {
        let now = self.now;
        let Some(open) = self.verdict(node, id).filter(|open| open.given == given) else { return };
        open.signalled = Some(now);
        self.tell_job(node, id, JobEvent::SignalSent);
    }

    pub fn prepare_end(&mut self, node: usize, id: RunId, outcome: Outcome, after_grace: bool) {
        let Some(open) = self.verdict_for("a last check", node, id) else { return };
        let needs_scheduler = self.runs[id].needs_cancelling || outcome == Outcome::Requeue;
        if needs_scheduler && after_grace {
            let delay = self.scheduler_delay(id);
            self.maybe_add_incident(id, delay);
            return self.spawn(node, delay, Work::FinishLastCheck { run: id, verdict: open.given });
        }
        self.report_last_check(
            node,
            id,
            if needs_scheduler { EndCheck::RunIsLive } else { EndCheck::LocalKillSuffices },
        );
    }

    pub fn finish_last_check(&mut self, node: usize, id: RunId, given: MonotonicTime) {
        if self.verdict(node, id).is_none_or(|open| open.given != given) {
            return;
        }
        let check = match self.live_runs[self.runs[id].job] == Some(id) {
            _ if self.conditions.on(node, self.now).has(Kind::SchedulerDown) => EndCheck::SchedulerUnreachable,
            true => EndCheck::RunIsLive,
            false => EndCheck::RunIsOver,
        };
        self.report_last_check(node, id, check);
    }

    fn report_last_check(&mut self, node: usize, id: RunId, check: EndCheck) {
        let check = if self.is_protected(node, id) { EndCheck::Protected } else { check };
        self.tally.count_one_of("last check", check);
        self.tell_job(node, id, JobEvent::EndPrepared(check));
    }

    pub fn end(&mut self, node: usize, id: RunId, outcome: Outcome, through_scheduler: bool) {
        let Some(open) = self.verdict_for("a kill", node, id) else { return };
        let (run, now) = (&self.runs[id], self.now);
        let live_run = self.live_runs[run.job];
        let ruling = match open.signalled {
            // The scheduler ends whichever run the job's ID means now.
            _ if through_scheduler && live_run.is_some_and(|live| live != id) => Err("that hit its next run".into()),
            Some(signalled) => oracle::may_follow_signal(run, node, signalled, now),
            None => oracle::may_kill(run, Accusation { outcome, ..open.accusation }, now),
        };
        let ruling = oracle::may_touch(run, node, now).and(ruling);
        self.enforce(id, Harm::WrongKill, ruling.map_err(|why| format!("ended, but {why}")));

        let scheduler_is_down = self.conditions.on(node, now).has(Kind::SchedulerDown);
        let result = if through_scheduler && (scheduler_is_down || self.random.percent(3)) {
            self.record(id, Kind::CommandFailed, None, Duration::ZERO);
            EndResult::SchedulerFailed
        } else {
            self.tally.count_one_of("ended by", outcome);
            if outcome == Outcome::Requeue && through_scheduler && live_run.is_some() {
                self.requeue(id);
            }
            self.finish(id);
            if self.random.percent(3) { EndResult::Survivors } else { EndResult::AllDead }
        };
        let delay = self.random.delay();
        self.spawn(node, delay, Work::Tell(id, JobEvent::Ended(result)));
    }

    /// Follows a job that hangs until it is ended, or has been rightly left with a report.
    pub fn audit(&mut self, id: RunId) {
        let run = &self.runs[id];
        if run.is_over {
            return;
        }
        let state_on = |node: usize| Some(self.daemons[node].core.as_ref()?.job(JobId(id as u64))?.state());
        let mut states = run.parts.iter().filter_map(|part| state_on(part.node));
        let is_reported = states.any(|state| matches!(state, State::Stalled | State::Unkillable));
        match oracle::audit(run, is_reported, self.now) {
            Ok(Audit::AgainAt(time)) => self.agenda.add(time, Task::Audit(id)),
            Ok(Audit::Passed) => {
                self.tally.count("left to run out of time");
                self.finish(id);
            }
            // Such a report ends in any lull of the text, however long it has stood, and the next takes a timeout.
            Err(_) if !is_reported && run.unread_text_reported => {
                self.after(run.longest_timeout() * 3, Task::Audit(id));
                self.runs[id].unread_text_reported = false;
            }
            Err(objection) => {
                self.enforce(id, Harm::MissedHang, Err(objection));
                self.finish(id);
            }
        }
    }
}
