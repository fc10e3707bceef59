//! Passes requests of the control socket to other nodes, on behalf of a user.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use detector_client::protocol::{JobRecord, Reply, Request};
use detector_client::text::printable;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::client::{ANSWER_TIMEOUT, Cluster, Peer};
use super::hostlist;
use super::wire::{Answer, JobKey, Order};

const REPLY_TIMEOUT: Duration = Duration::from_secs(8);
/// Longer than any `stack-timeout`.
const STACKS_TIMEOUT: Duration = Duration::from_secs(320);

/// What comes of asking a node for its history.
pub enum Fetched {
    Page {
        records: Vec<JobRecord>,
        notes: Vec<String>,
    },
    /// It has sent all, or will send no more.
    End(Result<()>),
}

/// Nodes of which the same is to be said.
#[derive(Default)]
pub struct NodesByRemark(BTreeMap<String, BTreeSet<String>>);

impl NodesByRemark {
    pub fn add(&mut self, node: &str, remark: &str) {
        self.0.entry(printable(remark)).or_default().insert(node.to_owned());
    }

    /// Without the node's address, so that all nodes with one fault stand together.
    pub fn add_failure(&mut self, node: &str, cause: &anyhow::Error) {
        self.add(node, &cause.root_cause().to_string());
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn count(&self) -> usize {
        self.nodes().count()
    }

    pub fn nodes(&self) -> impl Iterator<Item = &str> {
        self.0.values().flatten().map(String::as_str).collect::<BTreeSet<_>>().into_iter()
    }

    /// Each host list with its remark.
    pub fn lists(&self) -> impl Iterator<Item = (String, &str)> {
        let list = |nodes: &BTreeSet<String>| printable(&hostlist::compress(nodes.iter().map(String::as_str)));
        self.0.iter().map(move |(remark, nodes)| (list(nodes), remark.as_str()))
    }

    /// Lines such as `n[3-4] did not answer: REMARK`.
    pub fn lines(&self, verb: &str) -> Vec<String> {
        self.lists().map(|(nodes, remark)| format!("{nodes}{verb}: {remark}")).collect()
    }
}

impl Cluster {
    /// Each node with its reply, which may be a refusal, in no order.
    pub async fn request_all(
        &self,
        uid: u32,
        requests: impl IntoIterator<Item = (String, Request)>,
    ) -> Vec<(String, Result<Reply>)> {
        let mut asking = JoinSet::new();
        for (node, request) in requests {
            let cluster = self.clone();
            asking.spawn(async move {
                let _connection = cluster.order_connections.acquire().await;
                let reply = cluster.request(&node, uid, request).await;
                (node, reply)
            });
        }
        asking.join_all().await
    }

    /// Passes on the nodes' records as they come, until `take` fails.
    pub async fn fetch_history(
        &self,
        uid: u32,
        nodes: Vec<String>,
        (job, since): (Option<String>, Option<String>),
        mut take: impl FnMut(&str, Fetched) -> Result<()>,
    ) -> Result<()> {
        let (mut fetching, (sender, mut fetched)) = (JoinSet::new(), mpsc::channel(1));
        for node in nodes {
            let (cluster, sender, job, since) = (self.clone(), sender.clone(), job.clone(), since.clone());
            fetching.spawn(async move {
                // It is held until a page has been taken, which bounds the pages in memory.
                let _connection = cluster.order_connections.acquire().await;
                let pages = async {
                    let mut from = None;
                    loop {
                        let request = Request::History { job: job.clone(), since: since.clone(), from };
                        let (records, next, notes) = match cluster.request(&node, uid, request).await? {
                            Reply::History { records, next, notes } => (records, next, notes),
                            Reply::Error(refusal) => bail!(refusal),
                            _ => bail!("its reply makes no sense"),
                        };
                        sender.send((node.clone(), Fetched::Page { records, notes })).await?;
                        if next.is_none() {
                            return Ok(());
                        }
                        ensure!(next > from, "its pages do not advance");
                        from = next;
                    }
                };
                let end = Fetched::End(pages.await);
                let _ = sender.send((node, end)).await;
            });
        }
        drop(sender);
        while let Some((node, fetched)) = fetched.recv().await {
            take(&node, fetched)?;
        }
        Ok(())
    }

    async fn request(&self, node: &str, uid: u32, request: Request) -> Result<Reply> {
        let within = if matches!(request, Request::Stacks { .. }) { STACKS_TIMEOUT } else { REPLY_TIMEOUT };
        let order = Order::Request { uid, request: Box::new(request) };
        let peer = Peer { name: node.to_owned(), key: JobKey::default(), ip: None };
        match self.order_node(&peer, order, [ANSWER_TIMEOUT, within]).await? {
            Answer::Reply(reply) => Ok(*reply),
            other => Err(other.into_error()),
        }
    }
}
