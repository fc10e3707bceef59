//! `cargo xtask fuzz`.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::packages;
use crate::shell::{Run, cargo, target_dir, workspace};

const TARGETS: [&str; 6] = ["policy", "duration", "host-list", "io-watchdog", "line", "unwinder"];

#[derive(Debug, clap::Args)]
pub struct Options {
    /// How long to run each target
    #[arg(long, default_value_t = 10)]
    minutes: u64,
    #[arg(value_parser = TARGETS, default_values = TARGETS)]
    targets: Vec<String>,
}

pub fn run(options: &Options) -> Result<()> {
    packages::install(&["g++"])?;
    let mut build = cargo();
    build.args(["build", "--locked", "--package", "iostall-fuzz"]);
    build.env("RUSTC_WORKSPACE_WRAPPER", workspace().join("xtask/instrument")).run()?;
    // A later build for the tests puts a program without counters in its place.
    let program = target_dir().join("fuzz/fuzz");
    fs::create_dir_all(target_dir().join("fuzz"))?;
    fs::copy(target_dir().join("debug/fuzz"), &program)?;

    for target in &options.targets {
        let corpus = target_dir().join("fuzz").join(target);
        fs::create_dir_all(&corpus)?;
        let seeds = fs::read_to_string(workspace().join("fuzz/seeds.txt"))?;
        for (number, seed) in seeds.lines().filter_map(|line| line.strip_prefix(&format!("{target} "))).enumerate() {
            fs::write(corpus.join(format!("seed-{number}")), seed)?;
        }

        let end = Instant::now() + Duration::from_mins(options.minutes);
        while Instant::now() < end {
            let mut fuzzer = Command::new(&program);
            fuzzer.env("IOSTALL_FUZZ_TARGET", target).arg(&corpus).args(["-timeout=20", "-max_len=2048"]);
            fuzzer.arg(format!("-artifact_prefix={}-", corpus.display()));
            fuzzer.arg(format!("-max_total_time={}", end.saturating_duration_since(Instant::now()).as_secs() + 1));
            if target == "unwinder" {
                // The inspector is short-lived and never frees a file's bytes, so the fuzzer has to start afresh.
                fuzzer.arg("-runs=40000");
            }
            fuzzer.run().with_context(|| format!("the target {target} has found a fault"))?;
        }
    }
    Ok(())
}
