//! Limits one client to a number of connections, and to a fifth of the daemon's time.

use std::future::Future;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

/// A request that takes time `t` uses up this many times `t` of the budget, which refills in real time.
const COST_FACTOR: u32 = 5;
/// How far a client may overdraw its budget before it is slowed.
const BURST: Duration = Duration::from_millis(250);

pub struct RateLimit {
    pub max_connections: usize,
    connections: Arc<Semaphore>,
    /// When the budget will be full again.
    refilled_at: Mutex<Instant>,
}

impl RateLimit {
    pub fn new(connections: usize) -> Arc<Self> {
        Arc::new(Self {
            max_connections: connections,
            connections: Arc::new(Semaphore::new(connections)),
            refilled_at: Mutex::new(Instant::now()),
        })
    }

    pub fn connect(&self) -> Option<OwnedSemaphorePermit> {
        self.connections.clone().try_acquire_owned().ok()
    }

    /// Runs one request at a time. Over budget it waits instead of refusing: programs call the C library in tight loops.
    pub async fn spend<T>(&self, work: impl Future<Output = T>) -> T {
        let mut refilled_at = self.refilled_at.lock().await;
        if *refilled_at > Instant::now() + BURST {
            tokio::time::sleep_until(*refilled_at - BURST).await;
        }
        let start = Instant::now();
        let result = work.await;
        *refilled_at = (*refilled_at).max(start) + start.elapsed().min(BURST) * COST_FACTOR;
        result
    }

    /// Unused and with a full budget, so dropping it gives the client no advantage.
    pub fn is_idle(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) == 1 && self.refilled_at.try_lock().is_ok_and(|at| *at <= Instant::now())
    }
}
