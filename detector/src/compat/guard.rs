//! The guard of an io-watchdog command. The command keeps the wrapper's PID, so this guard is not its parent. It stays
//! in the original cgroup, forwards the signals that the scheduler sends there, and runs the actions.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use detector_client::connection;
use detector_client::duration::format_seconds;
use detector_client::policy::{Policy, glob};
use detector_client::protocol::{Reply, Report, Request};
use detector_client::text::printable;
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, dup2_stdin, dup2_stdout, fork, setsid};

use super::plan::Plan;
use super::say;
use crate::actions::{self, Occasion, RunAs};
use crate::os;
use crate::process::{process_name, program};
use crate::run::link::{DaemonLink, RunAddress};
use crate::run::signal_probe::SignalProbe;
use crate::run::signals;

/// LLNL's io-watchdog puts no time limit on actions.
const ACTION_TIMEOUT: Duration = detector_client::duration::LONGEST;
const ACTION_POLL: Duration = Duration::from_millis(20);

/// Starts the guard as a grandchild, so that the command finds no child that it did not start.
pub fn start(plan: &Plan, command_pid: u32) -> Result<RunAddress> {
    let (reader, mut writer) = io::pipe()?;
    // SAFETY: this process has one thread, so its copies can run any code.
    let ForkResult::Parent { child } = (unsafe { fork() })? else {
        // SAFETY: as above.
        if setsid().is_ok() && matches!(unsafe { fork() }, Ok(ForkResult::Child)) {
            drop(reader);
            if let Err(cause) = guard(plan, command_pid, &mut writer) {
                let _ = writeln!(writer, "{}", serde_json::json!({ "Err": format!("{cause:#}") }))
                    .inspect_err(|_| say(&format!("{cause:#}")));
            }
        }
        std::process::exit(0);
    };
    drop(writer);
    // It fails only if SIGCHLD is ignored, and then there is nothing to reap.
    let _ = waitpid(child, None);
    let line = BufReader::new(reader).lines().next().context("the guard process did not start")??;
    match serde_json::from_str::<Result<_, String>>(&line)? {
        Ok((socket, job)) => Ok(RunAddress { socket, job }),
        Err(cause) => bail!(cause),
    }
}

fn guard(plan: &Plan, command_pid: u32, starter: &mut io::PipeWriter) -> Result<()> {
    let command = os::open_process(command_pid)?;
    // Let go of the command's pipes, so that its reader gets end-of-file when the command exits.
    let null = File::options().read(true).write(true).open("/dev/null")?;
    dup2_stdin(&null).and(dup2_stdout(&null))?;
    signals::Inherited::capture()?;
    let sent = signals::redirect_to_signalfd()?;
    let notify: fn(&str) = if plan.verbosity < 0 { |_| {} } else { say };
    let request = Request::Run {
        policy: plan.settings.clone(),
        command_pid: Some(command_pid),
        name: None,
        learn: false,
        part: None,
        command: None,
        trial: false,
    };
    let mut link = DaemonLink::open(&connection::socket_from_environment(), &request, notify)?;
    let RunAddress { socket, job } = link.run_address().clone();
    let mut signal_probe = SignalProbe::start(Some(link.run_address()))?;
    if plan.verbosity > 0 {
        let timeout = detector_client::duration::format(Policy::default().with(&plan.settings).timeout);
        say(&printable(&format!(
            "watching process {command_pid} as job {job}, with a timeout of {timeout} and the actions {:?}",
            plan.actions
        )));
    }
    writeln!(starter, "{}", serde_json::json!({ "Ok": [socket, job] }))?;

    // Nobody knows this guard's PID, so a signal for it was meant for every process of the job.
    let mut forward_signals = || {
        while let Some(number) = signals::next_external(&sent)? {
            let has_arrived = signal_probe.also_got(number) || signal_probe.signal_run(number).is_ok();
            if !has_arrived && !os::readable(&[Some(&command)], Some(Duration::ZERO))[0] {
                // The command was alive a moment ago, so the PID is still its own.
                os::send_signal(command_pid, number);
            }
        }
        anyhow::Ok(())
    };
    loop {
        let (verdict, [has_ended, _]) = link.wait([&command, &sent], None);
        forward_signals()?;
        if has_ended {
            break;
        }
        let Some(Reply::Verdict { report, .. }) = verdict else { continue };
        let has_fired = std::thread::scope(|scope| {
            let firing = scope.spawn(|| fire(plan, &report, command_pid));
            while !firing.is_finished() {
                os::readable(&[Some(&sent)], Some(ACTION_POLL));
                forward_signals()?;
            }
            anyhow::Ok(firing.join().unwrap_or(true))
        })?;
        if has_fired && !plan.persistent {
            break;
        }
        link.send(&Request::Ping { job: Some(job.clone()) });
    }
    drop(signal_probe);
    link.close(true, None);
    Ok(())
}

/// Runs the actions. Returns false, and runs none, if no process matches the target.
fn fire(plan: &Plan, report: &Report, command_pid: u32) -> bool {
    let name_of = |pid: u32| match program(pid).rsplit(|&byte| byte == b'/').next() {
        Some(base) if !base.is_empty() => String::from_utf8_lossy(base).into_owned(),
        _ => process_name(pid).unwrap_or_default(),
    };
    let is_target = |target: &String, pid: u32| {
        let names = [program(pid), name_of(pid).into(), process_name(pid).unwrap_or_default().into()];
        names.iter().any(|name| glob::matches(target, name))
    };
    let pid = match &plan.target {
        None => Some(command_pid),
        Some(target) => {
            [command_pid].into_iter().chain(report.pids.iter().copied()).find(|&pid| is_target(target, pid))
        }
    };
    let Some(pid) = pid else { return false };

    let name = name_of(pid);
    say(&printable(&format!(
        "timeout: {name} (pid {pid}) has not written for {}",
        format_seconds(report.timeout_seconds)
    )));
    let variables = vec![
        ("IO_WATCHDOG_TIMEOUT", format!("{:.3}", report.timeout_seconds)),
        ("IO_WATCHDOG_TARGET", name),
        ("IO_WATCHDOG_PID", pid.to_string()),
    ];
    for ran in actions::run(&plan.actions, Occasion::Verdict, report, &RunAs::User(variables), ACTION_TIMEOUT) {
        if plan.verbosity > 0 || (ran.has_failed() && plan.verbosity == 0) {
            say(&printable(&format!("the action {}: {}", ran.action, ran.result)));
        }
    }
    true
}
