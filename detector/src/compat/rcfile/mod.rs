//! io-watchdog's system and user configuration files, and the actions that they define.

mod syntax;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use detector_client::duration;
use detector_client::policy::glob;
use detector_client::text::{printable, quoted};
use syntax::Statement;

use crate::os::{is_executable, read_text_file};

const SYSTEM_FILE: &str = "/etc/io-watchdog/io-watchdog.conf";
const DEFAULT_SEARCH: [&str; 2] = ["/etc/io-watchdog/scripts", "/usr/share/io-watchdog/scripts"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Section {
    pub timeout: Option<Duration>,
    pub rank: Option<u32>,
    pub target: Option<String>,
    pub actions: Vec<String>,
}

#[derive(Debug, Default, PartialEq)]
struct File {
    general: Section,
    programs: Vec<(String, Section)>,
    defined: BTreeMap<String, String>,
    search: Vec<PathBuf>,
}

pub struct Files {
    system: File,
    user: File,
}

pub fn parse_timeout(text: &str) -> Result<Duration> {
    let timeout = duration::parse(text)?;
    ensure!(!timeout.is_zero(), "{} is no time at all", quoted(text));
    Ok(timeout)
}

impl File {
    fn read(path: &Path, must_exist: bool) -> Result<Self> {
        match read_text_file(path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound && !must_exist => Ok(Self::default()),
            text => Self::parse(&text.with_context(|| format!("cannot read {}", path.display()))?)
                .map_err(|(line, cause)| anyhow!("{}:{line}: {cause:#}", path.display())),
        }
    }

    /// An error comes with its line.
    fn parse(text: &str) -> Result<Self, (usize, anyhow::Error)> {
        let mut file = Self::default();
        for statement in syntax::statements(text)? {
            file.apply(&statement).map_err(|cause| (statement.line, cause))?;
        }
        Ok(file)
    }

    fn apply(&mut self, statement: &Statement) -> Result<()> {
        let section = self.programs.last_mut().map_or(&mut self.general, |(_, section)| section);
        match statement.keyword.to_ascii_lowercase().as_str() {
            "timeout" => section.timeout = Some(parse_timeout(&statement.value()?)?),
            "timeout-method" => {
                let method = statement.value()?;
                ensure!(
                    ["sloppy", "exact", "default"].contains(&method.as_str()),
                    "{} is not sloppy, exact or default",
                    quoted(&method)
                );
            }
            "rank" => section.rank = Some(statement.value()?.parse().ok().context("the rank must be a whole number")?),
            "target" => section.target = Some(checked_glob(statement.value()?)?),
            "actions" => section.actions.extend(statement.list()?),
            "action" => self.defined.extend([statement.definition()?]),
            "search" | "searchpath" => self.search.extend(statement.list()?.iter().map(|dir| expand_home(dir))),
            "program" => self.programs.push((checked_glob(statement.value()?)?, Section::default())),
            _ => bail!(
                "{} is not a keyword: those are timeout, timeout-method, rank, target, actions, action, search and program",
                quoted(&statement.keyword)
            ),
        }
        Ok(())
    }

    fn program(&self, program: &[u8]) -> Option<&(String, Section)> {
        let base_name = program.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        self.programs.iter().find(|(pattern, _)| glob::matches(pattern, program) || glob::matches(pattern, base_name))
    }
}

fn checked_glob(pattern: String) -> Result<String> {
    glob::parse(&pattern)?;
    Ok(pattern)
}

fn expand_home(path: &str) -> PathBuf {
    path.strip_prefix("~/").zip(std::env::home_dir()).map_or_else(|| path.into(), |(rest, home)| home.join(rest))
}

impl Files {
    pub fn read(named: Option<&Path>) -> Result<Self> {
        let own = named.map_or_else(|| expand_home("~/.io-watchdogrc"), Path::to_owned);
        Ok(Self { system: File::read(Path::new(SYSTEM_FILE), false)?, user: File::read(&own, named.is_some())? })
    }

    /// A user's file, with no system file beside it.
    pub fn parse_users(text: &str) -> Result<Self> {
        Ok(Self { system: File::default(), user: File::parse(text).map_err(|(_, cause)| cause)? })
    }

    /// What the files say for a command. A `program` section inherits only the timeout.
    pub fn section_for(&self, program: &[u8]) -> Section {
        let (system, user) = (&self.system.general, &self.user.general);
        let timeout = user.timeout.or(system.timeout);
        match self.user.program(program).or_else(|| self.system.program(program)).cloned() {
            Some((pattern, own)) => {
                Section { timeout: own.timeout.or(timeout), target: own.target.clone().or(Some(pattern)), ..own }
            }
            None => Section {
                timeout,
                rank: user.rank.or(system.rank),
                target: user.target.clone().or_else(|| system.target.clone()),
                actions: [system.actions.as_slice(), &user.actions].concat(),
            },
        }
    }

    fn search_path(&self) -> impl Iterator<Item = &Path> {
        let (user, system) =
            (self.user.search.iter().map(PathBuf::as_path), self.system.search.iter().map(PathBuf::as_path));
        user.chain(DEFAULT_SEARCH.map(Path::new)).chain(system)
    }

    /// The command line for an action's name or path.
    pub fn resolve_action(&self, name: &str) -> Result<String> {
        if let Some(command) = self.user.defined.get(name).or_else(|| self.system.defined.get(name)) {
            return Ok(command.clone());
        }
        let mut candidates =
            self.search_path().map(|dir| dir.join(name)).chain(name.contains('/').then(|| expand_home(name)));
        let found = candidates.find(|path| is_executable(path));
        let found = found.with_context(|| {
            format!("{} is not a known action or an executable file: see io-watchdog --list-actions", quoted(name))
        })?;
        Ok(std::path::absolute(found)?.to_string_lossy().into_owned())
    }

    pub fn list_actions(&self) -> String {
        let mut known = self.system.defined.clone();
        known.extend(self.user.defined.clone());
        for script in self.search_path().flat_map(|dir| dir.read_dir().into_iter().flatten().flatten()) {
            if is_executable(&script.path()) {
                known
                    .entry(script.file_name().to_string_lossy().into_owned())
                    .or_insert(script.path().to_string_lossy().into_owned());
            }
        }
        known.iter().map(|(name, command)| printable(&format!("{name:20} {command}")) + "\n").collect()
    }
}

#[cfg(test)]
mod tests;
