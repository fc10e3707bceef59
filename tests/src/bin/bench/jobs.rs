//! What real jobs pay. That is far below the noise, so it is added up: calls times cost per call, and the daemon's time.

use std::thread::sleep;
use std::time::{Duration, Instant};

use iostall::bench::Backend;
use iostall_tests::*;

use crate::calls::cost_of_hook;
use crate::runs::Runs;
use crate::{ALWAYS_ATTACHED, cpu_time, node_with, syscall_node, unwatch, watch};

/// Each script creates `ready` once it is in its stride, and never ends. The last field says whether it mostly is silent.
const JOBS: [(&str, &str, bool); 4] = [
    ("PyTorch data loader", "exec /usr/bin/python3 loader.py", false),
    ("MPI solver", "exec mpirun --allow-run-as-root --oversubscribe --mca btl self,vader -n 2 ./solver", true),
    ("compile", "touch ready; while gcc -O2 -c event_loop.c many_threads.c printer.c; do :; done", false),
    ("fio, 4 KiB writes", FIO, false),
];
const FIO: &str = "f='fio --name=f --size=64m --bs=4k --rw=randwrite --ioengine=psync --invalidate=0'
    $f && touch ready && exec $f --time_based --runtime=1000";
const FIXTURES: [&str; 4] = ["loader.py", "event_loop.c", "many_threads.c", "printer.c"];

/// `BPF_PROG_TYPE_TRACING`: the back end's own programs. Those that both back ends share are raw tracepoints.
const BACK_END: u32 = 26;
const LOGGERS: u64 = 8;
/// Enough for three rests.
const RESTING_TIME: Duration = Duration::from_secs(175);

/// Percentages of a job's processor time.
struct Cost {
    /// The back end's hooks, and what empty programs would cost in their place.
    hooks: f64,
    floor: f64,
    /// The shared hooks and the daemon, which never rest.
    others: f64,
    calls_per_second: f64,
}

pub fn with_syscall() {
    let (busy, logging) = attached_shares();
    println!("sys_exit is attached for {:.2} % of the time in a busy job (target 1.5)", 100.0 * busy);
    println!("and for {:.1} % in one that logs every 20 to 30 s (target 25)", 100.0 * logging);
    for ((name, _, is_quiet), cost) in JOBS.into_iter().zip(costs(Backend::Syscall, Duration::from_secs(20))) {
        let alone = cost.others + cost.hooks * if is_quiet { logging } else { busy };
        println!("{name:20} alone {alone:.3} %; {}", cost.describe());
    }
}

/// Runs in a guest whose clock advances one nanosecond for each instruction.
pub fn with_vfs() {
    println!("instructions that vfs adds to real jobs, in an emulated guest");
    for ((name, ..), cost) in JOBS.into_iter().zip(costs(Backend::Vfs, Duration::from_secs(4))) {
        println!("{name:20} {}", cost.describe());
    }
}

impl Cost {
    fn describe(&self) -> String {
        let Self { hooks, floor, others, calls_per_second } = self;
        format!(
            "beside a silent job {:.3} % (target 0.3; 3 for fio): {calls_per_second:.0} calls a second take {hooks:.3} %, \
             or {floor:.3} % with empty programs",
            hooks + others
        )
    }
}

fn costs(backend: Backend, length: Duration) -> [Cost; JOBS.len()] {
    let node = node_with(backend, ALWAYS_ATTACHED);
    let silent = Job::on(&node);
    let (hook, timed_when_empty) = cost_of_hook(&silent, backend);
    watch(&node, &silent.name, &silent.start("exec sleep 10000").cgroup.path, "10m");
    JOBS.map(|(_, script, _)| {
        let job = Job::on(&node);
        FIXTURES.iter().for_each(|name| job.dir.copy(name));
        if script.contains("solver") {
            job.dir.compile("mpicc", "solver.c", "solver", &["-O2"]);
        }
        job.start(script);
        // No time limit will do, since the guest's clock jumps ahead while it waits for the host's files.
        while !job.dir.has("ready") {
            sleep(Duration::from_secs(1));
            job.assert_alive();
        }
        watch(&node, &job.name, &job.cgroup.path, "10m");
        sleep(length / 4);

        let _statistics = Runs::count();
        let runs = || [true, false].map(|own| Runs::of(node.pid(), |kind| (kind == BACK_END) == own));
        let (runs_before, job_before, daemon_before) = (runs(), cpu_time_of(&job.cgroup), cpu_time(node.pid()));
        sleep(length);
        let (used, daemon) = (cpu_time_of(&job.cgroup) - job_before, cpu_time(node.pid()) - daemon_before);
        let [own, shared] = runs();
        let (own, shared) = (own - runs_before[0], shared - runs_before[1]);
        job.assert_alive();
        unwatch(&node, &job.name);

        let added = |runs: Runs| runs.nanoseconds + runs.count * (hook - timed_when_empty);
        // Without what the hooks and their timing have added to it.
        let bare =
            used.as_nanos() as f64 - added(own) - added(shared) - (own.count + shared.count) * 2.0 * timed_when_empty;
        let percent = |nanoseconds: f64| 100.0 * nanoseconds / bare;
        Cost {
            hooks: percent(added(own)),
            floor: percent(own.count * hook),
            others: percent(added(shared) + daemon.as_nanos() as f64),
            calls_per_second: own.count * 1e9 / bare,
        }
    })
}

pub fn cpu_time_of(cgroup: &TestCgroup) -> Duration {
    let stat = std::fs::read_to_string(cgroup.path.join("cpu.stat")).unwrap();
    Duration::from_micros(stat.lines().find_map(|line| line.strip_prefix("usage_usec ")?.parse().ok()).unwrap())
}

/// The share of the time for which `sys_exit` is attached: with a busy job, and on average with one that logs now and then.
fn attached_shares() -> (f64, f64) {
    let logger = |seed| {
        format!("exec bash -c 'RANDOM={seed}; while echo step $((n++)); do sleep 2$((RANDOM % 10)).$RANDOM; done'")
    };
    let scripts = ["exec workload beat 10 1000000".to_owned()].into_iter().chain((0..LOGGERS).map(logger));
    let jobs: Vec<(Job, String)> = scripts.map(|script| (Job::on(&syscall_node("")), script)).collect();
    jobs.iter().for_each(|(job, script)| watch(&job.node, &job.name, &job.start(script).cgroup.path, "10m"));
    // From the start of one rest to the start of a later one, so that only whole turns count.
    let share = |(job, _): &(Job, String)| {
        let is_attached = || job.node.metric("iostall_hooks_attached") == Some(1.0);
        let attached = || job.node.metric("iostall_hooks_attached_seconds_total").unwrap();
        let wait_for_rest = || wait_until("a rest", || !is_attached());
        wait_for_rest();
        let (start, before) = (Instant::now(), attached());
        while start.elapsed() < RESTING_TIME {
            let seen = attached();
            wait_until("the end of the rest", || attached() > seen);
            wait_for_rest();
        }
        (attached() - before) / start.elapsed().as_secs_f64()
    };
    let shares = std::thread::scope(|scope| {
        let threads: Vec<_> = jobs.iter().map(|job| scope.spawn(|| share(job))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>()
    });
    (shares[0], shares[1..].iter().sum::<f64>() / LOGGERS as f64)
}
