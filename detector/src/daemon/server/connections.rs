//! The open connections of one HTTP listener. When there are too many, the oldest that is not another daemon's makes
//! room, so that whoever holds connections open cannot lock anybody out.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::task::AbortHandle;

const CONNECTIONS: usize = 512;
const CONNECTIONS_PER_ADDRESS: usize = 128;

/// What a connection's request has proved to be.
#[derive(Default)]
pub struct Trust {
    pub is_signed: AtomicBool,
    pub is_fresh_order: AtomicBool,
}

/// The oldest first.
#[derive(Default)]
pub struct Connections(Vec<(IpAddr, Arc<Trust>, AbortHandle)>);

impl Connections {
    /// Returns whether there is room for one more from this address.
    pub fn make_room_for(&mut self, client: IpAddr) -> bool {
        self.0.retain(|(.., task)| !task.is_finished());
        let has_too_many = self.0.iter().filter(|(address, ..)| *address == client).count() >= CONNECTIONS_PER_ADDRESS;
        if !has_too_many && self.0.len() < CONNECTIONS {
            return true;
        }
        let oldest = self.0.iter().position(|(address, trust, _)| {
            !trust.is_signed.load(Ordering::Relaxed) && (!has_too_many || *address == client)
        });
        oldest.map(|index| self.0.remove(index).2.abort()).is_some()
    }

    pub fn add(&mut self, client: IpAddr, trust: Arc<Trust>, task: AbortHandle) {
        self.0.push((client, trust, task));
    }
}
