//! Asks a job's other nodes, over a bounded number of connections.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::header::HOST;
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use super::config::ClusterConfig;
use super::key::ClusterKey;
use super::wire::{
    Answer, JobKey, MAX_MESSAGE_BYTES, MAX_OUTCOME_BYTES, Order, Outcome, QUESTION_PATH, Question, SIGNATURE_HEADER,
};
use crate::core::{Reading, Vote};

/// For all of this node's jobs together.
const MAX_CONNECTIONS: usize = 256;
/// Orders take longer, and have their own so that they delay no vote.
const MAX_ORDER_CONNECTIONS: usize = 1024;
/// Longer than the 3 s after which a node answers even if its readings are missing.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone)]
pub struct Cluster {
    pub config: Arc<ClusterConfig>,
    pub key: ClusterKey,
    connections: Arc<Semaphore>,
    order_connections: Arc<Semaphore>,
}

impl Cluster {
    pub fn load(config: ClusterConfig) -> Result<Self> {
        let key = ClusterKey::read(&config.key_file)?;
        let [connections, order_connections] =
            [MAX_CONNECTIONS, MAX_ORDER_CONNECTIONS].map(|it| Arc::new(Semaphore::new(it)));
        Ok(Self { config: Arc::new(config), key, connections, order_connections })
    }

    /// Each node with its vote, in the order given.
    pub async fn ask(&self, job: &JobKey, nodes: Vec<String>) -> Vec<(String, Reading<Vote>)> {
        let mut asking = JoinSet::new();
        for (index, node) in nodes.into_iter().enumerate() {
            let (cluster, question) = (self.clone(), Question::new(job.clone(), &node));
            let connection = self.connections.clone().acquire_owned().await;
            asking.spawn(async move {
                let answer = tokio::time::timeout(ANSWER_TIMEOUT, cluster.ask_node(&question, MAX_MESSAGE_BYTES)).await;
                drop(connection);
                let answer = answer.unwrap_or_else(|_| Err(anyhow!("it did not answer in time")));
                (index, (node, answer.map(Answer::into_vote).into()))
            });
        }
        let mut answers = asking.join_all().await;
        answers.sort_by_key(|(index, _)| *index);
        answers.into_iter().map(|(_, answer)| answer).collect()
    }

    /// Gives the nodes an order, and passes on what comes of each by the deadline.
    pub async fn order(
        &self,
        job: &JobKey,
        nodes: Vec<String>,
        order: &Order,
        deadline: Instant,
        mut take: impl FnMut(&str, Result<Outcome>),
    ) {
        let mut ordering = JoinSet::new();
        for node in nodes {
            let (cluster, job, order) = (self.clone(), job.clone(), order.clone());
            ordering.spawn(async move {
                let outcome = timeout_at(deadline, cluster.order_node(&node, job, order)).await;
                (node, outcome.unwrap_or_else(|_| Err(anyhow!("it did not answer in time"))))
            });
        }
        while let Some(done) = ordering.join_next().await {
            let (node, outcome) = done.expect("a panic ends the daemon");
            take(&node, outcome);
        }
    }

    async fn order_node(&self, node: &str, job: JobKey, mut order: Order) -> Result<Outcome> {
        let _connection = self.order_connections.acquire().await?;
        let send = async |order: &Order| {
            let mut question = Question::new(job.clone(), node);
            question.order = Some(order.clone());
            self.ask_node::<Outcome>(&question, MAX_OUTCOME_BYTES).await
        };
        let mut outcome = send(&order).await?;
        if let (Order::Signal { ticket, .. }, Some(issued)) = (&mut order, outcome.ticket.take()) {
            *ticket = Some(issued);
            outcome = send(&order).await?;
        }
        if let Some(refusal) = outcome.refusal {
            bail!(refusal);
        }
        ensure!(outcome.stacks.is_some() || outcome.signalled.is_some(), "it has an older release of iostall");
        Ok(outcome)
    }

    async fn ask_node<T: DeserializeOwned>(&self, question: &Question, max_bytes: usize) -> Result<T> {
        let node = &question.node;
        let address = self.config.address_of(node);
        let stream = TcpStream::connect(&address).await.with_context(|| format!("cannot connect to {address}"))?;
        let (mut sender, connection) =
            hyper::client::conn::http1::Builder::new().max_buf_size(8192).handshake(TokioIo::new(stream)).await?;
        let (question, signature) = self.key.seal_question(question);
        let request = hyper::Request::post(QUESTION_PATH).header(HOST, address).header(SIGNATURE_HEADER, signature);
        let request = request.body(Full::new(Bytes::from(question.clone())))?;
        let exchange = async move {
            let (head, body) = sender.send_request(request).await?.into_parts();
            ensure!(head.status != hyper::StatusCode::FORBIDDEN, "it has another cluster key");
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
