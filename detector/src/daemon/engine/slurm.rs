//! Joins Slurm to the engine: takes jobs from the spool and steps from the plugin.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use detector_client::policy::{Outcome, Settings};
use detector_client::protocol::{Event, Reason, Refusal, RefusalKind, Reply};
use detector_client::text::printable;
use tracing::{error, warn};

use super::{Context, Engine};
use crate::core::{MonotonicTime, Restraint, Unknown};
use crate::daemon::job::{Job, Origin, Registration};
use crate::daemon::metrics::ErrorKind;
use crate::os;
use crate::scheduler::slurm::{Asked, Scheduler, SharedRateLimit, SlurmJob, Spool};

/// A site's own prolog can take this long, and the job gets its cgroup only after that.
const SHORTEST_WAIT_FOR_CGROUP: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Known {
    /// The run of each job that has been decided on and is not watched, so that its owner is told only once.
    pub passed_over: HashMap<u32, String>,
    /// What Slurm calls this node, once a prolog has said.
    pub node: Option<String>,
    /// The jobs whose files in the spool cannot be read.
    pub unreadable: BTreeSet<u32>,
    pub rate_limit: SharedRateLimit,
}

impl Engine {
    /// Picks up the jobs that started, and drops those that ended, while the hooks could not reach the daemon.
    pub fn sync_spool(&mut self) {
        let known = self.jobs.values().filter_map(|job| Some(job.slurm()?.id));
        let spooled = Spool::beside(&self.context.config.socket).jobs().unwrap_or_else(|cause| {
            error!("Slurm jobs that started while the daemon was away are not watched: {cause:#}");
            self.context.counters.error(ErrorKind::Scheduler);
            self.context.counters.unknowns[Unknown::Spool as usize] += 1;
            Vec::new()
        });
        let ids: BTreeSet<u32> =
            spooled.into_iter().chain(known).chain(self.context.slurm.unreadable.clone()).collect();
        ids.into_iter().for_each(|id| self.sync_slurm_job(id));
    }

    fn spooled(&mut self, id: u32) -> Result<Option<SlurmJob>, ()> {
        let context = &mut self.context;
        let cause = match Spool::beside(&context.config.socket).read(id) {
            Ok(job) => {
                context.slurm.unreadable.remove(&id);
                return Ok(job);
            }
            Err(cause) => cause,
        };
        if context.slurm.unreadable.insert(id) {
            let known = self.jobs.get(&id.to_string());
            let fate = if known.is_some() { "is watched as it was" } else { "is not watched" };
            context.counters.error(ErrorKind::Scheduler);
            context.counters.unknowns[Unknown::Spool as usize] += 1;
            context.journal.record(Event {
                time: os::timestamp(),
                job: id.to_string(),
                event: "unknown".into(),
                reason: Unknown::Spool.name().into(),
                message: printable(&format!("{}, so it {fate}: {cause:#}", Unknown::Spool.explanation())),
                uid: known.map_or(0, |job| job.registration.uid),
                longest_gap_seconds: None,
                suggested_timeout_seconds: None,
            });
        }
        Err(())
    }

