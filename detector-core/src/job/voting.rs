//! This node's vote, when another node leads the job.

use std::time::Duration;

use detector_client::protocol::State;

use super::facts::Facts;
use super::restraints::{self, BRAKES, Source};
use super::step::Step;
use crate::mutation::Safeguard;
use crate::{Hearing, JobEffect, MonotonicTime, NodeView, Role, Vote};

/// The lead gets its answer after this long even if readings are missing. It waits a little longer than that.
const ANSWER_WITHIN: Duration = Duration::from_secs(3);

pub fn answer_questions(state: State, facts: &mut Facts, step: &mut Step) {
    while let Some(&(question, asked)) = facts.questions.front() {
        let missing = missing_reading(asked, facts, step.node);
        if missing.is_some() && step.now < asked + ANSWER_WITHIN {
            return step.again_by(asked + ANSWER_WITHIN);
        }
        let mut vote = vote(state, facts, step.node, step.now);
        if let Some(unknown) = restraints::from(&[Source::NodeFault, Source::Sample], facts, step.node) {
            vote = vote.not_knowing(&restraints::explain(unknown, facts, step.node));
        } else if let Some(missing) = missing {
            vote = vote.not_knowing(missing);
        }
        step.emit(JobEffect::Answer(question, Box::new(vote)));
        facts.questions.pop_front();
    }
}

/// A vote needs a node check and a sample from after the question.
fn missing_reading(asked: MonotonicTime, facts: &Facts, node: &NodeView) -> Option<&'static str> {
    if Safeguard::FreshAnswer.when(node.checked < asked) {
        Some("a mount is slow to answer")
    } else if Safeguard::FreshAnswer.when(facts.samples.started() < asked) {
        Some("looking at the job's processes takes too long")
    } else {
        None
    }
}

fn vote(state: State, facts: &Facts, node: &NodeView, now: MonotonicTime) -> Vote {
    let Facts { clock, persisted, .. } = facts;
    let last = facts.activity.here();
    let observed_since = |at: MonotonicTime| now.since(at.max(clock.last_restart()));
    let if_ever = |at| if at == MonotonicTime::default() { Duration::MAX } else { now.since(at) };
    Vote {
        policy: Some(facts.policy_id),
        state: Some(state),
        last_io: None,
        activity: facts.activity_here(now),
        since_io: observed_since(clock.silent_since().max(last.io)),
        since_new_io: observed_since(last.new_io),
        since_progress: observed_since(clock.silent_since()),
        since_work: if facts.activity.is_busy() { Duration::ZERO } else { observed_since(last.work) },
        idle_for: facts.idleness.since_here().map_or(Duration::ZERO, observed_since),
        was_ever_active: facts.idleness.was_ever_active(),
        since_unread_text: if_ever(last.unread_text),
        since_fatal_line: facts.fatal.last_here().map(|at| now.since(at)),
        since_pause: if facts.is_paused() { Duration::ZERO } else { if_ever(facts.pause_ended) },
        timeout: facts.timeout(),
        leads: facts.role == Role::Lead,
        has_processes: facts.has_processes(),
        is_excused: facts.is_excused()
            || facts.wait.is_seen()
            || facts.samples.is_being_prepared()
            || now < facts.startup_ends(),
        only_reports: restraints::from(BRAKES, facts, node).is_some()
            || Safeguard::TargetOverflow.when(facts.target_overflows),
        launched: persisted.launched,
        target_seen: persisted.target_seen,
        pattern_matched: persisted.pattern_matched,
        unknown: None,
        hearing: Hearing::default(),
    }
}
