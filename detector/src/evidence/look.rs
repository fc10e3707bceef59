//! One look at all of a job's threads.

use std::sync::atomic::Ordering;

use detector_client::policy::glob;

use super::files::{self, Files};
use super::launchers;
use super::task::{self, Thread};
use super::waits::{self, Wait};
use super::{Evidence, Inspection, Resource, Subject, ThreadTrace, Trace, groups};
use crate::cgroup::{Cgroup, Mount};
use crate::core::Presence;
use crate::os;
use crate::process::{has_program_named, try_process_name};

/// Bounds the time that a look takes.
const MAX_THREADS: usize = 131_072;
const MAX_THREADS_IN_REPORT: usize = 8192;
const MAX_PIDS: usize = 4096;
const MAX_WAITS_NAMED: usize = 16;

pub fn inspect(subject: &Subject, before: &Trace) -> Inspection {
    let mut look = Look {
        subject,
        before,
        found: Inspection::of_nothing(os::now()),
        threads: Vec::new(),
        pids: Vec::new(),
        files: Files::default(),
        step_daemons: Vec::new(),
        stuck_mounts: Vec::new(),
        seen: 0,
        stopped: 0,
    };
    let mut frozen = false;
    let walked = subject.cgroup.try_walk(&mut |cgroup| {
        frozen = frozen || (cgroup.is_freezing() && cgroup.is_populated());
        for pid in look.noting(cgroup.try_own_processes()).unwrap_or_default() {
            look.process(cgroup, pid);
        }
    });
    look.noting(walked);
    look.finish(frozen)
}

struct Look<'a> {
    subject: &'a Subject,
    before: &'a Trace,
    found: Inspection,
    /// With each thread, the share of a core that it has used since the look before.
    threads: Vec<(Thread, Option<f64>)>,
    pids: Vec<u32>,
    files: Files,
    step_daemons: Vec<u32>,
    /// The mount of each wait that was looked into, if it could be told.
    stuck_mounts: Vec<Option<Mount>>,
    seen: usize,
    stopped: usize,
}

