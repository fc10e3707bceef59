//! Python's frames, read from the interpreter's memory by py-spy.

use std::collections::HashMap;

use detector_client::protocol::{Frame, Stack};
use py_spy::config::LockingStrategy;
use py_spy::{Config, PythonSpy, StackTrace};

use super::capture::Target;
use super::notebook::{self, RunningCell};
use super::pickled;
use super::place::{bounded, most_frequent};
use super::stand_in::{self, StandIn};
use crate::frameworks;
use crate::waits::PythonWait;

/// The process is not stopped, so a look can be torn, or can catch a loop that polls between its sleeps.
const LOOKS: usize = 3;
/// Parts of paths, most telling first. A backward pass waits for the other ranks' gradients.
const COMMUNICATION: [&str; 5] = [
    "/torch/distributed/distributed_c10d.py",
    "/torch/distributed/",
    "/torch/nn/parallel/",
    "/torch/autograd/",
    "/horovod/",
];
/// What decorators and modules put between a call and its function.
const WRAPPERS: &str =
    "wrapper auto_init_wrapper wrapped inner _fn decorate_context __call__ _call_impl _wrapped_call_impl";
/// Packages that an installed program passes through on the way to its own.
const ENTRY_PACKAGES: [&str; 3] = ["mpi4py", "click", "typer"];
/// The function with which PyTorch's `spawn` starts a process, and its parameter for that process's number.
const SPAWN: Local = Local { file: "torch/multiprocessing/spawn.py", function: "_wrap", name: "i" };
/// The text of the cell that a Jupyter kernel is running.
const CELL_TEXT: Local = Local { file: "ipykernel/kernelbase.py", function: "execute_request", name: "code" };
/// py-spy shows 128 characters of a value for each.
const VERBOSITY: u64 = 16;

/// A local variable. `file` is the end of a path.
struct Local {
    file: &'static str,
    function: &'static str,
    name: &'static str,
}

pub struct PythonStacks {
    pub main: Stack,
    pub others: Vec<(u32, Stack)>,
    pub spawn_index: Option<u32>,
}

pub struct Interpreters {
    stand_in: anyhow::Result<StandIn>,
    /// Finding an interpreter is slow. A fork has it at the same addresses, as it has its stack.
    by_stack_mapping: HashMap<(Option<u64>, Option<u64>), PythonSpy>,
    /// The last one found. A pool's workers, which are read after the program that has started them, run its code too.
    own_package: Option<String>,
    pub problem: Option<String>,
}

impl Interpreters {
    /// Takes root.
    pub fn prepare(targets: &[Target], user: u32) -> Self {
        let has_python = targets.iter().any(|target| target.runs_python);
        let stand_in = if has_python { StandIn::mount(user) } else { Err(anyhow::anyhow!("it runs no Python")) };
        Self { stand_in, by_stack_mapping: HashMap::new(), own_package: None, problem: None }
    }

