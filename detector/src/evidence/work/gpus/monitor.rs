//! The thread that keeps reading the node's GPUs, for all jobs together, for as long as one of them is subscribed.

use std::collections::BTreeSet;
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use detector_core::Reading;

use super::helper::Helper;
use super::history::{History, Interval};
use super::nvml::Snapshots;
use super::owners::{are_clients, owner};
use super::period::Period;
use crate::cgroup::Cgroup;
use crate::os::lock;

/// The driver keeps about 12 s of samples, so two readings in a row can fail without leaving a gap.
const PAUSE: Duration = Duration::from_secs(3);
/// NVML stays unloaded for this long between readings, however many jobs ask.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
/// How long a job waits for a reading. A sample that makes no progress for three seconds is taken to be stuck.
const PATIENCE: Duration = Duration::from_secs(2);

static STATE: Mutex<State> = Mutex::new(State {
    subscribers: Vec::new(),
    has_thread: false,
    is_reading_wanted: false,
    busy_since: None,
    finished_readings: 0,
    latest: Reading::Known(Coverage::NONE),
});
static CHANGED: Condvar = Condvar::new();

struct State {
    subscribers: Vec<Weak<Mutex<Subscriber>>>,
    has_thread: bool,
    /// A job is waiting for one.
    is_reading_wanted: bool,
    /// When the thread began to wait for a helper's answer, or for its exit.
    busy_since: Option<Instant>,
    finished_readings: u64,
    latest: Reading<Coverage>,
}

/// Which GPUs a reading has accounted for.
#[derive(Clone)]
pub struct Coverage {
    pub minors: BTreeSet<u32>,
    /// How many others have fallen off the bus.
    pub lost: usize,
}

impl Coverage {
    pub const NONE: Self = Self { minors: BTreeSet::new(), lost: 0 };
}

struct Subscriber {
    cgroup: Option<Arc<Cgroup>>,
    /// The job's processes at the previous reading.
    pids: Vec<u32>,
    period: Period,
}

/// Keeps the GPUs being read for one job, until it is dropped.
pub struct Subscription(Arc<Mutex<Subscriber>>);

impl Subscription {
    pub fn new(cgroup: Option<Arc<Cgroup>>) -> Self {
        let pids = cgroup.as_deref().map(Cgroup::processes).unwrap_or_default();
        let subscriber = Arc::new(Mutex::new(Subscriber { cgroup, pids, period: Period::default() }));
        let mut state = lock(&STATE);
        state.forget_dropped_subscribers();
        state.subscribers.push(Arc::downgrade(&subscriber));
        // The end of the period tries again, and reports a failure.
        let _ = state.start_thread();
        Self(subscriber)
    }

    /// Returns what was read since the previous call, and the GPUs for which that reaches up to now.
    pub fn end_period(&self, cgroup: Option<Arc<Cgroup>>) -> (Period, Reading<Coverage>) {
        let up_to_date = await_reading().unwrap_or_else(|cause| Reading::Unknown(format!("{cause:#}")));
        let mut subscriber = lock(&self.0);
        subscriber.cgroup = cgroup;
        (std::mem::take(&mut subscriber.period), up_to_date)
    }
}

fn await_reading() -> Result<Reading<Coverage>> {
    let mut state = lock(&STATE);
    state.start_thread()?;
    state.is_reading_wanted = true;
    CHANGED.notify_all();
    // An NVML that hangs must not make every job wait anew.
    let patience = PATIENCE.saturating_sub(state.busy_since.map_or(Duration::ZERO, |time| time.elapsed()));
    let before = state.finished_readings;
    let waited = CHANGED.wait_timeout_while(state, patience, |state| state.finished_readings == before);
    let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
    ensure!(state.finished_readings != before, "NVML did not answer in {} s", PATIENCE.as_secs());
    Ok(state.latest.clone())
}

impl State {
    fn start_thread(&mut self) -> Result<()> {
        if !self.has_thread {
            std::thread::Builder::new().name("gpus".into()).spawn(monitor).context("cannot start reading the GPUs")?;
            self.has_thread = true;
        }
        Ok(())
    }

    fn forget_dropped_subscribers(&mut self) {
        self.subscribers.retain(|subscriber| subscriber.strong_count() > 0);
    }
}

fn monitor() {
    let started = Instant::now();
    let mut history = History::default();
    while begin_reading() {
        let mut helper = Helper::start();
        let snapshots = match &mut helper {
            Ok(helper) => helper.answer(),
            Err(cause) => Err(anyhow!("{cause:#}")),
        };
        let latest = snapshots.map(|Snapshots { gpus, lost }| {
            let intervals: Vec<_> = gpus.into_iter().map(|it| history.advance(it, started.elapsed())).collect();
            distribute(&intervals);
            Coverage { minors: intervals.iter().map(|interval| interval.minor).collect(), lost }
        });
        finish_reading(latest.into());
        // This waits for its exit, so that helpers which are stuck in the driver do not pile up.
        drop(helper);
        pause();
    }
}

/// Returns false if no job is subscribed. The thread must then end.
fn begin_reading() -> bool {
    let mut state = lock(&STATE);
    state.forget_dropped_subscribers();
    state.has_thread = !state.subscribers.is_empty();
    state.busy_since = state.has_thread.then(Instant::now);
    state.has_thread
}

fn distribute(intervals: &[Interval]) {
    let subscribers: Vec<_> = lock(&STATE).subscribers.iter().filter_map(Weak::upgrade).collect();
    let jobs: Vec<Vec<u32>> = subscribers.iter().map(|subscriber| lock(subscriber).list_processes()).collect();
    for interval in intervals {
        // After the jobs were listed, so that a job's process which has just ended is not taken for a neighbour.
        let has_only_clients = are_clients(&interval.pids);
        for (subscriber, job) in subscribers.iter().zip(&jobs) {
            lock(subscriber).period.add(interval, owner(interval, job, has_only_clients));
        }
    }
}

fn finish_reading(latest: Reading<Coverage>) {
    let mut state = lock(&STATE);
    state.latest = latest;
    state.finished_readings += 1;
    state.is_reading_wanted = false;
    state.busy_since = Some(Instant::now());
    CHANGED.notify_all();
}

fn pause() {
    lock(&STATE).busy_since = None;
    std::thread::sleep(SHORTEST_PAUSE);
    loop {
        let waited = CHANGED.wait_timeout_while(lock(&STATE), PAUSE - SHORTEST_PAUSE, |state| !state.is_reading_wanted);
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let subscribers: Vec<_> = state.subscribers.iter().filter_map(Weak::upgrade).collect();
        let is_wanted = state.is_reading_wanted;
        drop(state);
        // A healthy job shows work at once, and then needs no reading until its period ends.
        if is_wanted || subscribers.is_empty() || !subscribers.iter().all(|it| lock(it).period.has_jobs_work()) {
            return;
        }
    }
}

impl Subscriber {
    /// The job's processes at the previous reading, and now.
    fn list_processes(&mut self) -> Vec<u32> {
        let now = self.cgroup.as_deref().map(Cgroup::processes).unwrap_or_default();
        let mut both = std::mem::replace(&mut self.pids, now);
        both.extend(&self.pids);
        both
    }
}
