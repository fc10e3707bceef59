//! `cargo xtask gpu-check`: runs the loads of `tests/gpu/loads.py` on a real NVIDIA GPU, says what iostall makes of each,
//! and saves what NVML said.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use iostall_tests::{Job, Node, Running, finish, free_port, seconds, wait_until};

const TIMEOUT: Duration = Duration::from_secs(12);
/// A job is watched for this long, so that it has the time to die after its verdict too.
const WATCHED: Duration = Duration::from_secs(21);
const TIME_BETWEEN_READINGS: Duration = Duration::from_millis(2500);
const READINGS: usize = 4;

const HEALTHY: [&str; 10] = [
    "heavy",
    "small-model",
    "long-bursts",
    "short-bursts",
    "graph-of-small-kernels",
    "copies",
    "one-thread-integrates",
    "one-thread-searches",
    "all-blocks-search",
    "working-collective",
];
/// The second sleeps for all but microseconds, so it has stalled by definition.
const STALLED: [&str; 5] =
    ["idle", "rare-small-kernels", "waiting-kernel", "hung-large-collective", "hung-small-collective"];

#[derive(Parser)]
#[command(bin_name = "cargo xtask gpu-check")]
struct Options {
    /// Save the recordings in this folder
    #[arg(long, value_name = "DIR", default_value = ".")]
    recordings: PathBuf,
    /// Only these
    loads: Vec<String>,
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    let node = Node::down("");
    let _daemon = Running::start(node.daemon_command().envs(inherited()));
    wait_until("the daemon", || node.try_ask(&serde_json::json!({"request": "metrics"})).is_ok());
    let mut are_all_right = true;
    for load in HEALTHY.into_iter().chain(STALLED) {
        if options.loads.is_empty() || options.loads.iter().any(|it| it == load) {
            are_all_right &= check(load, &node, &options.recordings)?;
        }
    }
    println!("the recordings are in {}", options.recordings.display());
    Ok(if are_all_right { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The harness gives its programs few variables, and NVIDIA's libraries may need theirs.
fn inherited() -> impl Iterator<Item = (OsString, OsString)> {
    std::env::vars_os().filter(|(name, _)| name != "IOSTALL_SOCKET" && name != "PATH")
}

/// Returns whether the job lived or died as it should.
fn check(load: &str, node: &Arc<Node>, recordings: &Path) -> Result<bool> {
    let job = Job::on(node);
    job.dir.write("loads.py", include_str!("../../gpu/loads.py"));
    let ranks = if load.ends_with("collective") { 2 } else { 1 };
    let script = format!("exec torchrun --nproc-per-node {ranks} --master-port {} loads.py {load}", free_port());
    let mut running = Running::start(job.command("", "sh").envs(std::env::vars_os()).args(["-c", &script]));
    wait_until("the GPU", || running.has_ended() || running.stdout().contains("ready"));
    ensure!(!running.has_ended(), "{}", running.stderr().trim());

    job.watch(&["-t", &seconds(TIMEOUT)]);
    let (start, mut recording) = (Instant::now(), String::new());
    for _ in 0..READINGS {
        sleep(TIME_BETWEEN_READINGS);
        recording += &finish(node.command("iostall").envs(inherited()).args(["helper", "gpus"])).ok();
    }
    std::fs::write(recordings.join(format!("{load}.jsonl")), recording)?;
    wait_until("the end", || running.has_ended() || start.elapsed() > WATCHED);

    let was_killed = !job.events("killing").is_empty();
    let is_right = was_killed == STALLED.contains(&load) && was_killed == running.has_ended();
    let (outcome, judgement) = (if was_killed { "killed" } else { "spared" }, if is_right { "right" } else { "WRONG" });
    println!("{load}: {outcome}, which is {judgement}");
    if !job.events("stalled").is_empty() {
        let report = node.cli(&["report", &job.name]).ok();
        println!("  {}", job.report()["message"].as_str().unwrap_or_default());
        std::fs::write(recordings.join(format!("{load}.txt")), report)?;
    }
    Ok(is_right)
}
