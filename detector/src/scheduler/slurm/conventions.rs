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

/// slurmstepd, and the `sleep` with which it holds the extern step open before 24.11. What runs in the `user` cgroup
/// of any other step is the job's, whatever it calls itself.
pub fn is_own_process(cgroup: &Path, name: &str) -> bool {
    let mut from_step = cgroup.iter().skip_while(|part| !part.as_encoded_bytes().starts_with(b"step_"));
    if from_step.next().is_some_and(|step| step == "step_extern") {
        return name == STEP_DAEMON || name == "sleep";
    }
    name == STEP_DAEMON && from_step.next().is_none_or(|part| part != "user")
}

fn size_variables(variable: Environment) -> Vec<&'static str> {
    // A batch script has SLURM_NTASKS too, but what it starts without srun is all on its node.
    let is_script = variable("ENVIRONMENT").as_deref() == Some("BATCH") && variable("SLURM_STEP_ID").is_none();
    let always = ["SLURM_STEP_NUM_TASKS", "SLURM_JOB_NUM_NODES", "SLURM_NNODES", "SLURM_HET_SIZE"];
    always.into_iter().chain((!is_script).then_some("SLURM_NTASKS")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_is_the_jobs_whatever_it_calls_itself() {
        let is_own = |cgroup: &str, name| is_own_process(&Path::new("/job_1").join(cgroup), name);
        assert!(["", "step_0/slurm", "step_extern/user/task_special"].iter().all(|it| is_own(it, STEP_DAEMON)));
        assert!(!["step_0/user/task_0", "step_batch/user/step_extern"].iter().any(|it| is_own(it, STEP_DAEMON)));
        assert!(is_own("step_extern/user/task_special", "sleep") && !is_own("step_0/user/step_extern", "sleep"));
    }
}
