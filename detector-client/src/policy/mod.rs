//! One vocabulary and one parser for flags, the configuration file and scheduler options.
//!
//! `Settings` hold only the keys that someone has set. A `Policy` is the defaults with layers of settings applied.

pub mod glob;
mod key;
pub mod pattern;
mod settings;
mod sources;

use std::time::Duration;

pub use key::Key;
pub use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};
pub use settings::{Settings, SettingsError, resembles_program};
pub use sources::{Source, Sources};

use crate::duration::{self, DurationError};
use crate::text::quoted;

pub const SHORTEST_TIMEOUT: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub timeout: Duration,
    /// What `timeout` is on all nodes, if the program has changed it on this one through the C library.
    pub shared_timeout: Option<Duration>,
    pub startup: Option<Duration>,
    pub launch_timeout: Option<Duration>,
    /// A fraction of the timeout.
    pub warn_at: Option<f64>,
    pub warn_signal: Option<Signal>,
    pub on_warn: Vec<String>,
    pub blocked_timeout: BlockedTimeout,
    pub on_stall: Outcome,
    pub on_blocked: Outcome,
    /// `on_stall` can soften it. `busy_outcome` has the result.
    pub on_busy: Outcome,
    pub on_repeat: OnNoise,
    pub on_idle: OnNoise,
    pub progress: Option<String>,
    pub fatal: Option<String>,
    pub scope: Scope,
    pub signal: Option<Signal>,
    pub signal_to: Vec<String>,
    pub grace: Duration,
    pub count: Sources,
    pub default_ignore: bool,
    /// The frameworks' monitors count in spite of `default_ignore`. No key sets this: it is for a run's leftovers.
    pub counts_monitors: bool,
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

/// What becomes of a job that is not working, and whose I/O may be only noise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnNoise {
    Ignore,
    /// One event and one message, and no verdict.
    Notify,
    Verdict(Outcome),
}

