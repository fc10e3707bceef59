//! Checks that the node can tell silence at all: its probes see known I/O, and its network mounts answer.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use detector_client::text::printable;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{error, info, warn};

use super::hooks::Proof;
use super::{Context, Engine, EngineHandle};
use crate::core::{Demand, MonotonicTime, SlowAnswer, Unknown};
use crate::daemon::metrics::ErrorKind;
use crate::daemon::mounts::{self, Device};
use crate::os;
use crate::probe::Backend;

const CHECKS_PER_TIMEOUT: u32 = 5;
const SHORTEST_ROUTINE_SPACING: Duration = Duration::from_millis(250);
const LONGEST_ROUTINE_SPACING: Duration = Duration::from_secs(30);
/// However many verdicts ask for one.
const SHORTEST_SPACING: Duration = Duration::from_millis(20);
const LATE_AFTER: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Checks {
    running_since: Option<MonotonicTime>,
    wanted_after: MonotonicTime,
    /// When the newest finished check began.
    pub checked: MonotonicTime,
    pub known_since: MonotonicTime,
    pub slowest_mount: SlowAnswer,
    /// Whether each network mount answered.
    pub mounts: BTreeMap<PathBuf, bool>,
    /// Those whose `statfs` has not returned. They get no second one.
    stuck: BTreeMap<Device, PathBuf>,
    pub probe_problem: Option<String>,
}

type Answer = JoinHandle<nix::Result<Duration>>;

#[derive(Default)]
struct Tried {
    mounts: BTreeMap<PathBuf, bool>,
    slowest: Duration,
    overdue: Vec<(Device, PathBuf, Answer)>,
}

impl Checks {
    pub fn unresponsive(&self) -> impl Iterator<Item = &PathBuf> {
        self.mounts.iter().filter(|(_, answers)| !**answers).map(|(point, _)| point)
    }

    /// Some mount keeps the check waiting, though not yet for long enough to be called down.
    pub fn is_late(&self, now: MonotonicTime) -> bool {
        self.running_since.is_some_and(|since| now.since(since) > LATE_AFTER)
    }

    pub fn has_outage(&self) -> bool {
        self.unresponsive().next().is_some()
    }
}

impl Context {
    pub(super) fn probe_problem(&self) -> Option<&String> {
        self.hooks.failure.as_ref().map(|(_, why)| why).or(self.checks.probe_problem.as_ref())
    }

    pub(super) fn unknown(&self) -> Option<Unknown> {
        self.checks.has_outage().then_some(Unknown::Mount).or(self.probe_problem().map(|_| Unknown::Probes))
    }

    /// A fault that came and went between two verdicts' checks would pass for silence, so checks also run meanwhile.
    pub(super) fn check_routinely(&mut self, demand: &Demand, now: MonotonicTime) {
        let spacing = demand.shortest_timeout.map_or(Duration::MAX, |timeout| timeout / CHECKS_PER_TIMEOUT);
        let since = now - spacing.clamp(SHORTEST_ROUTINE_SPACING, LONGEST_ROUTINE_SPACING);
        if self.checks.running_since.is_none() && (demand.is_any_silent_since(since) || self.unknown().is_some()) {
            self.check_node(since);
        }
    }

    /// Sees to it that a check begins at `after` or later.
    pub(super) fn check_node(&mut self, after: MonotonicTime) {
        let checks = &mut self.checks;
        checks.wanted_after = checks.wanted_after.max(after);
        if checks.running_since.is_some() || checks.checked >= checks.wanted_after {
            return;
        }
        checks.running_since = Some(os::now());
        let (engine, stuck, earliest) = (self.handle.clone(), checks.stuck.clone(), checks.checked + SHORTEST_SPACING);
        let (disregarded, deadline) = (self.config.disregard_mounts.clone(), self.config.mount_timeout.0);
        let prover = self.hooks.prover(self.config.backend == Backend::Auto && self.coverage.backend == Backend::Vfs);
        self.work.spawn(async move {
            sleep(earliest.since(os::now())).await;
            let started = os::now();
            let tried = try_mounts(&disregarded, &stuck, deadline).await;
            let proof = prover.await;
            engine.tell(move |engine| engine.checked(started, tried, proof));
        });
    }

