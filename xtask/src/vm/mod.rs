//! Runs the end-to-end tests on Debian's kernels, in QEMU.

mod guests;
mod kernel;
mod qemu;
mod root;

use std::path::PathBuf;
use std::sync::Mutex;

use anyhow::{Result, ensure};
pub use guests::LINUX_6_12;
use guests::{GUESTS, Guest};
pub use qemu::{Machine, Processor};

use crate::dist;
use crate::programs::Built;
use crate::shell::on_path;

/// One for each of two cores.
const GUESTS_AT_ONCE: usize = 2;

#[derive(Debug, Default, clap::Args)]
pub struct Options {
    /// The guests to boot [default: those that CI boots]
    #[arg(value_parser = clap::builder::PossibleValuesParser::new(GUESTS.map(|guest| guest.name)))]
    pub guests: Vec<String>,
    /// Run every test that applies to a guest, instead of its share, and by default every guest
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
    let waiting = Mutex::new(prepare(&chosen)?.into_iter());
    let next = || waiting.lock().ok()?.next();
    let work = || -> Vec<&str> {
        let results = std::iter::from_fn(next).map(|machine| (machine.guest.name, test_in(&machine, options)));
        results
            .filter_map(|(name, result)| {
                result.inspect_err(|cause| eprintln!("guest {name}: {cause:#}")).is_err().then_some(name)
            })
            .collect()
    };
    let failed = std::thread::scope(|scope| {
        [(); GUESTS_AT_ONCE]
            .map(|()| scope.spawn(work))
            .map(|worker| worker.join().expect("a worker only waits"))
            .concat()
    });
    ensure!(failed.is_empty(), "guests that failed: {}", failed.join(", "));
    Ok(())
}

/// Making a root mostly waits for downloads, so it goes on beside the rest.
fn prepare(guests: &[&'static Guest]) -> Result<Vec<Machine>> {
    std::thread::scope(|scope| {
        let roots = scope.spawn(|| guests.iter().try_for_each(|guest| guest.root.prepare().map(drop)));
        // The guests with roots of their own come first in the list.
        let machines = guests.iter().rev().map(|guest| Machine::prepare(guest, &files_for(guest)?));
        let machines = machines.collect::<Result<Vec<_>>>();
        roots.join().expect("it only runs programs")?;
        Ok(machines?.into_iter().rev().collect())
    })
}

/// In CI nothing is skipped, so there the guest fails instead.
fn can_run(guest: &Guest) -> bool {
    let lacks_tool = guest.cgroups == "systemd" && !on_path("micromamba") && std::env::var_os("CI").is_none();
    if lacks_tool {
        eprintln!("guest {}: skipped, because building the packages needs micromamba", guest.name);
    }
    !lacks_tool
}

fn files_for(guest: &Guest) -> Result<Vec<PathBuf>> {
    let packages = if guest.cgroups == "systemd" { dist::build()? } else { Vec::new() };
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
    let output = machine.boot(&script, &[])?;
    ensure!(!output.contains("test result: ok. 0 passed"), "no test ran");
    Ok(())
}
