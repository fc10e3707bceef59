//! Lists a job's processes, once for all kinds of evidence.

use super::interface::{Listing, Process, Subject};
use crate::cgroup::Cgroup;
use crate::process::{has_program_named, try_process_name};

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
    listing
}

impl Listing {
    /// Keeps the first error as the listing's problem.
    fn noting<T>(&mut self, result: Result<T, impl ToString>) -> Option<T> {
        result.map_err(|problem| self.problem.get_or_insert_with(|| problem.to_string())).ok()
    }

    fn add(&mut self, subject: &Subject, cgroup: &Cgroup, pid: u32) {
        if pid == 0 {
            self.problem.get_or_insert_with(|| "a process is outside the daemon's PID namespace".into());
            return;
        }
        let Some(name) = self.noting(try_process_name(pid)).flatten() else { return };
        if subject.conventions.is_bystander(cgroup.path(), &name) {
            return self.output_writers.extend(subject.conventions.writes_output(&name).then_some(pid));
        }
        let (is_ignored, probes_count) = (subject.filtering.is_ignored(&name), subject.filtering.counts(&name));
        let is_new_target = !probes_count && !is_ignored && has_program_named(pid, &subject.targets);
        self.processes.push(Process { pid, name, is_ignored, counts: probes_count || is_new_target, is_new_target });
    }
}
