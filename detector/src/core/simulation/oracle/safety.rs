//! Whether a job may be killed.
//!
//! A job is healthy until it has been silent for its whole limit, with no excuse. No daemon can be up to date on what
//! it has to sample or ask for, so there are two allowances: `race_window` and `blur`.

use std::time::Duration;

use detector_client::policy::Outcome;
use detector_client::protocol::Reason;

use crate::core::MonotonicTime;
use crate::core::simulation::facts::{Fact, Kind};
use crate::core::simulation::run::Run;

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
fn blur(run: &Run) -> Duration {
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

fn protection(fact: &Fact, run: &Run, accusation: Accusation) -> Protection {
    let (is_here, reason) = (fact.is_on(accusation.node), accusation.reason);
    let is_io = matches!(fact.kind, Kind::Io | Kind::HiddenIo | Kind::MappedIo);
    // What the job did on a node still counts when it has left it. The state of that node does not.
    if !run.counts(fact.node) || (!is_io && fact.node.is_some_and(|node| run.part(node).is_released)) {
        return Protection::None;
    }
    let protection = match fact.kind {
        _ if is_io && reason == Reason::FailedToStart => Protection::None,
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
        | Kind::MistypedTarget
        | Kind::TargetOverflow
        | Kind::DaemonDown
        | Kind::Unreachable
        | Kind::BlindProbes
        | Kind::AttachFails
        | Kind::SchedulerDown => Protection::WhileItHolds,
        Kind::Launched
        | Kind::HelperWait
        | Kind::TimeoutLengthened
        | Kind::Protected
        | Kind::Released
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
const TOLD_DIRECTLY: &[Kind] =
    &[Kind::Io, Kind::Paused, Kind::TimeoutShortened, Kind::ReportPolicy, Kind::DryRun, Kind::Disarmed, Kind::Lapse];

/// Whether a verdict to kill, or the first signal, is right at `now`.
pub fn may_kill(run: &Run, accusation: Accusation, now: MonotonicTime) -> Result<(), String> {
    if run.is_over {
        return Ok(());
    }
    // All that happened up to this time must have been taken into account.
    let known_until = (now - race_window(run)).max(accusation.actions_ended.unwrap_or_default());
    policy_allows(run, accusation)?;
    let limit = limit(run, accusation, known_until)?;

    let (mut silent_since, mut last_sign) = (run.starts, None);
    for fact in run.facts.0.iter().take_while(|fact| fact.from <= now) {
        let protection = protection(fact, run, accusation);
        let is_told = fact.is_on(accusation.node) && TOLD_DIRECTLY.contains(&fact.kind);
        let came_too_late = !is_told && fact.from > known_until && fact.from >= silent_since + limit;
        if protection == Protection::None || came_too_late {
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
            (silent_since, last_sign) = (end, Some(fact));
        }
    }
    match now.since(silent_since) {
        silence if silence < limit => Err(format!("only {silence:?} of {limit:?} have passed since {last_sign:?}")),
        _ => Ok(()),
    }
}

fn policy_allows(run: &Run, Accusation { node, reason, outcome, .. }: Accusation) -> Result<(), String> {
    let policy = &run.part(node).policy;
    let asked = if reason == Reason::BlockedInStorage { policy.on_blocked } else { policy.on_stall };
    let requeue_has_failed =
        run.facts.0.iter().any(|fact| matches!(fact.kind, Kind::CommandFailed | Kind::SchedulerDown));
    let must_kill_instead = asked == Outcome::Requeue && (!run.can_requeue || requeue_has_failed);
    match outcome {
        _ if node != run.lead() => Err(format!("node {node} is not its lead")),
        Outcome::Kill if must_kill_instead => Ok(()),
        Outcome::Kill | Outcome::Requeue if outcome == asked => Ok(()),
        _ => Err(format!("its policy says {asked:?}, and not {outcome:?}")),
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
        Reason::Repeating | Reason::NoProgress | Reason::FatalOutput => Err("its policy has no such verdict".into()),
        Reason::NoIo => {
            let parts = run.parts.iter().filter(|part| run.counts(Some(part.node)) && !part.is_released);
            let timeouts = parts.map(|part| match part.earlier_timeout {
                Some((changed, earlier)) if changed > known_until => earlier.min(part.policy.timeout),
                _ => part.policy.timeout,
            });
            Ok(timeouts.fold(policy.timeout, Duration::max))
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
