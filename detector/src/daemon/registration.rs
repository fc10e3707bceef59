//! What is stored of a job, so that it is watched again after a restart of the daemon.

use std::time::Duration;

use detector_client::policy::{OnRepeat, Policy, Settings};
use detector_client::protocol::{Ending, Event, VerdictRecord};
use serde::{Deserialize, Serialize};

use super::pauses::Pauses;
use crate::cgroup::Identity;
use crate::core::{MonotonicTime, PersistedState, effective_policy, policy_for_leftovers};
use crate::scheduler::{Requester, ScheduledJob};
use crate::{explain, os};

#[derive(Serialize, Deserialize)]
pub struct StoredJob {
    #[serde(flatten)]
    pub registration: Registration,
    /// Its scheduler's part, which only that can read.
    pub origin: serde_json::Value,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Registration {
    pub name: String,
    pub uid: u32,
    /// Cgroup IDs and monotonic times mean nothing after a reboot.
    pub boot_id: String,
    #[serde(deserialize_with = "Settings::deserialize_lenient")]
    pub settings: Settings,
    /// Those of `settings` that root has given, as it gave them. `None` until the first `set`.
    #[serde(default)]
    pub roots_settings: Option<RootsSettings>,
    /// What the program asked for through the C library.
    pub library_timeout: Option<Duration>,
    /// The cgroup that the job was last found in.
    pub cgroup: Option<Identity>,
    #[serde(rename = "memory")]
    pub persisted: PersistedState,
    /// The daemon may have frozen the job in order to signal it. One that finds this set thaws it.
    pub may_be_frozen: bool,
    /// The scheduler's record says that the job is being killed. A daemon that finds this set corrects it.
    #[serde(default)]
    pub kill_is_announced: bool,
    #[serde(default)]
    pub pauses: Pauses,
    #[serde(default)]
    pub watched_since: Option<MonotonicTime>,
    /// What a run's guard has said of it.
    #[serde(default)]
    pub command: Option<String>,
    #[serde(default)]
    pub exit_status: Option<u8>,
    /// Set once a run's command has ended, and only the processes that it has left are judged.
    #[serde(default)]
    pub command_ended: Option<CommandEnded>,
    /// The watched job whose cgroup is above this one's.
    #[serde(default)]
    pub within: Option<String>,
    /// The daemon has restarted while it ran.
    #[serde(default)]
    pub interrupted: bool,
    /// It is the trial of `iostall doctor`, which the metrics leave out.
    #[serde(skip)]
    pub is_trial: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RootsSettings(#[serde(deserialize_with = "Settings::deserialize_lenient")] pub Settings);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CommandEnded {
    /// The command's own. Those on its leftovers are kept out of the job's record.
    pub verdicts: Vec<VerdictRecord>,
}

impl Registration {
    /// The policy in force. `site` is the site's policy for all jobs.
    pub fn policy(&self, scheduled: &dyn ScheduledJob, site: Policy) -> Policy {
        let policy = self.policy_as_set(scheduled, site);
        if self.has_leftovers() { policy_for_leftovers(policy) } else { policy }
    }

    /// The policy that the job would have if its owner had asked for nothing.
    pub fn granted_policy(&self, scheduled: &dyn ScheduledJob, site: Policy) -> Policy {
        let settings = self.settings_from_root(scheduled);
        Self { settings, ..Self::default() }.policy_as_set(scheduled, site)
    }

    fn settings_from_root(&self, scheduled: &dyn ScheduledJob) -> Settings {
        match &self.roots_settings {
            Some(RootsSettings(settings)) => settings.clone(),
            None if scheduled.requester() == Requester::Root => self.settings.clone(),
            None => Settings::default(),
        }
    }

    /// Lays `newer` over the job's settings.
    pub fn update_settings(&mut self, newer: &Settings, is_from_root: bool, scheduled: &dyn ScheduledJob) {
        let mut from_root = self.settings_from_root(scheduled);
        if is_from_root {
            from_root.update(newer);
        }
        self.roots_settings = Some(RootsSettings(from_root));
        self.settings.update(newer);
    }

    pub fn has_leftovers(&self) -> bool {
        self.command_ended.is_some()
    }

    /// The policy that the site and the owner have set, which for a run is its command's.
    pub fn policy_as_set(&self, scheduled: &dyn ScheduledJob, site: Policy) -> Policy {
        let (site, profile) = (scheduled.site_policy(site), scheduled.profile());
        let mut policy = effective_policy(site, &self.settings, self.library_timeout, profile.can_requeue);
        if profile.learns {
            policy.only_report();
            // Repeats must count as they will by default.
            policy.on_repeat = OnRepeat::Notify;
        }
        policy
    }

    pub fn event(&self, event: &str, reason: &str, message: String) -> Event {
        Event {
            time: os::timestamp(),
            job: self.name.clone(),
            event: event.to_owned(),
            reason: reason.to_owned(),
            message,
            uid: self.uid,
            longest_gap_seconds: None,
            suggested_timeout_seconds: None,
            activity: None,
            name: None,
            ending: None,
        }
    }

    /// `end` is how it has ended, and `reason` why it is no longer watched.
    pub fn ended(&self, end: &str, reason: &str, why: &str, now: Option<MonotonicTime>) -> Event {
        let (gap, suggested) = (self.persisted.longest_gap, explain::suggested_timeout(self.persisted.longest_gap));
        let run_seconds = now.zip(self.watched_since).map(|(now, since)| now.since(since).as_secs_f64());
        let (command, exit_status) = (self.command.clone(), self.exit_status);
        Event {
            ending: Some(Box::new(Ending { end: end.into(), command, run_seconds, exit_status })),
            longest_gap_seconds: Some(gap.as_secs_f64()),
            suggested_timeout_seconds: Some(suggested.as_secs_f64()),
            ..self.event("ended", reason, explain::ending(why, gap, suggested))
        }
    }
}
