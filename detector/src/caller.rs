//! A client of the control socket, as the code that handles its request sees it.

use std::pin::Pin;
use std::sync::Arc;

use detector_client::protocol::{Refusal, RefusalKind, Reply};
use detector_client::text::quoted;
use tokio::sync::{Notify, mpsc};

pub type Handled = Result<Response, Refusal>;

/// In place of the UID of a process in a pod. No user can have it.
pub const TENANT: u32 = u32::MAX;

#[derive(Clone)]
pub struct Caller {
    pub uid: u32,
    pub pid: u32,
    pub outbox: Outbox,
}

/// Pushes messages to a client between its requests: notices to a run, and events to a follower.
#[derive(Clone)]
pub struct Outbox {
    replies: mpsc::Sender<Box<Reply>>,
    overflow: Arc<Notify>,
}

impl Caller {
    /// A user on another machine. They are in no job here, and nothing can be pushed to them.
    pub fn remote(uid: u32) -> Self {
        Self { uid, pid: 0, outbox: Outbox::new(mpsc::channel(1).0, Arc::default()) }
    }

    pub fn require_root(&self) -> Result<(), Refusal> {
        let advice = "only root may do this: use sudo, or `iostall run` for a command of your own";
        if self.uid == 0 { Ok(()) } else { Err(RefusalKind::Denied.because(advice)) }
    }

    pub fn may_see(&self, owner: u32) -> bool {
        self.uid == 0 || self.uid == owner
    }
}

impl Outbox {
    /// `overflow` is notified when `replies` is full.
    pub fn new(replies: mpsc::Sender<Box<Reply>>, overflow: Arc<Notify>) -> Self {
        Self { replies, overflow }
    }

    /// Returns whether the reply was queued. A full queue closes the connection, so that no loss goes unnoticed.
    pub fn send(&self, reply: Reply) -> bool {
        self.replies.try_send(Box::new(reply)).inspect_err(|_| self.overflow.notify_one()).is_ok()
    }

    pub fn is_open(&self) -> bool {
        !self.replies.is_closed()
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.replies.same_channel(&other.replies)
    }
}

#[allow(clippy::large_enum_variant, reason = "there is one for each request, and most are `Now`")]
pub enum Response {
    Now(Reply),
    /// Work to do outside the engine, which counts against the caller's rate limit.
    Render(Box<dyn FnOnce() -> Reply + Send>),
    /// Something to wait for outside the engine.
    Later(Pin<Box<dyn Future<Output = Result<Reply, Refusal>> + Send>>),
}

impl Response {
    pub const DONE: Self = Self::Now(Reply::DONE);

    pub fn later(reply: impl Future<Output = Result<Reply, Refusal>> + Send + 'static) -> Self {
        Self::Later(Box::pin(reply))
    }
}

/// Another user's job gets this too, so that its existence is not revealed.
pub fn no_such_job(name: &str) -> Refusal {
    let advice = "`iostall status` lists your jobs, and `iostall history` those that have ended";
    RefusalKind::NoJob.because(format!("you have no job {} on this node: {advice}", quoted(name)))
}
