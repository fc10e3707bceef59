//! Installs the Debian and conda-forge packages that a task needs.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell::{Run, as_root, cache_dir, on_path};

pub fn install(packages: &[&str]) -> Result<()> {
    ensure!(
        on_path("apt-get"),
        "this task sets itself up with apt, on Debian 12. It needs these packages: {}",
        packages.join(" ")
    );
    let missing: Vec<&str> = packages.iter().copied().filter(|package| !is_installed(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    eprintln!("installing {}", missing.join(" "));
    update()?;
    as_root("env")
        .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-qq", "--no-install-recommends"])
        .args(missing)
        .run()
}

pub fn update() -> Result<()> {
    as_root("apt-get").args(["update", "-qq"]).run()
}

fn is_installed(package: &str) -> bool {
    let status = Command::new("dpkg-query").args(["--show", "--showformat=${db:Status-Status}", package]).output();
    status.is_ok_and(|status| status.stdout == b"installed")
}

/// Unpacks one version of a conda-forge package into the cache, and returns its prefix.
pub fn from_conda_forge(package: &str, version: &str) -> Result<PathBuf> {
    let prefix = cache_dir()?.join(format!("{package}-{version}"));
    let finished = prefix.join("finished");
    if !finished.exists() {
        ensure!(on_path("micromamba"), "{package} {version} comes from conda-forge: install micromamba");
        crate::shell::fresh_dir(&prefix)?;
        std::fs::remove_dir(&prefix)?;
        Command::new("micromamba")
            .args(["create", "--yes", "--quiet", "--no-deps", "--channel", "conda-forge", "--prefix"])
            .arg(&prefix)
            .arg(format!("{package}={version}"))
            .run()?;
        std::fs::write(finished, "")?;
    }
    Ok(prefix)
}
