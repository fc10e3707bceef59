//! Asks all nodes at once, for the commands that take `--cluster`.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use detector_client::connection;
use detector_client::protocol::{Reply, Request};
use tokio::runtime::Runtime;

use super::args::Scope;
use crate::cluster::{Cluster, NodesByRemark, hostlist};
use crate::daemon::ConfigSource;
use crate::os;

/// The daemon here only helps to find the configuration, and must not hold up the brake.
const LOCAL_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Nodes {
    pub cluster: Cluster,
    pub names: Vec<String>,
    pub runtime: Runtime,
}

impl Nodes {
    pub fn find(socket: &Path, scope: &Scope) -> Result<Self> {
        ensure!(nix::unistd::geteuid().is_root(), "only root may ask the whole cluster: use sudo");
        let of_daemon = || match connection::call(socket, LOCAL_TIMEOUT, &Request::Node) {
            Ok(Reply::Node(node)) => node.config_file,
            _ => None,
        };
        let config =
            ConfigSource { config: scope.config.clone().or_else(of_daemon), ..ConfigSource::default() }.load()?;
        let table = config.cluster.clone();
        let table = table.context("the configuration has no [cluster] table: add the nodes' table, or use --config")?;
        let (cluster, runtime) =
            (Cluster::load(table)?, tokio::runtime::Builder::new_current_thread().enable_all().build()?);
        let names = if scope.nodes.is_empty() {
            runtime.block_on(config.all_nodes()).context("name the nodes with --nodes")?
        } else {
            let lists = scope.nodes.iter().flat_map(|it| it.split_whitespace()).map(|it| it.trim_matches(','));
            lists.map(hostlist::expand).collect::<Result<Vec<_>, _>>().context("--nodes")?.concat()
        };
        ensure!(!names.is_empty(), "the list of nodes is empty");
        os::allow_all_files();
        Ok(Self { cluster, names: BTreeSet::from_iter(names).into_iter().collect(), runtime })
    }

    /// The replies, and the nodes that were silent or refused.
    pub fn ask(&self, request: &Request) -> (Vec<(String, Reply)>, NodesByRemark) {
        let requests = self.names.iter().map(|node| (node.clone(), request.clone()));
        let (mut replies, mut failed) = (Vec::new(), NodesByRemark::default());
        for (node, reply) in self.runtime.block_on(self.cluster.request_all(0, requests)) {
            match reply {
                Ok(Reply::Error(refusal)) => failed.add_failure(&node, &anyhow!(refusal)),
                Ok(reply) => replies.push((node, reply)),
                Err(cause) => failed.add_failure(&node, &cause),
            }
        }
        (replies, failed)
    }

    /// Says how many nodes obeyed, and fails unless all did.
    pub fn order(&self, request: &Request, done: &str) -> Result<ExitCode> {
        let ((replies, failed), mut noted) = (self.ask(request), NodesByRemark::default());
        for (node, reply) in &replies {
            let Reply::Done { notes } = reply else { continue };
            for note in notes.iter() {
                noted.add(node, note);
            }
        }
        let count = format!("{} of {} nodes {done}", replies.len(), self.names.len());
        let lines = [vec![count], noted.lines(""), failed.lines(" did not obey")].concat();
        // The exit status must tell of a failure even if nobody reads this.
        let _ = writeln!(std::io::stdout(), "{}", lines.join("\n"));
        Ok(if failed.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

impl Drop for Nodes {
    fn drop(&mut self) {
        // A name lookup that is stuck would otherwise hold up the exit.
        if let Ok(idle) = tokio::runtime::Builder::new_current_thread().build() {
            std::mem::replace(&mut self.runtime, idle).shutdown_background();
        }
    }
}