impl OnNoise {
    /// Without a verdict the job lives on, as after a report.
    pub const fn outcome(self) -> Outcome {
        if let Self::Verdict(outcome) = self { outcome } else { Outcome::Report }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Job,
    Lead,
    /// A Kubernetes pod is a job by itself. Elsewhere it means `Job`.
    Pod,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ValueError {
    #[error(transparent)]
    Duration(#[from] DurationError),
    #[error(transparent)]
    Glob(#[from] glob::GlobError),
    #[error(transparent)]
    Pattern(#[from] pattern::PatternError),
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
            shared_timeout: None,
            startup: None,
            launch_timeout: None,
            warn_at: Some(0.8),
            warn_signal: None,
            on_warn: Vec::new(),
            blocked_timeout: BlockedTimeout::TimesTimeout(4.0),
            on_stall: Outcome::Kill,
            on_blocked: Outcome::Report,
            on_busy: Outcome::Report,
            on_repeat: OnNoise::Notify,
            on_idle: OnNoise::Notify,
            progress: None,
            fatal: None,
            scope: Scope::Job,
            signal: None,
            signal_to: Vec::new(),
            grace: Duration::from_secs(30),
            count: Sources::DEFAULT,
            default_ignore: true,
            counts_monitors: false,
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

    /// For a silent job that is working. It is the milder of `on-busy` and `on-stall`.
    pub fn busy_outcome(&self) -> Outcome {
        let outcomes = [self.on_stall, self.on_busy];
        [Outcome::Report, Outcome::Requeue].into_iter().find(|it| outcomes.contains(it)).unwrap_or(Outcome::Kill)
    }

    /// Whether it can end a job that is not blocked in storage.
    pub fn ends_hung_jobs(&self) -> bool {
        [self.on_stall, self.on_repeat.outcome(), self.on_idle.outcome()] != [Outcome::Report; 3]
    }

    pub fn has_patterns(&self) -> bool {
        self.progress.is_some() || self.fatal.is_some()
    }

    /// Whoever asks to be only reported does not expect an earlier layer's `on-repeat` or `on-idle` to kill.
    pub fn set_on_stall(&mut self, outcome: Outcome) {
        self.on_stall = outcome;
        for on_noise in [&mut self.on_repeat, &mut self.on_idle] {
            if outcome == Outcome::Report && on_noise.outcome() != Outcome::Report {
                *on_noise = OnNoise::Verdict(Outcome::Report);
            }
        }
    }

    /// Leaves nothing that could end a job.
    pub fn only_report(&mut self) {
        self.set_on_stall(Outcome::Report);
        self.on_blocked = Outcome::Report;
        self.on_busy = Outcome::Report;
        self.warn_signal = None;
    }

    /// Patterns are not checked here, since compiling one takes too long to do for each layer. Nor are a duration's
    /// fields, since stored settings must still apply.
    fn apply(&mut self, key: Key, values: &[String]) -> Result<(), ValueError> {
        let text = values.join(",");
        let word = text.trim().to_ascii_lowercase();
        let is_none = word == "none";
        let list = if is_none { &[] } else { values };
        match key {
            Key::Timeout => self.timeout = timeout(&text)?,
            Key::Startup => self.startup = (!is_none).then(|| duration::parse_lenient(&text)).transpose()?,
            Key::LaunchTimeout => self.launch_timeout = (!is_none).then(|| timeout(&text)).transpose()?,
            Key::WarnAt => self.warn_at = (!is_none).then(|| percentage(&word)).transpose()?,
            Key::WarnSignal => self.warn_signal = (!is_none).then(|| catchable_signal(&word)).transpose()?,
            Key::OnWarn => self.on_warn = warning_actions(list)?,
            Key::BlockedTimeout => self.blocked_timeout = blocked_timeout(&word)?,
            Key::OnStall => self.set_on_stall(outcome(&word)?),
            Key::OnBlocked => self.on_blocked = outcome(&word)?,
            Key::OnBusy => self.on_busy = outcome(&word)?,
            Key::OnRepeat => self.on_repeat = on_noise(&word)?,
            Key::OnIdle => self.on_idle = on_noise(&word)?,
            Key::Progress => self.progress = (!is_none).then_some(text),
            Key::Fatal => self.fatal = (!is_none).then_some(text),
            Key::Scope => {
                let choices = [("job", Scope::Job), ("lead", Scope::Lead), ("pod", Scope::Pod)];
                self.scope = choice(&word, &choices, "job, lead or pod")?;
            }
            Key::Signal => self.signal = (!is_none).then(|| signal(&word)).transpose()?,
            Key::SignalTo => self.signal_to = globs(list)?,
            Key::Grace => self.grace = duration::parse_lenient(&text)?,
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
    let timeout = duration::parse_lenient(text)?;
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

fn on_noise(word: &str) -> Result<OnNoise, ValueError> {
    let choices = [("notify", OnNoise::Notify), ("ignore", OnNoise::Ignore)];
    outcome(word).map(OnNoise::Verdict).or_else(|_| choice(word, &choices, "notify, ignore, report, kill or requeue"))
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

fn catchable_signal(word: &str) -> Result<Signal, ValueError> {
    let signal = Some(signal(word)?).filter(|signal| ![Signal::SIGKILL, Signal::SIGSTOP].contains(signal));
    signal.ok_or_else(|| unexpected(word, "a signal that a program can handle, such as USR1"))
}

/// A debugger would disturb a job that may be healthy.
fn warning_actions(list: &[String]) -> Result<Vec<String>, ValueError> {
    if list.iter().any(|action| action == "stacks") {
        return Err(unexpected("stacks", "'iostall stacks $IOSTALL_JOB', which does not stop the job"));
    }
    Ok(list.to_vec())
}

fn globs(list: &[String]) -> Result<Vec<String>, ValueError> {
    list.iter().map(|pattern| Ok(glob::parse(pattern).map(|_| pattern.clone())?)).collect()
}
