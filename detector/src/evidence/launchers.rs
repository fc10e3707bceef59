//! Processes that start work outside the job's cgroup.

use detector_core::{Launchers, Reading};

use super::interface::{Evidence, Findings, Listing, Subject};
use crate::conventions::Conventions;
use crate::process::{credentials, process_name};

const REMOTE_SHELLS: [&str; 4] = ["ssh", "rsh", "pdsh", "clush"];
/// The task launchers of LSF, PBS, Grid Engine, Flux and Cray.
const SCHEDULERS_LAUNCHERS: [&str; 8] =
    ["blaunch", "jsrun", "pbs_tmrsh", "pbsdsh", "qrsh", "flux-job", "flux-exec", "aprun"];
/// Starts of names.
const PARALLEL_LAUNCHERS: [&str; 7] = ["mpirun", "mpiexec", "orterun", "prte", "charmrun", "horovodrun", "pdsh"];

/// Clients whose containers are started by a daemon, outside the job's cgroup.
const CONTAINER_CLIENTS: [&str; 7] = ["docker", "docker-compose", "podman", "nerdctl", "ctr", "crictl", "kubectl"];
/// The programs of PBS, Grid Engine, LSF, Flux, HTCondor and HyperQueue that submit jobs or ask about them.
const SCHEDULERS_CLIENTS: [&str; 12] = [
    "qstat",
    "qsub",
    "qacct",
    "bjobs",
    "bsub",
    "bwait",
    "bhist",
    "flux",
    "condor_q",
    "condor_wait",
    "condor_history",
    "hq",
];

/// Whether a job that keeps such a process, or keeps starting one, may be waiting for work that is done elsewhere.
pub fn reaches_other_jobs(name: &str, conventions: Conventions) -> bool {
    is_remote_shell(name)
        || CONTAINER_CLIENTS.contains(&name)
        || SCHEDULERS_CLIENTS.contains(&name)
        || conventions.is_client(name)
}

pub struct RunningLaunchers;

impl Evidence for RunningLaunchers {
    fn read(&mut self, subject: &Subject, listing: &Listing, findings: &mut Findings) {
        let processes = || listing.processes.iter();
        let found = Launchers {
            task_launcher: processes().any(|it| starts_tasks_elsewhere(it.pid, &it.name.short, subject.conventions)),
            remote_shell: processes().any(|it| is_remote_shell(&it.name.short)),
        };
        let problem = listing.problem.clone().filter(|_| found == Launchers::default());
        findings.sample.launchers = problem.map_or(Reading::Known(found), Reading::Unknown);
    }
}

fn is_remote_shell(name: &str) -> bool {
    REMOTE_SHELLS.contains(&name)
}

fn starts_tasks_elsewhere(pid: u32, name: &str, conventions: Conventions) -> bool {
    let is_launchers_child = || {
        let parent = credentials(pid).and_then(|it| process_name(it.parent));
        parent.is_some_and(|parent| PARALLEL_LAUNCHERS.iter().any(|start| parent.starts_with(start)))
    };
    SCHEDULERS_LAUNCHERS.contains(&name)
        || conventions.is_launcher(name)
        || (is_remote_shell(name) && is_launchers_child())
}
