//! What `iostall run` does from the command's start until the run's cgroup is gone.

use std::time::{Duration, Instant};

use anyhow::Result;
use detector_client::protocol::{Reply, Report, Request, State};
use detector_client::text::printable;
use detector_core::LEFTOVERS_TIMEOUT;
use nix::unistd::Pid;

use super::leftovers::{self, Leftover};
use super::link::DaemonLink;
use super::say;
use super::signals::{Exit, Relay};
use crate::actions::{self, Occasion, RunAs};
use crate::cgroup::Cgroup;
use crate::{explain, os};

const POLL_RANGE: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(100));
const ACTION_POLL: Duration = Duration::from_millis(20);
const ASK_EVERY: Duration = Duration::from_millis(500);
/// The user is told of the wait only after this long. Most leftovers end sooner.
const ANNOUNCE_AFTER: Duration = Duration::from_secs(1);

/// How the wait for the command's leftovers has ended.
#[derive(Default)]
struct Waited {
    /// The last that were seen.
    leftovers: Vec<Leftover>,
    /// A kill was for the leftovers alone.
    command_ended_by_itself: bool,
    end: WaitEnd,
}

#[derive(Default)]
enum WaitEnd {
    /// They have ended: by themselves, unless the detector has killed the run.
    #[default]
    Gone,
    /// They have stalled, and the detector does not kill them, for this reason.
    Spared(String),
    /// The guard was asked to end, or they cannot be killed.
    GivenUp,
}

pub struct Guard {
    // Must be dropped before `link`, whose drop waits for an embedded detector to exit.
    pub relay: Relay,
    pub link: DaemonLink,
    pub notify: fn(&str),
    /// The last verdict, and when it came.
    pub verdict: Option<(Box<Report>, Instant)>,
    /// With `--learn`, what the command leaves running is not killed even if the wait is interrupted.
    pub kills_nothing: bool,
}

pub enum Ending {
    ByItself,
    /// `may_retry`: nothing of it is left, and nobody has asked the guard to end.
    Killed {
        verdict: Option<(Box<Report>, Instant)>,
        may_retry: bool,
    },
}

impl Guard {
    /// Forwards signals and prints the daemon's notices until the command ends.
    pub fn supervise(&mut self, child: Pid) -> Result<Exit> {
        loop {
            if let Some(exit) = self.wait(None, Some(child))? {
                return Ok(exit);
            }
            if let Some(exit) = self.relay.forward_to(child)? {
                return Ok(exit);
            }
        }
    }

    /// Waits for a signal or a notice, and runs any actions. Returns how `child` ended, if it did so meanwhile.
    fn wait(&mut self, limit: Option<Duration>, child: Option<Pid>) -> Result<Option<Exit>> {
        let (occasion, report, actions, deadline_seconds) = match self.link.wait([&self.relay], limit).0 {
            Some(Reply::Verdict { report, actions, deadline_seconds }) => {
                self.verdict = Some(tell_verdict(report.clone(), self.notify));
                (Occasion::Verdict, report, actions, deadline_seconds)
            }
            Some(Reply::Warning { report, actions, deadline_seconds }) => {
                (Occasion::Warning, report, actions, deadline_seconds)
            }
            _ => return Ok(None),
        };
        if actions.is_empty() {
            return Ok(None);
        }
        let (timeout, mut exit) = (Duration::try_from_secs_f64(deadline_seconds).unwrap_or_default(), None);
        let results = std::thread::scope(|scope| {
            let running = scope.spawn(|| actions::run(&actions, occasion, &report, &RunAs::User(Vec::new()), timeout));
            // A scheduler's TERM must not have to wait for the actions.
            while let Some(child) = child.filter(|_| exit.is_none() && !running.is_finished()) {
                os::readable(&[Some(&self.relay)], Some(ACTION_POLL));
                exit = self.relay.forward_to(child)?;
            }
            anyhow::Ok(running.join().unwrap_or_default())
        })?;
        for failed in results.iter().filter(|it| it.has_failed()) {
            say(&printable(&format!("the action {}: {}", failed.action, failed.result)));
        }
        if occasion == Occasion::Verdict {
            self.link.send(&Request::ActionsDone { job: report.job, results });
        }
        Ok(exit)
    }