    pub(super) fn sync_slurm_job(&mut self, id: u32) {
        // A file that cannot be read does not say that the job has ended.
        let Ok(spooled) = self.spooled(id) else { return };
        let run = spooled.as_ref().map(|job| job.run.as_str());
        let is_wanted = |job: &SlurmJob| job.asked || self.context.site_watches(job);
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
            if self.context.site_watches(&job) {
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
        if !notes.is_empty() && job.is_lead() {
            let text = notes.join("; ");
            warn!("Slurm job {}: {text}", job.id);
            self.context.notify_once_started(&job, text);
        }
    }

    /// `text` is the user's, so the site's limits apply. Returns notes for the user.
    fn watch_slurm(&mut self, job: &SlurmJob, text: &str) -> Result<Vec<String>, Refusal> {
        let settings = Settings::parse_owners(text).map_err(|cause| RefusalKind::Invalid.because(cause))?;
        if self.jobs.contains_key(&job.name()) {
            return Err(RefusalKind::Invalid.because("another job on this node has its name"));
        }
        let (origin, remarks) = (Origin::Slurm(Box::new(job.clone())), settings.remarks());
        let registration = Registration::new(job.name(), job.uid, &self.context.boot_id, origin, settings);
        let (config, wanted) = (&self.context.config, self.context.policy_of(&registration).0);
        let unasked = SlurmJob { asked: false, ..job.clone() };
        let imposed = self.context.is_imposed(&registration.origin);
        config.limits.check_policy(&config.slurm.policy_for(&unasked, config.site_policy()), &wanted, imposed)?;
        let reference = self.register(registration, if job.asked { "slurm-asked" } else { "slurm-site" })?;
        let Some((watched, context)) = self.job_mut(&reference) else { return Ok(Vec::new()) };
        watched.cgroup_due = job.is_lead().then(|| os::now() + wanted.timeout.max(SHORTEST_WAIT_FOR_CGROUP));
        Ok([remarks, context.notes_on(watched)].concat())
    }

    pub(super) fn slurm_step(&mut self, id: u32, step: Option<u32>, option: Option<String>, nodes: String) -> Reply {
        let spooled = self.spooled(id);
        let Ok(Some(job)) = spooled else {
            let cause = spooled
                .map_or(Unknown::Spool.explanation(), |_| "the node's Prolog does not run `iostall slurm prolog`");
            let note = format!("this job is not watched: {cause}");
            return Reply::Step { watched: false, notes: option.map(|_| note).into_iter().collect(), job_option: None };
        };
        self.sync_slurm_job(id);
        let job_option = job.option.clone();
        let reply = |watched, notes| Reply::Step { watched, notes, job_option };
        // A step inherits the job's option, and only a different one is the step's own.
        let Some((step, text)) = step.zip(option).filter(|(_, text)| Some(text) != job.option.as_ref()) else {
            let node = self.context.node(os::now());
            let is_at_stake = |known: &Job| known.watch.restraint(Reason::NoIo, &node) != Some(Restraint::Policy);
            let watched =
                self.jobs.get(&job.name()).is_some_and(|it| it.slurm().is_some_and(|it| it.asked) || is_at_stake(it));
            return reply(watched, Vec::new());
        };
        // The step's host list comes from its environment, which is the user's.
        let (allocated, job_in_doubt) = (job.node_set(), job.nodes_in_doubt);
        let mut step = SlurmJob { step: Some(step), nodes, asked: true, ..job };
        step.nodes_in_doubt = !step.node_set().is_subset(&allocated);
        let result = match step.heterogeneous {
            true => Err(RefusalKind::Invalid.because("it is part of a heterogeneous job")),
            false if step.nodes_in_doubt && !job_in_doubt => {
                Err(RefusalKind::Invalid.because("it names nodes that are not the job's"))
            }
            false => self.watch_slurm(&step, &text),
        };
        match result {
            Ok(notes) => reply(true, if step.is_lead() { notes } else { Vec::new() }),
            Err(refusal) => reply(false, vec![format!("this step is not watched: {refusal}")]),
        }
    }

    /// Lets a step's policy override its job's, and tells of a job whose cgroup is not found.
    pub(super) fn attend_to_slurm_jobs(&mut self, now: MonotonicTime) {
        let mut allowances: HashMap<u32, Duration> = HashMap::new();
        for job in self.jobs.values().filter(|job| job.cgroup.is_some()) {
            let Some(step) = job.slurm().filter(|it| it.step.is_some()) else { continue };
            let (policy, longest) = (job.watch.policy(), allowances.entry(step.id).or_default());
            *longest = policy.timeout.max(policy.startup.unwrap_or_default()).max(*longest);
        }
        for job in self.jobs.values_mut() {
            if let Some(id) = job.slurm().filter(|it| it.step.is_none()).map(|it| it.id) {
                job.watch.set_step_allowance(allowances.get(&id).copied().unwrap_or_default(), now);
            }
            if job.cgroup_due.take_if(|due| now >= *due).is_some() && job.registration.cgroup.is_none() {
                self.context.miss_cgroup(job);
            }
        }
    }
}

impl Context {
    pub(super) fn site_watches(&self, job: &SlurmJob) -> bool {
        self.config.slurm.watches(job, self.config.limits.allow_opt_out)
    }

    pub(super) fn correct(&mut self, job: &mut Job, corrected: SlurmJob) {
        job.registration.origin = Origin::Slurm(Box::new(corrected));
        self.assign_role(job, job.watch.policy().scope);
        self.save(job);
    }

    pub(super) fn learn_from_cgroup(&mut self, job: &mut Job) {
        if let Some(corrected) =
            job.slurm().zip(job.cgroup.as_ref()).and_then(|(it, cgroup)| it.corrected_by_cgroup(cgroup))
        {
            self.correct(job, corrected);
        }
    }

    fn miss_cgroup(&mut self, job: &mut Job) {
        // On one of several nodes, a job may well have no step.
        let Some(slurm) = job.slurm().filter(|slurm| slurm.is_lead()) else { return };
        let text = printable(&format!(
            "no cgroup of this job has appeared on {}, so anything that runs there is not watched: `iostall doctor` checks the node",
            slurm.node
        ));
        warn!("Slurm job {}: {text}", job.name());
        self.counters.error(ErrorKind::Cgroup);
        self.tell_owner(job, text, Outcome::Report);
    }

    pub(super) fn scheduler(&self, job: &SlurmJob) -> Scheduler {
        let engine = self.handle.clone();
        Scheduler::new(job.clone(), &self.config.slurm, self.slurm.rate_limit.clone(), move || {
            engine.count_error(ErrorKind::Scheduler)
        })
    }
}
