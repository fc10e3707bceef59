//! Asks a job's other nodes and the controller, and answers when another node asks.

use super::{Context, Engine};
use crate::daemon::job::{Job, JobRef, Origin};
use crate::daemon::metrics::ErrorKind;
use crate::os;
use crate::slurm::{Answer, Question, Round};
use crate::watchdog::{Consultation, Finding, Moment, Restraint, Role};
use detector_client::policy::Scope;
use detector_client::text::printable;
use std::time::Duration;
use tokio::sync::oneshot;

impl Engine {
    pub(in crate::daemon) fn answer_peer(&mut self, question: &Question) -> oneshot::Receiver<Answer> {
        let (sender, answer) = oneshot::channel();
        let watched = self.jobs.get(&question.name()).filter(|job| job.slurm().is_some()).map(|job| job.reference());
        if let Some(reference) = watched {
            self.track(&reference, false);
            self.update(&reference, |job, _| {
                job.askers.retain(|asker| !asker.is_closed());
                job.askers.push(sender);
                job.watch.request_sample();
            });
        } else {
            let named = self.context.cluster.as_ref().and_then(|cluster| cluster.config.node.clone());
            let node = named.or_else(|| self.context.slurm.node.clone()).unwrap_or_else(crate::slurm::short_host_name);
            let (question, hierarchies) = (question.clone(), self.context.hierarchies.clone());
            self.context.work.spawn_blocking(move || sender.send(question.answer_for_unknown_job(node, &hierarchies)));
        }
        answer
    }

    fn consulted(&mut self, reference: &JobRef, asked: Moment, round: Round) {
        let Some((job, context)) = self.job_mut(reference) else { return };
        let Some(slurm) = job.slurm().cloned() else { return };
        if !slurm.asked && round.record.as_ref().is_some_and(|record| !record.is_batch) {
            context.slurm.passed_over.insert(slurm.id, slurm.run);
            self.remove(&reference.name, "exempt", "it is interactive and did not ask to be watched");
            return;
        }
        let running = round.record.as_ref().filter(|record| record.is_running());
        let corrected = running.and_then(|record| slurm.corrected_by(&record.nodes));
        let (mut finding, newly_lost) = job.enquiries.conclude(round, job.watch.policy().scope == Scope::Lead);
        // The round left out some of the job's nodes, and this node may not be the first after all.
        if let Some(corrected) = corrected {
            job.registration.origin = Origin::Slurm(Box::new(corrected));
            context.assign_role(job, job.watch.policy().scope);
            context.save(job);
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
    pub(super) fn consult(&mut self, job: &Job, silence: Duration, now: Moment) {
        let Some(slurm) = job.slurm() else { return };
        let cluster = self.cluster.clone().filter(|_| job.watch.role() == Role::Lead);
        let (scheduler, engine, reference) = (self.scheduler(slurm), self.handle.clone(), job.reference());
        self.work.spawn(async move {
            let round = Round::ask(&scheduler, cluster.as_ref(), silence).await;
            engine.tell(move |engine| engine.consulted(&reference, now, round));
        });
    }

    pub(super) fn answer_askers(&mut self, job: &mut Job) {
        let Some(slurm) = job.slurm().filter(|_| !job.askers.is_empty()) else { return };
        let (now, watch) = (os::now(), &job.watch);
        let node = self.node(now);
        let answer = Answer {
            node: slurm.node.clone(),
            state: watch.state().name().into(),
            silence_ms: watch.idle(now).as_millis() as u64,
            timeout_ms: watch.timeout().as_millis() as u64,
            last_io_ms_ago: job.last_io(&self.table, now).map(|io| (io.seconds_ago * 1000.0) as u64),
            has_processes: watch.has_processes(),
            holds_off: watch.holds_off_others(now) || node.restraint == Some(Restraint::UnseenRoute),
            only_reports: watch.restrains_others(&node),
            launched: watch.memory().launched,
            target_seen: watch.memory().target_seen,
        };
        for asker in job.askers.drain(..) {
            let _ = asker.send(answer.clone());
        }
    }
}
