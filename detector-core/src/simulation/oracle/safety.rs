//! Whether a job may be killed.
//!
//! A job is healthy until it has been silent for its whole limit, with no excuse. No daemon can be up to date on what
//! it has to sample or ask for, so there are two allowances: `race_window` and `blur`.

use std::time::Duration;

use detector_client::policy::{OnNoise, Outcome};
use detector_client::protocol::Reason;

use super::lines::{has_fatal_line, has_matched};
use crate::MonotonicTime;
use crate::simulation::facts::{Fact, Kind, NEW_IO};
use crate::simulation::run::{MATCHING, Run};

/// What a node wants to do to a job, and why.
#[derive(Clone, Copy)]
pub struct Accusation {
    pub node: usize,
    pub reason: Reason,
    pub outcome: Outcome,
    /// `None` unless actions have run.
    pub actions_ended: Option<MonotonicTime>,
}

/// How long the last readings can take. If a job is already overdue, what begins this shortly before the kill may be
/// missed, unless the deciding daemon is told of it directly.
pub fn race_window(run: &Run) -> Duration {
    Duration::from_secs(10) + run.longest_timeout() / 2
}

/// What only routine samples and checks can show may be missed if it is this short, or be dated this much too early.
pub fn blur(run: &Run) -> Duration {
    Duration::from_secs(2) + run.longest_timeout() / 2
}

/// What a fact does for the job.
#[derive(PartialEq)]
enum Protection {
    None,
    /// No kill while it holds.
    WhileItHolds,
    /// Nor within a whole limit of its end, less the blur.
    Blurred,
    /// Nor within a whole limit of its end.
    Full,
}

/// Whether this I/O speaks against the accusation.
fn is_progress(kind: Kind, run: &Run, reason: Reason) -> bool {
    let policy = run.policy();
    match reason {
        Reason::NoIo => true,
        Reason::FailedToStart | Reason::FatalOutput => false,
        Reason::Idle => !matches!(kind, Kind::Repeat | Kind::Chatter),
        _ if policy.progress.is_none() => kind != Kind::Repeat || !matches!(policy.on_repeat, OnNoise::Verdict(_)),
        _ if kind == Kind::Match => policy.progress.as_deref() == Some(MATCHING),
        // What could not be seen or read may have matched.
        _ => matches!(kind, Kind::Ping | Kind::HiddenIo) || (kind == Kind::UnreadText && reason == Reason::NoProgress),
    }
}

fn protection(fact: &Fact, run: &Run, accusation: Accusation, work_protects: bool) -> Protection {
    let (is_here, reason) = (fact.is_on(accusation.node), accusation.reason);
    let is_io = NEW_IO.contains(&fact.kind) || matches!(fact.kind, Kind::Match | Kind::Repeat);
    // What the job did on a node still counts when it has left it. The state of that node does not.
    if !run.counts(fact.node) || (!is_io && fact.node.is_some_and(|node| run.part(node).is_released)) {
        return Protection::None;
    }
    let protection = match fact.kind {
        _ if is_io && !is_progress(fact.kind, run, reason) => Protection::None,
        Kind::Computing | Kind::Transferring | Kind::Delegating | Kind::Waiting | Kind::UnknownWork => match reason {
            _ if !work_protects => Protection::None,
            Reason::FailedToStart => Protection::WhileItHolds,
            _ => Protection::Blurred,
        },
        Kind::ReportPolicy if matches!(reason, Reason::Repeating | Reason::Idle) => Protection::None,
        Kind::Startup | Kind::Step | Kind::StorageWait | Kind::StuckWait if reason == Reason::FatalOutput => {
            Protection::None
        }
        Kind::Ping | Kind::Match | Kind::Repeat | Kind::Chatter | Kind::UnreadText | Kind::FatalLine => {
            Protection::Full
        }
        Kind::RulesTightened => Protection::Full,
        Kind::Launched if reason == Reason::FailedToStart => Protection::WhileItHolds,
        Kind::StorageWait | Kind::StuckWait | Kind::ReportPolicy if is_here && reason == Reason::BlockedInStorage => {
            Protection::None
        }
        Kind::Io | Kind::NoProcess | Kind::Paused | Kind::Suspended | Kind::Lapse | Kind::TimeoutShortened => {
            Protection::Full
        }
        Kind::ReportPolicy | Kind::DryRun | Kind::Disarmed if is_here => Protection::Full,
        Kind::HiddenIo | Kind::MappedIo | Kind::StorageWait | Kind::StuckWait | Kind::Step | Kind::Outage => {
            Protection::Blurred
        }
        Kind::Unreachable if is_here => Protection::None,
        Kind::Startup
        | Kind::ReportPolicy
        | Kind::DryRun
        | Kind::Disarmed
        | Kind::NotRunning
        | Kind::Prolog
        | Kind::Replaced
        | Kind::UnseenRoute
        | Kind::UnreadableProcesses
        | Kind::RemoteShell
        | Kind::PartlyVisible
        | Kind::Unwatched
        | Kind::OtherPolicy
        | Kind::PolicyLags
        | Kind::MistypedTarget
        | Kind::TargetOverflow
        | Kind::DaemonDown
        | Kind::Unreachable
        | Kind::BlindProbes
        | Kind::AttachFails
        | Kind::SchedulerDown => Protection::WhileItHolds,
        Kind::Launched
        | Kind::HelperWait
        | Kind::Spinning
        | Kind::TargetAdded
        | Kind::RulesChanged
        | Kind::TimeoutLengthened
        | Kind::Protected
        | Kind::Released
        | Kind::NextRun
        | Kind::CommandEnded
        | Kind::LostMessage
        | Kind::LateMessage
        | Kind::SchedulerSlow
        | Kind::SlowAnswer
        | Kind::RateLimited
        | Kind::CommandFailed => Protection::None,
    };
    // `launch-timeout` is measured on the lead alone.
    let is_only_asked_about = reason == Reason::FailedToStart && !is_here && protection != Protection::None;
    if is_only_asked_about { Protection::WhileItHolds } else { protection }
}

