//! What only root can get of a process: its memory, and its threads' registers.
//!
//! A sleeping thread's registers are in `/proc`, and a running one is sampled. ptrace is not used, since a stop makes
//! calls such as `epoll_wait` fail.

use std::fs::{self, File};
use std::io::Read;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use perf_event::data::Record;
use perf_event::events::Software;
use perf_event::{Builder, SampleFlag, Sampler};

use super::Skipped;
use crate::inspect::confine::belongs_to;
use crate::inspect::maps::{Maps, Modules};
use crate::inspect::memory::Memory;
use crate::process::{command_line, namespace_ids, read_text, status, thread_ids};
use crate::process_name::ProcessName;

/// A notebook holds its plots too.
const MAX_TEXT_FILE_BYTES: u64 = 8 << 20;
/// Of a running main thread. Several tell a wait from a place that it only passes.
const SAMPLES: usize = 5;
const SAMPLE_SPACING: Duration = Duration::from_micros(1103);
/// The frames further out hardly change, and are read later.
const STACK_BYTES: usize = 12 * 1024;
const BUFFER_BYTES: usize = 64 * 1024;
const LONGEST_SAMPLING: Duration = Duration::from_secs(3);
/// Besides main threads.
const MAX_THREADS: usize = 1024;
const MAX_SAMPLED_THREADS: usize = 512;

/// perf's bits for the frame pointer, the link register, the stack pointer and the instruction pointer.
#[cfg(target_arch = "x86_64")]
const REGISTERS: u64 = 1 << 6 | 1 << 7 | 1 << 8;
#[cfg(target_arch = "aarch64")]
const REGISTERS: u64 = 1 << 29 | 1 << 30 | 1 << 31 | 1 << 32;

pub struct Target {
    pub pid: u32,
    pub parent: u32,
    pub name: ProcessName,
    pub arguments: Vec<u8>,
    directory: PathBuf,
    pub maps: Maps,
    pub environment: Option<File>,
    pub memory: Memory,
    pub runs_python: bool,
    pub waits_for_child: bool,
    /// The main thread comes first.
    pub threads: Vec<Thread>,
    pub has_more_threads: bool,
    /// Each thread of a Python process, with the ID that it knows itself by.
    python_threads: Vec<(u32, u32)>,
}

pub struct Thread {
    pub tid: u32,
    pub is_running: bool,
    pub snapshots: Vec<Snapshot>,
    sampler: Option<Sampler>,
}

#[derive(Default)]
pub struct Snapshot {
    pub instruction: u64,
    pub stack_pointer: u64,
    /// `/proc` does not show these two.
    pub frame_pointer: Option<u64>,
    pub link: Option<u64>,
    pub stack: Vec<u8>,
}

pub fn capture(pids: &[u32], user: u32, deadline: Instant, skipped: &mut Skipped) -> Vec<Target> {
    let (mut targets, mut modules, mut threads_left) = (Vec::new(), Modules::default(), MAX_THREADS);
    for &pid in pids {
        match belongs_to(pid, user) {
            Some(true) => targets.extend(Target::open(pid, user, &mut modules, &mut threads_left)),
            Some(false) => skipped.add("they are another user's, or do not allow debugging"),
            None => {}
        }
    }
    sample_running_threads(&mut targets, deadline.min(Instant::now() + LONGEST_SAMPLING));
    // A process may have started a setuid program meanwhile.
    targets.retain(|target| belongs_to(target.pid, user) == Some(true) && target.memory.is_current());
    targets
}

impl Target {
    fn open(pid: u32, user: u32, modules: &mut Modules, threads_left: &mut usize) -> Option<Self> {
        let memory = Memory::open(pid, user)?;
        let (maps, status) = (modules.read_maps(pid).ok()?, status(format!("/proc/{pid}"))?);
        let is_python =
            |name: &str| name.starts_with("libpython") || (name.starts_with("python") && !name.contains(".so"));
        let runs_python = maps.code.iter().any(|code| is_python(code.mapping.file_name()));
        // The interpreter lists the threads of a Python process.
        let mut tids: Vec<u32> = thread_ids(pid).filter(|&tid| tid != pid && !runs_python).collect();
        let has_more_threads = tids.len() > *threads_left;
        tids.truncate(*threads_left);
        *threads_left -= tids.len();

        let is_nested = status.nspid.as_ref().is_some_and(|ids| ids.len() > 1);
        let own_id = |tid| if is_nested { namespace_ids(tid)?.pop()?.try_into().ok() } else { Some(tid) };
        let python_threads =
            thread_ids(pid).filter(|_| runs_python).take(MAX_THREADS).filter_map(|tid| Some((tid, own_id(tid)?)));

        let arguments = command_line(pid);
        let call = blocked_in(pid).map(|(call, _)| call);
        let look_at = |tid| {
            let mut thread = Thread { tid, is_running: true, snapshots: Vec::new(), sampler: None };
            thread.note_if_asleep(&memory);
            thread
        };
        Some(Self {
            pid,
            parent: status.ppid as u32,
            name: ProcessName::new(status.name, &arguments),
            arguments,
            directory: fs::read_link(format!("/proc/{pid}/cwd")).unwrap_or_default(),
            threads: [pid].into_iter().chain(tids).map(look_at).collect(),
            waits_for_child: matches!(call, Some(libc::SYS_wait4 | libc::SYS_waitid | libc::SYS_rt_sigsuspend)),
            maps,
            environment: File::open(format!("/proc/{pid}/environ")).ok(),
            memory,
            runs_python,
            has_more_threads,
            python_threads: python_threads.collect(),
        })
    }

