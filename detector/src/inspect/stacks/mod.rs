//! Reads one node's stacks of a job. It never stops or traces the job.
//!
//! While the inspector is root it joins the job's cgroups, opens the processes' memory and copies registers (`capture`).

mod capture;
mod environment;
pub mod fuzz;
pub mod group;
mod native;
mod notebook;
mod pickled;
pub mod place;
mod python;
mod ranks;
mod stand_in;
mod unwind;

use std::collections::{BTreeMap, HashMap};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use capture::Target;
use group::Inspected;
use python::Interpreters;
use ranks::Process;

use super::address_space::AddressSpace;
use super::confine::{self, Account};
use crate::conventions::Conventions;
use crate::frameworks::{self, Launcher};
use crate::process::credentials;

const MAX_PROCESSES: usize = 4096;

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

pub fn read(mut pids: Vec<u32>, user: u32, within: Duration, conventions: Conventions) -> Result<Inspected> {
    let (started, mut skipped) = (Instant::now(), Skipped::default());
    let known: HashMap<u32, _> = pids.iter().filter_map(|&pid| Some((pid, credentials(pid)?))).collect();
    // Ranks come before their workers, in case the time runs out.
    let depth = |pid: &u32| std::iter::successors(known.get(pid), |it| known.get(&it.parent)).take(64).count();
    pids.sort_by_cached_key(|pid| (depth(pid), *pid));
    for _ in pids.drain(MAX_PROCESSES.min(pids.len())..) {
        skipped.add(format!("it has over {MAX_PROCESSES}"));
    }
    let host = pids.iter().rev().find(|pid| known.get(pid).is_some_and(|it| it.uid == user));
    let &host = host.context("none of its processes is its owner's")?;

    let account = Account::of(user, [host])?;
    confine::join_limits_of(host)?;
    let targets = capture::capture(&pids, user, started + within / 2, &mut skipped);
    let mut interpreters = Interpreters::prepare(&targets, user);
    account.assume()?;

    let mut processes = Vec::new();
    let launchers = environment::launchers(conventions);
    for target in &targets {
        if started.elapsed() >= within {
            skipped.add("stack-timeout was too short");
            continue;
        }
        let examine = || examine(target, &targets, &mut interpreters, &launchers);
        match catch_unwind(AssertUnwindSafe(examine)) {
            Ok(Ok(process)) => processes.push(process),
            Ok(Err(cause)) => skipped.add(format!("{cause:#}")),
            Err(_) => skipped.add("their memory made no sense"),
        }
    }
    pickled::name_files(&mut processes, &targets);
    let has_more_threads = targets.iter().any(|target| target.has_more_threads);
    let Inspected { stacks: mut found, places } = ranks::group(&processes, &launchers);
    found.is_partial = !skipped.0.is_empty();
    found.left_out.extend(skipped.notes().chain(interpreters.problem));
    if has_more_threads {
        found.left_out.push("some threads, which were too many or could not be sampled".into());
    }
    found.shrink();
    Ok(Inspected { stacks: found, places })
}

fn examine(
    target: &Target,
    all: &[Target],
    interpreters: &mut Interpreters,
    launchers: &[Launcher],
) -> Result<Process> {
    let space = AddressSpace { maps: &target.maps, memory: &target.memory };
    let mut threads = target.threads.iter().map(|thread| Some((thread.tid, native::stack_of(thread, &space)?)));
    let main = threads.next().flatten().map(|(_, stack)| stack);
    let mut variables = environment::read(target, &space, launchers);
    let (main, others) = match target.runs_python.then(|| interpreters.stacks_of(target, all, main.clone())).flatten() {
        Some(python) => {
            variables.extend(python.spawn_index.map(|index| (environment::SPAWN_INDEX.into(), index)));
            (python.main, python.others)
        }
        None => match main {
            Some(main) => (main, threads.flatten().collect()),
            None => anyhow::bail!("they are running, and the kernel gave no sample of them"),
        },
    };
    let mut process = Process {
        pid: target.pid,
        parent: target.parent,
        comm: target.name.short.clone(),
        script: target.name.script().map(String::from),
        waits_for_child: target.waits_for_child,
        runs_python: target.runs_python,
        variables,
        main,
        others,
    };
    // A monitor is often installed among the user's files, and so would pass for their code.
    if target.name.matches(&frameworks::known().monitors) {
        process.make_monitor();
    }
    Ok(process)
}
