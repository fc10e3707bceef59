//! The surroundings in which other people's programs run.

use std::path::Path;
use std::process::Command;

use nix::sched::{CloneFlags, unshare};

use crate::{Job, Mounted, finish, unshare_mounts};

/// Java, MPI and torch look their user up, so the jobs need one with an account.
pub const NOBODY: u32 = 65_534;

const ENVIRONMENT: [(&str, &str); 6] = [
    ("USER", "nobody"),
    ("LANG", "C.UTF-8"),
    ("OPENBLAS_NUM_THREADS", "1"),
    ("OMPI_MCA_btl", "self,vader"),
    ("OMPI_MCA_plm_rsh_agent", "false"),
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
];

/// Nothing may look for a service or a cloud.
const FOR_FRAMEWORKS: [(&str, &str); 11] = [
    ("DO_NOT_TRACK", "1"),
    ("AWS_EC2_METADATA_DISABLED", "true"),
    ("WANDB_MODE", "offline"),
    ("WANDB_ERROR_REPORTING", "false"),
    ("RAY_USAGE_STATS_ENABLED", "0"),
    ("MLFLOW_DISABLE_TELEMETRY", "true"),
    ("HF_HUB_OFFLINE", "1"),
    ("HF_HUB_DISABLE_TELEMETRY", "1"),
    ("GLOO_SOCKET_IFNAME", "lo"),
    ("OMP_NUM_THREADS", "1"),
    ("PYTHONPATH", "programs"),
];

/// A command that runs in the job. `python` is a virtual environment, whose programs then come first.
pub fn command(job: &Job, program: &str, python: Option<&Path>) -> Command {
    let mut command = job.command("", program);
    command.envs(ENVIRONMENT).env("TMPDIR", job.dir.path());
    if let Some(python) = python {
        command.envs(FOR_FRAMEWORKS).env("PATH", format!("{}/bin:{}", python.display(), job.node.search_path()));
    }
    command
}

/// Leaves this thread, and what it starts, only a loopback network, because MPI and torch listen on every address. They
/// also get their own `/dev/shm`, where killed jobs leave files.
pub fn isolate() -> Mounted {
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWUTS).expect("this needs root");
    nix::unistd::sethostname("localhost").unwrap();
    finish(Command::new("ip").args(["link", "set", "lo", "up"])).ok();
    unshare_mounts();
    Mounted::tmpfs("/dev/shm".as_ref(), "8g")
}
