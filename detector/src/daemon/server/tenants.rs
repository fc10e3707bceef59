//! A control socket inside each container's network namespace. It is an abstract one, so it takes no mount.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Weak};

use anyhow::{Context, Result};
use detector_client::connection::POD_SOCKET;
use tokio::net::UnixListener;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;

use super::control::{bind_socket, serve_tenant};
use super::rate_limit::RateLimit;
use crate::daemon::message::Mailbox;
use crate::os;
use crate::scheduler::TenantSocket;

const CONNECTIONS_PER_TENANT: usize = 512;
const ALL_CONNECTIONS: usize = 4096;

pub struct TenantSockets {
    /// The thread that serves clients.
    runtime: Handle,
    engine: Mailbox,
    /// By the inode of its network namespace, which the containers of a pod share.
    sockets: HashMap<u64, Weak<Listening>>,
    /// `None` stands for all that use the node's own network.
    rate_limits: HashMap<Option<String>, Arc<RateLimit>>,
    connections: Arc<Semaphore>,
}

struct Listening(AbortHandle);

impl Drop for Listening {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl TenantSockets {
    /// Must be called on the thread that serves clients.
    pub fn new(engine: Mailbox) -> Self {
        let connections = Arc::new(Semaphore::new(ALL_CONNECTIONS));
        Self { runtime: Handle::current(), engine, sockets: HashMap::new(), rate_limits: HashMap::new(), connections }
    }

    pub fn listen_beside(&mut self, pid: u32, tenant: &str) -> Result<TenantSocket> {
        let network = File::open(format!("/proc/{pid}/ns/net")).context("its network cannot be opened")?;
        let inode = network.metadata()?.ino();
        self.sockets.retain(|_, socket| socket.strong_count() > 0);
        if let Some(socket) = self.sockets.get(&inode).and_then(Weak::upgrade) {
            return Ok(socket);
        }
        let listener = os::in_network(&network, || bind_socket(Path::new(POD_SOCKET)))?;
        let _entered = self.runtime.enter();
        let has_own_network = inode != std::fs::metadata("/proc/self/ns/net")?.ino();
        self.rate_limits.retain(|_, rate_limit| !rate_limit.is_idle());
        let rate_limit = self.rate_limits.entry(has_own_network.then(|| tenant.to_owned()));
        let rate_limit = rate_limit.or_insert_with(|| RateLimit::new(CONNECTIONS_PER_TENANT)).clone();
        let serve =
            serve_tenant(UnixListener::from_std(listener)?, self.engine.clone(), rate_limit, self.connections.clone());
        let socket = Arc::new(Listening(tokio::spawn(serve).abort_handle()));
        self.sockets.insert(inode, Arc::downgrade(&socket));
        Ok(socket)
    }
}
