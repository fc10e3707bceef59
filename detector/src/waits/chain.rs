//! Follows a job's waits from the user's own line to where they end. A job has many, and most are its idle helpers', so
//! the chain is the one that leads to the most telling wait.

use std::cmp::Reverse;
use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::iter::successors;

use detector_client::protocol::{Cause, WaitLink};
use serde::{Deserialize, Serialize};

use super::contacts::Death;
use super::ends::Peer;
use super::graph::{Graph, Task, Thread, Wait};
pub use super::words::Viewer;
use super::words::{Words, weight_of, weight_of_event_loop};

const MAX_LINKS: usize = 16;
/// A node sends the chains of this many ranks.
const MAX_RANKS: usize = 8;
/// Of one process.
const MAX_SPOKESMEN: usize = 64;
const DEADLOCK_WEIGHT: u8 = 90;

/// Where a thread is in its code, as the inspector has found it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Place {
    pub pid: u32,
    pub tid: u32,
    pub rank: Option<u32>,
    /// Such as `job.py:4`. Empty outside the user's code.
    pub line: String,
    pub call: Option<String>,
    pub communicates: bool,
    pub python_wait: Option<PythonWait>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum PythonWait {
    /// For a lock, and not for an event or a queue.
    Lock,
    /// For the results of a pool of `multiprocessing`.
    Pool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Chain {
    /// How much its most telling link says.
    pub weight: u8,
    /// The rank that it starts in.
    pub rank: Option<u32>,
    pub links: Vec<WaitLink>,
}

/// The wait of a thread that says most.
pub(super) struct Step<'a> {
    pub task: Task,
    pub wait: &'a Wait,
    pub is_polled: bool,
    pub cause: Cause,
    pub place: Option<&'a Place>,
    pub death: Option<&'a Death>,
    weight: u8,
}

struct Walker<'a> {
    steps: BTreeMap<Task, Step<'a>>,
    /// For each process, its threads that can stand for it.
    spokesmen: HashMap<u32, Vec<Task>>,
    /// The threads that nothing but each other can wake.
    stuck: HashSet<Task>,
    /// The greatest weight that can be reached from each thread.
    reach: HashMap<Task, u8>,
}

/// The job's best chain comes first, and then the best of some other ranks.
pub fn chains(graph: &Graph, places: &[Place], viewer: Viewer) -> Vec<Chain> {
    let words = Words::new(graph, viewer);
    let walker = Walker::new(graph, places, &words);
    let next: HashMap<Task, Task> = walker.steps.keys().filter_map(|&task| Some((task, walker.next(task)?))).collect();
    let starts = walker.spokesmen.values().flatten();
    let mut walks: Vec<Walk> = starts.map(|&start| walker.walk(start, &next)).collect();
    walks.sort_by_cached_key(|walk| {
        let start = walk.tasks[0];
        let starts_in_own_code = walk.tasks.get(walker.wrappers(walk)).is_some_and(|task| walker.has_line(*task));
        let ancestors =
            successors(Some(start.pid), |pid| Some(graph.processes.get(pid)?.parent)).take(MAX_LINKS).count();
        let from_top = (Reverse(ancestors), start.is_main(), walk.tasks.len());
        Reverse((graph.processes[&start.pid].counts, walk.weight, starts_in_own_code, from_top, start))
    });

    let mut chains: Vec<Chain> = Vec::new();
    for walk in walks {
        let rank = walk.tasks.iter().find_map(|task| walker.steps[task].place?.rank);
        let is_wanted = chains.is_empty() || (rank.is_some() && walk.weight > 0);
        if is_wanted && chains.len() <= MAX_RANKS && chains.iter().all(|chain| chain.rank != rank) {
            chains.push(Chain { weight: walk.weight, rank, links: walker.links(&walk, &next, &words) });
        }
    }
    chains
}

struct Walk {
    tasks: Vec<Task>,
    weight: u8,
    /// Where its cycle begins, if nothing can break that.
    deadlock: Option<usize>,
}

