//! What a job's policy is made of. From the bottom, its layers are the defaults, the site's, what the job asked for at its
//! start, and the changes since. `requests/policy_changes.rs` gets those to all of its nodes.

use detector_client::policy::{Key, OnNoise, Policy, Settings};
use detector_client::protocol::{Refusal, RefusalKind};
use detector_core::effective_policy;
use serde::{Deserialize, Serialize};
use std::time::Duration;

use super::config::Config;
use super::library_timeouts::LibraryTimeouts;
use crate::cluster::{Changes, MAX_MESSAGE_BYTES};
use crate::scheduler::{Requester, ScheduledJob};

/// They have to fit in one message between nodes.
const MAX_CHANGES_BYTES: usize = MAX_MESSAGE_BYTES * 3 / 4;

/// The layers that are the job's own.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layers {
    /// What it asked for at its start, and its programs.
    #[serde(deserialize_with = "Settings::deserialize_lenient")]
    settings: Settings,
    /// Those of `settings` that root has given. `None` if that is all of them or none, by who requested the job.
    #[serde(default)]
    roots_settings: Option<RootsSettings>,
    #[serde(flatten)]
    changes: Changes,
    #[serde(flatten)]
    library: LibraryTimeouts,
}

pub enum Change<'a> {
    Set(&'a Settings),
    LibraryTimeout { pid: u32, timeout: Duration },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct RootsSettings(#[serde(deserialize_with = "Settings::deserialize_lenient")] Settings);

impl Layers {
    pub fn new(settings: Settings, changes: Changes) -> Self {
        Self { settings, changes, ..Self::default() }
    }

    pub fn changes(&self) -> &Changes {
        &self.changes
    }

    /// All of the keys that have been given for the job.
    pub fn settings(&self) -> Settings {
        let mut settings = self.settings.clone();
        settings.update(&self.changes.set);
        settings
    }

    /// For a run, this is the policy of its command and not of its leftovers.
    pub fn policy(&self, scheduled: &dyn ScheduledJob, config: &Config) -> Policy {
        let (site, profile) = (scheduled.site_policy(config.site_policy()), scheduled.profile());
        let library_timeout = self.library.in_force(self.shared_timeout(scheduled, config), &self.changes);
        let mut policy = effective_policy(site, &self.settings(), library_timeout, profile.can_requeue);
        if profile.learns {
            policy.only_report();
            // Repeats must count as they will by default.
            policy.on_repeat = OnNoise::Notify;
            policy.on_idle = OnNoise::Ignore;
        }
        policy
    }

    /// The timeout that all of the job's nodes have.
    fn shared_timeout(&self, scheduled: &dyn ScheduledJob, config: &Config) -> Duration {
        scheduled.site_policy(config.site_policy()).with(&self.settings()).timeout
    }

    /// The layers with this user's change, unless the site's limits forbid it.
    pub fn changed(
        &self,
        change: Change,
        uid: u32,
        scheduled: &dyn ScheduledJob,
        config: &Config,
    ) -> Result<Self, Refusal> {
        let mut changed = self.clone();
        let now = jiff::Timestamp::now().as_microsecond();
        match change {
            Change::Set(settings) => {
                if uid != 0 && scheduled.describe().requester != Requester::Guard {
                    settings.refuse_actions().map_err(|cause| RefusalKind::Denied.because(cause))?;
                }
                changed.changes.add(settings, uid == 0, now.max(self.library.last_call().saturating_add(1)));
                changed.settings.update(&settings.only(Key::is_action));
            }
            Change::LibraryTimeout { pid, timeout } => {
                changed.library.ask(pid, timeout, self.shared_timeout(scheduled, config), &self.changes, now);
            }
        }
        if serde_json::json!(changed.changes).to_string().len() > MAX_CHANGES_BYTES {
            let message =
                format!("the job's changed keys would take more than {MAX_CHANGES_BYTES} bytes, which is the limit");
            return Err(RefusalKind::Limit.because(message));
        }
        if uid != 0 {
            let mut from_root = self.first_settings_from_root(scheduled);
            from_root.update(&self.changes.set_by_root);
            let granted = Self::new(from_root, Changes::default()).policy(scheduled, config);
            let present = self.policy(scheduled, config);
            let wanted = changed.policy(scheduled, config);
            config.limits.check_policy(&[&granted, &present], &wanted, scheduled.is_imposed(&config.limits))?;
        }
        Ok(changed)
    }

    /// Takes the lead's changes. It has checked them against the limits.
    pub fn merge(&mut self, changes: &Changes) {
        self.changes.merge(changes);
    }

    /// For a job that is registered once more. These keys take the place of any earlier value.
    pub fn register_again(&mut self, newer: &Settings, scheduled: &dyn ScheduledJob) {
        let mut from_root = self.first_settings_from_root(scheduled);
        if scheduled.describe().requester == Requester::Root {
            from_root.update(newer);
        }
        self.roots_settings = Some(RootsSettings(from_root));
        self.settings.update(newer);
        self.changes.forget(newer);
    }

    fn first_settings_from_root(&self, scheduled: &dyn ScheduledJob) -> Settings {
        match &self.roots_settings {
            Some(RootsSettings(settings)) => settings.clone(),
            None if scheduled.describe().requester == Requester::Root => self.settings.clone(),
            None => Settings::default(),
        }
    }
}
