//! The daemon's own costs: how late a verdict is, how long a prolog takes, and what many jobs take.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use iostall_tests::*;
use perf_event::events::Software;
use perf_event::{Builder, SampleFlag};

use crate::{cpu_time, quantile, spread, syscall_node, watch};

/// How many silent jobs, and for how many seconds to measure: up to their warning, at 80% of the timeout.
const SCALES: [(usize, u64); 2] = [(1000, 470), (10_000, 400)];

pub fn lateness() {
    lateness_with("without stacks", "stack-timeout = 0");
    lateness_with("with stacks", "");
    let late: Vec<f64> = (0..5).map(|round| lateness_beside_a_crowd(Duration::from_millis(100 * round))).collect();
    println!(
        "the same for one job, while 200 others hang at once: {} ms, most {:.0} (target 1000)",
        spread(&late, 0),
        quantile(&late, 1.0)
    );
}

/// In milliseconds. The job falls silent this long after the others.
fn lateness_beside_a_crowd(delay: Duration) -> f64 {
    let node = syscall_node("");
    let crowd = Job::on(&node).owned_by(ANN);
    let script = "while [ ! -e stop ]; do echo; sleep 0.2; done; exec sleep 1000";
    let names: Vec<String> = (0..200).map(|index| index.to_string()).collect();
    for name in &names {
        crowd.start_in(name, script);
        watch(&node, name, &crowd.cgroup.path.join(name), "5s");
    }
    let job = Job::on(&node).owned_by(BOB);
    watch(&node, &job.name, &job.cgroup.path, "5s");
    crowd.dir.write("stop", "");
    let output = job.command("", "workload").args(["beat", &delay.as_millis().to_string(), "1"]).output().unwrap();
    (time_since_last_beat(&output.stdout).unwrap().as_secs_f64() - 5.0) * 1000.0
}

fn lateness_with(what: &str, config: &str) {
    let node = syscall_node(config);
    let late_ms = |index: u64| {
        let job = Job::on(&node);
        watch(&node, &job.name, &job.cgroup.path, "2s");
        let output = job.command("", "workload").args(["beat", &(100 + 17 * index).to_string(), "3"]).output().unwrap();
        (time_since_last_beat(&output.stdout).unwrap().as_secs_f64() - 2.0) * 1000.0
    };
    let late: Vec<f64> = std::thread::scope(|scope| {
        let jobs: Vec<_> = (0..40).map(|index| scope.spawn(move || late_ms(index))).collect();
        jobs.into_iter().map(|job| job.join().unwrap()).collect()
    });
    let (least, most) = (quantile(&late, 0.0), quantile(&late, 1.0));
    println!(
        "from the last write plus the timeout to the death of 40 jobs, {what}: {} ms, least {least:.0}, most {most:.0} (target 0 to 100)",
        spread(&late, 0)
    );
}

pub fn prolog() {
    let node = syscall_node("");
    let time = |id: u32| {
        let mut hook = Command::new(built("iostall"));
        hook.args(["slurm", "prolog"])
            .env_clear()
            .env("IOSTALL_SOCKET", &node.socket)
            .env("SLURM_JOB_ID", id.to_string());
        hook.envs([("SLURM_JOB_UID", "1000"), ("SLURM_JOB_NUM_NODES", "1"), ("SLURM_JOB_COMMENT", "iostall")]);
        let start = Instant::now();
        assert!(hook.output().unwrap().stderr.is_empty());
        start.elapsed().as_secs_f64() * 1000.0
    };
    let times: Vec<f64> = (1..=100).map(time).collect();
    println!("100 prologs: {} ms, most {:.1} (target 10)", spread(&times, 1), quantile(&times, 1.0));
}

/// A job that computes in silence on one core, once its work is being measured.
pub fn sampling() {
    const PERIOD: Duration = Duration::from_secs(24);
    const INTERRUPTS_PER_PERIOD: f64 = 300.0;
    let job = Job::on(&syscall_node(""));
    job.start("exec workload busy compute").dir.wait_for("ready");
    job.watch(&["-t", &seconds(PERIOD * 5)]);
    std::thread::sleep(PERIOD * 2);
    let (job_before, daemon_before) = (job.cgroup.cpu_time(), cpu_time(job.node.pid()));
    std::thread::sleep(PERIOD * 2 - Duration::from_secs(2));
    let (used, daemon) = (job.cgroup.cpu_time() - job_before, cpu_time(job.node.pid()) - daemon_before);
    assert_eq!(job.status()["activity"], "computing");
    drop(job);
    let (daemon, interrupts) =
        (daemon.div_duration_f64(used), cost_of_interrupt() * INTERRUPTS_PER_PERIOD / PERIOD.as_secs_f64());
    println!(
        "a silent job on one core, with a 2 min timeout: {:.3} % of its time (target 0.1), of which the daemon takes {:.3} %",
        100.0 * (daemon + interrupts),
        100.0 * daemon
    );
}

/// The seconds that one sample of the instruction pointer takes from a thread, found by taking very many.
fn cost_of_interrupt() -> f64 {
    const SPACING: Duration = Duration::from_micros(100);
    let time_loop = || {
        let once = |_| {
            let start = Instant::now();
            (0..20_000_000u64).for_each(|index| _ = std::hint::black_box(index));
            start.elapsed().as_secs_f64()
        };
        (0..20).map(once).fold(f64::MAX, f64::min)
    };
    let bare = time_loop();
    let mut builder = Builder::new(Software::CPU_CLOCK);
    builder.include_kernel().enabled(true).sample_period(SPACING.as_nanos() as u64).sample(SampleFlag::IP);
    let _sampler = builder.build().and_then(|counter| counter.sampled(1 << 18)).unwrap();
    let sampled = time_loop();
    (sampled - bare) / sampled * SPACING.as_secs_f64()
}

pub fn scale() {
    for (count, seconds) in SCALES {
        let (job, mut sleepers) = (Job::on(&syscall_node("")), Vec::new());
        // Under its own name it is ignored, and less of it is read.
        let program = job.dir.join("solver");
        std::os::unix::fs::symlink("/bin/sleep", &program).unwrap();
        for index in 0..count {
            let name = index.to_string();
            let sleeper = Command::new(&program).arg("3600").stdin(Stdio::null()).spawn().unwrap();
            std::fs::write(job.cgroup.make(&name).join("cgroup.procs"), sleeper.id().to_string()).unwrap();
            sleepers.push(sleeper);
        }
        (0..count)
            .for_each(|index| watch(&job.node, &index.to_string(), &job.cgroup.path.join(index.to_string()), "10m"));
        std::thread::sleep(Duration::from_secs(3));
        let (pid, before) = (job.node.pid(), cpu_time(job.node.pid()));
        std::thread::sleep(Duration::from_secs(seconds));
        let share = 100.0 * (cpu_time(pid) - before).as_secs_f64() / seconds as f64;
        println!(
            "{count} silent jobs: {:.1} MiB resident, {share:.2} % of a core (target for 1000: 25 and 0.2)",
            resident_kib(pid) as f64 / 1024.0
        );
        job.cgroup.destroy();
        sleepers.iter_mut().for_each(|sleeper| _ = sleeper.wait());
    }
}