impl<'a> Walker<'a> {
    fn new(graph: &'a Graph, places: &'a [Place], words: &Words) -> Self {
        let places: HashMap<Task, &Place> = places.iter().map(|it| (Task { pid: it.pid, tid: it.tid }, it)).collect();
        let visible: HashSet<u32> = graph.processes.keys().copied().filter(|&pid| words.may_see(pid)).collect();
        let mut walker =
            Self { steps: BTreeMap::new(), spokesmen: HashMap::new(), stuck: HashSet::new(), reach: HashMap::new() };
        for (&task, thread) in graph.threads.iter().filter(|(task, _)| visible.contains(&task.pid)) {
            let Some(step) = Step::of(task, thread, places.get(&task).copied(), graph) else { continue };
            if step.speaks_for_process() {
                walker.spokesmen.entry(task.pid).or_default().push(task);
            }
            walker.steps.insert(task, step);
        }
        for tasks in walker.spokesmen.values_mut() {
            tasks.sort_by_key(|task| Reverse((task.is_main(), walker.steps[task].weight)));
            tasks.truncate(MAX_SPOKESMEN);
        }
        walker.stuck = stuck_threads(graph);
        walker.reach = walker.find_reach();
        walker
    }

    fn has_line(&self, task: Task) -> bool {
        self.steps[&task].place.is_some_and(|place| !place.line.is_empty())
    }

    fn successors(&self, task: Task) -> Vec<Task> {
        let step = &self.steps[&task];
        let siblings = || self.spokesmen.get(&task.pid).into_iter().flatten().copied();
        let mut found: Vec<Task> = match step.wait {
            _ if matches!(step.cause, Cause::Collective | Cause::Died | Cause::InheritedLock)
                && !matches!(step.wait, Wait::FileLock(_)) =>
            {
                Vec::new()
            }
            _ if step.cause == Cause::EventLoop => Vec::new(),
            Wait::Mutex { owner: Some(tid) } | Wait::Join(tid) => vec![Task { tid: *tid, ..task }],
            // It is not known for which thread, so only one with a wait of its own to show is followed.
            Wait::Futex { .. } if task.is_main() => {
                siblings().filter(|it| self.steps[it].weight > step.weight).collect()
            }
            // The other threads of another process have their turn after its main one.
            wait => {
                let of = |&pid: &u32| if pid == task.pid { siblings().collect() } else { vec![Task::main_of(pid)] };
                processes_awaited(wait).iter().flat_map(of).collect()
            }
        };
        found.retain(|it| self.steps.contains_key(it));
        found
    }

    fn find_reach(&self) -> HashMap<Task, u8> {
        let mut predecessors: HashMap<Task, Vec<Task>> = HashMap::new();
        for &task in self.steps.keys() {
            for next in self.successors(task) {
                predecessors.entry(next).or_default().push(task);
            }
        }
        let mut heaviest_first: Vec<&Step> = self.steps.values().collect();
        heaviest_first.sort_by_key(|step| Reverse(step.weight));
        let mut reach = HashMap::new();
        for step in heaviest_first {
            let mut open = vec![step.task];
            while let Some(task) = open.pop() {
                if let Entry::Vacant(entry) = reach.entry(task) {
                    entry.insert(step.weight);
                    open.extend(predecessors.get(&task).into_iter().flatten());
                }
            }
        }
        reach
    }

    fn next(&self, task: Task) -> Option<Task> {
        // A process that is not itself held up by the waiter says more than one that is.
        let waits_for_task = |it: Task| processes_awaited(self.steps[&it].wait).contains(&task.pid);
        let key = |&it: &Task| (self.reach[&it], self.steps[&it].weight, !waits_for_task(it), self.has_line(it), it);
        self.successors(task).into_iter().max_by_key(key)
    }

    fn walk(&self, start: Task, next: &HashMap<Task, Task>) -> Walk {
        let (mut tasks, mut deadlock) = (vec![start], None);
        while let Some(task) = next.get(&tasks[tasks.len() - 1]).filter(|_| tasks.len() < MAX_LINKS) {
            if let Some(at) = tasks.iter().position(|seen| seen == task) {
                deadlock = Some(at).filter(|_| tasks[at..].iter().all(|it| self.stuck.contains(it)));
                break;
            }
            tasks.push(*task);
        }
        let heaviest = tasks.iter().map(|task| self.steps[task].weight).max().unwrap_or(0);
        Walk { weight: heaviest.max(deadlock.map_or(0, |_| DEADLOCK_WEIGHT)), tasks, deadlock }
    }

