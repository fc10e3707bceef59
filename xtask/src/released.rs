//! Builds the last release from Git, for the tests that run it beside the present programs.
//!
//! It has its own source and target folders in the cache, and each file's name starts with `released-`. So it can
//! neither overwrite a present program nor be mistaken for one.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use crate::cache;
use crate::shell::{Run, fresh_dir, workspace};

const COMMIT: &str = "c274325d02aedc86296dad2da908f0de2a01ea7e";
/// In the name of every test that runs the release.
pub const TESTS: &str = "with_release::";

/// If the clone lacks the release, this says that its tests are skipped. In CI that is an error.
pub fn is_available() -> Result<bool> {
    let has_commit =
        || git(&["cat-file", "-e", COMMIT]).stderr(Stdio::null()).status().is_ok_and(|status| status.success());
    if !has_commit() && git(&["rev-parse", "--is-shallow-repository"]).read().is_ok_and(|answer| answer == "true") {
        eprintln!("fetching the rest of the history, to build the release");
        let _ =
            git(&["fetch", "--unshallow"]).env("GIT_TERMINAL_PROMPT", "0").run().inspect_err(|it| eprintln!("{it}"));
    }
    if has_commit() {
        return Ok(true);
    }
    let reason = format!("this clone lacks the release's commit {COMMIT}: use a full clone");
    ensure!(std::env::var_os("CI").is_none(), "the tests in {TESTS} cannot run, because {reason}");
    eprintln!("tests in {TESTS} skipped, because {reason}");
    Ok(false)
}

/// Returns the folder that holds the programs and the C library.
pub fn programs() -> Result<PathBuf> {
    build("programs", &["iostall", "libio-watchdog"], &["iostall", "io-watchdog", "libio_watchdog.so"], None)
}

/// Returns the SPANK plugin for a Slurm release, such as `24.11`.
pub fn plugin(slurm: &str) -> Result<PathBuf> {
    const FILE: &str = "libiostall_spank.so";
    let dir = build(&format!("spank-{slurm}"), &["iostall-spank"], &[FILE], Some(slurm))?;
    Ok(dir.join(format!("released-{FILE}")))
}

fn build(name: &str, packages: &[&str], files: &[&str], slurm: Option<&str>) -> Result<PathBuf> {
    cache::entry(&format!("released-{}-{name}", &COMMIT[..7]), |dir| {
        let (source, archive) = (dir.join("source"), dir.join("source.tar"));
        fresh_dir(&source)?;
        git(&["archive", COMMIT, "--output"]).arg(&archive).run()?;
        Command::new("tar").arg("--extract").arg("--file").arg(&archive).current_dir(&source).run()?;

        // Cargo gives both versions of a crate the same file names, so they must not share a target folder.
        // Without optimization the dependencies are quick to build again.
        let target = source.join("target");
        Command::new("cargo")
            .current_dir(&source)
            .envs(["CARGO_TARGET_DIR", "CARGO_BUILD_BUILD_DIR"].map(|variable| (variable, &target)))
            .envs([("CARGO_PROFILE_DEV_OPT_LEVEL", "0"), ("CARGO_INCREMENTAL", "0")])
            .envs(slurm.map(|release| ("SLURM_RELEASE", release)))
            .args(["build", "--locked", "--quiet"])
            .args(packages.iter().flat_map(|package| ["--package", package]))
            .run()?;
        for file in files {
            fs::copy(target.join("debug").join(file), dir.join(format!("released-{file}")))?;
        }
        fs::remove_file(archive)?;
        Ok(fs::remove_dir_all(source)?)
    })
}

fn git(arguments: &[&str]) -> Command {
    let mut command = Command::new("git");
    command.current_dir(workspace()).args(arguments);
    command
}
