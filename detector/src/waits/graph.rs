//! One look at what each of a job's threads waits for, and at who could end that wait.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::iter::successors;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use procfs_core::process::Stat;
use rustix::fs::FileType;

use super::blocked::{self, Blocked, Futex, Interest, MAX_DESCRIPTORS};
use super::contacts::{Contacts, Death, Origin, Polled};
use super::ends::{Ends, Peer, Search, Want};
use super::holders::{MAX_HOLDERS, Object};
use crate::cgroup::mounts_of;
use crate::conventions::Conventions;
use crate::descriptor::{Open, access, cached_status, info_values, link, mount_id, open_as, open_files};
use crate::frameworks;
use crate::inspect::owner_of;
use crate::probe::{Filtering, Standing};
use crate::process::{credentials, status, thread_ids, try_parse};
use crate::process_name::ProcessName;
use crate::sockets::LazySockets;

/// A look that takes longer is cut short, and gives no graph.
pub const LONGEST_LOOK: Duration = Duration::from_secs(5);
/// In `/proc/PID/stat`: the process has run no program since its fork.
const PF_FORKNOEXEC: u32 = 0x40;
const MAX_ANCESTORS: usize = 64;
/// A process that asks about more paths is not waiting for one of them.
const MOST_POLLED_PATHS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Task {
    pub pid: u32,
    pub tid: u32,
}

impl Task {
    pub fn main_of(pid: u32) -> Self {
        Self { pid, tid: pid }
    }

    pub fn is_main(self) -> bool {
        self.pid == self.tid
    }
}

/// One of the job's processes.
pub struct Member {
    pub pid: u32,
    pub name: ProcessName,
    /// False for a monitor, a launcher or an ignored process. What those wait for says nothing about the job.
    pub counts: bool,
}

impl Member {
    pub fn new(pid: u32, name: ProcessName, filtering: &Filtering, conventions: Conventions) -> Self {
        Self { pid, counts: speaks_for_job(&name, filtering, conventions), name }
    }
}

/// Whether what a process hears and waits for is the job's. A scheduler pings its own launcher.
pub fn speaks_for_job(name: &ProcessName, filtering: &Filtering, conventions: Conventions) -> bool {
    matches!(filtering.standing_of(name), Standing::Counted | Standing::NotTarget)
        && !filtering.is_rendezvous(&name.short)
        && !conventions.is_launcher(&name.short)
}

/// A process outside the job that could end one of its waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Outsider {
    pub pid: u32,
    /// It has the other end of a socket.
    pub is_server: bool,
}

pub struct Graph {
    pub(super) processes: BTreeMap<u32, Process>,
    pub(super) threads: BTreeMap<Task, Thread>,
    pub(super) deaths: Vec<Death>,
}

pub(super) struct Process {
    pub name: ProcessName,
    pub counts: bool,
    pub parent: u32,
    pub is_forked: bool,
    /// `None` for a set-user-ID program, whose waits are hidden even from the user who has started it.
    pub owner: Option<u32>,
    /// It is known only by what it tried.
    pub has_ended: bool,
}

#[derive(Default)]
pub(super) struct Thread {
    pub name: String,
    /// Any one of them ends the wait.
    pub waits: Vec<Wait>,
    pub is_timed: bool,
    pub is_event_loop: bool,
    /// What it has lately tried without blocking.
    pub polls: Vec<Wait>,
}

