//! What a site lets its users ask for. Root is not limited.

use std::time::Duration;

use detector_client::duration;
use detector_client::policy::{Outcome, Policy};
use detector_client::protocol::{Refusal, RefusalKind};
use serde::{Deserialize, Deserializer};

const WAYS_OUT: usize = 7;

/// Whose share of the node something counts against.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Account {
    User(u32),
    /// A namespace of Kubernetes. Its pods choose their own UIDs, so those say nothing.
    Tenant(String),
}

/// A duration, as text or as a number of seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span(pub Duration);

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = match toml::Value::deserialize(deserializer)? {
            toml::Value::String(text) => text,
            other => other.to_string(),
        };
        duration::parse(&text).map(Self).map_err(serde::de::Error::custom)
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Limits {
    pub max_jobs: u32,
    pub max_user_jobs: u32,
    pub min_timeout: Option<Span>,
    pub max_timeout: Option<Span>,
    pub max_pause: Option<Span>,
    pub allow_opt_out: bool,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_jobs: 16_384,
            max_user_jobs: 256,
            min_timeout: None,
            max_timeout: None,
            max_pause: None,
            allow_opt_out: true,
        }
    }
}

impl Limits {
    /// Checks that a user may have the policy `wanted`. A value is allowed if it goes no further than in one of the
    /// `allowed` policies: the one that the site grants, and the one that the job already has.
    ///
    /// `imposed`: the job is watched whether its owner likes it or not.
    pub fn check_policy(&self, allowed: &[&Policy], wanted: &Policy, imposed: bool) -> Result<(), Refusal> {
        let times = |policy: &Policy| {
            let blocked =
                if policy.on_blocked == Outcome::Report { Duration::ZERO } else { policy.blocked_limit() / 4 };
            [
                ("timeout", policy.timeout),
                ("startup", policy.startup.unwrap_or_default()),
                ("grace", policy.grace),
                ("launch-timeout", policy.progress.as_ref().and(policy.launch_timeout).unwrap_or_default()),
                ("quarter of a blocked-timeout", blocked),
            ]
        };
        for (index, (name, wanted)) in times(wanted).into_iter().enumerate() {
            if allowed.iter().all(|policy| wanted > times(policy)[index].1) {
                within(name, wanted, self.max_timeout)?;
            }
        }
        let limits = |policy: &Policy| {
            let launch = policy.launch_timeout.unwrap_or(Duration::MAX);
            [("timeout", policy.timeout), ("launch-timeout", launch), ("blocked-timeout", policy.blocked_limit())]
        };
        for (index, (name, wanted)) in limits(wanted).into_iter().enumerate() {
            let is_shorter = allowed.iter().all(|policy| wanted < limits(policy)[index].1);
            if let Some(Span(least)) = self.min_timeout.filter(|least| is_shorter && wanted < least.0) {
                return Err(RefusalKind::Limit.because(format!(
                    "a {name} of {} is under this site's limit: ask for at least {}",
                    duration::format(wanted),
                    duration::format(least)
                )));
            }
        }
        let opts_out = (0..WAYS_OUT).any(|way| allowed.iter().all(|policy| ways_out(policy, wanted)[way]));
        if imposed && opts_out && !self.allow_opt_out {
            return Err(RefusalKind::Denied.because(
                "this site does not let jobs opt out, with 'report', a target, or progress without launch-timeout: \
                 set a longer timeout, or pause",
            ));
        }
        Ok(())
    }

    pub fn check_pause(&self, pause: Duration) -> Result<(), Refusal> {
        within("pause", pause, self.max_pause)
    }
}

/// For each way to be only reported, whether `wanted` takes it and `granted` does not.
fn ways_out(granted: &Policy, wanted: &Policy) -> [bool; WAYS_OUT] {
    let drops = |granted, wanted| granted != Outcome::Report && wanted == Outcome::Report;
    // A job is only reported for as long as its target or its pattern has matched nothing.
    let waits_for_match = |policy: &Policy| policy.progress.is_some() && policy.launch_timeout.is_none();
    [
        drops(granted.on_stall, wanted.on_stall),
        drops(granted.on_blocked, wanted.on_blocked),
        drops(granted.busy_outcome(), wanted.busy_outcome()),
        drops(granted.on_repeat.outcome(), wanted.on_repeat.outcome()),
        drops(granted.on_idle.outcome(), wanted.on_idle.outcome()),
        wanted.target != granted.target && !wanted.target.is_empty(),
        waits_for_match(wanted) && (wanted.progress != granted.progress || !waits_for_match(granted)),
    ]
}

fn within(name: &str, wanted: Duration, limit: Option<Span>) -> Result<(), Refusal> {
    match limit {
        Some(Span(limit)) if wanted > limit => Err(RefusalKind::Limit.because(format!(
            "a {name} of {} is over this site's limit: ask for at most {}",
            duration::format(wanted),
            duration::format(limit)
        ))),
        _ => Ok(()),
    }
}
