//! Silent jobs that hold a fabric adapter, on a daemon that sees a `/sys/class` of the test's making.

use std::fs;
use std::time::{Duration, Instant};

use iostall_tests::*;
use serde_json::json;

use crate::gpus::start_with_device;

const SLEEPS: &str = "beat 0 0";

struct FabricJob {
    job: Job,
    _daemon: Running,
}

impl FabricJob {
    /// The job holds `device`, and is not watched yet.
    fn start(device: &str, workload: &str) -> Self {
        let node = Node::down("");
        node.dir.write("class/infiniband_verbs/uverbs0/ibdev", "mlx5_0\n");
        let mut command = node.command("unshare");
        command.args(["--mount", "sh", "-c", "mount -n --bind class /sys/class && exec iostall \"$@\"", "sh"]);
        let daemon = Running::start(command.args(node.daemon_command().get_args()));
        wait_until("the daemon", || node.try_ask(&json!({"request": "metrics"})).is_ok());
        let job = Job::on(&node);
        start_with_device(&job, device, &format!("exec 3< /dev/{device}; echo $$ > pid; exec workload {workload}"));
        Self { job, _daemon: daemon }
    }

    /// By a rename, so that the daemon never reads half of it.
    fn set_counter(&self, file: &str, line: &str) {
        let dir = &self.job.node.dir;
        let path = dir.join("class").join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::rename(dir.write("counter", format!("{line}\n")), path).unwrap();
    }

    /// Moves the last of `counters` while `check` runs. `suffix` follows each one's number.
    fn with_traffic(&self, counters: &[String], suffix: &str, check: impl FnOnce() + Send) {
        for file in counters {
            self.set_counter(file, &format!("0{suffix}"));
        }
        std::thread::scope(|scope| {
            let check = scope.spawn(check);
            let start = Instant::now();
            while !check.is_finished() {
                self.set_counter(counters.last().unwrap(), &format!("{}{suffix}", start.elapsed().as_micros()));
                std::thread::sleep(Duration::from_millis(20));
            }
        });
    }

    #[track_caller]
    fn is_only_reported_because(&self, cause: &str) {
        let verdict = self.job.watch(&[]).is_only_reported();
        assert_eq!(verdict["activity"], "unknown", "{verdict}");
        assert_has(&self.job.report().to_string(), cause);
    }
}

fn lives_until_the_port_is_quiet(device: &str, counters: &[String], suffix: &str) {
    let fabric = FabricJob::start(device, SLEEPS);
    fabric.with_traffic(counters, suffix, || fabric.is_only_reported_because("fabric carries traffic"));
    assert_eq!(fabric.job.is_killed()["activity"], "asleep");
}

fn port_counters(adapter: &str) -> [String; 2] {
    ["xmit", "rcv"].map(|way| format!("infiniband/{adapter}/ports/1/counters/port_{way}_packets"))
}

#[test]
fn a_job_on_infiniband_without_listed_queue_pairs_lives_until_the_port_is_quiet() {
    lives_until_the_port_is_quiet("infiniband/uverbs0", &port_counters("mlx5_0"), "");
}

#[test]
fn a_job_on_omni_path_lives_until_the_port_is_quiet() {
    lives_until_the_port_is_quiet("hfi1_0", &port_counters("hfi1_0"), "");
}

#[test]
fn a_job_on_slingshot_lives_until_the_port_is_quiet() {
    let of_class =
        |class| ["sent", "recv"].map(|way| format!("cxi/cxi0/device/telemetry/hni_pkts_{way}_by_tc_{class}"));
    let counters: Vec<String> = (0..8).flat_map(of_class).collect();
    lives_until_the_port_is_quiet("cxi0", &counters, "@1700000000.25");
}

#[test]
fn a_job_on_an_adapter_without_counters_is_unknown() {
    FabricJob::start("cxi0", SLEEPS).is_only_reported_because("the traffic on /dev/cxi0 cannot be read");
}

/// An MPI rank spins whether its messages arrive or it is deadlocked.
#[test]
fn a_job_that_spins_lives_until_the_port_is_quiet() {
    let fabric = FabricJob::start("hfi1_0", "busy spin-lock");
    fabric.job.dir.wait_for("ready");
    fabric.with_traffic(&port_counters("hfi1_0"), "", || {
        fabric.job.watch(&[]).is_only_reported();
        wait_until("an unknown activity", || fabric.job.status()["activity"] == "unknown");
        fabric.job.lives_on();
    });
    assert_eq!(fabric.job.is_killed()["activity"], "spinning");
}
