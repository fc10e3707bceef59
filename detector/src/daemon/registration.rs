//! What is stored of a job, so that it is watched again after a restart of the daemon.

use detector_client::policy::Policy;
use detector_client::protocol::{Ending, Event};
use detector_core::{EndCause, MonotonicTime, PersistedState, policy_for_leftovers};
use serde::{Deserialize, Serialize};

use super::config::Config;
use super::policy::Layers;
use crate::cgroup::Identity;
use crate::explain::Gap;
use crate::pauses::Pauses;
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
    #[serde(flatten)]
    pub layers: Layers,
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
    /// It is the trial of `iostall doctor`, which the metrics leave out.
    #[serde(skip)]
    pub is_trial: bool,
}

impl Registration {
    /// The policy in force.
    pub fn policy(&self, scheduled: &dyn ScheduledJob, config: &Config) -> Policy {
        let policy = self.layers.policy(scheduled, config);
        if self.has_leftovers() { policy_for_leftovers(policy) } else { policy }
    }

    pub fn has_leftovers(&self) -> bool {
        self.persisted.command_ended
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

    /// `end` is how it has ended, and `gap` its longest. `now` is `None` if the daemon did not see the end.
    pub fn ended(&self, end: &str, cause: EndCause, why: &str, gap: Gap, now: Option<MonotonicTime>) -> Event {
        let suggested = explain::suggested_timeout(gap.length);
        let run_seconds = now.zip(self.watched_since).map(|(now, since)| now.since(since).as_secs_f64());
        let (command, exit_status) = (self.command.clone(), self.exit_status);
        Event {
            ending: Some(Box::new(Ending { end: end.into(), command, run_seconds, exit_status })),
            longest_gap_seconds: Some(gap.length.as_secs_f64()),
            suggested_timeout_seconds: Some(suggested.as_secs_f64()),
            ..self.event("ended", cause.name(), explain::ending(why, gap, suggested))
        }
    }
}
