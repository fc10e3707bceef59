//! How much of the time the hooks are attached, and whether their coming and going disturbs a job.

use std::hint::black_box;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use iostall_tests::*;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

use crate::{quantile, syscall_node, watch};

const LOGGERS: usize = 8;
/// Enough for three rests.
const RESTING_TIME: Duration = Duration::from_secs(175);

/// With this argument, the benchmark is the job whose noise is measured.
pub const FIXED_LOOPS: &str = "fixed-loops";
/// With a timeout of 50 s, a job has its report and then four rests in this time.
const LOOPING_TIME: Duration = Duration::from_secs(75);

pub fn attached_shares() {
    let logger = |seed| {
        format!("exec bash -c 'RANDOM={seed}; while echo step $((n++)); do sleep 2$((RANDOM % 10)).$RANDOM; done'")
    };
    let others = ["exec workload beat 10 1000000", "exec nice -19 workload busy compute"].map(String::from);
    let shares: Vec<f64> = scope(|scope| {
        let scripts = others.into_iter().chain((0..LOGGERS).map(logger));
        let threads: Vec<_> = scripts.map(|script| scope.spawn(move || attached_percent(&script))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    println!("the hooks are attached for {:.2} % of the time in a busy job", shares[0]);
    println!("for {:.2} % in one that computes in silence, after its report (target 5)", shares[1]);
    println!("for {:.1} % in one that logs every 20 to 30 s", shares[2..].iter().sum::<f64>() / LOGGERS as f64);
}

/// From the start of one rest to the start of a later one, so that only whole turns count.
fn attached_percent(script: &str) -> f64 {
    let job = Job::on(&syscall_node(""));
    watch(&job.node, &job.name, &job.start(script).cgroup.path, "10m");
    let attached = || job.node.metric("iostall_hooks_attached_seconds_total").unwrap();
    let wait_for_rest = || {
        while job.node.metric("iostall_hooks_attached") == Some(1.0) {
            sleep(Duration::from_millis(500));
        }
    };
    while script.ends_with("compute") && job.events("stalled").is_empty() {
        sleep(Duration::from_secs(5));
    }
    wait_for_rest();
    let (start, before) = (Instant::now(), attached());
    while start.elapsed() < RESTING_TIME {
        let seen = attached();
        wait_until("the end of the rest", || attached() > seen);
        wait_for_rest();
    }
    100.0 * (attached() - before) / start.elapsed().as_secs_f64()
}

pub fn noise() {
    let node = syscall_node("linger = 0");
    for is_watched in [false, true, false] {
        let job = Job::on(&node);
        if is_watched {
            watch(&node, &job.name, &job.cgroup.path, "50s");
        }
        let output = job.command("", &built("bench").to_string_lossy()).arg(FIXED_LOOPS).output().unwrap();
        let name = if is_watched { "watched" } else { "unwatched" };
        print!("{name}:\n{}", str::from_utf8(&output.stdout).unwrap());
        crate::unwatch(&node, &job.name);
    }
}

pub fn time_fixed_loops() {
    let time = |turns: u64| {
        let start = Instant::now();
        (0..turns).for_each(|turn| _ = black_box(turn));
        start.elapsed().as_secs_f64()
    };
    let turns = (1e3 / (0..20).map(|_| time(1_000_000)).fold(f64::MAX, f64::min)) as u64;
    let on_core = |core| {
        let mut only = CpuSet::new();
        only.set(core).and_then(|()| sched_setaffinity(Pid::from_raw(0), &only)).unwrap();
        let start = Instant::now();
        let times: Vec<f64> = std::iter::from_fn(|| (start.elapsed() < LOOPING_TIME).then(|| time(turns))).collect();
        // A virtual machine's own noise can hide the daemon's in the times, but not in the scheduler's counts.
        let counts = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap();
        let counts: Vec<f64> = counts.split_whitespace().map(|count| count.parse().unwrap()).collect();
        let (waited, preemptions, seconds) = (counts[1] / 1e9, counts[2], LOOPING_TIME.as_secs_f64());
        println!(
            "  core {core}: the slowest 0.1 % of 1 ms loops take {:.2} times the median; preempted {:.1} times a second, for {:.2} % of the time",
            quantile(&times, 0.999) / quantile(&times, 0.5),
            preemptions / seconds,
            100.0 * waited / seconds
        );
    };
    let cores = std::thread::available_parallelism().unwrap().get();
    scope(|scope| (0..cores).for_each(|core| _ = scope.spawn(move || on_core(core))));
}
