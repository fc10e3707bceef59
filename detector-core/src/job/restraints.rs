//! The one list of what holds off a kill. A verdict that meets a restraint is only a report.

use detector_client::policy::{self, Outcome, Scope};
use detector_client::protocol::{Part, Reason};
use detector_client::text::printable;

use super::detectors::Detector;
use super::facts::Facts;
use super::members::Others;
use crate::mutation::Safeguard;
use crate::{NodeView, Restraint, Role, Route, Unknown};

/// Where a restraint comes from. That decides when it can be known, and how late it still stops a kill.
#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    /// The node cannot tell silence.
    NodeFault,
    Operator,
    /// The job's policy, and how much of the job it lets this node judge.
    Setup,
    /// The newest sample of its processes.
    Sample,
    /// The newest round of questions.
    Members,
    /// The job's work and output, on any node.
    Activity,
}

/// These hold off every kill on the node, even after the first signal.
pub const BRAKES: &[Source] = &[Source::NodeFault, Source::Operator];
/// These are known without a new sample or round.
pub const LASTING: &[Source] = &[Source::NodeFault, Source::Operator, Source::Setup];
pub const ANY: &[Source] =
    &[Source::NodeFault, Source::Operator, Source::Setup, Source::Sample, Source::Members, Source::Activity];

struct Case<'a> {
    facts: &'a Facts,
    node: &'a NodeView<'a>,
    reason: Reason,
}

struct Rule {
    source: Source,
    restraint: Restraint,
    /// The name under which the simulation switches it off.
    safeguard: Safeguard,
    applies: fn(&Case) -> bool,
}

const fn rule(source: Source, restraint: Restraint, safeguard: Safeguard, applies: fn(&Case) -> bool) -> Rule {
    Rule { source, restraint, safeguard, applies }
}

const fn unknown(source: Source, what: Unknown, safeguard: Safeguard, applies: fn(&Case) -> bool) -> Rule {
    rule(source, Restraint::Unknown(what), safeguard, applies)
}

/// A report names the first that applies. What is unknown comes first, since it casts doubt on the verdict itself.
const RULES: &[Rule] = &[
    // Any job can be waiting for a mount at second hand, through a pipe or a socket.
    unknown(Source::NodeFault, Unknown::Mount, Safeguard::DownMount, |it| it.node.outage.is_some()),
    unknown(Source::NodeFault, Unknown::Probes, Safeguard::BlindProbes, |it| it.node.probe_problem.is_some()),
    unknown(Source::NodeFault, Unknown::Route, Safeguard::UnseenRoute, |it| {
        unseen_routes(it.facts, it.node).next().is_some()
    }),
    unknown(Source::Sample, Unknown::Processes, Safeguard::UnseenProcesses, |it| it.facts.samples.problem().is_some()),
    unknown(Source::Members, Unknown::NodeLost, Safeguard::LostPeer, |it| it.others(|all| all.one_is_lost)),
    unknown(Source::Members, Unknown::Policy, Safeguard::OtherPolicy, |it| it.others(|all| all.one_has_other_policy)),
    unknown(Source::Members, Unknown::OtherNode, Safeguard::PeerUnknown, |it| {
        it.others(|all| all.vote.unknown.is_some())
    }),
    unknown(Source::Members, Unknown::Scheduler, Safeguard::SchedulerUnknown, |it| {
        it.others(|all| all.scheduler_is_unknown)
    }),
    unknown(Source::Activity, Unknown::RemoteProcesses, Safeguard::RemoteShell, |it| {
        it.facts.samples.has_remote_shell() && it.others(|all| all.one_has_no_process)
    }),
    unknown(Source::Activity, Unknown::Output, Safeguard::UnreadText, |it| it.facts.may_have_missed_match),
    rule(Source::Setup, Restraint::Policy, Safeguard::ReportPolicy, |it| {
        Detector::of(it.reason).outcome_asked(&it.facts.policy) == Outcome::Report
    }),
    rule(Source::Operator, Restraint::DryRun, Safeguard::DryRun, |it| it.node.dry_run),
    rule(Source::Operator, Restraint::Disarmed, Safeguard::Disarmed, |it| it.node.disarmed),
    // It may be mistyped.
    rule(Source::Setup, Restraint::TargetUnmatched, Safeguard::TargetUnmatched, |it| {
        !it.facts.policy.target.is_empty() && !it.facts.persisted.target_seen
    }),
    // With a launch-timeout, the owner has said how long the first match may take.
    rule(Source::Setup, Restraint::PatternUnmatched, Safeguard::PatternUnmatched, |it| {
        it.facts.awaits_match() && it.facts.policy.launch_timeout.is_none() && it.reason != Reason::FatalOutput
    }),
    rule(Source::Setup, Restraint::TargetOverflows, Safeguard::TargetOverflow, |it| it.facts.target_overflows),
    rule(Source::Setup, Restraint::PartOfJob, Safeguard::Isolated, |it| {
        matches!(it.facts.role, Role::Isolated | Role::Follower)
    }),
    rule(Source::Setup, Restraint::PartOfJob, Safeguard::EscapedTasks, |it| {
        it.facts.persisted.delegates && it.facts.policy.scope != Scope::Lead
    }),
    rule(Source::Setup, Restraint::PartOfJob, Safeguard::PartialRun, |it| match it.facts.profile.part {
        Part::Whole => false,
        Part::First => it.facts.policy.scope != Scope::Lead,
        Part::Other => true,
    }),
    rule(Source::Activity, Restraint::Busy, Safeguard::Working, |it| Detector::of(it.reason).spares_for_work(it.facts)),
    rule(Source::Members, Restraint::PartOfJob, Safeguard::Component, |it| it.others(|all| all.is_component)),
    rule(Source::Members, Restraint::NodeRestrained, Safeguard::PeerRestraint, |it| {
        it.others(|all| all.vote.only_reports)
    }),
];

