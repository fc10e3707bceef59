//! What a job does besides making progress: work in silence, noise, and fatal lines.

use std::time::Duration;

use detector_client::policy::{OnNoise, Outcome};

use super::behaviour::{HIDES_IO, STOPS_WORK};
use super::cluster::{Cluster, Task};
use super::facts::{Fact, Kind};
use super::oracle::{self, Harm};
use super::run::{Noise, Quirk, RunId};
use crate::MonotonicTime;

const BOUTS: &[Kind] = &[
    Kind::Computing,
    Kind::Computing,
    Kind::Transferring,
    Kind::Delegating,
    Kind::Waiting,
    Kind::UnknownWork,
    Kind::Spinning,
    Kind::Spinning,
];

impl Cluster {
    pub fn plan_activity(&mut self, id: RunId) {
        let (run, random) = (&mut self.runs[id], &mut self.random);
        let (policy, starts, timeout) = (&run.parts[0].policy, run.starts, run.timeout);
        let (has_progress, has_fatal) = (policy.progress.is_some(), policy.fatal.is_some());
        let judges_idleness = matches!(policy.on_idle, OnNoise::Verdict(_));
        let is_noisy =
            random.percent(if has_progress || judges_idleness || policy.on_repeat.outcome() != Outcome::Report {
                70
            } else {
                12
            });
        if is_noisy && run.quirk != Quirk::MostlyReads {
            let kind = match has_progress {
                true => random.pick(&[Kind::Repeat, Kind::Chatter, Kind::Chatter, Kind::UnreadText]),
                false if random.percent(if judges_idleness { 80 } else { 10 }) => Kind::Chatter,
                false => Kind::Repeat,
            };
            let is_sparse = kind == Kind::Repeat && random.percent(20);
            let noise = Noise {
                kind,
                longest_gap: if is_sparse { timeout * 9 / 10 } else { timeout * 3 / 10 },
                part: random.percent(60).then(|| random.below(run.parts.len())),
                begins: starts + if random.percent(20) { random.share(timeout, 0, 400) } else { Duration::ZERO },
                ends: if random.percent(25) { starts + random.share(timeout, 0, 400) } else { MonotonicTime::NEVER },
            };
            run.noise = Some(noise);
            self.agenda.add(noise.begins, Task::Noise(id));
        }
        for _ in 0..self.random.pick(&[0, 0, 1, 1, 2, 3]) {
            let from = starts + self.random.share(timeout, 0, 300);
            self.start_bout(id, from);
        }
        for _ in 0..if has_fatal { self.random.below(3) } else { 0 } {
            self.agenda.add(starts + self.random.share(timeout, 0, 300), Task::FatalLine(id));
        }
        // The slot may still hold a line of the run that had it before.
        if has_fatal && self.random.percent(20) {
            let (node, at) = (self.runs[id].lead(), self.now - self.random.share(timeout, 1, 100));
            self.runs[id].part_mut(node).stamps.last_fatal = Some(at);
            self.tally.count("fatal lines of an earlier run");
        }
    }

    /// One of its nodes begins to work or to spin.
    pub fn start_bout(&mut self, id: RunId, from: MonotonicTime) {
        let (run, random) = (&self.runs[id], &mut self.random);
        let node = run.parts[random.below(run.parts.len())].node;
        let to = if random.percent(35) { MonotonicTime::NEVER } else { from + random.share(run.timeout, 10, 300) };
        let kind = random.pick(BOUTS);
        if run.has_processes(node, from) {
            self.add_fact(id, Fact { kind, node: Some(node), from, to });
        }
    }

    pub fn make_noise(&mut self, id: RunId) {
        let (run, now) = (&self.runs[id], self.now);
        let Some(noise) = run.noise.filter(|noise| !run.is_over && now < noise.ends) else { return };
        let gap = self.random.share(noise.longest_gap, 50, 100);
        if let Some(end) = run.facts.end_of(STOPS_WORK, None, now) {
            return self.agenda.add(end + gap, Task::Noise(id));
        }
        let node = run.node_with_processes(noise.part.unwrap_or_else(|| self.random.below(run.parts.len())), now);
        self.enforce(id, Harm::MissedHang, oracle::repeats_are_noticed_in_time(run, now));
        self.write_in_sight(id, node, noise.kind);
        self.after(gap, Task::Noise(id));
    }

    /// It can come at any time, even in a pause.
    pub fn write_fatal_line(&mut self, id: RunId) {
        let (run, now) = (&self.runs[id], self.now);
        let node = run.parts[self.random.below(run.parts.len())].node;
        let is_able = run.has_processes(node, now) && !run.facts.on(node, now).has_any(&[Kind::Suspended, Kind::Lapse]);
        let delay = oracle::time_for_fatal_line(run);
        if is_able && self.write_in_sight(id, node, Kind::FatalLine) {
            self.after(delay, Task::AuditFatalLine(id, node, now));
        }
    }

    /// Noise that the probes cannot see is left out: it shows nothing about the job's health.
    fn write_in_sight(&mut self, id: RunId, node: usize, kind: Kind) -> bool {
        let run = &self.runs[id];
        let is_hidden = run.facts.on(node, self.now).has_any(HIDES_IO) || run.part(node).new_target_since.is_some();
        if !is_hidden {
            self.record(id, kind, Some(node), Duration::ZERO);
            self.stamp(id, node, kind, false);
        }
        !is_hidden
    }
}
