//! Whether the owner of a job that only repeats itself, or is idle, is told so, in time and truthfully.

use detector_client::policy::OnNoise;
use detector_client::protocol::Activity;

use super::safety::{blur, race_window};
use crate::MonotonicTime;
use crate::simulation::facts::{Fact, Kind, NEW_IO};
use crate::simulation::run::{Quirk, Run};

/// The last that a daemon could see.
pub fn last_new_io(run: &Run) -> MonotonicTime {
    let mut new_io = run
        .facts
        .0
        .iter()
        .filter(|fact| NEW_IO.contains(&fact.kind) && fact.kind != Kind::HiddenIo && run.counts(fact.node));
    new_io.next_back().map_or(run.starts, |fact| fact.from)
}

/// With nothing in the way, a notice or a verdict comes within two timeouts of the last new I/O.
pub fn repeats_are_noticed_in_time(run: &Run, now: MonotonicTime) -> Result<(), String> {
    let (policy, since) = (run.policy(), last_new_io(run));
    let has_repeated_since = run.noise.is_some_and(|noise| {
        noise.kind == Kind::Repeat && noise.begins <= since && noise.longest_gap < run.timeout / 2
    });
    // An earlier verdict may still be in its grace time.
    let is_untold = run.told_of_repeats < since && run.last_verdict + policy.grace + run.timeout < since;
    let is_due = has_repeated_since && is_untold && now > since + run.longest_timeout() * 2;
    let is_wanted = policy.on_repeat != OnNoise::Ignore && policy.progress.is_none();
    let works = || run.facts.0.iter().any(|fact| fact.is_work() && fact.from < now && fact.to > since);
    match is_due && is_wanted && !works() && run.is_undisturbed_since(since - run.longest_timeout()) {
        true => Err(format!("it has only repeated itself since {since:?}, and nobody has been told")),
        false => Ok(()),
    }
}

/// A notice needs repeats, a whole timeout without new I/O, and as long without work that is known to be the job's own.
pub fn notice_fits(run: &Run, node: usize, activity: Activity, now: MonotonicTime) -> Result<(), String> {
    let (policy, known_until) = (&run.part(node).policy, now - race_window(run));
    if run.is_over || run.quirk == Quirk::NodesInDoubt {
        return Ok(());
    }
    let is_in_sight = |fact: &&Fact| {
        let is_asked = run.is_undisturbed_since(now - run.timeout * 2);
        run.parts_that_count().any(|part| fact.is_on(part.node)) && fact.from <= now && (fact.is_on(node) || is_asked)
    };
    let since = now - policy.timeout;
    let refutes = |fact: &&Fact| match fact.kind {
        Kind::Io | Kind::Ping | Kind::Chatter => fact.from > since && (fact.is_on(node) || fact.from < known_until),
        Kind::Computing | Kind::Transferring if activity == Activity::Repeating => {
            fact.from < known_until && fact.to > since + blur(run)
        }
        _ => false,
    };
    match run.facts.0.iter().filter(refutes).find(is_in_sight) {
        Some(fact) => Err(format!("told of repeats in spite of {fact:?}")),
        None if node != run.lead() => Err(format!("told of repeats by node {node}, which is not its lead")),
        None if policy.on_repeat == OnNoise::Ignore => Err("told of repeats, which its policy ignores".into()),
        None if !run.facts.0.iter().any(|fact| fact.kind == Kind::Repeat) => {
            Err("told of repeats, and made none".into())
        }
        None => Ok(()),
    }
}

/// A notice of idleness needs a whole timeout in which its own node had neither work nor more than a trickle.
pub fn idle_notice_fits(run: &Run, node: usize, now: MonotonicTime) -> Result<(), String> {
    let (policy, known_until) = (&run.part(node).policy, now - race_window(run));
    let since = now - policy.timeout;
    let refutes = |fact: &&Fact| match fact.kind {
        Kind::Io | Kind::Ping => fact.from > since && fact.from <= now,
        _ => fact.is_work() && fact.from < known_until && fact.to > since + blur(run),
    };
    match run.facts.0.iter().filter(|fact| fact.is_on(node)).find(refutes) {
        _ if run.is_over => Ok(()),
        Some(fact) => Err(format!("told of idleness in spite of {fact:?}")),
        None if policy.on_idle != OnNoise::Notify => Err("told of idleness, which its policy does not ask for".into()),
        None => Ok(()),
    }
}