#[derive(Clone, Debug)]
pub(super) enum Wait {
    Running,
    Stopped,
    Sleep,
    Children {
        /// The first of them.
        pids: Vec<u32>,
        count: usize,
    },
    Pipe {
        name: Option<String>,
        channel: Channel,
    },
    Socket {
        peer: Peer,
        channel: Channel,
    },
    Terminal {
        writes: bool,
        is_output: bool,
    },
    NamedPipe {
        path: String,
        writes: bool,
    },
    FileLock(FileLock),
    /// The owner is `None` if it is none of the process's threads.
    Mutex {
        owner: Option<u32>,
    },
    Join(u32),
    /// A lock, an event or a queue that records no owner.
    Futex {
        is_private: bool,
    },
    Connection(std::net::SocketAddr),
    Path {
        name: String,
        is_missing: bool,
    },
    Answers(String),
    /// An eventfd or a timer.
    Wakeup,
    Other(Option<&'static str>),
}

#[derive(Clone, Debug)]
pub(super) struct Channel {
    pub writes: bool,
    /// It is the process's standard input, or its standard output or error.
    pub is_standard: bool,
    pub ends: Ends,
}

#[derive(Clone, Debug)]
pub(super) struct FileLock {
    pub name: String,
    pub holders: Ends,
    /// The process that took it is older than all who hold it now, and is not one of them.
    pub is_inherited: bool,
    /// Nobody on this node holds it, and its file system has a server.
    pub is_remote: bool,
}

/// A wait whose other end has yet to be found.
struct Pending {
    task: Task,
    object: Object,
    want: Want,
    /// `None` if it is only polled.
    descriptor: Option<u64>,
}

impl Graph {
    /// `scheduler` has the scheduler's processes in the job's cgroup.
    pub fn look(
        members: Vec<Member>,
        scheduler: &[u32],
        sockets: &LazySockets,
        contacts: &Contacts,
        note_progress: &dyn Fn(),
    ) -> Result<Self> {
        let deadline = Instant::now() + LONGEST_LOOK;
        let mut graph = Self { processes: BTreeMap::new(), threads: BTreeMap::new(), deaths: contacts.deaths() };
        let (mut blocked, mut descriptor_count) = (Vec::new(), 0);
        for Member { pid, name, counts } in members {
            let mut process =
                Process { name, counts, parent: 0, is_forked: false, owner: owner_of(pid), has_ended: false };
            for tid in thread_ids(pid) {
                ensure!(Instant::now() < deadline, "it has too many threads to look at");
                note_progress();
                let stat = try_parse::<Stat>(format!("/proc/{pid}/task/{tid}/stat"))?;
                let Some(stat) = stat.filter(|it| !matches!(it.state, 'Z' | 'X')) else { continue };
                let Some((call, is_timed)) = blocked::read(pid, tid, stat.state)? else { continue };
                if let Blocked::Descriptors(interests) | Blocked::EventLoop(interests) = &call {
                    descriptor_count += interests.len();
                    ensure!(descriptor_count < MAX_DESCRIPTORS, "it waits on too many descriptors to look at");
                }
                let is_event_loop = matches!(call, Blocked::EventLoop(_));
                process.parent = stat.ppid as u32;
                process.is_forked |= tid == pid && stat.flags & PF_FORKNOEXEC != 0;
                graph.threads.insert(
                    Task { pid, tid },
                    Thread { name: stat.comm, is_timed, is_event_loop, ..Thread::default() },
                );
                blocked.push((Task { pid, tid }, call));
            }
            if graph.threads_of(pid).next().is_some() {
                graph.processes.insert(pid, process);
            }
        }

        let (pids, mut family, mut pending) =
            (Vec::from_iter(graph.processes.keys().copied()), Family::of(&graph), Vec::new());
        for (task, call) in blocked {
            ensure!(Instant::now() < deadline, "it waits on too many descriptors to look at");
            note_progress();
            let waits = family.waits_for(task, call, &graph, &mut pending);
            graph.thread_mut(task).waits = waits;
        }
        graph.add_polls(contacts.polls(), &mut pending);
        let wanted = pending.iter().map(|it| (it.object.clone(), it.want)).collect();
        let search = Search::run(&wanted, &pids, scheduler, sockets, deadline, note_progress)?;
        for pending in pending {
            ensure!(Instant::now() < deadline, "it waits on too many descriptors to look at");
            note_progress();
            let (wait, thread) = (pending.resolve(&search), graph.thread_mut(pending.task));
            if pending.descriptor.is_some() { &mut thread.waits } else { &mut thread.polls }.push(wait);
        }
        Ok(graph)
    }

    fn thread_mut(&mut self, task: Task) -> &mut Thread {
        self.threads.get_mut(&task).expect("a wait belongs to a thread that has been read")
    }

    pub(super) fn threads_of(&self, pid: u32) -> impl Iterator<Item = (&Task, &Thread)> {
        self.threads.range(Task { pid, tid: 0 }..=Task { pid, tid: u32::MAX })
    }

