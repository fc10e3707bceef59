//! Installs the Debian and conda-forge packages that a task needs.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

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

fn update() -> Result<()> {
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

/// Debian's packages for some architecture, through an index of xtask's own, so that the system's is left alone.
pub struct Archive {
    architecture: &'static str,
    dir: PathBuf,
}

impl Archive {
    pub fn open(architecture: &'static str) -> Result<Self> {
        let archive = Self { architecture, dir: cache_dir()?.join(format!("apt-{architecture}")) };
        std::fs::create_dir_all(archive.dir.join("lists/partial"))?;
        archive.apt("apt-get").args(["update", "-qq"]).run()?;
        Ok(archive)
    }

    fn apt(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        let options = [
            format!("APT::Architecture={}", self.architecture),
            format!("APT::Architectures={}", self.architecture),
            format!("Dir::State::Lists={}/lists", self.dir.display()),
            format!("Dir::Cache={}", self.dir.display()),
            "Dir::State::Status=/dev/null".into(),
        ];
        command.current_dir(&self.dir).args(options.iter().flat_map(|option| ["-o", option]));
        command
    }

    /// The package whose name starts with `prefix` and that `package` depends on.
    pub fn dependency(&self, package: &str, prefix: &str) -> Result<String> {
        let listed = self.apt("apt-cache").args(["depends", package]).read()?;
        let mut names = listed.lines().filter_map(|line| line.trim().strip_prefix("Depends: "));
        names
            .find(|name| name.starts_with(prefix))
            .map(String::from)
            .with_context(|| format!("Debian has no {package}"))
    }

    pub fn unpack(&self, package: &str, into: &Path) -> Result<()> {
        self.apt("apt-get").args(["download", "-qq", package]).run()?;
        for file in std::fs::read_dir(&self.dir)?.flatten().map(|entry| entry.path()) {
            if file.extension().is_some_and(|extension| extension == "deb") {
                Command::new("dpkg-deb").arg("--extract").arg(&file).arg(into).run()?;
                std::fs::remove_file(file)?;
            }
        }
        Ok(())
    }
}
