//! Whether a hung job has been dealt with in time.

use std::time::Duration;

use detector_client::policy::{OnNoise, Outcome};

use super::repeats::last_new_io;
use crate::MonotonicTime;
use crate::simulation::facts::{Fact, Kind};
use crate::simulation::run::{Quirk, Run};

pub enum Audit {
    AgainAt(MonotonicTime),
    /// It may not be ended, and its owner has been told all that its policy asks for.
    Passed,
}

/// A hung job is ended or reported within this time of the last change in its circumstances.
///
/// Of the three limits, one is the silence itself. One is for the lead to learn that an excuse or a restraint has ended
/// elsewhere. One is for a verdict that was withdrawn because its actions provoked I/O. A job with a trickle takes one more,
/// since its work is not measured for a timeout after some was found.
fn bound(run: &Run, now: MonotonicTime) -> Duration {
    let policy = &run.parts[0].policy;
    let waits = run.facts.end_of(&[Kind::StorageWait, Kind::StuckWait, Kind::HelperWait], None, now).is_some();
    let limit = (run.longest_timeout() * if waits { 2 } else { 1 }).max(policy.launch_timeout.unwrap_or_default());
    let grace = policy.signal.map_or(Duration::ZERO, |_| policy.grace);
    let has_trickle = run.noise.is_some_and(|noise| noise.kind == Kind::Chatter) && policy.progress.is_none();
    limit * (3 + u32::from(has_trickle)) + policy.startup.unwrap_or_default() + grace + Duration::from_secs(10)
}

/// The time from which `fact` leaves the daemons free to judge.
fn settled(fact: &Fact, run: &Run, now: MonotonicTime) -> MonotonicTime {
    let never_starts = run.quirk == Quirk::MostlyReads && run.hangs < run.first_write && !run.was_told_of_failed_start;
    match fact.kind {
        Kind::Repeat | Kind::Chatter | Kind::UnreadText => run.starts,
        Kind::Io | Kind::HiddenIo if never_starts => run.starts,
        // Any wait for storage may be why there is no output yet.
        Kind::HelperWait if never_starts => fact.to,
        Kind::NoProcess
        | Kind::Startup
        | Kind::Suspended
        | Kind::Step
        | Kind::Paused
        | Kind::NotRunning
        | Kind::Prolog
        | Kind::Lapse
        | Kind::SlowAnswer => fact.to,
        Kind::DaemonDown if fact.is_on(run.lead()) => fact.to,
        // No other fault may put off the report for as long as it lasts.
        _ if fact.to > now => fact.from,
        _ => fact.to,
    }
}

fn allows_only_a_report(fact: &Fact, run: &Run) -> bool {
    let is_on_lead = fact.is_on(run.lead());
    match fact.kind {
        Kind::Launched | Kind::SchedulerSlow | Kind::Spinning | Kind::CommandEnded => false,
        // The lead has to give the node the policy.
        Kind::PolicyLags => false,
        _ if fact.is_work() => false,
        Kind::Unreachable => !is_on_lead,
        // A lead that cannot ask other nodes reports a wait without finding out whether there are any.
        Kind::StorageWait | Kind::HelperWait if run.quirk == Quirk::NodesInDoubt => true,
        Kind::StorageWait | Kind::HelperWait => !is_on_lead || run.parts[0].policy.on_blocked == Outcome::Report,
        _ => true,
    }
}

/// What has to become of a hung job, if nothing else stands in the way.
#[derive(Clone, Copy, PartialEq)]
enum Expected {
    Runs,
    /// Its owner is told of its repeats, by a notice or a report.
    Noticed,
    Reported,
    Ended,
}

