//! Which of a job's threads were busy in a period. Time on a run queue counts too, so that a job that is throttled, or
//! crowded by others, does not pass for asleep.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::sync::LazyLock;
use std::time::Duration;

use procfs_core::process::{Schedstat, Stat};

use crate::evidence::interface::{Listing, MainProgram, Subject};
use crate::frameworks;
use crate::probe::Standing;
use crate::process::{parse, status, thread_ids};

/// Shares of one processor. The housekeeping of an idle dask worker takes about a twentieth.
const BUSY_RUNNING: f64 = 0.2;
const BUSY_RUNNABLE: f64 = 0.4;
/// Lower for a process that runs whole tasks, as an encoder does that keeps pace with its input.
const BUSY_WITH_TASKS: f64 = 0.08;
/// Higher for a monitor or a launcher, whose housekeeping grows with the job.
const BUSY_HOUSEKEEPER: f64 = 0.5;
/// In a busy process, a thread with less than this is not worth a profile.
const THREAD_SHARE: f64 = 0.05;
/// Higher than for one process, since a loop that polls with a program spends much on starting it.
const BUSY_POOL: f64 = 0.4;
/// Too little to spare a job by itself, but enough where a kill needs more certainty.
const LIGHT_WORK: f64 = 0.05;
/// A thread that runs for this many seconds at a time has tasks to do. A timer's housekeeping takes a tenth of that.
const TASK_LENGTH: f64 = 0.002;
/// `/proc` counts in hundredths of a second.
const TICK: f64 = 0.01;

static PROCESSORS: LazyLock<f64> = LazyLock::new(|| aya::util::online_cpus().map_or(1, |all| all.len()) as f64);

/// Times since each process started, in seconds.
#[derive(Default)]
pub struct Usage {
    processes: HashMap<u32, Process>,
    /// For which some task of the job wanted a processor and had none. `None` on cgroup v1, or without PSI.
    stalled: Option<f64>,
    /// The cgroup's processor time, less that of the listed processes. It shows the children that nobody waits for.
    unlisted: f64,
    /// A thread has a name that shows a live library for collectives.
    pub has_collective_thread: bool,
}

#[derive(Default)]
struct Process {
    name: String,
    keeps_house: bool,
    program: Program,
    running: f64,
    /// Of the children that it has waited for.
    children: f64,
    threads: HashMap<u32, Thread>,
}

/// A process between one `exec` and the next.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Program {
    pub pid: u32,
    started: u64,
    stack_start: u64,
}

#[derive(Clone, Copy, Default)]
struct Thread {
    runnable: f64,
    is_runnable: bool,
    /// How often it has gone to sleep.
    sleeps: u64,
    running: f64,
    /// How often it has been given a processor.
    turns: u64,
}

pub enum Busy {
    Nobody,
    /// Processes or threads that end, take turns, pause or are crowded out too often to be sampled. That counts as work.
    Diffuse,
    Threads {
        threads: Vec<BusyThread>,
        /// The job's other processes are not busy, but do more than housekeeping. These may be waiting for them.
        has_light_work_beside: bool,
    },
}

pub struct BusyThread {
    pub pid: u32,
    pub tid: u32,
    pub process: String,
    pub share: f64,
    /// Since it started: the seconds that it has run, and how often it has been given a processor.
    pub running: f64,
    pub turns: u64,
    sleeps: u64,
    /// How often the threads of its process that are not busy have gone to sleep.
    pub sleeps_of_siblings: u64,
}

impl BusyThread {
    /// Since the end of the period.
    pub fn has_not_slept(&self) -> bool {
        let status = status(format!("/proc/{}/task/{}", self.pid, self.tid));
        status.and_then(|it| it.voluntary_ctxt_switches) == Some(self.sleeps)
    }
}

impl Usage {
    pub fn of(subject: &Subject, listing: &Listing, before: &Self) -> Self {
        let mut usage = Self {
            stalled: subject.cgroup.as_ref().and_then(|it| it.cpu_stall()).map(|time| time.as_secs_f64()),
            ..Self::default()
        };
        let total = subject.cgroup.as_ref().and_then(|it| it.cpu_usage());
        let mut listed = (subject.own_cpu_time)().as_secs_f64();
        for process in &listing.processes {
            let pid = process.pid;
            let Some(stat) = parse::<Stat>(format!("/proc/{pid}/stat")) else { continue };
            listed += (stat.utime + stat.stime) as f64 * TICK;
            if process.is_ignored() {
                continue;
            }
            let keeps_house =
                process.standing == Standing::Monitor || subject.filtering.is_rendezvous(&process.name.short);
            let mut threads = HashMap::new();
            for tid in thread_ids(pid).filter(|_| !keeps_house) {
                subject.note_progress();
                let earlier = before.processes.get(&pid).and_then(|process| process.threads.get(&tid));
                let Some((thread, name)) = Thread::read(pid, tid, earlier) else { continue };
                usage.has_collective_thread |= frameworks::known().collective_threads.matches(&name);
                threads.insert(tid, thread);
            }
            let (running, children) =
                ((stat.utime + stat.stime) as f64 * TICK, (stat.cutime + stat.cstime) as f64 * TICK);
            let program = Program { pid, started: stat.starttime, stack_start: stat.startstack };
            let name = process.name.shown().to_owned();
            usage.processes.insert(pid, Process { name, keeps_house, program, running, children, threads });
        }
        Self { unlisted: total.map_or(0.0, |total| total.as_secs_f64() - listed), ..usage }
    }

