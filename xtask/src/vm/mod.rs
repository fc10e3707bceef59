//! Runs the end-to-end tests on Debian's kernels, in QEMU.

mod guests;
mod kernel;
mod kubernetes;
mod qemu;
mod root;

use std::path::PathBuf;
use std::sync::Mutex;

use anyhow::{Result, ensure};
pub use guests::LINUX_6_12;
use guests::{GUESTS, Guest};
pub use qemu::{Machine, Processor};

use crate::programs::Built;
use crate::shell::on_path;
use crate::{dist, packages};

/// Each runs one guest at a time. In a guest that shares a core, samples take too long, and hung jobs are only reported.
const CORES: usize = 2;
const DATABASE_CLIENT: &str = "/usr/lib/x86_64-linux-gnu/libmariadb.so.3";

#[derive(Debug, Default, clap::Args)]
pub struct Options {
    /// The guests to boot [default: those that CI boots]
    #[arg(value_parser = clap::builder::PossibleValuesParser::new(GUESTS.map(|guest| guest.name)))]
    pub guests: Vec<String>,
    /// Run every test that applies to a guest, instead of those that CI runs, and by default every guest
    #[arg(long)]
    pub full: bool,
    /// Run only the tests whose names hold one of these
    #[arg(last = true)]
    pub filters: Vec<String>,
}

pub fn test(options: &Options) -> Result<()> {
    let is_asked_for = |guest: &Guest| match options.guests.is_empty() {
        true => options.full || !guest.is_full_only(),
        false => options.guests.iter().any(|name| name == guest.name),
    };
    let chosen: Vec<&Guest> = GUESTS.iter().filter(|guest| is_asked_for(guest) && can_run(guest)).collect();
    // Everything is built first, so that no compiler starves a guest.
    let machines = prepare(&chosen)?;
    let queue = Mutex::new(machines.iter());
    let name_if_failed = |machine: &Machine| {
        let name = machine.guest.name;
        let result = test_in(machine, options);
        result.inspect_err(|cause| eprintln!("guest {name}: {cause:#}")).is_err().then_some(name)
    };
    let next_machine = || queue.lock().ok()?.next();
    let failures_on_core = || Vec::from_iter(std::iter::from_fn(next_machine).filter_map(name_if_failed));
    let failed: Vec<&str> = std::thread::scope(|scope| {
        let cores: [_; CORES] = std::array::from_fn(|_| scope.spawn(failures_on_core));
        cores.into_iter().flat_map(|core| core.join().expect("it only runs programs")).collect()
    });
    ensure!(failed.is_empty(), "guests that failed: {}", failed.join(", "));
    Ok(())
}

/// Making a root file system mostly waits for downloads, so a second thread does that while this one compiles.
fn prepare(guests: &[&'static Guest]) -> Result<Vec<Machine>> {
    std::thread::scope(|scope| {
        let roots = scope.spawn(|| guests.iter().try_for_each(|guest| guest.root.prepare().map(drop)));
        // In reverse, because the guests that wait for such a root come first in the list.
        let machines = guests.iter().rev().map(|guest| Machine::prepare(guest, &files_for(guest)?));
        let machines = machines.collect::<Result<Vec<_>>>();
        roots.join().expect("it only runs programs")?;
        Ok(machines?.into_iter().rev().collect())
    })
}

/// Skips a guest that needs micromamba if that is missing, except in CI, where it is left to fail.
fn can_run(guest: &Guest) -> bool {
    let lacks_tool =
        ["systemd", "kubernetes"].contains(&guest.name) && !on_path("micromamba") && std::env::var_os("CI").is_none();
    if lacks_tool {
        eprintln!("guest {}: skipped, because it needs micromamba", guest.name);
    }
    !lacks_tool
}

fn files_for(guest: &Guest) -> Result<Vec<PathBuf>> {
    let packages = match guest.name {
        "systemd" => dist::build()?,
        "kubernetes" => kubernetes::files()?,
        // Trixie's own refuses every result that slurmdbd asks for, as having more than 0 columns.
        "slurm-admin" => packages::install(&["libmariadb3"]).map(|()| vec![DATABASE_CLIENT.into()])?,
        _ => Vec::new(),
    };
    Ok([Built::for_tests(guest.processor, guest.slurm)?.files(), packages].concat())
}

fn test_in(machine: &Machine, options: &Options) -> Result<()> {
    let guest = machine.guest;
    let filters = if options.filters.is_empty() { guest.tests.join(" ") } else { options.filters.join(" ") };
    let runs_all = options.full || !options.filters.is_empty() || guest.is_full_only();
    let left_out = if runs_all { &[] } else { guest.full_only };
    let skips: String = guest.skips.iter().chain(left_out).map(|name| format!(" --skip {name}")).collect();
    let script =
        format!("/opt/bin/e2e --include-ignored --nocapture --test-threads={} {filters}{skips}", guest.threads);
    let output = machine.boot(&script, guest.qemu_flags)?;
    ensure!(!output.contains("test result: ok. 0 passed"), "no test ran");
    Ok(())
}
