//! Finds loops that get nowhere, wherever their code is.
//!
//! A process that is back in the very state that it was in a period ago has done no work since. Its memory is compared
//! first, and its threads are stopped for their registers only if that has come back too.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, ensure};

use super::inspection::ask_about;
use super::profile::SampledThread;
use crate::evidence::interface::Subject;
use crate::inspect::state::{MemoryHashes, Sketch, ThreadId};
use crate::inspect::{Crashed, Task};

/// Beyond this, a job is taken to be working.
const MAX_THREADS: usize = 128;
const MAX_STATES: usize = 128;
/// A Python loop that yields, reads the clock and logs changes up to 175 words. Its random generator alone has 312.
const FEW_WORDS: usize = 200;
/// On a crowded processor a worker that yields takes few steps, and so changes few words too.
const FEWEST_YIELDS: f64 = 1000.0;
/// Of processor time, for a thread that spends the least share in that call which still counts as yielding.
const MOST_SECONDS_PER_YIELD: f64 = 0.0002;

/// A busy process that runs code which could be work.
pub struct Suspect<'a> {
    pub threads: &'a [SampledThread],
    /// It has shared memory, and one busy thread, which yields all the time.
    pub yields: bool,
}

/// What the job's suspects have shown in earlier periods.
#[derive(Default)]
pub struct Loops {
    processes: HashMap<u32, Earlier>,
    registers_by_thread: HashMap<u32, States>,
    has_logged_crash: bool,
}

struct Earlier {
    memory: States,
    sleeps_of_siblings: u64,
    /// What its changed words are counted against.
    baseline: Snapshot,
}

struct Snapshot {
    sketch: Sketch,
    shared: u64,
    yields: f64,
}

impl Suspect<'_> {
    /// A low estimate of how often it has yielded, if it does so all the time.
    fn yields_so_far(&self) -> f64 {
        let thread = &self.threads[0].thread;
        thread.turns as f64 + thread.running / MOST_SECONDS_PER_YIELD
    }
}

/// Hashes of the states that something has been in.
#[derive(Default)]
struct States(BTreeSet<u64>);

impl States {
    /// Returns whether one of them was known.
    fn add(&mut self, states: BTreeSet<u64>) -> bool {
        let has_come_back = !self.0.is_disjoint(&states);
        if !has_come_back {
            if self.0.len() + states.len() > MAX_STATES {
                self.0.clear();
            }
            self.0.extend(states.into_iter().take(MAX_STATES));
        }
        has_come_back
    }
}

#[derive(PartialEq)]
enum Finding {
    Changes,
    /// It only yields, and almost none of its memory changes.
    Waits,
    /// Its memory goes round in a circle, but there is no earlier period to compare with.
    FirstSeen,
    HasComeBack,
}

impl Loops {
    /// Whether none of them has got anywhere since the period before. Whatever cannot be compared is work.
    pub fn get_nowhere(&mut self, subject: &Subject, suspects: &[Suspect]) -> bool {
        let threads = || suspects.iter().flat_map(|suspect| suspect.threads).map(|it| &it.thread);
        self.processes.retain(|pid, _| threads().any(|thread| thread.pid == *pid));
        self.registers_by_thread.retain(|tid, _| threads().any(|thread| thread.tid == *tid));
        if threads().count() > MAX_THREADS {
            return false;
        }
        self.compare(subject, suspects).unwrap_or_else(|cause| {
            if cause.is::<Crashed>() && !self.has_logged_crash {
                self.has_logged_crash = true;
                let pid = suspects[0].threads[0].thread.pid;
                tracing::warn!("an endless loop in process {pid} would not be found: {cause}");
            }
            tracing::debug!("a busy job is taken to be working, because {cause:#}");
            false
        })
    }

    fn compare(&mut self, subject: &Subject, suspects: &[Suspect]) -> Result<bool> {
        let pids = suspects.iter().map(|suspect| suspect.threads[0].thread.pid).collect();
        let hashes = ask_about(subject, pids, |pid| *pid, Task::Memory)?;
        let mut findings = Vec::new();
        for (suspect, hashes) in suspects.iter().zip(hashes) {
            findings.push(self.compare_memory(suspect, hashes.context("a process has ended")?));
        }
        if findings.contains(&Finding::Changes) {
            return Ok(false);
        }

        let circling = suspects.iter().zip(&findings).filter(|(_, finding)| **finding != Finding::Waits);
        let threads = circling.flat_map(|(suspect, _)| suspect.threads);
        // A stop makes some calls that sleep fail with EINTR.
        ensure!(threads.clone().all(|it| it.thread.has_not_slept()), "a busy thread sleeps now and then");
        let threads: Vec<ThreadId> = threads.map(|it| ThreadId { pid: it.thread.pid, tid: it.thread.tid }).collect();
        let states = ask_about(subject, threads.clone(), |thread| thread.pid, Task::Registers)?;
        let mut have_come_back = !findings.contains(&Finding::FirstSeen);
        for (thread, states) in threads.iter().zip(states) {
            let states = states.context("a process has ended")?;
            have_come_back &= self.registers_by_thread.entry(thread.tid).or_default().add(states);
        }
        Ok(have_come_back)
    }

    fn compare_memory(&mut self, suspect: &Suspect, hashes: MemoryHashes) -> Finding {
        let MemoryHashes { states, repeats, sketch, shared } = hashes;
        let thread = &suspect.threads[0].thread;
        let may_circle = repeats && suspect.threads.iter().all(|it| it.may_loop);
        let now = Snapshot { sketch, shared, yields: suspect.yields_so_far() };
        let Some(earlier) = self.processes.get_mut(&thread.pid) else {
            let first =
                Earlier { memory: States(states), sleeps_of_siblings: thread.sleeps_of_siblings, baseline: now };
            self.processes.insert(thread.pid, first);
            return if may_circle { Finding::FirstSeen } else { Finding::Changes };
        };

        // The registers of a thread that mostly sleeps are not read, and could hold the progress.
        let siblings_have_slept = thread.sleeps_of_siblings == earlier.sleeps_of_siblings;
        earlier.sleeps_of_siblings = thread.sleeps_of_siblings;
        let has_come_back = earlier.memory.add(states);
        let words_changed = now.sketch.words_changed_since(&earlier.baseline.sketch);
        tracing::debug!("process {} has changed {words_changed} words", thread.pid);
        let may_wait = suspect.yields && words_changed <= FEW_WORDS && now.shared == earlier.baseline.shared;
        let yields = now.yields - earlier.baseline.yields;
        // On a crowded processor the baseline is kept for several periods, so that enough yields come between.
        if !may_wait || yields >= 10.0 * FEWEST_YIELDS {
            earlier.baseline = now;
        }
        if may_wait && yields >= FEWEST_YIELDS {
            return Finding::Waits;
        }
        if may_circle && has_come_back && siblings_have_slept { Finding::HasComeBack } else { Finding::Changes }
    }
}
