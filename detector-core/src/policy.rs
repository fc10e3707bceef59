//! A job's policy, from the site's and its owner's.

use std::time::Duration;

use detector_client::policy::{BlockedTimeout, OnNoise, Outcome, Policy, Settings, Sources};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// How long the processes that a run's command has left may do nothing.
pub const LEFTOVERS_TIMEOUT: Duration = Duration::from_secs(5);

/// Names a policy, so that nodes can tell whether they judge a job by the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PolicyId(u64);

impl PolicyId {
    pub fn of(policy: &Policy) -> Self {
        // Programs stay on the node where they were given, and only the lead need be able to requeue.
        let mut shared = Policy { action: Vec::new(), on_warn: Vec::new(), ..policy.clone() };
        shared.timeout = shared.shared_timeout.take().unwrap_or(policy.timeout);
        kill_instead_of_requeue(&mut shared);
        let hash = Sha256::digest(format!("{shared:?}"));
        Self(u64::from_le_bytes(*hash.first_chunk().expect("a hash has 32 bytes")))
    }
}

fn kill_instead_of_requeue(policy: &mut Policy) {
    let on_noise = [&mut policy.on_repeat, &mut policy.on_idle].into_iter();
    let on_noise = on_noise.filter_map(|it| if let OnNoise::Verdict(outcome) = it { Some(outcome) } else { None });
    for outcome in [&mut policy.on_stall, &mut policy.on_blocked, &mut policy.on_busy].into_iter().chain(on_noise) {
        if *outcome == Outcome::Requeue {
            *outcome = Outcome::Kill;
        }
    }
}

/// `library_timeout` is what the program has asked for through the C library. The site's actions are left out: they
/// run as root, and a job cannot replace them.
pub fn effective_policy(site: Policy, own: &Settings, library_timeout: Option<Duration>, can_requeue: bool) -> Policy {
    let mut policy = Policy { action: Vec::new(), on_warn: Vec::new(), ..site }.with(own);
    if !can_requeue {
        kill_instead_of_requeue(&mut policy);
    }
    if let Some(asked) = library_timeout {
        // A program written for io-watchdog expects no kill, so its call may not bring one nearer.
        let kills = policy.ends_hung_jobs() || policy.on_blocked != Outcome::Report;
        policy.shared_timeout = Some(policy.timeout);
        policy.timeout = if kills { policy.timeout.max(asked) } else { asked };
    }
    policy
}

/// Whether the new policy could bring a verdict sooner, or counts other I/O than the stamps so far show.
pub(crate) fn outdates_silence(old: &Policy, new: &Policy) -> bool {
    let launch_limit = |policy: &Policy| policy.launch_timeout.unwrap_or(Duration::MAX);
    let counts_other_io = new.count != old.count
        || new.ignore != old.ignore
        || new.default_ignore != old.default_ignore
        || new.counts_monitors != old.counts_monitors
        || new.target != old.target
        || new.scope != old.scope
        || new.on_repeat != old.on_repeat
        || new.on_idle != old.on_idle
        || new.progress != old.progress;
    let is_stricter = new.timeout < old.timeout
        || new.blocked_limit() < old.blocked_limit()
        || new.startup < old.startup
        || launch_limit(new) < launch_limit(old)
        || (old.busy_outcome() == Outcome::Report && new.busy_outcome() != Outcome::Report);
    counts_other_io || is_stricter
}

/// The policy for what a run's command has left running, from the command's own.
pub fn policy_for_leftovers(mut policy: Policy) -> Policy {
    // These are about the command. A filter such as `tee` may yet pass on its fatal line, and must finish its output.
    policy.fatal = None;
    policy.launch_timeout = None;
    policy.warn_at = None;
    for on_noise in [&mut policy.on_repeat, &mut policy.on_idle] {
        if *on_noise == OnNoise::Notify {
            *on_noise = OnNoise::Ignore;
        }
    }
    // A monitor that outlives the command may be uploading its results.
    policy.counts_monitors = true;
    // The timeout is cut short only if any ordinary I/O and any work would still save them.
    let counts_all_io = policy.count.includes(Sources::DEFAULT)
        && policy.target.is_empty()
        && policy.progress.is_none()
        && [policy.on_repeat, policy.on_idle] == [OnNoise::Ignore; 2];
    if counts_all_io && policy.busy_outcome() == Outcome::Report {
        policy.blocked_timeout = BlockedTimeout::Fixed(policy.blocked_limit());
        policy.timeout = policy.timeout.min(LEFTOVERS_TIMEOUT);
        policy.startup = None;
    }
    policy
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(own: &str, library_seconds: Option<u64>, can_requeue: bool) -> Policy {
        let own = Settings::parse(own).unwrap();
        effective_policy(Policy::default(), &own, library_seconds.map(Duration::from_secs), can_requeue)
    }

    #[test]
    fn the_library_can_shorten_only_a_timeout_that_kills_nothing() {
        let timeout = |own, asked| policy(own, Some(asked), false).timeout.as_secs();
        assert_eq!(timeout("timeout=60", 5), 60);
        assert_eq!(timeout("timeout=60", 90), 90);
        assert_eq!(timeout("timeout=60,on-stall=report,on-blocked=kill", 5), 60);
        assert_eq!(timeout("timeout=60,on-stall=report", 5), 5);
    }

    #[test]
    fn leftovers_get_a_short_timeout_only_if_all_io_and_work_would_save_them() {
        let left = |own| policy_for_leftovers(policy(own, None, false));
        assert_eq!(["", "count=default:net", "timeout=2"].map(|own| left(own).timeout.as_secs()), [5, 5, 2]);
        for own in ["on-busy=kill", "target=solver", "progress=step", "count=stdout", "on-repeat=kill", "on-idle=kill"]
        {
            assert_eq!(left(own).timeout, Duration::from_hours(1), "{own}");
        }
        assert_eq!(left("on-blocked=kill").blocked_limit(), Duration::from_hours(4));
    }

    #[test]
    fn a_job_that_cannot_be_requeued_is_killed() {
        let outcomes = [true, false].map(|can_requeue| policy("on-stall=requeue", None, can_requeue).on_stall);
        assert_eq!(outcomes, [Outcome::Requeue, Outcome::Kill]);
    }
}
