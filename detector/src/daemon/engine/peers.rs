//! Asks a job's other nodes and the controller, and answers when another node asks.

use super::{Context, Engine};
use crate::core::{Consultation, Finding, MonotonicTime, Node, Restraint, Role};
use crate::daemon::job::{Job, JobRef};
use crate::daemon::metrics::ErrorKind;
use crate::os;
use crate::scheduler::slurm::{Answer, Question, Round};
use detector_client::policy::Scope;
use detector_client::text::printable;
use std::time::Duration;
use tokio::sync::oneshot;

/// A question is answered after this long even if the readings for it are not in. The asker waits a little longer.
const ANSWER_WITHIN: Duration = Duration::from_secs(3);

impl Engine {
    pub(in crate::daemon) fn answer_peer(&mut self, question: &Question) -> oneshot::Receiver<Answer> {
        let (sender, answer) = oneshot::channel();
        let watched = self.jobs.get(&question.name()).filter(|job| job.slurm().is_some()).map(|job| job.reference());
        if let Some(reference) = watched {
            self.track(&reference, false);
            self.update(&reference, |job, context| {
                let now = os::now();
                job.askers.retain(|(_, asker)| !asker.is_closed());
                job.askers.push((now, sender));
                job.watch.request_sample();
                context.check_node(now);
            });
        } else {
            let named = self.context.cluster.as_ref().and_then(|cluster| cluster.config.node.clone());
            let node = named
                .or_else(|| self.context.slurm.node.clone())
                .unwrap_or_else(crate::scheduler::slurm::short_host_name);
            let (question, hierarchies) = (question.clone(), self.context.hierarchies.clone());
            self.context.work.spawn_blocking(move || sender.send(question.answer_for_unknown_job(node, &hierarchies)));
        }
        answer
    }

    fn consulted(&mut self, reference: &JobRef, asked: MonotonicTime, round: Round) {
        let Some((job, context)) = self.job_mut(reference) else { return };
        let Some(slurm) = job.slurm().cloned() else { return };
        let ending = if round.finds_stale(&slurm) {
            Some(("stale", "Slurm has ended this run or started the job again, and no epilog ran here"))
        } else {
            let is_exempt = !slurm.asked && round.record().is_some_and(|record| !record.is_batch);
            is_exempt.then_some(("exempt", "it is interactive and did not ask to be watched"))
        };
        if let Some((reason, why)) = ending {
            context.slurm.passed_over.insert(slurm.id, slurm.run);
            self.remove(&reference.name, reason, why);
            return;
        }
        let corrected =
            round.record().filter(|record| record.is_running()).and_then(|record| slurm.corrected_by(record));
        let (mut finding, newly_lost) = job.enquiries.conclude(round, job.watch.policy().scope == Scope::Lead);
        // The round left out some of the job's nodes, and this node may not be the lead after all.
        if let Some(corrected) = corrected {
            context.correct(job, corrected);
            finding = Finding::Unanswered;
        }
        for (node, why) in newly_lost {
            context.counters.error(ErrorKind::Peer);
            context.journal.record(job.event("node-lost", "no-answer", printable(&format!("{node} is lost: {why}"))));
        }
        context.step(job);
        job.watch.consulted(&Consultation { asked, finding }, os::now());
        context.step(job);
        self.track(reference, false);
    }
}

impl Context {
    pub(super) fn consult(&mut self, job: &mut Job, silence: Duration, before_kill: bool, now: MonotonicTime) {
        let Some(slurm) = job.slurm().cloned() else { return };
        let cluster = self.cluster.clone().filter(|_| job.watch.role() == Role::Lead);
        // In an outage every job's verdict is a report, whatever the controller says.
        let needs_controller = !self.checks.has_outage() && (silence != Duration::MAX || slurm.nodes_in_doubt);
        let scheduler = match before_kill {
            true => Some(self.scheduler(&slurm)),
            false => needs_controller.then(|| self.optional_scheduler(job)).flatten(),
        };
        let (engine, reference) = (self.handle.clone(), job.reference());
        self.work.spawn(async move {
            let round = Round::ask(&slurm, scheduler.as_ref(), cluster.as_ref(), silence).await;
            engine.tell(move |engine| engine.consulted(&reference, now, round));
        });
    }

    /// Returns when the next question has to be answered, if some are left.
    pub(super) fn answer_askers(&self, job: &mut Job, node: &Node, now: MonotonicTime) -> Option<MonotonicTime> {
        let fresh_since = job.watch.sampled_at().min(node.checked);
        while let Some(&(asked, _)) = job.askers.first() {
            if asked > fresh_since && now < asked + ANSWER_WITHIN {
                return Some(asked + ANSWER_WITHIN);
            }
            let answer = self.answer(job, node, now)?;
            let answer = match job.watch.unknown_here(node) {
                Some(unknown) => answer.not_knowing(&self.explain(job, Restraint::Unknown(unknown))),
                None if asked > node.checked => answer.not_knowing("a mount is slow to answer"),
                None if asked > fresh_since => answer.not_knowing("looking at the job's processes takes too long"),
                None => answer,
            };
            let _ = job.askers.remove(0).1.send(answer);
        }
        None
    }

    fn answer(&self, job: &Job, node: &Node, now: MonotonicTime) -> Option<Answer> {
        let watch = &job.watch;
        Some(Answer {
            node: job.slurm()?.node.clone(),
            state: watch.state().name().into(),
            silence_ms: watch.idle(now).as_millis() as u64,
            timeout_ms: watch.timeout().as_millis() as u64,
            last_io_ms_ago: job.last_io(&self.table, now).map(|io| (io.seconds_ago * 1000.0) as u64),
            has_processes: watch.has_processes(),
            holds_off: watch.holds_off_others(now) || job.seen.in_prolog,
            only_reports: watch.restrains_others(node),
            launched: watch.memory().launched,
            target_seen: watch.memory().target_seen,
            unknown: None,
        })
    }
}
