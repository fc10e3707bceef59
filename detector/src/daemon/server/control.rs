//! The control socket. Callers are identified by the socket's peer credentials.

use std::collections::HashMap;
use std::fs;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::BytesMut;
use detector_client::connection::POD_SOCKET;
use detector_client::protocol::{MAX_REQUEST_BYTES, Refusal, RefusalKind, Reply, Request};
use detector_client::text::printable;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Notify, Semaphore, mpsc};
use tokio::time::timeout;
use tokio_util::codec::{AnyDelimiterCodec, Decoder};

use super::rate_limit::RateLimit;
use crate::caller::{Caller, Outbox, Response, TENANT};
use crate::daemon::message::{Mailbox, Message};
use crate::daemon::metrics::ErrorKind;

/// A user may have this many connections beyond one for each job that they may run.
const SPARE_CONNECTIONS: usize = 128;
const ALL_USERS_CONNECTIONS: usize = 4096;
/// How long a client may take to send a request, or to read a reply.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
const OUTBOX_REPLIES: usize = 1024;

pub fn bind_socket(path: &Path) -> Result<net::UnixListener> {
    let bind = || {
        if let [b'@', name @ ..] = path.as_os_str().as_bytes() {
            return Ok(net::UnixListener::bind_addr(&net::SocketAddr::from_abstract_name(name)?)?);
        }
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        if let Ok(existing) = fs::symlink_metadata(path) {
            ensure!(existing.file_type().is_socket(), "it exists and is not a socket");
            ensure!(net::UnixStream::connect(path).is_err(), "another daemon is listening there");
            fs::remove_file(path)?;
        }
        let listener = net::UnixListener::bind(path)?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o666))?;
        Ok(listener)
    };
    let advice = if path == POD_SOCKET { "" } else { " (name another with --socket)" };
    let listener = bind().with_context(|| format!("cannot listen at {}{advice}", path.display()))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

pub async fn serve_socket(listener: UnixListener, engine: Mailbox, max_user_jobs: usize) {
    let all_users = Arc::new(Semaphore::new(ALL_USERS_CONNECTIONS));
    let mut rate_limits: HashMap<u32, Arc<RateLimit>> = HashMap::new();
    loop {
        let Some((stream, uid, pid)) = accept(&listener, &engine).await else { continue };
        if uid == 0 {
            tokio::spawn(Session::serve(stream, uid, pid, None, engine.clone()));
            continue;
        }
        rate_limits.retain(|_, rate_limit| !rate_limit.is_idle());
        let rate_limit = rate_limits.entry(uid).or_insert_with(|| RateLimit::new(max_user_jobs + SPARE_CONNECTIONS));
        serve_within_limits(stream, (uid, pid), &engine, rate_limit, &all_users);
    }
}

/// Whatever their UIDs, its clients can speak only for the job that they are in.
pub async fn serve_tenant(listener: UnixListener, engine: Mailbox, rate_limit: Arc<RateLimit>, all: Arc<Semaphore>) {
    loop {
        if let Some((stream, _, pid)) = accept(&listener, &engine).await {
            serve_within_limits(stream, (TENANT, pid), &engine, &rate_limit, &all);
        }
    }
}

/// With the client's UID and PID.
async fn accept(listener: &UnixListener, engine: &Mailbox) -> Option<(UnixStream, u32, u32)> {
    let Ok((stream, _)) = listener.accept().await else {
        engine.count_error(ErrorKind::Request);
        tokio::time::sleep(Duration::from_millis(50)).await;
        return None;
    };
    let peer = stream.peer_cred().ok()?;
    Some((stream, peer.uid(), peer.pid().unwrap_or_default() as u32))
}

fn serve_within_limits(
    stream: UnixStream,
    (uid, pid): (u32, u32),
    engine: &Mailbox,
    rate_limit: &Arc<RateLimit>,
    all: &Arc<Semaphore>,
) {
    if let Some(permits) = rate_limit.connect().zip(all.clone().try_acquire_owned().ok()) {
        let session = Session::serve(stream, uid, pid, Some(rate_limit.clone()), engine.clone());
        tokio::spawn(async move { (session.await, permits) });
    } else if let Ok(mut stream) = stream.into_std() {
        let message = format!("too many connections, of which a user may have {}", rate_limit.max_connections);
        let _ = std::io::Write::write(&mut stream, &encode(&Reply::Error(RefusalKind::Limit.because(message))));
    }
}

