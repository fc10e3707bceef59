//! Finds the jobs to watch: whole ones in the spool, and steps through the plugin.

use std::collections::BTreeSet;

use detector_client::policy::Settings;
use detector_client::protocol::{Refusal, RefusalKind, Reply};
use detector_core::{EndCause, Unknown};
use tracing::{error, warn};

use super::allocation::Allocation;
use super::commands::{Commands, Shared};
use super::comment::Asked;
use super::job::SlurmJob;
use super::spool::Spool;
use crate::scheduler::{Host, HostCall, NewJob};

#[derive(Default)]
pub struct Discovery {
    pub shared: Shared,
    /// What Slurm calls this node, once a prolog has said.
    pub node: Option<String>,
    /// The jobs whose files in the spool cannot be read.
    pub unreadable: BTreeSet<u32>,
}

/// The watched jobs and steps whose names begin with `prefix`.
fn watched(host: &dyn Host, prefix: &str) -> Vec<SlurmJob> {
    host.jobs(prefix).filter_map(|job| Some(job.scheduled_as::<Allocation>()?.job())).collect()
}

impl Discovery {
    /// Picks up the jobs that started, and drops those that ended, while the hooks could not reach the daemon.
    pub fn sync_all(&mut self, host: &mut dyn Host) {
        let spooled = Spool::beside(host.site().socket).jobs().unwrap_or_else(|cause| {
            let message = format!("Slurm jobs that started while the daemon was away are not watched: {cause:#}");
            host.note_unreadable(None, message);
            Vec::new()
        });
        let known = watched(host, "").into_iter().map(|job| job.id);
        let ids: BTreeSet<u32> = spooled.into_iter().chain(known).chain(self.unreadable.clone()).collect();
        for id in ids {
            self.sync(host, id);
        }
    }

    /// Brings one job, and its steps, up to date with its file in the spool.
    pub fn sync(&mut self, host: &mut dyn Host, id: u32) {
        // A file that cannot be read does not say that the job has ended.
        let Ok(spooled) = self.read_spool(host, id) else { return };
        let name = id.to_string();
        for known in [watched(host, &format!("{id}.")), watched_as(host, &name).into_iter().collect()].concat() {
            if spooled.as_ref().is_none_or(|job| job.run != known.run) {
                host.unwatch(&known.name(), EndCause::Epilog, "Slurm has ended it");
            } else if !known.asked && !self.site_watches(host, &known) {
                host.unwatch(&known.name(), EndCause::Exempt, "the site no longer watches it");
            }
        }
        match spooled {
            Some(job) if watched_as(host, &name).is_none() => self.admit(host, job),
            Some(_) => {}
            None => drop(self.shared.lock().passed_over.remove(&id)),
        }
    }

    /// The plugin sees a step start. It is watched by itself if it has an `--iostall` of its own.
    pub fn step(
        &mut self,
        host: &mut dyn Host,
        id: u32,
        step: Option<u32>,
        option: Option<&str>,
        nodes: &str,
    ) -> Reply {
        let spooled = self.read_spool(host, id);
        let Ok(Some(job)) = spooled else {
            let cause = spooled
                .map_or(Unknown::Spool.explanation(), |_| "the node's Prolog does not run `iostall slurm prolog`");
            let note = format!("this job is not watched: {cause}");
            return Reply::Step { watched: false, notes: option.map(|_| note).into_iter().collect(), job_option: None };
        };
        self.sync(host, id);
        let job_option = job.option.clone();
        let reply = |watched, notes| Reply::Step { watched, notes, job_option };
        // A step inherits the job's option, and only a different one is the step's own.
        let Some((step, text)) = step.zip(option).filter(|(_, text)| Some(*text) != job.option.as_deref()) else {
            let is_at_risk = host.job(&job.name()).is_some_and(|known| known.policy.ends_hung_jobs());
            return reply(is_at_risk || watched_as(host, &job.name()).is_some_and(|known| known.asked), Vec::new());
        };
        // The step's host list comes from its environment, which the user controls.
        let (allocated, job_in_doubt) = (job.node_set(), job.nodes_in_doubt);
        let mut step = SlurmJob { step: Some(step), nodes: nodes.to_owned(), asked: true, ..job };
        step.nodes_in_doubt = !step.node_set().is_subset(&allocated);
        let result = if step.heterogeneous {
            Err(RefusalKind::Invalid.because("it is part of a heterogeneous job"))
        } else if step.nodes_in_doubt && !job_in_doubt {
            Err(RefusalKind::Invalid.because("it names nodes that are not the job's"))
        } else {
            self.watch(host, &step, text)
        };
        match result {
            Ok(notes) => reply(true, if step.is_lead() { notes } else { Vec::new() }),
            Err(refusal) => reply(false, vec![format!("this step is not watched: {refusal}")]),
        }
    }

