//! Slurm's own processes, and the environment that it gives to tasks.

use std::path::Path;

use crate::conventions::{Environment, SchedulerConventions};

pub const STEP_DAEMON: &str = "slurmstepd";

pub const CONVENTIONS: SchedulerConventions = SchedulerConventions {
    daemons: &[STEP_DAEMON, "slurmd"],
    is_own_process,
    output_writers: &[STEP_DAEMON],
    launchers: &["srun"],
    clients: &["squeue", "sacct", "scontrol", "sbatch", "salloc"],
    task_variables: Some(("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")),
    size_variables,
};

/// slurmstepd, and the `sleep` with which it holds the extern step open before 24.11.
pub fn is_own_process(cgroup: &Path, name: &str) -> bool {
    name == STEP_DAEMON || (name == "sleep" && cgroup.iter().any(|part| part == "step_extern"))
}

fn size_variables(variable: Environment) -> Vec<&'static str> {
    // A batch script has SLURM_NTASKS too, but what it starts without srun is all on its node.
    let is_script = variable("ENVIRONMENT").as_deref() == Some("BATCH") && variable("SLURM_STEP_ID").is_none();
    let always = ["SLURM_STEP_NUM_TASKS", "SLURM_JOB_NUM_NODES", "SLURM_NNODES", "SLURM_HET_SIZE"];
    always.into_iter().chain((!is_script).then_some("SLURM_NTASKS")).collect()
}
