//! The inspector: the one process that parses what a job controls, such as its programs, stacks and buffers.
//!
//! The daemon starts one for each [`Task`], through `launch`. While it is root it only opens files in `/proc` and copies
//! registers. It then drops every privilege (`confine`), and only after that does it parse anything.

mod address_space;
pub mod buffers;
pub mod code;
mod confine;
pub mod jvm;
mod launch;
mod maps;
mod memory;
mod module;
mod ras;
pub mod stacks;
pub mod state;
mod task;

use std::io::Write;

use anyhow::Result;
pub use confine::owner_of;
pub use launch::{Crashed, Inspector, Queue};
use serde::Serialize;
use task::Request;
pub use task::Task;

use crate::conventions::{Conventions, INSPECTOR_NAME};
use crate::os;

/// Takes a `Request` on standard input, and prints the task's answer or error.
pub fn run(conventions: Conventions) -> Result<()> {
    os::set_name(INSPECTOR_NAME);
    let Request { task, user, within, frameworks } = serde_json::from_reader(std::io::stdin().lock())?;
    crate::frameworks::install(frameworks);
    // In case the daemon dies.
    nix::sys::signal::SigSet::empty().thread_set_mask()?;
    nix::unistd::alarm::set(2 * within.as_secs() as u32 + 2);
    confine::limit_resources()?;
    match task {
        Task::Stacks(pids) => answer(stacks::read(pids, user, within, conventions)),
        Task::Code(processes) => answer(code::classify(&processes, user)),
        Task::Buffers(pids) => answer(buffers::find(&pids, user)),
        Task::Memory(pids) => answer(state::hash_memory(&pids, user)),
        Task::Registers(threads) => answer(state::hash_registers(&threads, user)),
        Task::Collectives(listener, pids) => answer(ras::ask(listener, &pids, user, within)),
        Task::Jvms(pids) => answer(jvm::ask(&pids, user, within)),
    }
}

fn answer(result: Result<impl Serialize>) -> Result<()> {
    let result = result.map_err(|cause| format!("{cause:#}"));
    Ok(std::io::stdout().write_all(&serde_json::to_vec(&result)?)?)
}
