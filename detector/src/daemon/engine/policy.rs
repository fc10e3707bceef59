//! Works out a job's policy from the site's and its own, and puts it into force.

use super::Context;
use crate::core::{Restraint, Role, Unknown};
use crate::daemon::job::{Job, Origin, Registration};
use crate::daemon::metrics::ErrorKind;
use crate::daemon::server::Caller;
use crate::os;
use detector_client::policy::{Key, Outcome, Policy, Scope};
use detector_client::protocol::{Reason, Refusal};

/// gdb runs `iconv` as it starts.
const DEBUGGERS: [&str; 3] = ["gdb", "iconv", "py-spy"];

impl Context {
    /// The site's policy for a job, before the job's own settings.
    pub(super) fn base_policy(&self, origin: &Origin) -> Policy {
        match origin {
            Origin::Slurm(job) => self.config.slurm.policy_for(job, self.config.site_policy()),
            _ => self.config.site_policy(),
        }
    }

    /// Whether the job would be watched even if its owner had not asked.
    pub(super) fn is_imposed(&self, origin: &Origin) -> bool {
        match origin {
            Origin::Watch { .. } => true,
            Origin::Run { .. } => false,
            Origin::Slurm(job) => job.step.is_none() && self.site_watches(job),
        }
    }

    /// The job's policy, and the site's actions, which a job cannot replace.
    pub(super) fn policy_of(&self, registration: &Registration) -> (Policy, Vec<String>) {
        let mut base = self.base_policy(&registration.origin);
        let site_actions = std::mem::take(&mut base.action);
        let mut policy = base.with(&registration.settings);
        if !matches!(registration.origin, Origin::Slurm(_)) {
            for outcome in
                [&mut policy.on_stall, &mut policy.on_blocked].into_iter().filter(|it| **it == Outcome::Requeue)
            {
                *outcome = Outcome::Kill;
            }
        }
        if let Some(asked) = registration.library_timeout {
            // A program written for io-watchdog expects no kill, so it may not bring one nearer.
            let kills = policy.on_stall != Outcome::Report || policy.on_blocked != Outcome::Report;
            policy.timeout = if kills { policy.timeout.max(asked) } else { asked };
        }
        (policy, site_actions)
    }

    pub(super) fn configure(&mut self, job: &mut Job) -> Result<(), Refusal> {
        let (policy, site_actions) = self.policy_of(&job.registration);
        if policy.target != job.watch.policy().target {
            job.more_targets.clear();
        }
        self.set_filter(job, &policy)?;
        job.site_actions = site_actions;
        self.assign_role(job, policy.scope);
        job.watch.set_policy(policy, os::now());
        Ok(())
    }

    fn set_filter(&mut self, job: &mut Job, policy: &Policy) -> Result<(), Refusal> {
        let Registration { uid, origin, settings, .. } = &job.registration;
        let has_users_globs = *uid != 0
            && !matches!(origin, Origin::Watch { .. })
            && (settings.has(Key::Ignore) || settings.has(Key::Target));
        job.filtering = self.table.configure(job.slot, policy, &job.more_targets, has_users_globs.then_some(*uid))?;
        Ok(())
    }

    /// The debuggers of `stacks` run inside the job's cgroup, where their I/O would pass for its recovery.
    pub(super) fn ignore_debuggers(&mut self, job: &mut Job, ignored: bool) {
        let mut policy = job.watch.policy().clone();
        policy.ignore.extend(DEBUGGERS.into_iter().filter(|_| ignored).map(String::from));
        // With no room for these names the kill is withdrawn once, and the next verdict makes it.
        if self.set_filter(job, &policy).is_err() && !ignored {
            self.counters.error(ErrorKind::Hooks);
        }
    }

    pub(super) fn assign_role(&self, job: &mut Job, scope: Scope) {
        let role = job.slurm().map_or(Role::Alone, |slurm| slurm.role(scope, self.cluster.is_some()));
        job.watch.set_role(role, os::now());
    }

    /// Puts the job's registration into force. On an error the old policy stays.
    pub(super) fn apply_policy(&mut self, job: &mut Job) -> Result<(), Refusal> {
        let before = job.watch.policy().clone();
        self.configure(job)?;
        if *job.watch.policy() != before {
            self.changed(job);
        }
        Ok(())
    }

    /// Changes a registration, or leaves it as it was.
    pub(super) fn amend(&mut self, job: &mut Job, updated: Registration) -> Result<(), Refusal> {
        if updated == job.registration {
            return Ok(());
        }
        self.step(job);
        let before = std::mem::replace(&mut job.registration, updated);
        self.apply_policy(job).inspect_err(|_| job.registration = before)?;
        self.save(job);
        Ok(())
    }

    pub(super) fn amend_for(&mut self, caller: &Caller, job: &mut Job, updated: Registration) -> Result<(), Refusal> {
        if caller.uid != 0 {
            let imposed = self.is_imposed(&updated.origin);
            self.config.limits.check_policy(job.watch.policy(), &self.policy_of(&updated).0, imposed)?;
        }
        self.amend(job, updated)
    }

    pub(super) fn changed(&mut self, job: &mut Job) {
        let now = os::now();
        self.save(job);
        self.hooks.wake(now);
        self.scan_by(now + (job.watch.policy().timeout / 10).min(std::time::Duration::from_secs(1)));
        self.step(job);
    }

    /// What someone who registers or changes a job should know and might not expect.
    pub(super) fn notes_on(&self, job: &Job) -> Vec<String> {
        let mut notes = Vec::new();
        let restraint = job.watch.restraint(Reason::NoIo, &self.node_for(job, &self.node(os::now())));
        // An outage will be over before the note could be written to a Slurm job's output.
        let is_expected = |it: &Restraint| match it {
            Restraint::Unknown(Unknown::Mount) => job.slurm().is_some(),
            _ => matches!(it, Restraint::Policy | Restraint::TargetUnmatched),
        };
        if let Some(restraint) = restraint.filter(|it| !is_expected(it) && job.watch.role() != Role::Follower) {
            notes.push(format!("a stall will only be reported, because {}", self.explain(job, restraint)));
        }
        let asked = self.base_policy(&job.registration.origin).with(&job.registration.settings);
        if asked.on_stall == Outcome::Requeue && job.slurm().is_none() {
            notes.push("only a Slurm batch job can be requeued, so a stall will kill this one".into());
        }
        notes
    }
}
