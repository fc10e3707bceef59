//! `cargo xtask score`: installs the programs that the chosen jobs run, and starts the scorer.

use std::process::Command;

use anyhow::Result;

use crate::programs::Built;
use crate::shell::{Run, as_root, target_dir};
use crate::vm::Processor;
use crate::{frameworks, packages};

const ALWAYS_NEEDED: [&str; 2] = ["iproute2", "python3"];

pub fn run(flags: &[String]) -> Result<()> {
    let scorer = Built::for_tests(Processor::X86, None)?.dir.join("score");
    if flags.iter().any(|flag| flag == "--help" || flag == "-h") {
        return Command::new(scorer).args(flags).run();
    }
    let needs = Command::new(&scorer).arg("--needs").args(flags).read()?;
    let mut needs: Vec<&str> = needs.lines().chain(ALWAYS_NEEDED).collect();
    needs.sort_unstable();
    needs.dedup();
    packages::install(&needs)?;

    let logs = target_dir().join("score");
    std::fs::create_dir_all(&logs)?;
    eprintln!("each run's output and events go to {}", logs.display());
    let from_pypi = Command::new(&scorer).arg("--pypi").args(flags).read()?;
    let mut command = as_root(scorer);
    if !from_pypi.is_empty() {
        command.arg("--environment").arg(frameworks::install(from_pypi.lines())?);
    }
    command.arg("--logs").arg(logs).args(flags).run()
}
