//! Joins Slurm to the engine: takes jobs from the spool and steps from the plugin, and consults and answers nodes.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use detector_client::policy::{Key, Scope, Settings};
use detector_client::protocol::{Reason, Refusal, RefusalKind, Reply};
use detector_client::text::printable;
use tokio::sync::oneshot;
use tracing::{error, warn};

use super::{Context, Engine};
use crate::daemon::job::{Job, JobRef, Origin, Registration};
use crate::daemon::metrics::ErrorKind;
use crate::os;
use crate::slurm::{Answer, Asked, Question, Round, Scheduler, SlurmJob, Spool};
use crate::watchdog::{Consultation, Moment, Restraint, Role};

pub(super) const NO_ACTIONS: &str =
    "action needs a process of yours to run in: start the program with `iostall run --action ...`";

#[derive(Default)]
pub struct Known {
    /// The run of each job that has been decided on and is not watched, so that its owner is told only once.
    passed_over: HashMap<u32, String>,
    /// What Slurm calls this node, once a prolog has said.
    node: Option<String>,
}

impl Engine {
    /// Picks up the jobs that started, and drops those that ended, while the hooks could not reach the daemon.
    pub fn sync_spool(&mut self) {
        let known = self.jobs.values().filter_map(|job| Some(job.slurm()?.id));
        let ids: BTreeSet<u32> = Spool::beside(&self.context.config.socket).jobs().into_iter().chain(known).collect();
        ids.into_iter().for_each(|id| self.sync_slurm_job(id));
    }

    fn spooled(&mut self, id: u32) -> Option<SlurmJob> {
        Spool::beside(&self.context.config.socket).read(id).unwrap_or_else(|cause| {
            error!("Slurm job {id} is not watched: {cause:#}");
            self.context.counters.error(ErrorKind::Scheduler);
            None
        })
    }

    pub(super) fn sync_slurm_job(&mut self, id: u32) {
        let spooled = self.spooled(id);
        let run = spooled.as_ref().map(|job| job.run.as_str());
        let is_wanted =
            |job: &SlurmJob| job.step.is_some() || self.context.config.slurm.watches(job, &self.context.config.limits);
        let named =
            self.jobs.range(id.to_string()..format!("{id}/")).filter_map(|(name, job)| Some((name, job.slurm()?)));
        let over: Vec<(String, bool)> = named
            .filter(|(_, job)| job.id == id && (Some(job.run.as_str()) != run || !is_wanted(job)))
            .map(|(name, job)| (name.clone(), Some(job.run.as_str()) == run))
            .collect();
        for (name, is_running) in over {
            let (reason, why) =
                if is_running { ("exempt", "the site no longer watches it") } else { ("epilog", "Slurm has ended it") };
            self.remove(&name, reason, why);
        }
        match spooled {
            Some(job) if self.jobs.get(&job.name()).is_none_or(|known| known.slurm().is_none()) => self.admit(job),
            Some(_) => {}
            None => drop(self.context.slurm.passed_over.remove(&id)),
        }
    }

    fn admit(&mut self, mut job: SlurmJob) {
        self.context.slurm.node = Some(job.node.clone());
        if self.context.slurm.passed_over.get(&job.id) == Some(&job.run) {
            return;
        }
        let mut notes = Vec::new();
        let request = job.request();
        if request == Asked::Off && !self.context.config.limits.allow_opt_out {
            notes.push("this site does not let jobs opt out".to_owned());
        }
        let mut watched = false;
        if let Asked::Policy(text) = &request {
            job.asked = true;
            match self.watch_slurm(&job, text) {
                Ok(more) => (notes, watched) = (more, true),
                Err(refusal) => notes.push(format!("the request to watch this job is refused: {refusal}")),
            }
        }
        if !watched {
            job.asked = false;
            if self.context.config.slurm.watches(&job, &self.context.config.limits) {
                let result = self.watch_slurm(&job, "");
                watched =
                    result.inspect_err(|refusal| error!("Slurm job {} is not watched: {refusal}", job.id)).is_ok();
                notes.extend((watched && !notes.is_empty()).then(|| "the site's policy applies instead".to_owned()));
            }
        }
        if !watched && !notes.is_empty() {
            notes.push("the job is not watched".into());
            self.context.slurm.passed_over.insert(job.id, job.run.clone());
        }
        if !notes.is_empty() && job.is_first_node() {
            let text = notes.join("; ");
            warn!("Slurm job {}: {text}", job.id);
            let (scheduler, hierarchies) = (self.context.scheduler(&job), self.context.hierarchies.clone());
            let spool = Spool::beside(&self.context.config.socket);
            self.context.work.spawn(async move { scheduler.notify_once_started(&text, &hierarchies, &spool).await });
        }
    }

