//! Sorts a process's code by the file that it is mapped from: its own, the system's, or code that waits.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::confine::Account;
use super::maps::{Maps, Modules};
use super::module::Module;
use crate::frameworks;

const SYSTEM_LIBRARIES: &str = "libc.so libc-2 libpthread librt ld-musl";
/// The starts of the names of their functions that wait, or that a wait loop calls.
const WAIT_FUNCTIONS: &str = "pthread_spin_ pthread_mutex_ pthread_cond_ pthread_rwlock_ pthread_barrier_ sem_ \
    clock_gettime clock_nanosleep gettimeofday nanosleep usleep poll ppoll select pselect epoll_ lll_";
const YIELD_FUNCTIONS: &str = "sched_yield pthread_yield";
const MAX_COLLECTIVE_FUNCTIONS: usize = 16_384;
const SOCKET_FUNCTIONS: &str = "recv send";
#[cfg(target_arch = "x86_64")]
const SYSTEM_CALL_INSTRUCTION: &[u8] = &[0x0f, 0x05];
#[cfg(target_arch = "aarch64")]
const SYSTEM_CALL_INSTRUCTION: &[u8] = &[0x01, 0x00, 0x00, 0xd4];

/// Where a process's threads were found running.
#[derive(Serialize, Deserialize)]
pub struct Samples {
    pub pid: u32,
    pub addresses_by_thread: Vec<Vec<u64>>,
    /// A library for collectives may then be linked into any of its files.
    pub holds_gpu: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct ProcessCode {
    pub threads: Vec<SampleCounts>,
    /// Another process can change what this one reads.
    pub has_shared_memory: bool,
}

/// How many samples were in each kind of code.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct SampleCounts {
    pub own: u16,
    pub system: u16,
    pub wait: u16,
    pub wait_library: u16,
    pub yields: u16,
    /// These are counted as `system` or `wait` too.
    pub in_socket_calls: u16,
    /// In a library for collectives on GPUs. These are counted as `wait_library` too.
    pub in_collective: u16,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Own,
    /// libc, and the kernel on its behalf. It can be work, such as `memcpy`.
    System,
    /// libc's locks, sleeps and clocks.
    Wait,
    WaitLibrary,
    /// A wait library for collectives on GPUs.
    Collective,
    Yield,
    /// A call on a socket. From 2.41 glibc makes those, `poll` and all others that can block in one function without a name.
    SocketCall,
}

/// A process that has gone has no threads in the answer.
pub fn classify(processes: &[Samples], user: u32) -> Result<Vec<ProcessCode>> {
    let mut modules = Modules::default();
    let all_maps: Vec<Option<Maps>> = processes.iter().map(|process| modules.read_maps(process.pid).ok()).collect();
    Account::of(user, processes.iter().map(|process| process.pid))?.assume()?;

    let mut classifier = Classifier::default();
    let classify = |(process, maps): (&Samples, &Option<Maps>)| {
        let Some(maps) = maps else { return ProcessCode::default() };
        let mut code = ProcessCode { has_shared_memory: maps.has_shared_memory, ..ProcessCode::default() };
        for addresses in &process.addresses_by_thread {
            let kinds: Vec<Kind> =
                addresses.iter().map(|&it| classifier.kind_at(maps, it, process.holds_gpu)).collect();
            code.threads.push(count(&kinds));
        }
        code
    };
    Ok(processes.iter().zip(&all_maps).map(classify).collect())
}

fn starts_with_any(name: &str, starts: &str) -> bool {
    starts.split_whitespace().any(|start| name.starts_with(start))
}

pub fn is_wait_library(file: &str) -> bool {
    matches!(code_in(file), Kind::Wait | Kind::WaitLibrary | Kind::Collective)
}

fn code_in(file: &str) -> Kind {
    match file.rsplit('/').next().unwrap_or_default() {
        "[vdso]" => Kind::Wait,
        // A program, a Python module, or the arithmetic of MPI's reductions.
        name if !name.contains(".so") || name.contains(".cpython") || name.starts_with("mca_op_") => Kind::Own,
        name if frameworks::known().collective_libraries.matches(name) => Kind::Collective,
        name if frameworks::known().wait_libraries.matches(name) => Kind::WaitLibrary,
        name if starts_with_any(name, SYSTEM_LIBRARIES) => Kind::System,
        _ => Kind::Own,
    }
}

