//! What one thread is blocked in, from its system call's arguments.

use crate::descriptor::info_values;
use crate::process::{read_memory, read_path, read_text, try_read_text};
use crate::system_call::{Object, SystemCall, object_of};

/// That one look takes in.
pub const MAX_DESCRIPTORS: usize = 65_536;
const LARGEST_THREAD_ID: u32 = 1 << 22;
const FUTEX_COMMAND: i32 = !(libc::FUTEX_PRIVATE_FLAG | libc::FUTEX_CLOCK_REALTIME);

#[derive(Clone, Debug, PartialEq)]
pub enum Blocked {
    No,
    Stopped,
    Sleep,
    /// With its ID in the waiter's PID namespace, unless any child will do.
    Child(Option<u32>),
    Signal,
    /// Until any of these is ready.
    Descriptors(Vec<Interest>),
    /// The same, in `epoll_wait`.
    EventLoop(Vec<Interest>),
    FileLock(u64),
    /// In opening a named pipe whose other end nobody has.
    NamedPipe {
        path: String,
        writes: bool,
    },
    Futex(Futex),
    /// The call's name, if it has one.
    Other(Option<&'static str>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interest {
    pub descriptor: u64,
    pub writes: bool,
}

/// Thread IDs in it are those of the waiter's PID namespace.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Futex {
    /// A `pthread_mutex_t`, which records its owner.
    Mutex { owner: u32 },
    /// Only the process's own threads can end the wait.
    Private,
    /// `pthread_join` waits so, with the thread's ID as the value.
    Shared { value: u32 },
}

/// Returns also whether the wait ends by itself in time. `None` if the thread has gone.
pub fn read(pid: u32, tid: u32, state: char) -> std::io::Result<Option<(Blocked, bool)>> {
    match state {
        'R' => return Ok(Some((Blocked::No, true))),
        'T' | 't' => return Ok(Some((Blocked::Stopped, true))),
        _ => {}
    }
    let Some(line) = try_read_text(format!("/proc/{pid}/task/{tid}/syscall"))? else { return Ok(None) };
    Ok(Some(match SystemCall::parse(&line) {
        Some(call) => Thread { pid, tid }.classify(&call),
        None if line.starts_with("running") => (Blocked::No, true),
        None => (Blocked::Other(None), true),
    }))
}

struct Thread {
    pid: u32,
    tid: u32,
}

impl Thread {
    fn classify(&self, call: &SystemCall) -> (Blocked, bool) {
        let [first, second, third, fourth, fifth, _] = call.arguments;
        let one = |descriptor, writes| (Blocked::Descriptors(vec![Interest { descriptor, writes }]), false);
        let any = |found: Vec<Interest>, is_timed| match found.is_empty() {
            true => (Blocked::Sleep, is_timed),
            false => (Blocked::Descriptors(found), is_timed),
        };
        let child = |pid: u64| (Blocked::Child(u32::try_from(pid as i32).ok().filter(|&pid| pid > 0)), false);
        match call.name {
            "read" | "readv" | "preadv2" | "recv" | "recvfrom" | "recvmsg" | "recvmmsg" | "accept" | "accept4" => {
                one(first, false)
            }
            "write" | "writev" | "pwritev2" | "send" | "sendto" | "sendmsg" | "sendmmsg" | "sendfile" | "vmsplice"
            | "connect" => one(first, true),
            "splice" if self.is_in(&["writable", "opipe", "space", "wait_memory", "alloc_send"]) => one(third, true),
            "splice" => one(first, false),
            "poll" => any(self.polled(first, second), third as i32 >= 0),
            "ppoll" => any(self.polled(first, second), third != 0),
            // After a stop or a freeze. The arguments are still those of the first call.
            "restart_syscall" if self.is_in(&["poll"]) => any(self.polled(first, second), true),
            "restart_syscall" if self.is_in(&["nanosleep"]) => (Blocked::Sleep, true),
            "select" | "pselect6" | "_newselect" => any(self.selected(first, [second, third]), fifth != 0),
            "epoll_wait" | "epoll_pwait" => (Blocked::EventLoop(self.registered(first)), fourth as i32 >= 0),
            "epoll_pwait2" => (Blocked::EventLoop(self.registered(first)), fourth != 0),
            "nanosleep" | "clock_nanosleep" | "clock_nanosleep_time64" => (Blocked::Sleep, true),
            "wait4" | "waitpid" => child(first),
            "waitid" => child(if first == u64::from(libc::P_PID) { second } else { 0 }),
            "pause" | "rt_sigsuspend" | "rt_sigtimedwait" => (Blocked::Signal, true),
            "futex" | "futex_time64" => (Blocked::Futex(self.futex(first, second as i32, third as u32)), fourth != 0),
            name => match object_of(call) {
                Object::Lock(descriptor) => (Blocked::FileLock(descriptor), false),
                Object::Path { address, .. } if self.is_in(&["wait_for_partner", "fifo_open", "pipe_wait"]) => {
                    let flags = if name == "open" { second } else { third } as i32;
                    let path = read_path(self.tid, address);
                    let path = path.to_string_lossy();
                    (Blocked::NamedPipe { path: path.into(), writes: flags & libc::O_ACCMODE == libc::O_WRONLY }, false)
                }
                _ => (Blocked::Other(Some(name)), true),
            },
        }
    }

