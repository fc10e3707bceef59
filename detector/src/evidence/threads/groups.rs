//! Groups threads that are doing the same thing, so that the odd one out shows.

use std::collections::{BTreeMap, HashMap};

use detector_client::protocol::ThreadGroup;

use super::task::Thread;
use crate::evidence::Listing;

const MAX_GROUPS: usize = 64;
const MAX_TIDS: usize = 16;

/// Returns the groups, largest first, and whether any were left out.
pub fn group(threads: Vec<(Thread, Option<f64>)>, listing: &Listing) -> (Vec<ThreadGroup>, bool) {
    let names: HashMap<_, _> = listing.processes.iter().map(|process| (process.pid, &process.name)).collect();
    let mut alike: BTreeMap<_, Vec<(u32, Option<f64>, String)>> = BTreeMap::new();
    for (thread, cpu) in threads {
        // Workers are often numbered, as in `rank-12`.
        let stem = thread.name.trim_end_matches(|c: char| c.is_ascii_digit()).to_owned();
        // A thread with a name of its own is known by that.
        let script = names.get(&thread.pid).filter(|name| name.short == thread.name).and_then(|name| name.script());
        let key = (stem, script, thread.state, thread.call.map(|call| call.name), thread.stack);
        alike.entry(key).or_default().push((thread.tid, cpu, thread.name));
    }
    let mut groups: Vec<ThreadGroup> = alike
        .into_iter()
        .map(|((stem, script, state, call, stack), members)| {
            let measured: Vec<f64> = members.iter().filter_map(|(_, cpu, _)| *cpu).collect();
            let name = &members[0].2;
            ThreadGroup {
                count: members.len(),
                comm: if members.iter().all(|(.., other)| other == name) { name.clone() } else { format!("{stem}*") },
                script: script.map(String::from),
                state,
                syscall: call.map(String::from),
                stack,
                cpu_percent: (!measured.is_empty())
                    .then(|| (measured.iter().sum::<f64>() / measured.len() as f64).round()),
                tids: members.iter().map(|(tid, ..)| *tid).take(MAX_TIDS).collect(),
            }
        })
        .collect();
    groups.sort_by_key(|group| std::cmp::Reverse(group.count));
    // The crowd and the odd ones out matter most, so the middle goes.
    let excess = groups.len().saturating_sub(MAX_GROUPS);
    if excess > 0 {
        groups.drain(MAX_GROUPS / 2..MAX_GROUPS / 2 + excess);
    }
    (groups, excess > 0)
}
