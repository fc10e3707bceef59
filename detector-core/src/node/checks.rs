//! When the node is checked, and what the checks have found of its network mounts.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use crate::{Effect, MonotonicTime, NodeChange, NodeCheck};

/// However many verdicts ask for a check.
const SHORTEST_SPACING: Duration = Duration::from_millis(20);
const LATE_AFTER: Duration = Duration::from_secs(2);

/// The longest that a mount kept the newest check waiting before it answered.
#[derive(Clone, Copy, Debug, Default)]
pub struct SlowAnswer {
    pub took: Duration,
    pub came: MonotonicTime,
}

/// One check runs at a time.
#[derive(Debug, Default)]
pub struct Checks {
    pub(super) running_since: Option<MonotonicTime>,
    wanted_after: MonotonicTime,
    /// When the newest finished check began.
    pub(super) checked: MonotonicTime,
    pub(super) slowest_mount: SlowAnswer,
    /// Whether each network mount answered.
    pub mounts: BTreeMap<PathBuf, bool>,
}

impl Checks {
    /// Sees to it that a check begins at `after` or later.
    pub(super) fn request(&mut self, after: MonotonicTime, now: MonotonicTime, effects: &mut Vec<Effect>) {
        self.wanted_after = self.wanted_after.max(after);
        if self.running_since.is_none() && self.checked < self.wanted_after {
            self.running_since = Some(now);
            effects.push(Effect::CheckNode { not_before: self.checked + SHORTEST_SPACING });
        }
    }

    /// Starts the next check, if one was requested while this one ran.
    pub(super) fn finish(&mut self, check: NodeCheck, now: MonotonicTime, effects: &mut Vec<Effect>) {
        let took = check.mounts.values().filter_map(|answer| answer.known().copied()).max();
        self.slowest_mount = SlowAnswer { took: took.unwrap_or_default(), came: now };
        let before = std::mem::take(&mut self.mounts);
        for (point, answer) in check.mounts {
            let answers = answer.known().is_some();
            match (before.get(&point).copied().unwrap_or(true), answers) {
                (true, false) => effects.push(Effect::Log(NodeChange::MountDown(point.clone()))),
                (false, true) => effects.push(Effect::Log(NodeChange::MountUp(point.clone()))),
                _ => {}
            }
            self.mounts.insert(point, answers);
        }
        self.checked = check.started;
        self.running_since = None;
        self.request(self.wanted_after, now, effects);
    }

    pub fn mounts_down(&self) -> impl Iterator<Item = &PathBuf> {
        self.mounts.iter().filter(|(_, answers)| !**answers).map(|(point, _)| point)
    }

    /// Some mount keeps the check waiting, though not yet for long enough to be called down.
    pub fn is_late(&self, now: MonotonicTime) -> bool {
        self.running_since.is_some_and(|since| now.since(since) > LATE_AFTER)
    }
}
