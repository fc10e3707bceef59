//! The daemon's TOML file.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use detector_client::policy::{Policy, SHORTEST_TIMEOUT, Settings, glob};
use detector_client::text::{printable, quoted};
use detector_client::{connection, duration};
use detector_core::Route;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use toml::de::{DeTable, ValueDeserializer};

use crate::actions::{self, RunAs};
use crate::cluster::{ClusterConfig, hostlist};
use crate::frameworks::Frameworks;
use crate::limits::{Limits, Span};
use crate::probe::{self, Backend};
use crate::scheduler::{self, Directory, Scheduler, Task};

pub const DEFAULT_CONFIG: &str = "/etc/iostall/iostall.toml";

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    pub socket: PathBuf,
    pub state_dir: PathBuf,
    pub listen: Option<SocketAddr>,
    pub health_listen: Option<SocketAddr>,
    /// Whether `listen` names jobs and partitions. By default it does, unless they are tenants'.
    pub job_metrics: Option<bool>,
    pub backend: Backend,
    pub dry_run: bool,
    /// Nothing is killed while this exists, or cannot be checked.
    pub brake_file: Option<PathBuf>,
    pub rest: bool,
    /// How long the hooks stay attached after the last job.
    pub linger: Span,
    /// Whether the daemon may read the text that jobs write.
    pub read_output: bool,
    pub waive: Vec<Route>,
    pub action_timeout: Span,
    /// For reading a job's stacks on all its nodes. Zero reads none.
    pub stack_timeout: Span,
    pub kill_timeout: Span,
    /// Globs for mount points whose outage holds off no kill.
    pub disregard_mounts: Vec<String>,
    pub mount_timeout: Span,
    pub policy: Settings,
    pub limits: Limits,
    /// What the site adds to the built-in lists.
    pub frameworks: Frameworks,
    pub cluster: Option<ClusterConfig>,
    /// The file, from which each scheduler reads its own table.
    #[serde(skip)]
    pub(super) text: String,
    #[serde(skip)]
    pub file: Option<PathBuf>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            socket: connection::DEFAULT_SOCKET.into(),
            state_dir: "/var/lib/iostall".into(),
            listen: None,
            health_listen: None,
            job_metrics: None,
            backend: Backend::Auto,
            dry_run: false,
            brake_file: None,
            rest: true,
            linger: Span(Duration::from_secs(60)),
            read_output: true,
            waive: Vec::new(),
            action_timeout: Span(Duration::from_secs(30)),
            stack_timeout: Span(Duration::from_secs(10)),
            kill_timeout: Span(Duration::from_secs(30)),
            disregard_mounts: Vec::new(),
            mount_timeout: Span(Duration::from_secs(10)),
            policy: Settings::default(),
            limits: Limits::default(),
            frameworks: Frameworks::default(),
            cluster: None,
            text: String::new(),
            file: None,
        }
    }
}

/// The file, and the flags that override it. A reload reads it again.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct ConfigSource {
    /// The configuration file [default: /etc/iostall/iostall.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    #[arg(skip)]
    pub socket: Option<PathBuf>,
    /// Where registrations, events and reports are kept [default: /var/lib/iostall]
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// Serve /metrics on this address, such as 127.0.0.1:9745
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<SocketAddr>,
    /// The kernel hooks that see I/O [default: auto]
    #[arg(long, value_enum)]
    pub backend: Option<Backend>,
    /// Give verdicts, but kill nothing
    #[arg(long)]
    pub dry_run: bool,
}

impl ConfigSource {
    pub fn load(&self) -> Result<Config> {
        let path = self.config.as_deref().unwrap_or(Path::new(DEFAULT_CONFIG));
        let mut config = match crate::os::read_utf8_file(path) {
            Err(error) if error.kind() == ErrorKind::NotFound && self.config.is_none() => Config::default(),
            read => {
                let name = printable(&path.to_string_lossy());
                let text = read.with_context(|| format!("cannot read the configuration {name}"))?;
                Config { file: std::path::absolute(path).ok(), ..Config::parse(&text, &name)? }
            }
        };
        config.socket = self.socket.clone().unwrap_or(config.socket);
        config.state_dir = self.state_dir.clone().unwrap_or(config.state_dir);
        config.listen = self.listen.or(config.listen);
        config.backend = self.backend.unwrap_or(config.backend);
        config.dry_run |= self.dry_run;
        Ok(config)
    }
}

