//! The nodes of a job that a scheduler's hooks watch with `iostall watch --nodes`.

use std::collections::BTreeSet;

use detector_client::protocol::{Refusal, RefusalKind};
use detector_client::text::quoted;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::cluster::{JobKey, Peer, hostlist};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Nodes {
    /// The lead comes first.
    pub names: Vec<String>,
    /// This node, as the list spells it.
    pub own: String,
}

/// How one node names the job to another.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Key {
    pub watch: String,
    /// A hash of the lead and the set of nodes. Nodes that disagree on those must not judge a job together.
    nodes: String,
    /// The node that is asked.
    pub node_listed: String,
}

impl Nodes {
    /// A name may be repeated, as in a file with a line for each core.
    pub fn parse(list: &str, this_node: &str) -> Result<Self, Refusal> {
        let mut names =
            hostlist::expand(list).map_err(|cause| RefusalKind::Invalid.because(format!("nodes: {cause}")))?;
        let mut seen = BTreeSet::new();
        names.retain(|name| seen.insert(name.clone()));
        let in_a_domain: Vec<_> = names.iter().filter(|name| name.split('.').next() == Some(this_node)).collect();
        let own = match in_a_domain[..] {
            _ if seen.contains(this_node) => this_node.to_owned(),
            [name] => name.clone(),
            _ => {
                return Err(RefusalKind::Invalid.because(format!(
                    "this node, {}, is not among the nodes {}: add it, or set cluster.node to its name there",
                    quoted(this_node),
                    quoted(list)
                )));
            }
        };
        Ok(Self { names, own })
    }

    pub fn lead(&self) -> Option<&String> {
        self.names.first()
    }

    fn hash(&self) -> String {
        let text = serde_json::json!((self.lead(), BTreeSet::from_iter(&self.names))).to_string();
        hex::encode(&Sha256::digest(text)[..16])
    }

    /// The key by which this node is asked.
    pub fn key(&self, job: &str) -> Key {
        Key { watch: job.to_owned(), nodes: self.hash(), node_listed: self.own.clone() }
    }

    pub fn peers(&self, job: &str) -> Vec<Peer> {
        let nodes = self.hash();
        let peer = |name: &String| {
            let key = Key { watch: job.to_owned(), nodes: nodes.clone(), node_listed: name.clone() };
            Peer { name: name.clone(), key: JobKey::new(&key), ip: None }
        };
        self.names.iter().filter(|name| **name != self.own).map(peer).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_reads_the_same_however_a_scheduler_spells_it() {
        let key = |list| Nodes::parse(list, "n2").unwrap().key("7");
        for list in ["n1,n2,n3", "n1\nn1\nn2\r\nn3\n", " n1 n3, n2"] {
            assert_eq!(key(list), key("n[1-3]"), "{list}");
        }
        assert_ne!(key("n2,n1,n3"), key("n[1-3]"), "it has another lead");
        assert_ne!(key("n[1-2]"), key("n[1-3]"));
    }

    #[test]
    fn this_node_is_found_by_its_short_name_only_if_that_is_clear() {
        let own = |list| Nodes::parse(list, "n2").map(|nodes| nodes.own).ok();
        assert_eq!(own("n1.hpc,n2.hpc").as_deref(), Some("n2.hpc"));
        assert_eq!([own("n2.a,n2.b"), own("n1,n20"), own("")], [None, None, None]);
    }
}