    fn add_polls(&mut self, polls: Vec<(Polled, Origin)>, pending: &mut Vec<Pending>) {
        let paths_of =
            |pid| polls.iter().filter(|(it, by)| by.task.pid == pid && matches!(it, Polled::Path { .. })).count();
        for (polled, origin) in &polls {
            let is_alive = self.processes.get(&origin.task.pid).is_some_and(|it| !it.has_ended);
            let is_noise = match polled {
                // The C library checks its configuration whenever it formats a time or looks up a name.
                Polled::Path { name, .. } if name.starts_with("/etc/") => true,
                Polled::Path { .. } => !is_alive || paths_of(origin.task.pid) > MOST_POLLED_PATHS,
                Polled::Read(_) => !is_alive,
                _ => false,
            };
            if is_noise {
                continue;
            }
            let task = self.thread_for(origin);
            let mut later =
                |object: &Object, want| pending.push(Pending { task, object: object.clone(), want, descriptor: None });
            match polled.clone() {
                Polled::Lock(object) => later(&object, Want::Lock),
                Polled::Read(object) => later(&object, Want::Read),
                Polled::Connection(address) => self.thread_mut(task).polls.push(Wait::Connection(address)),
                Polled::Path { name, is_missing } => self.thread_mut(task).polls.push(Wait::Path { name, is_missing }),
                Polled::Peer(peer) => self.thread_mut(task).polls.push(Wait::Answers(peer)),
            }
        }
    }

    /// A thread or a process that has ended gets an entry, to hold what it tried.
    fn thread_for(&mut self, origin: &Origin) -> Task {
        self.processes.entry(origin.task.pid).or_insert_with(|| Process {
            name: ProcessName::new(origin.name.clone(), &[]),
            counts: true,
            parent: 0,
            is_forked: false,
            owner: Some(origin.uid),
            has_ended: true,
        });
        let ended = || Thread { name: origin.name.clone(), is_timed: true, ..Thread::default() };
        self.threads.entry(origin.task).or_insert_with(ended);
        origin.task
    }

    fn counted_waits(&self) -> impl Iterator<Item = (Task, &Thread, &Wait)> {
        let counted = self.threads.iter().filter(|(task, _)| self.processes[&task.pid].counts);
        counted
            .flat_map(|(task, thread)| thread.waits.iter().chain(&thread.polls).map(move |wait| (*task, thread, wait)))
    }

    /// The processes outside the job that its threads wait for, each with such a thread.
    pub fn outsiders(&self) -> HashSet<(Outsider, Task)> {
        let mut found = HashSet::new();
        for (task, thread, wait) in self.counted_waits() {
            let outside = match wait {
                Wait::FileLock(lock) => &lock.holders.outside,
                Wait::Pipe { channel, .. } | Wait::Socket { channel, .. } => &channel.ends.outside,
                _ => continue,
            };
            // A launcher keeps an eye on its input, and whoever has started the job holds the other end of that.
            let is_input = wait.channel().is_some_and(|it| it.is_standard && !it.writes);
            let starters =
                if is_input && thread.real_waits(task.pid).count() > 1 { ancestors(task.pid) } else { Vec::new() };
            let is_server = matches!(wait, Wait::Socket { .. });
            found.extend(
                outside.iter().filter(|pid| !starters.contains(pid)).map(|&pid| (Outsider { pid, is_server }, task)),
            );
        }
        found
    }

    /// The threads that wait on a TCP connection to the outside that has brought data within this time.
    pub fn hearers_since(&self, time: Duration) -> Vec<Task> {
        let has_heard = |wait: &Wait| match wait {
            Wait::Socket { peer: Peer::Tcp(connection), channel } if channel.ends.inside.is_empty() => {
                connection.silent_for.is_some_and(|silence| silence < time)
            }
            _ => false,
        };
        self.counted_waits().filter(|(.., wait)| has_heard(wait)).map(|(task, ..)| task).collect()
    }

    /// Whether a thread is blocked in writing the job's output to a reader outside, such as a pager.
    pub fn has_blocked_output(&self) -> bool {
        // `srun` and `tee` write the output of others.
        self.threads.values().flat_map(|thread| &thread.waits).any(Wait::is_blocked_output)
    }

    pub fn waits_for_remote_lock(&self) -> bool {
        self.counted_waits().any(|(.., wait)| matches!(wait, Wait::FileLock(lock) if lock.is_remote))
    }

    /// Whether it has a library whose ranks can sleep in a collective.
    pub fn has_thread_of_collectives(&self) -> bool {
        let known = frameworks::known();
        self.threads
            .values()
            .any(|it| known.collective_threads.matches(&it.name) || known.rank_threads.matches(&it.name))
    }

    /// Adds that a thread has heard from this peer outside.
    pub fn add_answer(&mut self, peer: String, origin: &Origin) {
        self.add_polls(vec![(Polled::Peer(peer), origin.clone())], &mut Vec::new());
    }
}

impl Thread {
    /// Without what an event loop watches at all times: its wakeups and its listeners. `pid` is the thread's process.
    pub fn real_waits(&self, pid: u32) -> impl Iterator<Item = &Wait> {
        self.waits.iter().filter(move |wait| {
            !matches!(wait, Wait::Wakeup | Wait::Socket { peer: Peer::Listener(_), .. })
                && wait.channel().is_none_or(|it| it.writes || it.ends.inside != [pid])
        })
    }
}

impl Wait {
    pub fn channel(&self) -> Option<&Channel> {
        if let Self::Pipe { channel, .. } | Self::Socket { channel, .. } = self { Some(channel) } else { None }
    }

