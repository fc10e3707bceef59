//! Says in plain words what a thread waits for, as far as the job's owner may know it.

use std::fs;

use detector_client::duration::format;
use detector_client::protocol::{Cause, WaitLink};
use detector_client::text::{self, printable};
use nix::sys::signal::Signal;

use super::chain::{Place, Step};
use super::contacts::Death;
use super::ends::{Connection, Ends, Peer};
use super::graph::{Channel, FileLock, Graph, Task, Wait};
use crate::inspect::owner_of;
use crate::process_name::ProcessName;

const ANOTHER_USERS: &str = "another user's process";
const MAX_NAME_CHARACTERS: usize = 80;

/// The user whom a chain is for.
#[derive(Clone, Copy)]
pub struct Viewer(pub u32);

/// What kind of wait it is, and how much it says. `is_sole`: the thread waits for nothing of another kind.
pub(super) fn weight_of(wait: &Wait, is_polled: bool, is_sole: bool, place: Option<&Place>) -> (Cause, u8) {
    let has_line = place.is_some_and(|place| !place.line.is_empty());
    let (cause, is_clear) = match wait {
        wait if wait.is_blocked_output() => (Cause::Output, true),
        // Without a stack it may only have been caught between two waits.
        Wait::Running => (Cause::Running, has_line),
        Wait::Stopped => (Cause::Stopped, true),
        Wait::Sleep => (Cause::Sleep, has_line),
        Wait::Children { .. } => (Cause::Child, true),
        Wait::Pipe { channel, .. } if channel.writes => (Cause::FullPipe, true),
        Wait::Pipe { .. } => (Cause::EmptyPipe, is_sole && !is_polled),
        Wait::Socket { peer: Peer::Listener(_), .. } => (Cause::Listening, true),
        Wait::Socket { channel, .. } if channel.ends.inside.is_empty() => (Cause::Server, is_sole && !is_polled),
        Wait::Socket { .. } => (Cause::Socket, is_sole && !is_polled),
        // Launchers keep an eye on their terminal.
        Wait::Terminal { .. } if !is_sole => (Cause::Unknown, false),
        Wait::Terminal { .. } => (Cause::Terminal, true),
        Wait::NamedPipe { .. } => (Cause::NamedPipe, true),
        Wait::FileLock(lock) if is_polled && lock.holders.is_empty() => (Cause::Unknown, false),
        Wait::FileLock(_) => (Cause::FileLock, true),
        Wait::Mutex { .. } => (Cause::Mutex, true),
        Wait::Join(_) => (Cause::Thread, false),
        Wait::Futex { .. } => (Cause::Thread, has_line),
        Wait::Connection(_) => (Cause::NoConnection, true),
        Wait::Path { is_missing: true, .. } => (Cause::PolledPath, true),
        // That says more than the sleep between two checks, and less than any other wait.
        Wait::Path { .. } => return (Cause::PolledPath, Cause::Sleep.weight() + 1),
        Wait::Answers(_) => (Cause::Answered, true),
        Wait::Wakeup | Wait::Other(_) => (Cause::Unknown, true),
    };
    weighed(cause, is_clear)
}

pub(super) fn weight_of_event_loop(place: Option<&Place>) -> (Cause, u8) {
    weighed(Cause::EventLoop, place.is_some_and(|place| !place.line.is_empty()))
}

/// One of several waits, or one outside the user's code, still says a little more than a wait that is not known.
fn weighed(cause: Cause, is_clear: bool) -> (Cause, u8) {
    (cause, if is_clear { cause.weight() } else { cause.weight().div_ceil(10) })
}

pub(super) struct Words<'a> {
    graph: &'a Graph,
    viewer: u32,
}

impl<'a> Words<'a> {
    pub fn new(graph: &'a Graph, Viewer(viewer): Viewer) -> Self {
        Self { graph, viewer }
    }

    fn is_own(&self, owner: Option<u32>) -> bool {
        self.viewer == 0 || owner == Some(self.viewer)
    }

    /// For a process of the job's.
    pub fn may_see(&self, pid: u32) -> bool {
        self.is_own(self.graph.processes[&pid].owner)
    }

    pub fn link(&self, step: &Step, next: Option<Task>) -> WaitLink {
        let Task { pid, tid } = step.task;
        let (process, line) =
            (&self.graph.processes[&pid], step.place.map(|it| it.line.clone()).filter(|it| !it.is_empty()));
        let name = if line.is_some() { &process.name.short } else { process.name.shown() };
        let thread = Some(&self.graph.threads[&step.task].name).filter(|it| **it != process.name.short);
        let process = match thread {
            _ if step.task.is_main() => name.to_owned(),
            Some(thread) => format!("{name}, thread {thread}"),
            None => format!("{name}, thread {tid}"),
        };
        WaitLink {
            process: plain(&process),
            pid: Some(pid),
            ranks: Vec::from_iter(step.place.and_then(|place| place.rank)),
            place: line.as_deref().map(plain),
            cause: step.cause,
            text: printable(&self.text(step, next)),
            ..WaitLink::default()
        }
    }

