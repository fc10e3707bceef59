//! A run that is one task of several, or in a job on several nodes, sees only its own part. That part may be silent
//! while the job is well.

use anyhow::Result;
use detector_client::policy::{Key, Policy, Scope, Settings};

const RANKS: [&str; 5] = ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "RANK", "SLURM_PROCID"];
const SIZES: [&str; 8] = [
    "SLURM_STEP_NUM_TASKS",
    "SLURM_JOB_NUM_NODES",
    "SLURM_NNODES",
    "SLURM_HET_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "WORLD_SIZE",
    "PBS_NUM_NODES",
];

#[derive(Debug, PartialEq)]
pub enum Part {
    Whole,
    First,
    Other,
}

impl Part {
    pub fn from_environment() -> Self {
        Self::of(|name| std::env::var(name).ok())
    }

    fn of(variable: impl Fn(&str) -> Option<String>) -> Self {
        let number = |name: &str| variable(name)?.parse::<u32>().ok();
        // A batch script has SLURM_NTASKS too, but what it starts without srun is all here.
        let is_script = variable("ENVIRONMENT").as_deref() == Some("BATCH") && variable("SLURM_STEP_ID").is_none();
        let mut sizes = SIZES.into_iter().chain((!is_script).then_some("SLURM_NTASKS"));
        if RANKS.into_iter().find_map(number).is_some_and(|rank| rank > 0) {
            Self::Other
        } else if sizes.any(|name| number(name).is_some_and(|size| size > 1)) {
            Self::First
        } else {
            Self::Whole
        }
    }

    /// The other tasks keep quiet, or a thousand ranks would each say the same.
    pub fn is_first(&self) -> bool {
        *self != Self::Other
    }

    /// Makes the policy report, unless this part stands for the job. Returns what to tell the user.
    pub fn restrain(&self, settings: &mut Settings) -> Result<Option<&'static str>> {
        let stands_for_job = *self == Self::First && Policy::default().with(settings).scope == Scope::Lead;
        if *self == Self::Whole || stands_for_job {
            return Ok(None);
        }
        settings.set(Key::OnStall, &["report"])?;
        settings.set(Key::OnBlocked, &["report"])?;
        Ok(Some(
            "this is one part of a parallel job, so a stall will only be reported: --scope lead judges the job by its first task",
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_environment_says_which_part_this_is() {
        let cases = [
            ("", Part::Whole),
            ("ENVIRONMENT=BATCH SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_NNODES=1", Part::Whole),
            ("ENVIRONMENT=BATCH SLURM_PROCID=0 SLURM_NNODES=2", Part::First),
            ("ENVIRONMENT=BATCH SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_NTASKS=8", Part::First),
            ("SLURM_PROCID=0 OMPI_COMM_WORLD_RANK=3", Part::Other),
        ];
        for (environment, part) in cases {
            let variable = |name: &str| {
                environment.split(' ').find_map(|it| Some(it.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
            };
            assert_eq!(Part::of(variable), part, "{environment}");
        }
    }
}
