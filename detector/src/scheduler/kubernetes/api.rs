//! The connection to the API server. Every call has a deadline, and is counted.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use detector_client::text::printable;
use kube::Client;
use kube::config::{KubeConfigOptions, Kubeconfig};
use tokio::sync::{OnceCell, Semaphore};

use super::config::Config;
use crate::os::lock;
use crate::scheduler::Health;
use crate::shares::Shares;

/// Within this the client also waits out `429 Too Many Requests`, and tries again.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(20);
/// For all of this node's jobs together.
const CALLS_AT_ONCE: usize = 12;
pub const CALLS_PER_NAMESPACE: usize = 8;

pub struct Api {
    client: OnceCell<Client>,
    turns: Semaphore,
    by_namespace: Shares<String>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    config: Option<Arc<Config>>,
    calls: u64,
    /// Why the last call failed, until one works.
    problem: Option<String>,
    /// Why this node's pods cannot be followed.
    watch_problem: Option<String>,
}

pub fn read_kubeconfig(path: &Path) -> Result<Kubeconfig> {
    let name = printable(&path.to_string_lossy());
    Kubeconfig::read_from(path)
        .map_err(|cause| anyhow!("kubernetes.kubeconfig: cannot use {name}: {}", printable(&cause.to_string())))
}

impl Default for Api {
    fn default() -> Self {
        Self {
            client: OnceCell::new(),
            turns: Semaphore::new(CALLS_AT_ONCE),
            by_namespace: Shares::with_permits(CALLS_PER_NAMESPACE),
            state: Mutex::default(),
        }
    }
}

/// The crate's own text for a refusal repeats the whole response.
pub fn explain(error: &kube::Error) -> String {
    printable(&match error {
        kube::Error::Api(status) => format!("the API server answers {}: {}", status.code, status.message),
        other => {
            let causes = std::iter::successors(Some(other as &dyn std::error::Error), |it| it.source());
            format!("the API server cannot be asked: {}", causes.last().unwrap_or(other))
        }
    })
}

impl Api {
    pub fn configure(&self, config: Option<Config>) {
        lock(&self.state).config = config.map(Arc::new);
    }

    /// `None` unless the file has the table.
    pub fn config(&self) -> Option<Arc<Config>> {
        lock(&self.state).config.clone()
    }

    pub async fn client(&self) -> Result<Client> {
        let connect = || async {
            let config = match &self.config().context("there is no [kubernetes] table")?.kubeconfig {
                None => kube::Config::incluster().context("this is no pod with a token: set kubernetes.kubeconfig")?,
                Some(path) => {
                    kube::Config::from_custom_kubeconfig(read_kubeconfig(path)?, &KubeConfigOptions::default()).await?
                }
            };
            Ok(Client::try_from(config)?)
        };
        self.client.get_or_try_init(connect).await.cloned()
    }

    /// A call on the daemon's own behalf.
    pub async fn call<T, F>(&self, call: impl FnOnce(Client) -> F) -> Result<Option<T>>
    where
        F: Future<Output = kube::Result<T>>,
    {
        self.call_for("", call).await
    }

    /// Returns `None` if the object is gone, or is no longer the one that the call names.
    pub async fn call_for<T, F>(&self, namespace: &str, call: impl FnOnce(Client) -> F) -> Result<Option<T>>
    where
        F: Future<Output = kube::Result<T>>,
    {
        let own_turns = self.by_namespace.of(namespace.into());
        let exchange = async {
            let _turns = (own_turns.acquire().await, self.turns.acquire().await);
            match call(self.client().await?).await {
                Ok(found) => Ok(Some(found)),
                Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => Ok(None),
                Err(kube::Error::Api(status)) if status.is_invalid() && status.message.contains("metadata.uid") => {
                    Ok(None)
                }
                Err(error) => Err(anyhow!(explain(&error))),
            }
        };
        let result = tokio::time::timeout(CALL_TIMEOUT, exchange).await;
        let result =
            result.unwrap_or_else(|_| Err(anyhow!("the API server does not answer in time, or throttles this node")));
        let mut state = lock(&self.state);
        state.calls += 1;
        state.problem = result.as_ref().err().map(|cause| format!("{cause:#}"));
        result
    }

    /// Returns whether that is news.
    pub fn note_watch(&self, problem: Option<String>) -> bool {
        let mut state = lock(&self.state);
        if problem.is_none() {
            state.problem = None;
        }
        std::mem::replace(&mut state.watch_problem, problem.clone()) != problem
    }

    pub fn add_health(&self, health: &mut Health) {
        let state = lock(&self.state);
        health.calls += state.calls;
        health.problem = health.problem.take().or_else(|| state.watch_problem.clone().or(state.problem.clone()));
    }
}
