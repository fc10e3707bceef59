//! A job's policy, from the site's and its owner's.

use std::time::Duration;

use detector_client::policy::{OnRepeat, Outcome, Policy, Settings};

/// `library_timeout` is what the program has asked for through the C library. The site's actions are left out: they
/// run as root, and a job cannot replace them.
pub fn effective_policy(site: Policy, own: &Settings, library_timeout: Option<Duration>, can_requeue: bool) -> Policy {
    let mut policy = Policy { action: Vec::new(), on_warn: Vec::new(), ..site }.with(own);
    let on_repeat = if let OnRepeat::Verdict(outcome) = &mut policy.on_repeat { Some(outcome) } else { None };
    for outcome in [&mut policy.on_stall, &mut policy.on_blocked, &mut policy.on_busy].into_iter().chain(on_repeat) {
        if *outcome == Outcome::Requeue && !can_requeue {
            *outcome = Outcome::Kill;
        }
    }
    if let Some(asked) = library_timeout {
        // A program written for io-watchdog expects no kill, so its call may not bring one nearer.
        let kills = [policy.on_stall, policy.on_blocked, policy.repeat_outcome()] != [Outcome::Report; 3];
        policy.timeout = if kills { policy.timeout.max(asked) } else { asked };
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
    fn a_job_that_cannot_be_requeued_is_killed() {
        let outcomes = [true, false].map(|can_requeue| policy("on-stall=requeue", None, can_requeue).on_stall);
        assert_eq!(outcomes, [Outcome::Requeue, Outcome::Kill]);
    }
}
