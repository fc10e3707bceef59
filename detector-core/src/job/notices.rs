//! What the owner is told without a verdict.

use std::time::Duration;

use detector_client::policy::OnNoise;
use detector_client::protocol::Activity;

use super::clock::STAMP_SLACK;
use super::confirm::poll_peers;
use super::detectors::idle;
use super::detectors::repeating::repeats_since;
use super::facts::{Counting, Facts};
use super::restraints;
use super::step::Step;
use crate::{JobEffect, MonotonicTime, Role};

/// A site's own prolog can take this long, and the job gets its cgroup only after that.
const SHORTEST_WAIT_FOR_CGROUP: Duration = Duration::from_secs(60);

/// Those that come once in a job's life.
#[derive(Clone, Debug, Default)]
pub struct Notices {
    /// When to tell the owner that no cgroup has appeared.
    cgroup_due: Option<MonotonicTime>,
    told_of_unread_text: bool,
}

impl Notices {
    pub fn expect_cgroup(&mut self, timeout: Duration, now: MonotonicTime) {
        self.cgroup_due = Some(now + timeout.max(SHORTEST_WAIT_FOR_CGROUP));
    }

    pub fn tell(&mut self, has_had_cgroup: bool, facts: &Facts, step: &mut Step) {
        if self.cgroup_due.is_some_and(|due| step.now >= due) && !has_had_cgroup {
            self.cgroup_due = None;
            step.emit(JobEffect::CgroupMissing);
        }
        // The lead speaks for all nodes.
        let has_unread_text = facts.activity.anywhere().unread_text > MonotonicTime::default();
        if has_unread_text && facts.policy.has_patterns() && facts.role != Role::Follower && !self.told_of_unread_text {
            self.told_of_unread_text = true;
            step.emit(JobEffect::UnreadText);
        }
    }
}

/// Tells the owner of repeats that get no verdict: under `on-repeat=notify`, and where nothing shows whether the job is
/// working.
pub fn tell_of_repeats(has_verdict: bool, facts: &mut Facts, step: &mut Step) {
    let (last, timeout, now) = (facts.activity.anywhere(), facts.timeout(), step.now);
    let start = last.new_io.max(facts.clock.last_restart());
    let is_wanted = facts.policy.on_repeat != OnNoise::Ignore && facts.counting() != Counting::Matches;
    let can_tell = !matches!(facts.role, Role::Isolated | Role::Follower) && step.node.probe_problem.is_none();
    if !is_wanted || !can_tell || now < start + timeout || !repeats_since(start, last.io, timeout) {
        return;
    }
    // Only asking shows new I/O elsewhere, after which the owner is told again, or that work there has ended.
    poll_peers(timeout, has_verdict, facts, step);
    if facts.activity.told_of_repeats() {
        return;
    }
    let activity = facts.activity_anywhere(now);
    let is_in_doubt = matches!(activity, Activity::Delegating | Activity::Waiting | Activity::Unknown);
    let idle_since = if is_in_doubt { start } else { start.max(last.work) };
    let due = (idle_since + timeout + STAMP_SLACK).max(facts.startup_ends());
    let gets_verdict = !is_in_doubt && facts.counting() == Counting::NewIo;
    if now < due || !facts.activity.is_measured() || gets_verdict {
        return;
    }
    if facts.role == Role::Lead && (facts.members.started() < due || facts.members.others().is_none()) {
        return poll_peers(timeout / 2, has_verdict, facts, step);
    }
    facts.activity.note_told_of_repeats();
    let activity = if is_in_doubt { activity } else { Activity::Repeating };
    step.emit(JobEffect::Repeating { activity, duration: now.since(start) });
}

/// Tells the owner of idleness under `on-idle=notify`.
pub fn tell_of_idleness(has_verdict: bool, facts: &mut Facts, step: &mut Step) {
    let can_tell = facts.policy.on_idle == OnNoise::Notify && !matches!(facts.role, Role::Isolated | Role::Follower);
    let Some(start) = idle::start(facts).filter(|_| can_tell) else { return };
    let timeout = facts.timeout_on_any_node();
    if step.now < start + timeout {
        return;
    }
    // A job that has fallen silent meanwhile gets its verdict for that, and needs no notice besides.
    let trickles = facts.activity.anywhere().new_io >= start + timeout;
    let has_asked =
        facts.role != Role::Lead || (facts.members.started() >= start + timeout && facts.members.others().is_some());
    if facts.idleness.is_told() || !trickles || !has_asked || restraints::what_is_unknown(facts, step.node).is_some() {
        return poll_peers(if facts.idleness.is_told() { timeout } else { timeout / 2 }, has_verdict, facts, step);
    }
    facts.idleness.note_told(step.now);
    step.emit(JobEffect::Idle { duration: step.now.since(start), was_ever_active: facts.idleness.was_ever_active() });
}
