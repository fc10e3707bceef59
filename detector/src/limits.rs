//! What a site lets its users ask for. Root is not limited.

use std::time::Duration;

use detector_client::duration;
use detector_client::policy::{Outcome, Policy};
use detector_client::protocol::{Refusal, RefusalKind};
use serde::{Deserialize, Deserializer};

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
    /// Checks the change from `granted` to `wanted`. `imposed`: the job is watched whether its owner likes it or not.
    pub fn check_policy(&self, granted: &Policy, wanted: &Policy, imposed: bool) -> Result<(), Refusal> {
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
        for ((name, wanted), (_, granted)) in times(wanted).into_iter().zip(times(granted)) {
            if wanted > granted {
                within(name, wanted, self.max_timeout)?;
            }
        }
        let limits = |policy: &Policy| {
            let launch = policy.launch_timeout.unwrap_or(Duration::MAX);
            [("timeout", policy.timeout), ("launch-timeout", launch), ("blocked-timeout", policy.blocked_limit())]
        };
        for ((name, wanted), (_, granted)) in limits(wanted).into_iter().zip(limits(granted)) {
            if let Some(Span(least)) = self.min_timeout.filter(|least| wanted < granted && wanted < least.0) {
                return Err(RefusalKind::Limit.because(format!(
                    "a {name} of {} is under this site's limit: ask for at least {}",
                    duration::format(wanted),
                    duration::format(least)
                )));
            }
        }
        let drops = |granted, wanted| granted != Outcome::Report && wanted == Outcome::Report;
        // A target or a pattern that matches nothing is a way of being only reported.
        let opts_out = drops(granted.on_stall, wanted.on_stall)
            || drops(granted.on_blocked, wanted.on_blocked)
            || drops(granted.busy_outcome(), wanted.busy_outcome())
            || drops(granted.repeat_outcome(), wanted.repeat_outcome())
            || (wanted.target != granted.target && !wanted.target.is_empty())
            || (wanted.progress != granted.progress && wanted.progress.is_some() && wanted.launch_timeout.is_none());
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
