//! What real jobs pay. That is far below the noise, so it is added up: calls times cost per call, and the daemon's time.

use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use iostall::bench::Backend;
use iostall_tests::*;

use crate::calls::cost_of_hook;
use crate::runs::Runs;
use crate::{cpu_time, node_with, unwatch, watch};

/// Each script creates `ready` once it is in its stride, and never ends.
const JOBS: [(&str, &str); 4] = [
    ("PyTorch data loader", "exec /usr/bin/python3 loader.py"),
    ("MPI solver", "exec mpirun --allow-run-as-root --oversubscribe --mca btl self,vader -n 2 ./solver"),
    ("compile", "touch ready; while gcc -O2 -c event_loop.c many_threads.c printer.c; do :; done"),
    ("fio, 4 KiB writes", FIO),
];
const FIO: &str = "f='fio --name=f --size=64m --bs=4k --rw=randwrite --ioengine=psync --invalidate=0'
    $f && touch ready && exec $f --time_based --runtime=1000";
const FIXTURES: [&str; 4] = ["loader.py", "event_loop.c", "many_threads.c", "printer.c"];

/// `BPF_PROG_TYPE_TRACING`: the back end's own programs. Those that both back ends share are raw tracepoints.
const BACK_END: u32 = 26;

pub fn with_syscall() {
    measure(Backend::Syscall, Duration::from_secs(12));
}

/// Runs in a guest whose clock advances one nanosecond for each instruction.
pub fn with_vfs() {
    println!("instructions that vfs adds to real jobs, in an emulated guest");
    measure(Backend::Vfs, Duration::from_secs(3));
}

/// What an empty program adds to a call, and how much of that the kernel's own timing of it shows.
#[derive(Clone, Copy)]
struct EmptyHook {
    nanoseconds: f64,
    timed: f64,
}

fn measure(backend: Backend, length: Duration) {
    let node = node_with(backend, "linger = 0");
    let silent = Job::on(&node);
    let (nanoseconds, timed) = cost_of_hook(&silent, backend);
    let hook = EmptyHook { nanoseconds, timed };
    silent.start("exec sleep 10000");
    println!(
        "over whole rests, with detaching and attaching, the daemon takes {:.3} % of a core",
        cost_of_rests(&node)
    );
    for (name, script) in JOBS {
        let job = Job::on(&node);
        FIXTURES.iter().for_each(|name| job.dir.copy(name));
        if script.contains("solver") {
            job.dir.compile("mpicc", "solver.c", "solver", &["-O2"]);
        }
        wait(job.start(script), &|| job.dir.has("ready"));
        watch(&node, &silent.name, &silent.cgroup.path, "10m");
        watch(&node, &job.name, &job.cgroup.path, "10m");
        sleep(length / 4);
        let (attached, floor) = cost(&job, hook, length);
        unwatch(&node, &silent.name);
        wait_for_rest(&job);
        let (resting, _) = cost(&job, hook, length);
        unwatch(&node, &job.name);
        println!(
            "{name:20} attached {attached:.3} %, or {floor:.3} % with empty programs; resting {resting:.3} % (target 0.1)"
        );
    }
}

/// No time limit will do, since a guest's clock jumps ahead while it waits for the host's files.
fn wait(job: &Job, holds: &dyn Fn() -> bool) {
    while !holds() {
        sleep(Duration::from_millis(500));
        job.assert_alive();
    }
}

fn wait_for_rest(job: &Job) {
    wait(job, &|| job.node.metric("iostall_hooks_attached") == Some(0.0));
    // The metric falls as the detaching begins, and each hook takes a while.
    wait(job, &|| {
        let before = job.node.attachments();
        sleep(Duration::from_secs(3));
        job.node.attachments() == before
    });
}

/// In percent of a core.
fn cost_of_rests(node: &Arc<Node>) -> f64 {
    const TWO_RESTS: Duration = Duration::from_mins(2);
    let job = Job::on(node);
    watch(node, &job.name, &job.start("exec workload beat 10 1000000").cgroup.path, "10m");
    wait(&job, &|| node.metric("iostall_hooks_attached") == Some(1.0));
    wait_for_rest(&job);
    let before = cpu_time(node.pid());
    sleep(TWO_RESTS);
    let used = cpu_time(node.pid()) - before;
    unwatch(node, &job.name);
    100.0 * used.div_duration_f64(TWO_RESTS)
}

/// What iostall adds to the job's processor time in percent, and what empty programs would in the back end's place.
fn cost(job: &Job, hook: EmptyHook, length: Duration) -> (f64, f64) {
    let (_statistics, pid) = (Runs::count(), job.node.pid());
    let runs = || [true, false].map(|own| Runs::of(pid, |kind| (kind == BACK_END) == own));
    let (runs_before, job_before, daemon_before) = (runs(), job.cgroup.cpu_time(), cpu_time(pid));
    sleep(length);
    let (used, daemon) = (job.cgroup.cpu_time() - job_before, cpu_time(pid) - daemon_before);
    let [own, shared] = runs();
    let (own, shared) = (own - runs_before[0], shared - runs_before[1]);
    job.assert_alive();

    let count = own.count + shared.count;
    let added = own.nanoseconds + shared.nanoseconds + count * (hook.nanoseconds - hook.timed);
    // Without what the hooks and their timing have added to it.
    let bare = used.as_nanos() as f64 - added - count * 2.0 * hook.timed;
    (100.0 * (added + daemon.as_nanos() as f64) / bare, 100.0 * own.count * hook.nanoseconds / bare)
}