    /// A file that cannot be read is reported once.
    fn read_spool(&mut self, host: &mut dyn Host, id: u32) -> Result<Option<SlurmJob>, ()> {
        match Spool::beside(host.site().socket).read(id) {
            Ok(job) => {
                self.unreadable.remove(&id);
                Ok(job)
            }
            Err(cause) => {
                if self.unreadable.insert(id) {
                    let name = id.to_string();
                    let consequence = if host.job(&name).is_some() { "is watched as it was" } else { "is not watched" };
                    host.note_unreadable(
                        Some(&name),
                        format!("{}, so it {consequence}: {cause:#}", Unknown::Spool.explanation()),
                    );
                }
                Err(())
            }
        }
    }

    fn site_watches(&self, host: &dyn Host, job: &SlurmJob) -> bool {
        self.shared.lock().config.watches(job, host.site().limits.allow_opt_out)
    }

    /// Watches a new job as its owner asks, or else as the site does, and tells the owner what they may not expect.
    fn admit(&mut self, host: &mut dyn Host, mut job: SlurmJob) {
        self.node = Some(job.node.clone());
        if self.shared.lock().passed_over.get(&job.id) == Some(&job.run) {
            return;
        }
        if let Some(fact) = self.shared.lock().config.lacks(&job) {
            warn!(
                "Slurm job {}: a rule goes by its {fact}, which Slurm has not told, so the site kills none such",
                job.id
            );
            host.remote().tell(HostCall::CountError);
        }
        if self.shared.lock().config.rules_disagree(&job) {
            warn!(
                "Slurm job {}: the rules for its partitions, QOS or reservations disagree, so the site does not kill it",
                job.id
            );
        }
        let mut notes = Vec::new();
        let request = job.request();
        if request == Asked::Off && !host.site().limits.allow_opt_out {
            notes.push("this site does not let jobs opt out".to_owned());
        }
        let mut is_watched = false;
        if let Asked::Policy(text) = &request {
            job.asked = true;
            match self.watch(host, &job, text) {
                Ok(more) => (notes, is_watched) = (more, true),
                Err(refusal) => notes.push(format!("the request to watch this job is refused: {refusal}")),
            }
        }
        if !is_watched {
            job.asked = false;
            if self.site_watches(host, &job) {
                let result = self.watch(host, &job, "");
                is_watched =
                    result.inspect_err(|refusal| error!("Slurm job {} is not watched: {refusal}", job.id)).is_ok();
                if is_watched && !notes.is_empty() {
                    notes.push("the site's policy applies instead".to_owned());
                }
            }
        }
        if !is_watched && !notes.is_empty() {
            notes.push("the job is not watched".into());
            self.shared.lock().passed_over.insert(job.id, job.run.clone());
        }
        if !notes.is_empty() && job.is_lead() {
            let text = notes.join("; ");
            // The notes quote the request. Slurm shows a comment to every user, but not the plugin's option.
            if job.option.is_none() {
                warn!("Slurm job {}: {text}", job.id);
            } else {
                warn!("Slurm job {}: its output gets a note on its --iostall option", job.id);
            }
            let (site, commands) = (host.site(), Commands::new(job, self.shared.clone(), host.remote()).optional());
            tokio::spawn(commands.notify_once_started(text, site.hierarchies.clone(), Spool::beside(site.socket)));
        }
    }

    /// `text` is the user's, so the site's limits apply. Returns notes for the user.
    fn watch(&self, host: &mut dyn Host, job: &SlurmJob, text: &str) -> Result<Vec<String>, Refusal> {
        let settings = Settings::parse_owners(text).map_err(|cause| RefusalKind::Invalid.because(cause))?;
        if host.job(&job.name()).is_some() {
            return Err(RefusalKind::Invalid.because("another job on this node has its name"));
        }
        let remarks = settings.remarks();
        let scheduled = Box::new(Allocation::new(job.clone(), self.shared.clone(), host.remote()));
        // On any other node, a job may well never have a step.
        let new = NewJob { is_starting: job.is_lead(), ..NewJob::new(job.name(), job.uid, settings, scheduled) };
        let granted =
            self.shared.lock().config.policy_for(&SlurmJob { asked: false, ..job.clone() }, host.site().policy());
        host.site().check_request(&granted, &new)?;
        host.watch(new, if job.asked { "slurm-asked" } else { "slurm-site" })?;
        Ok([remarks, host.notes_on(&job.name())].concat())
    }
}

fn watched_as(host: &dyn Host, name: &str) -> Option<SlurmJob> {
    Some(host.job(name)?.scheduled_as::<Allocation>()?.job())
}
