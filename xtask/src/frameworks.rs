//! The Python environment in which the scorecard runs real frameworks.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::cache;
use crate::shell::{Run, on_path, workspace};

/// Not in the cache, since the jobs run as `nobody`, who may be unable to enter that.
const PREFIX: &str = "/var/tmp/iostall-frameworks";
/// PyPI's PyTorch brings gigabytes of CUDA with it.
const FROM_CONDA_FORGE: [&str; 4] = ["python=3.13", "pytorch-cpu=2.14.1", "numpy=2.5.4", "uv"];

/// Adds these packages at the versions in `tests/jobs/versions.txt`, and returns the environment's folder.
pub fn install<'a>(packages: impl Iterator<Item = &'a str>) -> Result<PathBuf> {
    let (prefix, _lock) = (Path::new(PREFIX), cache::lock("frameworks")?);
    ensure!(on_path("micromamba"), "the frameworks need PyTorch from conda-forge: install micromamba");
    Command::new("micromamba")
        .arg(if prefix.join("conda-meta").exists() { "install" } else { "create" })
        .args(["--yes", "--quiet", "--channel", "conda-forge", "--prefix", PREFIX])
        .args(FROM_CONDA_FORGE)
        .run()?;
    Command::new(prefix.join("bin/uv"))
        .env("DS_BUILD_OPS", "0")
        // The jobs' user cannot store bytecode, and would compile each module at every start.
        .args(["pip", "install", "--quiet", "--compile-bytecode", "--python"])
        .arg(prefix.join("bin/python"))
        .arg("--constraints")
        .arg(workspace().join("tests/jobs/versions.txt"))
        .args(packages)
        .run()?;
    Ok(prefix.into())
}
