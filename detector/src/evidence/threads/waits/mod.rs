//! Tells a wait for storage or memory from other waits. The thread's state is not enough: Lustre sleeps in I, FUSE in
//! S, and a task in D may be waiting for a GPU. So it checks first what the system call works on, which holds for any
//! file system, and then the kernel stack.

mod frames;
#[cfg(test)]
mod tests;

use frames::Stack;

use super::task::Thread;
use crate::system_call::{Object, object_of};

#[derive(Debug, PartialEq)]
pub enum Wait {
    Storage {
        object: Object,
        /// A prefix of the file system's type, or empty if that is unknown.
        file_system: String,
    },
    /// Throttled at `memory.high`, reclaiming, or swapping in.
    Memory,
}

/// The lookups that `wait_of` needs, as a trait so that tests can fake them.
pub trait Kernel {
    /// Whether the descriptor is a file, directory or block device, outside the pseudo file systems.
    fn is_storage(&self, thread: &Thread, descriptor: u64) -> bool;
    /// A file that the process has open with `O_DIRECT`. `/proc` does not show which asynchronous requests are in
    /// flight, so a wait for completions is assumed to be on such a file.
    fn direct_file(&self, thread: &Thread) -> Object;
    fn has_file_system(&self, name: &str) -> bool;
}

pub fn wait_of(thread: &Thread, kernel: &impl Kernel) -> Option<Wait> {
    if !matches!(thread.state, 'S' | 'D' | 'I') {
        return None;
    }
    let stack = Stack(&thread.stack);
    if stack.waits_for_memory() {
        return Some(Wait::Memory);
    }
    if stack.waits_for_process_or_device() {
        return None;
    }
    let is_storage = |descriptor| kernel.is_storage(thread, descriptor);
    let object = match thread.call.as_ref().map_or(Object::None, object_of) {
        // A page fault inside a call waits for the buffer's mapping, and not for the call's own file.
        _ if stack.is_in_page_fault() => Object::Mapping,
        Object::Lock(_) if stack.waits_for_lock_holder() => return None,
        Object::Lock(descriptor) => Object::Descriptor(descriptor),
        Object::Transfer(_) if stack.waits_for_pipe_or_socket() => Object::None,
        Object::Transfer(ends) => ends.into_iter().find(|&it| is_storage(it)).map_or(Object::None, Object::Descriptor),
        Object::Completion => kernel.direct_file(thread),
        Object::None if stack.is_closing() => Object::Closed,
        object => object,
    };
    let by_object = match object {
        Object::Descriptor(descriptor) => is_storage(descriptor),
        Object::Closed => !stack.waits_for_pipe_or_socket(),
        Object::None => false,
        _ => true,
    };
    let file_system = stack.file_system(|module| kernel.has_file_system(module));
    (by_object || file_system.is_some() || stack.is_in_storage_layer())
        .then(|| Wait::Storage { object, file_system: file_system.unwrap_or_default().to_owned() })
}
