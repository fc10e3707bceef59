//! Slurm. Its prolog and epilog note each job in a spool, its plugin tells of steps, and its own commands reach the
//! controller.

mod admin_comment;
mod allocation;
mod avoidance;
mod commands;
pub mod comment;
mod config;
mod conventions;
mod directory;
mod discovery;
mod doctor;
mod ending;
pub mod hooks;
mod job;
pub mod job_names;
mod notices;
mod notify_input;
mod record;
mod spool;
mod strays;

use std::path::Path;

use allocation::Allocation;
use anyhow::Result;
pub use conventions::CONVENTIONS;
use detector_client::policy::Policy;
use detector_client::protocol::Request;
use discovery::Discovery;
use job::{Key, Origin, SlurmJob};
use serde::Deserialize;
use serde_json::Value;

use super::{Checklist, Directory, Health, Host, PeerJob, ScheduledJob, Scheduler};
use crate::caller::{Caller, Handled, Response};
use crate::cluster::{JobKey, short_host_name};

#[derive(Default)]
pub struct Slurm(Discovery);

impl Scheduler for Slurm {
    fn table(&self) -> Option<&'static str> {
        Some("slurm")
    }

    fn configure(&mut self, table: Option<toml::de::ValueDeserializer>) -> Result<(), toml::de::Error> {
        self.0.shared.lock().config = table.map(Deserialize::deserialize).transpose()?.unwrap_or_default();
        Ok(())
    }

    fn policies(&self, site: Policy) -> Vec<(String, Policy)> {
        self.0.shared.lock().config.policies(site)
    }

    fn check_files(&self) -> Result<()> {
        self.0.shared.lock().config.check_bin_dir()
    }

    fn doctor(&self, socket: &Path, checklist: &mut dyn Checklist) -> Option<Result<(JobKey, Vec<String>)>> {
        let nodes = doctor::examine(&self.0.shared.lock().config, socket, checklist)?;
        Some(nodes.map(|nodes| (SlurmJob::default().key(), nodes)))
    }

    fn directory(&self) -> Option<Box<dyn Directory>> {
        let config = &self.0.shared.lock().config;
        config.is_in_use().then(|| Box::new(directory::Controller { search_path: config.search_path() }) as _)
    }

    fn sync(&mut self, host: &mut dyn Host) {
        self.0.sync_all(host);
    }

    fn handle(&mut self, host: &mut dyn Host, caller: &Caller, request: &Request) -> Option<Handled> {
        Some(match request {
            Request::SlurmSync { job } => caller.require_root().map(|()| {
                self.0.sync(host, *job);
                Response::DONE
            }),
            Request::SlurmStep { job, step, option, nodes } => {
                caller.require_root().map(|()| Response::Now(self.0.step(host, *job, *step, option.as_deref(), nodes)))
            }
            _ => return None,
        })
    }

    fn restore(&self, origin: &Value, host: &dyn Host) -> Option<Box<dyn ScheduledJob>> {
        let Origin::Slurm(job) = Origin::deserialize(origin).ok()?;
        Some(Box::new(Allocation::new(job, self.0.shared.clone(), host.remote())))
    }

    fn find_for_peer(&self, key: &JobKey, node: Option<&str>, host: &dyn Host) -> Option<PeerJob> {
        let node = node.map(String::from).or_else(|| self.0.node.clone()).unwrap_or_else(short_host_name);
        let job = key.parse::<Key>()?.job_on(node.clone());
        let watched = host.job(&job.name()).and_then(|it| it.scheduled_as::<Allocation>());
        let is_watched = watched.is_some_and(|it| it.job().restarts == job.restarts);
        let (watched_as, hierarchies) = (is_watched.then(|| job.name()), host.site().hierarchies.clone());
        Some(PeerJob { watched_as, node, search: Box::new(move || strays::find_unwatched(&job, &hierarchies)) })
    }

    fn add_health(&self, health: &mut Health) {
        let limit = &self.0.shared.lock().rate_limit;
        health.calls += limit.made;
        health.calls_skipped += limit.skipped;
        health.problem = health.problem.take().or_else(|| limit.problem.clone());
        health.unreadable_jobs += self.0.unreadable.len();
    }
}
