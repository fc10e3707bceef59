//! The `[cluster]` table: how nodes reach each other.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use serde::Deserialize;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct ClusterConfig {
    pub key_file: PathBuf,
    pub listen: SocketAddr,
    /// This node's name in the scheduler, if it is not the short host name.
    pub node: Option<String>,
    /// Another node's host name, with `{node}` for its name in the scheduler.
    pub host: Option<String>,
    /// `HOST:PORT` for the nodes that `host` and the port of `listen` do not fit.
    #[serde(default)]
    pub addresses: BTreeMap<String, String>,
    /// A host list of all nodes, in place of the scheduler's.
    pub nodes: Option<String>,
}

impl ClusterConfig {
    pub fn address_of(&self, node: &str) -> String {
        self.addresses.get(node).cloned().unwrap_or_else(|| {
            format!("{}:{}", self.host.as_deref().unwrap_or("{node}").replace("{node}", node), self.listen.port())
        })
    }
}

pub fn short_host_name() -> String {
    let name = nix::unistd::gethostname().unwrap_or_default();
    name.to_string_lossy().split('.').next().unwrap_or_default().to_owned()
}
