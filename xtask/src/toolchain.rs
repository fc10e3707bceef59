//! The pinned compiler, and the parts of it that a default installation lacks.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::packages;
use crate::shell::{Run, on_path};

/// The eBPF object's bytes depend on the compiler, so it is always built with this one.
pub const RUST_VERSION: &str = "1.95.0";

pub struct Toolchain {
    pub sysroot: PathBuf,
}

impl Toolchain {
    /// The default toolchain if it is the right version, else rustup's copy of that version.
    pub fn pinned() -> Result<Self> {
        let mut rustc = Command::new("rustc");
        if !Command::new("rustc").arg("--version").read()?.starts_with(&format!("rustc {RUST_VERSION} ")) {
            Command::new("rustup")
                .args(["toolchain", "install", RUST_VERSION, "--profile", "minimal", "--component", "clippy"])
                .run()
                .with_context(|| format!("this task needs Rust {RUST_VERSION}"))?;
            rustc = Command::new("rustup");
            rustc.args(["run", RUST_VERSION, "rustc"]);
        }
        Ok(Self { sysroot: rustc.args(["--print", "sysroot"]).read()?.into() })
    }

    pub fn cargo(&self, first_on_path: &[&Path]) -> Result<Command> {
        let bin = self.sysroot.join("bin");
        let mut command = Command::new(bin.join("cargo"));
        let inherited = std::env::var_os("PATH").unwrap_or_default();
        let own = first_on_path.iter().map(PathBuf::from).chain([bin]);
        command.env("PATH", std::env::join_paths(own.chain(std::env::split_paths(&inherited)))?);
        Ok(command)
    }

    /// Installs the standard library's source if it is missing, and returns its path. It comes from conda-forge if
    /// micromamba is installed, and else from rustup: the files are the same.
    pub fn add_source(&self) -> Result<PathBuf> {
        const RELATIVE_PATH: &str = "lib/rustlib/src/rust";
        let path = self.sysroot.join(RELATIVE_PATH);
        if path.exists() {
            return Ok(path);
        }
        if on_path("micromamba") {
            let prefix = packages::from_conda_forge("rust-src", RUST_VERSION)?;
            std::fs::create_dir_all(self.sysroot.join("lib/rustlib/src"))?;
            if path.is_symlink() {
                std::fs::remove_file(&path)?;
            }
            std::os::unix::fs::symlink(prefix.join(RELATIVE_PATH), &path)?;
        } else {
            let toolchain = self.sysroot.file_name().context("the sysroot has a name")?;
            Command::new("rustup").args(["component", "add", "rust-src", "--toolchain"]).arg(toolchain).run()?;
        }
        Ok(path)
    }
}
