//! `iostall run`: starts a command in a child cgroup. This process, the guard, stays in the original cgroup, where it
//! forwards signals and prints the daemon's notices.
//!
//! It uses three helper processes. The `reaper` removes the child cgroup even if the guard is killed, a `signal_probe`
//! shows who else has had a signal, and without a daemon the `link` starts an embedded detector.

mod guard;
mod leftovers;
pub mod link;
mod parallel;
pub mod reaper;
pub mod signal_probe;
pub mod signals;
mod usage;

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use detector_client::connection::SOCKET_VARIABLE;
use detector_client::policy::{Policy, Settings};
use detector_client::text::printable;
use detector_client::unbuffer;
use guard::Guard;
use link::{Link, Ticket};
use nix::unistd::Pid;
use rustix::process::{PTracer, getppid, set_ptracer};
use signals::{Exit, Relay};

use crate::actions::{self, RunAs};
use crate::os;

const STALLED: u8 = 124;
pub const OWN_FAILURE: u8 = 125;
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

fn say(text: &str) {
    os::say("iostall", text);
}

pub fn run(socket: &Path, settings: Settings, line_buffered: bool, words: &[OsString]) -> ExitCode {
    guard(socket, settings, line_buffered, words).unwrap_or_else(|cause| {
        say(&format!("{cause:#}"));
        ExitCode::from(OWN_FAILURE)
    })
}

fn guard(socket: &Path, mut settings: Settings, line_buffered: bool, words: &[OsString]) -> Result<ExitCode> {
    actions::check(&Policy::default().with(&settings).action, &RunAs::User(Vec::new()))?;
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    command.envs(unbuffer::VARIABLES.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()));
    if line_buffered {
        let variables = unbuffer::line_buffering(std::env::var("LD_PRELOAD").ok().as_deref());
        command.envs(variables.context("--line-buffered needs libstdbuf.so, from GNU coreutils")?);
    }

    let part = parallel::Part::from_environment();
    let note = part.limit_policy(&mut settings)?;
    let notify: fn(&str) = if part.is_first() { say } else { |_| {} };
    note.into_iter().for_each(notify);

    let inherited = signals::Inherited::capture()?;
    let timeout = Policy::default().with(&settings).timeout;
    let link = Link::open(socket, settings, None, notify)?;
    let mut guard = Guard { relay: Relay::new(link.ticket())?, link, notify };
    let exit = match start(command, guard.link.ticket(), inherited) {
        Ok(child) => guard.supervise(child)?,
        Err(cause) if cause.raw_os_error() == Some(libc::ECANCELED) => Exit::Exited(OWN_FAILURE),
        Err(cause) => {
            say(&format!("cannot run {}: {cause}", printable(&words[0].to_string_lossy())));
            Exit::Exited(if cause.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_EXECUTE })
        }
    };
    let has_stalled = guard.finish(&exit, timeout)?;
    Ok(if has_stalled { ExitCode::from(STALLED) } else { exit.propagate() })
}

fn start(mut command: Command, ticket: &Ticket, inherited: signals::Inherited) -> io::Result<Pid> {
    command.env(SOCKET_VARIABLE, &ticket.socket);
    let ticket = ticket.clone();
    // SAFETY: the guard has one thread, so its child may allocate and use the socket before the exec.
    unsafe {
        command.pre_exec(move || {
            ticket.join(false).map_err(|cause| {
                say(&format!("{cause:#}"));
                io::Error::from_raw_os_error(libc::ECANCELED)
            })?;
            // Yama may let only ancestors trace. The guard's actions, such as `stacks`, need to as well.
            let _ = set_ptracer(getppid().map_or(PTracer::None, PTracer::ProcessID));
            inherited.restore()
        });
    }
    Ok(Pid::from_raw(command.spawn()?.id() as i32))
}
