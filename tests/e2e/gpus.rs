//! Silent jobs that hold a GPU, with `fixtures/nvml.c` in place of NVIDIA's library.

use std::fs::{self, File};
use std::io::Write;
use std::thread::sleep;
use std::time::{Duration, Instant};

use iostall_tests::*;
use nix::sys::signal::Signal;
use nix::time::{ClockId, clock_gettime};
use serde_json::json;

/// The clock of the samples, and how many are kept. There are six in a second.
const USUAL_DRIVER: &str = "boot 72";
const HOLDS_GPU: &str = "exec 3< /dev/nvidia0; echo $$ > pid; exec workload beat 0 0";
const BURST_SECONDS: f64 = 0.4;

/// Runs a script that sees a `/dev` of its own, in which `device` is `/dev/null`. It must write the file `pid`.
pub fn start_with_device(job: &Job, device: &str, script: &str) {
    job.dir.write(&format!("dev/{device}"), "");
    job.dir.write("script", format!("mount -n --bind /dev/null dev/{device}\nmount -n --rbind dev /dev\n{script}"));
    job.start("exec unshare --mount sh -e script").dir.pid_in("pid");
}

struct GpuJob {
    job: Job,
    daemon: Running,
}

impl GpuJob {
    /// It is not watched yet.
    fn start(state: &str) -> Self {
        Self::start_with(USUAL_DRIVER, state, HOLDS_GPU)
    }

    fn start_with(driver: &str, state: &str, script: &str) -> Self {
        let node = Node::down("");
        node.dir.compile("gcc", "nvml.c", "libnvidia-ml.so.1", &["-shared", "-fPIC"]);
        node.dir.write("driver", driver);
        node.dir.write("states", format!("0 {state} 0\n"));
        let mut command = node.daemon_command();
        command.env("LD_LIBRARY_PATH", node.dir.path()).env("NVML_FOLDER", node.dir.path());
        let daemon = Running::start(&mut command);
        wait_until("the daemon", || node.try_ask(&json!({"request": "metrics"})).is_ok());
        let job = Job::on(&node);
        start_with_device(&job, "nvidia0", script);
        Self { job, daemon }
    }

    fn watch(&self, timeout: Duration) -> &Job {
        self.job.watch(&["-t", &seconds(timeout)])
    }

    fn change_state(&self, in_seconds: f64, state: &str, user: u32) {
        let since = Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME).unwrap()).as_secs_f64() + in_seconds;
        let mut states = File::options().append(true).open(self.job.node.dir.join("states")).unwrap();
        states.write_all(format!("{since} {state} {user}\n").as_bytes()).unwrap();
    }

    fn burst(&self) {
        self.change_state(0.0, "working", 0);
        self.change_state(BURST_SECONDS, "idle", 0);
        sleep(Duration::from_secs_f64(BURST_SECONDS));
    }

    fn nvml_starts(&self) -> usize {
        self.job.node.dir.read("starts").len()
    }

    #[track_caller]
    fn wait_for_activity(&self, activity: &str) {
        wait_until(activity, || {
            self.job.assert_alive();
            self.job.status()["activity"] == activity
        });
    }

    #[track_caller]
    fn is_only_reported_as(&self, activity: &str) {
        let verdict = self.watch(timeout()).is_only_reported();
        assert_eq!(verdict["activity"], activity, "{verdict}");
    }
}

#[test]
fn a_job_on_an_idle_gpu_is_killed() {
    GpuJob::start("idle").watch(timeout()).is_killed();
}

#[test]
fn memory_traffic_is_computing_and_is_in_the_report() {
    let gpu = GpuJob::start("working");
    gpu.is_only_reported_as("computing");
    let figures = json!([{"index": 0, "use_percent": 100, "memory_traffic_percent": 40, "power_watts": 412.5}]);
    assert_eq!(gpu.job.report()["gpus"], figures);
}

