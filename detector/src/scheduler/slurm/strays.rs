//! Looks through a node's processes for signs of a job outside its cgroup. Without that, a node on which the cgroup is
//! missing or empty would pass for one on which the job is silent.

use std::fs;

use super::{STEP_DAEMON, SlurmJob};
use crate::process::{credentials, process_name, program};

/// What Open MPI, MPICH and Intel MPI start on each node, as the kernel shortens their names.
const MPI_DAEMONS: [&str; 5] = ["orted", "prted", "hydra_pmi_proxy", "pmi_proxy", "hydra_bstrap_pr"];

#[derive(Debug)]
pub enum Stray {
    /// The node is still running the job's Prolog.
    Prolog,
    /// With a description.
    Process(String),
}

pub fn find(job: &SlurmJob, has_cgroup: bool) -> Option<Stray> {
    let entries = match fs::read_dir("/proc") {
        Ok(entries) => entries,
        Err(cause) => return Some(Stray::Process(format!("cannot list /proc: {cause}"))),
    };
    let mut pids = entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.find_map(|pid| {
        let name = process_name(pid)?;
        let cgroups = || fs::read_to_string(format!("/proc/{pid}/cgroup")).ok();
        if name == STEP_DAEMON && !has_cgroup && serves(pid, job) && !is_another_nodes(&cgroups()?, &job.node) {
            return Some(Stray::Process(format!("its cgroup cannot be found, though slurmstepd (pid {pid}) runs it")));
        }
        let owner = credentials(pid)?;
        if MPI_DAEMONS.contains(&name.as_str()) && owner.uid == job.uid && !cgroups()?.contains("slurm") {
            return Some(Stray::Process(format!("its owner runs {name} (pid {pid}) outside Slurm's cgroups")));
        }
        // What a Prolog leaves running has its environment too, but not slurmd for a parent.
        let is_slurms_child = owner.uid == 0 && process_name(owner.parent)?.starts_with("slurm");
        (is_slurms_child && is_prolog_of(pid, job)).then_some(Stray::Prolog)
    })
}

/// Its title is `slurmstepd: [JOB.STEP]`.
fn serves(pid: u32, job: &SlurmJob) -> bool {
    let title = String::from_utf8_lossy(&program(pid)).into_owned();
    let mut parts = title.split(['[', '.', '+', ' ', ']']).filter(|part| !part.is_empty()).skip(1);
    parts.next().is_some_and(|id| id == job.id.to_string() || Some(id) == job.sluid.as_deref())
        && job.step.is_none_or(|step| parts.next() == Some(&step.to_string()))
}

/// One machine can run several slurmd.
fn is_another_nodes(cgroups: &str, node: &str) -> bool {
    let parts = cgroups.split(['/', '\n']);
    parts.filter_map(|part| part.strip_suffix("_slurmstepd.scope").or(part.strip_prefix("slurm_"))).any(|it| it != node)
}

fn is_prolog_of(pid: u32, job: &SlurmJob) -> bool {
    let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    let has = |entry: String| environment.split(|&byte| byte == 0).any(|it| it == entry.as_bytes());
    has("SLURM_SCRIPT_CONTEXT=prolog_slurmd".into())
        && has(format!("SLURM_JOB_ID={}", job.id))
        && has(format!("SLURMD_NODENAME={}", job.node))
}
