//! The start-up self-test: a helper process does each kind of I/O in a scratch cgroup, and the probes must see it.
//! A probe can attach and still never fire, when the compiler has inlined its function.

mod asynchronous;
mod exercises;
mod fixture;
mod helper;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use detector_common::slot_flag;
use exercises::{EXERCISES, Exercise};
pub use helper::exercise_routes;
use helper::{Attempt, Helper};
use tracing::{debug, info, warn};

use super::programs::KernelTypes;
use super::{Programs, SlotId, Table};
use crate::cgroup::{Cgroup, Hierarchies};
use crate::os;
use detector_core::ProbeMode;
use detector_core::Route;

/// One miss proves nothing: the kernel skips a program on a core where a preempted task is still inside it.
const ROUNDS: usize = 3;

struct Failure {
    exercise: &'static Exercise,
    /// Why it did not run. `None` if it ran, and was not seen.
    error: Option<String>,
}

/// Returns the routes that the probes did not see. It is an error if they do not see plain reads and writes.
pub(super) fn run(
    programs: &mut Programs,
    table: &mut Table,
    hierarchies: &Hierarchies,
    kernel: &KernelTypes,
) -> Result<Vec<Route>> {
    programs.attach_what_works()?;
    // The proof renames its thread. On the main one that would rename the process, which other daemons ignore by name.
    std::thread::scope(|scope| scope.spawn(|| programs.prove()).join().expect("a proof does not panic"))?;

    let mut failures = lasting_failures(table, hierarchies)?;
    let mut has_more_probes = false;
    for Failure { exercise, .. } in failures.iter().filter(|failure| failure.error.is_none()) {
        if programs.add_entry_probes(exercise.calls, exercise.route, kernel) {
            info!("this kernel has inlined the function behind {}: hooking its system calls", exercise.name);
            has_more_probes = true;
        }
    }
    if has_more_probes {
        programs.attach_what_works()?;
        failures = lasting_failures(table, hierarchies)?;
    }
    programs.set(ProbeMode::Off)?;

    for Failure { exercise, error } in &failures {
        let what = error.as_ref().map_or("was not seen".to_owned(), |error| format!("did not run: {error}"));
        ensure!(exercise.route != Route::ReadWrite, "its {} {what}", exercise.name);
        warn!("the self-test's {} {what}", exercise.name);
    }
    Ok(failures.iter().map(|failure| failure.exercise.route).collect())
}

/// The exercises that fail in every round. They depend on each other, so each round runs them all.
fn lasting_failures(table: &mut Table, hierarchies: &Hierarchies) -> Result<Vec<Failure>> {
    let mut failures = try_routes(table, hierarchies)?;
    for _ in 1..ROUNDS {
        if failures.iter().all(|failure| failure.error.is_some()) {
            break;
        }
        let again = try_routes(table, hierarchies)?;
        failures.retain(|failure| again.iter().any(|other| other.exercise.name == failure.exercise.name));
    }
    Ok(failures)
}

fn try_routes(table: &mut Table, hierarchies: &Hierarchies) -> Result<Vec<Failure>> {
    let own = hierarchies.of_process(std::process::id())?;
    let (first, second) = own.split_first().context("this process is in no cgroup that is mounted")?;
    let scratch = scratch_cgroup(first)?;
    let failures = Helper::start().and_then(|mut helper| {
        let failures = while_bound(table, &scratch, |table, slot| {
            scratch.adopt(helper.pid())?;
            EXERCISES.iter().filter_map(|it| try_exercise(it, &mut helper, table, slot).transpose()).collect()
        })?;
        second.iter().try_for_each(|path| try_freezer(path, &mut helper, table))?;
        Ok(failures)
    });
    scratch.dispose(false, Duration::from_secs(5));
    failures
}

fn try_exercise(
    exercise: &'static Exercise,
    helper: &mut Helper,
    table: &mut Table,
    slot: SlotId,
) -> Result<Option<Failure>> {
    table.take_activity(slot);
    Ok(match helper.perform(exercise)? {
        Attempt::Done if table.take_activity(slot) & exercise.expected == exercise.expected => None,
        Attempt::Done => Some(Failure { exercise, error: None }),
        Attempt::Failed(error) => Some(Failure { exercise, error: Some(error) }),
        Attempt::Excused(why) => {
            debug!("the self-test leaves out {}: {why}", exercise.name);
            None
        }
    })
}

/// On a hybrid node, checks that I/O is also attributed to a v1 freezer cgroup. One exercise in the helper's present
/// cgroup is enough for that, so nothing is created in that hierarchy.
fn try_freezer(path: &Path, helper: &mut Helper, table: &mut Table) -> Result<()> {
    let is_seen = while_bound(table, &Cgroup::open(path)?, |table, slot| {
        // Retry: until the next tick, a core may have cached that the helper has no job.
        for _ in 0..50 {
            helper.perform(&EXERCISES[0])?;
            if table.take_activity(slot) != 0 {
                return Ok(true);
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(false)
    })?;
    ensure!(is_seen, "the hooks do not see I/O in {}, on the v1 freezer", path.display());
    Ok(())
}

fn while_bound<T>(table: &mut Table, cgroup: &Cgroup, work: impl FnOnce(&mut Table, SlotId) -> Result<T>) -> Result<T> {
    let slot = table.allocate()?;
    table.set(slot, 0, slot_flag::SELF_TEST, 0);
    table.bind(cgroup.identity(), slot)?;
    let result = work(table, slot);
    table.unbind(cgroup.identity())?;
    table.release(slot);
    // `bind` may have set this flag, which slows every event. No job is watched yet, so it is safe to clear.
    table.slots().set_node_flag(slot_flag::WATCHES_FREEZER, false);
    result
}

/// Also removes the ones left by daemons that were killed during their self-test.
fn scratch_cgroup(own: &Path) -> Result<Cgroup> {
    const PREFIX: &str = "iostall-self-test-";
    for sibling in Cgroup::open(own)?.children() {
        let maker = sibling.name().strip_prefix(PREFIX).and_then(|rest| rest.split('-').next());
        if maker.is_some_and(|pid| !Path::new("/proc").join(pid).exists()) {
            sibling.remove();
        }
    }
    Ok(Cgroup::create(&own.join(format!("{PREFIX}{}-{}", std::process::id(), os::random_hex::<4>())))?)
}