    pub fn is_blocked_output(&self) -> bool {
        matches!(self, Self::Terminal { writes: true, is_output: true })
            || self.channel().is_some_and(|it| it.writes && it.is_standard && it.ends.inside.is_empty())
    }
}

fn ancestors(pid: u32) -> Vec<u32> {
    successors(Some(pid), |&pid| Some(credentials(pid)?.parent)).take(MAX_ANCESTORS).collect()
}

/// Finds the children and the threads that a call names by their IDs in the caller's PID namespace.
struct Family {
    children: HashMap<u32, Vec<u32>>,
    own_ids: OwnIds,
    /// The pseudo-terminals whose other side the job has itself, once they have been looked for.
    own_terminals: Option<HashSet<PathBuf>>,
}

/// The ID of each thread in its own PID namespace, once it has been read.
#[derive(Default)]
struct OwnIds(HashMap<Task, Option<u32>>);

impl OwnIds {
    fn of(&mut self, task: Task) -> Option<u32> {
        let read = || status(format!("/proc/{}/task/{}", task.pid, task.tid))?.nspid?.pop()?.try_into().ok();
        *self.0.entry(task).or_insert_with(read)
    }
}

impl Family {
    fn of(graph: &Graph) -> Self {
        let mut children: HashMap<u32, Vec<u32>> = HashMap::new();
        for (&pid, process) in &graph.processes {
            children.entry(process.parent).or_default().push(pid);
        }
        Self { children, own_ids: OwnIds::default(), own_terminals: None }
    }

    fn owns_terminal(&mut self, path: &Path) -> bool {
        let of_process = |&pid: &u32| {
            let masters =
                open_files(pid).filter(|(_, open)| matches!(open, Open::Path(path) if path.ends_with("ptmx")));
            masters.flat_map(move |(descriptor, _)| info_values(pid, descriptor, "tty-index:"))
        };
        let find = || {
            self.children
                .values()
                .flatten()
                .flat_map(of_process)
                .map(|index| Path::new("/dev/pts").join(index))
                .collect()
        };
        self.own_terminals.get_or_insert_with(find).contains(path)
    }

    fn sibling(&mut self, task: Task, own_id: u32, graph: &Graph) -> Option<u32> {
        if self.own_ids.of(task) == Some(task.tid) {
            return graph.threads.contains_key(&Task { tid: own_id, ..task }).then_some(own_id);
        }
        graph
            .threads_of(task.pid)
            .map(|(other, _)| *other)
            .find(|&other| self.own_ids.of(other) == Some(own_id))
            .map(|it| it.tid)
    }

    fn children(&mut self, pid: u32, wanted: Option<u32>) -> Wait {
        let all = self.children.get(&pid).map_or(&[][..], Vec::as_slice);
        let named = wanted
            .and_then(|id| all.iter().copied().find(|&it| it == id || self.own_ids.of(Task::main_of(it)) == Some(id)));
        match named {
            Some(child) => Wait::Children { pids: vec![child], count: 1 },
            None if all.is_empty() => Wait::Other(None),
            None => Wait::Children { pids: all.iter().copied().take(MAX_HOLDERS).collect(), count: all.len() },
        }
    }

