//! The variables and options by which launchers tell a process its rank.

use std::collections::HashMap;
use std::io::Read;

use super::capture::Target;
use crate::conventions::{Conventions, PMIX_RANK};
use crate::frameworks::{self, Launcher};
use crate::inspect::address_space::AddressSpace;

/// Stands for the number that PyTorch's `spawn` passes to the user's function.
pub const SPAWN_INDEX: &str = "spawn's index";

const MAX_VARIABLES: usize = 4096;
/// Enough for the longest name and any number.
const VARIABLE_BYTES: usize = 48;

/// A rank in the whole job says more than one on a node, so those come last.
pub fn launchers(conventions: Conventions) -> Vec<Launcher> {
    let (on_node, in_job): (Vec<_>, Vec<_>) =
        frameworks::known().ranks.iter().cloned().partition(|it| it.node.is_some());
    let schedulers = conventions.task_variables().map(|(rank, size)| Launcher::new(rank, Some(size)));
    let last = [PMIX_RANK, "JOB_COMPLETION_INDEX"].map(|rank| Launcher::new(rank, None));
    let spawn = Launcher { node: Some("NODE_RANK".into()), ..Launcher::new(SPAWN_INDEX, None) };
    in_job.into_iter().chain(schedulers).chain(last).chain(on_node).chain([spawn]).collect()
}

/// The values of the launchers' variables and options.
pub fn read(target: &Target, space: &AddressSpace, launchers: &[Launcher]) -> HashMap<String, u32> {
    let names =
        launchers.iter().flat_map(|it| [Some(&it.rank), it.size.as_ref(), it.local_size.as_ref(), it.node.as_ref()]);
    let names: Vec<&String> = names.flatten().collect();
    let mut at_start = Vec::new();
    if let Some(mut file) = target.environment.as_ref() {
        // A process that has exited has none.
        let _ = file.read_to_end(&mut at_start);
    }
    let at_start = at_start.split(|&byte| byte == 0).map(<[u8]>::to_vec);
    // A script often sets RANK itself, which `/proc` does not show.
    let now = target.runs_python.then(|| present(space)).flatten().unwrap_or_default();
    let words: Vec<&[u8]> = target.arguments.split(|&byte| byte == 0).collect();
    // An option's value is in the same word, or in the next.
    let options = words.iter().map(|word| word.to_vec()).chain(words.windows(2).map(|pair| pair.join(&b'=')));
    let number = |variable: Vec<u8>| {
        let (name, value) = str::from_utf8(&variable).ok()?.split_once('=')?;
        Some((names.iter().find(|wanted| **wanted == name)?.to_string(), value.trim().parse().ok()?))
    };
    at_start.chain(now).chain(options.filter(|option| option.starts_with(b"--"))).filter_map(number).collect()
}

/// The start of each variable in libc's `environ`.
fn present(space: &AddressSpace) -> Option<Vec<Vec<u8>>> {
    let list = space.memory.word(space.libc_variable("environ").or_else(|| space.libc_variable("__environ"))?)?;
    let pointers = space.memory.read(list, MAX_VARIABLES * 8);
    let pointers = pointers.as_chunks().0.iter().map(|bytes| u64::from_ne_bytes(*bytes)).take_while(|&it| it != 0);
    let start = |pointer| space.memory.read(pointer, VARIABLE_BYTES).into_iter().take_while(|&it| it != 0).collect();
    Some(pointers.map(start).collect())
}
