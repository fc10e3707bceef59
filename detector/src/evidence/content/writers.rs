//! Which script each of a job's processes runs, and so what its I/O counts for. A record has only its short name.
//!
//! Reading `/proc` could hold up every job's events, so this is learnt from samples and from the starts of programs.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use detector_core::MonotonicTime;

use crate::probe::{Filtering, Standing};
use crate::process_name::ProcessName;

const MAX_SAMPLED: usize = 2048;
const MAX_STARTED: usize = 32;
/// The events of a process that has ended are read long before this is over.
const REMEMBERED_FOR: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Writer {
    pub name: ProcessName,
    pub standing: Standing,
}

#[derive(Default)]
pub struct Writers {
    filtering: Filtering,
    sampled: HashMap<u32, Writer>,
    /// The newest comes first.
    started: VecDeque<(u32, MonotonicTime, Writer)>,
}

impl Writers {
    pub fn filtering(&self) -> &Filtering {
        &self.filtering
    }

    pub fn configure(&mut self, filtering: &Filtering) {
        self.filtering = filtering.clone();
        for writer in self.sampled.values_mut().chain(self.started.iter_mut().map(|(.., writer)| writer)) {
            writer.standing = filtering.standing_of(&writer.name);
        }
    }

    pub fn note_start(&mut self, pid: u32, name: ProcessName, at: MonotonicTime) {
        self.started.truncate(MAX_STARTED - 1);
        self.started.push_front((pid, at, self.writer(name)));
    }

    /// Takes the processes of a sample that began `at`. One that is left out counts as its short name says.
    pub fn note_sample(&mut self, processes: Vec<(u32, ProcessName)>, at: MonotonicTime) {
        let sampled = processes.into_iter().take(MAX_SAMPLED).map(|(pid, name)| (pid, self.writer(name)));
        self.sampled = sampled.collect();
        let is_outdated =
            |pid, started| (started < at && self.sampled.contains_key(&pid)) || started + REMEMBERED_FOR < at;
        self.started.retain(|&(pid, started, _)| !is_outdated(pid, started));
    }

    pub fn find(&self, pid: u32, short_name: String) -> Writer {
        let started = self.started.iter().find(|(known, ..)| *known == pid).map(|(.., writer)| writer);
        let known = started.or_else(|| self.sampled.get(&pid)).filter(|writer| writer.name.short == short_name);
        known.cloned().unwrap_or_else(|| self.writer(ProcessName::new(short_name, &[])))
    }

    fn writer(&self, name: ProcessName) -> Writer {
        Writer { standing: self.filtering.standing_of(&name), name }
    }
}
