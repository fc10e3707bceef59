//! What each policy should do to each kind of job.

use std::fmt;

use detector_client::protocol::WaitLink;

use crate::advice::Typed;
use crate::corpus::{Kind, Script};
use crate::trial::{End, Trial};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Policy {
    Default,
    OnRepeatKill,
}

impl Policy {
    pub const ALL: [Self; 2] = [Self::Default, Self::OnRepeatKill];

    pub fn name(self) -> &'static str {
        match self {
            Self::Default => "default",
            Self::OnRepeatKill => "on-repeat-kill",
        }
    }

    pub fn settings(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Default => &[],
            Self::OnRepeatKill => &[("on-repeat", "kill")],
        }
    }
}

pub enum Outcome {
    /// It was not killed, and had no `stalled`, `repeating` or `idle` event.
    Ran,
    /// It was not killed, and had a `stalled` event.
    Reported,
    /// It was not killed, and had a `repeating` or an `idle` event.
    Noticed,
    Killed,
    KilledWithProgress,
    KilledWithoutAdvice,
    SavedBy(Typed),
    KilledDespite(Typed),
    Broken(String),
}

impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Ran => write!(formatter, "ran"),
            Self::Reported => write!(formatter, "reported"),
            Self::Noticed => write!(formatter, "noticed"),
            Self::Killed => write!(formatter, "killed"),
            Self::KilledWithProgress => write!(formatter, "killed with progress"),
            Self::KilledWithoutAdvice => write!(formatter, "killed without advice"),
            Self::SavedBy(typed) => write!(formatter, "saved by {typed}"),
            Self::KilledDespite(typed) => write!(formatter, "killed despite {typed}"),
            Self::Broken(why) => write!(formatter, "broken: {why}"),
        }
    }
}

pub struct Score<'a> {
    pub script: &'a Script,
    pub policy: Policy,
    pub outcome: Outcome,
    /// For a job that was killed, and whose culprit is known.
    pub blame: Option<Blame>,
    /// For a hung job.
    pub cause: Option<Blame>,
}

/// What the job's output says of who hung, or its chain of why.
#[derive(Clone, Copy, PartialEq)]
pub enum Blame {
    Right,
    Missing,
    /// It points at something else.
    Wrong,
}

impl Blame {
    /// A chain is wrong if it names a fault or an obstacle that the job does not have.
    fn of_chain(causes: &[String], waits: &[WaitLink]) -> Self {
        let keyword = |link: &WaitLink| serde_json::json!(link.cause).as_str().unwrap_or_default().to_owned();
        let deadlock = waits.iter().any(|link| link.deadlock).then(|| "deadlock".to_owned());
        let all: Vec<String> = waits.iter().map(keyword).chain(deadlock.clone()).collect();
        let mut specific = waits.iter().filter(|link| link.cause.is_specific()).map(keyword).chain(deadlock);
        if specific.any(|named| !causes.contains(&named)) {
            Self::Wrong
        } else if causes.iter().all(|cause| all.contains(cause)) {
            Self::Right
        } else {
            Self::Missing
        }
    }

    fn of(culprit: &str, stderr: &str) -> Self {
        let names_it =
            |line: &str| line.starts_with("iostall:") && format!("{line} ").contains(&format!(" {culprit} "));
        let lines: Vec<&str> = stderr.lines().collect();
        // A rank that stands out can be waiting for its helper, in the line below.
        let is_right = |at: usize| {
            lines[at..]
                .iter()
                .take(2)
                .enumerate()
                .any(|(below, it)| names_it(it) && (below == 0 || it.contains("helper")))
        };
        if (0..lines.len()).any(|at| lines[at].contains("<- differs") && !is_right(at)) {
            Self::Wrong
        } else if lines.into_iter().any(names_it) {
            Self::Right
        } else {
            Self::Missing
        }
    }
}

impl Score<'_> {
    pub fn is_right(&self) -> bool {
        use Outcome::*;
        match (&self.script.kind, self.policy, &self.outcome) {
            (_, _, Broken(_)) => false,
            (Kind::Healthy(_), _, outcome) => matches!(outcome, Ran | Reported | Noticed),
            (Kind::Stalls, Policy::Default, outcome) => matches!(outcome, SavedBy(_)),
            (Kind::Stalls, ..) | (_, _, Killed) => true,
            (Kind::Silent, ..) | (Kind::Repeating, Policy::OnRepeatKill, _) => false,
            (Kind::Repeating, Policy::Default, outcome) => matches!(outcome, Noticed),
            // The default policy promises nothing for these.
            (Kind::NeedsProgress(_), Policy::Default, _) => true,
            (Kind::NeedsProgress(_) | Kind::ReportOnly, _, outcome) => !matches!(outcome, Ran),
        }
    }

    pub fn names_culprit(&self) -> bool {
        self.blame.is_none_or(|blame| blame == Blame::Right) && self.cause != Some(Blame::Wrong)
    }

    pub fn is_broken(&self) -> bool {
        matches!(self.outcome, Outcome::Broken(_))
    }
}

/// Runs the job, and once more if the result depends on what its user would type next.
pub fn score(script: &Script, policy: Policy, run: impl Fn(Option<&Typed>) -> Trial) -> Score<'_> {
    let first = run(None);
    let outcome = match (&script.kind, policy, &first.end) {
        (_, _, End::Broken(why)) => Outcome::Broken(why.clone()),
        (Kind::Healthy(_) | Kind::Stalls, Policy::Default, End::Killed) => {
            match first.warning().and_then(Typed::from_warning) {
                None => Outcome::KilledWithoutAdvice,
                Some(advice) => match run(Some(&advice)).end {
                    End::Survived => Outcome::SavedBy(advice),
                    End::Killed => Outcome::KilledDespite(advice),
                    End::Broken(why) => Outcome::Broken(format!("with {advice}, {why}")),
                },
            }
        }
        (_, _, End::Killed) => Outcome::Killed,
        (Kind::NeedsProgress(pattern), Policy::OnRepeatKill, End::Survived) => {
            match run(Some(&Typed { key: "progress".into(), value: pattern.clone() })).end {
                End::Killed => Outcome::KilledWithProgress,
                End::Survived => survivor(&first),
                End::Broken(why) => Outcome::Broken(format!("with progress, {why}")),
            }
        }
        (_, _, End::Survived) => survivor(&first),
    };
    let culprit = script.culprit.as_ref().filter(|_| matches!(first.end, End::Killed));
    let cause = script.kind.is_hung().then(|| Blame::of_chain(&script.causes, &first.waits));
    Score { script, policy, outcome, cause, blame: culprit.map(|culprit| Blame::of(culprit, &first.stderr)) }
}

fn survivor(trial: &Trial) -> Outcome {
    if trial.has_event("repeating") || trial.has_event("idle") {
        Outcome::Noticed
    } else if trial.has_event("stalled") {
        Outcome::Reported
    } else {
        Outcome::Ran
    }
}
