//! What the daemon asks of a scheduler. A scheduler states facts and carries out orders, and decides no kill.

use std::path::Path;

use anyhow::Result;
use detector_client::policy::Policy;
use detector_client::protocol::Request;
use detector_core::{Reading, UnwatchedJob};
use serde_json::Value;

use super::directory::Directory;
use super::host::Host;
use super::job::ScheduledJob;
use crate::caller::{Caller, Handled};
use crate::cluster::{ClusterConfig, JobKey};

/// Finds the jobs on this node, and hands each to the [`Host`] as a [`ScheduledJob`].
pub trait Scheduler: Send {
    /// The name of its table in the configuration file.
    fn table(&self) -> Option<&'static str> {
        None
    }

    /// Takes that table, at the start and at each reload. `None` if the file has none.
    fn configure(&mut self, _table: Option<toml::de::ValueDeserializer>) -> Result<(), toml::de::Error> {
        Ok(())
    }

    /// Every policy that its table can give a job, with where that is set, so that each can be checked.
    fn policies(&self, _site: Policy) -> Vec<(String, Policy)> {
        Vec::new()
    }

    /// Whether the programs and other files that its table names can be used.
    fn check_files(&self) -> Result<()> {
        Ok(())
    }

    /// Whether its jobs' owners must not learn of each other's jobs.
    fn has_tenants(&self) -> bool {
        false
    }

    /// Makes the process fit to watch its jobs. Called before there is a second thread, and before the key is read.
    fn prepare(&self, _cluster: Option<&ClusterConfig>) -> Result<()> {
        Ok(())
    }

    /// Its part of `iostall doctor`. If it is in use here, returns nodes for the check of `[cluster]` to ask.
    fn doctor(&self, _socket: &Path, _checklist: &mut dyn Checklist) -> Option<Result<(JobKey, Vec<String>)>> {
        None
    }

    /// `None` unless it is in use on this machine.
    fn directory(&self) -> Option<Box<dyn Directory>> {
        None
    }

    /// Watches the jobs that have started and unwatches those that have ended. Called at the start, after a reload,
    /// and when the daemon may have missed something.
    fn sync(&mut self, _host: &mut dyn Host) {}

    /// `None` if the request is not for this scheduler.
    fn handle(&mut self, _host: &mut dyn Host, _caller: &Caller, _request: &Request) -> Option<Handled> {
        None
    }

    /// Rebuilds a job from its stored `origin`. `None` if that is not this scheduler's.
    fn restore(&self, _origin: &Value, _host: &dyn Host) -> Option<Box<dyn ScheduledJob>> {
        None
    }

    /// The job that another node asks about. `node` is this node's name, if the site has set one. `None` if the key is
    /// not this scheduler's.
    fn find_for_peer(&self, _key: &JobKey, _node: Option<&str>, _host: &dyn Host) -> Option<PeerJob> {
        None
    }

    fn add_health(&self, _health: &mut Health) {}
}

pub struct PeerJob {
    /// The job's name, if it is watched here.
    pub watched_as: Option<String>,
    /// This node's name.
    pub node: String,
    /// Looks for the job if it is not. It may wait.
    pub search: Box<dyn FnOnce() -> Reading<UnwatchedJob> + Send>,
}

/// For the metrics and the node's status.
#[derive(Default)]
pub struct Health {
    pub calls: u64,
    pub calls_skipped: u64,
    /// Why the last call failed, until one works.
    pub problem: Option<String>,
    pub unreadable_jobs: usize,
}

/// The lines that `iostall doctor` prints.
pub trait Checklist {
    /// An error's text must name its cure.
    fn check(&mut self, subject: &str, result: Result<String>);

    fn note(&self, subject: &str, text: &str);
}