    /// `None` if it runs no Python code, or that cannot be read.
    pub fn stacks_of(&mut self, target: &Target, all: &[Target], native: Option<Stack>) -> Option<PythonStacks> {
        // A program such as LAMMPS links the interpreter, and may never start it.
        let is_in_python = native.as_ref().is_none_or(|native| native.frames.is_empty());
        let looks = self.look(target).inspect_err(|cause| {
            if !is_in_python {
                return;
            }
            let cause: String = cause.to_string().chars().take(200).collect();
            self.problem.get_or_insert(format!(
                "the Python frames of {} (pid {}): {cause}",
                target.name.shown(),
                target.pid
            ));
        });
        let looks = looks.ok()?;
        // The interpreter lists the newest thread first.
        let (main, others) = looks.last()?.split_last().filter(|(main, _)| !main.frames.is_empty())?;
        let package = self.own_package(main);
        let sorted = looks.iter().filter_map(|look| look.last()).map(|trace| sort(trace, package.as_deref()));
        let (mut stack, _) = most_frequent(sorted.collect())?;

        stack.moving = native.as_ref().is_none_or(|native| native.moving);
        if let Some(native) = native {
            stack.waits_for_gpu = native.waits_for_gpu;
            if native.communicates && !stack.communicates {
                stack.call = native.call;
                stack.communicates = true;
            }
            // Without frames of the user's, the library's are its place, and must not depend on timing.
            if !stack.frames.is_empty() {
                stack.library_frames.splice(0..0, native.library_frames);
            }
        }
        let tid = |trace: &StackTrace| trace.os_thread_id.and_then(|id| target.thread_known_as(id)).unwrap_or(0);
        let mut others: Vec<(u32, Stack)> =
            others.iter().map(|it| (tid(it), bounded(sort(it, package.as_deref())))).collect();
        if let Some(cell) = RunningCell::find(main, all, || self.value_of(&CELL_TEXT, main, target)) {
            others.iter_mut().map(|(_, stack)| stack).chain([&mut stack]).for_each(|it| cell.rename(&mut it.frames));
        }
        let spawn_index = self.value_of(&SPAWN, main, target).and_then(|it| it.parse().ok());
        Some(PythonStacks { main: bounded(stack), others, spawn_index })
    }

    /// If all of a program is installed, the package that it has started in is the user's.
    fn own_package(&mut self, main: &StackTrace) -> Option<String> {
        let files = || main.frames.iter().rev().map(|frame| frame.filename.as_str());
        let package = files().filter_map(package_of).find(|package| !ENTRY_PACKAGES.contains(package));
        let package = package.filter(|_| !files().any(is_users))?;
        if !frameworks::known().packages.matches(package) {
            self.own_package = Some(package.to_owned());
        }
        self.own_package.clone()
    }

    /// Local variables are slow to read, so that is done only if `main` shows their function.
    fn value_of(&mut self, local: &Local, main: &StackTrace, target: &Target) -> Option<String> {
        let has_it = |it: &&py_spy::Frame| unqualified(&it.name) == local.function && it.filename.ends_with(local.file);
        main.frames.iter().find(has_it)?;
        let spy = self.by_stack_mapping.get_mut(&key_of(target))?;
        spy.config.dump_locals = VERBOSITY;
        let traces = spy.get_stack_traces();
        spy.config.dump_locals = 0;
        let locals = traces.ok()?.pop()?.frames.iter().find(has_it)?.locals.clone()?;
        locals.into_iter().find(|it| it.name == local.name)?.repr
    }

    fn look(&mut self, target: &Target) -> anyhow::Result<Vec<Vec<StackTrace>>> {
        let stand_in = self.stand_in.as_ref().map_err(|cause| anyhow::anyhow!("{cause:#}"))?;
        stand_in.use_memory_of(target);
        let key = key_of(target);
        if let Some(spy) = self.by_stack_mapping.get_mut(&key)
            && let Ok(looks) = look_with(spy)
        {
            return Ok(looks);
        }
        let blocking = LockingStrategy::NonBlocking;
        let config = Config { blocking, full_filenames: true, collect_thread_names: false, ..Config::default() };
        stand_in.show_files_of(target)?;
        let spy = PythonSpy::new(stand_in::PID, &config).or_else(|_| PythonSpy::new(stand_in::PID, &config))?;
        look_with(self.by_stack_mapping.entry(key).insert_entry(spy).into_mut())
    }
}

/// An event, a queue and a thread's end are all waited for through a lock, but from functions of their own.
pub fn python_wait(stack: &Stack) -> Option<PythonWait> {
    let mut frames =
        stack.library_frames.iter().filter_map(|it| Some((it.file.as_deref()?, unqualified(&it.function))));
    if frames.clone().any(|(file, _)| file.ends_with("/multiprocessing/pool.py")) {
        return Some(PythonWait::Pool);
    }
    let waits = |function: &str| function.contains("wait") || ["join", "get"].contains(&function);
    frames
        .find(|(file, _)| file.ends_with(".py"))
        .is_none_or(|(_, function)| !waits(function))
        .then_some(PythonWait::Lock)
}