fn encode(reply: &Reply) -> Vec<u8> {
    let mut line = serde_json::to_vec(reply).expect("replies hold only text and numbers");
    line.push(b'\n');
    line
}

struct Session {
    stream: UnixStream,
    unread: BytesMut,
    /// Not `LinesCodec`, which takes invalid UTF-8 for an I/O error. The client should be told that it is malformed.
    codec: AnyDelimiterCodec,
    caller: Caller,
    /// `None` for root.
    rate_limit: Option<Arc<RateLimit>>,
    engine: Mailbox,
}

impl Session {
    /// Ends when the client leaves, stalls or sends something that is not a request.
    async fn serve(
        stream: UnixStream,
        uid: u32,
        pid: u32,
        rate_limit: Option<Arc<RateLimit>>,
        engine: Mailbox,
    ) -> Option<()> {
        let (replies, mut pushed) = mpsc::channel(OUTBOX_REPLIES);
        let overflow = Arc::new(Notify::new());
        let caller = Caller { uid, pid, outbox: Outbox::new(replies, overflow.clone()) };
        let codec = AnyDelimiterCodec::new_with_max_length(b"\n".into(), Vec::new(), MAX_REQUEST_BYTES);
        let mut session = Self { stream, unread: BytesMut::new(), codec, caller, rate_limit, engine };
        loop {
            let is_subscribed = pushed.sender_strong_count() > 1;
            let line = tokio::select! {
                line = session.next_line() => line?,
                Some(reply) = pushed.recv() => {
                    session.write(&encode(&reply)).await?;
                    continue;
                }
                () = overflow.notified() => return None,
                () = tokio::time::sleep(CLIENT_TIMEOUT), if !is_subscribed => return None,
            };
            let (reply, follows) = match line.and_then(|line| parse(&line)) {
                Ok(request) => {
                    let follows = matches!(request, Request::Events { .. });
                    (session.answer(request).await, follows)
                }
                Err(refusal) => {
                    session.engine.count_error(ErrorKind::Request);
                    return session.write(&encode(&Reply::Error(refusal))).await;
                }
            };
            // A run must hear that it is being killed before it hears that it has ended.
            while let Some(earlier) = (!follows).then(|| pushed.try_recv().ok()).flatten() {
                session.write(&encode(&earlier)).await?;
            }
            session.write(&reply).await?;
        }
    }

    /// `None` once the client has left. The last line needs no newline.
    async fn next_line(&mut self) -> Option<Result<Vec<u8>, Refusal>> {
        loop {
            match self.codec.decode(&mut self.unread) {
                // The codec drops the newline, but the JSON parser's messages depend on it.
                Ok(Some(line)) => return Some(Ok([&line[..], b"\n"].concat())),
                Ok(None) => self.unread.reserve(512),
                Err(_) => {
                    let message = format!("the request is longer than {MAX_REQUEST_BYTES} bytes, which is the limit");
                    return Some(Err(RefusalKind::Limit.because(message)));
                }
            }
            if self.stream.read_buf(&mut self.unread).await.ok()? == 0 {
                return self.codec.decode_eof(&mut self.unread).ok()?.map(|line| Ok(line.into()));
            }
        }
    }

    async fn answer(&self, request: Request) -> Vec<u8> {
        let caller = self.caller.clone();
        let work = async {
            match self.engine.ask(|reply| Message::Request { caller, request, reply }).await {
                Ok(Response::Now(reply)) => Ok(encode(&reply)),
                Ok(Response::Render(render)) => Ok(encode(&render())),
                Ok(Response::Later(reply)) => Err(reply),
                Err(refusal) => Ok(encode(&Reply::Error(refusal))),
            }
        };
        let answered = match &self.rate_limit {
            Some(rate_limit) => rate_limit.spend(work).await,
            None => work.await,
        };
        match answered {
            Ok(line) => line,
            Err(later) => encode(&later.await.unwrap_or_else(Reply::Error)),
        }
    }

    async fn write(&mut self, line: &[u8]) -> Option<()> {
        timeout(CLIENT_TIMEOUT, self.stream.write_all(line)).await.ok()?.ok()
    }
}

fn parse(line: &[u8]) -> Result<Request, Refusal> {
    serde_json::from_slice(line).map_err(|cause| {
        let cause: String = printable(&cause.to_string()).chars().take(400).collect();
        RefusalKind::Invalid.because(format!("the request is malformed: {cause}. Send one JSON object on each line"))
    })
}
