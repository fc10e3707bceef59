//! What watching adds to a system call. Each round measures every way of watching, and ratios are taken within it.

use std::array::from_fn;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use iostall::bench::Programs;
use iostall_tests::*;

use crate::{quantile, spread, syscall_node, unwatch, watch};

const ROUNDS: usize = 11;
/// The machine can be slow for seconds at a time, so a round takes the best of several passes over all the ways.
const PASSES: usize = 6;
/// The job's cgroup: five levels deep, counting the benchmark's own.
const JOB: &str = "a/b/c/d";
/// Calls that are not progress cost most in a job that makes none, so they are measured in a separate, silent job.
const SILENT_JOB: &str = "e/f/g/h";
const CASES: [(&str, &str, &str); 6] = [
    ("write", JOB, "write"),
    ("/proc read", SILENT_JOB, "proc"),
    ("/proc read, busy job", JOB, "proc_in_busy_job"),
    ("write to /dev/null", SILENT_JOB, "null"),
    ("sched_yield", SILENT_JOB, "yield"),
    ("unwatched write", "other", "write"),
];

/// Nanoseconds for each case: bare, with the empty program, with iostall, with 1,000 jobs, and with bpftrace.
type Times = [[f64; CASES.len()]; 5];

const BPFTRACE: &str =
    "tracepoint:syscalls:sys_exit_pwrite64, tracepoint:syscalls:sys_exit_pread64 { @last[cgroup] = nsecs; }";

