//! A Slurm job or step as one node knows it, and where Slurm keeps its cgroups.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use detector_client::protocol::Part;
use detector_core::{CgroupLifetime, Nesting, Placement, Profile};
use serde::{Deserialize, Serialize};

use super::comment::{self, Asked};
use super::conventions::is_own_process;
use crate::cgroup::{Cgroup, Hierarchies, Version};
use crate::cluster::{JobKey, hostlist};

/// The components of a heterogeneous step whose cgroups are looked for.
pub const MAX_COMPONENTS: u32 = 16;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SlurmJob {
    pub id: u32,
    /// Set if only this step is watched.
    pub step: Option<u32>,
    /// Tells the runs of a requeued job apart.
    pub run: String,
    /// From 26.05, the name of the job's cgroup.
    pub sluid: Option<String>,
    pub uid: u32,
    /// The name that its owner gave it, where Slurm tells the prolog.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub title: Option<String>,
    pub user: String,
    pub partition: String,
    pub account: String,
    /// Slurm tells the prolog from 26.05.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub qos: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reservation: Option<String>,
    /// How many nodes the whole job has, even if this is a step or `nodes` is in doubt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster: Option<String>,
    pub restarts: u32,
    pub heterogeneous: bool,
    /// This node, and the host list of the job or step.
    pub node: String,
    pub nodes: String,
    /// Without `PrologFlags=Alloc`, the prolog is told only the nodes of the step that first reaches this one. The
    /// controller then has to confirm the list before anything is decided.
    pub nodes_in_doubt: bool,
    /// The node that runs the script, once that is known. `sbatch --batch` can make it another than the first.
    pub batch_host: Option<String>,
    pub comment: Option<String>,
    /// The text of `--iostall`.
    pub option: Option<String>,
    /// Whether it is watched at its owner's request.
    pub asked: bool,
    pub conf: Option<String>,
    pub slice: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StepKind {
    /// First, so that the script is dead before it can go on to its next step.
    Batch,
    Other,
}

/// How a registration stores the job.
#[derive(Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Origin {
    Slurm(SlurmJob),
}

/// How one node names the job to another.
#[derive(Serialize, Deserialize)]
pub struct Key {
    job: u32,
    step: Option<u32>,
    /// Tells the runs of a requeued job apart.
    restarts: u32,
    /// With these three, a node that does not know the job can still find its cgroup.
    uid: u32,
    sluid: Option<String>,
    slice: Option<String>,
}

impl Key {
    pub fn job_on(self, node: String) -> SlurmJob {
        let Self { job, step, restarts, uid, sluid, slice } = self;
        SlurmJob { id: job, step, restarts, uid, sluid, slice, node, ..SlurmJob::default() }
    }
}

impl SlurmJob {
    pub fn name(&self) -> String {
        self.step.map_or_else(|| self.id.to_string(), |step| format!("{}.{step}", self.id))
    }

    pub fn request(&self) -> Asked {
        match (&self.option, &self.comment) {
            (Some(option), _) => Asked::from_text(option),
            (None, Some(comment)) => comment::request_in(comment),
            (None, None) => Asked::Nothing,
        }
    }

    /// `None` if the host list cannot be read.
    pub fn node_names(&self) -> Option<Vec<String>> {
        if self.nodes == self.node {
            return Some(vec![self.node.clone()]);
        }
        hostlist::expand(&self.nodes).ok().filter(|names| names.contains(&self.node))
    }

    /// `None` if it is not known.
    pub fn job_size(&self) -> Option<u32> {
        let listed = || self.node_names().filter(|_| !self.nodes_in_doubt && self.step.is_none());
        self.size.or_else(|| Some(listed()?.len() as u32))
    }

    pub fn spans_nodes(&self) -> bool {
        self.node_names().is_some_and(|names| names.len() > 1)
    }

    pub fn other_nodes(&self) -> Vec<String> {
        self.node_names().unwrap_or_default().into_iter().filter(|name| *name != self.node).collect()
    }

