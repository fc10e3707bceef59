//! Keeps a requeued job off the node that its stacks have singled out.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use detector_client::text::printable;
use tokio::time::sleep;
use tracing::{info, warn};

use super::commands::Commands;
use super::ending::COMPLETION_POLLS;
use super::record::Record;
use crate::cluster::hostlist;

impl Commands {
    pub async fn avoid(&self, node: &str, record: &Record) {
        let (job, shown) = (self.job.name(), printable(node));
        match self.exclude(node, record).await {
            Ok(()) => info!("job {job} will not run on {shown} again"),
            Err(cause) => warn!("job {job} may run on {shown} again, because {}", printable(&format!("{cause:#}"))),
        }
    }

    /// Slurm changes only a pending job, and holds a requeued one back for two minutes.
    async fn exclude(&self, node: &str, record: &Record) -> Result<()> {
        for seconds in COMPLETION_POLLS {
            sleep(Duration::from_secs(seconds)).await;
            let job = format!("--jobs={}", record.handle);
            let row = self.ask("squeue", &[&job, "--noheader", "--all", "--format=%T|%D|%x|%n|%P"]).await?;
            match row.trim().split('|').collect::<Vec<_>>()[..] {
                ["COMPLETING", ..] => {}
                ["PENDING", needed, excluded, required, partitions] => {
                    let partitions = format!("--partition={partitions}");
                    let offered = self.ask("sinfo", &[&partitions, "--noheader", "--format=%N"]).await?;
                    let list = exclusion(node, needed, excluded, required, &offered)?;
                    let (id, list) = (format!("JobId={}", record.handle), format!("ExcNodeList={list}"));
                    return self.ask("scontrol", &["update", &id, &list]).await.map(drop);
                }
                _ => bail!("it is no longer pending"),
            }
        }
        bail!("its last run has not ended")
    }

    async fn ask(&self, program: &str, arguments: &[&str]) -> Result<String> {
        self.wait_for_turn().await;
        self.execute(program, arguments).await.with_context(|| format!("{program} failed"))
    }
}

/// The job's excluded nodes with `node` added, unless it could then never start.
fn exclusion(node: &str, needed: &str, excluded: &str, required: &str, offered: &str) -> Result<String> {
    let names = |lists: &str| -> Result<BTreeSet<String>> {
        let lists = lists.split_whitespace().filter(|list| *list != "(null)");
        Ok(lists.map(hostlist::expand).collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect())
    };
    ensure!(!names(required)?.contains(node), "it asks for that node");
    let mut avoided = names(excluded)?;
    let before = if avoided.is_empty() { String::new() } else { format!("{excluded},") };
    avoided.insert(node.to_owned());
    let needed: usize = needed.split('-').next().unwrap_or_default().parse().context("its size is unknown")?;
    ensure!(names(offered)?.difference(&avoided).count() >= needed, "its partition has no node to spare");
    Ok(before + node)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_excluded_only_if_the_job_can_do_without_it() {
        let list = |needed, excluded, required| exclusion("n2", needed, excluded, required, "n[1-4]\n").ok();
        assert_eq!(list("3", "", ""), Some("n2".into()));
        assert_eq!(list("1", "n[3-4]", "n1"), Some("n[3-4],n2".into()));
        assert_eq!([list("4", "", ""), list("2", "n[3-4]", ""), list("2", "", "n[1-2]")], [None, None, None]);
    }
}
