//! Performs the core's effects, and turns what comes of them into events.

mod collectives;
mod jvms;
mod kills;
mod node;
mod notices;
mod peers;
mod samples;
mod signals;
mod stacks;
mod verdicts;

use detector_client::protocol::{Activity, Event, Reason};
use detector_core::{Core, JobEffect, JobEvent, MonotonicTime, NodeView, Restraint, Unknown};

use super::job::RegisteredJob;
use super::message::{JobResult, Message};
use super::privacy::{Owner, SiteMounts};
use super::resources::Resources;
use crate::cluster::PeerGroup;
use crate::evidence::Resource;
use crate::evidence::content::RecentIo;
use crate::explain::Situation;
use crate::inspect::Queue;

/// One job, and all that its effects need. The core can only be read from here.
pub struct JobContext<'a> {
    pub job: &'a mut RegisteredJob,
    /// The core's side of the job.
    pub decided: detector_core::JobView<'a>,
    pub core: &'a Core,
    pub resources: &'a mut Resources,
    pub now: MonotonicTime,
}

impl JobContext<'_> {
    /// Returns the result if it is there at once. Otherwise it comes to `events_for`.
    pub fn perform(&mut self, effect: JobEffect) -> Option<JobEvent> {
        match effect {
            JobEffect::Sample { for_report, is_urgent, search_outside } => {
                self.take_sample(for_report, is_urgent, search_outside);
            }
            JobEffect::AskPeers => self.ask_peers(),
            JobEffect::AskScheduler { before_kill } => self.ask_scheduler(before_kill),
            JobEffect::Answer(question, vote) => self.answer(question, *vote),

            JobEffect::Save => self.save(),
            JobEffect::ForgetTarget => self.resources.table.forget_target(self.job.slot),
            JobEffect::Entered(state) => self.entered(state),
            JobEffect::Recovered => self.record("recovered", "progress", "it is doing I/O again".into()),
            JobEffect::PeerLost { node, why } => self.peer_lost(&node, &why),
            JobEffect::CgroupMissing => self.cgroup_missing(),
            JobEffect::UnreadText => self.tell_of_unread_text(),
            JobEffect::Repeating { activity, duration } => self.tell_of_repeats(activity, duration),
            JobEffect::Idle { duration, was_ever_active } => self.tell_of_idleness(duration, was_ever_active),
            JobEffect::Warn { verdict, left } => self.warn(&verdict, left),
            JobEffect::ActAtWarning { verdict, left, signal } => self.act_at_warning(&verdict, left, signal),
            JobEffect::Verdict(verdict) => self.open_verdict(&verdict),
            JobEffect::LeftoversStalled(verdict) => self.job.verdicts.last_reason = Some(verdict.reason),
            JobEffect::Withdrawn(restraint) => self.withdraw(restraint),

            JobEffect::PrepareSignal => return Some(JobEvent::SignalPrepared { is_protected: self.is_protected() }),
            JobEffect::Signal { signal, judged } => self.send_signal(signal, judged),
            JobEffect::PrepareEnd { outcome, after_grace } => return self.prepare_end(outcome, after_grace),
            JobEffect::End { outcome, through_scheduler, judged } => self.end(outcome, through_scheduler, judged),

            // These change the registry or answer a caller, so the supervisor and `requests` perform them.
            JobEffect::Unwatch { .. }
            | JobEffect::Unwatched(_)
            | JobEffect::SharePolicy(_)
            | JobEffect::Obey(_)
            | JobEffect::Decline(_) => {}
        }
        None
    }

    pub fn events_for(&mut self, result: JobResult) -> Vec<JobEvent> {
        match result {
            JobResult::Sampled(findings, sampler) => self.sampled(*findings, sampler),
            JobResult::SampleStuck => vec![self.sample_stuck()],
            JobResult::Votes(votes) => vec![self.peers_answered(votes)],
            JobResult::Run(run) => vec![JobEvent::SchedulerAnswered(run)],
            JobResult::Stacks { verdict, stacks } => {
                self.announce(verdict, *stacks);
                Vec::new()
            }
            JobResult::RanksBehind(ranks) => {
                self.tell_of_ranks_behind(ranks);
                Vec::new()
            }
            JobResult::Jvms(found) => {
                self.tell_of_jvms(found);
                Vec::new()
            }
            JobResult::SignalNote(text) => {
                self.note_on_signal(text);
                Vec::new()
            }
            JobResult::DaemonActions { verdict, results } => Vec::from_iter(self.daemon_actions_done(verdict, results)),
            JobResult::GuardTimedOut { verdict } => Vec::from_iter(self.guard_timed_out(verdict)),
            JobResult::SignalSent => vec![self.signal_sent()],
            JobResult::LastCheck(check) => vec![self.last_check_done(check)],
            JobResult::Ended(result) => vec![self.ended(result)],
        }
    }

    /// Returns a function by which a task sends its results to the engine.
    fn reporter(&self) -> impl Fn(JobResult) + Send + use<> {
        let (mailbox, id) = (self.resources.mailbox.clone(), self.job.id);
        move |result| mailbox.send(Message::Job(id, result))
    }

    fn spawn(&self, task: impl Future<Output = JobResult> + Send + 'static) {
        let report = self.reporter();
        tokio::spawn(async move { report(task.await) });
    }

    fn node(&self) -> NodeView<'_> {
        self.core.view(self.decided, self.now)
    }

    /// The queue as this job's owner or tenant may use it.
    fn share_of(&self, queue: &Queue) -> Queue {
        queue.for_tenant(self.job.tenant())
    }

    fn other_nodes(&self) -> PeerGroup {
        PeerGroup {
            cluster: self.resources.cluster.clone(),
            peers: self.job.scheduled.peers().unwrap_or_default().nodes,
        }
    }

    fn save(&mut self) {
        self.job.registration.persisted = self.decided.persisted().clone();
        self.job.save(&self.resources.store);
    }

    /// The message goes to the log too, so it must name none of the job's files, processes or mounts.
    pub fn record(&mut self, event: &str, reason: &str, message: String) {
        self.resources.journal.record(self.job.event(event, reason, message));
    }

    /// `message` is for the job's owner, and `brief` for the log.
    fn record_private(&mut self, event: &str, reason: &str, message: String, brief: &str) {
        self.resources.journal.record_private(self.job.event(event, reason, message), brief);
    }

    fn record_with_activity(&mut self, event: &str, reason: Reason, activity: Activity, message: String, brief: &str) {
        let event = Event { activity: Some(activity), ..self.job.event(event, reason.name(), message) };
        self.resources.journal.record_private(event, brief);
    }

    /// What the evidence adds to a warning or a verdict.
    fn situation(&self) -> Situation<'_> {
        Situation {
            policy: self.decided.policy(),
            key_prefix: self.job.scheduled.describe().key_prefix,
            waits_for: self.job.details.waits_for.as_ref(),
            work: &self.job.details.work,
            why_unknown: self.decided.why_work_is_unknown(),
            io: Owner(self.job.registration.uid)
                .view_of_recent_io(self.job.content.recent_io(self.now - self.decided.timeout())),
        }
    }

    /// For texts that others than the owner can read: it names only a mount of the site's, and to a tenant none.
    fn brief_situation(&self) -> Situation<'_> {
        let waits_for = self.job.details.waits_for.as_ref().filter(|resource| match resource {
            Resource::Mount(point) => self.job.tenant().is_none() && SiteMounts::read().contains(point),
            Resource::Memory => true,
        });
        Situation { waits_for, io: RecentIo::default(), ..self.situation() }
    }

    /// For texts that others than the owner can read: it has details only where they are about the node.
    fn explain_briefly(&self, restraint: Restraint) -> String {
        match restraint.unknown() {
            None | Some(Unknown::Route | Unknown::Probes | Unknown::Mount | Unknown::Scheduler) => {
                self.explain(restraint)
            }
            Some(_) => restraint.explanation().to_owned(),
        }
    }

    fn explain(&self, restraint: Restraint) -> String {
        self.resources.brake.annotate(restraint, self.decided.explain(restraint, &self.node()))
    }
}
