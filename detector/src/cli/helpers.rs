//! The hidden `helper` commands.

use std::path::Path;

use anyhow::Result;
use clap_complete::Shell;

use super::args::Helper;
use super::help;
use crate::run::link::RunAddress;
use crate::run::{reaper, signal_probe};
use crate::scheduler::CONVENTIONS;
use crate::{actions, compat, daemon, evidence, inspect, os, probe};

pub fn run(helper: Helper) -> Result<()> {
    // It was started as /proc/self/exe, and would be called "exe".
    os::set_name("iostall");
    match helper {
        Helper::Detector { address } => {
            super::end_process_on_panic();
            // The guard reads the error from standard output.
            daemon::run_embedded(address).inspect_err(|cause| println!("{cause:#}"))
        }
        Helper::Reaper(args) => reaper::run(&args),
        Helper::SignalProbe { address, job } => {
            signal_probe::serve(address.zip(job).map(|(socket, job)| RunAddress { socket, job }))
        }
        Helper::Gpus => evidence::print_gpu_readings(),
        Helper::SelfTest => probe::exercise_routes(),
        Helper::Stacks => actions::stacks::dump(),
        Helper::Inspector => inspect::run(CONVENTIONS),
        Helper::Manuals { folder } => write_manuals(&folder),
    }
}

fn write_manuals(folder: &Path) -> Result<()> {
    for mut command in [help::command(), compat::command()] {
        clap_mangen::generate_to(command.clone(), folder)?;
        let name = command.get_name().to_owned();
        for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
            clap_complete::generate_to(shell, &mut command, &name, folder)?;
        }
    }
    Ok(())
}
