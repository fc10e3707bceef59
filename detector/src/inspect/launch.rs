//! The daemon's side: starts inspectors, a few at a time, gives up on each at its deadline, and distrusts what it prints.

use std::process::Stdio;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Child;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use super::task::{Request, Task};
use crate::limits::Account;
use crate::os;
use crate::shares::Shares;

const MAX_ANSWER_BYTES: u64 = 256 * 1024;
/// The share of its time that an inspector works for. The rest is for its answer.
const WORKING_SHARE: f32 = 0.8;

/// Bounds how many inspectors run at once. One user gets at most half of the places, and so cannot shut out the others.
#[derive(Clone)]
pub struct Queue {
    places: Arc<Semaphore>,
    by_user: Arc<Shares<Account>>,
    /// Its places are used in place of the user's.
    tenant: Option<String>,
}

/// The right to run one inspector as one user.
pub struct Place {
    user: u32,
    _permits: [OwnedSemaphorePermit; 2],
}

impl Queue {
    pub fn with_places(count: usize) -> Self {
        Self {
            places: Arc::new(Semaphore::new(count)),
            by_user: Arc::new(Shares::with_permits(count.div_ceil(2))),
            tenant: None,
        }
    }

    pub fn for_tenant(&self, tenant: Option<String>) -> Self {
        Self { tenant, ..self.clone() }
    }

    /// `None` if no place is free by the deadline.
    pub async fn wait(&self, user: u32, deadline: Instant) -> Option<Place> {
        let account = self.tenant.clone().map_or(Account::User(user), Account::Tenant);
        let users_own = timeout_at(deadline, self.by_user.of(account).acquire_owned()).await.ok()?.ok()?;
        let shared = timeout_at(deadline, self.places.clone().acquire_owned()).await.ok()?.ok()?;
        Some(Place { user, _permits: [users_own, shared] })
    }
}

pub struct Inspector {
    process: Child,
    place: Place,
}

#[derive(Debug, thiserror::Error)]
#[error("the inspector has crashed, or has run out of memory")]
pub struct Crashed;

impl Inspector {
    pub fn start(place: Place) -> Result<Self> {
        let mut command = os::helper("inspector");
        command.env_clear().current_dir("/").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let process = tokio::process::Command::from(command).spawn().context("the inspector does not start")?;
        Ok(Self { process, place })
    }

    pub fn pid(&self) -> Option<u32> {
        self.process.id()
    }

    /// `None` at the deadline. `T` is the answer that `Task` names.
    pub async fn ask<T: DeserializeOwned>(&mut self, task: Task, deadline: Instant) -> Option<Result<T>> {
        let within = deadline.duration_since(Instant::now()).mul_f32(WORKING_SHARE);
        let request = Request { task, user: self.place.user, within, frameworks: crate::frameworks::known().clone() };
        let answer = timeout_at(deadline, self.exchange(&request)).await.ok();
        let _ = self.process.start_kill();
        answer
    }

    async fn exchange<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        let mut input = self.process.stdin.take().context(Crashed)?;
        input.write_all(&serde_json::to_vec(request)?).await.ok().context(Crashed)?;
        drop(input);
        let mut bytes = Vec::new();
        self.process.stdout.take().context(Crashed)?.take(MAX_ANSWER_BYTES).read_to_end(&mut bytes).await?;
        let answer: Result<T, String> = serde_json::from_slice(&bytes).ok().context(Crashed)?;
        answer.map_err(anyhow::Error::msg)
    }

    /// One that is stuck in the kernel outlives SIGKILL. It keeps its place until it has gone.
    pub async fn wait(mut self) {
        let _ = self.process.wait().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn one_user_leaves_places_for_the_others() {
        let queue = Queue::with_places(4);
        let mut places = Vec::new();
        for user in [1, 1, 1, 2, 2, 3] {
            places.push(queue.wait(user, Instant::now()).await);
        }
        assert_eq!(places.iter().map(Option::is_some).collect::<Vec<_>>(), [true, true, false, true, true, false]);
        places.clear();
        assert!(queue.wait(3, Instant::now()).await.is_some());
    }
}
