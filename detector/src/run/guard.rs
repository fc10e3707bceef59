//! What `iostall run` does from the command's start until the run's cgroup is gone.

use std::time::{Duration, Instant};

use anyhow::Result;
use detector_client::protocol::{Reply, Report, Request, State};
use detector_client::text::printable;
use nix::unistd::Pid;

use super::leftovers::{self, Leftover, Progress};
use super::link::Link;
use super::say;
use super::signals::{Exit, Relay};
use super::usage::Meter;
use crate::actions::{self, RunAs};
use crate::cgroup::Cgroup;
use crate::{explain, os};

const POLL_RANGE: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(100));
const ACTION_POLL: Duration = Duration::from_millis(20);
/// The user is told of the wait only after this long. Most leftovers end sooner.
const ANNOUNCE_AFTER: Duration = Duration::from_secs(1);

enum Leftovers {
    /// They have ended: by themselves, unless the detector has killed the run. Holds the last that were seen.
    Gone(Vec<Leftover>),
    GivenUp(Vec<Leftover>),
}

pub struct Guard {
    // Must be dropped before `link`, whose drop waits for an embedded detector to exit.
    pub relay: Relay,
    pub link: Link,
    pub notify: fn(&str),
    /// The last verdict, and when it came.
    pub verdict: Option<(Box<Report>, Instant)>,
    /// With `--learn`, not even what the command leaves running is killed.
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
        let (event, report, actions, deadline_seconds) = match self.link.wait([&self.relay], limit).0 {
            Some(Reply::Verdict { report, actions, deadline_seconds }) => {
                self.verdict = Some(tell_verdict(report.clone(), self.notify));
                ("verdict", report, actions, deadline_seconds)
            }
            Some(Reply::Warning { report, actions, deadline_seconds }) => {
                ("warning", report, actions, deadline_seconds)
            }
            _ => return Ok(None),
        };
        if actions.is_empty() {
            return Ok(None);
        }
        let (timeout, mut exit) = (Duration::try_from_secs_f64(deadline_seconds).unwrap_or_default(), None);
        let results = std::thread::scope(|scope| {
            let running = scope.spawn(|| actions::run(&actions, event, &report, &RunAs::User(Vec::new()), timeout));
            // A scheduler's TERM must not have to wait for the actions.
            while let Some(child) = child.filter(|_| exit.is_none() && !running.is_finished()) {
                os::readable(&[Some(&self.relay)], Some(ACTION_POLL));
                exit = self.relay.forward_to(child)?;
            }
            anyhow::Ok(running.join().unwrap_or_default())
        })?;
        for failed in results.iter().filter(|it| it.result != "ok") {
            say(&printable(&format!("the action {}: {}", failed.action, failed.result)));
        }
        if event == "verdict" {
            self.link.send(&Request::ActionsDone { job: report.job, results });
        }
        Ok(exit)
    }

    /// Waits for leftover processes, and ends the run.
    pub fn finish(mut self, exit: &Exit, timeout: Duration) -> Result<Ending> {
        let cgroup = self.relay.cgroup();
        let (mut ended_by_itself, mut outcome) = (false, Leftovers::Gone(Vec::new()));
        if let Some(cgroup) = cgroup.as_ref().filter(|cgroup| !leftovers::find(cgroup).is_empty()) {
            // The notice of a kill may still be on its way, so ask.
            let is_killing = |state| matches!(state, State::Killing | State::Killed | State::Unkillable);
            ended_by_itself = !self.link.status().map_or(self.link.is_killing(), |status| is_killing(status.state));
            if ended_by_itself {
                self.link.send(&Request::Ping { job: Some(self.link.ticket().job.clone()) });
            }
            outcome = self.wait_for_leftovers(cgroup, exit, timeout, ended_by_itself)?;
        }
        let is_interrupted = self.relay.is_interrupted;
        drop(self.relay);
        self.link.describe(None, Some(exit.status()));
        // If the cgroup is not visible from here, leftovers cannot be measured. Release them instead of killing them.
        let releases = cgroup.is_none() || self.kills_nothing;
        let closed = self.link.close(releases);
        let verdict = closed.verdict.map(|report| tell_verdict(report, self.notify)).or(self.verdict);
        if closed.was_killed && !ended_by_itself {
            let is_gone = cgroup.as_ref().map_or(closed.leftovers == 0, |cgroup| !cgroup.is_populated());
            return Ok(Ending::Killed { verdict, may_retry: is_gone && !is_interrupted });
        }
        let killed = match outcome {
            _ if releases => Vec::new(),
            Leftovers::Gone(_) if !closed.was_killed => Vec::new(),
            Leftovers::Gone(killed) | Leftovers::GivenUp(killed) => killed,
        };
        if !killed.is_empty() {
            let (count, names) = (killed.len(), leftovers::describe(&killed));
            say(&format!("the command left {count} of its processes running, and they were killed: {names}"));
            say("to let background work finish, end the script with `wait`");
        } else if releases && closed.leftovers > 0 {
            say(&format!("the command left {} of its processes running, and they go on unwatched", closed.leftovers));
        }
        Ok(Ending::ByItself)
    }

    fn wait_for_leftovers(
        &mut self,
        cgroup: &Cgroup,
        exit: &Exit,
        timeout: Duration,
        mut should_announce: bool,
    ) -> Result<Leftovers> {
        let (start, mut left) = (Instant::now(), leftovers::find(cgroup));
        let (mut progress, mut meter) = (Progress::new(timeout, start), Meter::default());
        meter.read(left.iter().map(|it| it.pid));
        // After an interrupt, wait only briefly: the user wants the run to end, but the leftovers never got the signal,
        // or ignore Ctrl-C as a shell's background jobs do.
        let was_interrupted = self.relay.has_caused(exit) || matches!(exit, Exit::Signalled(libc::SIGINT));
        let deadline = was_interrupted.then(|| start + progress.quiet_limit());
        loop {
            self.wait(Some((start.elapsed() / 4).clamp(POLL_RANGE.0, POLL_RANGE.1)), None)?;
            match leftovers::find(cgroup) {
                found if found.is_empty() => return Ok(Leftovers::Gone(left)),
                found => left = found,
            }
            let now = Instant::now();
            let is_given_up = now >= progress.next_sample()
                && !progress.keep_waiting(&meter.read(left.iter().map(|it| it.pid)), self.link.status().as_ref(), now);
            if is_given_up || self.relay.forward_to_leftovers()? || deadline.is_some_and(|it| now >= it) {
                return Ok(Leftovers::GivenUp(left));
            }
            if now - start >= ANNOUNCE_AFTER && std::mem::take(&mut should_announce) {
                let names = leftovers::describe(&left);
                (self.notify)(&format!(
                    "the command has ended; waiting while these make progress (Ctrl-C or TERM ends that): {names}"
                ));
            }
        }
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
    lines.iter().for_each(|line| notify(line));
    (report, Instant::now())
}
