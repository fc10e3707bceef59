//! What the daemon does for a scheduler.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use detector_client::policy::Outcome;
use detector_client::protocol::{Reason, Refusal, Reply, State};
use detector_client::text::printable;
use detector_core::{EndCause, JobEvent, PersistedState, Restraint, Role, Unknown};
use tracing::error;

use super::job::RegisteredJob;
use super::lifecycle::waits_for_cgroup;
use super::message::Message;
use super::metrics::ErrorKind;
use super::policy::Layers;
use super::registration::Registration;
use super::requests::{change_pause, not_stored};
use super::supervisor::Supervisor;
use crate::caller::{Response, no_such_job};
use crate::os;
use crate::scheduler::{Adjustments, CONVENTIONS, Host, HostCall, NewJob, Remote, Site, TenantSocket, WatchedJob};

impl Host for Supervisor {
    fn site(&self) -> Site<'_> {
        let (config, hierarchies) = (&self.resources.config, &self.resources.hierarchies);
        Site {
            hierarchies,
            conventions: CONVENTIONS,
            socket: &config.socket,
            limits: &config.limits,
            settings: &config.policy,
            node: self.resources.node_name(),
            peer_port: config.cluster.as_ref().map(|cluster| cluster.listen.port()),
            action_timeout: config.action_timeout.0,
        }
    }

    fn remote(&self) -> Remote {
        let mailbox = self.resources.mailbox.clone();
        Remote(Arc::new(move |call| mailbox.send(Message::FromScheduler(call))))
    }

    fn job(&self, name: &str) -> Option<WatchedJob<'_>> {
        self.describe(self.jobs.named(name)?)
    }

    fn jobs<'a>(&'a self, prefix: &'a str) -> Box<dyn Iterator<Item = WatchedJob<'a>> + 'a> {
        Box::new(self.jobs.with_prefix(prefix).filter_map(|job| self.describe(job)))
    }

    fn watch(&mut self, job: NewJob, reason: &str) -> Result<(), Refusal> {
        let NewJob { name, uid, settings, scheduled, is_starting, command, is_trial, adjustments } = job;
        let mut persisted = PersistedState::default();
        persisted.paused_until = adjustments.paused_until;
        let boot_id = self.resources.boot_id.clone();
        self.register(
            Registration {
                name,
                uid,
                boot_id,
                layers: Layers::new(settings, adjustments.changes),
                persisted,
                pauses: adjustments.pauses,
                command,
                is_trial,
                watched_since: Some(os::now()),
                ..Registration::default()
            },
            scheduled,
            reason,
            is_starting,
        )
    }

    fn rewatch(&mut self, new: NewJob, reason: &str) -> Result<(), Refusal> {
        let NewJob { name, uid, settings, scheduled, is_starting, .. } = new;
        let job = self.jobs.named(&name).ok_or_else(|| no_such_job(&name))?;
        let update = |registration: &mut Registration| {
            registration.uid = uid;
            registration.layers.register_again(&settings, &*scheduled);
        };
        let (id, candidates) = (job.id, scheduled.cgroup_candidates(&self.resources.hierarchies));
        // It may be the job's next run, which must not get the rest of this kill.
        let is_being_killed = self.core.job(id).is_some_and(|decided| decided.state() == State::Killing);
        let stays = candidates == job.cgroup_candidates && (job.cgroup.is_some() || waits_for_cgroup(&*scheduled));
        if stays && !is_being_killed {
            self.amend(id, update)?;
            let profile = scheduled.profile();
            self.jobs.get_mut(id).ok_or_else(|| no_such_job(&name))?.scheduled = scheduled;
            self.apply_policy(id)?;
            self.dispatch_for(id, JobEvent::ProfileChanged(profile));
            self.dispatch_for(id, JobEvent::WatchedAgain);
            return Ok(());
        }

        self.locate(&name, &*scheduled)?;
        let why = if stays { "it is watched afresh" } else { "it is watched in another cgroup from now on" };
        let (old, was_scheduled) = self.remove(id, EndCause::Moved, why).ok_or_else(|| no_such_job(&name))?;
        let mut moved =
            Registration { persisted: PersistedState::default(), pauses: Default::default(), ..old.clone() };
        update(&mut moved);
        self.register(moved, scheduled, reason, is_starting).inspect_err(|_| self.restore(old, was_scheduled))
    }

    fn unwatch(&mut self, name: &str, cause: EndCause, why: &str) {
        if let Some(job) = self.jobs.named(name) {
            self.remove(job.id, cause, why);
        }
    }

    fn adjustments(&self, name: &str) -> Adjustments {
        let Some(job) = self.jobs.named(name) else { return Adjustments::default() };
        let paused_until = self.core.job(job.id).and_then(|decided| decided.persisted().paused_until);
        Adjustments {
            changes: job.registration.layers.changes().clone(),
            paused_until,
            pauses: job.registration.pauses.clone(),
        }
    }

    fn pause(&mut self, name: &str, label: &str, length: Option<Duration>) -> Result<(), Refusal> {
        let job = self.jobs.named(name).ok_or_else(|| no_such_job(name))?;
        if length.is_none() && job.registration.pauses.names().all(|it| it != label) {
            return Ok(());
        }
        change_pause(self, job.id, Some(label), length.map(|length| os::now() + length))
    }

    fn listen_beside(&mut self, pid: u32, tenant: &str) -> anyhow::Result<TenantSocket> {
        self.resources.tenant_sockets.as_mut().context("the daemon is still starting")?.listen_beside(pid, tenant)
    }

    fn refresh_cgroup(&mut self, name: &str) {
        if let Some(job) = self.jobs.named(name) {
            self.track(job.id, false);
        }
    }

    fn notes_on(&self, name: &str) -> Vec<String> {
        let Some((job, decided)) = self.jobs.named(name).and_then(|job| Some((job, self.core.job(job.id)?))) else {
            return Vec::new();
        };
        let (node, mut notes) = (self.core.view(decided, os::now()), Vec::new());
        let is_worth_a_note = |restraint: &Restraint| match restraint {
            // A scheduler can write the note to the job's output only when the outage is over.
            Restraint::Unknown(Unknown::Mount) => decided.role() == Role::Alone,
            Restraint::TargetUnmatched | Restraint::PatternUnmatched => false,
            _ => decided.role() != Role::Follower,
        };
        let would_end_job = decided.policy().on_stall != Outcome::Report;
        if let Some(restraint) =
            decided.lasting_restraint(Reason::NoIo, &node).filter(|it| would_end_job && is_worth_a_note(it))
        {
            let why = self.resources.brake.annotate(restraint, decided.explain(restraint, &node));
            notes.push(format!("a stall will only be reported, because {why}"));
        }
        let asked =
            job.scheduled.site_policy(self.resources.config.site_policy()).with(&job.registration.layers.settings());
        if asked.on_stall == Outcome::Requeue && !decided.profile().can_requeue {
            notes.push("only a scheduler's batch job can be requeued, so a stall will kill this one".into());
        }
        if job.registration.has_leftovers() {
            notes.push(
                "the command has ended, so what it left may have a shorter timeout: `iostall pause` holds that".into(),
            );
        }
        notes
    }

    fn once_in_force(&self, mut notes: Vec<String>, reply: Box<dyn FnOnce(Vec<String>) -> Reply + Send>) -> Response {
        let (store, attached) = (self.resources.store.clone(), self.resources.probes.until_attached());
        Response::later(async move {
            notes.extend(attached.await);
            notes.extend(store.flush().await.err().map(not_stored));
            Ok(reply(notes))
        })
    }

    fn note_unreadable(&mut self, job: Option<&str>, message: String) {
        self.resources.counters.error(ErrorKind::Scheduler);
        self.resources.counters.unknowns[Unknown::Spool as usize] += 1;
        let Some(name) = job else { return error!("{message}") };
        let uid = self.jobs.named(name).map_or(0, |job| job.registration.uid);
        let about = Registration { name: name.to_owned(), uid, ..Registration::default() };
        self.resources.journal.record(about.event("unknown", Unknown::Spool.name(), printable(&message)));
    }
}

