//! Orders the fresh readings that a warning, a verdict or a signal is waiting for.

use std::time::Duration;

use detector_client::protocol::Reason;

use super::detectors::{self, Detector};
use super::facts::Facts;
use super::members::RoundPlan;
use super::restraints::{self, ANY, LASTING};
use super::step::Step;
use crate::mutation::Safeguard;
use crate::{JobEffect, MonotonicTime, NodeView, Restraint, Role, Unknown};

const RETRIES_PER_TIMEOUT: u32 = 10;
const LONGEST_WAIT_TO_ASK_AGAIN: Duration = Duration::from_secs(10);
/// Measuring work takes a period of quiet, one for the shares of the processor and one for the profile. Two are spare.
const PERIODS_TO_MEASURE: u32 = 5;

/// What is to be confirmed.
#[derive(Clone, Copy)]
pub struct Suspicion {
    pub reason: Reason,
    /// Readings from before this time do not count.
    pub due: MonotonicTime,
    /// The silence that the other nodes must show too.
    pub silence: Duration,
    /// A verdict or a signal follows, and not only a warning.
    pub is_final: bool,
}

/// The next thing that a suspicion is waiting for.
enum Missing {
    Round,
    /// A check of the probes and the mounts that begins at this time or later.
    NodeCheck(MonotonicTime),
    Sample,
    /// To tell a wait for storage from a passing call, or whether the job is working. They come by themselves.
    MoreSamples,
}

/// Orders the next reading that is missing. Returns true if none is.
pub fn confirm(suspicion: Suspicion, facts: &mut Facts, step: &mut Step) -> bool {
    match missing_reading(suspicion, facts, step.node) {
        None => return true,
        Some(Missing::Round) => ask_about(suspicion, facts, step),
        Some(Missing::NodeCheck(after)) => {
            return use_node_check(after, facts, step) && confirm(suspicion, facts, step);
        }
        Some(Missing::Sample) => take_sample(suspicion.is_final, facts, step),
        Some(Missing::MoreSamples) => {}
    }
    false
}

/// Each reading must be newer than the one before it here, since that one may have taken minutes.
fn missing_reading(suspicion: Suspicion, facts: &Facts, node: &NodeView) -> Option<Missing> {
    let Suspicion { reason, due, is_final, .. } = suspicion;
    let Facts { members, samples, .. } = facts;
    let is_restrained = |sources| restraints::for_verdict(reason, sources, facts, node).is_some();
    let mut fresh_after = due;

    // That this node waits for storage is worth reporting whatever the others do.
    let is_local_report = reason == Reason::BlockedInStorage && is_restrained(LASTING);
    if matches!(facts.role, Role::Scheduled | Role::Lead | Role::Isolated) && !is_local_report {
        // A round that began for another purpose may have left the scheduler out. Its last failure may be long past.
        let could_kill = match restraints::for_verdict(reason, ANY, facts, node) {
            Some(Restraint::Unknown(Unknown::Scheduler)) => !is_restrained(LASTING),
            restraint => restraint.is_none(),
        };
        let lacks_run = members.skipped_scheduler() && is_final && could_kill;
        if members.others().is_none() || Safeguard::FreshRound.when(members.started() < due || lacks_run) {
            return Some(Missing::Round);
        }
        fresh_after = members.finished();
    }

    if Safeguard::FreshNodeCheck.when(facts.node_check_started < fresh_after) {
        return Some(Missing::NodeCheck(fresh_after));
    }

    let doubts_launch = reason == Reason::FailedToStart && samples.doubts_launch() && samples.problem().is_none();
    if Safeguard::FreshSample.when(samples.started() < fresh_after.max(facts.node_check_finished) || doubts_launch) {
        return Some(Missing::Sample);
    }

    // If measuring takes too long, the job counts as working.
    let is_measuring =
        !facts.activity.is_measured() && samples.finished() < fresh_after + facts.work_period() * PERIODS_TO_MEASURE;
    let needs_work =
        Safeguard::FreshWork.when(is_measuring && is_final && Detector::of(reason).goes_by_work(&facts.policy));
    (facts.wait.is_unconfirmed() || needs_work).then_some(Missing::MoreSamples)
}

