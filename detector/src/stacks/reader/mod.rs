//! The process that reads one node's stacks of a job. It never stops or traces the job.
//!
//! As root it only joins the job's cgroups (`confine`), opens the processes' memory and copies registers (`capture`).
//! Everything that the job controls is parsed after it has become the job's owner.

mod capture;
mod confine;
mod environment;
mod maps;
mod memory;
mod module;
mod native;
mod place;
mod python;
mod ranks;
mod unwind;

use std::collections::{BTreeMap, HashMap};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use anyhow::Result;
use capture::Target;
use maps::{AddressSpace, Modules};
use python::Interpreters;
use ranks::Process;
use serde::{Deserialize, Serialize};

use super::group::NodeStacks;
use crate::conventions::{Conventions, STACK_READER_NAME};
use crate::os;
use crate::process::credentials;

const MAX_PROCESSES: usize = 4096;

#[derive(Serialize, Deserialize)]
pub struct Task {
    pub pids: Vec<u32>,
    pub owner: u32,
    pub within: Duration,
}

/// How many processes were left out, by the reason.
#[derive(Default)]
struct Skipped(BTreeMap<String, usize>);

impl Skipped {
    fn add(&mut self, why: impl Into<String>) {
        *self.0.entry(why.into()).or_default() += 1;
    }

    fn notes(self) -> impl Iterator<Item = String> {
        self.0.into_iter().map(|(why, count)| format!("{count} of its processes, because {why}"))
    }
}

/// Takes a `Task` on standard input, and prints `NodeStacks`.
pub fn run(conventions: Conventions) -> Result<()> {
    os::set_name(STACK_READER_NAME);
    let task: Task = serde_json::from_reader(std::io::stdin().lock())?;
    // In case the daemon dies.
    nix::unistd::alarm::set(2 * task.within.as_secs() as u32 + 2);
    let mut found =
        read(task, conventions).unwrap_or_else(|cause| NodeStacks::unread(format!("all stacks, because {cause:#}")));
    found.shrink();
    Ok(std::io::Write::write_all(&mut std::io::stdout(), &serde_json::to_vec(&found)?)?)
}

fn read(Task { mut pids, owner, within }: Task, conventions: Conventions) -> Result<NodeStacks> {
    let (started, mut skipped) = (Instant::now(), Skipped::default());
    let known: HashMap<u32, _> = pids.iter().filter_map(|&pid| Some((pid, credentials(pid)?))).collect();
    // Root's job may hold a user's processes, and what a user controls must not be parsed as root.
    let first_user = || pids.iter().filter_map(|pid| known.get(pid)).map(|it| it.uid).find(|&uid| uid != 0);
    let user = if owner == 0 { first_user().unwrap_or(0) } else { owner };
    // Ranks come before their workers, in case the time runs out.
    let depth = |pid: &u32| std::iter::successors(known.get(pid), |it| known.get(&it.parent)).take(64).count();
    pids.sort_by_cached_key(|pid| (depth(pid), *pid));
    pids.drain(MAX_PROCESSES.min(pids.len())..).for_each(|_| skipped.add(format!("it has over {MAX_PROCESSES}")));
    let Some(&host) = pids.iter().rev().find(|pid| known.get(pid).is_some_and(|it| it.uid == user)) else {
        return Ok(NodeStacks::unread("all stacks, because none of its processes is its owner's"));
    };

    let account = confine::join_limits_of(host)?;
    let targets = capture::capture(&pids, user, started + within / 2, &mut skipped);
    account.assume(user)?;

    let (mut modules, mut interpreters, mut processes) = (Modules::default(), Interpreters::default(), Vec::new());
    let launchers = environment::launchers(conventions);
    for target in &targets {
        if started.elapsed() >= within {
            skipped.add("stack-timeout was too short");
            continue;
        }
        let examine = || examine(target, &mut modules, &mut interpreters, &launchers);
        match catch_unwind(AssertUnwindSafe(examine)) {
            Ok(Ok(process)) => processes.push(process),
            Ok(Err(cause)) => skipped.add(format!("{cause:#}")),
            Err(_) => skipped.add("their memory made no sense"),
        }
    }
    let has_more_threads = targets.iter().any(|target| target.has_more_threads);
    let mut found = ranks::group(&processes, &launchers);
    found.is_partial = !skipped.0.is_empty();
    found.left_out.extend(skipped.notes().chain(interpreters.problem));
    found.left_out.extend(has_more_threads.then(|| "some threads, which were too many or could not be sampled".into()));
    Ok(found)
}

fn examine(
    target: &Target,
    modules: &mut Modules,
    interpreters: &mut Interpreters,
    launchers: &[environment::Launcher],
) -> Result<Process> {
    let space = AddressSpace::new(target, modules);
    let mut threads = target.threads.iter().map(|thread| native::stack_of(thread, &space));
    let main = threads.next().flatten();
    let (main, others) = match target.runs_python.then(|| interpreters.stacks_of(target, main.clone())).flatten() {
        Some(stacks) => stacks,
        None => match main {
            Some(main) => (main, threads.flatten().collect()),
            None => anyhow::bail!("they are running, and the kernel gave no sample of them"),
        },
    };
    Ok(Process {
        pid: target.pid,
        parent: target.parent,
        comm: target.comm.clone(),
        waits_for_child: target.waits_for_child,
        variables: environment::read(target, &space, launchers),
        main,
        others,
    })
}
