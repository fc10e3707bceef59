//! One vocabulary and one parser for flags, the configuration file and scheduler options.
//!
//! `Settings` hold only the keys that someone has set. A `Policy` is the defaults with layers of settings applied.

pub mod glob;
mod key;
mod settings;
mod sources;

use std::time::Duration;

pub use key::Key;
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};
pub use settings::{Settings, SettingsError, resembles_program};
pub use sources::{Source, Sources};

use crate::duration::{self, DurationError};
use crate::text::quoted;

pub const SHORTEST_TIMEOUT: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub timeout: Duration,
    pub startup: Option<Duration>,
    pub launch_timeout: Option<Duration>,
    /// A fraction of the timeout.
    pub warn_at: Option<f64>,
    pub blocked_timeout: BlockedTimeout,
    pub on_stall: Outcome,
    pub on_blocked: Outcome,
    pub scope: Scope,
    pub signal: Option<Signal>,
    pub grace: Duration,
    pub count: Sources,
    pub default_ignore: bool,
    pub ignore: Vec<String>,
    pub target: Vec<String>,
    pub action: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BlockedTimeout {
    TimesTimeout(f64),
    Fixed(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Kill,
    Report,
    Requeue,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Job,
    Lead,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ValueError {
    #[error(transparent)]
    Duration(#[from] DurationError),
    #[error(transparent)]
    Glob(#[from] glob::GlobError),
    #[error("{0} is shorter than 100ms, which is the limit")]
    TooShort(String),
    #[error("{value} is not valid: write {expected}")]
    Unexpected { value: String, expected: &'static str },
}

fn unexpected(value: &str, expected: &'static str) -> ValueError {
    ValueError::Unexpected { value: quoted(value), expected }
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(3600),
            startup: None,
            launch_timeout: None,
            warn_at: Some(0.8),
            blocked_timeout: BlockedTimeout::TimesTimeout(4.0),
            on_stall: Outcome::Kill,
            on_blocked: Outcome::Report,
            scope: Scope::Job,
            signal: None,
            grace: Duration::from_secs(30),
            count: Sources::DEFAULT,
            default_ignore: true,
            ignore: Vec::new(),
            target: Vec::new(),
            action: Vec::new(),
        }
    }
}

impl Policy {
    /// Lays `settings` over this policy. `ignore` adds to what is there; every other key replaces it.
    #[must_use]
    pub fn with(mut self, settings: &Settings) -> Self {
        for (key, values) in settings.iter() {
            self.apply(key, values).expect("settings are checked as they are made");
        }
        self
    }

    pub fn blocked_limit(&self) -> Duration {
        match self.blocked_timeout {
            BlockedTimeout::TimesTimeout(factor) => self.timeout.mul_f64(factor),
            BlockedTimeout::Fixed(limit) => limit,
        }
    }

    fn apply(&mut self, key: Key, values: &[String]) -> Result<(), ValueError> {
        let text = values.join(",");
        let word = text.trim().to_ascii_lowercase();
        let is_none = word == "none";
        let list = if is_none { &[] } else { values };
        match key {
            Key::Timeout => self.timeout = timeout(&text)?,
            Key::Startup => self.startup = (!is_none).then(|| duration::parse(&text)).transpose()?,
            Key::LaunchTimeout => self.launch_timeout = (!is_none).then(|| timeout(&text)).transpose()?,
            Key::WarnAt => self.warn_at = (!is_none).then(|| percentage(&word)).transpose()?,
            Key::BlockedTimeout => self.blocked_timeout = blocked_timeout(&word)?,
            Key::OnStall => self.on_stall = outcome(&word)?,
            Key::OnBlocked => self.on_blocked = outcome(&word)?,
            Key::Scope => self.scope = choice(&word, &[("job", Scope::Job), ("lead", Scope::Lead)], "job or lead")?,
            Key::Signal => self.signal = (!is_none).then(|| signal(&word)).transpose()?,
            Key::Grace => self.grace = duration::parse(&text)?,
            Key::Count => self.count = Sources::parse(values)?,
            Key::DefaultIgnore => {
                let choices = [("yes", true), ("true", true), ("no", false), ("false", false)];
                self.default_ignore = choice(&word, &choices, "yes or no")?;
            }
            Key::Ignore => self.ignore.extend(globs(list)?),
            Key::Target => self.target = globs(list)?,
            Key::Action => self.action = list.to_vec(),
        }
        Ok(())
    }
}

fn timeout(text: &str) -> Result<Duration, ValueError> {
    let timeout = duration::parse(text)?;
    if timeout < SHORTEST_TIMEOUT { Err(ValueError::TooShort(quoted(text))) } else { Ok(timeout) }
}

fn blocked_timeout(word: &str) -> Result<BlockedTimeout, ValueError> {
    let Some(factor) = word.strip_suffix('x') else { return timeout(word).map(BlockedTimeout::Fixed) };
    let factor = factor.trim().parse().ok().filter(|factor| (1.0..=100.0).contains(factor));
    factor.map(BlockedTimeout::TimesTimeout).ok_or_else(|| unexpected(word, "a duration, or a factor from 1x to 100x"))
}

fn percentage(word: &str) -> Result<f64, ValueError> {
    let percent = word.strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    let percent = percent.filter(|percent| (1.0..=100.0).contains(percent));
    percent.map(|percent| percent / 100.0).ok_or_else(|| unexpected(word, "a share from 1% to 100%, or none"))
}

fn outcome(word: &str) -> Result<Outcome, ValueError> {
    let choices = [("kill", Outcome::Kill), ("report", Outcome::Report), ("requeue", Outcome::Requeue)];
    choice(word, &choices, "kill, report or requeue")
}

fn choice<T: Copy>(word: &str, choices: &[(&str, T)], expected: &'static str) -> Result<T, ValueError> {
    choices.iter().find(|(name, _)| *name == word).map(|&(_, value)| value).ok_or_else(|| unexpected(word, expected))
}

fn signal(word: &str) -> Result<Signal, ValueError> {
    let signal = match word.parse::<i32>() {
        Ok(number) => Signal::try_from(number),
        Err(_) => format!("SIG{}", word.trim_start_matches("sig").to_ascii_uppercase()).parse(),
    };
    signal.map_err(|_| unexpected(word, "a signal such as TERM, SIGUSR1 or 15, or none"))
}

fn globs(list: &[String]) -> Result<Vec<String>, ValueError> {
    list.iter().map(|pattern| Ok(glob::parse(pattern).map(|_| pattern.clone())?)).collect()
}
