//! The Python package's wheel.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use super::VERSION;
use crate::packages;
use crate::shell::{Run, fresh_dir, target_dir, workspace};

const SOURCES: [&str; 4] = ["pyproject.toml", "integrations/python", "LICENSE-APACHE", "LICENSE-MIT"];

pub fn build() -> Result<PathBuf> {
    packages::install(&["python3-pip", "python3-setuptools", "python3-wheel"])?;
    // From a copy, since setuptools leaves files beside the source.
    let (dist, copy) = (target_dir().join("dist"), target_dir().join("dist/python"));
    fresh_dir(&copy)?;
    Command::new("cp").current_dir(workspace()).args(["--recursive", "--parents"]).args(SOURCES).arg(&copy).run()?;
    let offline = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"];
    Command::new("/usr/bin/python3")
        .args(["-m", "pip", "wheel"])
        .args(offline)
        .arg("--wheel-dir")
        .args([&dist, &copy])
        .run()?;
    let wheel = dist.join(format!("iostall-{VERSION}-py3-none-any.whl"));
    ensure!(wheel.exists(), "the version in pyproject.toml is not {VERSION}");
    Ok(wheel)
}
