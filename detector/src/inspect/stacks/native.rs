//! Sorts a native thread's frames into the user's own and those of libraries.

use detector_client::protocol::{Frame, Stack};

use super::capture::Thread;
use super::place::{bounded, most_frequent};
use super::unwind::unwind;
use crate::inspect::address_space::{AddressSpace, Location};
use crate::inspect::code::is_wait_library;

const SYSTEM_FOLDERS: [&str; 7] = ["/usr/lib", "/lib", "/usr/bin/", "/bin/", "/usr/sbin/", "/sbin/", "[vdso]"];
/// The starts of names of runtimes, wherever they are installed.
const RUNTIMES: &str = "libc.so libc-2 libm.so libm-2 ld- libpthread librt libdl libstdc++ libc++ libgcc_s libgfortran \
    libifcore libnetty libjvm libjli libtbb";
/// Parts of the paths of sources that are compiled into the user's program, and are not the user's.
const FOREIGN_SOURCES: [&str; 5] = ["/usr/include/", "/include/c++/", "/lib/gcc/", "/rustc/", "/sysdeps/"];
const STARTUP: [&str; 6] = ["_start", "__libc_start_main", "__libc_start_call_main", "start_thread", "clone", "clone3"];
/// Starts of names, after any `P` of MPI's profiling interface.
const COMMUNICATION: [&str; 7] =
    ["MPI_", "ompi_", "nccl", "shmem_", "cudaStreamSynchronize", "cudaDeviceSynchronize", "cudaEventSynchronize"];
const LOCKS: [&str; 3] = ["pthread_spin_", "sched_yield", "pthread_yield"];

/// `None` if the thread is running and has no sample.
pub fn stack_of(thread: &Thread, space: &AddressSpace) -> Option<Stack> {
    let looks: Vec<Stack> = thread.snapshots.iter().map(|snapshot| sort(&unwind(snapshot, space))).collect();
    let ever_communicates = looks.iter().any(|look| look.communicates);
    let ever_waits_for_gpu = looks.iter().any(|look| look.waits_for_gpu);
    let (mut stack, is_steady) = most_frequent(looks)?;
    let waits =
        stack.communicates || stack.call.as_ref().is_some_and(|call| LOCKS.iter().any(|it| call.starts_with(it)));
    stack.moving = thread.is_running && !(is_steady && waits);
    stack.communicates |= ever_communicates;
    stack.waits_for_gpu |= ever_waits_for_gpu;
    Some(bounded(stack))
}

pub fn is_interpreter(frame: &Frame) -> bool {
    frame.address.as_ref().is_some_and(|it| it.starts_with("libpython") || it.starts_with("python"))
}

fn sort(locations: &[Location]) -> Stack {
    let plain: Vec<Frame> = locations.iter().map(|it| it.module.frame(it.address)).collect();
    // Python's own frames say more than those of its interpreter, and of whatever has called that.
    let end = plain.iter().position(is_interpreter).unwrap_or(plain.len());
    let is_python = end < plain.len();
    let call_at = (0..end).rev().find(|&index| communication(&plain[index], &locations[index]).is_some());

    let (mut stack, mut is_inside_library) = (Stack::default(), true);
    for (index, (location, frame)) in locations.iter().zip(&plain).enumerate().take(end) {
        let may_be_own = !is_python && call_at.is_none_or(|call| index > call) && is_users(location, call_at.is_some());
        let frames = if may_be_own { location.module.frames_with_lines(location.address) } else { vec![frame.clone()] };
        for frame in frames.into_iter().filter(|frame| !STARTUP.contains(&frame.function.as_str())) {
            let is_foreign = frame.file.as_ref().is_some_and(|file| FOREIGN_SOURCES.iter().any(|it| file.contains(it)));
            if may_be_own && !is_foreign {
                is_inside_library = false;
                stack.frames.push(frame);
            } else if is_inside_library {
                stack.waits_for_gpu |= is_gpu_driver(location);
                stack.library_frames.push(frame);
            }
        }
    }
    let mut named = stack.library_frames.iter().map(|frame| frame.function.clone()).filter(|name| name != "?");
    let nearest = if stack.frames.is_empty() { named.next() } else { named.next_back() };
    stack.call = call_at.and_then(|index| communication(&plain[index], &locations[index])).or(nearest);
    stack.waits_for_gpu |= stack.call.as_ref().is_some_and(|call| call.starts_with("cuda"));
    stack.communicates = stack.waits_for_gpu || call_at.is_some();
    stack
}

/// A system's program counts only if it uses MPI, or every shell would.
fn is_users(location: &Location, uses_mpi: bool) -> bool {
    let (path, name) = (&location.module.path, location.module.name());
    let is_systems = SYSTEM_FOLDERS.iter().any(|folder| path.starts_with(folder));
    let is_runtime = is_wait_library(path) || RUNTIMES.split_whitespace().any(|start| name.starts_with(start));
    if location.is_in_program { !is_systems || uses_mpi } else { !is_systems && !is_runtime }
}

fn is_gpu_driver(location: &Location) -> bool {
    ["libcuda", "libamdhip", "libhsa", "libze_"].iter().any(|start| location.module.name().starts_with(start))
}

/// The name by which the user knows this call, if it waits for other ranks.
fn communication(frame: &Frame, location: &Location) -> Option<String> {
    let name = frame.function.strip_prefix('P').unwrap_or(&frame.function);
    // Fortran's bindings are in lower case, as a function of the user's may be.
    let in_library = is_wait_library(&location.module.path);
    let is_binding = in_library && ["mpi_", "pmpi_"].iter().any(|start| name.starts_with(start));
    let is_call = COMMUNICATION.iter().any(|start| name.starts_with(start) && (in_library || *start == "MPI_"));
    (is_call || is_binding).then(|| name.trim_end_matches('_').to_owned())
}
