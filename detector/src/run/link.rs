//! A guard's connection to the daemon, which may restart meanwhile. If none is running, root gets an embedded one.

use std::io::{BufRead, BufReader};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use detector_client::connection::{self, ClientError, Connection};
use detector_client::policy::Outcome;
use detector_client::protocol::{JobStatus, Leftovers, RefusalKind, Reply, Report, Request};
use detector_client::text::printable;

use crate::os;

const START_TIMEOUT: Duration = Duration::from_secs(30);
/// The reaper cleans up if the daemon does not answer, so there is no need to wait long.
const TIMEOUT: Duration = Duration::from_secs(3);
const RECONNECT_EVERY: Duration = Duration::from_millis(250);

/// What a process needs to join a run.
#[derive(Clone)]
pub struct RunAddress {
    pub socket: PathBuf,
    pub job: String,
}

impl RunAddress {
    pub fn join(&self, parent: bool) -> Result<()> {
        let joined = connection::call(&self.socket, START_TIMEOUT, &Request::Join { job: self.job.clone(), parent });
        joined.map(drop).context("cannot enter the job's cgroup")
    }
}

#[derive(Default)]
pub struct Closed {
    pub was_killed: bool,
    pub leftovers: usize,
    /// A verdict to kill that had not been read when the command died.
    pub verdict: Option<Box<Report>>,
}

pub struct DaemonLink {
    run_address: RunAddress,
    connection: Option<Connection>,
    /// The daemon has come back and does not know the job.
    is_job_lost: bool,
    /// How long the kill that has begun may take.
    killing: Option<Duration>,
    notify: fn(&str),
    embedded: Option<Child>,
}

impl DaemonLink {
    pub fn open(socket: &Path, run: &Request, notify: fn(&str)) -> Result<Self> {
        let mut socket = socket.to_owned();
        let mut embedded = None;
        let connection = match Connection::open(&socket, START_TIMEOUT) {
            Err(ClientError::NoDaemon { .. }) if nix::unistd::geteuid().is_root() => {
                socket = format!("@iostall-{}", os::random_hex::<8>()).into();
                embedded = Some(start_embedded(&socket)?);
                Connection::open(&socket, START_TIMEOUT)?
            }
            Err(ClientError::NoDaemon { socket }) => {
                bail!(
                    "no daemon is listening at {socket}, and only root can do without one: ask your administrator to start it"
                )
            }
            opened => opened?,
        };
        Self::start(connection, socket, run, notify, embedded)
    }

    /// For the attempt that follows `last`. It waits for the daemon if that is away.
    pub fn open_after(last: &RunAddress, run: &Request, notify: fn(&str)) -> Result<Self> {
        let open = || {
            let mut connection = Connection::open(&last.socket, START_TIMEOUT)?;
            // A daemon that stopped before the last attempt was closed still has that, under the ID that this one needs.
            match connection.call(&Request::End { job: last.job.clone(), release: false, exit_status: None }) {
                Ok(_) | Err(ClientError::Refused(_)) => Self::start(connection, last.socket.clone(), run, notify, None),
                Err(cause) => Err(cause.into()),
            }
        };
        let mut has_told = false;
        loop {
            match open() {
                Err(cause) if is_daemon_away(&cause) => {}
                result => return result,
            }
            if !has_told {
                notify("the daemon is away, and the next attempt waits for it (Ctrl-C or TERM ends that)");
                has_told = true;
            }
            std::thread::sleep(RECONNECT_EVERY);
        }
    }

    fn start(
        mut connection: Connection,
        socket: PathBuf,
        run: &Request,
        notify: fn(&str),
        embedded: Option<Child>,
    ) -> Result<Self> {
        let Reply::Started { job, notes } = connection.call(run)? else {
            bail!("the daemon's reply makes no sense");
        };
        for note in notes.iter() {
            notify(note);
        }
        connection.set_timeout(TIMEOUT)?;
        Ok(Self {
            run_address: RunAddress { socket, job },
            connection: Some(connection),
            is_job_lost: false,
            killing: None,
            notify,
            embedded,
        })
    }

    pub fn run_address(&self) -> &RunAddress {
        &self.run_address
    }

    pub fn is_embedded(&self) -> bool {
        self.embedded.is_some()
    }

    /// Errors are ignored here, because the next read finds the connection broken.
    pub fn send(&mut self, request: &Request) {
        if let Some(connection) = &mut self.connection {
            let _ = connection.send(request);
        }
    }

    /// `None` if the detector does not answer. It is asked on another connection, since this one carries notices.
    fn ask(&self, request: &Request) -> Option<Reply> {
        self.connection.as_ref()?;
        connection::call(&self.run_address.socket, TIMEOUT, request).ok()
    }

    pub fn status(&self) -> Option<JobStatus> {
        match self.ask(&Request::Status { job: Some(self.run_address.job.clone()) })? {
            Reply::Jobs { mut jobs, .. } => jobs.pop(),
            _ => None,
        }
    }