/// The deciding daemon learns of these the moment that they happen on its node.
const TOLD_DIRECTLY: &[Kind] = &[
    Kind::Io,
    Kind::Ping,
    Kind::Match,
    Kind::Repeat,
    Kind::Chatter,
    Kind::UnreadText,
    Kind::FatalLine,
    Kind::Paused,
    Kind::TimeoutShortened,
    Kind::RulesTightened,
    Kind::ReportPolicy,
    Kind::DryRun,
    Kind::Disarmed,
    Kind::Lapse,
];

/// Whether a verdict to kill, or the first signal, is right at `now`.
pub fn may_kill(run: &Run, accusation: Accusation, now: MonotonicTime) -> Result<(), String> {
    if run.is_over {
        return Ok(());
    }
    // All that happened up to this time must have been taken into account.
    let known_until = (now - race_window(run)).max(accusation.actions_ended.unwrap_or_default());
    let work_protects = policy_allows(run, accusation)? == Allowed::UnlessItWorks;
    let limit = limit(run, accusation, known_until)?;

    let (mut silent_since, mut last_sign) = (run.starts, None);
    for fact in run.facts.0.iter().take_while(|fact| fact.from <= now) {
        let protection = protection(fact, run, accusation, work_protects);
        let is_told = fact.is_on(accusation.node) && TOLD_DIRECTLY.contains(&fact.kind);
        let came_too_late =
            !is_told && fact.from > known_until && (limit.is_zero() || fact.from >= silent_since + limit);
        // Work shows only when a period and a profile are over.
        let is_unmeasured = fact.is_work() && fact.from + blur(run) * 3 / 2 > now;
        if protection == Protection::None || came_too_late || is_unmeasured {
            continue;
        }
        if fact.holds_at(now) {
            return Err(format!("{fact:?} holds"));
        }
        let is_noticeable = fact.to == fact.from || fact.to.since(fact.from) > blur(run);
        let end = match protection {
            Protection::Full => fact.to,
            Protection::Blurred if is_noticeable => fact.to - blur(run),
            _ => continue,
        };
        if end > silent_since {
            silent_since = end;
            last_sign = Some(fact);
        }
    }
    match now.since(silent_since) {
        silence if silence < limit => Err(format!("only {silence:?} of {limit:?} have passed since {last_sign:?}")),
        _ if accusation.reason == Reason::Repeating => has_repeated(run, silent_since, limit, now),
        _ => Ok(()),
    }
}

/// Silence is not repetition: the limit has to be one of repeats.
fn has_repeated(run: &Run, since: MonotonicTime, limit: Duration, now: MonotonicTime) -> Result<(), String> {
    let mut repeats = run.facts.0.iter().filter(|fact| fact.kind == Kind::Repeat && run.counts(fact.node));
    match repeats.next_back() {
        _ if now < run.silence_reported + limit => Err("it was silent less than a timeout ago".into()),
        Some(last) if last.from > since => Ok(()),
        _ => Err(format!("it has repeated nothing since {since:?}")),
    }
}

