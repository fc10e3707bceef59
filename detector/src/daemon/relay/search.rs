//! Which nodes to ask about the job that a user names.

use std::collections::{BTreeMap, BTreeSet};

use detector_client::protocol::{Refusal, RefusalKind};

use super::Relay;
use crate::scheduler::Located;

pub struct Search {
    name: Option<String>,
    /// The scheduler has turned the name into `jobs`. Otherwise those are all of the user's, or unknown.
    is_resolved: bool,
    /// By the names that the nodes know.
    pub jobs: BTreeMap<String, Located>,
    pub nodes: Vec<String>,
}

impl Search {
    /// Whether the user means this job, or the job that it is a step of.
    pub fn covers(&self, job: &str, alias: Option<&str>, title: Option<&str>) -> bool {
        let whole = job.split('.').next().unwrap_or(job);
        self.means(job, alias, title) || self.means(whole, None, None)
    }

    pub fn means(&self, job: &str, alias: Option<&str>, title: Option<&str>) -> bool {
        match self.name.as_deref() {
            _ if self.is_resolved => self.jobs.contains_key(job),
            None => true,
            name => [Some(job), alias, title].contains(&name),
        }
    }

    /// What to ask the nodes for. `None` asks for all of the user's jobs.
    pub fn name_on_nodes(&self) -> Option<String> {
        if self.is_resolved {
            self.jobs.keys().next().filter(|_| self.jobs.len() == 1).cloned()
        } else {
            self.name.clone()
        }
    }

    /// Each node with each name to ask it for.
    pub fn names_by_node(&self) -> Vec<(String, Option<String>)> {
        if !self.is_resolved {
            return self.nodes.iter().map(|node| (node.clone(), self.name.clone())).collect();
        }
        self.jobs.values().flat_map(|it| it.nodes.iter().map(|node| (node.clone(), Some(it.job.clone())))).collect()
    }

    pub fn alias_of(&self, job: &str) -> Option<String> {
        self.jobs.get(job)?.alias.clone()
    }

    /// The jobs that the name is known to stand for.
    pub fn named(&self) -> impl Iterator<Item = &Located> {
        self.jobs.values().filter(|_| self.is_resolved)
    }
}

impl Relay {
    /// With `days`, also among the jobs that have ended. If the scheduler cannot tell, every node is asked.
    pub(super) async fn search(&self, uid: u32, name: Option<&str>, days: Option<u64>) -> Result<Search, Refusal> {
        let mut search =
            Search { name: name.map(String::from), is_resolved: false, jobs: BTreeMap::new(), nodes: Vec::new() };
        let mut failure = None;
        if let Some(directory) = &self.directory {
            let id = name.filter(|name| directory.is_id(name));
            let accounted = async { days.map(|days| directory.accounted(uid, id, days))?.await.into() };
            let (queued, accounted) = tokio::join!(directory.queued(uid, id), accounted);
            for answer in [Some(queued), accounted].into_iter().flatten() {
                answer.map(|found| search.add(found)).unwrap_or_else(|cause| failure = Some(cause));
            }
            search.is_resolved = id.is_some() && (failure.is_none() || !search.jobs.is_empty());
            if failure.is_none() || search.is_resolved {
                let wanted = search.jobs.values().filter(|it| days.is_some() || !it.has_ended);
                search.nodes = BTreeSet::from_iter(wanted.flat_map(|it| it.nodes.clone())).into_iter().collect();
                return Ok(search);
            }
        }
        search.nodes = self.config.all_nodes().await.map_err(|cause| {
            RefusalKind::Failed.because(format!("cannot find your job's nodes: {:#}", failure.unwrap_or(cause)))
        })?;
        Ok(search)
    }
}

impl Search {
    /// A requeued job has run on the nodes of all of its runs.
    fn add(&mut self, found: Vec<Located>) {
        for located in found {
            let known = self.jobs.entry(located.job.clone()).or_insert_with(|| located.clone());
            known.nodes = BTreeSet::from_iter(known.nodes.drain(..).chain(located.nodes)).into_iter().collect();
        }
    }
}
