//! The daemon's side of `iostall watch`: a cgroup that root names.

use std::path::{Path, PathBuf};

use detector_client::policy::Settings;
use detector_client::protocol::{RefusalKind, Reply};
use detector_client::text::quoted;
use serde_json::{Value, json};

use crate::caller::Handled;
use crate::cgroup::Hierarchies;
use crate::core::{CgroupLifetime, Profile};
use crate::limits::Limits;
use crate::scheduler::{Host, NewJob, Requester, ScheduledJob};

const MAX_NAME_BYTES: usize = 256;

pub struct Watch {
    pub path: PathBuf,
    /// The cgroup may appear later, or go and return.
    pub wait: bool,
}

impl ScheduledJob for Watch {
    fn origin(&self) -> Value {
        json!({ "kind": "watch", "path": self.path, "wait": self.wait })
    }

    fn profile(&self) -> Profile {
        Profile {
            cgroup: if self.wait { CgroupLifetime::Reused } else { CgroupLifetime::EndsJob },
            ..Profile::default()
        }
    }

    fn cgroup_candidates(&self, _: &Hierarchies) -> Vec<PathBuf> {
        vec![self.path.clone()]
    }

    fn requester(&self) -> Requester {
        Requester::Root
    }

    fn is_imposed(&self, _: &Limits) -> bool {
        true
    }
}

/// A name that is already watched keeps the settings and the owner that are not given again.
pub fn start(
    host: &mut dyn Host,
    name: &str,
    cgroup: &Path,
    wait: bool,
    uid: Option<u32>,
    settings: &Settings,
) -> Handled {
    if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains('\0') {
        return Err(
            RefusalKind::Invalid.because(format!("a job's name must be 1 to {MAX_NAME_BYTES} bytes, with no NUL"))
        );
    }
    let path = host.site().hierarchies.resolve(cgroup)?;
    if path.to_str().is_none() {
        return Err(RefusalKind::Invalid.because("the cgroup's path must be UTF-8"));
    }
    let job = |owner_so_far| NewJob {
        name: name.to_owned(),
        uid: uid.unwrap_or(owner_so_far),
        settings: settings.clone(),
        scheduled: Box::new(Watch { path, wait }),
        is_starting: false,
    };
    host.refresh_cgroup(name);
    match host.job(name).map(|known| (known.uid, known.scheduled_as::<Watch>().is_some())) {
        None => host.watch(job(0), "watch")?,
        Some((owner, true)) => host.rewatch(job(owner), "watch")?,
        Some((_, false)) => {
            let advice = format!("the name {} is a run's or a scheduler's: choose another", quoted(name));
            return Err(RefusalKind::Invalid.because(advice));
        }
    }
    Ok(host.once_in_force(host.notes_on(name), Box::new(|notes| Reply::Done { notes })))
}
