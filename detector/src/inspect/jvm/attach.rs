//! HotSpot's attach mechanism, as `jstack` uses it: a file and SIGQUIT make the JVM listen at a socket in its `/tmp`.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, openat, openat2, unlinkat};
use rustix::process::{Signal, pidfd_send_signal};

use crate::os;
use crate::process::status;

/// The protocol's version, the command, and its three arguments. `-l` adds the owners of `java.util.concurrent`'s locks.
const THREAD_DUMP: &[u8] = b"1\0threaddump\0-l\0\0\0";
const MAX_DUMP_BYTES: u64 = 16 << 20;

pub struct Jvm {
    pid: u32,
    process: OwnedFd,
    /// The ID that it knows itself by.
    own_pid: i32,
    /// Under `-Xrs` it does not, and the signal would end it.
    handles_quit: bool,
    root: File,
    /// The folder in which `wake` has left its file.
    woken_in: Option<OwnedFd>,
}

impl Jvm {
    /// Takes root.
    pub fn open(pid: u32) -> Result<Self> {
        let (process, status) = (os::open_process(pid)?, status(format!("/proc/{pid}")).context("it has ended")?);
        Ok(Self {
            pid,
            process,
            own_pid: status.nspid.and_then(|ids| ids.last().copied()).unwrap_or(pid as i32),
            handles_quit: status.sigcgt >> (libc::SIGQUIT - 1) & 1 != 0,
            root: File::open(format!("/proc/{pid}/root"))?,
            woken_in: None,
        })
    }

    /// No link leads out of its root.
    fn find(&self, path: &str) -> rustix::io::Result<OwnedFd> {
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        openat2(&self.root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve)
    }

    fn socket(&self) -> rustix::io::Result<OwnedFd> {
        self.find(&format!("tmp/.java_pid{}", self.own_pid))
    }

    fn trigger(&self) -> String {
        format!(".attach_pid{}", self.own_pid)
    }

    pub fn wake(mut self) -> Result<Self> {
        if self.connect().is_err() {
            ensure!(self.handles_quit, "it takes no signal to start its listener");
            let folder = self.find("tmp").context("it has no /tmp")?;
            let flags = OFlags::CREATE | OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
            openat(&folder, self.trigger(), flags, Mode::RUSR | Mode::WUSR).context("its /tmp cannot be written")?;
            self.woken_in = Some(folder);
            pidfd_send_signal(&self.process, Signal::QUIT)?;
        }
        Ok(self)
    }

    fn connect(&self) -> Result<UnixStream> {
        let socket = self.socket()?;
        let connection = UnixStream::connect(format!("/proc/self/fd/{}", socket.as_raw_fd()))?;
        ensure!(getsockopt(&connection, PeerCredentials)?.pid() as u32 == self.pid, "another process has its socket");
        Ok(connection)
    }

    pub fn dump(self, deadline: Instant) -> Result<String> {
        let (left, mut connection) = (|| deadline.saturating_duration_since(Instant::now()), None);
        os::wait_until(left(), || {
            connection = self.connect().ok();
            connection.is_some()
        });
        let mut connection =
            connection.context("it does not listen: it may be stopped, or have attaching switched off")?;
        connection.set_read_timeout(Some(left())).context("it has answered too late")?;
        connection.write_all(THREAD_DUMP)?;
        let mut answer = Vec::new();
        connection.take(MAX_DUMP_BYTES).read_to_end(&mut answer).context("it did not answer in time")?;
        let dump = answer.strip_prefix(b"0\n").context("it has refused")?;
        Ok(String::from_utf8_lossy(dump).into_owned())
    }
}

impl Drop for Jvm {
    /// A JVM that is killed would leave its socket behind.
    fn drop(&mut self) {
        if let Some(folder) = &self.woken_in {
            for name in [self.trigger(), format!(".java_pid{}", self.own_pid)] {
                let _ = unlinkat(folder, name, AtFlags::empty());
            }
        }
    }
}