    pub fn node_set(&self) -> BTreeSet<String> {
        self.node_names().into_iter().flatten().collect()
    }

    /// The job as its cgroup corrects it, if it does: the script may turn out to run here, or a step to have
    /// components on nodes that its host list leaves out.
    pub fn corrected_by_cgroup(&self, cgroup: &Cgroup) -> Option<Self> {
        if self.step.is_some() {
            let is_part = cgroup.name().contains('+') && self.nodes == self.node && !self.heterogeneous;
            return is_part.then(|| Self { heterogeneous: true, ..self.clone() });
        }
        let has_script = self.batch_host.is_none() && self.nodes != self.node && cgroup.child("step_batch").is_ok();
        has_script.then(|| Self { batch_host: Some(self.node.clone()), ..self.clone() })
    }

    /// The job with the host list that the controller gives, if that is news.
    pub fn with_nodes(&self, allocated: &str) -> Option<Self> {
        if !self.nodes_in_doubt && allocated == self.nodes {
            return None;
        }
        let whole = Self { nodes: allocated.to_owned(), nodes_in_doubt: false, ..self.clone() };
        if self.step.is_none() {
            // The controller may sort the list, so the same nodes in another order are no correction.
            let differs = whole.node_names().is_some() && whole.node_set() != self.node_set();
            return (self.nodes_in_doubt || differs).then_some(whole);
        }
        // A step that names other nodes than the job's is left with none, and so is only reported.
        let nodes = if self.node_set().is_subset(&whole.node_set()) { self.nodes.clone() } else { String::new() };
        self.nodes_in_doubt.then_some(Self { nodes, ..whole })
    }

    /// The node that decides: the batch host, or else the first. `None` if the host list cannot be read.
    pub fn lead(&self) -> Option<String> {
        self.batch_host.clone().or_else(|| self.node_names()?.into_iter().next())
    }

    pub fn is_lead(&self) -> bool {
        self.lead().is_none_or(|lead| lead == self.node)
    }

    pub fn profile(&self) -> Profile {
        let placement = Placement {
            node_count: self.node_names().map(|names| names.len()),
            membership: 0,
            nodes_in_doubt: self.nodes_in_doubt,
            leads: self.is_lead(),
            is_component: self.heterogeneous,
        };
        let key = self.id.to_string();
        Profile {
            placement: Some(placement),
            cgroup: CgroupLifetime::ComesAndGoes,
            nesting: Some(if self.step.is_some() { Nesting::Step(key) } else { Nesting::Job(key) }),
            can_requeue: true,
            // The steps that `srun` starts are inside the job's cgroup.
            tasks_escape: false,
            part: Part::Whole,
            learns: false,
            volumes: None,
        }
    }

    pub fn key(&self) -> JobKey {
        let Self { id, step, restarts, uid, sluid, slice, .. } = self.clone();
        JobKey::new(&Key { job: id, step, restarts, uid, sluid, slice })
    }

    /// Every path at which some release or build of Slurm would put the cgroup.
    pub fn cgroup_candidates(&self, hierarchies: &Hierarchies) -> Vec<PathBuf> {
        let by_id = format!("job_{}", self.id);
        let mut paths = Vec::new();
        for (version, mount) in hierarchies.mount_points() {
            if version == Version::V1Freezer {
                let roots = ["slurm".to_owned(), format!("slurm_{}", self.node)];
                paths.extend(roots.map(|root| mount.join(root).join(format!("uid_{}", self.uid)).join(&by_id)));
                continue;
            }
            for scope in ["slurmstepd.scope".to_owned(), format!("{}_slurmstepd.scope", self.node)] {
                let scope = mount.join(self.slice.as_deref().unwrap_or("system.slice")).join(scope);
                paths.extend(self.sluid.iter().chain([&by_id]).map(|job| scope.join(job)));
            }
        }
        if let Some(step) = self.step {
            let components = (0..MAX_COMPONENTS).map(|component| format!("step_{step}+{component}"));
            let names: Vec<String> = [format!("step_{step}")].into_iter().chain(components).collect();
            return names.iter().flat_map(|name| paths.iter().map(move |job| job.join(name))).collect();
        }
        paths
    }

