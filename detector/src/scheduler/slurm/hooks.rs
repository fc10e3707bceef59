//! The prolog and the epilog. A hook that fails or is slow drains its node, so these only log a problem, and exit with 0 in time.

use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use detector_client::connection;
use detector_client::protocol::Request;

use super::job::SlurmJob;
use super::spool::Spool;
use crate::cluster::short_host_name;
use crate::os;

const DAEMON_TIMEOUT: Duration = Duration::from_secs(1);
const HOOK_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_TEXT_CHARACTERS: usize = 4096;
const MAX_TITLE_CHARACTERS: usize = 64;

#[derive(Clone, Copy, Debug, clap::Subcommand)]
pub enum Hook {
    /// Register the job that is starting. Always exits with 0
    Prolog,
    /// Drop the job that has ended. Always exits with 0
    Epilog,
}

pub fn run(hook: Hook, socket: PathBuf) {
    let (sender, done) = mpsc::channel();
    let started = std::thread::Builder::new().spawn(move || sender.send(work(hook, &socket)));
    let result = started
        .map_err(Into::into)
        .and_then(|_| done.recv_timeout(HOOK_TIMEOUT).map_err(|_| anyhow!("it took too long")));
    if let Err(cause) = result.flatten() {
        log_problem(&format!("{hook:?} of Slurm job {}: {cause:#}", variable("SLURM_JOB_ID").unwrap_or_default()));
    }
}

/// Slurm drops the output of a hook that succeeds, so this goes to the system's log too.
fn log_problem(text: &str) {
    let text = detector_client::text::printable(text);
    os::say("iostall", &text);
    if let Ok(log) = std::os::unix::net::UnixDatagram::unbound() {
        // Facility daemon, level warning.
        let _ =
            log.set_nonblocking(true).and_then(|()| log.send_to(format!("<28>iostall: {text}").as_bytes(), "/dev/log"));
    }
}

fn work(hook: Hook, socket: &Path) -> Result<()> {
    let id = number("SLURM_JOB_ID").context("SLURM_JOB_ID is not set: this command is for slurmd to run")?;
    let spool = Spool::beside(socket);
    match hook {
        Hook::Prolog => spool.write(&job_from_environment(id)?)?,
        Hook::Epilog => spool.remove(id)?,
    }
    let told = connection::call(socket, DAEMON_TIMEOUT, &Request::SlurmSync { job: id });
    told.map(drop).context("it is noted for when the daemon returns")
}

fn variable(name: &str) -> Option<String> {
    Some(std::env::var_os(name)?.to_string_lossy().into_owned())
}

fn number(name: &str) -> Option<u32> {
    variable(name)?.parse().ok()
}

fn job_from_environment(id: u32) -> Result<SlurmJob> {
    let users_text = |name| variable(name).map(|text| text.chars().take(MAX_TEXT_CHARACTERS).collect());
    let node = variable("SLURMD_NODENAME").unwrap_or_else(short_host_name);
    let node_count = number("SLURM_JOB_NUM_NODES");
    let alone = (node_count == Some(1)).then(|| node.clone());
    let conf = variable("SLURM_CONF");
    let job = SlurmJob {
        id,
        step: None,
        run: os::random_hex::<8>(),
        sluid: variable("SLURM_JOB_SLUID").filter(|it| !it.is_empty() && it.chars().all(|c| c.is_ascii_alphanumeric())),
        uid: number("SLURM_JOB_UID").or_else(|| number("SLURM_UID")).context("SLURM_JOB_UID is not set")?,
        title: variable("SLURM_JOB_NAME").map(|text| text.chars().take(MAX_TITLE_CHARACTERS).collect()),
        user: variable("SLURM_JOB_USER").unwrap_or_default(),
        partition: variable("SLURM_JOB_PARTITION").unwrap_or_default(),
        account: variable("SLURM_JOB_ACCOUNT").unwrap_or_default(),
        qos: variable("SLURM_JOB_QOS").filter(|it| !it.is_empty()),
        reservation: variable("SLURM_JOB_RESERVATION").filter(|it| !it.is_empty()),
        size: node_count,
        cluster: variable("SLURM_CLUSTER_NAME"),
        restarts: number("SLURM_JOB_RESTART_COUNT").unwrap_or(0),
        heterogeneous: ["SLURM_HET_JOB_ID", "SLURM_PACK_JOB_ID"]
            .into_iter()
            .any(|name| number(name).is_some_and(|it| it != 0)),
        nodes: alone
            .or_else(|| variable("SLURM_JOB_NODELIST"))
            .or_else(|| variable("SLURM_NODELIST"))
            .unwrap_or_default(),
        nodes_in_doubt: false,
        batch_host: None,
        node,
        comment: users_text("SLURM_JOB_COMMENT"),
        option: users_text("SPANK_IOSTALL"),
        asked: false,
        slice: conf.as_deref().and_then(cgroup_slice),
        conf,
    };
    Ok(SlurmJob { nodes_in_doubt: node_count.is_some_and(|count| job.node_set().len() != count as usize), ..job })
}

fn cgroup_slice(slurm_conf: &str) -> Option<String> {
    let text = std::fs::read_to_string(Path::new(slurm_conf).with_file_name("cgroup.conf")).ok()?;
    let mut settings = text.lines().filter_map(|line| line.split('#').next()?.split_once('='));
    let (_, slice) = settings.find(|(key, _)| key.trim().eq_ignore_ascii_case("CgroupSlice"))?;
    Some(slice.trim().trim_matches(['"', '/']).to_owned())
}
