//! Whether this node can ask other nodes about a job.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use crate::cluster::{Cluster, ClusterConfig, JobKey, Peer};
use crate::os;
use crate::scheduler::Checklist;

/// Enough to show that nodes reach each other, without a storm when every node is checked at once.
const PEERS_TRIED: usize = 16;

/// `listed` holds a key that names no job, and the scheduler's nodes.
pub fn examine(config: Option<&ClusterConfig>, listed: Result<(JobKey, Vec<String>)>, checklist: &mut dyn Checklist) {
    let Some(config) = config else {
        return checklist
            .note("cluster key", "there is no [cluster] table, so jobs on several nodes are only reported");
    };
    let cluster = match Cluster::load(config.clone()) {
        Ok(cluster) => cluster,
        Err(cause) => return checklist.check("cluster key", Err(cause)),
    };
    checklist.check("cluster key", Ok(config.key_file.display().to_string()));
    let ask = || {
        let (key, names) = listed?;
        let names = BTreeSet::from_iter(names);
        let tried: Vec<String> = names.iter().step_by(names.len().div_ceil(PEERS_TRIED).max(1)).cloned().collect();
        let answers = os::block_on(async { Ok(cluster.ask(Peer::all(&key, tried)).await) })?;
        let silent: Vec<String> =
            answers.iter().filter_map(|(node, it)| Some(format!("{node}: {}", it.why_unknown()?))).collect();
        ensure!(
            silent.is_empty(),
            "{}. Start iostall there with the same key, and open port {}",
            silent.join("; "),
            config.listen.port()
        );
        Ok(format!("{} of the {} nodes were tried, and answer", answers.len(), names.len()))
    };
    checklist.check("peers", ask());
}
