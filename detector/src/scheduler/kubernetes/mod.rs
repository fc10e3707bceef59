//! Kubernetes. Each container of a pod that asks is one watched job, and the containers of a gang are its "nodes".
//!
//! `pods` follows this node's pods, and `discovery` watches their containers. Each such `member` finds the rest of its
//! gang with a `survey`, by the rules in `kinds` and `wholeness`. It tells its owner through `events` and a
//! `stall_report`, and is steered through `controls`.

mod api;
mod cgroups;
mod config;
mod container;
mod controls;
mod dependents;
mod discovery;
mod events;
mod gang;
mod kinds;
mod link;
mod log;
mod member;
mod namespace;
mod network;
mod pods;
mod request;
mod setup;
mod stall_report;
mod survey;
mod wholeness;

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use api::Api;
use config::Config;
use container::{Container, Key};
use detector_client::policy::Policy;
use detector_core::{Reading, UnwatchedJob};
use discovery::Discovery;
use member::{Member, Origin};
use serde::Deserialize;
use serde_json::Value;

use super::{Checklist, Health, Host, PeerJob, ScheduledJob, Scheduler};
use crate::cluster::{ClusterConfig, JobKey};

#[derive(Default)]
pub struct Kubernetes {
    api: Arc<Api>,
    discovery: Discovery,
}

impl Scheduler for Kubernetes {
    fn table(&self) -> Option<&'static str> {
        Some("kubernetes")
    }

    fn configure(&mut self, table: Option<toml::de::ValueDeserializer>) -> Result<(), toml::de::Error> {
        self.api.configure(table.map(Config::deserialize).transpose()?);
        self.discovery.reconsider();
        Ok(())
    }

    fn policies(&self, site: Policy) -> Vec<(String, Policy)> {
        self.api.config().map(|config| config.policies(site)).unwrap_or_default()
    }

    fn check_files(&self) -> Result<()> {
        if let Some(path) = self.api.config().and_then(|config| config.kubeconfig.clone()) {
            api::read_kubeconfig(&path)?;
        }
        Ok(())
    }

    fn has_tenants(&self) -> bool {
        self.api.config().is_some()
    }

    fn prepare(&self, cluster: Option<&ClusterConfig>) -> Result<()> {
        self.api.config().map_or(Ok(()), |config| setup::prepare(&self.api, &config, cluster))
    }

    fn doctor(&self, _: &Path, checklist: &mut dyn Checklist) -> Option<Result<(JobKey, Vec<String>)>> {
        setup::examine(&self.api, &*self.api.config()?, checklist);
        None
    }

    fn sync(&mut self, host: &mut dyn Host) {
        self.discovery.sync(&self.api, host);
    }

    fn restore(&self, origin: &Value, host: &dyn Host) -> Option<Box<dyn ScheduledJob>> {
        let Origin::Kubernetes(spec) = Origin::deserialize(origin).ok()?;
        Some(Box::new(Member::new(spec, self.api.clone(), host)))
    }

    fn find_for_peer(&self, key: &JobKey, _: Option<&str>, host: &dyn Host) -> Option<PeerJob> {
        let Key { container } = key.parse()?;
        let watched = host.job(&container.job_name()).and_then(|job| job.scheduled_as::<Member>());
        let watched_as = watched.filter(|member| member.container().id == container.id).map(|_| container.job_name());
        let found = self.find_unwatched(&container);
        Some(PeerJob { watched_as, node: container.label, search: Box::new(|| found) })
    }

    fn add_health(&self, health: &mut Health) {
        self.api.add_health(health);
    }
}

impl Kubernetes {
    fn find_unwatched(&self, container: &Container) -> Reading<UnwatchedJob> {
        match self.discovery.is_running(container) {
            None => Reading::Unknown("its node's pods are not known".into()),
            Some(true) => Reading::Known(UnwatchedJob::HasProcesses),
            // It has just started or just ended. Either way the gang has changed.
            Some(false) => Reading::Known(UnwatchedJob::BeingPrepared),
        }
    }
}
