//! From the warning to the kill: tells the owner, records the evidence and runs the actions.

use std::time::Duration;

use detector_client::policy::Outcome;
use detector_client::protocol::{ActionResult, Reason, Reply, Report, State};
use detector_client::text::printable;
use tokio::task::AbortHandle;
use tracing::{info, warn};

use super::Context;
use crate::actions::{self, RunAs};
use crate::core::{MonotonicTime, Restraint, Verdict};
use crate::daemon::job::{Job, OpenVerdict};
use crate::daemon::metrics::ErrorKind;
use crate::explain;
use crate::os;

const REPORTS_IN_MEMORY: usize = 8;
/// Time for whoever runs actions to say that it has stopped them.
const ACTION_MARGIN: Duration = Duration::from_secs(1);
const MAX_USER_ACTIONS: usize = 32;

impl Context {
    pub(super) fn warn(&mut self, job: &mut Job, verdict: &Verdict, left: Duration) {
        let unknown = verdict.restraint.filter(|it| it.unknown().is_some()).map(|it| self.explain(job, it));
        let text = explain::warning(verdict, left, job.seen.resource.as_ref(), unknown.as_deref());
        if verdict.reason != Reason::BlockedInStorage {
            self.journal.record(job.event(State::Questionable.name(), verdict.reason.name(), text.clone()));
        } else if verdict.outcome == Outcome::Report {
            return;
        }
        // What is unknown tends to be so for many jobs at once, and each gets one message: its verdict.
        if job.slurm().is_none() || unknown.is_none() {
            self.tell_owner(job, format!("warning: {text}"), verdict.outcome);
        }
    }

    pub(super) fn withdraw(&mut self, job: &mut Job, restraint: Restraint) {
        let text = format!("the job is not killed after all, because {}", self.explain(job, restraint));
        self.journal.record(job.event("withdrawn", job.last_reason.unwrap_or(Reason::NoIo).name(), text.clone()));
        self.note_unknown(job, Some(restraint));
        self.tell_owner(job, text.clone(), Outcome::Kill);
        self.retract_kill(job, text);
        job.tell_guard(Reply::Spared);
        job.guard.awaits_kill = None;
        if job.verdict.take().is_some() {
            self.ignore_debuggers(job, false);
        }
    }

    fn note_unknown(&mut self, job: &Job, restraint: Option<Restraint>) {
        if let Some((restraint, unknown)) = restraint.zip(restraint.and_then(Restraint::unknown)) {
            self.counters.unknowns[unknown as usize] += u64::from(!job.is_trial);
            self.journal.record(job.event("unknown", unknown.name(), self.explain(job, restraint)));
        }
    }

    /// Tells Slurm of a verdict. For a kill, the result ends when the owner has had time to get the message.
    fn announce_to_slurm(&mut self, job: &mut Job, report: &Report) -> Option<impl Future<Output = ()> + use<>> {
        let scheduler = self.scheduler(job.slurm()?);
        if report.outcome == Outcome::Report {
            self.tell_owner(job, report.message.clone(), report.outcome);
            return None;
        }
        job.notices.retraction.take().inspect(AbortHandle::abort);
        job.registration.kill_is_announced = true;
        self.save(job);
        let (message, to_output) = (report.message.clone(), !self.output_may_be_stuck(job));
        let (record, turn) = (job.enquiries.record.clone(), job.notices.comment_turn.clone());
        Some(async move {
            let _turn = turn.lock().await;
            scheduler.announce_kill(&message, to_output, record.as_ref()).await;
        })
    }

    /// Settled at the verdict, so that the notice is true and nothing has to be announced after the last confirmation.
    fn obstacle_to_requeue(&self, job: &Job) -> Option<String> {
        let known = self.scheduler(job.slurm()?).obstacle_to_requeue(job.enquiries.record.as_ref()?);
        known.or_else(|| job.requeue_has_failed.then(|| "Slurm has failed to requeue it".into()))
    }

    pub(super) fn open_verdict(&mut self, job: &mut Job, verdict: &Verdict, now: MonotonicTime) {
        job.cannot_requeue = self.obstacle_to_requeue(job).filter(|_| verdict.outcome == Outcome::Requeue);
        let verdict = &Verdict {
            outcome: if job.cannot_requeue.is_some() { Outcome::Kill } else { verdict.outcome },
            ..*verdict
        };
        let report = self.report(job, verdict, now);
        job.last_reason = Some(verdict.reason);
        self.counters.verdicts[verdict.reason as usize] += u64::from(!job.is_trial);
        self.note_unknown(job, verdict.restraint);
        self.journal.record(job.event(State::Stalled.name(), verdict.reason.name(), report.message.clone()));
        self.keep_report(job, report.clone());

        let patience = self.config.action_timeout.0;
        // Only root can give actions to a job that has no guard.
        let own_actions = job.watch.policy().action.clone();
        let (daemon_actions, guard_actions) = match job.is_run() {
            _ if !verdict.runs_actions => (Vec::new(), Vec::new()),
            true => (job.site_actions.clone(), own_actions),
            false => ([job.site_actions.as_slice(), &own_actions].concat(), Vec::new()),
        };
        if daemon_actions.iter().chain(&guard_actions).any(|action| action == actions::STACKS) {
            self.ignore_debuggers(job, true);
        }
        let has_guard_actions = !guard_actions.is_empty();
        let told = job.tell_guard(Reply::Verdict {
            report: Box::new(report.clone()),
            actions: guard_actions,
            deadline_seconds: patience.as_secs_f64(),
        });
        let announcement = self.announce_to_slurm(job, &report);
        let number = self.next_serial();
        let awaits_guard = told && has_guard_actions;
        let open = OpenVerdict { number, report: report.clone(), awaits_daemon: true, awaits_guard, any_ran: false };
        job.verdict = Some(Box::new(open));

        let (engine, reference) = (self.handle.clone(), job.reference());
        self.work.spawn(async move {
            let deadline = tokio::time::Instant::now() + patience + ACTION_MARGIN;
            let run = async {
                if daemon_actions.is_empty() {
                    return Vec::new();
                }
                let run =
                    tokio::task::spawn_blocking(move || actions::run(&daemon_actions, &report, &RunAs::Site, patience));
                tokio::time::timeout_at(deadline, run).await.ok().and_then(Result::ok).unwrap_or_default()
            };
            let announce = async {
                if let Some(announcement) = announcement {
                    announcement.await;
                }
            };
            let (results, ()) = tokio::join!(run, announce);
            engine.tell_job(&reference, move |job, context| context.daemon_actions_done(job, number, results));
            if awaits_guard {
                tokio::time::sleep_until(deadline).await;
                engine.tell_job(&reference, move |job, context| {
                    if job.verdict.as_ref().is_some_and(|open| open.number == number) {
                        context.guard_actions_done(job, Vec::new());
                    }
                });
            }
        });
    }

