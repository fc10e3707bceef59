//! A verdict: its report, the announcement to the owner, the actions, and its withdrawal.

use std::time::Duration;

use detector_client::policy::{Outcome, Policy};
use detector_client::protocol::{ActionResult, LastIo, NodeSilence, Reason, Report, Stacks, State};
use detector_core::{JobEvent, Restraint, Verdict};
use tokio::time::{Instant, sleep_until};

use super::JobContext;
use crate::actions::{self, Occasion, RunAs};
use crate::daemon::job::OpenVerdict;
use crate::daemon::message::JobResult;
use crate::daemon::metrics::ErrorKind;
use crate::daemon::privacy::Owner;
use crate::scheduler::{Announcement, Notice, Stall};
use crate::{explain, os};

/// Time for whoever runs actions to say that it has stopped them.
const ACTION_MARGIN: Duration = Duration::from_secs(1);
const MAX_USER_ACTIONS: usize = 32;
/// gdb runs `iconv` as it starts.
const DEBUGGERS: [&str; 3] = ["gdb", "iconv", "py-spy"];

impl JobContext<'_> {
    pub(super) fn open_verdict(&mut self, verdict: &Verdict) {
        // The core drops a verdict without a word when the job gets a new cgroup.
        self.close_verdict();
        let report = self.report(verdict);
        self.job.verdicts.last_reason = Some(verdict.reason);
        self.job.verdicts.is_leads_kill = false;
        self.resources.counters.verdicts[verdict.reason as usize] += u64::from(!self.job.registration.is_trial);
        self.note_unknown(verdict.restraint);
        let why_not = self.why_not(verdict, Self::explain_briefly);
        let brief = explain::brief_verdict(verdict, why_not.as_deref(), &self.brief_situation());
        let message = report.message.clone();
        self.record_with_activity(State::Stalled.name(), verdict.reason, verdict.activity, message, &brief);
        self.resources.reports.keep(report.clone(), self.job.scheduled.describe().alias);

        let number = self.resources.next_number();
        self.job.verdicts.open = Some(Box::new(OpenVerdict {
            number,
            report,
            brief,
            runs_actions: verdict.runs_actions,
            awaits_daemon: true,
            awaits_guard: false,
            ignores_debuggers: false,
            any_ran: false,
        }));
        // A job that waits for storage has the kernel's stacks to show for it.
        if self.resources.config.stack_timeout.0.is_zero() || verdict.reason == Reason::BlockedInStorage {
            return self.announce(number, Stacks::default());
        }
        let stacks = self.gather_stacks(self.resources.stacks_for_verdicts.clone());
        self.spawn(async move { JobResult::Stacks { verdict: number, stacks: Box::new(stacks.await) } });
    }

    /// Tells the owner and starts the actions. This waits for the stacks, so that one message has it all.
    pub(super) fn announce(&mut self, number: u64, stacks: Stacks) {
        let Some(mut open) = self.job.verdicts.open.take_if(|open| open.number == number) else { return };
        if stacks != Stacks::default() {
            open.report.stacks = stacks;
            self.resources.reports.keep(open.report.clone(), self.job.scheduled.describe().alias);
        }
        let (daemon_actions, guard_actions) =
            if open.runs_actions { self.actions(|policy| &policy.action) } else { Default::default() };
        open.ignores_debuggers = daemon_actions.iter().chain(&guard_actions).any(|action| action == actions::STACKS);
        if open.ignores_debuggers {
            self.ignore_debuggers();
        }
        let (timeout, output_is_stuck) = (self.resources.config.action_timeout.0, self.output_may_be_stuck());
        let report = open.report.clone();
        let stall = Stall {
            report: &report,
            brief: &open.brief,
            actions: guard_actions,
            action_timeout: timeout,
            output_is_stuck,
        };
        let Announcement { guard_runs_actions: awaits_guard, recording } = self.job.scheduled.announce(stall);
        if recording.is_some() {
            self.job.registration.kill_is_announced = true;
            self.save();
        }
        open.awaits_guard = awaits_guard;
        self.job.verdicts.open = Some(open);

        let send = self.reporter();
        tokio::spawn(async move {
            let deadline = Instant::now() + timeout + ACTION_MARGIN;
            let record = async {
                if let Some(recording) = recording {
                    recording.await;
                }
            };
            let (results, ()) = tokio::join!(run_as_site(daemon_actions, Occasion::Verdict, report, timeout), record);
            send(JobResult::DaemonActions { verdict: number, results });
            if awaits_guard {
                sleep_until(deadline).await;
                send(JobResult::GuardTimedOut { verdict: number });
            }
        });
    }

    /// Nothing waits for these.
    pub(super) fn run_warning_actions(&mut self, verdict: &Verdict, left: Duration) {
        let (daemon_actions, guard_actions) = self.actions(|policy| &policy.on_warn);
        let report = Report { message: self.warning_text(verdict, left), ..self.report(verdict) };
        let timeout = self.resources.config.action_timeout.0;
        if !guard_actions.is_empty() {
            self.tell(Notice::RunForWarning { report: Box::new(report.clone()), actions: guard_actions, timeout });
        }
        let mailbox = self.resources.mailbox.clone();
        tokio::spawn(async move {
            let job = report.job.clone();
            for mut result in run_as_site(daemon_actions, Occasion::Warning, report, timeout).await {
                if !actions::log(&job, &mut result) {
                    mailbox.count_error(ErrorKind::Action);
                }
            }
        });
    }

    /// Those that the daemon runs as root, and those that the job's guard runs as its owner.
    fn actions(&self, of: fn(&Policy) -> &Vec<String>) -> (Vec<String>, Vec<String>) {
        let site = of(&self.job.scheduled.site_policy(self.resources.config.site_policy())).clone();
        let own = of(self.decided.policy()).clone();
        // Only root can give actions to a job that has no guard.
        if self.job.has_guard() { (site, own) } else { ([site, own].concat(), Vec::new()) }
    }

    fn report(&mut self, verdict: &Verdict) -> Report {
        let (job, table) = (&mut *self.job, &self.resources.table);
        let threads = job.details.threads.take();
        let truncated = threads.as_ref().map_or(job.cgroup.is_some(), |threads| threads.truncated);
        let threads = threads.unwrap_or_default();
        let earlier_actions = std::mem::take(&mut job.verdicts.last_actions);
        let owner = Owner(job.registration.uid);
        let last_io = job.last_io(table, self.now).map(|io| owner.view_of_io(io));
        let last_failure = job.last_failure(table, self.now).map(|it| owner.view_of_failure(it));

        let (job, why_not) = (&*self.job, self.why_not(verdict, Self::explain));
        let nodes = self.nodes(last_io.as_ref());
        // A failure from before the last progress is one that the job got over.
        let is_recent = |seconds_ago: f64| last_io.as_ref().is_none_or(|io| seconds_ago <= io.seconds_ago + 1.0);
        let failure = last_failure.as_ref().filter(|failure| is_recent(failure.seconds_ago));
        Report {
            time: os::timestamp(),
            job: job.name().to_owned(),
            name: job.scheduled.describe().title,
            uid: job.registration.uid,
            cgroup: job.cgroup_name(),
            reason: verdict.reason,
            outcome: verdict.outcome,
            activity: verdict.activity,
            message: explain::verdict(
                verdict,
                why_not.as_deref(),
                &self.situation(),
                last_io.as_ref(),
                failure,
                &nodes,
            ),
            idle_seconds: verdict.silence.as_secs_f64(),
            timeout_seconds: verdict.limit.as_secs_f64(),
            last_io,
            last_failure,
            mount: job.mount().filter(|_| verdict.reason == Reason::BlockedInStorage),
            pids: threads.pids,
            threads: threads.groups.into_iter().map(|group| owner.view_of_threads(group)).collect(),
            truncated,
            nodes,
            actions: if verdict.runs_actions { Vec::new() } else { earlier_actions },
            gpus: job.details.work.gpus.clone(),
            output: job.content.output(verdict.reason == Reason::FatalOutput),
            // A reading of the stacks replaces it.
            stacks: Stacks { waits: job.details.work.waits.clone(), ..Stacks::default() },
        }
    }

    /// Why the outcome is not the one that the policy asks for.
    fn why_not(&self, verdict: &Verdict, explain: fn(&Self, Restraint) -> String) -> Option<String> {
        let obstacle = self.decided.requeue_obstacle(self.job.scheduled.describe().scheduler_name);
        verdict.restraint.map(|it| explain(self, it)).or(obstacle.filter(|_| verdict.kills_instead_of_requeue))
    }

    /// This node and the job's others. Empty if it has no others.
    fn nodes(&self, last_io: Option<&LastIo>) -> Vec<NodeSilence> {
        let others = self.decided.silences_elsewhere();
        let own = self.job.scheduled.describe().node_name.filter(|_| !others.is_empty()).map(|node| NodeSilence {
            node,
            state: self.decided.state().name().into(),
            last_io_seconds_ago: last_io.map(|io| io.seconds_ago),
        });
        own.into_iter().chain(others.iter().cloned()).collect()
    }

    pub(super) fn daemon_actions_done(&mut self, verdict: u64, mut results: Vec<ActionResult>) -> Option<JobEvent> {
        self.job.verdicts.open.as_mut().filter(|open| open.number == verdict)?.awaits_daemon = false;
        for result in &mut results {
            if !actions::log(self.job.name(), result) {
                self.resources.counters.error(ErrorKind::Action);
            }
        }
        self.add_action_results(results)
    }

    pub(super) fn guard_timed_out(&mut self, verdict: u64) -> Option<JobEvent> {
        self.job.verdicts.open.as_ref().filter(|open| open.number == verdict)?;
        self.guard_actions_done(Vec::new())
    }

    pub fn guard_actions_done(&mut self, mut results: Vec<ActionResult>) -> Option<JobEvent> {
        self.job.verdicts.open.as_mut().filter(|open| open.awaits_guard)?.awaits_guard = false;
        results.truncate(MAX_USER_ACTIONS);
        self.add_action_results(results)
    }

    /// Returns the event once both the daemon's actions and the guard's have finished.
    fn add_action_results(&mut self, results: Vec<ActionResult>) -> Option<JobEvent> {
        let open = self.job.verdicts.open.as_mut()?;
        open.any_ran |= !results.is_empty();
        open.report.actions.extend(results);
        if open.awaits_daemon || open.awaits_guard {
            return None;
        }
        let OpenVerdict { report, any_ran, .. } = self.close_verdict()?;
        let debugger_ran = any_ran && report.actions.iter().any(|it| it.action == actions::STACKS);
        self.job.verdicts.lethal = (report.outcome != Outcome::Report).then(|| Box::new(report.clone()));
        self.job.verdicts.may_ask_jvms = report.outcome != Outcome::Report && report.reason != Reason::BlockedInStorage;
        if any_ran {
            self.job.verdicts.last_actions = report.actions.clone();
            self.resources.reports.keep(report, self.job.scheduled.describe().alias);
        }
        Some(JobEvent::ActionsDone { any_ran, debugger_ran })
    }

    pub(super) fn withdraw(&mut self, restraint: Restraint) {
        let [text, brief] = [self.explain(restraint), self.explain_briefly(restraint)]
            .map(|why| format!("the job is not killed after all, because {why}"));
        self.record_private("withdrawn", self.job.verdicts.last_reason().name(), text.clone(), &brief);
        self.note_unknown(Some(restraint));
        self.tell(Notice::Withdrawn { text });
        self.job.verdicts.lethal = None;
        self.job.verdicts.may_ask_jvms = false;
        if self.job.retract_kill(&brief) {
            self.save();
        }
        self.close_verdict();
    }

    fn close_verdict(&mut self) -> Option<OpenVerdict> {
        let open = self.job.verdicts.open.take()?;
        if open.ignores_debuggers && self.job.set_filter(self.decided.policy(), &mut self.resources.table).is_err() {
            self.resources.counters.error(ErrorKind::Probes);
        }
        Some(*open)
    }

    /// The debuggers of `stacks` run inside the job's cgroup, where their I/O would pass for its recovery.
    fn ignore_debuggers(&mut self) {
        let mut policy = self.decided.policy().clone();
        policy.ignore.extend(DEBUGGERS.map(String::from));
        // With no room for these names the kill is withdrawn once, and the next verdict makes it.
        let _ = self.job.set_filter(&policy, &mut self.resources.table);
    }

    fn note_unknown(&mut self, restraint: Option<Restraint>) {
        if let Some(restraint @ Restraint::Unknown(unknown)) = restraint {
            self.resources.counters.unknowns[unknown as usize] += u64::from(!self.job.registration.is_trial);
            self.record_private("unknown", unknown.name(), self.explain(restraint), &self.explain_briefly(restraint));
        }
    }
}

async fn run_as_site(actions: Vec<String>, occasion: Occasion, report: Report, timeout: Duration) -> Vec<ActionResult> {
    if actions.is_empty() {
        return Vec::new();
    }
    let run = tokio::task::spawn_blocking(move || actions::run(&actions, occasion, &report, &RunAs::Site, timeout));
    tokio::time::timeout(timeout + ACTION_MARGIN, run).await.ok().and_then(Result::ok).unwrap_or_default()
}
