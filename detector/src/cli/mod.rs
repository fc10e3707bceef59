//! Argument parsing and printing for `iostall`.

mod args;
mod cluster;
mod doctor;
mod help;
mod helpers;
mod job_names;
mod output;
mod pod;
mod queries;
mod summary;

use std::io::ErrorKind;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use args::{Cli, Command, Scope};
use clap::FromArgMatches;
use cluster::Nodes;
use detector_client::connection;
use detector_client::protocol::{Length, Reply, Request};
use detector_client::text::printable;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::cluster::Cluster;
use crate::daemon::{self, ConfigSource};
use crate::scheduler::slurm;
use crate::{os, run};

/// A relay may have to wait for the scheduler, and then for the nodes.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

pub fn main() -> ExitCode {
    let read = |matches| Cli::from_arg_matches(&matches).map_err(|error| error.format(&mut help::command()));
    let cli = match help::command().try_get_matches().and_then(read) {
        Ok(cli) => cli,
        Err(error) => return usage_error(&error),
    };
    match execute(cli) {
        Ok(code) => code,
        // The reader has had enough, as `head` does.
        Err(error) if error.downcast_ref().is_some_and(|it: &std::io::Error| it.kind() == ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            os::say("iostall", &printable(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

fn usage_error(error: &clap::Error) -> ExitCode {
    let _ = error.print();
    let lenient = help::command().ignore_errors(true).try_get_matches();
    match lenient.as_ref().ok().and_then(|matches| matches.subcommand()) {
        _ if !error.use_stderr() => ExitCode::SUCCESS,
        Some(("run", _)) => ExitCode::from(run::OWN_FAILURE),
        // A mistake in a hook's command line must not drain the node either.
        Some(("slurm", hook)) if hook.subcommand().is_some() => ExitCode::SUCCESS,
        _ => ExitCode::from(2),
    }
}

fn execute(Cli { socket, mut command }: Cli) -> Result<ExitCode> {
    let named = socket.or_else(connection::socket_variable);
    let socket = named.clone().unwrap_or_else(connection::socket_from_environment);
    job_names::resolve(&socket, &mut command);
    match command {
        Command::Run { policy, options } => return Ok(run::run(&socket, policy.0, &options)),
        Command::Doctor(scope) if scope.is_cluster() => return doctor::run_on_cluster(&Nodes::find(&socket, &scope)?),
        Command::Doctor(Scope { config, .. }) => {
            return doctor::run(&ConfigSource { config, socket: named, ..ConfigSource::default() });
        }
        Command::Daemon { source, check: true, .. } => {
            let config = source.load()?;
            config.check_files()?;
            config.cluster.map(Cluster::load).transpose()?;
        }
        Command::Daemon { source, check: false, relay } => {
            start_log();
            let run = if relay { daemon::run_relay } else { daemon::run };
            run(&ConfigSource { socket: named, ..source })?;
        }
        Command::Slurm(hook) => slurm::hooks::run(hook, socket),
        Command::Helper(helper) => helpers::run(helper)?,

        Command::Status { job, json, watch } => queries::status(&socket, job, json, watch)?,
        Command::Events { job, json, follow } => queries::events(&socket, job, json, follow)?,
        Command::Report { job, json } => queries::report(&socket, job, json)?,
        Command::Stacks { job, json } => queries::stacks(&socket, job, json)?,
        Command::History { job, since, json } => queries::history(&socket, job, since, json)?,
        Command::Summary(args) => return summary::run(&socket, args),
        Command::Metrics => queries::metrics(&socket)?,

        Command::Watch { job, cgroup, wait, uid, nodes, notify, end, policy } => {
            let (cgroup, policy) = (std::path::absolute(cgroup)?, policy.0);
            tell(&socket, &Request::Watch { job, cgroup, wait, uid, policy, nodes, notify, end })?;
        }
        Command::Unwatch { job } => tell(&socket, &Request::Unwatch { job })?,
        Command::Arm(scope) => return set_brake(&socket, &scope, Request::Arm, "armed"),
        Command::Disarm { length, reason, scope } => {
            let request = Request::Disarm { seconds: length.map(|it| it.as_secs_f64()), reason };
            let for_length = length.map(|it| format!(" for {}", detector_client::duration::format(it)));
            return set_brake(&socket, &scope, request, &format!("disarmed{}", for_length.unwrap_or_default()));
        }
        Command::Ping(to) => tell(&socket, &Request::Ping { job: to.job })?,
        Command::Set { job: to, policy } => {
            ensure!(!policy.0.is_empty(), "there is nothing to set: give a policy flag, such as --timeout 2h");
            tell(&socket, &Request::Set { job: to.job, policy: policy.0 })?;
        }
        Command::Pause { duration, job: to, name } => {
            tell(&socket, &Request::Pause { job: to.job, seconds: Length::Seconds(duration.as_secs_f64()), name })?
        }
        Command::Resume { job: to, name } => tell(&socket, &Request::Resume { job: to.job, name })?,
    }
    Ok(ExitCode::SUCCESS)
}

fn set_brake(socket: &Path, scope: &Scope, request: Request, done: &str) -> Result<ExitCode> {
    if scope.is_cluster() {
        return Nodes::find(socket, scope)?.order(&request, done);
    }
    let mut notes = notes_on(socket, &request)?;
    // A bare number is seconds, which may not have been meant.
    if matches!(request, Request::Disarm { seconds: Some(_), .. }) {
        notes.insert(0, done.into());
    }
    queries::say_notes(&notes);
    Ok(ExitCode::SUCCESS)
}

fn tell(socket: &Path, request: &Request) -> Result<()> {
    notes_on(socket, request).map(|notes| queries::say_notes(&notes))
}

fn notes_on(socket: &Path, request: &Request) -> Result<Vec<String>> {
    let Reply::Done { notes } = pod::call(socket, request)? else { return Ok(Vec::new()) };
    Ok(notes)
}

fn start_log() {
    let level = std::env::var("IOSTALL_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(LevelFilter::INFO);
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(level).with_target(false);
    // That crate logs each failed call without its cause, which the caller gives.
    let targets = Targets::new().with_default(level).with_target("kube_", LevelFilter::OFF);
    // This one writes thousands of lines about each object that it links.
    let targets = targets.with_target("aya_obj", level.min(LevelFilter::INFO));
    log.log_internal_errors(false).finish().with(targets).init();
    end_process_on_panic();
}

/// A daemon that had lost a thread would look alive and watch nothing. A dead one is restarted.
fn end_process_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}
