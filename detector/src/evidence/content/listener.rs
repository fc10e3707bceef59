//! Reads the ring that all taps write to, on a thread of its own, so that no job's text delays a verdict.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use detector_core::MonotonicTime;

use super::judge::SharedJudge;
use super::lines::UNFINISHED_AFTER;
use super::matcher::Matcher;
use crate::conventions::Conventions;
use crate::os::{self, lock};
use crate::probe::{Ring, Rings, Tap};

/// The pause after reading, so that a busy job wakes the daemon once for many events.
const BATCH: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub struct Listener(Arc<Shared>);

struct Shared {
    reader: Mutex<Reader>,
    /// By the index of the job's tap. The engine takes this lock, so it is never held for long.
    judges: Mutex<HashMap<u32, Arc<SharedJudge>>>,
    matcher: Matcher,
    conventions: Conventions,
    finds_repeats: bool,
}

struct Reader {
    ring: Ring,
    /// The judges that hold a line without its end, or the events after a new file.
    waiting: HashMap<u32, Arc<SharedJudge>>,
}

impl Listener {
    pub fn start(rings: Rings, conventions: Conventions, finds_repeats: bool) -> std::io::Result<Self> {
        let (ring, matcher) = (rings.events, Matcher::start(rings.doorbell)?);
        let readable = ring.as_fd().try_clone_to_owned()?;
        let reader = Mutex::new(Reader { ring, waiting: HashMap::new() });
        let listener = Self(Arc::new(Shared { reader, judges: Mutex::default(), matcher, conventions, finds_repeats }));
        let on_thread = listener.clone();
        std::thread::Builder::new().name("listener".into()).spawn(move || {
            loop {
                let has_unfinished_lines = on_thread.read(UNFINISHED_AFTER);
                std::thread::sleep(BATCH);
                os::readable(&[Some(&readable)], has_unfinished_lines.then_some(UNFINISHED_AFTER / 2));
            }
        })?;
        Ok(listener)
    }

    /// Returns when everything that jobs have done so far has been judged, even the lines that they have not finished.
    pub(super) fn catch_up(&self) {
        self.read(Duration::ZERO);
    }

    /// Reads up to the present. Returns whether unfinished lines are left that are younger than `age`.
    fn read(&self, age: Duration) -> bool {
        let Reader { ring, waiting } = &mut *lock(&self.0.reader);
        let (started, mut has_caught_up) = (os::now(), false);
        while !has_caught_up
            && ring.next(|header, payload| {
                has_caught_up = MonotonicTime(header.ns) > started;
                for index in header.subscribers.slots().into_iter().filter(|&index| index != 0) {
                    let (judge, job_count) = self.find(index);
                    if let Some(judge) = judge.filter(|judge| judge.take(header, payload, job_count)) {
                        waiting.insert(index, judge);
                    }
                }
            })
        {}
        waiting.retain(|_, judge| judge.take_unfinished(os::now() - age));
        !waiting.is_empty()
    }

    fn find(&self, index: u32) -> (Option<Arc<SharedJudge>>, usize) {
        let judges = lock(&self.0.judges);
        (judges.get(&index).cloned(), judges.len())
    }

    pub(super) fn add(&self, tap: &Tap, now: MonotonicTime) -> Arc<SharedJudge> {
        let (index, judge) = (tap.index(), Arc::new(SharedJudge::new(self.0.conventions, now)));
        lock(&self.0.judges).insert(index, judge.clone());
        judge
    }

    pub(super) fn remove(&self, tap: &Tap) {
        lock(&self.0.judges).remove(&tap.index());
    }

    pub(super) fn matcher(&self) -> &Matcher {
        &self.0.matcher
    }

    pub(super) fn job_count(&self) -> usize {
        lock(&self.0.judges).len()
    }

    pub(super) fn finds_repeats(&self) -> bool {
        self.0.finds_repeats
    }
}
