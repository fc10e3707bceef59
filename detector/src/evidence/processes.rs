//! Lists a job's processes, once for all kinds of evidence.

use std::collections::{HashMap, HashSet};
use std::iter::successors;

use procfs_core::process::Stat;

use super::interface::{Listing, Process, Subject};
use crate::cgroup::Cgroup;
use crate::process::{command_line, namespace_ids, parse, try_process_name};
use crate::process_name::ProcessName;

pub fn list(subject: &Subject) -> Listing {
    let mut listing = Listing::default();
    let Some(cgroup) = &subject.cgroup else { return listing };
    let walked = cgroup.try_walk(&mut |cgroup| {
        listing.is_frozen = listing.is_frozen || (cgroup.is_freezing() && cgroup.is_populated());
        for pid in listing.noting(cgroup.try_own_processes()).unwrap_or_default() {
            listing.add(subject, cgroup, pid);
            subject.note_progress();
        }
    });
    listing.noting(walked);
    if subject.filtering.excludes_visitors {
        listing.discount_visitors();
    }
    listing
}

impl Listing {
    /// Keeps the first error as the listing's problem.
    fn noting<T>(&mut self, result: Result<T, impl ToString>) -> Option<T> {
        result.map_err(|problem| self.problem.get_or_insert_with(|| problem.to_string())).ok()
    }

    /// By the rule of the probes: a container's own processes descend from the first of its PID namespace.
    fn discount_visitors(&mut self) {
        let parent = |pid: u32| Some((pid, parse::<Stat>(format!("/proc/{pid}/stat"))?.ppid as u32));
        let parents: HashMap<u32, u32> = self.pids().into_iter().filter_map(parent).collect();
        let has_entered = |pid: u32| {
            let (own, parents) = (namespace_ids(pid)?, namespace_ids(*parents.get(&pid)?)?);
            Some(own.len() > parents.len() && own.last() != Some(&1))
        };
        let roots = parents.iter().filter(|(_, parent)| !parents.contains_key(parent)).map(|(&pid, _)| pid);
        let entered: HashSet<u32> = roots.filter(|&pid| has_entered(pid) == Some(true)).collect();
        for process in &mut self.processes {
            let mut line = successors(Some(process.pid), |pid| parents.get(pid).copied()).take(parents.len());
            process.is_visitor = line.any(|pid| entered.contains(&pid));
        }
    }

    fn add(&mut self, subject: &Subject, cgroup: &Cgroup, pid: u32) {
        if pid == 0 {
            self.problem.get_or_insert_with(|| "a process is outside the daemon's PID namespace".into());
            return;
        }
        let Some(name) = self.noting(try_process_name(pid)).flatten() else { return };
        if subject.conventions.is_bystander(cgroup.path(), &name) {
            if subject.conventions.writes_output(&name) {
                self.output_writers.push(pid);
            }
            return;
        }
        let name = ProcessName::new(name, &command_line(pid));
        self.processes.push(Process { pid, standing: subject.filtering.standing_of(&name), name, is_visitor: false });
    }
}