    /// How many of its first threads only wait for a child, outside the user's code.
    fn wrappers(&self, walk: &Walk) -> usize {
        let is_wrapper =
            |task: &&Task| !self.has_line(**task) && matches!(self.steps[task].wait, Wait::Children { .. });
        walk.tasks.iter().take_while(is_wrapper).count()
    }

    fn links(&self, walk: &Walk, next: &HashMap<Task, Task>, words: &Words) -> Vec<WaitLink> {
        let Walk { tasks, deadlock, .. } = walk;
        // The shells above the user's code explain nothing, unless they are part of the cause.
        let wrappers = self.wrappers(walk);
        let has_line = tasks.get(wrappers).is_some_and(|task| self.has_line(*task));
        let first = deadlock.unwrap_or(usize::MAX).min(if has_line { wrappers } else { 0 });

        let mut links: Vec<WaitLink> = Vec::new();
        for task in &tasks[first..] {
            let step = &self.steps[task];
            let is_launcher_thread = matches!(step.wait, Wait::Join(_)) && !self.has_line(*task);
            if !is_launcher_thread || Some(task) == tasks.last() {
                links.push(words.link(step, next.get(task).copied()));
            }
        }
        if let Some(last) = links.last_mut() {
            last.deadlock = deadlock.is_some();
        }
        links
    }
}

impl<'a> Step<'a> {
    fn of(task: Task, thread: &'a Thread, place: Option<&'a Place>, graph: &'a Graph) -> Option<Self> {
        let real: Vec<&Wait> = thread.real_waits(task.pid).collect();
        let is_server = |wait: &&Wait| matches!(wait, Wait::Socket { channel, .. } if channel.ends.inside.is_empty());
        let is_sole = real.len() <= 1 || real.iter().all(is_server);
        let has_only_plumbing = real.is_empty();
        let blocked = if has_only_plumbing { thread.waits.iter().collect() } else { real };

        let all = blocked.into_iter().map(|wait| (wait, false)).chain(thread.polls.iter().map(|wait| (wait, true)));
        let step = |(wait, is_polled): (&'a Wait, bool)| {
            let (cause, weight) = match wait {
                _ if thread.is_event_loop
                    && !is_polled
                    && (has_only_plumbing || may_be_idle(wait))
                    && !is_listener(wait) =>
                {
                    weight_of_event_loop(place)
                }
                _ => weight_of(wait, is_polled, is_sole, place),
            };
            Self { task, wait, is_polled, cause, place, death: None, weight }
        };
        let mut best = all.map(step).max_by_key(|step| step.weight)?;
        best.refine(graph);
        Some(best)
    }

    /// Takes in what is known of the whole process.
    fn refine(&mut self, graph: &'a Graph) {
        let process = &graph.processes[&self.task.pid];
        let python_wait = self.place.and_then(|place| place.python_wait);
        let is_parked =
            |thread: &Thread| !thread.is_timed && matches!(thread.waits[..], [Wait::Futex { is_private: true }]);
        let is_inherited = match self.wait {
            Wait::Mutex { owner: None } => true,
            Wait::Futex { .. } => {
                python_wait == Some(PythonWait::Lock) && graph.threads_of(self.task.pid).all(|(_, it)| is_parked(it))
            }
            _ => false,
        };
        // A shell kills its helpers on purpose, and goes on.
        let is_relevant = |death: &&Death| match self.wait {
            _ if death.parent != self.task.pid || !self.task.is_main() => false,
            Wait::Children { .. } => death.is_recent && death.signal != libc::SIGKILL,
            _ => death.is_recent || python_wait == Some(PythonWait::Pool),
        };
        let death = graph.deaths.iter().find(is_relevant).filter(|_| self.weight < Cause::Died.weight());
        let cause = match death {
            _ if self.place.is_some_and(|place| place.communicates) && self.cause != Cause::Answered => {
                Cause::Collective
            }
            _ if is_inherited && process.is_forked => Cause::InheritedLock,
            Some(_) => Cause::Died,
            None => self.cause,
        };
        if cause != self.cause {
            self.cause = cause;
            self.weight = cause.weight();
            self.death = death;
        }
        if !process.counts && !matches!(cause, Cause::Output | Cause::Stopped) {
            self.weight = 0;
        }
    }