    /// Tells the detector that the command has ended, and asks about the processes that it has left.
    pub fn leftovers(&self) -> Option<Leftovers> {
        match self.ask(&Request::Leftovers { job: self.run_address.job.clone() })? {
            Reply::Leftovers(leftovers) => Some(leftovers),
            _ => None,
        }
    }

    /// Whether the detector has begun to kill the run, and has not called that off.
    pub fn is_killing(&self) -> bool {
        self.killing.is_some()
    }

    /// Waits for a message from the detector, or for one of `others` to be readable. Returns a verdict or a warning that
    /// has come, and which of `others` are readable.
    pub fn wait<const N: usize>(
        &mut self,
        others: [&dyn AsFd; N],
        limit: Option<Duration>,
    ) -> (Option<Reply>, [bool; N]) {
        let has_unread = self.connection.as_ref().is_some_and(Connection::has_unread);
        let timeout = match &self.connection {
            _ if has_unread => Some(Duration::ZERO),
            None if !self.is_job_lost => Some(limit.map_or(RECONNECT_EVERY, |limit| limit.min(RECONNECT_EVERY))),
            _ => limit,
        };
        let own = self.connection.as_ref().map(|it| it as &dyn AsFd);
        let ready = os::readable(&others.map(Some).into_iter().chain([own]).collect::<Vec<_>>(), timeout);
        let reply = match &mut self.connection {
            Some(connection) if has_unread || ready[N] => connection.receive().ok().or_else(|| self.on_disconnect()),
            Some(_) => None,
            None => self.reconnect(),
        };
        (reply.and_then(|reply| self.handle_reply(reply)), std::array::from_fn(|index| ready[index]))
    }

    fn handle_reply(&mut self, reply: Reply) -> Option<Reply> {
        match reply {
            Reply::Notice { text } => (self.notify)(&printable(&text)),
            Reply::Killing { within_seconds } => self.killing = Duration::try_from_secs_f64(within_seconds).ok(),
            Reply::Spared => self.killing = None,
            Reply::Verdict { .. } | Reply::Warning { .. } => return Some(reply),
            _ => {}
        }
        None
    }

    fn on_disconnect(&mut self) -> Option<Reply> {
        self.connection = None;
        (self.notify)("the daemon has gone, and the job is not watched until it returns");
        None
    }

    fn reconnect(&mut self) -> Option<Reply> {
        if self.is_job_lost {
            return None;
        }
        let mut connection = Connection::open(&self.run_address.socket, TIMEOUT).ok()?;
        match connection.call(&Request::Attach { job: self.run_address.job.clone() }) {
            Ok(_) => {
                (self.notify)("the daemon is back, and the job is watched again");
                self.connection = Some(connection);
                self.killing = None;
            }
            Err(ClientError::Refused(refusal)) if refusal.kind == RefusalKind::NoJob => {
                (self.notify)("the daemon is back but has lost this job, which is not watched any more");
                self.is_job_lost = true;
            }
            Err(_) => {}
        }
        None
    }

    /// Ends the run, and waits until its cgroup is gone.
    pub fn close(mut self, release: bool, exit_status: Option<u8>) -> Closed {
        self.send(&Request::End { job: self.run_address.job.clone(), release, exit_status });
        let (mut leftovers, mut verdict) = (0, None);
        while let Some(connection) = &mut self.connection {
            let _ = connection.set_timeout(TIMEOUT + self.killing.unwrap_or_default());
            match connection.receive() {
                Ok(Reply::Ended { leftovers: count }) => (leftovers, self.connection) = (count, None),
                Ok(Reply::Error(_)) | Err(_) => break,
                Ok(Reply::Verdict { report, .. }) if report.outcome != Outcome::Report => verdict = Some(report),
                Ok(other) => drop(self.handle_reply(other)),
            }
        }
        Closed { was_killed: self.killing.is_some(), leftovers, verdict }
    }
}

impl Drop for DaemonLink {
    fn drop(&mut self) {
        // `wait` first closes the embedded detector's standard input, which makes it exit.
        let _ = self.embedded.as_mut().map(Child::wait);
    }
}

fn is_daemon_away(error: &anyhow::Error) -> bool {
    matches!(
        error.downcast_ref(),
        Some(ClientError::NoDaemon { .. } | ClientError::NoAnswer { .. } | ClientError::Broken { .. })
    )
}

fn start_embedded(socket: &Path) -> Result<Child> {
    let mut command = os::helper("detector");
    // In its own process group, so that it does not get the terminal's signals.
    command.arg(socket).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).process_group(0);
    let mut detector = os::unblock_signals(&mut command).spawn().context("cannot start the embedded detector")?;
    let mut answer = String::new();
    BufReader::new(detector.stdout.take().context("no pipe from the detector")?).read_line(&mut answer)?;
    ensure!(answer == "ready\n", "there is no daemon, and the embedded detector does not start: {}", answer.trim());
    Ok(detector)
}