    /// `text` is the user's, so the site's limits apply. Returns notes for the user.
    fn watch_slurm(&mut self, job: &SlurmJob, text: &str) -> Result<Vec<String>, Refusal> {
        let settings = Settings::parse(text).map_err(|cause| RefusalKind::Invalid.because(cause))?;
        if settings.has(Key::Action) {
            return Err(RefusalKind::Denied.because(NO_ACTIONS));
        }
        if self.jobs.contains_key(&job.name()) {
            return Err(RefusalKind::Invalid.because("another job on this node has its name"));
        }
        let origin = Origin::Slurm(Box::new(job.clone()));
        let registration = Registration::new(job.name(), job.uid, &self.context.boot_id, origin, settings);
        let (config, wanted) = (&self.context.config, self.context.policy_of(&registration).0);
        let unasked = SlurmJob { asked: false, ..job.clone() };
        let imposed = job.step.is_none() && config.slurm.watches(&unasked, &config.limits);
        config.limits.check_policy(&config.slurm.policy_for(&unasked, config.site_policy()), &wanted, imposed)?;
        let reference = self.register(registration, if job.asked { "slurm-asked" } else { "slurm-site" })?;
        Ok(self.job_mut(&reference).map(|(job, context)| context.notes_on(job)).unwrap_or_default())
    }

    pub(super) fn slurm_step(&mut self, id: u32, step: Option<u32>, option: Option<String>, nodes: String) -> Reply {
        let Some(job) = self.spooled(id) else {
            let note = "this job is not watched: the node's Prolog does not run `iostall slurm prolog`";
            return Reply::Step { watched: false, notes: option.map(|_| note.to_owned()).into_iter().collect() };
        };
        self.sync_slurm_job(id);
        // A step inherits the job's option, and only a different one is the step's own.
        let Some((step, text)) = step.zip(option).filter(|(_, text)| Some(text) != job.option.as_ref()) else {
            let node = self.context.node(os::now());
            let is_at_stake = |known: &Job| known.watch.restraint(Reason::NoIo, &node) != Some(Restraint::Policy);
            let watched =
                self.jobs.get(&job.name()).is_some_and(|it| it.slurm().is_some_and(|it| it.asked) || is_at_stake(it));
            return Reply::Step { watched, notes: Vec::new() };
        };
        // The step's host list comes from its environment, which is the user's.
        let allocated: BTreeSet<String> = job.other_nodes().into_iter().collect();
        let step = SlurmJob { step: Some(step), nodes, asked: true, ..job };
        let result = match step.heterogeneous {
            true => Err(RefusalKind::Invalid.because("it is part of a heterogeneous job")),
            false if !step.other_nodes().iter().all(|node| allocated.contains(node)) => {
                Err(RefusalKind::Invalid.because("it names nodes that are not the job's"))
            }
            false => self.watch_slurm(&step, &text),
        };
        match result {
            Ok(notes) => Reply::Step { watched: true, notes: if step.is_first_node() { notes } else { Vec::new() } },
            Err(refusal) => Reply::Step { watched: false, notes: vec![format!("this step is not watched: {refusal}")] },
        }
    }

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
            let _ = sender.send(question.answer_for_unknown_job(node, &self.context.hierarchies));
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
        let (finding, newly_lost) = job.enquiries.conclude(round, job.watch.policy().scope == Scope::Lead);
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
    pub(super) fn scheduler(&self, job: &SlurmJob) -> Scheduler {
        let engine = self.handle.clone();
        Scheduler::new(job.clone(), &self.config.slurm, move || engine.count_error(ErrorKind::Scheduler))
    }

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
            timeout_ms: watch.policy().timeout.as_millis() as u64,
            last_io_ms_ago: job.last_io(&self.table, now).map(|io| (io.seconds_ago * 1000.0) as u64),
            has_processes: watch.has_processes(),
            holds_off: watch.holds_off_others(now) || node.restraint == Some(Restraint::UnseenRoute),
            only_reports: node.restraint.is_some() || watch.restraint(Reason::NoIo, &node) == Some(Restraint::Policy),
            launched: watch.memory().launched,
            target_seen: watch.memory().target_seen,
        };
        for asker in job.askers.drain(..) {
            let _ = asker.send(answer.clone());
        }
    }
}
