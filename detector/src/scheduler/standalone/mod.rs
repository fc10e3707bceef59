//! Jobs that no scheduler announces: root's `iostall watch`, and anyone's `iostall run` or `io-watchdog`.

mod hooks;
mod nodes;
mod reaper;
mod run;
mod watch;

use std::path::PathBuf;

use detector_client::protocol::Request;
pub use reaper::ReaperArgs;
pub use run::cgroup_name;
use serde::Deserialize;
use serde_json::Value;

use super::{Host, PeerJob, ScheduledJob, Scheduler};
use crate::caller::{Caller, Handled};
use crate::cluster::JobKey;

pub struct Standalone;

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
enum Origin {
    Watch(watch::WatchSpec),
    Run {
        path: PathBuf,
        #[serde(flatten)]
        purpose: run::Purpose,
    },
}

impl Scheduler for Standalone {
    fn handle(&mut self, host: &mut dyn Host, caller: &Caller, request: &Request) -> Option<Handled> {
        Some(match request {
            Request::Watch { job, cgroup, wait, uid, policy, nodes, notify, end } => {
                let hooks = hooks::Hooks { notify: notify.clone(), end: end.clone() };
                let asked = watch::Asked { name: job, cgroup, wait: *wait, uid: *uid, nodes: nodes.as_deref(), hooks };
                caller.require_root().and_then(|()| watch::start(host, asked, policy))
            }
            Request::Run { policy, command_pid, name, learn, part, command, trial } => {
                let purpose = run::Purpose { name: name.clone(), learn: *learn, part: part.unwrap_or_default() };
                let command = run::Command { pid: *command_pid, line: command.as_deref(), is_trial: *trial };
                run::start(host, caller, policy, command, purpose)
            }
            Request::Join { job, parent } => run::join(host, caller, job, *parent),
            Request::Attach { job } => run::attach(host, caller, job),
            Request::End { job, release, exit_status } => run::end(host, caller, job, *release, *exit_status),
            _ => return None,
        })
    }

    fn restore(&self, origin: &Value, host: &dyn Host) -> Option<Box<dyn ScheduledJob>> {
        Some(match Origin::deserialize(origin).ok()? {
            Origin::Watch(spec) => Box::new(watch::Watch::new(spec, host)),
            Origin::Run { path, purpose } => Box::new(run::Run::unguarded(path, purpose)),
        })
    }

    fn find_for_peer(&self, key: &JobKey, _: Option<&str>, host: &dyn Host) -> Option<PeerJob> {
        Some(watch::find_for_peer(&key.parse()?, host))
    }
}