/// A process that times its own calls.
struct Caller {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Caller {
    fn start(job: &Job, below: &str, call: &str) -> Self {
        let mut command = job.command(below, "taskset");
        command.args(["-c", "0", "workload", "time", call]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let mut caller = Self { answers: BufReader::new(process.stdout.take().unwrap()), process };
        caller.time(1);
        caller
    }

    fn time(&mut self, calls: u32) -> f64 {
        writeln!(self.process.stdin.as_ref().unwrap(), "{calls}").unwrap();
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        line.trim().parse().unwrap()
    }
}

/// The fastest of many short bursts, taken in turns. Whatever else the machine does only ever adds time.
fn time_each<const N: usize>(callers: &mut [Caller; N], bursts: usize) -> [f64; N] {
    let mut fastest = [f64::MAX; N];
    for index in (0..N).cycle().take(N * bursts) {
        fastest[index] = fastest[index].min(callers[index].time(1000));
    }
    fastest
}

impl Drop for Caller {
    fn drop(&mut self) {
        let _ = self.process.wait();
    }
}

fn while_watched<T>(job: &Job, measure: impl FnOnce() -> T) -> T {
    watch(&job.node, &job.name, &job.cgroup.make(JOB), "10m");
    let result = measure();
    unwatch(&job.node, &job.name);
    wait_until("the probes to detach", || job.node.attachments() == 0);
    result
}

/// Watches the silent job too. Its `--count` leaves out output, or the times that its callers print would be progress.
fn while_both_watched<T>(job: &Job, measure: impl FnOnce() -> T) -> T {
    job.node
        .cli(&["watch", "silent", "--cgroup", job.cgroup.make(SILENT_JOB).to_str().unwrap(), "--count", "write,read"])
        .ok();
    while_watched_beside(job, || {
        let stamp = || job.node.status("silent")["last_io"].take();
        (measure(), assert!(stamp().is_null(), "the silent job made progress: {}", stamp())).0
    })
}

fn with_empty_program<T>(measure: impl FnOnce() -> T) -> T {
    let _attached = Programs::attach_empty().unwrap();
    measure()
}

/// bpftrace needs tracefs, which is mounted for it alone.
fn with_bpftrace<T>(measure: impl FnOnce() -> T) -> T {
    let script = "mount -t tmpfs none /sys/kernel/debug && mkdir /sys/kernel/debug/tracing && mount -t tracefs none /sys/kernel/debug/tracing && exec bpftrace -B none -e \"$0\"";
    let program = format!("{BPFTRACE} interval:ms:100 {{ if (!@said) {{ printf(\"attached\\n\"); @said = 1; }} }}");
    let mut bpftrace = Running::start(Command::new("unshare").args(["--mount", "sh", "-c", script, &program]));
    wait_until("bpftrace", || {
        assert!(!bpftrace.has_ended(), "bpftrace does not run here");
        bpftrace.stdout().contains("attached")
    });
    measure()
}

pub fn added_time() {
    let job = Job::on(&syscall_node("rest = false"));
    let mut callers = CASES.map(|(_, below, call)| Caller::start(&job, below, call));
    let mut measure = || time_each(&mut callers, 15);
    let crowd: Vec<_> =
        (1..1000).map(|index| (index.to_string(), job.cgroup.make(&format!("crowd/{index}")))).collect();
    let mut pass = || {
        let (none, empty) = (measure(), with_empty_program(&mut measure));
        let (alone, crowded) = while_both_watched(&job, || {
            let alone = measure();
            crowd.iter().for_each(|(name, cgroup)| watch(&job.node, name, cgroup, "10m"));
            let crowded = measure();
            crowd.iter().for_each(|(name, _)| unwatch(&job.node, name));
            (alone, crowded)
        });
        [none, empty, alone, crowded, with_bpftrace(&mut measure)]
    };
    let passes: Vec<Times> = (0..ROUNDS * PASSES).map(|_| pass()).collect();
    let best = |round: usize, way: usize, case: usize| {
        passes.iter().skip(round).step_by(ROUNDS).map(|pass| pass[way][case]).fold(f64::MAX, f64::min)
    };
    let rounds: Vec<Times> = (0..ROUNDS).map(|round| from_fn(|way| from_fn(|case| best(round, way, case)))).collect();

    let each = |value: &dyn Fn(&Times) -> f64| rounds.iter().map(value).collect::<Vec<_>>();
    let added = |round: &Times, way: usize, case: usize| round[way][case] - round[0][case];
    println!("nanoseconds for one call, as median [quartiles] of {ROUNDS} rounds");
    let rows = CASES.iter().enumerate().map(|(case, (name, ..))| (*name, 2, case)).chain([("write, 1,000 jobs", 3, 0)]);
    for (name, way, case) in rows {
        println!(
            "{name:20} bare {}, empty program adds {}, iostall adds {}: {} x (target {})",
            spread(&each(&|round| round[0][case]), 0),
            spread(&each(&|round| added(round, 1, case)), 0),
            spread(&each(&|round| added(round, way, case)), 0),
            spread(&each(&|round| added(round, way, case) / added(round, 1, case)), 2),
            if name == "write" { 1.3 } else { 1.5 }
        );
    }
    let of_bpftrace = spread(&each(&|round| added(round, 2, 0) / added(round, 4, 0)), 2);
    println!(
        "{:20} bpftrace adds {}; iostall adds {of_bpftrace} x that (target 0.55)",
        "write",
        spread(&each(&|round| added(round, 4, 0)), 0)
    );
}

pub fn resting() {
    let job = Job::on(&syscall_node(""));
    let mut writer = Caller::start(&job, JOB, "write");
    let silent = job.cgroup.make("silent");
    job.start_in("silent", "exec sleep 1000");
    let attached = || job.node.metric("iostall_hooks_attached_seconds_total").unwrap();
    // Returns the mean time of a write, and the share of the time for which the probes were attached.
    let mut write_for = |length: Duration| {
        let (start, before, mut times) = (Instant::now(), attached(), Vec::new());
        while start.elapsed() < length {
            times.push(writer.time(20_000));
        }
        (times.iter().sum::<f64>() / times.len() as f64, (attached() - before) / start.elapsed().as_secs_f64())
    };

    let mut costs = Vec::new();
    for _ in 0..ROUNDS {
        let bare = write_for(Duration::from_millis(200)).0;
        watch(&job.node, "silent", &silent, "10m");
        costs.push(100.0 * (while_watched_beside(&job, || write_for(Duration::from_millis(200))).0 / bare - 1.0));
    }
    let direct = [(); ROUNDS].map(|()| {
        let bare = write_for(Duration::from_secs(1)).0;
        let watched = while_watched(&job, || [1500, 1000].map(|ms| write_for(Duration::from_millis(ms)))[1].0);
        100.0 * (watched / bare - 1.0)
    });
    let share = while_watched(&job, || [2, 31].map(|seconds| write_for(Duration::from_secs(seconds)))[1].1);
    println!(
        "beside a silent job, which keeps the hooks attached, a loop of 1-byte writes is slower by {} %",
        spread(&costs, 1)
    );
    println!("alone, the hooks are attached for {:.2} % of the time (target 1.5)", 100.0 * share);
    println!(
        "slowdown as cost x share: {:.3} % (target 0.3); measured directly: {} %",
        quantile(&costs, 0.5) * share,
        spread(&direct, 1)
    );
}

/// Like `while_watched`, but also unwatches the job `silent`, so that the probes can detach.
fn while_watched_beside<T>(job: &Job, measure: impl FnOnce() -> T) -> T {
    while_watched(job, || (measure(), unwatch(&job.node, "silent")).0)
}

pub fn fio() {
    let job = Job::on(&syscall_node("rest = false"));
    let flags =
        "--name=f --size=64m --bs=4k --rw=randwrite --ioengine=psync --invalidate=0 --time_based --runtime=1 --minimal";
    let iops = || {
        finish(job.command(JOB, "fio").args(flags.split(' '))).ok().split(';').nth(48).unwrap().parse::<f64>().unwrap()
    };
    iops();
    let slowdowns = [(); 21].map(|()| 100.0 * (iops() / while_watched(&job, iops) - 1.0));
    println!(
        "4 KiB random writes to the page cache, with the hooks attached, are slower by {} %",
        spread(&slowdowns, 1)
    );
}

/// Runs in a guest whose clock advances one nanosecond for each instruction.
pub fn instructions() {
    println!("instructions added to one call, in an emulated guest");
    for backend in ["syscall", "vfs"] {
        let job = Job::on(&Node::down("rest = false"));
        job.node.start(&["--backend", backend]);
        let mut callers = CASES.map(|(_, below, call)| Caller::start(&job, below, call));
        let mut measure = || time_each(&mut callers, 10);
        let (bare, empty, watched) =
            (measure(), with_empty_program(&mut measure), while_both_watched(&job, &mut measure));
        for (case, (name, ..)) in CASES.iter().enumerate() {
            let (bare, empty, watched) = (bare[case], empty[case] - bare[case], watched[case] - bare[case]);
            println!("{name:20} bare {bare:.0}, empty sys_exit program adds {empty:.0}, {backend} adds {watched:.0}");
        }
    }
}
