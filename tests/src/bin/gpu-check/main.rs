//! `cargo xtask gpu-check`: runs four loads on a real NVIDIA GPU, says what iostall makes of each, and saves what NVML said.

mod cuda;
mod trace;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use iostall_tests::{Job, Node, Running, seconds, wait_until};
use trace::Trace;

const TIMEOUT: Duration = Duration::from_secs(20);
const TIMEOUTS_WATCHED: u32 = 3;
const BURST: Duration = Duration::from_millis(300);
const TIME_BETWEEN_READINGS: Duration = Duration::from_secs(2);

#[derive(Parser)]
#[command(bin_name = "cargo xtask gpu-check")]
struct Options {
    /// Save the traces in this folder
    #[arg(long, value_name = "DIR", default_value = ".")]
    traces: PathBuf,
    /// Be the job
    #[arg(long, hide = true)]
    load: Option<Load>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Load {
    Idle,
    Working,
    Bursting,
    Waiting,
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    if let Some(load) = options.load {
        return be_the_job(load).map(|()| ExitCode::FAILURE);
    }
    let node = Node::down("");
    let _daemon = Running::start(node.daemon_command().envs(inherited()));
    wait_until("the daemon", || node.try_ask(&serde_json::json!({"request": "metrics"})).is_ok());
    let mut are_all_right = true;
    for &load in Load::value_variants() {
        are_all_right &= check(load, &node, &options.traces)?;
    }
    println!("the traces are in {}", options.traces.display());
    Ok(if are_all_right { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The harness gives its programs few variables, and NVIDIA's libraries may need theirs.
fn inherited() -> impl Iterator<Item = (OsString, OsString)> {
    std::env::vars_os().filter(|(name, _)| name != "PATH" && name != "IOSTALL_SOCKET")
}

/// Returns whether the job lived or died as it should.
fn check(load: Load, node: &Arc<Node>, traces: &Path) -> Result<bool> {
    let (name, job) = (load.to_possible_value().expect("none is hidden").get_name().to_owned(), Job::on(node));
    let mut command = job.command("", &std::env::current_exe()?.to_string_lossy());
    let mut running = Running::start(command.envs(inherited()).args(["--load", &name]));
    wait_until("the GPU", || running.has_ended() || !running.stdout().is_empty());
    ensure!(!running.has_ended(), "{}", running.stderr().trim());

    job.watch(&["-t", &seconds(TIMEOUT)]);
    let (start, mut trace) = (Instant::now(), Trace::of(running.pid()));
    while start.elapsed() < TIMEOUT * TIMEOUTS_WATCHED && !running.has_ended() {
        trace.add(&iostall_tests::finish(node.command("iostall").envs(inherited()).args(["helper", "gpus"])).ok())?;
        sleep(TIME_BETWEEN_READINGS);
    }
    trace.save(&traces.join(&name))?;

    let was_killed = !job.events("killing").is_empty();
    let is_right = was_killed == matches!(load, Load::Idle | Load::Waiting) && was_killed == running.has_ended();
    println!(
        "{name}: {}, which is {}",
        if was_killed { "killed" } else { "spared" },
        if is_right { "right" } else { "WRONG" }
    );
    println!("  {}", job.report()["message"].as_str().unwrap_or("no verdict"));
    Ok(is_right)
}

fn be_the_job(load: Load) -> Result<()> {
    let gpu = cuda::Gpu::open()?;
    // By this thread iostall knows PyTorch's NCCL to be live. Every load has it, as in a training run.
    std::thread::Builder::new().name("pt_nccl_heartbt".into()).spawn(|| sleep(Duration::MAX))?;
    println!("ready");
    loop {
        match load {
            Load::Idle => sleep(TIMEOUT),
            Load::Working => gpu.sweep_memory()?,
            Load::Waiting => gpu.wait_for_ever()?,
            Load::Bursting => {
                let start = Instant::now();
                while start.elapsed() < BURST {
                    gpu.sweep_memory()?;
                }
                sleep(TIMEOUT / 2);
            }
        }
    }
}