    /// The thread that has this ID in the process's own PID namespace.
    pub fn thread_known_as(&self, own_id: u64) -> Option<u32> {
        self.python_threads.iter().find(|(_, id)| u64::from(*id) == own_id).map(|(tid, _)| *tid)
    }

    /// Reads a text file as the process would name it. This is for after the inspector has dropped its privileges.
    pub fn read_file(&self, path: &str) -> Option<String> {
        let file = self.maps.program()?.module.open_in_root(&self.directory.join(path))?;
        let mut bytes = Vec::new();
        file.take(MAX_TEXT_FILE_BYTES).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }
}

/// The call's number and the registers. `None` if the thread is running.
fn blocked_in(tid: u32) -> Option<(i64, Snapshot)> {
    let line = read_text(format!("/proc/{tid}/syscall"))?;
    let mut words = line.split_whitespace();
    let call = words.next()?.parse().ok()?;
    let mut last = || u64::from_str_radix(words.next_back()?.strip_prefix("0x")?, 16).ok();
    Some((call, Snapshot { instruction: last()?, stack_pointer: last()?, ..Snapshot::default() }))
}

impl Thread {
    fn note_if_asleep(&mut self, memory: &Memory) {
        if let Some((_, snapshot)) = blocked_in(self.tid) {
            self.snapshots = vec![Snapshot { stack: memory.read(snapshot.stack_pointer, STACK_BYTES), ..snapshot }];
            self.is_running = false;
            self.sampler = None;
        }
    }

    fn take_samples(&mut self, wanted: usize) {
        let Some(sampler) = &mut self.sampler else { return };
        while self.snapshots.len() < wanted {
            let Some(record) = sampler.next_record() else { return };
            let Ok(Record::Sample(sample)) = record.parse_record() else { continue };
            let (frame_pointer, link, stack_pointer, instruction) = match sample.regs_user().map(|it| &*it.regs) {
                Some(&[frame, stack, instruction]) => (Some(frame), None, stack, instruction),
                Some(&[frame, link, stack, instruction]) => (Some(frame), Some(link), stack, instruction),
                _ => continue,
            };
            let stack = sample.stack_user().unwrap_or_default().to_vec();
            self.snapshots.push(Snapshot { instruction, stack_pointer, frame_pointer, link, stack });
        }
        self.sampler = None;
    }
}

fn sample_running_threads(targets: &mut [Target], deadline: Instant) {
    let mut builder = Builder::new(Software::CPU_CLOCK);
    builder.any_cpu().include_kernel().include_hv().enabled(true).sample_period(SAMPLE_SPACING.as_nanos() as u64);
    builder.sample(SampleFlag::REGS_USER | SampleFlag::STACK_USER);
    builder.sample_regs_user(REGISTERS).sample_stack_user(STACK_BYTES as u32);
    let mut running: Vec<&mut Thread> = Vec::new();
    let mut others = Vec::new();
    for (main, rest) in targets.iter_mut().filter_map(|target| target.threads.split_first_mut()) {
        running.push(main);
        others.extend(rest);
    }
    for thread in running.into_iter().chain(others).filter(|thread| thread.is_running).take(MAX_SAMPLED_THREADS) {
        thread.sampler = builder.observe_pid(thread.tid as i32).build().and_then(|it| it.sampled(BUFFER_BYTES)).ok();
    }

    let is_sampling = |target: &Target| target.threads.iter().any(|thread| thread.sampler.is_some());
    while targets.iter().any(is_sampling) && Instant::now() < deadline {
        std::thread::sleep(SAMPLE_SPACING * SAMPLES as u32);
        for Target { pid, threads, memory, .. } in targets.iter_mut() {
            for thread in threads.iter_mut().filter(|thread| thread.sampler.is_some()) {
                thread.take_samples(if thread.tid == *pid { SAMPLES } else { 1 });
                // A loop that polls and sleeps was only caught awake.
                thread.note_if_asleep(memory);
                if thread.sampler.is_some() && !fs::exists(format!("/proc/{}", thread.tid)).unwrap_or(false) {
                    thread.sampler = None;
                }
            }
        }
    }
    for target in targets {
        for thread in &mut target.threads {
            thread.sampler = None;
        }
        target.has_more_threads |= target.threads[1..].iter().any(|thread| thread.snapshots.is_empty());
    }
}
