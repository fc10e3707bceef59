//! Downloads Debian packages of any suite and architecture. It keeps its own apt indexes and does not touch the system's.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::cache;
use crate::shell::{Run, cache_dir};

/// The suite that this machine runs.
pub const HOST_SUITE: &str = "bookworm";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The mirror's URL for `suite`, taken from this machine's apt sources.
pub fn mirror(suite: &str) -> Result<String> {
    let own = if suite.ends_with("-security") { format!("{HOST_SUITE}-security") } else { HOST_SUITE.into() };
    let query = ["indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)"];
    let sources = Command::new("apt-get").args(query).read()?;
    let mut sources = sources.lines().filter_map(|line| line.split_once(' '));
    let (_, address) =
        sources.find(|(name, _)| *name == own).with_context(|| format!("apt has no source for {own}"))?;
    Ok(address.into())
}

pub struct Archive {
    architecture: &'static str,
    dir: PathBuf,
    _lock: File,
}

impl Archive {
    pub fn open(suite: &str, architecture: &'static str) -> Result<Self> {
        let name = format!("apt-{suite}-{architecture}");
        let archive = Self { architecture, dir: cache_dir()?.join(&name), _lock: cache::lock(&name)? };
        fs::create_dir_all(archive.dir.join("lists/partial"))?;
        fs::write(
            archive.dir.join("sources.list"),
            format!("deb [signed-by={KEYRING}] {} {suite} main\n", mirror(suite)?),
        )?;
        archive.apt("apt-get").args(["update", "-qq"]).run()?;
        Ok(archive)
    }

    fn apt(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        let dir = self.dir.display();
        let options = [
            format!("APT::Architecture={}", self.architecture),
            format!("APT::Architectures={}", self.architecture),
            format!("Dir::Etc::SourceList={dir}/sources.list"),
            "Dir::Etc::SourceParts=/dev/null".into(),
            format!("Dir::State::Lists={dir}/lists"),
            format!("Dir::Cache={dir}"),
            "Dir::State::Status=/dev/null".into(),
            "Acquire::IndexTargets::deb::DEP-11::DefaultEnabled=false".into(),
            // The user `_apt` cannot enter the cache folder.
            "APT::Sandbox::User=root".into(),
        ];
        command.current_dir(&self.dir).args(options.iter().flat_map(|option| ["-o", option]));
        command
    }

    /// The packages that `package` depends on and whose names start with one of `prefixes`.
    pub fn dependencies(&self, package: &str, prefixes: &[&str]) -> Result<Vec<String>> {
        let listed = self.apt("apt-cache").args(["depends", package]).read()?;
        let names = listed.lines().filter_map(|line| line.trim().strip_prefix("Depends: "));
        Ok(names.filter(|name| prefixes.iter().any(|prefix| name.starts_with(prefix))).map(String::from).collect())
    }

    pub fn unpack(&self, package: &str, into: &Path) -> Result<()> {
        self.apt("apt-get").args(["download", "-qq", package]).run()?;
        for file in fs::read_dir(&self.dir)?.flatten().map(|entry| entry.path()) {
            if file.extension().is_some_and(|extension| extension == "deb") {
                Command::new("dpkg-deb").arg("--extract").arg(&file).arg(into).run()?;
                fs::remove_file(file)?;
            }
        }
        Ok(())
    }
}