impl Supervisor {
    pub fn answer_scheduler(&mut self, call: HostCall) {
        match call {
            HostCall::CountError => self.resources.counters.error(ErrorKind::Scheduler),
            HostCall::HasOutage(reply) => _ = reply.send(self.core.node().has_outage()),
            HostCall::Sync => self.resources.wants_sync = true,
            HostCall::ProfileChanged(name) => {
                if let Some((id, profile)) = self.jobs.named(&name).map(|job| (job.id, job.scheduled.profile())) {
                    self.dispatch_for(id, JobEvent::ProfileChanged(profile));
                }
            }
            HostCall::ProcessJoined(id) => self.dispatch_for(id, JobEvent::ProcessJoined),
            HostCall::RunEnded { id, exit_status, reply } => {
                if let Some(job) = self.jobs.get_mut(id) {
                    job.registration.exit_status = exit_status;
                }
                let is_unkillable = self.core.job(id).is_some_and(|job| job.state() == State::Unkillable);
                if !is_unkillable {
                    self.remove(id, EndCause::Exited, "its command has ended");
                }
                _ = reply.send(is_unkillable);
            }
        }
    }

    fn describe<'a>(&'a self, job: &'a RegisteredJob) -> Option<WatchedJob<'a>> {
        let decided = self.core.job(job.id)?;
        Some(WatchedJob {
            id: job.id,
            uid: job.registration.uid,
            state: decided.state(),
            policy: decided.policy(),
            cgroup: job.cgroup.as_ref(),
            scheduled: &*job.scheduled,
        })
    }
}
