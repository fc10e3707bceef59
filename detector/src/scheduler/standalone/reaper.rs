//! Starts a run's reaper: the root process that removes the run's cgroup even if the daemon is down.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::cgroup::Cgroup;
use crate::os;

#[derive(Debug, clap::Args)]
pub struct ReaperArgs {
    pub cgroup: PathBuf,
    pub id: u64,
    pub guard: u32,
    /// Release the run's processes instead of killing them, unless the scheduler is ending the job.
    #[arg(long)]
    pub release: bool,
    /// The run also ends with this process.
    #[arg(long, requires = "release")]
    pub command: Option<u32>,
}

pub fn command(cgroup: &Cgroup, guard: u32, release: bool, command_pid: Option<u32>) -> Command {
    let mut command = os::helper("reaper");
    command.arg(cgroup.path()).arg(cgroup.identity().id.to_string()).arg(guard.to_string());
    command.args(release.then_some("--release")).args(command_pid.map(|pid| format!("--command={pid}")));
    command.env_clear().current_dir("/").stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    command
}