impl Case<'_> {
    fn others(&self, holds: fn(&Others) -> bool) -> bool {
        self.facts.members.others().is_some_and(holds)
    }
}

/// Why a verdict for `reason` would only be reported now, as far as these sources show.
pub fn for_verdict(reason: Reason, sources: &[Source], facts: &Facts, node: &NodeView) -> Option<Restraint> {
    let case = Case { facts, node, reason };
    let holds = |rule: &&Rule| sources.contains(&rule.source) && rule.safeguard.when((rule.applies)(&case));
    RULES.iter().find(holds).map(|rule| rule.restraint)
}

/// For sources whose restraints are the same for every reason.
pub fn from(sources: &[Source], facts: &Facts, node: &NodeView) -> Option<Restraint> {
    for_verdict(Reason::NoIo, sources, facts, node)
}

/// What is unknown about the job, here or at the last round.
pub fn what_is_unknown(facts: &Facts, node: &NodeView) -> Option<Unknown> {
    from(ANY, facts, node)?.unknown()
}

/// The routes that the probes miss and by which this job could make progress.
fn unseen_routes(facts: &Facts, node: &NodeView) -> impl Iterator<Item = Route> {
    let counts = |source| facts.policy.count.contains(source);
    node.unseen_routes.iter().copied().filter(move |route| match route {
        // These two have to be set up before they are used, and a sample shows that.
        Route::Aio => facts.samples.async_io().aio,
        Route::IoUring => facts.samples.async_io().io_uring,
        Route::Net => counts(policy::Source::NetSend) || counts(policy::Source::NetReceive),
        Route::Meta => counts(policy::Source::Meta),
        Route::Listing => counts(policy::Source::Read),
        Route::ReadWrite | Route::Copy | Route::Sync | Route::Mmap => true,
    })
}

/// The restraint's explanation, with the particulars of what is unknown.
pub fn explain(restraint: Restraint, facts: &Facts, node: &NodeView) -> String {
    let routes = Route::list(&unseen_routes(facts, node).collect::<Vec<_>>());
    let detail = restraint.unknown().and_then(|unknown| match unknown {
        Unknown::Route => Some(routes.as_str()).filter(|list| !list.is_empty()),
        Unknown::Probes => node.probe_problem,
        Unknown::Mount => node.outage,
        Unknown::Processes => facts.samples.problem(),
        Unknown::Scheduler => facts.members.scheduler_problem(),
        Unknown::OtherNode => facts.members.peer_problem(),
        Unknown::Policy => facts.members.node_with_other_policy(),
        Unknown::NodeLost | Unknown::RemoteProcesses | Unknown::Spool | Unknown::Output => None,
    });
    match detail {
        Some(detail) => format!("{} ({})", restraint.explanation(), printable(detail)),
        None => restraint.explanation().to_owned(),
    }
}