/// The driver keeps 6.5 s of samples, and a period lasts longer. So readings at the ends of periods leave gaps, and the
/// bursts are put where those would be.
fn rare_bursts_save_a_job_and_its_idle_twin_dies(clock: &str) {
    let limit = Duration::from_secs(50);
    let [bursty, idle] = [(); 2].map(|()| GpuJob::start_with(&format!("{clock} 39"), "idle", HOLDS_GPU));
    bursty.watch(limit);
    idle.watch(limit);
    let start = Instant::now();
    while start.elapsed() < limit {
        sleep(limit / 4);
        let starts = bursty.nvml_starts();
        wait_until("a reading", || {
            bursty.job.assert_alive();
            bursty.nvml_starts() > starts
        });
        sleep(Duration::from_millis(200));
        bursty.burst();
        bursty.wait_for_activity("computing");
    }
    bursty.job.wait_for_event("stalled");
    bursty.job.lives_on();
    assert_eq!(idle.job.is_killed()["activity"], "asleep");
}

#[test]
fn rare_bursts_are_seen_in_samples_with_the_time_since_boot() {
    rare_bursts_save_a_job_and_its_idle_twin_dies("boot");
}

#[test]
fn rare_bursts_are_seen_in_samples_with_unix_time() {
    rare_bursts_save_a_job_and_its_idle_twin_dies("unix");
}

#[test]
fn a_gap_in_the_samples_is_unknown() {
    let gpu = GpuJob::start_with("unix 2", "idle", HOLDS_GPU);
    assert_eq!(gpu.watch(span(10.0)).is_only_reported()["activity"], "unknown");
    assert_has(&gpu.job.report().to_string(), "gap in its samples");
    gpu.job.node.dir.write("driver", "unix 72");
    gpu.job.is_killed();
}

#[test]
fn without_a_buffer_of_samples_work_is_seen_and_idleness_is_unknown() {
    GpuJob::start_with("boot 0", "working", HOLDS_GPU).is_only_reported_as("computing");
    GpuJob::start_with("boot 0", "idle", HOLDS_GPU).is_only_reported_as("unknown");
}

#[test]
fn a_gpu_is_read_from_the_period_in_which_it_is_opened_to_that_in_which_it_is_closed() {
    let script = "exec python3 -c 'import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
with open(\"pid\", \"w\") as file: print(os.getpid(), file=file)
while True:
    signal.sigwait([signal.SIGUSR1])
    with open(\"/dev/nvidia0\"): signal.sigwait([signal.SIGUSR1])'";
    let gpu = GpuJob::start_with(USUAL_DRIVER, "idle", script);
    gpu.watch(span(15.0));
    gpu.wait_for_activity("asleep");
    assert_eq!(gpu.nvml_starts(), 0);

    gpu.job.cgroup.signal(Signal::SIGUSR1);
    gpu.wait_for_activity("unknown");
    gpu.wait_for_activity("asleep");

    gpu.burst();
    gpu.job.cgroup.signal(Signal::SIGUSR1);
    gpu.wait_for_activity("computing");
    gpu.wait_for_activity("asleep");
    let starts = gpu.nvml_starts();
    gpu.job.is_killed();
    assert_eq!(gpu.nvml_starts(), starts);
}

#[test]
fn use_without_memory_traffic_is_unknown() {
    GpuJob::start("waiting").is_only_reported_as("unknown");
}

#[test]
fn a_gpu_that_cannot_be_read_is_unknown() {
    for state in ["failing", "hanging", "crashing", "mig", "lost"] {
        println!("NVML's state: {state}");
        GpuJob::start(state).is_only_reported_as("unknown");
    }
}

#[test]
fn a_job_on_an_idle_gpu_dies_once_nvml_has_recovered_which_the_daemon_never_loads() {
    let gpu = GpuJob::start("hanging");
    gpu.is_only_reported_as("unknown");
    gpu.change_state(0.0, "idle", 0);
    gpu.job.is_killed();
    assert!(!fs::read_to_string(format!("/proc/{}/maps", gpu.daemon.pid())).unwrap().contains("libnvidia-ml"));
}

#[test]
fn work_on_a_shared_gpu_saves_only_the_job_that_does_it() {
    let worker = GpuJob::start("idle");
    let hung = Job::on(&worker.job.node);
    start_with_device(&hung, "nvidia0", HOLDS_GPU);
    worker.change_state(0.0, "working", worker.job.dir.pid_in("pid"));
    hung.watch(&[]);
    worker.is_only_reported_as("computing");
    hung.is_killed();
}
