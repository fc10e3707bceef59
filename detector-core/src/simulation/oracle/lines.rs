//! What a job's lines allow: a kill for a fatal one, or for the lack of one that matches `progress`.

use std::time::Duration;

use crate::MonotonicTime;
use crate::simulation::facts::{Fact, Kind};
use crate::simulation::run::{MATCHING, Run};

/// Whether one of its lines has truly matched the lead's `progress`.
pub fn has_matched(run: &Run) -> bool {
    run.policy().progress.as_deref() == Some(MATCHING)
        && run.facts.0.iter().any(|fact| fact.kind == Kind::Match && run.counts(fact.node))
}

/// A kill needs a line that matches the lead's `fatal`, has had no report, and is from after every pause.
pub fn has_fatal_line(run: &Run, known_until: MonotonicTime) -> Result<(), String> {
    let facts = || run.facts.0.iter().filter(|fact| run.counts(fact.node));
    let is_known = |pause: &&Fact| {
        let node = pause.node.expect("a pause is made on a node");
        let is_forgotten = facts().any(|it| it.kind == Kind::DaemonDown && it.is_on(node) && it.to > pause.from);
        let is_told = !run.part(node).is_released && !is_forgotten;
        node == run.lead() || (is_told && pause.from <= known_until)
    };
    let pauses = facts().filter(|fact| fact.kind == Kind::Paused).filter(is_known);
    let spent_until = pauses.map(|pause| pause.to).fold(run.fatal_set.max(run.fatal_reported), Ord::max);
    match facts().any(|fact| fact.kind == Kind::FatalLine && fact.from > spent_until) {
        true if run.policy().fatal.as_deref() == Some(MATCHING) => Ok(()),
        _ => Err(format!("no line has matched its fatal pattern since {spent_until:?}")),
    }
}

/// The lead asks the other nodes five times in a timeout, and then confirms the verdict.
pub fn time_for_fatal_line(run: &Run) -> Duration {
    run.longest_timeout() / 5 + Duration::from_secs(6)
}

/// With nothing in the way, the line that was written on `node` at `at` has had its verdict by now.
pub fn fatal_line_is_heeded(run: &Run, node: usize, at: MonotonicTime) -> Result<(), String> {
    let is_watched = [run.lead(), node].iter().all(|&it| run.part(it).policy.fatal.as_deref() == Some(MATCHING));
    // A line on another node is dated early by up to a round of questions, so one of the very first may be lost.
    let is_in_sight = run.counts(Some(node)) && at > run.starts + Duration::from_secs(2);
    let earlier = at - run.longest_timeout() * 2 - run.policy().grace;
    // A verdict for something else may take its place, and a report covers the lines of the next timeout.
    match is_watched && is_in_sight && !run.is_over && run.last_verdict < earlier && run.is_undisturbed_since(earlier) {
        true => Err(format!("the fatal line of {at:?} has had no verdict")),
        false => Ok(()),
    }
}
