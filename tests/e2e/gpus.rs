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

/// A job that holds this device, and has the thread by which PyTorch watches NCCL.
fn asleep_in_collective(device: &str) -> String {
    let program = "import _thread, ctypes, time
def heartbeat(): ctypes.CDLL(None).prctl(15, b'pt_nccl_heartbt'); open('pid', 'w').write('1\\n'); time.sleep(1000)
_thread.start_new_thread(heartbeat, ()); time.sleep(1000)";
    format!("exec 3< /dev/{device}; exec python3 -c \"{program}\"")
}

/// Builds the program `solver`, with NCCL's proxy thread.
fn solver(flags: &[&str]) -> Scratch {
    let programs = Scratch::default();
    programs.compile("gcc", "collective.c", "libcuda.so.1", &["-DDRIVER", "-shared", "-fPIC"]);
    let linking = ["-pthread", "-L.", "-l:libcuda.so.1", "-Wl,-rpath,$ORIGIN"];
    programs.compile("gcc", "collective.c", "solver", &[flags, &linking].concat());
    programs
}

fn in_collective(device: &str, programs: &Scratch, argument: &str) -> String {
    format!("exec 3< /dev/{device}; echo $$ > pid; exec nice {} {argument}", programs.join("solver").display())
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
    // Opening a file can map more of Python's code, which as a read would begin the measurement anew.
    gpu.job.watch(&["-t", &seconds(span(15.0)), "--count", "stdout"]);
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
fn use_without_memory_traffic_is_unknown_without_a_live_collective() {
    GpuJob::start("waiting").is_only_reported_as("unknown");
}

#[test]
fn a_hung_collective_is_killed_with_either_clock() {
    for driver in [USUAL_DRIVER, "unix 72"] {
        let gpu = GpuJob::start_with(driver, "waiting", &asleep_in_collective("nvidia0"));
        assert_eq!(gpu.watch(timeout()).is_killed()["activity"], "spinning");
    }
}

#[test]
fn light_work_and_hot_work_without_memory_traffic_are_no_hung_collective() {
    let gpu = GpuJob::start_with(USUAL_DRIVER, "replay", &asleep_in_collective("nvidia0"));
    let replay = |trace: &str| gpu.job.node.dir.write("trace", trace);
    replay("3 0 80000\n0 0 70000\n");
    gpu.is_only_reported_as("unknown");
    for trace in ["100 0 140000\n40 0 140000\n", "100 0 500000\n", "100 0 140000\n100 1 140000\n"] {
        replay(trace);
        wait_timeouts(3.0);
        gpu.job.assert_alive();
    }
    replay("100 0 140000\n");
    gpu.job.is_killed();
}

#[test]
fn the_hosts_side_of_a_hung_collective_is_no_work_and_its_twin_computes() {
    let _turn = crate::who_hung::take_turn();
    for (flags, argument) in
        [(&["-O2"][..], "waits"), (&["-O2", "-s", "-DNAMED"], "waits"), (&["-O2", "-DNAMED"], "computes")]
    {
        let programs = solver(flags);
        let script = in_collective("nvidia0", &programs, argument);
        let gpu = GpuJob::start_with(USUAL_DRIVER, "waiting", &script);
        match argument {
            "waits" => assert_eq!(gpu.watch(span(4.0)).is_killed()["activity"], "spinning", "{flags:?}"),
            _ => gpu.is_only_reported_as("computing"),
        }
    }
}

#[test]
fn without_counters_of_arithmetic_a_busy_gpu_is_hung_only_while_the_proxy_polls() {
    let (_turn, driver) = (crate::who_hung::take_turn(), "unix 72 ampere");
    let gpu = GpuJob::start_with(driver, "waiting", &asleep_in_collective("nvidia0"));
    gpu.is_only_reported_as("unknown");
    assert_has(&gpu.job.report().to_string(), "no counters");

    let programs = solver(&["-O2"]);
    let gpu = GpuJob::start_with(driver, "waiting", &in_collective("nvidia0", &programs, "waits"));
    assert_eq!(gpu.watch(span(4.0)).is_killed()["activity"], "spinning");
}

#[test]
fn a_job_whose_gpu_has_fallen_off_the_bus_is_killed() {
    GpuJob::start("lost").watch(timeout()).is_killed();
}

#[test]
fn an_amd_gpu_is_judged_by_sysfs() {
    let node = Node::down("");
    let set = |name: &str, percent: &str| {
        // A reader must never find the file empty.
        let new = node.dir.write("drm/renderD128/device/new", percent);
        fs::rename(new, node.dir.join(&format!("drm/renderD128/device/{name}_busy_percent"))).unwrap();
    };
    let mut command = node.command("unshare");
    let script = "mount -t tmpfs none /sys/class && mkdir /sys/class/drm && mount --bind drm /sys/class/drm && exec iostall \"$@\"";
    set("gpu", "100");
    let _daemon =
        Running::start(command.args(["--mount", "sh", "-c", script, "sh"]).args(node.daemon_command().get_args()));
    wait_until("the daemon", || node.try_ask(&json!({"request": "metrics"})).is_ok());
    let (_turn, programs, device) = (crate::who_hung::take_turn(), solver(&["-O2"]), "dri/renderD128");
    for (script, use_at_the_end, activity) in
        [(in_collective(device, &programs, "waits"), "100", "spinning"), (asleep_in_collective(device), "0", "asleep")]
    {
        set("mem", "30");
        let job = Job::on(&node);
        job.dir.write("dev/kfd", "");
        start_with_device(&job, device, &format!("exec 4< /dev/kfd; {script}"));
        assert_eq!(job.watch(&["-t", &seconds(span(4.0))]).is_only_reported()["activity"], "computing");
        set("gpu", use_at_the_end);
        set("mem", "0");
        assert_eq!(job.is_killed()["activity"], activity);
    }
}

#[test]
fn a_gpu_that_cannot_be_read_is_unknown() {
    for state in ["failing", "hanging", "crashing", "mig"] {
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
