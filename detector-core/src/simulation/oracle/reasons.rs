//! Whether what a report says is true.

use detector_client::policy::{OnNoise, Outcome};
use detector_client::protocol::Reason;

use crate::simulation::facts::Kind;
use crate::simulation::run::{Quirk, Run};
use crate::{MonotonicTime, Restraint, Unknown};

/// What makes a node unable to tell what a job is doing.
const BLINDS_A_NODE: &[Kind] = &[
    Kind::Outage,
    Kind::BlindProbes,
    Kind::AttachFails,
    Kind::UnseenRoute,
    Kind::UnreadableProcesses,
    Kind::StuckWait,
    Kind::Unwatched,
    Kind::Lapse,
];
const LOSES_A_NODE: &[Kind] =
    &[Kind::DaemonDown, Kind::Unreachable, Kind::LostMessage, Kind::LateMessage, Kind::Lapse, Kind::Released];
const CHANGES_RULES: &[Kind] = &[Kind::RulesTightened, Kind::RulesChanged];
/// A node does not put off its vote until it has measured the job's work, so these make it say that it may be working.
const DELAYS_A_MEASUREMENT: &[Kind] = &[Kind::Spinning, Kind::DaemonDown, Kind::StuckWait, Kind::PolicyLags];

/// The reason and the restraint must each name something that has happened to this run, on the right node.
pub fn report_fits(
    run: &Run,
    node: usize,
    reason: Reason,
    restraint: Restraint,
    now: MonotonicTime,
) -> Result<(), String> {
    let happened = |kinds: &[Kind], is_here: bool| {
        run.facts.0.iter().any(|fact| kinds.contains(&fact.kind) && fact.from <= now && fact.is_on(node) == is_here)
    };
    let (here, elsewhere) = (|kinds| happened(kinds, true), |kinds| happened(kinds, false));
    let anywhere = |kinds| here(kinds) || elsewhere(kinds);
    let policy = &run.part(node).policy;
    let reason_fits = match reason {
        Reason::NoIo => true,
        Reason::Repeating => anywhere(&[Kind::Repeat]),
        Reason::Idle => anywhere(&[Kind::Chatter]),
        Reason::NoProgress => policy.progress.is_some() || here(CHANGES_RULES),
        Reason::FatalOutput => anywhere(&[Kind::FatalLine]),
        Reason::FailedToStart => policy.launch_timeout.is_some(),
        Reason::BlockedInStorage => here(&[Kind::StorageWait, Kind::StuckWait, Kind::HelperWait]),
    };
    let restraint_fits = match restraint {
        Restraint::Policy if reason == Reason::BlockedInStorage => policy.on_blocked == Outcome::Report,
        Restraint::Policy if reason == Reason::Repeating => policy.on_repeat == OnNoise::Verdict(Outcome::Report),
        Restraint::Policy if reason == Reason::Idle => policy.on_idle == OnNoise::Verdict(Outcome::Report),
        Restraint::Policy => policy.on_stall == Outcome::Report,
        Restraint::Busy => {
            let works = run.facts.0.iter().any(|fact| fact.is_work() && fact.from <= now);
            // Work is not measured while a job has new I/O, as one that only reads has.
            works || elsewhere(DELAYS_A_MEASUREMENT) || here(&[Kind::StuckWait]) || reason == Reason::FailedToStart
        }
        Restraint::PatternUnmatched => {
            // After a kill that was refused, the pattern has to match again.
            policy.progress.is_some() && (!run.part(node).has_shown_match || here(&[Kind::Protected]))
        }
        Restraint::DryRun => here(&[Kind::DryRun]),
        Restraint::Disarmed => here(&[Kind::Disarmed]),
        Restraint::TargetUnmatched => here(&[Kind::MistypedTarget]),
        Restraint::TargetOverflows => here(&[Kind::TargetOverflow]),
        Restraint::PartOfJob => here(&[Kind::PartlyVisible]) || node != run.lead() || run.quirk == Quirk::NodesInDoubt,
        Restraint::NodeRestrained => elsewhere(&[Kind::DryRun, Kind::Disarmed, Kind::TargetOverflow]),
        Restraint::DaemonLapsed => here(&[Kind::Lapse]),
        Restraint::SchedulerFailed => here(&[Kind::SchedulerDown, Kind::CommandFailed]),
        // The job is judged anew, and the audit sees to it that this does not go on for ever.
        Restraint::Recovered | Restraint::ClockRestarted => true,
        Restraint::Unknown(unknown) => match unknown {
            Unknown::Route => here(&[Kind::UnseenRoute]),
            Unknown::Probes => here(&[Kind::BlindProbes, Kind::AttachFails]),
            Unknown::Mount => here(&[Kind::Outage]),
            Unknown::Processes => here(&[Kind::UnreadableProcesses, Kind::StuckWait]),
            Unknown::RemoteProcesses => here(&[Kind::RemoteShell]),
            Unknown::Scheduler => here(&[Kind::SchedulerDown]),
            Unknown::NodeLost => elsewhere(LOSES_A_NODE) || here(&[Kind::Lapse]),
            Unknown::OtherNode => {
                // A node takes no samples while the actions of a verdict of its own run.
                let may_have_verdict =
                    elsewhere(&[Kind::StorageWait, Kind::HelperWait]) || run.quirk == Quirk::NodesInDoubt;
                elsewhere(BLINDS_A_NODE) || may_have_verdict
            }
            Unknown::Output => anywhere(&[Kind::UnreadText]),
            Unknown::Policy => elsewhere(&[Kind::OtherPolicy, Kind::PolicyLags]),
            Unknown::Spool => false,
        },
    };
    let fits = run.is_over || (reason_fits && restraint_fits);
    if fits { Ok(()) } else { Err(format!("node {node} reports {reason:?} and {restraint:?}, which does not fit")) }
}