    /// Whether the kernel function that it sleeps in has one of these in its name.
    fn is_in(&self, parts: &[&str]) -> bool {
        let function = read_text(format!("/proc/{}/task/{}/wchan", self.pid, self.tid)).unwrap_or_default();
        parts.iter().any(|part| function.contains(part))
    }

    fn polled(&self, address: u64, count: u64) -> Vec<Interest> {
        let bytes =
            read_memory(self.pid, address, (count as u32 as usize).min(MAX_DESCRIPTORS) * size_of::<libc::pollfd>());
        let mut found = Vec::new();
        for &[a, b, c, d, low, high, ..] in bytes.as_chunks::<{ size_of::<libc::pollfd>() }>().0 {
            let (Ok(descriptor), events) =
                (i32::from_ne_bytes([a, b, c, d]).try_into(), i16::from_ne_bytes([low, high]))
            else {
                continue;
            };
            found.extend(interests(descriptor, events & libc::POLLIN != 0, events & libc::POLLOUT != 0));
        }
        found
    }

    fn selected(&self, count: u64, sets: [u64; 2]) -> Vec<Interest> {
        let count = (count as u32 as usize).min(MAX_DESCRIPTORS);
        let [reads, writes] = sets.map(|address| read_memory(self.pid, address, count.div_ceil(8)));
        let has = |set: &[u8], bit: usize| set.get(bit / 8).is_some_and(|byte| byte >> (bit % 8) & 1 != 0);
        (0..count).flat_map(|bit| interests(bit as u64, has(&reads, bit), has(&writes, bit))).collect()
    }

    /// From lines such as `tfd: 5 events: 19 data: ...`.
    fn registered(&self, epoll: u64) -> Vec<Interest> {
        let parse = |line: String| {
            let [descriptor, _, events, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
            let events = u32::from_str_radix(events, 16).ok()? as i32;
            // An edge-triggered loop asks for both ways at all times.
            let writes = events & libc::EPOLLOUT != 0 && events & libc::EPOLLET == 0;
            Some(interests(descriptor.parse().ok()?, events & libc::EPOLLIN != 0, writes))
        };
        info_values(self.pid, epoll, "tfd:").take(MAX_DESCRIPTORS).filter_map(parse).flatten().collect()
    }

    fn futex(&self, address: u64, operation: i32, value: u32) -> Futex {
        // glibc's mutex is the lock word, which is 2 while someone waits, a count, the owner, and the number of users.
        if operation & FUTEX_COMMAND == libc::FUTEX_WAIT && value == 2 {
            let bytes = read_memory(self.pid, address, 16);
            let words: Vec<u32> = bytes.as_chunks().0.iter().map(|word| u32::from_ne_bytes(*word)).collect();
            if let [2, 0..256, owner @ 1..=LARGEST_THREAD_ID, 1..4096] = words[..] {
                return Futex::Mutex { owner };
            }
        }
        if operation & libc::FUTEX_PRIVATE_FLAG != 0 { Futex::Private } else { Futex::Shared { value } }
    }
}

fn interests(descriptor: u64, reads: bool, writes: bool) -> impl Iterator<Item = Interest> {
    let interest = move |writes| Interest { descriptor, writes };
    reads.then(|| interest(false)).into_iter().chain(writes.then(|| interest(true)))
}
