//! `--iostall[=POLICY]`. A job's option goes to the prolog, and a step's straight to the node's daemon.

use std::time::Duration;

use detector_client::connection::{self, SOCKET_VARIABLE};
use detector_client::policy::{Key, Settings};
use detector_client::protocol::{Reply, Request};
use detector_client::unbuffer;

use crate::State;
use crate::spank::{Context, Spank};

/// An empty policy that is not an empty string, which Slurm would drop on the way.
pub const SITE_DEFAULTS: &str = ",";

/// Where sbatch and salloc leave what they have passed to the prolog.
const JOB_OPTION: &str = "SLURM_SPANK_IOSTALL";
const TIMEOUT: Duration = Duration::from_secs(3);

pub fn help() -> String {
    let keys = Key::ALL.iter().filter(|key| !key.is_action());
    let lines: String =
        keys.map(|key| format!("  {:26}{}\n", format!("{}={}", key.name(), key.value_name()), key.help())).collect();
    format!(
        "--iostall[=KEY=VALUE,...] ends the job if it stops doing I/O. Given to one srun inside an allocation, it watches\n\
         only that step. --iostall=off opts out, where the site allows that. Separate the items of a list with ':'.\n\n{lines}"
    )
}

pub fn check(text: &str) -> Result<(), String> {
    if Settings::is_off(text) { Ok(()) } else { Settings::parse_owners(text).map(drop).map_err(|it| it.to_string()) }
}

/// Slurm passes options on through the environment. Clear them, or a job submitted from inside another would inherit
/// that job's option in place of its own.
pub fn forget_enclosing_job() {
    for name in ["_SLURM_SPANK_OPTION_iostall_iostall", "SLURM_SPANK__SLURM_SPANK_OPTION_iostall_iostall", JOB_OPTION] {
        // SAFETY: sbatch and salloc load their plugins before they start a thread.
        unsafe { std::env::remove_var(name) };
    }
}

pub fn pass_to_prolog(state: &State, spank: Spank, context: Context) -> Result<(), String> {
    // An srun inside an allocation can be the first to reach a node, and so run its prolog. That needs the job's option.
    let makes_job = context == Context::Allocator || std::env::var_os("SLURM_JOB_ID").is_none();
    let option = if makes_job { state.iostall.clone() } else { std::env::var(JOB_OPTION).ok() };
    match option.filter(|_| context != Context::Other) {
        Some(text) if !spank.set_prolog_variable("IOSTALL", &text) => {
            Err("cannot pass the option on to the job".into())
        }
        _ => Ok(()),
    }
}

/// The daemon is asked even without the option, which `--export=NONE` loses and a comment does not need.
pub fn announce_step(state: &mut State, spank: Spank) {
    let Some(job) = spank.job() else { return };
    let (socket, step) = (state.socket(spank), spank.step());
    let option = state.iostall.clone().filter(|text| !Settings::is_off(text));
    let asked = option.is_some();
    let nodes = spank.variable("SLURM_STEP_NODELIST").unwrap_or_default();
    if state.argument("socket").is_some() {
        spank.set_variable(SOCKET_VARIABLE, &socket.to_string_lossy(), true);
    }
    let unbuffers = match connection::call(&socket, TIMEOUT, &Request::SlurmStep { job, step, option, nodes }) {
        Ok(Reply::Step { watched, notes, job_option }) => {
            if let Some(text) = &job_option {
                spank.set_variable(JOB_OPTION, text, true);
            }
            state.notes = notes;
            if watched && !asked && step.is_some() && state.iostall.is_some() {
                state.notes.push("--iostall=off has no effect, since the job is watched: use `iostall pause`".into());
            }
            watched
        }
        Ok(_) => asked,
        Err(cause) => {
            if asked {
                state.notes.push(format!("this job is not being watched: {cause}"));
            }
            asked
        }
    };
    if unbuffers {
        for (name, value) in unbuffer::VARIABLES {
            spank.set_variable(name, value, false);
        }
    }
}