#[derive(PartialEq)]
enum Allowed {
    Always,
    UnlessItWorks,
}

/// The table of `on-stall`, `on-busy`, `on-repeat` and `on-idle`.
fn policy_allows(run: &Run, accusation: Accusation) -> Result<Allowed, String> {
    let (Accusation { node, reason, outcome, .. }, policy) = (accusation, run.policy());
    let has_failed = || run.facts.0.iter().any(|fact| matches!(fact.kind, Kind::CommandFailed | Kind::SchedulerDown));
    let fits = |asked| {
        let must_kill_instead = asked == Outcome::Requeue && (!run.can_requeue || has_failed());
        asked != Outcome::Report && (outcome == asked || (outcome == Outcome::Kill && must_kill_instead))
    };
    let awaits_match = policy.progress.is_some() && policy.launch_timeout.is_none() && !has_matched(run);
    match reason {
        _ if node != run.lead() => Err(format!("node {node} is not its lead")),
        Reason::FatalOutput if fits(policy.on_stall) => Ok(Allowed::Always),
        _ if awaits_match => Err("no line has matched its progress pattern".into()),
        Reason::BlockedInStorage if fits(policy.on_blocked) => Ok(Allowed::Always),
        Reason::Repeating if policy.progress.is_none() && fits(policy.on_repeat.outcome()) => {
            Ok(Allowed::UnlessItWorks)
        }
        Reason::Idle if policy.progress.is_none() && fits(policy.on_idle.outcome()) => Ok(Allowed::UnlessItWorks),
        Reason::NoProgress if policy.progress.is_none() => Err("it has no progress pattern".into()),
        Reason::NoIo | Reason::NoProgress | Reason::FailedToStart if fits(policy.busy_outcome()) => Ok(Allowed::Always),
        Reason::NoIo | Reason::NoProgress | Reason::FailedToStart
            if fits(policy.on_stall) || fits(policy.busy_outcome()) =>
        {
            Ok(Allowed::UnlessItWorks)
        }
        _ => Err(format!("its policy does not say {outcome:?} for {reason:?}")),
    }
}

/// The silence that the job is allowed.
fn limit(run: &Run, accusation: Accusation, known_until: MonotonicTime) -> Result<Duration, String> {
    let policy = &run.part(accusation.node).policy;
    match accusation.reason {
        Reason::FailedToStart => policy.launch_timeout.ok_or_else(|| "it has no launch-timeout".into()),
        Reason::BlockedInStorage => {
            let is_wait = |fact: &&Fact| matches!(fact.kind, Kind::StorageWait | Kind::StuckWait | Kind::HelperWait);
            let waits = run.facts.0.iter().filter(is_wait).any(|it| it.is_on(accusation.node) && it.to >= known_until);
            waits.then(|| policy.blocked_limit()).ok_or_else(|| "it does not wait for storage".into())
        }
        Reason::FatalOutput => has_fatal_line(run, known_until).map(|()| Duration::ZERO),
        Reason::NoIo | Reason::Repeating | Reason::NoProgress | Reason::Idle => {
            let awaits_match = accusation.reason == Reason::NoProgress && !has_matched(run);
            let first_match = policy.launch_timeout.filter(|_| awaits_match).unwrap_or_default();
            Ok(policy.timeout.max(first_match))
        }
    }
}

/// Whether SIGKILL may follow the first signal. By now the job's own behaviour no longer saves it.
pub fn may_follow_signal(run: &Run, node: usize, signalled: MonotonicTime, now: MonotonicTime) -> Result<(), String> {
    let grace_ends = signalled + run.part(node).policy.grace;
    let forbids = |fact: &&Fact| match fact.kind {
        Kind::DryRun | Kind::Disarmed => true,
        Kind::Outage | Kind::BlindProbes => fact.from < grace_ends,
        _ => false,
    };
    match run.facts.0.iter().filter(|fact| fact.is_on(node) && fact.holds_at(now)).find(forbids) {
        _ if run.is_over => Ok(()),
        Some(fact) => Err(format!("{fact:?} holds")),
        None if now < grace_ends => Err("its grace time is not over".into()),
        None => Ok(()),
    }
}

/// Whether the cgroup may get any signal at all.
pub fn may_touch(run: &Run, node: usize, now: MonotonicTime) -> Result<(), String> {
    if run.facts.on(node, now).has(Kind::Protected) { Err("its cgroup is protected".into()) } else { Ok(()) }
}
