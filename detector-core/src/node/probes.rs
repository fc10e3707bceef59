//! Which probes are attached, and since when they have missed nothing.

use std::time::Duration;

use crate::{Effect, MonotonicTime, NodeChange, ProbeMode, Reading};

#[derive(Debug)]
pub struct Probes {
    wanted: ProbeMode,
    /// Counts the requests, so that the result of an outdated one is recognised.
    request: u64,
    attached_since: Option<MonotonicTime>,
    attached_before: Duration,
    /// Since when, and why, they cannot be attached.
    failure: Option<(MonotonicTime, String)>,
    /// Why they failed their last proof.
    blindness: Option<String>,
}

impl Probes {
    pub fn detached() -> Self {
        Self {
            wanted: ProbeMode::Off,
            request: 0,
            attached_since: None,
            attached_before: Duration::ZERO,
            failure: None,
            blindness: None,
        }
    }

    /// They count as detached from the moment that they are told to be.
    pub(super) fn want(&mut self, mode: ProbeMode, now: MonotonicTime, effects: &mut Vec<Effect>) {
        if std::mem::replace(&mut self.wanted, mode) != mode {
            self.attached_before = self.attached_time(now);
            self.attached_since = None;
            self.request += 1;
            effects.push(Effect::SetProbes { request: self.request, mode });
        }
    }

    /// Returns whether all of them have just been attached.
    pub(super) fn set(
        &mut self,
        request: u64,
        result: Reading<MonotonicTime>,
        now: MonotonicTime,
        effects: &mut Vec<Effect>,
    ) -> bool {
        let failing_since = self.failure.take().map(|(since, _)| since);
        match result {
            Reading::Known(done) if request == self.request && self.wanted == ProbeMode::On => {
                self.attached_since = Some(done);
                return true;
            }
            Reading::Known(_) => {}
            Reading::Unknown(why) => {
                if failing_since.is_none() {
                    effects.push(Effect::Log(NodeChange::ProbesNotAttached(why.clone())));
                }
                self.failure = Some((failing_since.unwrap_or(now), why));
            }
        }
        false
    }

    pub(super) fn proved(&mut self, proof: &Reading<()>, effects: &mut Vec<Effect>) {
        let blindness = proof.why_unknown().map(String::from);
        match (&self.blindness, &blindness) {
            (None, Some(why)) => effects.push(Effect::Log(NodeChange::ProbesBlind(why.clone()))),
            (Some(_), None) => effects.push(Effect::Log(NodeChange::ProbesSee)),
            _ => {}
        }
        self.blindness = blindness;
    }

    /// When the jobs' clocks may run from. Probes that fail to attach count as attached, and are a `problem`: the
    /// jobs are then reported, where clocks that restarted for ever would hide the failure.
    pub(super) fn clocks_run_since(&self) -> Option<MonotonicTime> {
        self.attached_since.or(self.failure.as_ref().map(|(since, _)| *since))
    }

    pub(super) fn wanted(&self) -> ProbeMode {
        self.wanted
    }

    pub fn are_attached(&self) -> bool {
        self.attached_since.is_some()
    }

    pub fn attached_time(&self, now: MonotonicTime) -> Duration {
        self.attached_before + self.attached_since.map_or(Duration::ZERO, |since| now.since(since))
    }

    /// Why their stamps cannot be trusted.
    pub fn problem(&self) -> Option<&str> {
        self.failure.as_ref().map(|(_, why)| why.as_str()).or(self.blindness.as_deref())
    }
}
