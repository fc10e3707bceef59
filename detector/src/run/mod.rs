//! `iostall run`: starts a command in a child cgroup. This process, the guard, stays in the original cgroup, where it
//! forwards signals and prints the daemon's notices.
//!
//! It uses three helper processes. The `reaper` removes the child cgroup even if the guard is killed, a `signal_probe`
//! shows who else has had a signal, and without a daemon the `link` starts an embedded detector.

mod guard;
mod learn;
mod leftovers;
pub mod link;
mod parallel;
pub mod reaper;
mod retries;
pub mod signal_probe;
pub mod signals;

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use detector_client::connection::SOCKET_VARIABLE;
use detector_client::policy::{Policy, Settings};
use detector_client::protocol::{Part, Request};
use detector_client::text::printable;
use detector_client::unbuffer;
use guard::{Ending, Guard};
use link::{DaemonLink, RunAddress};
use nix::unistd::Pid;
use retries::{Attempts, Stall};
use rustix::process::{PTracer, getppid, set_ptracer};
use signals::{Exit, Relay};

use crate::actions::{self, RunAs};
use crate::os;

const STALLED: u8 = 124;
pub const OWN_FAILURE: u8 = 125;
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;
const COMMAND_CHARACTERS: usize = 256;

fn say(text: &str) {
    os::say("iostall", text);
}

#[derive(Debug, clap::Args)]
pub struct Options {
    /// A name for the job, which status, stacks, report and the other commands take in place of its ID
    #[arg(long)]
    name: Option<String>,
    /// Start the command again after a stall, up to this many times. IOSTALL_ATTEMPT counts from 1
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u16).range(..=1000))]
    retries: u16,
    /// Kill nothing, and print the flags to use when the command ends
    #[arg(long, conflicts_with = "retries")]
    learn: bool,
    /// Make C's stdout line-buffered, so that each line counts when it is printed
    #[arg(long)]
    line_buffered: bool,
    /// The program to run, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub fn run(socket: &Path, settings: Settings, options: &Options) -> ExitCode {
    guard(socket, settings, options).unwrap_or_else(|cause| {
        say(&format!("{cause:#}"));
        ExitCode::from(OWN_FAILURE)
    })
}

fn guard(socket: &Path, settings: Settings, options: &Options) -> Result<ExitCode> {
    let policy = Policy::default().with(&settings);
    actions::check(&policy, &RunAs::User(Vec::new()))?;
    ensure!(
        policy.warn_at.is_some() || (policy.warn_signal.is_none() && policy.on_warn.is_empty()),
        "--warn-signal and --on-warn need a warning: leave out --warn-at none"
    );
    ensure!(!options.learn || policy.warn_signal.is_none(), "--learn sends no signal: leave out --warn-signal");
    let part = parallel::part_from_environment();
    // Only the first task prints notices, or a thousand ranks would each print the same.
    let notify: fn(&str) = if part == Part::Other { |_| {} } else { say };

    let (inherited, has_own_progress) = (signals::Inherited::capture()?, learn::changes_progress(&settings));
    let request = Request::Run {
        policy: settings,
        command_pid: None,
        name: options.name.clone(),
        learn: options.learn,
        part: (part != Part::Whole).then_some(part),
        command: Some(command_line(&options.command)),
        trial: false,
    };
    let mut attempts = Attempts::new(options.retries);
    // Once an attempt has run under the daemon, all later ones do.
    let mut last_address = None;
    loop {
        let mut command = command(options)?;
        command.env("IOSTALL_ATTEMPT", attempts.number().to_string());
        let link = match &last_address {
            Some(last) => {
                inherited.allow_interrupts()?;
                DaemonLink::open_after(last, &request, notify)?
            }
            None => DaemonLink::open(socket, &request, notify)?,
        };
        if !link.is_embedded() {
            last_address = Some(link.run_address().clone());
        } else if attempts.number() == 1 {
            notify(&printable(&format!(
                "no daemon is listening at {}, so this run watches itself, without the site's policy and brakes",
                socket.display()
            )));
        }
        let relay = Relay::new(link.run_address())?;
        let (mut guard, started) =
            (Guard { relay, link, notify, verdict: None, kills_nothing: options.learn }, Instant::now());
        let exit = match start(command, guard.link.run_address(), inherited) {
            Ok(child) => {
                let exit = guard.supervise(child)?;
                if options.learn {
                    let advice = learn::advice(guard.link.status().as_ref(), &exit, has_own_progress);
                    for line in advice.iter() {
                        notify(line);
                    }
                }
                exit
            }
            Err(cause) if cause.raw_os_error() == Some(libc::ECANCELED) => Exit::Exited(OWN_FAILURE),
            Err(cause) => {
                say(&format!("cannot run {}: {cause}", printable(&options.command[0].to_string_lossy())));
                Exit::Exited(if cause.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_EXECUTE })
            }
        };
        let Ending::Killed { verdict, may_retry } = guard.finish(&exit, policy.timeout)? else {
            return Ok(exit.propagate());
        };
        let stall = verdict.map(|(report, at)| Stall::of(&report, at - started));
        let (goes_on, note) = attempts.after(stall, may_retry);
        if let Some(note) = &note {
            say(note);
        }
        if !goes_on {
            return Ok(ExitCode::from(STALLED));
        }
    }
}

fn command(options: &Options) -> Result<Command> {
    let mut command = Command::new(&options.command[0]);
    command.args(&options.command[1..]);
    command.envs(unbuffer::VARIABLES.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()));
    if options.line_buffered {
        let variables = unbuffer::line_buffering(std::env::var("LD_PRELOAD").ok().as_deref());
        command.envs(variables.context("--line-buffered needs libstdbuf.so, from GNU coreutils")?);
    }
    Ok(command)
}

/// For people to recognize it by.
fn command_line(words: &[OsString]) -> String {
    words.join(" ".as_ref()).to_string_lossy().chars().take(COMMAND_CHARACTERS).collect()
}

fn start(mut command: Command, run_address: &RunAddress, inherited: signals::Inherited) -> io::Result<Pid> {
    command.env(SOCKET_VARIABLE, &run_address.socket).env("IOSTALL_JOB", &run_address.job);
    let run_address = run_address.clone();
    // SAFETY: the guard has one thread, so its child may allocate and use the socket before the exec.
    unsafe {
        command.pre_exec(move || {
            run_address.join(false).map_err(|cause| {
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