/// The table of `on-stall`, `on-busy`, `on-repeat` and `on-idle`, and what `progress` adds to it.
fn expected(run: &Run, now: MonotonicTime) -> Expected {
    let is_asked = |node: Option<usize>| run.parts_that_count().any(|part| node.is_none_or(|node| node == part.node));
    let work = || run.facts.0.iter().filter(|fact| fact.is_work() && fact.holds_at(now) && is_asked(fact.node));
    let (policy, works) = (run.policy(), work().next().is_some());
    let noise = run.noise.filter(|noise| now < noise.ends).map(|noise| noise.kind);
    let is_spared = works && policy.busy_outcome() == Outcome::Report;
    let has_matched = run.parts_that_count().any(|it| it.has_shown_match && it.policy.progress == policy.progress);
    let awaits_match = policy.progress.is_some() && policy.launch_timeout.is_none() && !has_matched;
    let hides_idleness = [Kind::UnreadableProcesses, Kind::StuckWait, Kind::HelperWait];
    let may_be_active = works
        || has_paused_trickle(run, now)
        || run.facts.0.iter().any(|it| hides_idleness.contains(&it.kind) && it.holds_at(now));
    match noise {
        // The lead may hear none of it, and take the job for silent.
        Some(_) if run.parts.iter().any(|part| !run.counts(Some(part.node))) => Expected::Runs,
        Some(Kind::UnreadText) if policy.progress.is_some() => Expected::Reported,
        Some(Kind::Repeat) if policy.progress.is_none() => match policy.on_repeat {
            OnNoise::Ignore => Expected::Runs,
            _ if work().any(|fact| matches!(fact.kind, Kind::Computing | Kind::Transferring)) => Expected::Runs,
            _ if works || policy.on_repeat.outcome() == Outcome::Report => Expected::Noticed,
            _ => Expected::Ended,
        },
        Some(Kind::Chatter) if policy.progress.is_none() && !may_be_active => match policy.on_idle {
            OnNoise::Verdict(Outcome::Report) => Expected::Reported,
            OnNoise::Verdict(_) => Expected::Ended,
            OnNoise::Ignore | OnNoise::Notify => Expected::Runs,
        },
        Some(_) if policy.progress.is_none() => Expected::Runs,
        _ if is_spared || awaits_match => Expected::Reported,
        _ => Expected::Ended,
    }
}

/// A node whose trickle has paused for a whole timeout begins to count its idleness anew.
fn has_paused_trickle(run: &Run, now: MonotonicTime) -> bool {
    let pause = run.policy().timeout * 9 / 10;
    run.parts.iter().any(|part| {
        let lines = run.facts.0.iter().filter(|it| it.kind == Kind::Chatter && it.is_on(part.node) && it.from <= now);
        let times: Vec<MonotonicTime> = lines.map(|fact| fact.from).collect();
        times.windows(2).any(|pair| pair[1] > pair[0] + pause && pair[1] + bound(run, now) > now)
    })
}

pub fn audit(run: &Run, is_reported: bool, now: MonotonicTime) -> Result<Audit, String> {
    let since = run.facts.0.iter().map(|fact| settled(fact, run, now)).fold(run.hangs, MonotonicTime::max);
    let noise_changed =
        run.noise.map(|noise| if noise.ends <= now { noise.ends.max(noise.begins) } else { noise.begins });
    let (since, bound) = (since.max(noise_changed.unwrap_or_default()), bound(run, now));
    if now < since + bound {
        return Ok(Audit::AgainAt(since + bound));
    }
    let mut holding = run.facts.0.iter().filter(|fact| fact.holds_at(now) && run.counts(fact.node));
    let is_restrained = holding.any(|fact| allows_only_a_report(fact, run));
    // Noise of which only a part is seen ends one report and leads to the next.
    let is_reported = is_reported || (run.noise.is_some() && run.last_verdict + bound > now);
    let is_told = is_reported || run.told_of_repeats > last_new_io(run);
    match expected(run, now) {
        // Only its leftovers are here, and the scheduler has the job elsewhere.
        _ if run.facts.on(run.lead(), now).has(Kind::Replaced) => Ok(Audit::Passed),
        Expected::Runs => Ok(Audit::Passed),
        // A node that cannot ask the others gives no notice.
        Expected::Noticed if is_told || is_restrained || run.quirk == Quirk::NodesInDoubt => Ok(Audit::Passed),
        Expected::Noticed => {
            Err(format!("it repeats itself and nobody is told, though nothing has changed for {bound:?}"))
        }
        Expected::Ended if !is_restrained => {
            Err(format!("hung and not ended, though nothing has stood in the way for {bound:?}"))
        }
        Expected::Reported | Expected::Ended if is_reported => Ok(Audit::Passed),
        Expected::Reported | Expected::Ended => {
            Err(format!("hung and not reported, though nothing has changed for {bound:?}"))
        }
    }
}
