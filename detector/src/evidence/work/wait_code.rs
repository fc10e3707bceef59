//! Sorts a process's code by the file that it is mapped from: its own, the system's, or code that waits.

use std::ops::Range;

use super::symbols::Symbols;
use crate::process::read_maps;

/// The starts of the names of libraries that poll while they wait.
const WAIT_LIBRARIES: [&str; 5] = [
    // MPI and its runtimes.
    "libmpi. libmpi_ libmpich libmpifort libmpicxx libmvapich libmpl. libopen-pal libopen-rte libpmi libevent mca_",
    // Fabrics.
    "libucp. libuct libucs. libucm. libucc libfabric libpsm libibverbs librdmacm libmlx librxe libefa libcxi libhcoll",
    // Collectives and drivers of GPUs.
    "libnccl librccl libccl. libcuda. libcudart. libamdhip64 libhsa-runtime libhsakmt libze_",
    // OpenMP's barriers.
    "libgomp libomp. libomp- libiomp libnvomp",
    // Other runtimes for parallel programs.
    "liboshmem libgasnet libcaf_",
];

const SYSTEM_LIBRARIES: &str = "libc.so libc-2 libpthread librt ld-musl";
/// The starts of the names of their functions that wait, or that a wait loop calls.
const WAIT_FUNCTIONS: &str = "pthread_spin_ pthread_mutex_ pthread_cond_ pthread_rwlock_ pthread_barrier_ pthread_yield \
    sem_ sched_yield clock_gettime clock_nanosleep gettimeofday nanosleep usleep poll ppoll select pselect epoll_ lll_";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Code {
    Own,
    /// libc, and the kernel on its behalf. It can be work, such as `memcpy`.
    System,
    Wait,
}

pub struct CodeMap {
    pid: u32,
    mappings: Vec<Mapping>,
}

struct Mapping {
    addresses: Range<u64>,
    offset: u64,
    code: Code,
    /// Where a system library has its wait functions, as offsets in its file. Read when first needed.
    wait_functions: Option<Vec<Range<u64>>>,
}

fn starts_with_any(name: &str, starts: &str) -> bool {
    starts.split_whitespace().any(|start| name.starts_with(start))
}

pub fn is_wait_library(file: &str) -> bool {
    code_in(file) == Code::Wait
}

fn code_in(file: &str) -> Code {
    match file.rsplit('/').next().unwrap_or_default() {
        "[vdso]" => Code::Wait,
        // A program, a Python module, or the arithmetic of MPI's reductions.
        name if !name.contains(".so") || name.contains(".cpython") || name.starts_with("mca_op_") => Code::Own,
        name if WAIT_LIBRARIES.iter().any(|starts| starts_with_any(name, starts)) => Code::Wait,
        name if starts_with_any(name, SYSTEM_LIBRARIES) => Code::System,
        _ => Code::Own,
    }
}

impl CodeMap {
    /// If the mappings cannot be read, all code is the process's own.
    pub fn of(pid: u32) -> Self {
        let mappings = read_maps(pid)
            .unwrap_or_default()
            .lines()
            .filter_map(Mapping::parse)
            .filter(|it| it.code != Code::Own)
            .collect();
        Self { pid, mappings }
    }

    pub fn code_at(&mut self, address: u64) -> Code {
        let Some(mapping) = self.mappings.iter_mut().find(|it| it.addresses.contains(&address)) else {
            return Code::Own;
        };
        if mapping.code != Code::System {
            return mapping.code;
        }
        let Range { start, end } = mapping.addresses;
        let is_wait = |name: &str| starts_with_any(name.trim_start_matches('_'), WAIT_FUNCTIONS);
        // Through `map_files`, it is the very file that is mapped, also in a container.
        let read = || Symbols::read(&format!("/proc/{}/map_files/{start:x}-{end:x}", self.pid)).functions(is_wait);
        let offset = address - start + mapping.offset;
        if mapping.wait_functions.get_or_insert_with(read).iter().any(|it| it.contains(&offset)) {
            Code::Wait
        } else {
            Code::System
        }
    }
}

impl Mapping {
    /// `None` unless it is executable. procfs refuses the whole list for one path that is not UTF-8.
    fn parse(line: &str) -> Option<Self> {
        let [addresses, access, offset, _, _, path] = line.splitn(6, ' ').collect::<Vec<_>>()[..] else { return None };
        let (hex, (start, end)) = (|text| u64::from_str_radix(text, 16).ok(), addresses.split_once('-')?);
        access.contains('x').then_some(())?;
        Some(Self {
            addresses: hex(start)?..hex(end)?,
            offset: hex(offset)?,
            code: code_in(path.trim_start()),
            wait_functions: None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_is_sorted_by_its_name() {
        let cases = [
            ("/usr/lib/openmpi/lib/openmpi3/mca_btl_vader.so", Code::Wait),
            ("/opt/lib/libmpi.so.40.30.4 (deleted)", Code::Wait),
            ("/site-packages/torch/lib/libgomp-a34b3233.so.1", Code::Wait),
            ("/usr/lib/libopenblas.so.0", Code::Own),
            ("/usr/lib/libcudnn.so.9", Code::Own),
            ("/home/ann/mca_solver", Code::Own),
            ("/usr/lib/libm.so.6", Code::Own),
            ("/home/ann/libmpi.d/solver", Code::Own),
            ("/usr/lib64/libc-2.28.so", Code::System),
        ];
        for (file, code) in cases {
            assert_eq!(code_in(file), code, "{file}");
        }
    }

    #[test]
    fn libc_is_sorted_by_its_symbols() {
        let mut map = CodeMap::of(std::process::id());
        let functions = [libc::sched_yield as *const (), libc::qsort as *const (), code_in as *const ()];
        assert_eq!(functions.map(|function| map.code_at(function as u64)), [Code::Wait, Code::System, Code::Own]);
    }
}
