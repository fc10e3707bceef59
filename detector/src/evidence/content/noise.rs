//! Who has been repeating what since a job's last new I/O, so that its owner can be told.

use detector_common::Comm;
use detector_common::activity::{EXEC, META, READ, STDERR, STDOUT};
use detector_common::tap::Header;

use crate::probe::name_in;

const MAX_SOURCES: usize = 16;

#[derive(Default)]
pub struct Noise(Vec<Source>);

struct Source {
    comm: Comm,
    activity: u32,
    file: String,
    count: u64,
}

impl Noise {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn add(&mut self, header: &Header) {
        let (activity, file) = (header.subscribers.activity(), name_in(&header.name));
        // A program that is run again and again reads dozens of libraries, and its name says more.
        let is_run = |source: &Source| source.activity == EXEC && source.comm == header.comm;
        if activity == READ && self.0.iter().any(is_run) {
            return;
        }
        if activity == EXEC {
            self.0.retain(|source| source.comm != header.comm || source.activity != READ);
        }
        let has_room = self.0.len() < MAX_SOURCES;
        match self.0.iter_mut().find(|it| (it.comm, it.activity, &it.file) == (header.comm, activity, &file)) {
            Some(source) => source.count += 1,
            None if has_room => self.0.push(Source { comm: header.comm, activity, file, count: 1 }),
            None => {}
        }
    }

    /// The most frequent first.
    pub fn describe(&self) -> Vec<String> {
        let mut sources: Vec<&Source> = self.0.iter().collect();
        sources.sort_by_key(|source| std::cmp::Reverse(source.count));
        sources.into_iter().map(Source::describe).collect()
    }
}

impl Source {
    fn describe(&self) -> String {
        let (name, file) = (name_in(&self.comm), if self.file.is_empty() { "a file" } else { &self.file });
        match self.activity {
            EXEC => format!("runs of {name}"),
            META => format!("{name} changing {file}"),
            READ => format!("{name} reading {file}"),
            activity if activity & STDOUT != 0 => format!("{name} writing to stdout"),
            activity if activity & STDERR != 0 => format!("{name} writing to stderr"),
            _ => format!("{name} writing to {file}"),
        }
    }
}