fn count(kinds: &[Kind]) -> SampleCounts {
    let mut counts = SampleCounts::default();
    for kind in kinds {
        match kind {
            Kind::Own => counts.own += 1,
            Kind::System => counts.system += 1,
            Kind::Wait => counts.wait += 1,
            Kind::WaitLibrary => counts.wait_library += 1,
            Kind::Collective => counts.in_collective += 1,
            Kind::Yield => counts.yields += 1,
            Kind::SocketCall => counts.in_socket_calls += 1,
        }
    }
    counts.wait_library += counts.in_collective;
    // A library that waits is polling. If it moves data instead, that shows as traffic or as I/O.
    if counts.wait_library > counts.own {
        counts.wait += counts.in_socket_calls;
    } else {
        counts.system += counts.in_socket_calls;
    }
    counts
}

/// Remembers what kind of code each file is, and where it has functions of another kind.
#[derive(Default)]
struct Classifier(HashMap<*const Module, (Kind, Functions)>);

type Functions = Vec<(Range<u64>, Kind)>;

impl Classifier {
    fn kind_at(&mut self, maps: &Maps, address: u64, holds_gpu: bool) -> Kind {
        let Some(code) = maps.code_at(address) else { return Kind::Own };
        let (kind, functions) =
            self.0.entry(Rc::as_ptr(&code.module)).or_insert_with(|| match code_in(&code.mapping.path) {
                Kind::System => (Kind::System, named_functions(&code.module)),
                kind @ (Kind::Own | Kind::WaitLibrary) if holds_gpu => (kind, collective_functions(&code.module)),
                kind => (kind, Vec::new()),
            });
        if functions.is_empty() {
            return *kind;
        }
        let address = code.address_in_file(address);
        match functions.iter().find(|(range, _)| range.contains(&address)) {
            Some((_, kind)) => *kind,
            None if *kind == Kind::System && follows_system_call(&code.module, address) => Kind::SocketCall,
            None => *kind,
        }
    }
}

fn collective_functions(file: &Module) -> Functions {
    let ranges = file.all_functions(|name| frameworks::known().collective_functions.matches(name));
    ranges.take(MAX_COLLECTIVE_FUNCTIONS).map(|range| (range, Kind::Collective)).collect()
}

/// A sample that is taken in the kernel has the address to which the call will return.
fn follows_system_call(library: &Module, address: u64) -> bool {
    let Some((start, code)) = library.section(".text") else { return false };
    let before = address.checked_sub(start).and_then(|length| code.get(..length as usize));
    before.is_some_and(|code| code.ends_with(SYSTEM_CALL_INSTRUCTION))
}

/// Those that wait come first, and are listed a second time among all.
fn named_functions(library: &Module) -> Functions {
    let mut found = Vec::new();
    for (names, kind) in
        [(WAIT_FUNCTIONS, Kind::Wait), (YIELD_FUNCTIONS, Kind::Yield), (SOCKET_FUNCTIONS, Kind::SocketCall)]
    {
        let ranges = library
            .functions(|name| starts_with_any(name.trim_start_matches('_'), names) && !name.starts_with("sendfile"));
        found.extend(ranges.into_iter().map(|range| (range, kind)));
    }
    found.extend(library.functions(|_| true).into_iter().map(|range| (range, Kind::System)));
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_is_sorted_by_its_name() {
        let cases = [
            ("/usr/lib/openmpi/lib/openmpi3/mca_btl_vader.so", Kind::WaitLibrary),
            ("/opt/lib/libmpi.so.40.30.4 (deleted)", Kind::WaitLibrary),
            ("/site-packages/torch/lib/libgomp-a34b3233.so.1", Kind::WaitLibrary),
            ("/site-packages/nvidia/nccl/lib/libnccl.so.2", Kind::Collective),
            ("/usr/lib/libopenblas.so.0", Kind::Own),
            ("/usr/lib/libcudnn.so.9", Kind::Own),
            ("/home/ann/mca_solver", Kind::Own),
            ("/usr/lib/libm.so.6", Kind::Own),
            ("/home/ann/libmpi.d/solver", Kind::Own),
            ("/usr/lib64/libc-2.28.so", Kind::System),
        ];
        for (file, code) in cases {
            assert_eq!(code_in(file), code, "{file}");
        }
    }

    #[test]
    fn libc_is_sorted_by_its_symbols() {
        let maps = Modules::default().read_maps(std::process::id()).unwrap();
        let functions =
            [libc::sched_yield as *const (), libc::poll as *const (), libc::qsort as *const (), code_in as *const ()];
        let kinds = functions.map(|function| Classifier::default().kind_at(&maps, function as u64, false));
        assert_eq!(kinds, [Kind::Yield, Kind::Wait, Kind::System, Kind::Own]);
    }
}