    /// The cgroups that hold only the user's processes. Killing the job's own would kill slurmstepd and leave the
    /// job running for ever, and the extern step is Slurm's to end.
    pub fn user_cgroups(&self, watched: &Arc<Cgroup>) -> Vec<(StepKind, Arc<Cgroup>)> {
        let steps =
            if self.step.is_some() { vec![watched.clone()] } else { watched.children().map(Arc::new).collect() };
        let user_part = |step: Arc<Cgroup>| {
            let kind = match step.name().strip_prefix("step_")?.split('+').next()? {
                "extern" => return None,
                "batch" => StepKind::Batch,
                _ => StepKind::Other,
            };
            Some((kind, if step.identity().version == Version::V2 { Arc::new(step.child("user").ok()?) } else { step }))
        };
        let mut found: Vec<_> = steps.into_iter().filter_map(user_part).collect();
        found.sort_by_key(|(kind, _)| *kind);
        found
    }

    /// Whether the user has a process on this node.
    pub fn has_processes(&self, hierarchies: &Hierarchies) -> bool {
        let mut found = false;
        for cgroup in self.cgroup_candidates(hierarchies).iter().filter_map(|path| Cgroup::open(path).ok()) {
            cgroup.walk(&mut |cgroup| {
                let is_users =
                    |pid| crate::process::process_name(pid).is_some_and(|name| !is_own_process(cgroup.path(), &name));
                found = found || cgroup.own_processes().into_iter().any(is_users);
            });
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use detector_client::policy::Scope;

    use super::*;
    use detector_core::Role;

    #[test]
    fn only_a_first_node_that_can_see_the_whole_job_decides() {
        let cases = [
            ("n1", "n1", false, Scope::Job, false, Role::Scheduled),
            ("n09", "n[09-11],gpu1", false, Scope::Job, true, Role::Lead),
            ("n10", "n[09-11]", false, Scope::Lead, true, Role::Follower),
            ("n1", "n[1-2]", false, Scope::Job, false, Role::Isolated),
            ("n1", "n[1-2]", false, Scope::Lead, false, Role::Scheduled),
            ("n1", "n1", true, Scope::Job, true, Role::Isolated),
            ("n1", "n[1-", false, Scope::Job, true, Role::Isolated),
            ("n1", "n[1-4000000000]", false, Scope::Lead, true, Role::Isolated),
            ("n1", "n1,a[1-300]b[1-300]", false, Scope::Job, true, Role::Isolated),
            ("n1", "", false, Scope::Job, true, Role::Isolated),
        ];
        for (node, nodes, heterogeneous, scope, has_key, role) in cases {
            let job = SlurmJob { node: node.into(), nodes: nodes.into(), heterogeneous, ..SlurmJob::default() };
            assert_eq!(job.profile().role(scope, has_key), role, "{node} of {nodes}");
        }
    }

    #[test]
    fn the_controller_corrects_a_host_list_that_was_a_steps() {
        let role_after = |step, nodes: &str, nodes_in_doubt, allocated| {
            let job = SlurmJob { step, node: "n2".into(), nodes: nodes.into(), nodes_in_doubt, ..SlurmJob::default() };
            job.with_nodes(allocated).map(|job| job.profile().role(Scope::Job, true))
        };
        assert_eq!(role_after(None, "n2", true, "n[1-2]"), Some(Role::Follower));
        assert_eq!(role_after(None, "n2", false, "n[2-3]"), Some(Role::Lead));
        assert_eq!(role_after(None, "n[2-3]", false, "n2"), Some(Role::Scheduled), "it has given up a node");
        assert_eq!(role_after(None, "n2,n1", false, "n[1-2]"), None);
        assert_eq!(role_after(Some(0), "n[2-3]", true, "n[1-3]"), Some(Role::Lead));
        assert_eq!(role_after(Some(0), "n2,elsewhere", true, "n[1-3]"), Some(Role::Isolated));
    }
}