    fn text(&self, step: &Step, next: Option<Task>) -> String {
        let call = step.place.and_then(|place| place.call.as_deref()).map(plain);
        let inside_call = call.as_ref().map_or(String::new(), |call| format!(" in {call}"));
        let others = |ends: &Ends| self.name_ends(ends, step.task, next);
        match (step.cause, step.wait) {
            (Cause::Collective, _) => format!("waits{inside_call} for another rank"),
            (Cause::Died, _) => step.death.map_or_else(String::new, |death| self.death(death)),
            (Cause::InheritedLock, Wait::Mutex { .. }) => {
                "waits for a mutex that was inherited across fork, without the thread that holds it".into()
            }
            (Cause::InheritedLock, _) => {
                "waits for a lock that none of its threads can release, as one inherited across fork".into()
            }
            (Cause::Output, Wait::Terminal { .. }) => {
                "waits to write its output to a terminal that takes no more".into()
            }
            (Cause::Output, wait) => {
                let reader = wait.channel().and_then(|it| others(&it.ends)).unwrap_or_else(|| "its reader".into());
                format!("waits to write its output, which is not being read by {reader}")
            }
            (Cause::EventLoop, Wait::Socket { peer: peer @ Peer::Tcp(_), channel })
                if channel.ends.inside.is_empty() =>
            {
                format!("is in an event loop, and perhaps {}", socket(peer, channel, others(&channel.ends)))
            }
            (Cause::EventLoop, _) => "waits in an event loop; for which event is not known".into(),
            (Cause::Unknown, Wait::Other(Some(name))) => format!("waits in {name}; for what is not known"),
            (Cause::Unknown, _) | (_, Wait::Wakeup | Wait::Other(_)) => {
                format!("waits{inside_call}; for what is not known")
            }
            (_, Wait::Running) if call.as_ref().is_some_and(|it| it.contains("spin_lock")) => {
                format!("spins{inside_call}; who holds that lock is not known")
            }
            (_, Wait::Running) => "is running, and is blocked in no call".into(),
            (_, Wait::Stopped) => "is stopped by a signal, and waits for SIGCONT".into(),
            (_, Wait::Sleep) => "sleeps".into(),
            (_, Wait::Children { pids, count }) => {
                let child = self.name(next.map_or(pids[0], |it| it.pid));
                match count {
                    1 => format!("waits for its child {child}"),
                    count => format!("waits for its {count} children, such as {child}"),
                }
            }
            (_, Wait::Pipe { name, channel }) => pipe(name.as_deref(), channel, others(&channel.ends)),
            (_, Wait::Socket { peer, channel }) => socket(peer, channel, others(&channel.ends)),
            (_, Wait::Terminal { writes: true, .. }) => "waits to write to a terminal that takes no more".into(),
            (_, Wait::Terminal { .. }) => "waits for input from a terminal".into(),
            (_, Wait::NamedPipe { path, writes }) => {
                format!(
                    "waits to open the named pipe {}, which nobody {}",
                    plain(path),
                    if *writes { "reads" } else { "writes to" }
                )
            }
            // The other holders have mostly inherited it from the first.
            (_, Wait::FileLock(lock)) => {
                file_lock(lock, step.is_polled, self.name_first(&lock.holders, step.task, next))
            }
            (_, Wait::Mutex { owner: Some(tid) }) if *tid == step.task.tid => {
                "waits for a mutex that it holds itself".into()
            }
            (_, Wait::Mutex { owner: Some(tid) }) => {
                format!("waits for a mutex that {} holds", thread(step.task.pid, *tid))
            }
            (_, Wait::Mutex { owner: None }) => "waits for a mutex whose owner is not one of its threads".into(),
            (_, Wait::Join(tid)) => format!("waits for {} to end", thread(step.task.pid, *tid)),
            (_, Wait::Futex { .. }) => {
                let inside_call = call.map_or(String::new(), |call| format!(", in {call}()"));
                format!("waits for a lock, an event or a queue{inside_call}; who would end that is not known")
            }
            (_, Wait::Connection(address)) => {
                format!("keeps connecting to {address}, and is refused or gets no answer")
            }
            (_, Wait::Path { name, is_missing: true }) => {
                format!("keeps asking for {}, which does not exist", plain(name))
            }
            (_, Wait::Path { name, .. }) => format!("keeps checking {}", plain(name)),
            (_, Wait::Answers(peer)) => format!("keeps hearing from {}, outside the job", plain(peer)),
        }
    }

