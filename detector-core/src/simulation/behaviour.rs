//! What a job does when it is left alone: I/O with gaps in between, until it finishes or hangs.

use std::time::Duration;

use super::cluster::{Cluster, Task};
use super::daemon::Work;
use super::facts::Kind;
use super::oracle::race_window;
use super::run::{MATCHING, Quirk, RunId};
use crate::MonotonicTime;

/// A stamp is from the last tick, which can be this long ago.
const LONGEST_TICK: Duration = Duration::from_millis(30);

/// While one of these holds on any of its nodes, the whole job waits.
pub const STOPS_WORK: &[Kind] = &[
    Kind::Startup,
    Kind::Suspended,
    Kind::StorageWait,
    Kind::StuckWait,
    Kind::Step,
    Kind::Paused,
    Kind::NotRunning,
    Kind::Prolog,
    Kind::Lapse,
    Kind::Outage,
];

pub const HIDES_IO: &[Kind] = &[
    Kind::UnseenRoute,
    Kind::RemoteShell,
    Kind::PartlyVisible,
    Kind::Unwatched,
    Kind::OtherPolicy,
    Kind::MistypedTarget,
    Kind::TargetOverflow,
    Kind::BlindProbes,
];

impl Cluster {
    pub fn plan_io(&mut self, id: RunId, at: MonotonicTime) {
        if !std::mem::replace(&mut self.runs[id].has_io_planned, true) {
            self.agenda.add(at, Task::Io(id));
        }
    }

    pub fn work_on(&mut self, id: RunId) {
        let (run, random) = (&mut self.runs[id], &mut self.random);
        run.has_io_planned = false;
        // This kind hangs in a loop that reads, if it does so before its first output.
        let keeps_reading = run.quirk == Quirk::MostlyReads && run.hangs < run.first_write;
        if run.is_over || (self.now >= run.hangs && (!keeps_reading || run.was_told_of_failed_start)) {
            return;
        }
        if let Some(end) = run.facts.end_of(STOPS_WORK, None, self.now) {
            let at = end + random.share(run.timeout, 0, 90);
            return self.plan_io(id, at);
        }
        let gap = match random.below(10) {
            0 | 1 => run.timeout - random.up_to(LONGEST_TICK),
            2..6 if run.is_erratic && !keeps_reading => random.share(run.timeout, 100, 200),
            _ => random.share(run.timeout, 10, 90),
        };
        let chosen = run.writer.unwrap_or_else(|| random.below(run.parts.len()));
        let node = run.node_with_processes(chosen, self.now);
        self.do_io(id, node);
        self.plan_io(id, self.now + gap);
    }

    pub fn do_io(&mut self, id: RunId, node: usize) {
        let (run, now) = (&mut self.runs[id], self.now);
        let has_launched = run.parts.iter().any(|part| part.has_written);
        let is_first_write = !has_launched && now >= run.first_write && run.first_write <= run.hangs;
        let is_hidden = run.facts.on(node, now).has_any(HIDES_IO) || run.part(node).new_target_since.is_some();
        run.part_mut(node).has_written |= is_first_write;
        let kind = match run.quirk {
            Quirk::Maps if has_launched => Kind::MappedIo,
            _ if is_hidden => Kind::HiddenIo,
            _ => Kind::Io,
        };
        self.record(id, kind, Some(node), Duration::ZERO);
        if is_first_write {
            self.record(id, Kind::Launched, Some(node), Duration::MAX);
        }
        if kind == Kind::Io {
            let matches = (has_launched || is_first_write) && self.random.percent(85);
            if matches {
                self.record(id, Kind::Match, Some(node), Duration::ZERO);
            }
            self.stamp(id, node, if matches { Kind::Match } else { Kind::Io }, is_first_write);
        }
    }

    /// What the probes and the tap make of I/O that they are able to see.
    pub fn stamp(&mut self, id: RunId, node: usize, kind: Kind, is_write: bool) {
        if !self.daemons[node].probes_are_on {
            return self.tally.count("I/O while the probes were detached");
        }
        let run = &mut self.runs[id];
        let (tick, has_target) =
            ((self.now - self.random.up_to(LONGEST_TICK)).max(run.starts), run.quirk == Quirk::HasTarget);
        let (now, part) = (self.now, run.part_mut(node));
        let (policy, stamps) = (&part.policy, &mut part.stamps);
        let is_unexamined = now < part.tap_opens;
        let is_bulk = !matches!(kind, Kind::Repeat | Kind::Chatter);
        if kind != Kind::Repeat || is_unexamined {
            stamps.last_new = stamps.last_new.max(Some(tick));
        }
        if is_bulk || is_unexamined {
            stamps.last_bulk = stamps.last_bulk.max(Some(tick));
        }
        if is_bulk && !is_unexamined && self.random.percent(40) {
            part.tap_opens = now + policy.timeout / 5;
        }
        match kind {
            Kind::Match if policy.progress.as_deref() == Some(MATCHING) => stamps.last_match = Some(now),
            Kind::FatalLine if policy.fatal.as_deref() == Some(MATCHING) => stamps.last_fatal = Some(now),
            Kind::UnreadText if policy.has_patterns() => stamps.last_unread = Some(now),
            _ => {}
        }
        stamps.last_progress = stamps.last_progress.max(Some(tick));
        stamps.first_progress.get_or_insert(tick);
        stamps.has_output |= is_write;
        stamps.target_seen |= has_target;
    }

    /// The run's processes are gone, and its epilogs follow.
    pub fn finish(&mut self, id: RunId) {
        let run = &mut self.runs[id];
        if std::mem::replace(&mut run.is_over, true) {
            return;
        }
        if self.live_runs[run.job] == Some(id) {
            self.live_runs[run.job] = None;
        }
        // The lead's orders should find the job still there.
        let wait = if run.is_ended_by_orders { Duration::from_secs(1) } else { Duration::ZERO };
        for node in run.parts.iter().map(|part| part.node).collect::<Vec<_>>() {
            let delay = wait + self.random.delay();
            self.epilog(id, node, delay);
        }
    }

    pub fn epilog(&mut self, id: RunId, node: usize, delay: Duration) {
        self.daemons[node].store.remove(&id);
        self.request(node, self.now + delay, Work::Unregister(id));
    }

    /// As in Slurm, a requeued job has to wait before it may run again. The wait outlasts the race window.
    pub fn requeue(&mut self, id: RunId) {
        let run = &self.runs[id];
        self.live_runs[run.job] = None;
        self.tally.count("requeues");
        self.after(race_window(run), Task::Rerun(run.job));
    }
}
