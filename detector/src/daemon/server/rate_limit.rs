//! One user's share of the daemon: a number of connections, and a fifth of its time.

use std::future::Future;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

/// A request is charged this many times what it took.
const CHARGE: u32 = 5;
/// A burst that is charged less than this runs at full speed.
const CREDIT: Duration = Duration::from_millis(250);

pub struct Share {
    connections: Arc<Semaphore>,
    paid_up_at: Mutex<Instant>,
}

impl Share {
    pub fn new(connections: usize) -> Arc<Self> {
        Arc::new(Self { connections: Arc::new(Semaphore::new(connections)), paid_up_at: Mutex::new(Instant::now()) })
    }

    pub fn connect(&self) -> Option<OwnedSemaphorePermit> {
        self.connections.clone().try_acquire_owned().ok()
    }

    /// Requests take turns. They are slowed and not refused, because programs call the C library in tight loops.
    pub async fn spend<T>(&self, work: impl Future<Output = T>) -> T {
        let mut paid_up_at = self.paid_up_at.lock().await;
        if *paid_up_at > Instant::now() + CREDIT {
            tokio::time::sleep_until(*paid_up_at - CREDIT).await;
        }
        let start = Instant::now();
        let result = work.await;
        *paid_up_at = (*paid_up_at).max(start) + start.elapsed().min(CREDIT) * CHARGE;
        result
    }

    /// Nobody is using it and it owes nothing, so it can be forgotten.
    pub fn is_idle(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) == 1 && self.paid_up_at.try_lock().is_ok_and(|at| *at <= Instant::now())
    }
}