fn ask_about(suspicion: Suspicion, facts: &mut Facts, step: &mut Step) {
    // A round that left a question unanswered is repeated, but not at once.
    let wait = (facts.policy.timeout / RETRIES_PER_TIMEOUT).min(LONGEST_WAIT_TO_ASK_AGAIN);
    let retry = facts.members.scheduler_tried() + wait;
    if facts.members.started() >= suspicion.due && step.now < retry {
        return step.again_by(retry);
    }
    // The node is checked first, so that the scheduler is not asked during an outage.
    if use_node_check(suspicion.due, facts, step) {
        let silence = if Detector::of(suspicion.reason).is_about_timeout { suspicion.silence } else { Duration::ZERO };
        let before_kill =
            suspicion.is_final && restraints::for_verdict(suspicion.reason, LASTING, facts, step.node).is_none();
        start_round(Some(silence), before_kill, facts, step);
    }
}

/// The scheduler is asked only if the other nodes have all been silent for `silence`, and with `None` not at all.
pub fn start_round(silence: Option<Duration>, before_kill: bool, facts: &mut Facts, step: &mut Step) {
    let nodes_in_doubt = facts.profile.nodes_in_doubt();
    let silence = if nodes_in_doubt { Some(Duration::ZERO) } else { silence };
    let has_peers = facts.profile.placement.is_some_and(|it| it.node_count > Some(1)) && step.node.can_ask_peers;
    let only_compares_policies = facts.role == Role::Scheduled && has_peers && before_kill;
    let plan = RoundPlan {
        asks_peers: (facts.role == Role::Lead || only_compares_policies) && !nodes_in_doubt,
        only_compares_policies,
        // In an outage every verdict is a report, whatever the scheduler says. But only it can tell whom to ask.
        scheduler_after: silence.filter(|_| before_kill || nodes_in_doubt || step.node.outage.is_none()),
        is_for_scheduler: silence.is_some(),
        before_kill,
        nodes_in_doubt,
    };
    facts.members.start_round(plan, facts.policy_id, step);
}

/// Has a lead ask only the other nodes, if `spacing` has passed since it last did.
pub fn poll_peers(spacing: Duration, has_verdict: bool, facts: &mut Facts, step: &mut Step) {
    if facts.role != Role::Lead || step.now < facts.members.finished() + spacing {
        return;
    }
    // Past the deadline, a poll would outdate the readings that the verdict is waiting for.
    if has_verdict || step.now < detectors::deadline(facts).at {
        start_round(None, false, facts, step);
    }
}

/// Returns whether a node check has begun at `after` or later and finished, and requests one if not.
///
/// The job keeps the first such check. If it went by the newest, other jobs' checks could outdate its sample again and
/// again.
pub fn use_node_check(after: MonotonicTime, facts: &mut Facts, step: &mut Step) -> bool {
    if facts.node_check_started < after {
        if step.node.checked < after {
            step.request_node_check(after);
            return false;
        }
        facts.node_check_started = step.node.checked;
        facts.node_check_finished = step.now;
    }
    true
}

pub fn take_sample(for_report: bool, facts: &mut Facts, step: &mut Step) {
    let measures_work = facts.work_order(step.now).is_some();
    if !facts.samples.start_one(measures_work) {
        return;
    }
    let is_urgent = for_report || !facts.questions.is_empty();
    // On a job's only node, a missing or empty cgroup already stops the clock.
    let has_other_nodes = !matches!(facts.role, Role::Alone | Role::Scheduled);
    let search_outside = has_other_nodes && (is_urgent || facts.samples.problem().is_some());
    step.emit(JobEffect::Sample { for_report, is_urgent, search_outside });
}
