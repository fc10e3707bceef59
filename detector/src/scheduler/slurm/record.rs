//! What the controller knows of a job, as `squeue` prints it.

use std::time::Duration;

use detector_client::duration;

use super::job::SlurmJob;
use crate::cluster::hostlist;

pub const FORMAT: &str = "--Format=JobID:|,JobArrayID:|,State:|,BatchFlag:|,HetJobID:|,NodeList:|,RestartCnt:|,\
                          BatchHost:|,Reason:|,Requeue:|,TimeLeft:|,admin_comment:|iostall-end";
const FIELDS: usize = 12;
pub const ENDED: [&str; 9] =
    ["COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "DEADLINE", "OUT_OF_MEMORY"];

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    /// `123_7` for a task of an array. One task has the array's own ID, and that alone would mean all of them.
    pub handle: String,
    pub state: String,
    pub nodes: String,
    pub is_batch: bool,
    pub may_requeue: bool,
    pub is_heterogeneous: bool,
    /// It is not heterogeneous, or is the first component.
    pub leads: bool,
    /// The node that runs the script.
    pub batch_host: Option<String>,
    /// `None` if it has no time limit.
    pub time_left: Option<Duration>,
    pub admin_comment: String,
    /// How often Slurm has started the job again, for any reason.
    pub restarts: u32,
    awaits_prolog: bool,
}

/// The rows that have every field.
pub fn rows(output: &str) -> impl Iterator<Item = [&str; FIELDS]> {
    let rows = output.split_inclusive("|iostall-end\n").filter_map(|row| row.strip_suffix("|iostall-end\n"));
    rows.filter_map(|row| row.splitn(FIELDS, '|').collect::<Vec<_>>().try_into().ok())
}

impl Record {
    pub fn parse(id: u32, output: &str) -> Option<Self> {
        let row = rows(output).find(|row| row[0].trim() == id.to_string())?;
        let [_, array_id, state, batch_flag, leader, nodes, restarts, batch_host, reason, requeue, left, _] =
            row.map(str::trim);
        let is_task = array_id.split_once('_').is_some_and(|(_, task)| task.parse::<u32>().is_ok());
        let leader = leader.parse::<u32>().ok().filter(|&leader| leader != 0);
        let is_batch = batch_flag.parse::<u32>().ok()? != 0;
        let is_word = |word: &&str| !word.is_empty() && word.bytes().all(|it| it.is_ascii_uppercase() || it == b'_');
        Some(Self {
            handle: if is_task { array_id.to_owned() } else { id.to_string() },
            state: Some(state).filter(is_word)?.to_owned(),
            nodes: nodes.to_owned(),
            is_batch,
            may_requeue: requeue != "0",
            is_heterogeneous: leader.is_some(),
            leads: leader.is_none_or(|leader| leader == id),
            batch_host: (is_batch && !["", "n/a", "(null)"].contains(&batch_host)).then(|| batch_host.to_owned()),
            // Under an hour it is minutes and seconds.
            time_left: duration::parse(left).or_else(|_| duration::parse(&format!("0:{left}"))).ok(),
            admin_comment: Some(row[FIELDS - 1]).filter(|it| *it != "(null)").unwrap_or_default().to_owned(),
            restarts: restarts.parse().ok()?,
            awaits_prolog: reason == "Prolog",
        })
    }

    /// Slurm calls a job RUNNING while its Prologs still run.
    pub fn is_running(&self) -> bool {
        self.state == "RUNNING" && !self.awaits_prolog
    }

    /// Whether the job has since been started again, or runs without the node that registered it.
    pub fn is_another_run_than(&self, job: &SlurmJob) -> bool {
        let lacks_node = || hostlist::expand(&self.nodes).is_ok_and(|names| !names.contains(&job.node));
        self.restarts != job.restarts || (self.is_running() && lacks_node())
    }

    /// The job as this record corrects it, if it does: its nodes, or the one that runs its script.
    pub fn correct(&self, job: &SlurmJob) -> Option<SlurmJob> {
        let with_nodes = job.with_nodes(&self.nodes);
        let latest = with_nodes.as_ref().unwrap_or(job);
        match self.batch_host.clone().filter(|host| job.step.is_none() && Some(host) != latest.lead().as_ref()) {
            Some(host) if latest.node_set().contains(&host) => {
                Some(SlurmJob { batch_host: Some(host), ..latest.clone() })
            }
            _ => with_nodes,
        }
    }

    /// `JOB` or `JOB.STEP`, as `scancel` takes it.
    pub fn name_of(&self, job: &SlurmJob) -> String {
        job.step.map_or_else(|| self.handle.clone(), |step| format!("{}.{step}", self.handle))
    }

    /// The owner of an array's task knows it as `5_0`, and Slurm soon forgets which job that was.
    pub fn alias_of(&self, job: &SlurmJob) -> Option<String> {
        self.handle.contains('_').then(|| self.name_of(job))
    }

    pub fn has_ended(&self) -> bool {
        ENDED.contains(&self.state.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_task_with_the_arrays_own_id_is_named_alone() {
        let output = "8|7_0|RUNNING|1|N/A|n1|0|n1|None|1|UNLIMITED|(null)|iostall-end\n\
                      7|7_1|RUNNING|1|N/A|n[1-2]|0|n2|None|1|9:05|a|b\nc|iostall-end\n";
        let record = Record::parse(7, output).unwrap();
        assert_eq!((record.handle.as_str(), record.admin_comment.as_str()), ("7_1", "a|b\nc"));
        assert!(record.is_running() && record.nodes == "n[1-2]" && record.is_batch && !record.is_heterogeneous);
        assert_eq!(Record::parse(9, output), None);
        let component = Record::parse(8, "8|8|RUNNING|1|7|n1|0|n1|None|1|1-02:00:00|(null)|iostall-end\n").unwrap();
        let left = [&Record::parse(8, output).unwrap(), &record, &component].map(|it| Some(it.time_left?.as_secs()));
        assert_eq!(left, [None, Some(545), Some(93_600)]);
        assert!(record.leads && component.is_heterogeneous && !component.leads);
    }

    #[test]
    fn a_row_with_a_field_that_makes_no_sense_is_no_record() {
        for row in
            ["7|7||1|N/A|n1|0|n1|None|1|", "7|7|RUNNING|yes|N/A|n1|0|n1|None|1|", "7|7|RUNNING|1|N/A|n1||n1|None|1|"]
        {
            assert_eq!(Record::parse(7, &format!("{row}|(null)|iostall-end\n")), None, "{row}");
        }
    }
}
