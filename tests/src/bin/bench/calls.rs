//! What watching adds to a system call. Each round measures every way of watching, and ratios are taken within it.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use iostall::bench::Programs;
use iostall_tests::*;

use crate::{quantile, spread, syscall_node, unwatch, watch};

const ROUNDS: usize = 11;
/// With the test's own cgroup, five levels.
const JOB: &str = "a/b/c/d";
const CASES: [(&str, &str, &str); 6] = [
    ("write", JOB, "write"),
    ("/proc read", JOB, "proc"),
    ("the same, 100 files", JOB, "proc_among_many"),
    ("write to /dev/null", JOB, "null"),
    ("sched_yield", JOB, "yield"),
    ("unwatched write", "other", "write"),
];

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
        Self { answers: BufReader::new(process.stdout.take().unwrap()), process }
    }

    fn time(&mut self, calls: u32) -> f64 {
        writeln!(self.process.stdin.as_ref().unwrap(), "{calls}").unwrap();
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        line.trim().parse().unwrap()
    }

    /// The median of short bursts, which passes over those that something interrupted.
    fn typical(&mut self, calls: u32) -> f64 {
        quantile(&[(); 9].map(|()| self.time(calls)), 0.5)
    }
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
    wait_until("the hooks to detach", || job.node.attachments() == 0);
    result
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
    let mut measure = || callers.each_mut().map(|caller| caller.typical(10_000));
    let crowd: Vec<_> =
        (1..1000).map(|index| (index.to_string(), job.cgroup.make(&format!("crowd/{index}")))).collect();
    let rounds: Vec<[[f64; CASES.len()]; 5]> = (0..ROUNDS)
        .map(|_| {
            let (none, empty) = (measure(), with_empty_program(&mut measure));
            let (alone, crowded) = while_watched(&job, || {
                let alone = measure();
                crowd.iter().for_each(|(name, cgroup)| watch(&job.node, name, cgroup, "10m"));
                let crowded = measure();
                crowd.iter().for_each(|(name, _)| unwatch(&job.node, name));
                (alone, crowded)
            });
            [none, empty, alone, crowded, with_bpftrace(&mut measure)]
        })
        .collect();

    let each = |value: &dyn Fn(&[[f64; CASES.len()]; 5]) -> f64| rounds.iter().map(value).collect::<Vec<_>>();
    let added = |round: &[[f64; CASES.len()]; 5], way: usize, case: usize| round[way][case] - round[0][case];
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
    // Returns the mean time of a write, and the share of the time for which the hooks were attached.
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
    let bare = write_for(Duration::from_secs(5)).0;
    let (watched, share) =
        while_watched(&job, || (write_for(Duration::from_secs(2)), write_for(Duration::from_secs(31))).1);
    let bare = bare.midpoint(write_for(Duration::from_secs(5)).0);
    println!(
        "beside a silent job, which keeps the hooks attached, a loop of 1-byte writes is slower by {} %",
        spread(&costs, 1)
    );
    println!("alone, the hooks are attached for {:.2} % of the time (target 1.5)", 100.0 * share);
    println!(
        "slowdown as cost x share: {:.3} % (target 0.3); measured directly: {:+.1} %",
        quantile(&costs, 0.5) * share,
        100.0 * (watched / bare - 1.0)
    );
}

/// For when the job `silent` is watched too.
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
    let slowdowns = [(); 7].map(|()| 100.0 * (iops() / while_watched(&job, iops) - 1.0));
    println!(
        "4 KiB random writes to the page cache, with the hooks attached, are slower by {} %",
        spread(&slowdowns, 1)
    );
}

/// In a guest whose clock counts instructions.
pub fn instructions() {
    println!("instructions added to one call, in an emulated guest");
    for backend in ["syscall", "vfs"] {
        let job = Job::on(&Node::down("rest = false"));
        job.node.start(&["--backend", backend]);
        let mut callers = CASES.map(|(_, below, call)| Caller::start(&job, below, call));
        let mut measure = || callers.each_mut().map(|caller| caller.typical(3000));
        let (bare, empty, watched) = (measure(), with_empty_program(&mut measure), while_watched(&job, &mut measure));
        for (case, (name, ..)) in CASES.iter().enumerate() {
            let (bare, empty, watched) = (bare[case], empty[case] - bare[case], watched[case] - bare[case]);
            println!("{name:20} bare {bare:.0}, empty sys_exit program adds {empty:.0}, {backend} adds {watched:.0}");
        }
    }
}
