//! The self-test's helper process, and the daemon's handle on it. The daemon sends an exercise's name, and gets one
//! answer.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use detector_core::Route;
use serde::{Deserialize, Serialize};

use super::exercises::{EXERCISES, Exercise};
use super::fixture::Fixture;
use crate::{os, process};

const ANSWER_SECONDS: u32 = 60;

#[derive(Serialize, Deserialize)]
pub enum Attempt {
    Done,
    Failed(String),
    /// Skipped: no job can do this here either, or there is no file system to try it on.
    Excused(String),
}

pub struct Helper {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Helper {
    pub fn start() -> Result<Self> {
        let started =
            os::helper("self-test").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
        let mut child = started.context("cannot start the helper")?;
        let answers = BufReader::new(child.stdout.take().context("no pipe from the helper")?);
        let mut helper = Self { child, answers };
        // Wait until it is ready, or the files that it reads at start-up would be taken for the first exercise's I/O.
        match helper.answer().context("the helper did not start")? {
            Attempt::Failed(error) => anyhow::bail!("the helper did not start: {error}"),
            _ => Ok(helper),
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn perform(&mut self, exercise: &Exercise) -> Result<Attempt> {
        let requests = self.child.stdin.as_mut().context("no pipe to the helper")?;
        requests.write_all(format!("{}\n", exercise.name).as_bytes())?;
        self.answer().with_context(|| format!("the helper did not finish its {}", exercise.name))
    }

    fn answer(&mut self) -> Result<Attempt> {
        // In short waits, so that time in which both processes were frozen does not count.
        let has_come = |_| os::readable(&[Some(self.answers.get_ref())], Some(Duration::from_secs(1)))[0];
        ensure!((0..ANSWER_SECONDS).any(has_come), "no answer in {ANSWER_SECONDS} s");
        let mut line = String::new();
        ensure!(self.answers.read_line(&mut line)? > 0, "it ended early");
        Ok(serde_json::from_str(&line)?)
    }
}

impl Drop for Helper {
    /// At the end of its input the helper cleans up and exits, unless it is stuck on a disk.
    fn drop(&mut self) {
        self.child.stdin = None;
        if !os::wait_until(Duration::from_secs(30), || !matches!(self.child.try_wait(), Ok(None))) {
            let _ = self.child.kill();
        }
    }
}

/// The helper process's main loop.
pub fn exercise_routes() -> Result<()> {
    let answer = |outcome| anyhow::Ok(writeln!(io::stdout(), "{}", serde_json::to_string(&outcome)?)?);
    let fixture = match Fixture::new() {
        Ok(fixture) => fixture,
        Err(error) => return answer(Attempt::Failed(error.to_string())),
    };
    answer(Attempt::Done)?;
    for name in io::stdin().lines() {
        let name = name?;
        let exercise = EXERCISES.iter().find(|exercise| exercise.name == name).context("no such exercise")?;
        answer(
            (exercise.perform)(&fixture)
                .map_or_else(|error| classify_error(exercise.route, &error), |()| Attempt::Done),
        )?;
    }
    Ok(())
}

/// Excuses an error only if every job would get it too. One from this process's own seccomp filter, limits or security
/// label is a failure, since jobs may still use the route.
fn classify_error(route: Route, error: &io::Error) -> Attempt {
    let is_set =
        |key: &str, value: &str| std::fs::read_to_string(key).is_ok_and(|it| it.lines().any(|line| line == value));
    let is_excused = match error.raw_os_error() {
        None => error.kind() == io::ErrorKind::Unsupported,
        Some(libc::ENOSYS) => {
            process::status("/proc/self").is_some_and(|it| it.seccomp != Some(libc::SECCOMP_MODE_FILTER))
        }
        Some(libc::EPERM) if route == Route::IoUring => is_set("/proc/sys/kernel/io_uring_disabled", "2"),
        Some(libc::EAGAIN) if route == Route::Aio => is_set("/proc/sys/fs/aio-max-nr", "0"),
        Some(_) => false,
    };
    if is_excused { Attempt::Excused(error.to_string()) } else { Attempt::Failed(error.to_string()) }
}