    /// A process's other threads mostly listen for work, so one counts only in the user's code or in a wait that no idle
    /// thread is in.
    fn speaks_for_process(&self) -> bool {
        let is_telling = match self.wait {
            Wait::Socket { peer: Peer::Tcp(connection), .. } if self.cause == Cause::Server => {
                connection.has_asked && self.weight == Cause::Server.weight()
            }
            _ => matches!(
                self.cause,
                Cause::Child
                    | Cause::FullPipe
                    | Cause::NamedPipe
                    | Cause::FileLock
                    | Cause::Mutex
                    | Cause::Output
                    | Cause::Answered
            ),
        };
        self.task.is_main() || is_telling || self.place.is_some_and(|place| !place.line.is_empty())
    }
}

fn is_listener(wait: &Wait) -> bool {
    matches!(wait, Wait::Socket { peer: Peer::Listener(_), .. })
}

/// A connection on which the server has spoken last may be a stalled download, or be kept for later.
fn may_be_idle(wait: &Wait) -> bool {
    matches!(wait, Wait::Socket { peer: Peer::Tcp(connection), channel }
        if !connection.has_asked && !channel.writes && channel.ends.inside.is_empty())
}

/// The job's processes that could end the wait.
fn processes_awaited(wait: &Wait) -> &[u32] {
    match wait {
        Wait::Children { pids, .. } => pids,
        Wait::FileLock(lock) => &lock.holders.inside,
        wait => wait.channel().map_or(&[], |channel| &channel.ends.inside),
    }
}

/// Starts from all threads, and takes away each that has a timer, or a wait that something not among them can end.
fn stuck_threads(graph: &Graph) -> HashSet<Task> {
    /// A thread is freed by its own kind, or by any thread of a process.
    #[derive(Clone, Copy, PartialEq, Eq, Hash)]
    enum Waker {
        Thread(Task),
        Process(u32),
    }
    let wakers = |task: Task, wait: &Wait| {
        let ends = match wait {
            Wait::Mutex { owner: Some(tid) } | Wait::Join(tid) => {
                return Some(vec![Waker::Thread(Task { tid: *tid, ..task })]);
            }
            Wait::Futex { is_private: true } => return Some(vec![Waker::Process(task.pid)]),
            Wait::Children { pids, count } => {
                return (pids.len() == *count).then(|| pids.iter().map(|&pid| Waker::Process(pid)).collect());
            }
            Wait::FileLock(lock) => &lock.holders,
            wait => &wait.channel()?.ends,
        };
        let is_closed = !ends.is_partial && ends.outside.is_empty() && !ends.inside.is_empty();
        is_closed.then(|| ends.inside.iter().map(|&pid| Waker::Process(pid)).collect())
    };
    let (mut stuck, mut free) = (HashSet::new(), Vec::new());
    let mut woken_by: HashMap<Waker, Vec<Task>> = HashMap::new();
    for (&task, thread) in &graph.threads {
        let all: Option<Vec<Vec<Waker>>> = thread.waits.iter().map(|wait| wakers(task, wait)).collect();
        match all.filter(|all| !thread.is_timed && !all.is_empty()) {
            Some(all) => {
                stuck.insert(task);
                all.into_iter().flatten().for_each(|waker| woken_by.entry(waker).or_default().push(task));
            }
            None => free.push(task),
        }
    }
    while let Some(task) = free.pop() {
        let woken = [Waker::Thread(task), Waker::Process(task.pid)].into_iter().filter_map(|it| woken_by.remove(&it));
        free.extend(woken.flatten().filter(|other| stuck.remove(other)));
    }
    stuck
}