fn key_of(target: &Target) -> (Option<u64>, Option<u64>) {
    (target.maps.stack_end, target.maps.ranges.first().map(|range| range.start))
}

fn look_with(spy: &mut PythonSpy) -> anyhow::Result<Vec<Vec<StackTrace>>> {
    let (looks, errors): (Vec<_>, Vec<_>) = (0..LOOKS).map(|_| spy.get_stack_traces()).partition(Result::is_ok);
    if looks.is_empty() { errors } else { looks }.into_iter().collect()
}

/// The installed package that a file is part of.
fn package_of(file: &str) -> Option<&str> {
    let (_, inside) =
        ["/site-packages/", "/dist-packages/", "/pyspark.zip/"].iter().find_map(|it| file.rsplit_once(it))?;
    inside.split('/').next()
}

fn is_users(file: &str) -> bool {
    let is_standard = ["/lib/python", "/lib64/python"].iter().any(|folder| file.contains(folder));
    let is_entry_point = file.rsplit('/').nth(1) == Some("bin") && !file.ends_with(".py");
    let has_file = !file.starts_with('<') || notebook::is_cell(file) || [pickled::FILE, "<stdin>"].contains(&file);
    has_file && !is_standard && !is_entry_point && package_of(file).is_none()
}

/// From Python 3.11, a method's name comes with its class.
fn unqualified(function: &str) -> &str {
    function.rsplit('.').next().unwrap_or(function)
}

fn sort(trace: &StackTrace, own_package: Option<&str>) -> Stack {
    // A forked worker still has the frames of its parent, from where it was started.
    let is_start = |it: &py_spy::Frame| {
        unqualified(&it.name) == "_bootstrap" && it.filename.ends_with("multiprocessing/process.py")
    };
    let frames = trace.frames.iter().take_while(|frame| !is_start(frame));
    let mut stack = Stack::default();
    for found in frames {
        let line = u32::try_from(found.line).ok().filter(|&line| line > 0);
        let frame = Frame { function: found.name.clone(), file: Some(found.filename.clone()), line, address: None };
        if is_users(&found.filename) || (own_package.is_some() && package_of(&found.filename) == own_package) {
            stack.frames.push(frame);
        } else if stack.frames.is_empty() {
            stack.library_frames.push(frame);
        }
    }
    let is_wrapper = |frame: &&Frame| WRAPPERS.split(' ').any(|name| unqualified(&frame.function) == name);
    let inward = || stack.library_frames.iter().rev().filter(|frame| !is_wrapper(frame));
    let is_in = |frame: &Frame, part: &str| frame.file.as_ref().is_some_and(|file| file.contains(part));
    // torchrun itself is part of torch.distributed.
    let telling = if stack.frames.is_empty() { &COMMUNICATION[..1] } else { &COMMUNICATION[..] };
    let collective = telling.iter().find_map(|part| inward().find(|frame| is_in(frame, part)));
    let nearest = if stack.frames.is_empty() { inward().next_back() } else { inward().next() };
    let (call, communicates) =
        (collective.or(nearest).map(|frame| unqualified(&frame.function).to_owned()), collective.is_some());
    Stack { call, communicates, ..stack }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_users_files_are_those_that_are_not_installed() {
        for file in
            ["train.py", "/home/ann/bin/train.py", "/scratch/lib/model.py", "/workspace/torch/mine.py", "<stdin>"]
        {
            assert!(is_users(file), "{file}");
        }
        let installed = [
            "/usr/lib/python3.11/threading.py",
            "/home/ann/env/lib/python3.12/site-packages/torch/_tensor.py",
            "/usr/lib/python3/dist-packages/torch/_tensor.py",
            "/home/ann/env/bin/torchrun",
            "<frozen runpy>",
        ];
        for file in installed {
            assert!(!is_users(file), "{file}");
        }
    }
}