    fn report(&mut self, job: &mut Job, verdict: &Verdict, now: MonotonicTime) -> Report {
        let evidence = job.seen.evidence.take();
        let truncated = evidence.as_ref().map_or(job.cgroup.is_some(), |evidence| evidence.truncated);
        let evidence = evidence.unwrap_or_default();
        let (last_io, last_failure) = (job.last_io(&self.table, now), self.table.recorded(job.slot).last_failure(now));
        let mount = job.mount().filter(|_| verdict.reason == Reason::BlockedInStorage);
        let restraint = verdict.restraint.map(|restraint| self.explain(job, restraint)).or(job.cannot_requeue.clone());
        let nodes = job
            .slurm()
            .map(|slurm| job.enquiries.nodes(slurm, job.watch.state(), last_io.as_ref()))
            .unwrap_or_default();
        // A failure from before the last progress is one that the job got over.
        let is_news = |seconds_ago: f64| last_io.as_ref().is_none_or(|io| seconds_ago <= io.seconds_ago + 1.0);
        let failure = last_failure.as_ref().filter(|failure| is_news(failure.seconds_ago));
        Report {
            time: os::timestamp(),
            job: job.name().to_owned(),
            uid: job.registration.uid,
            cgroup: job.cgroup_name(),
            reason: verdict.reason,
            outcome: verdict.outcome,
            message: explain::verdict(
                verdict,
                restraint.as_deref(),
                job.seen.resource.as_ref(),
                last_io.as_ref(),
                failure,
                &nodes,
            ),
            idle_seconds: verdict.silence.as_secs_f64(),
            timeout_seconds: verdict.limit.as_secs_f64(),
            last_io,
            last_failure,
            mount,
            pids: evidence.pids,
            threads: evidence.threads,
            truncated,
            nodes,
            actions: Some(std::mem::take(&mut job.last_actions)).filter(|_| !verdict.runs_actions).unwrap_or_default(),
        }
    }

    fn keep_report(&mut self, job: &Job, report: Report) {
        self.store.save_report(&report.job, &report);
        // The owner of an array's task knows it as `5_0`, and Slurm soon forgets which job that was.
        if let Some((slurm, record)) =
            job.slurm().zip(job.enquiries.record.as_ref()).filter(|(_, it)| it.handle.contains('_'))
        {
            self.store.save_report(&report.job.replacen(&slurm.id.to_string(), &record.handle, 1), &report);
        }
        self.reports.retain(|kept| kept.job != report.job);
        self.reports.truncate(REPORTS_IN_MEMORY - 1);
        self.reports.push_front(report);
    }

    fn daemon_actions_done(&mut self, job: &mut Job, number: u64, mut results: Vec<ActionResult>) {
        let Some(open) = job.verdict.as_mut().filter(|open| open.number == number) else { return };
        open.awaits_daemon = false;
        for result in &mut results {
            let line =
                printable(&format!("job {}: the action {}: {}", job.registration.name, result.action, result.result));
            if result.result == "ok" {
                info!("{line}");
            } else {
                warn!("{line}");
                self.counters.error(ErrorKind::Action);
            }
            // The owner reads the report, and what root's programs print is not theirs to see.
            if result.action != actions::STACKS {
                std::mem::take(&mut result.output).lines().take(20).for_each(|line| info!("  {}", printable(line)));
            }
        }
        self.actions_done(job, results);
    }

    pub(super) fn guard_actions_done(&mut self, job: &mut Job, mut results: Vec<ActionResult>) {
        if job.verdict.as_mut().is_some_and(|open| std::mem::take(&mut open.awaits_guard)) {
            results.truncate(MAX_USER_ACTIONS);
            self.actions_done(job, results);
        }
    }

    fn actions_done(&mut self, job: &mut Job, results: Vec<ActionResult>) {
        let Some(mut open) = job.verdict.take() else { return };
        open.any_ran |= !results.is_empty();
        open.report.actions.extend(results);
        if open.awaits_daemon || open.awaits_guard {
            job.verdict = Some(open);
            return;
        }
        self.step(job);
        job.watch.actions_done(open.any_ran, os::now());
        if open.any_ran {
            if open.report.actions.iter().any(|it| it.action == actions::STACKS) {
                job.watch.debugger_left(os::now());
            }
            self.ignore_debuggers(job, false);
            job.last_actions = open.report.actions.clone();
            self.keep_report(job, open.report);
        }
    }
}
