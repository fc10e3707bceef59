//! How launchers and schedulers name their processes and variables, as data for modules that must not depend on them.

use std::path::Path;

/// The name of the helper that tells `iostall run` whether a signal went to its whole process group.
pub const SIGNAL_PROBE_NAME: &str = "io-witness";
/// The name of the inspector. It reads a job's stacks from inside the job's cgroup.
pub const INSPECTOR_NAME: &str = "io-stacks";

/// Launchers and schedulers both set it.
pub const PMIX_RANK: &str = "PMIX_RANK";

/// Reads an environment variable.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

pub struct SchedulerConventions {
    /// Its programs that can run inside a job's cgroup. Their I/O is never the job's progress.
    pub daemons: &'static [&'static str],
    /// Whether a process with this name, in this cgroup, is the scheduler's and not the job's.
    pub is_own_process: fn(&Path, &str) -> bool,
    /// Those of its own processes that write the job's output for it.
    pub output_writers: &'static [&'static str],
    /// Its programs that start tasks outside the caller's cgroup.
    pub launchers: &'static [&'static str],
    /// Its programs that submit other jobs or ask about them.
    pub clients: &'static [&'static str],
    /// The environment variable that holds a task's rank, and the one that only a task has, with their number.
    pub task_variables: Option<(&'static str, &'static str)>,
    /// Those that count the tasks or nodes of a job with this environment.
    pub size_variables: fn(Environment) -> Vec<&'static str>,
}

/// Those of all schedulers together, since `iostall run` can be used inside any scheduler's job.
#[derive(Clone, Copy)]
pub struct Conventions(pub &'static [SchedulerConventions]);

impl Conventions {
    pub fn daemons(self) -> impl Iterator<Item = &'static str> {
        self.0.iter().flat_map(|it| it.daemons).copied()
    }

    /// Whether the process is in the job's cgroup, but is no part of the job.
    pub fn is_bystander(self, cgroup: &Path, name: &str) -> bool {
        [SIGNAL_PROBE_NAME, INSPECTOR_NAME].contains(&name) || self.0.iter().any(|it| (it.is_own_process)(cgroup, name))
    }

    pub fn writes_output(self, name: &str) -> bool {
        self.0.iter().any(|it| it.output_writers.contains(&name))
    }

    pub fn is_launcher(self, name: &str) -> bool {
        self.0.iter().any(|it| it.launchers.contains(&name))
    }

    pub fn is_client(self, name: &str) -> bool {
        self.0.iter().any(|it| it.clients.contains(&name))
    }

    pub fn task_variables(self) -> impl Iterator<Item = (&'static str, &'static str)> {
        self.0.iter().filter_map(|it| it.task_variables)
    }

    pub fn size_variables(self, environment: Environment) -> Vec<&'static str> {
        self.0.iter().flat_map(|it| (it.size_variables)(environment)).collect()
    }
}