    /// Those that need a search go to `pending`.
    fn waits_for(&mut self, task: Task, call: Blocked, graph: &Graph, pending: &mut Vec<Pending>) -> Vec<Wait> {
        let pid = task.pid;
        vec![match call {
            Blocked::No => Wait::Running,
            Blocked::Stopped => Wait::Stopped,
            Blocked::Child(wanted) => self.children(pid, wanted),
            // A shell's `wait` does so.
            Blocked::Signal if self.children.contains_key(&pid) => self.children(pid, None),
            Blocked::Sleep | Blocked::Signal => Wait::Sleep,
            Blocked::NamedPipe { path, writes } => Wait::NamedPipe { path, writes },
            Blocked::Futex(Futex::Mutex { owner }) => Wait::Mutex { owner: self.sibling(task, owner, graph) },
            Blocked::Futex(Futex::Private) => Wait::Futex { is_private: true },
            // Small values are a semaphore's or a condition's, and in a container also the IDs of threads.
            Blocked::Futex(Futex::Shared { value }) => {
                match (value > 2).then(|| self.sibling(task, value, graph)).flatten() {
                    Some(tid) => Wait::Join(tid),
                    None => Wait::Futex { is_private: false },
                }
            }
            Blocked::Other(name) => Wait::Other(name),
            Blocked::FileLock(descriptor) => {
                let object = open_as(pid, descriptor).and_then(|open| Object::of(pid, descriptor, &open));
                pending.extend(object.map(|object| Pending {
                    task,
                    object,
                    want: Want::Lock,
                    descriptor: Some(descriptor),
                }));
                return Vec::new();
            }
            Blocked::EventLoop(interests) if interests.is_empty() => Wait::Wakeup,
            Blocked::Descriptors(interests) | Blocked::EventLoop(interests) => {
                let mut has_children = false;
                // Each pidfd stands for all children.
                let is_new =
                    |wait: &Wait| !matches!(wait, Wait::Children { .. }) || !std::mem::replace(&mut has_children, true);
                return interests.into_iter().filter_map(|it| self.wait_on(task, it, pending)).filter(is_new).collect();
            }
        }]
    }

    fn wait_on(
        &mut self,
        task: Task,
        Interest { descriptor, writes }: Interest,
        pending: &mut Vec<Pending>,
    ) -> Option<Wait> {
        let open = open_as(task.pid, descriptor)?;
        match &open {
            Open::Process => return Some(self.children(task.pid, None)),
            Open::Other => return Some(Wait::Wakeup),
            Open::Path(path) if path.starts_with("/dev/pts") || path.to_string_lossy().starts_with("/dev/tty") => {
                let is_output = writes && is_standard(task.pid, descriptor, true) && !self.owns_terminal(path);
                return Some(Wait::Terminal { writes, is_output });
            }
            Open::Path(_) if cached_status(&link(task.pid, descriptor)).is_none_or(|it| it.0 != FileType::Fifo) => {
                return Some(Wait::Other(None));
            }
            // An event loop may ask to read from the end of a pipe that it can only write to.
            Open::Pipe(_) if !writes && !access(task.pid, descriptor).reads => return None,
            _ => {}
        }
        let (object, want) = (Object::of(task.pid, descriptor, &open)?, if writes { Want::Write } else { Want::Read });
        pending.push(Pending { task, object, want, descriptor: Some(descriptor) });
        None
    }
}

/// Whether the descriptor is the process's standard input, or with `writes` its output or error, or a copy of those.
fn is_standard(pid: u32, descriptor: u64, writes: bool) -> bool {
    let (standard, open): (&[u64], _) = (if writes { &[1, 2] } else { &[0] }, open_as(pid, descriptor));
    standard.iter().any(|&it| it == descriptor || open_as(pid, it) == open)
}

impl Pending {
    fn resolve(&self, search: &Search) -> Wait {
        let Self { task: Task { pid, .. }, ref object, want, descriptor } = *self;
        let ends = search.ends(object, want, pid, descriptor);
        if want == Want::Lock {
            return Wait::FileLock(self.file_lock(ends, search));
        }
        let writes = want == Want::Write;
        // It matters only where the other end is not the job's own, and a job can have many sockets.
        let may_matter = ends.inside.is_empty() || !matches!(object, Object::Socket(_));
        let is_standard = may_matter && descriptor.is_some_and(|it| is_standard(pid, it, writes));
        let channel = Channel { writes, is_standard, ends };
        match object {
            Object::Socket(inode) => {
                search.peer(*inode).map_or(Wait::Other(None), |peer| Wait::Socket { peer, channel })
            }
            _ => Wait::Pipe { name: object.name().map(String::from), channel },
        }
    }

    fn file_lock(&self, holders: Ends, search: &Search) -> FileLock {
        let is_inherited = search.matching(&self.object, Want::Lock).all(|holder| {
            holder.lock.is_some_and(|lock| !lock.is_posix && lock.taker.is_some_and(|taker| taker < holder.pid))
        });
        let mount = self.descriptor.filter(|_| holders.is_empty()).and_then(|it| mount_id(self.task.pid, it));
        let mount = mount.and_then(|id| mounts_of(self.task.pid).find(|mount| u64::from(mount.id) == id));
        // A lock that is polled can also have been released since.
        let is_remote = mount.is_some_and(|mount| mount.may_have_server());
        FileLock {
            name: self.object.name().unwrap_or("a file").into(),
            is_inherited: is_inherited && !holders.is_empty(),
            holders,
            is_remote,
        }
    }
}