    fn note_mounts(&mut self, tried: Tried, now: MonotonicTime) {
        for (point, answers) in &tried.mounts {
            let shown = printable(&point.to_string_lossy());
            match (self.checks.mounts.get(point).copied().unwrap_or(true), answers) {
                (true, false) => warn!("{shown} does not answer, so nothing on this node is killed until it does"),
                (false, true) => info!("{shown} answers again"),
                _ => {}
            }
        }
        self.checks.mounts = tried.mounts;
        self.checks.slowest_mount = SlowAnswer { took: tried.slowest, came: now };
        for (device, point, answer) in tried.overdue {
            self.checks.stuck.insert(device, point);
            self.work.spawn(await_late_answer(device, answer, self.handle.clone()));
        }
    }

    fn note_proof(&mut self, proof: Proof, now: MonotonicTime) {
        let problem = match proof {
            Proof::NotAttached => return,
            Proof::Passed => None,
            Proof::Failed(why) => Some(why),
            Proof::FellBack(coverage) => {
                self.counters.error(ErrorKind::Hooks);
                (self.coverage, self.checks.known_since) = (coverage, now);
                None
            }
        };
        match (&self.checks.probe_problem, &problem) {
            (None, Some(why)) => {
                error!("the probes do not see known I/O, so nothing is killed until they do: {why}");
                self.counters.error(ErrorKind::Hooks);
            }
            (Some(_), None) => info!("the probes see I/O again"),
            _ => {}
        }
        self.checks.probe_problem = problem;
    }
}

impl Engine {
    fn checked(&mut self, started: MonotonicTime, tried: Tried, proof: Proof) {
        let (context, now) = (&mut self.context, os::now());
        let was_unknown = context.unknown().is_some();
        context.note_mounts(tried, now);
        context.note_proof(proof, now);
        if was_unknown && context.unknown().is_none() {
            context.checks.known_since = now;
        }
        (context.checks.checked, context.checks.running_since) = (started, None);
        self.scan();
        self.context.check_node(MonotonicTime::default());
    }
}

async fn try_mounts(disregarded: &[String], stuck: &BTreeMap<Device, PathBuf>, deadline: Duration) -> Tried {
    let mut tried = Tried::default();
    let Ok(mut mounts) = mounts::network_mounts(disregarded) else {
        tried.mounts.insert("/proc/self/mountinfo".into(), false);
        return tried;
    };
    // `umount -l` takes a mount off the list, and frees none of those who wait for it.
    mounts.extend(stuck.clone().into_iter().filter(|(_, point)| !mounts::is_disregarded(point, disregarded)));
    let deadline = Instant::now() + deadline;
    let start = |(device, point): (Device, PathBuf)| {
        let path = point.clone();
        (device, point, (!stuck.contains_key(&device)).then(|| spawn_blocking(move || mounts::try_mount(&path))))
    };
    for (device, point, answer) in mounts.into_iter().map(start).collect::<Vec<_>>() {
        let mut took = None;
        if let Some(mut answer) = answer {
            match timeout_at(deadline, &mut answer).await {
                Ok(answer) => took = answer.ok().and_then(Result::ok),
                Err(_) => tried.overdue.push((device, point.clone(), answer)),
            }
        }
        tried.slowest = tried.slowest.max(took.unwrap_or_default());
        // Two file systems can be mounted on one point.
        *tried.mounts.entry(point).or_insert(true) &= took.is_some();
    }
    tried
}

async fn await_late_answer(device: Device, answer: Answer, engine: EngineHandle) {
    let _ = answer.await;
    engine.tell(move |engine| {
        engine.context.checks.stuck.remove(&device);
        engine.context.check_node(os::now());
    });
}
