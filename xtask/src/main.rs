//! The project's tasks. Each installs what it needs.

mod archive;
mod cache;
mod checks;
mod dist;
mod ebpf;
mod frameworks;
mod fuzz;
mod packages;
mod programs;
mod real_work;
mod score;
mod shell;
mod toolchain;
mod vm;

use std::os::unix::process::CommandExt;

use anyhow::Result;
use clap::Parser;
use shell::{Run, as_root, target_dir, workspace};

const BENCH_PACKAGES: [&str; 7] = ["bpftrace", "fio", "gcc", "libopenmpi-dev", "openmpi-bin", "python3-torch", "time"];

#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build the daemon and start it, with sudo if needed
    Run {
        /// Flags for `iostall daemon`
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        flags: Vec<String>,
    },
    /// Show a healthy and a hung job side by side, and the verdict
    Demo,
    /// Run the unit tests, and the end-to-end tests that need no guest
    Test(checks::Options),
    /// Run the end-to-end tests in QEMU guests
    Vm(vm::Options),
    /// Check the format, and run the linters on every language
    Lint,
    /// Feed made-up input to the parsers
    Fuzz(fuzz::Options),
    /// Check that `cargo install --git` of the last commit gives a working program
    InstallCheck,
    /// Rebuild the checked-in eBPF object
    Ebpf {
        /// Only compare it with a fresh build
        #[arg(long)]
        check: bool,
    },
    /// Measure what watching costs
    Bench {
        /// Count instructions in a guest instead, where the parts are calls and jobs
        #[arg(long)]
        guest: bool,
        /// Only these parts: calls, jobs, rests, noise, sampling, verdicts, scale, prolog, peers, stacks, waits, commands, cluster
        parts: Vec<String>,
    },
    /// Run healthy and hung jobs at random under faults, and count the mistakes
    Soak {
        /// In a guest instead, with the back end vfs
        #[arg(long)]
        guest: bool,
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        flags: Vec<String>,
    },
    /// Run real programs, healthy and hung, and print which got the right verdict
    #[command(disable_help_flag = true)]
    Score {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        flags: Vec<String>,
    },
    /// Run other projects' test suites and examples for ten job-hours, and count the wrong kills
    #[command(disable_help_flag = true)]
    RealWork {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        flags: Vec<String>,
    },
    /// Run PyTorch on a real NVIDIA GPU, print what iostall makes of each load, and save what NVML said
    GpuCheck,
    /// Build the .deb and .rpm packages, the Python wheel, and the image for Kubernetes
    Dist,
    /// Build the SPANK plugin's packages for a Slurm release, such as 24.11
    Spank { release: String },
}

/// `cargo run` sets these for xtask. Build scripts watch them, so a plain `cargo` would build much of it again.
fn forget_cargos_variables() {
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|start| name.to_string_lossy().starts_with(start)) {
            // SAFETY: no other thread has been started.
            unsafe { std::env::remove_var(name) };
        }
    }
}

fn main() -> Result<()> {
    forget_cargos_variables();
    match Task::parse() {
        Task::Run { flags } => Err(as_root(programs::optimized()?).arg("daemon").args(flags).exec().into()),
        Task::Demo => as_root(workspace().join("xtask/demo")).arg(programs::optimized()?).run(),
        Task::Test(options) => checks::test(&options),
        Task::Vm(options) => vm::test(&options),
        Task::Lint => checks::lint(),
        Task::Fuzz(options) => fuzz::run(&options),
        Task::InstallCheck => checks::install_check(),
        Task::Ebpf { check: false } => ebpf::rebuild(),
        Task::Ebpf { check: true } => ebpf::check(),
        Task::Bench { guest: false, parts } => {
            packages::install(&BENCH_PACKAGES)?;
            as_root(programs::for_measuring()?.join("bench")).args(parts).run()
        }
        Task::Bench { guest: true, parts } => {
            packages::install(&BENCH_PACKAGES)?;
            // The guest's clock then advances one nanosecond for each instruction. PyTorch needs the newer processor.
            let counting = ["-icount", "shift=0,sleep=off", "-cpu", "Westmere"];
            measure_in_guest(&format!("bench {}", parts.join(" ")), &counting)
        }
        Task::Soak { guest: true, flags } => measure_in_guest(&format!("soak {}", flags.join(" ")), &[]),
        Task::Soak { guest: false, flags } => as_root(programs::for_measuring()?.join("soak")).args(flags).run(),
        Task::Score { flags } => score::run(&flags),
        Task::RealWork { flags } => real_work::run(&flags),
        Task::GpuCheck => {
            let (built, recordings) =
                (programs::Built::for_tests(vm::Processor::X86, None)?, target_dir().join("gpu-check"));
            std::fs::create_dir_all(&recordings)?;
            as_root(built.dir.join("gpu-check")).arg("--recordings").arg(recordings).run()
        }
        Task::Dist => {
            list([dist::build()?, vec![dist::wheel::build()?, dist::image::build()?]].concat());
            Ok(())
        }
        Task::Spank { release } => dist::spank(&release).map(list),
    }
}

fn measure_in_guest(command: &str, qemu_flags: &[&str]) -> Result<()> {
    let dir = programs::for_measuring()?;
    let files = programs::MEASURING.map(|name| dir.join(name));
    vm::Machine::prepare(&vm::LINUX_6_12, &files)?.boot(command, qemu_flags).map(drop)
}

fn list(packages: Vec<std::path::PathBuf>) {
    for package in packages {
        println!("{}", package.display());
    }
}
