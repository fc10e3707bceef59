//! `cargo xtask test` and `cargo xtask lint`.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::programs::{ALL_BUT_TOOLS, Built};
use crate::shell::{Run, as_root, cargo, fresh_dir, target_dir, workspace};
use crate::vm::{self, Processor};
use crate::{dist, ebpf, packages};

/// The real programs that the tests run. Guests use this machine's copies.
pub const TEST_PACKAGES: [&str; 15] = [
    "default-jdk-headless",
    "fio",
    "gcc",
    "gdb",
    "git",
    "iproute2",
    "libc6-dev",
    "libopenmpi-dev",
    "libslurm-dev",
    "openmpi-bin",
    "procps",
    "prometheus",
    "python3",
    "slurm-client",
    "xfsprogs",
];

/// Those of the tests that run only on this machine.
const HOST_PACKAGES: [&str; 7] = ["curl", "g++", "gfortran", "jq", "lammps", "python3-mpi4py", "python3-torch"];
const RUFF: &str = "ruff==0.17.8";

/// The tests mostly wait, so more of them than there are cores can run at once.
const TEST_THREADS: &str = "--test-threads=8";

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Also boot every guest, and run every test that applies to it
    #[arg(long, conflicts_with = "filters")]
    full: bool,
    /// Test only on this machine's kernel, which is the default
    #[arg(long, conflicts_with = "full")]
    no_guests: bool,
    /// Run only the end-to-end tests whose names hold one of these
    filters: Vec<String>,
}

pub fn test(options: &Options) -> Result<()> {
    packages::install(&[&TEST_PACKAGES[..], &HOST_PACKAGES].concat())?;
    let built = Built::for_tests(Processor::X86, None)?;
    if options.filters.is_empty() {
        cargo().arg("test").args(ALL_BUT_TOOLS).args(["--locked", "--lib"]).run()?;
    }
    let mut on_this_machine = as_root("env");
    on_this_machine.arg(format!("IOSTALL_TEST_BIN={}", built.dir.display()));
    let arguments: Vec<&str> = options.filters.iter().map(String::as_str).collect();
    let selected = Command::new(&built.tests).args(["--list", "--skip", "guest::"]).args(&arguments).read()?;
    if selected.contains("python::") {
        on_this_machine.arg(format!("IOSTALL_TEST_WHEEL={}", dist::wheel::build()?.display()));
    }
    on_this_machine.arg(&built.tests).arg(TEST_THREADS).args(arguments).run()?;
    if options.full { vm::test(&vm::Options { full: true, ..vm::Options::default() }) } else { Ok(()) }
}

pub fn lint() -> Result<()> {
    packages::install(&[
        "shellcheck",
        "libslurm-dev",
        "libopenmpi-dev",
        "default-jdk-headless",
        "g++",
        "gfortran",
        "python3-mypy",
    ])?;
    for manifest in ["Cargo.toml", "detector-ebpf/Cargo.toml"] {
        cargo().args(["fmt", "--all", "--check", "--manifest-path", manifest]).run()?;
    }
    cargo().args(["clippy", "--workspace", "--all-targets", "--locked", "--", "-D", "warnings"]).run()?;
    // The tests switch on the feature `kubernetes`, and the packages are built without it.
    cargo().args(["clippy", "--package", "iostall", "--locked", "--", "-D", "warnings"]).run()?;
    ebpf::clippy()?;
    let ruff = packages::from_pypi(RUFF)?.join("bin/ruff");
    Command::new(workspace().join("xtask/lint-other-languages")).arg(ruff).current_dir(workspace()).run()
}

/// Installs the committed tree as a user would, outside the checkout, and checks that it kills a hung command.
pub fn install_check() -> Result<()> {
    let root = target_dir().join("install-check");
    // Cargo would take an earlier commit's build for this one's.
    fresh_dir(&root)?;
    let url = format!("file://{}", workspace().display());
    let mut install = Command::new("cargo");
    install.current_dir("/").args(["install", "--locked", "--force", "--git", &url, "iostall", "--root"]).arg(&root);
    // Optimizing would take most of the time, and is not what is checked.
    install.args(["--config", "profile.release.opt-level=0"]);
    install.arg("--target-dir").arg(root.join("build")).run()?;
    let mut run = as_root(root.join("bin/iostall"));
    let status =
        run.current_dir("/").args(["--socket", "/nonexistent", "run", "-t", "1s", "--", "sleep", "60"]).status()?;
    ensure!(status.code() == Some(124), "the installed iostall ended a hung command with {status}, not 124");
    Ok(())
}
