//! The variables by which launchers tell a process its rank.

use std::collections::HashMap;
use std::io::Read;

use super::capture::Target;
use crate::conventions::{Conventions, LAUNCHERS, Launcher, PMIX_RANK};
use crate::inspect::address_space::AddressSpace;

const MAX_VARIABLES: usize = 4096;
/// Enough for the longest name and any number.
const VARIABLE_BYTES: usize = 48;

pub fn launchers(conventions: Conventions) -> Vec<Launcher> {
    let schedulers = conventions.task_variables().map(|(rank, size)| Launcher::new(rank, Some(size), None));
    let last = [PMIX_RANK, "JOB_COMPLETION_INDEX"].map(|rank| Launcher::new(rank, None, None));
    LAUNCHERS.into_iter().chain(schedulers).chain(last).collect()
}

/// The values of the launchers' variables.
pub fn read(target: &Target, space: &AddressSpace, launchers: &[Launcher]) -> HashMap<&'static str, u32> {
    let names: Vec<&str> = launchers.iter().flat_map(|it| [Some(it.rank), it.size, it.local_size]).flatten().collect();
    let mut at_start = Vec::new();
    if let Some(mut file) = target.environment.as_ref() {
        // A process that has exited has none.
        let _ = file.read_to_end(&mut at_start);
    }
    let at_start = at_start.split(|&byte| byte == 0).map(<[u8]>::to_vec);
    // A script often sets RANK itself, which `/proc` does not show.
    let now = target.runs_python.then(|| present(space)).flatten().unwrap_or_default();
    let number = |variable: Vec<u8>| {
        let (name, value) = str::from_utf8(&variable).ok()?.split_once('=')?;
        Some((*names.iter().find(|wanted| **wanted == name)?, value.trim().parse().ok()?))
    };
    at_start.chain(now).filter_map(number).collect()
}

/// The start of each variable in libc's `environ`.
fn present(space: &AddressSpace) -> Option<Vec<Vec<u8>>> {
    let list = space.memory.word(space.libc_variable("environ").or_else(|| space.libc_variable("__environ"))?)?;
    let pointers = space.memory.read(list, MAX_VARIABLES * 8);
    let pointers = pointers.as_chunks().0.iter().map(|bytes| u64::from_ne_bytes(*bytes)).take_while(|&it| it != 0);
    let start = |pointer| space.memory.read(pointer, VARIABLE_BYTES).into_iter().take_while(|&it| it != 0).collect();
    Some(pointers.map(start).collect())
}
