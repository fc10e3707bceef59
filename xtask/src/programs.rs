//! Builds the programs that the tests and the benchmark run.

use std::path::PathBuf;

use anyhow::{Context, Result};
use cargo_metadata::Message;

use crate::packages;
use crate::shell::{Run, cargo, fresh_dir, target_dir, workspace};
use crate::toolchain::Toolchain;
use crate::vm::Processor;

const ARM64: &str = "aarch64-unknown-linux-gnu";

/// Built together with the rest, xtask would switch on more features of their shared dependencies.
pub const ALL_BUT_TOOLS: [&str; 5] = ["--workspace", "--exclude", "xtask", "--exclude", "iostall-fuzz"];

const PROGRAMS: [&str; 3] = ["iostall", "io-watchdog", "workload"];
pub const MEASURING: [&str; 6] = ["iostall", "io-watchdog", "workload", "bench", "soak", "real-work"];
const LIBRARIES: [&str; 2] = ["libiostall_spank.so", "libio_watchdog.so"];

pub struct Built {
    pub dir: PathBuf,
    /// The end-to-end tests' executable.
    pub tests: PathBuf,
    processor: Processor,
}

impl Built {
    /// Builds the SPANK plugin for the Slurm release `slurm`, or else for the one whose header is installed.
    pub fn for_tests(processor: Processor, slurm: Option<&str>) -> Result<Self> {
        let (mut command, dir) = match processor {
            Processor::X86 => {
                packages::install(&["libslurm-dev"])?;
                let mut command = cargo();
                command.arg("build").args(ALL_BUT_TOOLS).args(["--bins", "--lib"]);
                command.envs(slurm.map(|release| ("SLURM_RELEASE", release)));
                (command, target_dir().join("debug"))
            }
            Processor::Arm64 => {
                packages::install(&["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"])?;
                let toolchain = Toolchain::pinned()?;
                // The standard library is built from its source, which the eBPF build needs anyway.
                toolchain.add_source()?;
                let own_target_dir = target_dir().join("arm64");
                let mut command = toolchain.cargo(&[])?;
                command
                    .current_dir(workspace())
                    .env("RUSTC_BOOTSTRAP", "1")
                    .env("CARGO_TARGET_DIR", &own_target_dir)
                    .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc")
                    .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUSTFLAGS", "-Ctarget-feature=+crt-static")
                    .args([
                        "build",
                        "-Zbuild-std",
                        "--target",
                        ARM64,
                        "--package",
                        "iostall",
                        "--package",
                        "iostall-tests",
                    ])
                    .args(PROGRAMS.into_iter().flat_map(|program| ["--bin", program]));
                (command, own_target_dir.join(ARM64).join("debug"))
            }
        };
        let messages =
            command.args(["--locked", "--test", "e2e", "--message-format=json-render-diagnostics"]).read()?;
        let tests = Message::parse_stream(messages.as_bytes()).find_map(|message| match message {
            Ok(Message::CompilerArtifact(artifact)) if artifact.target.name == "e2e" => artifact.executable,
            _ => None,
        });
        let tests = tests.context("cargo built no end-to-end tests")?;
        Ok(Self { dir, tests: tests.into(), processor })
    }

    pub fn files(&self) -> Vec<PathBuf> {
        let libraries = LIBRARIES.into_iter().filter(|_| self.processor == Processor::X86);
        PROGRAMS.into_iter().chain(libraries).map(|name| self.dir.join(name)).chain([self.tests.clone()]).collect()
    }
}

/// Builds the `iostall` program as users get it.
pub fn optimized() -> Result<PathBuf> {
    cargo().args(["build", "--release", "--locked", "--package", "iostall"]).run()?;
    Ok(target_dir().join("release/iostall"))
}

/// Copies the optimized programs, the tools that measure them and their workload into one folder, and returns it.
pub fn for_measuring() -> Result<PathBuf> {
    let (product, tools, dir) =
        (optimized()?, Built::for_tests(Processor::X86, None)?.dir, target_dir().join("measuring"));
    fresh_dir(&dir)?;
    for name in MEASURING {
        let from = if name.starts_with("io") { product.with_file_name(name) } else { tools.join(name) };
        std::fs::copy(from, dir.join(name))?;
    }
    Ok(dir)
}