    /// Waits for leftover processes, and ends the run.
    pub fn finish(mut self, exit: &Exit, timeout: Duration) -> Result<Ending> {
        let cgroup = self.relay.cgroup();
        let waited = match &cgroup {
            Some(cgroup) => self.wait_for_leftovers(cgroup, exit, timeout)?,
            None => Waited::default(),
        };
        let is_interrupted = self.relay.is_interrupted;
        drop(self.relay);
        // If the cgroup is not visible from here, leftovers cannot be waited for. Release them instead of killing them.
        let releases = cgroup.is_none() || self.kills_nothing || matches!(waited.end, WaitEnd::Spared(_));
        let closed = self.link.close(releases, Some(exit.status()));
        let verdict = closed.verdict.map(|report| tell_verdict(report, self.notify)).or(self.verdict);
        if closed.was_killed && !waited.command_ended_by_itself {
            let is_gone = cgroup.as_ref().map_or(closed.leftovers == 0, |cgroup| !cgroup.is_populated());
            return Ok(Ending::Killed { verdict, may_retry: is_gone && !is_interrupted });
        }
        let left = |count| format!("the command left {count} of its processes running");
        let (count, names) = (waited.leftovers.len(), leftovers::describe(&waited.leftovers));
        match waited.end {
            WaitEnd::Spared(why) => {
                say(&format!("{}, and they go on unwatched: {names}", left(count)));
                say(&printable(&format!("they make no progress, but are not killed, because {why}")));
            }
            _ if releases && closed.leftovers > 0 => {
                say(&format!("{}, and they go on unwatched", left(closed.leftovers)));
            }
            _ if releases => {}
            WaitEnd::Gone if !closed.was_killed => {}
            WaitEnd::Gone | WaitEnd::GivenUp => {
                say(&format!("{}, and they were killed: {names}", left(count)));
                say("to let background work finish, end the script with `wait`");
            }
        }
        Ok(Ending::ByItself)
    }

    /// Only the detector judges them. While it does not answer, the wait goes on.
    fn wait_for_leftovers(&mut self, cgroup: &Cgroup, exit: &Exit, timeout: Duration) -> Result<Waited> {
        let mut left = leftovers::find(cgroup);
        if left.is_empty() {
            return Ok(Waited::default());
        }
        let start = Instant::now();
        // After an interrupt, wait only briefly: the user wants the run to end, but the leftovers never got the signal,
        // or ignore Ctrl-C as a shell's background jobs do.
        let was_interrupted = self.relay.has_caused(exit) || matches!(exit, Exit::Signalled(libc::SIGINT));
        let deadline = was_interrupted.then(|| start + timeout.min(LEFTOVERS_TIMEOUT));
        let mut command_ended_by_itself = !self.link.is_killing();
        let mut next_question = start;
        let mut is_announced = false;
        let end = loop {
            if Instant::now() >= next_question {
                let answer = self.link.leftovers();
                next_question = Instant::now() + ASK_EVERY;
                if let Some(answer) = answer {
                    command_ended_by_itself = !answer.command_was_killed;
                    if let Some(why) = answer.spared_because {
                        break WaitEnd::Spared(why);
                    }
                    if answer.state == State::Unkillable {
                        break WaitEnd::GivenUp;
                    }
                }
            }
            self.wait(Some((start.elapsed() / 4).clamp(POLL_RANGE.0, POLL_RANGE.1)), None)?;
            let found = leftovers::find(cgroup);
            if found.is_empty() {
                break WaitEnd::Gone;
            }
            left = found;
            if self.relay.forward_to_leftovers()? || deadline.is_some_and(|it| Instant::now() >= it) {
                break WaitEnd::GivenUp;
            }
            if command_ended_by_itself && !is_announced && start.elapsed() >= ANNOUNCE_AFTER {
                is_announced = true;
                let names = leftovers::describe(&left);
                (self.notify)(&format!(
                    "the command has ended; waiting while these make progress ({} without any, Ctrl-C or TERM ends that): {names}",
                    detector_client::duration::format(detector_core::LEFTOVERS_TIMEOUT)
                ));
            }
        };
        Ok(Waited { leftovers: left, command_ended_by_itself, end })
    }
}

/// Returns the verdict, and the present time.
fn tell_verdict(report: Box<Report>, notify: fn(&str)) -> (Box<Report>, Instant) {
    notify(&format!("job {} stalled: {}", report.job, report.message));
    let mut lines = explain::who_hung(&report);
    if lines.is_empty() {
        lines.push(explain::summarise_threads(&report));
        lines.extend(report.stacks.left_out.iter().map(|note| printable(&format!("left out: {note}"))));
    }
    lines.extend(report.output.iter().flat_map(explain::describe_output));
    for line in lines.iter() {
        notify(line);
    }
    (report, Instant::now())
}