    fn same_process(&self, pid: u32, process: &Process) -> Option<&Process> {
        self.processes.get(&pid).filter(|before| before.program.started == process.program.started)
    }

    pub fn main_program(&self) -> Option<MainProgram> {
        let own = self.processes.iter().filter(|(_, process)| !process.keeps_house);
        let (pid, process) = own.max_by(|a, b| a.1.running.total_cmp(&b.1.running))?;
        let paths = [1, 2].into_iter().filter_map(|it| fs::read_link(format!("/proc/{pid}/fd/{it}")).ok());
        let outputs = paths.filter_map(|path| Some(path.file_name()?.to_string_lossy().into_owned())).collect();
        Some(MainProgram { name: process.name.clone(), outputs })
    }

    pub fn has(&self, program: &Program) -> bool {
        self.processes.get(&program.pid).is_some_and(|process| process.program == *program)
    }

    /// The programs that were there all through the period, and have run in it.
    pub fn active_since(&self, before: &Self) -> Vec<Program> {
        let runnable = |process: &Process| process.threads.values().map(|it| it.runnable).sum::<f64>();
        let has_run = |process: &&Process| {
            let earlier = before.processes.get(&process.program.pid).filter(|it| it.program == process.program);
            earlier.is_some_and(|earlier| runnable(process) != runnable(earlier))
        };
        self.processes.values().filter(has_run).map(|process| process.program).collect()
    }

    /// Takes the cgroup's own figures from `later`, so that only the processes that are listed count until then.
    pub fn forget_ended_processes(&mut self, later: &Self) {
        self.unlisted = later.unlisted;
        self.stalled = later.stalled;
    }

    /// Counts housekeeping too, unlike `busy_since`: it is asked where any doubt should spare the job.
    pub fn has_light_work_since(&self, before: &Self, elapsed: Duration) -> bool {
        let used = |(&pid, process): (&u32, &Process)| {
            let earlier = before.same_process(pid, process).map_or(0.0, |it| it.running + it.children);
            process.running + process.children - earlier
        };
        self.processes.iter().map(used).sum::<f64>() >= LIGHT_WORK * elapsed.as_secs_f64()
    }

    /// Whether it has a runnable thread that is not among `busy`.
    fn wants_processor(&self, busy: &[BusyThread]) -> bool {
        let busy: HashSet<u32> = busy.iter().map(|thread| thread.tid).collect();
        let mut threads = self.processes.values().flat_map(|process| &process.threads);
        threads.any(|(tid, thread)| thread.is_runnable && !busy.contains(tid))
    }

    /// Whether tasks other than `busy` have been waiting for a processor. One that has ended shows no time on a run
    /// queue, and nor does one that has not had its turn yet. `pool` is the share that they are known to have had.
    fn is_crowded_since(&self, before: &Self, busy: &[BusyThread], pool: f64, seconds: f64) -> bool {
        let is_runnable_at_both_ends = self.wants_processor(busy) && before.wants_processor(busy);
        let Some((now, then)) = self.stalled.zip(before.stalled) else { return is_runnable_at_both_ends };
        let stalled = (now - then) / seconds;
        if is_runnable_at_both_ends {
            // The kernel averages over the processors that were used, and each new process may get another one.
            pool + stalled * *PROCESSORS >= BUSY_POOL
        } else {
            // The cgroup's figure does not say whose wait it was.
            busy.is_empty() && pool + stalled >= BUSY_POOL
        }
    }

    pub fn busy_since(&self, before: &Self, elapsed: Duration) -> Busy {
        let (seconds, newborn) = (elapsed.as_secs_f64(), Process::default());
        let (mut busy, mut pool) = (Vec::new(), 0.0);
        let mut children = 0.0;
        for (&pid, process) in &self.processes {
            let earlier = before.same_process(pid, process);
            let then = earlier.unwrap_or(&newborn);
            let running = (process.running - then.running) / seconds;
            children += (process.children - then.children) / seconds;
            let share = |(&tid, thread): (&u32, &Thread)| (tid, thread.share_since(then.threads.get(&tid), seconds));
            let threads: Vec<(u32, f64)> =
                process.threads.iter().map(share).filter(|(_, share)| *share >= THREAD_SHARE).collect();
            let runnable = threads.iter().map(|(_, share)| *share).fold(0.0, f64::max);
            if process.keeps_house {
                if running >= BUSY_HOUSEKEEPER {
                    return Busy::Diffuse;
                }
            } else if earlier.is_none() {
                pool += running.max(runnable);
            } else if running - threads.iter().map(|(_, share)| share).sum::<f64>() >= BUSY_RUNNING {
                return Busy::Diffuse;
            } else if running >= BUSY_RUNNING || runnable >= BUSY_RUNNABLE {
                busy.extend(process.busy_threads(&threads));
            } else {
                let (time_in_tasks, share_of_tasks) = process.tasks_since(then, seconds);
                if time_in_tasks / seconds >= BUSY_WITH_TASKS {
                    return Busy::Diffuse;
                }
                // The workers of a pool can each have a small share, and yet one of them is always at work.
                pool += share_of_tasks;
            }
        }
        let has_light_work_beside = pool + children >= LIGHT_WORK;
        pool += f64::max(children, (self.unlisted - before.unlisted) / seconds);
        match busy {
            _ if pool >= BUSY_POOL || self.is_crowded_since(before, &busy, pool, seconds) => Busy::Diffuse,
            busy if busy.is_empty() => Busy::Nobody,
            threads => Busy::Threads { threads, has_light_work_beside },
        }
    }
}

