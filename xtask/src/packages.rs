//! Installs the Debian, PyPI and conda-forge packages that a task needs.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::cache;
use crate::shell::{Run, as_root, fresh_dir, on_path, workspace};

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
    let _lock = cache::lock("apt")?;
    as_root(workspace().join("xtask/install-packages")).args(missing).run()
}

fn is_installed(package: &str) -> bool {
    let status = Command::new("dpkg-query").args(["--show", "--showformat=${db:Status-Status}", package]).output();
    status.is_ok_and(|status| status.stdout == b"installed")
}

/// Installs one version of a Python package into the cache, and returns its folder.
pub fn from_pypi(requirement: &str) -> Result<PathBuf> {
    install(&["python3-pip"])?;
    cache::entry(&requirement.replace("==", "-"), |folder| {
        fresh_dir(folder)?;
        let quietly = ["--quiet", "--disable-pip-version-check", "--root-user-action=ignore"];
        Command::new("/usr/bin/python3")
            .args(["-m", "pip", "install"])
            .args(quietly)
            .arg("--target")
            .arg(folder)
            .arg(requirement)
            .run()
    })
}

/// Unpacks one version of a conda-forge package into the cache, and returns its prefix.
pub fn from_conda_forge(package: &str, version: &str) -> Result<PathBuf> {
    cache::entry(&format!("{package}-{version}"), |prefix| {
        ensure!(on_path("micromamba"), "{package} {version} comes from conda-forge: install micromamba");
        fresh_dir(prefix)?;
        std::fs::remove_dir(prefix)?;
        Command::new("micromamba")
            .args(["create", "--yes", "--quiet", "--no-deps", "--channel", "conda-forge", "--prefix"])
            .arg(prefix)
            .arg(format!("{package}={version}"))
            .run()
    })
}
