//! Looks through a node's processes for signs of a job outside its cgroup. Without that, a node on which the cgroup is
//! missing or empty would pass for one on which the job is silent.

use std::fs;

use detector_core::{Reading, UnwatchedJob};

use super::conventions::STEP_DAEMON;
use super::job::SlurmJob;
use crate::cgroup::Hierarchies;
use crate::evidence::{Evidence, Findings, Listing, Subject};
use crate::process::{credentials, process_name, program};

/// What Open MPI, MPICH and Intel MPI start on each node, as the kernel shortens their names.
const MPI_DAEMONS: [&str; 5] = ["orted", "prted", "hydra_pmi_proxy", "pmi_proxy", "hydra_bstrap_pr"];

/// The evidence of a watched job outside its cgroup.
pub struct Strays(pub SlurmJob);

impl Evidence for Strays {
    fn read(&mut self, subject: &Subject, _: &Listing, findings: &mut Findings) {
        findings.sample.is_being_prepared = is_in_prolog(&self.0, subject.cgroup.is_some());
    }
}

/// For a job that another node asks about, and that is not watched here.
pub fn find_unwatched(job: &SlurmJob, hierarchies: &Hierarchies) -> Reading<UnwatchedJob> {
    if job.has_processes(hierarchies) {
        return Reading::Known(UnwatchedJob::HasProcesses);
    }
    match is_in_prolog(job, false) {
        Reading::Known(true) => Reading::Known(UnwatchedJob::BeingPrepared),
        Reading::Known(false) => Reading::Known(UnwatchedJob::Absent),
        Reading::Unknown(why) => Reading::Unknown(why),
    }
}

/// Whether the node is still running the job's Prolog. Unknown if the job may have processes that are not watched.
fn is_in_prolog(job: &SlurmJob, has_cgroup: bool) -> Reading<bool> {
    let entries = match fs::read_dir("/proc") {
        Ok(entries) => entries,
        Err(cause) => return Reading::Unknown(format!("cannot list /proc: {cause}")),
    };
    let mut pids = entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let found = pids.find_map(|pid| {
        let name = process_name(pid)?;
        let cgroups = || fs::read_to_string(format!("/proc/{pid}/cgroup")).ok();
        let is_step_daemon = name == STEP_DAEMON && was_started_by_root(pid);
        if is_step_daemon && !has_cgroup && serves(pid, job) && !is_another_nodes(&cgroups()?, &job.node) {
            return Some(Reading::Unknown(format!(
                "its cgroup cannot be found, though slurmstepd (pid {pid}) runs it"
            )));
        }
        let owner = credentials(pid)?;
        if MPI_DAEMONS.contains(&name.as_str()) && owner.uid == job.uid && !cgroups()?.contains("slurm") {
            return Some(Reading::Unknown(format!("its owner runs {name} (pid {pid}) outside Slurm's cgroups")));
        }
        // What a Prolog leaves running has its environment too, but not slurmd for a parent.
        let is_slurms_child =
            owner.uid == 0 && process_name(owner.parent)?.starts_with("slurm") && was_started_by_root(owner.parent);
        (is_slurms_child && is_prolog_of(pid, job)).then_some(Reading::Known(true))
    });
    found.unwrap_or(Reading::Known(false))
}

/// Any user can give a process the name of one of Slurm's. They can even give it to a setuid program that then makes
/// root its real user, so this goes by the real user at the time of the `exec`.
fn was_started_by_root(pid: u32) -> bool {
    let auxiliary_vector = fs::read(format!("/proc/{pid}/auxv")).unwrap_or_default();
    let (words, _) = auxiliary_vector.as_chunks::<8>();
    let (entries, _) = words.as_chunks::<2>();
    entries.contains(&[libc::AT_UID.to_ne_bytes(), 0u64.to_ne_bytes()])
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