    fn death(&self, death: &Death) -> String {
        let signal = Signal::try_from(death.signal).map_or("a signal", Signal::as_str);
        if !self.is_own(Some(death.origin.uid)) {
            return format!("has lost a child, {ANOTHER_USERS}");
        }
        let (name, pid) = (plain(&death.origin.name), death.origin.task.pid);
        format!("waits, and its worker {name} (pid {pid}) died of {signal} {} ago", format(death.age))
    }

    /// `None` if nobody is there.
    fn name_first(&self, ends: &Ends, waiter: Task, next: Option<Task>) -> Option<String> {
        let pid = next.map(|it| it.pid).filter(|pid| ends.inside.contains(pid)).or(ends.inside.first().copied());
        Some(match ends.outside.first() {
            Some(&outsider) if pid.is_none_or(|pid| pid == waiter.pid) || ends.inside.is_empty() => {
                self.name_outsider(outsider, waiter.pid)
            }
            _ if pid == Some(waiter.pid) => "this process itself".into(),
            _ => self.name(pid?),
        })
    }

    fn name_ends(&self, ends: &Ends, waiter: Task, next: Option<Task>) -> Option<String> {
        let first = self.name_first(ends, waiter, next)?;
        Some(match ends.inside.len() + ends.outside.len() {
            1 => first,
            // How many processes another user has is theirs to know.
            _ if first.starts_with(ANOTHER_USERS) => first,
            count => format!("{first} and {} more", count - 1),
        })
    }

    fn name(&self, pid: u32) -> String {
        if self.may_see(pid) {
            format!("{} (pid {pid})", plain(self.graph.processes[&pid].name.shown()))
        } else {
            ANOTHER_USERS.into()
        }
    }

    /// The users of two containers can have one ID, and yet be strangers.
    fn name_outsider(&self, pid: u32, waiter: u32) -> String {
        let namespace = |pid| fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
        if namespace(pid) != namespace(waiter) {
            return "a process in another container, or on the node".into();
        }
        match ProcessName::of(pid).filter(|_| self.is_own(owner_of(pid))) {
            Some(name) => format!("{} (pid {pid}, outside the job)", plain(name.shown())),
            None => format!("{ANOTHER_USERS} outside the job"),
        }
    }
}

/// A name from the job must not fill the screen.
fn plain(name: &str) -> String {
    text::plain(&name.chars().take(MAX_NAME_CHARACTERS).collect::<String>())
}

fn thread(pid: u32, tid: u32) -> String {
    if pid == tid { "its main thread".into() } else { format!("its thread {tid}") }
}

fn pipe(name: Option<&str>, channel: &Channel, others: Option<String>) -> String {
    let what = match (name, channel.writes) {
        (Some(name), true) => format!("the full pipe {}", plain(name)),
        (Some(name), false) => format!("the pipe {}", plain(name)),
        (None, true) => "a full pipe".into(),
        (None, false) if channel.is_standard => "its standard input, a pipe".into(),
        (None, false) => "a pipe".into(),
    };
    match (channel.writes, others) {
        (true, Some(readers)) => format!("waits to write to {what} that only {readers} can read"),
        (true, None) => format!("waits to write to {what} that nobody reads"),
        (false, Some(writers)) => format!("waits to read from {what} that is fed by {writers}"),
        (false, None) => format!("waits to read from {what} whose writer is not known"),
    }
}

fn socket(peer: &Peer, channel: &Channel, others: Option<String>) -> String {
    let (address, silence) = match peer {
        Peer::Listener(Some(address)) => return format!("waits for connections at {address}"),
        Peer::Listener(None) => return "waits for connections".into(),
        Peer::Tcp(Connection { remote, silent_for: None, .. }) => return format!("waits for a connection to {remote}"),
        Peer::Tcp(Connection { remote, silent_for, .. }) => (Some(remote.to_string()), *silent_for),
        Peer::Unix { path } => (path.as_deref().map(plain), None),
    };
    let who = match (others, address) {
        (Some(process), Some(address)) => format!("{process} at {address}"),
        (Some(process), None) => format!("{process} over a socket"),
        (None, Some(address)) => format!("the server at {address}"),
        (None, None) => "a socket whose other end is not known".into(),
    };
    match silence {
        _ if channel.writes => format!("waits to send to {who}, which is not reading"),
        Some(silence) => format!("waits for {who}, which has sent nothing for {}", format(silence)),
        None => format!("waits for data from {who}"),
    }
}

fn file_lock(lock: &FileLock, is_polled: bool, holders: Option<String>) -> String {
    let start = format!("{} a lock on {}", if is_polled { "keeps trying for" } else { "waits for" }, plain(&lock.name));
    match holders {
        Some(holder) if lock.is_inherited => format!("{start}, inherited across fork by {holder}"),
        Some(holder) => format!("{start}, held by {holder}"),
        None if lock.is_remote => format!("{start}, which is held on another node"),
        None => format!("{start}, whose holder is not known"),
    }
}
