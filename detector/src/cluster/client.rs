//! Asks a job's other nodes, over a bounded number of connections.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use detector_core::{Reading, Vote};
use http_body_util::{BodyExt, Full, Limited};
use hyper::header::HOST;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use super::config::ClusterConfig;
use super::key::ClusterKey;
use super::wire::{Answer, JobKey, MAX_MESSAGE_BYTES, Order, QUESTION_PATH, Question, SIGNATURE_HEADER};

/// For all of this node's jobs together.
const MAX_CONNECTIONS: usize = 256;
/// Orders take longer, and have their own so that they delay no vote.
const MAX_ORDER_CONNECTIONS: usize = 1024;
/// Longer than the 3 s after which a node answers even if its readings are missing.
pub(super) const ANSWER_TIMEOUT: Duration = Duration::from_secs(4);

const OTHER_VERSION: &str = "it runs another version of iostall";
const TOO_SLOW: &str = "it did not answer in time";

/// Another part of a job. It is a node, unless the scheduler puts several parts on one.
#[derive(Clone, Debug, Default)]
pub struct Peer {
    pub name: String,
    pub key: JobKey,
    /// Its node's address, if the scheduler knows it. Otherwise `[cluster]` gives one for the name.
    pub ip: Option<IpAddr>,
}

impl Peer {
    /// Nodes that all know the job by one key.
    pub fn all(key: &JobKey, nodes: impl IntoIterator<Item = String>) -> Vec<Self> {
        nodes.into_iter().map(|name| Self { name, key: key.clone(), ip: None }).collect()
    }
}

#[derive(Clone)]
pub struct Cluster {
    pub config: Arc<ClusterConfig>,
    pub key: ClusterKey,
    connections: Arc<Semaphore>,
    pub(super) order_connections: Arc<Semaphore>,
}

impl Cluster {
    pub fn load(config: ClusterConfig) -> Result<Self> {
        let key = ClusterKey::read(&config.key_file)?;
        let [connections, order_connections] =
            [MAX_CONNECTIONS, MAX_ORDER_CONNECTIONS].map(|it| Arc::new(Semaphore::new(it)));
        Ok(Self { config: Arc::new(config), key, connections, order_connections })
    }

    /// Each node with its vote, in the order given.
    pub async fn ask(&self, peers: Vec<Peer>) -> Vec<(String, Reading<Vote>)> {
        let mut asking = JoinSet::new();
        for (index, Peer { name: node, key, ip }) in peers.into_iter().enumerate() {
            let (cluster, question) = (self.clone(), Question::new(key, &node));
            let connection = self.connections.clone().acquire_owned().await;
            asking.spawn(async move {
                let answer =
                    tokio::time::timeout(ANSWER_TIMEOUT, cluster.ask_node(&question, ip, MAX_MESSAGE_BYTES)).await;
                drop(connection);
                let answer = answer.unwrap_or_else(|_| Err(anyhow!(TOO_SLOW)));
                let vote = answer.and_then(|answer| match answer {
                    Answer::Vote(vote) => Ok(*vote),
                    other => Err(other.into_error()),
                });
                (index, (node, vote.into()))
            });
        }
        let mut answers = asking.join_all().await;
        answers.sort_by_key(|(index, _)| *index);
        answers.into_iter().map(|(_, answer)| answer).collect()
    }

    /// `timeouts` are for getting a ticket, and for the order itself.
    pub(super) async fn order_node(&self, peer: &Peer, order: Order, timeouts: [Duration; 2]) -> Result<Answer> {
        let send = async |ticket, within| {
            let question =
                Question { order: Some(order.clone()), ticket, ..Question::new(peer.key.clone(), &peer.name) };
            let answer = tokio::time::timeout(within, self.ask_node(&question, peer.ip, order.max_answer_bytes()));
            answer.await.unwrap_or_else(|_| Err(anyhow!(TOO_SLOW)))
        };
        match send(None, timeouts[0]).await? {
            Answer::Ticket(ticket) => send(Some(ticket), timeouts[1]).await,
            other => Ok(other),
        }
    }

    async fn ask_node(&self, question: &Question, ip: Option<IpAddr>, max_bytes: usize) -> Result<Answer> {
        let node = &question.node;
        let address = match ip {
            Some(ip) => SocketAddr::new(ip, self.config.listen.port()).to_string(),
            None => self.config.address_of(node),
        };
        let stream = TcpStream::connect(&address).await.with_context(|| format!("cannot connect to {address}"))?;
        let (mut sender, connection) =
            hyper::client::conn::http1::Builder::new().max_buf_size(8192).handshake(TokioIo::new(stream)).await?;
        let (question, signature) = self.key.seal_question(question);
        let request = hyper::Request::post(QUESTION_PATH).header(HOST, address).header(SIGNATURE_HEADER, signature);
        let request = request.body(Full::new(Bytes::from(question.clone())))?;
        let exchange = async move {
            let (head, body) = sender.send_request(request).await?.into_parts();
            ensure!(head.status != hyper::StatusCode::FORBIDDEN, "it has another cluster key");
            ensure!(head.status != hyper::StatusCode::NOT_FOUND, OTHER_VERSION);
            ensure!(head.status.is_success(), "it answered {}", head.status);
            let body = Limited::new(body, max_bytes).collect().await.map_err(|cause| anyhow!(cause))?;
            self.key.open_answer(&question, node, &body.to_bytes(), head.headers.get(SIGNATURE_HEADER))
        };
        // The connection only has to be driven. If it fails, so does the exchange.
        let drive = async {
            let _ = connection.await;
            std::future::pending().await
        };
        tokio::select! {
            answer = exchange => answer,
            never = drive => never,
        }
    }
}

/// Some of a job's other nodes, and the means to reach them.
#[derive(Clone)]
pub struct PeerGroup {
    /// `None` at a site without a `[cluster]` table.
    pub cluster: Option<Cluster>,
    pub peers: Vec<Peer>,
}

impl PeerGroup {
    /// Gives each node the order, and passes on what comes of it by the deadline.
    pub async fn order(&self, order: &Order, deadline: Instant, mut take: impl FnMut(&str, Result<Answer>)) {
        let mut ordering = JoinSet::new();
        for peer in self.peers.clone() {
            let (cluster, order) = (self.cluster.clone(), order.clone());
            ordering.spawn(async move {
                let exchange = async {
                    let cluster = cluster.context("this site has no [cluster] table")?;
                    let _connection = cluster.order_connections.acquire().await;
                    cluster.order_node(&peer, order, [Duration::MAX; 2]).await
                };
                let answer = timeout_at(deadline, exchange).await;
                (peer.name, answer.unwrap_or_else(|_| Err(anyhow!(TOO_SLOW))))
            });
        }
        while let Some(done) = ordering.join_next().await {
            let (node, answer) = done.expect("a panic ends the daemon");
            take(&node, answer);
        }
    }
}
