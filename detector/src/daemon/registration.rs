//! What is stored of a job, so that it is watched again after a restart of the daemon.

use std::time::Duration;

use detector_client::policy::{Policy, Settings};
use detector_client::protocol::{Ending, Event};
use serde::{Deserialize, Serialize};

use super::pauses::Pauses;
use crate::cgroup::Identity;
use crate::core::{MonotonicTime, PersistedState, effective_policy};
use crate::scheduler::ScheduledJob;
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
    pub settings: Settings,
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
    /// The watched job whose cgroup is above this one's.
    #[serde(default)]
    pub within: Option<String>,
    /// The daemon has restarted while it ran.
    #[serde(default)]
    pub interrupted: bool,
}

impl Registration {
    /// `site` is the site's policy for all jobs.
    pub fn policy(&self, scheduled: &dyn ScheduledJob, site: Policy) -> Policy {
        let (site, profile) = (scheduled.site_policy(site), scheduled.profile());
        let mut policy = effective_policy(site, &self.settings, self.library_timeout, profile.can_requeue);
        if profile.learns {
            // Also if the program sets a policy of its own.
            policy.only_report();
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
