//! A JVM's own view of its threads. Asking for it signals the JVM and makes it do I/O, so that is done only at a kill.

mod attach;
mod dump;

use std::time::{Duration, Instant};

use anyhow::Result;
use attach::Jvm;
use detector_client::protocol::{Cause, StackGroup, WaitLink};
use detector_client::text::printable;
use dump::{Dump, Thread};
use serde::{Deserialize, Serialize};

use super::confine::{Account, belongs_to};
use super::stacks::{group, place};
use crate::explain::stacks::place_of;

const MAX_GROUPS: usize = 12;
const MAX_LINKS: usize = 16;
/// It waits for the threads that are no daemons, once the main one has ended.
const AFTER_MAIN: &str = "DestroyJavaVM";

/// What one JVM says.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JvmThreads {
    /// Those that are in the user's code or keep the JVM alive. Each has its name as `comm`.
    pub groups: Vec<StackGroup>,
    pub chain: Vec<WaitLink>,
}

pub fn ask(pids: &[u32], user: u32, within: Duration) -> Result<Vec<Result<JvmThreads, String>>> {
    let deadline = Instant::now() + within;
    let open = |pid| {
        anyhow::ensure!(belongs_to(pid, user) == Some(true), "it is another user's");
        Jvm::open(pid)
    };
    let jvms: Vec<Result<Jvm>> = pids.iter().map(|&pid| open(pid)).collect();
    Account::of(user, pids.iter().copied())?.assume()?;
    // All start their listeners at once.
    let jvms: Vec<Result<Jvm>> = jvms.into_iter().map(|jvm| jvm?.wake()).collect();
    let read = |(jvm, &pid): (Result<Jvm>, &u32)| anyhow::Ok(describe(&Dump::parse(&jvm?.dump(deadline)?), pid));
    Ok(jvms.into_iter().zip(pids).map(read).map(|found| found.map_err(|cause| format!("{cause:#}"))).collect())
}

fn describe(dump: &Dump, pid: u32) -> JvmThreads {
    let mut groups = Vec::new();
    let mut shown: Vec<&Thread> =
        dump.threads.iter().filter(|it| !it.stack.frames.is_empty() || it.keeps_jvm_alive()).collect();
    shown.sort_by_key(|thread| {
        (!dump.deadlock.contains(&thread.name), thread.name != "main", thread.stack.frames.is_empty())
    });
    for thread in shown {
        // A pool's threads are numbered.
        let comm = thread.name.trim_end_matches(|it: char| it.is_ascii_digit()).to_owned();
        let comm = if comm == thread.name { comm } else { comm + "*" };
        let one =
            StackGroup { count: 1, pid, comm, stack: place::bounded(thread.stack.clone()), ..StackGroup::default() };
        group::add(&mut groups, one, MAX_GROUPS);
    }
    JvmThreads { groups, chain: chain(dump, pid) }
}

fn chain(dump: &Dump, pid: u32) -> Vec<WaitLink> {
    let link = |thread: &Thread, cause, text: String| WaitLink {
        process: printable(&format!("java, thread {}", thread.name)),
        pid: Some(pid),
        place: Some(printable(&place_of(&thread.stack))).filter(|_| !thread.stack.frames.is_empty()),
        cause,
        text: printable(&text),
        ..WaitLink::default()
    };
    let alive = || dump.threads.iter().filter(|thread| thread.keeps_jvm_alive());
    let keeper = alive().find(|thread| !thread.stack.frames.is_empty()).or_else(|| alive().next());
    let first = dump.deadlock.first().and_then(|name| dump.thread(name)).or_else(|| dump.thread("main"));

    let mut links = Vec::new();
    if let (None, Some(keeper), Some(_)) = (first, keeper, dump.thread(AFTER_MAIN)) {
        let text = format!("has ended, but the thread {} is no daemon, and keeps the JVM alive", keeper.name);
        let main = Thread { name: "main".into(), ..Thread::default() };
        links.push(link(&main, Cause::MainEnded, text));
    }
    let (mut next, mut seen) = (first.or(keeper), Vec::new());
    while let Some(thread) = next.filter(|it| !seen.contains(&&it.name) && links.len() < MAX_LINKS) {
        seen.push(&thread.name);
        next = dump.owner_of_lock_for(thread);
        let call = thread.stack.call.as_deref().unwrap_or("the JVM");
        links.push(match next {
            Some(owner) => link(thread, Cause::Mutex, format!("waits for a lock that the thread {} holds", owner.name)),
            None if call.contains("sleep") => link(thread, Cause::Sleep, "sleeps".into()),
            None if thread.is_runnable => link(thread, Cause::Unknown, format!("is in {call}")),
            None => link(thread, Cause::Thread, format!("waits in {call}; who would end that is not known")),
        });
    }
    if let Some(last) = links.last_mut() {
        last.deadlock = next.is_some_and(|thread| dump.deadlock.contains(&thread.name));
    }
    links
}
