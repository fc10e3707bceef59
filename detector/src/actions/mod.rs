//! Runs a policy's actions at a warning or a verdict: one after another, under one deadline.

mod check;
mod name;
pub mod stacks;

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

pub use check::{check, check_program};
use detector_client::protocol::{ActionResult, Report};
use detector_client::text::printable;
pub use name::program_name;
use nix::fcntl::{OFlag, open};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::{Signal, killpg};
use nix::sys::stat::Mode;
use nix::unistd::Pid;
use tracing::{info, warn};

use crate::os;

pub const STACKS: &str = "stacks";

const MAX_OUTPUT_BYTES: usize = 64 * 1024;

/// Passes an action to the shell. Every user can read a process's arguments, but not its environment.
const ACTION_VARIABLE: &str = "IOSTALL_ACTION";

/// Runs the action as a file if it is one, and else as a command line. The shell does the `exec`, because `spawn` would
/// block for a program on a dead file system.
const RUN_PATH_OR_LINE: &str = r#"set -- "$IOSTALL_ACTION"; unset IOSTALL_ACTION
case $1 in */*) [ -f "$1" ] && exec "$1";; esac; eval "shift
$1""#;

pub enum RunAs {
    /// Run by the daemon, with a clean environment. The output is captured.
    Site,
    /// Run by the job's owner, with their environment plus these variables. The output goes to their standard error.
    User(Vec<(&'static str, String)>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    Warning,
    Verdict,
}

impl Occasion {
    /// The value of `IOSTALL_EVENT`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Warning => "warning",
            Self::Verdict => "verdict",
        }
    }
}

pub fn run(
    actions: &[String],
    occasion: Occasion,
    report: &Report,
    run_as: &RunAs,
    timeout: Duration,
) -> Vec<ActionResult> {
    let deadline = Instant::now() + timeout;
    let run = |action: &String| {
        let mut output = Vec::new();
        let result = run_one(action, occasion, report, run_as, deadline, &mut output);
        result_of(action, run_as, result, &output)
    };
    actions.iter().map(run).collect()
}

fn run_one(
    action: &str,
    occasion: Occasion,
    report: &Report,
    run_as: &RunAs,
    deadline: Instant,
    output: &mut Vec<u8>,
) -> io::Result<String> {
    if Instant::now() >= deadline {
        return Ok("not started: the deadline had passed".into());
    }
    // In memory, so that it works on a full disk.
    let report_file = File::from(memfd_create("report", MFdFlags::MFD_CLOEXEC)?);
    serde_json::to_writer(io::BufWriter::new(&report_file), report)?;

    let variables = [
        ("IOSTALL_EVENT", occasion.name().to_owned()),
        ("IOSTALL_JOB", report.job.clone()),
        ("IOSTALL_REASON", report.reason.name().to_owned()),
        ("IOSTALL_MESSAGE", report.message.clone()),
        ("IOSTALL_UID", report.uid.to_string()),
        ("IOSTALL_PIDS", report.pids.iter().map(u32::to_string).collect::<Vec<_>>().join(" ")),
        ("IOSTALL_REPORT", format!("/proc/{}/fd/{}", std::process::id(), report_file.as_raw_fd())),
    ];
    execute(action, run_as, &variables, deadline, output)
}

/// Runs a program of root's that is no policy's action.
pub fn run_program(program: &str, variables: &[(&str, String)], timeout: Duration) -> ActionResult {
    let mut output = Vec::new();
    let result = execute(program, &RunAs::Site, variables, Instant::now() + timeout, &mut output);
    result_of(program, &RunAs::Site, result, &output)
}

fn result_of(action: &str, run_as: &RunAs, result: io::Result<String>, output: &[u8]) -> ActionResult {
    let result = result.unwrap_or_else(|error| format!("could not start: {error}"));
    let shown = match run_as {
        RunAs::Site => program_name(action),
        RunAs::User(_) => action,
    };
    let output = name::without_command_line(&String::from_utf8_lossy(output), action);
    ActionResult { action: shown.to_owned(), result, output }
}

/// Logs the result, and moves the output to the log: the owner must not see what root's programs print. Returns
/// whether it worked.
pub fn log(job: &str, result: &mut ActionResult) -> bool {
    let line = printable(&format!("job {job}: the action {}: {}", result.action, result.result));
    if result.has_failed() {
        warn!("{line}")
    } else {
        info!("{line}")
    }
    if result.action != STACKS {
        for line in std::mem::take(&mut result.output).lines().take(20) {
            info!("  {}", printable(line));
        }
    }
    !result.has_failed()
}

fn command_for(action: &str, run_as: &RunAs) -> Command {
    let mut command = if action == STACKS { os::helper(STACKS) } else { Command::new("/bin/sh") };
    if matches!(run_as, RunAs::Site) {
        command.env_clear().env("PATH", os::SYSTEM_PATH).current_dir("/");
    }
    if action != STACKS {
        command.args(["-c", RUN_PATH_OR_LINE, program_name(action)]).env(ACTION_VARIABLE, action);
    }
    command
}

fn execute(
    action: &str,
    run_as: &RunAs,
    variables: &[(&str, String)],
    deadline: Instant,
    output: &mut Vec<u8>,
) -> io::Result<String> {
    let mut command = command_for(action, run_as);
    let mut captured = None;
    match run_as {
        RunAs::Site => {
            let (reader, writer) = io::pipe()?;
            command.stdout(writer.try_clone()?).stderr(writer);
            captured = Some(reader);
            // SAFETY: the closure only makes system calls.
            unsafe { command.pre_exec(expose_to_oom_killer) };
        }
        RunAs::User(variables) => {
            command.envs(variables.iter().cloned()).stdout(io::stderr());
        }
    }
    command.envs(variables.iter().cloned()).stdin(Stdio::null()).process_group(0);
    let mut child = os::unblock_signals(&mut command).spawn()?;
    drop(command);

    if wait_and_capture(child.id(), captured, deadline, output)? {
        let status = child.wait()?;
        return Ok(if status.success() { ActionResult::OK.into() } else { format!("failed with {status}") });
    }
    killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL)?;
    if !os::wait_until(Duration::from_millis(200), || !matches!(child.try_wait(), Ok(None))) {
        std::thread::Builder::new().spawn(move || child.wait())?;
    }
    Ok("killed at the deadline".into())
}

/// Undoes the daemon's inherited immunity. Otherwise a debugger that ran out of memory would get the job killed
/// instead.
fn expose_to_oom_killer() -> io::Result<()> {
    let flags = OFlag::O_WRONLY | OFlag::O_CLOEXEC;
    // Where this is refused, the score was above 0 already.
    let _ = open(c"/proc/self/oom_score_adj", flags, Mode::empty()).and_then(|file| nix::unistd::write(file, b"0"));
    Ok(())
}

/// Returns whether the process ended in time.
fn wait_and_capture(
    pid: u32,
    mut pipe: Option<io::PipeReader>,
    deadline: Instant,
    output: &mut Vec<u8>,
) -> io::Result<bool> {
    let process = os::open_process(pid)?;
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        let ready = os::readable(&[Some(&process), pipe.as_ref().map(|it| it as &dyn AsFd)], Some(left));
        let (ended, has_output) = (ready[0], ready[1]);
        if let (true, Some(reader)) = (has_output, &mut pipe) {
            let mut chunk = vec![0; MAX_OUTPUT_BYTES];
            match reader.read(&mut chunk)? {
                0 => pipe = None,
                length => output.extend(&chunk[..length.min(MAX_OUTPUT_BYTES - output.len())]),
            }
        }
        if ended || left.is_zero() {
            return Ok(ended);
        }
    }
}
