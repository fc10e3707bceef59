//! A blocking connection to the daemon, bounded in time.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType, UnixAddr, sockopt};
use nix::sys::time::TimeVal;

use crate::protocol::{Refusal, Reply, Request};
use crate::text::printable;

pub const SOCKET_VARIABLE: &str = "IOSTALL_SOCKET";
pub const DEFAULT_SOCKET: &str = "/run/iostall/iostall.sock";
/// The daemon listens here in the network namespace of each pod that it watches.
pub const POD_SOCKET: &str = "@iostall";

pub fn socket_variable() -> Option<PathBuf> {
    std::env::var_os(SOCKET_VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from)
}

pub fn socket_from_environment() -> PathBuf {
    socket_variable().unwrap_or_else(|| DEFAULT_SOCKET.into())
}

/// A path, or `@NAME` for the abstract socket of an embedded detector.
pub fn address(path: &Path) -> nix::Result<UnixAddr> {
    match path.as_os_str().as_bytes() {
        [b'@', name @ ..] => UnixAddr::new_abstract(name),
        _ => UnixAddr::new(path),
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("no daemon is listening at {socket}{}", without_daemon())]
    NoDaemon { socket: String },
    #[error("the daemon at {socket} did not answer in time: see whether it is stopped, and read its log")]
    NoAnswer { socket: String },
    #[error("the socket {socket} does not belong to root, so it is not the daemon's")]
    Impostor { socket: String },
    #[error("cannot talk to the daemon at {socket}: {cause}")]
    Broken { socket: String, cause: io::Error },
    #[error(transparent)]
    Refused(Refusal),
}

/// What sshd starts has lost the variable, so the kubelet's file counts too.
pub fn is_in_pod() -> bool {
    std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() || Path::new("/dev/termination-log").exists()
}

fn without_daemon() -> &'static str {
    if is_in_pod() {
        ": this container is not watched, or not yet, or the command does not work inside a pod"
    } else if nix::unistd::geteuid().is_root() {
        ": start it with `systemctl start iostall` or `iostall daemon`, or name its socket with --socket"
    } else {
        ", so this machine cannot tell you of your jobs. Try on a node of the job, or ask your administrators to start \
         iostall here (on a login node, iostall-relay). A verdict is also in the job's output, and in Slurm's \
         `sacct -j JOB -o AdminComment%200`"
    }
}

pub struct Connection {
    socket: OwnedFd,
    name: String,
    unread: Vec<u8>,
}

impl Connection {
    /// `timeout` bounds the connect and every later send and receive.
    pub fn open(path: &Path, timeout: Duration) -> Result<Self, ClientError> {
        let name = printable(&path.to_string_lossy());
        let socket = socket::socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None);
        let this = Self { socket: socket.map_err(|errno| failure(&name, errno))?, name, unread: Vec::new() };
        let connect = || {
            // Tells the kernel side that this traffic is not the job's progress.
            nix::fcntl::fcntl(&this.socket, nix::fcntl::F_SETFL(OWN_SOCKET_FLAGS))?;
            this.set_timeout(timeout)?;
            let address = address(path)?;
            retry(|| socket::connect(this.socket.as_raw_fd(), &address))?;
            socket::getsockopt(&this.socket, sockopt::PeerCredentials)
        };
        let daemon = connect().map_err(|errno| failure(&this.name, errno))?;
        // Anyone can bind an abstract socket, so check that its owner is root. In a user namespace root appears as the
        // overflow user. A socket with a path is protected by file permissions instead.
        if path.as_os_str().as_bytes().starts_with(b"@") && ![0, OVERFLOW_UID].contains(&daemon.uid()) {
            return Err(ClientError::Impostor { socket: this.name });
        }
        Ok(this)
    }

    /// Zero waits for ever.
    pub fn set_timeout(&self, timeout: Duration) -> nix::Result<()> {
        let limit = TimeVal::new(timeout.as_secs() as _, timeout.subsec_micros().into());
        socket::setsockopt(&self.socket, sockopt::SendTimeout, &limit)?;
        socket::setsockopt(&self.socket, sockopt::ReceiveTimeout, &limit)
    }

    pub fn call(&mut self, request: &Request) -> Result<Reply, ClientError> {
        let sent = self.send(request);
        // Read even if the send failed: a daemon that refuses a connection sends the reason before it closes it.
        match (sent, self.receive()) {
            (_, Ok(Reply::Error(refusal))) => Err(ClientError::Refused(refusal)),
            (Err(error), _) => Err(error),
            (Ok(()), received) => received,
        }
    }

    pub fn send(&mut self, request: &Request) -> Result<(), ClientError> {
        let mut line = serde_json::to_vec(request).map_err(|error| self.broken(error.into()))?;
        line.push(b'\n');
        let mut rest = line.as_slice();
        while !rest.is_empty() {
            let sent = retry(|| socket::send(self.socket.as_raw_fd(), rest, MsgFlags::MSG_NOSIGNAL));
            rest = &rest[sent.map_err(|errno| failure(&self.name, errno))?..];
        }
        Ok(())
    }

    pub fn receive(&mut self) -> Result<Reply, ClientError> {
        let mut searched = 0;
        loop {
            if let Some(length) = self.unread[searched..].iter().position(|&byte| byte == b'\n') {
                let line: Vec<u8> = self.unread.drain(..=searched + length).collect();
                return serde_json::from_slice(&line).map_err(|error| self.broken(error.into()));
            }
            searched = self.unread.len();
            let mut chunk = [0; 4096];
            match retry(|| socket::recv(self.socket.as_raw_fd(), &mut chunk, MsgFlags::empty())) {
                Ok(0) => return Err(self.broken(io::Error::new(ErrorKind::UnexpectedEof, "it closed the connection"))),
                Ok(length) => self.unread.extend_from_slice(&chunk[..length]),
                Err(errno) => return Err(failure(&self.name, errno)),
            }
        }
    }

    /// A reply has already been read from the socket, so `poll` would not show it.
    pub fn has_unread(&self) -> bool {
        self.unread.contains(&b'\n')
    }

    fn broken(&self, cause: io::Error) -> ClientError {
        ClientError::Broken { socket: self.name.clone(), cause }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// One request on a connection of its own.
pub fn call(path: &Path, timeout: Duration, request: &Request) -> Result<Reply, ClientError> {
    let in_pod = |error| match error {
        ClientError::NoDaemon { .. } if path == DEFAULT_SOCKET => {
            Connection::open(Path::new(POD_SOCKET), timeout).map_err(|_| error)
        }
        error => Err(error),
    };
    Connection::open(path, timeout).or_else(in_pod)?.call(request)
}

const OVERFLOW_UID: u32 = 65534;
const OWN_SOCKET_FLAGS: nix::fcntl::OFlag =
    nix::fcntl::OFlag::from_bits_retain(detector_common::OWN_SOCKET_FLAGS as i32);

fn retry<T>(mut call: impl FnMut() -> nix::Result<T>) -> nix::Result<T> {
    loop {
        match call() {
            Err(Errno::EINTR) => {}
            result => return result,
        }
    }
}

fn failure(socket: &str, errno: Errno) -> ClientError {
    let socket = socket.to_owned();
    match errno {
        Errno::ENOENT | Errno::ECONNREFUSED => ClientError::NoDaemon { socket },
        Errno::EAGAIN => ClientError::NoAnswer { socket },
        _ => ClientError::Broken { socket, cause: errno.into() },
    }
}
