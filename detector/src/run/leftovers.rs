//! Processes that outlive the command may still be finishing its output, as in `exec > >(gzip > out.gz)`. The run stays
//! open until they end, and the daemon judges them.

use detector_client::text::printable;

use crate::cgroup::Cgroup;
use crate::process::process_name;
use crate::scheduler::CONVENTIONS;

const MAX_NAMED: usize = 20;

pub struct Leftover {
    pid: u32,
    name: String,
}

pub fn find(cgroup: &Cgroup) -> Vec<Leftover> {
    let list = || -> Vec<Leftover> {
        let named = cgroup.processes().into_iter().filter_map(|pid| Some(Leftover { pid, name: process_name(pid)? }));
        named.filter(|it| !CONVENTIONS.is_bystander(cgroup.path(), &it.name)).collect()
    };
    // List again if it is empty: when a process forks and exits during a listing, both parent and child can be missed.
    Some(list()).filter(|found| !found.is_empty()).unwrap_or_else(list)
}

pub fn describe(leftovers: &[Leftover]) -> String {
    let named = leftovers.iter().take(MAX_NAMED).map(|it| format!("{} (pid {})", printable(&it.name), it.pid));
    let more = (leftovers.len() > MAX_NAMED).then(|| format!("and {} more", leftovers.len() - MAX_NAMED));
    named.chain(more).collect::<Vec<_>>().join(", ")
}
