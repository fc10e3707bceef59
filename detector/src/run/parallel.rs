//! Detects a run that is only one part of a parallel job. That part may be silent while the job is healthy.

use detector_client::protocol::Part;

use crate::conventions::PMIX_RANK;
use crate::scheduler::CONVENTIONS;
use crate::{frameworks, os};

/// Those of PBS, Flux and Grid Engine.
const NODE_COUNTS: [&str; 3] = ["PBS_NUM_NODES", "FLUX_JOB_NNODES", "NHOSTS"];
/// Files with a host at the start of each line: those of PBS, LSF, Grid Engine, OAR and Cobalt.
const HOST_FILES: [&str; 5] = ["PBS_NODEFILE", "LSB_DJOB_HOSTFILE", "PE_HOSTFILE", "OAR_NODEFILE", "COBALT_NODEFILE"];

pub fn part_from_environment() -> Part {
    part_by(|name| Some(std::env::var_os(name).filter(|it| !it.is_empty())?.to_string_lossy().into_owned()))
}

fn part_by(variable: impl Fn(&str) -> Option<String>) -> Part {
    let number = |name: &str| variable(name)?.parse::<u32>().ok();
    let launchers = || frameworks::known().ranks.iter().filter(|it| it.node.is_none());
    let by_launcher = launchers().map(|it| it.rank.as_str()).chain([PMIX_RANK]).filter_map(number).max();
    // A launcher's ranks inherit the number of the scheduler's task that has started them.
    let by_scheduler = || CONVENTIONS.task_variables().map(|(rank, _)| rank).chain(["PBS_NODENUM"]).find_map(number);
    let mut sizes =
        launchers().filter_map(|it| it.size.as_deref()).chain(NODE_COUNTS).chain(CONVENTIONS.size_variables(&variable));
    if by_launcher.or_else(by_scheduler).is_some_and(|rank| rank > 0) {
        Part::Other
    } else if sizes.any(|name| number(name).is_some_and(|size| size > 1)) || may_have_other_hosts(&variable) {
        Part::First
    } else {
        Part::Whole
    }
}

/// For the schedulers that list a job's hosts without counting them. A list that cannot be read may hold several.
fn may_have_other_hosts(variable: &impl Fn(&str) -> Option<String>) -> bool {
    let file_has_one = |path: String| {
        let text = os::read_text_file(path.as_ref()).unwrap_or_default();
        is_one_host(text.lines().filter_map(|line| line.split_whitespace().next()))
    };
    !HOST_FILES.into_iter().filter_map(variable).all(file_has_one)
        || variable("LSB_HOSTS").is_some_and(|hosts| !is_one_host(hosts.split_whitespace()))
        || variable("LSB_MCPU_HOSTS").is_some_and(|pairs| !is_one_host(pairs.split_whitespace().step_by(2)))
        // A Flux batch script is not told its size, and its tasks are started by the broker, outside the run.
        || (variable("FLUX_URI").is_some() && variable("FLUX_JOB_SIZE").is_none())
}

fn is_one_host<'a>(mut hosts: impl Iterator<Item = &'a str>) -> bool {
    hosts.next().is_some_and(|first| hosts.all(|host| host == first))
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
            ("RANK=0 WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3", Part::Other),
            ("PBS_NODEFILE=/no/such/file", Part::First),
            ("PBS_NODEFILE=/dev/null", Part::First),
            ("LSB_HOSTS=a,a LSB_MCPU_HOSTS=a,2", Part::Whole),
            ("LSB_HOSTS=a,a,b", Part::First),
            ("LSB_MCPU_HOSTS=a,2,b,2", Part::First),
            ("NHOSTS=1", Part::Whole),
            ("NHOSTS=2", Part::First),
            ("FLUX_URI=local FLUX_JOB_SIZE=1 FLUX_JOB_NNODES=1 FLUX_TASK_RANK=0", Part::Whole),
            ("FLUX_URI=local", Part::First),
            ("FLUX_URI=local FLUX_JOB_SIZE=2 FLUX_TASK_RANK=1 SLURM_PROCID=0", Part::Other),
        ];
        for (environment, part) in cases {
            let variable = |name: &str| {
                environment.split(' ').find_map(|it| Some(it.strip_prefix(name)?.strip_prefix('=')?.replace(',', " ")))
            };
            assert_eq!(part_by(variable), part, "{environment}");
        }
    }
}
