//! Who has lately done what I/O, so that the owner of a job that may be hung can be told.

use std::time::Duration;

use detector_client::policy::glob;
use detector_common::activity::{EXEC, META, READ, STDERR, STDOUT};
use detector_common::tap::FILE_NAME_BYTES;
use detector_core::MonotonicTime;

const MAX_SOURCES: usize = 24;
/// A program that is run again and again reads dozens of libraries for this long, and its name says more.
const START_OF_RUN: Duration = Duration::from_secs(5);
/// So many digits in a row are a counter, a process ID or a time.
const DIGITS_THAT_VARY: usize = 3;
/// A glob with fewer letters could match the job's real output.
const FEWEST_LETTERS: usize = 2;

#[derive(Default)]
pub struct Noise(Vec<Source>);

#[derive(Clone)]
pub struct Source {
    /// As `ProcessName::shown` has it.
    pub process: String,
    /// The last process that has done this.
    pub pid: u32,
    activity: u32,
    /// Empty if it has no name.
    file: String,
    is_anonymous: bool,
    count: u64,
    pub last_seen: MonotonicTime,
}

impl Noise {
    pub fn add(&mut self, pid: u32, process: &str, activity: u32, file: &str, at: MonotonicTime) {
        let is_run = |it: &Source| it.activity == EXEC && it.process == process && at < it.last_seen + START_OF_RUN;
        if activity == READ && self.0.iter().any(is_run) {
            return;
        }
        if activity == EXEC {
            self.0.retain(|source| source.process != process || source.activity != READ);
        }
        match self.0.iter_mut().find(|it| it.activity == activity && it.process == process && it.file == file) {
            Some(source) => {
                source.count += 1;
                source.pid = pid;
                source.last_seen = at;
            }
            None => {
                if self.0.len() == MAX_SOURCES {
                    self.0.sort_by_key(|source| std::cmp::Reverse(source.last_seen));
                    self.0.pop();
                }
                self.0.push(Source {
                    process: process.into(),
                    pid,
                    activity,
                    file: file.into(),
                    is_anonymous: false,
                    count: 1,
                    last_seen: at,
                });
            }
        }
    }

    /// The most frequent first.
    pub fn since(&self, time: MonotonicTime) -> Vec<Source> {
        let mut sources: Vec<Source> = self.0.iter().filter(|source| source.last_seen > time).cloned().collect();
        sources.sort_by_key(|source| std::cmp::Reverse(source.count));
        sources
    }
}

impl Source {
    /// Output that a relay has sent.
    pub fn relayed(last_seen: MonotonicTime) -> Self {
        let (process, file) = ("a notebook's cell or wandb.log".into(), String::new());
        Self { process, pid: 0, activity: STDOUT, file, is_anonymous: true, count: 1, last_seen }
    }

    pub fn is_run(&self) -> bool {
        self.activity == EXEC
    }

    /// Without the names of its process and its file.
    pub fn anonymous(self, process: &str) -> Self {
        Self { process: process.into(), file: String::new(), is_anonymous: true, ..self }
    }

    pub fn describe(&self) -> String {
        let (name, file) = (&self.process, if self.file.is_empty() { "a file" } else { &self.file });
        // A shell's `echo > FILE` writes to stdout too. A terminal's name is only a number.
        let says_more = self.file.contains(char::is_alphabetic) && !["stdout", "stderr"].contains(&&*self.file);
        let redirected = if says_more { format!(" ({file})") } else { String::new() };
        match self.activity {
            EXEC => format!("runs of {name}"),
            META => format!("{name} changing {file}"),
            READ => format!("{name} reading {file}"),
            activity if activity & STDOUT != 0 => format!("{name} writing to stdout{redirected}"),
            activity if activity & STDERR != 0 => format!("{name} writing to stderr{redirected}"),
            _ => format!("{name} writing to {file}"),
        }
    }

    /// What `ignore` needs to leave its file out, in the next run too. `None` if it has no file.
    pub fn glob_for_file(&self) -> Option<String> {
        let glob = glob_for(&self.file)?;
        Some(if self.file.len() >= FILE_NAME_BYTES - 1 { glob + "*" } else { glob })
    }

    pub fn glob_for_process(&self) -> Option<String> {
        glob_for(&self.process).filter(|_| !self.is_anonymous)
    }
}

/// It needs no quotes in a shell or in a scheduler's option.
fn glob_for(name: &str) -> Option<String> {
    let characters: Vec<char> = name.chars().collect();
    let mut glob = String::new();
    for run in characters.chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit()) {
        let is_plain = run.len() < DIGITS_THAT_VARY && (run[0].is_ascii_alphanumeric() || "._-".contains(run[0]));
        if is_plain {
            glob.extend(run);
        } else if !glob.ends_with('*') {
            glob.push('*');
        }
    }
    let stem = glob.rsplit_once('.').map_or(glob.as_str(), |(stem, _)| stem);
    let letters = if glob.contains('*') { stem.matches(char::is_alphabetic).count() } else { usize::MAX };
    let is_usable = !glob.is_empty() && !glob.eq_ignore_ascii_case("none") && glob::is_specific(&glob);
    (letters >= FEWEST_LETTERS && is_usable).then_some(glob)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_glob_matches_its_name_in_any_run_and_needs_no_quotes() {
        let cases = [
            ("gpu0.csv", Some("gpu0.csv")),
            ("beat-20270101-41233.log", Some("beat-*-*.log")),
            ("my log, é;$(x).txt", Some("my*log*x*.txt")),
            ("41233.log", None),
            ("", None),
        ];
        for (name, expected) in cases {
            assert_eq!(glob_for(name).as_deref(), expected);
            assert!(expected.is_none_or(|it| glob::matches(it, name.as_bytes())));
        }
    }
}