impl Process {
    /// The seconds that its threads have run, and the sum of their shares, without those that only do housekeeping.
    fn tasks_since(&self, before: &Self, seconds: f64) -> (f64, f64) {
        let (mut time, mut share) = (0.0, 0.0);
        for (tid, thread) in &self.threads {
            let then = before.threads.get(tid).copied().unwrap_or_default();
            if thread.has_tasks_since(then) {
                time += thread.running - then.running;
                share += thread.share_since(Some(&then), seconds);
            }
        }
        (time, share)
    }

    /// `shares` has the ID and the share of each.
    fn busy_threads(&self, shares: &[(u32, f64)]) -> impl Iterator<Item = BusyThread> {
        let siblings = self.threads.iter().filter(|(tid, _)| shares.iter().all(|(busy, _)| busy != *tid));
        let sleeps_of_siblings = siblings.map(|(_, thread)| thread.sleeps).sum();
        shares.iter().map(move |&(tid, share)| BusyThread {
            pid: self.program.pid,
            tid,
            process: self.name.clone(),
            share,
            running: self.threads[&tid].running,
            turns: self.threads[&tid].turns,
            sleeps: self.threads[&tid].sleeps,
            sleeps_of_siblings,
        })
    }
}

impl Thread {
    /// Returns its name too.
    fn read(pid: u32, tid: u32, before: Option<&Self>) -> Option<(Self, String)> {
        let dir = format!("/proc/{pid}/task/{tid}");
        let stat: Stat = parse(format!("{dir}/stat"))?;
        let (running, waiting, turns) = parse::<Schedstat>(format!("{dir}/schedstat"))
            .map_or((0.0, 0.0, 0), |it| (it.sum_exec_runtime as f64 / 1e9, it.run_delay as f64 / 1e9, it.pcount));
        let is_runnable = stat.state == 'R';
        // `status` is slow to read, and does not change for a thread that has not run.
        let unchanged = before.filter(|it| turns > 0 && it.turns == turns && it.is_runnable == is_runnable);
        let sleeps = unchanged.map(|it| it.sleeps).or_else(|| status(&dir)?.voluntary_ctxt_switches)?;
        let runnable = (running + waiting).max((stat.utime + stat.stime) as f64 * TICK);
        Some((Self { runnable, is_runnable, sleeps, running, turns }, stat.comm))
    }

    /// From one sleep to the next, since on a crowded processor a task takes many turns.
    fn has_tasks_since(self, before: Self) -> bool {
        self.running - before.running >= TASK_LENGTH * self.sleeps.saturating_sub(before.sleeps).max(1) as f64
    }

    /// The kernel adds a wait for a processor only when it ends, and not all kernels add throttled time. But a thread
    /// that was runnable at both ends and never slept was so throughout.
    fn share_since(self, before: Option<&Self>, seconds: f64) -> f64 {
        let before = before.copied().unwrap_or_default();
        if self.is_runnable && before.is_runnable && self.sleeps == before.sleeps {
            1.0
        } else {
            ((self.runnable - before.runnable) / seconds).min(1.0)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A shell whose children have run for `children` seconds. `child` is the present one, if it is runnable.
    fn shell(children: f64, stalled: f64, child: Option<u32>) -> Usage {
        let mut processes = HashMap::from([(1, Process { children, ..Process::default() })]);
        if let Some(pid) = child {
            let threads = HashMap::from([(pid, Thread { is_runnable: true, ..Thread::default() })]);
            processes.insert(pid, Process { threads, ..Process::default() });
        }
        Usage { processes, stalled: Some(stalled), ..Usage::default() }
    }

    #[test]
    fn short_processes_that_wait_on_every_processor_are_work_and_a_polling_loop_is_not() {
        let works = |children: f64, waited: f64, child: Option<u32>| {
            let after = shell(children, waited / *PROCESSORS, child);
            matches!(after.busy_since(&shell(0.0, 0.0, Some(2)), Duration::from_secs(1)), Busy::Diffuse)
        };
        for share in [0.01, 0.1, 0.25, 0.39] {
            assert!(works(share, 1.0 - share, Some(3)), "{share}");
        }
        assert!(!works(0.05, 0.1, Some(3)));
        assert!(!works(0.05, 0.1, None));
    }
}
