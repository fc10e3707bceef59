//! `io-watchdog`: the interface of LLNL's program of that name, translated to an iostall policy and run.

mod guard;
mod options;
mod plan;
pub(crate) mod rcfile;

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};
use detector_client::connection::SOCKET_VARIABLE;
use detector_client::text::printable;
use detector_client::unbuffer;
use options::Options;
use plan::Plan;

use crate::os;

const CANNOT_RUN: u8 = 127;

pub fn command() -> clap::Command {
    Options::command()
}

fn say(text: &str) {
    os::say("io-watchdog", text);
}

pub fn main() -> ExitCode {
    let result = match Options::try_parse() {
        Ok(options) => run(&options),
        Err(error) => {
            let _ = error.print();
            return if error.use_stderr() { ExitCode::FAILURE } else { ExitCode::SUCCESS };
        }
    };
    result.unwrap_or_else(|cause| {
        say(&printable(&format!("{cause:#}")));
        ExitCode::FAILURE
    })
}

fn run(options: &Options) -> Result<ExitCode> {
    let files = rcfile::Files::read(options.config_file().as_deref())?;
    if options.list_actions {
        print!("{}", files.list_actions());
        return Ok(ExitCode::SUCCESS);
    }
    let program = options.command.first().context("there is no command to run: see io-watchdog --help")?;
    let plan = Plan::new(options, &files, program)?;
    if options.check {
        return Ok(ExitCode::SUCCESS);
    }

    let mut variables = Vec::new();
    if plan.watches_this_rank {
        let command_pid = if options.for_parent { std::os::unix::process::parent_id() } else { std::process::id() };
        let run_address = guard::start(&plan, command_pid)?;
        run_address.join(options.for_parent)?;
        variables.push((SOCKET_VARIABLE, run_address.socket.to_string_lossy().into_owned()));
        match unbuffer::line_buffering(std::env::var("LD_PRELOAD").ok().as_deref()) {
            Some(more) => variables.extend(more),
            None => say("libstdbuf.so is missing, so output counts only when the program flushes it"),
        }
    }
    if options.for_parent {
        for (name, value) in variables.iter() {
            println!("{name}={value}");
        }
        return Ok(ExitCode::SUCCESS);
    }
    let cause = Command::new(program).args(&options.command[1..]).envs(variables).exec();
    say(&printable(&format!("cannot run {}: {cause}", program.to_string_lossy())));
    Ok(ExitCode::from(CANNOT_RUN))
}
