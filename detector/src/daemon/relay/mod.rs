//! A login node's daemon. It watches nothing: it finds the nodes of a user's job, and asks them in that user's name.
//! Each node checks for itself that the job is the user's.

mod ended;
mod live;
mod search;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use detector_client::protocol::{NodeStatus, Refusal, RefusalKind, Reply, Request};
use tracing::{error, info};

use super::config::Config;
use super::message::{Mailbox, Message};
use super::server::RateLimit;
use crate::caller::Response;
use crate::cluster::{Cluster, NodesByRemark};
use crate::scheduler::Directory;

struct Relay {
    config: Config,
    cluster: Cluster,
    directory: Option<Box<dyn Directory>>,
}

/// What has come back from the nodes.
#[derive(Default)]
struct Replies {
    /// Without those that have no such job.
    answered: Vec<(String, Reply)>,
    refused: Vec<(String, Refusal)>,
    silent: NodesByRemark,
}

impl Replies {
    fn gaps(&self) -> Vec<String> {
        let mut refused = NodesByRemark::default();
        for (node, refusal) in &self.refused {
            refused.add(node, &refusal.message);
        }
        [self.silent.lines(" did not answer"), refused.lines(" refused")].concat()
    }

    /// For when nothing was found. While a node is silent, that is not known to be the truth.
    fn nothing(&self, message: &str) -> Refusal {
        match self.gaps().join("; ").as_str() {
            "" => RefusalKind::NoJob.because(message),
            gaps => RefusalKind::Failed.because(format!("nothing was found, but {gaps}")),
        }
    }
}

/// Returns what takes the place of the engine.
pub fn start(config: Config) -> Result<Mailbox> {
    let (mut relay, (mailbox, messages)) = (Relay::new(config)?, Mailbox::new());
    let mut rate_limits: HashMap<u32, Arc<RateLimit>> = HashMap::new();
    let take = move |message| match message {
        Message::Request { caller, request, reply } => {
            rate_limits.retain(|_, limit| !limit.is_idle());
            let (uid, relay) = (caller.uid, relay.clone());
            let limit = rate_limits.entry(uid).or_insert_with(|| RateLimit::new(0)).clone();
            _ = reply.send(Ok(Response::later(async move { limit.spend(relay.answer(uid, request)).await })));
        }
        Message::Reload(config, reply) => {
            match Relay::new(*config) {
                Ok(reloaded) => {
                    relay = reloaded;
                    info!("reloaded the configuration");
                }
                Err(cause) => error!("the configuration stays as it was: {cause:#}"),
            }
            _ = reply.send(());
        }
        Message::Heartbeat(reply) => _ = reply.send(()),
        _ => {}
    };
    std::thread::Builder::new().name("relay".into()).spawn(move || messages.into_iter().for_each(take))?;
    Ok(mailbox)
}

impl Relay {
    fn new(config: Config) -> Result<Arc<Self>> {
        let table = config.cluster.clone().context("a relay needs the [cluster] table that the nodes have")?;
        let directory = config.directory();
        anyhow::ensure!(
            directory.is_some() || table.nodes.is_some(),
            "a relay needs Slurm's configuration, slurm.bin-dir or cluster.nodes, to find the nodes by"
        );
        Ok(Arc::new(Self { cluster: Cluster::load(table)?, directory, config }))
    }

    async fn answer(&self, uid: u32, request: Request) -> Result<Reply, Refusal> {
        let refuse = |message: &str| Err(RefusalKind::Invalid.because(message));
        match &request {
            Request::Status { job } => self.status(uid, job.as_deref()).await,
            Request::Stacks { job } => self.stacks(uid, job.as_deref()).await,
            Request::Report { job } => self.report(uid, job.as_deref()).await,
            Request::History { job, since, .. } => self.history(uid, job.as_deref(), since.as_deref()).await,
            Request::Events { job, follow: false } => self.events(uid, job.as_deref()).await,
            Request::Events { .. } => {
                refuse("--follow works only on a job's nodes: here, use `iostall status --watch`")
            }
            Request::Set { job: Some(job), .. }
            | Request::Pause { job: Some(job), .. }
            | Request::Resume { job: Some(job), .. }
            | Request::Ping { job: Some(job) } => self.change(uid, job, &request).await,
            Request::Set { .. }
            | Request::Pause { .. }
            | Request::Resume { .. }
            | Request::Ping { .. }
            | Request::Timeout { .. }
            | Request::Here => Err(RefusalKind::NoJob.because("this is a login node, so name your job with --job")),
            Request::Node => Ok(Reply::Node(NodeStatus {
                version: env!("CARGO_PKG_VERSION").into(),
                config_file: self.config.file.clone(),
                relay: true,
                ..NodeStatus::default()
            })),
            Request::Arm | Request::Disarm { .. } => refuse("this login node kills nothing: as root, add --cluster"),
            _ => refuse("this is a login node, which watches nothing: run that on a compute node, as part of a job"),
        }
    }

    async fn ask(&self, uid: u32, requests: Vec<(String, Request)>) -> Replies {
        let mut replies = Replies::default();
        for (node, reply) in self.cluster.request_all(uid, requests).await {
            match reply {
                Ok(Reply::Error(refusal)) if refusal.kind == RefusalKind::NoJob => {}
                Ok(Reply::Error(refusal)) => replies.refused.push((node, refusal)),
                Ok(reply) => replies.answered.push((node, reply)),
                Err(cause) => replies.silent.add_failure(&node, &cause),
            }
        }
        replies
    }

    async fn ask_each(&self, uid: u32, nodes: &[String], request: &Request) -> Replies {
        self.ask(uid, nodes.iter().map(|node| (node.clone(), request.clone())).collect()).await
    }
}
