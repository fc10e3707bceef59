//! Root's helper for one run. When the guard dies, however that happens, it empties and removes the run's cgroup.
//! It needs nothing from the daemon, and stands outside both the daemon's and the job's cgroups to outlive them.

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::sys::signal::SigSet;

use crate::cgroup::{Cgroup, Hierarchies};
use crate::os;

const LOOK_EVERY: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
pub struct Charge {
    cgroup: PathBuf,
    id: u64,
    guard: u32,
    /// If this process ends before the guard, what it leaves behind is released and not killed.
    command: Option<u32>,
}

pub fn command(cgroup: &Cgroup, guard: u32, command_pid: Option<u32>) -> Command {
    let mut command = os::helper("keeper");
    command.arg(cgroup.path()).arg(cgroup.identity().id.to_string()).arg(guard.to_string());
    command.args(command_pid.map(|pid| pid.to_string()));
    command.env_clear().current_dir("/").stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    command
}

pub fn keep(charge: &Charge) -> Result<()> {
    SigSet::all().thread_block()?;
    let _ = nix::unistd::setsid();
    let cgroup = Cgroup::open(&charge.cgroup)?;
    ensure!(cgroup.identity().id == charge.id, "the cgroup is not the run's");
    let (guard, command) = (os::open_process(charge.guard), charge.command.map(os::open_process));
    for (_, root) in Hierarchies::find()?.mount_points() {
        // Refused in some containers. The keeper then lasts as long as the cgroup that it was started in.
        let _ = Cgroup::open(root).and_then(|root| root.adopt(std::process::id()));
    }

    let command_has_ended = || match &command {
        Some(Ok(command)) => os::readable(&[Some(command)], Some(Duration::ZERO))[0],
        Some(Err(_)) => true,
        None => false,
    };
    if let Ok(guard) = &guard {
        let command = command.as_ref().and_then(|it| it.as_ref().ok()).map(|it| it as &dyn AsFd);
        while cgroup.exists() && !os::readable(&[Some(guard), command], Some(LOOK_EVERY)).contains(&true) {}
    }
    let release = command_has_ended();
    while !cgroup.dispose(release, LOOK_EVERY) {}
    Ok(())
}
