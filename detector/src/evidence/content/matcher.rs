//! Reads the queues of the jobs that have patterns, on a thread of its own. The jobs take short turns, so that one's flood
//! holds up no other.

use std::collections::HashMap;
use std::os::unix::net::UnixDatagram;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::text::{JobText, Next};
use crate::os::{self, lock};
use crate::probe::Doorbell;

/// The pause after reading, so that a busy job wakes the daemon once for many writes.
const BATCH: Duration = Duration::from_millis(5);
/// How soon a job that is waiting is looked at again.
const RETRY: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct Matcher {
    /// By the index of the job's slot. The engine takes this lock, so it is never held for long.
    jobs: Arc<Mutex<HashMap<u32, Arc<JobText>>>>,
    /// Wakes the thread for a new job.
    added: Arc<UnixDatagram>,
}

impl Matcher {
    pub fn start(mut doorbell: Doorbell) -> std::io::Result<Self> {
        let (added, news) = UnixDatagram::pair()?;
        added.set_nonblocking(true)?;
        news.set_nonblocking(true)?;
        let matcher = Self { jobs: Arc::default(), added: added.into() };
        let on_thread = matcher.clone();
        std::thread::Builder::new().name("matcher".into()).spawn(move || {
            loop {
                doorbell.clear();
                while news.recv(&mut [0]).is_ok() {}
                let next = on_thread.give_turns();
                if next != Next::Now {
                    std::thread::sleep(BATCH);
                    os::readable(&[Some(&doorbell), Some(&news)], (next == Next::Soon).then_some(RETRY));
                }
            }
        })?;
        Ok(matcher)
    }

    fn give_turns(&self) -> Next {
        let jobs: Vec<Arc<JobText>> = lock(&self.jobs).values().cloned().collect();
        jobs.iter().map(|job| job.take_turn(jobs.len())).min().unwrap_or(Next::WhenRung)
    }

    /// Does nothing if it has the job.
    pub fn add(&self, index: u32, job: Arc<JobText>) {
        if lock(&self.jobs).insert(index, job).is_none() {
            // The job may have rung already, and does not ring again until it has had a turn.
            // If the socket is full, the thread is about to wake anyway.
            let _ = self.added.send(&[0]);
        }
    }

    pub fn remove(&self, index: u32) {
        lock(&self.jobs).remove(&index);
    }
}
