//! Asks a job's other nodes, over a bounded number of connections.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::header::HOST;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use super::config::ClusterConfig;
use super::key::ClusterKey;
use super::wire::{Answer, JobKey, MAX_MESSAGE_BYTES, QUESTION_PATH, Question, SIGNATURE_HEADER};
use crate::core::{Reading, Vote};

/// For all of this node's jobs together.
const MAX_CONNECTIONS: usize = 256;
/// Longer than the 3 s after which a node answers even if its readings are missing.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone)]
pub struct Cluster {
    pub config: Arc<ClusterConfig>,
    pub key: ClusterKey,
    connections: Arc<Semaphore>,
}

impl Cluster {
    pub fn load(config: ClusterConfig) -> Result<Self> {
        let key = ClusterKey::read(&config.key_file)?;
        Ok(Self { config: Arc::new(config), key, connections: Arc::new(Semaphore::new(MAX_CONNECTIONS)) })
    }

    /// Each node with its vote, in the order given.
    pub async fn ask(&self, job: &JobKey, nodes: Vec<String>) -> Vec<(String, Reading<Vote>)> {
        let mut asking = JoinSet::new();
        for (index, node) in nodes.into_iter().enumerate() {
            let (cluster, question) = (self.clone(), Question::new(job.clone(), &node));
            let connection = self.connections.clone().acquire_owned().await;
            asking.spawn(async move {
                let answer = tokio::time::timeout(ANSWER_TIMEOUT, cluster.ask_node(&node, &question)).await;
                drop(connection);
                let answer = answer.unwrap_or_else(|_| Err(anyhow!("it did not answer in time")));
                (index, (node, answer.map(Answer::into_vote).into()))
            });
        }
        let mut answers = asking.join_all().await;
        answers.sort_by_key(|(index, _)| *index);
        answers.into_iter().map(|(_, answer)| answer).collect()
    }

    async fn ask_node(&self, node: &str, question: &Question) -> Result<Answer> {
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
            let body = Limited::new(body, MAX_MESSAGE_BYTES).collect().await.map_err(|cause| anyhow!(cause))?;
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