impl Config {
    fn parse(text: &str, file: &str) -> Result<Self> {
        let config = Self::read(text, &mut scheduler::all()).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            anyhow!("{file}:{}: {}", before.matches('\n').count() + 1, printable(error.message().trim()))
        })?;
        config.check().with_context(|| file.to_owned())?;
        Ok(config)
    }

    /// Gives each scheduler its table, and reads the rest.
    fn read(text: &str, schedulers: &mut [Box<dyn Scheduler>]) -> Result<Self, toml::de::Error> {
        let mut document = DeTable::parse(text)?;
        for scheduler in schedulers {
            let table = scheduler.table().and_then(|name| document.get_mut().remove(name));
            scheduler.configure(table.map(ValueDeserializer::from))?;
        }
        Ok(Self { text: text.to_owned(), ..Self::deserialize(toml::Deserializer::from(document))? })
    }

    pub fn configure(&self, schedulers: &mut [Box<dyn Scheduler>]) {
        Self::read(&self.text, schedulers).expect("the text was checked when it was loaded");
    }

    pub fn schedulers(&self) -> Vec<Box<dyn Scheduler>> {
        let mut schedulers = scheduler::all();
        self.configure(&mut schedulers);
        schedulers
    }

    fn check(&self) -> Result<()> {
        ensure!((2..=65_535).contains(&self.limits.max_jobs), "limits.max-jobs must be from 2 to 65535");
        let range = self.limits.min_timeout.zip(self.limits.max_timeout);
        ensure!(range.is_none_or(|(least, most)| least.0 <= most.0), "limits.min-timeout is over limits.max-timeout");
        let timeout = self.site_policy().timeout;
        if let Some(Span(limit)) = self.limits.max_timeout {
            let shown = duration::format(timeout);
            ensure!(timeout <= limit, "the default timeout, {shown}, is over limits.max-timeout: lower policy.timeout");
        }
        if let Some(Span(limit)) = self.limits.min_timeout {
            let shown = duration::format(timeout);
            ensure!(
                timeout >= limit,
                "the default timeout, {shown}, is under limits.min-timeout: raise policy.timeout"
            );
        }
        ensure!(self.mount_timeout.0 >= SHORTEST_TIMEOUT, "mount-timeout must be 100ms or more");
        ensure!(self.stack_timeout.0 <= Duration::from_mins(5), "stack-timeout must be 5m or less");
        let is_path_of_file = |path: &PathBuf| path.is_absolute() && path.file_name().is_some();
        ensure!(self.brake_file.iter().all(is_path_of_file), "brake-file must be the full path of a file");
        let nodes = self.cluster.as_ref().and_then(|cluster| cluster.nodes.as_deref());
        nodes.map(hostlist::expand).transpose().context("cluster.nodes")?;
        for pattern in &self.disregard_mounts {
            glob::parse(pattern).context("disregard-mounts")?;
            ensure!(
                pattern.starts_with(['/', '*']),
                "disregard-mounts: {} is not a mount point's path",
                quoted(pattern)
            );
        }
        self.frameworks.check()?;
        for (place, policy) in self.policies() {
            ensure!(self.read_output || !policy.has_patterns(), "{place}: progress and fatal need read-output = true");
            probe::check_globs(&policy).context(place)?;
        }
        Ok(())
    }

    /// Must be called before there is a second thread.
    pub fn prepare(&self) -> Result<()> {
        self.schedulers().iter().try_for_each(|scheduler| scheduler.prepare(self.cluster.as_ref()))
    }

    /// Apart from `check`, because a missing program must not keep the daemon from watching.
    pub fn check_files(&self) -> Result<()> {
        self.schedulers().iter().try_for_each(|scheduler| scheduler.check_files())?;
        let check = |(place, policy): (String, Policy)| actions::check(&policy, &RunAs::Site).context(place);
        self.policies().into_iter().try_for_each(check)
    }

    fn policies(&self) -> Vec<(String, Policy)> {
        let of_schedulers = self.schedulers().into_iter().flat_map(|it| it.policies(self.site_policy()));
        [("policy".to_owned(), self.site_policy())].into_iter().chain(of_schedulers).collect()
    }

    pub fn site_policy(&self) -> Policy {
        Policy::default().with(&self.policy)
    }

    /// A hash for each top-level key, by which nodes can be compared. It ignores comments, layout and order.
    pub fn hashes(&self) -> BTreeMap<String, String> {
        let mut keys: toml::Table = toml::from_str(&self.text).unwrap_or_default();
        keys.retain(|key, _| !["socket", "state-dir", "listen", "health-listen", "cluster"].contains(&key));
        let tables = keys.iter_mut().filter_map(|(_, value)| value.as_table_mut());
        for table in tables {
            table.remove("bin-dir");
        }
        // A flag, or the need for a restart, can make these differ from the file.
        keys.insert("dry-run".into(), self.dry_run.into());
        keys.insert("read-output".into(), self.read_output.into());
        keys.insert("backend".into(), self.backend.to_string().into());
        let hash = |value: toml::Value| hex::encode(&Sha256::digest(serde_json::json!(value).to_string())[..8]);
        keys.into_iter().map(|(key, value)| (key, hash(value))).collect()
    }

    /// The scheduler that knows the cluster's nodes and jobs, if one is in use here.
    pub fn directory(&self) -> Option<Box<dyn Directory>> {
        self.schedulers().iter().find_map(|scheduler| scheduler.directory())
    }

    /// The site's own list, or else the scheduler's.
    pub fn all_nodes(&self) -> Task<Result<Vec<String>>> {
        let (listed, directory) = (self.cluster.as_ref().and_then(|it| it.nodes.clone()), self.directory());
        Box::pin(async move {
            match (listed, directory) {
                (Some(list), _) => Ok(hostlist::expand(&list)?),
                (None, Some(directory)) => directory.nodes().await,
                (None, None) => Err(anyhow!("no scheduler here lists the nodes, and nor does cluster.nodes")),
            }
        })
    }

    /// Takes from `running` the keys that only a restart can change, and names those that differed.
    pub fn keep_fixed_keys_of(&mut self, running: &Self) -> Vec<&'static str> {
        fn keep<T: Clone + PartialEq>(name: &'static str, new: &mut T, old: &T) -> Option<&'static str> {
            (std::mem::replace(new, old.clone()) != *old).then_some(name)
        }
        let differed = [
            keep("socket", &mut self.socket, &running.socket),
            keep("state-dir", &mut self.state_dir, &running.state_dir),
            keep("listen", &mut self.listen, &running.listen),
            keep("health-listen", &mut self.health_listen, &running.health_listen),
            keep("backend", &mut self.backend, &running.backend),
            keep("read-output", &mut self.read_output, &running.read_output),
            keep("limits.max-jobs", &mut self.limits.max_jobs, &running.limits.max_jobs),
            keep("limits.max-user-jobs", &mut self.limits.max_user_jobs, &running.limits.max_user_jobs),
            keep("frameworks", &mut self.frameworks, &running.frameworks),
            keep("cluster", &mut self.cluster, &running.cluster),
        ];
        differed.into_iter().flatten().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str =
        "# café\nrest = false\n\n[policy]\ntimeout = '10 min'\ncount = [\"write\", \"net\"]\ngrace = 5\n";

    #[test]
    fn files_read_the_same_however_they_were_saved() {
        let clean = Config::parse(SAMPLE, "f").unwrap();
        assert_eq!(clean.site_policy().timeout, Duration::from_secs(600));
        let texts = [
            format!("\u{feff}{SAMPLE}"),
            SAMPLE.replace('\n', "\r\n"),
            SAMPLE.replace(" = ", "\t=\t"),
            SAMPLE.trim_end().into(),
        ];
        let file = tempfile::NamedTempFile::new().unwrap();
        let load = |bytes: &[u8]| {
            std::fs::write(&file, bytes).unwrap();
            ConfigSource { config: Some(file.path().into()), ..ConfigSource::default() }.load()
        };
        for saved in texts {
            assert_eq!(Config { text: SAMPLE.into(), file: None, ..load(saved.as_bytes()).unwrap() }, clean);
        }
        let latin1: Vec<u8> = SAMPLE.chars().map(|c| c as u8).collect();
        assert!(format!("{:#}", load(&latin1).unwrap_err()).contains("line 1 is not UTF-8"));
    }

    #[test]
    fn a_mistake_gets_its_file_line_and_cause() {
        let mistakes = [
            ("\nrests = true", "f:2: unknown field `rests`"),
            ("[policy]\ngrace = 5\ntimout = '1h'", "f:3: 'timout' is not a policy key"),
            ("[policy]\ngrace = 5\n\ntimeout = '10:30'", "f:4: timeout: '10:30' could be"),
            ("[limits]\nmax-pause = 'long'", "f:2: 'long' is not a duration"),
            ("[policy]\ntimeout = 10m", "f:2: "),
            ("rest = true\n[slurm]\nwach = 'all'", "f:3: unknown field `wach`"),
            ("[limits]\nmin-timeout = '2h'", "f: the default timeout, 1h, is under"),
            ("disregard-mounts = ['nfs']", "f: disregard-mounts: 'nfs' is not a mount point"),
            ("[frameworks]\nmonitor = ['a']", "f:2: unknown field `monitor`"),
            ("[frameworks]\nfiles = ['a[']", "f:2: 'a[' has a '['"),
            ("[frameworks]\nrendezvous = ['a*']", "f: frameworks.rendezvous: 'a*' is not a process's name"),
            ("[limits]\nmax-timeout = '1m'", "f: the default timeout, 1h, is over"),
        ];
        for (text, start) in mistakes {
            let message = format!("{:#}", Config::parse(text, "f").unwrap_err());
            assert!(message.starts_with(start), "{message}");
        }
    }
}
