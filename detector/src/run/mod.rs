//! `iostall run`: starts a command in a child cgroup, and stands guard in the cgroup where it was started.
//!
//! Three helpers take part. The `keeper` removes the child cgroup whatever happens to the guard, a `witness` shows
//! who else has had a signal, and without a daemon the `link` starts an embedded detector.

pub mod keeper;
pub mod link;
mod parallel;
pub mod signals;
pub mod witness;

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result};
use detector_client::connection::SOCKET_VARIABLE;
use detector_client::policy::{Policy, Settings};
use detector_client::protocol::{Reply, Request};
use detector_client::text::printable;
use detector_client::unbuffer;
use link::{Link, Ticket};
use nix::unistd::Pid;
use signals::{Ending, Relay};

use crate::actions::{self, RunAs};
use crate::os;

const STALLED: u8 = 124;
pub const OWN_FAILURE: u8 = 125;
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

pub fn cgroup_name(job: &str) -> String {
    format!("iostall-{job}")
}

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
    let note = part.restrain(&mut settings)?;
    let speak: fn(&str) = if part.is_first() { say } else { |_| {} };
    note.into_iter().for_each(speak);

    let inherited = signals::Inherited::take_over()?;
    let mut link = Link::open(socket, settings, None, speak)?;
    let mut relay = Relay::new(link.ticket())?;
    let ending = match start(command, link.ticket(), inherited) {
        Ok(child) => attend(&mut link, &mut relay, child, speak)?,
        Err(cause) if cause.raw_os_error() == Some(libc::ECANCELED) => Ending::Exited(OWN_FAILURE),
        Err(cause) => {
            say(&format!("cannot run {}: {cause}", printable(&words[0].to_string_lossy())));
            Ending::Exited(if cause.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_EXECUTE })
        }
    };
    drop(relay);
    let closed = link.close(false);
    if closed.was_killed {
        return Ok(ExitCode::from(STALLED));
    }
    if closed.leftovers > 0 {
        say(&format!("the command left {} of its processes running, and they were killed", closed.leftovers));
    }
    Ok(ending.imitate())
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
            // Where Yama lets only ancestors trace, this lets the guard's actions do it too.
            libc::prctl(libc::PR_SET_PTRACER, libc::getppid() as libc::c_ulong, 0, 0, 0);
            inherited.restore()
        });
    }
    Ok(Pid::from_raw(command.spawn()?.id() as i32))
}

/// Passes on signals and the daemon's notices until the command ends.
fn attend(link: &mut Link, relay: &mut Relay, child: Pid, speak: fn(&str)) -> Result<Ending> {
    loop {
        if let Some(Reply::Verdict { report, actions, deadline_seconds }) = link.wait([relay]).0 {
            speak(&format!("job {} stalled: {}", report.job, report.message));
            speak(&crate::explain::summarise_threads(&report));
            if !actions.is_empty() {
                let patience = Duration::try_from_secs_f64(deadline_seconds).unwrap_or_default();
                let results = actions::run(&actions, &report, &RunAs::User(Vec::new()), patience);
                for failed in results.iter().filter(|it| it.result != "ok") {
                    say(&printable(&format!("the action {}: {}", failed.action, failed.result)));
                }
                link.send(&Request::ActionsDone { job: report.job, results });
            }
        }
        if let Some(ending) = relay.pass_on_to(child)? {
            return Ok(ending);
        }
    }
}
