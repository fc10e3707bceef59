//! What watching adds to a system call. Each round measures every way of watching, and ratios are taken within it.

use std::array::from_fn;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use iostall::bench::{Backend, Programs};
use iostall_tests::*;

use crate::runs::Runs;
use crate::{ALWAYS_ATTACHED, node_with, quantile, spread, syscall_node, unwatch, watch};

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

/// Watches the job and the silent one. That one's `--count` leaves out output, or the times that its callers print would be progress.
fn while_both_watched<T>(job: &Job, measure: impl FnOnce() -> T) -> T {
    job.node
        .cli(&["watch", "silent", "--cgroup", job.cgroup.make(SILENT_JOB).to_str().unwrap(), "--count", "write,read"])
        .ok();
    watch(&job.node, &job.name, &job.cgroup.make(JOB), "10m");
    let (result, stamp) = (measure(), job.node.status("silent")["last_io"].take());
    assert!(stamp.is_null(), "the silent job made progress: {stamp}");
    [&job.name, "silent"].iter().for_each(|name| unwatch(&job.node, name));
    wait_until("the probes to detach", || job.node.attachments() == 0);
    result
}

fn with_empty_program<T>(backend: Backend, measure: impl FnOnce() -> T) -> T {
    let _attached = Programs::attach_empty(backend).unwrap();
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
    let job = Job::on(&syscall_node(ALWAYS_ATTACHED));
    let mut callers = CASES.map(|(_, below, call)| Caller::start(&job, below, call));
    let mut measure = || time_each(&mut callers, 15);
    let crowd: Vec<_> =
        (1..1000).map(|index| (index.to_string(), job.cgroup.make(&format!("crowd/{index}")))).collect();
    let mut pass = || {
        let (none, empty) = (measure(), with_empty_program(Backend::Syscall, &mut measure));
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

/// What an empty program adds to a write, in nanoseconds, and the time that the kernel's statistics give to it.
pub fn cost_of_hook(job: &Job, backend: Backend) -> (f64, f64) {
    let mut writer = [Caller::start(job, "calibration", "write")];
    let mut round = || {
        let [bare] = time_each(&mut writer, 15);
        with_empty_program(backend, || {
            let [hooked] = time_each(&mut writer, 15);
            let _statistics = Runs::count();
            time_each(&mut writer, 15);
            let runs = Runs::of(std::process::id(), |_| true);
            (hooked - bare, runs.nanoseconds / runs.count)
        })
    };
    let (added, timed): (Vec<f64>, Vec<f64>) = (0..5).map(|_| round()).unzip();
    (quantile(&added, 0.5), quantile(&timed, 0.5))
}

/// Runs in a guest whose clock advances one nanosecond for each instruction.
pub fn instructions() {
    println!("instructions added to one call, in an emulated guest");
    for backend in [Backend::Syscall, Backend::Vfs] {
        let job = Job::on(&node_with(backend, ALWAYS_ATTACHED));
        let mut callers = CASES.map(|(_, below, call)| Caller::start(&job, below, call));
        let mut measure = || time_each(&mut callers, 10);
        let (bare, empty, watched) =
            (measure(), with_empty_program(backend, &mut measure), while_both_watched(&job, &mut measure));
        for (case, (name, ..)) in CASES.iter().enumerate() {
            let (bare, empty, watched) = (bare[case], empty[case] - bare[case], watched[case] - bare[case]);
            println!("{name:20} bare {bare:.0}, an empty program adds {empty:.0}, {backend} adds {watched:.0}");
        }
    }
}
