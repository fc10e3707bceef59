//! Whether a hung job has been dealt with in time.

use std::time::Duration;

use detector_client::policy::Outcome;

use crate::core::MonotonicTime;
use crate::core::simulation::facts::{Fact, Kind};
use crate::core::simulation::run::{Quirk, Run};

pub enum Audit {
    AgainAt(MonotonicTime),
    /// It may not be ended, and stands reported.
    Passed,
}

/// A hung job is ended or reported within this time of the last change in its circumstances.
///
/// Of the three limits, one is the silence itself. One is for the lead to learn that an excuse or a restraint has ended
/// elsewhere. One is for a verdict that was withdrawn because its actions provoked I/O.
fn bound(run: &Run, now: MonotonicTime) -> Duration {
    let policy = &run.parts[0].policy;
    let waits = run.facts.end_of(&[Kind::StorageWait, Kind::StuckWait, Kind::HelperWait], None, now).is_some();
    let limit = (run.longest_timeout() * if waits { 2 } else { 1 }).max(policy.launch_timeout.unwrap_or_default());
    let grace = policy.signal.map_or(Duration::ZERO, |_| policy.grace);
    limit * 3 + policy.startup.unwrap_or_default() + grace + Duration::from_secs(10)
}

/// The time from which `fact` leaves the daemons free to judge.
fn settled(fact: &Fact, run: &Run, now: MonotonicTime) -> MonotonicTime {
    let never_starts = run.quirk == Quirk::MostlyReads && run.hangs < run.first_write && !run.was_told_of_failed_start;
    match fact.kind {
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
        Kind::Launched | Kind::SchedulerSlow => false,
        Kind::Unreachable => !is_on_lead,
        // A lead that cannot ask other nodes reports a wait without finding out whether there are any.
        Kind::StorageWait | Kind::HelperWait if run.quirk == Quirk::NodesInDoubt => true,
        Kind::StorageWait | Kind::HelperWait => !is_on_lead || run.parts[0].policy.on_blocked == Outcome::Report,
        _ => true,
    }
}

pub fn audit(run: &Run, is_reported: bool, now: MonotonicTime) -> Result<Audit, String> {
    let since = run.facts.0.iter().map(|fact| settled(fact, run, now)).fold(run.hangs, MonotonicTime::max);
    let bound = bound(run, now);
    if now < since + bound {
        return Ok(Audit::AgainAt(since + bound));
    }
    let mut holding = run.facts.0.iter().filter(|fact| fact.holds_at(now) && run.counts(fact.node));
    match holding.any(|fact| allows_only_a_report(fact, run)) {
        // Only its leftovers are here, and the scheduler has the job elsewhere.
        _ if run.facts.on(run.lead(), now).has(Kind::Replaced) => Ok(Audit::Passed),
        true if is_reported => Ok(Audit::Passed),
        true => Err(format!("hung and not reported, though nothing has changed for {bound:?}")),
        false => Err(format!("hung and not ended, though nothing has stood in the way for {bound:?}")),
    }
}