impl Look<'_> {
    fn noting<T>(&mut self, result: Result<T, impl ToString>) -> Option<T> {
        result.map_err(|problem| self.found.note_problem(problem)).ok()
    }

    fn process(&mut self, cgroup: &Cgroup, pid: u32) {
        if pid == 0 {
            return self.found.note_problem("a process is outside the daemon's PID namespace");
        }
        let Some(name) = self.noting(try_process_name(pid)).flatten() else { return };
        if self.subject.conventions.is_bystander(cgroup.path(), &name) {
            // slurmstepd writes the output of tasks, which then wait for it in a pipe.
            if self.subject.conventions.writes_output(&name) {
                self.step_daemons.push(pid);
                for thread in task::threads(pid) {
                    self.noting(thread).iter().for_each(|thread| self.look_for_wait(thread, true));
                }
            }
            return;
        }
        self.pids.push(pid);
        let is_ignored = self.subject.filtering.is_ignored(&name);
        let counts = self.subject.filtering.counts(&name) || (!is_ignored && self.learn_target(pid, &name));
        let sample = &mut self.found.sample;
        sample.delegates |= launchers::starts_tasks_elsewhere(pid, &name, self.subject.conventions);
        sample.has_remote_shell |= launchers::is_remote_shell(&name);
        if counts {
            sample.target_seen = !self.subject.targets.is_empty();
            sample.has_written = sample.has_written || (self.subject.doubts_launch && task::has_written(pid));
        }
        if let Some(pages) = (counts && self.subject.counts_mappings).then(|| task::mapped_pages(pid)).flatten() {
            sample.mapped_more |= self.before.mapped_pages.get(&pid).is_some_and(|&before| pages > before);
            self.found.trace.mapped_pages.insert(pid, pages);
        }
        if self.subject.wants_async_routes && !is_ignored {
            self.found.async_routes.add(files::async_routes(pid));
        }
        for thread in task::threads(pid) {
            if self.seen >= MAX_THREADS {
                return self.found.note_problem(format!("it has over {MAX_THREADS} threads"));
            }
            self.noting(thread).into_iter().for_each(|thread| self.thread(thread, counts));
        }
    }

    fn learn_target(&mut self, pid: u32, name: &str) -> bool {
        let matches = has_program_named(pid, &self.subject.targets);
        if matches {
            // The kernel may have cut the name in the middle of a character.
            self.found.more_targets.push(match name.split_once(char::REPLACEMENT_CHARACTER) {
                Some((start, _)) => glob::escape(start) + "*",
                None => glob::escape(name),
            });
        }
        matches
    }

    fn thread(&mut self, thread: Thread, counts: bool) {
        self.seen += 1;
        self.subject.threads_seen.store(self.seen, Ordering::Relaxed);
        self.stopped += usize::from(thread.state == 'T');
        if thread.is_held() {
            self.found.sample.presence = Presence::Suspended;
        }
        // The job may be waiting for any of its processes, even for one that is ignored.
        self.look_for_wait(&thread, counts);
        if self.subject.wants_evidence && self.threads.len() < MAX_THREADS_IN_REPORT {
            let elapsed = self.found.trace.taken.since(self.before.taken).as_secs_f64();
            let before = self.before.threads.get(&thread.tid);
            // `/proc` counts in hundredths of a second, so ticks per second are a percentage.
            let cpu =
                before.map(|before| (thread.cpu_ticks.saturating_sub(before.cpu_ticks) as f64 / elapsed).min(100.0));
            self.threads.push((thread, cpu));
        }
    }

    fn look_for_wait(&mut self, thread: &Thread, counts: bool) {
        let before = self.before.threads.get(&thread.tid);
        let wait = waits::wait_of(thread, &self.files);
        let counters = (wait.is_some() || thread.state == 'R').then(|| thread.counters()).flatten();
        let change = counters.zip(before.and_then(|before| before.counters));
        let calls_finish = change.is_some_and(|(now, then)| now.calls != then.calls);
        // A running thread shows no stack. Bytes that move while no call finishes give one long call away.
        let in_long_call = change.is_some_and(|(now, then)| now.bytes > then.bytes) && !calls_finish;
        // Calls that finish without being progress, such as failing ones, are no single wait.
        let is_retrying =
            calls_finish && wait != Some(Wait::Memory) && before.is_some_and(|before| before.was_in_storage);
        if (wait.is_some() && !is_retrying) || in_long_call {
            self.found.sample.in_storage = true;
            self.found.sample.waiter_counts |= counts;
            wait.iter().for_each(|wait| self.name_resource(thread, wait));
        }
        let trace = ThreadTrace { cpu_ticks: thread.cpu_ticks, counters, was_in_storage: wait.is_some() };
        self.found.trace.threads.insert(thread.tid, trace);
    }

    fn name_resource(&mut self, thread: &Thread, wait: &Wait) {
        match wait {
            Wait::Memory => _ = self.found.resource.get_or_insert(Resource::Memory),
            Wait::Storage { object, file_system } if self.stuck_mounts.len() < MAX_WAITS_NAMED => {
                let mount = files::mount_of(thread, object, file_system, &self.subject.unresponsive);
                if let (Some(mount), None | Some(Resource::Memory)) = (&mount, &self.found.resource) {
                    self.found.resource = Some(Resource::Mount(mount.point.to_string_lossy().into_owned()));
                }
                self.stuck_mounts.push(mount);
            }
            Wait::Storage { .. } => {}
        }
    }

    fn finish(mut self, frozen: bool) -> Inspection {
        let sample = &mut self.found.sample;
        sample.presence = match self.seen {
            0 if sample.incomplete => Presence::Active,
            0 => Presence::Empty,
            seen if frozen || self.stopped == seen || sample.presence == Presence::Suspended => Presence::Suspended,
            _ => Presence::Active,
        };
        let has_output_on = |mount: &Mount| self.step_daemons.iter().any(|&pid| files::has_file_on(pid, mount));
        self.found.output_may_be_stuck = self.stuck_mounts.iter().any(|it| it.as_ref().is_none_or(has_output_on));
        if self.subject.wants_evidence {
            let (threads, dropped_groups) = groups::group(self.threads);
            let truncated = dropped_groups || self.seen > MAX_THREADS_IN_REPORT || self.pids.len() > MAX_PIDS;
            self.pids.truncate(MAX_PIDS);
            self.found.evidence = Some(Evidence { pids: self.pids, threads, truncated });
        }
        sample.cost = os::now().since(sample.started);
        self.found
    }
}
